use std::{
    any::{Any, TypeId},
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use kube::core::ClusterResourceScope;

use super::{AnyObject, Cluster, Object};

/// A kind of object at one API version, with what it takes to address it. Cheap to clone.
///
/// ```
/// use lapstrake::{Kind, k8s_openapi::api::apps::v1::Deployment};
///
/// assert_eq!(Kind::of::<Deployment>(), Kind::new("apps/v1", "Deployment", "deployments"));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Kind(Arc<Names>);

/// Kinds are few, and part of many keys.
impl Hash for Kind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.plural.hash(state);
    }
}

#[derive(Clone, PartialEq, Eq)]
struct Names {
    api_version: Cow<'static, str>,
    name: Cow<'static, str>,
    plural: Cow<'static, str>,
    namespaced: bool,
    /// `None` is the controller's own.
    cluster: Option<Cluster>,
}

impl Kind {
    /// The kind of a Rust type.
    pub fn of<K: Object>() -> Self {
        Self::describe::<K>(&())
    }

    /// A namespaced kind that has no Rust type.
    pub fn new(
        api_version: impl Into<String>,
        name: impl Into<String>,
        plural: impl Into<String>,
    ) -> Self {
        Self(Arc::new(Names {
            api_version: api_version.into().into(),
            name: name.into().into(),
            plural: plural.into().into(),
            namespaced: true,
            cluster: None,
        }))
    }

    /// Says that objects of this kind live in no namespace.
    #[must_use]
    pub fn cluster_scoped(mut self) -> Self {
        Arc::make_mut(&mut self.0).namespaced = false;
        self
    }

    /// The same kind in another cluster. Objects there never count as the same as those here.
    #[must_use]
    pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
        Arc::make_mut(&mut self.0).cluster = Some(cluster.clone());
        self
    }

    /// The cluster, if it is not the controller's own.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.0.cluster.as_ref()
    }

    /// The kind of `K`, unless `K` is untyped.
    pub fn if_typed<K: AnyObject>() -> Option<Self> {
        let typed: &'static dyn Any = &();
        typed.downcast_ref().map(Self::describe::<K>)
    }

    fn describe<K: AnyObject>(dynamic: &'static K::DynamicType) -> Self {
        Self(Arc::new(Names {
            api_version: K::api_version(dynamic),
            name: K::kind(dynamic),
            plural: K::plural(dynamic),
            namespaced: TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>(),
            cluster: None,
        }))
    }

    /// As in an object's `apiVersion`: `apps/v1`, or `v1` for the core group.
    pub fn api_version(&self) -> &str {
        &self.0.api_version
    }

    /// The API group, which is empty for the core group.
    pub fn group(&self) -> &str {
        group_of(self.api_version())
    }

    /// As in an object's `kind`: `Deployment`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The name, as a metric's label takes it.
    pub(crate) fn label(&self) -> Cow<'static, str> {
        self.0.name.clone()
    }

    /// As in URLs and RBAC rules: `deployments`.
    pub fn plural(&self) -> &str {
        &self.0.plural
    }

    /// Whether its objects live in namespaces.
    pub fn is_namespaced(&self) -> bool {
        self.0.namespaced
    }

    /// Whether kube-apiserver itself serves it. The server passes such objects through Go types, which drop empty
    /// values and fill in defaults; it stores a custom resource much as it was sent.
    pub fn is_built_in(&self) -> bool {
        // Listed, because custom resources use `*.k8s.io` too (Gateway API, volume snapshots).
        const GROUPS: [&str; 14] = [
            "admissionregistration",
            "apiextensions",
            "apiregistration",
            "certificates",
            "coordination",
            "discovery",
            "events",
            "flowcontrol.apiserver",
            "networking",
            "node",
            "rbac.authorization",
            "resource",
            "scheduling",
            "storage",
        ];
        let group = self.group();
        !group.contains('.')
            || group
                .strip_suffix(".k8s.io")
                .is_some_and(|group| GROUPS.contains(&group))
    }

    /// Whether this is the kind called `name` in the group of `api_version`, at whatever version.
    pub(crate) fn is(&self, api_version: &str, name: &str) -> bool {
        self.name() == name && self.group() == group_of(api_version)
    }

    /// Whether errors about its objects must not quote their contents.
    pub(crate) fn is_secret(&self) -> bool {
        self.is("v1", "Secret")
    }
}

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.api_version())
    }
}
