//! A read-only page that says why each primary is as it is.

#[cfg(feature = "admin")]
mod server;
#[cfg(feature = "admin")]
mod view;

#[cfg(feature = "admin")]
pub(crate) use server::routes;
