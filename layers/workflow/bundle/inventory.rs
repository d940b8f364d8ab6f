//! Keeps a bundle's inventory, which is the parent of an ApplySet as KEP-3659 describes it.
//!
//! The inventory lists the kinds and namespaces in which the bundle may have objects. A kind is
//! added before its first object is written, and is removed only after its last object is gone, so a
//! crash at any point leaves no object that the next reconcile cannot find.
//!
//! The inventory says only where to look. Each object must prove by itself that it is the bundle's,
//! so an inventory that was copied, restored or orphaned is simply taken over.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use lapstrake::{Error, Key, Kind, Object, Phase};
use sha2::{Digest, Sha256};

use super::{
    super::{
        group_kind::GroupKind,
        state::{self, FINALIZER, STATE_NODE_ANNOTATION},
        stored::{Provenance, Stored},
        work::Job,
    },
    memory::Memory,
};

/// The label that holds the id of an ApplySet on its parent.
pub(in super::super) const ID_LABEL: &str = "applyset.kubernetes.io/id";

/// The label that holds the id of an ApplySet on each of its members.
pub(in super::super) const PART_OF_LABEL: &str = "applyset.kubernetes.io/part-of";

const TOOLING_ANNOTATION: &str = "applyset.kubernetes.io/tooling";
const KINDS_ANNOTATION: &str = "applyset.kubernetes.io/contains-group-kinds";
const NAMESPACES_ANNOTATION: &str = "applyset.kubernetes.io/additional-namespaces";

/// The tool that manages the ApplySet. kubectl refuses to change or prune the set of another tool.
const TOOLING: &str = "lapstrake/v1";

/// The member name of an inventory, which keeps it apart from the node's other state objects.
const MEMBER: &str = "(bundle)";

/// The kinds and the namespaces of a set of objects.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Contents {
    pub(super) kinds: BTreeSet<GroupKind>,
    pub(super) namespaces: BTreeSet<String>,
}

impl Contents {
    pub(super) fn add(&mut self, kind: &Kind, key: &Key) {
        self.kinds.insert(GroupKind::of(kind));
        self.namespaces.extend(key.namespace().map(Into::into));
    }

    fn merge(&mut self, other: Self) {
        self.kinds.extend(other.kinds);
        self.namespaces.extend(other.namespaces);
    }

    fn listed_in(parent: &ConfigMap) -> Self {
        let list = |key| {
            let text = parent.annotations().get(key).map_or("", String::as_str);
            text.split(',').map(str::trim).filter(|it| !it.is_empty())
        };
        Self {
            kinds: list(KINDS_ANNOTATION).map(GroupKind::parse).collect(),
            namespaces: list(NAMESPACES_ANNOTATION).map(Into::into).collect(),
        }
    }
}

/// One bundle's inventory, as it was when it was read.
pub(super) struct Inventory<'a, K> {
    job: Job<'a, K>,
    stored: Stored<'a>,
}

impl<'a, K: Object> Inventory<'a, K> {
    /// Reads the inventory, and adds what it lists to the node's memory.
    pub(super) async fn read(job: Job<'a, K>) -> Result<Self, Error> {
        let mut stored = Stored::read(job.cx(), key_of(job)).await?;
        remember(job, &stored);
        stored.release_if_abandoned().await?;
        Ok(Self { job, stored })
    }

    /// Reads the inventory of a bundle that is to be removed. Another primary's inventory lists
    /// nothing that this primary could delete, and is ignored.
    ///
    /// A bundle can stay switched off for good, so a live primary trusts the cache and makes no
    /// request. If the cache is behind, the inventory's watch event triggers another reconcile.
    pub(super) async fn read_to_remove(job: Job<'a, K>) -> Result<Self, Error> {
        let stored = match job.cx().phase() {
            Phase::Live => Stored::read_cached(job.cx(), key_of(job)).await?,
            _ => Stored::read(job.cx(), key_of(job)).await?,
        };
        if stored.provenance() == Some(Provenance::Ours) {
            remember(job, &stored);
        }
        Ok(Self { job, stored })
    }

    /// Adds `contents` to the inventory. Call this before writing any of those objects.
    ///
    /// `must_outlast` says that the garbage collector cannot reach some of the objects. A finalizer
    /// then keeps the inventory while the primary is deleted in the foreground or with its namespace.
    pub(super) async fn widen(&self, contents: Contents, must_outlast: bool) -> Result<(), Error> {
        let recorded = {
            let memory = Memory::of(self.job);
            let mut memory = memory.lock();
            memory.recorded.merge(contents);
            memory.recorded.clone()
        };
        self.write(&recorded, must_outlast).await
    }

    /// Makes the inventory list only `contents`. Call this once all other objects are gone.
    pub(super) async fn narrow(job: Job<'a, K>, contents: Contents) -> Result<(), Error> {
        let memory = Memory::of(job);
        if memory.lock().recorded != contents {
            let stored = Stored::read(job.cx(), key_of(job)).await?;
            Self { job, stored }.write(&contents, false).await?;
            memory.lock().recorded = contents;
        }
        Ok(())
    }

    /// Deletes the inventory, if it exists and is this primary's.
    pub(super) async fn delete(self) -> Result<(), Error> {
        self.stored.delete().await?;
        Memory::of(self.job).lock().recorded = Contents::default();
        Ok(())
    }

    async fn write(&self, contents: &Contents, must_outlast: bool) -> Result<(), Error> {
        let key = &self.stored.key;
        let kinds: Vec<String> = contents.kinds.iter().map(ToString::to_string).collect();
        let namespaces = contents.namespaces.iter().map(String::as_str);
        let others: Vec<&str> = namespaces
            .filter(|namespace| Some(*namespace) != key.namespace())
            .collect();

        let mut parent = state::empty_object(self.job.cx(), key);
        parent.labels_mut().insert(ID_LABEL.into(), id_of(key));
        parent.annotations_mut().extend([
            (STATE_NODE_ANNOTATION.into(), self.job.node.name.clone()),
            (TOOLING_ANNOTATION.into(), TOOLING.into()),
            (KINDS_ANNOTATION.into(), kinds.join(",")),
            (NAMESPACES_ANNOTATION.into(), others.join(",")),
        ]);
        parent.data = Some(BTreeMap::from([("member".into(), MEMBER.into())]));
        let finalizers = self.stored.object().map(|stored| stored.finalizers());
        if must_outlast || finalizers.is_some_and(|all| all.iter().any(|it| it == FINALIZER)) {
            parent.finalizers_mut().push(FINALIZER.into());
        }
        self.stored.write(parent).await
    }
}

fn remember<K>(job: Job<'_, K>, stored: &Stored<'_>) {
    if let Some(parent) = stored.object() {
        let listed = Contents::listed_in(parent);
        Memory::of(job).lock().recorded.merge(listed);
    }
}

fn key_of<K>(job: Job<'_, K>) -> Key {
    state::key_of(job.cx(), &job.node.name, MEMBER)
}

/// Returns the id of the node's ApplySet.
pub(super) fn id<K>(job: Job<'_, K>) -> String {
    id_of(&key_of(job))
}

/// Returns the id of the ApplySet whose parent is the ConfigMap at `key`.
fn id_of(key: &Key) -> String {
    let namespace = key.namespace().unwrap_or_default();
    let hash = Sha256::digest(format!("{}.{namespace}.ConfigMap.", key.name()));
    format!("applyset-{}-v1", BASE64_URL_SAFE_NO_PAD.encode(hash))
}
