//! Opens sockets to the API server, through a proxy if there is one, and secures them with TLS.

use std::{error::Error as StdError, io, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::future::BoxFuture;
use http::{HeaderValue, Uri};
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream,
    builderstates::WantsProtocols1,
};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{
        self,
        connect::{
            HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{Config, client::Body};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use super::timeouts::Timeouts;
use crate::error::Result;

/// How long a socket is silent before the kernel probes it, and the time between probes. HTTP/1.1
/// has no pings, so only these probes reveal that its peer is gone.
const KEEPALIVE: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 2;
/// How long an unused HTTP/1.1 connection is kept. A request that crosses the gateway's closing of
/// such a connection cannot be resent, so this is shorter than the usual gateway's 60 s.
const HTTP1_IDLE_LIMIT: Duration = Duration::from_secs(30);

/// A socket that leads to the server. It has TLS of its own if it goes through an `https` proxy.
type Route = MaybeHttpsStream<TokioIo<TcpStream>>;
/// A socket to the server, with TLS if the server's URL is `https`.
pub(super) type Socket = MaybeHttpsStream<Route>;
type Connect<T> = BoxCloneSyncService<Uri, T, BoxError>;

/// hyper's own pool of HTTP/1.1 connections.
pub(super) type Http1 = legacy::Client<TimeoutConnector<Connect<Socket>>, Body>;

/// Opens sockets to one server with one TLS configuration.
pub(super) struct Connector {
    server: Uri,
    any_version: Connect<Socket>,
    only_http1: Connect<Socket>,
    timeouts: Timeouts,
}

impl Connector {
    /// Fails if the proxy's URL or the TLS server name in `config` is unusable.
    pub(super) fn new(config: &Config, tls: &ClientConfig) -> Result<Self> {
        let timeouts = Timeouts::new(config);
        let route = route(config, tls, timeouts)?;
        let any_version = with_tls(config, tls)?.enable_all_versions();
        let only_http1 = with_tls(config, tls)?.enable_http1();
        Ok(Self {
            server: config.cluster_url.clone(),
            any_version: Connect::new(any_version.wrap_connector(route.clone())),
            only_http1: Connect::new(only_http1.wrap_connector(route)),
            timeouts,
        })
    }

    /// Opens a socket on which HTTP/2 is offered. The caller sets the time limit.
    pub(super) fn connect(&self) -> BoxFuture<'static, Result<Socket>> {
        Box::pin(self.any_version.clone().oneshot(self.server.clone()))
    }

    /// Creates an empty pool of HTTP/1.1 connections.
    pub(super) fn http1(&self) -> Http1 {
        let mut connector = TimeoutConnector::new(self.only_http1.clone());
        connector.set_connect_timeout(Some(self.timeouts.connect));
        connector.set_write_timeout(self.timeouts.write);
        legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(HTTP1_IDLE_LIMIT)
            .build(connector)
    }
}

fn with_tls(config: &Config, tls: &ClientConfig) -> Result<HttpsConnectorBuilder<WantsProtocols1>> {
    let builder = HttpsConnectorBuilder::new()
        .with_tls_config(tls.clone())
        .https_or_http();
    Ok(match config.tls_server_name.clone() {
        Some(name) => {
            builder.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?))
        }
        None => builder,
    })
}

/// Builds the service that reaches the server, directly or through the proxy in `config`.
fn route(config: &Config, tls: &ClientConfig, timeouts: Timeouts) -> Result<Connect<Route>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    // hyper divides this time among the addresses that the host name resolves to, so an
    // unreachable address leaves time to try the next address.
    tcp.set_connect_timeout(Some(timeouts.reach));

    let Some(proxy) = &config.proxy_url else {
        let direct = tcp.map_response(Route::Http);
        return Ok(Connect::new(direct.map_err(BoxError::from)));
    };
    match proxy.scheme_str() {
        Some("socks5" | "socks5h") => {
            let socks = SocksV5::new(proxy.clone(), tcp).map_response(Route::Http);
            Ok(Connect::new(socks.map_err(BoxError::from)))
        }
        Some("http" | "https") => {
            // As in kube's client, an `https` proxy is verified with the cluster's TLS settings.
            let to_proxy = with_tls(config, tls)?.enable_http1().wrap_connector(tcp);
            let mut tunnel = Tunnel::new(proxy.clone(), to_proxy);
            if let Some(credentials) = proxy_credentials(proxy) {
                tunnel = tunnel.with_auth(credentials);
            }
            Ok(Connect::new(tunnel.map_err(BoxError::from)))
        }
        // The URL is left out of the message, because it may contain a password.
        _ => Err("the proxy's URL must begin with http, https, socks5 or socks5h".into()),
    }
}

/// Returns the `Proxy-Authorization` header for the user and password in a proxy's URL.
fn proxy_credentials(proxy: &Uri) -> Option<HeaderValue> {
    let (user_and_password, _) = proxy.authority()?.as_str().rsplit_once('@')?;
    let decoded: Vec<u8> = percent_decode_str(user_and_password).collect();
    format!("Basic {}", STANDARD.encode(decoded)).parse().ok()
}

/// Returns `true` if `error` says that one side has rejected the other's certificate, or that TLS
/// has failed in another way. rustls reports all of those as invalid data.
pub(super) fn is_tls_failure(error: &(dyn StdError + 'static)) -> bool {
    let cause = match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::InvalidData => return true,
        // The `source` of an I/O error skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    };
    cause.is_some_and(is_tls_failure)
}
