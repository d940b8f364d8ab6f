//! Names and finds state objects: ConfigMaps that track what the garbage collector cannot reach.
//!
//! There are four types of state object:
//!
//! - A *record* holds the idempotency key and the id of one external resource. A finalizer keeps
//!   the record until the resource is gone, even if the primary is deleted in the foreground or
//!   together with its namespace.
//! - A *ledger* lists the keys for which a `run_once` or `step_once` node has done its work.
//! - An *inventory* lists the kinds and namespaces in which a bundle may have objects.
//! - A *witness* holds no data. A primary has one if any of its objects name it in annotations
//!   instead of in an ownerReference.
//!
//! Each has an ownerReference to the primary. Deleting the primary with the orphan policy leaves
//! no lasting sign on the primary itself, but the garbage collector removes those ownerReferences.
//! Their absence tells the workflow that it must delete nothing.

use std::{hash::Hasher, sync::Arc};

use fnv::FnvHasher;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use lapstrake::{
    Context, Declaration, Error, ErrorKind, EventType, Key, Kind, MANAGED_BY, Object, Right,
    Snapshot, Source,
};

use super::super::own_events::{Mode, OwnEventsExt};
use super::{
    bundle,
    spec::WRITE_VERBS,
    stored::{self, Provenance, Stored},
    work::Run,
};

/// The name of the source that watches state objects.
const SOURCE_NAME: &str = "workflow state";

/// The finalizer that keeps a record in place until its external resource is gone.
pub(super) const FINALIZER: &str = "lapstrake.dev/state";

/// The annotation that holds the namespace and name of a state object's primary.
pub(super) const PRIMARY_ANNOTATION: &str = "lapstrake.dev/state-of";

/// The annotation that holds the uid of a state object's primary.
pub(super) const PRIMARY_UID_ANNOTATION: &str = "lapstrake.dev/state-of-uid";

/// The annotation that holds the name of the node to which a record belongs.
pub(super) const STATE_NODE_ANNOTATION: &str = "lapstrake.dev/state-node";

/// The annotation in which a witness holds the uid of the earlier primary that it was taken from.
const PREDECESSOR_ANNOTATION: &str = "lapstrake.dev/state-succeeds";

/// The name of the index that files state objects under the name of their primary, without its
/// namespace. A copy from another namespace is found only that way.
const BY_PRIMARY_NAME: &str = "workflow state by primary name";

/// The most characters of the primary's name that a state object's name starts with.
const NAME_PREFIX_LENGTH: usize = 40;

/// Returns the source that watches state objects. It links them to their primary by annotation, so
/// that a state object is still found after it has lost its ownerReference.
fn source() -> Source<ConfigMap> {
    let primary_name = |object: &ConfigMap| {
        let primary = object.annotations().get(PRIMARY_ANNOTATION)?;
        primary.rsplit('/').next().map(str::to_owned)
    };
    Source::new()
        .managed()
        .by_annotation(PRIMARY_ANNOTATION)
        .index(BY_PRIMARY_NAME, primary_name)
}

/// Declares the RBAC permissions for state objects and, if the primary is namespaced, their watch.
pub(super) fn declare(declaration: Declaration, primary: &Kind) -> Declaration {
    let permission = Right::over(&source(), WRITE_VERBS);
    if primary.is_namespaced() {
        declaration.uses(permission).watches(SOURCE_NAME, source())
    } else {
        declaration.uses(permission.in_own_namespace())
    }
}

/// Starts the watch on state objects if the primary is cluster-scoped.
///
/// Such a primary's state objects are in the client's default namespace. A layer has no client
/// until a reconcile begins, so [`declare`] cannot declare this watch.
pub(super) fn ensure_watched(cx: &Context) -> Result<(), Error> {
    match cx.primary().key().namespace() {
        Some(_) => Ok(()),
        None => cx.add_source(SOURCE_NAME, source().in_namespaces([namespace(cx)])),
    }
}

/// Returns the namespace that holds the primary's state objects.
pub(super) fn namespace(cx: &Context) -> &str {
    cx.primary()
        .key()
        .namespace()
        .unwrap_or(cx.client().default_namespace())
}

/// Returns the name and namespace of the state object for one external resource, which is the
/// given `member` of the given `node`.
///
/// The name does not depend on the primary's uid, so a new primary with the same name finds the
/// records that an earlier primary orphaned, and takes their resources over. The name is part of
/// the stored format: a change to it would lose track of existing resources.
pub(super) fn key_of(cx: &Context, node: &str, member: &str) -> Key {
    let kind = cx.primary().kind();
    let primary_name = cx.primary().key().name();
    let mut hasher = FnvHasher::default();
    for part in [
        cx.field_manager(),
        kind.group(),
        kind.name(),
        primary_name,
        node,
        member,
    ] {
        // Hashing each part's length keeps ("ab", "c") distinct from ("a", "bc").
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part.as_bytes());
    }
    let hash = hasher.finish();

    // Some kinds allow characters in their names that a ConfigMap's name cannot have.
    let prefix: String = primary_name
        .chars()
        .map(|character| match character {
            'a'..='z' | '0'..='9' => character,
            _ => '-',
        })
        .take(NAME_PREFIX_LENGTH)
        .collect();
    let name = format!("{}-state-{hash:016x}", prefix.trim_matches('-'));
    Key::new(Some(namespace(cx)), name.trim_start_matches('-'))
}

/// Builds a state object for the primary, with our label and annotations but no data.
pub(super) fn empty_object(cx: &Context, key: &Key) -> ConfigMap {
    let primary_key = cx.primary().key().to_string();
    let primary_uid = cx.primary().uid().unwrap_or_default();
    let labels = [(MANAGED_BY.into(), cx.field_manager().into())];
    let annotations = [
        (PRIMARY_ANNOTATION.into(), primary_key),
        (PRIMARY_UID_ANNOTATION.into(), primary_uid.into()),
    ];
    ConfigMap {
        metadata: ObjectMeta {
            name: Some(key.name().into()),
            namespace: key.namespace().map(Into::into),
            labels: Some(labels.into()),
            annotations: Some(annotations.into()),
            ..ObjectMeta::default()
        },
        ..ConfigMap::default()
    }
}

/// Writes the primary's witness, which is the state object whose ownerReference later shows whether
/// the primary was deleted with the orphan policy.
///
/// A witness holds no data, so the write takes over a copied or orphaned one. The result is the uid
/// of an earlier primary of this name in this cluster, if that primary's own witness was found.
pub(super) async fn write_witness(cx: &Context) -> Result<Option<String>, Error> {
    // No node has an empty name, so this key cannot be that of a record.
    let stored = Stored::read(cx, key_of(cx, "", "")).await?;
    let annotation = |key| stored.object()?.annotations().get(key).cloned();
    let predecessor = match stored.provenance() {
        Some(Provenance::Ours) => annotation(PREDECESSOR_ANNOTATION),
        Some(Provenance::Predecessor) => annotation(PRIMARY_UID_ANNOTATION),
        Some(Provenance::Foreign) | None => None,
    };
    let mut witness = empty_object(cx, &stored.key);
    if let Some(uid) = &predecessor {
        witness
            .annotations_mut()
            .insert(PREDECESSOR_ANNOTATION.into(), uid.clone());
    }
    stored.write(witness).await?;
    Ok(predecessor)
}

/// A cached state object that says that it is for a primary with our primary's name.
struct Listed {
    object: Arc<ConfigMap>,
    provenance: Provenance,
    /// Whether the object has the name that this primary gives to that state object. A copy that
    /// someone has made under another name does not.
    is_in_place: bool,
}

impl Listed {
    fn new(cx: &Context, snapshot: &Snapshot) -> Result<Self, Error> {
        let object: Arc<ConfigMap> = snapshot.decode()?;
        let provenance = stored::provenance(cx, snapshot, &object);
        let node = object
            .annotations()
            .get(STATE_NODE_ANNOTATION)
            .map_or("", String::as_str);
        let member = field(&object, "member").map_or("", String::as_str);
        // A record whose data is damaged has lost its member's name, but is still the original.
        let is_in_place = key_of(cx, node, member) == *snapshot.key()
            || (provenance == Provenance::Ours && stored::is_original(cx, snapshot, &object));
        Ok(Self {
            object,
            provenance,
            is_in_place,
        })
    }

    fn is_ours(&self) -> bool {
        self.provenance == Provenance::Ours && self.is_in_place
    }
}

/// Lists the cached state objects in the primary's namespace that have its name in their
/// annotations, copies included.
async fn list_with_copies(cx: &Context) -> Result<Vec<Listed>, Error> {
    let list = cx
        .list::<ConfigMap>()
        .in_namespace(namespace(cx))
        .cached_only();
    let list = list.index(BY_PRIMARY_NAME, cx.primary().key().name());
    let snapshots = list.snapshots().await?;
    snapshots
        .iter()
        .map(|snapshot| Listed::new(cx, snapshot))
        .collect()
}

/// Lists the cached state objects that were written for this primary.
async fn list_cached(cx: &Context) -> Result<Vec<Arc<ConfigMap>>, Error> {
    let listed = list_with_copies(cx)
        .await?
        .into_iter()
        .filter(Listed::is_ours);
    Ok(listed.map(|listed| listed.object).collect())
}

/// Returns the keys of the cached records that the node named `node` has written for this primary.
pub(super) async fn record_keys(cx: &Context, node: &str) -> Result<Vec<Key>, Error> {
    let mut keys = Vec::new();
    for object in list_cached(cx).await? {
        let writer = object.annotations().get(STATE_NODE_ANNOTATION);
        if writer.is_some_and(|writer| writer == node) && is_record(&object) {
            keys.push(Key::new(Some(namespace(cx)), &object.name_any()));
        }
    }
    Ok(keys)
}

/// Returns `true` if the terminating primary was deleted with the orphan policy, in which case the
/// workflow must not delete any of its dependents.
pub(super) async fn is_orphaning<K: Object>(run: &Run<'_, K>) -> Result<bool, Error> {
    let cx = &run.cx;
    if run.primary.finalizers().iter().any(|name| name == "orphan") {
        return Ok(true);
    }
    if !run.graph.keeps_state {
        return Ok(false);
    }
    // The garbage collector may already have removed the `orphan` finalizer. It does so only after
    // removing every ownerReference to the primary, so any one state object gives the answer.
    let Some(cached) = list_cached(cx).await?.pop() else {
        return Ok(false);
    };
    // The watch on ConfigMaps may be behind the watch on primaries. The cache would then still show
    // the ownerReference although the finalizer is gone, so we ask the API server.
    let live = cx
        .get::<ConfigMap>(cached.name_any())
        .in_namespace(namespace(cx))
        .from_server()
        .await?;
    let Some(live) = live else {
        return Ok(false);
    };
    let owners = live.owner_references();
    let is_owned = owners
        .iter()
        .any(|owner| Some(&*owner.uid) == cx.primary().uid());
    Ok(!is_owned)
}

/// Removes our finalizer from the primary's remaining records, so that they cannot block the
/// deletion of the primary or of its namespace.
///
/// The caller must first check that every node is deleted or inactive. Unless the primary is
/// orphaning its dependents, a remaining record belongs to a node that is inactive, retains its
/// resources or no longer exists. The garbage collector is about to delete the record, so the
/// resource's id is reported.
///
/// Copies of the primary's records, and records that were copied along with the primary, lose our
/// finalizer too and are otherwise left as they are.
pub(super) async fn release_records(cx: &Context, is_orphaning: bool) -> Result<(), Error> {
    for listed in list_with_copies(cx).await? {
        let record = &listed.object;
        let is_held = record.finalizers().iter().any(|name| name == FINALIZER);
        let concerns_us = match listed.provenance {
            Provenance::Ours => true,
            Provenance::Foreign => listed.is_in_place,
            Provenance::Predecessor => false,
        };
        if !is_held || !concerns_us {
            continue;
        }
        if listed.is_in_place && is_record(record) && !is_orphaning {
            report_leftover(cx, &listed);
        } else if listed.is_ours() && is_inventory(record) && !is_orphaning {
            report_abandoned_bundle(cx, record);
        }
        remove_finalizer(cx, record).await?;
    }
    Ok(())
}

/// Says that the external resource of a record is not deleted with the primary.
fn report_leftover(cx: &Context, listed: &Listed) {
    let node = listed.object.annotations().get(STATE_NODE_ANNOTATION);
    let id = resource_id(&listed.object);
    let reason = match listed.provenance {
        Provenance::Foreign => "its state object is a copy of another primary's",
        _ => "no active node has seen it go",
    };
    tracing::warn!(
        object = %cx.primary(),
        node,
        id,
        "an external resource may outlive its primary, since {reason}"
    );
    let node = node.map_or("", String::as_str);
    let id = id.map_or("", String::as_str);
    let note = format!("kept external resource {id:?} of node {node:?}, since {reason}");
    cx.unlimited_event(EventType::Warning, "Kept", note);
}

/// Returns `true` if a node's state object stands for an external resource, and is neither a ledger
/// nor an inventory.
pub(super) fn is_record(object: &ConfigMap) -> bool {
    field(object, "runs").is_none() && !is_inventory(object)
}

fn is_inventory(object: &ConfigMap) -> bool {
    object.labels().contains_key(bundle::ID_LABEL)
}

/// Says that a bundle which is inactive or no longer exists may leave objects behind.
fn report_abandoned_bundle(cx: &Context, inventory: &ConfigMap) {
    let node = inventory.annotations().get(STATE_NODE_ANNOTATION);
    let node = node.map_or("", String::as_str);
    let id = inventory.labels().get(bundle::ID_LABEL);
    let id = id.map_or("", String::as_str);
    let note = format!(
        "kept any objects of bundle {node:?} that have no ownerReference, since no active node \
         deletes them; they have the label {}={id}",
        bundle::PART_OF_LABEL
    );
    tracing::warn!(object = %cx.primary(), "{note}");
    cx.unlimited_event(EventType::Warning, "Kept", note);
}

/// Returns the external resource's id as a record stores it, without checking the record's format.
pub(super) fn resource_id(record: &ConfigMap) -> Option<&String> {
    field(record, "id")
}

fn field<'a>(object: &'a ConfigMap, name: &str) -> Option<&'a String> {
    object.data.as_ref()?.get(name)
}

/// Removes our finalizer from a record, and keeps any other finalizers. The patch applies only to
/// the object with this record's uid, and a record that is already gone is not an error.
pub(super) async fn remove_finalizer(cx: &Context, record: &Arc<ConfigMap>) -> Result<(), Error> {
    let patch = cx.patch(record, |record| {
        record.finalizers_mut().retain(|name| name != FINALIZER);
    });
    match patch.mode(Mode::MatchAndFilter).await {
        Err(error) if error.kind() != ErrorKind::Gone => Err(error),
        _ => Ok(()),
    }
}
