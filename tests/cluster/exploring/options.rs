//! Invariants, exceptions, limits and replays, and what the explorer says if it cannot do its work.

use lapstrake::testkit::Fault;

use super::*;
use crate::examples::{example, finish};

/// Leaves only the crashes, which is enough for tests that are not about a particular fault.
fn crashes_only(mut explorer: Explorer<'static>) -> Explorer<'static> {
    use Fault::*;
    for fault in [
        LostAnswer,
        RefusedWrite,
        HeldWatch,
        ChildDeleted,
        MergedSteps,
        Recreation,
        StaleRestart,
        Restore,
    ] {
        explorer = explorer.skip(fault);
    }
    explorer
}

async fn failure_of(explorer: Explorer<'static>) -> String {
    explorer.await.unwrap_err().to_string()
}

/// Counts its reconciles in the status, so a crash changes the end state.
async fn counting(object: Arc<Foo>, cx: Context) -> Result<Action> {
    let count = object.status().count.unwrap_or(0) + 1;
    cx.apply_status(&object, json!({"count": count})).await?;
    cx.apply_owned(config_map("a", &object.spec.value)).await?;
    Ok(Action::Done)
}

#[tokio::test]
async fn a_printed_replay_fails_each_time_and_an_exception_lets_the_field_differ() {
    let explorer = async || explorer(|client| operator(client, counting), created()).await;
    let report = crashes_only(explorer().await).report().await.unwrap();
    let plan = report.failed_plans().remove(0);
    let line = format!(
        "Replay: LAPSTRAKE_REPLAY={plan} cargo test -- --include-ignored --exact exploring::"
    );
    assert!(report.to_string().contains(&line), "{report}");
    assert!(
        report
            .to_string()
            .contains("The fault Restore, which the test skips.")
    );

    let replay = explorer().await.replay(&plan).report().await.unwrap();
    assert_eq!((replay.plans(), replay.failed_plans()), (1, vec![plan]));
    let unknown = explorer().await.replay("twin@9:nothing");
    assert!(failure_of(unknown).await.contains("cannot replay"));
    let excepted = crashes_only(explorer().await).ignore("foos/*", "status.count");
    excepted.await.unwrap();
}

#[tokio::test]
async fn an_operator_that_keeps_writing_or_failing_is_a_failure_without_any_fault() {
    let restless = |client| {
        Ok(controller(client)
            .build(ServiceBuilder::new(), counting)?
            .into_operator())
    };
    let report = failure_of(explorer(restless, created()).await).await;
    assert!(
        report.contains("does not come to rest") && report.contains("no fault at all"),
        "{report}"
    );

    let report = failure_of(explorer(|client| operator(client, failing), created()).await).await;
    assert!(
        report.contains("keeps failing") && report.contains("out of order"),
        "{report}"
    );
}

#[tokio::test]
async fn a_heartbeat_and_random_names_and_values_raise_no_alarm() {
    async fn reconcile(object: Arc<Foo>, cx: Context) -> Result<Action> {
        let name = format!("key-{}", &object.uid().unwrap()[..8]);
        if cx.get::<Secret>(&name).await?.is_none() {
            cx.create(secret(&name, &random_password())).owned().await?;
        }
        let now = k8s_openapi::jiff::Timestamp::now();
        cx.apply_owned(config_map("heartbeat", &now.to_string()))
            .await?;
        show(&object, &cx, name).await?;
        Ok(Action::Requeue(Duration::from_secs(30)))
    }
    let explorer = explorer(|client| operator(client, reconcile), created()).await;
    let report = crashes_only(explorer).await.unwrap().to_string();
    assert!(report.contains("secrets/key-* data.password"), "{report}");
}

#[tokio::test]
async fn invariants_are_checked_after_each_write_and_at_rest() {
    async fn reconcile(object: Arc<Foo>, cx: Context) -> Result<Action> {
        show(&object, &cx, "ready").await?;
        cx.apply_owned(config_map("a", "")).await?;
        Ok(Action::Done)
    }
    let is_honest = |state: &lapstrake::testkit::ClusterState| {
        let is_ready = state
            .get::<Foo>("a")
            .is_some_and(|a| a.status().value.is_some());
        !is_ready || !state.list::<ConfigMap>().is_empty()
    };
    let explorer =
        async || crashes_only(explorer(|client| operator(client, reconcile), created()).await);
    explorer().await.at_rest("honest", is_honest).await.unwrap();
    let report = failure_of(explorer().await.always("honest", is_honest)).await;
    assert!(
        report.contains("a write breaks the invariant \"honest\""),
        "{report}"
    );
    let report = failure_of(explorer().await.at_rest("never", |_| false)).await;
    assert!(
        report.contains("\"never\" does not hold at rest"),
        "{report}"
    );
}

#[tokio::test]
async fn two_copies_of_a_password_must_agree_and_the_report_shows_neither() {
    let passwords = leak(Mutex::new(Vec::new()));
    let reconcile = move |_, cx: Context| async move {
        let password = random_password();
        passwords.lock().push(password.clone());
        for name in ["server", "client"] {
            if cx.get::<Secret>(name).await?.is_none() {
                cx.create(secret(name, &password)).owned().await?;
            }
        }
        Ok(Action::Done)
    };
    let explorer = explorer(move |client| operator(client, reconcile), created()).await;
    let report = failure_of(crashes_only(explorer)).await;
    assert!(report.contains("no longer hold the same value"), "{report}");
    assert!(
        !passwords
            .lock()
            .iter()
            .any(|password| report.contains(password))
    );
}

#[tokio::test]
async fn what_cannot_be_explored_never_passes() {
    let mirroring = || explorer(|client| operator(client, mirror), created());
    let report = failure_of(mirroring().await.time_limit(Duration::ZERO)).await;
    assert!(
        report.contains("plans were not tried within the time limit"),
        "{report}"
    );

    let idle = explorer(|client| operator(client, no_handler), created()).await;
    assert!(
        failure_of(idle)
            .await
            .contains("the operator writes nothing")
    );
    let refused = created().patch::<Foo>("b", spec(json!({"value": "x"})));
    let refused = explorer(|client| operator(client, mirror), refused).await;
    assert!(failure_of(refused).await.contains("step 2 fails"));

    // Each run makes one more object than the one before it.
    let runs = leak(AtomicUsize::new(0));
    let build = move |client| {
        let count = runs.fetch_add(1, SeqCst);
        operator(client, move |_, cx: Context| async move {
            for index in 0..count {
                cx.apply_owned(config_map(&format!("item-{index}"), ""))
                    .await?;
            }
            Ok(Action::Done)
        })
    };
    let report = failure_of(explorer(build, created()).await).await;
    assert!(report.contains("two clean runs differ"), "{report}");
}

#[tokio::test]
async fn cluster_scoped_objects_are_explored_one_run_at_a_time_and_are_cleaned_up() {
    let reconcile = |globe: Arc<Globe>, cx: Context| async move {
        let mut map = config_map("map", &globe.spec.value);
        map.metadata.namespace = Some("default".into());
        cx.apply_owned(map).await?;
        Result::<_>::Ok(Action::Done)
    };
    let build = move |client| {
        let controller = Controller::<Globe>::new("globes", client).owns::<ConfigMap>();
        let operator = controller.build(filtered(), reconcile)?.into_operator();
        Ok(operator.crd(<Globe as kube::CustomResourceExt>::crd()))
    };
    let globe =
        "{apiVersion: test.example.com/v1, kind: Globe, metadata: {name: a}, spec: {value: x}}";
    let report = explore(build, Scenario::new().apply(globe)).await.unwrap();
    assert!(report.plans() > 8, "{report}");
}

#[tokio::test]
async fn generated_specs_find_a_panic_and_a_field_whose_removal_is_ignored() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let value = &object.spec.value;
        assert!(is_mended || !value.is_empty(), "the value is empty");
        cx.apply_owned(config_map("a", value)).await?;
        if let Some(count) = object.spec.count {
            let count = count.to_string();
            cx.apply_owned(config_map("count", &count)).await?;
        } else if is_mended {
            cx.delete(&config_map("count", "")).owned().await?;
        }
        Ok(Action::Done)
    }
    let explorer = async |is_mended| {
        let build = move |client| operator(client, move |a, cx| reconcile(a, cx, is_mended));
        let explorer = crashes_only(explorer(build, created()).await).skip(Fault::Crash);
        explorer.generated_specs(1, 6)
    };
    let report = explorer(false).await.report().await.unwrap();
    for words in [
        "the value is empty",
        "foos/a is patched with {\"spec\":{\"count\":null}}",
        "configmaps/count",
        "Generated edits: 6.",
    ] {
        assert!(report.to_string().contains(words), "{report}");
    }
    let plan = report.failed_plans().remove(0);
    let replay = explorer(false).await.replay(&plan).report().await.unwrap();
    assert_eq!(replay.failed_plans(), [plan]);

    let fixed = explorer(false).await.ignore("foos/a", "spec");
    assert!(failure_of(fixed).await.contains("gives no edit of foos/a"));
    explorer(true).await.await.unwrap();
}

#[tokio::test]
async fn the_example_prints_the_report_of_a_bug_and_passes_once_that_is_mended() {
    let (success, output, errors) = finish(example("explore").spawn().unwrap()).await;
    assert!(success, "{output}\n{errors}");
    for words in ["Timeline:", "Usual cause:", "Replay:", ": no failure."] {
        assert!(output.contains(words), "{output}");
    }
}
