//! Serves the inspector, a read-only web page that explains the state of each primary.
//!
//! `server.rs` has the HTTP routes, `view.rs` builds the JSON that they return, and `page.js` draws
//! that JSON in the browser.

#[cfg(feature = "admin")]
mod server;
#[cfg(feature = "admin")]
mod view;

#[cfg(feature = "admin")]
pub(super) use server::routes;
