//! Turns the user's reconcile function into the service at the bottom of a stack.

use std::{
    fmt,
    future::ready,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{self, Poll},
};

use futures::FutureExt;
use tower::{BoxError, Service};

use super::{PassFuture, Request};
use crate::{
    error::{Error, Result},
    pass::Context,
    queue::{Action, Phase},
};
use sealed::IntoResult;

/// The future that a handler returns: any `Send` future of `Result<Action, E>`, where
/// `E: Into<BoxError>`.
#[diagnostic::on_unimplemented(
    message = "a handler must be async, but this one returns `{Self}`",
    note = "write it as `async fn reconcile(object: Arc<K>, cx: Context) -> \
            lapstrake::Result<Action>`"
)]
pub trait HandlerFuture: Future<Output: HandlerOutput> + Send + 'static {}

impl<F: Future<Output: HandlerOutput> + Send + 'static> HandlerFuture for F {}

/// The output of a handler's future: `Result<Action, E>`, for any `E: Into<BoxError>`.
#[diagnostic::on_unimplemented(
    message = "a handler must return `Result<Action, E>`, but this one returns `{Self}`",
    label = "wrong return type",
    note = "write it as `async fn reconcile(object: Arc<K>, cx: Context) -> \
            lapstrake::Result<Action>`",
    note = "end it with `Ok(Action::Done)`; `E` may be any error that converts into `BoxError`"
)]
pub trait HandlerOutput: sealed::IntoResult {}

#[diagnostic::do_not_recommend]
impl<R: sealed::IntoResult> HandlerOutput for R {}

/// Keeps other crates from implementing [`HandlerOutput`], since they cannot name its supertrait.
pub(super) mod sealed {
    use super::{Action, BoxError, Result};

    /// Boxes the error in a handler's output.
    pub trait IntoResult {
        fn into_result(self) -> Result<Action>;
    }

    impl<E: Into<BoxError>> IntoResult for Result<Action, E> {
        fn into_result(self) -> Result<Action> {
            self.map_err(Into::into)
        }
    }
}

/// A handler that does nothing and returns [`Action::Done`].
///
/// Use it when the layers do all the work, as a workflow does. It never fails.
pub async fn no_handler<K>(_: Arc<K>, _: Context) -> Result<Action> {
    Ok(Action::Done)
}

/// The service at the bottom of a stack, which calls your reconcile function.
///
/// [`Controller::build`](crate::Controller::build) creates one for you. It calls the function if
/// the primary is [`Phase::Live`], and returns [`Action::Done`] in the other phases. In [all-events
/// mode](crate::Controller::all_events) it calls the function in every phase.
///
/// A panic in the function becomes an [`ErrorKind::Panic`](crate::ErrorKind::Panic) error, which
/// the layers above handle like any other error.
#[doc(alias = "reconciler")]
pub struct Handler<K> {
    function: Arc<dyn Fn(Arc<K>, Context) -> PassFuture + Send + Sync>,
    /// Whether the function is also called for a primary that has a deletionTimestamp.
    sees_terminating: bool,
}

impl<K: Send + Sync + 'static> Handler<K> {
    /// Creates a handler from an `async fn(Arc<K>, Context) -> Result<Action>`.
    pub fn new<F: HandlerFuture>(
        function: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Self {
        let function = Arc::new(function);
        let function = Arc::new(move |object, cx| {
            // The function is called inside the future, so that `catch_panic` also catches a panic
            // that happens before the function has returned a future of its own.
            let function = function.clone();
            catch_panic(async move { function(object, cx).await.into_result() }).boxed()
        });
        Self {
            function,
            sees_terminating: false,
        }
    }

    /// Makes the handler call its function for a terminating primary too, as kube-runtime does.
    pub(crate) fn also_while_terminating(self) -> Self {
        Self {
            sees_terminating: true,
            ..self
        }
    }

    /// Calls the function, whatever the primary's phase. This is for a layer that takes a function
    /// of its own, such as the cleanup of a finalizer.
    ///
    /// # Errors
    ///
    /// The future fails with the function's error, or with
    /// [`ErrorKind::Panic`](crate::ErrorKind::Panic) if the function panics.
    pub fn run(&self, object: Arc<K>, cx: Context) -> PassFuture {
        (self.function)(object, cx)
    }

    /// Returns `true` if the function should be called for a primary in the phase of `req`.
    fn handles(&self, req: &Request<K>) -> bool {
        match req.phase() {
            Phase::Live => true,
            Phase::Terminating if self.sees_terminating => true,
            _ => req.context().pass.controller.all_events,
        }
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
        if self.handles(&req) {
            self.run(req.object().clone(), req.context().clone())
        } else {
            ready(Ok(Action::Done)).boxed()
        }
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

/// Returns a future that runs `reconcile`, and turns a panic in it into an `ErrorKind::Panic`
/// error.
pub(crate) fn catch_panic(
    reconcile: impl Future<Output = Result<Action>>,
) -> impl Future<Output = Result<Action>> {
    AssertUnwindSafe(reconcile)
        .catch_unwind()
        .map(|caught| match caught {
            Ok(result) => result,
            Err(payload) => Err(Error::from_panic(&*payload).into()),
        })
}
