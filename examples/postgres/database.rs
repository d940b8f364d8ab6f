//! Defines the `Database` kind, and the workflow that reconciles a Database.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, api::ObjectMeta};
use lapstrake::{layers::workflow::compute, prelude::*};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::server::{Address, Server, Tenant};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Database",
    namespaced,
    status = "DatabaseStatus"
)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DatabaseSpec {
    /// The name of the database, and of the role that owns it.
    name: String,
    /// How many connections the role may have at once. The default is no limit.
    connection_limit: Option<u16>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DatabaseStatus {
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

/// Returns a workflow that first writes a Secret with the credentials, and then creates a role and
/// a database on `server` that match the Secret.
///
/// PostgreSQL cannot be watched, so the workflow checks the role and the database again after each
/// period of `poll`.
pub(crate) fn workflow(server: Server, poll: Duration) -> WorkflowLayer<Database> {
    let address = server.address();
    let mut flow = WorkflowLayer::<Database>::new();

    let credentials = flow
        .apply("credentials", (), move |database, ()| {
            let secret_name = database.name_any();
            let tenant_name = database.spec.name.clone();
            let address = address.clone();
            // `compute` supplies the Secret that exists now, so that its password can be kept.
            compute(move |_cx, existing: Option<Arc<Secret>>| async move {
                credentials_secret(secret_name, tenant_name, address, existing.as_deref())
            })
        })
        .node();

    flow.external("database", credentials, server, |database, credentials| {
        let password = password_in(&credentials).ok_or("the Secret has no password")?;
        let spec = &database.spec;
        Tenant::new(&spec.name, password, spec.connection_limit)
    })
    .poll_every(poll);

    flow
}

/// Returns the Secret that tells applications how to connect to the database `tenant_name`. It
/// keeps the password of the `existing` Secret, and has a new password only if there is none.
fn credentials_secret(
    secret_name: String,
    tenant_name: String,
    address: Address,
    existing: Option<&Secret>,
) -> Result<Secret> {
    let password = match existing.and_then(password_in) {
        Some(password) => password,
        None => new_password()?,
    };
    let mut data = BTreeMap::new();
    for (key, value) in [
        ("host", address.host),
        ("port", address.port.to_string()),
        ("database", tenant_name.clone()),
        ("username", tenant_name),
        ("password", password),
    ] {
        data.insert(key.into(), ByteString(value.into_bytes()));
    }
    Ok(Secret {
        metadata: ObjectMeta {
            name: Some(secret_name),
            ..ObjectMeta::default()
        },
        data: Some(data),
        ..Secret::default()
    })
}

/// Returns the password in `secret`, or `None` if it is missing, empty or not UTF-8.
fn password_in(secret: &Secret) -> Option<String> {
    let ByteString(bytes) = secret.data.as_ref()?.get("password")?;
    if bytes.is_empty() {
        return None;
    }
    String::from_utf8(bytes.clone()).ok()
}

/// Generates a password from 24 random bytes.
fn new_password() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
    Ok(hex::encode(bytes))
}
