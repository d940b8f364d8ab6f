//! Builds a kube `Client` that detects dead connections and reloads its credentials.

mod connections;
mod http2;
mod pace;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use connections::{Connections, READ_TIMEOUT, Response};
use kube::{
    Client, Config,
    client::{Body, ClientBuilder, ConfigExt},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt, timeout::TimeoutLayer, util::BoxCloneService};

use super::infer_config;
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    telemetry,
    util::install_crypto_provider,
};

/// The shortest time between two reloads of the credentials. Many requests can get a 401 response
/// at once, and each reload may run a credential plugin.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// A service that sends requests to the API server with one set of credentials.
type Transport = BoxCloneService<http::Request<Body>, Response, BoxError>;

/// A request extension that asks the client for its configuration, from which a second client can
/// be built. Only a client from [`client_for`] answers.
#[derive(Clone, Default)]
pub(crate) struct ConfigRequest(pub(crate) Arc<OnceLock<Arc<Config>>>);

/// Creates a client for the cluster that `KUBECONFIG`, `~/.kube/config` or the pod's service
/// account points to.
///
/// The client differs from kube's default client in these ways:
///
/// - It detects a dead connection. It uses HTTP/2, sends a ping every 15 s and waits 10 s for the
///   reply. It also stops waiting for a response once the API server would have timed out.
/// - It never resends a request by itself. Each write is therefore sent once, and your layers
///   decide whether to retry.
/// - After a 401 Unauthorized response, it reads its token file and client certificate again, or
///   runs its credential plugin again.
///
/// TLS uses the rustls provider that the program has installed, or ring if there is none.
///
/// Through a proxy, the client uses HTTP/1.1. It then has the timeout, but sends no pings and does
/// not reload its credentials after a 401. Calls that upgrade the connection (`exec`, `attach` and
/// `portforward`) need a client that kube has built.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if there is neither a valid kubeconfig nor a service account, or
/// if the certificates, credentials or proxy in the configuration are unusable. This function does
/// not contact the cluster.
pub async fn client() -> Result<Client, Error> {
    client_for(infer_config().await?)
}

/// Creates a client for `config`, with the behaviour that [`client`] describes. Call this function
/// inside a tokio runtime.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if the certificates, credentials or proxy in `config` are
/// unusable. This function does not contact the cluster.
pub fn client_for(config: Config) -> Result<Client, Error> {
    install_crypto_provider();
    let url = config.cluster_url.clone();
    let client = if config.proxy_url.is_some() {
        proxied_client(config)
    } else {
        direct_client(config)
    };
    client.map_err(|error| {
        Error::cannot(
            ErrorKind::Config,
            "make a client for",
            url,
            error_chain(&*error),
        )
        .remedy("check the certificates, credentials and proxy in the kubeconfig")
    })
}

/// Builds kube's own client, which supports proxies, with a timeout and without kube's retries.
fn proxied_client(mut config: Config) -> Result<Client> {
    config.default_retry = false;
    Ok(ClientBuilder::try_from(config)?
        .with_layer(&TimeoutLayer::new(READ_TIMEOUT))
        .build())
}

/// Builds a client that connects directly to the API server, and that reloads its credentials after
/// a 401 response. By itself, kube reads a token file only once a minute, and never reads a client
/// certificate again.
fn direct_client(config: Config) -> Result<Client> {
    let session = Arc::new(Mutex::new(Session {
        transport: transport(&config)?,
        last_reload: None,
    }));
    let namespace = config.default_namespace.clone();
    let config = Arc::new(config);
    let service = tower::service_fn(move |request: http::Request<Body>| {
        if let Some(ConfigRequest(answer)) = request.extensions().get() {
            _ = answer.set(config.clone());
        }
        let session = session.clone();
        let config = config.clone();
        let transport = session.lock().transport.clone();
        let response = transport.oneshot(request);
        async move {
            let response = response.await?;
            let is_unauthorized = response.status() == http::StatusCode::UNAUTHORIZED;
            if is_unauthorized && session.lock().claim_reload() {
                // The caller still gets this 401. Only later requests use the new credentials.
                reload_credentials(&session, config).await?;
            }
            Ok::<_, BoxError>(response)
        }
    });
    Ok(Client::new(service, namespace))
}

/// The part of a client that changes when the credentials are reloaded.
struct Session {
    transport: Transport,
    /// When the latest reload of the credentials began, whether or not it succeeded.
    last_reload: Option<Instant>,
}

impl Session {
    /// Returns `true` if the caller should reload the credentials now. After that, it returns
    /// `false` to every caller for [`RELOAD_INTERVAL`].
    fn claim_reload(&mut self) -> bool {
        let is_due = self
            .last_reload
            .is_none_or(|at| at.elapsed() >= RELOAD_INTERVAL);
        if is_due {
            self.last_reload = Some(Instant::now());
        }
        is_due
    }
}

/// Gives the session a new transport, with freshly read credentials and new connections. If the
/// credentials cannot be read, this logs a warning and keeps the old transport.
async fn reload_credentials(session: &Mutex<Session>, config: Arc<Config>) -> Result<()> {
    // Building a transport blocks, because it reads files and may run a credential plugin.
    match tokio::task::spawn_blocking(move || transport(&config)).await? {
        Ok(transport) => session.lock().transport = transport,
        Err(error) => tracing::warn!(
            error = error_chain(&*error),
            "cannot read the credentials again"
        ),
    }
    Ok(())
}

/// Reads the credentials that `config` names, and builds a service that sends requests with them.
fn transport(config: &Config) -> Result<Transport> {
    let connections = Arc::new(Connections::new(config)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |mut request: http::Request<Body>| {
            // lapstrake's own requests already have this header. Adding it here covers the requests
            // that users make directly through the client.
            if !request.headers().contains_key("traceparent") {
                telemetry::propagate(request.headers_mut());
            }
            connections.clone().send(request)
        });
    Ok(BoxCloneService::new(service))
}
