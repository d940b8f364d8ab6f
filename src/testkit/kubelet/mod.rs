//! Stands in for the kubelet, the scheduler and a volume provisioner in one namespace.
//!
//! [`serve`] watches the pods and the claims. [`pods`] and [`claims`] work out the next request for
//! one object, and do no I/O. [`status`] describes a pod as a kubelet would.

mod claims;
mod pods;
mod serve;
mod status;
mod step;

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::{Sandbox, failed};
use crate::{
    error::{Error, ErrorKind},
    object::Cluster,
};

/// What a [`Kubelet`] makes of a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodFate {
    /// The pod is on a node, and its containers have not started. A pod cannot go back to this
    /// phase, so a pod that is already running becomes [`Unready`](Self::Unready) instead.
    Pending,
    /// The containers run, and fail their readiness probes.
    Unready,
    /// The containers run and are ready. The pod is ready once its readiness gates are true.
    Ready,
    /// The containers have exited with code 0. This is final, whatever the `restartPolicy`.
    Succeeded,
    /// The containers have exited with code 1. This is final, whatever the `restartPolicy`.
    Failed,
}

impl PodFate {
    /// The rule for a cluster in which nothing goes wrong. A pod that is meant to finish succeeds,
    /// and any other pod becomes ready.
    ///
    /// A pod is meant to finish if its `restartPolicy` is `Never` or `OnFailure`, as a Job's is.
    pub fn healthy(pod: &Pod) -> Self {
        let spec = pod.spec.as_ref();
        match spec.and_then(|spec| spec.restart_policy.as_deref()) {
            Some("Never" | "OnFailure") => Self::Succeeded,
            _ => Self::Ready,
        }
    }
}

/// A stand-in kubelet, from [`Sandbox::kubelet`]. It serves the sandbox's
/// namespace until it is dropped, and runs no container.
///
/// # Panics
///
/// Dropping a kubelet that has failed panics, unless the test has been given the failure by
/// [`check`](Self::check) or by a waiting method of the sandbox.
#[derive(Debug)]
#[must_use = "the kubelet stops when it is dropped"]
pub struct Kubelet {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

/// What a kubelet's task, its handle and its sandbox share.
#[derive(Debug, Default)]
pub(super) struct Shared {
    recheck: Notify,
    /// The message of the error that has stopped the task.
    failure: OnceLock<String>,
    /// Whether the test has been given `failure`.
    is_reported: AtomicBool,
    is_dropped: AtomicBool,
}

impl Shared {
    /// Fails if the kubelet has stopped because of an error.
    pub(super) fn check(&self) -> Result<(), Error> {
        let Some(failure) = self.failure.get() else {
            return Ok(());
        };
        self.is_reported.store(true, Relaxed);
        Err(Error::new(ErrorKind::Testkit, failure))
    }

    /// Returns `true` if the test has dropped the kubelet.
    pub(super) fn is_dropped(&self) -> bool {
        self.is_dropped.load(Relaxed)
    }
}

impl Sandbox {
    /// Starts a stand-in kubelet, which does with each pod in the sandbox's namespace what `rule`
    /// says. It serves until the returned value is dropped.
    ///
    /// ```no_run
    /// use lapstrake::{
    ///     k8s_openapi::api::core::v1::Pod,
    ///     prelude::*,
    ///     testkit::{ControlPlane, PodFate, Sandbox},
    /// };
    ///
    /// # async fn test() -> Result<()> {
    /// let sandbox = Sandbox::on(ControlPlane::shared_with_workloads().await?).await?;
    /// let rule = |pod: &Pod| match pod.name_any().as_str() {
    ///     "db-2" => PodFate::Unready,
    ///     _ => PodFate::healthy(pod),
    /// };
    /// let _kubelet = sandbox.kubelet(rule).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// `rule` is asked whenever a pod changes, and after [`Kubelet::recheck`]. It is not asked
    /// about a pod that has finished or is terminating, or that waits for a claim or a scheduling
    /// gate.
    ///
    /// The kubelet also binds pods to a node, ends the pods that are deleted, follows in-place
    /// resizes, and binds and expands PersistentVolumeClaims. Its requests do not go through
    /// [`traffic`](Self::traffic).
    ///
    /// If `rule` panics or the API server refuses a request, the kubelet prints why and stops.
    /// [`wait_for`](Self::wait_for) and [`wait_gone`](Self::wait_gone) then fail at once.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if the Node cannot be created, or if the sandbox already
    /// has a kubelet.
    pub async fn kubelet(
        &self,
        rule: impl FnMut(&Pod) -> PodFate + Send + 'static,
    ) -> Result<Kubelet, Error> {
        let operation = "start a kubelet";
        serve::register_node(&self.admin)
            .await
            .map_err(failed(operation))?;
        let mut current = self.kubelet.lock();
        if current.as_ref().is_some_and(|other| !other.is_dropped()) {
            return Err(failed(operation)("the sandbox has one; drop that first"));
        }
        let kubelet = Kubelet::spawn(self.admin.clone(), self.namespace().to_owned(), rule);
        *current = Some(kubelet.shared.clone());
        Ok(kubelet)
    }
}

impl Kubelet {
    /// Starts to serve `namespace` in a new task.
    fn spawn(
        admin: Cluster,
        namespace: String,
        rule: impl FnMut(&Pod) -> PodFate + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::default());
        let for_task = shared.clone();
        let task = tokio::spawn(async move {
            let serving = serve::serve(&admin, &namespace, rule, &for_task.recheck);
            let error = match AssertUnwindSafe(serving).catch_unwind().await {
                Ok(error) => error,
                Err(payload) => Error::from_panic(&*payload),
            };
            let message = format!("the kubelet of namespace {namespace} has stopped: {error}");
            // The test may be waiting in a way that knows nothing of the kubelet.
            eprintln!("lapstrake: {message}");
            for_task.failure.get_or_init(|| message);
        });
        Self {
            shared,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// Asks the rule again about every pod that has not finished, without waiting for the result.
    ///
    /// Call this after changing anything that the rule reads, other than the pod itself.
    pub fn recheck(&self) {
        self.shared.recheck.notify_one();
    }

    /// Checks that the kubelet is still serving.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if the rule has panicked, or if the API server has refused
    /// one of the kubelet's requests.
    pub fn check(&self) -> Result<(), Error> {
        self.shared.check()
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Relaxed);
        if let Some(failure) = self.shared.failure.get()
            && !self.shared.is_reported.load(Relaxed)
            && !std::thread::panicking()
        {
            panic!("{failure}");
        }
    }
}
