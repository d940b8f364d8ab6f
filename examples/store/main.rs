//! An operator for a replicated store, and the story of one such store from its creation to its
//! deletion.
//!
//! The operator is in `operator.rs` and `objects.rs`. The other modules belong to the story, which
//! runs on the test kit's control plane with Kubernetes' own workload controllers.

mod objects;
mod operator;
mod stage;
mod story;

use std::process::ExitCode;

use anyhow::{Context as _, Result, bail};
use clap::Parser;
use lapstrake::Cli;

use stage::Stage;
use story::CHAPTERS;

/// With no command, starts a local control plane and the Store operator, and then creates, upgrades,
/// enlarges, backs up and deletes a store.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    cli: Option<Cli>,
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Args::parse()).await {
        Ok(exit_code) => exit_code,
        Err(error) => {
            eprintln!("error: {}", lapstrake::error_chain(&*error));
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> Result<ExitCode> {
    if let Some(cli) = args.cli {
        let _telemetry = lapstrake::telemetry::init()?;
        return Ok(cli.execute(|client| Ok(operator::build(client)?)).await);
    }

    println!("Starting etcd, kube-apiserver, kube-controller-manager and the operator");
    let plane = stage::start_cluster().await?;
    let stage = Stage::on(&plane).await?;
    // The operator has only the RBAC permissions of its own manifests.
    let build = |client| Ok(operator::build(client)?);
    let operator = stage.sandbox.install(build).await?;

    let story = async {
        for chapter in CHAPTERS {
            println!("\n{}", chapter.title());
            chapter.begin(&stage).await?;
            let outcome = chapter.check(&stage).await.context(chapter.title())?;
            stage.sandbox.assert_settled(&operator).await?;
            println!("  {outcome}");
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = story => result?,
        // The operator returns only if it fails, or if the process gets SIGINT or SIGTERM.
        result = operator.run() => {
            result?;
            bail!("stopped before the outcomes were checked");
        }
    }
    println!("\nAll outcomes held.");
    Ok(ExitCode::SUCCESS)
}
