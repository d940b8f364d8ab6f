//! The contract between the runtime, layers and handlers.
//!
//! A controller calls its [`Stack`] with a [`Request`] for each reconcile. The request goes down
//! through the layers to the [`Handler`]. A layer can describe itself to the controller with a
//! [`Declaration`].

mod declaration;
mod declared;
mod from_fn;
mod handler;
mod next;
mod order;
mod registration;
mod request;
mod rights;
mod spelling;

use crate::{error::Result, queue::Action};
pub use declaration::Declaration;
pub use declared::{Declared, DeclaredLayer};
pub use from_fn::{FromFn, FromFnLayer, from_fn};
pub(crate) use handler::catch_panic;
pub use handler::{Handler, HandlerFuture, HandlerOutput, no_handler};
pub use next::{Next, Stack};
pub(crate) use order::{OrderCheck, check_order, report_mistakes};
pub(crate) use registration::collect;
pub use request::Request;
pub use rights::Right;
pub(crate) use rights::RightScope;

/// The boxed future of one reconcile. The services of the built-in layers return this type.
pub type PassFuture = futures::future::BoxFuture<'static, Result<Action>>;
