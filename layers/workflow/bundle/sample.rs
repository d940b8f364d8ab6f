//! Derives a bundle's RBAC permissions from a sample of its YAML, without an API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::core::{ApiResource, GroupVersionKind};
use lapstrake::{Declaration, Kind, Object, Right};

use super::{
    super::{group_kind::GroupKind, spec::NodeSpec},
    manifest::{Manifest, Member},
    views::View,
};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// The built-in kinds whose objects have no namespace.
const CLUSTER_SCOPED: [&str; 30] = [
    "APIService",
    "CSIDriver",
    "CSINode",
    "CertificateSigningRequest",
    "ClusterRole",
    "ClusterRoleBinding",
    "ClusterTrustBundle",
    "CustomResourceDefinition",
    "DeviceClass",
    "DeviceTaintRule",
    "FlowSchema",
    "IPAddress",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "ResourceSlice",
    "RuntimeClass",
    "ServiceCIDR",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
    "VolumeAttachment",
    "VolumeAttributesClass",
];

/// What a bundle's samples say about the objects that it may write. Cloning is cheap.
#[derive(Clone, Default)]
pub(in super::super) struct Sample(Arc<Facts>);

#[derive(Clone, Default)]
struct Facts {
    kinds: BTreeMap<GroupKind, SampledKind>,
    /// The kinds whose plural and scope are known, from a CRD or from `of_kind`.
    exact: BTreeMap<GroupKind, Kind>,
    /// The kinds whose CRDs the bundle may have to delete.
    defined: BTreeSet<GroupKind>,
    /// The roles that the samples have, as their kind and name.
    roles: BTreeSet<(String, String)>,
    bindings: BTreeSet<Binding>,
}

#[derive(Clone)]
struct SampledKind {
    guess: Kind,
    /// Whether every object of the kind is retained, so that the bundle needs no `delete`.
    is_retained: bool,
}

/// A role that a RoleBinding or a ClusterRoleBinding refers to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Binding {
    is_cluster_wide: bool,
    /// The role's kind and name.
    role: (String, String),
}

impl Sample {
    /// Adds the objects in `text`. An error describes what is wrong with the text.
    pub(super) fn add_text(&mut self, text: &str) -> Result<(), String> {
        let manifest = Manifest::parse(text).map_err(|fault| format!("in its sample, {fault}"))?;
        let facts = Arc::make_mut(&mut self.0);
        for member in &manifest.members {
            facts.add_member(member);
        }
        for definition in manifest.definitions {
            let kind = GroupKind::of(&definition.kind);
            if !definition.is_retained {
                facts.defined.insert(kind.clone());
            }
            facts.exact.entry(kind).or_insert(definition.kind);
        }
        Ok(())
    }

    /// Adds a kind, or corrects the plural and the scope that were guessed for it.
    pub(in super::super) fn add_kind(&mut self, kind: &Kind) {
        let facts = Arc::make_mut(&mut self.0);
        facts.add_use(kind.clone(), false);
        facts.exact.insert(GroupKind::of(kind), kind.clone());
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.0.kinds.is_empty()
    }

    /// Returns `true` if the sample has some version of `kind`.
    pub(super) fn has(&self, kind: &Kind) -> bool {
        self.0.kinds.contains_key(&GroupKind::of(kind))
    }

    /// Returns `true` if the derived permissions are for the plural and the scope of `served`.
    pub(super) fn covers(&self, served: &Kind) -> bool {
        self.0.kind(&GroupKind::of(served)).is_some_and(|kind| {
            kind.plural() == served.plural() && kind.is_namespaced() == served.is_namespaced()
        })
    }

    /// Adds the RBAC permissions of the bundle `node` to `declaration`.
    pub(super) fn declare<K: Object>(
        &self,
        node: &NodeSpec<K>,
        declaration: Declaration,
    ) -> Declaration {
        let mut rights = Vec::new();
        let over = |kind: &Kind, verbs| {
            let source = View::new(node, kind, false).spec.source;
            source.map(|source| Right::over(&source, verbs))
        };
        let everywhere = |kind: &Kind| {
            let right = over(kind, &["list"]).filter(|_| !node.retain);
            right.map(|right| right.in_all_namespaces().optional())
        };
        for (name, sampled) in &self.0.kinds {
            let kind = self.0.exact.get(name).unwrap_or(&sampled.guess);
            rights.extend(View::new(node, kind, sampled.is_retained).spec.permission());
            match (kind.group(), kind.name()) {
                (RBAC_GROUP, "Role" | "ClusterRole") => rights.extend(over(kind, &["escalate"])),
                // A Namespace is deleted only once a list of each kind shows it to be empty.
                ("", "Namespace") if !sampled.is_retained => {
                    rights.extend(everywhere(&Kind::new("*/*", "*", "*")));
                }
                _ => {}
            }
        }
        let defined = self.0.defined.iter().filter_map(|it| self.0.exact.get(it));
        rights.extend(defined.filter_map(everywhere));
        for binding in &self.0.bindings {
            let (role_kind, role_name) = &binding.role;
            // The permission to bind a role is checked in the namespace of the binding.
            let mut kind = guess(&format!("{RBAC_GROUP}/v1"), role_kind);
            if binding.is_cluster_wide {
                kind = kind.cluster_scoped();
            }
            // The name of a role that the bundle renders may differ from one primary to the next.
            let is_rendered = self.0.roles.contains(&binding.role);
            rights.extend(over(&kind, &["bind"]).map(|right| match is_rendered {
                true => right,
                false => right.named([role_name]),
            }));
        }
        rights.into_iter().fold(declaration, Declaration::uses)
    }
}

impl Facts {
    fn kind(&self, name: &GroupKind) -> Option<&Kind> {
        let sampled = self.kinds.get(name)?;
        Some(self.exact.get(name).unwrap_or(&sampled.guess))
    }

    fn add_use(&mut self, guess: Kind, is_retained: bool) {
        let entry = self.kinds.entry(GroupKind::of(&guess));
        entry
            .or_insert(SampledKind { guess, is_retained })
            .is_retained &= is_retained;
    }

    fn add_member(&mut self, member: &Member) {
        let stated = &member.stated_kind;
        let name = stated.name();
        let mut kind = guess(stated.api_version(), name);
        let is_cluster_scoped = if stated.is_built_in() {
            CLUSTER_SCOPED.contains(&name)
        } else {
            name.starts_with("Cluster")
                && name != "Cluster"
                && member.stated_key.namespace().is_none()
        };
        if is_cluster_scoped {
            kind = kind.cluster_scoped();
        }
        self.add_use(kind, member.is_retained);

        match (stated.group(), name) {
            (RBAC_GROUP, "Role" | "ClusterRole") => {
                self.roles
                    .insert((name.into(), member.stated_key.name().into()));
            }
            (RBAC_GROUP, "RoleBinding" | "ClusterRoleBinding") => {
                self.bindings.extend(role_of(member).map(|role| Binding {
                    is_cluster_wide: is_cluster_scoped,
                    role,
                }));
            }
            _ => {}
        }
    }
}

/// Returns the kind and the name of the role that a binding refers to.
fn role_of(binding: &Member) -> Option<(String, String)> {
    let role = binding.decode().ok()?.data.get_mut("roleRef")?.take();
    Some((role["kind"].as_str()?.into(), role["name"].as_str()?.into()))
}

/// Describes a namespaced kind whose plural follows the rules of English.
fn guess(api_version: &str, name: &str) -> Kind {
    let plural = ApiResource::from_gvk(&GroupVersionKind::gvk("", "", name)).plural;
    Kind::new(api_version, name, plural)
}
