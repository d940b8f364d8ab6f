//! Reads the causes that the API server gives for a 422.

use crate::{api::says_immutable, error::Error};

/// One objection of the API server to an object.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Cause {
    /// The field's path, such as `spec.ports.name`, without list indexes and map keys. The order of
    /// a list may differ between an apply and a trial, so indexes cannot be compared.
    pub(super) field: String,
    pub(super) reason: String,
    pub(super) message: String,
}

/// Returns the causes of a failed validation, or none if `error` is anything else. An admission
/// policy also answers 422, but its cause has no reason, and a repair must not get round it.
pub(super) fn of(error: &Error) -> Vec<Cause> {
    let status = error.status().filter(|status| status.code == 422);
    let Some(details) = status.and_then(|status| status.details.as_ref()) else {
        return Vec::new();
    };
    let mut causes = Vec::new();
    for cause in &details.causes {
        if !cause.reason.is_empty() {
            causes.push(Cause {
                field: without_subscripts(&cause.field),
                reason: cause.reason.clone(),
                message: cause.message.clone(),
            });
        }
    }
    causes
}

fn without_subscripts(field: &str) -> String {
    // This is how the API server prints the path of the object itself.
    if field == "<nil>" {
        return String::new();
    }
    let after_subscripts = field
        .split('[')
        .map(|part| part.split_once(']').map_or(part, |(_, rest)| rest));
    after_subscripts.collect()
}

/// Returns `true` if one of the objections `before` is gone `after`, and their number has not grown.
///
/// Removing an obstacle may give rise to another objection, as a volume does to its mount.
pub(super) fn is_progress(before: &[Cause], after: &[Cause]) -> bool {
    let count = |causes: &[Cause], cause: &Cause| {
        let is_alike = |other: &&Cause| other.field == cause.field && other.reason == cause.reason;
        causes.iter().filter(is_alike).count()
    };
    let is_one_gone = before
        .iter()
        .any(|cause| count(after, cause) < count(before, cause));
    is_one_gone && !after.is_empty() && after.len() <= before.len()
}

impl Cause {
    pub(super) fn names(&self) -> Vec<&str> {
        let names = self.field.split('.');
        names.filter(|name| !name.is_empty()).collect()
    }

    pub(super) fn is_about_immutable_field(&self) -> bool {
        says_immutable(&self.message)
    }

    /// Returns `true` if no removal can or should answer this objection. Other writers' data is
    /// never removed to make room for ours.
    pub(super) fn rules_out_removal(&self) -> bool {
        self.is_about_immutable_field()
            || matches!(
                self.reason.as_str(),
                "FieldValueTooMany" | "FieldValueTooLong"
            )
    }

    /// Returns `true` if the message has `name` as a whole word.
    pub(super) fn mentions(&self, name: &str) -> bool {
        let is_in_word = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
        self.message.match_indices(name).any(|(start, _)| {
            let before = self.message.get(..start).unwrap_or_default();
            let after = self.message.get(start + name.len()..).unwrap_or_default();
            !before.ends_with(is_in_word) && !after.starts_with(is_in_word)
        })
    }
}
