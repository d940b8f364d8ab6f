use serde::{Deserialize, Deserializer};
use serde_json::{Value, value::RawValue};

use crate::{Error, ErrorKind, Snapshot};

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
        serde_json::from_str(self.managed_fields_json())
            .map_err(|_| Error::cannot(ErrorKind::Decode, "decode", self.target(), "its `managedFields` are malformed"))
    }
}
