//! Reads and writes one state object, and decides whose state it holds.
//!
//! A state object is copied along with everything else when a namespace is cloned or restored. The
//! copy still points to the original's external resource, so using it could overwrite or delete a
//! database that is in use. Each state object therefore records its own uid, which a copy does not
//! have.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use lapstrake::{Context, Error, ErrorKind, Key, Object, Snapshot, write::Takeover};

use super::super::own_events::{Mode, OwnEventsExt};
use super::{
    proof,
    state::{self, FINALIZER, PRIMARY_ANNOTATION, PRIMARY_UID_ANNOTATION},
};

/// The annotation in which a state object records its own uid.
const OWN_UID_ANNOTATION: &str = "lapstrake.dev/state-uid";

/// Whose state an existing state object holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Provenance {
    /// It was written for this primary's uid.
    Ours,
    /// It is the very object that was written for an earlier primary of this name. That primary is
    /// gone, because two objects cannot have one name in one cluster.
    Predecessor,
    /// It is a copy or a restore, so the primary that it was written for may still be using it.
    Foreign,
}

/// One state object, as it was when it was read.
pub(super) struct Stored<'a> {
    cx: &'a Context,
    pub(super) key: Key,
    found: Option<Found>,
    /// The uid of the object that [`Stored::write`] created, if there was none before.
    created_uid: OnceLock<String>,
}

struct Found {
    snapshot: Snapshot,
    object: Arc<ConfigMap>,
    provenance: Provenance,
}

impl<'a> Stored<'a> {
    /// Reads a state object. If the cache does not have it, the API server is asked, because wrongly
    /// treating it as missing could repeat work that must be done only once.
    pub(super) async fn read(cx: &'a Context, key: Key) -> Result<Self, Error> {
        let cached = Self::read_cached(cx, key).await?;
        match cached.found {
            Some(_) => Ok(cached),
            None => Self::read_from_server(cx, cached.key).await,
        }
    }

    pub(super) async fn read_cached(cx: &'a Context, key: Key) -> Result<Self, Error> {
        let get = cx
            .get::<ConfigMap>(key.name())
            .in_namespace(state::namespace(cx));
        let snapshot = get.cached_only().snapshot().await?;
        Self::new(cx, key, snapshot)
    }

    pub(super) async fn read_from_server(cx: &'a Context, key: Key) -> Result<Self, Error> {
        let get = cx
            .get::<ConfigMap>(key.name())
            .in_namespace(state::namespace(cx));
        let snapshot = get.from_server().snapshot().await?;
        Self::new(cx, key, snapshot)
    }

    fn new(cx: &'a Context, key: Key, snapshot: Option<Snapshot>) -> Result<Self, Error> {
        let mut found = None;
        if let Some(snapshot) = snapshot {
            let object: Arc<ConfigMap> = snapshot.decode()?;
            found = Some(Found {
                provenance: provenance(cx, &snapshot, &object),
                snapshot,
                object,
            });
        }
        Ok(Self {
            cx,
            key,
            found,
            created_uid: OnceLock::new(),
        })
    }

    pub(super) fn object(&self) -> Option<&Arc<ConfigMap>> {
        self.found.as_ref().map(|found| &found.object)
    }

    pub(super) fn provenance(&self) -> Option<Provenance> {
        self.found.as_ref().map(|found| found.provenance)
    }

    /// Returns `true` if the object says that it was written for a primary with our primary's
    /// namespace and name, whatever the uid.
    pub(super) fn names_our_primary(&self) -> bool {
        self.object()
            .is_some_and(|object| names_primary(self.cx, object))
    }

    /// Lets go of a state object that is not ours and that has been deleted, and from then on treats
    /// it as missing. Nothing else would ever remove its finalizer.
    ///
    /// A restored object whose ownerReference has an old uid is deleted by the garbage collector,
    /// which is nobody's decision to start afresh. Such an object is kept for a person to decide.
    pub(super) async fn release_if_abandoned(&mut self) -> Result<(), Error> {
        let is_abandoned = |found: &mut Found| match found.provenance {
            _ if !found.snapshot.is_terminating() => false,
            Provenance::Ours => false,
            Provenance::Predecessor => true,
            Provenance::Foreign => found.object.owner_references().is_empty(),
        };
        let Some(abandoned) = self.found.take_if(is_abandoned) else {
            return Ok(());
        };
        if abandoned.provenance == Provenance::Predecessor && state::is_record(&abandoned.object) {
            tracing::warn!(
                record = %self.key,
                id = state::resource_id(&abandoned.object),
                "an earlier primary of this name went without its cleanup, \
                 and its external resource may remain"
            );
        }
        state::remove_finalizer(self.cx, &abandoned.object).await
    }

    /// Fails if the state object is a copy or a restore, unless a person has confirmed that the
    /// primary is a restore and the original primary is not found.
    pub(super) async fn check_usable<K: Object>(&self, primary: &K) -> Result<(), Error> {
        let Some(found) = &self.found else {
            return Ok(());
        };
        if found.provenance != Provenance::Foreign {
            return Ok(());
        }
        let original = Original::of(&found.object);
        let afresh = "remove the ConfigMap's finalizer and delete it";
        let remedy = if !proof::is_confirmed_restore(primary) {
            let confirm = proof::how_to_confirm(self.cx.primary());
            format!("if that primary is lost for good, {confirm}; to start afresh, {afresh}")
        } else if original.still_exists::<K>(self.cx).await? {
            format!("that primary still exists, so it cannot be taken over; {afresh}")
        } else {
            return Ok(());
        };
        self.cx.wake_when_released(&found.snapshot);
        let kind = self.cx.primary().kind();
        let cause = format!("it is a copy, and carries the state of {kind} {original}");
        let error = Error::cannot(
            ErrorKind::Ownership,
            "use the state in ConfigMap",
            &self.key,
            cause,
        );
        Err(error.remedy(remedy))
    }

    /// Makes the state object `desired`, with the primary as its owner.
    ///
    /// The caller must first have checked that the object which was read may be used. The write
    /// names that object's uid, so it cannot overwrite a copy that has taken its place since.
    pub(super) async fn write(&self, desired: ConfigMap) -> Result<(), Error> {
        if let Some(found) = &self.found {
            self.drop_dead_owner(found).await?;
            return self.write_over(desired, found.snapshot.uid()).await;
        }
        if let Some(uid) = self.created_uid.get() {
            return self.write_over(desired, uid).await;
        }
        // The API server chooses the uid, so the new object takes a second write to record it.
        let create = self
            .cx
            .apply(desired.clone())
            .take_over_if(|_| Takeover::Refuse("it appeared while it was being created".into()));
        let created = create.mode(Mode::MatchAndFilter).await?;
        if self.cx.is_dry_run() {
            return Ok(());
        }
        let uid = created.target().uid().unwrap_or_default();
        let uid = self.created_uid.get_or_init(|| uid.into());
        self.write_over(desired, uid).await
    }

    async fn write_over(&self, mut desired: ConfigMap, uid: &str) -> Result<(), Error> {
        desired.metadata.uid = Some(uid.into());
        let annotations = desired.annotations_mut();
        annotations.insert(OWN_UID_ANNOTATION.into(), uid.into());
        let apply = self.cx.apply(desired).adopt();
        apply.mode(Mode::MatchAndFilter).await?;
        Ok(())
    }

    /// Removes the ownerReference for which the garbage collector has deleted a restored object. The
    /// object's finalizer keeps it usable, but it cannot be adopted while it has that reference.
    async fn drop_dead_owner(&self, found: &Found) -> Result<(), Error> {
        if found.provenance != Provenance::Foreign || !found.snapshot.is_terminating() {
            return Ok(());
        }
        let primary_uid = self.cx.primary().uid().unwrap_or_default().to_owned();
        let patch = self.cx.patch(&found.object, move |object| {
            object
                .owner_references_mut()
                .retain(|owner| owner.uid == primary_uid);
        });
        patch.mode(Mode::MatchAndFilter).await?;
        Ok(())
    }

    /// Removes the state object's finalizer and deletes it, if it exists and is ours. Both requests
    /// apply only to the uid that was read.
    pub(super) async fn delete(self) -> Result<(), Error> {
        let Some(found) = self
            .found
            .filter(|found| found.provenance == Provenance::Ours)
        else {
            return Ok(());
        };
        state::remove_finalizer(self.cx, &found.object).await?;
        let delete = self.cx.delete(&found.object);
        delete.mode(Mode::MatchAndFilter).await?;
        Ok(())
    }
}

/// Decides whose state `object` holds, given that it has the name of one of the primary's.
pub(super) fn provenance(cx: &Context, snapshot: &Snapshot, object: &ConfigMap) -> Provenance {
    let primary_uid = cx.primary().uid().unwrap_or_default();
    let is_for_this_uid = match object.annotations().get(PRIMARY_UID_ANNOTATION) {
        Some(uid) => uid == primary_uid,
        // Some tools point a copy's ownerReference to the copied primary, so the reference counts
        // only if the annotation has been lost.
        None => object
            .owner_references()
            .iter()
            .any(|owner| owner.uid == primary_uid),
    };
    // An idempotency key starts with the uid of the primary that created the resource.
    let key = object.data.as_ref().and_then(|data| data.get("key"));
    if is_for_this_uid || key.is_some_and(|key| key.starts_with(&format!("{primary_uid}-"))) {
        Provenance::Ours
    } else if names_primary(cx, object) && is_original(cx, snapshot, object) {
        Provenance::Predecessor
    } else {
        Provenance::Foreign
    }
}

fn names_primary(cx: &Context, object: &ConfigMap) -> bool {
    object.annotations().get(PRIMARY_ANNOTATION) == Some(&cx.primary().key().to_string())
}

/// Returns `true` if `object` is the very object that this controller wrote, and not a copy of it.
pub(super) fn is_original(cx: &Context, snapshot: &Snapshot, object: &ConfigMap) -> bool {
    if let Some(uid) = object.annotations().get(OWN_UID_ANNOTATION) {
        return uid == snapshot.uid();
    }
    // An object in format 1 does not record its uid. While it has our finalizer and has not been
    // deleted, its primary was still using it, so it may be from a backup.
    if !snapshot.is_terminating() && object.finalizers().iter().any(|name| name == FINALIZER) {
        return false;
    }
    // A copy has no `managedFields` of ours, unless a backup tool has put them back. Their time is
    // then earlier than the copy's creation. Times in this format sort as text.
    let created = serde_json::json!(object.metadata.creation_timestamp);
    let entries = snapshot.managed_fields().unwrap_or_default();
    entries.iter().any(|entry| {
        entry.manager == cx.field_manager() && Some(entry.time.as_str()) >= created.as_str()
    })
}

/// The primary that a state object says that it was written for.
struct Original<'a> {
    name: &'a str,
    uid: &'a str,
}

impl<'a> Original<'a> {
    fn of(object: &'a ConfigMap) -> Self {
        let annotation = |key| {
            object
                .annotations()
                .get(key)
                .map_or("unknown", String::as_str)
        };
        Self {
            name: annotation(PRIMARY_ANNOTATION),
            uid: annotation(PRIMARY_UID_ANNOTATION),
        }
    }

    /// Returns `true` if the API server has this primary. An operator that may not look in the
    /// primary's namespace has only the person's word.
    async fn still_exists<K: Object>(&self, cx: &Context) -> Result<bool, Error> {
        let (namespace, name) = self.name.split_once('/').unwrap_or(("", self.name));
        let get = cx.get::<K>(name).in_namespace(namespace).from_server();
        match get.snapshot().await {
            Ok(found) => Ok(found.is_some_and(|found| found.uid() == self.uid)),
            Err(error) if error.kind() == ErrorKind::Forbidden => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl fmt::Display for Original<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with the uid {}", self.name, self.uid)
    }
}
