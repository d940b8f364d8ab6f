//! The RBAC permissions that a controller or a layer declares.

use std::collections::BTreeSet;

use k8s_openapi::api::events::v1::Event;

use crate::{
    object::{AnyObject, Kind, Object},
    source::{Route, Source},
};

/// An RBAC permission that an operator needs: some verbs on one kind.
///
/// Declare it with [`Controller::uses`](crate::Controller::uses) or
/// [`Declaration::uses`](crate::Declaration::uses). The [manifests](crate::Operator::manifests)
/// then grant it, and [`Operator::check`](crate::Operator::check) asks the API server whether the
/// operator has it. By default it applies in the controller's namespaces.
///
/// ```
/// use lapstrake::{
///     Right,
///     k8s_openapi::api::core::v1::{Pod, Secret},
/// };
///
/// let evict = Right::of::<Pod>(&["create"]).subresource("eviction");
/// let licence = Right::of::<Secret>(&["get"])
///     .named(["licence"])
///     .in_own_namespace();
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "RBAC", alias = "permission", alias = "PolicyRule")]
#[must_use = "a right does nothing until a controller or a layer declares it"]
pub struct Right {
    pub(crate) kind: Kind,
    pub(crate) subresource: Option<&'static str>,
    pub(crate) verbs: Vec<&'static str>,
    /// The RBAC rule's `resourceNames`. `None` means every object of the kind.
    pub(crate) names: Option<BTreeSet<String>>,
    pub(crate) reach: RightScope,
    /// Whether the operator also works in a cluster that does not have the kind installed.
    pub(crate) optional: bool,
}

/// The namespaces in which an RBAC permission is needed. This is ignored for a cluster-scoped kind.
#[derive(Clone, Debug)]
pub(crate) enum RightScope {
    /// The namespaces that the controller watches.
    Watched,
    /// The namespaces with these names.
    Named(Vec<String>),
    /// Every namespace.
    All,
    /// The namespace that the operator runs in.
    Own,
    /// The namespaces in which Events about the primaries are created. Those are the controller's
    /// namespaces, or `default` if the primaries are cluster-scoped.
    Events,
}

impl Right {
    /// Returns the permission to use `verbs` on objects of type `K`.
    pub fn of<K: Object>(verbs: &[&'static str]) -> Self {
        Self::untyped(Kind::of::<K>(), verbs)
    }

    /// Returns the permission to use `verbs` on objects of a `kind` that has no Rust type.
    pub fn untyped(kind: Kind, verbs: &[&'static str]) -> Self {
        Self {
            kind,
            subresource: None,
            verbs: verbs.into(),
            names: None,
            reach: RightScope::Watched,
            optional: false,
        }
    }

    /// Returns the permission to use `verbs` on the kind that `source` watches, in the namespaces
    /// that it watches.
    ///
    /// If the source is [optional](Source::optional), the permission is [optional](Self::optional)
    /// too.
    pub fn over<K: AnyObject>(source: &Source<K>, verbs: &[&'static str]) -> Self {
        Self::for_route(&source.route, verbs)
    }

    /// Returns the permission that [`Context::event`](crate::Context::event) needs, which is to
    /// create and patch Events in the `events.k8s.io` group.
    pub fn events() -> Self {
        Self {
            reach: RightScope::Events,
            ..Self::of::<Event>(&["create", "patch"])
        }
    }

    /// Returns the permission to use `verbs` on the kind that `route` watches, in the namespaces
    /// that it watches.
    pub(crate) fn for_route(route: &Route, verbs: &[&'static str]) -> Self {
        let reach = match &route.namespaces {
            None => RightScope::Watched,
            Some(namespaces) => {
                // A `None` in the list stands for every namespace, and makes `names` `None` too.
                let names: Option<Vec<String>> = namespaces.iter().cloned().collect();
                names.map_or(RightScope::All, RightScope::Named)
            }
        };
        Self {
            reach,
            optional: route.scope.recheck.is_some(),
            ..Self::untyped(route.scope.kind.clone(), verbs)
        }
    }

    /// Applies the permission to a subresource, such as `status`, instead of the whole object.
    pub fn subresource(self, name: &'static str) -> Self {
        Self {
            subresource: Some(name),
            ..self
        }
    }

    /// Limits the permission to the objects with these names.
    ///
    /// Kubernetes RBAC cannot limit a `create` by name.
    #[doc(alias = "resourceNames")]
    pub fn named(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            names: Some(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Applies the permission in these namespaces instead of the controller's.
    pub fn in_namespaces(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            reach: RightScope::Named(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Applies the permission in every namespace, even if the controller watches only some.
    pub fn in_all_namespaces(self) -> Self {
        Self {
            reach: RightScope::All,
            ..self
        }
    }

    /// Applies the permission in the namespace that the operator runs in, instead of the
    /// controller's namespaces. The operator's namespace is the default namespace of its client.
    pub fn in_own_namespace(self) -> Self {
        Self {
            reach: RightScope::Own,
            ..self
        }
    }

    /// Declares that the operator also works in a cluster that does not have the kind installed.
    pub fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }
}
