//! `examples/store`: its story as a program, under kills of the operator, and as a dry run.

#[path = "../../../examples/store/objects.rs"]
mod objects;
#[path = "../../../examples/store/operator.rs"]
pub(crate) mod operator;
#[path = "../../../examples/store/stage.rs"]
pub(super) mod stage;
#[path = "../../../examples/store/story.rs"]
mod story;

use std::collections::{BTreeMap, HashSet};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
    policy::v1::PodDisruptionBudget,
};
use lapstrake::testkit::{Exchange, Traffic};
use tokio::sync::OnceCell;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::*;
use crate::examples::{example, finish};
use operator::Store;
use stage::Stage;
use story::{CHAPTERS, Chapter};

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_example_plays_its_story() {
    let (success, output, errors) = finish(example("store").spawn().unwrap()).await;
    assert!(success, "{output}\n{errors}");
    assert!(output.ends_with("All outcomes held.\n"), "{output}");
}

#[tokio::test]
async fn the_operator_may_delete_neither_the_password_nor_the_claims() {
    let world = World::new().await;
    let rules = granted(&operator::build(world.client()).unwrap());
    for resource in ["secrets", "persistentvolumeclaims", "pods "] {
        let rule = rules.iter().find(|rule| rule.contains(resource));
        assert!(!rule.unwrap().contains("delete"), "{rules:?}");
    }
}

/// Returns a new stage, on which the operator's manifests are installed.
async fn new_stage() -> Stage {
    let stage = Stage::on(plane().await).await.unwrap();
    let build = |client| Ok(operator::build(client)?);
    drop(stage.sandbox.install(build).await.unwrap());
    stage
}

/// Builds the operator under the service account of its manifests. Its requests go through `traffic`.
fn operator_on(stage: &Stage, traffic: &Traffic) -> Operator {
    let client = traffic.wrap(stage.sandbox.client_as(stage::OPERATOR).unwrap());
    let settings = flags(&format!("--namespace {}", stage.sandbox.namespace()));
    operator::build(client).unwrap().settings(settings)
}

/// Returns every object of the story as JSON, under its kind and name.
async fn objects_on(stage: &Stage) -> BTreeMap<String, Value> {
    let lists = [
        json!(stage.list::<Store>("").await.unwrap()),
        json!(stage.list::<Secret>("").await.unwrap()),
        json!(stage.list::<PersistentVolumeClaim>("").await.unwrap()),
        json!(stage.list::<Service>("").await.unwrap()),
        json!(stage.list::<PodDisruptionBudget>("").await.unwrap()),
        json!(stage.list::<StatefulSet>("").await.unwrap()),
        json!(stage.list::<Pod>("").await.unwrap()),
        json!(stage.list::<Job>("").await.unwrap()),
        json!(stage.list::<ConfigMap>("").await.unwrap()),
    ];
    let objects = lists.iter().flat_map(|list| list.as_array().unwrap());
    let name = |object: &Value| format!("{} {}", object["kind"], object["metadata"]["name"]);
    objects
        .map(|object| (name(object), object.clone()))
        .collect()
}

/// Describes the objects on `stage` without what differs between two clean runs of the story.
async fn state_of(stage: &Stage) -> Vec<String> {
    let objects = objects_on(stage).await;
    let mut lines = Vec::new();
    for (name, object) in &objects {
        let metadata = &object["metadata"];
        let is_job_pod = !metadata["labels"]["job-name"].is_null();
        if is_job_pod || name.contains("-backup-") {
            continue;
        }
        let owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let owners: Vec<&Value> = owners.map(|owner| &owner["kind"]).collect();
        let mut line = json!([object["kind"], metadata["finalizers"], owners]).to_string();
        match object["kind"].as_str().unwrap() {
            // The names of state objects have a hash of the primary's uid.
            "ConfigMap" => line += &object["data"]["runs"].to_string(),
            "Pod" => line += &format!("{name} {}", object["spec"]["containers"][0]["image"]),
            _ => line += &format!("{name} {} {}", metadata["labels"], object["spec"]),
        }
        let uid = metadata["uid"].as_str().unwrap();
        lines.push(line.replace(uid, "").replace(stage.sandbox.namespace(), ""));
    }
    lines.sort();
    lines
}

/// What the story leaves after each chapter, and which writes it takes, if nothing goes wrong.
struct CleanRun {
    states: Vec<Vec<String>>,
    writes: Vec<Exchange>,
}

async fn clean_run() -> &'static CleanRun {
    static CLEAN: OnceCell<CleanRun> = OnceCell::const_new();
    let play = || async {
        let stage = new_stage().await;
        let running = Running::new(operator_on(&stage, &Traffic::default()));
        let mut states = Vec::new();
        for chapter in CHAPTERS {
            chapter.begin(&stage).await.unwrap();
            chapter.check(&stage).await.unwrap();
            let sandbox = &stage.sandbox;
            sandbox.assert_settled(&running.operator).await.unwrap();
            states.push(state_of(&stage).await);
        }
        running.stop().await;
        let requests = stage.sandbox.traffic().requests();
        let forbidden = requests.iter().find(|sent| sent.code == Some(403));
        assert!(forbidden.is_none(), "{forbidden:?}");
        let writes = requests.into_iter().filter(is_story_write).collect();
        CleanRun { states, writes }
    };
    CLEAN.get_or_init(play).await
}

/// Events are sent in the background, so they mark no point in a reconcile.
fn is_story_write(sent: &Exchange) -> bool {
    sent.is_write() && !["events", "selfsubjectaccessreviews"].contains(&&*sent.resource)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Moment {
    /// The request never reaches the API server.
    Before,
    /// The API server carries the request out, and the operator never hears of it.
    After,
}

/// Says whether the operator dies at this moment of this write.
type Killer = Arc<Mutex<dyn FnMut(Chapter, Moment, &Exchange) -> bool + Send>>;

/// Plays the story while `killer` kills the operator, which then starts again with nothing in
/// memory. Each chapter must end as in a clean run. Returns how often the operator was killed.
async fn play_with(killer: Killer, dry_run_after_each_kill: bool) -> usize {
    let clean = clean_run().await;
    let stage = new_stage().await;
    let now_playing = leak(Mutex::new(Chapter::Create));
    let kills = AtomicUsize::new(0);

    let supervisor = async {
        // The rules are kept, so that a request of a dead operator never arrives.
        let mut rules = Vec::new();
        loop {
            let traffic = Traffic::default();
            let death = CancellationToken::new();
            let is_dead_at = |moment| {
                let (killer, death) = (killer.clone(), death.clone());
                move |sent: &Exchange| {
                    let is_candidate = !death.is_cancelled() && is_story_write(sent);
                    if is_candidate && killer.lock()(*now_playing.lock(), moment, sent) {
                        death.cancel();
                    }
                    death.is_cancelled()
                }
            };
            rules.push(traffic.hold_requests(is_dead_at(Moment::Before)));
            rules.push(traffic.hold_responses(is_dead_at(Moment::After)));
            let life = operator_on(&stage, &traffic).run_until(std::future::pending());
            let life = AbortOnDropHandle::new(tokio::spawn(life));
            death.cancelled().await;
            drop(life);
            kills.fetch_add(1, SeqCst);
            if dry_run_after_each_kill {
                dry_run(&stage).await;
            }
        }
    };
    let story = async {
        for (chapter, expected) in CHAPTERS.into_iter().zip(&clean.states) {
            *now_playing.lock() = chapter;
            chapter.begin(&stage).await.unwrap();
            // Each kill takes time, so the wait for the outcome starts again while there are kills.
            let mut kills_before = kills.load(SeqCst);
            while let Err(error) = chapter.check(&stage).await {
                let is_progressing = kills.load(SeqCst) > kills_before;
                assert!(
                    is_progressing && error.to_string().starts_with("waited"),
                    "{error}"
                );
                kills_before = kills.load(SeqCst);
            }
            let is_as_clean = || async {
                let state = state_of(&stage).await;
                let differing = |a: &[String], b: &[String]| -> Vec<String> {
                    a.iter().filter(|line| !b.contains(line)).cloned().collect()
                };
                let difference = (differing(&state, expected), differing(expected, &state));
                (state == *expected).then_some(()).ok_or(difference)
            };
            eventually(chapter.title(), is_as_clean).await.unwrap();
        }
    };
    tokio::select! {
        () = story => {}
        () = supervisor => {}
    }

    let mut migrations = stage.sandbox.traffic().requests();
    migrations.retain(|sent| sent.is("create", "jobs") && sent.code == Some(201));
    migrations.retain(|sent| !sent.query.contains("dryRun"));
    let names = migrations.iter().map(|sent| &sent.body["metadata"]["name"]);
    let names: Vec<&Value> = names
        .filter(|name| name.to_string().contains("schema"))
        .collect();
    assert_eq!(names, ["shop-schema-1", "shop-schema-2"]);
    kills.into_inner()
}

/// Tells writes apart by all but what differs at each try: times, resourceVersions and passwords.
fn signature(sent: &Exchange) -> String {
    let mut text = format!("{} {} {}", sent.verb, sent.resource, sent.name);
    if sent.resource != "secrets" {
        text += &sent.body.to_string();
    }
    let numbers = text.split_inclusive(|c: char| !c.is_ascii_digit());
    numbers.filter(|part| part.len() <= 2).collect()
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_story_ends_the_same_if_the_operator_is_killed_before_and_after_every_write() {
    let mut seen = HashSet::new();
    let killed_at = leak(Mutex::new(HashSet::new()));
    // Nodes write concurrently, so a kill also strikes after each other write that is unanswered.
    let mut unanswered = BTreeMap::new();
    let killer = move |chapter: Chapter, moment, sent: &Exchange| {
        let is_new = seen.insert((chapter.title(), moment, signature(sent)));
        if is_new {
            let mut killed_at = killed_at.lock();
            killed_at.insert((moment, sent.verb, sent.resource.clone()));
            killed_at.extend(std::mem::take(&mut unanswered).into_values());
        } else if moment == Moment::Before {
            let point = (Moment::After, sent.verb, sent.resource.clone());
            unanswered.insert(signature(sent), point);
        } else {
            unanswered.remove(&signature(sent));
        }
        is_new
    };
    let kills = play_with(Arc::new(Mutex::new(killer)), true).await;
    println!("{kills} kills");
    for sent in &clean_run().await.writes {
        for moment in [Moment::Before, Moment::After] {
            let point = (moment, sent.verb, sent.resource.clone());
            assert!(killed_at.lock().contains(&point), "{point:?}");
        }
    }
}

/// Plays one story for each kill, so that the operator goes on undisturbed from there. Set
/// `KILL_STRIDE=1` to try every write.
#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_story_ends_the_same_after_one_kill() {
    let stride = std::env::var("KILL_STRIDE").map_or(40, |stride| stride.parse().unwrap());
    let writes = (stride / 2..clean_run().await.writes.len()).step_by(stride);
    let plans = writes.flat_map(|write| [(write, Moment::Before), (write, Moment::After)]);
    let play = |(write, at): (usize, Moment)| async move {
        let mut count = 0;
        let killer = move |_, moment, _: &Exchange| {
            count += usize::from(moment == at);
            moment == at && count == write + 1
        };
        let kills = play_with(Arc::new(Mutex::new(killer)), false).await;
        println!("{at:?} write {write}: {kills} kills");
        kills
    };
    let kills: Vec<usize> = stream::iter(plans).map(play).buffered(4).collect().await;
    assert!(kills.contains(&1));
}

/// Makes a dry run, checks that it asked the API server to store nothing, and returns its report.
async fn dry_run(stage: &Stage) -> lapstrake::DryRun {
    let traffic = Traffic::default();
    let report = operator_on(stage, &traffic).dry_run().await.unwrap();
    for sent in traffic.requests() {
        let is_review = sent.resource == "selfsubjectaccessreviews";
        let is_harmless = !sent.is_write() || is_review || sent.query.contains("dryRun=All");
        assert!(is_harmless, "{sent:?}");
    }
    report
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_dry_run_of_each_chapter_reports_its_changes_and_makes_none() {
    let stage = new_stage().await;
    // Kubernetes' own controllers may still be writing the statuses of the previous chapter.
    let contents = async || {
        let mut objects = objects_on(&stage).await;
        objects.retain(|_, object| object["metadata"]["labels"]["job-name"].is_null());
        for object in objects
            .values_mut()
            .filter(|object| object["kind"] != "Store")
        {
            object["status"].take();
            object["metadata"]["resourceVersion"].take();
            object["metadata"]["managedFields"].take();
        }
        objects
    };
    for chapter in CHAPTERS {
        chapter.begin(&stage).await.unwrap();
        let before = contents().await;
        let report = dry_run(&stage).await;
        assert_eq!(contents().await, before, "{chapter:?}");
        assert_eq!(report.failures(), 0, "{report}");
        let expected = match chapter {
            Chapter::Create => "data-shop-2",
            Chapter::BadUpgrade | Chapter::Upgrade => "containers[0].image",
            Chapter::Enlarge => "would create StatefulSet",
            Chapter::LoseDashboard => "shop-dashboard",
            Chapter::BackUp | Chapter::Delete => "ConfigMap",
        };
        assert!(
            report.to_string().contains(expected),
            "{chapter:?}: {report}"
        );

        let running = Running::new(operator_on(&stage, &Traffic::default()));
        chapter.check(&stage).await.unwrap();
        let sandbox = &stage.sandbox;
        sandbox.assert_settled(&running.operator).await.unwrap();
        running.stop().await;
    }
}
