//! Deletes the objects that a bundle no longer wants, in the opposite order of their writing.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use kube::api::DynamicObject;
use lapstrake::{Error, Object, Phase, Result, Snapshot};

use super::{
    super::{
        group_kind::GroupKind,
        notices::DeletionCause,
        prune::{self, Unwanted},
        work::{Job, WorkOutput, run_all},
    },
    containers::{self, Verdict},
    inventory::{Contents, Inventory},
    memory::{Installed, Memory},
    stage::{Stage, Step, is_claim},
    tally::Tally,
    views::{Catalog, Finder, View},
};

/// Prunes a bundle that has run, or removes all of one that is no longer wanted.
pub(super) async fn remove<K: Object>(job: Job<'_, K>, catalog: &Catalog) -> Result<WorkOutput> {
    let memory = Memory::of(job);
    if matches!(job.cause, DeletionCause::NoLongerListed) {
        // As with an `apply` node, old objects go only once all the new ones have been written.
        let Some(installed) = memory.lock().installed.take() else {
            return Ok(WorkOutput::default());
        };
        let removal = delete_unwanted(job, catalog, installed).await?;
        if removal.has_held_back {
            job.note_pruning_waits(&removal.waiting);
        }
        Inventory::narrow(job, removal.remaining.clone()).await?;
        return removal.into_output();
    }

    let inventory = Inventory::read_to_remove(job).await?;
    let removal = delete_unwanted(job, catalog, Installed::default()).await?;
    let is_live = job.cx().phase() == Phase::Live;
    if removal.waiting.is_empty() && (removal.remaining.kinds.is_empty() || !is_live) {
        inventory.delete().await?;
    } else if is_live {
        Inventory::narrow(job, removal.remaining.clone()).await?;
    }
    removal.into_output()
}

/// Deletes what the node has written and no node wants, of every kind in the inventory.
async fn delete_unwanted<'a, K: Object>(
    job: Job<'a, K>,
    catalog: &Catalog,
    installed: Installed,
) -> Result<Removal<'a, K>, Error> {
    let memory = Memory::of(job);
    let recorded = memory.lock().recorded.clone();
    let mut finder = Finder::new(job, catalog);
    let mut removal = Removal::new(job, installed.contents);
    let mut views = Vec::new();
    for kind in &recorded.kinds {
        // Discovery may list the kind again by now. The run has reserved none of its objects, so all
        // of them would look unwanted.
        if installed.left_out.contains(kind) {
            removal.leave_kind(kind.clone(), &recorded);
            continue;
        }
        let in_use = installed.kinds.iter().find(|other| kind.matches(other));
        let api_version = in_use.map(|kind| kind.api_version());
        // A kind that is no longer served has no objects.
        views.extend(finder.watch(kind, api_version, false).await?);
    }

    let mut steps = BTreeMap::<Step, Vec<_>>::new();
    for view in &views {
        if view.is_watch_behind {
            let remark = format!("the watch of {} has yet to start", view.kind);
            removal.waiting.push(remark);
            removal.leave_kind(GroupKind::of(&view.kind), &recorded);
        }
        for unwanted in prune::find_unwanted(view.job(job)).await? {
            let step = Step::of_live(&view.kind, &unwanted.object.decode()?);
            steps.entry(step).or_default().push((view, unwanted));
        }
    }
    let is_whole = views.iter().all(|view| !view.is_watch_behind);
    removal.is_blocked = !is_whole;
    for (step, objects) in steps.into_iter().rev() {
        removal.delete_step(&mut finder, step, objects).await?;
    }

    let mut needed = installed.sources;
    for view in &views {
        if removal.remaining.kinds.contains(&GroupKind::of(&view.kind)) {
            needed.insert(view.spec.source_name());
        }
    }
    let mut memory = memory.lock();
    memory.release_sources(job.cx(), |name| needed.contains(name));
    memory
        .findings
        .retain(|uid, _| removal.staying.contains(uid));
    Ok(removal)
}

/// The progress of one task that deletes.
struct Removal<'a, K> {
    job: Job<'a, K>,
    /// What the inventory must still list.
    remaining: Contents,
    waiting: Tally,
    terminating: Vec<Snapshot>,
    /// The uids of the objects that this task has deleted, which a dry run still finds.
    deleted: HashSet<String>,
    /// The uids of the unwanted objects that are still there.
    staying: HashSet<String>,
    /// Whether the steps that are still to come must wait, and whether there were any.
    is_blocked: bool,
    has_held_back: bool,
    /// Whether the node's maintenance window is closed, so that all that is left stays.
    awaits_window: bool,
    needs_polling: bool,
}

impl<'a, K: Object> Removal<'a, K> {
    fn new(job: Job<'a, K>, wanted: Contents) -> Self {
        Self {
            job,
            remaining: wanted,
            waiting: Tally::default(),
            terminating: Vec::new(),
            deleted: HashSet::new(),
            staying: HashSet::new(),
            is_blocked: false,
            has_held_back: false,
            awaits_window: false,
            needs_polling: false,
        }
    }

    /// Deletes the objects of one step, unless those of a later step are still there.
    async fn delete_step(
        &mut self,
        finder: &mut Finder<'_, K>,
        step: Step,
        objects: Vec<(&View<K>, Unwanted)>,
    ) -> Result<(), Error> {
        let mut deletions = Vec::new();
        for (view, unwanted) in objects {
            let object = &unwanted.object;
            if self.is_blocked {
                self.has_held_back = true;
                self.leave(object);
                continue;
            }
            if !self.may_delete(finder, step, object).await? {
                self.leave(object);
                continue;
            }
            self.deleted.insert(object.uid().into());
            let job = view.job(self.job);
            deletions.push(async move {
                let deletion = prune::delete(job, unwanted.object, unwanted.dropped_node);
                let terminating = Box::pin(deletion).await?;
                Ok::<_, Error>(terminating.map(|object| (job, object)))
            });
        }
        for (job, object) in run_all(deletions).await?.into_iter().flatten() {
            // In a dry run nothing goes away, and the report should still show the other steps.
            self.is_blocked |= !is_claim(object.target().kind()) && !job.cx().is_dry_run();
            // The watch may not report the end of an object that has lost its marks.
            self.needs_polling |= !job.is_marked(object.key(), &object.decode()?);
            self.waiting.push(prune::describe_terminating(&object));
            self.leave(&object);
            self.terminating.push(object);
        }
        Ok(())
    }

    /// Returns `true` if `object` may be deleted now, and otherwise says why not.
    async fn may_delete(
        &mut self,
        finder: &mut Finder<'_, K>,
        step: Step,
        object: &Snapshot,
    ) -> Result<bool, Error> {
        // A container is not judged while it holds objects that wait for the window. One that is kept
        // in any case does not wait for the window.
        if self.awaits_window
            || (step.stage == Stage::Definitions && !self.is_empty(finder, object).await?)
        {
            return Ok(false);
        }
        self.awaits_window = self.job.holds_back_deletion(object)?;
        Ok(!self.awaits_window)
    }

    /// Returns `true` if deleting a CRD or a Namespace destroys nothing else, and otherwise says why.
    async fn is_empty(
        &mut self,
        finder: &mut Finder<'_, K>,
        container: &Snapshot,
    ) -> Result<bool, Error> {
        let target = container.target();
        match containers::judge(self.job, finder, container, &self.deleted).await? {
            Verdict::Delete => return Ok(true),
            Verdict::Wait(reason) => self.waiting.push(format!("{target}: {reason}")),
            Verdict::Keep(reason) => {
                let node = &self.job.node.name;
                let note = format!("kept {target} of node {node:?}, because {reason}");
                self.job.run.kept.lock().insert(note);
            }
        }
        Ok(false)
    }

    /// Keeps an unwanted object that is still there in the inventory.
    fn leave(&mut self, object: &Snapshot) {
        self.remaining.add(object.target().kind(), object.key());
        self.staying.insert(object.uid().into());
    }

    /// Keeps a kind whose objects are not known in the inventory, with all `recorded` namespaces.
    fn leave_kind(&mut self, kind: GroupKind, recorded: &Contents) {
        self.remaining.kinds.insert(kind);
        let namespaces = recorded.namespaces.iter().cloned();
        self.remaining.namespaces.extend(namespaces);
    }

    fn into_output(self) -> Result<WorkOutput> {
        let mut output = WorkOutput {
            value: None,
            waiting: self.waiting.message(),
            needs_polling: self.needs_polling,
        };
        if self.job.node.deleted_when.is_some() && output.waiting.is_some() {
            let objects = self.terminating.iter().map(Snapshot::decode);
            let objects: Vec<DynamicObject> = objects.collect::<Result<_, _>>()?;
            output.value = Some(Arc::new(objects));
        }
        Ok(output)
    }
}
