//! An operator whose API moves from `v1alpha1` to `v1`, with a conversion, a mutator and a validator,
//! and the story of that upgrade.
//!
//! The operator is in `api.rs` and `releases.rs`. `story.rs` installs each release on the test kit's
//! control plane from its generated manifests, and runs it under their service account.

mod api;
mod releases;
mod story;

use std::process::ExitCode;

use clap::Parser;
use lapstrake::{Cli, Result};

/// With no command, starts a local control plane, and upgrades the Site operator through three
/// releases. A command applies to the second release.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    cli: Option<Cli>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    if let Some(cli) = Args::parse().cli {
        let _telemetry = lapstrake::telemetry::init()?;
        return Ok(cli.execute(releases::second).await);
    }
    story::play().await?;
    println!("\nAll outcomes held.");
    Ok(ExitCode::SUCCESS)
}
