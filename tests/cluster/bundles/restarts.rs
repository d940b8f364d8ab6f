//! What a restart sends for custom resources whose schema has atomic objects and defaults.

use super::*;

fn monitor_crd(group: &str) -> Value {
    let text = json!({"type": "string"});
    let rule = json!({"type": "object", "properties": {
        "source": text,
        "action": {"type": "string", "default": "replace"},
        "retry": {"type": "object", "default": {},
            "properties": {"times": {"type": "integer", "default": 3}}},
    }});
    let spec = json!({"type": "object", "properties": {
        "selector": {"type": "object", "x-kubernetes-map-type": "atomic", "additionalProperties": text},
        "tags": {"type": "object", "additionalProperties": text},
        "features": {"type": "array", "x-kubernetes-list-type": "set", "items": text},
        "rules": {"type": "array", "items": rule},
    }});
    let mut crd = open_crd(group, "Monitor", &["v1"]);
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": {"spec": spec}});
    crd
}

#[tokio::test]
async fn a_restart_applies_only_the_custom_resources_that_would_change() {
    let world = World::new().await;
    let group = world.group();
    let crd = typed(monitor_crd(&group));
    world.install_crd(&crd).await.unwrap();
    let api_version = format!("{group}/v1");
    let is_published = || async {
        let request = http::Request::get(format!("/openapi/v3/apis/{api_version}"));
        let request = request.body(Vec::new()).unwrap();
        world.admin().request_text(request).await
    };
    eventually("the schema", is_published).await.unwrap();

    let monitor = |name, spec| with(object(&api_version, "Monitor", name), json!({"spec": spec}));
    let usual = json!({"selector": {"app": "web"}, "rules": [{"source": "a"}], "features": []});
    let render = async |action: Value, tags: Value| {
        let mut rule = json!({"source": "a"});
        json_patch::merge(&mut rule, &json!({"action": action}));
        let objects = [
            monitor("same", usual.clone()),
            monitor("loses-its-action", json!({"rules": [rule]})),
            monitor("takes-tags", json!({"tags": tags})),
        ];
        world.render(&objects).await;
    };
    let start = || {
        let stack = full_stack().layer(bundle_flow());
        launch(world.build(world.controller_of(), stack, no_handler), "")
    };
    let running = start();
    render(json!("drop"), json!({})).await;
    world.ready("a").await;
    running.stop().await;

    // An apply of these tags changes no value, but makes the operator one of their owners.
    let tags = json!({"team": "web"});
    let by_user = monitor("takes-tags", json!({"tags": tags}));
    world.apply(&by_user).await.unwrap();
    render(Value::Null, tags).await;
    let before = world.traffic().requests().len();
    let _running = start();
    world.ready("a").await;
    let requests = world.traffic().requests().split_off(before);
    let writes = requests.iter().filter(|request| request.is_write());
    let writes = writes.filter(|request| request.resource == "monitors");
    let mut written: Vec<&str> = writes.map(|request| &*request.name).collect();
    written.sort_unstable();
    assert_eq!(written, ["loses-its-action", "takes-tags"]);
}
