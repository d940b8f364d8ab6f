//! Builds the operator around the workflow of a Database.

use lapstrake::prelude::*;

use super::{
    database::{self, Database},
    server::Server,
};

/// Builds an operator that manages the server at `url`, and checks it after each period of `poll`.
pub(crate) fn build(client: Client, url: &str, poll: Duration) -> Result<Operator> {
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
