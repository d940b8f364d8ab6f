use std::{error::Error as _, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        self,
        connect::{Connection as _, HttpConnector},
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ClientBuilder, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout_at},
};
use tower::{
    BoxError, Service, ServiceBuilder, ServiceExt,
    timeout::{Timeout, TimeoutLayer},
    util::{BoxCloneService, BoxCloneSyncService},
};

use crate::{Error, ErrorKind, Result, report};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long the answer to a read may take to begin, and to a write. The server itself gives up after 60 s and 34 s.
const READ_LIMIT: Duration = Duration::from_secs(65);
const WRITE_LIMIT: Duration = Duration::from_secs(35);
/// A connection that has kept a caller waiting this long, in vain, gets no more requests.
const SUSPICION: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_LIMIT: Duration = Duration::from_secs(10);
const RENEWAL_PAUSE: Duration = Duration::from_secs(2);
/// Servers allow as few as 100 streams on a connection, and hyper queues the rest, behind watches that never end.
const STREAMS_PER_CONNECTION: usize = 90;

/// A client for the cluster that `KUBECONFIG`, `~/.kube/config` or the pod's service account points to.
///
/// Unlike kube's default client it notices a dead connection: it speaks HTTP/2, pings after 15 s of silence and
/// waits 10 s for the reply, and gives up on an answer when the server would have. It resends nothing by itself, so that a write is
/// sent once and retries are the stack's to decide.
///
/// After a 401 it reads its token file and certificate, or runs its plugin, again.
///
/// TLS uses the rustls provider that the program has installed, or else ring.
///
/// Through a proxy it speaks HTTP/1.1, and so has the time limit but no pings. Calls that upgrade the connection
/// (`exec`, `attach`, `portforward`) need a client of kube's own.
pub async fn client() -> Result<Client, Error> {
    let config = Config::infer().await.map_err(|error| {
        let cause = error.source().and_then(|source| source.downcast_ref()).map_or_else(|| report(&error), describe);
        Error::cannot(
            ErrorKind::Config,
            "find",
            "a cluster",
            format!("this is not a pod with a service account, and {cause}"),
        )
        .remedy("point KUBECONFIG at a valid kubeconfig")
    })?;
    client_for(config)
}

/// Reads the current context of a kubeconfig file, for [`client_for`].
pub async fn read_kubeconfig(path: impl AsRef<Path>) -> Result<Config, Error> {
    let path = path.as_ref();
    let read =
        async { Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await };
    read.await.map_err(|error| {
        Error::cannot(ErrorKind::Config, "use", path.display(), describe(&error))
            .remedy("give the path of a valid kubeconfig")
    })
}

fn describe(error: &KubeconfigError) -> String {
    match error {
        // The parser's own message quotes the lines around the fault, which may hold a token.
        KubeconfigError::Parse(error) => {
            let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
            format!("the kubeconfig is malformed{}", place.unwrap_or_default())
        }
        KubeconfigError::ReadConfig(error, path) => format!("the kubeconfig {} is unreadable: {error}", path.display()),
        other => format!("the kubeconfig is incomplete: {}", report(other)),
    }
}

/// The same client as [`client`], for a configuration of your own. Call it inside a tokio runtime.
pub fn client_for(config: Config) -> Result<Client, Error> {
    choose_cryptography();
    let url = config.cluster_url.clone();
    let client = if config.proxy_url.is_some() { through_proxy(config) } else { renewing(config) };
    client.map_err(|error| {
        Error::cannot(ErrorKind::Config, "make a client for", url, report(&*error))
            .remedy("check the certificates, credentials and proxy in the kubeconfig")
    })
}

/// rustls panics if a program's crates enable two providers and nobody picks one. This picks kube's default, unless
/// the program has picked already.
#[allow(deprecated, reason = "kube's default provider, so that a build needs no second one")]
pub(crate) fn choose_cryptography() {
    _ = rustls::crypto::ring::default_provider().install_default();
}

fn through_proxy(mut config: Config) -> Result<Client> {
    config.default_retry = false;
    Ok(ClientBuilder::try_from(config)?.with_layer(&TimeoutLayer::new(READ_LIMIT)).build())
}

/// kube reads a token file once a minute, and a certificate never again.
fn renewing(config: Config) -> Result<Client> {
    let current = Arc::new(Mutex::new((direct(&config)?, None::<Instant>)));
    let (namespace, config) = (config.default_namespace.clone(), Arc::new(config));
    let service = tower::service_fn(move |request| {
        let (current, config) = (current.clone(), config.clone());
        let answer = current.lock().0.clone().oneshot(request);
        async move {
            let response = answer.await?;
            let is_due = || {
                let renewed = &mut current.lock().1;
                renewed
                    .is_none_or(|at| at.elapsed() >= RENEWAL_PAUSE)
                    .then(|| *renewed = Some(Instant::now()))
                    .is_some()
            };
            if response.status() == http::StatusCode::UNAUTHORIZED && is_due() {
                match tokio::task::spawn_blocking(move || direct(&config)).await? {
                    Ok(renewed) => current.lock().0 = renewed,
                    Err(error) => tracing::warn!(error = report(&*error), "cannot read the credentials again"),
                }
            }
            Ok::<_, BoxError>(response)
        }
    });
    Ok(Client::new(service, namespace))
}

type Transport = BoxCloneService<http::Request<Body>, http::Response<UnsyncBoxBody<Bytes, BoxError>>, BoxError>;

fn direct(config: &Config) -> Result<Transport> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // Shared among the addresses of the name, so that a dead one leaves time for the next.
    tcp.set_connect_timeout(Some(CONNECT_LIMIT / 2));
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let connections = Arc::new(Connections {
        connector: Connector::new(Timeout::new(tls.enable_all_versions().wrap_connector(tcp), CONNECT_LIMIT)),
        speaks_http2: OnceCell::new(),
        open: Mutex::default(),
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |mut request: http::Request<Body>| {
            // For the requests that users make themselves.
            if !request.headers().contains_key("traceparent") {
                crate::telemetry::propagate(request.headers_mut());
            }
            let connections = connections.clone();
            let limit = if request.method() == http::Method::GET { READ_LIMIT } else { WRITE_LIMIT };
            async move {
                let deadline = Instant::now() + limit;
                let connection = timeout_at(deadline, connections.with_room(request.uri())).await??;
                let mut wait = Wait { connections, on: Some(connection.clone()), since: Instant::now() };
                let response = timeout_at(deadline, connection.request(request)).await??;
                wait.end();
                // The stream is in use for as long as its body is.
                Ok::<_, BoxError>(response.map(|body| {
                    body.map_frame(move |frame| {
                        let _in_use = &connection;
                        frame
                    })
                    .map_err(BoxError::from)
                    .boxed_unsync()
                }))
            }
        });
    Ok(BoxCloneService::new(service))
}

/// A hyper client keeps one HTTP/2 connection to a server. Each stream on it holds a clone of the `Arc`.
type Connection = Arc<legacy::Client<Connector, Body>>;
type Connector =
    BoxCloneSyncService<http::Uri, <HttpsConnector<HttpConnector> as Service<http::Uri>>::Response, BoxError>;

struct Connections {
    connector: Connector,
    speaks_http2: OnceCell<bool>,
    open: Mutex<Vec<Connection>>,
}

/// Pings take 25 s to find a connection dead, and a Lease runs out sooner. So a call that gives up retires its
/// connection, whose open streams go on.
struct Wait {
    connections: Arc<Connections>,
    on: Option<Connection>,
    since: Instant,
}

impl Wait {
    fn end(&mut self) {
        self.on = None;
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Some(suspect) = self.on.take().filter(|_| self.since.elapsed() >= SUSPICION) {
            self.connections.open.lock().retain(|connection| !Arc::ptr_eq(connection, &suspect));
        }
    }
}

impl Connections {
    async fn with_room(&self, server: &http::Uri) -> Result<Connection> {
        // Unless hyper knows the protocol beforehand, it makes a handshake for each waiting request and keeps one.
        let ask = async || {
            Ok::<_, BoxError>(self.connector.clone().oneshot(server.clone()).await?.connected().is_negotiated_h2())
        };
        let speaks_http2 = *self.speaks_http2.get_or_try_init(ask).await?;
        let mut open = self.open.lock();
        if let Some(connection) = open.iter().find(|connection| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION)
        {
            return Ok(connection.clone());
        }
        let client = legacy::Client::builder(TokioExecutor::new())
            .http2_only(speaks_http2)
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_LIMIT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector.clone());
        Ok(open.push_mut(Arc::new(client)).clone())
    }
}
