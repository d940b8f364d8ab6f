//! Keeps a Secret's data out of the report where it has been copied, as into a URL or an error.

use std::{cmp::Reverse, collections::BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{Judge, normal::Normalizer};

/// A shorter value, such as `1` or `yes`, is part of too many other texts to be looked for.
const MIN_BYTES: usize = 4;

impl Judge<'_> {
    /// Returns the normalized `text` without the data of any Secret of this run or of a clean one.
    pub(super) fn without_secrets(&self, text: &str) -> String {
        let mut values = BTreeSet::new();
        for run in self.baseline.runs.iter().chain([self.run]) {
            let normalizer = Normalizer::new(&self.baseline.names, run, &run.latest);
            let objects = run.all_seen();
            for secret in objects.filter(|object| object.target().kind().is_secret()) {
                for (path, value) in normalizer.fields_of(secret) {
                    let trimmed = value.trim();
                    if path.starts_with("data.") && trimmed.len() >= MIN_BYTES {
                        values.extend([BASE64_STANDARD.encode(&value), trimmed.to_owned()]);
                    }
                }
            }
        }
        // One value may contain another, as a URL contains a password.
        let mut values = Vec::from_iter(values);
        values.sort_by_key(|value| Reverse(value.len()));
        let mut text = text.to_owned();
        for value in values {
            text = text.replace(&value, "<hidden>");
        }
        text
    }
}
