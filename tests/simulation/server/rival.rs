//! Another writer, who makes every object hot by changing it just before each of the operator's
//! writes to it. No resourceVersion precondition can hold while it is at work.

use serde_json::{Value, json};

use super::{Call, State, finalizers, is_terminating, place_of};

const FINALIZER: &str = "rival.example.com/hold";
/// The annotation on a ConfigMap that the rival has orphaned or given to another controller.
pub(crate) const TAKEN: &str = "rival.example.com/taken";

/// What the rival does.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rival {
    /// Whether it changes a field that the operator does not own.
    pub(crate) is_active: bool,
    /// Whether it now and then re-creates a primary, or takes a ConfigMap from its owner. It does
    /// that only while the server is faulty, when it also adds and removes a finalizer of its own.
    pub(crate) takes_objects: bool,
}

fn is_held(object: &Value) -> bool {
    finalizers(object).contains(&FINALIZER.into())
}

fn is_taken(object: &Value) -> bool {
    !object["metadata"]["annotations"][TAKEN].is_null()
}

fn set_held(object: &mut Value, is_held: bool) {
    let mut names = finalizers(object).to_vec();
    names.retain(|name| name != FINALIZER);
    if is_held {
        names.insert(0, FINALIZER.into());
    }
    object["metadata"]["finalizers"] = names.into();
}

/// Returns what is wrong if a request of the operator's has changed `old` into `new`.
pub(super) fn objection(old: &Value, new: &Value) -> Option<String> {
    if is_held(old) != is_held(new) {
        return Some(format!("another's finalizer came or went: {old} to {new}"));
    }
    (is_taken(old) && old != new).then(|| format!("another's object changed: {old} to {new}"))
}

impl State {
    /// Lets the rival change the object that `call` is about to reach.
    pub(super) fn interfere(&mut self, call: &Call) {
        let found = self.get(&call.resource, &call.place());
        let (true, Some(mut object)) = (self.rival.is_active, found) else {
            return;
        };
        if !call.may_store() {
            return;
        }
        let is_primary = call.resource == "foos";
        let tick = self.version().to_string();
        if is_primary {
            object["metadata"]["annotations"]["tick"] = tick.into();
        } else {
            object["status"]["tick"] = tick.into();
        }
        let takes_objects = self.rival.takes_objects;
        match self.rng.u8(..24) {
            _ if !self.faulty => {}
            0 | 1 if is_primary => {
                let holds = !is_held(&object) && !is_terminating(&object);
                set_held(&mut object, holds);
            }
            2 if is_primary && takes_objects => {
                self.remove("foos", &call.place());
                let old = object["metadata"].take();
                object["metadata"] = json!({"name": old["name"], "namespace": old["namespace"]});
                object.as_object_mut().unwrap().remove("status");
            }
            choice @ (0 | 1) if takes_objects => {
                let other = json!({
                    "apiVersion": "v1", "kind": "Pod", "name": "rival", "uid": "rival", "controller": true,
                });
                object["metadata"]["ownerReferences"] = vec![other; choice.into()].into();
                object["metadata"]["annotations"][TAKEN] = "yes".into();
            }
            _ => {}
        }
        self.put(&call.resource, object);
    }

    /// Removes the rival's finalizers and the objects that it has taken, so that the operator can
    /// catch up.
    pub(crate) fn release_rivals_objects(&mut self) {
        for ((resource, _), mut object) in self.objects.clone() {
            if is_taken(&object) {
                self.remove(&resource, &place_of(&object));
            } else if is_held(&object) {
                set_held(&mut object, false);
                self.put(&resource, object);
            }
        }
    }
}
