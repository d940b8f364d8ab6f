//! Authorizes requests, and reads the credentials again when they have been rotated.

use std::{
    future::ready,
    sync::Arc,
    time::{Duration, SystemTime},
};

use kube::{
    Config,
    client::{Body, ConfigExt},
};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::{task::JoinHandle, time::Instant};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use super::{Request, certificate, connector::Connector, gzip};
use crate::{
    api::kubeconfig::noted_ca_file,
    error::{Result, error_chain},
};

/// The shortest time between two reloads of the credentials. Many requests can fail at once, and
/// each reload may run a credential plugin.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// kube's layers, around a service that answers each request with that same request.
type Authorizer =
    BoxCloneSyncService<http::Request<Body>, http::Response<http::Request<Body>>, BoxError>;

/// The credentials of a client, as they were read at one time.
pub(super) struct Identity {
    authorizer: Authorizer,
    pub(super) connector: Connector,
    pub(super) certificate: Option<CertificateDer<'static>>,
    /// When the certificate should be replaced, or `None` if it had expired before it was read.
    renewal: Option<Renewal>,
}

#[derive(Clone, Copy)]
struct Renewal {
    due_at: SystemTime,
    expires_at: SystemTime,
}

impl Identity {
    /// Reads the credentials that `config` names. This blocks, because it reads files and may run a
    /// credential plugin.
    fn read(config: &Config) -> Result<Self> {
        let authorizer = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service_fn(|request| ready(Ok::<_, BoxError>(http::Response::new(request))));
        let tls = config.rustls_client_config()?;
        let certificate = certificate::client_certificate(&tls);
        let expires_at = certificate.as_deref().and_then(certificate::expiry);
        Ok(Self {
            authorizer: Authorizer::new(authorizer),
            connector: Connector::new(config, &tls)?,
            certificate,
            renewal: expires_at.and_then(Renewal::before),
        })
    }

    /// Gives `request` the server's address, the token and the configured headers. Fails if a
    /// credential plugin fails to renew the token.
    pub(super) async fn authorize(&self, request: http::Request<Body>) -> Result<Request> {
        let request = self.authorizer.clone().oneshot(request).await?.into_body();
        let (head, body) = request.into_parts();
        Ok(Request::from_parts(head, body.collect_bytes().await?))
    }
}

impl Renewal {
    /// Plans a reload for when four fifths of the certificate's remaining life have passed. If that
    /// reload finds the same certificate, the next is planned in the same way.
    fn before(expires_at: SystemTime) -> Option<Self> {
        let remaining = expires_at.duration_since(SystemTime::now()).ok()?;
        Some(Self {
            due_at: expires_at - remaining / 5,
            expires_at,
        })
    }
}

/// A client's current [`Identity`], and the means to replace it.
pub(super) struct Credentials {
    config: Config,
    state: Mutex<State>,
}

struct State {
    identity: Arc<Identity>,
    /// When the latest reload began, whether or not it succeeded.
    last_reload: Option<Instant>,
    is_reloading: bool,
}

impl Credentials {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let mut config = config.clone();
        // That header is a setting of the client, which sends it only with lists.
        config.headers.retain(|it| !gzip::is_request_for_gzip(it));
        let state = State {
            identity: Arc::new(Identity::read(&config)?),
            last_reload: None,
            is_reloading: false,
        };
        Ok(Self {
            config,
            state: Mutex::new(state),
        })
    }

    pub(super) fn identity(&self) -> Arc<Identity> {
        self.state.lock().identity.clone()
    }

    /// Returns the identity for a new request. If the certificate will soon expire, this starts a
    /// reload, and waits for it only if the certificate has expired already.
    pub(super) async fn fresh_identity(self: &Arc<Self>) -> Arc<Identity> {
        let identity = self.identity();
        let Some(renewal) = identity.renewal else {
            return identity;
        };
        let now = SystemTime::now();
        if now >= renewal.due_at
            && let Some(reload) = self.start_reload()
            && now >= renewal.expires_at
        {
            _ = reload.await;
            return self.identity();
        }
        identity
    }

    /// Reads the credentials again, and returns `true` if that has succeeded. Does nothing while
    /// another reload is running, or within [`RELOAD_INTERVAL`] of the start of the last one.
    pub(super) async fn reload(self: &Arc<Self>) -> bool {
        match self.start_reload() {
            Some(reload) => reload.await.unwrap_or(false),
            None => false,
        }
    }

    /// Starts a reload on another thread, where it finishes even if the request is cancelled.
    fn start_reload(self: &Arc<Self>) -> Option<JoinHandle<bool>> {
        let mut state = self.state.lock();
        let is_recent = |at: Instant| at.elapsed() < RELOAD_INTERVAL;
        if state.is_reloading || state.last_reload.is_some_and(is_recent) {
            return None;
        }
        state.is_reloading = true;
        state.last_reload = Some(Instant::now());
        drop(state);
        let reload = Reload(self.clone());
        Some(tokio::task::spawn_blocking(move || reload.run()))
    }
}

/// A reload in progress. Dropping it allows the next one, even if it has panicked or never run.
struct Reload(Arc<Credentials>);

impl Reload {
    /// If the credentials cannot be read, this logs a warning and keeps the old ones.
    fn run(self) -> bool {
        let mut config = self.0.config.clone();
        if config.root_cert_file.is_none() {
            config.root_cert_file = noted_ca_file(&config).filter(|file| file.exists());
        }
        match Identity::read(&config) {
            Ok(identity) => {
                self.0.state.lock().identity = Arc::new(identity);
                true
            }
            Err(error) => {
                let error = error_chain(&*error);
                tracing::warn!(error, "cannot read the credentials again");
                false
            }
        }
    }
}

impl Drop for Reload {
    fn drop(&mut self) {
        self.0.state.lock().is_reloading = false;
    }
}
