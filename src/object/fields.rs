use serde::Deserialize;
use serde_json::Value;

use crate::{Error, Snapshot};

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
    /// The set of fields, as a tree with keys such as `f:name` and `k:{"port":80}`.
    #[serde(rename = "fieldsV1")]
    pub fields: Value,
}

impl ManagedFields {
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
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            #[serde(default, rename = "managedFields")]
            entries: Vec<ManagedFields>,
        }
        Ok(self.decode::<Object>()?.metadata.entries)
    }
}
