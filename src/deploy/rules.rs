//! Merges RBAC permissions into the rules of Roles and ClusterRoles.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::stack::Right;

pub(super) const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// The rules of the Role in each namespace. The key `None` holds the rules of the ClusterRole.
pub(super) type RulesByNamespace = BTreeMap<Option<String>, Rules>;

/// The rules of one Role or ClusterRole. They are sorted, so that the generated YAML is stable.
#[derive(Default)]
pub(super) struct Rules {
    verbs: BTreeMap<Resource, BTreeSet<&'static str>>,
}

/// The objects that one RBAC rule applies to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Resource {
    pub(super) group: String,
    /// The plural name of the resource, with any subresource after a slash, as in `pods/eviction`.
    pub(super) plural: String,
    /// The rule's `resourceNames`. If this is empty, the rule applies to objects of any name.
    pub(super) names: BTreeSet<String>,
}

impl Rules {
    /// Adds the verbs of `right` to the rule for its resource. The namespaces of `right` are
    /// ignored, because the caller has already chosen the role.
    pub(super) fn add(&mut self, right: &Right) {
        // A permission with no verbs, or with an empty list of names, grants nothing. It must not
        // become a rule: RBAC refuses a rule with no verbs, and takes no names to mean every name.
        if right.verbs.is_empty() || right.names.as_ref().is_some_and(BTreeSet::is_empty) {
            return;
        }
        let plural = match right.subresource {
            Some(subresource) => format!("{}/{subresource}", right.kind.plural()),
            None => right.kind.plural().into(),
        };
        let resource = Resource {
            group: right.kind.group().into(),
            plural,
            names: right.names.clone().unwrap_or_default(),
        };
        self.verbs.entry(resource).or_default().extend(&right.verbs);
    }

    /// Adds one verb to the rule for `resource`.
    pub(super) fn add_verb(&mut self, resource: Resource, verb: &'static str) {
        self.verbs.entry(resource).or_default().insert(verb);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.verbs.is_empty()
    }

    /// Returns each rule as its resource and its verbs.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Resource, &BTreeSet<&'static str>)> {
        self.verbs.iter()
    }

    /// Returns `true` if the rule for exactly `resource` has `verb`.
    fn contains(&self, resource: &Resource, verb: &str) -> bool {
        self.verbs
            .get(resource)
            .is_some_and(|verbs| verbs.contains(verb))
    }

    /// Returns each rule as an RBAC `PolicyRule`.
    pub(super) fn to_json(&self) -> Vec<Value> {
        let mut rules = Vec::new();
        for (resource, verbs) in &self.verbs {
            let mut rule = json!({
                "apiGroups": [resource.group],
                "resources": [resource.plural],
                "verbs": verbs,
            });
            if !resource.names.is_empty() {
                rule["resourceNames"] = json!(resource.names);
            }
            rules.push(rule);
        }
        rules
    }
}

/// Returns `roles` without the verbs that a wider rule already grants, and without any rule or role
/// that is then empty.
pub(super) fn without_redundant(roles: &RulesByNamespace) -> RulesByNamespace {
    let mut needed = RulesByNamespace::new();
    for (namespace, rules) in roles {
        for (resource, verbs) in rules.iter() {
            for verb in verbs {
                if !is_granted_more_widely(roles, namespace, resource, verb) {
                    let rules = needed.entry(namespace.clone()).or_default();
                    rules.add_verb(resource.clone(), verb);
                }
            }
        }
    }
    needed
}

/// Returns `true` if `roles` grants `verb` by a rule that is wider than the rule for `resource` in
/// `namespace`. A wider rule applies in the whole cluster, or to objects of any name, or both.
fn is_granted_more_widely(
    roles: &RulesByNamespace,
    namespace: &Option<String>,
    resource: &Resource,
    verb: &str,
) -> bool {
    let has_rule = |namespace: &Option<String>, resource: &Resource| {
        roles
            .get(namespace)
            .is_some_and(|rules| rules.contains(resource, verb))
    };
    let whole_cluster = &None;
    if namespace.is_some() && has_rule(whole_cluster, resource) {
        return true;
    }
    if resource.names.is_empty() {
        return false;
    }
    let any_name = Resource {
        names: BTreeSet::new(),
        ..resource.clone()
    };
    has_rule(namespace, &any_name) || has_rule(whole_cluster, &any_name)
}
