//! Pools the connections to one API server, times requests out, and retires suspect connections.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        self,
        connect::{Connection as _, HttpConnector},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};
use tower::{BoxError, Service, ServiceExt, timeout::Timeout, util::BoxCloneSyncService};

use super::http2::Http2;
use crate::error::{Result, error_chain};

/// The time limit for opening a connection, including the TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a GET waits for the response's headers. The API server itself gives up after 60 s.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(65);
/// How long a write waits for the response's headers. The API server itself gives up after 34 s.
const WRITE_TIMEOUT: Duration = Duration::from_secs(35);
/// If a request fails or is cancelled after waiting this long without a response, its connection
/// may be dead, and gets no more requests.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// The most concurrent requests on one connection. Some servers allow only 100 HTTP/2 streams on a
/// connection, and any further request would queue behind watches that stay open indefinitely.
const STREAMS_PER_CONNECTION: usize = 90;

pub(super) type Response = http::Response<UnsyncBoxBody<Bytes, BoxError>>;

/// A service that opens a TCP connection to a server, with TLS if the URL is `https`.
type Connector = BoxCloneSyncService<
    http::Uri,
    <HttpsConnector<HttpConnector> as Service<http::Uri>>::Response,
    BoxError,
>;

/// A connection that is opened by the first request to use it. Concurrent requests wait for that
/// one handshake, and share its result or its error message.
///
/// The pool and each open HTTP/2 stream hold a clone of the `Arc`, so the reference count measures
/// how busy the connection is.
type Connection = Arc<OnceCell<Result<Protocol, String>>>;

/// An open connection, in the HTTP version that was negotiated with the server.
enum Protocol {
    Http2(Http2),
    /// hyper's own pool of HTTP/1.1 connections, for a server or gateway that lacks HTTP/2.
    Http1(Box<legacy::Client<Connector, Body>>),
}

/// The pool of connections to one API server.
pub(super) struct Connections {
    connector: Connector,
    /// The connections that new requests may use, including those that are still being opened.
    open: Mutex<Vec<Connection>>,
}

impl Connections {
    /// Creates an empty pool with the TLS settings of `config`.
    pub(super) fn new(config: &Config) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // hyper divides this time among the addresses that the host name resolves to, so an
        // unreachable address leaves time to try the next address.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT / 2));
        let mut tls = HttpsConnectorBuilder::new()
            .with_tls_config(config.rustls_client_config()?)
            .https_or_http();
        if let Some(name) = config.tls_server_name.clone() {
            tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
        }
        let connector = Connector::new(Timeout::new(
            tls.enable_all_versions().wrap_connector(tcp),
            CONNECT_TIMEOUT,
        ));
        Ok(Self {
            connector,
            open: Mutex::default(),
        })
    }

    /// Sends `request` on a connection that has room for it, and returns the response as soon as
    /// its headers arrive.
    pub(super) async fn send(self: Arc<Self>, request: http::Request<Body>) -> Result<Response> {
        let limit = if request.method() == http::Method::GET {
            READ_TIMEOUT
        } else {
            WRITE_TIMEOUT
        };
        let connection = self.pick_connection();
        let mut guard = RetireOnDrop {
            pool: &self,
            connection: &connection,
            started_at: Instant::now(),
            got_response: false,
        };
        let exchange = async {
            let server = request.uri();
            // The future that connects is large and rarely needed. Boxing it keeps it out of the
            // future of every request.
            let protocol = connection
                .get_or_init(|| Box::pin(self.connect(server.clone())))
                .await;
            match protocol {
                Ok(Protocol::Http2(http2)) => http2.send(request, connection.clone()).await,
                Ok(Protocol::Http1(pool)) => {
                    let response = pool.request(request).await?;
                    Ok(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
                }
                Err(cause) => Err(cause.as_str().into()),
            }
        };
        let response = timeout(limit, exchange).await??;
        guard.got_response = true;
        Ok(response)
    }

    /// Removes broken connections from the pool, and returns the first connection that has room for
    /// another stream. If all are full, it adds a connection that is not yet opened.
    fn pick_connection(&self) -> Connection {
        let mut open = self.open.lock();
        open.retain(is_usable);
        let with_room = open
            .iter()
            .find(|connection| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION);
        match with_room {
            Some(connection) => connection.clone(),
            None => open.push_mut(Connection::default()).clone(),
        }
    }

    /// Opens a connection to `server`. The error is a string, because every request that waits for
    /// this connection needs a copy of it.
    async fn connect(&self, server: http::Uri) -> Result<Protocol, String> {
        let stream = self
            .connector
            .clone()
            .oneshot(server)
            .await
            .map_err(|error| error_chain(&*error))?;
        if stream.connected().is_negotiated_h2() {
            return Http2::open(TokioIo::new(stream))
                .await
                .map(Protocol::Http2)
                .map_err(|error| error_chain(&error));
        }
        // The server lacks HTTP/2. `stream` is dropped, and hyper opens connections of its own.
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(self.connector.clone());
        Ok(Protocol::Http1(pool.into()))
    }
}

/// Returns `true` if a connection is still being opened, or is open and accepts new requests.
fn is_usable(connection: &Connection) -> bool {
    match connection.get() {
        None | Some(Ok(Protocol::Http1(_))) => true,
        Some(Ok(Protocol::Http2(http2))) => http2.accepts_requests(),
        Some(Err(_)) => false,
    }
}

/// Removes a connection from the pool if a request on it ends without a response, after waiting for
/// at least [`SUSPECT_AFTER`]. The request may have failed, timed out or been cancelled.
///
/// Pings take up to 25 s to detect a dead connection, and a leader's Lease expires sooner than
/// that. With this guard, the attempt after a timed-out renewal gets another connection. Streams
/// that are already open on the retired connection continue.
struct RetireOnDrop<'a> {
    pool: &'a Connections,
    connection: &'a Connection,
    started_at: Instant,
    got_response: bool,
}

impl Drop for RetireOnDrop<'_> {
    fn drop(&mut self) {
        if !self.got_response && self.started_at.elapsed() >= SUSPECT_AFTER {
            let mut open = self.pool.open.lock();
            open.retain(|connection| !Arc::ptr_eq(connection, self.connection));
        }
    }
}
