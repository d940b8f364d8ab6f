//! A handler that uses each kind of write, among users' edits, deletions and restores of etcd.

mod operator;

use k8s_openapi::api::core::v1::ConfigMap;
use lapstrake::{layers::retry::Backoff, prelude::*};
pub(crate) use operator::Foo;
use operator::Operator;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::server::{Server, State};

const NAMES: [&str; 2] = ["a", "b"];
/// Longer than any retry, and far shorter than the maximum interval, which would make good a lost change.
const QUIET: Duration = Duration::from_secs(120);

/// One thing that a user or a meddler does.
fn disturb(state: &mut State) {
    let (name, value, stamp) = (
        NAMES[state.rng.usize(..2)],
        state.rng.u8(..3),
        state.rng.u32(..).to_string(),
    );
    let children: Vec<String> = state
        .objects
        .keys()
        .filter(|(kind, _)| kind == "configmaps")
        .map(|(_, name)| name.clone())
        .collect();
    let (resource, change) = match state.rng.u8(..8) {
        0 => return state.delete("foos", name),
        1 => {
            return state
                .rng
                .choice(children)
                .into_iter()
                .for_each(|child| state.delete("configmaps", &child));
        }
        2 => ("configmaps", json!({"data": {"value": value.to_string()}})),
        3 => (
            "configmaps",
            json!({"metadata": {"labels": {"stamp": stamp}}}),
        ),
        4 => ("foos", json!({"metadata": {"labels": {"stamp": stamp}}})),
        5 => {
            state.delete("foos", name);
            ("foos", json!({"spec": {"value": value}}))
        }
        _ => ("foos", json!({"spec": {"value": value}})),
    };
    edit(state, resource, name, &change);
}

/// A change to the spec creates a Foo that is not there.
fn edit(state: &mut State, resource: &str, name: &str, change: &Value) {
    let new = json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "metadata": {"name": name, "namespace": "default"}});
    if let Some(mut object) = state
        .get(resource, name)
        .or(change.get("spec").map(|_| new))
    {
        json_patch::merge(&mut object, change);
        state.put(resource, object);
    }
}

/// Promise: no change is lost.
fn check_converged(operator: &Operator) -> Result<(), String> {
    let (record, state) = (operator.record.lock(), operator.server.state());
    if let Some(violation) = state.violations.first() {
        return Err(violation.clone());
    }
    for (name, object) in NAMES
        .iter()
        .filter_map(|name| Some((name, state.get("foos", name)?)))
    {
        let (uid, value, child) = (
            &object["metadata"]["uid"],
            &object["spec"]["value"],
            state.get("configmaps", name).unwrap_or_default(),
        );
        let is_ours = |child: &Value| child["metadata"]["ownerReferences"][0]["uid"] == *uid;
        let generated = state
            .objects
            .values()
            .filter(|child| is_ours(child) && !child["metadata"]["generateName"].is_null());
        let seen = record
            .labels_seen
            .get(uid.as_str().unwrap())
            .ok_or(format!("{name} never had a pass"))?;
        let checks = [
            ("status", object["status"]["value"] == *value),
            (
                "child",
                if value == 0 {
                    child.is_null()
                } else {
                    is_ours(&child) && child["data"]["value"].as_str() == Some(&value.to_string())
                },
            ),
            ("one generated child", generated.count() == 1),
            ("labels seen", seen[0] == object["metadata"]["labels"]),
            (
                "child's labels seen",
                child.is_null() || seen[1] == child["metadata"]["labels"],
            ),
        ];
        if let Some((check, _)) = checks.iter().find(|(_, holds)| !holds) {
            return Err(format!(
                "{check}: {object} with {child}, having seen {seen:?}"
            ));
        }
    }
    Ok(())
}

/// Promise: the operator catches up while no resourceVersion precondition can hold.
async fn check_not_starved(operator: &Operator) -> Result<(), String> {
    let mut verdict = Ok(());
    for _ in 0..QUIET.as_secs() {
        verdict = check_converged(operator);
        if verdict.is_ok() || !operator.server.state().violations.is_empty() {
            return verdict;
        }
        sleep(Duration::from_secs(1)).await;
    }
    verdict.map_err(|unmet| format!("starved: {unmet}"))
}

pub(crate) async fn simulate(seed: u64, server: Server, has_rival: bool) -> Result<(), String> {
    fastrand::seed(seed);
    let operator = Operator {
        server: server.clone(),
        record: Arc::default(),
    };
    let (layer, handler) = (operator.clone(), operator.clone());
    let stack = ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new().policy(Backoff::new(
            Duration::from_millis(1 << (seed % 10)),
            Duration::from_secs(1),
        )))
        .layer(from_fn(move |req, next| layer.clone().observe(req, next)));
    let controller = Controller::<Foo>::new("operator", server.client())
        .namespaces(["default"])
        .owns::<ConfigMap>();
    let pipeline = controller
        .build(stack, move |object, cx| {
            handler.clone().reconcile(object, cx)
        })
        .unwrap();
    let mut settings = lapstrake::Settings::default();
    settings.startup_limit = QUIET;
    tokio::spawn(
        pipeline
            .into_operator()
            .settings(settings)
            .run_until(std::future::pending()),
    );

    // A lost change is made good by the next one, so the run is many short bursts, each checked at rest.
    server.state().rival.takes_objects = true;
    for _ in 0..6 {
        server.state().rival.is_active = has_rival;
        server.state().faulty = true;
        let changes = server.state().rng.u8(2..10);
        for _ in 0..changes {
            if server.state().rng.u8(..40) == 0 {
                // Until the operator has found out, it cannot know what has been undone.
                operator.record.lock().is_excused = true;
                server.restore().await;
            }
            disturb(&mut server.state());
            server.delay().await;
            server.delay().await;
        }
        sleep(Duration::from_secs(1)).await;
        server.state().faulty = false;
        if has_rival {
            server.state().release_rivals_objects();
            check_not_starved(&operator).await?;
            server.state().rival.is_active = false;
        }
        sleep(QUIET).await;
        check_converged(&operator)?;
        operator.record.lock().pardon();
    }

    // Promise: one pass per change. These writes are undisturbed, and so cause none.
    for value in [7, 0, 8] {
        let before = operator.record.lock().runs;
        edit(
            &mut server.state(),
            "foos",
            "a",
            &json!({"spec": {"value": value}}),
        );
        sleep(QUIET).await;
        let runs = operator.record.lock().runs - before;
        if runs != 1 {
            return Err(format!("{runs} passes for one change"));
        }
    }
    check_converged(&operator)
}
