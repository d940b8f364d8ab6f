//! An operator that turns each `Database` into a role and a database in PostgreSQL, and a Secret with the credentials.

mod database;
mod server;

use clap::Parser;
use database::Database;
use kube::CustomResourceExt;
use lapstrake::{Settings, prelude::*};

/// Keeps a role, a database and a Secret for each Database.
#[derive(Parser)]
struct Args {
    /// How to reach the server as a superuser, as in postgres://postgres:password@localhost. There is no TLS
    #[arg(long, env = "POSTGRES_URL", hide_env_values = true, required_unless_present = "crd")]
    url: Option<String>,
    /// How often each database is checked for drift
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    poll: u64,
    /// Print the CRD, for `kubectl apply -f -`
    #[arg(long)]
    crd: bool,
    #[command(flatten)]
    settings: Settings,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let Some(url) = args.url.filter(|_| !args.crd) else {
        println!("{}", serde_json::to_string_pretty(&Database::crd())?);
        return Ok(());
    };
    let _telemetry = lapstrake::telemetry::init()?;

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
        .layer(database::workflow(server::Server::new(&url)?, Duration::from_secs(args.poll)));
    let controller = Controller::<Database>::new("postgres", lapstrake::client().await?);
    let pipeline = controller.build(stack, async |_, _| Result::<_>::Ok(Action::Done))?;
    Ok(pipeline.into_operator().settings(args.settings).run().await?)
}
