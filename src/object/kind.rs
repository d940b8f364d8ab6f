//! Describes a kind of object well enough to build its URLs.

use std::{
    any::{Any, TypeId},
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use kube::core::ClusterResourceScope;

use super::{AnyObject, Cluster, Object};

/// A kind of object at one API version, with the plural and the scope that its URLs need. Cloning
/// is cheap.
///
/// ```
/// use lapstrake::{Kind, k8s_openapi::api::apps::v1::Deployment};
///
/// assert_eq!(
///     Kind::of::<Deployment>(),
///     Kind::new("apps/v1", "Deployment", "deployments")
/// );
/// ```
#[doc(alias("GroupVersionKind", "GVK", "ApiResource"))]
#[derive(Clone, PartialEq, Eq)]
pub struct Kind(Arc<Names>);

/// Hashes only the plural. Kinds are part of many map keys, so hashing must be fast, and a program
/// uses so few kinds that collisions are rare.
impl Hash for Kind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.plural.hash(state);
    }
}

/// The description that all clones of a [`Kind`] share.
#[derive(Clone, PartialEq, Eq)]
struct Names {
    api_version: Cow<'static, str>,
    name: Cow<'static, str>,
    plural: Cow<'static, str>,
    namespaced: bool,
    /// The cluster that holds the objects, or `None` for the controller's own cluster.
    cluster: Option<Cluster>,
}

impl Kind {
    /// Returns the kind of the Rust type `K`.
    pub fn of<K: Object>() -> Self {
        Self::describe::<K>(&())
    }

    /// Describes a namespaced kind that has no Rust type. For a cluster-scoped kind, call
    /// [`cluster_scoped`](Self::cluster_scoped) on the result.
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

    /// Marks the kind as cluster-scoped, which means that its objects have no namespace.
    #[must_use]
    pub fn cluster_scoped(mut self) -> Self {
        Arc::make_mut(&mut self.0).namespaced = false;
        self
    }

    /// Returns this kind as served by `cluster`. Objects in different clusters are always treated
    /// as different objects, even if their names match.
    #[must_use]
    pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
        Arc::make_mut(&mut self.0).cluster = Some(cluster.clone());
        self
    }

    /// Returns the cluster that [`in_cluster`](Self::in_cluster) set, or `None` for the
    /// controller's own cluster.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.0.cluster.as_ref()
    }

    /// Returns the kind of the Rust type `K`, or `None` if the type does not determine a kind, as
    /// with `DynamicObject`.
    pub fn if_typed<K: AnyObject>() -> Option<Self> {
        // A type determines its kind if its `DynamicType` is `()`, and the downcast tests that.
        let unit: &'static dyn Any = &();
        let dynamic_type = unit.downcast_ref::<K::DynamicType>()?;
        Some(Self::describe::<K>(dynamic_type))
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

    /// Returns the `apiVersion`, such as `apps/v1`, or `v1` for the core group.
    pub fn api_version(&self) -> &str {
        &self.0.api_version
    }

    /// Returns the API group, which is empty for the core group.
    pub fn group(&self) -> &str {
        group_of(self.api_version())
    }

    /// Returns the version without the group, such as `v1`.
    #[cfg(any(feature = "testkit", feature = "webhook"))]
    pub(crate) fn version(&self) -> &str {
        self.api_version().rsplit('/').next().unwrap_or_default()
    }

    /// Returns the name that appears in an object's `kind` field, such as `Deployment`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns the kind's name as the value of a metric label. For a typed kind, this does not
    /// allocate.
    pub(crate) fn label(&self) -> Cow<'static, str> {
        self.0.name.clone()
    }

    /// Returns the resource name that appears in URLs and RBAC rules, such as `deployments`.
    pub fn plural(&self) -> &str {
        &self.0.plural
    }

    /// Returns `true` if objects of this kind belong to a namespace.
    pub fn is_namespaced(&self) -> bool {
        self.0.namespaced
    }

    /// Returns `true` if the kind is built into kube-apiserver, judging by its API group.
    ///
    /// The server converts built-in objects to Go types, which drops empty values and fills in
    /// defaults. In contrast, it stores a custom resource much as it was sent.
    pub fn is_built_in(&self) -> bool {
        // The built-in groups that end in `.k8s.io`. The suffix alone proves nothing, because some
        // custom resources use it too, such as those of the Gateway API and of volume snapshots.
        const GROUPS: [&str; 18] = [
            "admissionregistration",
            "apiextensions",
            "apiregistration",
            "authentication",
            "authorization",
            "certificates",
            "coordination",
            "discovery",
            "events",
            "flowcontrol.apiserver",
            "internal.apiserver",
            "networking",
            "node",
            "rbac.authorization",
            "resource",
            "scheduling",
            "storage",
            "storagemigration",
        ];
        let group = self.group();
        !group.contains('.')
            || group
                .strip_suffix(".k8s.io")
                .is_some_and(|group| GROUPS.contains(&group))
    }

    /// Returns `true` if this kind is called `name` and is in the API group of `api_version`. The
    /// version within the group is ignored.
    pub(crate) fn is(&self, api_version: &str, name: &str) -> bool {
        self.name() == name && self.group() == group_of(api_version)
    }

    /// Returns `true` for Secrets, whose contents must never be quoted in an error.
    pub(crate) fn is_secret(&self) -> bool {
        self.is("v1", "Secret")
    }
}

/// Returns the API group in an `apiVersion`: `apps` for `apps/v1`, and an empty string for `v1`.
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
