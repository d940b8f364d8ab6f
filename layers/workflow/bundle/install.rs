//! Writes a bundle's objects step by step, and finds out whether they are ready.

use std::{collections::HashSet, sync::Arc, time::Duration};

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{Key, Kind, Object, Result, Snapshot};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::super::super::status::stalled;
use super::{
    super::{
        Readiness,
        group_kind::GroupKind,
        prune,
        ready::settled_json,
        work::{Job, WorkOutput},
        write::{WriteMethod, write_all},
    },
    inventory::{self, Inventory, PART_OF_LABEL},
    manifest::{Manifest, Member},
    memory::{Installed, Memory},
    plan::{Batch, Served, plan},
    stage::{Stage, is_claim},
    tally::Tally,
    views::{Catalog, View},
};

/// The shortest and the longest wait before looking again for a kind that is not served.
const MIN_RECHECK: Duration = Duration::from_millis(250);
const MAX_RECHECK: Duration = Duration::from_secs(60);

/// Brings the objects of `manifest` to their desired state, as far as their order allows.
pub(super) async fn install<K: Object>(
    job: Job<'_, K>,
    catalog: &Catalog,
    manifest: &Manifest,
) -> Result<WorkOutput> {
    let memory = Memory::of(job);
    memory.lock().installed = None;
    // An object is reserved, and its kind is watched, before the inventory lists that kind. A kind
    // that the operator may not list therefore never gets in, where it would block every pruning.
    let batches = plan(job, catalog, manifest).await?;
    let installed = summarise(&batches);
    let must_outlast = views(&batches).any(|view| view.spec.needs_witness());
    let inventory = Inventory::read(job).await?;
    inventory
        .widen(installed.contents.clone(), must_outlast)
        .await?;
    look_again_for_unserved_kinds(job, &batches);
    for definition in &manifest.definitions {
        let kind = &definition.kind;
        let cluster = job.node.cluster.as_ref();
        job.run
            .graph
            .schemas
            .learn(cluster, kind, definition.reports_progress);
    }

    let mut progress = Progress::new(job);
    let has_written_all = progress.write_steps(&batches).await?;
    if let Some(failures) = progress.failed.message() {
        return Err(stalled(failures));
    }
    if has_written_all && job.node.retain {
        // A node with `retain` is never pruned, so this is its last chance to tidy up.
        Inventory::narrow(job, installed.contents).await?;
        let is_needed = |name: &String| installed.sources.contains(name);
        memory.lock().release_sources(job.cx(), is_needed);
    } else if has_written_all {
        memory.lock().installed = Some(installed);
    }
    Ok(WorkOutput {
        value: Some(Arc::new(progress.objects)),
        waiting: progress.waiting.message(),
        needs_polling: false,
    })
}

fn views<'a, K>(batches: &'a [Batch<'_, K>]) -> impl Iterator<Item = &'a View<K>> {
    batches.iter().filter_map(|batch| match &batch.served {
        Served::Yes(view) => Some(&**view),
        Served::Soon | Served::No => None,
    })
}

/// Returns what the bundle has once it has written every batch whose kind is served.
fn summarise<K>(batches: &[Batch<'_, K>]) -> Installed {
    let mut installed = Installed::default();
    for batch in batches {
        let Served::Yes(view) = &batch.served else {
            installed.left_out.insert(GroupKind::of(batch.stated_kind));
            continue;
        };
        installed.kinds.push(view.kind.clone());
        installed.sources.insert(view.spec.source_name());
        for (_, key) in &batch.members {
            installed.contents.add(&view.kind, key);
        }
    }
    installed
}

/// Asks for another reconcile if a kind is not served, since no watch reports its arrival. By
/// default each wait is as long as all the earlier ones together.
fn look_again_for_unserved_kinds<K>(job: Job<'_, K>, batches: &[Batch<'_, K>]) {
    let memory = Memory::of(job);
    let unserved_since = &mut memory.lock().unserved_since;
    if views(batches).count() == batches.len() {
        *unserved_since = None;
        return;
    }
    let missing_for = unserved_since.get_or_insert_with(Instant::now).elapsed();
    let wait = match &job.node.recheck {
        Some(schedule) => schedule(missing_for),
        None => missing_for.min(MAX_RECHECK),
    };
    job.cx().wake_within(wait.max(MIN_RECHECK));
}

/// What the readiness of a CRD or a Namespace depends on. A CRD's spec can take a megabyte.
#[derive(Deserialize, Serialize)]
struct WithoutSpec {
    metadata: Value,
    #[serde(default)]
    status: Value,
}

/// What one run has found out about the objects that it has reached so far.
struct Progress<'a, K> {
    job: Job<'a, K>,
    apply_set_id: String,
    waiting: Tally,
    failed: Tally,
    /// The node's value, which stays empty if nothing reads it.
    objects: Vec<DynamicObject>,
    /// The Namespaces that a dry run has only pretended to create.
    imaginary_namespaces: HashSet<String>,
}

impl<'a, K: Object> Progress<'a, K> {
    fn new(job: Job<'a, K>) -> Self {
        Self {
            job,
            apply_set_id: inventory::id(job),
            waiting: Tally::default(),
            failed: Tally::default(),
            objects: Vec::new(),
            imaginary_namespaces: HashSet::new(),
        }
    }

    /// Writes one step after another, and returns `true` if no object was left out or held back.
    async fn write_steps(&mut self, batches: &[Batch<'_, K>]) -> Result<bool> {
        // Nothing ever becomes ready in a dry run, which should still show the later steps.
        let is_dry_run = self.job.cx().is_dry_run();
        let mut has_written_all = true;
        let mut must_stop = false;
        let mut first_error = None;
        let mut batches = batches.iter().peekable();
        while let Some(batch) = batches.next() {
            let kind = batch.stated_kind;
            match &batch.served {
                Served::Yes(view) => {
                    // One object that is refused must not hold up the others of its step.
                    let result = self.write_batch(view, &batch.members).await;
                    first_error = first_error.or(result.err());
                }
                Served::Soon if is_dry_run => {
                    for (member, key) in &batch.members {
                        self.pretend(member, key, "its CRD is installed");
                    }
                }
                Served::No if self.may_leave_out(kind) => {}
                Served::Soon | Served::No => {
                    let remark = format!("the API server does not serve {kind:?}");
                    self.waiting.push(remark);
                    has_written_all = false;
                    must_stop |= matches!(batch.served, Served::Soon);
                }
            }
            let Some(next) = batches.peek().filter(|next| next.step != batch.step) else {
                continue;
            };
            let is_ready = self.waiting.is_empty() && self.failed.is_empty() && !self.is_held();
            must_stop |= batch.step.gates(next.step) && !is_ready && !is_dry_run;
            if must_stop || first_error.is_some() {
                has_written_all = false;
                break;
            }
        }
        first_error.map_or(Ok(has_written_all && !self.is_held()), Err)
    }

    /// Returns `true` if the bundle is complete without its objects of `kind`, which is not served.
    ///
    /// A kind that the sample lacks may be a misspelling. Leaving its objects out would prune those
    /// that were written while it was spelled correctly.
    fn may_leave_out(&self, kind: &Kind) -> bool {
        let sample = self.job.node.bundle.as_ref();
        self.job.node.if_installed && sample.is_some_and(|sample| sample.has(kind))
    }

    /// Returns `true` if a change to some object waits for the node's maintenance window.
    fn is_held(&self) -> bool {
        self.job.run.held.lock().contains_key(&self.job.index())
    }

    async fn write_batch(&mut self, view: &View<K>, members: &[(&Member, Key)]) -> Result<()> {
        let job = view.job(self.job);
        let is_namespace = (view.kind.group(), view.kind.name()) == ("", "Namespace");
        let mut sent = Vec::new();
        let mut objects = Vec::new();
        for (member, key) in members {
            let namespace = key.namespace();
            if namespace.is_some_and(|name| self.imaginary_namespaces.contains(name)) {
                self.pretend(member, key, "its Namespace exists");
                continue;
            }
            if job.cx().is_dry_run() && is_namespace && job.fetch(key).await?.is_none() {
                self.imaginary_namespaces.insert(key.name().into());
            }
            let mut object = member.decode_in_turn().await?;
            object.metadata.namespace = namespace.map(Into::into);
            object
                .labels_mut()
                .insert(PART_OF_LABEL.into(), self.apply_set_id.clone());
            objects.push(object);
            sent.push(*member);
        }
        let written = write_all(job, WriteMethod::Apply, job.validate_and_mark(objects)?).await?;
        for (member, object) in sent.into_iter().zip(&written) {
            self.assess(member, object).await?;
        }
        Ok(())
    }

    /// Reports an object that a dry run cannot send to the API server until `condition` holds.
    fn pretend(&mut self, member: &Member, key: &Key, condition: &str) {
        let kind = &member.stated_kind;
        let deed = format!("write {kind} {key} once {condition}");
        _ = self.job.cx().would(deed);
        self.waiting.push(format!("{kind} {key} is not written"));
    }

    /// Notes whether `object`, which has just been written for `member`, is ready.
    async fn assess(&mut self, member: &Member, object: &Snapshot) -> Result<()> {
        tokio::task::coop::consume_budget().await;
        if self.job.node.value_is_used {
            self.objects.push(object.decode()?);
        }
        if object.is_terminating() {
            self.waiting.push(prune::describe_terminating(object));
            return Ok(());
        }
        if !member.is_awaited {
            return Ok(());
        }
        let target = object.target();
        let json = match member.step.stage {
            Stage::Definitions => json!(object.decode::<WithoutSpec>()?),
            _ => object.decode()?,
        };
        let check = || settled_json(target.kind(), &json);
        match self.job.check_readiness(check).await? {
            Readiness::Ready => {}
            Readiness::Waiting(_) if is_claim(target.kind()) => {}
            Readiness::Waiting(reason) => self.waiting.push(format!("{target}: {reason}")),
            Readiness::Failed(reason) => self.failed.push(format!("{target}: {reason}")),
        }
        Ok(())
    }
}
