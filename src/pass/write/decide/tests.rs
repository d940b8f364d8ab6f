//! Checks each decision of a write, with no API server.

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::{super::fixtures::*, *};

/// A step in a form that tests can compare.
#[derive(Debug, PartialEq)]
enum Step {
    GetObject,
    GetOwner,
    DiscoverScale,
    Probe,
    Prepare,
    Send(Preconditions),
    Preview,
    SendGuarded,
    Succeed(Outcome),
    Fail(ErrorKind),
}

fn step(write: &Write, state: &WriteState) -> Step {
    match decide(write, state) {
        NextStep::GetObject => Step::GetObject,
        NextStep::GetOwner => Step::GetOwner,
        NextStep::DiscoverScale => Step::DiscoverScale,
        NextStep::Probe(_) => Step::Probe,
        NextStep::Prepare { .. } => Step::Prepare,
        NextStep::Send(preconditions) => Step::Send(preconditions),
        NextStep::Preview(_) => Step::Preview,
        NextStep::SendGuarded { .. } => Step::SendGuarded,
        NextStep::Finish(Ok(written)) => Step::Succeed(written.outcome()),
        NextStep::Finish(Err(error)) => Step::Fail(error.kind()),
    }
}

fn first_step(write: &Write) -> Step {
    step(write, &WriteState::new(write))
}

/// Returns the step that follows once the API server has returned `object`.
fn step_after_read(write: &Write, object: Option<Snapshot>) -> Step {
    let mut state = WriteState::new(write);
    state.learn(object);
    step(write, &state)
}

fn send(uid: Option<&str>, version: Option<&str>) -> Step {
    Step::Send(preconditions(uid, version))
}

fn for_uid(write: Write, uid: &str) -> Write {
    with(write, |parts| parts.target.uid = Some(uid.into()))
}

fn conflict() -> Error {
    refusal(ErrorKind::Conflict, 409, json!([]))
}

#[test]
fn a_write_that_depends_on_nothing_is_sent_without_a_read() {
    for write in [create(), apply(), merge_patch()] {
        assert_eq!(first_step(&write), send(None, None), "{write}");
    }
    assert_eq!(first_step(&for_uid(delete(), UID)), send(Some(UID), None));
}

#[test]
fn a_write_that_depends_on_the_object_reads_it_and_requires_its_resource_version() {
    let status = with(for_uid(merge_patch(), UID), |parts| parts.is_status = true);
    let to_primary = with(apply(), |parts| parts.is_primary = true);
    let live = controlled_by("web", PRIMARY_UID);
    for write in [
        update(),
        json_patch(),
        status,
        to_primary,
        owned(apply(), false),
    ] {
        assert_eq!(first_step(&write), Step::GetObject, "{write}");
        let next = step_after_read(&write, Some(live.clone()));
        assert_eq!(next, send(Some(UID), Some("5")), "{write}");
    }
}

#[test]
fn a_delete_always_names_a_uid() {
    assert_eq!(first_step(&delete()), Step::GetObject);
    assert_eq!(
        first_step(&cached(delete(), object("5"))),
        send(Some(UID), None)
    );
}

#[test]
fn an_owned_apply_to_an_absent_object_can_only_create() {
    let write = with(owned(apply(), false), |parts| parts.known = Known::Absent);
    assert_eq!(first_step(&write), send(None, Some(UNUSED_VERSION)));
}

#[test]
fn a_deleted_object_is_not_brought_back_and_its_successor_is_left_alone() {
    let successor = object_with("9", json!({"uid": "successor"}));
    for found in [None, Some(successor)] {
        let write = for_uid(apply(), UID);
        assert_eq!(
            step_after_read(&write, found.clone()),
            Step::Fail(ErrorKind::Gone)
        );
        let write = for_uid(delete(), UID);
        assert_eq!(
            step_after_read(&write, found),
            Step::Succeed(Outcome::Unchanged)
        );
    }
}

#[test]
fn only_the_api_server_can_confirm_a_reason_to_refuse() {
    let stale = with(update(), |parts| parts.required_version = Some("4".into()));
    for (write, live, refusal) in [
        (stale, object("5"), ErrorKind::Conflict),
        (
            for_uid(merge_patch(), "earlier"),
            object("5"),
            ErrorKind::Gone,
        ),
        (owned(apply(), false), object("5"), ErrorKind::Ownership),
        (
            owned(apply(), true),
            controlled_by("other", "other-uid"),
            ErrorKind::Ownership,
        ),
    ] {
        let write = cached(write, live.clone());
        assert_eq!(first_step(&write), Step::GetObject, "{write}");
        assert_eq!(
            step_after_read(&write, Some(live)),
            Step::Fail(refusal),
            "{write}"
        );
    }
}

#[test]
fn an_object_is_taken_over_only_for_a_primary_that_is_still_live() {
    let write = owned(apply(), true);
    let mut state = WriteState::new(&write);
    state.learn(Some(object("5")));
    assert_eq!(step(&write, &state), Step::GetOwner);

    state.owner = Some(Ok(Some(primary_with(json!({})))));
    assert_eq!(step(&write, &state), send(Some(UID), Some("5")));

    let terminating = primary_with(json!({"deletionTimestamp": LONG_AGO}));
    let recreated = primary_with(json!({"uid": "successor"}));
    for found in [None, Some(terminating), Some(recreated)] {
        state.owner = Some(Ok(found));
        assert_eq!(step(&write, &state), Step::Fail(ErrorKind::Gone));
    }
}

#[test]
fn the_reference_to_an_earlier_primary_is_replaced_before_an_apply() {
    let write = cached(owned(apply(), false), controlled_by("web", "earlier-uid"));
    let mut state = WriteState::new(&write);
    state.owner = Some(Ok(Some(primary_with(json!({})))));
    let NextStep::Prepare { wanted, .. } = decide(&write, &state) else {
        panic!("{:?}", step(&write, &state));
    };
    let references = wanted["metadata"]["ownerReferences"].as_array().unwrap();
    let uids: Vec<&Value> = references.iter().map(|owner| &owner["uid"]).collect();
    assert_eq!(uids, [PRIMARY_UID]);
}

#[test]
fn the_callers_resource_version_follows_our_own_handover() {
    let write = with(apply(), |parts| parts.required_version = Some("5".into()));
    let write = cached(write, created_by_us("5"));
    let mut state = WriteState::new(&write);
    assert_eq!(step(&write, &state), Step::Prepare);
    state.continue_from(Written::present(Outcome::Changed, object("6")));
    assert_eq!(step(&write, &state), send(Some(UID), Some("6")));
}

#[test]
fn a_refusal_is_final_if_the_object_has_not_changed() {
    let not_found = || refusal(ErrorKind::Gone, 404, json!([]));
    let status = with(update(), |parts| parts.is_status = true);
    for (write, error, expected) in [
        (update(), conflict(), ErrorKind::Conflict),
        (status, not_found(), ErrorKind::NoStatus),
    ] {
        let mut state = WriteState::new(&write);
        state.reject(error, Preconditions::at(&object("5")));
        assert_eq!(step(&write, &state), Step::GetObject);
        state.learn(Some(object("5")));
        assert_eq!(step(&write, &state), Step::Fail(expected));
    }
}

/// Lets another writer change the object before every request of `write`. Returns how many requests
/// had a resourceVersion precondition, and the step that came after them.
fn lose_every_race(write: &Write) -> (u32, Step) {
    let mut state = WriteState::new(write);
    for version in 10.. {
        match step(write, &state) {
            Step::GetObject => state.learn(Some(object(&version.to_string()))),
            Step::Send(preconditions) if preconditions.version.is_some() => {
                state.reject(conflict(), preconditions);
            }
            last => return (state.tries, last),
        }
    }
    unreachable!()
}

#[test]
fn a_precondition_that_only_seeks_proof_is_dropped_after_two_conflicts() {
    let write = with(apply(), |parts| parts.seeks_proof = true);
    let write = cached(write, object("5"));
    assert_eq!(lose_every_race(&write), (2, send(None, None)));
}

#[test]
fn a_precondition_that_guards_the_write_gives_way_to_guards_after_two_conflicts() {
    let to_primary = with(apply(), |parts| parts.is_primary = true);
    for (write, next) in [
        (json_patch(), Step::SendGuarded),
        (update(), Step::SendGuarded),
        (to_primary, Step::Preview),
    ] {
        assert_eq!(lose_every_race(&cached(write, object("5"))), (2, next));
    }
}

#[test]
fn a_write_whose_guards_keep_failing_gives_up_after_sixteen_tries() {
    let write = json_patch();
    let mut state = WriteState::new(&write);
    for version in 10.. {
        match step(&write, &state) {
            Step::GetObject => state.learn(Some(object(&version.to_string()))),
            Step::Send(preconditions) => state.reject(conflict(), preconditions),
            Step::SendGuarded => state.reject_guarded(conflict(), preconditions(Some(UID), None)),
            last => return assert_eq!((state.tries, last), (16, Step::Fail(ErrorKind::Conflict))),
        }
    }
}

#[test]
fn guards_that_fail_on_an_unchanged_object_give_way_to_the_resource_version() {
    let write = json_patch();
    let mut state = WriteState::new(&write);
    state.heat.insist_on_guards();
    state.learn(Some(object("5")));
    assert_eq!(step(&write, &state), Step::SendGuarded);
    state.reject_guarded(conflict(), preconditions(Some(UID), None));
    state.learn(Some(object("5")));
    assert_eq!(step(&write, &state), send(Some(UID), Some("5")));
}

#[test]
fn a_dry_run_compares_with_the_stored_object_and_not_the_cached_one() {
    let write = with(cached(apply(), object("5")), |parts| parts.dry_run = true);
    assert_eq!(first_step(&write), Step::GetObject);
    assert_eq!(step_after_read(&write, Some(object("6"))), send(None, None));
}

/// Returns one of the states in which a read can find the object.
fn state_of_object(choice: usize) -> Option<Snapshot> {
    match choice % 6 {
        0 => None,
        1 => Some(object("5")),
        2 => Some(object_with("9", json!({"uid": "successor"}))),
        3 => Some(controlled_by("web", PRIMARY_UID)),
        4 => Some(controlled_by("web", "earlier-uid")),
        _ => Some(controlled_by("other", "other-uid")),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Every request is refused, and each read finds the object in a random state.
    #[test]
    fn a_write_ends_and_never_goes_to_an_object_that_it_is_not_meant_for(
        verb in 0..5usize,
        (has_uid, is_owned, adopt, seeks_proof) in any::<(bool, bool, bool, bool)>(),
        reads in prop::collection::vec(0..6usize, 64),
    ) {
        let mut write = [apply, update, json_patch, merge_patch, delete][verb]();
        write.parts_mut().seeks_proof = seeks_proof;
        if has_uid {
            write = for_uid(write, UID);
        }
        if is_owned {
            write = owned(write, adopt);
        }

        let mut state = WriteState::new(&write);
        let mut reads = reads.into_iter();
        loop {
            let preconditions = match decide(&write, &state) {
                NextStep::Finish(_) => break,
                NextStep::GetObject => {
                    let choice = reads.next().expect("the write does not end");
                    state.learn(state_of_object(choice));
                    continue;
                }
                NextStep::GetOwner => {
                    prop_assert!(state.owner.is_none());
                    state.owner = Some(Ok(Some(primary_with(json!({})))));
                    continue;
                }
                NextStep::DiscoverScale | NextStep::Probe(_) => panic!("nothing here calls for it"),
                NextStep::Prepare { live, .. } => Preconditions::at(&live),
                NextStep::Send(preconditions) => preconditions,
                NextStep::Preview(_) => {
                    state.heat.preview = state.known.object().cloned();
                    continue;
                }
                NextStep::SendGuarded { live, body, .. } => {
                    prop_assert!(body.contains(live.uid()));
                    prop_assert!(!is_owned || body.contains("/metadata/ownerReferences"));
                    Preconditions::at(&live)
                }
            };
            if has_uid {
                prop_assert_eq!(preconditions.uid.as_deref(), Some(UID));
            }
            if is_owned {
                let is_checked_delete = write.body().is_delete() && state.uses_guards() && state.fresh;
                prop_assert!(preconditions.version.is_some() || is_checked_delete);
                let owners = state.known.object().map_or(&[][..], Snapshot::owners);
                prop_assert!(owners.iter().all(|owner| &*owner.uid != "other-uid"));
            }
            state.reject(conflict(), preconditions);
        }
        prop_assert!(state.tries <= MAX_TRIES);
    }
}
