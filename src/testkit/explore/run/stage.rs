//! One run's namespace, and the requests that the explorer itself makes there.

use std::{collections::BTreeSet, sync::Arc};

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::super::{
    recording::{Actor, Effect, Recording, Write},
    state::{Id, Objects},
};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Snapshot, Version},
    testkit::sandbox::create_namespace,
};

/// The field manager of the explorer's own writes.
const MANAGER: &str = "lapstrake-explorer";

pub(super) const JSON: &str = "application/json";

pub(super) struct Stage {
    pub(super) cluster: Cluster,
    pub(super) namespace: String,
    pub(super) recording: Arc<Mutex<Recording>>,
}

impl Stage {
    pub(super) async fn new(cluster: &Cluster) -> Result<Self, Error> {
        let namespace = create_namespace(cluster.client().clone()).await?;
        let recording = Recording {
            namespace: namespace.clone(),
            ..Recording::default()
        };
        Ok(Self {
            cluster: cluster.clone(),
            namespace,
            recording: Arc::new(Mutex::new(recording)),
        })
    }

    /// Returns the objects outside the run's namespace that have been written in this run.
    pub(super) fn written_elsewhere(&self) -> BTreeSet<Id> {
        let recording = self.recording.lock();
        let written = recording.writes().map(|(_, write)| &write.id);
        let elsewhere = written.filter(|id| id.key.namespace() != Some(&self.namespace));
        elsewhere.cloned().collect()
    }

    /// Returns `true` if the object is in the run's namespace, or was created in this run. Nothing
    /// else may be deleted, because it was there before or is another test's.
    pub(super) fn is_ours(&self, id: &Id) -> bool {
        let recording = self.recording.lock();
        let is_creation = |write: &Write| write.id == *id && write.effect == Effect::Created;
        id.key.namespace() == Some(&self.namespace)
            || recording.writes().any(|(_, write)| is_creation(write))
    }

    /// Lists the run's objects. Also returns the resourceVersion of the last list.
    pub(super) async fn list(&self) -> Result<(Objects, Version), Error> {
        let kinds = self.recording.lock().kinds.clone();
        let elsewhere = self.written_elsewhere();
        let mut objects = Objects::new();
        let mut version = Version::default();
        for kind in &kinds {
            let namespace = if elsewhere.iter().any(|id| id.is_of(kind)) {
                None
            } else if kind.is_namespaced() {
                Some(self.namespace.as_str())
            } else {
                continue;
            };
            let keep = |object: Snapshot| {
                let id = Id::of(&object);
                if id.key.namespace() == Some(&self.namespace) || elsewhere.contains(&id) {
                    objects.insert(id, object);
                }
            };
            let request = || Call::collection("list", kind, namespace);
            match self.cluster.list(kind, request, true, keep).await {
                Ok(listed_at) => version = listed_at,
                Err(error) if error.kind() == ErrorKind::UnknownKind => {}
                Err(error) => return Err(error),
            }
        }
        Ok((objects, version))
    }

    pub(super) async fn apply(
        &self,
        actor: Actor,
        kind: &Kind,
        key: &Key,
        object: &Value,
    ) -> Result<Write, Error> {
        let call = Call::object("apply", kind, key).param("force", "true");
        self.send(
            actor,
            ("apply", kind, key, ""),
            call.applying(object.to_string()),
        )
        .await
    }

    pub(super) async fn create(
        &self,
        actor: Actor,
        kind: &Kind,
        key: &Key,
        object: &Value,
    ) -> Result<Write, Error> {
        let call = Call::object("create", kind, key).sending(
            Method::POST,
            JSON,
            object.to_string().into(),
        );
        self.send(actor, ("create", kind, key, ""), call).await
    }

    /// Sends a merge patch, to the `status` subresource if the patch has nothing but a status.
    pub(super) async fn patch(
        &self,
        actor: Actor,
        kind: &Kind,
        key: &Key,
        patch: &Value,
    ) -> Result<Write, Error> {
        let is_status = patch
            .as_object()
            .is_some_and(|fields| fields.keys().eq(["status"]));
        let call = Call::object("patch", kind, key)
            .subresource(is_status.then_some("status"))
            .sending(
                Method::PATCH,
                "application/merge-patch+json",
                patch.to_string().into(),
            );
        let subresource = if is_status { "/status" } else { "" };
        self.send(actor, ("patch", kind, key, subresource), call)
            .await
    }

    pub(super) async fn delete(
        &self,
        actor: Actor,
        kind: &Kind,
        key: &Key,
    ) -> Result<Write, Error> {
        let options = json!({"propagationPolicy": "Background"}).to_string();
        let call = Call::object("delete", kind, key).sending(Method::DELETE, JSON, options.into());
        self.send(actor, ("delete", kind, key, ""), call).await
    }

    /// Deletes an object whatever its finalizers say.
    pub(super) async fn remove(&self, actor: Actor, object: &Snapshot) -> Result<(), Error> {
        let (kind, key) = (object.target().kind(), object.key());
        if self.delete(actor, kind, key).await?.effect != Effect::Gone {
            let patch = json!({"metadata": {"finalizers": null}});
            self.patch(actor, kind, key, &patch).await?;
        }
        Ok(())
    }

    /// Sends `call` and records it as the write that `verb`, `kind`, `key` and `subresource` name.
    pub(super) async fn send(
        &self,
        actor: Actor,
        (verb, kind, key, subresource): (&'static str, &Kind, &Key, &str),
        call: Call<'_>,
    ) -> Result<Write, Error> {
        let mut call = call.param("fieldManager", MANAGER);
        let reply = self.cluster.send(&mut call).await?;
        let code = if reply.created { 201 } else { 200 };
        // The `Status` with which a delete may be answered has no name.
        let object = Snapshot::parse(kind, &reply.text).ok();
        let object = object.filter(|object| !object.key().name().is_empty());
        let request = (verb, Id::new(kind, key.clone()), subresource);
        Ok(self.recording.lock().write(actor, request, code, object))
    }
}
