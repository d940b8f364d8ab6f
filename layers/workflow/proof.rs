//! Decides whether an existing Kubernetes object is a node's own, to overwrite or to delete.
//!
//! Backup tools, replicators and people copy objects together with their labels, annotations and
//! ownerReferences, so those marks prove nothing by themselves. These things are not copied:
//!
//! - The object's uid, which a node remembers for as long as the operator runs.
//! - The object's place. The `origin` annotation holds the name and namespace that the object was
//!   written under, so a copy anywhere else contradicts its own annotation.
//! - The object's `managedFields`. The API server credits every field of a copy to whoever made it.
//! - The primary's uid. A person who confirms a restore puts that uid in an annotation on the
//!   primary, so a copy of the primary does not inherit the confirmation.

use std::sync::Arc;

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{Context, Error, Key, MANAGED_BY, Object, Snapshot, Target, write::Takeover};

use super::{marks::NODE_ANNOTATION, work::Job};

/// The annotation that says under which name, and for which primary, an object was written.
pub(super) const ORIGIN_ANNOTATION: &str = "lapstrake.dev/origin";

/// The annotation by which a person lets a primary take over what was written for another. Its value
/// must be the uid of the primary that carries it.
const ADOPT_ANNOTATION: &str = "lapstrake.dev/adopt";

/// Returns the value of the `origin` annotation for the object `key` of `primary`.
pub(super) fn origin(key: &Key, primary: &Target) -> String {
    format!("{key} for {} {}", primary.kind().name(), primary.key())
}

/// Returns `true` if a person has confirmed that `primary` is a restore of a lost primary.
pub(super) fn is_confirmed_restore(primary: &impl Object) -> bool {
    let confirmation = primary.annotations().get(ADOPT_ANNOTATION);
    confirmation.is_some_and(|uid| Some(uid.trim()) == primary.meta().uid.as_deref())
}

/// Returns the words that tell a person how to confirm that `primary` is a restore.
pub(super) fn how_to_confirm(primary: &Target) -> String {
    let uid = primary.uid().unwrap_or_default();
    format!("annotate {primary} with {ADOPT_ANNOTATION}={uid}")
}

/// Returns `true` if the `managedFields` entry of `manager` stands for a write by the controller
/// whose field manager is `ours`.
fn is_our_manager(ours: &str, manager: &str) -> bool {
    // Our patches go by a name with this suffix. A long name is shortened to make room for it.
    let is_ours_patching = manager
        .strip_suffix("-patch")
        .is_some_and(|stem| stem == ours || (stem.len() > 100 && ours.starts_with(stem)));
    manager == ours || is_ours_patching
}

/// Returns `true` if this controller wrote `object` under its present name for this primary, and
/// `false` if the object only carries our marks because it is a copy.
///
/// An object that was written in format 1 has no `origin`, so its `managedFields` alone decide.
pub(super) fn was_written_here(
    cx: &Context,
    object: &Snapshot,
    decoded: &DynamicObject,
) -> Result<bool, Error> {
    if is_misplaced(cx.primary(), object.key(), decoded) {
        return Ok(false);
    }
    let entries = object.managed_fields()?;
    Ok(entries
        .iter()
        .any(|entry| is_our_manager(cx.field_manager(), &entry.manager)))
}

/// Returns `true` if `object` says that it was written under another name or for another primary.
pub(super) fn is_misplaced(primary: &Target, key: &Key, object: &DynamicObject) -> bool {
    let stated = object.annotations().get(ORIGIN_ANNOTATION);
    stated.is_some_and(|stated| *stated != origin(key, primary))
}

/// What a node knows when it finds an existing object under a name that it wants.
pub(super) struct Claimant {
    primary: Target,
    manager: String,
    node: String,
    /// The annotation in which the node's objects name their primary, if they have no ownerReference.
    owner_annotation: Option<String>,
    /// Whether the node writes to another cluster than the primary's.
    is_remote: bool,
    /// Whether the node has the option `adopt`.
    adopts: bool,
    is_confirmed_restore: bool,
    /// The uid of the primary that had this primary's name in this cluster before, if that is proved.
    predecessor: Option<String>,
}

impl Claimant {
    pub(super) fn new<K: Object>(job: Job<'_, K>, predecessor: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            primary: job.cx().primary().clone(),
            manager: job.cx().field_manager().into(),
            node: job.node.name.clone(),
            owner_annotation: job.node.owner_annotation.clone(),
            is_remote: job.node.cluster.is_some(),
            adopts: job.node.adopt,
            is_confirmed_restore: is_confirmed_restore(job.primary()),
            predecessor,
        })
    }

    /// Decides whether the node may write `live`. `is_known` says whether `live` has the uid of an
    /// object that the node has written since the operator started.
    pub(super) fn judge(&self, live: &Snapshot, is_known: bool) -> Takeover {
        let Ok(object) = live.decode::<DynamicObject>() else {
            return Takeover::Undecided;
        };
        // The controller is a deleted primary of the same name, and the garbage collector is about
        // to delete the object unless we take it over.
        if has_controller(&object) {
            return Takeover::Undecided;
        }
        let found = Existing {
            key: live.key(),
            object: &object,
            is_known,
            has_only_our_fields: self.is_sole_writer_of(live),
        };
        if self.is_confirmed_restore && found.was_copied_here() {
            return Takeover::Allow;
        }
        let owner_annotation = self.owner_annotation.as_deref();
        match owner_annotation.and_then(|key| NamedOwner::of(&object, key)) {
            Some(owner) if *owner.name != self.primary.key().to_string() => Takeover::Undecided,
            Some(NamedOwner { uid: Some(uid), .. }) => self.judge_owned(&found, uid),
            _ => self.judge_ownerless(&found),
        }
    }

    /// Judges an object whose annotations name a primary with our primary's name and this `uid`.
    fn judge_owned(&self, found: &Existing<'_>, uid: &String) -> Takeover {
        // Within one cluster a name belongs to one primary at a time, so another uid is that of a
        // deleted primary. But an object in another cluster may be in use by the original of which
        // our primary is a copy.
        let is_from_this_cluster = !self.is_remote
            || Some(uid.as_str()) == self.primary.uid()
            || Some(uid) == self.predecessor.as_ref();
        if !is_from_this_cluster && !self.is_confirmed_restore {
            return self.refuse(&format!(
                "it belongs to a primary with the same name and the uid {uid}, which may still \
                 exist in another cluster"
            ));
        }
        if !found.is_known && !self.adopts && is_misplaced(&self.primary, found.key, found.object) {
            return self.refuse_copy(found);
        }
        Takeover::Undecided
    }

    /// Judges an object that names no owner, as after a restore or a deletion that orphaned it.
    fn judge_ownerless(&self, found: &Existing<'_>) -> Takeover {
        if found.is_known {
            return Takeover::Allow;
        }
        let annotations = found.object.annotations();
        let has_format_1_marks = found.object.labels().get(MANAGED_BY) == Some(&self.manager)
            && annotations.get(NODE_ANNOTATION) == Some(&self.node);
        let has_our_marks = annotations.contains_key(ORIGIN_ANNOTATION) || has_format_1_marks;
        if self.adopts || !(has_our_marks || found.has_only_our_fields) {
            return Takeover::Undecided;
        }
        if self.is_confirmed_restore {
            return Takeover::Allow;
        }
        if is_misplaced(&self.primary, found.key, found.object) {
            return self.refuse_copy(found);
        }
        if self.is_remote {
            return self
                .refuse("it has no controller, and a primary in another cluster may own it");
        }
        // The node asks for exactly this name, and we wrote the object under it. It is that object,
        // or a restore of it.
        Takeover::Allow
    }

    /// Returns `true` if `managedFields` credits every field of `live`, its status aside, to our
    /// field manager. That outlasts the removal of all our marks, and a stranger's object fails it.
    fn is_sole_writer_of(&self, live: &Snapshot) -> bool {
        let mut entries = live.managed_fields().unwrap_or_default();
        entries.retain(|entry| entry.subresource.is_empty());
        entries.iter().any(|entry| entry.manager == self.manager)
            && entries
                .iter()
                .all(|entry| is_our_manager(&self.manager, &entry.manager))
    }

    fn refuse_copy(&self, found: &Existing<'_>) -> Takeover {
        let origin = found.origin().unwrap_or_default();
        self.refuse(&format!(
            "it was written as {origin}, so it is a copy or another primary's"
        ))
    }

    fn refuse(&self, cause: &str) -> Takeover {
        let confirm = how_to_confirm(&self.primary);
        Takeover::Refuse(format!(
            "{cause}; to take it over, {confirm}, or else remove it"
        ))
    }
}

/// An object that has a name that a node wants.
struct Existing<'a> {
    key: &'a Key,
    object: &'a DynamicObject,
    /// Whether the node has written this uid since the operator started.
    is_known: bool,
    /// Whether nobody but our field manager has set any of its fields.
    has_only_our_fields: bool,
}

impl Existing<'_> {
    fn origin(&self) -> Option<&str> {
        let origin = self.object.annotations().get(ORIGIN_ANNOTATION);
        origin.map(String::as_str)
    }

    /// Returns `true` if the object was written under another name or namespace. Whoever its
    /// annotations name as its owner therefore owns the original, and not this object.
    fn was_copied_here(&self) -> bool {
        let own_place = format!("{} for ", self.key);
        self.origin()
            .is_some_and(|origin| !origin.starts_with(&own_place))
    }
}

/// The primary that an object names in its owner annotations.
struct NamedOwner<'a> {
    name: &'a String,
    uid: Option<&'a String>,
}

impl<'a> NamedOwner<'a> {
    fn of(object: &'a DynamicObject, key: &str) -> Option<Self> {
        Some(Self {
            name: object.annotations().get(key)?,
            uid: object.annotations().get(&format!("{key}-uid")),
        })
    }
}

fn has_controller(object: &DynamicObject) -> bool {
    let owners = object.owner_references();
    owners.iter().any(|owner| owner.controller == Some(true))
}

/// Returns the judge for deleting an object that the node is proved to have written. It refuses an
/// object that another primary has taken over since.
pub(super) fn deletion_judge<K>(job: Job<'_, K>) -> impl Fn(&Snapshot) -> Takeover + use<K> {
    let primary = job.cx().primary().clone();
    let owner_annotation = job.node.owner_annotation.clone();
    move |live| {
        let Ok(object) = live.decode::<DynamicObject>() else {
            return Takeover::Refuse("its metadata cannot be read".into());
        };
        // An object that has lost its ownerReference is not ours, because that is how the garbage
        // collector orphans objects.
        let Some(key) = &owner_annotation else {
            return Takeover::Refuse("its controller is no longer the primary".into());
        };
        match NamedOwner::of(&object, key) {
            // The object has only lost its annotations, and the request names its uid.
            None => Takeover::Allow,
            Some(owner) if owner.uid.map(String::as_str) == primary.uid() => Takeover::Undecided,
            Some(owner) => Takeover::Refuse(format!("it now belongs to {}", owner.name)),
        }
    }
}
