//! An operator that manages resources outside Kubernetes. For each `Database` object it keeps a
//! role and a database in PostgreSQL, and a Secret with the credentials.

mod database;
mod server;

use clap::Parser;
use database::Database;
use lapstrake::prelude::*;
use server::Server;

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
    let build = |client| operator(client, &args.url, poll);
    Ok(args.cli.execute(build).await)
}

fn operator(client: Client, url: &str, poll: Duration) -> Result<Operator> {
    let flow = database::workflow(Server::new(url)?, poll);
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
        .layer(flow);
    let controller = Controller::<Database>::new("postgres", client)
        .strict()
        .build(stack, no_handler)?;
    Ok(controller.into_operator().crd(Database::crd()))
}
