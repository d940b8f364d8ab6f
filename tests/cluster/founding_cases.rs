//! The reports that this project exists to answer.

use k8s_openapi::api::apps::v1::StatefulSet;
use lapstrake::layers::retry::Backoff;

use crate::support::*;

#[tokio::test]
async fn silence_edits_creations_deletions_and_timers_keep_flowing_in_namespaces_chosen_at_run_time()
 {
    let worlds = [World::new().await, World::new().await, World::new().await];
    let (home, namespaces) = (
        worlds[0],
        lapstrake::Namespaces::from([worlds[0].namespace(), worlds[1].namespace()]),
    );
    for world in worlds {
        world.create("before").await;
    }
    let stack = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .layer(FinalizerLayer::new(FINALIZER));
    let running = home.start(
        home.controller().namespaces(namespaces.clone()),
        stack,
        |object: Arc<Foo>, cx| async move {
            if object.name_any().starts_with("test-") {
                Ok(Action::Requeue(30 * MS))
            } else {
                mirror(object, cx).await
            }
        },
    );
    for (number, world) in worlds.into_iter().enumerate() {
        if number == 2 {
            namespaces
                .set([worlds[1].namespace(), worlds[2].namespace()])
                .unwrap();
        }
        world.served("before").await;
        world.edit("before", "second").await;
        world.served("before").await;
        world.create("after").await;
        world.served("after").await;
        world.delete::<Foo>("before").await;
        world.wait_gone::<Foo>("before").await.unwrap();
        world.create(world.namespace()).await;
        home.until_runs(world.namespace(), 6).await;
    }
    let kept = worlds[1].namespace();
    home.until_runs(kept, home.runs(kept).len() + 3).await;

    let deaf = home
        .traffic()
        .fail(503, |request| request.resource == "foos");
    home.traffic()
        .expire_watches(|watch| watch.namespace == kept)
        .await
        .unwrap();
    assert!(until_logged("changes are not seen").await.contains(kept));
    running
        .until_health(&format!(
            "not ready\noperator: Foo in namespace {kept} is out of contact"
        ))
        .await;
    worlds[1].edit("after", "unheard").await;
    deaf.release();
    worlds[1].served("after").await;
    running.until_ready().await;
}

#[tokio::test]
async fn own_events_an_edit_during_or_after_the_retries_starts_the_count_afresh() {
    let world = World::new().await;
    // For the first spec the second retry never comes, so that the edit falls among the retries.
    let policy = move |retry, error: &_| match world.runs("a").last().unwrap().object["spec"]["value"]
        == "first"
        && retry == 2
    {
        true => Some(HOUR),
        false => lapstrake::layers::retry::Policy::delay(&Backoff::new(MS, MS), retry, error),
    };
    world
        .run(
            ServiceBuilder::new().layer(RetryLayer::new().policy(policy).max_retries(2)),
            |object, cx| async move {
                if object.spec.value == "mended" {
                    mirror(object, cx).await
                } else {
                    failing(object, cx).await
                }
            },
        )
        .await;
    world.create("a").await;
    world.until_runs("a", 2).await;
    world.edit("a", "during the retries").await;
    until_logged("no further retry").await;
    world.edit("a", "after they ran out").await;
    world.until_runs("a", 8).await;
    world.edit("a", "mended").await;
    world.served("a").await;
    assert_eq!(world.attempts("a")[..9], [0, 1, 0, 1, 2, 0, 1, 2, 0]);
}

#[tokio::test]
async fn own_events_each_write_in_each_mode_is_read_back_and_does_not_trigger_its_writer() {
    let world = World::new().await;
    let cases: Vec<_> = FORMS
        .iter()
        .flat_map(|form| MODES.map(|mode| (*form, mode)))
        .collect();
    let cases = leak(cases);
    // Each case has a primary of its own, named by its number, and a secondary with a status.
    let controller = world.controller().owns::<Deployment>().concurrency(8);
    world.start(
        controller,
        filtered(),
        move |object: Arc<Foo>, cx: Context| async move {
            let (number, half) = object
                .name_any()
                .split_once('-')
                .map(|(number, half)| (number.parse::<usize>().unwrap(), half.to_owned()))
                .unwrap();
            let (form, mode) = cases[number];
            if object.spec.value == "first" {
                return Ok(Action::Done);
            }
            let first_time = cx.object_state::<AtomicBool>();
            if first_time.swap(true, SeqCst) {
                return Ok(Action::Done);
            }
            if half == "primary" {
                form.write(&cx, &object, 7, mode).await?;
                assert_eq!(
                    form.number_in(&cx.get::<Foo>(object.name_any()).await?.unwrap()),
                    Some(7)
                );
            } else {
                let child = cx.get::<Deployment>(object.name_any()).await?.unwrap();
                form.write(&cx, &child, 7, mode).await?;
                assert_eq!(
                    form.number_in(&cx.get::<Deployment>(object.name_any()).await?.unwrap()),
                    Some(7)
                );
                let mut created = config_map("", "");
                created.metadata = ObjectMeta {
                    generate_name: Some("child-".into()),
                    ..Default::default()
                };
                cx.create(created).owned().mode(mode).await?;
                assert_eq!(cx.list::<ConfigMap>().owned().await?.len(), 1);
            }
            Result::<_>::Ok(Action::Done)
        },
    );
    let names = || {
        (0..cases.len()).flat_map(|number| {
            ["primary", "secondary"].map(|half| (number, half, format!("{number}-{half}")))
        })
    };
    for (_, half, name) in names() {
        let mut child = workload("Deployment", &name);
        child["metadata"]["ownerReferences"] = json!([kube::Resource::controller_owner_ref(
            &world.create(&name).await,
            &()
        )]);
        if half == "secondary" {
            world.apply(&child).await.unwrap();
        }
    }
    world.settle().await;
    let before: Vec<usize> = names()
        .map(|(_, _, name)| world.runs(&name).len())
        .collect();

    // With the events held, the reads above can only be served by the overlay.
    let children = world
        .traffic()
        .hold_events(|watch| watch.resource != "foos");
    for (_, _, name) in names() {
        world.edit(&name, "go").await;
    }
    world.mark_primaries().await;
    until("the writes to end", || {
        world.probe.in_flight.lock().is_empty()
            && names()
                .zip(&before)
                .all(|((_, _, name), before)| world.runs(&name).len() > *before)
    })
    .await;
    children.release();
    world.settle().await;

    assert_eq!((logged("WARN"), world.failed_requests()), (vec![], vec![]));
    for ((number, half, name), before) in names().zip(before) {
        let ((form, mode), runs) = (cases[number], world.runs(&name).len() - before);
        match (mode, half) {
            // Two echoes, which may or may not share a pass.
            (Mode::CacheOnly, "secondary") => assert!((2..=3).contains(&runs), "{form:?}: {runs}"),
            (Mode::CacheOnly, _) => assert_eq!(runs, 2, "{form:?}"),
            (_, "primary") if !form.status => {
                assert_eq!(runs, 2, "{form:?} of the spec, in {mode:?}")
            }
            _ => assert_eq!(runs, 1, "{form:?} of the {half}, in {mode:?}"),
        }
    }
}

#[tokio::test]
async fn own_events_an_edit_during_a_write_that_changes_nothing_is_always_reconciled() {
    for (form, mode) in FORMS
        .iter()
        .flat_map(|form| MODES.map(|mode| (*form, mode)))
    {
        let world = World::new().await;
        let results = leak(Mutex::new(Vec::new()));
        // The matcher makes the write go out in every mode, once a restart has cleared the memory of it.
        let handler = move |object: Arc<Foo>, cx: Context| async move {
            if object.spec.value == "first" {
                let result = form
                    .write(&cx, &object, 7, mode)
                    .matcher(|_: &Foo, _: &Foo| false)
                    .await;
                results.lock().push(
                    result
                        .map(|written| written.outcome())
                        .map_err(|error| error.kind()),
                );
            }
            Result::<_>::Ok(Action::Done)
        };
        world.create("a").await;
        let running = world.start(world.controller_of(), filtered(), handler);
        world
            .wait_for("a", |object: &Foo| form.number_in(object) == Some(7))
            .await
            .unwrap();
        running.stop().await;

        let held = world
            .traffic()
            .hold_requests(|request| request.is_write())
            .times(1);
        world.start(world.controller_of(), filtered(), handler);
        held.reached().await.unwrap();
        results.lock().clear();
        let events = world.traffic().hold_events(|_| true);
        world.edit("a", "edited").await;
        held.release();
        until("the write to end", || !results.lock().is_empty()).await;
        events.release();
        world.settle().await;

        let last = world.runs("a").pop().unwrap().object;
        assert_eq!(last["spec"]["value"], "edited", "{form:?} in {mode:?}");
        assert_eq!(form.number_in(&world.get::<Foo>("a").await), Some(7));
        let is_locked = mode == Mode::OptimisticLock || form.verb == "update";
        assert_eq!(
            results.lock()[0].err(),
            is_locked.then_some(ErrorKind::Conflict),
            "{form:?} in {mode:?}"
        );
    }
}

#[tokio::test]
async fn own_events_a_default_mode_is_set_once_and_a_call_overrides_it() {
    let world = World::new().await;
    let stack = ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new().default_mode(Mode::CacheOnly));
    world
        .run(
            stack.layer(FinalizerLayer::new(FINALIZER)),
            |object: Arc<Foo>, cx: Context| async move {
                let write = cx.apply_status(&object, object.served());
                if object.name_any() == "overrides" {
                    write.mode(Mode::MatchAndFilter)
                } else {
                    write
                }
                .await?;
                Result::<_>::Ok(Action::Done)
            },
        )
        .await;
    world.create("overrides").await;
    world.create("default").await;
    assert_eq!(
        (
            world.settled_runs("default").await,
            world.runs("overrides").len()
        ),
        (2, 1)
    );
}

#[tokio::test]
async fn resource_and_status_both_change_in_one_pass_with_no_failed_request() {
    const RESTART: &str = "example.com/restart";
    for (verb, has_layers) in ["patch", "merge_patch", "apply", "update"]
        .into_iter()
        .flat_map(|verb| [(verb, true), (verb, false)])
    {
        let world = World::new().await;
        let mut object = Foo::new("a", FooSpec::default());
        object
            .annotations_mut()
            .insert(RESTART.into(), "now".into());
        let api = kube::Api::<Foo>::default_namespaced(world.admin());
        api.patch(
            "a",
            &kube::api::PatchParams::apply("operator"),
            &kube::api::Patch::Apply(&object),
        )
        .await
        .unwrap();

        let change = |object: &mut Foo| {
            object.annotations_mut().remove(RESTART);
            object.status = Some(FooStatus {
                value: Some("restarted".into()),
                ..Default::default()
            });
        };
        let stack = ServiceBuilder::new().option_layer(has_layers.then(|| filtered().into_inner()));
        world
            .in_pass(world.controller(), stack, move |object, cx| async move {
                let _held = world.traffic().hold_events(|_| true);
                let mut changed = (*object).clone();
                change(&mut changed);
                let both = json!({"metadata": {"annotations": {RESTART: null}}, "status": {"value": "restarted"}});
                for status in [false, true] {
                    let write = match verb {
                        "patch" => cx.patch(&object, change),
                        "merge_patch" => cx.merge_patch(&object, &both),
                        "apply" => cx.apply(changed.clone()),
                        _ => cx.update(changed.clone()),
                    };
                    if status { write.status() } else { write }.await?;
                }
                Ok(())
            })
            .await;
        let object: Foo = world.get("a").await;
        assert_eq!(
            (object.annotations().len(), object.status().value.as_deref()),
            (0, Some("restarted")),
            "{verb}"
        );
        assert_eq!(
            world
                .requests(|request| !matches!(request.verb, "list" | "watch"))
                .len(),
            2,
            "{verb}: {:?}",
            world.traffic()
        );
        assert_eq!(world.failed_requests(), [""; 0]);
        let body = world
            .traffic()
            .requests()
            .into_iter()
            .find(|request| request.resource == "foos/status")
            .unwrap()
            .body
            .to_string();
        assert!(
            !body.contains("annotations") && !body.contains("spec"),
            "{verb}: {body}"
        );
        if has_layers {
            assert_eq!(world.settled_runs("a").await, 1, "{verb}");
        }
    }
}

#[tokio::test]
async fn readiness_a_change_of_status_alone_moves_a_workflow_on() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    for everywhere in [false, true] {
        let (world, mut flow) = (World::on(&plane).await, WorkflowLayer::<Foo>::new());
        let service = |name| {
            typed::<Service>(json!({"metadata": {"name": name}, "spec": {"clusterIP": "None"}}))
        };
        let set = |name| typed::<StatefulSet>(workload("StatefulSet", name));
        let has_a_pod = |_: &Foo, set: &StatefulSet| {
            set.status.as_ref().and_then(|status| status.ready_replicas) > Some(0)
        };
        let first_service = flow
            .apply("service-1", (), move |_, ()| service("one"))
            .node();
        let second_service = flow
            .apply("service-2", (), move |_, ()| service("two"))
            .node();
        let first = flow
            .apply("set-1", first_service, move |_, _| set("one"))
            .ready_when(has_a_pod)
            .node();
        flow.apply("set-2", (second_service, first), move |_, _| set("two"))
            .ready_when(has_a_pod);
        let controller = if everywhere {
            Controller::new("operator", world.client())
        } else {
            world.controller_of()
        };
        let running = world.start(controller, full_stack().layer(flow), no_handler);

        let name = world.namespace();
        world.create(name).await;
        world
            .says(name, "False Waiting: set-1: waiting (its condition does not hold yet); set-2: blocked by set-1")
            .await;
        assert_eq!(world.names::<Service>().await, ["one", "two"]);
        assert_eq!(world.names::<StatefulSet>().await, ["one"]);
        world.mark_ready::<StatefulSet>("one").await.unwrap();
        world.says(name, "False Waiting: set-2: waiting").await;
        world.mark_ready::<StatefulSet>("two").await.unwrap();
        world.ready(name).await;
        assert_eq!(world.settled_runs(name).await, 3);
        assert_eq!(
            world
                .requests(|request| request.is("list", "statefulsets"))
                .len(),
            1
        );
        running.stop().await;
    }
}

#[tokio::test]
async fn optional_kinds_a_dependent_follows_its_crd_as_a_layer_and_by_hand_with_no_right_to_read_crds()
 {
    for (by_hand, group) in [(false, "layer.example.com"), (true, "hand.example.com")] {
        let (world, kind) = (
            World::new().await,
            Kind::new(format!("{group}/v1"), "Monitor", "monitors"),
        );
        let mut flow = WorkflowLayer::<Foo>::new();
        let monitor = |_: &Foo, ()| typed::<DynamicObject>(json!({"metadata": {"name": "m"}}));
        let monitor = flow
            .apply("monitor", (), monitor)
            .of_kind(&kind)
            .recheck(|_| 100 * MS)
            .node();
        flow.apply("settings", (), |object, ()| {
            config_map("settings", &object.spec.value)
        });
        let controller = Controller::<Foo>::new("operator", world.client_as("operator").unwrap())
            .namespaces([world.namespace()]);
        let stack = full_stack().layer(if by_hand { flow.by_hand() } else { flow });
        let pipeline = world.build(controller, stack, move |_, cx: Context| async move {
            let report = if by_hand { cx.run_workflow().await? } else { cx.report()? };
            cx.set_status(
                json!({"value": report.outcome(monitor).unwrap().word(), "count": report.get(monitor).iter().count()}),
            )?;
            Result::<_>::Ok(Action::Done)
        });
        let (operator, mut install) = (
            pipeline.unwrap().into_operator(),
            lapstrake::Install::new("image"),
        );
        install.own_namespace = world.namespace().into();
        world
            .apply_yaml(&operator.manifests(&install).unwrap())
            .await
            .unwrap();
        let is_granted = || async { operator.check().await?.into_result() };
        let found = eventually("its rights", is_granted)
            .await
            .unwrap()
            .to_string();
        assert!(
            found.starts_with("The optional kind Monitor")
                && !format!("{:?}", granted(&operator)).contains("definitions")
        );
        install.olm = Some("1.0.0".into());
        let [listed] = &documents(&operator.manifests(&install).unwrap())[..] else {
            panic!()
        };
        assert_eq!(
            listed["metadata"]["annotations"]["lapstrake.dev/optional-kinds"],
            format!("monitors.{group}")
        );
        let required = json!([{"name": "foos.test.example.com", "version": "v1", "kind": "Foo"}]);
        assert_eq!(
            listed["spec"]["customresourcedefinitions"]["required"],
            required
        );

        let running = Running::new(operator);
        world.create("a").await;
        for round in ["one", "two"] {
            assert_eq!(world.shows("a", "inactive").await.status().count, Some(0));
            world.edit("a", round).await;
            world
                .wait_for("settings", |settings| value_of(settings) == round)
                .await
                .unwrap();
            world.ready("a").await;
            running.until_ready().await;
            world
                .apply(&open_crd(group, "Monitor", &["v1"]))
                .await
                .unwrap();
            assert_eq!(world.shows("a", "ready").await.status().count, Some(1));
            world.delete::<Crd>(&format!("monitors.{group}")).await;
            world
                .wait_gone::<Crd>(&format!("monitors.{group}"))
                .await
                .unwrap();
        }
        world.shows("a", "inactive").await;
        assert!(
            world
                .writes()
                .iter()
                .filter(|write| *write == "apply monitors m: 201")
                .count()
                >= 2
        );
        assert_eq!(logged("pass failed"), [""; 0]);
    }
}
