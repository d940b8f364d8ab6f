//! State objects: the ConfigMaps that stand in the cluster for what the garbage collector cannot reach.
//!
//! A *record* holds the idempotency key and the id of one external resource. Its finalizer keeps it until that is gone,
//! also when the primary is deleted in the foreground or with its namespace. A *witness* holds nothing.
//!
//! The primary owns both. A deletion with the orphan policy leaves no lasting mark on the primary, but it takes those
//! references away, and that is how we know to leave everything.

use std::{collections::BTreeMap, hash::Hasher, sync::Arc};

use fnv::FnvHasher;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use lapstrake::{
    Context, Declaration, Error, ErrorKind, Key, Kind, MANAGED_BY, Object, Right, Source,
};

use super::{
    super::own_events::{Mode, OwnEventsExt},
    graph::WRITE_VERBS,
    work::Run,
};

const SOURCE: &str = "workflow state";
const FINALIZER: &str = "lapstrake.dev/state";
const PRIMARY: &str = "lapstrake.dev/state-of";
const PRIMARY_UID: &str = "lapstrake.dev/state-of-uid";
const NODE: &str = "lapstrake.dev/state-node";

/// How an external resource is found.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) key: String,
    /// `None` until the service has given one.
    pub(super) id: Option<String>,
}

/// The record of one external resource, as it was read.
pub(super) struct Record<'a> {
    cx: &'a Context,
    pub(super) key: Key,
    stored: Option<Arc<ConfigMap>>,
}

fn source() -> Source<ConfigMap> {
    Source::new().managed().by_annotation(PRIMARY)
}

pub(super) fn declare(declaration: Declaration, primary: &Kind) -> Declaration {
    let right = Right::over(&source(), WRITE_VERBS);
    if primary.is_namespaced() {
        declaration.uses(right).watches(SOURCE, source())
    } else {
        declaration.uses(right.in_own_namespace())
    }
}

/// Those of a cluster-scoped primary are in the client's default namespace, which only a pass knows.
pub(super) fn watch(cx: &Context) -> Result<(), Error> {
    match cx.primary().key().namespace() {
        Some(_) => Ok(()),
        None => cx.add_source(SOURCE, source().in_namespaces([namespace(cx)])),
    }
}

fn namespace(cx: &Context) -> &str {
    cx.primary()
        .key()
        .namespace()
        .unwrap_or(cx.client().default_namespace())
}

/// It does not depend on the primary's uid, so that a namesake takes over what was orphaned.
pub(super) fn key_of(cx: &Context, node: &str, member: &str) -> Key {
    let (kind, name) = (cx.primary().kind(), cx.primary().key().name());
    let mut hasher = FnvHasher::default();
    for part in [
        cx.field_manager(),
        kind.group(),
        kind.name(),
        name,
        node,
        member,
    ] {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part.as_bytes());
    }
    let stem: String = name
        .chars()
        .map(|c| {
            if matches!(c, 'a'..='z' | '0'..='9') {
                c
            } else {
                '-'
            }
        })
        .take(40)
        .collect();
    let name = format!("{}-state-{:016x}", stem.trim_matches('-'), hasher.finish());
    Key::new(Some(namespace(cx)), name.trim_start_matches('-'))
}

fn blank(cx: &Context, key: &Key) -> ConfigMap {
    let (primary, uid) = (
        cx.primary().key().to_string(),
        cx.primary().uid().unwrap_or_default(),
    );
    let metadata = ObjectMeta {
        name: Some(key.name().into()),
        namespace: key.namespace().map(Into::into),
        labels: Some([(MANAGED_BY.into(), cx.field_manager().into())].into()),
        annotations: Some([(PRIMARY.into(), primary), (PRIMARY_UID.into(), uid.into())].into()),
        ..ObjectMeta::default()
    };
    ConfigMap {
        metadata,
        ..ConfigMap::default()
    }
}

pub(super) async fn witness(cx: &Context) -> Result<(), Error> {
    cx.apply(blank(cx, &key_of(cx, "", "")))
        .adopt()
        .mode(Mode::MatchAndFilter)
        .await
        .map(drop)
}

fn is_ours(cx: &Context, object: &ConfigMap) -> bool {
    object.annotations().get(PRIMARY_UID).map(String::as_str) == cx.primary().uid()
}

async fn all(cx: &Context) -> Result<Vec<Arc<ConfigMap>>, Error> {
    let mut objects = cx
        .list::<ConfigMap>()
        .related_by(SOURCE)
        .in_namespace(namespace(cx))
        .await?;
    objects.retain(|object| is_ours(cx, object));
    Ok(objects)
}

/// The keys of the records of one node.
pub(super) async fn records_of(cx: &Context, node: &str) -> Result<Vec<Key>, Error> {
    let is_its = |object: &Arc<ConfigMap>| {
        object
            .annotations()
            .get(NODE)
            .is_some_and(|name| name == node)
    };
    Ok(all(cx)
        .await?
        .into_iter()
        .filter(is_its)
        .map(|object| Key::new(Some(namespace(cx)), &object.name_any()))
        .collect())
}

/// Whether a terminating primary was deleted with the orphan policy.
pub(super) async fn is_orphaned<K: Object>(run: &Run<'_, K>) -> Result<bool, Error> {
    let cx = &run.cx;
    if run.primary.finalizers().iter().any(|name| name == "orphan") {
        return Ok(true);
    }
    // The collector has taken every reference away before it drops that finalizer, so one object tells. Its watch may
    // be behind the primary's.
    let Some(cached) = (if run.graph.keeps_state {
        all(cx).await?.pop()
    } else {
        None
    }) else {
        return Ok(false);
    };
    let live = cx
        .get::<ConfigMap>(cached.name_any())
        .in_namespace(namespace(cx))
        .from_server()
        .await?;
    Ok(live.is_some_and(|live| {
        live.owner_references()
            .iter()
            .all(|owner| Some(&*owner.uid) != cx.primary().uid())
    }))
}

/// Ends a primary's deletion: the records that remain must not hold anything up.
pub(super) async fn let_go(cx: &Context, is_orphaned: bool) -> Result<(), Error> {
    for record in all(cx)
        .await?
        .iter()
        .filter(|object| object.finalizers().iter().any(|name| name == FINALIZER))
    {
        if !is_orphaned {
            let (node, id) = (
                record.annotations().get(NODE),
                record.data.as_ref().and_then(|data| data.get("id")),
            );
            tracing::warn!(object = %cx.primary(), node, id, "an external resource may outlive its primary, since no active node has seen it go");
        }
        release(cx, record).await?;
    }
    Ok(())
}

async fn release(cx: &Context, record: &Arc<ConfigMap>) -> Result<(), Error> {
    let release = cx.patch(record, |record| {
        record.finalizers_mut().retain(|name| name != FINALIZER)
    });
    match release.mode(Mode::MatchAndFilter).await {
        Err(error) if error.kind() != ErrorKind::Gone => Err(error),
        _ => Ok(()),
    }
}

impl<'a> Record<'a> {
    /// Only the server's word counts for a record being missing.
    pub(super) async fn read(cx: &'a Context, key: Key) -> Result<Self, Error> {
        let get = || cx.get::<ConfigMap>(key.name()).in_namespace(namespace(cx));
        let mut stored = match get().await? {
            None => get().from_server().await?,
            cached => cached,
        };
        if let Some(left) = stored
            .take_if(|stored| stored.metadata.deletion_timestamp.is_some() && !is_ours(cx, stored))
        {
            let id = left.data.as_ref().and_then(|data| data.get("id"));
            tracing::warn!(record = %key, id, "an earlier primary of this name went without its cleanup, and its external resource may remain");
            release(cx, &left).await?;
        }
        Ok(Self { cx, key, stored })
    }

    pub(super) fn exists(&self) -> bool {
        self.stored.is_some()
    }

    /// Whether it is an earlier namesake's.
    pub(super) fn is_inherited(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| {
            stored.annotations().contains_key(PRIMARY_UID) && !is_ours(self.cx, stored)
        })
    }

    /// `None` if it is missing or damaged.
    pub(super) fn identity(&self) -> Option<Identity> {
        let data = self.stored.as_ref()?.data.as_ref()?;
        let field = |name| {
            data.get(name)
                .filter(|text: &&String| !text.is_empty())
                .cloned()
        };
        let (key, id) = (field("key")?, field("id"));
        (field("phase")? == phase(id.as_ref())).then_some(Identity { key, id })
    }

    /// The identity of a resource that is yet to be created. It is the same each time.
    pub(super) fn first_identity(&self) -> Identity {
        let hash = self.key.name().rsplit('-').next().unwrap_or_default();
        Identity {
            key: format!("{}-{hash}", self.cx.primary().uid().unwrap_or_default()),
            id: None,
        }
    }

    pub(super) async fn write(
        &self,
        node: &str,
        member: &str,
        identity: &Identity,
    ) -> Result<(), Error> {
        let mut record = blank(self.cx, &self.key);
        record.annotations_mut().insert(NODE.into(), node.into());
        record.finalizers_mut().push(FINALIZER.into());
        let id = identity.id.as_ref();
        let fields = [
            ("key", &*identity.key),
            ("id", id.map_or("", |id| id)),
            ("phase", phase(id)),
            ("member", member),
        ];
        record.data = Some(BTreeMap::from(
            fields.map(|(name, text)| (name.into(), text.into())),
        ));
        self.cx
            .apply(record)
            .adopt()
            .mode(Mode::MatchAndFilter)
            .await
            .map(drop)
    }

    pub(super) async fn delete(self) -> Result<(), Error> {
        let Some(stored) = &self.stored else {
            return Ok(());
        };
        release(self.cx, stored).await?;
        self.cx
            .delete(stored)
            .mode(Mode::MatchAndFilter)
            .await
            .map(drop)
    }

    pub(super) fn damaged(&self) -> Error {
        let cause = "it is damaged, and the resource that it stood for was not found by its key";
        Error::cannot(
            ErrorKind::Decode,
            "use the state in ConfigMap",
            &self.key,
            cause,
        )
        .remedy("restore it or, if there is no such resource, remove its finalizer and delete it")
    }
}

fn phase(id: Option<&String>) -> &'static str {
    if id.is_some() { "created" } else { "creating" }
}
