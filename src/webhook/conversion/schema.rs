//! Reads a CRD's OpenAPI schema as JSON. `null` stands for a schema that is not known.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinitionVersion;
use serde_json::{Value, json};

pub(crate) use crate::object::schema::{list_keys, preserves_unknown_fields};

/// Returns the schema of `version`, without the description and the title at its top, in which kube's
/// derive names the Rust type.
pub(crate) fn of(version: &CustomResourceDefinitionVersion) -> Value {
    let validation = version.schema.as_ref();
    let mut schema = json!(validation.and_then(|schema| schema.open_api_v3_schema.as_ref()));
    if let Value::Object(fields) = &mut schema {
        fields.remove("description");
        fields.remove("title");
    }
    schema
}

/// Returns the schema of the field or the map entry `name`.
pub(crate) fn field<'a>(schema: &'a Value, name: &str) -> &'a Value {
    let named = schema["properties"].get(name);
    named.unwrap_or(&schema["additionalProperties"])
}
