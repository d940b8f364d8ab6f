//! Asks a cluster whether it has the kinds and grants the RBAC permissions that an operator needs.

use std::{collections::BTreeSet, fmt};

use futures::future::try_join_all;

use super::{
    needs::{NeededKind, Needs},
    rules::{RBAC_GROUP, Resource, Rules, RulesByNamespace},
};
use crate::{
    api::Access,
    error::{Error, ErrorKind},
    object::{Cluster, Kind},
    operator::Operator,
};

/// The kinds and RBAC permissions that [`Operator::check`] found to be missing from a cluster.
///
/// Its `Display` output lists everything that is missing, and says how to add it.
pub struct Check {
    /// The kinds that the operator requires and the cluster does not serve.
    missing_kinds: Vec<MissingKind>,
    /// The kinds that the cluster does not serve, and that the operator can do without.
    missing_optional_kinds: Vec<Kind>,
    missing_rules: RulesByNamespace,
    /// The operator's writes of roles and bindings that RBAC limits to the operator's own rights.
    limited_grants: BTreeSet<LimitedGrant>,
}

/// A resource of RBAC's that an operator writes, and the verb that it lacks to write anything there.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LimitedGrant {
    written: String,
    verb: &'static str,
    /// The type of the roles on which `verb` is needed.
    role: &'static str,
}

/// A kind that an operator requires and the cluster does not serve.
struct MissingKind {
    kind: Kind,
    /// Whether the operator itself ships the CRD of the kind.
    has_own_crd: bool,
}

impl Operator {
    /// Asks the cluster whether it serves every kind that the operator needs with its present
    /// settings, and whether the operator's client has every RBAC permission that it needs.
    ///
    /// The check uses only discovery and SelfSubjectAccessReviews, which every client may use.
    /// Before you install a new release over an old one, use [`check_upgrade`](Self::check_upgrade).
    ///
    /// # Errors
    ///
    /// A missing kind or permission is not an error here; [`Check::into_result`] makes it one.
    ///
    /// - [`ErrorKind::Config`] if a setting or the name of a namespace is invalid, or if a
    ///   controller was built with [`build_service`](crate::Controller::build_service), which hides
    ///   the needs of its layers.
    /// - [`ErrorKind::Forbidden`] if the API server refuses the client's credentials.
    /// - [`ErrorKind::Unreachable`] or [`ErrorKind::Api`] if a request fails in another way.
    #[doc(alias = "can-i", alias = "preflight")]
    pub async fn check(&self) -> Result<Check, Error> {
        self.settings.check()?;
        let cluster = Cluster::new("", self.client.clone());
        let needs = Needs::of(self, &self.settings, None, self.client.default_namespace())?;

        let mut missing_kinds = Vec::new();
        let mut missing_optional_kinds = Vec::new();
        for NeededKind { kind, is_optional } in needs.kinds() {
            if is_served(&cluster, kind).await? {
                continue;
            }
            if is_optional {
                missing_optional_kinds.push(kind.clone());
            } else {
                missing_kinds.push(MissingKind {
                    kind: kind.clone(),
                    has_own_crd: self.crds_of(kind).next().is_some(),
                });
            }
        }

        let needed_rules = needs.rules(self.client.default_namespace());
        let missing_rules = find_missing_rules(&cluster, &needed_rules).await?;
        Ok(Check {
            missing_kinds,
            missing_optional_kinds,
            missing_rules,
            limited_grants: find_limited_grants(&cluster, &needed_rules).await?,
        })
    }
}

/// Asks discovery whether the cluster serves `kind`.
pub(super) async fn is_served(cluster: &Cluster, kind: &Kind) -> Result<bool, Error> {
    let discovery = cluster.discover_uncached(kind.api_version(), kind.name());
    match discovery.await {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::UnknownKind => Ok(false),
        Err(error) => Err(error),
    }
}

/// Returns the part of `needed` that the cluster does not grant to the client. The verbs of one
/// rule are asked about concurrently.
async fn find_missing_rules(
    cluster: &Cluster,
    needed: &RulesByNamespace,
) -> Result<RulesByNamespace, Error> {
    let mut missing = RulesByNamespace::new();
    for (namespace, rules) in needed {
        for (resource, verbs) in rules.iter() {
            let mut questions = Vec::new();
            for verb in verbs {
                questions.push(is_allowed(cluster, verb, resource, namespace.as_deref()));
            }
            let answers = try_join_all(questions).await?;
            for (verb, is_allowed) in verbs.iter().zip(answers) {
                if !is_allowed {
                    let rules = missing.entry(namespace.clone()).or_default();
                    rules.add_verb(resource.clone(), verb);
                }
            }
        }
    }
    Ok(missing)
}

/// Finds the roles and bindings that the operator may write only with rights that it has itself.
///
/// Which rights it puts in them is known only at run time, so this is a warning and no failure.
async fn find_limited_grants(
    cluster: &Cluster,
    needed: &RulesByNamespace,
) -> Result<BTreeSet<LimitedGrant>, Error> {
    // An operator that declares one of these verbs has thought of it, perhaps for certain names only.
    let all_verbs = needed.values().flat_map(Rules::iter);
    let declared: BTreeSet<&str> = all_verbs.flat_map(|(_, verbs)| verbs).copied().collect();

    let mut limited = BTreeSet::new();
    for (namespace, rules) in needed {
        for (resource, verbs) in rules.iter() {
            let (verb, role) = match resource.plural.as_str() {
                "roles" => ("escalate", "Role"),
                "clusterroles" => ("escalate", "ClusterRole"),
                "rolebindings" => ("bind", "Role"),
                "clusterrolebindings" => ("bind", "ClusterRole"),
                _ => continue,
            };
            let writes = ["create", "patch", "update"].map(|verb| verbs.contains(verb));
            if resource.group != RBAC_GROUP || !writes.contains(&true) || declared.contains(verb) {
                continue;
            }
            let roles = Resource {
                group: RBAC_GROUP.into(),
                plural: format!("{}s", role.to_lowercase()),
                names: BTreeSet::new(),
            };
            if !is_allowed(cluster, verb, &roles, namespace.as_deref()).await? {
                limited.insert(LimitedGrant {
                    written: resource.plural.clone(),
                    verb,
                    role,
                });
            }
        }
    }
    Ok(limited)
}

/// Asks whether the client may use `verb` on `resource` in `namespace`, or in the whole cluster if
/// that is `None`. If `resource` names objects, the verb must be allowed on each of them.
async fn is_allowed(
    cluster: &Cluster,
    verb: &str,
    resource: &Resource,
    namespace: Option<&str>,
) -> Result<bool, Error> {
    let access_to = |name| Access {
        verb,
        group: &resource.group,
        resource: &resource.plural,
        namespace,
        name,
    };
    let mut accesses = Vec::new();
    if resource.names.is_empty() {
        accesses.push(access_to(None));
    }
    for name in &resource.names {
        accesses.push(access_to(Some(name.as_str())));
    }
    let answers = try_join_all(accesses.iter().map(|access| access.is_allowed(cluster))).await?;
    Ok(answers.into_iter().all(|is_allowed| is_allowed))
}

impl Check {
    /// Returns this report if the operator has everything that it requires, and an error otherwise.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`], and the text of the report as the message, if an RBAC
    /// permission or a kind is missing. A missing optional kind is not an error.
    pub fn into_result(self) -> Result<Self, Error> {
        if self.is_ok() {
            Ok(self)
        } else {
            Err(Error::new(ErrorKind::Config, self.to_string()))
        }
    }

    /// Returns `true` if nothing is missing, apart from optional kinds.
    pub(super) fn is_ok(&self) -> bool {
        self.missing_kinds.is_empty() && self.missing_rules.is_empty()
    }
}

impl MissingKind {
    /// Tells the user how to get the kind.
    fn remedy(&self) -> &'static str {
        if self.has_own_crd {
            "apply what this program's `crds` prints"
        } else if self.kind.is_built_in() {
            "this version of Kubernetes does not serve it, or has it turned off"
        } else {
            "install the operator or the CRD that defines it"
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kind in &self.missing_optional_kinds {
            writeln!(f, "The optional kind {kind:?} is not installed.")?;
        }
        for LimitedGrant {
            written,
            verb,
            role,
        } in &self.limited_grants
        {
            writeln!(
                f,
                "The operator writes {written}, which can grant only rights that it has itself. \
                 Declare those with `Controller::uses`, or declare `Right::of::<{role}>(&[{verb:?}])`."
            )?;
        }
        for missing in &self.missing_kinds {
            let kind = &missing.kind;
            writeln!(f, "The kind {kind:?} is missing: {}.", missing.remedy())?;
        }
        for (namespace, rules) in &self.missing_rules {
            match namespace {
                Some(namespace) => writeln!(
                    f,
                    "Rights are missing in namespace {namespace}. Add these rules to a Role there:"
                )?,
                None => writeln!(
                    f,
                    "Rights are missing in the whole cluster. Add these rules to a ClusterRole:"
                )?,
            }
            for rule in rules.to_json() {
                writeln!(f, "  - {rule}")?;
            }
        }
        let verdict = if self.is_ok() {
            "Nothing is missing."
        } else if self.missing_rules.is_empty() {
            "The operator would not work."
        } else {
            "The operator would not work. This program's `manifests` prints all its roles, with \
             their bindings."
        };
        f.write_str(verdict)
    }
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
