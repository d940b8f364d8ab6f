//! Attaches a [`Declaration`] to any tower layer.

use std::task::{self, Poll};

use futures::TryFutureExt;
use tower::{BoxError, Layer, Service};

use super::{Declaration, PassFuture, Request};
use crate::{error::Result, queue::Action};

/// A tower layer together with its [`Declaration`]. [`Declaration::wrap`] creates it.
#[derive(Clone, Debug)]
pub struct DeclaredLayer<L> {
    declaration: Declaration,
    layer: L,
}

impl<L> DeclaredLayer<L> {
    pub(super) fn new(declaration: Declaration, layer: L) -> Self {
        Self { declaration, layer }
    }
}

impl<L: Layer<S>, S> Layer<S> for DeclaredLayer<L> {
    type Service = Declared<L::Service>;

    fn layer(&self, inner: S) -> Self::Service {
        // Layers register from the innermost to the outermost. The wrapped layer may have
        // declarations of its own, and a request enters those after ours, so they register first.
        let inner = self.layer.layer(inner);
        self.declaration.register();
        Declared {
            declaration: self.declaration.clone(),
            inner,
        }
    }
}

/// The service that a [`DeclaredLayer`] produces. It calls [`Declaration::enter`] around the
/// wrapped layer's service.
#[derive(Clone, Debug)]
pub struct Declared<S> {
    declaration: Declaration,
    inner: S,
}

// `S` need not be `Clone`, so that a layer such as tower's `rate_limit` can be wrapped too.
impl<K, S> Service<Request<K>> for Declared<S>
where
    S: Service<Request<K>, Response = Action>,
    S::Error: Into<BoxError> + 'static,
    S::Future: Send + 'static,
{
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.declaration
            .enter(req, |req| self.inner.call(req).map_err(Into::into))
    }
}
