//! Splits an object's JSON in one scan, and rearranges it into the form that caches store.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Range, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use super::{
    Kind,
    packed::{Stored, Uids},
    template::Template,
};

/// The size of the largest object whose JSON is kept. It is about five times the size of the
/// largest request that kube-apiserver accepts.
pub(super) const MAX_BYTES: usize = 16 << 20;

/// One member of a JSON object, borrowed from the response without being decoded.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    /// The member's name as JSON, including its quotes.
    pub(super) name: &'a str,
    /// The member's value as JSON.
    pub(super) value: &'a str,
}

impl Member<'_> {
    /// Returns the length of the member as JSON, including a colon and a trailing comma.
    fn json_len(self) -> usize {
        self.name.len() + self.value.len() + 2
    }

    /// Appends the member to `json`, followed by a comma.
    fn append_to(self, json: &mut String) {
        json.extend([self.name, ":", self.value, ","]);
    }
}

/// An object as received from the API server, split into its top-level members and the members of
/// its `metadata`. The values are still JSON text.
pub(crate) struct Received<'a> {
    /// The top-level members other than `metadata`.
    members: Vec<Member<'a>>,
    /// The members of `metadata`, or `None` if `metadata` is missing or null.
    pub(super) metadata: Option<Vec<Member<'a>>>,
}

impl<'a, 'de: 'a> Deserialize<'de> for Received<'a> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Splitter(PhantomData))
    }
}

/// The serde visitor that builds a [`Received`].
struct Splitter<'a>(PhantomData<Received<'a>>);

impl<'a, 'de: 'a> Visitor<'de> for Splitter<'a> {
    type Value = Received<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Received<'a>, M::Error> {
        let mut members = Vec::with_capacity(12);
        let mut metadata = None;
        while let Some(name) = map.next_key::<&RawValue>()? {
            let name = name.get();
            if name == r#""metadata""# {
                let nested = map.next_value::<Option<Received<'a>>>()?;
                metadata = nested.map(|nested| nested.members);
            } else {
                let value = map.next_value::<&RawValue>()?.get();
                members.push(Member { name, value });
            }
        }
        Ok(Received { members, metadata })
    }
}

/// An object's JSON, reordered so that each part that is hashed or read alone is one slice.
///
/// `managedFields` are left out of the JSON, because they would be most of the cost of decoding
/// the object and few readers want them. They are stored as a [`Template`], which similar objects
/// share, and the values of the template's placeholders. The layout of `buffer` is:
///
/// ```text
/// {BODY,"metadata":{OTHER_METADATA,"resourceVersion":"1"},"status":{}}VALUE,VALUE,
///       ^ body_end                 ^ version_start       ^            ^ object_end
///                                                        metadata_end
/// ```
///
/// The default value is empty, and stands for an object that is larger than [`MAX_BYTES`].
#[derive(Clone, Default)]
pub(super) struct Text {
    buffer: Stored,
    /// The template of the object's `managedFields`, if the object has any.
    template: Option<Arc<Template>>,
    layout: Layout,
}

/// A [`Text`] that has been unpacked for reading.
#[derive(PartialEq)]
pub(super) struct OpenText<'a> {
    buffer: Cow<'a, str>,
    layout: &'a Layout,
}

/// The byte offsets of an object's parts in the buffer of a [`Text`].
#[derive(Clone, Default, PartialEq)]
struct Layout {
    /// The end of the members other than `metadata` and `status`.
    body_end: u32,
    /// The start of `resourceVersion`, which is placed last in `metadata`.
    version_start: u32,
    metadata_end: u32,
    /// The end of the JSON, and the start of the values for the `managedFields` template.
    object_end: u32,
    /// The value of `metadata.labels`. The range is empty if the object has no such member.
    labels: Range<u32>,
    /// The value of `metadata.annotations`. The range is empty if the object has no such member.
    annotations: Range<u32>,
}

impl Received<'_> {
    /// Deserializes all the members except `metadata` into a `T`.
    pub(crate) fn decode<T: serde::de::DeserializeOwned>(&self) -> serde_json::Result<T> {
        let members: Vec<String> = self
            .members
            .iter()
            .map(|member| format!("{}:{}", member.name, member.value))
            .collect();
        serde_json::from_str(&format!("{{{}}}", members.join(",")))
    }

    /// Copies the object into the form that caches store.
    ///
    /// The result is empty if the object is larger than [`MAX_BYTES`]. Such an object is still
    /// tracked by its name and uid like any other, but decoding it always fails.
    pub(super) fn text(&self, kind: &Kind, uids: Uids<'_>) -> Text {
        let metadata = self.metadata.as_deref().unwrap_or_default();
        let all_members = self.members.iter().chain(metadata);
        let size: usize = all_members.map(|member| member.json_len()).sum();
        if size > MAX_BYTES {
            return Text::default();
        }

        let managed_fields = metadata
            .iter()
            .rfind(|member| member.name == r#""managedFields""#)
            .map_or("", |member| member.value);
        let type_members = self.missing_type_members(kind);
        let capacity = type_members.len() + size - managed_fields.len() + 256;
        let mut buffer = String::with_capacity(capacity);
        let mut layout = Layout::default();

        buffer.push('{');
        buffer.push_str(&type_members);
        let mut status = None;
        for member in &self.members {
            if member.name == r#""status""# {
                status = Some(member.value);
            } else {
                member.append_to(&mut buffer);
            }
        }
        layout.body_end = end_of(&buffer);

        append_metadata(metadata, &mut buffer, &mut layout);

        if let Some(status) = status {
            buffer.extend([r#","status":"#, status]);
        }
        buffer.push('}');
        layout.object_end = end_of(&buffer);

        let mut template = None;
        if managed_fields.starts_with('[') {
            let (shared, values) = Template::extract(managed_fields);
            for value in values {
                buffer.extend([value, ","]);
            }
            template = Some(shared);
        }

        // A sample outlives its object, so a Secret must not become one.
        let similar = template.as_ref().filter(|_| !kind.is_secret());
        let sample = similar.and_then(|template| template.sample_for(&buffer));
        Text {
            buffer: Stored::new(&buffer, sample, uids),
            template,
            layout,
        }
    }

    /// Returns the `kind` and `apiVersion` members as JSON if the object has no `kind`, and
    /// otherwise an empty string. The items in a list of a built-in kind lack both members.
    fn missing_type_members(&self, kind: &Kind) -> String {
        if self.members.iter().any(|member| member.name == r#""kind""#) {
            return String::new();
        }
        format!(
            r#""kind":{},"apiVersion":{},"#,
            Value::from(kind.name()),
            Value::from(kind.api_version())
        )
    }
}

/// Appends the `metadata` member to `buffer`, without `managedFields` and with `resourceVersion`
/// last, and records the offsets of its parts in `layout`.
fn append_metadata(metadata: &[Member<'_>], buffer: &mut String, layout: &mut Layout) {
    buffer.push_str(r#""metadata":{"#);
    let mut version = None;
    for member in metadata {
        // The range that the value will have if the member is appended, after its name and a colon.
        let value_start = end_of(buffer) + member.name.len() as u32 + 1;
        let value_range = value_start..value_start + member.value.len() as u32;
        match member.name {
            r#""managedFields""# => continue,
            r#""resourceVersion""# => {
                version = Some(member.value);
                continue;
            }
            r#""labels""# => layout.labels = value_range,
            r#""annotations""# => layout.annotations = value_range,
            _ => {}
        }
        member.append_to(buffer);
    }
    // JSON allows no comma after the last member.
    if version.is_none() && buffer.ends_with(',') {
        buffer.pop();
    }

    layout.version_start = end_of(buffer);
    if let Some(version) = version {
        buffer.extend([r#""resourceVersion":"#, version]);
    }
    buffer.push('}');
    layout.metadata_end = end_of(buffer);
}

/// Returns the length of `buffer` as an offset. [`MAX_BYTES`] keeps it far below `u32::MAX`.
fn end_of(buffer: &str) -> u32 {
    buffer.len() as u32
}

impl Text {
    /// Unpacks the text. `uids` must be those with which it was made.
    pub(super) fn open(&self, uids: Uids<'_>) -> OpenText<'_> {
        let sample = self.template().and_then(|template| template.sample());
        OpenText {
            buffer: self.buffer.text(sample, uids),
            layout: &self.layout,
        }
    }

    /// Returns the template of the object's `managedFields`, if it has any.
    pub(super) fn template(&self) -> Option<&Arc<Template>> {
        self.template.as_ref()
    }
}

impl OpenText<'_> {
    fn slice(&self, range: Range<u32>) -> &str {
        self.buffer
            .get(range.start as usize..range.end as usize)
            .unwrap_or_default()
    }

    /// Returns the whole object as JSON, except for its `managedFields`.
    pub(super) fn object(&self) -> &str {
        self.slice(0..self.layout.object_end)
    }

    /// Returns the text of everything except `metadata` and `status`. The text is meant for
    /// hashing, and is not valid JSON.
    pub(super) fn body(&self) -> &str {
        self.slice(0..self.layout.body_end)
    }

    /// Returns the text of everything except `resourceVersion`, `managedFields` and `status`. The
    /// text is meant for hashing, and is not valid JSON.
    pub(super) fn content(&self) -> &str {
        self.slice(0..self.layout.version_start)
    }

    /// Returns the text of `status`, if any, with the object's closing brace. The text is meant for
    /// hashing, and is not valid JSON.
    pub(super) fn status(&self) -> &str {
        self.slice(self.layout.metadata_end..self.layout.object_end)
    }

    /// Returns the labels as JSON, or an empty string if the object has none.
    pub(super) fn labels(&self) -> &str {
        self.slice(self.layout.labels.clone())
    }

    /// Returns the annotations as JSON, or an empty string if the object has none.
    pub(super) fn annotations(&self) -> &str {
        self.slice(self.layout.annotations.clone())
    }

    /// Returns the values of the placeholders in the template of the object's `managedFields`, each
    /// followed by a comma.
    pub(super) fn template_values(&self) -> &str {
        self.slice(self.layout.object_end..end_of(&self.buffer))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::subsequence, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    const UIDS: Uids<'_> = ["the-object", "its-owner"];

    /// Generates members for a random subset of `names`. Each value is an object with a `metadata`
    /// key, which must not be mistaken for the real metadata.
    fn members(
        names: &'static [&'static str],
    ) -> impl Strategy<Value = Vec<(&'static str, Value)>> {
        let values = prop::collection::vec(
            ".{0,4}".prop_map(|text| json!({"metadata": text})),
            names.len(),
        );
        (subsequence(names, 0..=names.len()), values)
            .prop_map(|(names, values)| names.into_iter().zip(values).collect())
    }

    /// Parses a part of a `Text`. An empty part means that the member is absent.
    fn parse_part(json: &str) -> Option<Value> {
        (!json.is_empty()).then(|| json.parse().unwrap())
    }

    fn assert_survives_storing(mut object: Value, is_spaced: bool) {
        let json = if is_spaced {
            format!("{object:#}")
        } else {
            object.to_string()
        };
        let received: Received<'_> = serde_json::from_str(&json).unwrap();
        let text = received.text(&Kind::new("v1", "Foo", "foos"), UIDS);
        let text = text.open(UIDS);

        let metadata = object["metadata"].as_object_mut().unwrap();
        assert_eq!(parse_part(text.labels()).as_ref(), metadata.get("labels"));
        assert_eq!(
            parse_part(text.annotations()).as_ref(),
            metadata.get("annotations")
        );
        metadata.remove("managedFields");
        object["kind"] = "Foo".into();
        object["apiVersion"] = "v1".into();
        assert_eq!(parse_part(text.object()), Some(object));
    }

    #[test]
    fn objects_with_the_same_fields_are_packed_unless_they_are_secrets() {
        for (kind, is_packed) in [("ConfigMap", true), ("Secret", false)] {
            let object = |index: usize| {
                json!({"kind": kind, "data": {"text": format!("{index} {:?}", [index % 2; 50])},
                    "metadata": {"name": index.to_string(), "managedFields": [{"manager": kind}]}})
            };
            let store = |index| {
                let json = object(index).to_string();
                let received: Received<'_> = serde_json::from_str(&json).unwrap();
                received.text(&Kind::new("v1", kind, "objects"), UIDS)
            };
            let texts: Vec<Text> = (0..10).map(store).collect();
            assert_eq!(matches!(texts[9].buffer, Stored::Packed(_)), is_packed);
            for (index, text) in texts.iter().enumerate() {
                let stored = parse_part(text.open(UIDS).object()).unwrap();
                assert_eq!(stored["data"], object(index)["data"]);
                assert!(text.open(UIDS) == store(index).open(UIDS));
                assert!(text.open(UIDS) != store(index + 1).open(UIDS));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_member_is_lost_or_changed_whichever_are_there_and_however_they_are_spaced(
            top in members(&["status", "spec", "a\"b", "é"]),
            metadata in members(&[
                "labels", "annotations", "resourceVersion", "managedFields", "name", "status",
            ]),
            is_spaced: bool,
        ) {
            let mut object = Value::from_iter(top);
            object["metadata"] = Value::from_iter(metadata);
            assert_survives_storing(object, is_spaced);
        }
    }
}
