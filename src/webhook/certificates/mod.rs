//! Provides the certificate that the webhooks are served with, and keeps the API server trusting it.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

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
        Vec::new()
    }
}

/// One replica's current certificate.
#[derive(Debug, Default)]
pub(crate) struct Certificates {}

impl Certificates {
    /// Loads or makes the certificate, and keeps it and the bundles up to date, for ever.
    pub(crate) async fn maintain(self: Arc<Self>, _: Cluster, _: CertificatePlan) -> Infallible {
        std::future::pending().await
    }

    /// Returns `true` if this replica has a certificate that the API server has been told to trust.
    pub(crate) fn is_ready(&self) -> bool {
        false
    }

    /// Returns what is going wrong now, if anything is.
    pub(crate) fn failure(&self) -> Option<Arc<Error>> {
        None
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        None
    }
}

/// Returns the program's rustls provider, which is ring unless the program has installed another.
pub(super) fn crypto_provider() -> Result<Arc<CryptoProvider>, Error> {
    install_crypto_provider();
    let provider = CryptoProvider::get_default().cloned();
    provider
        .ok_or_else(|| Error::cannot(ErrorKind::Config, "serve", "TLS", "rustls has no provider"))
}
