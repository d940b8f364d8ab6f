//! `managedFields`, which are about half of an object's text and nearly the same in all that one operator writes.

use std::{
    hash::BuildHasher,
    sync::{Arc, LazyLock, OnceLock, Weak},
};

use foldhash::HashMap;
use memchr::memmem::Finder;
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, value::RawValue};

use crate::{
    error::{Error, ErrorKind},
    object::Snapshot,
};

/// The first of the characters that stand for blanks, all from a private-use block that starts with this byte.
const FIRST_MARK: u32 = 0xE000;
const MARK_BYTE: u8 = 0xEE;
const MAX_BLANKS: usize = 32;
/// A form keeps its decoded entries once this many objects share the cost.
const WIDELY_SHARED: usize = 4;

/// What comes before a value that differs from object to object: an entry's time, and an owner's uid in a key.
static BEFORE_BLANKS: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| [r#""time":""#, r#"\"uid\":\""#].map(Finder::new));
static FORMS: LazyLock<Mutex<Forms>> = LazyLock::new(Mutex::default);

/// An entry of `metadata.managedFields`: the fields that one manager has written in one way.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ManagedFields {
    /// The field manager.
    pub manager: String,
    /// `Apply`, or `Update` for every other verb.
    pub operation: String,
    /// The subresource, or empty for the object itself.
    pub subresource: String,
    /// The API version that the fields are named in.
    pub api_version: String,
    /// When the manager last changed a value, in RFC 3339.
    pub time: String,
    /// The set of fields as JSON: a tree with keys such as `f:name` and `k:{"port":80}`.
    #[serde(rename = "fieldsV1", deserialize_with = "undecoded")]
    pub fields: String,
}

fn undecoded<'de, D: Deserializer<'de>>(json: D) -> Result<String, D::Error> {
    Box::<RawValue>::deserialize(json).map(|json| Box::<str>::from(json).into())
}

impl ManagedFields {
    /// Decodes the set of fields. It is null if there is none, or if it is nested past the limit.
    pub fn tree(&self) -> Value {
        self.fields.parse().unwrap_or_default()
    }

    /// Whether these are the fields that `manager` has written to the status, or else to the object itself.
    pub fn is_of(&self, manager: &str, status: bool) -> bool {
        self.manager == manager && self.subresource == if status { "status" } else { "" }
    }

    /// Whether they were written by server-side apply.
    pub fn is_applied(&self) -> bool {
        self.operation == "Apply"
    }
}

impl Snapshot {
    /// Who has written which of its fields.
    pub fn managed_fields(&self) -> Result<Vec<ManagedFields>, Error> {
        let Some((form, blanks)) = self.text().managed_fields() else {
            return Ok(Vec::new());
        };
        form.entries(blanks).ok_or_else(|| {
            Error::cannot(
                ErrorKind::Decode,
                "decode",
                self.target(),
                "its `managedFields` are malformed",
            )
        })
    }

    pub(crate) fn managed_fields_json(&self) -> String {
        self.text()
            .managed_fields()
            .map_or_else(|| "[]".into(), |(form, blanks)| fill(&form.json, blanks))
    }

    /// Whether an entry may be for another verb than apply.
    pub(crate) fn may_have_been_updated(&self) -> bool {
        self.text()
            .managed_fields()
            .is_some_and(|(form, _)| form.has_updates)
    }
}

/// The JSON of `managedFields` with blanks for times and uids. Objects share it, and each keeps what fills them.
pub(super) struct Form {
    json: Box<str>,
    has_updates: bool,
    entries: OnceLock<Option<Vec<ManagedFields>>>,
}

/// The forms that are in use, by hash.
#[derive(Default)]
struct Forms(HashMap<u64, Weak<Form>>);

impl Form {
    /// Gives the form of `json`, and the values that fill its blanks.
    pub(super) fn of(json: &str) -> (Arc<Self>, Vec<&str>) {
        let mut starts = Vec::new();
        if memchr::memchr(MARK_BYTE, json.as_bytes()).is_none() {
            for before in &*BEFORE_BLANKS {
                starts.extend(
                    before
                        .find_iter(json.as_bytes())
                        .map(|at| at + before.needle().len())
                        .take(MAX_BLANKS),
                );
            }
            starts.sort_unstable();
        }
        let (mut form, mut values, mut done) = (String::with_capacity(json.len()), Vec::new(), 0);
        for (start, mark) in starts
            .into_iter()
            .zip((FIRST_MARK..).filter_map(char::from_u32))
        {
            let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b':');
            let end = start + json[start..].bytes().take_while(is_plain).count();
            form.push_str(&json[done..start]);
            form.push(mark);
            values.push(&json[start..end]);
            done = end;
        }
        form.push_str(&json[done..]);
        (FORMS.lock().share(form), values)
    }

    fn entries(self: &Arc<Self>, blanks: &str) -> Option<Vec<ManagedFields>> {
        if Arc::strong_count(self) < WIDELY_SHARED {
            return serde_json::from_str(&fill(&self.json, blanks)).ok();
        }
        let filled = |entry: &ManagedFields| ManagedFields {
            manager: fill(&entry.manager, blanks),
            operation: fill(&entry.operation, blanks),
            subresource: fill(&entry.subresource, blanks),
            api_version: fill(&entry.api_version, blanks),
            time: fill(&entry.time, blanks),
            fields: fill(&entry.fields, blanks),
        };
        Some(
            self.entries
                .get_or_init(|| serde_json::from_str(&self.json).ok())
                .as_ref()?
                .iter()
                .map(filled)
                .collect(),
        )
    }
}

impl PartialEq for Form {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.json == other.json
    }
}

impl Forms {
    fn share(&mut self, json: String) -> Arc<Form> {
        let hash = self.0.hasher().hash_one(&json);
        if let Some(form) = self
            .0
            .get(&hash)
            .and_then(Weak::upgrade)
            .filter(|form| *form.json == json)
        {
            return form;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, form| form.strong_count() > 0);
            // Room for as many again, so that sweeps stay rare.
            self.0.shrink_to(self.0.len() * 2);
            self.0.reserve(self.0.len());
        }
        let form = Arc::new(Form {
            has_updates: json.contains(r#""Update""#),
            json: json.into(),
            entries: OnceLock::new(),
        });
        self.0.insert(hash, Arc::downgrade(&form));
        form
    }
}

/// `blanks` holds the values in order, each with a comma after it.
fn fill(text: &str, blanks: &str) -> String {
    if blanks.is_empty() || text.is_ascii() {
        return text.into();
    }
    let (mut filled, mut done) = (String::with_capacity(text.len() + blanks.len()), 0);
    for at in memchr::memchr_iter(MARK_BYTE, text.as_bytes()) {
        let Some(mark) = text[at..].chars().next() else {
            break;
        };
        filled.push_str(&text[done..at]);
        filled.extend(
            blanks
                .split(',')
                .nth((u32::from(mark) - FIRST_MARK) as usize),
        );
        done = at + mark.len_utf8();
    }
    filled.push_str(&text[done..]);
    filled
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;
    use crate::object::Kind;

    fn snapshot(entries: &Value) -> Snapshot {
        let object = json!({"metadata": {"name": "a", "managedFields": entries}});
        Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &object.to_string()).unwrap()
    }

    fn entry(manager: &str, time: &str, uid: &str) -> Value {
        let fields = json!({"f:metadata": {"f:ownerReferences": {format!("k:{}", json!({"uid": uid})): {}}}});
        json!({"manager": manager, "operation": "Apply", "time": time, "fieldsV1": fields})
    }

    #[test]
    fn objects_that_differ_in_times_and_owners_share_one_form() {
        let [a, b] = [
            ("2026-01-01T00:00:00Z", "0-a"),
            ("2027-02-02T11:11:11Z", "1-b"),
        ]
        .map(|(time, uid)| snapshot(&json!([entry("shared", time, uid)])));
        assert!(Arc::ptr_eq(
            a.text().managed_fields().unwrap().0,
            b.text().managed_fields().unwrap().0
        ));
    }

    #[test]
    fn forms_that_nobody_uses_are_forgotten() {
        let mut forms = Forms::default();
        (0..10_000).for_each(|index| drop(forms.share(index.to_string())));
        assert!(forms.0.len() < 10, "{}", forms.0.len());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn entries_come_back_as_they_were_sent_whether_or_not_their_form_is_shared(
            entries in prop::collection::vec([r#"([a0,:"\\é\u{e001}]|"uid":"|"time":"){0,4}"#; 3], 0..4),
            repeats in prop::sample::select(&[1, 40]),
        ) {
            let sent: Value = entries.iter().cycle().take(entries.len() * repeats).map(|[a, b, c]| entry(a, b, c)).collect();
            let expected: Vec<ManagedFields> = serde_json::from_str(&sent.to_string()).unwrap();
            let mut held = Vec::new();
            for _ in 0..=WIDELY_SHARED {
                let object = held.push_mut(snapshot(&sent));
                assert_eq!(object.managed_fields_json(), sent.to_string());
                assert_eq!(object.managed_fields().unwrap(), expected);
            }
        }
    }
}
