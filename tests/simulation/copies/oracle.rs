//! Judges each write by the true history of its object, which the operator cannot see.

use std::collections::{BTreeMap, BTreeSet};

use lapstrake::prelude::*;
use serde_json::Value;

use super::{
    ADOPT, ORIGIN, STATE_OF_UID, annotation, controller, is_state, name, namespace,
    operator::{self, NODES, PRIMARY},
    resource_key, uid,
};
use crate::{
    handler::Foo,
    server::{State, is_terminating, place_of},
};

/// Where a ConfigMap really comes from.
#[derive(Clone, Debug)]
pub(super) struct Lineage {
    /// Where the operator last wrote this object, or the object of which this is a copy.
    pub(super) home: String,
    /// The uid of the primary for which it wrote there.
    pub(super) primary: String,
    pub(super) maker: Maker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Maker {
    Operator,
    /// The actor made the object, and the operator has adopted it since.
    Adopted,
    Actor,
    /// The actor made the object, and gave it the `managedFields` of the original.
    ActorWithManagedFields,
}

impl Lineage {
    /// Returns `true` if the operator has written this very object.
    pub(super) fn is_written(&self) -> bool {
        matches!(self.maker, Maker::Operator | Maker::Adopted)
    }
}

/// A resource of the external service.
pub(super) struct Resource {
    pub(super) key: String,
    pub(super) value: u8,
}

#[derive(Default)]
pub(super) struct Oracle {
    /// The lineage of each ConfigMap, by its uid.
    pub(super) lineages: BTreeMap<String, Lineage>,
    /// The external resources, by their ids.
    pub(super) resources: BTreeMap<String, Resource>,
    /// For each idempotency key, the uids of the primary that chose it and of its rightful successors.
    pub(super) users: BTreeMap<String, BTreeSet<String>>,
    pub(super) violations: Vec<String>,
}

pub(super) fn is_alive(state: &State, primary_uid: &str) -> bool {
    state.all("foos").any(|primary| uid(primary) == primary_uid)
}

impl Oracle {
    /// Judges the creation, update or deletion of the external resource that has `key`.
    pub(super) fn judge_use(&mut self, key: &str) {
        let primary = PRIMARY.get().uid().unwrap();
        if !self.may_use(key, &primary) {
            let violation =
                format!("{primary} touched the resource {key}, which is another primary's");
            self.violations.push(violation);
        }
    }

    fn may_use(&self, key: &str, primary_uid: &str) -> bool {
        self.users
            .get(key)
            .is_some_and(|users| users.contains(primary_uid))
    }

    /// Judges a request of the operator's that has turned the ConfigMap `old` into `new`.
    pub(super) fn judge_write(&mut self, state: &State, old: Option<&Value>, new: Option<&Value>) {
        let primary = PRIMARY.get();
        let Some(old) = old else {
            let new = new.unwrap();
            if let Some(key) = resource_key(new) {
                let creator = primary.uid().unwrap();
                self.users.entry(key.into()).or_insert([creator].into());
            }
            return self.credit(&primary, new, Maker::Operator);
        };
        // A copy's finalizer must hold up neither its own deletion nor that of a primary.
        let is_ending = is_terminating(old) || primary.metadata.deletion_timestamp.is_some();
        if is_ending && new.is_some_and(|new| only_loses_finalizers(old, new)) {
            return;
        }

        let lineage = &self.lineages[uid(old)];
        let is_allowed = match new {
            Some(new) if name(old).contains("-once-") && old["data"] != new["data"] => false,
            Some(_) => self.is_own(&primary, old) || self.may_adopt(state, &primary, old),
            None => self.is_own(&primary, old),
        };
        if !is_allowed {
            let verb = if new.is_some() { "changed" } else { "deleted" };
            let primary = primary.uid().unwrap();
            let violation = format!("{primary} {verb} an object with {lineage:?}: {old}");
            return self.violations.push(violation);
        }
        // A takeover changes the owner first and the marks second, and until then a copy stays a copy.
        if new.is_some_and(states_another_origin) {
            return;
        }
        let maker = if lineage.is_written() {
            lineage.maker
        } else {
            Maker::Adopted
        };
        self.credit(&primary, old, maker);
        if let Some(key) = resource_key(old) {
            self.users
                .get_mut(key)
                .unwrap()
                .insert(primary.uid().unwrap());
        }
    }

    fn credit(&mut self, primary: &Foo, object: &Value, maker: Maker) {
        let lineage = Lineage {
            home: place_of(object),
            primary: primary.uid().unwrap(),
            maker,
        };
        self.lineages.insert(uid(object).into(), lineage);
    }

    /// Returns `true` if `object` was written for `primary`, or is a restore in place of one that was.
    fn is_own(&self, primary: &Foo, object: &Value) -> bool {
        let primary_uid = primary.uid().unwrap();
        let lineage = &self.lineages[uid(object)];
        let names_own_resource =
            resource_key(object).is_some_and(|key| self.may_use(key, &primary_uid));
        // A restore that has the original's place and `managedFields`, and whose ownerReference gives it
        // to the primary, differs in nothing from an object that the primary wrote before a restart.
        let is_given = lineage.maker == Maker::ActorWithManagedFields
            && !is_state(object)
            && controller(object)["uid"] == primary_uid;
        ((lineage.primary == primary_uid || is_given) && lineage.home == place_of(object))
            || (names_own_resource && asks_for(primary, object))
    }

    fn may_adopt(&self, state: &State, primary: &Foo, object: &Value) -> bool {
        if !asks_for(primary, object) {
            return false;
        }
        let lineage = &self.lineages[uid(object)];
        let is_confirmed = primary.annotations().get(ADOPT) == primary.metadata.uid.as_ref();
        if resource_key(object).is_some() {
            // If the operator wrote this very object, it did so for an earlier primary of this name.
            let original = annotation(object, STATE_OF_UID);
            let original_is_seen = original.is_some_and(|uid| is_alive(state, uid));
            return lineage.is_written() || (is_confirmed && !original_is_seen);
        }
        // Such a copy cannot be told from an original that has lost its marks.
        let is_disguised =
            lineage.maker == Maker::ActorWithManagedFields && annotation(object, ORIGIN).is_none();
        // The other state objects hold no data, so nothing is lost by taking them.
        is_state(object)
            || lineage.home == place_of(object)
            || controller(object)["name"] == primary.name_any()
            || is_confirmed
            || is_disguised
    }
}

/// Returns `true` if the workflow of `primary` wants an object where `object` is.
fn asks_for(primary: &Foo, object: &Value) -> bool {
    let primary_name = primary.name_any();
    if primary.namespace().unwrap() != namespace(object) || name(object).ends_with("-copy") {
        return false;
    }
    if is_state(object) {
        return name(object).starts_with(&primary_name);
    }
    let names = |node| operator::names(&primary_name, operator::value(primary), node);
    NODES
        .into_iter()
        .flat_map(names)
        .any(|asked| asked == name(object))
}

fn states_another_origin(object: &Value) -> bool {
    let own_place = format!("{}/{} ", namespace(object), name(object));
    annotation(object, ORIGIN).is_some_and(|origin| !origin.starts_with(&own_place))
}

fn only_loses_finalizers(old: &Value, new: &Value) -> bool {
    let is_kept = |field: &&str| old["metadata"][field] == new["metadata"][field];
    new["metadata"]["finalizers"].is_null()
        && !old["metadata"]["finalizers"].is_null()
        && old["data"] == new["data"]
        && ["labels", "annotations", "ownerReferences"]
            .iter()
            .all(is_kept)
}
