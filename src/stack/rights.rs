//! What an operator needs to be allowed.

use std::collections::BTreeSet;

use k8s_openapi::api::events::v1::Event;

use crate::{
    object::{AnyObject, Kind, Object},
    source::{Route, Source},
};

/// Some RBAC verbs on a kind, for the [manifests](crate::Operator::manifests) to grant and the
/// [check](crate::Operator::check) to ask about. It holds in the controller's namespaces, unless told otherwise.
///
/// ```
/// use lapstrake::{Right, k8s_openapi::api::core::v1::{Pod, Secret}};
///
/// let evict = Right::of::<Pod>(&["create"]).subresource("eviction");
/// let licence = Right::of::<Secret>(&["get"]).named(["licence"]).in_own_namespace();
/// ```
#[derive(Clone, Debug)]
#[must_use = "a right does nothing until a controller or a layer declares it"]
pub struct Right {
    pub(crate) kind: Kind,
    pub(crate) subresource: Option<&'static str>,
    pub(crate) verbs: Vec<&'static str>,
    /// `None` for all.
    pub(crate) names: Option<BTreeSet<String>>,
    pub(crate) reach: Reach,
    /// Whether the cluster may lack the kind.
    pub(crate) optional: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Reach {
    /// The controller's namespaces.
    Watched,
    Named(Vec<String>),
    All,
    /// The namespace that the operator runs in.
    Own,
    /// Wherever Events about the primaries go.
    Events,
}

impl Right {
    /// `verbs` on objects of type `K`.
    pub fn of<K: Object>(verbs: &[&'static str]) -> Self {
        Self::untyped(Kind::of::<K>(), verbs)
    }

    /// The same for a kind that has no Rust type.
    pub fn untyped(kind: Kind, verbs: &[&'static str]) -> Self {
        Self {
            kind,
            subresource: None,
            verbs: verbs.into(),
            names: None,
            reach: Reach::Watched,
            optional: false,
        }
    }

    /// `verbs` on what `source` watches: in its namespaces, and on a kind that may be missing if it is optional.
    pub fn over<K: AnyObject>(source: &Source<K>, verbs: &[&'static str]) -> Self {
        Self::along(&source.route, verbs)
    }

    /// What [`Context::event`](crate::Context::event) takes.
    pub fn events() -> Self {
        Self {
            reach: Reach::Events,
            ..Self::of::<Event>(&["create", "patch"])
        }
    }

    pub(crate) fn along(route: &Route, verbs: &[&'static str]) -> Self {
        let reach = match route
            .namespaces
            .clone()
            .map(Option::<Vec<String>>::from_iter)
        {
            None => Reach::Watched,
            Some(names) => names.map_or(Reach::All, Reach::Named),
        };
        Self {
            reach,
            optional: route.scope.recheck.is_some(),
            ..Self::untyped(route.scope.kind.clone(), verbs)
        }
    }

    /// On a subresource, such as `status`, and not on the objects themselves.
    pub fn subresource(self, name: &'static str) -> Self {
        Self {
            subresource: Some(name),
            ..self
        }
    }

    /// Only on the objects with these names. RBAC cannot narrow a `create` so.
    pub fn named(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            names: Some(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// In these namespaces, whatever the controller's are.
    pub fn in_namespaces(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            reach: Reach::Named(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// In every namespace, whatever the controller's are.
    pub fn in_all_namespaces(self) -> Self {
        Self {
            reach: Reach::All,
            ..self
        }
    }

    /// In the namespace that the operator runs in, which is its client's default.
    pub fn in_own_namespace(self) -> Self {
        Self {
            reach: Reach::Own,
            ..self
        }
    }

    /// Says that the operator also works in a cluster that lacks the kind.
    pub fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }
}
