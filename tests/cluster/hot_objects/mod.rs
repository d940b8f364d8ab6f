//! Objects that somebody else writes so often that no resourceVersion precondition holds.

mod guards;

use kube::{Client, client::Body};
use lapstrake::{Object, testkit::Exchange};

use crate::support::*;

const OWNER: &str = "test.example.com/owner";
const THEIRS: &str = "other.example.com/hold";
/// The API server compares these characters in a `test` operation by how they are escaped.
const AWKWARD: &str = "<a&b>\u{2028}";

/// Another writer, who changes an object just before each request for it.
#[derive(Clone, Copy)]
struct Rival {
    world: &'static World,
    is_active: &'static AtomicBool,
}

impl Rival {
    fn new(world: &'static World) -> Self {
        let is_active = leak(AtomicBool::new(false));
        Self { world, is_active }
    }

    /// Wraps `client`, so that the rival annotates each object that a request names.
    fn against(self, client: Client) -> Client {
        let ticks = leak(AtomicUsize::new(0));
        let send = move |request: http::Request<Body>| {
            let client = client.clone();
            async move {
                let segments: Vec<&str> = request.uri().path().split('/').collect();
                let namespaces = segments.iter().position(|part| *part == "namespaces");
                let object = namespaces.and_then(|index| segments.get(..index + 4));
                if let Some(object) = object.filter(|_| self.is_active.load(SeqCst)) {
                    let tick = ticks.fetch_add(1, SeqCst).to_string();
                    let patch = json!({"metadata": {"annotations": {"tick": tick}}});
                    let patch = http::Request::patch(object.join("/") + "?fieldManager=rival")
                        .header("content-type", "application/merge-patch+json")
                        .body(patch.to_string().into_bytes().into());
                    self.world.admin().send(patch.unwrap()).await?;
                }
                client.send(request).await
            }
        };
        Client::new(tower::service_fn(send), self.world.namespace())
    }

    fn controller(self) -> Controller<Foo> {
        let controller = Controller::new("operator", self.against(self.world.client()));
        controller
            .namespaces([self.world.namespace()])
            .owns::<ConfigMap>()
    }

    fn start(self) {
        self.is_active.store(true, SeqCst);
    }

    /// Awaits `write`, and returns its result with the requests that it made.
    async fn count<T>(self, write: impl IntoFuture<Output = T>) -> (T, Vec<String>) {
        let before = requests(self.world).len();
        let result = write.await;
        (result, requests(self.world).split_off(before))
    }
}

/// Returns the requests for single objects, as in `preview 200`.
fn requests(world: &World) -> Vec<String> {
    let mut all = world.traffic().requests();
    all.retain(|request| !request.name.is_empty() && request.resource != "events");
    let describe = |request: Exchange| {
        let verb = match request.verb {
            "apply" if request.query.contains("dryRun") => "preview",
            "patch" if settles(&request) => "settle",
            verb => verb,
        };
        format!("{verb} {}", request.code.unwrap_or_default())
    };
    all.into_iter().map(describe).collect()
}

fn has_step(request: &Exchange, op: &str, path: &str) -> bool {
    let mut steps = request.body.as_array().into_iter().flatten();
    steps.any(|step| step["op"] == op && step["path"] == path)
}

fn settles(request: &Exchange) -> bool {
    has_step(request, "add", "/metadata/managedFields/-")
}

fn is_guarded(request: &Exchange) -> bool {
    has_step(request, "test", "/metadata/uid")
        && !has_step(request, "replace", "/metadata/resourceVersion")
}

/// Checks which requests stored an apply. The patch of `managedFields` that follows them is sent
/// again if the entries change places, which they do when the rival's time moves to the next second.
#[track_caller]
fn assert_stored_by(found: &[String], expected: &[&str]) {
    let settling = found.iter().position(|line| line.starts_with("settle"));
    assert_eq!(&found[..settling.unwrap_or(found.len())], expected);
    assert!(found.len() <= expected.len() + 5, "{found:?}");
}

const FIRST_APPLY: [&str; 5] = [
    "apply 409",
    "get 200",
    "apply 409",
    "preview 200",
    "patch 200",
];

fn child(data: Value) -> ConfigMap {
    typed(json!({"metadata": {"name": "child"}, "data": data}))
}

/// Returns the operations of our entries in the `managedFields` of `object`.
fn our_operations(object: &impl Object) -> Vec<String> {
    let entries = object.managed_fields().iter();
    let ours = entries.filter(|entry| entry.manager.as_deref() == Some("operator"));
    ours.filter_map(|entry| entry.operation.clone()).collect()
}

/// Annotates the child as a third writer, and waits until the cache shows that.
async fn touch_child(world: &World, cx: &Context, tick: &str) {
    world.annotate::<ConfigMap>("child", "touched", tick).await;
    until_cached(cx, |child| {
        child
            .annotations()
            .get("touched")
            .is_some_and(|it| it == tick)
    })
    .await;
}

async fn until_cached(cx: &Context, is_seen: impl Fn(&ConfigMap) -> bool) {
    let check = || async {
        let child = cx.get::<ConfigMap>("child").await.unwrap();
        child.filter(|child| is_seen(child)).ok_or("not yet")
    };
    eventually("the cache to catch up", check).await.unwrap();
}

/// Runs `write`, and runs `meanwhile` just before the first request that `filter` matches.
async fn interleave<T>(
    world: &World,
    filter: fn(&Exchange) -> bool,
    write: impl IntoFuture<Output = T>,
    meanwhile: impl Future<Output = ()>,
) -> T {
    let held = world.traffic().hold_requests(filter).times(1);
    let interfering = async {
        held.reached().await.unwrap();
        meanwhile.await;
        held.release();
    };
    tokio::join!(write.into_future(), interfering).0
}

#[tokio::test]
async fn an_owned_apply_is_stored_by_its_fifth_request_and_leaves_the_fields_as_an_apply_does() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
        let first = json!({"changed": "1", "dropped": "1", "same": AWKWARD});
        cx.apply_owned(child(first)).await?;
        let theirs = json!({"data": {"theirs": "1"}});
        world.patch::<ConfigMap>("child", theirs).await;
        rival.start();

        let second = json!({"changed": "2", "new": "1", "same": AWKWARD});
        let (written, made) = rival.count(cx.apply_owned(child(second.clone()))).await;
        assert_stored_by(&made, &FIRST_APPLY);
        assert!(written?.own_versions().is_empty());
        let stored = world.get::<ConfigMap>("child").await;
        let expected = json!({"changed": "2", "new": "1", "same": AWKWARD, "theirs": "1"});
        assert_eq!(json!(stored.data), expected);
        assert_eq!(our_operations(&stored), ["Apply"]);

        // The rival's change rules out the remembered proof, so the matcher decides.
        touch_child(world, &cx, "more").await;
        let again = cx.apply_owned(child(second)).await?;
        assert_eq!(again.outcome(), Outcome::Skipped);

        // The object is known to be hot, and at most one conflict checks that it still is.
        let third = json!({"changed": "3", "new": "2"});
        let (_, mut made) = rival.count(cx.apply_owned(child(third))).await;
        if made[0] == "apply 409" {
            made.remove(0);
        }
        assert_stored_by(&made, &["preview 200", "patch 200"]);
        Ok(())
    });
    pass.await;

    // An ordinary apply still removes what was last written by a guarded patch.
    world.stop_all();
    let pass = world.in_pass(world.controller(), filtered(), move |_, cx| async move {
        Ok(rival
            .count(cx.apply_owned(child(json!({"changed": "3"}))))
            .await
            .1)
    });
    assert_eq!(pass.await, ["apply 200"]);
    let data = world.get::<ConfigMap>("child").await.data;
    assert_eq!(json!(data), json!({"changed": "3", "theirs": "1"}));
}

#[tokio::test]
async fn a_hot_deployment_ends_as_a_quiet_one_does() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let deployment = |name: &str, spec: &Value| {
        let mut object = workload("Deployment", "web");
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"name": name}, "spec": spec}),
        );
        typed::<Deployment>(object)
    };
    let pod = |containers: Value| json!({"template": {"spec": {"containers": containers}}});
    let env = |names: &[&str]| {
        Value::from_iter(
            names
                .iter()
                .map(|name| json!({"name": name, "value": name})),
        )
    };
    let specs = [
        json!({"replicas": 2, "paused": true, "strategy": {"type": "RollingUpdate"}}),
        pod(
            json!([{"name": "main", "image": "a", "args": ["x"], "env": env(&["A", "B"]), "resources": {}}]),
        ),
        pod(json!([
            {"name": "side", "image": "b", "ports": [{"containerPort": 80}]},
            {"name": "main", "image": "c", "args": ["y", "z"], "env": env(&["C", "B"]), "resources": {"limits": {"cpu": "0.5"}}},
        ])),
        pod(
            json!([{"name": "main", "image": "c", "env": env(&["B", "C"])}, {"name": "side", "image": "b"}]),
        ),
        json!({"strategy": {"type": "Recreate"}, "paused": false}),
    ];
    let controller = rival.controller().owns::<Deployment>();
    let pass = world.in_pass(controller, filtered(), move |_, cx| async move {
        for spec in &specs {
            let mut results = Vec::new();
            for name in ["quiet", "hot"] {
                rival.is_active.store(name == "hot", SeqCst);
                cx.apply_owned(deployment(name, spec)).await?;
                let stored = world.get::<Deployment>(name).await;
                let mut ours = stored.managed_fields().to_vec();
                ours.retain(|entry| entry.manager.as_deref() == Some("operator"));
                let fields: Vec<_> = ours.into_iter().map(|entry| entry.fields_v1).collect();
                results.push(json!({"spec": stored.spec, "fields": fields}));
            }
            assert_eq!(results[0], results[1], "{spec}");
        }
        Ok(())
    });
    pass.await;
    assert!(requests(world).contains(&"settle 200".into()));
}

#[tokio::test]
async fn each_other_kind_of_write_is_served_within_five_requests() {
    for form in 0..9 {
        let world = World::new().await;
        let rival = Rival::new(world);
        let pass = world.in_pass(
            rival.controller(),
            filtered(),
            move |object, cx| async move {
                cx.apply_owned(child(json!({"value": "old", "other": AWKWARD})))
                    .await?;
                let mut bare = Foo::new("a", FooSpec::default());
                bare.spec.value = "new".into();
                let new = json!({"value": "new"});
                let named = child(new.clone());
                rival.start();
                let write = async {
                    match form {
                        0 => drop(cx.apply(bare).await?),
                        1 => drop(cx.patch(&object, |it| it.spec.value = "new".into()).await?),
                        2 => drop(cx.update(bare).await?),
                        3 => drop(cx.apply_status(&object, new).await?),
                        4 => drop(
                            cx.merge_patch(&object, json!({"status": new}))
                                .status()
                                .await?,
                        ),
                        5 => {
                            bare.status = Some(typed(new));
                            cx.update(bare).status().await?;
                        }
                        6 => drop(cx.merge_patch(&named, json!({"data": new})).owned().await?),
                        7 => drop(cx.delete(&named).owned().await?),
                        _ => drop(cx.delete(&named).await?),
                    }
                    Ok::<_, lapstrake::Error>(())
                };
                let (result, made) = rival.count(write).await;
                Ok(result.map(|()| made)?)
            },
        );
        let made = pass.await;
        let served = made.iter().take_while(|line| !line.starts_with("settle"));
        assert!(served.count() <= 5, "{form}: {made:?}");
        let primary = world.get::<Foo>("a").await;
        let child = world.find::<ConfigMap>("child").await;
        match form {
            0..3 => assert_eq!(primary.spec.value, "new"),
            3..6 => assert_eq!(primary.status().value.unwrap(), "new"),
            6 => assert_eq!(value_of(&child.unwrap()), "new"),
            _ => assert_eq!(child, None),
        }
    }
}

#[tokio::test]
async fn needless_writes_to_a_hot_object_are_no_fight() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
        cx.apply_owned(config_map("child", "same")).await?;
        rival.start();
        for round in 0..8 {
            touch_child(world, &cx, &format!("round {round}")).await;
            cx.apply_owned(config_map("child", "same"))
                .mode(Mode::Force)
                .await?;
        }
        Ok(())
    });
    pass.await;
    assert_eq!(warned("keeps being undone"), [""; 0]);
}

#[tokio::test]
async fn a_hot_status_needs_no_permission_beyond_patching_the_status() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let account = Account::new(world).await;
    let rules = json!([
        {"apiGroups": ["*"], "resources": ["foos"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": ["*"], "resources": ["foos/status"], "verbs": ["patch"]},
    ]);
    account.grant(world, "foos", &["list"]).await;
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "foos"}, "rules": rules,
    });
    world.apply(&role).await.unwrap();
    let client = account.client().await;
    let controller = || {
        Controller::<Foo>::new("operator", rival.against(client.clone()))
            .namespaces([world.namespace()])
    };
    let pass = world.in_pass(controller(), filtered(), move |object, cx| async move {
        rival.start();
        let status = json!({"value": "hot", "count": 1, "observedGeneration": 1});
        Ok(rival.count(cx.apply_status(&object, status)).await.1)
    });
    assert_eq!(pass.await, FIRST_APPLY);

    world.stop_all();
    rival.is_active.store(false, SeqCst);
    let pass = world.in_pass(controller(), filtered(), move |object, cx| async move {
        let same = json!({"value": "hot", "count": 1, "observedGeneration": 1});
        assert_eq!(
            cx.apply_status(&object, same).await?.outcome(),
            Outcome::Skipped
        );
        let changed = json!({"value": "cold", "count": 1, "observedGeneration": 1});
        let (_, made) = rival.count(cx.apply_status(&object, changed)).await;
        assert_eq!(made, ["apply 200"]);
        cx.apply_status(&object, json!({"value": "cold", "observedGeneration": 1}))
            .await?;
        Ok(())
    });
    pass.await;
    let status = world.get::<Foo>("a").await.status();
    assert_eq!((status.value.unwrap(), status.count), ("cold".into(), None));
}

#[tokio::test]
async fn one_conflict_is_enough_for_an_object_that_the_watch_has_shown_to_churn() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
        // The watch remembers changes for seconds only, so a stalled machine needs another try.
        let mut found = Vec::new();
        for name in ["first", "second", "third", "fourth"] {
            rival.is_active.store(false, SeqCst);
            cx.apply_owned(config_map(name, "old")).await?;
            let held = world.traffic().hold_events(|_| true);
            for tick in 0..20 {
                world
                    .annotate::<ConfigMap>(name, "tick", format!("early {tick}"))
                    .await;
            }
            held.release();
            let is_cached = || async {
                let child = cx.get::<ConfigMap>(name).await.unwrap().unwrap();
                let tick = child.annotations().get("tick").cloned();
                tick.filter(|tick| tick == "early 19").ok_or("not yet")
            };
            eventually("the burst to arrive", is_cached).await?;
            rival.start();
            let (result, requests) = rival.count(cx.apply_owned(config_map(name, "new"))).await;
            result?;
            found = requests;
            if found[2] != "apply 409" {
                break;
            }
        }
        Ok(found)
    });
    let expected = ["apply 409", "get 200", "preview 200", "patch 200"];
    assert_stored_by(&pass.await, &expected);
}
