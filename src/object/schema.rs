//! Reads Kubernetes' extensions to the OpenAPI schema of a CRD.

use serde_json::Value;

/// Returns the fields that identify an item of the list. There are none unless it is of the type `map`.
pub(crate) fn list_keys(schema: &Value) -> Vec<&str> {
    let keys = schema["x-kubernetes-list-map-keys"].as_array();
    keys.into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect()
}

pub(crate) fn preserves_unknown_fields(schema: &Value) -> bool {
    schema["x-kubernetes-preserve-unknown-fields"] == true
}
