//! An operator that manages resources outside Kubernetes. For each `Database` object it keeps a
//! role and a database in PostgreSQL, and a Secret with the credentials.

mod database;
mod operator;
mod server;

use clap::Parser;
use lapstrake::prelude::*;

/// Keeps a PostgreSQL role, a database and a Secret for each Database object.
#[derive(Parser)]
struct Args {
    /// The URL for connecting to PostgreSQL as a superuser. The connection does not use TLS.
    #[arg(
        long,
        env = "POSTGRES_URL",
        hide_env_values = true,
        default_value = "postgres://postgres@localhost"
    )]
    url: String,
    /// How often to check that each role and database still matches its Database object.
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    poll: u64,
    #[command(subcommand)]
    cli: Cli,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let _telemetry = lapstrake::telemetry::init()?;
    let poll = Duration::from_secs(args.poll);
    let build = |client| operator::build(client, &args.url, poll);
    Ok(args.cli.execute(build).await)
}
