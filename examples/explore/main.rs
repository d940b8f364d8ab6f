//! Runs the fault explorer on an operator with a typical bug, and then on the mended operator.
//!
//! The operator gives each `Account` a password and a ConfigMap that says how to connect. Both of its
//! versions pass any test in which nothing goes wrong.

mod operator;

use std::process::ExitCode;

use lapstrake::{
    Result,
    serde_json::json,
    testkit::{ControlPlane, Scenario, explore},
};

use operator::Account;

const ACCOUNT: &str = "
apiVersion: example.com/v1
kind: Account
metadata: {name: shop}
spec: {host: db-1.example.com}
";

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let plane = ControlPlane::start(&[]).await?;
    let scenario = Scenario::new()
        .apply(ACCOUNT)
        .patch::<Account>("shop", json!({"spec": {"host": "db-2.example.com"}}));

    let buggy = explore(operator::buggy, scenario.clone()).on(&plane);
    let buggy = buggy.report().await?;
    println!("{buggy}\n");
    let mended = explore(operator::mended, scenario).on(&plane);
    let mended = mended.report().await?;
    println!("{mended}\n");

    if buggy.failed_plans().is_empty() || !mended.has_passed() {
        println!("That is not what was expected.");
        return Ok(ExitCode::FAILURE);
    }
    println!("The explorer has found the bug, and has passed the mended operator.");
    Ok(ExitCode::SUCCESS)
}
