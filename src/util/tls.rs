//! Selects the cryptography provider that rustls uses.

/// Installs ring, which is kube's default, as the process's rustls provider. Does nothing if the
/// program has already installed a provider.
///
/// Without this call, rustls panics in a program whose crates enable two providers and select
/// neither.
#[allow(
    deprecated,
    reason = "kube's default provider, so that a build needs no second one"
)]
pub(crate) fn install_crypto_provider() {
    _ = rustls::crypto::ring::default_provider().install_default();
}
