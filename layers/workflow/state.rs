//! Names and finds state objects: ConfigMaps that track what the garbage collector cannot reach.
//!
//! There are two types of state object:
//!
//! - A *record* holds the idempotency key and the id of one external resource. A finalizer keeps
//!   the record until the resource is gone, even if the primary is deleted in the foreground or
//!   together with its namespace.
//! - A *witness* holds no data. A primary has one if any of its objects name it in annotations
//!   instead of in an ownerReference.
//!
//! Both have an ownerReference to the primary. Deleting the primary with the orphan policy leaves
//! no lasting sign on the primary itself, but the garbage collector removes those ownerReferences.
//! Their absence tells the workflow that it must delete nothing.

use std::{hash::Hasher, sync::Arc};

use fnv::FnvHasher;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use lapstrake::{
    Context, Declaration, Error, ErrorKind, Key, Kind, MANAGED_BY, Object, Right, Source,
};

use super::super::own_events::{Mode, OwnEventsExt};
use super::{spec::WRITE_VERBS, work::Run};

/// The name of the source that watches state objects.
const SOURCE_NAME: &str = "workflow state";

/// The finalizer that keeps a record in place until its external resource is gone.
pub(super) const FINALIZER: &str = "lapstrake.dev/state";

/// The annotation that holds the namespace and name of a state object's primary.
const PRIMARY_ANNOTATION: &str = "lapstrake.dev/state-of";

/// The annotation that holds the uid of a state object's primary.
pub(super) const PRIMARY_UID_ANNOTATION: &str = "lapstrake.dev/state-of-uid";

/// The annotation that holds the name of the node to which a record belongs.
pub(super) const STATE_NODE_ANNOTATION: &str = "lapstrake.dev/state-node";

/// The most characters of the primary's name that a state object's name starts with.
const NAME_PREFIX_LENGTH: usize = 40;

/// Returns the source that watches state objects. It links them to their primary by annotation, so
/// that a state object is still found after it has lost its ownerReference.
fn source() -> Source<ConfigMap> {
    Source::new().managed().by_annotation(PRIMARY_ANNOTATION)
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
/// The write adopts a ConfigMap of the witness's name that has no controller, such as a witness
/// that an earlier primary orphaned. It checks the owner first, and fails if the ConfigMap has an
/// unrelated controller.
pub(super) async fn write_witness(cx: &Context) -> Result<(), Error> {
    // No node has an empty name, so this key cannot be that of a record.
    let key = key_of(cx, "", "");
    cx.apply(empty_object(cx, &key))
        .adopt()
        .mode(Mode::MatchAndFilter)
        .await?;
    Ok(())
}

/// Returns `true` if a state object was written for this primary, and not for an earlier primary
/// with the same name.
pub(super) fn has_primary_uid(cx: &Context, object: &ConfigMap) -> bool {
    let uid = object.annotations().get(PRIMARY_UID_ANNOTATION);
    uid.map(String::as_str) == cx.primary().uid()
}

/// Lists the cached state objects that have this primary's uid in their annotations.
async fn list_cached(cx: &Context) -> Result<Vec<Arc<ConfigMap>>, Error> {
    let mut objects = cx
        .list::<ConfigMap>()
        .related_by(SOURCE_NAME)
        .in_namespace(namespace(cx))
        .await?;
    objects.retain(|object| has_primary_uid(cx, object));
    Ok(objects)
}

/// Returns the keys of the cached records that the node named `node` has written for this primary.
pub(super) async fn record_keys(cx: &Context, node: &str) -> Result<Vec<Key>, Error> {
    let mut keys = Vec::new();
    for object in list_cached(cx).await? {
        let writer = object.annotations().get(STATE_NODE_ANNOTATION);
        if writer.is_some_and(|writer| writer == node) {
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
/// The caller must first check that every node is deleted or inactive. Only records with this
/// primary's uid are touched. Unless the primary is orphaning its dependents, a remaining record
/// belongs to a node that is inactive or no longer exists. Its resource has not been deleted, and
/// the garbage collector is about to delete the record, so the resource's id is logged.
pub(super) async fn release_records(cx: &Context, is_orphaning: bool) -> Result<(), Error> {
    for record in list_cached(cx).await? {
        if !record.finalizers().iter().any(|name| name == FINALIZER) {
            continue;
        }
        if !is_orphaning {
            let node = record.annotations().get(STATE_NODE_ANNOTATION);
            let id = resource_id(&record);
            tracing::warn!(
                object = %cx.primary(),
                node,
                id,
                "an external resource may outlive its primary, since no active node has seen it go"
            );
        }
        remove_finalizer(cx, &record).await?;
    }
    Ok(())
}

/// Returns the external resource's id as a record stores it, without checking the record's format.
pub(super) fn resource_id(record: &ConfigMap) -> Option<&String> {
    record.data.as_ref()?.get("id")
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
