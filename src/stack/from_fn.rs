use std::{
    fmt, mem,
    task::{self, Poll},
};

use futures::{FutureExt, TryFutureExt};
use tower::{BoxError, Layer, Service};

use crate::{
    error::Result,
    queue::Action,
    stack::{Declaration, HandlerFuture, PassFuture, Request, handler::sealed::IntoResult},
};

/// A tower service that runs passes over `K`. Every such service that is `Clone` and `Send` is one.
#[diagnostic::on_unimplemented(
    message = "this stack cannot run passes over `{K}`",
    note = "it must be a `Service<Request<{K}>, Response = Action>` that is `Clone + Send + 'static`",
    note = "tower's `boxed` and `rate_limit` are not `Clone`: use `boxed_clone`, or put `buffer` above them",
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

/// The rest of the stack, ready to be called once.
pub struct Next<K>(Box<dyn FnOnce(Request<K>) -> PassFuture + Send>);

impl<K: 'static> Next<K> {
    /// For a `Service::call` that must await something before it calls inward: takes the service that was polled
    /// ready, with whatever permit it holds, and leaves a clone for the next pass.
    pub fn take(inner: &mut impl Stack<K>) -> Self {
        let clone = inner.clone();
        let mut ready = mem::replace(inner, clone);
        Self(Box::new(move |req| {
            ready.call(req).map_err(Into::into).boxed()
        }))
    }

    /// Runs the layers below and the handler.
    pub fn run(self, req: Request<K>) -> PassFuture {
        (self.0)(req)
    }
}

impl<K> fmt::Debug for Next<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}

/// Makes a layer of an async function.
///
/// ```
/// use lapstrake::prelude::*;
///
/// async fn pause<K: Object>(req: Request<K>, next: Next<K>) -> Result<Action> {
///     if req.object().annotations().contains_key("example.com/paused") {
///         return Ok(Action::Skipped);
///     }
///     next.run(req).await
/// }
///
/// # type Hello = lapstrake::k8s_openapi::api::core::v1::ConfigMap;
/// let stack = ServiceBuilder::new().layer(from_fn(pause::<Hello>));
/// ```
pub fn from_fn<K, F, Fut>(function: F) -> FromFnLayer<F>
where
    F: Fn(Request<K>, Next<K>) -> Fut + Clone + Send + 'static,
    Fut: HandlerFuture,
{
    FromFnLayer {
        function,
        declaration: None,
    }
}

/// The layer that [`from_fn`] makes.
#[derive(Clone)]
pub struct FromFnLayer<F> {
    function: F,
    declaration: Option<Declaration>,
}

impl<F> FromFnLayer<F> {
    /// Gives the layer a name and rules for its place in a stack.
    #[must_use]
    pub fn declare(self, declaration: Declaration) -> Self {
        Self {
            declaration: Some(declaration),
            ..self
        }
    }
}

impl<F: Clone, S> Layer<S> for FromFnLayer<F> {
    type Service = FromFn<F, S>;

    fn layer(&self, inner: S) -> Self::Service {
        if let Some(declaration) = &self.declaration {
            declaration.register();
        }
        FromFn {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service of a [`FromFnLayer`].
#[derive(Clone, Debug)]
pub struct FromFn<F, S> {
    layer: FromFnLayer<F>,
    inner: S,
}

impl<K: 'static, F, Fut, S> Service<Request<K>> for FromFn<F, S>
where
    F: Fn(Request<K>, Next<K>) -> Fut,
    Fut: HandlerFuture,
    S: Stack<K>,
{
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        let run = |req| (self.layer.function)(req, next).map(IntoResult::into_result);
        match &self.layer.declaration {
            Some(declaration) => declaration.enter(req, run),
            None => run(req).boxed(),
        }
    }
}

impl<F> fmt::Debug for FromFnLayer<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFnLayer")
            .field("declaration", &self.declaration)
            .finish_non_exhaustive()
    }
}
