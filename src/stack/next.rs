//! The bounds on a stack of layers, and the handle with which a layer calls the layers below it.

use std::{fmt, mem};

use futures::{FutureExt, TryFutureExt};
use tower::{BoxError, Service};

use super::{PassFuture, Request};
use crate::{pass::Reached, queue::Action};

/// A tower service that reconciles objects of type `K`.
///
/// This trait is shorthand for a set of bounds. Every `Service<Request<K>, Response = Action>` that
/// is `Clone`, `Send` and `'static` implements it.
#[diagnostic::on_unimplemented(
    message = "this stack cannot run passes over `{K}`",
    note = "it must be a `Service<Request<{K}>, Response = Action>` that is \
            `Clone + Send + 'static`",
    note = "tower's `boxed` and `rate_limit` are not `Clone`: use `boxed_clone`, or put `buffer` \
            above them",
    note = "a cleanup or a `from_fn` function in it must be written for `{K}` too"
)]
pub trait Stack<K>:
    Service<Request<K>, Response = Action, Error: Into<BoxError> + 'static, Future: Send + 'static>
    + Clone
    + Send
    + 'static
{
}

impl<K, S> Stack<K> for S where
    S: Service<
            Request<K>,
            Response = Action,
            Error: Into<BoxError> + 'static,
            Future: Send + 'static,
        > + Clone
        + Send
        + 'static
{
}

/// The part of a stack that is below a layer: the inner layers and the handler. It has been polled
/// ready, and can be called once.
pub struct Next<K>(Box<dyn FnOnce(Request<K>) -> PassFuture + Send>);

impl<K: 'static> Next<K> {
    /// Takes the `inner` service that was polled ready, and leaves a clone in its place for the
    /// next reconcile.
    ///
    /// Use this in a `Service::call` that must await something before it calls its inner service.
    /// Calling a clone would be wrong, because the clone is not ready and does not hold the permits
    /// that `poll_ready` acquired.
    pub fn take(inner: &mut impl Stack<K>) -> Self {
        let clone = inner.clone();
        let mut ready = mem::replace(inner, clone);
        Self(Box::new(move |req| {
            ready.call(req).map_err(Into::into).boxed()
        }))
    }

    /// Calls the inner layers and the handler with `req`. The future resolves to their result.
    pub fn run(self, req: Request<K>) -> PassFuture {
        req.context().pass.reach(|reached| match reached {
            Reached::Exactly(name) => Reached::AtLeast(name),
            other => other,
        });
        (self.0)(req)
    }
}

impl<K> fmt::Debug for Next<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}
