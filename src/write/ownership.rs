//! Whose object it is. A write that sets an owner checks the owner of the version that it locks on; otherwise it
//! could take another controller's object, or put back a reference that the garbage collector has just removed.

use serde_json::{Value, json};

use super::{Write, metadata_mut};
use crate::{Error, ErrorKind, Snapshot, Target, object::Owner};

/// A write's claim that its object belongs to the primary.
#[derive(Clone)]
pub(super) struct Claim {
    pub(super) primary: Target,
    pub(super) adopt: bool,
}

/// Why a claim may go ahead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Held,
    Adopting,
    /// The controller has the primary's kind and name, and another uid.
    Succeeding,
}

impl Claim {
    /// Refuses references that the server accepts and the garbage collector then punishes.
    pub(super) fn check_reach(&self, write: &Write) -> Result<(), Error> {
        let cause = match (self.primary.key.namespace(), write.target.key.namespace()) {
            _ if write.target.kind.cluster().is_some() => {
                "is in another cluster, so the garbage collector would delete this object at once"
            }
            (None, _) => return Ok(()),
            (home, namespace) if home == namespace => return Ok(()),
            (_, Some(_)) => "is in another namespace, so the garbage collector would delete this object at once",
            (_, None) => "is namespaced, so the garbage collector would never delete this cluster-scoped object",
        };
        Err(write
            .error(ErrorKind::Ownership, format!("its owner, {}, {cause}", self.primary))
            .remedy("write it with no owner reference, and delete it in a finalizer's cleanup"))
    }

    pub(super) fn is_held(&self, live: &Snapshot) -> bool {
        controller(live).is_some_and(|owner| Some(&*owner.uid) == self.primary.uid())
    }

    pub(super) fn standing(&self, write: &Write, live: &Snapshot) -> Result<Standing, Error> {
        let refuse = |cause: String, remedy| Err(write.error(ErrorKind::Ownership, cause).remedy(remedy));
        match controller(live) {
            _ if self.is_held(live) => Ok(Standing::Held),
            None if self.adopt => Ok(Standing::Adopting),
            None => {
                refuse("it exists and has no controller".into(), "choose another name, or take it over with `.adopt()`")
            }
            Some(owner) if !self.names(&owner.api_version, &owner.kind, &owner.name) => {
                refuse(format!("it is controlled by {} {}", owner.kind, owner.name), "choose another name")
            }
            Some(_) if live.is_terminating() => refuse(
                format!("it belonged to an earlier {} and is terminating", self.primary),
                "wait until it is gone",
            ),
            Some(_) => Ok(Standing::Succeeding),
        }
    }

    /// Makes the primary the controller of `object`, in place of any earlier namesake.
    pub(super) fn stamp(&self, object: &mut Value) {
        let Some(metadata) = metadata_mut(object) else { return };
        let mut references = match metadata.remove("ownerReferences") {
            Some(Value::Array(references)) => references,
            _ => Vec::new(),
        };
        let text = |reference: &Value, field| reference[field].as_str().unwrap_or_default().to_owned();
        references.retain(|r| !self.names(&text(r, "apiVersion"), &text(r, "kind"), &text(r, "name")));
        let Target { kind, key, uid } = &self.primary;
        references.push(json!({
            "apiVersion": kind.api_version(), "kind": kind.name(), "name": key.name(), "uid": uid,
            "controller": true, "blockOwnerDeletion": true,
        }));
        metadata.insert("ownerReferences".into(), references.into());
    }

    /// The reference to the primary that the caller put in `object`, if any.
    pub(super) fn find_in<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        let references = object.pointer("/metadata/ownerReferences")?.as_array()?;
        references.iter().find(|reference| reference["uid"].as_str() == self.primary.uid())
    }

    fn names(&self, api_version: &str, kind: &str, name: &str) -> bool {
        self.primary.kind.is(api_version, kind) && self.primary.key.name() == name
    }
}

fn controller(object: &Snapshot) -> Option<&Owner> {
    object.owners().iter().find(|owner| owner.controller)
}
