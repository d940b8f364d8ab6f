//! Runs tasks on each primary's own cron schedule, and keeps its maintenance windows.
//!
//! ```
//! use lapstrake::{
//!     k8s_openapi::api::batch::v1::Job,
//!     layers::schedule::{Cron, Run, Window},
//!     prelude::*,
//! };
//!
//! # type Store = lapstrake::k8s_openapi::api::core::v1::Service;
//! # fn backup_job(_: &Store) -> Job { Job::default() }
//! async fn back_up(store: Arc<Store>, run: Run, cx: Context) -> Result<()> {
//!     let mut job = backup_job(&store);
//!     job.metadata.name = Some(run.id().into());
//!     cx.apply_owned(job).await?;
//!     Ok(())
//! }
//!
//! let backups = |store: &Store| store.annotations().get("example.com/backups").map(Cron::new);
//! let sundays = Window::new(Cron::new("0 2 * * SUN"), Duration::from_secs(2 * 3600));
//! let layer = ScheduleLayer::<Store>::new()
//!     .task("backup", backups, back_up)
//!     .window("maintenance", move |_| Some(sundays.clone()));
//! ```
//!
//! The layer records each primary's runs in a ConfigMap that the primary owns, so a restart or a
//! new leader neither loses a run nor repeats one that is recorded as done.
//!
//! A task that fails, or a schedule that is invalid, fails the reconcile only after the layers
//! below have done their work. Below a `StatusLayer`, an invalid schedule makes `Ready` false.

mod cron;
mod failures;
mod machine;
mod names;
mod pass;
mod record;
mod reports;
mod run;
mod tasks;
#[cfg(test)]
mod tests;
mod time;
mod timetable;
mod window;

use std::{
    collections::HashSet,
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use k8s_openapi::jiff::Timestamp;
use lapstrake::{
    Action, BoxError, Context, Declaration, Kind, Next, Object, PassFuture, Request, Result, Stack,
};
use tower::{Layer, Service};

use super::{status, workflow, writing_layer};
pub use cron::{Cron, Missed};
pub use run::Run;
use time::Clock;
pub use window::{ScheduleExt, Window, WindowState};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "ScheduleLayer";

/// Reads a setting from a primary, which need not have it.
type Setting<K, T> = Arc<dyn Fn(&K) -> Option<T> + Send + Sync>;

type Work<K> = dyn Fn(Arc<K>, Run, Context) -> BoxFuture<'static, Result<()>> + Send + Sync;

#[derive(Clone)]
struct Task<K> {
    name: String,
    schedule: Setting<K, Cron>,
    work: Arc<Work<K>>,
}

/// Runs tasks on each primary's own cron schedule, and keeps its maintenance windows. The
/// [module's documentation](self) has an example.
#[derive(Clone)]
#[doc(alias = "cron")]
pub struct ScheduleLayer<K> {
    tasks: Vec<Task<K>>,
    windows: Vec<(String, Setting<K, Window>)>,
    clock: Clock,
}

impl<K: Object> ScheduleLayer<K> {
    /// Creates a layer with no tasks and no windows.
    pub fn new() -> Self {
        Self {
            tasks: Vec::new(),
            windows: Vec::new(),
            clock: Arc::new(Timestamp::now),
        }
    }

    /// Adds a task that calls `work` at the times that `schedule` returns for a primary. `None`
    /// suspends the task. A schedule that is new, edited or resumed counts from that moment on.
    ///
    /// `work` runs within the primary's reconcile, after the layers below and whether or not they
    /// have failed. It should start long work, such as a Job, rather than wait for it. It is not
    /// called for a terminating primary, or in a dry run.
    ///
    /// If `work` fails, or the operator stops before the success is recorded, `work` is called again
    /// with the same [`Run`]. That goes on until it succeeds or [later runs](Missed) take its place.
    /// Name what it creates by [`Run::id`], so that a repeat creates nothing more.
    ///
    /// The record knows the task by `name`, so a renamed task starts afresh.
    #[must_use]
    pub fn task<F, E>(
        mut self,
        name: impl Into<String>,
        schedule: impl Fn(&K) -> Option<Cron> + Send + Sync + 'static,
        work: impl Fn(Arc<K>, Run, Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.tasks.push(Task {
            name: name.into(),
            schedule: Arc::new(schedule),
            work: Arc::new(move |primary, run, cx| work(primary, run, cx).err_into().boxed()),
        });
        self
    }

    /// Adds a maintenance window. For a primary for which `window` returns `None`, it is always open.
    ///
    /// A window holds back only what names it: a task with [`Cron::during`], and code below this
    /// layer that asks [`ScheduleExt::window`].
    #[must_use]
    pub fn window(
        mut self,
        name: impl Into<String>,
        window: impl Fn(&K) -> Option<Window> + Send + Sync + 'static,
    ) -> Self {
        self.windows.push((name.into(), Arc::new(window)));
        self
    }

    /// Makes the layer read the time from `now` instead of the system's clock, for tests.
    ///
    /// The layer still waits on tokio's timers. This clock follows those timers, also when they are
    /// paused:
    ///
    /// ```
    /// # use lapstrake::{k8s_openapi::jiff::Timestamp, prelude::*};
    /// # type Store = lapstrake::k8s_openapi::api::core::v1::Service;
    /// # fn example() -> Result<()> {
    /// let start: Timestamp = "2026-03-29T00:59:58Z".parse()?;
    /// let origin = tokio::time::Instant::now();
    /// let layer = ScheduleLayer::<Store>::new().clock(move || start + origin.elapsed());
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn clock(self, now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        let clock = Arc::new(now);
        Self { clock, ..self }
    }

    fn declare(&self) -> Declaration {
        let mut declaration = writing_layer(NAME)
            .below(
                status::NAME,
                "an invalid schedule would not show in `Ready`",
            )
            .above(
                workflow::NAME,
                "a failed node would keep the tasks from running",
            )
            .once("each would hide the other's windows; put all the tasks and windows in one");

        let tasks = self.tasks.iter().map(|task| ("task", &task.name));
        let windows = self.windows.iter().map(|(name, _)| ("window", name));
        let mut seen = HashSet::new();
        for (what, name) in tasks.chain(windows) {
            let is_first = seen.insert((what, name));
            declaration = declaration
                .require(!name.is_empty(), format!("a {what} has no name"))
                .require(is_first, format!("two {what}s are called {name:?}"));
        }

        // Windows need no record.
        if self.tasks.is_empty() {
            return declaration;
        }
        let names: Vec<String> = self.tasks.iter().map(|task| task.name.clone()).collect();
        record::declare(declaration, &Kind::of::<K>())
            .upkeep(move |controller| reports::register_metrics(controller, &names))
    }
}

impl<K: Object> Default for ScheduleLayer<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> fmt::Debug for ScheduleLayer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tasks: Vec<_> = self.tasks.iter().map(|task| &task.name).collect();
        let windows: Vec<_> = self.windows.iter().map(|(name, _)| name).collect();
        f.debug_struct(NAME)
            .field("tasks", &tasks)
            .field("windows", &windows)
            .finish_non_exhaustive()
    }
}

impl<K: Object, S> Layer<S> for ScheduleLayer<K> {
    type Service = Schedule<K, S>;

    fn layer(&self, inner: S) -> Schedule<K, S> {
        let declaration = self.declare();
        declaration.register();
        Schedule {
            layer: Arc::new(self.clone()),
            declaration,
            inner,
        }
    }
}

/// The service that a [`ScheduleLayer`] wraps around the layers below it.
#[derive(Clone, Debug)]
pub struct Schedule<K, S> {
    layer: Arc<ScheduleLayer<K>>,
    declaration: Declaration,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for Schedule<K, S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.declaration
            .enter(req, |req| pass::run(self.layer.clone(), req, next))
    }
}
