//! Runs a reconciler that was written for kube-runtime.

use std::{error::Error as StdError, sync::Arc, time::Duration};

use futures::{TryFuture, TryFutureExt};
use k8s_openapi::jiff::SignedDuration;
use kube::runtime::controller::Action as KubeAction;
use tower::{Layer, ServiceBuilder};

use super::{Controller, Pipeline};
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    object::Object,
    pass::Context,
    queue::Action,
    stack::{Handler, Stack, collect},
};

impl<K: Object> Controller<K> {
    /// Builds the controller around a reconciler that was written for kube-runtime.
    ///
    /// `reconcile`, `error_policy` and `context` are the three arguments of kube-runtime's
    /// `Controller::run`, unchanged. `stack` is put around them, as in [`build`](Self::build).
    ///
    /// As in kube-runtime, `reconcile` is also called while the primary is terminating, so kube's
    /// `finalizer` helper works. The action that `error_policy` returns sets the retry and replaces
    /// any earlier one, unless the stack has a `RetryLayer`.
    ///
    /// The layers do not see what `reconcile` writes through its own `Api`s, so those writes
    /// trigger another reconcile, as they do in kube-runtime.
    ///
    /// ```no_run
    /// use lapstrake::{
    ///     k8s_openapi::api::core::v1::ConfigMap,
    ///     kube::{self, runtime::controller::Action},
    ///     prelude::*,
    /// };
    ///
    /// async fn reconcile(_: Arc<ConfigMap>, _: Arc<Client>) -> Result<Action, kube::Error> {
    ///     Ok(Action::await_change())
    /// }
    ///
    /// fn error_policy(_: Arc<ConfigMap>, _: &kube::Error, _: Arc<Client>) -> Action {
    ///     Action::requeue(Duration::from_secs(5))
    /// }
    ///
    /// # async fn example(client: Client) -> Result<()> {
    /// let stack = ServiceBuilder::new().layer(TraceLayer::new());
    /// Controller::new("mirror", client.clone())
    ///     .build_kube(stack, reconcile, error_policy, Arc::new(client))?
    ///     .run()
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`] in the cases that [`build`](Self::build) lists.
    pub fn build_kube<L, C, F>(
        self,
        stack: ServiceBuilder<L>,
        reconcile: impl Fn(Arc<K>, Arc<C>) -> F + Send + Sync + 'static,
        error_policy: impl Fn(Arc<K>, &F::Error, Arc<C>) -> KubeAction + Send + Sync + 'static,
        context: Arc<C>,
    ) -> Result<Pipeline, Error>
    where
        L: Layer<Handler<K>, Service: Stack<K>>,
        C: Send + Sync + 'static,
        F: TryFuture<Ok = KubeAction, Error: StdError + 'static> + Send + 'static,
    {
        let error_policy = Arc::new(error_policy);
        let handler = move |object: Arc<K>, cx: Context| {
            let future = TryFutureExt::into_future(reconcile(object.clone(), context.clone()));
            let error_policy = error_policy.clone();
            let context = context.clone();
            async move {
                match future.await {
                    Ok(action) => {
                        let requeue_after = delay_of(&action)?;
                        Result::<_>::Ok(requeue_after.map_or(Action::Done, Action::Requeue))
                    }
                    Err(error) => {
                        let action = error_policy(object, &error, context);
                        cx.replace_retry(delay_of(&action)?);
                        // A `BoxError` must be `Send` and `Sync`, and kube does not require that of
                        // a reconciler's error. Only the error's text can be returned.
                        Err(error_chain(&error).into())
                    }
                }
            }
        };
        let handler = Handler::new(handler).also_while_terminating();
        let (service, layers) = collect(|| stack.service(handler));
        self.finish(service, Some(layers))
    }
}

/// Returns the delay after which kube's `action` requeues, or `None` if it waits for a change.
///
/// kube keeps the delay in a private field, so it is parsed from the action's `Debug` output. This
/// fails with `ErrorKind::Usage` if a version of kube formats that output in another way.
fn delay_of(action: &KubeAction) -> Result<Option<Duration>, Error> {
    if *action == KubeAction::await_change() {
        return Ok(None);
    }
    // The output looks like `Action { requeue_after: Some(1.5s) }`.
    let shown = format!("{action:?}");
    let text = shown.split(['(', ')']).nth(1).unwrap_or_default();
    // A parsed delay is trusted only if it rebuilds an equal action.
    let delay = parse_delay(text)
        .filter(|delay| KubeAction::requeue(*delay) == *action)
        .or_else(|| parse_huge_delay(text));
    match delay {
        Some(delay) => Ok(Some(delay)),
        None => Err(Error::cannot(
            ErrorKind::Usage,
            "read",
            &shown,
            "this version of kube shows its delay in another way",
        )
        .remedy("update lapstrake, or make the reconciler a handler")),
    }
}

/// Parses the `Debug` output of a `Duration`, such as `1.5s` or `20ms`.
fn parse_delay(text: &str) -> Option<Duration> {
    let signed: SignedDuration = text.parse().ok()?;
    signed.try_into().ok()
}

/// Parses the `Debug` output of a `Duration` of more than `u32::MAX` seconds, which is 136 years.
///
/// Such a duration may overflow a `SignedDuration`. Its fraction of a second does not matter, and
/// is dropped.
fn parse_huge_delay(text: &str) -> Option<Duration> {
    let whole_seconds = text.strip_suffix('s')?.split('.').next()?;
    let seconds: u64 = whole_seconds.parse().ok()?;
    (seconds > u64::from(u32::MAX)).then(|| Duration::from_secs(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_of_any_size_is_read_back() {
        let read = |delay| delay_of(&KubeAction::requeue(delay)).unwrap();
        let nanoseconds = [
            0,
            1,
            1_001,
            1_000_001,
            1_500_000_000,
            3_600_000_000_007,
            u64::MAX,
        ];
        for delay in nanoseconds.map(Duration::from_nanos) {
            assert_eq!(read(delay), Some(delay));
        }
        assert_eq!(read(Duration::MAX), Some(Duration::from_secs(u64::MAX)));
        assert_eq!(delay_of(&KubeAction::await_change()).unwrap(), None);
    }
}
