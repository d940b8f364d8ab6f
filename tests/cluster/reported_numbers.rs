//! Readiness checks over numbers that a controller reports as text or as floats.

use lapstrake::layers::workflow::{Readiness, ready::condition};

use crate::support::*;

fn check(status: Value) -> Readiness {
    let object: DynamicObject = typed(json!({"metadata": {"generation": 2}, "status": status}));
    condition("Ready")(&(), &object)
}

#[test]
fn an_observed_generation_counts_in_any_form() {
    for (observed, is_ready) in [
        (json!("2"), true),
        (json!("2.0"), true),
        (json!(2.0), true),
        (json!("1"), false),
        (json!(1.0), false),
        (json!("inf"), false),
    ] {
        let ready = json!({"type": "Ready", "status": "True"});
        let mut dated = ready.clone();
        dated["observedGeneration"] = observed.clone();
        for status in [
            json!({"observedGeneration": observed, "conditions": [ready]}),
            json!({"conditions": [dated]}),
        ] {
            assert_eq!(check(status) == Readiness::Ready, is_ready, "{observed}");
        }
    }
}

#[test]
fn an_observed_generation_that_is_no_number_is_named_as_the_reason() {
    let ready = json!({"type": "Ready", "status": "True"});
    let readiness = check(json!({"observedGeneration": "7d8f9c", "conditions": [ready]}));
    let reason = r#"its observedGeneration, "7d8f9c", is not a number"#;
    assert_eq!(readiness, Readiness::Waiting(reason.into()));
}
