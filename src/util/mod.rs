//! Utilities that know nothing of Kubernetes.

mod function;
mod limiter;
#[cfg(feature = "admin")]
mod listen;
mod pointer;
mod slots;
pub(crate) mod table;
mod tls;

pub(crate) use function::Function;
pub(crate) use limiter::Limiter;
#[cfg(feature = "admin")]
pub(crate) use listen::listen;
pub(crate) use pointer::pointer_to;
pub(crate) use slots::Slots;
pub(crate) use tls::install_crypto_provider;
