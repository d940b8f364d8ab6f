//! Whose object it is. A write that sets an owner checks the owner of the version that it locks on; otherwise it
//! could take another controller's object, or put back a reference that the garbage collector has just removed.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Write, metadata_mut};
use crate::{
    error::{Error, ErrorKind},
    object::{Snapshot, Target},
};

/// A write's claim that its object belongs to the primary.
#[derive(Clone)]
pub(super) struct DesiredOwner {
    pub(super) primary: Target,
    pub(super) adopt: bool,
    /// The key of the annotation that stands for an owner reference.
    pub(super) annotation: Option<Arc<str>>,
}

/// Why a claim may go ahead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ownership {
    Held,
    Adopting,
    /// The controller has the primary's kind and name, and another uid.
    Succeeding,
}

/// Whom an object names as its controller.
enum Holder {
    Primary,
    Namesake,
    Other(String),
    Nobody,
}

impl DesiredOwner {
    /// Refuses references that the server accepts and the garbage collector then punishes.
    pub(super) fn check_reach(&self, write: &Write) -> Result<(), Error> {
        let cause = match (self.primary.key.namespace(), write.0.target.key.namespace()) {
            _ if write.0.target.kind.cluster().is_some() => {
                "is in another cluster, so the garbage collector would delete this object at once"
            }
            (None, _) => return Ok(()),
            (home, namespace) if home == namespace => return Ok(()),
            (_, Some(_)) => {
                "is in another namespace, so the garbage collector would delete this object at once"
            }
            (_, None) => {
                "is namespaced, so the garbage collector would never delete this cluster-scoped object"
            }
        };
        Err(write
            .error(ErrorKind::Ownership, format!("its owner, {}, {cause}", self.primary))
            .remedy("write it with `.owned_by_annotation(..)` or no owner, and delete it in a finalizer's cleanup"))
    }

    pub(super) fn is_held(&self, live: &Snapshot) -> bool {
        matches!(self.holder(live), Holder::Primary)
    }

    fn holder(&self, live: &Snapshot) -> Holder {
        match (
            live.owners().iter().find(|owner| owner.controller),
            &self.annotation,
        ) {
            (Some(owner), _) if Some(&*owner.uid) == self.primary.uid() => Holder::Primary,
            (Some(owner), None) if self.names(&owner.api_version, &owner.kind, &owner.name) => {
                Holder::Namesake
            }
            (Some(owner), _) => Holder::Other(format!("{} {}", owner.kind, owner.name)),
            (None, None) => Holder::Nobody,
            (None, Some(key)) => {
                let mut found = live.annotations();
                match self
                    .annotations(key)
                    .map(|(key, ours)| found.remove(&key).map(|text| (text == ours, text)))
                {
                    [None, ..] => Holder::Nobody,
                    [Some((true, _)), Some((true, _)), Some((true, _))] => Holder::Primary,
                    [Some((true, _)), Some((true, _)), _] => Holder::Namesake,
                    [Some((true, _)), None, _] => Holder::Nobody,
                    [Some((_, name)), kind, _] => Holder::Other(
                        kind.map_or(name.clone(), |(_, kind)| format!("{kind} {name}")),
                    ),
                }
            }
        }
    }

    /// The primary's key, kind and uid, as annotations.
    fn annotations(&self, key: &str) -> [(String, String); 3] {
        let Target {
            kind,
            key: name,
            uid,
        } = &self.primary;
        let kind = format!("{kind}.{}", kind.group());
        [
            (key.into(), name.to_string()),
            (format!("{key}-kind"), kind.trim_end_matches('.').into()),
            (
                format!("{key}-uid"),
                uid.as_deref().unwrap_or_default().into(),
            ),
        ]
    }

    pub(super) fn standing(&self, write: &Write, live: &Snapshot) -> Result<Ownership, Error> {
        let refuse =
            |cause: String, remedy| Err(write.error(ErrorKind::Ownership, cause).remedy(remedy));
        match self.holder(live) {
            Holder::Primary => Ok(Ownership::Held),
            Holder::Nobody if self.adopt => Ok(Ownership::Adopting),
            Holder::Nobody => refuse(
                "it exists and has no controller".into(),
                "choose another name, or take it over with `.adopt()`",
            ),
            Holder::Other(owner) => refuse(
                format!("it is controlled by {owner}"),
                "choose another name",
            ),
            Holder::Namesake if live.is_terminating() => refuse(
                format!(
                    "it belonged to an earlier {} and is terminating",
                    self.primary
                ),
                "wait until it is gone",
            ),
            Holder::Namesake => Ok(Ownership::Succeeding),
        }
    }

    /// Makes the primary the controller of `object`, in place of any earlier namesake.
    pub(super) fn stamp(&self, object: &mut Value) {
        let Some(metadata) = metadata_mut(object) else {
            return;
        };
        if let Some(key) = &self.annotation {
            let stamps: serde_json::Map<_, _> = self
                .annotations(key)
                .map(|(key, text)| (key, text.into()))
                .into_iter()
                .collect();
            return json_patch::merge(
                metadata.entry("annotations").or_insert(Value::Null),
                &stamps.into(),
            );
        }
        let mut references = match metadata.remove("ownerReferences") {
            Some(Value::Array(references)) => references,
            _ => Vec::new(),
        };
        let text =
            |reference: &Value, field| reference[field].as_str().unwrap_or_default().to_owned();
        references
            .retain(|r| !self.names(&text(r, "apiVersion"), &text(r, "kind"), &text(r, "name")));
        let Target { kind, key, uid } = &self.primary;
        references.push(json!({
            "apiVersion": kind.api_version(), "kind": kind.name(), "name": key.name(), "uid": uid,
            "controller": true, "blockOwnerDeletion": true,
        }));
        metadata.insert("ownerReferences".into(), references.into());
    }

    /// The reference to the primary that the caller put in `object`, if any.
    pub(super) fn find_in<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        let references = object["metadata"]["ownerReferences"].as_array()?;
        references
            .iter()
            .find(|reference| reference["uid"].as_str() == self.primary.uid())
    }

    fn names(&self, api_version: &str, kind: &str, name: &str) -> bool {
        self.primary.kind.is(api_version, kind) && self.primary.key.name() == name
    }
}
