//! Gets the requests about Leases to the API server, even while handlers block the program's threads.
//!
//! A kube `Client` and its connections are driven by tasks on the runtime where they were made. If
//! handlers block that runtime, the program's client stalls with it. Those requests then use a spare
//! client with the same configuration, on their own thread. At other times they use the program's
//! client, so that any middleware which the program has put around that client applies.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use kube::{Client, Config, client::Body};
use tokio::{sync::OnceCell, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tower::service_fn;

use crate::{
    api::{ConfigRequest, client_for},
    error::Result,
    operator::watchdog::Watchdog,
};

/// How often a request that is waiting for the program's client asks whether the runtime has stalled.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Returns a client that sends each request through `program`, and asks for its configuration.
pub(super) fn asking_for_config(program: Client, asked: ConfigRequest) -> Client {
    let namespace = program.default_namespace().to_owned();
    let send = move |mut request: Request<Body>| {
        request.extensions_mut().insert(asked.clone());
        let program = program.clone();
        async move { program.send(request).await }
    };
    Client::new(service_fn(send), namespace)
}

/// Returns a client that sends each request through `program`, or through a spare client for
/// `config` if the program's runtime has stalled. Call this on the side thread.
pub(super) fn with_spare(program: Client, config: Arc<Config>, watchdog: Arc<Watchdog>) -> Client {
    let namespace = program.default_namespace().to_owned();
    let clients = Arc::new(Clients {
        program,
        config,
        spare: OnceCell::new(),
        watchdog,
    });
    let send = move |request| clients.clone().send(request);
    Client::new(service_fn(send), namespace)
}

struct Clients {
    program: Client,
    config: Arc<Config>,
    /// The spare client, which is built when it is first needed.
    spare: OnceCell<Client>,
    watchdog: Arc<Watchdog>,
}

impl Clients {
    /// Sends `request`, and sends it again through the spare client if the runtime stalls meanwhile.
    ///
    /// Sending twice is safe. Each write of the Lease is a create or has a resourceVersion
    /// precondition, so at most one of the two copies succeeds.
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect_bytes().await?);
        if !self.watchdog.has_stalled() {
            // The request runs on the program's runtime, because a connection that it opens is
            // shared with the watches, and must not belong to this thread.
            let exchange = exchange(self.program.clone(), request.clone());
            let task = AbortOnDropHandle::new(self.watchdog.runtime.spawn(exchange));
            tokio::select! {
                biased;
                response = task => return response?,
                () = self.until_stalled() => {}
            }
        }
        let spare = self.spare.get_or_try_init(|| self.build_spare()).await?;
        exchange(spare.clone(), request).await
    }

    async fn until_stalled(&self) {
        while !self.watchdog.has_stalled() {
            sleep(STALL_CHECK_INTERVAL).await;
        }
    }

    async fn build_spare(&self) -> Result<Client> {
        let config = Config::clone(&self.config);
        // Building a client blocks, because it reads files and may run a credential plugin.
        Ok(tokio::task::spawn_blocking(|| client_for(config)).await??)
    }
}

/// Sends `request`, and reads the whole response.
async fn exchange(client: Client, request: Request<Bytes>) -> Result<Response<Body>> {
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    let body = body.collect_bytes().await?;
    Ok(Response::from_parts(head, body.into()))
}
