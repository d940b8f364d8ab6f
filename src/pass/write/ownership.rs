//! Decides whether a write may make the primary the controller of an object.
//!
//! A write that sets an owner checks the current owner first, and carries the resourceVersion that
//! it checked as a precondition. Otherwise it could take another controller's object, or put back
//! an owner reference that the garbage collector has just removed to orphan the object. On a
//! hot object, `test` operations on the owner take the place of the resourceVersion.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{Write, body::metadata_mut};
use crate::{
    error::{Error, ErrorKind},
    object::{Snapshot, Target},
};

/// The primary that a write wants as the controller of its object.
#[derive(Clone)]
pub(super) struct DesiredOwner {
    pub(super) primary: Target,
    /// Whether the write may take over an existing object that has no controller.
    pub(super) adopt: bool,
    /// The key of the annotation that marks the owner, in place of an owner reference.
    pub(super) annotation: Option<Arc<str>>,
    /// The caller's own test of whether an existing object may be written.
    pub(super) judge: Option<Arc<Judge>>,
}

pub(super) type Judge = dyn Fn(&Snapshot) -> Takeover + Send + Sync;

/// Whether a write that sets an owner may go to an existing object, as the function given to
/// [`WriteCall::take_over_if`](super::WriteCall::take_over_if) decides it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Takeover {
    /// The caller has proof that the object is the primary's, whatever its annotations say.
    Allow,
    /// The write fails with [`ErrorKind::Ownership`], and with this text as the cause.
    Refuse(String),
    /// The rules of [`owned`](super::WriteCall::owned) and [`adopt`](super::WriteCall::adopt) decide.
    Undecided,
}

/// The reason why a write that sets an owner may change an existing object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ownership {
    /// The primary is the object's controller already.
    Held,
    /// The primary is the object's controller, but the reference names another API version of its
    /// kind. Once the CRD drops that version, the garbage collector cannot resolve the reference.
    Outdated,
    /// The object has no controller, and the caller has asked to adopt it.
    Adopting,
    /// The object's controller has the kind and name of the primary but another uid, so it is an
    /// earlier primary that has been deleted.
    Succeeding,
}

/// Whom an object names as its controller.
enum Holder {
    Primary,
    /// The primary, under another API version of its kind.
    PrimaryAtOtherVersion,
    /// An object with the kind and name of the primary, but with another uid.
    Predecessor,
    /// Some other object, which the text describes.
    Other(String),
    Nobody,
}

impl DesiredOwner {
    /// Refuses an owner reference that the API server would accept, but that the garbage collector
    /// cannot resolve because the owner is in another namespace or cluster.
    pub(super) fn check_reference_scope(&self, write: &Write) -> Result<(), Error> {
        let target = write.target();
        let problem = match (self.primary.key.namespace(), target.key.namespace()) {
            _ if target.kind.cluster().is_some() => {
                "is in another cluster, so the garbage collector would delete this object at once"
            }
            (None, _) => return Ok(()),
            (Some(ours), Some(theirs)) if ours == theirs => return Ok(()),
            (Some(_), Some(_)) => {
                "is in another namespace, so the garbage collector would delete this object at once"
            }
            (Some(_), None) => {
                "is namespaced, so the garbage collector would never delete this cluster-scoped \
                 object"
            }
        };
        let cause = format!("its owner, {}, {problem}", self.primary);
        let remedy = "write it with `.owned_by_annotation(..)` or no owner, and delete it in a \
                      finalizer's cleanup";
        Err(write.error(ErrorKind::Ownership, cause).remedy(remedy))
    }

    /// Returns `true` if `live` names the primary as its controller, by its uid and by the current
    /// API version of its kind.
    pub(super) fn is_named_by(&self, live: &Snapshot) -> bool {
        matches!(self.holder(live), Holder::Primary)
    }

    /// Returns why `write` may change `live`, or fails with `ErrorKind::Ownership`.
    pub(super) fn check(&self, write: &Write, live: &Snapshot) -> Result<Ownership, Error> {
        let refuse = |cause: &str, remedy| {
            let error = write.error(ErrorKind::Ownership, cause);
            Err(error.remedy(remedy))
        };
        let holder = self.holder(live);
        let is_allowed = match self.ask_judge(live, &holder) {
            Takeover::Allow => true,
            Takeover::Undecided => false,
            Takeover::Refuse(cause) => return Err(write.error(ErrorKind::Ownership, cause)),
        };
        match holder {
            Holder::Primary => Ok(Ownership::Held),
            Holder::PrimaryAtOtherVersion => Ok(Ownership::Outdated),
            Holder::Nobody | Holder::Other(_) if is_allowed => Ok(Ownership::Adopting),
            Holder::Nobody if self.adopt => Ok(Ownership::Adopting),
            Holder::Nobody => refuse(
                "it exists and has no controller",
                "choose another name, or take it over with `.adopt()`",
            ),
            Holder::Other(owner) => refuse(
                &format!("it is controlled by {owner}"),
                "choose another name",
            ),
            Holder::Predecessor if live.is_terminating() => {
                let primary = &self.primary;
                let cause = format!("it belonged to an earlier {primary} and is terminating");
                refuse(&cause, "wait until it is gone")
            }
            Holder::Predecessor => Ok(Ownership::Succeeding),
        }
    }

    /// Asks the caller about `live`, unless its controller reference names an unrelated owner.
    fn ask_judge(&self, live: &Snapshot, holder: &Holder) -> Takeover {
        let has_other_controller = live
            .controller_uid()
            .is_some_and(|uid| Some(uid) != self.primary.uid());
        match &self.judge {
            Some(judge) if !has_other_controller || matches!(holder, Holder::Predecessor) => {
                judge(live)
            }
            _ => Takeover::Undecided,
        }
    }

    /// Returns `true` if a write without `.adopt()` would take `live` from a primary that may still
    /// exist. Within one cluster a name belongs to one primary at a time. But an object in another
    /// cluster may belong to a primary of the same name in a third.
    pub(super) fn succeeds_without_proof(&self, live: &Snapshot) -> bool {
        live.target().kind.cluster().is_some()
            && !self.adopt
            && self.judge.is_none()
            && matches!(self.holder(live), Holder::Predecessor)
    }

    /// Fails with `ErrorKind::Gone` unless `found`, which the API server has just returned under
    /// the primary's name, is the primary. A primary with a deletionTimestamp may only delete.
    pub(super) fn check_primary_is_live(
        &self,
        write: &Write,
        found: Option<&Snapshot>,
    ) -> Result<(), Error> {
        if let Some(found) = found
            && Some(found.uid()) == self.primary.uid()
            && (!found.is_terminating() || write.body().is_delete())
        {
            return Ok(());
        }
        let cause = format!("its owner-to-be, {}, has been deleted", self.primary);
        Err(write.error(ErrorKind::Gone, cause))
    }

    /// Edits `object` to name the primary as its controller, in place of any earlier primary of
    /// the same kind and name.
    pub(super) fn mark(&self, object: &mut Value) {
        let Some(metadata) = metadata_mut(object) else {
            return;
        };
        match &self.annotation {
            Some(key) => self.set_annotations(metadata, key),
            None => self.set_reference(metadata),
        }
    }

    /// Returns the owner reference to the primary that the caller put in `object`, if there is one.
    pub(super) fn reference_in<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        let references = object["metadata"]["ownerReferences"].as_array()?;
        references
            .iter()
            .find(|reference| reference["uid"].as_str() == self.primary.uid())
    }

    fn holder(&self, live: &Snapshot) -> Holder {
        let Some(controller) = live.owners().iter().find(|owner| owner.controller) else {
            return match &self.annotation {
                Some(key) => self.holder_by_annotations(live, key),
                None => Holder::Nobody,
            };
        };
        if Some(&*controller.uid) == self.primary.uid() {
            let is_current = controller.api_version == self.primary.kind.api_version();
            if is_current || self.annotation.is_some() {
                return Holder::Primary;
            }
            return Holder::PrimaryAtOtherVersion;
        }
        if self.annotation.is_none()
            && self.has_name(&controller.api_version, &controller.kind, &controller.name)
        {
            return Holder::Predecessor;
        }
        Holder::Other(format!("{} {}", controller.kind, controller.name))
    }

    fn holder_by_annotations(&self, live: &Snapshot, key: &str) -> Holder {
        let found = live.annotations();
        let [name, kind, uid] = self.annotations(key);
        let Some(found_name) = found.get(&name.key) else {
            return Holder::Nobody;
        };
        match found.get(&kind.key) {
            // A person may set the name alone, to link an object to a primary that does not own it.
            None if *found_name == name.value => Holder::Nobody,
            None => Holder::Other(found_name.clone()),
            Some(found_kind) if *found_name != name.value || *found_kind != kind.value => {
                Holder::Other(format!("{found_kind} {found_name}"))
            }
            Some(_) if found.get(&uid.key) == Some(&uid.value) => Holder::Primary,
            Some(_) => Holder::Predecessor,
        }
    }

    /// Returns the keys of the annotations that name the owner, if annotations do.
    pub(super) fn annotation_keys(&self) -> impl Iterator<Item = String> {
        let annotations = self.annotation.iter().flat_map(|key| self.annotations(key));
        annotations.map(|annotation| annotation.key)
    }

    /// Returns the annotations that hold the primary's name, kind and uid, in that order.
    fn annotations(&self, key: &str) -> [Annotation; 3] {
        let kind = &self.primary.kind;
        let kind_and_group = format!("{kind}.{}", kind.group());
        [
            Annotation {
                key: key.into(),
                value: self.primary.key.to_string(),
            },
            Annotation {
                key: format!("{key}-kind"),
                value: kind_and_group.trim_end_matches('.').into(),
            },
            Annotation {
                key: format!("{key}-uid"),
                value: self.primary.uid().unwrap_or_default().into(),
            },
        ]
    }

    fn set_annotations(&self, metadata: &mut Map<String, Value>, key: &str) {
        let mut ours = Map::new();
        for Annotation { key, value } in self.annotations(key) {
            ours.insert(key, value.into());
        }
        let annotations = metadata.entry("annotations").or_insert(Value::Null);
        json_patch::merge(annotations, &ours.into());
    }

    fn set_reference(&self, metadata: &mut Map<String, Value>) {
        let mut references = match metadata.remove("ownerReferences") {
            Some(Value::Array(references)) => references,
            _ => Vec::new(),
        };
        references.retain(|reference| {
            let field = |name| reference[name].as_str().unwrap_or_default();
            let has_uid = Some(field("uid")) == self.primary.uid();
            !has_uid && !self.has_name(field("apiVersion"), field("kind"), field("name"))
        });
        references.push(json!({
            "apiVersion": self.primary.kind.api_version(),
            "kind": self.primary.kind.name(),
            "name": self.primary.key.name(),
            "uid": self.primary.uid,
            "controller": true,
            "blockOwnerDeletion": true,
        }));
        metadata.insert("ownerReferences".into(), references.into());
    }

    /// Returns `true` if an owner reference with these fields has the primary's kind and name.
    fn has_name(&self, api_version: &str, kind: &str, name: &str) -> bool {
        self.primary.kind.is(api_version, kind) && self.primary.key.name() == name
    }
}

struct Annotation {
    key: String,
    value: String,
}
