//! What one call of a leader task works with.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use kube::{Client, client::Body};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use crate::{
    error::{Error, ErrorKind},
    operator::TaskHealth,
    pass::{DryRunState, LeaderPermit},
};

/// The handle that each call of a [leader task](crate::Operator::leader_task) is given. It is cheap
/// to clone.
#[derive(Clone)]
pub struct TaskContext {
    client: Client,
    fence: Fence,
    stop: CancellationToken,
    /// Whether the task has asked for time to finish on shutdown.
    is_graceful: Arc<AtomicBool>,
    dry_run: Option<Arc<DryRunState>>,
    health: Arc<Mutex<TaskHealth>>,
}

/// Decides whether one call of a task may still act.
#[derive(Clone)]
pub(super) struct Fence {
    pub(super) task: Arc<str>,
    pub(super) permit: LeaderPermit,
    /// This is cancelled when the call has returned or has been cancelled.
    pub(super) ended: CancellationToken,
}

impl Fence {
    fn check(&self) -> Result<(), Error> {
        let (kind, cause) = if !self.permit.is_valid() {
            let cause = "this replica's hold on the Lease has run out";
            (ErrorKind::NotLeader, cause)
        } else if self.ended.is_cancelled() {
            let cause = "the call of the task that was given this client has ended";
            (ErrorKind::PassEnded, cause)
        } else {
            return Ok(());
        };
        let operation = "send a request for task";
        Err(Error::cannot(kind, operation, &self.task, cause))
    }

    /// Returns a client that passes a request to `inner` only while the task may act.
    fn guard(self, inner: Client) -> Client {
        let namespace = inner.default_namespace().to_owned();
        let forward = move |request: http::Request<Body>| {
            let fence = self.clone();
            let inner = inner.clone();
            async move {
                fence.check()?;
                Ok::<_, BoxError>(inner.send(request).await?)
            }
        };
        Client::new(tower::service_fn(forward), namespace)
    }

    /// Returns the name under which a dry run reports what the task would do.
    pub(super) fn heading(&self) -> String {
        format!("Task {}", self.task)
    }
}

impl TaskContext {
    pub(super) fn new(
        client: Client,
        fence: Fence,
        stop: CancellationToken,
        dry_run: Option<Arc<DryRunState>>,
        health: Arc<Mutex<TaskHealth>>,
    ) -> Self {
        let client = match &dry_run {
            Some(dry_run) => dry_run.guard(client, fence.heading()),
            None => client,
        };
        Self {
            client: fence.clone().guard(client),
            fence,
            stop,
            is_graceful: Arc::default(),
            dry_run,
            health,
        }
    }

    /// Returns the operator's client, restricted to this call of the task.
    ///
    /// The client and its clones send no request once the Lease has run out, or once the call has
    /// ended. The request fails with `kube::Error::Service`, whose source is an [`Error`] of the
    /// kind [`NotLeader`](ErrorKind::NotLeader) or [`PassEnded`](ErrorKind::PassEnded). A request
    /// that is already in flight cannot be recalled.
    ///
    /// In a dry run, the client sends each write with `dryRun=All` and adds it to the report. A
    /// request that has no dry-run form, such as `exec`, fails without being sent.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Returns `true` until the Lease has run out or this call of the task has ended.
    ///
    /// Cancelling a task does not stop the threads and tasks that it has spawned. They should check
    /// this before they act outside the cluster.
    pub fn is_leading(&self) -> bool {
        self.fence.check().is_ok()
    }

    /// Returns a future that completes when the operator begins to shut down.
    ///
    /// Calling this method also asks for a graceful shutdown. From then on, the task gets
    /// [`Settings::drain_limit`](crate::Settings::drain_limit) to return, and the Lease is renewed
    /// meanwhile. A task that has not called it is cancelled as soon as shutdown begins. The loss
    /// of the Lease cancels any task at once.
    ///
    /// ```
    /// # use lapstrake::{TaskContext, prelude::*};
    /// # async fn send_invoices() -> Result<()> { Ok(()) }
    /// async fn bill(cx: TaskContext) -> Result<()> {
    ///     let mut hourly = tokio::time::interval(Duration::from_secs(3600));
    ///     loop {
    ///         tokio::select! {
    ///             () = cx.stopping() => return Ok(()),
    ///             _ = hourly.tick() => {}
    ///         }
    ///         if !cx.would("send the invoices") {
    ///             send_invoices().await?;
    ///         }
    ///     }
    /// }
    /// ```
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.is_graceful.store(true, Ordering::Release);
        self.stop.clone().cancelled_owned()
    }

    /// Shows how far the task has got, in [`TaskHealth::progress`] and in the inspector.
    pub fn report(&self, progress: impl Into<String>) {
        if self.is_leading() {
            self.health.lock().progress = Some(progress.into());
        }
    }

    pub(super) fn is_graceful(&self) -> bool {
        self.is_graceful.load(Ordering::Acquire)
    }

    /// Returns `true` in a dry run, and then adds the line "would `deed`" to the dry run's report.
    ///
    /// Call this before a side effect that does not go through the [client](Self::client), and skip
    /// the side effect if it returns `true`.
    #[must_use]
    pub fn would(&self, deed: impl fmt::Display) -> bool {
        let Some(dry_run) = &self.dry_run else {
            return false;
        };
        dry_run.would(&self.fence.heading(), &deed);
        true
    }
}

impl fmt::Debug for TaskContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskContext")
            .field("task", &self.fence.task)
            .finish_non_exhaustive()
    }
}
