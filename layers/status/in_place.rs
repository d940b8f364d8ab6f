//! Makes a stored `Ready` condition show a failure when the API server accepts no apply.
//!
//! A JSON patch changes nothing but what it names. It keeps the fields that the CRD's own condition
//! type requires, and the server does not validate most unchanged values again.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::DynamicObject;
use lapstrake::{Context, Error, ErrorKind};
use serde_json::{Value, json};

use super::{
    super::own_events::{Mode, OwnEventsExt},
    FAILED, READY,
    compose::{CONDITIONS, LAST_TRANSITION_TIME, OBSERVED_GENERATION, stored_condition},
    refusal,
    stage::Stage,
    writes::{Final, untyped_primary},
};

/// The message is kept short, because the object may be close to the limit on its size.
const MESSAGE_BYTES: usize = 256;

/// One way to change the stored status.
#[derive(Clone, Default)]
struct Change {
    /// A merge patch for the `Ready` condition, or `None` to remove that condition.
    ready: Option<Value>,
    /// A merge patch for the whole object.
    object: Option<Value>,
    /// The indexes of other conditions to remove.
    invalid_conditions: Vec<usize>,
}

/// Tries ever smaller changes to the stored `Ready` condition, until one is accepted.
///
/// `refused` is the error of the last apply. Fails with the error of the last change that was tried,
/// or returns `false` if there is no condition to change.
pub(super) async fn show_failure(
    cx: &Context,
    stage: &Stage,
    message: &str,
    refused: &Error,
) -> Result<bool, Error> {
    let object: Value = stage.latest().decode()?;
    let Some(ready) = stored_condition(&object, READY) else {
        return Ok(false);
    };
    let is_true = ready["status"] == "True";
    let has_subresource = refused.kind() != ErrorKind::NoStatus;
    // Without the subresource, each change of the status is a new generation and a new reconcile.
    if !has_subresource && !is_true {
        return Ok(false);
    }

    let mut last_error = None;
    for patch in ready_patches(ready, stage.generation, message) {
        let change = Change {
            ready: Some(patch),
            ..Change::default()
        };
        match send(cx, change, has_subresource).await {
            Err(error) if refusal::is_about_content(&error) => last_error = Some(error),
            result => return result.map(|()| true),
        }
    }
    let Some(error) = last_error else {
        return Ok(false);
    };
    if is_true {
        for change in last_resorts(&error) {
            match send(cx, change, has_subresource).await {
                Err(error) if refusal::is_about_content(&error) => {}
                result => return result.map(|()| true),
            }
        }
    }
    Err(error)
}

/// Returns merge patches that make `ready` false, from the one that says most to the one that says
/// least. They set only fields that `ready` has, since the schema may lack the others.
fn ready_patches(ready: &Value, generation: Option<i64>, message: &str) -> Vec<Value> {
    let message = message.get(..message.floor_char_boundary(MESSAGE_BYTES));
    let mut least = json!({"status": "False", OBSERVED_GENERATION: generation});
    if ready["status"] != "False" {
        least[LAST_TRANSITION_TIME] = json!(Time(Timestamp::now()));
    }
    let mut patches = vec![
        json!({"reason": FAILED, "message": message}),
        json!({"reason": null, "message": message}),
        json!({"message": message}),
        json!({"reason": FAILED, "message": FAILED}),
        json!({}),
    ];
    for patch in &mut patches {
        json_patch::merge(patch, &least);
        if let Value::Object(fields) = patch {
            fields.retain(|name, _| ready.get(name).is_some());
        }
    }
    patches.dedup();
    patches
}

/// Returns the changes that may end a `Ready` of true, when even making it false got `refused`.
fn last_resorts(refused: &Error) -> Vec<Change> {
    let mut changes = vec![Change::default()];
    let unready = Change {
        ready: Some(json!({"status": "False"})),
        ..Change::default()
    };
    let causes = refusal::causes(refused);

    // The items of an atomic list are all validated again when one of them changes. So a condition
    // that a stricter schema has made invalid blocks every change to the others.
    let invalid_conditions: Vec<usize> = causes
        .iter()
        .filter_map(|cause| refusal::condition_index(&cause.field))
        .collect();
    if !invalid_conditions.is_empty() {
        changes.push(Change {
            invalid_conditions,
            ..unready.clone()
        });
    }

    // A field that has become required blocks every change to the status. Its type is not known, so
    // the empty value of each type is tried.
    let required: Vec<&str> = causes
        .iter()
        .filter(|cause| cause.reason == "FieldValueRequired")
        .map(|cause| cause.field.as_str())
        .filter(|path| path.starts_with("status.") && !path.contains('['))
        .collect();
    if required.is_empty() {
        return changes;
    }
    for empty in [json!(""), json!(0), json!(false), json!([]), json!({})] {
        let mut patch = json!({});
        for path in &required {
            let nested = path
                .rsplit('.')
                .fold(empty.clone(), |inner, name| json!({name: inner}));
            json_patch::merge(&mut patch, &nested);
        }
        changes.push(Change {
            object: Some(patch),
            ..unready.clone()
        });
    }
    changes
}

async fn send(cx: &Context, change: Change, has_subresource: bool) -> Result<(), Error> {
    let edit = move |primary: &mut DynamicObject| change.make(&mut primary.data);
    let mut patch = cx
        .patch(&untyped_primary(cx), edit)
        .of_kind(cx.primary().kind());
    if has_subresource {
        patch = patch.status();
    }
    patch.option(Final).mode(Mode::MatchAndFilter).await?;
    Ok(())
}

impl Change {
    fn make(&self, object: &mut Value) {
        if let Some(patch) = &self.object {
            json_patch::merge(object, patch);
        }
        let status = object.get_mut("status");
        let Some(Value::Array(conditions)) = status.and_then(|status| status.get_mut(CONDITIONS))
        else {
            return;
        };
        for (index, mut condition) in std::mem::take(conditions).into_iter().enumerate() {
            if condition["type"] != READY {
                if !self.invalid_conditions.contains(&index) {
                    conditions.push(condition);
                }
            } else if let Some(patch) = &self.ready {
                json_patch::merge(&mut condition, patch);
                conditions.push(condition);
            }
        }
    }
}
