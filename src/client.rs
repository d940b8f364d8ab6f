use std::{error::Error as _, path::Path, sync::Arc, time::Duration};

use http_body_util::BodyExt;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ClientBuilder, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder, timeout::TimeoutLayer};

use crate::{Error, ErrorKind, Result, report};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long an answer may take to begin.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_LIMIT: Duration = Duration::from_secs(10);
/// Servers allow as few as 100 streams on a connection, and hyper queues the rest, behind watches that never end.
const STREAMS_PER_CONNECTION: usize = 90;

/// A client for the cluster that `KUBECONFIG`, `~/.kube/config` or the pod's service account points to.
///
/// Unlike kube's default client it notices a dead connection: it speaks HTTP/2, pings after 15 s of silence and
/// waits 10 s for the reply, and gives every answer 30 s to begin. It resends nothing by itself, so that a write is
/// sent once and retries are the stack's to decide.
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
    let client = if config.proxy_url.is_some() { through_proxy(config) } else { direct(&config) };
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
    Ok(ClientBuilder::try_from(config)?.with_layer(&TimeoutLayer::new(ANSWER_LIMIT)).build())
}

fn direct(config: &Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_LIMIT));
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let connections =
        Arc::new(Connections { connector: tls.enable_all_versions().wrap_connector(tcp), open: Mutex::default() });
    let service = ServiceBuilder::new()
        .timeout(ANSWER_LIMIT)
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |mut request: http::Request<Body>| {
            // For the requests that users make themselves.
            if !request.headers().contains_key("traceparent") {
                crate::telemetry::propagate(request.headers_mut());
            }
            let connection = connections.with_room();
            async move {
                let response = connection.request(request).await?;
                // The stream is in use for as long as its body is.
                Ok::<_, BoxError>(response.map(|body| {
                    body.map_frame(move |frame| {
                        let _in_use = &connection;
                        frame
                    })
                }))
            }
        });
    Ok(Client::new(service, &config.default_namespace))
}

/// A hyper client keeps one HTTP/2 connection to a server. Each stream on it holds a clone of the `Arc`.
type Connection = Arc<legacy::Client<HttpsConnector<HttpConnector>, Body>>;

struct Connections {
    connector: HttpsConnector<HttpConnector>,
    open: Mutex<Vec<Connection>>,
}

impl Connections {
    fn with_room(&self) -> Connection {
        let mut open = self.open.lock();
        if let Some(connection) = open.iter().find(|connection| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION)
        {
            return connection.clone();
        }
        let client = legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_LIMIT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector.clone());
        open.push_mut(Arc::new(client)).clone()
    }
}
