//! Plays the steps of a scenario, and the faults that a person causes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    super::{
        fault::Owners,
        judge::is_finished_work,
        recording::{Actor, Effect, Write},
        scenario::{Action, NAMESPACE},
        state::{Id, Objects, json_of},
    },
    stage::Stage,
};
use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind, Snapshot},
    testkit::{
        failed, resolve_key,
        sandbox::{objects_in_yaml, text_at},
    },
};

/// The objects that the scenario has applied, as its steps so far want them.
#[derive(Default)]
pub(super) struct User {
    wanted: BTreeMap<Id, (Kind, Value)>,
}

impl User {
    pub(super) async fn play(&mut self, stage: &Stage, action: &Action) -> Result<(), Error> {
        let fill_in = |text: &str| text.replace(NAMESPACE, &stage.namespace);
        let id_of = |kind: &Kind, key: &Key| {
            let key = Key::new(
                key.namespace().map(fill_in).as_deref(),
                &fill_in(key.name()),
            );
            Id::new(kind, resolve_key(kind, &key, &stage.namespace))
        };
        match action {
            Action::Apply(yaml) => {
                for object in objects_in_yaml(&fill_in(yaml))? {
                    let (api_version, name) =
                        (text_at(&object, "/apiVersion")?, text_at(&object, "/kind")?);
                    let kind = stage.cluster.discover(api_version, name).await?;
                    let namespace = object["metadata"]["namespace"].as_str();
                    let id = id_of(
                        &kind,
                        &Key::new(namespace, text_at(&object, "/metadata/name")?),
                    );
                    self.wanted.insert(id.clone(), (kind, object));
                    self.apply(stage, Actor::User, &id).await?;
                }
            }
            Action::Patch(kind, key, patch) => {
                let patch = fill_in(&patch.to_string())
                    .parse()
                    .map_err(failed("read a patch"))?;
                self.patch(stage, kind, &id_of(kind, key), &patch).await?;
            }
            Action::Delete(kind, key) => {
                let id = id_of(kind, key);
                self.wanted.remove(&id);
                stage.delete(Actor::User, kind, &id.key).await?;
            }
            Action::DeletePrimaries => {
                self.delete_primaries(stage, Actor::User).await?;
            }
        }
        Ok(())
    }

    /// An object of the scenario's own is applied again with the patch in it. It then has one field
    /// manager, and is the same whichever steps have led to it.
    async fn patch(
        &mut self,
        stage: &Stage,
        kind: &Kind,
        id: &Id,
        patch: &Value,
    ) -> Result<(), Error> {
        if let Some((_, object)) = self.wanted.get_mut(id)
            && patch.get("status").is_none()
        {
            json_patch::merge(object, patch);
            self.apply(stage, Actor::User, id).await?;
            // An apply cannot remove a field that somebody else has set.
            if !patch.to_string().contains("null") {
                return Ok(());
            }
        }
        stage
            .patch(Actor::User, kind, &id.key, patch)
            .await
            .map(drop)
    }

    async fn apply(&self, stage: &Stage, actor: Actor, id: &Id) -> Result<(), Error> {
        let (kind, object) = &self.wanted[id];
        let write = stage.apply(actor, kind, &id.key, object).await?;
        if write.object.is_some_and(|object| object.is_terminating()) {
            let label = id.label(&stage.namespace);
            return Err(Error::new(
                ErrorKind::Testkit,
                format!("{label} is still being deleted"),
            ));
        }
        Ok(())
    }

    fn primaries(&self, stage: &Stage) -> Vec<&Id> {
        let recording = stage.recording.lock();
        self.wanted
            .keys()
            .filter(|id| recording.is_primary(id))
            .collect()
    }

    /// Deletes the scenario's primaries, and returns the last of those writes.
    pub(super) async fn delete_primaries(
        &self,
        stage: &Stage,
        actor: Actor,
    ) -> Result<Option<Write>, Error> {
        let mut last = None;
        for id in self.primaries(stage) {
            match stage.delete(actor, &self.wanted[id].0, &id.key).await {
                Ok(write) if write.effect == Effect::Terminating || last.is_none() => {
                    last = Some(write)
                }
                // An operator may delete its own primaries, for example when they expire.
                Err(error) if error.kind() != ErrorKind::Gone => return Err(error),
                _ => {}
            }
        }
        Ok(last)
    }

    pub(super) async fn create_primaries(&self, stage: &Stage) -> Result<(), Error> {
        for id in self.primaries(stage) {
            self.apply(stage, Actor::Fault, id).await?;
        }
        Ok(())
    }
}

/// Deletes `objects`, and creates them again as a backup tool would. Like Velero, it leaves out
/// finished Jobs, and puts back each object's `managedFields` afterwards.
pub(super) async fn restore(stage: &Stage, objects: &Objects, owners: Owners) -> Result<(), Error> {
    let mut backup = Vec::new();
    for (id, object) in objects {
        let is_container = id.is_core("namespaces") || id.plural == "customresourcedefinitions";
        if stage.is_ours(id) && !is_container {
            stage.remove(Actor::Fault, object).await?;
            if !object.is_terminating() && !is_finished_work(object) {
                backup.push(object);
            }
        }
    }
    for object in backup {
        let (kind, key) = (object.target().kind(), object.key());
        stage
            .create(Actor::Fault, kind, key, &as_backed_up(object, owners))
            .await?;
        let mut managers: Value = object.managed_fields_json().parse().unwrap_or_default();
        if let Value::Array(entries) = &mut managers {
            entries.retain(|entry| entry["subresource"].is_null());
        }
        let patch = json!({"metadata": {"managedFields": managers}});
        stage.patch(Actor::Fault, kind, key, &patch).await?;
    }
    Ok(())
}

fn as_backed_up(object: &Snapshot, owners: Owners) -> Value {
    let mut json = json_of(object);
    let mut dropped = vec![
        ("", "status"),
        ("/metadata", "uid"),
        ("/metadata", "resourceVersion"),
        ("/metadata", "generation"),
        ("/metadata", "creationTimestamp"),
    ];
    if owners == Owners::Dropped {
        dropped.push(("/metadata", "ownerReferences"));
    }
    let kind = object.target().kind();
    if kind.is("v1", "Service") && json["spec"]["clusterIP"] != "None" {
        dropped.extend([("/spec", "clusterIP"), ("/spec", "clusterIPs")]);
    }
    if kind.is("batch/v1", "Job") {
        let labels = "/spec/template/metadata/labels";
        dropped.push(("/spec", "selector"));
        dropped.extend([
            (labels, "controller-uid"),
            (labels, "batch.kubernetes.io/controller-uid"),
        ]);
    }
    for (section, field) in dropped {
        if let Some(Value::Object(fields)) = json.pointer_mut(section) {
            fields.remove(field);
        }
    }
    json
}
