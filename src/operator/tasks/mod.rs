//! Runs the user's background tasks while this replica is the leader.
//!
//! This file declares tasks. [`supervise`] starts, retries and stops one task, and [`context`] is
//! what a task works with.

mod context;
mod supervise;

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use tower::BoxError;

use super::Operator;
use crate::{object::Shard, stack::Right};
pub use context::TaskContext;
pub(super) use supervise::Supervisor;

type TaskFn =
    dyn Fn(TaskContext, &Operator) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync;

/// A task as the user has declared it.
#[derive(Clone)]
pub(crate) struct Task {
    pub(super) name: String,
    function: Arc<TaskFn>,
    is_per_shard: bool,
}

impl Task {
    pub(super) fn new<F>(
        name: String,
        function: impl Fn(TaskContext, &Operator) -> F + Send + Sync + 'static,
        is_per_shard: bool,
    ) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        Self {
            name,
            function: Arc::new(move |cx, operator| function(cx, operator).boxed()),
            is_per_shard,
        }
    }

    /// Returns `true` if the leader of `shard` runs this task.
    pub(super) fn runs_in(&self, shard: Option<Shard>) -> bool {
        self.is_per_shard || shard.is_none_or(|shard| shard.index == 0)
    }
}

impl Operator {
    /// Adds a background task that runs only while this replica is the leader.
    ///
    /// ```no_run
    /// use lapstrake::{
    ///     Pipeline, TaskContext,
    ///     k8s_openapi::api::core::v1::Pod,
    ///     kube::{Api, api::ListParams},
    ///     prelude::*,
    /// };
    ///
    /// async fn sweep(cx: TaskContext) -> Result<()> {
    ///     let pods = Api::<Pod>::default_namespaced(cx.client().clone());
    ///     let finished = ListParams::default().labels("app=probe").fields("status.phase=Succeeded");
    ///     loop {
    ///         pods.delete_collection(&Default::default(), &finished).await?;
    ///         tokio::time::sleep(Duration::from_secs(600)).await;
    ///     }
    /// }
    ///
    /// # fn example(pipeline: Pipeline) -> Operator {
    /// pipeline
    ///     .into_operator()
    ///     .leader_task("sweep", sweep)
    ///     .uses(Right::of::<Pod>(&["deletecollection"]).in_own_namespace())
    /// # }
    /// ```
    ///
    /// `task` is called in each term of leadership, once the caches have caught up with the last
    /// leader's writes. Without leader election, it is called once the caches have synced.
    ///
    /// | When | The task |
    /// |---|---|
    /// | It returns `Ok` | Is done until the next term |
    /// | It returns an error, or panics | Is called again after a delay that doubles from 1 s to 1 min. The failure is logged, counted, and shown in [`Health::tasks`](crate::Health::tasks). The controllers and readiness are not affected |
    /// | The Lease is not renewed in time | Is cancelled, which means that its future is dropped |
    /// | The operator shuts down | Is cancelled before the Lease is released. It can [ask for time](TaskContext::stopping) to finish |
    /// | The operator has [shards](crate::Settings::shard) | Runs only on the leader of shard 0 |
    /// | The replicas [balance](crate::Settings::balance) the primaries | Runs only on the replica that serves slot 0, and is stopped as on shutdown before that slot moves |
    /// | The operator makes a [dry run](Self::dry_run) | Is called once, and stopped after 5 s unless reconciles take longer |
    ///
    /// Make requests with [`TaskContext::client`], and declare their RBAC permissions with
    /// [`uses`](Self::uses). To read a controller's caches, give the task a
    /// [`CacheReader`](crate::read::CacheReader).
    ///
    /// If two tasks have the same name, [`run`](Self::run) fails with
    /// [`ErrorKind::Config`](crate::ErrorKind::Config).
    #[doc(alias = "Runnable")]
    pub fn leader_task<F>(
        mut self,
        name: impl Into<String>,
        task: impl Fn(TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let task = move |cx, _: &Self| task(cx);
        self.tasks.push(Task::new(name.into(), task, false));
        self
    }

    /// Adds a task as [`leader_task`](Self::leader_task) does, but one that runs on the leader of
    /// every shard, and on every balanced replica. Use this for work on the cached primaries, since
    /// each of those caches only its own.
    pub fn leader_task_per_shard<F>(
        mut self,
        name: impl Into<String>,
        task: impl Fn(TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let task = move |cx, _: &Self| task(cx);
        self.tasks.push(Task::new(name.into(), task, true));
        self
    }

    /// Declares an RBAC permission that a task or other code outside the controllers needs, so that
    /// the manifests grant it. By default it applies in the namespaces of all the controllers.
    #[doc(alias = "RBAC", alias = "permission")]
    pub fn uses(mut self, right: Right) -> Self {
        self.rights.push(right);
        self
    }
}
