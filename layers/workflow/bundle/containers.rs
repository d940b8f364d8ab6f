//! Decides whether a bundle may delete one of its CRDs or Namespaces.
//!
//! Deleting a CRD deletes every object of its kind, and deleting a Namespace deletes everything in
//! it. Having written the container proves nothing about its contents, so the bundle deletes its own
//! objects first, and deletes the container only if the API server then shows it to be empty.

use std::{collections::HashSet, time::Duration};

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{Error, ErrorKind, Kind, Object, Phase, Snapshot};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    super::{
        group_kind::GroupKind,
        state,
        work::{Job, run_all},
    },
    memory::Memory,
    views::{Finder, discovery},
};

/// How long to wait for contents that the garbage collector may be about to delete, and how often to
/// look at them meanwhile.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
const GRACE_POLL_PERIOD: Duration = Duration::from_secs(2);

/// How long a live primary keeps a container before it looks inside again.
const RECHECK_PERIOD: Duration = Duration::from_secs(600);

/// The kinds that only record what other objects do, as their group and name.
const BYPRODUCTS: [(&str, &str); 4] = [
    ("", "Endpoints"),
    ("", "Event"),
    ("coordination.k8s.io", "Lease"),
    ("events.k8s.io", "Event"),
];

/// The objects that Kubernetes puts in every namespace, as their kind and name.
const FIXTURES: [(&str, &str); 2] = [
    ("ConfigMap", "kube-root-ca.crt"),
    ("ServiceAccount", "default"),
];

/// What to do with an unwanted container. The text says why it is not deleted.
#[derive(Clone)]
pub(super) enum Verdict {
    Delete,
    /// What it holds may go away by itself in a moment.
    Wait(String),
    Keep(String),
}

/// The latest verdict on a container that has not been deleted.
#[derive(Clone)]
pub(super) struct Finding {
    verdict: Verdict,
    first_checked: Instant,
    last_checked: Instant,
    /// Whether the primary was live at the last check.
    was_live: bool,
}

/// Judges a CRD or a Namespace, and asks for a reconcile when it should be judged again. `deleted`
/// has the uids of the objects that the task has deleted.
pub(super) async fn judge<K: Object>(
    job: Job<'_, K>,
    finder: &mut Finder<'_, K>,
    container: &Snapshot,
    deleted: &HashSet<String>,
) -> Result<Verdict, Error> {
    if container.is_terminating() {
        return Ok(Verdict::Delete);
    }
    let memory = Memory::of(job);
    let is_live = job.cx().phase() == Phase::Live;
    let earlier = memory.lock().findings.get(container.uid()).cloned();
    let earlier = earlier.filter(|earlier| earlier.was_live == is_live);
    if let Some(earlier) = &earlier
        && let Verdict::Keep(_) = earlier.verdict
        && let Some(time_left) = RECHECK_PERIOD.checked_sub(earlier.last_checked.elapsed())
    {
        job.cx().wake_within(time_left);
        return Ok(earlier.verdict.clone());
    }

    let inspection = match container.target().kind().name() {
        "Namespace" => inspect_namespace(job, container.key().name(), deleted).await,
        _ => inspect_crd(job, finder, &container.decode()?, deleted).await,
    };
    let first_checked = earlier.map_or_else(Instant::now, |earlier| earlier.first_checked);
    let verdict = match inspection {
        Ok(Verdict::Delete) => return Ok(Verdict::Delete),
        Ok(Verdict::Wait(reason)) if first_checked.elapsed() < GRACE_PERIOD => {
            job.cx().wake_within(GRACE_POLL_PERIOD);
            Verdict::Wait(reason)
        }
        Ok(Verdict::Wait(reason) | Verdict::Keep(reason)) => Verdict::Keep(reason),
        Err(error) if error.status().is_some_and(|status| status.code == 403) => {
            Verdict::Keep(format!("its contents cannot be checked: {error}"))
        }
        Err(error) => return Err(error),
    };
    job.cx().wake_within(RECHECK_PERIOD);
    let finding = Finding {
        verdict: verdict.clone(),
        first_checked,
        last_checked: Instant::now(),
        was_live: is_live,
    };
    memory
        .lock()
        .findings
        .insert(container.uid().into(), finding);
    Ok(verdict)
}

async fn inspect_crd<K: Object>(
    job: Job<'_, K>,
    finder: &mut Finder<'_, K>,
    crd: &Value,
    deleted: &HashSet<String>,
) -> Result<Verdict, Error> {
    let text = |pointer| crd.pointer(pointer).and_then(Value::as_str);
    let name = text("/spec/names/kind").unwrap_or_default();
    let group = text("/spec/group").unwrap_or_default();
    let defined = GroupKind::parse(&format!("{name}.{group}"));
    if job.node.cluster.is_none() && defined.matches(job.cx().primary().kind()) {
        return Ok(Verdict::Keep("it defines the primary's kind".into()));
    }
    let served = finder.find(&defined, None).await?;
    if let Some(kind) = served.filter(|kind| Some(kind.plural()) == text("/spec/names/plural")) {
        let contents = list(job, &kind, None, deleted).await?;
        return Ok(verdict_on(contents.iter()));
    }
    let mut conditions = crd["status"]["conditions"].as_array().into_iter().flatten();
    if conditions.any(|it| it["type"] == "Established" && it["status"] == "True") {
        let reason = "its kind is not served, so its objects cannot be listed";
        return Ok(Verdict::Wait(reason.into()));
    }
    // A CRD that was never established has never had an object.
    Ok(Verdict::Delete)
}

async fn inspect_namespace<K: Object>(
    job: Job<'_, K>,
    namespace: &str,
    deleted: &HashSet<String>,
) -> Result<Verdict, Error> {
    if job.node.cluster.is_none() && namespace == state::namespace(job.cx()) {
        return Ok(Verdict::Keep("it holds the primary's own state".into()));
    }
    let discovery = discovery(job);
    let groups = discovery.groups().await?;
    let kinds = run_all(groups.iter().map(|group| discovery.kinds(group)).collect()).await?;
    let mut kinds = kinds.concat();
    let mut namespaced = HashSet::new();
    kinds.retain(|kind| kind.is_namespaced() && namespaced.insert(GroupKind::of(kind)));
    kinds.retain(|kind| !BYPRODUCTS.contains(&(kind.group(), kind.name())));

    let lists = kinds
        .iter()
        .map(|kind| list(job, kind, Some(namespace), deleted));
    let contents = run_all(lists.collect()).await?;
    // An object whose owners are all in the namespace goes with them, so the owners decide.
    let follows_owners = |content: &Content| {
        let mut owners = content.owners.iter();
        !content.owners.is_empty() && owners.all(|owner| namespaced.contains(owner))
    };
    let is_fixture = |content: &Content| {
        let target = content.object.target();
        target.kind().group().is_empty()
            && FIXTURES.contains(&(target.kind().name(), target.key().name()))
    };
    let contents = contents.iter().flatten();
    Ok(verdict_on(contents.filter(|content| {
        !follows_owners(content) && !is_fixture(content)
    })))
}

/// An object that would be deleted together with a container.
struct Content {
    object: Snapshot,
    /// The kinds of its owners.
    owners: Vec<GroupKind>,
}

/// Lists the objects of `kind` on the API server, except those that have been deleted already.
async fn list<K>(
    job: Job<'_, K>,
    kind: &Kind,
    namespace: Option<&str>,
    deleted: &HashSet<String>,
) -> Result<Vec<Content>, Error> {
    let mut list = job.cx().list::<DynamicObject>().of_kind(kind).from_server();
    if let Some(namespace) = namespace {
        list = list.in_namespace(namespace);
    }
    let objects = match list.snapshots().await {
        // The kind has been uninstalled since discovery listed it, and its objects with it.
        Err(error) if error.kind() == ErrorKind::UnknownKind && namespace.is_some() => Vec::new(),
        result => result?,
    };
    let mut contents = Vec::new();
    for object in objects {
        if object.is_terminating() || deleted.contains(object.uid()) {
            continue;
        }
        tokio::task::coop::consume_budget().await;
        let decoded: DynamicObject = object.decode()?;
        let owners = decoded.owner_references().iter();
        let owners = owners.map(|it| GroupKind::of(&Kind::new(&it.api_version, &it.kind, "")));
        contents.push(Content {
            owners: owners.collect(),
            object,
        });
    }
    Ok(contents)
}

/// Judges a container by its contents. Only an object that has an owner can go away by itself.
fn verdict_on<'a>(contents: impl Iterator<Item = &'a Content>) -> Verdict {
    let Some(content) = contents.min_by_key(|content| content.owners.len()) else {
        return Verdict::Delete;
    };
    let reason = format!("{} would be deleted with it", content.object.target());
    if content.owners.is_empty() {
        Verdict::Keep(reason)
    } else {
        Verdict::Wait(reason)
    }
}
