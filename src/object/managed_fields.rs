//! Reads an object's `metadata.managedFields`, which record who has written each of its fields.

use serde::{Deserialize, Deserializer};
use serde_json::{Value, value::RawValue};

use super::Snapshot;
use crate::error::{Error, ErrorKind};

/// An entry of `metadata.managedFields`: the fields that one field manager has written, with one
/// operation and through one subresource.
#[doc(alias = "ManagedFieldsEntry")]
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ManagedFields {
    /// The name of the field manager.
    pub manager: String,
    /// `Apply` for server-side apply, or `Update` for every other kind of write.
    pub operation: String,
    /// The subresource that was written, such as `status`, or an empty string for the main
    /// resource.
    pub subresource: String,
    /// The API version whose schema the field names refer to.
    pub api_version: String,
    /// The time at which the manager last changed a value, in RFC 3339 format.
    pub time: String,
    /// The `fieldsV1` member as JSON text: a tree with keys such as `f:name` and `k:{"port":80}`.
    #[serde(rename = "fieldsV1", deserialize_with = "raw_json")]
    pub fields: String,
}

/// Deserializes any JSON value as its own text.
fn raw_json<'de, D: Deserializer<'de>>(json: D) -> Result<String, D::Error> {
    Box::<RawValue>::deserialize(json).map(|json| Box::<str>::from(json).into())
}

impl ManagedFields {
    /// Parses [`fields`](Self::fields). Returns `Value::Null` if the entry has no fields, or if
    /// they are nested deeper than the limit of 127 levels.
    pub fn tree(&self) -> Value {
        self.fields.parse().unwrap_or_default()
    }

    /// Returns `true` if this entry belongs to `manager` and describes the `status` subresource
    /// (when `status` is `true`) or the main resource (when it is `false`).
    pub fn is_of(&self, manager: &str, status: bool) -> bool {
        let subresource = if status { "status" } else { "" };
        self.manager == manager && self.subresource == subresource
    }

    /// Returns `true` if the fields were written by server-side apply.
    pub fn is_applied(&self) -> bool {
        self.operation == "Apply"
    }
}

impl Snapshot {
    /// Returns the entries of `metadata.managedFields`, which say who has written each field.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::Decode`] if the entries are malformed.
    pub fn managed_fields(&self) -> Result<Vec<ManagedFields>, Error> {
        let Some(template) = self.text().template() else {
            return Ok(Vec::new());
        };
        let text = self.open_text();
        template.to_entries(text.template_values()).ok_or_else(|| {
            let cause = "its `managedFields` are malformed";
            Error::cannot(ErrorKind::Decode, "decode", self.target(), cause)
        })
    }

    /// Returns `metadata.managedFields` as the API server sent them, or `[]` if there are none.
    pub(crate) fn managed_fields_json(&self) -> String {
        match self.text().template() {
            Some(template) => template.to_json(self.open_text().template_values()),
            None => "[]".into(),
        }
    }

    /// Returns `false` if no entry of `managedFields` has the operation `Update`. This check parses
    /// nothing, so `true` means only that there may be such an entry.
    pub(crate) fn may_have_been_updated(&self) -> bool {
        self.text()
            .template()
            .is_some_and(|template| template.mentions_update())
    }
}
