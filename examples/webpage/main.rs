//! An operator that turns each `WebPage` into a ConfigMap, a Deployment, a Service and, where that kind is installed,
//! a ServiceMonitor; and a demo of it.

mod demo;
mod journal;
mod operator;
mod page;
mod tree;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::Parser;
use kube::CustomResourceExt;
use lapstrake::Settings;

/// Starts a control plane and the WebPage operator, and takes a sample page through its life.
#[derive(Parser)]
struct Args {
    /// YAML files to apply in place of the sample
    files: Vec<PathBuf>,
    /// Keep running afterwards, and print the inspector's address and the kubectl line that reaches the control plane
    #[arg(long)]
    stay: bool,
    /// Be an ordinary operator on this cluster, with no demo
    #[arg(long, value_name = "FILE", conflicts_with_all = ["files", "stay"])]
    kubeconfig: Option<PathBuf>,
    /// Print the CRD, for `kubectl apply -f -`
    #[arg(long, exclusive = true)]
    crd: bool,
    /// Print the workflow as a Mermaid flowchart
    #[arg(long, exclusive = true)]
    mermaid: bool,
    #[command(flatten)]
    settings: Settings,
}

#[tokio::main]
async fn main() -> ExitCode {
    run(Args::parse()).await.map_or_else(
        |error| {
            eprintln!("error: {}", lapstrake::report(&*error));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn run(args: Args) -> Result<()> {
    match &args.kubeconfig {
        _ if args.crd => print_crd(),
        _ if args.mermaid => Ok(write!(std::io::stdout(), "{}", operator::workflow(operator::IMAGE).0.mermaid())?),
        Some(kubeconfig) => operate(kubeconfig, args.settings).await,
        None if args.settings.dry_run => bail!("--dry-run needs a cluster to try; give --kubeconfig"),
        None => demo::run(&args.files, args.stay, args.settings).await,
    }
}

fn print_crd() -> Result<()> {
    println!("{}", serde_json::to_string_pretty(&page::WebPage::crd()).context("cannot encode the CRD")?);
    Ok(())
}

async fn operate(kubeconfig: &Path, settings: Settings) -> Result<()> {
    let _telemetry = lapstrake::telemetry::init()?;
    let client = lapstrake::client_for(lapstrake::read_kubeconfig(kubeconfig).await?)?;
    Ok(operator::build(client, operator::IMAGE, None)?.settings(settings).run().await?)
}
