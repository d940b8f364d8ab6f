//! Declares which dependents a primary needs, and in what order, in place of reconcile logic.
//!
//! ```
//! use lapstrake::{layers::workflow::ready::rolled_out, prelude::*};
//! # use lapstrake::k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
//! # use lapstrake::k8s_openapi::api::core::v1::{Secret, Service as App};
//! # fn password(_: &App) -> Secret { Secret::default() }
//! # fn database(_: &App, _: Arc<Secret>) -> StatefulSet { StatefulSet::default() }
//! # fn frontend(_: &App, _: &Secret) -> Result<Deployment> { Ok(Deployment::default()) }
//!
//! let mut flow = WorkflowLayer::<App>::new();
//! let creds = flow
//!     .create_once("creds", (), |app, ()| password(app))
//!     .node();
//! let db = flow
//!     .apply("db", creds, database)
//!     .ready_when(rolled_out)
//!     .node();
//! let web = flow
//!     .apply("web", (creds, db), |app, (creds, _)| frontend(app, &creds))
//!     .node();
//!
//! let stack = ServiceBuilder::new().layer(flow);
//! let handler = move |_: Arc<App>, cx: Context| async move {
//!     let frontend: Option<Arc<Deployment>> = cx.report()?.get(web);
//!     Result::<_>::Ok(Action::Done)
//! };
//! ```
//!
//! A node can come only after nodes that have already been added, so a cycle cannot be written. A
//! dependency on an object of the wrong kind does not compile:
//!
//! ```compile_fail,E0631
//! # use lapstrake::k8s_openapi::api::core::v1::{ConfigMap, Secret, Service as App};
//! # use lapstrake::prelude::*;
//! fn copy(_: &App, _: Arc<Secret>) -> Secret {
//!     Secret::default()
//! }
//!
//! let mut flow = WorkflowLayer::<App>::new();
//! let settings = flow
//!     .apply("settings", (), |_, ()| ConfigMap::default())
//!     .node();
//! flow.apply("copy", settings, copy);
//! ```
//!
//! Every reconcile goes through the whole graph. A node runs once all the nodes that it comes after
//! are ready, concurrently with any other nodes that can run. The workflow then deletes the
//! dependents that are no longer wanted, starting with the last nodes of the graph.
//! [`WorkflowLayer`] lists the kinds of node, and [`NodeBuilder`] lists their options.

mod add;
mod builder;
mod bundle;
mod desired;
mod external;
mod graph;
mod group_kind;
mod marks;
mod mermaid;
mod node;
mod notices;
mod objects;
mod once;
mod order;
mod proof;
mod prune;
pub mod ready;
mod record;
mod replace;
mod report;
mod resources;
mod rollout;
mod run;
mod spec;
mod state;
mod stored;
mod window;
mod work;
mod write;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

pub use builder::NodeBuilder;
pub use bundle::Rendered;
pub use desired::{Computed, Desired, compute, compute_all};
pub use external::{External, Found};
use futures::{FutureExt, future::BoxFuture};
use graph::Graph;
use lapstrake::{
    Action, BoxError, Context, Error, ErrorKind, Next, Object, PassFuture, Phase, Request, Result,
    Stack, error_chain,
};
pub use node::{After, Node, Optional};
pub use ready::Readiness;
pub use report::{Failures, NodeOutcome, Report};
pub use rollout::Rollout;
use spec::NodeSpec;
use tower::{Layer, Service};

use super::{sealed::Sealed, status::StatusExt};

/// The name by which the ordering rules of a [`Declaration`](lapstrake::Declaration) refer to this
/// layer.
pub const NAME: &str = "WorkflowLayer";

/// The longest delay until the next reconcile, after a reconcile that tolerated failed nodes or
/// left a primary's deletion unfinished. A watch event usually triggers the reconcile sooner.
const FALLBACK_REQUEUE: Duration = Duration::from_secs(60);

/// A layer that keeps a graph of dependents in their desired state, before the handler runs. The
/// [module's docs](self) have an example.
///
/// | Node | Its value |
/// |---|---|
/// | [`apply`](Self::apply), [`create_once`](Self::create_once) | The object, or a `Vec` of them |
/// | [`bundle`](Self::bundle) | A `Vec` of `DynamicObject`s |
/// | [`read`](Self::read) | The object |
/// | [`read_all`](Self::read_all) | A `Vec` of the objects |
/// | [`step`](Self::step) | What the step's function returns |
/// | [`run_once`](Self::run_once), [`step_once`](Self::step_once), [`rollout`](Self::rollout) | `()` |
/// | [`external`](Self::external) | A [`Found`] |
/// | [`external_set`](Self::external_set) | A map from names to [`Found`]s |
///
/// The workflow **deletes** the objects of `apply`, `create_once` and `bundle` nodes, and the
/// resources of external nodes, once they are no longer wanted. The docs of those methods
/// say what is checked first. A `run_once` node deletes its Jobs for earlier keys, and the other
/// kinds of node delete nothing. Each deletion leaves an Event that gives the reason, and a node
/// with [`retain`](NodeBuilder::retain) never deletes.
#[derive(Clone)]
pub struct WorkflowLayer<K> {
    nodes: Vec<NodeSpec<K>>,
    options: Options,
}

/// The settings that apply to a whole workflow rather than to one node.
#[derive(Clone, Copy, Debug)]
struct Options {
    /// Whether the workflow of a live primary runs only when the handler asks for it.
    by_hand: bool,
    /// Whether the reconcile of a live primary goes on although nodes have failed.
    tolerates_failures: bool,
    /// Whether the workflow's report becomes the primary's `Ready` condition.
    sets_ready_condition: bool,
    /// Whether a change to the status of a dependent that no node reads triggers no reconcile.
    ignores_unread_status: bool,
}

impl<K: Object> WorkflowLayer<K> {
    /// Creates a workflow with no nodes.
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            options: Options {
                by_hand: false,
                tolerates_failures: false,
                sets_ready_condition: true,
                ignores_unread_status: false,
            },
        }
    }

    /// Runs the workflow only when the handler calls [`run_workflow`](WorkflowExt::run_workflow).
    ///
    /// The layer still declares the nodes' watches, and still deletes dependents in order when the
    /// primary is deleted.
    #[must_use]
    pub fn by_hand(mut self) -> Self {
        self.options.by_hand = true;
        self
    }

    /// Calls the handler even if nodes have failed. The handler finds the failures in the
    /// [`Report`].
    ///
    /// The failures are logged, and the primary is reconciled again within a minute. While the
    /// primary is terminating, a failure to delete a dependent still fails the reconcile.
    #[must_use]
    pub fn tolerate_failures(mut self) -> Self {
        self.options.tolerates_failures = true;
        self
    }

    /// Stops the workflow from setting the primary's `Ready` condition.
    ///
    /// By default, a workflow below a `StatusLayer` uses that condition to say which nodes are
    /// waiting or have failed.
    #[must_use]
    pub fn without_ready_condition(mut self) -> Self {
        self.options.sets_ready_condition = false;
        self
    }

    /// Starts no reconcile when only the status of a dependent changes, unless the workflow reads
    /// that dependent. In a busy cluster, those are most of the changes.
    ///
    /// This applies to the [`apply`](Self::apply) nodes that have no readiness check, no
    /// `deleted_when` check and no [handle](NodeBuilder::node). Any other change to their objects
    /// still triggers a reconcile, and the cache always has their latest status.
    ///
    /// The workflow cannot see what else reads a status. If your handler does, with `cx.get` or a
    /// client of its own, take the handle of that node. Do the same for a node whose desired object
    /// sets a `status` itself, or another writer's change to it is not repaired at once.
    #[must_use]
    pub fn ignore_unread_status(mut self) -> Self {
        self.options.ignores_unread_status = true;
        self
    }

    /// Draws the graph as a Mermaid flowchart. A node with `only_if`, `active_if` or `if_installed`
    /// has a dashed border.
    pub fn mermaid(&self) -> String {
        mermaid::draw(&self.nodes)
    }
}

/// The methods that [`WorkflowLayer`] adds to a reconcile's [`Context`].
pub trait WorkflowExt: Sealed {
    /// Runs the workflow now. Call this from the handler if the layer is set to
    /// [`by_hand`](WorkflowLayer::by_hand).
    ///
    /// # Errors
    ///
    /// - [`Failures`] if any node fails, unless the layer
    ///   [tolerates failures](WorkflowLayer::tolerate_failures).
    /// - [`ErrorKind::Usage`] if the stack has no [`WorkflowLayer`].
    /// - The [`Error`] of a read or write that the workflow makes outside any node, such as on the
    ///   ConfigMaps in which it keeps its state.
    fn run_workflow(&self) -> BoxFuture<'static, Result<Arc<Report>>>;

    /// Returns the report of the workflow's latest run in this reconcile. A finalizer's cleanup
    /// function can read the report too.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Usage`] if no workflow has run in this reconcile, for example because the stack
    /// has no [`WorkflowLayer`].
    fn report(&self) -> Result<Arc<Report>, Error>;
}

/// A context extension that runs the workflow for this reconcile's primary. It holds a closure
/// because `Context` is not generic over the primary's type.
struct Runner(Box<dyn Fn(Context) -> BoxFuture<'static, Result<Arc<Report>>> + Send + Sync>);

/// A context extension that holds the report of the workflow's latest run in this reconcile.
struct LatestReport(Arc<Report>);

impl WorkflowExt for Context {
    fn run_workflow(&self) -> BoxFuture<'static, Result<Arc<Report>>> {
        if let Some(runner) = self.extension::<Runner>() {
            return runner.0(self.clone());
        }
        let error = Error::cannot(
            ErrorKind::Usage,
            "run the workflow of",
            self.primary(),
            "the stack has no WorkflowLayer",
        )
        .remedy("add it, with `.by_hand()`");
        std::future::ready(Err(error.into())).boxed()
    }

    fn report(&self) -> Result<Arc<Report>, Error> {
        if let Some(latest) = self.extension::<LatestReport>() {
            return Ok(latest.0.clone());
        }
        let error = Error::cannot(
            ErrorKind::Usage,
            "report on",
            self.primary(),
            "no workflow has run in this pass",
        );
        Err(error.remedy("add a WorkflowLayer to the stack, or call `run_workflow` first"))
    }
}

impl Options {
    /// Handles one reconcile. The workflow runs before the inner service for a live primary, and
    /// after the inner service for a terminating primary.
    async fn serve<K: Object>(
        self,
        graph: Arc<Graph<K>>,
        req: Request<K>,
        next: Next<K>,
    ) -> Result<Action> {
        let cx = req.context().clone();
        let primary = req.object().clone();
        cx.insert_extension(Runner(Box::new(move |cx| {
            self.run(graph.clone(), primary.clone(), cx).boxed()
        })));
        if req.phase() == Phase::Live && !self.by_hand {
            cx.run_workflow().await?;
        }

        let result = next.run(req).await;
        // A workflow that has run may have set `Ready` to true, which is wrong if the handler then
        // failed.
        if let Err(error) = &result
            && cx.report().is_ok()
        {
            self.set_ready(&cx, false, "Failed", &error_chain(&**error));
        }

        // A terminating primary's dependents are deleted only once the inner service has returned
        // `Done`. Until they are gone, `Requeue` makes the `FinalizerLayer` keep its finalizer.
        if cx.phase() != Phase::Terminating || !matches!(result, Ok(Action::Done)) {
            return result;
        }
        let report = cx.run_workflow().await?;
        if report.all_ready() {
            Ok(Action::Done)
        } else {
            Ok(Action::Requeue(FALLBACK_REQUEUE))
        }
    }

    /// Runs the workflow once, and stores its report in the context and in the `Ready` condition.
    /// Failed nodes become an error unless they are tolerated.
    async fn run<K: Object>(
        self,
        graph: Arc<Graph<K>>,
        primary: Arc<K>,
        cx: Context,
    ) -> Result<Arc<Report>> {
        let report = match run::run(&graph, primary, cx.clone()).await {
            Ok(report) => Arc::new(report),
            Err(error) => {
                self.set_ready(&cx, false, "Failed", &error_chain(&error));
                return Err(error.into());
            }
        };
        cx.insert_extension(LatestReport(report.clone()));

        let is_live = cx.phase() == Phase::Live;
        if let Some(failures) = report.failures() {
            self.set_ready(&cx, false, "Failed", &report.to_string());
            if !self.tolerates_failures || !is_live {
                return Err(failures.into());
            }
            tracing::warn!(object = %cx.primary(), error = %failures, "going on with failed nodes");
            cx.wake_within(FALLBACK_REQUEUE);
        } else if !report.all_ready() {
            let reason = if is_live { "Waiting" } else { "Terminating" };
            self.set_ready(&cx, false, reason, &report.to_string());
        } else if is_live {
            self.set_ready(&cx, true, "Reconciled", &report.kept.join("; "));
        }
        Ok(report)
    }

    /// Sets the primary's `Ready` condition, unless the user has switched that off.
    fn set_ready(self, cx: &Context, is_ready: bool, reason: &str, message: &str) {
        if self.sets_ready_condition {
            // `set_condition` fails only if the stack has no `StatusLayer`, and such a stack has
            // no conditions to keep up to date.
            _ = cx.set_condition("Ready", is_ready, reason, message);
        }
    }
}

impl<K: Object> Default for WorkflowLayer<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> fmt::Debug for WorkflowLayer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME)
            .field("nodes", &self.nodes)
            .field("options", &self.options)
            .finish()
    }
}

impl<K: Object, S> Layer<S> for WorkflowLayer<K> {
    type Service = Workflow<K, S>;

    fn layer(&self, inner: S) -> Workflow<K, S> {
        let graph = Graph::new(self.nodes.clone(), self.options.ignores_unread_status);
        let graph = Arc::new(graph);
        graph.declaration.register();
        Workflow {
            graph,
            options: self.options,
            inner,
        }
    }
}

/// The service that a [`WorkflowLayer`] wraps around its inner service.
#[derive(Clone, Debug)]
pub struct Workflow<K, S> {
    graph: Arc<Graph<K>>,
    options: Options,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for Workflow<K, S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.graph
            .declaration
            .enter(req, |req| self.options.serve(self.graph.clone(), req, next))
    }
}
