//! An operator that serves each `WebPage` with a ConfigMap, a Deployment and a Service, and a demo
//! of that operator. If the ServiceMonitor CRD is installed, each page also gets a ServiceMonitor.
//!
//! The operator is in `operator.rs` and `page.rs`. The other modules belong to the demo.

mod demo;
mod journal;
mod operator;
mod page;
mod tree;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use clap::Parser;
use lapstrake::{Cli, Settings};

/// With no command, starts a local control plane and the WebPage operator, and then creates, edits
/// and deletes a sample page.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    /// YAML files to apply instead of the sample page.
    files: Vec<PathBuf>,
    /// Keep running after the demo, and print the inspector's address and a kubectl command that
    /// reaches the control plane.
    #[arg(long)]
    stay: bool,
    /// Print the workflow as a Mermaid flowchart.
    #[arg(long, exclusive = true)]
    mermaid: bool,
    #[command(flatten)]
    settings: Settings,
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
        let build = |client| Ok(operator::build(client, operator::IMAGE, None)?);
        return Ok(cli.execute(build).await);
    }
    if args.mermaid {
        let (flow, _server) = operator::workflow(operator::IMAGE);
        write!(std::io::stdout(), "{}", flow.mermaid())?;
        return Ok(ExitCode::SUCCESS);
    }
    if args.settings.dry_run {
        bail!("--dry-run needs a cluster to try; give it after `run`");
    }
    demo::run(&args.files, args.stay, args.settings).await?;
    Ok(ExitCode::SUCCESS)
}
