//! Works out what the API server would make of a live object at each version of the new CRD.

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind},
};

use serde_json::Value;

use super::{
    CrdChange, Severity, UpgradeCheck, admitted_kinds,
    crd::{schema_of, version},
    schema::{Fault, Schema},
};
use crate::{
    error::{Error, ErrorKind, error_chain},
    object::{Cluster, Kind, Snapshot, Target},
    operator::Operator,
};

/// Converts an object to the given `apiVersion`.
type Convert<'a> = dyn Fn(Value, &str) -> Result<Value, Error> + Send + Sync + 'a;

/// A kind whose live objects are listed once, and the versions at which they are then tried.
pub(super) struct Versions<'a> {
    /// The kind, at the version at which it is listed.
    pub(super) source: Kind,
    /// The versions of the new CRD, starting with that of `source`. There are none if the operator
    /// does not ship the CRD.
    versions: Vec<Version>,
    convert: Box<Convert<'a>>,
}

struct Version {
    /// The names of the CRD and the version, with which each finding starts.
    title: String,
    kind: Kind,
    new: Schema,
    /// The installed schema of this version or, for a new version, that of the source.
    old: Schema,
    is_installed: bool,
    is_served_now: bool,
}

/// Returns the version in an `apiVersion`.
pub(super) fn version_of(api_version: &str) -> &str {
    api_version.rsplit('/').next().unwrap_or_default()
}

impl<'a> Versions<'a> {
    /// Describes a kind that the upgrade leaves as it is.
    pub(super) fn unchanged(kind: Kind) -> Self {
        Self {
            source: kind,
            versions: Vec::new(),
            convert: Box::new(relabel),
        }
    }

    /// Returns the lists that cover every version of the new CRD that is served or stored.
    pub(super) fn of(
        operator: &'a Operator,
        change: &CrdChange,
        report: &mut UpgradeCheck,
    ) -> Vec<Self> {
        let name = change.name();
        let Some(source) = change.readable_version() else {
            let cause = format!("{name}: no installed version is served, so no object can be read");
            report.add(Severity::Incomplete, cause);
            return Vec::new();
        };
        let judged = admitted_kinds(operator);
        let versions = change.new.spec.versions.iter();
        let used = versions.filter(|new| {
            // The API server converts to a webhook's version even if that is not served.
            let is_judged = judged.contains(&&change.kind_at(&new.name));
            new.served || new.storage || new.name == source || is_judged
        });
        let mut used: Vec<&str> = used.map(|new| new.name.as_str()).collect();
        used.sort_by_key(|name| *name != source);
        if let Some(convert) = conversion(operator, change) {
            return vec![Self::new(change, source, &used, convert)];
        }

        // Only the cluster can convert, and only to the versions that it already serves.
        let mut lists = Vec::new();
        for used in used {
            if version(&change.old, used).is_some_and(|old| old.served) {
                lists.push(Self::new(change, used, &[used], Box::new(relabel)));
            } else {
                let cause = format!(
                    "{name} {used}: no object could be tried, because the webhook that converts to \
                     this version is not part of this program"
                );
                report.add(Severity::Incomplete, cause);
            }
        }
        lists
    }

    fn new(change: &CrdChange, source: &str, names: &[&str], convert: Box<Convert<'a>>) -> Self {
        let mut versions = Vec::new();
        for name in names {
            let installed = version(&change.old, name);
            let old = installed.or(version(&change.old, source));
            let new = version(&change.new, name);
            versions.push(Version {
                title: format!("{} {name}", change.name()),
                kind: change.kind_at(name),
                new: Schema::new(new.map(schema_of).unwrap_or_default()),
                old: Schema::new(old.map(schema_of).unwrap_or_default()),
                is_installed: installed.is_some(),
                is_served_now: installed.is_some_and(|old| old.served),
            });
        }
        Self {
            source: change.kind_at(source),
            versions,
            convert,
        }
    }

    /// Returns `true` if the objects of this list can be given the form of `kind`.
    pub(super) fn covers(&self, kind: &Kind) -> bool {
        if self.versions.is_empty() {
            return self.source == *kind;
        }
        kind.cluster().is_none() && self.find(kind).is_some()
    }

    fn find(&self, kind: &Kind) -> Option<&Version> {
        self.versions.iter().find(|version| {
            version.kind.api_version() == kind.api_version() && version.kind.name() == kind.name()
        })
    }

    /// Reports what the new conversion and schemas find wrong with `object`, and the installed
    /// schemas do not. Returns the object as it would be read at each version that it converts to.
    pub(super) async fn try_object(
        &self,
        cluster: &Cluster,
        object: &Snapshot,
        report: &mut UpgradeCheck,
    ) -> Vec<Snapshot> {
        let target = object.target();
        let Some(first) = self.versions.first() else {
            return vec![object.clone()];
        };
        let live: Value = match object.decode() {
            Ok(live) => live,
            Err(error) => {
                let cause = format!("{}: some objects could not be read", first.title);
                report.add_object(Severity::Incomplete, cause, target, &error.to_string());
                return Vec::new();
            }
        };
        // The API server prunes and defaults a stored object before it converts it.
        let mut stored = live.clone();
        let mut views = Vec::new();
        for version in &self.versions {
            let mut converted = match self.convert(stored.clone(), &version.kind) {
                Ok(converted) => converted,
                Err(error) => {
                    let cause = format!(
                        "{}: some objects cannot be converted to this version, and one is enough \
                         to make its lists and watches fail",
                        version.title
                    );
                    report.add_object(Severity::Failure, cause, target, &error_chain(&error));
                    continue;
                }
            };
            let before = if version.is_installed {
                converted.clone()
            } else {
                live.clone()
            };
            let faults = version.new.admit(&mut converted, &version.old);
            for fault in version.new_among(faults, before, cluster, target).await {
                let cause = format!("{}: {}", version.title, fault.cause);
                report.add_object(fault.severity, cause, target, &fault.field);
            }
            match to_snapshot(&version.kind, &converted) {
                Ok(view) => views.push(view),
                Err(error) => {
                    let cause = format!("{}: some objects convert to nonsense", version.title);
                    report.add_object(Severity::Failure, cause, target, &error.to_string());
                }
            }
            if version.kind == self.source {
                stored = converted;
            }
        }
        views
    }

    /// Returns `object` as the API server would send it to a webhook for `kind`.
    #[cfg(feature = "webhook")]
    pub(super) fn view(&self, object: &Snapshot, kind: &Kind) -> Result<Snapshot, Error> {
        let is_ready = object.target().kind().api_version() == kind.api_version();
        let Some(version) = self.find(kind).filter(|_| !is_ready) else {
            return Ok(object.clone());
        };
        let mut converted = self.convert(object.decode()?, kind)?;
        version.new.admit(&mut converted, &version.old);
        to_snapshot(kind, &converted)
    }

    fn convert(&self, object: Value, kind: &Kind) -> Result<Value, Error> {
        if object["apiVersion"] == kind.api_version() {
            return Ok(object);
        }
        let convert = AssertUnwindSafe(|| (self.convert)(object, kind.api_version()));
        catch_unwind(convert).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
    }
}

impl Version {
    /// Returns those `faults` that the installed schema does not find in `before`, which is the object
    /// at `target` as the new conversion gives it.
    async fn new_among(
        &self,
        mut faults: Vec<Fault>,
        mut before: Value,
        cluster: &Cluster,
        target: &Target,
    ) -> Vec<Fault> {
        if faults.is_empty() {
            return faults;
        }
        // A fault that the new conversion brings in is new, even if the schema has not changed. Only
        // the installed conversion can tell, and if it cannot be asked, no fault is excused.
        let has_failure = faults
            .iter()
            .any(|fault| fault.severity == Severity::Failure);
        if has_failure && self.is_served_now && self.kind != *target.kind() {
            let installed = cluster.get(&self.kind, target.key()).await.ok().flatten();
            match installed.and_then(|object| object.decode().ok()) {
                Some(installed) => before = installed,
                None => return faults,
            }
        }
        let known = self.old.admit(&mut before, &self.old);
        let known: HashSet<Fault> = known.into_iter().collect();
        faults.retain(|fault| !known.contains(fault));
        faults
    }
}

fn to_snapshot(kind: &Kind, object: &Value) -> Result<Snapshot, Error> {
    Snapshot::parse(kind, &object.to_string())
        .map_err(|error| Error::cannot(ErrorKind::Decode, "decode", kind, error))
}

/// Returns the conversion of the new CRD, or `None` if another program carries it out.
#[cfg_attr(not(feature = "webhook"), expect(unused_variables))]
fn conversion<'a>(operator: &'a Operator, change: &CrdChange) -> Option<Box<Convert<'a>>> {
    let spec = &change.new.spec;
    #[cfg(feature = "webhook")]
    if let Some(own) = operator
        .webhooks
        .conversion_of(&spec.group, &spec.names.kind)
        && own.needs_webhook()
    {
        return Some(Box::new(|object, api_version| {
            own.convert(&object, api_version)
        }));
    }
    match &spec.conversion {
        Some(conversion) if conversion.strategy == "Webhook" => None,
        _ => Some(Box::new(relabel)),
    }
}

/// Converts as the strategy `None` does.
fn relabel(mut object: Value, api_version: &str) -> Result<Value, Error> {
    if let Value::Object(fields) = &mut object {
        fields.insert("apiVersion".into(), api_version.into());
    }
    Ok(object)
}
