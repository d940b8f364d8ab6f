//! Keeps what a round trip would lose in annotations. Their names and values are a stored format.
//!
//! Each field has an annotation of its own, because server-side apply decides what to prune by
//! comparing the names of fields after a conversion. If one annotation held two fields, an applier
//! could never remove just one of them.

mod diff;
mod restore;

use std::io::{Read, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

pub(super) use diff::losses;
pub(super) use restore::restore_consistent;

pub(super) type Annotations = Map<String, Value>;

const DOMAIN: &str = ".kept.lapstrake.dev/";
/// The name of the annotation that holds all the fields, if they are too many to have one each.
const PACKED: &str = "packed";
/// The name of the annotation that holds all the content of an object that could not be converted.
const UNCONVERTED: &str = "unconverted";
/// The name of the annotation that says that there was no room for one of the others.
const OVERFLOW: &str = "overflow";

/// The API server's limit on the names and values of an object's annotations.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// The most fields, and bytes, that get separate annotations. The rest of the room is left to others,
/// such as `kubectl apply`, which copies the whole object into an annotation.
const MAX_SEPARATE: usize = 256;
const MAX_SEPARATE_BYTES: usize = 64 << 10;
/// No object that the API server accepts unpacks to more than this.
const MAX_UNPACKED_BYTES: u64 = 16 << 20;
/// JSON that is nested deeper than this is not parsed.
const MAX_PATH: usize = 100;

/// One difference between an object and the result of its round trip.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Kept {
    path: Vec<Step>,
    /// How many steps of the path the round trip left in place. If an edit removes one of those, it
    /// removes this field too.
    anchor: usize,
    #[serde(default, skip_serializing_if = "How::is_set")]
    how: How,
    /// What the round trip put at the path. Finding anything else there means that it was edited.
    #[serde(default, deserialize_with = "present")]
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<Value>,
    #[serde(default, deserialize_with = "present")]
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum How {
    /// `value` replaces `was`.
    #[default]
    Set,
    /// `value` holds the items that the list lost at its end.
    Append,
    /// `value` holds the keys of the list's items, in their order.
    Order,
}

impl How {
    fn is_set(&self) -> bool {
        *self == Self::Set
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Step {
    Field(String),
    /// The item of a list that has these fields.
    Keyed {
        key: Map<String, Value>,
    },
    /// An item of a list that has no keys. It is the `nth` item with this `digest`. Failing that, it
    /// is the one at `index`, if the digests of all the others still add up to `rest`.
    Placed {
        digest: u32,
        nth: usize,
        index: usize,
        rest: u32,
    },
}

impl Step {
    /// Returns a text that is equal for steps to the same place.
    fn identity(&self) -> String {
        match self {
            Self::Field(name) => json!(name).to_string(),
            Self::Keyed { key } => canonical(&json!(key)),
            Self::Placed { digest, nth, .. } => format!("{digest}#{nth}"),
        }
    }
}

/// Tells a field that is `null` from one that is absent.
fn present<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(json).map(Some)
}

/// Writes `value` with sorted keys, which serde_json does not do under its `preserve_order` feature.
pub(crate) fn canonical(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    sorted.to_string()
}

fn hash(text: &str) -> u64 {
    let digest = Sha256::digest(text);
    let bytes = digest.iter().take(8);
    bytes.fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn digest(item: &Value) -> u32 {
    hash(&canonical(item)) as u32
}

/// Returns how the names of the annotations start that keep fields of `version`.
pub(crate) fn annotation_prefix(version: &str) -> String {
    format!("{version}{DOMAIN}")
}

/// Returns `true` if the annotation with this `value` keeps only the order of a list.
pub(crate) fn is_about_order(value: &Value) -> bool {
    let kept = serde_json::from_str::<Kept>(value.as_str().unwrap_or_default());
    kept.is_ok_and(|kept| kept.how == How::Order)
}

/// If an object with these `annotations` is not a whole conversion, returns the version that holds
/// the rest.
pub(crate) fn unconverted(annotations: &Value) -> Option<&str> {
    annotations.as_object()?.keys().find_map(|name| {
        let (version, name) = name.split_once(DOMAIN)?;
        [UNCONVERTED, OVERFLOW].contains(&name).then_some(version)
    })
}

/// What an object's annotations hold for one version.
#[derive(Default)]
pub(super) struct Found {
    pub(super) kept: Vec<Kept>,
    /// The content that could not be converted.
    pub(super) unconverted: Option<Map<String, Value>>,
    pub(super) has_overflowed: bool,
    /// The names of the annotations that could not be read.
    pub(super) damaged: Vec<String>,
}

/// Removes the annotations for `version`, and returns what they held.
pub(super) fn take(annotations: &mut Annotations, version: &str) -> Found {
    let prefix = annotation_prefix(version);
    let mut found = Found::default();
    annotations.retain(|full_name, value| {
        let Some(name) = full_name.strip_prefix(&prefix) else {
            return true;
        };
        let text = value.as_str().unwrap_or_default();
        let read = match name {
            OVERFLOW => {
                found.has_overflowed = true;
                Some(())
            }
            UNCONVERTED => unpack(text).map(|content| found.unconverted = Some(content)),
            PACKED => unpack::<Vec<Kept>>(text).map(|kept| found.kept.extend(kept)),
            _ => (serde_json::from_str(text).ok()).map(|kept| found.kept.push(kept)),
        };
        if read.is_none() {
            found.damaged.push(full_name.clone());
        }
        false
    });
    let is_sound = |kept: &Kept| (1..=MAX_PATH).contains(&kept.path.len());
    found.kept.retain(is_sound);
    found
}

/// Adds annotations that keep `kept` for `version`. Returns `false` if there is no room.
pub(super) fn put(annotations: &mut Annotations, version: &str, kept: &[Kept]) -> bool {
    if kept.len() <= MAX_SEPARATE {
        let prefix = annotation_prefix(version);
        let mut separate = Annotations::new();
        for one in kept {
            let path: Vec<String> = one.path.iter().map(Step::identity).collect();
            let name = hash(&format!("{}{}", path.join("/"), json!(one.how)));
            separate.insert(
                format!("{prefix}{name:016x}"),
                canonical(&json!(one)).into(),
            );
        }
        let room = MAX_ANNOTATION_BYTES.saturating_sub(size(annotations));
        if size(&separate) <= room.min(MAX_SEPARATE_BYTES) {
            annotations.extend(separate);
            return true;
        }
    }
    put_packed(annotations, version, PACKED, &json!(kept))
}

/// Adds the annotation that keeps all the `content` of `version`. Returns `false` if there is no room.
pub(super) fn put_unconverted(
    annotations: &mut Annotations,
    version: &str,
    content: &Value,
) -> bool {
    put_packed(annotations, version, UNCONVERTED, content)
}

fn put_packed(annotations: &mut Annotations, version: &str, name: &str, value: &Value) -> bool {
    let room = MAX_ANNOTATION_BYTES.saturating_sub(size(annotations));
    let prefix = annotation_prefix(version);
    if let Some(packed) = pack(value)
        && prefix.len() + name.len() + packed.len() <= room
    {
        annotations.insert(prefix + name, packed.into());
        return true;
    }
    if prefix.len() + OVERFLOW.len() <= room {
        annotations.insert(prefix + OVERFLOW, "".into());
    }
    false
}

fn size(annotations: &Annotations) -> usize {
    let size = |(name, value): (&String, &Value)| name.len() + value.as_str().map_or(0, str::len);
    annotations.iter().map(size).sum()
}

fn pack(value: &Value) -> Option<String> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(canonical(value).as_bytes()).ok()?;
    Some(STANDARD.encode(gzip.finish().ok()?))
}

fn unpack<T: DeserializeOwned>(text: &str) -> Option<T> {
    let gzip = STANDARD.decode(text).ok()?;
    let mut json = Vec::new();
    let mut reader = GzDecoder::new(gzip.as_slice()).take(MAX_UNPACKED_BYTES);
    reader.read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}
