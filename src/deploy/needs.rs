//! Collects the kinds and RBAC permissions that an operator needs in the cluster where it runs.

use std::collections::BTreeMap;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};

use super::{
    install::USE_A_DNS_LABEL,
    rules::{RulesByNamespace, without_redundant},
};
use crate::{
    controller::Pipeline,
    error::{Error, ErrorKind},
    object::{Kind, Shard, is_dns_label, is_dns_subdomain},
    operator::{Operator, Settings},
    source::NamespaceChoice,
    stack::{Right, RightScope},
};

/// All the RBAC permissions that an operator needs, before they are merged into rules.
pub(super) struct Needs {
    needs: Vec<Need>,
}

/// One RBAC permission that an operator needs.
struct Need {
    right: Right,
    /// The namespaces that the controller which declared the permission watches. `None` means that
    /// the controller may watch any namespace, or that no controller declared the permission.
    watched: Option<Vec<String>>,
}

/// A kind that an operator reads or writes.
pub(super) struct NeededKind<'a> {
    pub(super) kind: &'a Kind,
    /// Whether the operator also works in a cluster that lacks the kind.
    pub(super) is_optional: bool,
}

impl Needs {
    /// Collects what `operator` needs in order to run with `settings` in `own_namespace`.
    ///
    /// If a number of `shards` is given, the result covers the Leases of all those shards, because
    /// the pods of a StatefulSet share one ServiceAccount.
    ///
    /// Fails with [`ErrorKind::Config`] if a controller's layers are hidden in a finished service,
    /// or if the name of a Lease or a namespace is invalid.
    pub(super) fn of(
        operator: &Operator,
        settings: &Settings,
        shards: Option<u16>,
        own_namespace: &str,
    ) -> Result<Self, Error> {
        let mut needs = Vec::new();
        for pipeline in operator.controllers() {
            needs.extend(controller_needs(operator, pipeline, settings)?);
        }
        let mut own_rights = Vec::new();
        if operator.controllers().is_empty() {
            own_rights.extend_from_slice(&operator.rights);
        }
        if settings.leader_elect || settings.balance {
            own_rights.extend(lease_rights(&operator.name, settings, shards)?);
        }
        #[cfg(feature = "webhook")]
        if operator.has_webhooks() {
            own_rights.extend(operator.certificate_plan(settings, own_namespace)?.rights());
        }
        #[cfg(feature = "webhook")]
        own_rights.extend(operator.migration_rights(settings));
        for right in own_rights {
            needs.push(Need {
                right,
                watched: None,
            });
        }
        for need in &needs {
            need.check_namespaces(own_namespace)?;
        }
        Ok(Self { needs })
    }

    /// Returns each RBAC permission as it was declared.
    pub(super) fn rights(&self) -> impl Iterator<Item = &Right> {
        self.needs.iter().map(|need| &need.right)
    }

    /// Returns the RBAC rules that the operator needs in each namespace and in the whole cluster,
    /// if it runs in `own_namespace`.
    pub(super) fn rules(&self, own_namespace: &str) -> RulesByNamespace {
        let mut roles = RulesByNamespace::new();
        for need in &self.needs {
            match need.namespaces(own_namespace) {
                Some(namespaces) => {
                    for namespace in namespaces {
                        roles.entry(Some(namespace)).or_default().add(&need.right);
                    }
                }
                None => roles.entry(None).or_default().add(&need.right),
            }
        }
        without_redundant(&roles)
    }

    /// Returns each kind that the operator uses, once, sorted by API version and name. A kind is
    /// optional only if every permission on it is optional.
    pub(super) fn kinds(&self) -> Vec<NeededKind<'_>> {
        let mut kinds = BTreeMap::new();
        // A permission on every resource names no kind.
        for right in self.rights().filter(|right| right.kind.plural() != "*") {
            let kind = &right.kind;
            let needed = kinds
                .entry((kind.api_version(), kind.name()))
                .or_insert(NeededKind {
                    kind,
                    is_optional: true,
                });
            if !right.optional {
                needed.is_optional = false;
            }
        }
        kinds.into_values().collect()
    }
}

impl Need {
    /// Returns the namespaces in which the permission must be granted, or `None` if it must be
    /// granted in the whole cluster.
    fn namespaces(&self, own_namespace: &str) -> Option<Vec<String>> {
        if !self.right.kind.is_namespaced() {
            return None;
        }
        match &self.right.reach {
            RightScope::Watched | RightScope::Events => self.watched.clone(),
            RightScope::Named(names) => Some(names.clone()),
            RightScope::All => None,
            RightScope::Own => Some(vec![own_namespace.into()]),
        }
    }

    /// Fails if the permission is for a namespace whose name Kubernetes would refuse.
    fn check_namespaces(&self, own_namespace: &str) -> Result<(), Error> {
        for name in self.namespaces(own_namespace).unwrap_or_default() {
            if !is_dns_label(&name) {
                return Err(Error::cannot(
                    ErrorKind::Config,
                    "grant a right in namespace",
                    format!("{name:?}"),
                    "none can have that name",
                )
                .remedy(USE_A_DNS_LABEL));
            }
        }
        Ok(())
    }
}

/// Returns the RBAC permissions that one controller needs in the cluster where the operator runs.
fn controller_needs(
    operator: &Operator,
    pipeline: &Pipeline,
    settings: &Settings,
) -> Result<Vec<Need>, Error> {
    let namespaces = match settings.named_namespaces() {
        Some(namespaces) => namespaces.choice(),
        None => pipeline.namespaces().choice(),
    };
    let mut rights = pipeline.rights()?;
    rights.extend_from_slice(&operator.rights);
    if let Some(right) = status_right(operator, pipeline) {
        rights.push(right);
    }
    if matches!(namespaces, NamespaceChoice::Labelled(_)) {
        rights.push(Right::of::<Namespace>(&["list", "watch"]));
    }
    let watched = match namespaces {
        // The program fills an empty set at run time, and may put any namespace in it.
        NamespaceChoice::Only(names) if names.is_empty() => None,
        NamespaceChoice::Only(names) => Some(Vec::from_iter(names)),
        NamespaceChoice::All | NamespaceChoice::Labelled(_) => None,
    };

    let mut needs = Vec::new();
    for mut right in rights {
        let is_in_another_cluster = right.kind.cluster().is_some();
        if is_in_another_cluster {
            continue;
        }
        // Events about cluster-scoped objects are published in the namespace `default`.
        if matches!(right.reach, RightScope::Events) && !pipeline.kind().is_namespaced() {
            right = right.in_namespaces(["default"]);
        }
        needs.push(Need {
            right,
            watched: watched.clone(),
        });
    }
    Ok(needs)
}

/// Returns the permission to patch the status of the controller's primaries, if the operator ships
/// their CRD and that CRD has a status subresource. An operator that defines a status is assumed to
/// write it.
fn status_right(operator: &Operator, pipeline: &Pipeline) -> Option<Right> {
    let crds = operator.crds_of(pipeline.kind());
    let has_status = crds.flat_map(|crd| &crd.spec.versions).any(|version| {
        let subresources = version.subresources.as_ref();
        subresources.is_some_and(|subresources| subresources.status.is_some())
    });
    if !has_status {
        return None;
    }
    Some(Right::untyped(pipeline.kind().clone(), &["patch"]).subresource("status"))
}

/// Returns the permissions that leader election needs. They cover the Lease of each of `shards`
/// shards if that is given, and otherwise the one Lease that `settings` lead to.
fn lease_rights(
    operator: &str,
    settings: &Settings,
    shards: Option<u16>,
) -> Result<[Right; 2], Error> {
    let shards: Vec<Option<Shard>> = match shards.map(u32::from) {
        Some(count) => (0..count)
            .map(|index| Some(Shard { index, count }))
            .collect(),
        None => vec![settings.shard],
    };
    let names: Vec<String> = shards
        .iter()
        .map(|shard| settings.lease_name(operator, *shard))
        .collect();
    if let Some(name) = names.iter().find(|name| !is_dns_subdomain(name)) {
        return Err(Error::cannot(
            ErrorKind::Config,
            "elect a leader on Lease",
            format!("{name:?}"),
            "no Lease can be called that",
        )
        .remedy("give a --lease-name of lower-case letters, digits and inner hyphens"));
    }

    // RBAC cannot limit `create` to a name. A shard also lists Leases, in order to find replicas
    // that run with a different number of shards.
    let is_sharded = shards.iter().all(Option::is_some);
    let on_any_lease = if settings.balance {
        // The number of replicas is not known, and so neither are the names of their Leases.
        Right::of::<Lease>(&["create", "list", "patch"])
    } else if is_sharded {
        Right::of::<Lease>(&["create", "list"])
    } else {
        Right::of::<Lease>(&["create"])
    };
    // Balanced replicas do not need these, but the leader that they replace in a rolling update does.
    let on_own_leases = Right::of::<Lease>(&["get", "update"]).named(names);
    let in_lease_namespace = |right: Right| match &settings.lease_namespace {
        Some(namespace) => right.in_namespaces([namespace]),
        None => right.in_own_namespace(),
    };
    Ok([on_any_lease, on_own_leases].map(in_lease_namespace))
}
