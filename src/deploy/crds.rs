//! Merges the CRDs that were given to an operator, so that each kind has one CRD.
//!
//! kube derives a CRD for each version of a kind, and all of them have the same name. If they were
//! applied one after another, each would remove the version of the one before.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition as Crd, CustomResourceDefinitionVersion as CrdVersion,
};
use kube::{ResourceExt, core::Version};

use crate::{
    error::{Error, ErrorKind},
    operator::{Operator, Settings},
};

impl Operator {
    /// Returns the CRDs as the manifests have them, if the operator runs in `namespace` with
    /// `settings`. Fails with [`ErrorKind::Config`] if they cannot be merged, or do not match the
    /// operator's conversions.
    #[cfg_attr(not(feature = "webhook"), expect(unused_variables))]
    pub(crate) fn shipped_crds(
        &self,
        settings: &Settings,
        namespace: &str,
    ) -> Result<Vec<Crd>, Error> {
        cfg_select! {
            feature = "webhook" => merged(&self.crds_with_conversions(settings, namespace)?),
            _ => merged(&self.crds),
        }
    }
}

/// Returns one CRD for each name in `crds`, in the order in which the names first appear.
///
/// Fails with [`ErrorKind::Config`] if CRDs of one name contradict each other, or if they leave
/// open which version is stored.
fn merged(crds: &[Crd]) -> Result<Vec<Crd>, Error> {
    let mut merged: Vec<Crd> = Vec::new();
    for crd in crds {
        match merged.iter_mut().find(|kept| is_same_resource(kept, crd)) {
            Some(kept) => merge(kept, crd.clone())?,
            None => merged.push(crd.clone()),
        }
    }
    for crd in &mut merged {
        let is_merged = crds.iter().filter(|one| is_same_resource(one, crd)).count() > 1;
        if is_merged {
            choose_storage_version(crd)?;
        }
    }
    Ok(merged)
}

/// Returns `true` if the two CRDs could not both be served by one cluster.
fn is_same_resource(a: &Crd, b: &Crd) -> bool {
    let has_same_kind = a.spec.group == b.spec.group && a.spec.names.kind == b.spec.names.kind;
    a.metadata.name == b.metadata.name || has_same_kind
}

/// Adds the versions, names, labels and annotations of `other` to `crd`.
fn merge(crd: &mut Crd, other: Crd) -> Result<(), Error> {
    let name = crd.name_any();
    let disagree = |what: &str| {
        cannot_merge(&name, format!("they disagree on {what}")).remedy("make them agree")
    };
    let spec = &mut crd.spec;
    let names = other.spec.names;
    let agreements = [
        ("the kind", spec.names.kind == names.kind),
        ("the plural", spec.names.plural == names.plural),
        ("the scope", spec.scope == other.spec.scope),
        (
            "the singular",
            unite(&mut spec.names.singular, names.singular),
        ),
        (
            "the list kind",
            unite(&mut spec.names.list_kind, names.list_kind),
        ),
        (
            "the conversion",
            unite(&mut spec.conversion, other.spec.conversion),
        ),
        (
            "a label",
            unite_maps(&mut crd.metadata.labels, other.metadata.labels),
        ),
        (
            "an annotation",
            unite_maps(&mut crd.metadata.annotations, other.metadata.annotations),
        ),
    ];
    if let Some((what, _)) = agreements.iter().find(|(_, agrees)| !agrees) {
        return Err(disagree(what));
    }
    unite_lists(&mut spec.names.short_names, names.short_names);
    unite_lists(&mut spec.names.categories, names.categories);

    for version in other.spec.versions {
        match spec.versions.iter().find(|kept| kept.name == version.name) {
            Some(kept) if *kept == version => {}
            Some(_) => return Err(disagree(&format!("version {}", version.name))),
            None => spec.versions.push(version),
        }
    }
    Ok(())
}

/// Leaves exactly one version of `crd` with `storage: true`.
///
/// kube's derive marks every version as stored. If those versions have one schema, the choice loses
/// nothing, and the version that Kubernetes prefers is taken. Otherwise it decides which fields the
/// API server prunes, so it is left to the user.
fn choose_storage_version(crd: &mut Crd) -> Result<(), Error> {
    let name = crd.name_any();
    let versions = &mut crd.spec.versions;
    let stored: Vec<&CrdVersion> = versions.iter().filter(|version| version.storage).collect();
    let remedy = "set `storage` on exactly one version, or merge them with \
                  `kube::core::crd::merge_crds`";
    let Some(preferred) = stored
        .iter()
        .max_by_key(|version| Version::parse(&version.name).priority())
    else {
        return Err(cannot_merge(&name, "no version is stored".into()).remedy(remedy));
    };
    if stored
        .iter()
        .any(|other| !has_same_schema(other, preferred))
    {
        let names: Vec<&str> = stored.iter().map(|version| version.name.as_str()).collect();
        let cause = format!(
            "versions {} have different schemas, and each says that it is the stored one",
            names.join(" and ")
        );
        return Err(cannot_merge(&name, cause).remedy(remedy));
    }
    let preferred = preferred.name.clone();
    for version in versions {
        version.storage = version.name == preferred;
    }
    Ok(())
}

/// Compares two schemas without their top-level descriptions and titles, in which kube's derive
/// names the Rust type.
fn has_same_schema(a: &CrdVersion, b: &CrdVersion) -> bool {
    let schema = |version: &CrdVersion| {
        let mut schema = version.schema.clone()?.open_api_v3_schema?;
        schema.description = None;
        schema.title = None;
        Some(schema)
    };
    schema(a) == schema(b)
}

/// Sets `kept` to `other` if it is unset. Returns `false` if both are set and they differ.
fn unite<T: PartialEq>(kept: &mut Option<T>, other: Option<T>) -> bool {
    if kept.is_none() {
        *kept = other;
        return true;
    }
    other.is_none() || *kept == other
}

/// Adds the entries of `other` to `kept`. Returns `false` if they give one key different values.
fn unite_maps(
    kept: &mut Option<BTreeMap<String, String>>,
    other: Option<BTreeMap<String, String>>,
) -> bool {
    for (key, value) in other.unwrap_or_default() {
        let replaced = kept.get_or_insert_default().insert(key, value.clone());
        if replaced.is_some_and(|replaced| replaced != value) {
            return false;
        }
    }
    true
}

fn unite_lists(kept: &mut Option<Vec<String>>, other: Option<Vec<String>>) {
    for item in other.unwrap_or_default() {
        let kept = kept.get_or_insert_default();
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
}

fn cannot_merge(name: &str, cause: String) -> Error {
    Error::cannot(ErrorKind::Config, "merge the CRDs called", name, cause)
}
