//! Stores `managedFields` compactly, by sharing their text among objects.
//!
//! `managedFields` are about half of an object's JSON. Among the objects that one operator writes,
//! they usually differ only in timestamps and in owners' uids. Replacing those values with
//! placeholders gives a [`Template`] that many objects can share, and each object then stores only
//! its own values.
//!
//! A placeholder is one character from Unicode's private use area: U+E000 stands for the first
//! value, U+E001 for the second, and so on.

use std::sync::{Arc, LazyLock, OnceLock};

use memchr::memmem::Finder;
use parking_lot::Mutex;

use super::{
    ManagedFields,
    interner::Interner,
    packed::{MAX_PACKED_BYTES, Sample},
};

/// The code point of the placeholder for the first value.
const FIRST_PLACEHOLDER: u32 = 0xE000;
/// The first byte of every placeholder in UTF-8.
const PLACEHOLDER_LEAD_BYTE: u8 = 0xEE;
/// The most timestamps that get placeholders in one template, and also the most uids. Any further
/// values stay in the template's text.
const MAX_VALUES_PER_PREFIX: usize = 32;
/// The number of objects that must share a template before it keeps its parsed entries and a
/// sample. With fewer objects, those would cost too much memory for each object.
const WIDELY_SHARED: usize = 4;

/// Finders for the text that precedes a value which differs from object to object: the `time` of
/// an entry, and the uid in the key of an owner reference. Such a key is JSON inside a JSON string,
/// so its quotes are escaped.
static VALUE_PREFIXES: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| [r#""time":""#, r#"\"uid\":\""#].map(Finder::new));

/// The templates that are in use anywhere in the process.
static TEMPLATES: LazyLock<Mutex<Interner<Template>>> =
    LazyLock::new(|| Mutex::new(Interner::new()));

/// The JSON of an object's `managedFields`, with placeholders in place of timestamps and uids.
pub(super) struct Template {
    json: Box<str>,
    /// Whether `json` contains the string `"Update"` anywhere.
    mentions_update: bool,
    /// `json` parsed, with the placeholders still in its strings, or `None` if it is malformed.
    parsed: OnceLock<Option<Vec<ManagedFields>>>,
    /// The text of one object that has had this template. The others have the same fields, and are
    /// [packed](super::packed) against it.
    sample: OnceLock<Sample>,
}

impl Template {
    /// Splits the JSON of `managedFields` into a shared template and the values of its
    /// placeholders, in order. No value contains a comma.
    pub(super) fn extract(json: &str) -> (Arc<Self>, Vec<&str>) {
        let starts = value_starts(json);
        let placeholders = (FIRST_PLACEHOLDER..).filter_map(char::from_u32);
        let mut template = String::with_capacity(json.len());
        let mut values = Vec::new();
        let mut copied_to = 0;
        for (start, placeholder) in starts.into_iter().zip(placeholders) {
            let end = start + json[start..].bytes().take_while(is_value_byte).count();
            template.push_str(&json[copied_to..start]);
            template.push(placeholder);
            values.push(&json[start..end]);
            copied_to = end;
        }
        template.push_str(&json[copied_to..]);
        (TEMPLATES.lock().intern(template), values)
    }

    /// Returns the sample against which to pack `text`, if any. `text` itself may become the sample.
    pub(super) fn sample_for(self: &Arc<Self>, text: &str) -> Option<&Sample> {
        if text.len() > MAX_PACKED_BYTES || Arc::strong_count(self) < WIDELY_SHARED {
            return None;
        }
        Some(self.sample.get_or_init(|| Sample::new(text)))
    }

    /// Returns the sample, if there is one yet.
    pub(super) fn sample(&self) -> Option<&Sample> {
        self.sample.get()
    }

    /// Returns `true` if the text contains the string `"Update"`, as an operation or elsewhere.
    pub(super) fn mentions_update(&self) -> bool {
        self.mentions_update
    }

    /// Restores the JSON of one object's `managedFields` from that object's `values`, each of which
    /// is followed by a comma.
    pub(super) fn to_json(&self, values: &str) -> String {
        fill(&self.json, values)
    }

    /// Restores the entries of one object's `managedFields` from that object's `values`, each of
    /// which is followed by a comma. Returns `None` if the entries are malformed.
    pub(super) fn to_entries(self: &Arc<Self>, values: &str) -> Option<Vec<ManagedFields>> {
        if Arc::strong_count(self) < WIDELY_SHARED {
            return serde_json::from_str(&self.to_json(values)).ok();
        }
        let parsed = self
            .parsed
            .get_or_init(|| serde_json::from_str(&self.json).ok())
            .as_ref()?;
        let entries = parsed.iter().map(|entry| fill_entry(entry, values));
        Some(entries.collect())
    }
}

impl From<String> for Template {
    fn from(json: String) -> Self {
        Self {
            mentions_update: json.contains(r#""Update""#),
            json: json.into(),
            parsed: OnceLock::new(),
            sample: OnceLock::new(),
        }
    }
}

impl PartialEq<String> for Template {
    fn eq(&self, json: &String) -> bool {
        *self.json == **json
    }
}

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.json == other.json
    }
}

/// Returns the offset of each timestamp and uid in `json` that gets a placeholder, in order.
fn value_starts(json: &str) -> Vec<usize> {
    let mut starts = Vec::new();
    // If the JSON already contains a character that looks like a placeholder, `fill` could not tell
    // it from a real one. Such JSON gets no placeholders, and `fill` then returns it unchanged.
    if memchr::memchr(PLACEHOLDER_LEAD_BYTE, json.as_bytes()).is_some() {
        return starts;
    }
    for prefix in &*VALUE_PREFIXES {
        let found = prefix.find_iter(json.as_bytes());
        for prefix_start in found.take(MAX_VALUES_PER_PREFIX) {
            starts.push(prefix_start + prefix.needle().len());
        }
    }
    starts.sort_unstable();
    starts
}

/// Returns `true` for the bytes that timestamps and uids consist of.
fn is_value_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b':')
}

/// Replaces each placeholder in `text` with its value. `values` holds the values of the whole
/// template in order, each followed by a comma.
fn fill(text: &str, values: &str) -> String {
    if values.is_empty() || text.is_ascii() {
        return text.into();
    }
    let mut filled = String::with_capacity(text.len() + values.len());
    let mut copied_to = 0;
    for start in memchr::memchr_iter(PLACEHOLDER_LEAD_BYTE, text.as_bytes()) {
        let Some(placeholder) = text[start..].chars().next() else {
            break;
        };
        filled.push_str(&text[copied_to..start]);
        let index = (u32::from(placeholder) - FIRST_PLACEHOLDER) as usize;
        if let Some(value) = values.split(',').nth(index) {
            filled.push_str(value);
        }
        copied_to = start + placeholder.len_utf8();
    }
    filled.push_str(&text[copied_to..]);
    filled
}

/// Replaces the placeholders in every string of a parsed entry with their `values`.
fn fill_entry(entry: &ManagedFields, values: &str) -> ManagedFields {
    ManagedFields {
        manager: fill(&entry.manager, values),
        operation: fill(&entry.operation, values),
        subresource: fill(&entry.subresource, values),
        api_version: fill(&entry.api_version, values),
        time: fill(&entry.time, values),
        fields: fill(&entry.fields, values),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;
    use crate::object::{Kind, Snapshot};

    /// Returns an object whose `managedFields` are `entries`.
    fn snapshot(entries: &Value) -> Snapshot {
        let object = json!({"metadata": {"name": "a", "managedFields": entries}});
        Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &object.to_string()).unwrap()
    }

    /// Returns an entry of `managedFields` that owns one owner reference, whose uid is `uid`.
    fn entry(manager: &str, time: &str, uid: &str) -> Value {
        let owner_key = format!("k:{}", json!({"uid": uid}));
        let fields = json!({"f:metadata": {"f:ownerReferences": {owner_key: {}}}});
        json!({"manager": manager, "operation": "Apply", "time": time, "fieldsV1": fields})
    }

    #[test]
    fn objects_that_differ_in_times_and_owners_share_one_template() {
        let first = snapshot(&json!([entry("shared", "2026-01-01T00:00:00Z", "0-a")]));
        let second = snapshot(&json!([entry("shared", "2027-02-02T11:11:11Z", "1-b")]));
        let first_template = first.text().template().unwrap();
        let second_template = second.text().template().unwrap();
        assert!(Arc::ptr_eq(first_template, second_template));
    }

    /// A regular expression for strings that could confuse the search for values or placeholders.
    const AWKWARD_TEXT: &str = r#"([a0,:"\\é\u{e001}]|"uid":"|"time":"){0,4}"#;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn entries_come_back_as_they_were_sent_whether_or_not_their_template_is_shared(
            entries in prop::collection::vec([AWKWARD_TEXT; 3], 0..4),
            // Forty repeats give more values than can have placeholders.
            repeats in prop::sample::select(&[1, 40]),
        ) {
            let sent: Value = entries
                .iter()
                .cycle()
                .take(entries.len() * repeats)
                .map(|[manager, time, uid]| entry(manager, time, uid))
                .collect();
            let expected: Vec<ManagedFields> = serde_json::from_str(&sent.to_string()).unwrap();
            // Keeping the objects alive makes the last ones use the template's parsed entries.
            let mut held = Vec::new();
            for _ in 0..=WIDELY_SHARED {
                let object = held.push_mut(snapshot(&sent));
                assert_eq!(object.managed_fields_json(), sent.to_string());
                assert_eq!(object.managed_fields().unwrap(), expected);
            }
        }
    }
}
