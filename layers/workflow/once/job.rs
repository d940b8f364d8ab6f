//! The work of a `run_once` node, which runs one Kubernetes Job for each key.
//!
//! A Job carries our finalizer until its result is in the node's ledger. Its TTL, or a person, may
//! delete the Job at any time, and the result can still be read from the terminating Job.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::batch::v1::Job as BatchJob;
use kube::ResourceExt;
use lapstrake::{Context, Error, ErrorKind, Object, Phase, Result, Snapshot};

use super::super::super::{
    own_events::{Mode, OwnEventsExt},
    status::stalled,
};
use super::super::{
    Readiness,
    desired::DesiredState,
    objects::DesiredFn,
    proof, prune,
    ready::completed,
    work::{Job, Work, WorkOutput},
    write::{WriteMethod, write_all},
};
use super::ledger::{self, Ledger};

/// The finalizer that keeps a Job until its result has been recorded.
const FINALIZER: &str = "lapstrake.dev/run-once";

/// The annotation that holds the key for which a Job was created.
const KEY_ANNOTATION: &str = "lapstrake.dev/run-key";

pub(super) struct OnceJob<K> {
    pub(super) desired: Box<DesiredFn<K, BatchJob>>,
}

/// A Job that this node has created for the primary.
struct OwnJob {
    snapshot: Snapshot,
    object: Arc<BatchJob>,
    key: String,
    result: Readiness,
}

impl<K: Object> Work<K> for OnceJob<K> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.run_unless_done(job).boxed()
    }

    fn remove<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        remove_unwanted(job).boxed()
    }

    fn release<'a>(
        &'a self,
        job: Job<'a, K>,
        is_orphaning: bool,
    ) -> BoxFuture<'a, Result<(), Error>> {
        async move {
            for snapshot in job.list_cached().await? {
                let object: Arc<BatchJob> = snapshot.decode()?;
                if is_held(&object) {
                    let_go(job.cx(), &object, None).await?;
                }
            }
            Ledger::discard(job, is_orphaning).await
        }
        .boxed()
    }
}

impl<K: Object> OnceJob<K> {
    async fn run_unless_done(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let key = ledger::current_key(job)?;
        let mut ledger = Ledger::read(job).await?;
        let jobs = own_jobs(job, &key).await?;
        record_results(job, &mut ledger, &jobs).await?;

        // The Job of the current key stays for its logs, and no Job is deleted while it runs.
        for own in &jobs {
            if own.key == key || own.is_running() {
                job.want(job.kind()?, own.snapshot.key())?;
            }
        }
        if let Some(running) = jobs.iter().find(|own| own.is_running()) {
            let target = running.snapshot.target();
            return Ok(WorkOutput::waiting(format!("{target} has not finished")));
        }
        if ledger.is_done(&key) {
            return Ok(WorkOutput::done(Arc::new(())));
        }
        if let Some(failed) = jobs.iter().find(|own| own.key == key) {
            return match &failed.result {
                Readiness::Failed(reason) if !failed.snapshot.is_terminating() => {
                    let job = failed.snapshot.target();
                    Err(stalled(format!("{job} failed: {reason}")))
                }
                _ => Ok(wait_until_gone(job.cx(), &failed.snapshot)),
            };
        }
        if ledger.refresh_and_check(&key).await? {
            return Ok(WorkOutput::done(Arc::new(())));
        }
        if let Some(reason) = ledger.failure(&key) {
            let retry = "it runs again when the spec changes";
            let message = format!("its Job failed and has been deleted: {reason}; {retry}");
            return Err(stalled(message));
        }
        if job.holds_back("its Job")? {
            return Ok(WorkOutput::default());
        }
        self.start(job, &key, &jobs).await
    }

    /// Creates the Job for `key`. `finished` holds the Jobs of earlier keys.
    async fn start(&self, job: Job<'_, K>, key: &str, finished: &[OwnJob]) -> Result<WorkOutput> {
        let desired = (self.desired)(job.primary(), &job.run.values)?;
        let objects = match desired {
            DesiredState::Known(objects) => objects?,
            DesiredState::Computed(compute) => compute(job.cx().clone(), Vec::new()).await?,
        };
        let mut objects = job.validate_and_mark(objects)?;
        for marked in &mut objects {
            let annotations = marked.object.annotations_mut();
            annotations.insert(KEY_ANNOTATION.into(), key.into());
            marked.object.finalizers_mut().push(FINALIZER.into());

            // A Job's template cannot be changed, so an earlier Job of the same name must go first.
            let earlier = finished
                .iter()
                .find(|own| *own.snapshot.key() == marked.key);
            if let Some(earlier) = earlier {
                if job.node.retain {
                    let cause = "the Job of an earlier key has that name, and is retained";
                    let error = job.usage_error(earlier.snapshot.target(), cause);
                    return Err(error.remedy("put the key in the Job's name").into());
                }
                job.want(job.kind()?, &marked.key)?;
                if let Some(left) = prune::delete(job, earlier.snapshot.clone(), None).await? {
                    return Ok(WorkOutput::waiting(prune::describe_terminating(&left)));
                }
            }
        }

        let written = write_all(job, WriteMethod::CreateOnce, objects).await?;
        let Some(started) = written.into_iter().next() else {
            return Err("its function returned no Job".into());
        };
        // A restored Job, which has just been taken back, may have finished long ago. No watch event
        // would tell us that.
        let started = OwnJob::new(job, started, key)?;
        if !started.is_running() && !job.cx().is_dry_run() {
            job.cx().wake_within(Duration::from_secs(1));
        }
        let target = started.snapshot.target();
        Ok(WorkOutput::waiting(format!("{target} has not finished")))
    }
}

impl OwnJob {
    /// A Job without a key was made by a `create_once` node that this node replaces. It counts for
    /// `current_key`, so that changing the kind of node does not run the Job again.
    fn new<K>(job: Job<'_, K>, snapshot: Snapshot, current_key: &str) -> Result<Self> {
        let object: Arc<BatchJob> = snapshot.decode()?;
        let key = object.annotations().get(KEY_ANNOTATION);
        Ok(Self {
            key: key.map_or(current_key, String::as_str).into(),
            result: completed(job.primary(), &object),
            snapshot,
            object,
        })
    }

    fn is_running(&self) -> bool {
        matches!(self.result, Readiness::Waiting(_)) && !self.snapshot.is_terminating()
    }

    /// Returns `true` if the Job has ended, and its result may not be in the ledger yet.
    fn awaits_recording(&self) -> bool {
        let has_key = self.object.annotations().contains_key(KEY_ANNOTATION);
        !self.is_running() && (is_held(&self.object) || !has_key)
    }

    fn has_ttl(&self) -> bool {
        let spec = self.object.spec.as_ref();
        spec.is_some_and(|spec| spec.ttl_seconds_after_finished.is_some())
    }
}

/// Lists the cached Jobs that this node has created for the primary. Copies of them do not count.
async fn own_jobs<K: Object>(job: Job<'_, K>, current_key: &str) -> Result<Vec<OwnJob>> {
    let mut jobs = Vec::new();
    for snapshot in job.list_cached().await? {
        let object = snapshot.decode()?;
        if job.writer_of(&object) == Some(&job.node.name)
            && !proof::is_misplaced(job.cx().primary(), snapshot.key(), &object)
        {
            jobs.push(OwnJob::new(job, snapshot, current_key)?);
        }
    }
    Ok(jobs)
}

/// Writes the results of the Jobs that have ended to the ledger, and only then lets those Jobs go.
async fn record_results<K: Object>(
    job: Job<'_, K>,
    ledger: &mut Ledger<'_, K>,
    jobs: &[OwnJob],
) -> Result<()> {
    for own in jobs {
        match &own.result {
            Readiness::Ready if !ledger.is_done(&own.key) => ledger.mark_done(&own.key),
            Readiness::Failed(reason) if own.has_ttl() && own.awaits_recording() => {
                ledger.mark_failed(&own.key, reason.clone());
            }
            _ => {}
        }
    }
    ledger.save().await?;
    for own in jobs.iter().filter(|own| own.awaits_recording()) {
        let_go(job.cx(), &own.object, Some(own.key.clone())).await?;
    }
    Ok(())
}

/// Deletes the Jobs that the run has not asked for, after recording the result of any that finished.
async fn remove_unwanted<K: Object>(job: Job<'_, K>) -> Result<WorkOutput> {
    let terminating = prune::delete_unwanted(job).await?;
    let Some(first) = terminating.first() else {
        return Ok(WorkOutput::default());
    };
    let key = ledger::current_key(job)?;
    let mut jobs = Vec::new();
    for snapshot in &terminating {
        jobs.push(OwnJob::new(job, snapshot.clone(), &key)?);
    }
    if job.cx().phase() == Phase::Live {
        record_results(job, &mut Ledger::read(job).await?, &jobs).await?;
    } else {
        for own in &jobs {
            let_go(job.cx(), &own.object, None).await?;
        }
    }
    Ok(wait_until_gone(job.cx(), first))
}

/// Makes the node wait for a terminating Job. If removing our finalizer has just deleted the Job,
/// the watch event is dropped as an echo of our own write, so the node also sets a timer.
fn wait_until_gone(cx: &Context, terminating: &Snapshot) -> WorkOutput {
    let was_held = terminating.decode().is_ok_and(|object| is_held(&object));
    if was_held {
        cx.wake_within(Duration::from_millis(100));
    }
    WorkOutput::waiting(prune::describe_terminating(terminating))
}

fn is_held(object: &BatchJob) -> bool {
    object.finalizers().iter().any(|name| name == FINALIZER)
}

/// Removes our finalizer from a Job, and stores `key` on it. A Job that is gone is not an error.
async fn let_go(cx: &Context, object: &Arc<BatchJob>, key: Option<String>) -> Result<(), Error> {
    let patch = cx.patch(object, move |object| {
        object.finalizers_mut().retain(|name| name != FINALIZER);
        if let Some(key) = &key {
            object
                .annotations_mut()
                .insert(KEY_ANNOTATION.into(), key.clone());
        }
    });
    match patch.mode(Mode::MatchAndFilter).await {
        Err(error) if error.kind() != ErrorKind::Gone => Err(error),
        _ => Ok(()),
    }
}
