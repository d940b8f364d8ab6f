//! A TCP relay on loopback, between an operator and its server.

use std::sync::Arc;

use lapstrake::kube::Config;
use parking_lot::Mutex;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub(crate) struct Relay {
    pub(crate) url: String,
    state: Arc<Mutex<State>>,
}

/// What the connections that are open now will obey.
#[derive(Clone, Default)]
struct State {
    silenced: CancellationToken,
    cut: CancellationToken,
    refusing: bool,
}

impl Relay {
    pub(crate) async fn to(config: &Config) -> Self {
        let server = config.cluster_url.authority().unwrap().to_string();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self {
            url: format!("https://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let state = relay.state.clone();
        tokio::spawn(async move {
            loop {
                let mut client = listener.accept().await.unwrap().0;
                let (
                    State {
                        silenced,
                        cut,
                        refusing,
                    },
                    server,
                ) = (state.lock().clone(), server.clone());
                let carry = async move {
                    let mut server = TcpStream::connect(server)
                        .await
                        .ok()
                        .filter(|_| !refusing)?;
                    [&client, &server]
                        .iter()
                        .try_for_each(|socket| socket.set_nodelay(true))
                        .ok()?;
                    match silenced
                        .run_until_cancelled(copy_bidirectional(&mut client, &mut server))
                        .await
                    {
                        Some(_) => Some(()),
                        None => std::future::pending().await,
                    }
                };
                tokio::spawn(cut.run_until_cancelled_owned(carry));
            }
        });
        relay
    }

    /// The open connections stay open, and carry nothing ever again. New ones work.
    pub(crate) fn silence(&self) {
        std::mem::take(&mut self.state.lock().silenced).cancel();
    }

    /// Closes the open connections, and with `refuse` each new one too.
    pub(crate) fn cut(&self, refuse: bool) {
        let mut state = self.state.lock();
        state.refusing = refuse;
        std::mem::take(&mut state.cut).cancel();
    }
}
