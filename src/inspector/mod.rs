//! A read-only page that says why each primary is as it is.

mod history;
#[cfg(feature = "admin")]
mod server;
#[cfg(feature = "admin")]
mod view;

pub use history::Progress;
pub(crate) use history::Recording;
#[cfg(feature = "admin")]
pub(crate) use server::routes;
