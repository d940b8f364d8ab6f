//! Runs a reconciler that was written for kube-runtime.

use std::{error::Error as StdError, sync::Arc, time::Duration};

use futures::{TryFuture, TryFutureExt};
use k8s_openapi::jiff::SignedDuration;
use kube::runtime::controller::Action as KubeAction;
use tower::{Layer, ServiceBuilder};

use crate::{
    controller::{Controller, Pipeline},
    error::{Error, ErrorKind, Result, error_chain},
    object::Object,
    pass::Context,
    queue::Action,
    stack::{Handler, Stack, collect},
};

impl<K: Object> Controller<K> {
    /// As [`build`](Self::build), around the three arguments of kube-runtime's `Controller::run`, unchanged.
    ///
    /// As there, `reconcile` is also called while the primary terminates, so kube's `finalizer` helper works. The
    /// action of `error_policy` sets the retry, unless a `RetryLayer` is in the stack. The layers do not see what
    /// `reconcile` writes through its own `Api`s, so those writes trigger it as they always have.
    ///
    /// ```no_run
    /// use lapstrake::{k8s_openapi::api::core::v1::ConfigMap, kube::{self, runtime::controller}, prelude::*};
    ///
    /// async fn reconcile(_: Arc<ConfigMap>, _: Arc<kube::Client>) -> Result<controller::Action, kube::Error> {
    ///     Ok(controller::Action::await_change())
    /// }
    ///
    /// fn error_policy(_: Arc<ConfigMap>, _: &kube::Error, _: Arc<kube::Client>) -> controller::Action {
    ///     controller::Action::requeue(Duration::from_secs(5))
    /// }
    ///
    /// # async fn example(client: kube::Client) -> Result<()> {
    /// let (controller, stack) = (Controller::new("mirror", client.clone()), ServiceBuilder::new().layer(TraceLayer::new()));
    /// controller.build_kube(stack, reconcile, error_policy, Arc::new(client))?.run().await?;
    /// # Ok(()) }
    /// ```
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
            let (pass, error_policy, context) = (
                TryFutureExt::into_future(reconcile(object.clone(), context.clone())),
                error_policy.clone(),
                context.clone(),
            );
            async move {
                match pass.await {
                    Ok(action) => {
                        Result::<_>::Ok(delay_of(&action)?.map_or(Action::Done, Action::Requeue))
                    }
                    Err(error) => {
                        cx.retry_after(delay_of(&error_policy(object, &error, context))?);
                        // As text, since kube does not ask its errors to be `Sync`.
                        Err(error_chain(&error).into())
                    }
                }
            }
        };
        let (service, layers) = collect(|| stack.service(Handler::new(handler).while_it_exists()));
        self.finish(service, Some(layers))
    }
}

/// kube keeps the delay private. So it is read from the `Debug` form, and believed only if it gives an equal action.
fn delay_of(action: &KubeAction) -> Result<Option<Duration>, Error> {
    if *action == KubeAction::await_change() {
        return Ok(None);
    }
    let shown = format!("{action:?}");
    let text = shown.split(['(', ')']).nth(1).unwrap_or_default();
    // Past a century, where a signed duration may overflow, the seconds are enough.
    let seconds = || {
        text.strip_suffix('s')?
            .split('.')
            .next()?
            .parse()
            .ok()
            .filter(|seconds| *seconds > u64::from(u32::MAX))
    };
    let exact = text
        .parse::<SignedDuration>()
        .ok()
        .and_then(|delay| delay.try_into().ok());
    let delay = exact
        .filter(|delay| KubeAction::requeue(*delay) == *action)
        .or_else(|| seconds().map(Duration::from_secs));
    delay.map(Some).ok_or_else(|| {
        Error::cannot(
            ErrorKind::Usage,
            "read",
            &shown,
            "this version of kube shows its delay in another way",
        )
        .remedy("update lapstrake, or make the reconciler a handler")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_of_any_size_is_read_back() {
        let read = |delay| delay_of(&KubeAction::requeue(delay)).unwrap();
        for delay in [
            0,
            1,
            1_001,
            1_000_001,
            1_500_000_000,
            3_600_000_000_007,
            u64::MAX,
        ]
        .map(Duration::from_nanos)
        {
            assert_eq!(read(delay), Some(delay));
        }
        assert_eq!(read(Duration::MAX), Some(Duration::from_secs(u64::MAX)));
        assert_eq!(delay_of(&KubeAction::await_change()).unwrap(), None);
    }
}
