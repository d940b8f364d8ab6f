//! Writes to subresources other than `status`, such as `eviction`, `scale` and `resize`.

use std::fmt;

use serde_json::Value;

pub(crate) const EVICTION: &str = "eviction";
pub(crate) const SCALE: &str = "scale";
pub(crate) const RESIZE: &str = "resize";

/// A request to a subresource of an object, as a layer sees it in
/// [`Body::Subresource`](super::Body::Subresource).
#[derive(Clone)]
pub struct Subresource {
    pub(crate) name: &'static str,
    pub(crate) method: SubresourceMethod,
    pub(crate) content: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SubresourceMethod {
    Create,
    MergePatch,
    StrategicMergePatch,
}

impl Subresource {
    /// Returns the name of the subresource, such as `eviction` or `scale`.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Returns the object that is posted to the subresource, or the patch that is sent to it.
    pub fn content(&self) -> &Value {
        &self.content
    }

    /// Returns the words that name this request in a message, before the name of the object.
    pub(super) fn operation(&self) -> &'static str {
        match self.name {
            EVICTION => "evict",
            SCALE => "scale",
            RESIZE => "resize",
            _ => "write a subresource of",
        }
    }
}

/// Shows only the name, because the content may hold credentials.
impl fmt::Debug for Subresource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subresource").field(&self.name).finish()
    }
}

/// The body of a subresource's response. Its `Debug` form is empty, because it may hold a token.
#[derive(Clone)]
pub(super) struct SubresourceResponse(pub(super) Box<Value>);

impl fmt::Debug for SubresourceResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubresourceResponse")
            .finish_non_exhaustive()
    }
}

/// How the API server answered [`Context::evict`](crate::Context::evict).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "an eviction may have been refused"]
#[non_exhaustive]
pub enum Eviction {
    /// The pod is terminating or gone.
    Evicted,
    /// A PodDisruptionBudget does not allow the eviction now, for the reason given. Try again later.
    Refused(String),
}
