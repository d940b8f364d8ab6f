//! How an object is read off the wire, in one scan, and how its text is kept.

use std::{fmt, marker::PhantomData, ops::Range, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use super::{Kind, fields::Form};

/// Five times the largest request that kube-apiserver takes.
pub(super) const MAX_BYTES: usize = 16 << 20;

/// A name, with its quotes, and a value, both as JSON.
type Member<'a> = (&'a str, &'a str);

/// A JSON object that has been split into its members and those of its metadata, none of them decoded.
pub(crate) struct Received<'a> {
    members: Vec<Member<'a>>,
    pub(super) metadata: Option<Vec<Member<'a>>>,
}

impl<'a, 'de: 'a> Deserialize<'de> for Received<'a> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Splitter(PhantomData))
    }
}

struct Splitter<'a>(PhantomData<Received<'a>>);

impl<'a, 'de: 'a> Visitor<'de> for Splitter<'a> {
    type Value = Received<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Received<'a>, M::Error> {
        let (mut members, mut metadata) = (Vec::with_capacity(12), None);
        while let Some(name) = map.next_key::<&RawValue>()? {
            match name.get() {
                r#""metadata""# => {
                    metadata = map
                        .next_value::<Option<Received<'a>>>()?
                        .map(|inner| inner.members)
                }
                name => members.push((name, map.next_value::<&RawValue>()?.get())),
            }
        }
        Ok(Received { members, metadata })
    }
}

/// An object's JSON, in an order that makes each part that is hashed or read alone one slice:
///
/// `{ body, "metadata": { most, "resourceVersion" }, "status" }`, and after that what fills the form of
/// its `managedFields`. Those would be most of the cost of decoding it, and few readers want them.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Text {
    all: Box<str>,
    form: Option<Arc<Form>>,
    body_end: u32,
    version_start: u32,
    metadata_end: u32,
    object_end: u32,
    labels: Range<u32>,
    annotations: Range<u32>,
}

impl Received<'_> {
    /// Decodes all but its metadata.
    pub(crate) fn decode<T: serde::de::DeserializeOwned>(&self) -> serde_json::Result<T> {
        let members: Vec<String> = self
            .members
            .iter()
            .map(|(name, value)| format!("{name}:{value}"))
            .collect();
        serde_json::from_str(&format!("{{{}}}", members.join(",")))
    }

    /// Past the limit of size it is empty: the object is tracked like any other, and never decodes.
    pub(super) fn text(&self, kind: &Kind) -> Text {
        let metadata = self.metadata.as_deref().unwrap_or_default();
        // Items in a list of a built-in kind leave these two out.
        let identity = if self.members.iter().any(|(name, _)| *name == r#""kind""#) {
            String::new()
        } else {
            format!(
                r#""kind":{},"apiVersion":{},"#,
                Value::from(kind.name()),
                Value::from(kind.api_version())
            )
        };
        let size: usize = self
            .members
            .iter()
            .chain(metadata)
            .map(|(name, value)| name.len() + value.len() + 2)
            .sum();
        if size > MAX_BYTES {
            return Text::default();
        }

        let managed = metadata
            .iter()
            .rfind(|(name, _)| *name == r#""managedFields""#)
            .map_or("", |(_, json)| json);
        let (form, blanks) = managed.starts_with('[').then(|| Form::of(managed)).unzip();
        let (mut all, mut text) = (
            String::with_capacity(identity.len() + size - managed.len() + 256),
            Text::default(),
        );
        let end = |all: &String| all.len() as u32;
        let (mut status, mut version) = (None, None);
        all.extend(["{", &identity]);
        for &(name, value) in &self.members {
            match name {
                r#""status""# => status = Some(value),
                _ => all.extend([name, ":", value, ","]),
            }
        }
        text.body_end = end(&all);
        all.push_str(r#""metadata":{"#);
        for &(name, value) in metadata {
            let start = end(&all) + name.len() as u32 + 1;
            match name {
                r#""resourceVersion""# => version = Some(value),
                r#""managedFields""# => {}
                _ => all.extend([name, ":", value, ","]),
            }
            match name {
                r#""labels""# => text.labels = start..end(&all) - 1,
                r#""annotations""# => text.annotations = start..end(&all) - 1,
                _ => {}
            }
        }
        if version.is_none() && all.ends_with(',') {
            all.pop();
        }
        text.version_start = end(&all);
        all.extend(
            version
                .into_iter()
                .flat_map(|version| [r#""resourceVersion":"#, version])
                .chain(["}"]),
        );
        text.metadata_end = end(&all);
        all.extend(
            status
                .into_iter()
                .flat_map(|status| [r#","status":"#, status])
                .chain(["}"]),
        );
        text.object_end = end(&all);
        all.extend(blanks.into_iter().flatten().flat_map(|value| [value, ","]));
        // A copy, since shrinking in place would leave a sliver of the heap beside each cached object.
        Text {
            all: all.as_str().into(),
            form,
            ..text
        }
    }
}

impl Text {
    fn slice(&self, Range { start, end }: Range<u32>) -> &str {
        self.all
            .get(start as usize..end as usize)
            .unwrap_or_default()
    }

    pub(super) fn object(&self) -> &str {
        self.slice(0..self.object_end)
    }

    /// All but its metadata and status. Like the next two, it is for hashing, and is not JSON.
    pub(super) fn body(&self) -> &str {
        self.slice(0..self.body_end)
    }

    /// All but its version and status.
    pub(super) fn content(&self) -> &str {
        self.slice(0..self.version_start)
    }

    pub(super) fn status(&self) -> &str {
        self.slice(self.metadata_end..self.object_end)
    }

    /// Like the next, it is empty if the object has none.
    pub(super) fn labels(&self) -> &str {
        self.slice(self.labels.clone())
    }

    pub(super) fn annotations(&self) -> &str {
        self.slice(self.annotations.clone())
    }

    pub(super) fn managed_fields(&self) -> Option<(&Arc<Form>, &str)> {
        self.form
            .as_ref()
            .zip(self.all.get(self.object_end as usize..))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::subsequence, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_member_is_lost_or_changed_whichever_are_there_and_however_they_are_spaced(
            top in members(&["status", "spec", "a\"b", "é"]),
            metadata in members(&["labels", "annotations", "resourceVersion", "managedFields", "name", "status"]),
            is_spaced: bool,
        ) {
            let mut object = Value::from_iter(top);
            object["metadata"] = Value::from_iter(metadata);
            let json = if is_spaced { format!("{object:#}") } else { object.to_string() };
            let text = serde_json::from_str::<Received<'_>>(&json).unwrap().text(&Kind::new("v1", "Foo", "foos"));

            let part = |json: &str| (!json.is_empty()).then(|| json.parse::<Value>().unwrap());
            assert_eq!(part(text.labels()).as_ref(), object["metadata"].get("labels"));
            assert_eq!(part(text.annotations()).as_ref(), object["metadata"].get("annotations"));
            object["metadata"].as_object_mut().unwrap().remove("managedFields");
            (object["kind"], object["apiVersion"]) = ("Foo".into(), "v1".into());
            assert_eq!(part(text.object()), Some(object));
        }
    }
}
