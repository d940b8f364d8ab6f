//! The contract between the runtime, layers and handlers.

mod declaration;
mod declared;
mod from_fn;
mod handler;
mod order;
mod registration;
mod request;
mod rights;
mod spelling;

use crate::{error::Result, queue::Action};
pub use declaration::Declaration;
pub use declared::{Declared, DeclaredLayer};
pub use from_fn::{FromFn, FromFnLayer, Next, Stack, from_fn};
pub(crate) use handler::catch_panic;
pub use handler::{Handler, HandlerFuture, HandlerOutput, no_handler};
pub(crate) use order::{OrderCheck, check_order, report_mistakes};
pub(crate) use registration::collect;
pub use request::Request;
pub(crate) use rights::Reach;
pub use rights::Right;

/// The future of a pass, as the built-in layers return it.
pub type PassFuture = futures::future::BoxFuture<'static, Result<Action>>;
