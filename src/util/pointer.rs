//! Builds JSON pointers, as RFC 6901 defines them.

/// Returns the JSON pointer to the member `name` of the object at `parent`.
pub(crate) fn pointer_to(parent: &str, name: &str) -> String {
    format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"))
}
