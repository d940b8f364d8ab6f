//! The `Account` operator, with and without its bug.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::CustomResource;
use lapstrake::{HandlerFuture, prelude::*};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Account", namespaced)]
#[kube(status = "AccountStatus")]
pub(crate) struct AccountSpec {
    host: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub(crate) struct AccountStatus {
    provisioned: bool,
}

/// The bug: the status is taken as the record of the password, but is written only afterwards. If the
/// operator stops between the two writes, it replaces a password that may already be in use.
async fn reconcile_by_status(account: Arc<Account>, cx: Context) -> Result<Action> {
    let is_missing = cx.get::<Secret>(account.name_any()).await?.is_none();
    if account.status.is_none() || is_missing {
        cx.apply_owned(new_password()?).await?;
    }
    finish(&account, &cx).await
}

/// The mend: only the Secret itself says whether there is a password. Applying that password again
/// also takes the Secret over from an earlier Account of the same name.
async fn reconcile_by_secret(account: Arc<Account>, cx: Context) -> Result<Action> {
    let password = match cx.get::<Secret>(account.name_any()).await? {
        Some(existing) => Secret {
            data: existing.data.clone(),
            ..Secret::default()
        },
        None => new_password()?,
    };
    cx.apply_owned(password).await?;
    finish(&account, &cx).await
}

async fn finish(account: &Account, cx: &Context) -> Result<Action> {
    let connection = ConfigMap {
        data: Some([("host".into(), account.spec.host.clone())].into()),
        ..ConfigMap::default()
    };
    cx.apply_owned(connection).await?;
    cx.apply_status(account, AccountStatus { provisioned: true })
        .await?;
    Ok(Action::Done)
}

fn new_password() -> Result<Secret> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
    Ok(Secret {
        string_data: Some([("password".into(), hex::encode(bytes))].into()),
        ..Secret::default()
    })
}

pub(crate) fn buggy(client: Client) -> Result<Operator> {
    build("buggy", client, reconcile_by_status)
}

pub(crate) fn mended(client: Client) -> Result<Operator> {
    build("mended", client, reconcile_by_secret)
}

fn build<F: HandlerFuture>(
    name: &str,
    client: Client,
    reconcile: fn(Arc<Account>, Context) -> F,
) -> Result<Operator> {
    let stack = ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new());
    let controller = Controller::<Account>::new(name, client)
        .owns::<Secret>()
        .owns::<ConfigMap>();
    let operator = controller.build(stack, reconcile)?.into_operator();
    Ok(operator.crd(Account::crd()))
}
