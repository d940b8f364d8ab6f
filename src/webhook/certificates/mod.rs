//! Provides the certificate that the webhooks are served with, and keeps the API server trusting it.
//!
//! | File | Job |
//! |---|---|
//! | [`rotation`] | Decides what to serve, when to issue, and what each bundle must hold |
//! | [`upkeep`], [`watched`] | Watch the Secret and the bundles, and carry out those decisions |
//! | [`secret`], [`bundle`] | Read and write the Secret, and the objects that have a `caBundle` |
//! | [`credential`] | Makes and parses certificates and keys |
//! | [`pacing`], [`clock`] | Space out the writes, and tell the API server's time |
//! | [`files`] | Reads a certificate that somebody else provides |

mod bundle;
mod clock;
mod credential;
mod files;
mod pacing;
mod rotation;
mod secret;
mod upkeep;
mod watched;

use std::{
    convert::Infallible,
    fmt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::core::v1::Secret;
use parking_lot::RwLock;
use rustls::{
    crypto::CryptoProvider,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::WebhookService;
use crate::{
    error::{Error, ErrorKind},
    object::Cluster,
    stack::Right,
    util::install_crypto_provider,
};
use credential::Leaf;

/// The field manager of each write to the Secret and to a `caBundle`.
const FIELD_MANAGER: &str = "lapstrake-certificates";

/// Where the certificate comes from, and who must trust it.
#[derive(Clone, Debug)]
pub(crate) struct CertificatePlan {
    pub(crate) service: WebhookService,
    pub(crate) source: CertificateSource,
    pub(crate) trusters: Vec<Truster>,
}

#[derive(Clone, Debug)]
pub(crate) enum CertificateSource {
    /// The replicas make certificates that last for `lifetime`, and keep them in a Secret.
    Secret { lifetime: Duration },
    /// Somebody else keeps `tls.crt` and `tls.key` in this folder, and injects the CA.
    Files(PathBuf),
}

/// An object with a `caBundle` for our Service, by its name.
#[derive(Clone, Debug)]
pub(crate) enum Truster {
    Mutating(String),
    Validating(String),
    Crd(String),
}

impl CertificatePlan {
    /// Returns the RBAC permissions that carrying out the plan takes.
    pub(crate) fn rights(&self) -> Vec<Right> {
        if matches!(self.source, CertificateSource::Files(_)) {
            return Vec::new();
        }
        // RBAC applies `resourceNames` to a list or watch that selects one name, but not to a create.
        const VERBS: &[&str] = &["list", "watch", "patch"];
        let secret = Right::of::<Secret>(VERBS).named([&self.service.name]);
        let mut rights = vec![
            Right::of::<Secret>(&["create"]).in_own_namespace(),
            secret.in_own_namespace(),
        ];
        for truster in &self.trusters {
            rights.push(Right::untyped(truster.kind(), VERBS).named([truster.name()]));
        }
        rights
    }
}

/// One replica's current certificate.
#[derive(Default)]
pub(crate) struct Certificates(RwLock<State>);

#[derive(Default)]
struct State {
    leaf: Option<Leaf>,
    is_ready: bool,
    failures: Vec<Arc<Error>>,
}

impl Certificates {
    /// Loads or makes the certificate, and keeps it and the bundles up to date, for ever.
    pub(crate) async fn maintain(
        self: Arc<Self>,
        cluster: Cluster,
        plan: CertificatePlan,
    ) -> Infallible {
        match &plan.source {
            CertificateSource::Secret { lifetime } => {
                upkeep::run(&self, &cluster, &plan, *lifetime).await
            }
            CertificateSource::Files(folder) => files::follow(&self, &plan.service, folder).await,
        }
    }

    /// Returns `true` if this replica has a certificate that the API server has been told to trust.
    pub(crate) fn is_ready(&self) -> bool {
        self.0.read().is_ready
    }

    /// Returns what is going wrong now, if anything is. Of several failures, this is the one that
    /// is nearest to the cause.
    pub(crate) fn failure(&self) -> Option<Arc<Error>> {
        self.0.read().failures.first().cloned()
    }

    /// Makes `state` the current one, and tells the log and the metrics what has changed.
    fn publish(&self, service: &WebhookService, state: State) {
        let mut current = self.0.write();
        let labels = [("service", service.name.clone())];
        if let Some(leaf) = &state.leaf {
            let expiry = leaf.validity.end.duration_since(SystemTime::UNIX_EPOCH);
            metrics::gauge!(
                "lapstrake_webhook_certificate_expiration_timestamp_seconds",
                &labels
            )
            .set(expiry.unwrap_or_default());
            let old_chain = current.leaf.as_ref().map(|old| &old.key.cert);
            if old_chain != Some(&leaf.key.cert) {
                let expires = clock::display(leaf.validity.end);
                tracing::info!(service = service.name, expires, "serving a certificate");
                metrics::counter!("lapstrake_webhook_certificate_rotations_total", &labels)
                    .increment(old_chain.is_some().into());
            }
        }
        metrics::gauge!("lapstrake_webhook_certificate_failures", &labels)
            .set(state.failures.len() as f64);
        for error in &state.failures {
            let message = error.to_string();
            let mut known = current.failures.iter();
            if !known.any(|known| known.to_string() == message) {
                tracing::warn!(%error, "the webhooks' certificate needs attention");
            }
        }
        *current = state;
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().leaf.as_ref()?.key.clone())
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificates")
            .field("is_ready", &self.is_ready())
            .finish_non_exhaustive()
    }
}

/// Returns the program's rustls provider, which is ring unless the program has installed another.
pub(super) fn crypto_provider() -> Result<Arc<CryptoProvider>, Error> {
    install_crypto_provider();
    let provider = CryptoProvider::get_default().cloned();
    provider
        .ok_or_else(|| Error::cannot(ErrorKind::Config, "serve", "TLS", "rustls has no provider"))
}
