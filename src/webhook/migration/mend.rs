//! Decides which patch an object needs next. Each decision rests on the object alone, so a migration
//! that is killed between two patches carries on from there.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::{Value, json};

use super::{
    MANAGER, Migration,
    field_sets::{add_all, translate},
};
use crate::{
    error::{Error, ErrorKind},
    object::{Kind, Version},
    webhook::conversion::{schema, unconverted},
};

/// The prefix of the uid by which a manager's claim on an ownerReference is parked.
const PARKED: &str = "lapstrake-migration/";

/// A merge patch that holds only at the resourceVersion that it was made from.
pub(super) struct Patch {
    /// The old version at which to send the patch, if it is not for the version that was read.
    pub(super) old_version: Option<Kind>,
    pub(super) subresource: Option<&'static str>,
    pub(super) body: Value,
}

pub(super) struct Mender<'a> {
    migration: &'a Migration,
    /// The `apiVersion` and the schema of each version in the installed CRD.
    installed: Vec<(String, Value)>,
    /// The `apiVersion` of each version that is served with a `status` subresource.
    served_with_status: Vec<String>,
    has_status: bool,
    /// Whether the schema of the target has defaults.
    has_defaults: bool,
    /// An object up to this resourceVersion may be stored at an old version.
    rewrites_until: Option<Version>,
}

impl<'a> Mender<'a> {
    pub(super) fn new(
        migration: &'a Migration,
        crd: &Crd,
        rewrites_until: Option<Version>,
    ) -> Self {
        let mut mender = Self {
            migration,
            installed: Vec::new(),
            served_with_status: Vec::new(),
            has_status: false,
            has_defaults: false,
            rewrites_until,
        };
        for version in &crd.spec.versions {
            let schema = schema::of(version);
            let subresources = version.subresources.as_ref();
            let has_status = subresources.is_some_and(|it| it.status.is_some());
            if version.name == migration.target().version() {
                mender.has_status = has_status;
                mender.has_defaults = schema.to_string().contains(r#""default":"#);
            }
            let api_version = format!("{}/{}", crd.spec.group, version.name);
            if version.served && has_status {
                mender.served_with_status.push(api_version.clone());
            }
            mender.installed.push((api_version, schema));
        }
        mender
    }

    /// Returns `false` if an object of `kind` with this `metadata` needs nothing.
    pub(super) fn may_need_work(&self, kind: &Kind, metadata: &Value) -> bool {
        let is_own = kind == self.migration.target();
        let has_own_work = || {
            self.may_be_stored_old(metadata)
                || unconverted(&metadata["annotations"]).is_some()
                || self.old_versions(metadata).next().is_some()
        };
        (is_own && has_own_work())
            || items(&metadata["ownerReferences"]).any(|owner| self.is_old_owner(owner))
            || items(&metadata["managedFields"]).any(is_left_by_us)
    }

    /// Returns the next patch for `object`, or `None` if it is done. Any write stores an object anew,
    /// so one that `is_written` needs no rewrite. Fails if its content would not survive.
    pub(super) fn next_patch(
        &self,
        kind: &Kind,
        object: &Value,
        is_written: bool,
    ) -> Result<Option<Patch>, Error> {
        let metadata = &object["metadata"];
        let patch = |mut changes: Value| {
            changes["resourceVersion"] = metadata["resourceVersion"].clone();
            Ok(Some(Patch {
                old_version: None,
                subresource: None,
                body: json!({"metadata": changes}),
            }))
        };
        if kind == self.migration.target() {
            if let Some(version) = unconverted(&metadata["annotations"]) {
                let cause = format!("not all of it could be converted from {version}");
                let error = Error::cannot(ErrorKind::Decode, "rewrite", "the object", cause);
                return Err(
                    error.remedy(format!("see the log for why, and correct it at {version}"))
                );
            }
            let needs_rewrite = !is_written && self.may_be_stored_old(metadata);
            let has_old_managers = self.old_versions(metadata).next().is_some();
            // Any write but the mending one erases `managedFields` that name a removed version.
            let is_safe = self
                .old_versions(metadata)
                .all(|it| self.schema(it).is_some());
            // The first write adds the new version's defaults. Through `status`, that is not counted
            // as a change of the spec. But `status` cannot change `managedFields`.
            if needs_rewrite
                && self.has_status
                && is_safe
                && (self.has_defaults || !has_old_managers)
            {
                return Ok(Some(self.rewrite_through_status(metadata)));
            }
            if has_old_managers {
                return patch(json!({"managedFields": self.translated(object)?}));
            }
            if needs_rewrite {
                return patch(json!({}));
            }
        }
        if items(&metadata["managedFields"]).any(is_left_by_us) {
            return patch(json!({"managedFields": unparked(metadata)}));
        }
        if items(&metadata["ownerReferences"]).any(|owner| self.is_old_owner(owner)) {
            return patch(self.with_new_owners(metadata));
        }
        Ok(None)
    }

    /// Returns the patch that stores an object anew, and changes nothing in it.
    ///
    /// The API server converts a written object to the version of each of its managers. If that fails,
    /// as it does when our webhook is killed, it erases `managedFields` and stores the object anyway.
    /// So the patch goes to the old managers' own version where it can. They then need no conversion,
    /// and without the webhook the object cannot be stored either.
    fn rewrite_through_status(&self, metadata: &Value) -> Patch {
        let versions = self.migration.conversion.versions();
        let old_version = versions.map(|it| &it.kind).find(|kind| {
            let is_this = |other: &str| other == kind.api_version();
            self.old_versions(metadata).any(is_this)
                && self.served_with_status.iter().any(|it| is_this(it))
        });
        let kind = old_version.unwrap_or(self.migration.target());
        Patch {
            old_version: old_version.cloned(),
            subresource: Some("status"),
            body: json!({
                "apiVersion": kind.api_version(),
                "metadata": {"resourceVersion": metadata["resourceVersion"]},
            }),
        }
    }

    fn may_be_stored_old(&self, metadata: &Value) -> bool {
        let version = Version::from(metadata["resourceVersion"].as_str().unwrap_or_default());
        let is_newer = |until: &Version| version > *until;
        !self.rewrites_until.as_ref().is_none_or(is_newer)
    }

    fn old_versions<'m>(&self, metadata: &'m Value) -> impl Iterator<Item = &'m str> {
        let entries = items(&metadata["managedFields"]);
        let versions = entries.filter_map(|entry| entry["apiVersion"].as_str());
        versions.filter(|version| self.migration.is_old(version))
    }

    fn is_old_owner(&self, owner: &Value) -> bool {
        let api_version = owner["apiVersion"].as_str().unwrap_or_default();
        owner["kind"] == self.migration.target().name() && self.migration.is_old(api_version)
    }

    fn schema(&self, api_version: &str) -> Option<&Value> {
        let installed = self.installed.iter().find(|(it, _)| it == api_version);
        installed.map(|(_, schema)| schema)
    }

    /// Returns the `managedFields` of `object`, with each old entry moved to the target version.
    fn translated(&self, object: &Value) -> Result<Value, Error> {
        let conversion = &self.migration.conversion;
        let target = self.migration.target().api_version();
        let schema = self.schema(target).unwrap_or(&Value::Null);
        let mut entries: Vec<Value> = Vec::new();
        for entry in items(&object["metadata"]["managedFields"]) {
            let mut entry = entry.clone();
            let version = entry["apiVersion"].as_str().unwrap_or_default();
            if self.migration.is_old(version) {
                let mut known = conversion.versions();
                if let Some(source) = known.find(|it| it.kind.api_version() == version) {
                    entry["fieldsV1"] = translate(conversion, object, &entry, source, schema)?;
                } else if self.schema(version).is_some_and(|other| other != schema) {
                    let cause = format!("the operator cannot convert {version}, which the CRD has");
                    let error = Error::cannot(ErrorKind::Config, "mend", "managedFields", cause);
                    return Err(error.remedy("apply this release's CRD"));
                }
                entry["apiVersion"] = target.into();
            }
            // The API server would keep only the last of two entries with one identity.
            let identity = ["manager", "operation", "subresource", "apiVersion"];
            let is_same = |other: &&mut Value| identity.iter().all(|it| other[it] == entry[it]);
            match entries.iter_mut().find(is_same) {
                Some(other) => add_all(&mut other["fieldsV1"], &entry["fieldsV1"]),
                None => entries.push(entry),
            }
        }
        Ok(entries.into())
    }

    /// Returns the metadata that moves the old ownerReferences to the target version.
    ///
    /// The API server gives a reference that changes to whoever changed it. So its managers' claims
    /// are parked under a uid that no reference has, and the next patch hands them back.
    fn with_new_owners(&self, metadata: &Value) -> Value {
        let mut owners: Vec<Value> = items(&metadata["ownerReferences"]).cloned().collect();
        let mut entries: Vec<Value> = items(&metadata["managedFields"]).cloned().collect();
        for owner in owners.iter_mut().filter(|owner| self.is_old_owner(owner)) {
            owner["apiVersion"] = self.migration.target().api_version().into();
            let uid = owner["uid"].as_str().unwrap_or_default();
            for claims in entries.iter_mut().filter_map(claims_on_owners) {
                if let Some(claim) = claims.remove(&label(uid)) {
                    claims.insert(label(&format!("{PARKED}{uid}")), claim);
                }
            }
        }
        json!({"ownerReferences": owners, "managedFields": entries})
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn label(uid: &str) -> String {
    format!("k:{}", json!({"uid": uid}))
}

fn claims_on_owners(entry: &mut Value) -> Option<&mut serde_json::Map<String, Value>> {
    let claims = entry.pointer_mut("/fieldsV1/f:metadata/f:ownerReferences")?;
    claims.as_object_mut()
}

/// Returns `true` if `entry` is the migration's own, or has a parked claim.
fn is_left_by_us(entry: &Value) -> bool {
    let claims = entry["fieldsV1"]["f:metadata"]["f:ownerReferences"].as_object();
    let mut labels = claims.into_iter().flat_map(|claims| claims.keys());
    entry["manager"] == MANAGER || labels.any(|label| label.contains(PARKED))
}

/// Returns the `managedFields` without the migration's own entries, and with parked claims restored.
fn unparked(metadata: &Value) -> Value {
    let mut entries: Vec<Value> = items(&metadata["managedFields"]).cloned().collect();
    entries.retain(|entry| entry["manager"] != MANAGER);
    for claims in entries.iter_mut().filter_map(claims_on_owners) {
        let parked = std::mem::take(claims).into_iter();
        claims.extend(parked.map(|(label, claim)| (label.replace(PARKED, ""), claim)));
    }
    if entries.is_empty() {
        // The API server takes an empty list to mean no change.
        entries.push(json!({}));
    }
    entries.into()
}
