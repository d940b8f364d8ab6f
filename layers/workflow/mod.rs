//! Declares what a primary needs, and in what order, so that there is no reconcile logic to write.
//!
//! ```
//! use lapstrake::{layers::workflow::ready::rolled_out, prelude::*};
//! # use lapstrake::k8s_openapi::api::{apps::v1::{Deployment, StatefulSet}, core::v1::{Secret, Service as App}};
//! # fn password(_: &App) -> Secret { Secret::default() }
//! # fn database(_: &App, _: Arc<Secret>) -> StatefulSet { StatefulSet::default() }
//! # fn frontend(_: &App, _: &Secret) -> Result<Deployment> { Ok(Deployment::default()) }
//!
//! let mut flow = WorkflowLayer::<App>::new();
//! let creds = flow.create_once("creds", (), |app, ()| password(app)).node();
//! let db = flow.apply("db", creds, database).ready_when(rolled_out).node();
//! let web = flow.apply("web", (creds, db), |app, (creds, _)| frontend(app, &creds)).node();
//!
//! let stack = ServiceBuilder::new().layer(flow);
//! let handler = move |_: Arc<App>, cx: Context| async move {
//!     let frontend: Option<Arc<Deployment>> = cx.report()?.get(web);
//!     Result::<_>::Ok(Action::Done)
//! };
//! ```
//!
//! A node can name only nodes that exist already, so a cycle cannot be written. Nor can a dependency of the wrong kind:
//!
//! ```compile_fail,E0631
//! # use lapstrake::{k8s_openapi::api::core::v1::{ConfigMap, Secret, Service as App}, prelude::*};
//! fn copy(_: &App, _: Arc<Secret>) -> Secret { Secret::default() }
//!
//! let mut flow = WorkflowLayer::<App>::new();
//! let settings = flow.apply("settings", (), |_, ()| ConfigMap::default()).node();
//! flow.apply("copy", settings, copy);
//! ```
//!
//! Every pass goes through the whole graph. A node runs once all that it comes after are ready, beside any others
//! that can. Then what is no longer wanted is deleted, leaves first. [`WorkflowLayer`] lists the kinds of node, and
//! [`NodeBuilder`] their options.

mod add;
mod builder;
mod desired;
mod external;
mod graph;
mod mermaid;
mod node;
mod objects;
mod order;
mod prune;
pub mod ready;
mod report;
mod run;
mod state;
mod work;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

pub use builder::NodeBuilder;
pub use desired::{Computed, Desired, compute, compute_all};
pub use external::{External, Found};
use futures::{FutureExt, future::BoxFuture};
use graph::{Graph, Spec};
use lapstrake::{
    Action, BoxError, Context, Error, ErrorKind, Next, Object, PassFuture, Phase, Request, Result,
    Stack, error_chain,
};
pub use node::{After, Node};
pub use ready::Readiness;
pub use report::{Failures, NodeOutcome, Report};
use tower::{Layer, Service};

use super::status::StatusExt;

/// The name by which the ordering rules of a [`Declaration`](lapstrake::Declaration) refer to this layer.
pub const NAME: &str = "WorkflowLayer";

/// When a pass comes again that left failures to the handler, or a deletion unfinished, if no event brings it sooner.
const SAFETY_NET: Duration = Duration::from_secs(60);

/// A graph of dependents, which runs before the handler. See the [module's docs](self).
///
/// | Node | Its value | When no longer wanted |
/// |---|---|---|
/// | [`apply`](Self::apply), [`create_once`](Self::create_once) | The object, or a `Vec` of them | Deleted |
/// | [`read`](Self::read), [`read_all`](Self::read_all) | The object, or a `Vec` of them | Left |
/// | [`step`](Self::step) | What it returns | |
/// | [`external`](Self::external), [`external_set`](Self::external_set) | A [`Found`], or a map of them | Deleted |
#[derive(Clone)]
pub struct WorkflowLayer<K> {
    nodes: Vec<Spec<K>>,
    manner: Manner,
}

#[derive(Clone, Copy, Debug)]
struct Manner {
    by_hand: bool,
    tolerant: bool,
    ready_condition: bool,
}

impl<K: Object> WorkflowLayer<K> {
    /// A workflow with no nodes.
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            manner: Manner {
                by_hand: false,
                tolerant: false,
                ready_condition: true,
            },
        }
    }

    /// Runs only when the handler calls [`run_workflow`](WorkflowExt::run_workflow). The layer still declares the
    /// watches, and still deletes in order when the primary terminates.
    #[must_use]
    pub fn by_hand(mut self) -> Self {
        self.manner.by_hand = true;
        self
    }

    /// Lets the handler run although nodes have failed, and find them in the [`Report`]. The failures are logged, and
    /// the next pass comes within a minute. A failed deletion of a terminating primary still fails its pass.
    #[must_use]
    pub fn tolerate_failures(mut self) -> Self {
        self.manner.tolerant = true;
        self
    }

    /// Leaves the `Ready` condition alone. Otherwise, below a `StatusLayer`, it says what is awaited or has failed.
    #[must_use]
    pub fn without_ready_condition(mut self) -> Self {
        self.manner.ready_condition = false;
        self
    }

    /// The graph as a Mermaid flowchart. Nodes that have a condition have dashed borders.
    pub fn mermaid(&self) -> String {
        mermaid::draw(&self.nodes)
    }
}

/// The calls that [`WorkflowLayer`] adds to a context. Each fails with `ErrorKind::Usage` in a stack without it.
pub trait WorkflowExt: super::sealed::Sealed {
    /// Runs the workflow, for a layer that is set to [`by_hand`](WorkflowLayer::by_hand). Failed nodes make it fail
    /// with [`Failures`], unless they are tolerated.
    fn run_workflow(&self) -> BoxFuture<'static, Result<Arc<Report>>>;

    /// What the workflow's last run in this pass did. A finalizer's cleanup can read it too.
    fn report(&self) -> Result<Arc<Report>, Error>;
}

/// In a pass: runs the workflow over its primary.
struct Runner(Box<dyn Fn(Context) -> BoxFuture<'static, Result<Arc<Report>>> + Send + Sync>);

/// In a pass: the report of the last run.
struct Latest(Arc<Report>);

impl WorkflowExt for Context {
    fn run_workflow(&self) -> BoxFuture<'static, Result<Arc<Report>>> {
        match self.extension::<Runner>() {
            Some(runner) => runner.0(self.clone()),
            None => {
                let cause = "the stack has no WorkflowLayer";
                let error = Error::cannot(
                    ErrorKind::Usage,
                    "run the workflow of",
                    self.primary(),
                    cause,
                );
                std::future::ready(Err(error.remedy("add it, with `.by_hand()`").into())).boxed()
            }
        }
    }

    fn report(&self) -> Result<Arc<Report>, Error> {
        self.extension::<Latest>()
            .map(|latest| latest.0.clone())
            .ok_or_else(|| {
                Error::cannot(
                    ErrorKind::Usage,
                    "report on",
                    self.primary(),
                    "no workflow has run in this pass",
                )
                .remedy("add a WorkflowLayer to the stack, or call `run_workflow` first")
            })
    }
}

impl Manner {
    async fn serve<K: Object>(
        self,
        graph: Arc<Graph<K>>,
        req: Request<K>,
        next: Next<K>,
    ) -> Result<Action> {
        let (cx, primary) = (req.context().clone(), req.object().clone());
        cx.insert_extension(Runner(Box::new(move |cx| {
            self.run(graph.clone(), primary.clone(), cx).boxed()
        })));
        if req.phase() == Phase::Live && !self.by_hand {
            cx.run_workflow().await?;
        }
        let action = next.run(req).await;
        if let Err(error) = &action
            && cx.report().is_ok()
        {
            self.show(&cx, false, "Failed", &error_chain(&**error));
        }
        if cx.phase() != Phase::Terminating || !matches!(action, Ok(Action::Done)) {
            return action;
        }
        Ok(if cx.run_workflow().await?.all_ready() {
            Action::Done
        } else {
            Action::Requeue(SAFETY_NET)
        })
    }

    async fn run<K: Object>(
        self,
        graph: Arc<Graph<K>>,
        primary: Arc<K>,
        cx: Context,
    ) -> Result<Arc<Report>> {
        let ran = run::run(&graph, primary, cx.clone()).await;
        let ran = Arc::new(
            ran.inspect_err(|error| self.show(&cx, false, "Failed", &error_chain(error)))?,
        );
        cx.insert_extension(Latest(ran.clone()));
        let (failures, is_live) = (ran.failures(), cx.phase() == Phase::Live);
        match (&failures, ran.all_ready()) {
            (Some(_), _) => self.show(&cx, false, "Failed", &ran.to_string()),
            (None, false) => self.show(
                &cx,
                false,
                if is_live { "Waiting" } else { "Terminating" },
                &ran.to_string(),
            ),
            (None, true) if is_live => self.show(&cx, true, "Reconciled", ""),
            (None, true) => {}
        }
        match failures {
            Some(failures) if self.tolerant && is_live => {
                tracing::warn!(object = %cx.primary(), error = %failures, "going on with failed nodes");
                cx.wake_within(SAFETY_NET);
            }
            Some(failures) => return Err(failures.into()),
            None => {}
        }
        Ok(ran)
    }

    fn show(self, cx: &Context, holds: bool, reason: &str, message: &str) {
        if self.ready_condition {
            // It fails only where there is no StatusLayer, and so no condition to keep.
            _ = cx.set_condition("Ready", holds, reason, message);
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
            .field("manner", &self.manner)
            .finish()
    }
}

impl<K: Object, S> Layer<S> for WorkflowLayer<K> {
    type Service = Workflow<K, S>;

    fn layer(&self, inner: S) -> Workflow<K, S> {
        let graph = Arc::new(Graph::new(self.nodes.clone()));
        graph.declaration.register();
        Workflow {
            graph,
            manner: self.manner,
            inner,
        }
    }
}

/// The service of a [`WorkflowLayer`].
#[derive(Clone, Debug)]
pub struct Workflow<K, S> {
    graph: Arc<Graph<K>>,
    manner: Manner,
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
            .enter(req, |req| self.manner.serve(self.graph.clone(), req, next))
    }
}
