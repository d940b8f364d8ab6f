use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

use crate::error::Result;

/// The read or write service of a pass, with its type erased. Cheap to clone.
///
/// It is a tower `Service` that is always ready.
pub struct Port<I, O>(Arc<dyn Fn(I) -> BoxFuture<'static, Result<O>> + Send + Sync>);

impl<I: Send + 'static, O: 'static> Port<I, O> {
    pub(crate) fn new<F>(serve: impl Fn(I) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<O>> + Send + 'static,
    {
        Self(Arc::new(move |input| serve(input).boxed()))
    }

    /// Puts `around` in front of the service as it is so far.
    pub(crate) fn wrap<F>(&mut self, around: impl Fn(I, Self) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<O>> + Send + 'static,
    {
        let inner = self.clone();
        *self = Self::new(move |input| around(input, inner.clone()));
    }

    /// Calls the service.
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
