//! A bundle works with nothing but the RBAC permissions that its sample gives.

use k8s_openapi::api::rbac::v1::ClusterRole;

use super::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

fn operator(world: &World, client: kube::Client, flow: Flow) -> Result<Operator> {
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    let pipeline = controller.build(full_stack().layer(flow), no_handler)?;
    Ok(pipeline.into_operator())
}

/// Runs a bundle under its derived service account, and returns what that is granted.
async fn start(world: &World, flow: Flow) -> (Running, Vec<String>) {
    let operator = world
        .install(|client| operator(world, client, flow))
        .await
        .unwrap();
    let lines = granted(&operator);
    let lines = lines
        .iter()
        .map(|line| line.replace(world.namespace(), "own"));
    (Running::new(operator), lines.collect())
}

fn sampled<'a>(objects: &[Value], flow: &'a mut Flow) -> NodeBuilder<'a, Foo, Vec<DynamicObject>> {
    flow.bundle("all", (), |primary, ()| primary.spec.value.clone())
        .sample(yaml(objects))
}

/// A role with a permission that the operator does not have.
fn role(kind: &str, name: &str) -> Value {
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["delete"]});
    with(object(RBAC, kind, name), json!({"rules": [rule]}))
}

fn binding(kind: &str, name: &str, role_kind: &str, role: &str) -> Value {
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": role_kind, "name": role});
    let subject = json!({"kind": "ServiceAccount", "name": "nobody", "namespace": "default"});
    with(
        object(RBAC, kind, name),
        json!({"roleRef": role, "subjects": [subject]}),
    )
}

#[tokio::test]
async fn a_bundle_in_the_primarys_namespace_needs_only_a_role() {
    let world = World::new().await;
    let (group, version) = (world.group(), format!("{}/v1", world.group()));
    // English would make this plural `policies`.
    world
        .apply(&open_crd(&group, "Policy", &["v1"]))
        .await
        .unwrap();
    world
        .apply(&open_crd(&group, "Monitor", &["v1"]))
        .await
        .unwrap();
    let objects = [
        annotated(plain("Secret", "kept"), "lapstrake.dev/retain", "true"),
        object(&version, "Monitor", "first"),
        object(&version, "Policy", "first"),
        role("Role", "reaper"),
        binding("RoleBinding", "reaper", "Role", "reaper"),
        binding("RoleBinding", "outside", "ClusterRole", "system:heapster"),
    ];
    let mut flow = Flow::new();
    sampled(&objects, &mut flow).of_kind(&Kind::new(&version, "Policy", "policys"));
    let (_running, lines) = start(world, flow).await;
    assert!(
        lines.iter().all(|line| line.starts_with("own: ")),
        "{lines:?}"
    );
    for line in [
        "own: secrets create,get,list,patch,watch",
        "own: roles bind,create,delete,escalate,get,list,patch,watch",
        "own: clusterroles bind system:heapster",
    ] {
        assert!(lines.contains(&line.into()), "{line} is not in {lines:?}");
    }

    world.install_bundle(&objects).await;
    world.render(&[plain("ServiceAccount", "unforeseen")]).await;
    world.says("a", "add it to `.sample(..)`").await;
    world.delete_primary().await;
    assert_eq!(world.sent("delete").len(), 5);
}

#[tokio::test]
async fn a_cluster_wide_bundle_is_installed_and_removed() {
    let world = World::new().await;
    let (group, name) = (world.group(), format!("{}-bundle", world.namespace()));
    let objects = [
        plain("Namespace", &name),
        open_crd(&group, "Policy", &["v1"]),
        placed(object(&format!("{group}/v1"), "Policy", "first"), &name),
        role("ClusterRole", &name),
        binding("ClusterRoleBinding", &name, "ClusterRole", &name),
    ];
    let mut flow = Flow::new();
    sampled(&objects, &mut flow).in_all_namespaces();
    let (_running, lines) = start(world, flow).await;
    assert!(lines.contains(&"*: * list".into()), "{lines:?}");

    world.install_bundle(&objects).await;
    world.delete::<Foo>("a").await;
    // This control plane has no controller that would finish the deletion of the Namespace.
    world
        .says("a", &format!("Namespace {name} is terminating"))
        .await;
    world
        .wait_gone::<Crd>(&format!("policys.{group}"))
        .await
        .unwrap();
    assert!(world.find::<ClusterRole>(&name).await.is_none());
}

#[tokio::test]
async fn a_bundle_needs_a_sample_and_nothing_else_takes_one() {
    let world = World::new().await;
    let (mut unsampled, mut misplaced) = (Flow::new(), Flow::new());
    unsampled.bundle("all", (), |_, ()| "");
    misplaced
        .apply("single", (), |_, ()| config_map("a", ""))
        .sample("");
    for (flow, expected) in [
        (unsampled, "add `.sample(..)`"),
        (misplaced, "only for a bundle"),
    ] {
        let error = operator(world, world.client(), flow).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
