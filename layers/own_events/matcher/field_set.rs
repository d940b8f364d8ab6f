//! The set of fields of one `managedFields` entry.
//!
//! `f:name` is a field, `k:{..}` an item of a keyed list, `v:..` a member of a set, and `.` the parent itself. A node
//! with nothing below it is owned whole.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

/// What is below one node, in order of key and without `.`. Most nodes are leaves, which allocate nothing.
#[derive(Default)]
pub(super) struct FieldSet<'a>(Vec<(Cow<'a, str>, FieldSet<'a>)>);

pub(super) static NOTHING: FieldSet<'static> = FieldSet(Vec::new());

impl<'a> FieldSet<'a> {
    pub(super) fn parse(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    pub(super) fn has_children(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn children(&self) -> impl Iterator<Item = (&str, &Self)> {
        self.0.iter().map(|(key, below)| (&**key, below))
    }

    pub(super) fn field(&self, name: &str) -> Option<&Self> {
        let wanted = ("f:", name);
        let place = self
            .0
            .binary_search_by(|(key, _)| key.split_at_checked(2).unwrap_or((key, "")).cmp(&wanted));
        self.0.get(place.ok()?).map(|(_, below)| below)
    }
}

impl<'de> Deserialize<'de> for FieldSet<'de> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for FieldSet<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a set of fields")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        #[derive(Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        while let Some((Key(key), below)) = map.next_entry()? {
            self.0.extend((key != ".").then_some((key, below)));
        }
        self.0.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        Ok(self)
    }
}
