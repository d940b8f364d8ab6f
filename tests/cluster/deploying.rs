//! Manifests, and the check of a cluster against them. The demo, in `examples`, runs on nothing but such rights.

use std::process::Stdio;

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Node, Pod},
};
use kube::{Api, api::PostParams};
use lapstrake::{Cluster, Handler, Install, Namespaces};
use tokio::io::AsyncWriteExt;

use crate::{
    examples::{example, finish},
    support::*,
};

async fn webpage(line: &str) -> (bool, String, String) {
    let kubeconfig = ControlPlane::shared().await.unwrap().kubeconfig();
    let mut command = example("webpage");
    command.args(line.split_whitespace());
    if line.starts_with("check") {
        command.env("KUBECONFIG", kubeconfig);
    }
    finish(command.spawn().unwrap()).await
}

/// Go's YAML parser takes more words for numbers and booleans than ours does.
async fn kubectl_apply(yaml: &str) {
    let (plane, home) = (
        ControlPlane::shared().await.unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let mut kubectl = tokio::process::Command::new(plane.kubectl().unwrap());
    kubectl.args(["apply", "--validate=strict", "-f", "-"]);
    kubectl
        .env("KUBECONFIG", plane.kubeconfig())
        .env("HOME", home.path());
    let mut kubectl = kubectl
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    kubectl
        .stdin
        .take()
        .unwrap()
        .write_all(yaml.as_bytes())
        .await
        .unwrap();
    let (success, _, log) = finish(kubectl).await;
    assert!(success && log.is_empty(), "{log}{yaml}");
}

fn operator<K: Object>(controller: Controller<K>) -> Operator {
    controller
        .build(ServiceBuilder::new(), no_handler)
        .unwrap()
        .into_operator()
}

fn install(world: &World, change: impl FnOnce(&mut Install)) -> Install {
    let mut install = Install::new("image");
    install.own_namespace = world.namespace().into();
    change(&mut install);
    install
}

#[tokio::test]
async fn the_check_passes_on_the_generated_rights_and_names_any_one_rule_that_is_taken_away() {
    let world = World::new().await;
    let home = world.namespace();
    let (success, yaml, log) = webpage(&format!(
        "manifests --image i --own-namespace {home} --namespace {home} --replicas 2"
    ))
    .await;
    assert!(success, "{log}");
    let line = format!("check --account {home}/webpage --namespace {home} --leader-elect");
    let until = async |passes: bool, text: &str| {
        let check = || async {
            let (success, out, log) = webpage(&line).await;
            if success == passes && out.contains(text) {
                Ok(out)
            } else {
                Err(out + &log)
            }
        };
        eventually(text, check).await.unwrap()
    };
    until(false, "Add these rules to a Role").await;
    world.apply_yaml(&yaml).await.unwrap();
    until(true, "Nothing is missing.").await;

    let roles: Vec<Value> = documents(&yaml)
        .into_iter()
        .filter(|document| document.get("rules").is_some())
        .collect();
    let [role] = &roles[..] else { panic!("{yaml}") };
    let rules = role["rules"].as_array().unwrap();
    assert_eq!((&role["kind"], rules.len()), (&json!("Role"), 10));
    for rule in rules {
        let mut fewer = role.clone();
        fewer["rules"] = rules
            .iter()
            .filter(|other| *other != rule)
            .cloned()
            .collect();
        world.apply(&fewer).await.unwrap();
        let out = until(false, &format!("there:\n  - {rule}\nThe operator")).await;
        assert!(out.contains(&format!("in namespace {home}")), "{out}");
    }
}

#[tokio::test]
async fn the_check_names_missing_kinds_and_how_to_add_them() {
    let world = World::new().await;
    let source = |group: &str, kind| {
        Source::untyped(Kind::new(
            format!("{group}/v1"),
            kind,
            format!("{}s", str::to_lowercase(kind)),
        ))
    };
    let controller = world
        .controller()
        .watches(source("ours.example.com", "Our"))
        .watches(source("theirs.example.com", "Their"));
    let operator = operator(controller.watches(source("apps", "Dream"))).crd(typed(open_crd(
        "ours.example.com",
        "Our",
        &["v1"],
    )));
    let found = operator.check().await.unwrap();
    let lines = [
        "The kind Dream (apps/v1) is missing: this version of Kubernetes does not serve it, or has it turned off.",
        "The kind Our (ours.example.com/v1) is missing: apply what this program's `crds` prints.",
        "The kind Their (theirs.example.com/v1) is missing: install the operator or the CRD that defines it.",
        "The operator would not work.",
    ];
    assert_eq!(
        found.into_result().unwrap_err().to_string(),
        lines.join("\n")
    );
    world.apply_yaml(&operator.crds().unwrap()).await.unwrap();
    assert!(!operator.check().await.unwrap().to_string().contains("Our"));
}

#[tokio::test]
async fn each_right_is_granted_where_it_is_used_and_no_wider() {
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("far", (), |_, ()| Secret::default())
        .in_namespaces(["away"]);
    flow.apply("edge", (), |_, ()| Service::default())
        .in_cluster(&Cluster::new("edge", world.client()));
    let controller = Controller::<Foo>::new("operator", world.client())
        .namespaces(["a"])
        .owns::<Deployment>()
        .watches(Source::<Deployment>::new().in_all_namespaces())
        .uses(Right::of::<Node>(&["get"]))
        .uses(Right::of::<Pod>(&["create"]).subresource("eviction"))
        .uses(
            Right::of::<Secret>(&["get"])
                .named(["licence"])
                .in_own_namespace(),
        );
    let stack = ServiceBuilder::new()
        .layer(EventsLayer::new())
        .layer(FinalizerLayer::new(FINALIZER))
        .layer(flow);
    let full = controller
        .build(stack, no_handler)
        .unwrap()
        .into_operator()
        .crd(Foo::crd());
    let expected = [
        "*: nodes get",
        "*: deployments get,list,watch",
        "a: configmaps create,delete,get,list,patch,watch",
        "a: pods/eviction create",
        "a: deployments create,delete,patch",
        "a: events create,patch",
        "a: foos get,list,patch,watch",
        "a: foos/finalizers update",
        "a: foos/status patch",
        "away: secrets create,delete,get,list,patch,watch",
        "default: secrets get licence",
        "locks: leases create",
        "locks: leases get,update operator",
    ];
    assert_eq!(
        granted(&full.settings(flags("--leader-elect --lease-namespace locks"))),
        expected
    );

    let bare = || Controller::<Foo>::new("operator", world.client());
    assert_eq!(granted(&operator(bare())), ["*: foos get,list,watch"]);
    let on_none = bare().uses(Right::of::<Secret>(&["get"]).named([""; 0]));
    assert_eq!(granted(&operator(on_none)), ["*: foos get,list,watch"]);
    let labelled = operator(bare().namespaces(Namespaces::labelled("a=b".parse().unwrap())));
    assert_eq!(
        granted(&labelled),
        ["*: namespaces list,watch", "*: foos get,list,watch"]
    );
    assert_eq!(
        granted(&labelled.settings(flags("--namespace b,c"))),
        ["b: foos get,list,watch", "c: foos get,list,watch"]
    );
    let global =
        operator(Controller::<Globe>::new("operator", world.client()).uses(Right::events()));
    assert_eq!(
        granted(&global),
        ["*: globes get,list,watch", "default: events create,patch"]
    );
}

#[tokio::test]
async fn the_server_takes_every_form_and_its_pods_are_restricted_and_start_with_the_same_settings()
{
    let world = World::new().await;
    let restricted = json!({"pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"});
    world
        .patch::<k8s_openapi::api::core::v1::Namespace>(
            world.namespace(),
            json!({"metadata": {"labels": restricted}}),
        )
        .await;
    let given = "--selector a!=b,!c --drain-limit 1m30s --tolerant";
    let operator =
        operator(Controller::<Foo>::new("operator", world.client())).settings(flags(given));
    for (name, replicas, shards, more) in [
        ("one", 1, None, ""),
        ("two", 2, None, "--leader-elect"),
        ("parts", 1, Some(3), "--leader-elect --shard 2/3"),
    ] {
        let install = install(world, |install| {
            (install.name, install.replicas, install.shards) = (Some(name.into()), replicas, shards)
        });
        kubectl_apply(&operator.manifests(&install).unwrap()).await;
        let spec = match shards {
            Some(_) => json!(world.get::<StatefulSet>(name).await.spec),
            None => json!(world.get::<Deployment>(name).await.spec),
        };
        assert_eq!(spec["replicas"], shards.unwrap_or(replicas));
        assert_eq!(spec["strategy"]["type"] == "Recreate", name == "one");
        let pod: Pod = typed(json!({"metadata": {"name": name}, "spec": spec["template"]["spec"]}));
        let pod = Api::<Pod>::default_namespaced(world.admin())
            .create(&PostParams::default(), &pod)
            .await
            .unwrap();
        let container = &json!(pod.spec)["containers"][0];
        let line = Vec::from_iter(
            container["args"]
                .as_array()
                .unwrap()
                .iter()
                .map(|arg| arg.as_str().unwrap().replace("$(SHARD)", "2")),
        );
        let settings = <lapstrake::Settings as clap::Parser>::parse_from(&line);
        assert_eq!(
            (&*line[0], &settings),
            (
                "run",
                &flags(&format!("{given} {more} --admin-address :8081"))
            )
        );
        assert_eq!(
            [&container["livenessProbe"], &container["readinessProbe"]]
                .map(|probe| &probe["httpGet"]["path"]),
            ["/healthz", "/readyz"]
        );

        let controller = Controller::<Foo>::new("operator", world.client_as(name).unwrap());
        let as_installed = self::operator(controller).settings(settings);
        let check = || async { as_installed.check().await?.into_result() };
        eventually("its rights", check).await.unwrap();
    }
}

#[tokio::test]
async fn a_cluster_service_version_lists_owned_required_and_native_kinds_and_both_sorts_of_rights()
{
    let world = World::new().await;
    let controller = Controller::<Foo>::new("operator", world.client())
        .owns::<ConfigMap>()
        .watches(Source::<Globe>::new());
    let yaml = operator(controller.uses(Right::of::<Foo>(&[]).subresource("scale")))
        .crd(Foo::crd())
        .manifests(&install(world, |install| {
            install.olm = Some("1.2.0-rc.1+B5".into())
        }));
    let [listed] = &documents(&yaml.unwrap())[..] else {
        panic!()
    };
    let (spec, kind) = (
        &listed["spec"],
        |kind: &str| json!([{"name": format!("{}s.test.example.com", kind.to_lowercase()), "version": "v1", "kind": kind}]),
    );
    assert_eq!(
        spec["customresourcedefinitions"],
        json!({"owned": kind("Foo"), "required": kind("Globe")})
    );
    assert_eq!(
        spec["nativeAPIs"],
        json!([{"group": "", "version": "v1", "kind": "ConfigMap"}])
    );
    let strategy = &spec["install"]["spec"];
    let resources = |sort: &str| {
        Value::from_iter(
            strategy[sort][0]["rules"]
                .as_array()
                .unwrap()
                .iter()
                .map(|rule| rule["resources"][0].clone()),
        )
    };
    assert_eq!(
        resources("permissions"),
        json!(["configmaps", "foos", "foos/finalizers", "foos/status"])
    );
    assert_eq!(resources("clusterPermissions"), json!(["globes"]));

    // OLM is not here, so the server checks the metadata, and the Deployment that OLM would make.
    world
        .apply(&open_crd(
            "operators.coreos.com",
            "ClusterServiceVersion",
            &["v1alpha1"],
        ))
        .await
        .unwrap();
    assert_eq!(
        world.apply(listed).await.unwrap().key().name(),
        "operator.v1.2.0-rc.1-b5"
    );
    world
        .post::<Deployment>(typed(
            json!({"metadata": {"name": "operator"}, "spec": strategy["deployments"][0]["spec"]}),
        ))
        .await;
}

#[tokio::test]
async fn olm_waits_for_no_crd_of_a_kind_that_has_none() {
    let world = World::new().await;
    let mut controller = Controller::<Foo>::new("operator", world.client());
    // No group that the server itself serves has a CRD, whatever its version.
    let mut groups = Vec::new();
    for group in world.admin().list_api_groups().await.unwrap().groups {
        if group.name.ends_with(".k8s.io") && !group.name.starts_with("gateway.") {
            groups.push(group.name);
        }
    }
    assert!(groups.contains(&"authorization.k8s.io".into()));
    groups.extend(["metrics.k8s.io".into(), "own.example.com".into()]);
    for group in &groups {
        let kind = Kind::new(format!("{group}/v1"), "Thing", "things");
        controller = controller.uses(Right::untyped(kind, &["get"]));
    }
    let install = install(world, |install| {
        install.olm = Some("1.0.0".into());
        install.aggregated_groups = vec!["own.example.com".into()];
    });
    let yaml = operator(controller).crd(Foo::crd()).manifests(&install);
    let spec = &documents(&yaml.unwrap())[0]["spec"];
    assert_eq!(spec["customresourcedefinitions"]["required"], json!([]));
    assert_eq!(spec["nativeAPIs"].as_array().unwrap().len(), groups.len());
}

#[tokio::test]
async fn an_operator_that_grants_more_than_it_has_is_told_so_by_the_check_and_by_the_error() {
    use k8s_openapi::api::rbac::v1::{Role, RoleBinding};

    for may_escalate in [false, true] {
        let world = World::new().await;
        let build = |client| {
            let mut controller = Controller::<Foo>::new("operator", client)
                .owns::<Role>()
                .owns::<RoleBinding>();
            if may_escalate {
                controller = controller.uses(Right::of::<Role>(&["escalate", "bind"]));
            }
            let grant = async |object: Arc<Foo>, cx: Context| {
                let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]});
                cx.apply_owned(typed::<Role>(json!({"rules": [rule]})))
                    .await?;
                show(&object, &cx, "granted").await
            };
            let stack = filtered().layer(StatusLayer::new().ready_condition());
            Ok(controller.build(stack, grant)?.into_operator())
        };
        let operator = world.install(build).await.unwrap();
        let report = operator.check().await.unwrap().into_result().unwrap();
        for fix in [r#"<Role>(&["escalate"])"#, r#"<Role>(&["bind"])"#] {
            assert_eq!(report.to_string().contains(fix), !may_escalate, "{report}");
        }
        let _running = Running::new(operator);
        world.create("a").await;
        if may_escalate {
            world.ready("a").await;
        } else {
            world.says("a", "declare `escalate`").await;
        }
    }
}

#[tokio::test]
async fn names_and_images_stay_text() {
    let world = World::new().await;
    let operator = operator(world.controller_of::<Foo>());
    let names = [
        "no",
        "y",
        "on",
        "null",
        "true",
        "123",
        "1e3",
        "0x1f",
        "0o7",
        "010",
        "0b1",
        "2026-01-01",
    ];
    let images = [
        "a: [b",
        "x\n---\nkind: Pod",
        "#\"'\\ {a}",
        "~",
        "1:30",
        "1_000",
        ".inf",
        "*a",
        "!!b c",
        "a\u{85}\u{2028}\u{7f}b",
        "<<",
        "=",
    ];
    // Before 1.32, the name of a variable cannot begin with a digit.
    let prefix = if server_is_at_least(32).await {
        ""
    } else {
        "_"
    };
    let one = |(name, image): (&str, &str)| {
        operator
            .manifests(&install(world, |install| {
                (install.name, install.image, install.env) = (
                    Some(name.into()),
                    image.into(),
                    vec![(format!("{prefix}{name}"), "$(HOME)=1".into())],
                )
            }))
            .unwrap()
    };
    kubectl_apply(&Vec::from_iter(names.into_iter().zip(images).map(one)).join("---\n")).await;
    for (name, image) in names.into_iter().zip(images) {
        let pod = &json!(world.get::<Deployment>(name).await.spec)["template"]["spec"];
        assert_eq!(
            [&pod["serviceAccountName"], &pod["containers"][0]["image"]],
            [name, image]
        );
        assert_eq!(
            pod["containers"][0]["env"],
            json!([{"name": format!("{prefix}{name}"), "value": "$$(HOME)=1"}])
        );
    }
}

#[tokio::test]
async fn what_could_not_work_is_refused_with_the_cause_and_no_output() {
    for (flags, cause) in [
        ("--image=", "no pod can have the image"),
        ("--image i --name A_b", "no container can be called \"A_b\""),
        (
            "--image i --own-namespace a.b",
            "no namespace can be called",
        ),
        ("--image i --namespace a,B", "namespace \"B\""),
        (
            "--image i --leader-elect --lease-namespace $(A)",
            "namespace \"$(A)\"",
        ),
        (
            "--image i --leader-elect --lease-name A",
            "no Lease can be called that",
        ),
        ("--image i --env =a", "a variable has a name"),
        ("--image i --replicas 0", "nothing would run"),
        (
            "--image i --shards 2 --replicas 2",
            "each shard has one replica",
        ),
        ("--image i --shard 0/2", "give --shards"),
        (
            &format!("--image i --shards 2 --name {}", "a".repeat(53)),
            "could make no pod",
        ),
        ("--image i --dry-run", "leave --dry-run out"),
        ("--image i --admin-address :0", "port 0"),
        ("--image i --olm 1.2", "OLM would refuse the version"),
        ("--image i --olm 1.2.0 --namespace a", "OperatorGroup"),
        (
            &format!("--image i --olm 1.2.0 --name {}", "a".repeat(57)),
            "OLM would refuse the name",
        ),
        (
            "--image i --olm 1.2.0 --env OPERATOR_CONDITION_NAME=a",
            "OLM would overwrite the variable OPERATOR_CONDITION_NAME",
        ),
        (
            "--image i --olm 1.2.0 --env LAPSTRAKE_NAMESPACE=a",
            "OLM would overwrite",
        ),
        ("--image i --shards 2 --env SHARD=1", "would overwrite"),
    ] {
        let (success, out, log) = webpage(&format!("manifests {flags}")).await;
        assert!(
            !success && out.is_empty() && log.contains(cause),
            "{flags}: {out}{log}"
        );
    }
    let world = World::new().await;
    let finished = world
        .controller()
        .build_service(Handler::new(no_handler))
        .unwrap()
        .into_operator();
    assert_says(
        &finished.manifests(&Install::new("i")).unwrap_err(),
        ErrorKind::Config,
        &["finished service"],
    );
    assert_says(
        &finished.crds().unwrap_err(),
        ErrorKind::Config,
        &["Operator::crd"],
    );
}
