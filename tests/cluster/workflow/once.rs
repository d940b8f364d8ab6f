//! Work that is done once for each key.

use k8s_openapi::api::batch::v1::Job;
use kube::api::{Patch, PatchParams};

use super::*;

/// A Job for each value of the spec, and a ConfigMap that comes after it.
fn migrating(name: fn(&Foo) -> String, ttl: Option<i32>) -> Flow {
    let mut flow = Flow::new();
    let migrated = flow
        .run_once("migrate", (), move |object, ()| {
            batch_job(&name(object), ttl)
        })
        .keyed_by(|object| object.spec.value.clone())
        .node();
    flow.apply("web", migrated, copy("web"));
    flow
}

fn by_value(object: &Foo) -> String {
    object.spec.value.clone()
}

impl World {
    fn jobs_created(&self) -> usize {
        let is_creation = |request: &lapstrake::testkit::Exchange| {
            request.is("create", "jobs") && request.code == Some(201)
        };
        self.requests(is_creation).len()
    }

    async fn complete_job(&self, name: &str) {
        self.get::<Job>(name).await;
        self.mark_ready::<Job>(name).await.unwrap();
    }

    async fn fail_job(&self, name: &str) {
        self.get::<Job>(name).await;
        let condition =
            |name| json!({"type": name, "status": "True", "reason": "BackoffLimitExceeded"});
        let conditions = [condition("FailureTarget"), condition("Failed")];
        let status =
            json!({"status": {"startTime": "2026-01-01T00:00:00Z", "conditions": conditions}});
        let jobs = kube::Api::<Job>::default_namespaced(self.admin());
        jobs.patch_status(name, &PatchParams::default(), &Patch::Merge(status))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_job_that_finishes_and_expires_while_the_operator_is_down_does_not_run_again() {
    let world = World::new().await;
    let running = world.flow(migrating(by_value, Some(3)));
    world.create("a").await;
    world.says("a", "has not finished").await;
    assert!(world.find::<ConfigMap>("web").await.is_none());
    running.stop().await;
    world.complete_job("first").await;
    world.delete::<Job>("first").await;

    let running = world.flow(migrating(by_value, Some(3)));
    world.ready("a").await;
    world.wait_gone::<Job>("first").await.unwrap();
    running.stop().await;
    world.set_count("a", 1).await;
    let running = world.flow(migrating(by_value, Some(3)));
    world.ready("a").await;
    world.assert_settled(&running.operator).await.unwrap();
    assert_eq!(world.jobs_created(), 1);
}

#[tokio::test]
async fn each_key_gets_one_job_and_waits_for_the_job_before_it() {
    for name in [by_value, |_: &Foo| "migrate".to_owned()] {
        let world = World::new().await;
        world.flow(migrating(name, None));
        let first = name(&world.create("a").await);
        world.says("a", "has not finished").await;
        world.edit("a", "second").await;
        world.says("a", "has not finished").await;
        assert_eq!((world.jobs_created(), world.deletes().len()), (1, 0));

        world.complete_job(&first).await;
        until("the second Job", || world.jobs_created() == 2).await;
        let second = name(&world.get("a").await);
        world.complete_job(&second).await;
        world.ready("a").await;
        assert_eq!(world.names::<Job>().await, [second]);

        world.edit("a", "first").await;
        world.ready("a").await;
        world.holds("web", "first").await;
        assert_eq!(world.jobs_created(), 2);
    }
}

#[tokio::test]
async fn a_failed_job_runs_again_when_a_person_deletes_it_but_not_when_its_ttl_does() {
    for ttl in [None, Some(3)] {
        let world = World::new().await;
        world.flow(migrating(by_value, ttl));
        world.create("a").await;
        world.fail_job("first").await;
        world.says("a", "BackoffLimitExceeded").await;
        world.delete::<Job>("first").await;
        if ttl.is_some() {
            world.says("a", "it runs again when the spec changes").await;
            assert_eq!(world.jobs_created(), 1);
            world.set_count("a", 1).await;
        }
        until("the second Job", || world.jobs_created() == 2).await;
        world.complete_job("first").await;
        world.ready("a").await;
    }
}

#[tokio::test]
async fn a_job_that_is_deleted_before_it_finishes_runs_again() {
    let world = World::new().await;
    world.flow(migrating(by_value, Some(3)));
    world.create("a").await;
    world.says("a", "has not finished").await;
    world.delete::<Job>("first").await;
    until("the second Job", || world.jobs_created() == 2).await;
}

#[tokio::test]
async fn a_running_job_and_the_ledger_hold_nothing_up_once_the_primary_or_the_node_goes() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.run_once("init", (), |_, ()| batch_job("init", None))
        .only_if(is_on);
    world.flow(flow);
    world.create("a").await;
    world.says("a", "has not finished").await;
    world.edit("a", "off").await;
    world.ready("a").await;
    assert!(world.find::<Job>("init").await.is_none());

    world.edit("a", "on").await;
    world.says("a", "has not finished").await;
    world.delete_for_good("a").await;
    assert_eq!(world.get::<Job>("init").await.finalizers(), [""; 0]);
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}

#[tokio::test]
async fn a_job_that_create_once_has_run_does_not_run_again_under_run_once() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.create_once("migrate", (), |_, ()| batch_job("first", None));
    let running = world.flow(flow);
    world.create_ready("a").await;
    world.complete_job("first").await;
    running.stop().await;
    world.flow(migrating(by_value, None));
    world.holds("web", "first").await;
    assert_eq!(world.jobs_created(), 1);
}

fn counting(calls: &'static Mutex<Vec<String>>) -> Flow {
    let mut flow = Flow::new();
    let step = move |object: Arc<Foo>, (), _| async move {
        calls.lock().push(object.spec.value.clone());
        if calls.lock().len() == 1 {
            Err("the first try fails")
        } else {
            Ok(())
        }
    };
    flow.step_once("notify", (), step).keyed_by(by_value);
    flow
}

#[tokio::test]
async fn a_step_runs_until_it_has_succeeded_once_for_each_key_although_its_record_is_refused() {
    let (world, calls) = (World::new().await, leak(Mutex::default()));
    let refused = world
        .traffic()
        .fail(500, |request| request.is("apply", "configmaps"))
        .times(3);
    let running = world.flow(counting(calls));
    world.create_ready("a").await;
    assert_eq!(refused.hits(), 3);
    running.stop().await;
    world.flow(counting(calls));
    for value in ["second", "first"] {
        world.edit("a", value).await;
        world.ready("a").await;
    }
    assert_eq!(*calls.lock(), ["first", "first", "second"]);

    world.edit("a", &"x".repeat(257)).await;
    world.says("a", "the limit is 256").await;
}

#[tokio::test]
async fn a_damaged_ledger_stops_the_node_and_a_copied_one_is_not_believed() {
    let (home, away, calls) = (
        World::new().await,
        World::new().await,
        leak(Mutex::default()),
    );
    home.flow(counting(calls));
    home.create_ready("a").await;
    let ledger: ConfigMap = home.get(&home.record().await).await;
    away.post(backup_of(&ledger)).await;
    away.flow(counting(calls));
    away.create("a").await;
    away.says("a", "it is a copy").await;
    away.delete_for_good("a").await;
    assert_eq!(away.deletes(), [""; 0]);

    home.patch::<ConfigMap>(&ledger.name_any(), json!({"data": {"runs": "?"}}))
        .await;
    home.says("a", "it is damaged").await;
    assert_eq!(calls.lock().len(), 2);
}

#[tokio::test]
async fn a_finished_copy_of_a_job_does_not_count_for_it() {
    let world = World::new().await;
    world.flow(migrating(by_value, None));
    world.create("a").await;
    let original: Job = world.get("first").await;
    let mut copy = batch_job("copy", None);
    copy.metadata = ObjectMeta {
        name: Some("copy".into()),
        ..backup_of(&original).metadata
    };
    copy.metadata.owner_references = original.metadata.owner_references;
    world.post(copy).await;
    world.complete_job("copy").await;
    world.fail_job("first").await;
    world.says("a", "BackoffLimitExceeded").await;
    assert!(world.find::<ConfigMap>("web").await.is_none());
}

#[tokio::test]
async fn a_retained_job_is_not_deleted_to_make_room_for_the_next() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.run_once("migrate", (), |_, ()| batch_job("migrate", None))
        .keyed_by(by_value)
        .retain();
    world.flow(flow);
    world.create("a").await;
    world.complete_job("migrate").await;
    world.ready("a").await;
    world.edit("a", "second").await;
    assert!(
        world
            .says("a", "")
            .await
            .contains("put the key in the Job's name")
    );
    assert_eq!(world.deletes(), [""; 0]);
}
