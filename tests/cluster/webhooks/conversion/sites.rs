//! A kind with two versions. Each number `N` gives it an API group of its own.

use std::borrow::Cow;

use kube::{
    Api, CustomResourceExt, Resource,
    api::{ApiResource, Patch, PatchParams},
    core::NamespaceResourceScope,
};
use lapstrake::webhook::Conversion;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::support::*;

pub(crate) mod old {
    use super::*;

    #[derive(kube::CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1alpha1", kind = "Site", namespaced)]
    #[kube(status = "Status")]
    pub(crate) struct Spec {
        pub(crate) host: String,
        pub(crate) replicas: Option<i32>,
        /// Only this version has it.
        pub(crate) legacy: Option<String>,
        #[serde(default)]
        pub(crate) aliases: Vec<String>,
        #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["label"]))]
        pub(crate) ports: Option<Vec<Port>>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(crate) struct Port {
        pub(crate) label: String,
        pub(crate) number: i32,
        pub(crate) note: Option<String>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(crate) struct Status {
        pub(crate) address: Option<String>,
        /// Only this version has it.
        pub(crate) phase: Option<String>,
    }
}

pub(crate) mod new {
    use super::*;

    #[derive(kube::CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1", kind = "Site", namespaced)]
    #[kube(status = "Status")]
    pub(crate) struct Spec {
        pub(crate) hostname: String,
        pub(crate) size: Option<i32>,
        /// Only this version has it.
        pub(crate) tls: Option<Tls>,
        #[serde(default)]
        pub(crate) names: Vec<String>,
        #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["id"]))]
        pub(crate) endpoints: Option<Vec<Endpoint>>,
        /// Only this version has it, and the API server fills it in.
        #[schemars(extend("default" = "basic"))]
        pub(crate) tier: Option<String>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(crate) struct Tls {
        pub(crate) secret: Option<String>,
        pub(crate) strict: Option<bool>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(crate) struct Endpoint {
        pub(crate) id: String,
        pub(crate) port: i32,
        pub(crate) comment: Option<String>,
        /// Only this version has it.
        pub(crate) weight: Option<i32>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(crate) struct Status {
        pub(crate) url: Option<String>,
    }
}

/// The conversion panics on a site with this host.
pub(crate) const POISON: &str = "poison";

pub(crate) fn to_hub(site: old::Site) -> new::Site {
    let spec = site.spec;
    assert!(spec.host != POISON, "this host cannot be converted");
    let endpoint = |port: old::Port| new::Endpoint {
        id: port.label,
        port: port.number,
        comment: port.note,
        weight: None,
    };
    let spec = new::Spec {
        hostname: spec.host,
        size: spec.replicas,
        tls: None,
        names: spec.aliases,
        endpoints: spec
            .ports
            .map(|ports| ports.into_iter().map(endpoint).collect()),
        tier: None,
    };
    new::Site {
        status: site.status.map(|status| new::Status {
            url: status.address,
        }),
        ..new::Site::new("ignored", spec)
    }
}

pub(crate) fn from_hub(site: new::Site) -> old::Site {
    let spec = site.spec;
    let port = |endpoint: new::Endpoint| old::Port {
        label: endpoint.id,
        number: endpoint.port,
        note: endpoint.comment,
    };
    let spec = old::Spec {
        host: spec.hostname,
        replicas: spec.size,
        legacy: None,
        aliases: spec.names,
        ports: spec
            .endpoints
            .map(|all| all.into_iter().map(port).collect()),
    };
    let status = |status: new::Status| old::Status {
        address: status.url,
        phase: None,
    };
    old::Site {
        status: site.status.map(status),
        ..old::Site::new("ignored", spec)
    }
}

/// The kind `K` in the API group number `N`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct In<K, const N: usize>(pub(crate) K);

pub(crate) type Old<const N: usize> = In<old::Site, N>;
pub(crate) type New<const N: usize> = In<new::Site, N>;

impl<K: Resource<DynamicType = ()>, const N: usize> Resource for In<K, N> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Site".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        format!("g{N}.sites.example.com").into()
    }

    fn version(dynamic: &()) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural((): &()) -> Cow<'_, str> {
        "sites".into()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

pub(crate) const OLD: &str = "v1alpha1";
pub(crate) const NEW: &str = "v1";

pub(crate) fn versions<const N: usize>() -> Conversion<New<N>> {
    Conversion::new().version(
        |site: Old<N>| In(to_hub(site.0)),
        |site: New<N>| In(from_hub(site.0)),
    )
}

/// The sites of one group in one test's namespace, as the administrator sees them.
#[derive(Clone)]
pub(crate) struct Sites {
    pub(crate) world: &'static World,
    pub(crate) group: String,
}

impl Sites {
    pub(crate) async fn new(number: usize) -> Self {
        Self {
            world: World::new().await,
            group: format!("g{number}.sites.example.com"),
        }
    }

    pub(crate) fn crd(&self, version: &str) -> Crd {
        let mut crd = match version {
            OLD => old::Site::crd(),
            _ => new::Site::crd(),
        };
        crd.metadata.name = Some(format!("sites.{}", self.group));
        crd.spec.group = self.group.clone();
        crd
    }

    /// Gives `operator` both CRDs.
    pub(crate) fn ship(&self, operator: Operator) -> Operator {
        operator.crd(self.crd(OLD)).crd(self.crd(NEW))
    }

    pub(crate) fn api_version(&self, version: &str) -> String {
        format!("{}/{version}", self.group)
    }

    pub(crate) fn api(&self, version: &str) -> Api<DynamicObject> {
        let resource = ApiResource {
            group: self.group.clone(),
            version: version.into(),
            api_version: self.api_version(version),
            kind: "Site".into(),
            plural: "sites".into(),
        };
        Api::namespaced_with(self.world.admin(), self.world.namespace(), &resource)
    }

    /// Applies `fields` without force, through the `status` subresource if they are a status.
    pub(crate) async fn try_apply(
        &self,
        version: &str,
        manager: &str,
        name: &str,
        mut fields: Value,
    ) -> kube::Result<Value> {
        fields["apiVersion"] = self.api_version(version).into();
        fields["kind"] = "Site".into();
        fields["metadata"]["name"] = name.into();
        let (api, params) = (self.api(version), PatchParams::apply(manager));
        let applied = match fields.get("status") {
            Some(_) => api.patch_status(name, &params, &Patch::Apply(fields)).await,
            None => api.patch(name, &params, &Patch::Apply(fields)).await,
        };
        applied.map(|site| json!(site))
    }

    pub(crate) async fn apply(
        &self,
        version: &str,
        manager: &str,
        name: &str,
        spec: Value,
    ) -> Value {
        let applying = self.try_apply(version, manager, name, json!({"spec": spec}));
        applying.await.unwrap()
    }

    pub(crate) async fn merge(
        &self,
        version: &str,
        manager: &str,
        name: &str,
        patch: Value,
    ) -> Value {
        let params = PatchParams {
            field_manager: Some(manager.into()),
            ..PatchParams::default()
        };
        let patched = self
            .api(version)
            .patch(name, &params, &Patch::Merge(patch))
            .await;
        json!(patched.unwrap())
    }

    pub(crate) async fn get(&self, version: &str, name: &str) -> Value {
        json!(self.api(version).get(name).await.unwrap())
    }

    /// Waits until the API server can convert, which it needs to do to create a site at each version.
    pub(crate) async fn until_converting(&self) {
        let create = || async {
            for (version, spec) in [(OLD, json!({"host": "a"})), (NEW, json!({"hostname": "a"}))] {
                let fields = json!({"spec": spec});
                self.try_apply(version, "probe", "probe", fields).await?;
                self.api(version)
                    .delete("probe", &Default::default())
                    .await?;
            }
            Ok::<_, kube::Error>(())
        };
        eventually("the conversion", create).await.unwrap();
    }

    pub(crate) async fn installed(&self) -> Crd {
        let crds = Api::<Crd>::all(self.world.admin());
        crds.get(&format!("sites.{}", self.group)).await.unwrap()
    }

    pub(crate) async fn stored_versions(&self) -> Vec<String> {
        let status = self.installed().await.status.unwrap();
        status.stored_versions.unwrap()
    }
}
