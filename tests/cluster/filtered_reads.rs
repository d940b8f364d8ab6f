//! Reads of a kind whose cache holds only some of its objects.

use kube::core::PartialObjectMeta;
use lapstrake::{Source, testkit::Trial};

use crate::support::*;

pub(crate) fn secret(name: &str) -> Secret {
    Secret {
        metadata: named(name),
        ..Default::default()
    }
}

/// Returns a workflow that writes a Secret, and so caches only the Secrets that it manages.
pub(crate) fn writing_a_secret() -> WorkflowLayer<Foo> {
    let mut flow = WorkflowLayer::new();
    flow.apply("login", (), |_, ()| secret("login"));
    flow
}

pub(crate) fn gets(world: &World, name: &str) -> Vec<String> {
    world.requests(|request| request.verb == "get" && request.name == name)
}

#[tokio::test]
async fn a_get_finds_a_users_object_of_a_kind_that_the_workflow_writes() {
    let world = World::new().await;
    world.post(secret("tls")).await;
    let stack = full_stack().layer(writing_a_secret());
    let found = world.in_pass(world.controller_of(), stack, |_, cx| async move {
        let mut found = Vec::new();
        for name in ["tls", "login", "missing", "", "a/b"] {
            found.push(cx.get::<Secret>(name).await?.is_some());
        }
        Ok(found)
    });
    assert_eq!(found.await, [true, true, false, false, false]);
}

#[tokio::test]
async fn a_get_finds_an_object_outside_any_sort_of_selector() {
    let secrets = Source::<Secret>::new;
    for source in [
        secrets().labels("tier=web"),
        secrets().managed(),
        secrets().fields("type=kubernetes.io/tls"),
        secrets().fields("metadata.name!=tls"),
        secrets().one("other"),
    ] {
        let world = World::new().await;
        world.post(secret("tls")).await;
        // The metadata of every Secret is cached, but that cannot answer a get of a whole one.
        let controller = world.controller().watches(source.clone());
        let controller = controller.watches(Source::<PartialObjectMeta<Secret>>::new());
        let found = world.in_pass(controller, filtered(), |_, cx| async move {
            Ok(cx.get::<Secret>("tls").await?)
        });
        assert!(found.await.is_some(), "{source:?}");
        world.stop_all();
    }
}

#[tokio::test]
async fn a_cache_that_would_hold_the_object_answers_by_itself() {
    let world = World::new().await;
    let absent_kind = leak(Kind::new("nowhere.example.com/v1", "Ghost", "ghosts"));
    let controller = world
        .controller()
        .watches(Source::<ConfigMap>::new().labels("tier=web"))
        .watches(Source::<Secret>::new().one("missing"))
        .watches(Source::untyped(absent_kind.clone()).managed().optional());
    let found = world.in_pass(controller, filtered(), move |_, cx| async move {
        let ghost = cx.get::<DynamicObject>("missing").of_kind(absent_kind);
        Ok([
            cx.get::<ConfigMap>("missing").await?.is_some(),
            cx.get::<Secret>("missing").await?.is_some(),
            ghost.await?.is_some(),
        ])
    });
    assert_eq!(found.await, [false; 3]);
    assert_eq!(gets(world, "missing"), [""; 0]);
}

#[tokio::test]
async fn our_own_writes_outside_a_selector_are_read_back() {
    let world = World::new().await;
    let labelled = Source::<ConfigMap>::new().labels("tier=web");
    let controller = world.controller_of().watches(labelled);
    let _held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    let found = world.in_pass(controller, filtered(), |_, cx| async move {
        cx.apply(config_map("plain", "ours")).await?;
        let after_apply = cx.get::<ConfigMap>("plain").await?.is_some();
        cx.delete(&config_map("plain", "")).await?;
        Ok((after_apply, cx.get::<ConfigMap>("plain").await?.is_some()))
    });
    assert_eq!(found.await, (true, false));
}

#[tokio::test]
async fn a_get_needs_no_more_permission_than_the_watch_and_otherwise_says_why_it_fails() {
    let world = World::new().await;
    world.post(secret("tls")).await;
    let controller = world
        .controller()
        .watches(Source::<Secret>::new().managed());
    let traffic = world.traffic();
    let _no_get = traffic.fail(403, |request| request.is("get", "secrets"));
    let results = world.in_pass(controller, filtered(), move |_, cx| async move {
        let found = cx.get::<Secret>("tls").await?.is_some();
        let missing = cx.get::<Secret>("missing").await?.is_some();
        let _no_list = traffic.fail(403, |request| request.is("list", "secrets"));
        Ok((found, missing, cx.get::<Secret>("tls").await))
    });
    let (found, missing, refused) = results.await;
    assert_eq!((found, missing), (true, false));
    assert_says(
        &refused.unwrap_err(),
        ErrorKind::Forbidden,
        &["cannot tell"],
    );
}

#[tokio::test]
async fn primaries_outside_the_operators_selector_or_shard_are_found_and_lists_warn() {
    for narrowing in ["--selector touched!=no", "--shard 0/2"] {
        let world = World::new().await;
        let names = leak(Vec::from_iter((0..20).map(|index| format!("p{index}"))));
        world.create_many(names.iter().cloned()).await;
        world.label::<Foo>("p0", "no").await;
        let counts = leak(Mutex::new(None));
        let count = move |_: Arc<Foo>, cx: Context| async move {
            let mut found = 0;
            for name in names {
                found += cx.get::<Foo>(name).await?.iter().count();
            }
            let listed = cx.list::<Foo>().await?.len();
            *counts.lock() = Some((found, listed));
            Result::<_>::Ok(Action::Done)
        };
        let running = launch(
            world.build(world.controller(), filtered(), count),
            narrowing,
        );
        until("a pass", || counts.lock().is_some()).await;
        running.stop().await;
        let (found, listed) = counts.lock().unwrap();
        assert!(found == 20 && listed < 20, "{narrowing}: {found} {listed}");
        assert_eq!(warned("a list of Foo leaves objects out").len(), 1);
    }
}

#[tokio::test]
async fn a_list_warns_once_of_the_workflows_label() {
    let world = World::new().await;
    world.post(secret("tls")).await;
    let stack = full_stack().layer(writing_a_secret());
    let counts = world.in_pass(world.controller_of(), stack, move |_, cx| async move {
        cx.list::<Secret>().related().await?;
        assert_eq!(warned("leaves objects out"), [""; 0]);
        Ok([
            cx.list::<Secret>().await?.len(),
            cx.list::<Secret>().owned().await?.len(),
            cx.list::<Secret>()
                .in_namespace(world.namespace())
                .from_server()
                .await?
                .len(),
        ])
    });
    assert_eq!(counts.await, [1, 1, 2]);
    let warnings = warned("a list of Secret leaves objects out");
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].contains("managed-by=operator"), "{warnings:?}");
}

#[tokio::test]
async fn a_list_does_not_warn_if_the_user_watches_the_kind() {
    for source in [Source::<Secret>::new(), Source::new().labels("tier=web")] {
        let world = World::new().await;
        let controller = world.controller_of().watches(source);
        let stack = full_stack().layer(writing_a_secret());
        let list = |_, cx: Context| async move { Ok(cx.list::<Secret>().await?) };
        assert_eq!(world.in_pass(controller, stack, list).await.len(), 1);
        world.stop_all();
        assert_eq!(warned("leaves objects out"), [""; 0]);
    }
}

#[tokio::test]
async fn a_list_warns_of_a_namespace_that_it_may_not_read() {
    let closed = World::new().await;
    let world = World::new().await;
    let traffic = world.traffic();
    let _ban = traffic.fail(403, |request| request.namespace == closed.namespace());
    let controller = world
        .controller()
        .namespaces([world.namespace(), closed.namespace()]);
    let list = |_: Arc<Foo>, cx: Context| async move {
        _ = cx.list::<ConfigMap>().await;
        Result::<_>::Ok(Action::Requeue(20 * MS))
    };
    world.create("a").await;
    let _running = launch(world.build(controller, filtered(), list), "--tolerant");
    until_logged(&format!("leaves out namespace {}", closed.namespace())).await;
}

#[tokio::test]
async fn a_read_node_tells_a_missing_object_from_one_that_its_source_leaves_out() {
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new();
    let source = Source::<ConfigMap>::new().labels("touched=yes");
    flow.read("input", (), source, |object| object.spec.value.clone());
    world.flow(flow);
    world.create("a").await;
    world.says("a", "first is not there").await;

    world.post(config_map("second", "")).await;
    world.edit("a", "second").await;
    let line = world.says("a", "second").await;
    assert!(line.contains("exists, but"), "{line}");
    world.label::<ConfigMap>("second", "yes").await;
    world.ready("a").await;
}

#[tokio::test]
async fn a_trial_finds_an_object_outside_the_selector_too() {
    let check = |_: Arc<Foo>, cx: Context| async move {
        cx.get::<Secret>("tls").await?.ok_or("tls is missing")?;
        assert!(cx.get::<Secret>("missing").await?.is_none());
        Result::<_>::Ok(Action::Done)
    };
    let build = |client| {
        let stack = filtered().layer(writing_a_secret());
        let pipeline = Controller::<Foo>::new("operator", client).build(stack, check)?;
        Ok(pipeline.into_operator())
    };
    let primary = Foo::new("a", FooSpec::default());
    let tried = Trial::new()
        .with(&secret("tls"))
        .pass(build, &primary)
        .await;
    tried.unwrap().result.unwrap();
}

fn labelled(name: &str, labels: Value) -> Secret {
    typed(json!({"metadata": {"name": name, "labels": labels}}))
}

async fn post_labelled_secrets(world: &World) {
    for (name, labels) in [
        ("a", json!({"app": "x", "tier": "a"})),
        ("b", json!({"app": "x", "tier": "b"})),
        ("c", json!({"app": "x", "tier": "c"})),
        ("d", json!({"app": "y", "tier": "a"})),
    ] {
        world.post(labelled(name, labels)).await;
    }
}

fn names(secrets: Vec<Arc<Secret>>) -> String {
    secrets.iter().map(|secret| secret.name_any()).collect()
}

#[tokio::test]
async fn a_list_by_label_asks_the_server_only_if_the_cache_could_lack_a_match() {
    let secrets = Source::<Secret>::new;
    let stripped = secrets().transform(|secret| secret.metadata.labels = None);
    for (source, asks_server) in [
        (secrets(), false),
        (secrets().labels("app"), false),
        (secrets().labels("app=x,tier!=c"), false),
        (secrets().labels("tier=a"), true),
        (secrets().managed(), true),
        (secrets().one("a"), true),
        (stripped, true),
    ] {
        let world = World::new().await;
        post_labelled_secrets(world).await;
        let controller = world.controller().watches(source.clone());
        let found = world.in_pass(controller, filtered(), |_, cx| async move {
            Ok(cx.list().labels("app=x").labels("tier in (a,b)").await?)
        });
        assert_eq!(names(found.await), "ab", "{source:?}");
        world.stop_all();
        let sent = world.requests(|request| {
            let is_ours = request.query.contains("tier+in") || request.query.contains("tier%20in");
            request.is("list", "secrets") && request.namespace == world.namespace() && is_ours
        });
        assert_eq!(!sent.is_empty(), asks_server, "{source:?}");
    }
}

#[tokio::test]
async fn a_list_by_label_shows_the_labels_that_we_have_just_changed() {
    for source in [Source::<Secret>::new(), Source::new().labels("tier=a")] {
        let world = World::new().await;
        post_labelled_secrets(world).await;
        let _held = world
            .traffic()
            .hold_events(|watch| watch.resource == "secrets");
        let controller = world.controller().watches(source);
        let found = world.in_pass(controller, filtered(), |_, cx| async move {
            cx.apply(labelled("a", json!({"tier": "b"}))).await?;
            cx.apply(labelled("b", json!({"tier": "a"}))).await?;
            Ok(cx.list().labels("tier=a").await?)
        });
        assert_eq!(names(found.await), "bd");
        world.stop_all();
    }
}

#[tokio::test]
async fn a_selector_combines_with_the_other_options_of_a_list() {
    let world = World::new().await;
    post_labelled_secrets(world).await;
    let source = Source::<Secret>::new()
        .labels("tier=a")
        .index("all", |_| ["yes"]);
    let controller = world.controller_of().watches(source);
    let results = world.in_pass(controller, filtered(), move |_, cx| async move {
        cx.apply_owned(labelled("e", json!({"app": "x"}))).await?;
        let list = || cx.list::<Secret>().labels("app=x");
        let found = [
            list().owned().await?,
            list().cached_only().await?,
            list().index("all", "yes").await?,
            list().in_namespace(world.namespace()).from_server().await?,
        ];
        let malformed = list().labels("tier in a").labels("tier").await;
        let unwatched = cx.list::<Service>().labels("app=x").await;
        Ok((found.map(names), malformed, unwatched))
    });
    let (found, malformed, unwatched) = results.await;
    assert_eq!(found, ["e", "a", "a", "abce"]);
    assert_says(
        &malformed.unwrap_err(),
        ErrorKind::Config,
        &["\"tier in a\" is malformed"],
    );
    assert_says(&unwatched.unwrap_err(), ErrorKind::Usage, &["from_server"]);
}
