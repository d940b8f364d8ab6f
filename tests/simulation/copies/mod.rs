//! A workflow whose objects are copied, restored and stripped while its operator comes and goes.
//!
//! Nothing may be changed or deleted that its primary did not make or adopt, and whatever is provably
//! a primary's must be taken back. `docs/backups.md` gives the rules.

mod actor;
mod operator;
mod oracle;
mod progress;

use actor::Actor;
use lapstrake::prelude::*;
use oracle::Oracle;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;

use crate::server::{Server, text};

const NAMESPACES: [&str; 2] = ["default", "other"];
const ORIGIN: &str = "lapstrake.dev/origin";
const ADOPT: &str = "lapstrake.dev/adopt";
const OWNER_UID: &str = "test.example.com/owner-uid";
const STATE_OF_UID: &str = "lapstrake.dev/state-of-uid";

const CHECK_PERIOD: Duration = Duration::from_secs(3);
/// How many checks in a row may find that the operator has not caught up.
const MOST_CHECKS: usize = 50;

fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// Returns the object's only ownerReference, or null.
fn controller(object: &Value) -> &Value {
    &object["metadata"]["ownerReferences"][0]
}

fn is_state(object: &Value) -> bool {
    name(object).contains("-state-")
}

/// Returns the idempotency key in the state object of an external resource.
fn resource_key(object: &Value) -> Option<&str> {
    object["data"]["key"].as_str()
}

pub(crate) async fn simulate(seed: u64, server: Server, has_rival: bool) -> Result<(), String> {
    fastrand::seed(seed);
    let oracle = Arc::new(Mutex::new(Oracle::default()));
    let observer = oracle.clone();
    server.state().tracks_fields = true;
    // The rival never stops, so each check of progress is also a check for starvation.
    server.state().rival.is_active = has_rival;
    server.state().observer = Some(Box::new(move |state, old, new| {
        observer.lock().judge_write(state, old, new);
    }));
    let mut actor = Actor::new(server.state().rng.fork());
    actor.edit_primary(&mut server.state(), "default", "a");
    let mut running = operator::start(seed, &server, &oracle);
    settle(&server, &oracle).await?;

    for _ in 0..3 {
        server.state().faulty = true;
        let steps = server.state().rng.u8(2..8);
        for _ in 0..steps {
            // The operator may miss a step, and then knows no uid that it has written.
            let restarts = server.state().rng.u8(..8) == 0;
            if restarts {
                running.abort();
                _ = (&mut running).await;
                server.state().note(format_args!("the operator is killed"));
            }
            actor.act(&mut server.state(), &mut oracle.lock());
            if restarts {
                running = operator::start(seed, &server, &oracle);
            }
            server.delay().await;
            server.delay().await;
        }
        sleep(Duration::from_secs(1)).await;
        server.state().faulty = false;
        server.state().release_rivals_objects();
        settle(&server, &oracle).await?;
    }
    Ok(())
}

/// Waits until the operator has done all that it must, and fails if it does anything that it must not.
async fn settle(server: &Server, oracle: &Mutex<Oracle>) -> Result<(), String> {
    let mut verdict = Ok(());
    for _ in 0..MOST_CHECKS {
        actor::collect_garbage(&mut server.state());
        sleep(CHECK_PERIOD).await;
        let state = server.state();
        let oracle = oracle.lock();
        if let Some(violation) = oracle.violations.iter().chain(&state.violations).next() {
            return Err(violation.clone());
        }
        verdict = progress::check(&state, &oracle);
        if verdict.is_ok() {
            break;
        }
    }
    verdict
}
