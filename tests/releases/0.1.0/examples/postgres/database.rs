//! The `Database` kind, and its workflow.

use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, api::ObjectMeta};
use lapstrake::{layers::workflow::compute, prelude::*};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::server::{Server, Tenant};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Database", namespaced, status = "DatabaseStatus")]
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

pub(crate) fn workflow(server: Server, poll: Duration) -> WorkflowLayer<Database> {
    let (mut flow, (host, port)) = (WorkflowLayer::<Database>::new(), server.address());
    let credentials = flow.apply("credentials", (), move |database, ()| {
        let metadata = ObjectMeta { name: Some(database.name_any()), ..ObjectMeta::default() };
        let (name, host) = (database.spec.name.clone(), host.clone());
        compute(move |_, live: Option<Arc<Secret>>| async move {
            let password = live.as_deref().and_then(password).map_or_else(new_password, Ok)?;
            let fields = [
                ("host", host),
                ("port", port.to_string()),
                ("database", name.clone()),
                ("username", name),
                ("password", password),
            ];
            let data = Some(fields.map(|(key, text)| (key.into(), ByteString(text.into()))).into());
            Ok(Secret { metadata, data, ..Secret::default() })
        })
    });
    let credentials = credentials.node();
    flow.external("database", credentials, server, |database, credentials| {
        let password = password(&credentials).ok_or("the Secret has no password")?;
        Tenant::new(&database.spec.name, password, database.spec.connection_limit)
    })
    .poll_every(poll);
    flow
}

fn password(secret: &Secret) -> Option<String> {
    String::from_utf8(secret.data.as_ref()?.get("password")?.0.clone()).ok().filter(|password| !password.is_empty())
}

fn new_password() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
    Ok(hex::encode(bytes))
}
