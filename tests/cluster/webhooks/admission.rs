//! Validators and mutators, as the API server calls them.

use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
};
use lapstrake::webhook::{Mutation, Mutator, Operation, Review, Validator, Verdict};
use serde::{Deserialize, Serialize};

use super::*;

/// Denies the value `bad`, and warns of the value `odd`.
async fn judge(review: Review<Foo>) -> Result<Verdict> {
    let spec = &review.object().spec;
    Ok(Verdict::allow()
        .deny_if(spec.value == "bad", "spec.value", "must not be bad")
        .deny_if(spec.count > Some(9), "spec.count", "must be at most 9")
        .warn_if(
            spec.value == "odd",
            "spec.value is odd,\nand may be refused soon",
        ))
}

fn foo(name: &str, value: &str) -> Foo {
    typed(json!({"metadata": {"name": name}, "spec": {"value": value}}))
}

impl World {
    /// Creates an object, and returns the API server's message if that is refused.
    async fn refusal_of<K>(&self, object: &K) -> Option<String>
    where
        K: Object<Scope = k8s_openapi::NamespaceResourceScope>,
    {
        let api = Api::<K>::default_namespaced(self.admin());
        let created = api.create(&PostParams::default(), object).await;
        created.err().map(|error| error.to_string())
    }

    async fn try_patch(&self, name: &str, patch: Value) -> kube::Result<DynamicObject> {
        let resource = kube::api::ApiResource::erase::<Foo>(&());
        let api = Api::<DynamicObject>::default_namespaced_with(self.admin(), &resource);
        api.patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
    }
}

#[tokio::test]
async fn a_denial_names_its_fields_and_kubectl_shows_warnings() {
    let world = World::new().await;
    let _running = world
        .serve(|operator| operator.validator(Validator::new("sane", judge)))
        .await;
    world.create("a").await;

    let edit = json!({"spec": {"value": "bad", "count": 10}});
    let Err(kube::Error::Api(status)) = world.try_patch("a", edit).await else {
        panic!("the edit is allowed");
    };
    assert_eq!((status.code, &*status.reason), (422, "Invalid"));
    assert!(
        status
            .message
            .contains("\"sane.foos.test.example.com\" denied")
    );
    let causes = status.details.unwrap().causes;
    let fields: Vec<&str> = causes.iter().map(|cause| &*cause.field).collect();
    assert_eq!(fields, ["spec.value", "spec.count"]);

    let plane = ControlPlane::shared().await.unwrap();
    let kubectl = async |value: &str| {
        let mut command = tokio::process::Command::new(plane.kubectl().unwrap());
        command.arg("--kubeconfig").arg(plane.kubeconfig());
        let folder = tempfile::tempdir().unwrap();
        command.arg("--cache-dir").arg(folder.path());
        command.args([
            "-n",
            world.namespace(),
            "patch",
            "foos.test.example.com",
            "a",
        ]);
        command.args([
            "--type=merge",
            "-p",
            &json!({"spec": {"value": value}}).to_string(),
        ]);
        String::from_utf8(command.output().await.unwrap().stderr).unwrap()
    };
    let warning = "Warning: spec.value is odd, and may be refused soon\n";
    assert_eq!(kubectl("odd").await, warning);
    let denial = "The Foo \"a\" is invalid: spec.value: must not be bad\n";
    assert_eq!(kubectl("bad").await, denial);
}

#[tokio::test]
async fn a_review_shows_the_operation_the_old_object_the_user_and_the_dry_run_flag() {
    let world = World::new().await;
    let seen = leak(Mutex::new(Vec::new()));
    let note = move |review: Review<Foo>| async move {
        let old = review.old().map(|old| old.spec.value.clone());
        let user = review.user().username.clone().unwrap();
        let flags = (review.is_dry_run(), review.is_status(), user.is_empty());
        let value = &review.object().spec.value;
        seen.lock().push(format!(
            "{:?} {old:?} {value} {flags:?}",
            review.operation()
        ));
        Result::<_>::Ok(Verdict::allow())
    };
    let all = [Operation::Create, Operation::Update, Operation::Delete];
    let validator = Validator::new("note", note).on(all).on_status();
    let _running = world.serve(|operator| operator.validator(validator)).await;

    let api = Api::<Foo>::default_namespaced(world.admin());
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    api.create(&dry_run, &foo("a", "trial")).await.unwrap();
    world.create("a").await;
    world.edit("a", "second").await;
    let status = Patch::Merge(json!({"status": {"count": 1}}));
    api.patch_status("a", &Default::default(), &status)
        .await
        .unwrap();
    world.delete::<Foo>("a").await;
    assert_eq!(
        *seen.lock(),
        [
            "Create None trial (true, false, false)",
            "Create None first (false, false, false)",
            "Update Some(\"first\") second (false, false, false)",
            "Update Some(\"second\") second (false, true, false)",
            "Delete None second (false, false, false)",
        ]
    );
}

/// A type that knows only a part of its kind, and fills in zeros for what is missing.
#[derive(kube::CustomResource, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(group = "admission.example.com", version = "v1", kind = "Part")]
#[kube(namespaced, schema = "disabled")]
#[serde(default)]
struct PartSpec {
    replicas: u32,
    paused: bool,
    tls: Tls,
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Tls {
    enabled: bool,
    mode: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Port {
    name: String,
    number: u16,
}

#[tokio::test]
async fn a_mutator_changes_only_what_it_means_to_and_leaves_a_wrong_type_to_the_schema() {
    let world = World::new().await;
    let mut crd = open_crd("admission.example.com", "Part", &["v1"]);
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] = json!({"spec": {
        "type": "object", "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"replicas": {"type": "integer"}},
    }});
    world.install_crd(&typed(crd)).await.unwrap();
    let fill_in = |review: Review<Part>| async move {
        let mut part = review.object().clone();
        part.spec.tls.mode = "strict".into();
        part.spec.ports.retain(|port| port.name != "debug");
        for port in &mut part.spec.ports {
            port.number = port.number.max(80);
        }
        Result::<_>::Ok(Mutation::to(part))
    };
    let mutator = Mutator::new("defaults", fill_in).reinvoke_if_needed();
    let _running = world.serve(|operator| operator.mutator(mutator)).await;

    let part = |spec: Value| {
        json!({"apiVersion": "admission.example.com/v1", "kind": "Part",
            "metadata": {"name": "a"}, "spec": spec})
    };
    let ports = json!([{"name": "debug", "x": 1}, {"name": "web", "x": 2}, {"name": "tls", "number": 443, "x": 3}]);
    let applied = part(json!({"unknown": {"zero": 0}, "ports": ports}));
    let stored = world.apply(&applied).await.unwrap();
    let ports =
        json!([{"name": "web", "number": 80, "x": 2}, {"name": "tls", "number": 443, "x": 3}]);
    let expected = json!({"unknown": {"zero": 0}, "ports": ports, "tls": {"mode": "strict"}});
    assert_eq!(stored.decode::<Value>().unwrap()["spec"], expected);

    let resource = kube::api::ApiResource::erase::<Part>(&());
    let api = Api::<DynamicObject>::default_namespaced_with(world.admin(), &resource);
    let wrong = Patch::Merge(json!({"spec": {"replicas": "many"}}));
    let error = api
        .patch("a", &Default::default(), &wrong)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("must be of type integer"),
        "{error}"
    );
}

#[tokio::test]
async fn an_object_that_a_new_validator_refuses_can_still_be_corrected_and_deleted() {
    let world = World::new().await;
    for name in ["bad", "undecodable", "corrected"] {
        let mut object = foo(name, "bad");
        object.metadata.finalizers = Some(vec![FINALIZER.into()]);
        let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "x", "uid": "1"});
        object.metadata.owner_references = Some(vec![typed(owner)]);
        world.post(object).await;
    }
    for name in ["undecodable", "corrected"] {
        world
            .try_patch(name, json!({"spec": {"count": -1}}))
            .await
            .unwrap();
    }
    let count = |review: Review<Foo>| async move {
        let mut object = review.object().clone();
        object.spec.count.get_or_insert(1);
        Result::<_>::Ok(Mutation::to(object))
    };
    let validator = Validator::new("sane", judge).on([Operation::Update]);
    let add = |operator: Operator| {
        operator
            .validator(validator)
            .mutator(Mutator::new("count", count))
    };
    let _running = world.serve(add).await;

    let label = json!({"metadata": {"labels": {"a": "b"}}});
    let error = world.try_patch("undecodable", label).await.unwrap_err();
    assert!(
        error.to_string().contains("`spec.count` does not fit"),
        "{error}"
    );
    let correction = json!({"spec": {"value": "good", "count": 2}});
    world.try_patch("corrected", correction).await.unwrap();

    for name in ["bad", "undecodable"] {
        world.delete::<Foo>(name).await;
        let smuggled = json!({"metadata": {"finalizers": null}, "spec": {"count": 10}});
        world.try_patch(name, smuggled).await.unwrap_err();
        for field in ["ownerReferences", "finalizers"] {
            world
                .try_patch(name, json!({"metadata": {field: null}}))
                .await
                .unwrap();
        }
    }
    assert_eq!(world.names::<Foo>().await, ["corrected"]);
}

#[tokio::test]
async fn a_validator_can_ask_to_see_finalizers() {
    let world = World::new().await;
    world.post(foo("a", "bad")).await;
    let validator = Validator::new("sane", judge).on_finalizers();
    let _running = world.serve(|operator| operator.validator(validator)).await;
    let finalizer = json!({"metadata": {"finalizers": [FINALIZER]}});
    world.try_patch("a", finalizer).await.unwrap_err();
}

/// Fails in the way that the value names.
async fn unreliable(review: Review<ConfigMap>) -> Result<Verdict> {
    match value_of(review.object()) {
        "panic" => panic!("out of cheese"),
        "error" => Err("the registry is down".into()),
        "hang" => std::future::pending().await,
        _ => Ok(Verdict::allow()),
    }
}

#[tokio::test]
async fn a_fault_refuses_one_write_with_its_reason_unless_failures_are_ignored() {
    let world = World::new().await;
    let validator = |name: &str| {
        let limit = ServiceBuilder::new().timeout(100 * MS);
        let selector = format!("policy={name}");
        Validator::new(name, unreliable)
            .layer(limit)
            .object_selector(&selector)
    };
    let unlimited = Validator::new("unlimited", unreliable).object_selector("policy=unlimited");
    let add = |operator: Operator| {
        operator
            .validator(validator("fail"))
            .validator(validator("ignore").ignore_failures())
            .validator(unlimited.timeout(Duration::from_secs(1)))
    };
    let _running = world.serve(add).await;
    let refusal = async |policy: &str, value: &str| {
        let mut object = config_map(&format!("{policy}-{value}"), value);
        object.labels_mut().insert("policy".into(), policy.into());
        world.refusal_of(&object).await
    };

    for (value, reason) in [
        ("panic", "panicked: out of cheese"),
        ("error", "the registry is down"),
        ("hang", "request timed out"),
    ] {
        let message = refusal("fail", value).await.unwrap();
        assert!(message.contains(reason), "{message}");
        assert_eq!(refusal("ignore", value).await, None);
    }
    assert_eq!(refusal("fail", "fine").await, None);
    assert_eq!(warned("a webhook has failed").len(), 6);

    // On a slow machine the API server may give up first, and the function is cancelled either way.
    let message = refusal("unlimited", "hang").await.unwrap();
    assert!(message.contains("has not answered within 1s") || message.contains("deadline"));
}

#[tokio::test]
async fn selectors_and_conditions_keep_requests_from_a_webhook() {
    let world = World::new().await;
    let validator = Validator::new("sane", judge)
        .object_selector("tier in (web, db)")
        .object_selector("!exempt")
        .match_condition("not-scratch", "!object.metadata.name.startsWith('scratch')");
    let elsewhere = Validator::new("elsewhere", judge).namespace_selector("env=production");
    let add = |operator: Operator| operator.validator(validator).validator(elsewhere);
    let _running = world.serve(add).await;

    for (name, labels, is_seen) in [
        ("web", json!({"tier": "web"}), true),
        ("cache", json!({"tier": "cache"}), false),
        ("exempt", json!({"tier": "web", "exempt": ""}), false),
        ("scratch", json!({"tier": "web"}), false),
    ] {
        let mut object = foo(name, "bad");
        object.metadata.labels = typed(labels);
        assert_eq!(world.refusal_of(&object).await.is_some(), is_seen, "{name}");
    }
}

#[tokio::test]
async fn a_validator_reads_the_caches_of_a_controller() {
    let world = World::new().await;
    world.post(config_map("known", "")).await;
    let build = |client| {
        let controller = Controller::<Foo>::new("operator", client).owns::<ConfigMap>();
        let reader = controller.reader();
        let exists = move |review: Review<Foo>| {
            let object = review.object();
            let get = reader.get::<ConfigMap>(&object.spec.value);
            let get = get.in_namespace(object.namespace().unwrap());
            async move {
                let is_missing = get.await?.is_none();
                Result::<_>::Ok(Verdict::allow().deny_if(is_missing, "spec.value", "is unknown"))
            }
        };
        let pipeline = controller.build(ServiceBuilder::new(), no_handler)?;
        Ok(pipeline
            .into_operator()
            .validator(Validator::new("exists", exists)))
    };
    let running = Running::new(world.install(build).await.unwrap());
    world.wait_for_webhooks(&running.operator).await.unwrap();

    assert_eq!(world.refusal_of(&foo("a", "known")).await, None);
    assert!(
        world
            .refusal_of(&foo("b", "other"))
            .await
            .unwrap()
            .contains("is unknown")
    );
    assert!(
        world
            .requests(|sent| sent.is("get", "configmaps"))
            .is_empty()
    );
}

/// Starts an operator with an inspector, and has its webhooks deny, fail and allow.
async fn inspected(world: &World) -> Running {
    let quote = |review: Review<Secret>| async move {
        let password = review.object().data.as_ref().unwrap()["password"].clone();
        let password = String::from_utf8(password.0).unwrap();
        match &*review.object().name_any() {
            "failed" => Err(format!("cannot hash {password}").into()),
            _ => Result::<_>::Ok(Verdict::allow().deny("data", format!("{password} is weak"))),
        }
    };
    let markup = |_: Review<ConfigMap>| async {
        Result::<_>::Ok(Verdict::allow().deny("data", "<img src=x> is no value"))
    };
    let add = |operator: Operator| {
        operator
            .validator(Validator::new("sane", judge))
            .validator(Validator::new("strong", quote))
            .validator(Validator::new("markup", markup))
    };
    let operator = world.install_webhooks(add).await;
    let running = Running::new(operator.settings(flags("--inspector :0")));
    world.wait_for_webhooks(&running.operator).await.unwrap();

    world.create("a").await;
    world.refusal_of(&foo("b", "bad")).await.unwrap();
    world.refusal_of(&config_map("c", "")).await.unwrap();
    for name in ["denied", "failed"] {
        let secret = json!({"metadata": {"name": name}, "stringData": {"password": "hunter2"}});
        world.refusal_of::<Secret>(&typed(secret)).await.unwrap();
    }
    running
}

#[tokio::test]
async fn reviews_are_traced_counted_and_inspected_but_never_with_a_secrets_value() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let world = World::new().await;
    let running = inspected(world).await;

    let (_, page) = http_get(&format!("{}api/overview", running.inspector().await)).await;
    let overview: Value = page.parse().unwrap();
    let sane = &overview["webhooks"]["each"][0];
    assert_eq!(sane["counts"], json!({"allowed": 1, "denied": 1}));
    assert_eq!(sane["refusals"][0]["reason"], "spec.value: must not be bad");
    assert_eq!(
        sane["refusals"][0]["object"],
        format!("Foo {}/b", world.namespace())
    );

    let metrics = recorder.handle().render();
    let labels = "webhook=\"/validate/sane.foos.test.example.com\",outcome=\"denied\"";
    assert!(metrics.contains(&format!("lapstrake_webhook_reviews_total{{{labels}}} 1")));
    until_logged("lapstrake.webhook.operation=\"create\"").await;
    assert_eq!(warned("a webhook has failed").len(), 1);
    assert!(
        !page.contains("hunter2") && logged("hunter2").is_empty(),
        "{page}"
    );
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_browser_shows_why_a_write_was_refused_and_markup_stays_text() {
    let running = inspected(World::new().await).await;
    let page = browse(&running.inspector().await).await;
    assert!(page.contains("spec.value: must not be bad"), "{page}");
    assert!(
        page.contains("&lt;img src=x") && !page.contains("<img"),
        "{page}"
    );
}
