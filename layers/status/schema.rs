//! Learns from refusals how a CRD's status differs from Kubernetes' conventions, and fits
//! conditions to it. Reading the CRD itself would need an RBAC permission that operators may lack.

use std::collections::BTreeSet;

use kube::core::response::StatusCause;
use lapstrake::Error;
use serde_json::{Map, Value};

use super::{
    compose::{CONDITIONS, LAST_TRANSITION_TIME, OBSERVED_GENERATION},
    refusal,
};

/// The schema of Kubernetes' standard `Condition` type refuses a longer message.
const MESSAGE_BYTES: usize = 32768;

/// The fields of the standard `Condition` type without which a condition still has its meaning.
const DISPENSABLE: [&str; 4] = [
    OBSERVED_GENERATION,
    LAST_TRANSITION_TIME,
    "reason",
    "message",
];

/// The known differences between a CRD's status schema and the conventional one.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Schema {
    /// Those of `conditions` and `observedGeneration` that the status does not have.
    pub(super) missing_fields: BTreeSet<&'static str>,
    missing_condition_fields: BTreeSet<&'static str>,
    /// The timestamps, such as `lastUpdateTime`, that a condition must have beside the standard one.
    required_times: BTreeSet<String>,
    message_bytes: Option<usize>,
    requires_message: bool,
}

impl Schema {
    pub(super) fn lacks(&self, field: &str) -> bool {
        self.missing_fields.contains(field)
    }

    /// Takes in what the refusal `error` shows about the schema.
    pub(super) fn learn_from_refusal(&mut self, error: &Error) {
        for path in refusal::undeclared_fields(error) {
            if let Some(field) = refusal::condition_field(path) {
                let known = DISPENSABLE.into_iter().find(|name| *name == field);
                self.missing_condition_fields.extend(known);
            } else if let Some(field) = path.strip_prefix("status.") {
                let conventional = [CONDITIONS, OBSERVED_GENERATION];
                let known = conventional.into_iter().find(|name| *name == field);
                self.missing_fields.extend(known);
            }
        }
        for cause in refusal::causes(error) {
            self.learn_from_cause(cause);
        }
    }

    fn learn_from_cause(&mut self, cause: &StatusCause) {
        let Some(field) = refusal::condition_field(&cause.field) else {
            return;
        };
        let is_required = cause.reason == "FieldValueRequired";
        if field == "message" && cause.reason == "FieldValueTooLong" {
            let limit = cause.message.split(' ').find_map(|word| word.parse().ok());
            self.message_bytes = limit.or(self.message_bytes);
        } else if field == "message" && (is_required || cause.message.contains(r#": "":"#)) {
            self.requires_message = true;
        } else if is_required && field.starts_with("last") && field.contains("Time") {
            self.required_times.insert(field.into());
        }
    }

    /// Takes in which fields of the status `sent` the API server has pruned from `stored`. It does
    /// so without an error if the status schema is an object that lists no properties.
    pub(super) fn learn_from_response(&mut self, sent: &Value, stored: &Value) {
        for name in [CONDITIONS, OBSERVED_GENERATION] {
            let was_sent = match &sent[name] {
                Value::Null => false,
                Value::Array(items) => !items.is_empty(),
                _ => true,
            };
            if was_sent && stored[name].is_null() {
                self.missing_fields.insert(name);
            }
        }
    }

    /// Changes `condition` so that the schema accepts it, without changing what it says.
    pub(super) fn fit(&self, condition: &mut Map<String, Value>) {
        let message = condition.get("message").and_then(Value::as_str);
        if self.requires_message && message.is_none_or(str::is_empty) {
            let reason = condition.get("reason").or(condition.get("type")).cloned();
            condition.insert("message".into(), reason.unwrap_or_default());
        }
        if let Some(Value::String(message)) = condition.get_mut("message") {
            let limit = self.message_bytes.unwrap_or(MESSAGE_BYTES);
            message.truncate(message.floor_char_boundary(limit));
        }
        // The present time would make every reconcile write the status again.
        for name in &self.required_times {
            let time = condition.get(LAST_TRANSITION_TIME).cloned();
            condition.entry(name).or_insert(time.unwrap_or_default());
        }
        for name in &self.missing_condition_fields {
            condition.remove(*name);
        }
    }

    /// Returns the time at which the stored `condition` took its present status.
    pub(super) fn transition_time<'a>(&self, condition: &'a Value) -> Option<&'a Value> {
        let mut other_times = self
            .required_times
            .iter()
            .filter_map(|name| condition.get(name));
        condition
            .get(LAST_TRANSITION_TIME)
            .or_else(|| other_times.next())
    }
}
