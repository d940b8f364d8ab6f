//! Changes to a CRD, and the live objects that they break.

use futures::future::try_join_all;
use kube::api::{Api, ApiResource, GroupVersionKind};

use super::*;

#[tokio::test]
async fn a_tightening_fails_only_once_an_object_violates_it() {
    let world = World::new().await;
    let group = "tight.upgrades.example.com";
    let api_version = format!("{group}/v1");
    let old = site_crd(group, "{size: {type: integer}, note: {type: string}}");
    world.apply(&old).await.unwrap();
    world
        .apply(&site(&api_version, "fine", json!({"size": 1})))
        .await
        .unwrap();

    let mut harmless = site_crd(
        group,
        "{size: {type: number, description: Size}, note: {type: string}, tier: {type: string}}",
    );
    let mut v2 = harmless["spec"]["versions"][0].clone();
    v2["name"] = "v2".into();
    v2["storage"] = false.into();
    harmless["spec"]["versions"]
        .as_array_mut()
        .unwrap()
        .push(v2);
    let text = assert_report(release(world, &harmless).check_upgrade().await, true, &[]);
    assert_eq!(text, "Tried 1 object. Nothing was found that would break.");

    let new = release(
        world,
        &site_crd(group, "{size: {type: integer, maximum: 5}}"),
    );
    let parts = [
        "`spec.size` gets a stricter maximum of 5",
        "`spec.note` is removed",
    ];
    assert_report(new.check_upgrade().await, true, &parts);

    // These objects fill more than one page.
    let spec = json!({"size": 6, "note": "private"});
    let sites =
        Vec::from_iter((0..120).map(|n| site(&api_version, &format!("s{n}"), spec.clone())));
    for batch in sites.chunks(20) {
        try_join_all(batch.iter().map(|site| world.apply(site)))
            .await
            .unwrap();
    }
    let parts = [
        "v1: `spec.size` breaks the maximum of 5",
        "v1: `spec.note` is not in the new schema, so its data would be lost",
        "/s0: spec.note",
        "and 110 more",
        "Tried 121 objects. Do not upgrade yet.",
    ];
    let text = assert_report(new.check_upgrade().await, false, &parts);
    assert!(
        !text.contains("/fine") && !text.contains("private"),
        "{text}"
    );
}

#[tokio::test]
async fn a_fault_that_the_installed_crd_already_finds_is_not_new() {
    let world = World::new().await;
    let group = "old-fault.upgrades.example.com";
    world
        .apply(&site_crd(group, "{size: {type: integer}}"))
        .await
        .unwrap();
    let large = site(&format!("{group}/v1"), "large", json!({"size": 9}));
    world.apply(&large).await.unwrap();
    let strict = site_crd(group, "{size: {type: integer, maximum: 5}}");
    assert_report(
        release(world, &strict).check_upgrade().await,
        false,
        &["/large"],
    );
    world.apply(&strict).await.unwrap();
    let text = assert_report(release(world, &strict).check_upgrade().await, true, &[]);
    assert_eq!(text.lines().count(), 1, "{text}");
}

#[tokio::test]
async fn a_cel_rule_is_not_judged_but_the_server_judges_the_crd() {
    let world = World::new().await;
    let group = "cel.upgrades.example.com";
    world
        .apply(&site_crd(group, "{size: {type: integer}}"))
        .await
        .unwrap();
    let with_rule = |rule: &str| {
        let fields =
            format!("{{size: {{type: integer, x-kubernetes-validations: [{{rule: '{rule}'}}]}}}}");
        release(world, &site_crd(group, &fields))
    };
    let parts = [
        "Not judged: ",
        "`spec.size` has the new CEL rule `self > 1`",
        "but review",
    ];
    assert_report(with_rule("self > 1").check_upgrade().await, true, &parts);
    let parts = ["the API server refuses the new CRD", "compilation failed"];
    assert_report(
        with_rule("self.nothing()").check_upgrade().await,
        false,
        &parts,
    );
}

#[tokio::test]
async fn changes_of_scope_names_and_subresources_are_named() {
    let world = World::new().await;
    let group = "names.upgrades.example.com";
    let mut old = site_crd(group, "{}");
    old["spec"]["names"]["shortNames"] = json!(["upgst"]);
    world.apply(&old).await.unwrap();

    let mut new = site_crd(group, "{}");
    new["spec"]["versions"][0]["subresources"] = json!({});
    let parts = [
        "the short name `upgst` is removed",
        "v1: the status subresource is removed",
    ];
    assert_report(release(world, &new).check_upgrade().await, true, &parts);
    new["spec"]["scope"] = "Cluster".into();
    let parts = ["the scope changes from Namespaced to Cluster"];
    assert_report(release(world, &new).check_upgrade().await, false, &parts);

    old["metadata"]["name"] = format!("places.{group}").into();
    old["spec"]["names"]["plural"] = "places".into();
    let parts = ["Site is installed with the plural `sites`"];
    assert_report(release(world, &old).check_upgrade().await, false, &parts);
}

/// Each line has the new schema of a field, and then values to try. The installed schema takes anything.
const CASES: &str = r#"
    {type: integer} | 1 | 1.5 | "1" | null | {a: 1}
    {type: integer, format: int32} | 1 | 3000000000
    {x-kubernetes-int-or-string: true} | 1 | "a" | true
    {type: number, minimum: 1, maximum: 5, exclusiveMaximum: true} | 0.5 | 1 | 5
    {type: integer, multipleOf: 3} | 6 | 7
    {type: string, enum: [a, b]} | a | c
    {type: string, minLength: 2, maxLength: 2} | a | éé | abc
    {type: string, pattern: '^\w+\d$'} | a1 | é1 | a٣
    {type: string, format: date-time} | "2020-01-02T03:04:05Z" | "2020-01-02" | "2020-01-02T03:04:05.5+01:00" | "2020-01-02 03:04:05Z" | "2020-01-02T03:04Z"
    {type: string, format: date} | "2020-01-02" | "2020-02-30"
    {type: string, format: byte} | YQ== | YQ | "!"
    {type: string, format: ipv4} | "192.0.2.1" | "192.0.2"
    {type: string, format: ipv6} | "2001:db8::1" | "192.0.2.1"
    {type: string, format: unheard-of} | a
    {type: array, maxItems: 2, items: {type: string}, x-kubernetes-list-type: set} | [a, b] | [a, a] | [a, b, c] | [null]
    {type: array, items: {type: object, required: [k], properties: {k: {type: string}, v: {type: integer}}}, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [k]} | [{k: a}, {k: b}] | [{k: a, v: 1}, {k: a, v: 2}] | [{v: 1}]
    {type: object, required: [a], properties: {a: {type: integer, default: 1}}} | {} | {a: null} | {b: 1}
    {type: object, required: [a], properties: {a: {type: integer, nullable: true}}} | {} | {a: null}
    {type: object, maxProperties: 1, additionalProperties: {type: integer}} | {a: 1} | {a: b} | {a: 1, b: 2}
    {type: object, x-kubernetes-preserve-unknown-fields: true, properties: {a: {type: object}}} | {b: {c: 1}} | {a: {c: 1}}
    {type: object, properties: {a: {type: integer}, b: {type: integer}}, oneOf: [{required: [a]}, {required: [b]}]} | {a: 1} | {} | {a: 1, b: 1}
    {type: string, not: {enum: [a]}} | a | b"#;

#[tokio::test]
async fn the_check_names_exactly_the_objects_that_the_server_would_refuse_or_prune() {
    let world = World::new().await;
    let (live, oracle) = ("live.upgrades.example.com", "oracle.upgrades.example.com");
    let lines = Vec::from_iter(
        CASES
            .trim()
            .lines()
            .map(|line| Vec::from_iter(line.trim().split(" | "))),
    );
    let fields = lines
        .iter()
        .enumerate()
        .map(|(n, line)| format!("f{n}: {}\n", line[0]));
    let fields = String::from_iter(fields);
    world.apply(&open_crd(live, "Site", &["v1"])).await.unwrap();
    world.apply(&site_crd(oracle, &fields)).await.unwrap();

    let create = async |group: &str, name: &str, spec: &Value| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", "Site"));
        let sites = Api::<DynamicObject>::default_namespaced_with(world.admin(), &resource);
        let object = typed(site(&resource.api_version, name, spec.clone()));
        sites.create(&Default::default(), &object).await
    };
    let mut expected = Vec::new();
    for (n, line) in lines.iter().enumerate() {
        for (m, value) in line.iter().enumerate().skip(1) {
            let name = format!("case-{n}-{m}");
            let spec = yaml(&format!("f{n}: {value}"));
            create(live, &name, &spec).await.unwrap();
            let is_broken = match create(oracle, &name, &spec).await {
                Ok(stored) => !keeps(&stored.data["spec"], &spec),
                Err(_) => true,
            };
            expected.push((name, is_broken, format!("{value} under {}", line[0])));
        }
    }
    let text = assert_report(
        release(world, &site_crd(live, &fields))
            .check_upgrade()
            .await,
        false,
        &[],
    );
    expected.retain(|(name, is_broken, _)| text.contains(&format!("/{name}:")) != *is_broken);
    assert!(expected.is_empty(), "{expected:#?}\n{text}");
}

/// Returns `true` if `stored` has every field that has a value in `sent`.
fn keeps(stored: &Value, sent: &Value) -> bool {
    match sent {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(name, sent)| keeps(&stored[name], sent)),
        _ => stored == sent,
    }
}
