//! Serves the inspector, a read-only web page that explains the state of each primary.
//!
//! `server.rs` has the HTTP routes, `view.rs` builds the JSON that they return, and `row.rs` works out
//! the state of each primary. In the browser, `page.js` fetches that JSON, `draw.js` makes elements of it,
//! and `dom.js` puts what has changed into the document.

#[cfg(feature = "admin")]
mod row;
#[cfg(feature = "admin")]
mod server;
#[cfg(feature = "admin")]
mod view;

#[cfg(feature = "admin")]
pub(super) use server::routes;
