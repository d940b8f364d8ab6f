//! Evictions, scaling and other writes to subresources.

use k8s_openapi::api::core::v1::{Pod, ResourceRequirements, ServiceAccount};
use lapstrake::{
    Source,
    testkit::Trial,
    write::{Body, Eviction},
};

use crate::{
    dry_run_clients::{dry_run, pod},
    support::*,
};

fn cpu(request: &str) -> ResourceRequirements {
    typed(json!({"requests": {"cpu": request}}))
}

fn cpu_of(pod: &Pod) -> Value {
    json!(pod)["spec"]["containers"][0]["resources"]["requests"]["cpu"].clone()
}

async fn post_account(world: &World) -> ServiceAccount {
    world
        .post(typed(json!({"metadata": {"name": "robot"}})))
        .await
}

async fn post_deployment(world: &World) -> Deployment {
    world.post(typed(workload("Deployment", "web"))).await
}

fn token_request() -> Value {
    json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}})
}

/// Installs a custom kind, which has a `scale` subresource if `scales`, and creates an object of it.
async fn post_custom(world: &World, name: &str, scales: bool) -> (Kind, DynamicObject) {
    let mut crd = open_crd("subresources.example.com", name, &["v1"]);
    if scales {
        crd["spec"]["versions"][0]["subresources"]["scale"] =
            json!({"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"});
    }
    world.apply(&crd).await.unwrap();
    let object = json!({
        "apiVersion": "subresources.example.com/v1", "kind": name,
        "metadata": {"name": "custom"}, "spec": {"size": 1},
    });
    let stored = world.apply(&object).await.unwrap();
    (stored.target().kind().clone(), stored.decode().unwrap())
}

#[tokio::test]
async fn an_evicted_pod_is_gone_from_the_next_read() {
    let world = World::new().await;
    let web = world.post(pod("web")).await;
    let _held = world
        .traffic()
        .hold_events(|watch| watch.resource == "pods");
    let controller = world.controller().owns::<Pod>();
    let results = world.in_pass(controller, filtered(), |_, cx| async move {
        let first = cx.evict(&web).await?;
        let read = cx.get::<Pod>("web").await?;
        Ok((first, read, cx.evict(&web).await?))
    });
    assert_eq!(results.await, (Eviction::Evicted, None, Eviction::Evicted));
    assert_eq!(world.names::<Pod>().await, [""; 0]);
}

#[tokio::test]
async fn a_refusal_by_a_disruption_budget_is_a_value_and_other_throttling_is_an_error() {
    let world = World::new().await;
    let web = world.post(pod("web")).await;
    // A budget does not protect a pod that is still pending.
    world.mark_ready::<Pod>("web").await.unwrap();
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "keep-web"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}},
    });
    world.apply(&budget).await.unwrap();
    let results = world.in_pass(world.controller(), filtered(), move |_, cx| async move {
        let refused = cx.evict(&web).await?;
        let traffic = world.traffic();
        let _busy = traffic.fail(429, |request| request.resource == "pods/eviction");
        Ok((refused, cx.evict(&web).await))
    });
    let (refused, throttled) = results.await;
    let names_budget = matches!(&refused, Eviction::Refused(why) if why.contains("keep-web"));
    assert!(names_budget, "{refused:?}");
    assert!(throttled.is_err(), "{throttled:?}");
    assert_eq!(world.names::<Pod>().await, ["web"]);
}

#[tokio::test]
async fn an_object_that_was_created_again_is_neither_evicted_nor_scaled() {
    let world = World::new().await;
    let old_pod = world.post(pod("web")).await;
    let old_app = post_deployment(world).await;
    world.delete::<Pod>("web").await;
    world.delete::<Deployment>("web").await;
    let new_pod = world.post(pod("web")).await;
    let new_app = post_deployment(world).await;
    let results = world.in_pass(world.controller(), filtered(), |_, cx| async move {
        Ok((cx.evict(&old_pod).await?, cx.scale(&old_app, 5).await))
    });
    let (eviction, scaled) = results.await;
    assert_eq!(eviction, Eviction::Evicted);
    assert_eq!(scaled.unwrap_err().kind(), ErrorKind::Gone);
    assert_eq!(world.find("web").await, Some(new_pod));
    assert_eq!(world.find("web").await, Some(new_app));
}

#[tokio::test]
async fn scaling_and_resizing_show_in_the_next_read_and_to_layers() {
    let world = World::new().await;
    let app = post_deployment(world).await;
    let web = world.post(pod("web")).await;
    let (kind, custom) = post_custom(world, "Herd", true).await;
    let seen = leak(Mutex::new(Vec::new()));
    let tap = from_fn(move |mut req: Request<Foo>, next: Next<Foo>| {
        req.wrap_writes(move |write, inner| {
            if let Body::Subresource(subresource) = write.body() {
                seen.lock().push(subresource.name().to_owned());
            }
            inner.send(write)
        });
        next.run(req)
    });
    let controller = world
        .controller()
        .owns::<Deployment>()
        .owns::<Pod>()
        .watches(Source::untyped(kind.clone()));
    let _held = world
        .traffic()
        .hold_events(|watch| watch.resource != "foos");
    let can_resize = server_is_at_least(33).await;
    let read = world.in_pass(controller, filtered().layer(tap), move |_, cx| async move {
        cx.scale(&app, 3).await?;
        cx.scale(&custom, 4).await?;
        let refusal = cx.resize(&web, "main", &cpu("200m")).await.err();
        let expected = (!can_resize).then_some(ErrorKind::Usage);
        assert_eq!(
            refusal.as_ref().map(|it| it.kind()),
            expected,
            "{refusal:?}"
        );
        let app = cx.get::<Deployment>("web").await?.unwrap();
        let custom = cx.get::<DynamicObject>("custom").of_kind(&kind).await?;
        let web = cx.get::<Pod>("web").await?.unwrap();
        Ok(json!([
            json!(app)["spec"]["replicas"],
            custom.unwrap().data["spec"]["size"],
            cpu_of(&web)
        ]))
    });
    let cpu = if can_resize { "200m" } else { "100m" };
    assert_eq!(read.await, json!([3, 4, cpu]));
    assert_eq!(*seen.lock(), ["scale", "scale", "resize"]);
}

#[tokio::test]
async fn a_requested_token_is_in_the_response_and_in_no_log() {
    let world = World::new().await;
    let account = post_account(world).await;
    let stack = filtered().layer(TraceLayer::new());
    let written = world.in_pass(world.controller(), stack, |_, cx| async move {
        Ok(cx
            .create_subresource(&account, "token", token_request())
            .await?)
    });
    let written = written.await;
    let token = written.response().unwrap()["status"]["token"]
        .as_str()
        .unwrap();
    assert!(token.len() > 100);
    assert!(!format!("{written:?}").contains(token));
    assert!(!logged("robot").is_empty());
    assert_eq!(logged(token), [""; 0]);
}

#[tokio::test]
async fn a_subresource_that_the_kind_lacks_is_not_called_a_missing_crd() {
    let world = World::new().await;
    let map = world.post(config_map("plain", "")).await;
    let (_, custom) = post_custom(world, "Rock", false).await;
    let errors = world.in_pass(world.controller(), filtered(), |_, cx| async move {
        Ok([
            cx.scale(&map, 2).await.unwrap_err(),
            cx.scale(&custom, 2).await.unwrap_err(),
        ])
    });
    for error in errors.await {
        assert_says(&error, ErrorKind::Usage, &["no subresource \"scale\""]);
    }
}

#[tokio::test]
async fn a_dry_run_reports_writes_to_subresources_and_stores_none() {
    let world = World::new().await;
    let app = leak(post_deployment(world).await);
    let web = leak(world.post(pod("web")).await);
    let account = leak(post_account(world).await);
    let (kind, custom) = leak(post_custom(world, "Flock", true).await);
    let can_resize = server_is_at_least(33).await;
    let report = dry_run(world, move |cx| async move {
        cx.scale(app, 3).await?;
        cx.scale(custom, 4).await?;
        if can_resize {
            cx.resize(web, "main", &cpu("200m")).await?;
        }
        cx.create_subresource(account, "token", token_request())
            .await?;
        assert_eq!(cx.evict(web).await?, Eviction::Evicted);
        let stored = cx
            .get::<DynamicObject>("custom")
            .of_kind(kind)
            .from_server();
        assert_eq!(stored.await?.unwrap().data["spec"]["size"], 1);
        Ok(())
    })
    .await;

    assert_eq!(world.find("web").await.as_ref(), Some(app));
    assert_eq!(world.find("web").await.as_ref(), Some(web));
    let text = report.to_string();
    let changes = if can_resize { 5 } else { 4 };
    assert_eq!(
        (report.changes(), report.failures()),
        (changes, 0),
        "{text}"
    );
    assert_eq!(text.contains("(resize)"), can_resize, "{text}");
    for word in ["~ change Deployment", "(scale)", "(token)", "- delete Pod"] {
        assert!(text.contains(word), "{word} in {text}");
    }
    assert!(!text.contains("eyJ"), "{text}");
}

#[tokio::test]
async fn a_trial_evicts_and_resizes() {
    let handler = |_: Arc<Foo>, cx: Context| async move {
        assert_eq!(cx.evict(&pod("old")).await?, Eviction::Evicted);
        cx.resize(&pod("web"), "main", &cpu("200m")).await?;
        Result::<_>::Ok(Action::Done)
    };
    let build = |client| {
        let pipeline = Controller::<Foo>::new("operator", client).build(filtered(), handler)?;
        Ok(pipeline.into_operator())
    };
    let trial = Trial::new().with(&pod("old")).with(&pod("web"));
    let primary = Foo::new("a", FooSpec::default());
    let tried = trial.pass(build, &primary).await.unwrap();
    assert!(tried.result.is_ok(), "{tried:?}");
    assert_eq!(tried.get::<Pod>("old").unwrap_err().kind(), ErrorKind::Gone);
    let web: Pod = tried.get("web").unwrap();
    assert_eq!(cpu_of(&web), "200m");
    assert_eq!(json!(web)["spec"]["containers"][0]["image"], "nginx");
}
