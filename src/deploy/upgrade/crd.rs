//! Compares a CRD that the operator ships with the installed one.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition as Crd, CustomResourceDefinitionVersion as CrdVersion,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Severity, UpgradeCheck, schema};
use crate::{
    api::{Call, Discovery},
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind},
};

/// An installed CRD, and the one that would replace it.
pub(super) struct CrdChange {
    pub(super) old: Crd,
    pub(super) new: Crd,
}

impl CrdChange {
    /// Reports how `new` differs from the installed CRD, and whether the API server would accept it.
    /// Returns `None` if no CRD of that name is installed, or if it cannot be read.
    pub(super) async fn examine(
        cluster: &Cluster,
        new: Crd,
        report: &mut UpgradeCheck,
    ) -> Option<Self> {
        let name = new.name_any();
        apply_as_dry_run(cluster, &new, report).await;
        match read(cluster, &name).await {
            Ok(Some(old)) => {
                let change = Self { old, new };
                change.compare(report);
                return Some(change);
            }
            Ok(None) => find_namesake(cluster, &new, report).await,
            Err(error) => report.could_not(format!("compare the CRD {name}"), &error),
        }
        None
    }

    pub(super) fn name(&self) -> String {
        self.new.name_any()
    }

    /// Returns the installed kind at `version`.
    pub(super) fn kind_at(&self, version: &str) -> Kind {
        let spec = &self.old.spec;
        let api_version = format!("{}/{version}", spec.group);
        let kind = Kind::new(api_version, &spec.names.kind, &spec.names.plural);
        if spec.scope == "Cluster" {
            kind.cluster_scoped()
        } else {
            kind
        }
    }

    /// Returns the version at which to read the live objects, or `None` if none is served. The
    /// storage version is preferred, because it needs the installed conversion webhook least.
    pub(super) fn readable_version(&self) -> Option<&str> {
        let served = self.old.spec.versions.iter().filter(|old| old.served);
        let best = served.max_by_key(|old| (version(&self.new, &old.name).is_some(), old.storage));
        best.map(|version| version.name.as_str())
    }

    /// Returns the installed versions that the new CRD does not have.
    pub(super) fn dropped(&self) -> Vec<&str> {
        let names = self.old.spec.versions.iter().map(|old| old.name.as_str());
        names
            .filter(|name| version(&self.new, name).is_none())
            .collect()
    }

    /// Returns the served versions that the new CRD keeps but does not serve.
    pub(super) fn unserved(&self) -> Vec<&str> {
        let served = self.old.spec.versions.iter().filter(|old| old.served);
        let names = served.map(|old| old.name.as_str());
        names
            .filter(|name| version(&self.new, name).is_some_and(|new| !new.served))
            .collect()
    }

    fn compare(&self, report: &mut UpgradeCheck) {
        let name = self.name();
        let mut say = |severity, text: String| report.add(severity, format!("{name}: {text}"));
        let (old, new) = (&self.old.spec, &self.new.spec);
        for (what, old, new) in [
            ("scope", &old.scope, &new.scope),
            ("kind", &old.names.kind, &new.names.kind),
        ] {
            if old != new {
                let text = format!(
                    "the {what} changes from {old} to {new}, which Kubernetes does not allow; keep \
                     it, or ship a CRD of another name"
                );
                say(Severity::Failure, text);
            }
        }
        let new_aliases = aliases(&self.new);
        for (what, alias) in aliases(&self.old) {
            if !new_aliases.contains(&(what, alias.clone())) {
                say(
                    Severity::Warning,
                    format!("the {what} `{alias}` is removed"),
                );
            }
        }

        let status = self.old.status.as_ref();
        let stored = status.and_then(|status| status.stored_versions.as_ref());
        for dropped in self.dropped() {
            if stored.into_iter().flatten().any(|name| name == dropped) {
                let text = format!(
                    "{dropped} cannot be dropped while `status.storedVersions` lists it; keep it in \
                     this release, and drop it once the stored objects have been migrated"
                );
                say(Severity::Failure, text);
            } else if version(&self.old, dropped).is_some_and(|old| old.served) {
                let text = format!("{dropped} is removed, so clients that use it will fail");
                say(Severity::Warning, text);
            }
        }
        for unserved in self.unserved() {
            let text = format!("{unserved} is no longer served, so clients that use it will fail");
            say(Severity::Warning, text);
        }

        for new in new.versions.iter().filter(|new| new.served || new.storage) {
            let Some(old) = version(&self.old, &new.name) else {
                continue;
            };
            let mut changes = schema::diff(&schema_of(old), &schema_of(new));
            let endpoints = compare_endpoints(old, new).into_iter();
            changes.extend(endpoints.map(|text| (Severity::Warning, text)));
            for (severity, text) in changes {
                report.add(severity, format!("{name} {}: {text}", new.name));
            }
        }
    }
}

pub(super) fn version<'a>(crd: &'a Crd, name: &str) -> Option<&'a CrdVersion> {
    crd.spec
        .versions
        .iter()
        .find(|version| version.name == name)
}

/// Returns the OpenAPI schema of `version` as JSON.
pub(super) fn schema_of(version: &CrdVersion) -> Value {
    let schema = version.schema.as_ref();
    json!(schema.and_then(|schema| schema.open_api_v3_schema.as_ref()))
}

/// Returns the other names by which clients can know the kind, with the API server's defaults.
fn aliases(crd: &Crd) -> Vec<(&'static str, String)> {
    let names = crd.spec.names.clone();
    let singular = names.singular.unwrap_or(names.kind.to_lowercase());
    let list_kind = names.list_kind.unwrap_or(format!("{}List", names.kind));
    let mut aliases = vec![("singular name", singular), ("list kind", list_kind)];
    for name in names.short_names.unwrap_or_default() {
        aliases.push(("short name", name));
    }
    for name in names.categories.unwrap_or_default() {
        aliases.push(("category", name));
    }
    aliases
}

/// Describes the changes to a version's subresources and field selectors that its clients notice.
fn compare_endpoints(old: &CrdVersion, new: &CrdVersion) -> Vec<String> {
    let mut changes = Vec::new();
    let before = old.subresources.clone().unwrap_or_default();
    let after = new.subresources.clone().unwrap_or_default();
    match (before.status.is_some(), after.status.is_some()) {
        (true, false) => changes.push("the status subresource is removed".into()),
        (false, true) if schema_of(old).pointer("/properties/status").is_some() => changes.push(
            "the status subresource is added, so writes to the object no longer change its status"
                .into(),
        ),
        _ => {}
    }
    match (before.scale, after.scale) {
        (Some(_), None) => changes.push("the scale subresource is removed".into()),
        (Some(before), Some(after)) if before != after => {
            changes.push("the scale subresource uses other fields".into());
        }
        _ => {}
    }
    for field in old.selectable_fields.iter().flatten() {
        if !new
            .selectable_fields
            .iter()
            .flatten()
            .any(|kept| kept == field)
        {
            let path = field.json_path.trim_start_matches('.');
            changes.push(format!(
                "`{path}` can no longer be used in a field selector"
            ));
        }
    }
    changes
}

async fn read(cluster: &Cluster, name: &str) -> Result<Option<Crd>, Error> {
    let found = cluster
        .get(&Kind::of::<Crd>(), &Key::new(None, name))
        .await?;
    found.map(|crd| crd.decode()).transpose()
}

/// Reports a CRD of another name that already serves the kind of `new`. The API server would store
/// `new`, but never serve it.
async fn find_namesake(cluster: &Cluster, new: &Crd, report: &mut UpgradeCheck) {
    let name = new.name_any();
    let spec = &new.spec;
    let kinds = match Discovery::new(cluster).kinds(&spec.group).await {
        Ok(kinds) => kinds,
        Err(error) => return report.could_not(format!("look for an earlier {name}"), &error),
    };
    for kind in kinds {
        if kind.name() == spec.names.kind && kind.plural() != spec.names.plural {
            let cause = format!(
                "{name}: {kind} is installed with the plural `{}`, so this CRD would not be \
                 served; keep that plural",
                kind.plural()
            );
            report.add(Severity::Failure, cause);
        }
    }
}

/// Reports whether the API server would accept `new`. Only it knows all the rules, such as what a
/// CEL rule may cost.
async fn apply_as_dry_run(cluster: &Cluster, new: &Crd, report: &mut UpgradeCheck) {
    let name = new.name_any();
    let kind = Kind::of::<Crd>();
    let key = Key::new(None, &name);
    let mut call = Call::object("apply", &kind, &key)
        .param("dryRun", "All")
        .param("fieldManager", "lapstrake-check")
        .param("force", "true")
        .applying(json!(new).to_string());
    let Err(error) = cluster.send(&mut call).await else {
        return;
    };
    match error.status() {
        Some(status) if error.kind() == ErrorKind::Forbidden => {
            let cause = format!(
                "{name}: whether the API server accepts the new CRD is not known, because a dry \
                 run is forbidden: {}",
                status.message
            );
            report.add(Severity::Unjudged, cause);
        }
        Some(status) if matches!(status.code, 400 | 413 | 422) => {
            let cause = format!(
                "{name}: the API server refuses the new CRD: {}",
                status.message
            );
            report.add(Severity::Failure, cause);
        }
        _ => report.could_not(format!("make a dry run of the CRD {name}"), &error),
    }
}
