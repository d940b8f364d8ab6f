//! These tests run against a real etcd and kube-apiserver, which the first run installs.

use k8s_openapi::api::apps::v1::Deployment;
use lapstrake::{
    prelude::*,
    testkit::{Sandbox, Scenario, eventually, explore},
};
use serde_json::json;

use crate::{api::Site, operator::operator};

const BLOG: &str = include_str!("../sample.yaml");

#[tokio::test]
async fn a_site_is_served_and_a_long_name_is_refused() -> Result<()> {
    let sandbox = Sandbox::new().await?;
    // This installs the CRD and the webhook, and grants only the permissions in the manifests.
    let operator = sandbox.install(operator).await?;
    tokio::spawn(operator.run_until(std::future::pending()));

    // Writes are refused until the operator serves its webhook.
    eventually("the webhook", || sandbox.apply_yaml(BLOG)).await?;
    sandbox.mark_ready::<Deployment>("blog").await?;
    let has_size = |site: &Site| site.status.as_ref().is_some_and(|it| it.bytes == Some(2));
    sandbox.wait_for("blog", has_size).await?;
    sandbox.assert_settled(&operator).await?;

    let long = BLOG.replace("blog", &"a".repeat(64));
    let refusal = sandbox.apply_yaml(&long).await.unwrap_err();
    assert!(refusal.to_string().contains("63 characters"), "{refusal}");
    Ok(())
}

/// Plays two steps some dozens of times, each time with one fault, such as a crash after a write.
#[tokio::test]
async fn no_fault_changes_the_outcome() -> Result<()> {
    let scenario = Scenario::new()
        .apply(BLOG)
        .patch::<Site>("blog", json!({"spec": {"html": "hello"}}));
    explore(operator, scenario).await?;
    Ok(())
}
