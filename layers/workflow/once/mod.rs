//! The nodes that do a piece of work once for each key, such as a migration for each schema version.

mod job;
mod ledger;

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::batch::v1::Job as BatchJob;
use lapstrake::{BoxError, Context, Error, Kind, Object, Result};

use super::{
    After, Desired, NodeBuilder, WorkflowLayer,
    add::parent_values,
    node::Values,
    spec::Role,
    work::{Job, Work, WorkOutput},
};
use job::OnceJob;
use ledger::Ledger;

/// These nodes record what they have done in a ConfigMap, so the stack needs a `FinalizerLayer`
/// above the workflow.
impl<K: Object> WorkflowLayer<K> {
    /// Adds a node that runs a Job to completion once, or once for each [key](NodeBuilder::keyed_by).
    ///
    /// Later nodes wait until the Job is complete. That is then recorded in a ConfigMap, so the Job
    /// does not run again if it is deleted, if its `ttlSecondsAfterFinished` passes, or if the
    /// operator restarts. A finalizer keeps the Job until the record is written, so a crash between
    /// the two repeats nothing. The Job for a new key waits for the previous Job to finish.
    ///
    /// A failed Job fails the node, and deleting the Job runs it again. If the Job has a TTL, its
    /// deletion is no sign that anybody wants that, so it runs again only once the primary's spec
    /// has changed. A Job that is deleted before it finishes also runs again.
    ///
    /// The node **deletes** the finished Job of an earlier key, by the rules of an
    /// [`apply`](Self::apply) node.
    ///
    /// ```
    /// use lapstrake::{k8s_openapi::api::batch::v1::Job, prelude::*};
    /// # use lapstrake::k8s_openapi::api::{apps::v1::Deployment, core::v1::Service as App};
    /// # fn migration(_: &App, _: ()) -> Job { Job::default() }
    /// # fn schema_version(_: &App) -> u32 { 1 }
    /// # fn frontend(_: &App, _: Arc<()>) -> Deployment { Deployment::default() }
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// let migrated = flow
    ///     .run_once("migrate", (), migration)
    ///     .keyed_by(schema_version)
    ///     .node();
    /// flow.apply("web", migrated, frontend);
    /// ```
    pub fn run_once<A: After, D: Desired<BatchJob, BatchJob>>(
        &mut self,
        name: impl Into<String>,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, ()> {
        let parents = after.nodes();
        let work = OnceJob {
            desired: Box::new(move |primary, values| {
                let inputs = parent_values(&after, values)?;
                Ok(desired(primary, inputs).into_state())
            }),
        };
        let builder = self.add_node(name.into(), parents, Role::Write, work);
        builder.spec.kind = Some(Kind::of::<BatchJob>());
        builder.spec.runs_once = true;
        builder
    }

    /// Adds a node that runs your async function until it has succeeded once, or once for each
    /// [key](NodeBuilder::keyed_by).
    ///
    /// The success is recorded in a ConfigMap after the function returns. If the operator crashes or
    /// loses its Lease between the two, the function runs again, so it should still be safe to
    /// repeat. A dry run does not call it.
    pub fn step_once<A: After, F, E>(
        &mut self,
        name: impl Into<String>,
        after: A,
        step: impl Fn(Arc<K>, A::Given, Context) -> F + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, ()>
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let parents = after.nodes();
        let work = OnceStep {
            start: Box::new(move |primary, values, cx| {
                let running = step(primary, parent_values(&after, values)?, cx);
                Ok(running.map(|result| result.map_err(Into::into)).boxed())
            }),
        };
        let builder = self.add_node(name.into(), parents, Role::Step, work);
        builder.spec.runs_once = true;
        builder
    }
}

/// Calls the user's function with the values of the node's parents.
type StartStep<K> =
    dyn Fn(Arc<K>, &Values, Context) -> Result<BoxFuture<'static, Result<()>>> + Send + Sync;

/// The work of a `step_once` node.
struct OnceStep<K> {
    start: Box<StartStep<K>>,
}

impl<K: Object> Work<K> for OnceStep<K> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.run_unless_done(job).boxed()
    }

    fn release<'a>(
        &'a self,
        job: Job<'a, K>,
        is_orphaning: bool,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Ledger::discard(job, is_orphaning).boxed()
    }
}

impl<K: Object> OnceStep<K> {
    async fn run_unless_done(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let cx = job.cx();
        let key = ledger::current_key(job)?;
        let mut ledger = Ledger::read(job).await?;
        if !ledger.is_done(&key) && !ledger.refresh_and_check(&key).await? {
            if job.holds_back("the step")? {
                return Ok(WorkOutput::default());
            }
            if cx.would(format_args!("run the step of node {:?}", job.node.name)) {
                return Ok(WorkOutput::done(Arc::new(())));
            }
            let running = (self.start)(job.run.primary.clone(), &job.run.values, cx.clone())?;
            running.await?;
            ledger.mark_done(&key);
        }
        ledger.save().await?;
        Ok(WorkOutput::done(Arc::new(())))
    }
}
