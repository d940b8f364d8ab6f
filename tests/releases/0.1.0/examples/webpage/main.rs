//! An operator that turns each `WebPage` into a ConfigMap, a Deployment, a Service and, where that kind is installed,
//! a ServiceMonitor; and a demo of it.

mod demo;
mod journal;
mod operator;
mod page;
mod tree;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use clap::Parser;
use lapstrake::{Cli, Settings};

/// With no command, starts a control plane and the WebPage operator, and takes a sample page through its life.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    /// YAML files to apply in place of the sample
    files: Vec<PathBuf>,
    /// Keep running afterwards, and print the inspector's address and the kubectl line that reaches the control plane
    #[arg(long)]
    stay: bool,
    /// Print the workflow as a Mermaid flowchart
    #[arg(long, exclusive = true)]
    mermaid: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    cli: Option<Cli>,
}

#[tokio::main]
async fn main() -> ExitCode {
    run(Args::parse()).await.unwrap_or_else(|error| {
        eprintln!("error: {}", lapstrake::error_chain(&*error));
        ExitCode::FAILURE
    })
}

async fn run(args: Args) -> Result<ExitCode> {
    match args.cli {
        Some(cli) => {
            let _telemetry = lapstrake::telemetry::init()?;
            return Ok(cli.execute(|client| Ok(operator::build(client, operator::IMAGE, None)?)).await);
        }
        None if args.mermaid => write!(std::io::stdout(), "{}", operator::workflow(operator::IMAGE).0.mermaid())?,
        None if args.settings.dry_run => bail!("--dry-run needs a cluster to try; give it after `run`"),
        None => demo::run(&args.files, args.stay, args.settings).await?,
    }
    Ok(ExitCode::SUCCESS)
}
