//! What happens to the Secret, and who may see it.

use super::*;

#[tokio::test]
async fn replicas_that_start_together_agree_and_then_make_no_request() {
    let world = World::new().await;
    let operators = [
        world.install_replica("").await,
        world.install_replica("").await,
    ];
    let is_create =
        |it: &lapstrake::testkit::Exchange| it.verb == "create" && it.resource == "secrets";
    let held = world.traffic().hold_requests(is_create);
    let replicas = operators.map(Running::new);
    until("both to try", || world.requests(is_create).len() == 2).await;
    assert!(!replicas[0].operator.health().serves_webhooks);
    drop(held);
    for replica in &replicas {
        world.wait_for_webhooks(&replica.operator).await.unwrap();
    }
    let ca = world.stored_ca().await;
    assert_eq!(world.ca_bundle().await, ca);
    world.until_served(&ca).await;
    assert_eq!(warned("certificate"), [""; 0]);

    // Changes that leave the certificate alone cause nothing, up to the marker of a cleared bundle.
    let before = world.traffic().requests().len();
    world.label::<Secret>(NAME, "yes").await;
    world
        .label::<Mutating>(&world.configuration_name(), "yes")
        .await;
    world.set_ca_bundle("").await;
    world.until_ca_bundle(|bundle| bundle == ca).await;
    for request in &world.traffic().requests()[before..] {
        let is_marker = request.verb == "patch" && request.resource == VALIDATING;
        assert!(is_marker || request.verb == "watch", "{request}");
    }
}

#[tokio::test]
async fn a_deleted_damaged_restored_or_copied_secret_causes_no_outage() {
    const LINE: &str = "--webhook-certificate-lifetime 90s";
    let (world, other) = (World::new().await, World::new().await);
    other.replica("").await.stop().await;
    let copy: Secret = other.get(NAME).await;
    let mut replicas = vec![world.replica(LINE).await];
    let backup: Secret = world.get(NAME).await;
    let writer = Writer::start(world).await;

    let first = world.stored_ca().await;
    world.delete::<Secret>(NAME).await;
    let second = world.next_ca(&first).await;
    // This replica never learns the certificate that the other one is still serving.
    replicas.push(world.replica(LINE).await);

    let damage = json!({"data": {"tls.key": "AAAA", "note": "AAAA"}});
    world.patch::<Secret>(NAME, damage).await;
    world.next_ca(&second).await;
    until_logged("tls.key holds no whole").await;

    world
        .patch::<Secret>(NAME, json!({"data": copy.data}))
        .await;
    let fourth = world.next_ca(&part(&copy, "ca.crt")).await;
    until_logged("tls.crt is for another Service").await;
    world.until_served(&fourth).await;
    assert!(!world.ca_bundle().await.contains(&part(&copy, "ca.crt")));

    world
        .patch::<Secret>(NAME, json!({"data": backup.data}))
        .await;
    world
        .until_ca_bundle(|bundle| bundle.contains(&first))
        .await;
    world.until_validated().await;
    writer.finish().await;
    assert_eq!(part(&world.get(NAME).await, "note"), "\0\0\0");
}

#[tokio::test]
async fn a_secret_of_somebody_else_is_reported_and_left_alone() {
    let world = World::new().await;
    let (certificate, key) = self_signed(world);
    let theirs: Secret = typed(json!({
        "metadata": {"name": NAME},
        "type": "kubernetes.io/tls",
        "stringData": {"tls.crt": certificate, "tls.key": key},
    }));
    let theirs = world.post(theirs).await;
    let replica = Running::new(world.install_replica("").await);
    let health = replica.until_health("somebody else made it").await;
    assert!(health.contains("--webhook-certificates"), "{health}");
    assert!(!replica.operator.health().serves_webhooks);
    assert!(world.get::<Secret>(NAME).await == theirs);
    assert_eq!(world.ca_bundle().await, "");

    world.delete::<Secret>(NAME).await;
    world.until_validated().await;
    replica.until_ready().await;
}

#[tokio::test]
async fn a_key_reaches_no_log_error_or_page() {
    let world = World::new().await;
    let replica = world.replica("--inspector 127.0.0.1:0").await;
    let first: Secret = world.get(NAME).await;

    // The key lands where a certificate belongs, and the API server refuses to have that mended.
    let data = first.data.as_ref().unwrap();
    let damage = json!({"immutable": true, "data": {"tls.crt": data["tls.key"]}});
    world.patch::<Secret>(NAME, damage).await;
    let health = replica.until_health("cannot patch Secret").await;
    assert!(replica.operator.health().serves_webhooks);

    let mut shown = [
        health,
        format!("{:?}", replica.operator),
        logged("").concat(),
    ]
    .concat();
    let inspector = replica.inspector().await;
    for page in ["", "api/overview"] {
        shown += &http_get(&format!("{inspector}{page}")).await.1;
    }
    let mut keys = vec![data["tls.key"].clone()];
    for request in world.traffic().requests() {
        keys.extend(serde_json::from_value(request.body["data"]["tls.key"].clone()).ok());
    }
    keys.retain(|key| !key.0.is_empty());
    assert!(keys.len() >= 3);
    for key in keys {
        let pem = String::from_utf8(key.0.clone()).unwrap();
        let encoded = json!(key).as_str().unwrap()[100..140].to_owned();
        let bytes = format!("{:?}", &key.0[80..100]);
        for form in [
            pem.lines().nth(2).unwrap(),
            &encoded,
            bytes.trim_matches(['[', ']']),
        ] {
            assert!(!shown.contains(form));
        }
    }
}

#[tokio::test]
async fn only_the_creation_of_a_secret_is_not_limited_by_name() {
    let world = World::new().await;
    let operator = with_webhooks(Operator::new("operator", world.client()), "");
    let mut rights = granted(&operator);
    rights.retain(|right| right.contains("secrets") || right.contains("webhook"));
    rights.sort();
    let expected = [
        "*: mutatingwebhookconfigurations list,patch,watch operator-webhook.default",
        "*: validatingwebhookconfigurations list,patch,watch operator-webhook.default",
        "default: secrets create",
        "default: secrets list,patch,watch operator-webhook",
    ];
    assert_eq!(rights, expected);
}
