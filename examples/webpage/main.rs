//! An operator that turns each `WebPage` into a ConfigMap, a Deployment, a Service and, where that kind is installed,
//! a ServiceMonitor; and a demo of it.

mod demo;
mod journal;
mod operator;
mod page;

use std::{
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use kube::CustomResourceExt;
use lapstrake::Settings;
use tracing_subscriber::EnvFilter;

/// Starts a control plane and the WebPage operator, and takes a sample page through its life.
#[derive(Parser)]
struct Args {
    /// YAML files to apply in place of the sample
    files: Vec<PathBuf>,
    /// Keep running afterwards, and print the kubectl line that reaches the control plane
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
    let args = Args::parse();
    let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).init();

    let result = match &args.kubeconfig {
        _ if args.crd => print_crd(),
        _ if args.mermaid => write!(std::io::stdout(), "{}", operator::workflow().0.mermaid()).map_err(Into::into),
        Some(kubeconfig) => operate(kubeconfig, args.settings).await,
        None => demo::run(&args.files, args.stay, args.settings).await,
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {}", lapstrake::report(&*error));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn print_crd() -> Result<()> {
    println!("{}", serde_json::to_string_pretty(&page::WebPage::crd()).context("cannot encode the CRD")?);
    Ok(())
}

async fn operate(kubeconfig: &Path, settings: Settings) -> Result<()> {
    let client = lapstrake::client_for(lapstrake::read_kubeconfig(kubeconfig).await?)?;
    Ok(operator::build(client, None)?.settings(settings).run().await?)
}
