//! Bundles of rendered manifests. In most of these tests, a Foo's `spec.value` is the rendered text.

mod containers;
mod crashes;
mod keeping;
mod order;
mod ownership;
mod readiness;
mod restarts;
mod rights;
mod text;

use kube::Api;
use lapstrake::{layers::workflow::NodeBuilder, testkit::Exchange};

use crate::support::*;

type Flow = WorkflowLayer<Foo>;

const KINDS: &str = "applyset.kubernetes.io/contains-group-kinds";

/// Adds the bundle `all`, which renders the primary's `spec.value`.
fn add_bundle(flow: &mut Flow) -> NodeBuilder<'_, Foo, Vec<DynamicObject>> {
    flow.bundle("all", (), |primary, ()| primary.spec.value.clone())
        .sample(yaml(&[plain("ConfigMap", "sample")]))
}

fn bundle_flow() -> Flow {
    let mut flow = Flow::new();
    add_bundle(&mut flow);
    flow
}

fn cluster_wide_flow() -> Flow {
    let mut flow = Flow::new();
    add_bundle(&mut flow).in_all_namespaces();
    flow
}

fn yaml(objects: &[Value]) -> String {
    serde_saphyr::to_string_multiple(objects).unwrap()
}

fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

/// An object of the core group that needs nothing but a name.
fn plain(kind: &str, name: &str) -> Value {
    object("v1", kind, name)
}

fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

fn annotated(object: Value, key: &str, value: &str) -> Value {
    with(object, json!({"metadata": {"annotations": {key: value}}}))
}

fn placed(object: Value, namespace: &str) -> Value {
    with(object, json!({"metadata": {"namespace": namespace}}))
}

impl World {
    /// Creates or changes the Foo `a`, so that its bundle has these objects.
    async fn render(&self, objects: &[Value]) {
        self.render_text(&yaml(objects)).await;
    }

    async fn render_text(&self, text: &str) {
        let primary = object("test.example.com/v1", "Foo", "a");
        let primary = with(primary, json!({"spec": {"value": text}}));
        self.apply(&primary).await.unwrap();
    }

    async fn install_bundle(&self, objects: &[Value]) {
        self.render(objects).await;
        self.ready("a").await;
    }

    async fn delete_primary(&self) {
        self.delete::<Foo>("a").await;
        self.wait_gone::<Foo>("a").await.unwrap();
    }

    async fn inventory(&self) -> Option<ConfigMap> {
        let maps = Api::<ConfigMap>::default_namespaced(self.admin());
        let list = maps.list(&Default::default()).await.unwrap();
        list.into_iter()
            .find(|map| map.annotations().contains_key(KINDS))
    }

    async fn listed_kinds(&self) -> String {
        self.inventory().await.unwrap().annotations()[KINDS].clone()
    }

    /// The names of the ConfigMaps that are not state objects.
    async fn maps(&self) -> Vec<String> {
        let mut names = self.names::<ConfigMap>().await;
        names.retain(|name| !name.contains("-state-"));
        names
    }

    /// An API group that no other test uses.
    fn group(&self) -> String {
        format!("{}.example.com", self.namespace())
    }

    /// The operator's writes with this verb, as `resource name`, except those of its own records.
    fn sent(&self, verb: &str) -> Vec<String> {
        let requests = self.traffic().requests();
        let is_member = |request: &&Exchange| {
            request.verb == verb
                && !request.resource.starts_with("foos")
                && !request.name.contains("-state-")
        };
        let members = requests.iter().filter(is_member);
        members
            .map(|request| format!("{} {}", request.resource, request.name))
            .collect()
    }
}

/// Runs kubectl on `text`, and returns its output, or else its error.
async fn kubectl(world: &World, arguments: &[&str], text: &str) -> Result<String, String> {
    let plane = ControlPlane::shared().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("objects.yaml");
    std::fs::write(&file, text).unwrap();
    let output = tokio::process::Command::new(plane.kubectl().unwrap())
        .env("KUBECONFIG", plane.kubeconfig())
        .env("KUBECACHEDIR", folder.path())
        .env("KUBECTL_APPLYSET", "true")
        .args(arguments)
        .args(["--namespace", world.namespace(), "--filename"])
        .arg(file)
        .output()
        .await
        .unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}
