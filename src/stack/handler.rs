use std::{
    fmt,
    future::ready,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{self, Poll},
};

use futures::FutureExt;
use tower::{BoxError, Service};

use crate::{
    error::{Error, Result},
    pass::Context,
    queue::{Action, Phase},
    stack::{PassFuture, Request},
};
use sealed::IntoResult;

/// What calling a handler gives: a `Send` future of `Result<Action, E>`, for any `E: Into<BoxError>`.
#[diagnostic::on_unimplemented(
    message = "a handler must be async, but this one returns `{Self}`",
    note = "write it as `async fn reconcile(object: Arc<K>, cx: Context) -> lapstrake::Result<Action>`"
)]
pub trait HandlerFuture: Future<Output: HandlerOutput> + Send + 'static {}

impl<F: Future<Output: HandlerOutput> + Send + 'static> HandlerFuture for F {}

/// What a handler returns: `Result<Action, E>`, for any `E: Into<BoxError>`.
#[diagnostic::on_unimplemented(
    message = "a handler must return `Result<Action, E>`, but this one returns `{Self}`",
    label = "wrong return type",
    note = "write it as `async fn reconcile(object: Arc<K>, cx: Context) -> lapstrake::Result<Action>`",
    note = "end it with `Ok(Action::Done)`; `E` may be any error that converts into `BoxError`"
)]
pub trait HandlerOutput: sealed::IntoResult {}

#[diagnostic::do_not_recommend]
impl<R: sealed::IntoResult> HandlerOutput for R {}

pub(crate) mod sealed {
    use super::{Action, BoxError, Result};

    pub trait IntoResult {
        fn into_result(self) -> Result<Action>;
    }

    impl<E: Into<BoxError>> IntoResult for Result<Action, E> {
        fn into_result(self) -> Result<Action> {
            self.map_err(Into::into)
        }
    }
}

/// The handler of a stack whose layers do all the work, such as a workflow's. It answers [`Action::Done`].
pub async fn no_handler<K>(_: Arc<K>, _: Context) -> Result<Action> {
    Ok(Action::Done)
}

/// A handler as a service: the bottom of a stack.
///
/// [`Controller::build`](crate::Controller::build) makes one for you. It calls the function for [`Phase::Live`]
/// passes, or for all in all-events mode, and answers [`Action::Done`] to the rest. A panic becomes an error,
/// which the layers above see as they see any other.
pub struct Handler<K> {
    function: Arc<dyn Fn(Arc<K>, Context) -> PassFuture + Send + Sync>,
    sees_terminating: bool,
}

impl<K: Send + Sync + 'static> Handler<K> {
    /// Wraps an `async fn(Arc<K>, Context) -> Result<Action>`.
    pub fn new<F: HandlerFuture>(
        function: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Self {
        let function = Arc::new(function);
        let function = Arc::new(move |object, cx| {
            let function = function.clone();
            catch_panic(async move { function(object, cx).await.into_result() }).boxed()
        });
        Self {
            function,
            sees_terminating: false,
        }
    }

    pub(crate) fn while_it_exists(self) -> Self {
        Self {
            sees_terminating: true,
            ..self
        }
    }

    /// Calls the function whatever the phase: for a layer that takes a handler of its own.
    pub fn run(&self, object: Arc<K>, cx: Context) -> PassFuture {
        (self.function)(object, cx)
    }
}

impl<K: Send + Sync + 'static> Service<Request<K>> for Handler<K> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        if let Err(error) = req.reach_handler() {
            return ready(Err(error.into())).boxed();
        }
        let is_called = req.phase() == Phase::Live
            || req.phase() == Phase::Terminating && self.sees_terminating;
        if is_called || req.context().pass.controller.all_events {
            return self.run(req.object().clone(), req.context().clone());
        }
        ready(Ok(Action::Done)).boxed()
    }
}

impl<K> Clone for Handler<K> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            ..*self
        }
    }
}

impl<K> fmt::Debug for Handler<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").finish_non_exhaustive()
    }
}

pub(crate) fn catch_panic(
    pass: impl Future<Output = Result<Action>>,
) -> impl Future<Output = Result<Action>> {
    let caught = AssertUnwindSafe(pass).catch_unwind();
    caught.map(|result| result.unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into())))
}
