//! Live objects against the new release's mutators and validators.

use lapstrake::webhook::{Mutation, Mutator, Review, Validator, Verdict};

use super::*;

/// An operator that covers only the namespace of `world`, and does not run there.
async fn operator(world: &World) -> Operator {
    let mut settings = Settings::default();
    settings.namespaces = vec![world.namespace().into()];
    let client = ControlPlane::shared()
        .await
        .unwrap()
        .client()
        .await
        .unwrap();
    Operator::new("foos", client).settings(settings)
}

async fn needs_count(review: Review<Foo>) -> Result<Verdict> {
    assert!(review.is_dry_run());
    let is_missing = review.object().spec.count.is_none();
    Ok(Verdict::allow().deny_if(is_missing, "spec.count", "must be set"))
}

#[tokio::test]
async fn a_validator_judges_what_it_selects_after_the_mutators() {
    let world = World::new().await;
    world.create("bare").await;
    let validator = || Validator::new("count", needs_count);
    let check = async |validator| {
        operator(world)
            .await
            .validator(validator)
            .check_upgrade()
            .await
    };
    let parts = [
        "Failure: validator count.foos",
        "/bare: spec.count: must be set",
    ];
    assert_report(check(validator()).await, false, &parts);

    assert_report(
        check(validator().object_selector("tier=gold")).await,
        true,
        &[],
    );
    assert_report(
        check(validator().namespace_selector("tier=gold")).await,
        true,
        &[],
    );
    assert_report(
        check(validator().namespace_selector("tier!=gold")).await,
        false,
        &parts,
    );
    let conditional = validator().match_condition("never", "false");
    assert_report(
        check(conditional).await,
        true,
        &["Not judged: validator", "/bare"],
    );

    let default = Mutator::new("count", async |review: Review<Foo>| {
        let mut object = review.object().clone();
        object.spec.count.get_or_insert(1);
        Result::<_>::Ok(Mutation::to(object))
    });
    let operator = operator(world)
        .await
        .validator(validator())
        .mutator(default);
    assert_report(operator.check_upgrade().await, true, &["Tried 1 object."]);
}

#[tokio::test]
async fn a_validator_that_fails_panics_hangs_or_blocks_leaves_the_check_incomplete() {
    let world = World::new().await;
    for name in [
        "a-fails", "b-panics", "c-hangs", "d-blocks", "e-hangs", "f-unseen",
    ] {
        world.create(name).await;
    }
    let gate = leak(tokio::sync::Mutex::new(()));
    let held = gate.lock().await;
    let unblocked = leak(std::sync::Once::new());
    let judge = move |review: Review<Foo>| async move {
        match review.object().name_any().as_str() {
            "a-fails" => return Err("no registry".into()),
            "b-panics" => panic!("out of range"),
            "d-blocks" => unblocked.wait(),
            _ => drop(gate.lock().await),
        }
        Result::<_>::Ok(Verdict::allow())
    };
    let validator = Validator::new("sick", judge).timeout(Duration::from_secs(2));
    let report = operator(world)
        .await
        .validator(validator)
        .check_upgrade()
        .await;
    unblocked.call_once(|| drop(held));
    let parts = [
        "Incomplete: some objects could not be tried against validator sick",
        "/a-fails: no registry",
        "/b-panics: panicked: out of range",
        "/c-hangs: it gave no answer in 2s",
        "/d-blocks: it gave no answer in 2s",
        "/f-unseen: it was given up after 3 time-outs",
    ];
    assert_report(report, false, &parts);
}

#[tokio::test]
async fn a_validator_reads_caches_and_nothing_is_reconciled() {
    let world = World::new().await;
    world.create("known").await;
    world.create("unknown").await;
    world.post(config_map("known", "")).await;
    let controller = Controller::<ConfigMap>::new("maps", world.admin());
    let reader = controller.reader();
    let reconciled = leak(AtomicBool::new(false));
    let handler = move |_, _| async move {
        reconciled.store(true, SeqCst);
        Result::<_>::Ok(Action::Done)
    };
    let pipeline = controller.build(ServiceBuilder::new(), handler).unwrap();
    let validator = Validator::new("map", move |review: Review<Foo>| {
        let read = reader.get::<ConfigMap>(review.object().name_any());
        async move {
            let is_missing = read.in_namespace(world.namespace()).await?.is_none();
            Result::<_>::Ok(Verdict::allow().deny_if(is_missing, "", "has no ConfigMap"))
        }
    });
    let operator = operator(world)
        .await
        .controller(pipeline)
        .validator(validator);
    let text = assert_report(
        operator.check_upgrade().await,
        false,
        &["/unknown: has no ConfigMap"],
    );
    assert!(
        !text.contains("/known") && !text.contains("ncomplete"),
        "{text}"
    );
    assert!(!reconciled.load(SeqCst));
}

#[tokio::test]
async fn what_a_validator_says_about_a_secret_is_withheld() {
    let world = World::new().await;
    for name in ["denied", "failed"] {
        let secret = json!({"metadata": {"name": name}, "stringData": {"key": "hunter2"}});
        world.post(typed::<Secret>(secret)).await;
    }
    let validator = Validator::new("weak", async |review: Review<Secret>| {
        let value = String::from_utf8(review.object().data.as_ref().unwrap()["key"].0.clone())?;
        if review.object().name_any() == "failed" {
            return Err(value.into());
        }
        Result::<_>::Ok(Verdict::allow().deny("data.key", value))
    });
    let report = operator(world)
        .await
        .validator(validator)
        .check_upgrade()
        .await;
    let text = assert_report(report, false, &["/denied: data.key", "/failed"]);
    assert!(!text.contains("hunter2"), "{text}");
}
