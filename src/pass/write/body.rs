//! The verbs of a write, and the content that each of them sends.

use std::fmt;

use kube::api::PropagationPolicy;
use serde_json::{Map, Value};

use super::{Edit, Subresource, SubresourceMethod};

/// The verb of a write, with the content that it sends.
///
/// In a write to the `status` subresource, an object holds only `apiVersion`, `kind`, an empty
/// `metadata` and `status`.
#[derive(Clone)]
#[non_exhaustive]
pub enum Body {
    /// Creates this object.
    Create(Value),
    /// Replaces the stored object with this one.
    Update(Value),
    /// Applies these fields by server-side apply, so that the field manager owns exactly them.
    Apply(Value),
    /// Runs a closure on the latest state of the object, and sends the difference as a JSON patch.
    JsonPatch(Edit),
    /// Sends this JSON merge patch, as RFC 7386 defines it.
    MergePatch(Value),
    /// Deletes the object. The policy says what the garbage collector does with its dependents.
    Delete(PropagationPolicy),
    /// Posts or patches a subresource other than `status`, such as `eviction` or `scale`.
    Subresource(Subresource),
}

impl Body {
    /// Returns the name of the [`Context`](crate::Context) method that makes such a write.
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Update(_) => "update",
            Self::Apply(_) => "apply",
            Self::JsonPatch(_) => "patch",
            Self::MergePatch(_) => "merge_patch",
            Self::Delete(_) => "delete",
            Self::Subresource(subresource) => match subresource.method {
                SubresourceMethod::Create => "create_subresource",
                _ => "patch_subresource",
            },
        }
    }

    pub(super) fn is_create(&self) -> bool {
        matches!(self, Self::Create(_))
    }

    pub(super) fn is_apply(&self) -> bool {
        matches!(self, Self::Apply(_))
    }

    pub(super) fn is_delete(&self) -> bool {
        matches!(self, Self::Delete(_))
    }

    pub(super) fn subresource(&self) -> Option<&Subresource> {
        match self {
            Self::Subresource(subresource) => Some(subresource),
            _ => None,
        }
    }

    /// Returns the object that a create, an update or an apply sends. The other verbs send none.
    pub(super) fn object_mut(&mut self) -> Option<&mut Value> {
        match self {
            Self::Create(object) | Self::Update(object) | Self::Apply(object) => Some(object),
            Self::JsonPatch(_) | Self::MergePatch(_) | Self::Delete(_) | Self::Subresource(_) => {
                None
            }
        }
    }
}

/// Shows only the verb, because the content may hold the values of a Secret.
impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.verb())
    }
}

/// Returns the `metadata` of a JSON object, and first adds an empty one if it is missing or null.
pub(super) fn metadata_mut(object: &mut Value) -> Option<&mut Map<String, Value>> {
    let fields = object.as_object_mut()?;
    let metadata = fields.entry("metadata").or_insert(Value::Null);
    if metadata.is_null() {
        *metadata = Value::Object(Map::new());
    }
    metadata.as_object_mut()
}
