/// rustls panics if a program's crates enable two providers and nobody picks one. This picks kube's default, unless
/// the program has picked already.
#[allow(
    deprecated,
    reason = "kube's default provider, so that a build needs no second one"
)]
pub(crate) fn choose_cryptography() {
    _ = rustls::crypto::ring::default_provider().install_default();
}
