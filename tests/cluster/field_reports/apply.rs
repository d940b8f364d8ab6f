//! Valid desired objects that server-side apply alone may not reach.

use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job, core::v1::PersistentVolumeClaim};

use super::*;

const POD: &str = "/spec/template/spec";
const CONTAINER: &str = "/spec/template/spec/containers/0";

/// Returns a workflow that applies the document that the primary's value holds as JSON.
fn applying<K: Object>() -> Flow {
    let mut flow = Flow::new();
    flow.apply("child", (), |primary, ()| {
        serde_json::from_str::<DynamicObject>(&primary.spec.value)
    })
    .of_kind(&Kind::of::<K>());
    flow
}

/// Makes the primary ask for `document`. Its generation rises even if it already did.
async fn ask_for(world: &World, document: &Value) {
    let generation = world.get::<Foo>("a").await.metadata.generation;
    let spec = json!({"value": document.to_string(), "count": generation});
    world.patch::<Foo>("a", json!({"spec": spec})).await;
}

/// Starts an operator, and waits until it has applied `document`.
async fn begin<K: Object>(document: &Value) -> (&'static World, Running) {
    let world = World::new().await;
    world.create("a").await;
    ask_for(world, document).await;
    let running = run(world, applying::<K>());
    until_ready(world).await;
    (world, running)
}

/// Asks for `document`, waits until the primary is ready, and returns the live object.
async fn reach<K: Object>(world: &World, document: &Value) -> Value {
    ask_for(world, document).await;
    until_ready(world).await;
    json!(world.get::<K>("child").await)
}

/// Changes the live object as `kubectl edit` would, by a merge patch of its spec.
async fn edit_by_hand<K: Object>(world: &World, pointer: &str, fields: Value) {
    let edited = with(json!(world.get::<K>("child").await), pointer, fields);
    let patch = json!({"spec": edited["spec"]});
    world.patch::<K>("child", patch).await;
}

/// Returns `document` with `fields` set in the object at `pointer`.
fn with(mut document: Value, pointer: &str, fields: Value) -> Value {
    let object = document.pointer_mut(pointer).unwrap();
    for (name, value) in fields.as_object().unwrap() {
        object[name] = value.clone();
    }
    document
}

fn deployment(pointer: &str, fields: Value) -> Value {
    with(workload("Deployment", "child"), pointer, fields)
}

fn core_object(kind: &str, fields: Value) -> Value {
    let bare = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "child"}});
    with(bare, "", fields)
}

fn service(service_type: &str) -> Value {
    let spec = json!({"type": service_type, "ports": [{"name": "http", "port": 80}]});
    core_object("Service", json!({"spec": spec}))
}

fn two_keys() -> Value {
    core_object("ConfigMap", json!({"data": {"kept": "1", "dropped": "2"}}))
}

/// Asks for `two_keys` and then for only one of them, and checks that the other goes.
async fn assert_a_key_can_be_dropped(world: &World) {
    reach::<ConfigMap>(world, &two_keys()).await;
    let one_key = core_object("ConfigMap", json!({"data": {"kept": "1"}}));
    let live = reach::<ConfigMap>(world, &one_key).await;
    assert_eq!(live["data"], one_key["data"]);
}

/// Creates the child again as a restore would, with its owner but without its managedFields.
async fn restore_child<K: Object>(world: &World) {
    let lost = lose::<K>(world, "child").await;
    let mut restored = backed_up(lost.clone());
    *restored.owner_references_mut() = lost.owner_references().to_vec();
    world.post(restored).await;
}

#[tokio::test]
async fn a_service_port_that_was_renumbered_by_hand_is_put_back() {
    let desired = service("ClusterIP");
    let (world, _running) = begin::<Service>(&desired).await;
    edit_by_hand::<Service>(world, "/spec/ports/0", json!({"port": 83})).await;
    world.sync().await;

    let live = reach::<Service>(world, &desired).await;
    let port = json!({"name": "http", "port": 80, "protocol": "TCP", "targetPort": 80});
    assert_eq!(live["spec"]["ports"], json!([port]));
}

#[tokio::test]
async fn a_volume_whose_type_was_changed_by_hand_is_put_back() {
    let volume = json!({"name": "files", "configMap": {"name": "files", "defaultMode": 420}});
    let desired = deployment(POD, json!({"volumes": [volume]}));
    let (world, _running) = begin::<Deployment>(&desired).await;
    let scratch = json!({"volumes": [{"name": "files", "emptyDir": {}}]});
    edit_by_hand::<Deployment>(world, POD, scratch).await;
    world.sync().await;

    let live = reach::<Deployment>(world, &desired).await;
    assert_eq!(live.pointer(POD).unwrap()["volumes"], json!([volume]));
}

#[tokio::test]
async fn a_probe_changes_its_type_although_somebody_else_owns_a_part_of_the_old_one() {
    let probing = |probe: Value| deployment(CONTAINER, json!({"livenessProbe": probe}));
    let (world, _running) = begin::<Deployment>(&probing(json!({"httpGet": {"port": 80}}))).await;
    let probe = format!("{CONTAINER}/livenessProbe");
    let headers = json!({"httpHeaders": [{"name": "Accept", "value": "text/plain"}]});
    edit_by_hand::<Deployment>(world, &format!("{probe}/httpGet"), headers).await;

    let by_command = probing(json!({"exec": {"command": ["true"]}}));
    let live = reach::<Deployment>(world, &by_command).await;
    let live = live.pointer(&probe).unwrap();
    assert_eq!(live["exec"], json!({"command": ["true"]}));
    assert_eq!(live["httpGet"], Value::Null);
}

#[tokio::test]
async fn a_second_variable_with_the_name_of_ours_is_removed() {
    let ours = json!({"name": "MODE", "value": "safe"});
    let desired = deployment(CONTAINER, json!({"env": [ours]}));
    let (world, _running) = begin::<Deployment>(&desired).await;
    let doubled = json!({"env": [ours, {"name": "MODE", "value": "fast"}]});
    edit_by_hand::<Deployment>(world, CONTAINER, doubled).await;
    world.sync().await;

    let live = reach::<Deployment>(world, &desired).await;
    assert_eq!(live.pointer(CONTAINER).unwrap()["env"], json!([ours]));
}

#[tokio::test]
async fn a_new_order_of_environment_variables_is_applied() {
    let host = json!({"name": "HOST", "value": "db"});
    let url = json!({"name": "URL", "value": "postgres://$(HOST)"});
    let first = deployment(CONTAINER, json!({"env": [url, host]}));
    let (world, _running) = begin::<Deployment>(&first).await;

    let reordered = deployment(CONTAINER, json!({"env": [host, url]}));
    let live = reach::<Deployment>(world, &reordered).await;
    assert_eq!(live.pointer(CONTAINER).unwrap()["env"], json!([host, url]));
}

#[tokio::test]
async fn a_node_port_service_that_was_tuned_by_hand_becomes_a_cluster_ip_service() {
    let (world, _running) = begin::<Service>(&service("NodePort")).await;
    let local = json!({"externalTrafficPolicy": "Local"});
    edit_by_hand::<Service>(world, "/spec", local).await;

    let live = reach::<Service>(world, &service("ClusterIP")).await;
    assert_eq!(live["spec"]["type"], "ClusterIP");
    assert_eq!(live["spec"]["ports"][0]["nodePort"], Value::Null);
}

#[tokio::test]
async fn ready_names_the_claim_templates_of_a_stateful_set_when_they_cannot_change() {
    let sized = |storage: &str| {
        let claim = json!({"metadata": {"name": "data"}, "spec": claim_spec(storage)});
        let claims = json!({"volumeClaimTemplates": [claim]});
        with(workload("StatefulSet", "child"), "/spec", claims)
    };
    let (world, _running) = begin::<StatefulSet>(&sized("1Gi")).await;
    let before = world.get::<StatefulSet>("child").await;

    ask_for(world, &sized("2Gi")).await;
    until_says::<Foo>(world, &["False ", "volumeClaimTemplates"]).await;
    assert_eq!(world.get::<StatefulSet>("child").await, before);
}

#[tokio::test]
async fn ready_says_that_the_template_of_a_job_is_immutable_and_the_job_is_not_run_again() {
    let running = |image: &str| {
        let pod =
            json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": image}]});
        json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "child"},
            "spec": {"template": {"spec": pod}},
        })
    };
    let (world, _running) = begin::<Job>(&running("migrate:1")).await;
    let before = world.get::<Job>("child").await;

    ask_for(world, &running("migrate:2")).await;
    until_says::<Foo>(world, &["False ", "spec.template", "immutable"]).await;
    assert_eq!(world.get::<Job>("child").await, before);
}

#[tokio::test]
async fn a_key_can_be_dropped_from_an_object_that_was_restored_without_its_managed_fields() {
    let (world, running) = begin::<ConfigMap>(&two_keys()).await;
    running.stop().await;
    restore_child::<ConfigMap>(world).await;

    run(world, applying::<ConfigMap>());
    assert_a_key_can_be_dropped(world).await;
}

fn claim_spec(storage: &str) -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage}}})
}

#[tokio::test]
async fn a_restored_claim_keeps_the_volume_name_that_we_never_stated() {
    let claim = core_object("PersistentVolumeClaim", json!({"spec": claim_spec("1Gi")}));
    let (world, running) = begin::<PersistentVolumeClaim>(&claim).await;
    running.stop().await;
    let bound = json!({"volumeName": "disk"});
    edit_by_hand::<PersistentVolumeClaim>(world, "/spec", bound).await;
    restore_child::<PersistentVolumeClaim>(world).await;

    run(world, applying::<PersistentVolumeClaim>());
    for version in ["1", "2"] {
        let labels = json!({"labels": {"version": version}});
        let labelled = with(claim.clone(), "/metadata", labels);
        let live = reach::<PersistentVolumeClaim>(world, &labelled).await;
        assert_eq!(live["metadata"]["labels"]["version"], version);
        assert_eq!(live["spec"]["volumeName"], "disk");
    }
}

#[tokio::test]
async fn a_key_can_be_dropped_from_an_object_that_an_earlier_version_created_without_apply() {
    let world = World::new().await;
    let mut earlier = Flow::new();
    earlier.create_once("child", (), |_, ()| typed::<ConfigMap>(two_keys()));
    run_once(world, earlier).await;

    ask_for(world, &two_keys()).await;
    run(world, applying::<ConfigMap>());
    assert_a_key_can_be_dropped(world).await;
}

#[tokio::test]
async fn a_key_can_be_dropped_from_an_object_whose_managed_fields_were_cleared() {
    let (world, _running) = begin::<ConfigMap>(&two_keys()).await;
    let clear = json!({"metadata": {"managedFields": [{}]}});
    world.patch::<ConfigMap>("child", clear).await;
    world.sync().await;

    assert_a_key_can_be_dropped(world).await;
}
