//! What a controller needs to be allowed, as RBAC rules.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::Kind;

/// Some verbs on a kind, or on one of its subresources.
#[derive(Clone, Debug)]
pub(crate) struct Right {
    pub(crate) kind: Kind,
    pub(crate) subresource: Option<&'static str>,
    pub(crate) verbs: Vec<&'static str>,
}

impl Right {
    /// With `get`, by which a write that meets a conflict finds out why.
    pub(crate) fn watching(kind: &Kind) -> Self {
        Self { kind: kind.clone(), subresource: None, verbs: vec!["get", "list", "watch"] }
    }
}

/// One rule for each resource, in order. Kinds of other clusters are left out.
pub(crate) fn rules(rights: impl Iterator<Item = Right>) -> Vec<PolicyRule> {
    let mut merged = BTreeMap::<(String, String), BTreeSet<&str>>::new();
    for Right { kind, subresource, verbs } in rights.filter(|right| right.kind.cluster().is_none()) {
        let resource = subresource.map_or_else(|| kind.plural().into(), |part| format!("{}/{part}", kind.plural()));
        merged.entry((kind.group().into(), resource)).or_default().extend(verbs);
    }
    let rule = |((group, resource), verbs): (_, BTreeSet<&str>)| PolicyRule {
        api_groups: Some(vec![group]),
        resources: Some(vec![resource]),
        verbs: verbs.into_iter().map(Into::into).collect(),
        ..PolicyRule::default()
    };
    merged.into_iter().map(rule).collect()
}
