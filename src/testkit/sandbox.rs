//! Gives one test a namespace of its own, with methods to set up objects and wait for them.

use std::{fmt, sync::Arc};

use k8s_openapi::{
    api::core::v1::Namespace,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{ControlPlane, Traffic, eventually, failed, kubelet, ready, resolve_key};
use crate::{
    api::{Call, client_for, impersonating},
    deploy::Install,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Object, Snapshot, Target},
    operator::Operator,
};

/// The field manager of the writes that a sandbox makes for the test.
const FIELD_MANAGER: &str = "testkit";

/// The name of the ServiceAccount and of the Deployment that [`Sandbox::install`] creates for an
/// operator. The Deployment never runs the operator, because no container is ever started.
const OPERATOR_ACCOUNT: &str = "operator-under-test";

/// A namespace for one test, with a client for the operator and another client for the test itself.
///
/// A method that takes an object's name looks for the object in the sandbox's namespace. To name an
/// object in another namespace, pass a [`Key`] instead.
///
/// Dropping a sandbox does not delete its namespace. The namespace lasts until the control plane
/// stops.
pub struct Sandbox {
    namespace: String,
    /// The connection for the test's own requests, which do not go through `traffic`.
    pub(super) admin: Cluster,
    /// The client for the operator under test, whose requests go through `traffic`.
    operator_client: Client,
    traffic: Traffic,
    /// An administrator's configuration, with the sandbox's namespace as the default namespace.
    config: kube::Config,
    /// The stand-in for the Service of the operator's webhooks, once one has been installed.
    #[cfg(feature = "webhook")]
    pub(super) relay: tokio::sync::OnceCell<super::webhooks::Relay>,
    /// The state of the kubelet that was started last, if any.
    pub(super) kubelet: Mutex<Option<Arc<kubelet::Shared>>>,
}

impl Sandbox {
    /// Creates a new namespace on the [shared](ControlPlane::shared) control plane.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if the control plane cannot be started or the namespace
    /// cannot be created, and with [`ErrorKind::Config`] if no client can be built.
    pub async fn new() -> Result<Self, Error> {
        Self::on(ControlPlane::shared().await?).await
    }

    /// Creates a new namespace on the control plane `plane`.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if the namespace cannot be created, and with
    /// [`ErrorKind::Config`] if no client can be built.
    pub async fn on(plane: &ControlPlane) -> Result<Self, Error> {
        let namespace = create_namespace(plane.client().await?).await?;
        let mut config = plane.config().await?;
        config.default_namespace.clone_from(&namespace);
        let traffic = Traffic::default();
        let operator_client = traffic.wrap(client_for(config.clone())?);
        Ok(Self {
            namespace,
            admin: Cluster::new("", client_for(config.clone())?),
            operator_client,
            traffic,
            config,
            kubelet: Mutex::default(),
            #[cfg(feature = "webhook")]
            relay: Default::default(),
        })
    }

    /// Returns the name of the sandbox's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Returns the client for the operator under test. It has an administrator's permissions, and
    /// its requests go through [`traffic`](Self::traffic).
    pub fn client(&self) -> Client {
        self.operator_client.clone()
    }

    /// Returns a client for the operator under test that has only the RBAC permissions of the
    /// ServiceAccount `name` in the sandbox's namespace. Its requests go through
    /// [`traffic`](Self::traffic).
    ///
    /// An operator's [manifests](crate::Operator::manifests) create such a ServiceAccount.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`] if the client cannot be built.
    #[doc(alias = "impersonate")]
    pub fn client_as(&self, name: &str) -> Result<Client, Error> {
        let config = impersonating(self.config.clone(), &self.namespace, name);
        Ok(self.traffic.wrap(client_for(config)?))
    }

    /// Returns the [`Traffic`] that records the operator's requests and can intercept them.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// Returns the client for the test's own requests, which are neither recorded nor intercepted.
    /// Its default namespace is the sandbox's namespace, which `Api::default_namespaced` then uses.
    pub fn admin(&self) -> Client {
        self.admin.client().clone()
    }

    /// Builds an operator, applies its manifests, and waits until the RBAC permissions in those
    /// manifests have taken effect. The operator is returned without being started.
    ///
    /// The client that `build` receives has only the permissions in the manifests, so the test
    /// fails if the operator needs a permission that it has not declared. The manifests install the
    /// operator in the sandbox's namespace.
    ///
    /// A controller that would watch every namespace reconciles only the primaries in the sandbox's
    /// namespace, so that tests on one control plane do not disturb each other. It still reads and
    /// writes other objects wherever it likes. A controller whose primaries are cluster-scoped, or
    /// that was given namespaces, is not confined. For primaries in every namespace, use
    /// [`install_cluster_wide`](Self::install_cluster_wide).
    ///
    /// If the operator has webhooks, its Service is swapped for one that leads to this process, and
    /// they see only the sandbox's namespace. Each further call gives one more replica behind that
    /// Service. A conversion, or a webhook for a cluster-scoped kind, affects the whole control plane.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if `build` fails, or if a permission or a kind is still
    /// missing after 60 seconds. Errors from [`Operator::manifests`] and
    /// [`apply_yaml`](Self::apply_yaml) are returned unchanged.
    pub async fn install(
        &self,
        build: impl FnOnce(Client) -> crate::error::Result<Operator>,
    ) -> Result<Operator, Error> {
        self.install_in(Some(self.namespace.clone()), build).await
    }

    /// Does what [`install`](Self::install) does, but lets the operator reconcile primaries in every
    /// namespace. On a shared control plane, that includes the primaries of other tests.
    ///
    /// # Errors
    ///
    /// Fails in the ways that [`install`](Self::install) lists, such as [`ErrorKind::Testkit`] if
    /// `build` fails.
    pub async fn install_cluster_wide(
        &self,
        build: impl FnOnce(Client) -> crate::error::Result<Operator>,
    ) -> Result<Operator, Error> {
        self.install_in(None, build).await
    }

    /// Installs an operator that is confined to `namespace`, if that is given.
    async fn install_in(
        &self,
        namespace: Option<String>,
        build: impl FnOnce(Client) -> crate::error::Result<Operator>,
    ) -> Result<Operator, Error> {
        let client = self.client_as(OPERATOR_ACCOUNT)?;
        let mut operator = build(client).map_err(failed("build the operator"))?;
        operator.sandbox = namespace;
        let install = Install {
            name: Some(OPERATOR_ACCOUNT.into()),
            own_namespace: self.namespace.clone(),
            ..Install::new("unused")
        };
        let manifests = match operator.has_webhooks() {
            #[cfg(feature = "webhook")]
            true => self.wire_webhooks(&mut operator, &install).await?,
            _ => operator.manifests(&install)?,
        };
        self.apply_yaml(&manifests).await?;
        eventually("its rights", || async {
            operator.check().await?.into_result()
        })
        .await?;
        Ok(operator)
    }

    /// Deletes the object `name` with background propagation, and does not wait for it to be gone.
    /// This is what `kubectl delete --wait=false` does.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Gone`] if the object does not exist. Any other failure of the
    /// request has its usual kind, such as [`ErrorKind::Api`] or [`ErrorKind::Unreachable`].
    pub async fn delete<K: Object>(&self, name: impl Into<Key>) -> Result<(), Error> {
        let kind = Kind::of::<K>();
        let key = self.key(&kind, name);
        let options = json!({"propagationPolicy": "Background"}).to_string();
        let mut call = Call::object("delete", &kind, &key).sending(
            http::Method::DELETE,
            "application/json",
            options.into(),
        );
        self.admin.send(&mut call).await?;
        Ok(())
    }

    /// Applies a CRD, such as the result of `K::crd()`, and waits until the API server serves its
    /// kind.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Api`] if the API server rejects the CRD, and with
    /// [`ErrorKind::Testkit`] if the kind is not served within 60 seconds.
    pub async fn install_crd(&self, crd: &CustomResourceDefinition) -> Result<(), Error> {
        self.apply(&json!(crd)).await?;
        Ok(())
    }

    /// Applies every document in a YAML text, in order, and returns the objects that it applied.
    ///
    /// An object without a namespace goes in the sandbox's namespace. For a document of the kind
    /// `List`, each of its items is applied.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`], before applying anything, if any part of the text is not
    /// valid YAML. Otherwise it stops at the first error from [`apply`](Self::apply), and the
    /// objects before that error stay applied.
    pub async fn apply_yaml(&self, yaml: &str) -> Result<Vec<Target>, Error> {
        let mut targets = Vec::new();
        for object in objects_in_yaml(yaml)? {
            let applied = self.apply(&object).await?;
            targets.push(applied.target().clone());
        }
        Ok(targets)
    }

    /// Applies one object with a forced server-side apply, and returns the object as it was stored.
    ///
    /// An object without a namespace goes in the sandbox's namespace. If the object is a CRD, this
    /// waits until the API server serves its kind.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::Testkit`] if the object lacks `apiVersion`, `kind` or `metadata.name`, or if
    ///   the kind of a CRD is not served within 60 seconds.
    /// - [`ErrorKind::UnknownKind`] if the API server does not serve the object's kind.
    /// - The usual kinds of a failed request, such as [`ErrorKind::Api`] for an invalid object.
    pub async fn apply(&self, object: &Value) -> Result<Snapshot, Error> {
        let api_version = text_at(object, "/apiVersion")?;
        let kind_name = text_at(object, "/kind")?;
        let kind = self.admin.discover(api_version, kind_name).await?;
        let namespace = text_at(object, "/metadata/namespace").unwrap_or(&self.namespace);
        let name = text_at(object, "/metadata/name")?;
        let key = Key::new(kind.is_namespaced().then_some(namespace), name);

        let call = Call::object("apply", &kind, &key)
            .param("force", "true")
            .applying(without_server_metadata(object).to_string());
        let applied = self.write(call, &kind).await?;
        if kind == Kind::of::<CustomResourceDefinition>() {
            self.wait_until_served(&applied.decode()?).await?;
        }
        Ok(applied)
    }

    /// Waits until every served version of `crd` appears in discovery and can be listed.
    async fn wait_until_served(&self, crd: &CustomResourceDefinition) -> Result<(), Error> {
        let kind_name = &crd.spec.names.kind;
        // A list may have to wait for a conversion webhook that has yet to be started.
        let conversion = crd.spec.conversion.as_ref();
        let needs_webhook = conversion.is_some_and(|conversion| conversion.webhook.is_some());
        for version in crd.spec.versions.iter().filter(|version| version.served) {
            let api_version = format!("{}/{}", crd.spec.group, version.name);
            let try_list = || async {
                let kind = self.admin.discover(&api_version, kind_name).await?;
                if needs_webhook {
                    return Ok(());
                }
                let mut list = Call::collection("list", &kind, None).param("limit", "1");
                self.admin.send(&mut list).await.map(drop)
            };
            eventually(&format!("{} to be served", crd.name_any()), try_list).await?;
        }
        Ok(())
    }

    /// Waits until the object `name` exists and satisfies `condition`, and returns the object.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] after 60 seconds. The message shows the last state of the
    /// object, or the last error from reading it.
    pub async fn wait_for<K: Object>(
        &self,
        name: impl Into<Key>,
        condition: impl Fn(&K) -> bool,
    ) -> Result<K, Error> {
        let kind = Kind::of::<K>();
        let key = self.key(&kind, name);
        let check = || async {
            let found = self.admin.get(&kind, &key).await.map_err(LastSeen::Error)?;
            let object = found.ok_or(LastSeen::Absent)?;
            let decoded = decode_with_managed_fields(&object).map_err(LastSeen::Error)?;
            if condition(&decoded) {
                Ok(decoded)
            } else {
                Err(LastSeen::Present(object))
            }
        };
        self.wait(&format!("{kind} {key} to meet a condition"), check)
            .await
    }

    /// Waits until the object `name` does not exist.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] after 60 seconds. The message shows the last state of the
    /// object, or the last error from reading it.
    pub async fn wait_gone<K: Object>(&self, name: impl Into<Key>) -> Result<(), Error> {
        let kind = Kind::of::<K>();
        let key = self.key(&kind, name);
        let check = || async {
            match self.admin.get(&kind, &key).await {
                Ok(None) => Ok(()),
                Ok(Some(object)) => Err(LastSeen::Present(object)),
                Err(error) => Err(LastSeen::Error(error)),
            }
        };
        self.wait(&format!("{kind} {key} to be gone"), check).await
    }

    /// Waits as [`eventually`] does, but fails at once if the sandbox's kubelet has failed.
    async fn wait<T, F>(&self, what: &str, check: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, LastSeen>>,
    {
        // An outer `Err` means "not yet" and is retried. An inner `Err` ends the wait.
        let check = || async {
            if let Some(Err(error)) = self.running_kubelet().map(|kubelet| kubelet.check()) {
                return Ok(Err(error));
            }
            check().await.map(Ok)
        };
        eventually(what, check).await?
    }

    fn running_kubelet(&self) -> Option<Arc<kubelet::Shared>> {
        let kubelet = self.kubelet.lock().clone();
        kubelet.filter(|kubelet| !kubelet.is_dropped())
    }

    /// Waits until the workload `name` exists, and then sets the status that a healthy cluster
    /// would report for its current generation. Use this where no workload controllers and no
    /// [`kubelet`](Self::kubelet) run, so that a workload never becomes ready by itself.
    ///
    /// The supported kinds are Deployment, StatefulSet, DaemonSet, ReplicaSet, Job, Pod and
    /// PersistentVolumeClaim.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if the object does not exist within 60 seconds, or if its
    /// kind is not supported. A failure of the status patch has its usual kind, such as
    /// [`ErrorKind::Api`].
    pub async fn mark_ready<K: Object>(&self, name: impl Into<Key>) -> Result<(), Error> {
        let kind = Kind::of::<K>();
        let key = self.key(&kind, name);
        let object = self.wait_for(key.clone(), |_: &K| true).await?;
        let Some(status) = ready::status(&json!(object)) else {
            let message = format!("cannot mark a {kind} ready: it is not a workload");
            return Err(Error::new(ErrorKind::Testkit, message));
        };
        let send = |patch: Value| {
            let body = patch.to_string().into();
            let call = Call::object("mark ready", &kind, &key)
                .subresource(Some("status"))
                .sending(http::Method::PATCH, "application/merge-patch+json", body);
            self.write(call, &kind)
        };
        ready::write(status, send).await?;
        Ok(())
    }

    /// Sends a write under the test kit's field manager, and returns the object in the response.
    async fn write(&self, call: Call<'_>, kind: &Kind) -> Result<Snapshot, Error> {
        let mut call = call.param("fieldManager", FIELD_MANAGER);
        let reply = self.admin.send(&mut call).await?;
        Snapshot::parse(kind, &reply.text).map_err(|error| call.unreachable(error))
    }

    /// Returns the full key of the object `name`, which by default is in the sandbox's namespace.
    fn key(&self, kind: &Kind, name: impl Into<Key>) -> Key {
        resolve_key(kind, &name.into(), &self.namespace)
    }
}

/// Creates a namespace with a generated name, and returns that name.
pub(super) async fn create_namespace(client: Client) -> Result<String, Error> {
    let namespace = Namespace {
        metadata: ObjectMeta {
            generate_name: Some("test-".into()),
            ..ObjectMeta::default()
        },
        ..Namespace::default()
    };
    let namespaces = Api::<Namespace>::all(client);
    loop {
        match namespaces.create(&PostParams::default(), &namespace).await {
            // An older API server does not try again if the name that it has generated is taken.
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            result => return Ok(result.map_err(failed("create a namespace"))?.name_any()),
        }
    }
}

/// Returns the objects in all the documents of `yaml`.
pub(super) fn objects_in_yaml(yaml: &str) -> Result<Vec<Value>, Error> {
    // Parse errors must not quote the text, because the text may hold a Secret.
    let options = serde_saphyr::options! { with_snippet: false };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(yaml, options).map_err(failed("read the YAML"))?;
    Ok(documents.iter().flat_map(objects_in).cloned().collect())
}

/// Returns the objects in one YAML document: none for an empty document, the items of a `List`, or
/// else the document itself.
fn objects_in(document: &Value) -> &[Value] {
    if document.is_null() {
        return &[];
    }
    match document["items"].as_array() {
        Some(items) if document["kind"] == "List" => items,
        _ => std::slice::from_ref(document),
    }
}

/// Returns the string at the JSON pointer `path` in an object that is about to be applied.
pub(super) fn text_at<'a>(object: &'a Value, path: &str) -> Result<&'a str, Error> {
    object.pointer(path).and_then(Value::as_str).ok_or_else(|| {
        let message = format!("cannot apply a document that has no text at `{path}`");
        Error::new(ErrorKind::Testkit, message)
    })
}

/// Returns a copy of `object` without its `managedFields`, `resourceVersion` and `uid`. An object
/// exported from another cluster by `kubectl get -o yaml` has those fields, and the API server
/// would refuse to apply it with them.
fn without_server_metadata(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|name, _| !matches!(&**name, "managedFields" | "resourceVersion" | "uid"));
    }
    object
}

/// Decodes an object together with its `managedFields`. [`Snapshot::decode`] leaves those out, but
/// tests often check them.
fn decode_with_managed_fields<K: Object>(object: &Snapshot) -> Result<K, Error> {
    let mut decoded: K = object.decode()?;
    let entries: Vec<_> = serde_json::from_str(&object.managed_fields_json())
        .map_err(failed("read managedFields"))?;
    decoded.meta_mut().managed_fields = if entries.is_empty() {
        None
    } else {
        Some(entries)
    };
    Ok(decoded)
}

/// What the latest read found while a test was waiting for an object. If the wait times out, the
/// error message shows this value in its `Debug` form.
enum LastSeen {
    Absent,
    Present(Snapshot),
    Error(Error),
}

impl fmt::Debug for LastSeen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("it does not exist"),
            Self::Error(error) => error.fmt(f),
            // A snapshot's `Debug` output does not show the object's contents.
            Self::Present(object) if object.target().kind().is_secret() => object.fmt(f),
            Self::Present(object) => {
                let contents: Value = object.decode().unwrap_or_default();
                write!(f, "{contents:#}")
            }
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
