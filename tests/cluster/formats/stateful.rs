//! What work that runs once, retained objects, bundles and schedules leave in a cluster.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::{
    api::batch::v1::Job,
    jiff::{SignedDuration, Timestamp},
};
use lapstrake::layers::schedule::{Cron, Run};
use sha2::{Digest, Sha256};

use super::*;

/// Stands for the uid of the Job that holds it.
const JOB_UID: &str = "22222222-2222-2222-2222-222222222222";

fn files() -> Vec<PathBuf> {
    formats_in("tests/formats/stateful", 2)
}

/// The hours that have passed on the operator's clock, and the work outside Kubernetes that it has done.
#[derive(Default)]
struct Bench {
    hours: AtomicUsize,
    steps: AtomicUsize,
    runs: Mutex<Vec<Run>>,
}

impl Bench {
    fn start(&'static self, world: &'static World) -> Running {
        let mut flow = WorkflowLayer::<Foo>::new();
        flow.run_once("migrate", (), |_, ()| batch_job("finished", None))
            .keyed_by(|_| "v1");
        flow.run_once("load", (), |_, ()| batch_job("running", None));
        flow.step_once("announce", (), move |_, (), _| async move {
            self.steps.fetch_add(1, SeqCst);
            std::io::Result::Ok(())
        });
        flow.create_once("password", (), |_, ()| {
            config_map("retained", &fastrand::u64(..).to_string())
        })
        .retain();
        let kept = "{apiVersion: v1, kind: ConfigMap, metadata: {name: kept, \
                    annotations: {helm.sh/resource-policy: keep}}}";
        let both =
            format!("{kept}\n---\n{{apiVersion: v1, kind: Secret, metadata: {{name: member}}}}");
        let sample = both.clone();
        let render = move |object: &Foo, ()| match &*object.spec.value {
            "first" => both.clone(),
            _ => kept.into(),
        };
        flow.bundle("all", (), render).sample(sample);

        let start: Timestamp = "2026-01-01T00:30:00Z".parse().unwrap();
        let back_up = move |_, run, _| async move {
            self.runs.lock().push(run);
            std::io::Result::Ok(())
        };
        let schedules = ScheduleLayer::<Foo>::new()
            .task("backup", |_| Some(Cron::new("@hourly")), back_up)
            .clock(move || start + SignedDuration::from_hours(self.hours.load(SeqCst) as i64));
        let stack = full_stack().layer(schedules).layer(flow);
        world.start(world.controller_of(), stack, no_handler)
    }

    /// Sets the clock, and waits until the task has been called and its run is recorded.
    async fn run_at(&self, world: &World, hours: usize) {
        self.hours.store(hours, SeqCst);
        world.label::<Foo>("a", "later").await;
        until("a run", || !self.runs.lock().is_empty()).await;
        world.settle().await;
    }
}

/// The primary first.
async fn stored(world: &World) -> Vec<Value> {
    async fn all<K: Object>(world: &World, objects: &mut Vec<Value>) {
        for name in world.names::<K>().await {
            objects.push(json!(world.get::<K>(name.as_str()).await));
        }
    }
    let mut objects = Vec::new();
    all::<Foo>(world, &mut objects).await;
    all::<ConfigMap>(world, &mut objects).await;
    all::<Secret>(world, &mut objects).await;
    all::<Job>(world, &mut objects).await;
    objects
}

fn short_hash(parts: Value, bytes: usize) -> String {
    hex::encode(&Sha256::digest(parts.to_string())[..bytes])
}

/// Returns each word that stands in a file for a text that depends on the namespace or on the
/// primary's uid, with that text. The hashes are part of the format, so they are worked out here.
fn placeholders(world: &World, uid: &str, objects: &[Value]) -> [(&'static str, String); 4] {
    let is_inventory = |object: &&Value| object["data"]["member"] == "(bundle)";
    let inventory = &objects.iter().find(is_inventory).unwrap()["metadata"]["name"];
    let (name, namespace) = (inventory.as_str().unwrap(), world.namespace());
    let apply_set = Sha256::digest(format!("{name}.{namespace}.ConfigMap."));
    [
        ("APPLY_SET_HASH", BASE64_URL_SAFE_NO_PAD.encode(apply_set)),
        ("RECORD_HASH", short_hash(json!(["operator", uid]), 8)),
        (UID, uid.into()),
        ("HOME", namespace.into()),
    ]
}

/// If this fails on purpose, set `NEW_STATEFUL_FORMAT` to the path of the next file, and leave the
/// earlier ones as they are.
#[tokio::test]
async fn what_is_left_today_is_the_latest_format() {
    let (world, bench) = (World::new().await, leak(Bench::default()));
    let _running = bench.start(world);
    let uid = world.create("a").await.uid().unwrap();
    world.says("a", "has not finished").await;
    world.mark_ready::<Job>("finished").await.unwrap();
    world.settle().await;
    let is_recorded = |job: &Job| job.finalizers().is_empty();
    world.wait_for("finished", is_recorded).await.unwrap();
    bench.run_at(world, 1).await;

    let mut objects = stored(world).await;
    let mut job_uids = Vec::new();
    for job in objects.iter_mut().filter(|object| object["kind"] == "Job") {
        job_uids.push(job["metadata"]["uid"].as_str().unwrap().to_owned());
        // A Job's spec and status are the user's and Kubernetes', and not a part of the format.
        json_patch::merge(job, &json!({"spec": null, "status": null}));
        let entries = job["metadata"]["managedFields"].as_array_mut().unwrap();
        entries.retain(|entry| entry["subresource"].is_null());
        for entry in entries {
            json_patch::merge(entry, &json!({"fieldsV1": {"f:spec": null}}));
        }
    }
    let mut text = json!(objects).to_string();
    for (word, actual) in placeholders(world, &uid, &objects) {
        text = text.replace(&actual, word);
    }
    for uid in job_uids {
        text = text.replace(&uid, JOB_UID);
    }
    let mut objects: Value = text.parse().unwrap();
    steady("", &mut objects);
    assert_is_latest(&objects, "NEW_STATEFUL_FORMAT", files);
}

/// Creates the objects in `file`.
async fn put_all(world: &World, file: &Path) {
    let mut text = std::fs::read_to_string(file).unwrap();
    let home = text.replace("HOME", world.namespace());
    let objects: Vec<Value> = serde_json::from_str(&home).unwrap();
    let uid = put::<Foo>(world, &objects[0]).await.uid().unwrap();
    for (word, actual) in placeholders(world, &uid, &objects) {
        text = text.replace(word, &actual);
    }
    for object in &mut serde_json::from_str::<Vec<Value>>(&text).unwrap()[1..] {
        match object["kind"].as_str() {
            Some("Job") => {
                object["spec"] = json!(batch_job("", None).spec);
                put::<Job>(world, object).await;
            }
            Some("Secret") => drop(put::<Secret>(world, object).await),
            _ => drop(put::<ConfigMap>(world, object).await),
        }
    }
}

#[tokio::test]
async fn what_each_release_left_repeats_nothing_and_is_then_served_pruned_and_deleted() {
    assert!(!files().is_empty());
    for file in files() {
        let (world, bench) = (World::new().await, leak(Bench::default()));
        put_all(world, &file).await;
        // Only the ledger says that this Job has run.
        world.delete::<Job>("finished").await;
        bench.hours.store(1, SeqCst);
        let before = stored(world).await;
        let running = bench.start(world);
        world.until_runs("a", 1).await;
        world.settle().await;
        assert_eq!(stored(world).await, before);
        assert_eq!((bench.steps.load(SeqCst), bench.runs.lock().len()), (0, 0));
        running.stop().await;

        // A run is missed, a Job ends and a kind leaves the bundle while no operator runs.
        bench.hours.store(2, SeqCst);
        world.mark_ready::<Job>("running").await.unwrap();
        world.edit("a", "second").await;
        let _running = bench.start(world);
        world.ready("a").await;
        assert!(world.find::<Secret>("member").await.is_none());
        let key = format!("{}/a", world.namespace());
        let hash = short_hash(json!(["test.example.com", "Foo", key, "backup"]), 4);
        let id = |hour| format!("a-backup-{hash}-20260101-0{hour}0000");
        let runs = bench.runs.lock().clone();
        let ids = Vec::from_iter(runs.iter().map(|run| (run.id(), run.previous_id())));
        assert_eq!(ids, [(&*id(2), Some(&*id(1)))]);

        world.delete::<Foo>("a").await;
        world.wait_gone::<Foo>("a").await.unwrap();
        for name in ["kept", "retained"] {
            let kept = world.find::<ConfigMap>(name).await.unwrap();
            assert!(kept.owner_references().is_empty(), "{name}");
        }
        for object in stored(world).await {
            assert!(object["metadata"]["finalizers"].is_null(), "{object}");
        }
    }
}
