//! Asks a cluster whether it has the kinds, and gives the rights, that an operator needs.

use std::{collections::BTreeMap, fmt};

use futures::future::try_join_all;

use super::needs::{Needs, Resource, Rules};
use crate::{
    api::Access,
    error::{Error, ErrorKind},
    object::{Cluster, Kind},
    operator::Operator,
};

/// What [`Operator::check`] found. It displays as what is missing, and how to add it.
pub struct Check {
    /// Each with whether the operator brings its CRD.
    missing_kinds: Vec<(Kind, bool)>,
    optional_kinds: Vec<Kind>,
    missing_rights: BTreeMap<Option<String>, Rules>,
}

impl Operator {
    /// Asks the cluster which of the kinds and rights that it needs, with its present settings, its client lacks.
    /// Asking takes no rights.
    pub async fn check(&self) -> Result<Check, Error> {
        self.settings.check()?;
        let (cluster, needs) = (
            Cluster::new("", self.client.clone()),
            Needs::of(self, &self.settings, None)?,
        );
        let (mut missing_kinds, mut optional_kinds) = (Vec::new(), Vec::new());
        for (kind, is_optional) in needs.kinds() {
            match cluster
                .discover_afresh(kind.api_version(), kind.name())
                .await
            {
                Ok(_) => {}
                Err(error) if error.kind() != ErrorKind::UnknownKind => return Err(error),
                Err(_) if is_optional => optional_kinds.push(kind.clone()),
                Err(_) => missing_kinds.push((kind.clone(), self.crd_of(kind).is_some())),
            }
        }
        let mut missing_rights = BTreeMap::<_, Rules>::new();
        for (namespace, rules) in needs.rules(self.client.default_namespace()) {
            for (resource, verbs) in rules.0 {
                let asked = verbs
                    .iter()
                    .map(|verb| is_allowed(&cluster, verb, &resource, namespace.as_deref()));
                let answers = try_join_all(asked).await?;
                for (verb, _) in verbs
                    .into_iter()
                    .zip(answers)
                    .filter(|(_, is_allowed)| !is_allowed)
                {
                    missing_rights
                        .entry(namespace.clone())
                        .or_default()
                        .0
                        .entry(resource.clone())
                        .or_default()
                        .insert(verb);
                }
            }
        }
        Ok(Check {
            missing_kinds,
            optional_kinds,
            missing_rights,
        })
    }
}

async fn is_allowed(
    cluster: &Cluster,
    verb: &str,
    resource: &Resource,
    namespace: Option<&str>,
) -> Result<bool, Error> {
    let names = resource
        .names
        .iter()
        .map(|name| Some(name.as_str()))
        .chain(resource.names.is_empty().then_some(None));
    let ask = |name| async move {
        Access {
            verb,
            group: &resource.group,
            resource: &resource.plural,
            namespace,
            name,
        }
        .is_allowed(cluster)
        .await
    };
    Ok(try_join_all(names.map(ask))
        .await?
        .into_iter()
        .all(|is_allowed| is_allowed))
}

impl Check {
    /// Itself as an error if anything is missing, optional kinds aside.
    pub fn into_result(self) -> Result<Self, Error> {
        if self.passes() {
            Ok(self)
        } else {
            Err(Error::new(ErrorKind::Config, self.to_string()))
        }
    }

    pub(super) fn passes(&self) -> bool {
        self.missing_kinds.is_empty() && self.missing_rights.is_empty()
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kind in &self.optional_kinds {
            writeln!(f, "The optional kind {kind:?} is not installed.")?;
        }
        for (kind, is_ours) in &self.missing_kinds {
            let remedy = match kind {
                _ if *is_ours => "apply what this program's `crds` prints",
                _ if kind.is_built_in() => {
                    "this version of Kubernetes does not serve it, or has it turned off"
                }
                _ => "install the operator or the CRD that defines it",
            };
            writeln!(f, "The kind {kind:?} is missing: {remedy}.")?;
        }
        for (namespace, rules) in &self.missing_rights {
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
            rules
                .to_json()
                .as_array()
                .into_iter()
                .flatten()
                .try_for_each(|rule| writeln!(f, "  - {rule}"))?;
        }
        f.write_str(match self {
            _ if self.passes() => "Nothing is missing.",
            _ if self.missing_rights.is_empty() => "The operator would not work.",
            _ => "The operator would not work. This program's `manifests` prints all its roles, with their bindings.",
        })
    }
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
