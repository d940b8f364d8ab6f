//! An operator that turns each `Database` into a role and a database in PostgreSQL, and a Secret with the credentials.

mod database;
mod server;

use clap::Parser;
use database::Database;
use lapstrake::prelude::*;

/// Keeps a role, a database and a Secret for each Database.
#[derive(Parser)]
struct Args {
    /// How to reach the server as a superuser. There is no TLS
    #[arg(long, env = "POSTGRES_URL", hide_env_values = true, default_value = "postgres://postgres@localhost")]
    url: String,
    /// How often each database is checked for drift
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    poll: u64,
    #[command(subcommand)]
    cli: Cli,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let Args { url, poll, cli } = Args::parse();
    let _telemetry = lapstrake::telemetry::init()?;
    Ok(cli.execute(|client| operator(client, &url, Duration::from_secs(poll))).await)
}

fn operator(client: Client, url: &str, poll: Duration) -> Result<Operator> {
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(EventsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .layer(StatusLayer::new())
        .timeout(Duration::from_secs(60))
        .layer(FinalizerLayer::new("example.com/database"))
        .layer(database::workflow(server::Server::new(url)?, poll));
    let pipeline = Controller::<Database>::new("postgres", client).build(stack, no_handler)?;
    Ok(pipeline.into_operator().crd(Database::crd()))
}
