//! A boxed async function that layers can wrap, used for the read and write services.

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

use crate::error::Result;

/// The read service or the write service of a reconcile: an async function from `I` to `O`, with
/// its type erased.
///
/// It is a tower `Service` that is always ready, and it is cheap to clone. Layers meet it as the
/// [`Reader`](crate::read::Reader) in [`Request::wrap_reads`](crate::Request::wrap_reads) and as
/// the [`Writer`](crate::write::Writer) in [`Request::wrap_writes`](crate::Request::wrap_writes).
pub struct Port<I, O>(Arc<dyn Fn(I) -> BoxFuture<'static, Result<O>> + Send + Sync>);

impl<I: Send + 'static, O: 'static> Port<I, O> {
    /// Creates a service that calls `serve` for each input.
    pub(crate) fn new<F>(serve: impl Fn(I) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<O>> + Send + 'static,
    {
        Self(Arc::new(move |input| serve(input).boxed()))
    }

    /// Replaces this service with one that calls `around`, which receives each input together with
    /// the replaced service.
    pub(crate) fn wrap<F>(&mut self, around: impl Fn(I, Self) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<O>> + Send + 'static,
    {
        let inner = self.clone();
        *self = Self::new(move |input| around(input, inner.clone()));
    }

    /// Calls the service with `input`.
    ///
    /// # Errors
    ///
    /// The future fails if the read or the write fails, which gives a boxed
    /// [`Error`](crate::Error). A layer that wraps the service can also make it fail with an error
    /// of any other type.
    pub fn send(&self, input: I) -> BoxFuture<'static, Result<O>> {
        (self.0)(input)
    }
}

impl<I: Send + 'static, O: 'static> Service<I> for Port<I, O> {
    type Response = O;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<O>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, input: I) -> Self::Future {
        self.send(input)
    }
}

impl<I, O> Clone for Port<I, O> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<I, O> fmt::Debug for Port<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port").finish_non_exhaustive()
    }
}
