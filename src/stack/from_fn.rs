//! Turns an async function into a layer.

use std::{
    fmt,
    task::{self, Poll},
};

use futures::FutureExt;
use tower::{BoxError, Layer, Service};

use super::{
    Declaration, HandlerFuture, Next, PassFuture, Request, Stack, handler::sealed::IntoResult,
};
use crate::{error::Result, pass::Reached, queue::Action};

/// Creates a layer from an async function.
///
/// The function is called for each reconcile, with the request and the rest of the stack. It can
/// call [`Next::run`] to continue the reconcile, or return without calling the layers below.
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
#[doc(alias = "middleware")]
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

/// A layer that runs an async function around each reconcile. [`from_fn`] creates it.
#[derive(Clone)]
pub struct FromFnLayer<F> {
    function: F,
    declaration: Option<Declaration>,
}

impl<F> FromFnLayer<F> {
    /// Attaches a [`Declaration`], which gives the layer a name, ordering rules, watches and RBAC
    /// permissions.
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

/// The service that a [`FromFnLayer`] produces.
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
        let declaration = self.layer.declaration.as_ref();
        let name = declaration.map_or(std::any::type_name::<F>(), Declaration::name);
        let run = |req: Request<K>| {
            req.context().pass.reach(|_| Reached::Exactly(name));
            (self.layer.function)(req, next).map(IntoResult::into_result)
        };
        match declaration {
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
