use std::fmt;

use k8s_openapi::{
    api::core::v1::Namespace,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use serde_json::{Value, json};

use super::{ControlPlane, Traffic, eventually, failed, ready};
use crate::{
    api::{Call, client_for},
    deploy::Install,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Object, Snapshot, Target},
    operator::Operator,
};

/// The field manager of what the kit writes.
const MANAGER: &str = "testkit";
/// The name of an installed operator's account, and of its Deployment, which runs nothing.
const ACCOUNT: &str = "operator-under-test";

/// A namespace for one test, with a client for the operator and another for the test itself.
///
/// A method that takes an object's name also takes a [`Key`], for one in another namespace.
///
/// The namespace is not deleted afterwards: it goes with the control plane.
pub struct Sandbox {
    namespace: String,
    admin: Cluster,
    operator: Client,
    traffic: Traffic,
    config: kube::Config,
}

impl Sandbox {
    /// A new namespace on the [shared](ControlPlane::shared) control plane.
    pub async fn new() -> Result<Self, Error> {
        Self::on(ControlPlane::shared().await?).await
    }

    /// A new namespace on `plane`.
    pub async fn on(plane: &ControlPlane) -> Result<Self, Error> {
        let metadata = ObjectMeta {
            generate_name: Some("test-".into()),
            ..ObjectMeta::default()
        };
        let namespaces = Api::<Namespace>::all(plane.client().await?);
        let created = namespaces
            .create(
                &PostParams::default(),
                &Namespace {
                    metadata,
                    ..Namespace::default()
                },
            )
            .await;
        let namespace = created.map_err(failed("create a namespace"))?.name_any();
        let mut config = plane.config().await?;
        config.default_namespace.clone_from(&namespace);
        let traffic = Traffic::default();
        let operator = traffic.wrap(client_for(config.clone())?);
        Ok(Self {
            namespace,
            admin: Cluster::new("", client_for(config.clone())?),
            operator,
            traffic,
            config,
        })
    }

    /// The name of the namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The client for the operator under test. It goes through [`traffic`](Self::traffic).
    pub fn client(&self) -> Client {
        self.operator.clone()
    }

    /// The same with only the rights of the ServiceAccount `name` of this namespace, as [manifests](crate::Operator::manifests)
    /// make one.
    pub fn client_as(&self, name: &str) -> Result<Client, Error> {
        Ok(self.traffic.wrap(client_for(crate::api::impersonating(
            self.config.clone(),
            &self.namespace,
            name,
        ))?))
    }

    /// The operator's traffic.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// The client for the test's own requests, which are neither recorded nor held. Its default namespace is the
    /// sandbox's, so `Api::default_namespaced` works in it.
    pub fn admin(&self) -> Client {
        self.admin.client().clone()
    }

    /// Builds an operator, applies its manifests, and waits until their rights hold. It has no others, so a right that
    /// it fails to declare fails the test. Its own namespace is the sandbox's. It is not running yet.
    pub async fn install(
        &self,
        build: impl FnOnce(Client) -> crate::error::Result<Operator>,
    ) -> Result<Operator, Error> {
        let operator = build(self.client_as(ACCOUNT)?).map_err(failed("build the operator"))?;
        let install = Install {
            name: Some(ACCOUNT.into()),
            own_namespace: self.namespace.clone(),
            ..Install::new("unused")
        };
        self.apply_yaml(&operator.manifests(&install)?).await?;
        eventually("its rights", || async {
            operator.check().await?.into_result()
        })
        .await?;
        Ok(operator)
    }

    /// Deletes the object `name`, as `kubectl delete --wait=false` would.
    pub async fn delete<K: Object>(&self, name: impl Into<Key>) -> Result<(), Error> {
        let kind = Kind::of::<K>();
        let (key, options) = (
            self.key::<K>(name),
            json!({"propagationPolicy": "Background"}).to_string(),
        );
        let mut call = Call::object("delete", &kind, &key).sending(
            http::Method::DELETE,
            "application/json",
            options.into(),
        );
        self.admin.send(&mut call).await.map(drop)
    }

    /// Installs a CRD, as `K::crd()` makes it, and waits until its kind is served.
    pub async fn install_crd(&self, crd: &CustomResourceDefinition) -> Result<(), Error> {
        self.apply(&json!(crd)).await.map(drop)
    }

    /// Applies every document of a YAML text, in order, and says which objects they were.
    ///
    /// An object with no namespace goes in the sandbox's. A `List` stands for its items. Nothing is applied unless
    /// the whole text parses.
    pub async fn apply_yaml(&self, yaml: &str) -> Result<Vec<Target>, Error> {
        // No snippet in errors: the text may hold a Secret.
        let options = serde_saphyr::options! { with_snippet: false };
        let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(yaml, options)
            .map_err(failed("read the YAML"))?;
        let mut applied = Vec::new();
        for document in documents.iter().filter(|document| !document.is_null()) {
            let items = document["items"]
                .as_array()
                .filter(|_| document["kind"] == "List");
            for object in items.map_or(std::slice::from_ref(document), Vec::as_slice) {
                applied.push(self.apply(object).await?.target().clone());
            }
        }
        Ok(applied)
    }

    /// Applies one object, given as JSON, by force. After a CRD it waits until the kind is served.
    pub async fn apply(&self, object: &Value) -> Result<Snapshot, Error> {
        let field = |path: &str| {
            object.pointer(path).and_then(Value::as_str).ok_or_else(|| {
                Error::new(
                    ErrorKind::Testkit,
                    format!("cannot apply a document that has no text at `{path}`"),
                )
            })
        };
        let kind = self
            .admin
            .discover(field("/apiVersion")?, field("/kind")?)
            .await?;
        let namespace = kind
            .is_namespaced()
            .then(|| field("/metadata/namespace").unwrap_or(&self.namespace));
        let key = Key::new(namespace, field("/metadata/name")?);
        let mut object = object.clone();
        // What `kubectl get -o yaml` adds, and an apply to another cluster would be refused for.
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.retain(|name, _| {
                !matches!(name.as_str(), "managedFields" | "resourceVersion" | "uid")
            });
        }
        let call = Call::object("apply", &kind, &key)
            .param("force", "true")
            .applying(object.to_string());
        let applied = self.write(call, &kind).await?;
        if kind == Kind::of::<CustomResourceDefinition>() {
            self.until_served(&applied.decode()?).await?;
        }
        Ok(applied)
    }

    async fn until_served(&self, crd: &CustomResourceDefinition) -> Result<(), Error> {
        for version in crd.spec.versions.iter().filter(|version| version.served) {
            let api_version = format!("{}/{}", crd.spec.group, version.name);
            let served = || async {
                let kind = self
                    .admin
                    .discover(&api_version, &crd.spec.names.kind)
                    .await?;
                self.admin
                    .send(&mut Call::collection("list", &kind, None).param("limit", "1"))
                    .await
            };
            eventually(&format!("{} to be served", crd.name_any()), served).await?;
        }
        Ok(())
    }

    /// Waits until the object `name` exists and `condition` holds, and gives it. A failure shows its last state.
    pub async fn wait_for<K: Object>(
        &self,
        name: impl Into<Key>,
        condition: impl Fn(&K) -> bool,
    ) -> Result<K, Error> {
        let (kind, key) = (Kind::of::<K>(), self.key::<K>(name));
        let check = || async {
            let object = self
                .admin
                .get(&kind, &key)
                .await
                .map_err(State::Error)?
                .ok_or(State::Absent)?;
            let decoded = whole(&object).map_err(State::Error)?;
            if condition(&decoded) {
                Ok(decoded)
            } else {
                Err(State::At(object))
            }
        };
        eventually(&format!("{kind} {key} to meet a condition"), check).await
    }

    /// Waits until there is no object `name`.
    pub async fn wait_gone<K: Object>(&self, name: impl Into<Key>) -> Result<(), Error> {
        let (kind, key) = (Kind::of::<K>(), self.key::<K>(name));
        let check = || async {
            self.admin
                .get(&kind, &key)
                .await
                .map_err(State::Error)?
                .map_or(Ok(()), |object| Err(State::At(object)))
        };
        eventually(&format!("{kind} {key} to be gone"), check).await
    }

    /// Waits for a workload, and gives its current generation the status that a healthy cluster would.
    ///
    /// It knows Deployment, StatefulSet, DaemonSet, ReplicaSet, Job, Pod and PersistentVolumeClaim.
    pub async fn mark_ready<K: Object>(&self, name: impl Into<Key>) -> Result<(), Error> {
        let (kind, key) = (Kind::of::<K>(), self.key::<K>(name));
        let object = self.wait_for(key.clone(), |_: &K| true).await?;
        let status = ready::status(&json!(object)).ok_or_else(|| {
            Error::new(
                ErrorKind::Testkit,
                format!("cannot mark a {kind} ready: it is not a workload"),
            )
        })?;
        let call = Call::object("mark ready", &kind, &key).subresource(Some("status"));
        let patch = json!({"status": status}).to_string().into();
        self.write(
            call.sending(http::Method::PATCH, "application/merge-patch+json", patch),
            &kind,
        )
        .await
        .map(drop)
    }

    async fn write(&self, call: Call<'_>, kind: &Kind) -> Result<Snapshot, Error> {
        let mut call = call.param("fieldManager", MANAGER);
        let reply = self.admin.send(&mut call).await?;
        Snapshot::parse(kind, &reply.text).map_err(|error| call.unreachable(error))
    }

    fn key<K: Object>(&self, name: impl Into<Key>) -> Key {
        let key = name.into();
        Key::new(
            Kind::of::<K>()
                .is_namespaced()
                .then(|| key.namespace().unwrap_or(&self.namespace)),
            key.name(),
        )
    }
}

/// Decodes an object with its `managedFields`, which tests often ask about.
fn whole<K: Object>(object: &Snapshot) -> Result<K, Error> {
    let mut decoded: K = object.decode()?;
    let entries: Vec<_> = serde_json::from_str(&object.managed_fields_json())
        .map_err(failed("read managedFields"))?;
    decoded.meta_mut().managed_fields = Some(entries).filter(|entries| !entries.is_empty());
    Ok(decoded)
}

/// What a wait last saw.
enum State {
    Absent,
    At(Snapshot),
    Error(Error),
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("it does not exist"),
            Self::Error(error) => error.fmt(f),
            Self::At(object) if object.target().kind().is_secret() => object.fmt(f),
            Self::At(object) => write!(f, "{:#}", object.decode::<Value>().unwrap_or_default()),
        }
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
