//! Reads the conditions, generations and numbers in an object's status.

use lapstrake::AnyObject;
use serde_json::Value;

use super::Readiness;

/// The result of one part of a check. The error is `Waiting` or `Failed`, so that `?` ends the
/// check at the first requirement that is not met.
pub(super) type Check = Result<(), Readiness>;

/// Runs `check` on the object's JSON form, so that one piece of code can serve every kind. Indexing
/// a JSON value cannot panic, since a missing field reads as `null`.
pub(super) fn check_json(
    object: &impl AnyObject,
    check: impl FnOnce(&Value) -> Check,
) -> Readiness {
    match serde_json::to_value(object) {
        Ok(json) => check(&json).err().unwrap_or(Readiness::Ready),
        Err(error) => Readiness::Failed(error.to_string()),
    }
}

/// Makes the node wait, with the given reason, unless `holds` is true.
pub(super) fn require(holds: bool, reason: impl FnOnce() -> String) -> Check {
    if holds {
        Ok(())
    } else {
        Err(Readiness::Waiting(reason()))
    }
}

/// Requires `observed_generation` to have caught up with the object's `metadata.generation`.
pub(super) fn require_observed(object: &Value, observed_generation: &Value) -> Check {
    if !observed_generation.is_null() && number(observed_generation).is_none() {
        let reason = format!("its observedGeneration, {observed_generation}, is not a number");
        return Err(Readiness::Waiting(reason));
    }
    let generation = number_or_zero(&object["metadata"]["generation"]);
    require(number_or_zero(observed_generation) >= generation, || {
        format!("its controller has not seen generation {generation}")
    })
}

/// Requires the status condition of the type `name` to be true for the object's current generation.
pub(super) fn require_condition(object: &Value, name: &str) -> Check {
    let Some(condition) = find_condition(object, name) else {
        return Err(Readiness::Waiting(format!("it has no {name} condition")));
    };
    // Many kinds have an `observedGeneration` neither in the condition nor in the status. Their
    // conditions have to be taken as current.
    let mut observed_generation = &condition["observedGeneration"];
    if observed_generation.is_null() {
        observed_generation = &object["status"]["observedGeneration"];
    }
    if !observed_generation.is_null() {
        require_observed(object, observed_generation)?;
    }
    require(condition["status"] == "True", || {
        describe_condition(condition)
    })
}

pub(super) fn find_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object["status"]["conditions"]
        .as_array()?
        .iter()
        .find(|condition| condition["type"] == name)
}

/// Returns the status condition of the type `name`, if it is true.
pub(super) fn true_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    find_condition(object, name).filter(|condition| condition["status"] == "True")
}

/// Describes a status condition in one line, such as `Ready is False: the disk is full`.
pub(super) fn describe_condition(condition: &Value) -> String {
    let text = |field| condition[field].as_str().filter(|text| !text.is_empty());
    let name = text("type").unwrap_or_default();
    let status = text("status").unwrap_or("Unknown");
    match text("message").or(text("reason")) {
        Some(detail) => format!("{name} is {status}: {detail}"),
        None => format!("{name} is {status}"),
    }
}

/// Reads an integer field. The API server omits many such fields when they are zero.
pub(super) fn number_or_zero(value: &Value) -> i64 {
    number(value).unwrap_or(0)
}

/// Reads a whole number that is given as an integer, as a float or as text.
pub(super) fn number(value: &Value) -> Option<i64> {
    let whole = |float: f64| (float.fract() == 0.0).then_some(float as i64);
    match value.as_str().map(str::trim) {
        Some(text) => text.parse().ok().or_else(|| whole(text.parse().ok()?)),
        None => value.as_i64().or_else(|| whole(value.as_f64()?)),
    }
}
