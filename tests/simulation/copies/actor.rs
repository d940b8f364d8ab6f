//! Does what users, backup tools, replicators and the garbage collector do to a workflow's objects.

use serde_json::{Value, json};

use super::{
    ADOPT, NAMESPACES, ORIGIN, STATE_OF_UID, annotation, controller, is_state, name, namespace,
    oracle::{Lineage, Maker, Oracle},
    resource_key, uid,
};
use crate::server::{State, place, place_of};

/// A primary and the ConfigMaps that the operator has written for it.
#[derive(Clone)]
struct Backup {
    primary: Value,
    dependents: Vec<(Value, Lineage)>,
}

/// What a tool keeps of the objects that it copies.
#[derive(Clone, Copy, Debug)]
struct Tool {
    keeps_owners: bool,
    /// The API server credits a new object to its maker, so this takes a second write.
    keeps_managed_fields: bool,
}

pub(super) struct Actor {
    rng: fastrand::Rng,
    backups: Vec<Backup>,
}

impl Actor {
    pub(super) fn new(rng: fastrand::Rng) -> Self {
        Self {
            rng,
            backups: Vec::new(),
        }
    }

    /// Does one thing at random.
    pub(super) fn act(&mut self, state: &mut State, oracle: &mut Oracle) {
        let Some(primary) = self.pick(state, "foos") else {
            return self.edit_primary(state, "default", "a");
        };
        match self.rng.u8(..20) {
            0..3 => self.edit_primary(state, namespace(&primary), name(&primary)),
            3 => {
                let (namespace, name) = [("default", "b"), ("other", "a")][self.rng.usize(..2)];
                self.edit_primary(state, namespace, name);
            }
            4..6 => state.delete("foos", &place_of(&primary)),
            6 => self.delete_dependent(state),
            7..10 => self.copy_dependent(state, oracle),
            10..12 => {
                self.back_up(state, oracle, &primary);
                self.restore(state, oracle);
            }
            12..14 => {
                self.back_up(state, oracle, &primary);
                self.lose(state);
                self.restore(state, oracle);
            }
            14..17 => self.strip(state),
            17..19 => confirm(state, primary),
            _ => collect_garbage(state),
        }
    }

    fn pick(&mut self, state: &State, resource: &str) -> Option<Value> {
        let objects: Vec<&Value> = state.all(resource).collect();
        self.rng.choice(objects).cloned()
    }

    fn pick_tool(&mut self) -> Tool {
        Tool {
            keeps_owners: self.rng.bool(),
            keeps_managed_fields: self.rng.u8(..3) == 0,
        }
    }

    /// Gives a primary a new spec, and creates the primary if it is missing.
    pub(super) fn edit_primary(&mut self, state: &mut State, namespace: &str, name: &str) {
        let metadata = json!({"name": name, "namespace": namespace});
        let new = json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "metadata": metadata});
        let mut primary = state.get("foos", &place(namespace, name)).unwrap_or(new);
        primary["spec"] = json!({"value": self.rng.u8(..3)});
        state.put("foos", primary);
    }

    fn delete_dependent(&mut self, state: &mut State) {
        let Some(object) = self.pick(state, "configmaps") else {
            return;
        };
        if self.rng.bool() {
            state.delete("configmaps", &place_of(&object));
        } else {
            state.remove("configmaps", &place_of(&object));
        }
    }

    /// Copies an object to a name that no node asks for, or to one that a node may ask for.
    fn copy_dependent(&mut self, state: &mut State, oracle: &mut Oracle) {
        let Some(mut object) = self.pick(state, "configmaps") else {
            return;
        };
        let lineage = oracle.lineages[uid(&object)].clone();
        if !lineage.is_written() {
            return;
        }
        let tool = self.pick_tool();
        let stem = name(&object).rsplit_once('-').unwrap().0.to_owned();
        match self.rng.u8(..4) {
            0 => object["metadata"]["namespace"] = other_namespace(&object).into(),
            1 if !is_state(&object) => {
                let primary = ["a", "a", "b"][self.rng.usize(..3)];
                let name = format!("{primary}{}-{}", &stem[1..], self.rng.u8(..2));
                object["metadata"]["name"] = name.into();
            }
            _ => {
                object["metadata"]["name"] = format!("{stem}-copy").into();
                // Without its origin, only its `managedFields` show that this is a copy.
                if !tool.keeps_managed_fields && self.rng.bool() {
                    json_patch::merge(
                        &mut object,
                        &json!({"metadata": {"annotations": {ORIGIN: null}}}),
                    );
                }
            }
        }
        create_copy(state, oracle, object, lineage, tool);
    }

    fn back_up(&mut self, state: &State, oracle: &Oracle, primary: &Value) {
        let mut dependents = Vec::new();
        for object in state.all("configmaps") {
            let lineage = &oracle.lineages[uid(object)];
            if lineage.is_written() && lineage.primary == uid(primary) {
                dependents.push((object.clone(), lineage.clone()));
            }
        }
        self.backups.push(Backup {
            primary: primary.clone(),
            dependents,
        });
    }

    /// Removes the primary of the latest backup without any cleanup. Its dependents are lost with
    /// it, or orphaned, or left to the garbage collector.
    fn lose(&mut self, state: &mut State) {
        let backup = self.backups.last().unwrap();
        let fate = self.rng.u8(..4);
        state.note(format_args!("the actor loses {}", uid(&backup.primary)));
        state.remove("foos", &place_of(&backup.primary));
        for (object, _) in &backup.dependents {
            match fate {
                0 => {}
                1 => strip(state, object.clone(), &["ownerReferences"]),
                _ => state.remove("configmaps", &place_of(object)),
            }
        }
    }

    /// Creates whatever is missing of a backup, which is usually the latest. If the primary's place
    /// is taken, the backup usually goes to the other namespace.
    fn restore(&mut self, state: &mut State, oracle: &mut Oracle) {
        let oldest = if self.rng.u8(..4) == 0 {
            0
        } else {
            self.backups.len() - 1
        };
        let Backup {
            mut primary,
            dependents,
        } = self.backups[self.rng.usize(oldest..self.backups.len())].clone();
        let is_taken = state.find("foos", &place_of(&primary)).is_some();
        if is_taken == (self.rng.u8(..5) > 0) {
            primary["metadata"]["namespace"] = other_namespace(&primary).into();
        }
        let place = place_of(&primary);
        let primary = match state.get("foos", &place) {
            Some(existing) => existing,
            None => state.put("foos", without_server_fields(primary)),
        };
        let tool = self.pick_tool();
        let repoints_owners = self.rng.u8(..3) == 0;
        for (mut object, lineage) in dependents {
            object["metadata"]["namespace"] = namespace(&primary).into();
            if repoints_owners && !controller(&object).is_null() && !is_anonymous_record(&object) {
                object["metadata"]["ownerReferences"][0]["uid"] = uid(&primary).into();
            }
            create_copy(state, oracle, object, lineage, tool);
        }
    }

    fn strip(&mut self, state: &mut State) {
        let Some(object) = self.pick(state, "configmaps") else {
            return;
        };
        let marks = ["labels", "annotations", "ownerReferences"];
        let first = self.rng.usize(..3);
        let last = self.rng.usize(first..3);
        let marks = &marks[first..=last];
        // A state object whose annotations are gone belongs to its owner. To point the reference of a
        // copy to another primary and then to remove the annotations is to forge that primary's state.
        let would_forge = resource_key(&object).is_some()
            && !controller(&object).is_null()
            && annotation(&object, STATE_OF_UID) != controller(&object)["uid"].as_str()
            && !marks.contains(&"ownerReferences");
        if !would_forge {
            strip(state, object, marks);
        }
    }
}

fn is_anonymous_record(object: &Value) -> bool {
    resource_key(object).is_some() && annotation(object, STATE_OF_UID).is_none()
}

fn other_namespace(object: &Value) -> &'static str {
    NAMESPACES[usize::from(namespace(object) == NAMESPACES[0])]
}

fn without_server_fields(mut object: Value) -> Value {
    let metadata = json!({"deletionTimestamp": null, "managedFields": null});
    json_patch::merge(&mut object, &json!({"metadata": metadata, "status": null}));
    object
}

/// Creates `object` with a new uid, unless its place is taken.
fn create_copy(
    state: &mut State,
    oracle: &mut Oracle,
    object: Value,
    mut lineage: Lineage,
    tool: Tool,
) {
    if state.find("configmaps", &place_of(&object)).is_some() {
        return;
    }
    state.note(format_args!(
        "the actor copies {} with {tool:?}",
        uid(&object)
    ));
    let managed_fields = object["metadata"]["managedFields"].clone();
    let mut copy = without_server_fields(object);
    if !tool.keeps_owners {
        copy["metadata"]["ownerReferences"] = json!([]);
    }
    let mut copy = state.update("configmaps", copy, "actor");
    let uid = uid(&copy).to_owned();
    lineage.maker = Maker::Actor;
    if tool.keeps_managed_fields && !managed_fields.is_null() {
        lineage.maker = Maker::ActorWithManagedFields;
        copy["metadata"]["managedFields"] = managed_fields;
        state.put("configmaps", copy);
    }
    oracle.lineages.insert(uid, lineage);
}

fn strip(state: &mut State, mut object: Value, marks: &[&str]) {
    state.note(format_args!(
        "the actor strips {marks:?} from {}",
        uid(&object)
    ));
    for mark in marks {
        object["metadata"].as_object_mut().unwrap().remove(*mark);
    }
    state.update("configmaps", object, "actor");
}

fn confirm(state: &mut State, mut primary: Value) {
    state.note(format_args!("the actor confirms {}", uid(&primary)));
    primary["metadata"]["annotations"] = json!({ADOPT: uid(&primary)});
    state.put("foos", primary);
}

/// Deletes each ConfigMap whose owner is not in its namespace.
pub(super) fn collect_garbage(state: &mut State) {
    let is_garbage = |object: &&Value| {
        let owner = controller(object);
        let is_owner = |primary: &Value| {
            owner["uid"] == uid(primary) && namespace(primary) == namespace(object)
        };
        !owner.is_null() && !state.all("foos").any(is_owner)
    };
    let garbage: Vec<String> = state
        .all("configmaps")
        .filter(is_garbage)
        .map(place_of)
        .collect();
    for place in garbage {
        state.delete("configmaps", &place);
    }
}
