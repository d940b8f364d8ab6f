//! Stands in for a Service. It gives each connection to the next replica that is ready.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Weak},
};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::super::failed;
use crate::{
    error::Error,
    operator::{Replicas, Run},
};

pub(in super::super) struct Relay {
    /// The port on loopback to which the API server connects.
    pub(super) port: u16,
    pub(super) replicas: Arc<Replicas>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub(super) async fn start() -> Result<Self, Error> {
        let operation = "listen for the API server's reviews";
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
        let listener = listener.map_err(failed(operation))?;
        let port = listener.local_addr().map_err(failed(operation))?.port();
        let replicas = Arc::<Replicas>::default();
        let task = tokio::spawn(relay_all(listener, replicas.clone()));
        Ok(Self {
            port,
            replicas,
            _task: AbortOnDropHandle::new(task),
        })
    }

    pub(super) fn stop_keeping_alive(&self) {
        for run in running(&self.replicas) {
            if let Some(serving) = &run.webhooks {
                serving.server.stop_keeping_alive();
            }
        }
    }
}

fn running(replicas: &Replicas) -> Vec<Arc<Run>> {
    replicas.0.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Returns the address of each replica whose readiness probe would pass.
fn ready_addresses(replicas: &Replicas) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for run in running(replicas) {
        if let Some(serving) = &run.webhooks
            && run.health().serves_webhooks
        {
            addresses.push(serving.server.address);
        }
    }
    addresses
}

async fn relay_all(listener: TcpListener, replicas: Arc<Replicas>) {
    let mut connections = JoinSet::new();
    let mut turn = 0;
    while let Ok((mut client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        // With no ready replica the connection is closed, and the API server's call fails.
        let addresses = ready_addresses(&replicas);
        if addresses.is_empty() {
            continue;
        }
        turn += 1;
        let address = addresses[turn % addresses.len()];
        connections.spawn(async move {
            let mut replica = TcpStream::connect(address).await?;
            client.set_nodelay(true)?;
            replica.set_nodelay(true)?;
            copy_bidirectional(&mut client, &mut replica).await
        });
    }
}
