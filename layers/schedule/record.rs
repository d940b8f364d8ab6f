//! Reads and writes the ConfigMap that holds the progress of one primary's tasks.
//!
//! The record belongs to one uid of the primary, which is in its name and in an annotation. It has
//! no finalizer, and the garbage collector deletes it with the primary.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ObjectMeta};
use lapstrake::{
    Context, Declaration, Error, ErrorKind, EventType, Kind, MANAGED_BY, Right, Snapshot, Source,
    write::Takeover,
};

use super::{
    super::own_events::{Mode, OwnEventsExt},
    machine::Progress,
    names,
};

const SOURCE_NAME: &str = "schedule records";

/// The annotations that hold the namespace and name, and the uid, of a record's primary.
const PRIMARY_ANNOTATION: &str = "lapstrake.dev/schedule-of";
const PRIMARY_UID_ANNOTATION: &str = "lapstrake.dev/schedule-of-uid";

/// The field of the ConfigMap that holds the [`Tasks`], as JSON.
const FIELD: &str = "tasks";

/// The progress of each task, by the task's name.
pub(super) type Tasks = BTreeMap<String, Progress>;

fn source() -> Source<ConfigMap> {
    Source::new().managed().by_annotation(PRIMARY_ANNOTATION)
}

/// Declares the RBAC permissions for records and, if the primary is namespaced, their watch.
pub(super) fn declare(declaration: Declaration, primary: &Kind) -> Declaration {
    // Our ownerReferences set `blockOwnerDeletion`. Clusters with the admission plugin
    // `OwnerReferencesPermissionEnforcement` allow that only with this RBAC permission.
    let block_deletion = Right::untyped(primary.clone(), &["update"]).subresource("finalizers");
    let declaration = declaration.uses(block_deletion).uses(Right::events());
    let records = Right::over(&source(), &["get", "list", "watch", "create", "patch"]);
    if primary.is_namespaced() {
        declaration.uses(records).watches(SOURCE_NAME, source())
    } else {
        declaration.uses(records.in_own_namespace())
    }
}

/// Returns the namespace of the primary's record. That of a cluster-scoped primary is in the
/// operator's own namespace.
fn namespace(cx: &Context) -> &str {
    let of_primary = cx.primary().key().namespace();
    of_primary.unwrap_or(cx.client().default_namespace())
}

/// A primary's record, as it was last read or written.
pub(super) struct Record<'a> {
    cx: &'a Context,
    stored: Option<Snapshot>,
    /// The stored tasks. It is empty if the record is missing or damaged.
    pub(super) tasks: Tasks,
    is_damaged: bool,
    /// Whether the record lacks its owner, or the label or annotation by which it is watched.
    has_lost_marks: bool,
}

impl<'a> Record<'a> {
    pub(super) async fn cached(cx: &'a Context) -> Result<Self, Error> {
        // A layer has no client until a reconcile begins, so `declare` cannot name this namespace.
        if cx.primary().key().namespace().is_none() {
            cx.add_source(SOURCE_NAME, source().in_namespaces([namespace(cx)]))?;
        }
        let get = cx.get::<ConfigMap>(names::record(cx));
        let get = get.in_namespace(namespace(cx)).cached_only();
        Self::new(cx, get.snapshot().await?)
    }

    pub(super) async fn from_server(cx: &'a Context) -> Result<Self, Error> {
        let get = cx.get::<ConfigMap>(names::record(cx));
        let get = get.in_namespace(namespace(cx)).from_server();
        Self::new(cx, get.snapshot().await?)
    }

    fn new(cx: &'a Context, stored: Option<Snapshot>) -> Result<Self, Error> {
        let mut tasks = Some(Tasks::new());
        let mut has_lost_marks = false;
        if let Some(stored) = &stored {
            let object: ConfigMap = stored.decode()?;
            // Some tools point a copy's ownerReference to the copied primary, so the reference
            // counts only if the annotation has been lost.
            let uid = object.annotations().get(PRIMARY_UID_ANNOTATION);
            if uid.map(String::as_str).or(stored.controller_uid()) != cx.primary().uid() {
                cx.wake_when_released(stored);
                let operation = "keep the schedule's record in ConfigMap";
                let cause = "it was not written for this primary";
                let error = Error::cannot(ErrorKind::Ownership, operation, stored.key(), cause);
                return Err(error.remedy("delete it"));
            }
            has_lost_marks = stored.controller_uid() != cx.primary().uid()
                || object.labels().get(MANAGED_BY).map(String::as_str) != Some(cx.field_manager())
                || uid.is_none()
                || object.annotations().get(PRIMARY_ANNOTATION)
                    != Some(&cx.primary().key().to_string());
            let text = object.data.as_ref().and_then(|data| data.get(FIELD));
            tasks = text.and_then(|text| serde_json::from_str(text).ok());
        }
        Ok(Self {
            cx,
            stored,
            has_lost_marks,
            is_damaged: tasks.is_none(),
            tasks: tasks.unwrap_or_default(),
        })
    }

    /// Returns the record's namespace and name.
    pub(super) fn key(&self) -> String {
        format!("{}/{}", namespace(self.cx), names::record(self.cx))
    }

    /// Returns `true` if the record holds `tasks`, and needs no repair.
    pub(super) fn holds(&self, tasks: &Tasks) -> bool {
        self.tasks == *tasks && !self.has_lost_marks
    }

    /// Stores `tasks`. The write fails if the record has changed since it was read, so two replicas
    /// that both believe that they lead cannot both record the start of a run.
    pub(super) async fn save(&mut self, tasks: &Tasks) -> Result<(), Error> {
        if self.holds(tasks) {
            return Ok(());
        }
        let is_new = self.stored.is_none();
        let apply = self.cx.apply(self.object(tasks)).take_over_if(move |_| {
            if is_new {
                Takeover::Refuse("it appeared while it was being created".into())
            } else {
                Takeover::Allow
            }
        });
        let written = apply.mode(Mode::MatchAndFilter).await?;
        if self.is_damaged {
            let key = self.key();
            let note = format!("ConfigMap {key} was damaged, so the schedules start afresh");
            self.cx.event(EventType::Warning, "ScheduleReset", note);
        }
        self.stored = written.snapshot().cloned();
        self.tasks = tasks.clone();
        self.is_damaged = false;
        self.has_lost_marks = false;
        Ok(())
    }

    fn object(&self, tasks: &Tasks) -> ConfigMap {
        let cx = self.cx;
        let uid = cx.primary().uid().unwrap_or_default();
        let annotations = [
            (PRIMARY_ANNOTATION.into(), cx.primary().key().to_string()),
            (PRIMARY_UID_ANNOTATION.into(), uid.into()),
        ];
        let version = self.stored.as_ref().map(Snapshot::version);
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(names::record(cx)),
                namespace: Some(namespace(cx).into()),
                resource_version: version.map(ToString::to_string),
                labels: Some([(MANAGED_BY.into(), cx.field_manager().into())].into()),
                annotations: Some(annotations.into()),
                ..ObjectMeta::default()
            },
            data: Some([(FIELD.into(), serde_json::json!(tasks).to_string())].into()),
            ..ConfigMap::default()
        }
    }
}
