//! Text as people save it is read as kubectl reads it, and bad text is refused with its place.

use super::*;

const SECRET: &str = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: first\n";

#[tokio::test]
async fn scalars_and_anchors_are_read_as_kubectl_reads_them() {
    let world = World::new().await;
    let group = world.group();
    world
        .apply(&open_crd(&group, "Widget", &["v1"]))
        .await
        .unwrap();
    let text = format!("apiVersion: {group}/v1\nkind: Widget\nmetadata: {{name: first}}\n")
        + r#"spec:
  booleans: [yes, No, on, OFF, y, n, True, "yes", 'on', yEs, !!str no]
  integers: [0644, 0o644, 0x1F, 0b101, 1_000, -017, +12, 0, 089, "0644", !!int "7"]
  floats: [1.5, 2.0, 1e3, .5, -.5e1, 1.]
  texts: [1.2.3, 12:30, 2024-01-02, 2024-01-02T03:04:05Z, 500m, =, -inf, 0x, +, 1e, !!binary aGk=]
  keys: {80: a, on: b, "off": c, 1.5: d}
  base: &base {a: 1, b: 2}
  merged: {b: 3, <<: *base, a: 4}
  several:
    <<: [*base, {a: 9, c: 4}]
  repeated: {a: 1, a: 1}
  block: |
    ---
    # kept
  folded: >-
    one
    two
"#;
    world.flow(bundle_flow());
    world.render_text(&text).await;
    world.ready("a").await;

    let spec = async |arguments: &[&str]| {
        let output = kubectl(world, arguments, &text).await.unwrap();
        serde_json::from_str::<Value>(&output).unwrap()["spec"].take()
    };
    let expected = spec(&["create", "--dry-run=client", "--validate=false", "-ojson"]).await;
    assert_eq!(expected["integers"][0], 420);
    assert_eq!(spec(&["get", "-ojson"]).await, expected);
}

#[tokio::test]
async fn files_as_people_save_them_give_the_same_objects() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let [x, y] = ["x", "y"].map(|name| json!(config_map(name, "one\ntwo\n")));
    let document = |name| {
        format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: \"{name}\"\ndata:\n  value: |\n    one\n    two\n"
        )
    };
    let (first, second) = (document("x"), document("y"));
    let list = |kind, items| json!({"apiVersion": "v1", "kind": kind, "items": items});
    let untyped = |item: &Value| with(item.clone(), json!({"apiVersion": null, "kind": null}));
    let mut exported = with(
        x.clone(),
        json!({"status": {"phase": "Old"}, "metadata": {
            "uid": "1", "resourceVersion": "2", "generation": 3, "managedFields": [{"manager": "old"}],
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "4", "controller": true}],
        }}),
    );
    exported["metadata"]["creationTimestamp"] = Value::Null;
    exported["metadata"]["annotations"] = Value::Null;
    for text in [
        format!("{first}---\n{second}"),
        format!("\u{feff}{first}---\n\u{feff}{second}").replace('\n', "\r\n"),
        format!(
            "# Title\n--- # one\n{first}...\n---\n---\n# Source: empty.yaml\n---\n{second}---\n{{}}\n---"
        ),
        yaml(&[list("List", json!([x, y])), list("RoleList", json!([]))]),
        yaml(&[list("ConfigMapList", json!([untyped(&x), untyped(&y)]))]),
        format!("{x:#}\n{y}\n").replace("  ", "\t"),
        format!("{x}\n---\n{y}"),
        yaml(&[exported, y.clone()]),
    ] {
        world.render_text(&text).await;
        let message = world.says("a", "").await;
        assert!(message.starts_with("True"), "{message} for {text}");
        for name in ["x", "y"] {
            assert_eq!(value_of(&world.get(name).await), "one\ntwo\n", "{text}");
        }
    }
    assert_eq!(world.sent("apply").len(), 2, "{:?}", world.sent("apply"));
    assert!(world.sent("delete").is_empty());
}

#[tokio::test]
async fn bad_text_is_refused_with_its_place_before_any_write() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let other = SECRET.replace("first", "second");
    let own_namespace = format!("{SECRET}  namespace: {}\n", world.namespace());
    let list = "apiVersion: v1\nkind: List\nitems:\n- {apiVersion: v1, kind: Secret, metadata: {name: b}}\n- kind: Secret\n";
    for (second, expected) in [
        (
            format!("{other}stringData:\n  key: hunter2: x\n"),
            "line 11: ",
        ),
        (
            format!("{other}stringData:\n  key: \"hunter2\\q\"\n"),
            "line 11: ",
        ),
        (
            format!("{other}stringData:\n  key: *hunter2\n"),
            "line 11: ",
        ),
        (
            format!("{other}stringData:\n  key: {{{{ hunter2 }}}}\n"),
            "line 11: a key is not text",
        ),
        ("hunter2".into(), "line 6: it is not a Kubernetes object"),
        (
            other.replace("apiVersion: v1\n", ""),
            "line 6: it has no `apiVersion`",
        ),
        (
            other.replace("kind: Secret\n", ""),
            "line 6: it has no `kind`",
        ),
        (
            other.replace("name:", "generateName:"),
            "line 6: it has no `metadata.name`",
        ),
        (
            other.replace("second", "a/b"),
            "line 6: its `metadata.name` is empty or malformed",
        ),
        (
            format!("{other}  labels: {{version: 1.0}}\n"),
            "line 6: its label version is not text",
        ),
        (
            format!("{other}  finalizers: hunter2\n"),
            "line 6: its `metadata.finalizers` is malformed",
        ),
        (
            format!("{other}  annotations: {{lapstrake.dev/retain: \"yes\"}}\n"),
            "line 6: its annotation",
        ),
        (
            format!("{other}{}", SECRET.replace("first", "third")),
            "line 12: a key is repeated",
        ),
        (
            SECRET.into(),
            "line 6: Secret first is also in document 1, line 1",
        ),
        (own_namespace, "line 6: Secret "),
        (list.into(), "line 10: it has no `apiVersion`"),
    ] {
        world.render_text(&format!("{SECRET}---\n{second}")).await;
        let message = world.says("a", "").await;
        assert!(
            message.contains(&format!("document 2, {expected}")),
            "{message} for {second}"
        );
        assert!(!message.contains("hunter2"), "{message}");
    }
    assert!(world.sent("apply").is_empty());
    assert!(world.inventory().await.is_none());
}

#[tokio::test]
async fn text_past_a_limit_is_refused() {
    let world = World::new().await;
    let mut bomb = format!("{SECRET}a0: &a0 [x, x, x, x, x, x, x, x]\n");
    for level in 1..30 {
        let aliases = vec![format!("*a{}", level - 1); 8].join(", ");
        bomb += &format!("a{level}: &a{level} [{aliases}]\n");
    }
    let mut tower = format!("{SECRET}a0: &a0 x\n");
    for level in 1..200 {
        tower += &format!("a{level}: &a{level} [*a{}]\n", level - 1);
    }
    let many = (0..10_001).map(|number| plain("Secret", &format!("s{number}")).to_string());
    let large = with(
        plain("Secret", "a"),
        json!({"data": {"key": "x".repeat(3 << 20)}}),
    );
    for (text, expected) in [
        (bomb, "aliases expand to more than 32 MiB"),
        (tower, "deeper than 100 levels"),
        (
            format!("{SECRET}a: {}", "[".repeat(100_000)),
            "document 1, line 5",
        ),
        (" ".repeat(33 << 20), "the limit is 32 MiB"),
        (many.collect(), "only 10000 objects"),
        (large.to_string(), "the limit is 3 MiB"),
    ] {
        let mut flow = Flow::new();
        add_bundle(&mut flow).sample(text);
        let built = world.build(world.controller_of(), full_stack().layer(flow), no_handler);
        assert_says(&built.unwrap_err(), ErrorKind::Config, &[expected]);
    }
}
