//! The connections to one server: how many, how long to wait on them, and when to stop trusting one.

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

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long the answer to a read may take to begin, and to a write. The server itself gives up after 60 s and 34 s.
pub(super) const READ_LIMIT: Duration = Duration::from_secs(65);
const WRITE_LIMIT: Duration = Duration::from_secs(35);
/// A connection that has kept a caller waiting this long, in vain, gets no more requests.
const SUSPICION: Duration = Duration::from_secs(1);
/// Servers allow as few as 100 streams on a connection, and the rest would queue behind watches that never end.
const STREAMS_PER_CONNECTION: usize = 90;

pub(super) type Response = http::Response<UnsyncBoxBody<Bytes, BoxError>>;
type Connector = BoxCloneSyncService<
    http::Uri,
    <HttpsConnector<HttpConnector> as Service<http::Uri>>::Response,
    BoxError,
>;

/// The first request opens it, and the rest wait for that one handshake. Each stream holds a clone of the `Arc`.
type Connection = Arc<OnceCell<Result<Protocol, String>>>;

enum Protocol {
    Http2(Http2),
    /// A pool, for a server or gateway that speaks nothing else.
    Http1(Box<legacy::Client<Connector, Body>>),
}

pub(super) struct Connections {
    connector: Connector,
    open: Mutex<Vec<Connection>>,
}

impl Connections {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // Shared among the addresses of the name, so that a dead one leaves time for the next.
        tcp.set_connect_timeout(Some(CONNECT_LIMIT / 2));
        let mut tls = HttpsConnectorBuilder::new()
            .with_tls_config(config.rustls_client_config()?)
            .https_or_http();
        if let Some(name) = config.tls_server_name.clone() {
            tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
        }
        let connector = Connector::new(Timeout::new(
            tls.enable_all_versions().wrap_connector(tcp),
            CONNECT_LIMIT,
        ));
        Ok(Self {
            connector,
            open: Mutex::default(),
        })
    }

    pub(super) async fn send(self: Arc<Self>, request: http::Request<Body>) -> Result<Response> {
        let limit = if request.method() == http::Method::GET {
            READ_LIMIT
        } else {
            WRITE_LIMIT
        };
        let connection = self.with_room();
        let mut wait = Wait {
            connections: &self,
            on: Some(&connection),
            since: Instant::now(),
        };
        let answer = async {
            let server = request.uri();
            match connection
                .get_or_init(|| Box::pin(self.connect(server.clone())))
                .await
            {
                Ok(Protocol::Http2(link)) => link.send(request, connection.clone()).await,
                Ok(Protocol::Http1(pool)) => Ok(pool
                    .request(request)
                    .await?
                    .map(|body| body.map_err(BoxError::from).boxed_unsync())),
                Err(cause) => Err(cause.as_str().into()),
            }
        };
        let response = timeout(limit, answer).await??;
        wait.on = None;
        Ok(response)
    }

    fn with_room(&self) -> Connection {
        let mut open = self.open.lock();
        open.retain(|connection| match connection.get() {
            Some(Ok(Protocol::Http2(link))) => link.takes_requests(),
            opened => opened.is_none_or(Result::is_ok),
        });
        match open
            .iter()
            .find(|connection| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION)
        {
            Some(connection) => connection.clone(),
            None => open.push_mut(Connection::default()).clone(),
        }
    }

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
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(self.connector.clone());
        Ok(Protocol::Http1(pool.into()))
    }
}

/// Pings take 25 s to find a connection dead, and a Lease runs out sooner. So a call that gives up retires its
/// connection, whose open streams go on.
struct Wait<'a> {
    connections: &'a Connections,
    on: Option<&'a Connection>,
    since: Instant,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(suspect) = self.on.filter(|_| self.since.elapsed() >= SUSPICION) {
            self.connections
                .open
                .lock()
                .retain(|connection| !Arc::ptr_eq(connection, suspect));
        }
    }
}
