//! Checks the steps of a repair, with no API server.

use serde_json::json;

use super::{
    super::{
        decide::decide,
        field_set::path_of,
        fixtures::{UID, apply, object, refusal, target, with},
    },
    *,
};

fn invalid(fields: &[&str], message: &str) -> Error {
    let cause = |field| json!({"reason": "FieldValueInvalid", "field": field, "message": message});
    refusal(ErrorKind::Api, 422, fields.iter().map(cause).collect())
}

fn taken() -> Error {
    refusal(ErrorKind::AlreadyExists, 409, json!([]))
}

/// Returns an apply of `spec.ours`, and its state after `error`. The live object has `spec.theirs`,
/// which another manager owns, and `spec.defaulted`, which nobody owns. It also has a label and a
/// replica count, which no repair may remove.
fn refused(force: bool, error: Error) -> (Write, WriteState) {
    let write = with(apply(), |parts| {
        let stated = json!({"apiVersion": "v1", "kind": "ConfigMap", "spec": {"ours": {}}});
        parts.body = Body::Apply(stated).into();
        parts.force = force;
    });
    let entry = json!({"manager": "user", "fieldsV1": {"f:spec": {"f:theirs": {}}}});
    let live = json!({
        "metadata": {
            "name": "child",
            "uid": UID,
            "resourceVersion": "5",
            "labels": {"team": "theirs"},
            "managedFields": [entry],
        },
        "spec": {"theirs": {}, "defaulted": 1, "replicas": 3},
    });
    let mut state = WriteState::new(&write);
    state.begin_repair(Repair::new(error, None), &Default::default());
    state.learn(Snapshot::parse(&target(None).kind, &live.to_string()).ok());
    (write, state)
}

/// Answers the next probe with `response`, and returns the suspect that the probe left out.
fn answer(
    write: &Write,
    state: &mut WriteState,
    response: Result<Snapshot, Error>,
) -> Option<Path> {
    let NextStep::Probe(probe) = decide(write, state) else {
        panic!("the next step is not a probe");
    };
    let suspect = match &*probe {
        Probe::Trial { suspect, .. } => suspect.as_ref().map(|paths| paths[0].clone()),
        Probe::Create(_) => None,
    };
    state.repair.as_mut().unwrap().learn(*probe, response);
    suspect
}

fn failure(write: &Write, state: &WriteState) -> String {
    match decide(write, state) {
        NextStep::Finish(Err(error)) => error.to_string(),
        _ => panic!("the write goes on"),
    }
}

#[test]
fn only_the_suspect_whose_removal_helps_is_handed_over() {
    let objection = || invalid(&["spec.ours"], "one of");
    let (write, mut state) = refused(true, objection());
    answer(&write, &mut state, Err(taken()));
    answer(&write, &mut state, Err(objection()));
    let first = answer(&write, &mut state, Err(objection()));
    assert_eq!(first, Some(path_of(&["spec", "theirs"])));
    answer(&write, &mut state, Ok(object("5")));

    let NextStep::Prepare { wanted, .. } = decide(&write, &state) else {
        panic!("the next step is not a handover");
    };
    let entries = &wanted["metadata"]["managedFields"];
    assert_eq!(entries[0]["fieldsV1"], json!({"f:spec": {"f:theirs": {}}}));
    assert_eq!(
        entries[1]["fieldsV1"],
        json!({"f:spec": {"f:defaulted": {}}})
    );
}

#[test]
fn an_unforced_apply_suspects_only_what_nobody_owns() {
    let objection = || invalid(&["spec.theirs"], "one of");
    let (write, mut state) = refused(false, objection());
    answer(&write, &mut state, Err(taken()));
    answer(&write, &mut state, Err(objection()));
    let only = answer(&write, &mut state, Err(objection()));
    assert_eq!(only, Some(path_of(&["spec", "defaulted"])));
    assert!(failure(&write, &state).contains("`spec.theirs`"));
}

/// Refuses every trial of a repair that is about `field`, and returns the suspects that were tried.
fn suspects_for(field: &str, is_primary: bool) -> Vec<Path> {
    let objection = || invalid(&[field], "one of");
    let (write, mut state) = refused(true, objection());
    let write = with(write, |parts| parts.is_primary = is_primary);
    answer(&write, &mut state, Err(taken()));
    let mut suspects = Vec::new();
    while matches!(decide(&write, &state), NextStep::Probe(_)) {
        suspects.extend(answer(&write, &mut state, Err(objection())));
    }
    suspects
}

#[test]
fn a_repair_of_the_primary_suspects_only_what_nobody_owns() {
    assert_eq!(
        suspects_for("spec.theirs", true),
        [path_of(&["spec", "defaulted"])]
    );
}

#[test]
fn metadata_and_the_replica_count_are_never_suspected() {
    for field in ["metadata.labels", "spec.replicas"] {
        assert_eq!(
            suspects_for(field, false),
            [
                path_of(&["spec", "theirs"]),
                path_of(&["spec", "defaulted"])
            ]
        );
    }
}

#[test]
fn nothing_is_suspected_if_our_merge_does_not_reproduce_the_refusal() {
    let (write, mut state) = refused(true, invalid(&["spec.ours"], "one of"));
    answer(&write, &mut state, Err(taken()));
    answer(&write, &mut state, Ok(object("5")));
    assert!(failure(&write, &state).contains("`spec.ours`"));
}

#[test]
fn deleting_is_advised_only_if_the_object_could_be_created_again() {
    let objection = || invalid(&["spec.ours"], "field is immutable");
    for (created, advises) in [
        (taken(), true),
        (objection(), false),
        (invalid(&["spec.other"], "required"), false),
    ] {
        let (write, mut state) = refused(true, objection());
        answer(&write, &mut state, Err(created));
        assert_eq!(failure(&write, &state).contains("delete"), advises);
    }
}

#[test]
fn a_repair_that_an_outage_interrupts_is_not_remembered() {
    let (write, mut state) = refused(true, invalid(&["spec.ours"], "one of"));
    answer(
        &write,
        &mut state,
        Err(refusal(ErrorKind::Api, 503, json!([]))),
    );
    assert_eq!(failure(&write, &state), "refused");
    let repair = state.repair.unwrap();
    assert!(repair.failure(&write, &object("5"), &taken()).is_none());
}
