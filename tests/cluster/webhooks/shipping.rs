//! The manifests of an operator with webhooks.

use k8s_openapi::api::{core::v1::Pod, scheduling::v1::PriorityClass};
use kube::Api;
use lapstrake::{
    Install,
    webhook::{Review, Validator, Verdict},
};

use super::*;
use crate::examples::{example, finish};

fn refusing<K: Object>(name: &str) -> Validator<K> {
    let refuse = |_: Review<K>| async { Result::<_>::Ok(Verdict::allow().deny("", "no")) };
    Validator::new(name, refuse)
}

fn operator(world: &World) -> Operator {
    Operator::new("shop", world.client()).validator(refusing::<Foo>("never"))
}

fn of_kind(yaml: &str, kind: &str) -> Vec<Value> {
    let mut objects = documents(yaml);
    objects.retain(|object| object["kind"] == kind);
    objects
}

#[tokio::test]
async fn the_manifests_lead_to_a_pod_that_is_replaced_without_a_gap() {
    let world = World::new().await;
    let operator = operator(world).settings(flags("--namespace a,b --webhook-address :10250"));
    let mut install = Install::new("image");
    install.name = Some("renamed".into());
    install.own_namespace = "system".into();
    let yaml = operator.manifests(&install).unwrap();
    assert!(!yaml.contains("caBundle"));

    let spec = &of_kind(&yaml, "Deployment")[0]["spec"];
    let container = &spec["template"]["spec"]["containers"][0];
    assert_eq!(spec["strategy"]["rollingUpdate"]["maxUnavailable"], 0);
    assert_eq!(
        container["readinessProbe"]["httpGet"]["path"],
        "/readyz/webhooks"
    );
    for flag in ["--leader-elect", "--webhook-service=renamed-webhook"] {
        assert!(container["args"].as_array().unwrap().contains(&json!(flag)));
    }
    let service = &of_kind(&yaml, "Service")[0];
    assert_eq!(
        service["spec"]["selector"],
        spec["template"]["metadata"]["labels"]
    );
    let port = &service["spec"]["ports"][0];
    assert_eq!(
        container["ports"][1],
        json!({"name": port["targetPort"], "containerPort": 10250})
    );

    let webhook = &of_kind(&yaml, "ValidatingWebhookConfiguration")[0]["webhooks"][0];
    let reference = json!({"name": service["metadata"]["name"], "namespace": "system",
        "port": port["port"], "path": "/validate/never.foos.test.example.com"});
    assert_eq!(webhook["clientConfig"]["service"], reference);
    let watched =
        json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["a", "b"]});
    assert_eq!(
        webhook["namespaceSelector"]["matchExpressions"],
        json!([watched])
    );
}

#[tokio::test]
async fn by_default_an_operator_that_is_down_blocks_nothing_that_it_needs_to_come_back() {
    let (home, other) = (World::new().await, World::new().await);
    // The selector keeps these cluster-wide webhooks from the objects of other tests.
    let selector = format!("test={}", home.namespace());
    let build = |client| {
        let operator = Operator::new("shop", client)
            .validator(refusing::<Pod>("pods").object_selector(&selector))
            .validator(refusing::<PriorityClass>("classes").object_selector(&selector))
            .uses(lapstrake::Right::of::<PriorityClass>(&["create"]));
        Ok(operator)
    };
    let running = Running::new(home.install_cluster_wide(build).await.unwrap());
    home.wait_for_webhooks(&running.operator).await.unwrap();
    running.stop().await;

    let dry_run = kube::api::PostParams {
        dry_run: true,
        ..Default::default()
    };
    let metadata = json!({"name": "it", "labels": {"test": home.namespace()}});
    let spec = json!({"containers": [{"name": "main", "image": "shop"}]});
    let pod: Pod = typed(json!({"metadata": metadata, "spec": spec}));
    for (namespace, is_blocked) in [
        (home.namespace(), false),
        ("kube-system", false),
        (other.namespace(), true),
    ] {
        let pods = Api::namespaced(home.admin(), namespace);
        let result = pods.create(&dry_run, &pod).await;
        assert_eq!(result.is_err(), is_blocked, "{namespace}: {result:?}");
    }
    let class: PriorityClass = typed(json!({"metadata": metadata, "value": 1}));
    let as_operator = Api::all(home.client_as("operator-under-test").unwrap());
    as_operator.create(&dry_run, &class).await.unwrap();
    let error = Api::all(home.admin())
        .create(&dry_run, &class)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("failed calling webhook"),
        "{error}"
    );
}

#[tokio::test]
async fn with_cert_manager_the_pod_mounts_the_certificate_and_may_touch_no_secret() {
    let world = World::new().await;
    let mut install = Install::new("image");
    install.cert_manager = true;
    let yaml = operator(world).manifests(&install).unwrap();

    let certificate = &of_kind(&yaml, "Certificate")[1];
    assert_eq!(
        certificate["spec"]["dnsNames"],
        json!(["shop-webhook.default.svc"])
    );
    let pod = &of_kind(&yaml, "Deployment")[0]["spec"]["template"]["spec"];
    assert_eq!(
        pod["volumes"][0]["secret"]["secretName"],
        certificate["spec"]["secretName"]
    );
    let folder = pod["containers"][0]["volumeMounts"][0]["mountPath"]
        .as_str()
        .unwrap();
    assert!(yaml.contains(&format!("--webhook-certificates={folder}")));
    let configuration = &of_kind(&yaml, "ValidatingWebhookConfiguration")[0];
    let annotations = &configuration["metadata"]["annotations"];
    assert_eq!(
        annotations["cert-manager.io/inject-ca-from"],
        "default/shop-webhook"
    );
    assert!(!yaml.contains("secrets") && !yaml.contains("webhookconfigurations"));
}

#[tokio::test]
async fn olm_gets_webhook_definitions_unless_it_could_not_honour_them() {
    let world = World::new().await;
    let mut install = Install::new("image");
    install.olm = Some("1.0.0".into());
    let yaml = operator(world).manifests(&install).unwrap();
    let definition = &documents(&yaml)[0]["spec"]["webhookdefinitions"][0];
    assert_eq!(definition["type"], "ValidatingAdmissionWebhook");
    assert_eq!(
        definition["webhookPath"],
        "/validate/never.foos.test.example.com"
    );
    assert_eq!(
        (&definition["deploymentName"], &definition["targetPort"]),
        (&json!("shop"), &json!(9443))
    );
    assert!(yaml.contains("--webhook-certificates=/tmp/k8s-webhook-server/serving-certs"));

    let conditional = refusing::<Foo>("some").match_condition("a", "true");
    let error = operator(world).validator(conditional).manifests(&install);
    assert_says(
        &error.unwrap_err(),
        ErrorKind::Config,
        &["\"some\"", "conditions"],
    );
    let error = operator(world)
        .validator(refusing::<Pod>("pods"))
        .manifests(&install);
    assert_says(&error.unwrap_err(), ErrorKind::Config, &["ignore_failures"]);
}

#[tokio::test]
async fn a_webhook_that_could_not_work_is_refused_with_the_cause() {
    let world = World::new().await;
    let with = |validator: Validator<Foo>| operator(world).validator(validator);
    let valid = || refusing::<Foo>("valid");
    for (operator, cause) in [
        (with(refusing("Not a name")), "none can have that name"),
        (with(refusing("never")), "two webhooks"),
        (with(valid().on([])), "no operation"),
        (
            with(valid().timeout(Duration::from_secs(31))),
            "from 1 to 30",
        ),
        (with(valid().timeout(1500 * MS)), "whole seconds"),
        (with(valid().object_selector("a in b")), "malformed"),
        (
            with(valid()).settings(flags("--webhook-service 1st")),
            "no Service",
        ),
        (
            with(valid()).settings(flags("--webhook-certificate-lifetime 1s")),
            "at least 10s",
        ),
    ] {
        let error = operator.manifests(&Install::new("image")).unwrap_err();
        assert_says(&error, ErrorKind::Config, &[cause]);
        let error = operator.run_until(async {}).await.unwrap_err();
        assert_says(&error, ErrorKind::Config, &[cause]);
    }
    for (flag, cause) in [
        ("--webhook-address 127.0.0.1:9443", "cannot reach"),
        ("--admin-address 127.0.0.1:8081", "could not tell"),
    ] {
        let error = operator(world)
            .settings(flags(flag))
            .manifests(&Install::new("image"));
        assert_says(&error.unwrap_err(), ErrorKind::Config, &[cause]);
    }
}

#[tokio::test]
async fn the_crds_command_gives_the_crds_of_the_manifests_for_the_same_flags() {
    let crds_of = async |line: String| {
        let mut command = example("versions");
        let command = command.args(line.split_whitespace());
        let (success, output, errors) = finish(command.spawn().unwrap()).await;
        assert!(success, "{line}: {errors}");
        of_kind(&output, "CustomResourceDefinition")
    };
    let mut seen = Vec::new();
    for flags in [
        "",
        "--own-namespace home",
        "--webhook-service hooks",
        "--cert-manager",
        "--cert-manager --name other",
    ] {
        let crds = crds_of(format!("crds {flags}")).await;
        let shipped = crds_of(format!("manifests --image i {flags}")).await;
        assert_eq!(crds, shipped, "{flags}");
        assert!(!seen.contains(&crds), "{flags} changed nothing");
        seen.push(crds);
    }
}

#[tokio::test]
async fn the_example_upgrades_its_api_under_the_service_account_of_its_manifests() {
    let (success, output, errors) = finish(example("versions").spawn().unwrap()).await;
    assert!(success, "{output}\n{errors}");
    assert!(output.ends_with("All outcomes held.\n"), "{output}");
}
