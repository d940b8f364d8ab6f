//! A TCP relay on loopback, between a client and its server.

#![allow(dead_code, reason = "the benchmarks use only a part of this file")]

use std::{collections::VecDeque, sync::Arc};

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

#[derive(Default)]
struct State {
    /// What the connections that are open now will obey.
    orders: Orders,
    /// The addresses for the next connections. The last is used for all further ones.
    servers: VecDeque<String>,
    accepted: usize,
    closed: usize,
}

#[derive(Clone, Default)]
struct Orders {
    silenced: CancellationToken,
    cut: CancellationToken,
    refusing: bool,
}

impl Relay {
    pub(crate) async fn to(config: &Config) -> Self {
        Self::to_url(&config.cluster_url).await
    }

    pub(crate) async fn to_url(server: &http::Uri) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let relay = Self {
            url: format!("{}://{address}", server.scheme().unwrap()),
            state: Arc::default(),
        };
        relay.route([server]);
        let shared = relay.state.clone();
        tokio::spawn(async move {
            loop {
                let client = listener.accept().await.unwrap().0;
                let mut state = shared.lock();
                state.accepted += 1;
                let server = state.servers[0].clone();
                if state.servers.len() > 1 {
                    state.servers.pop_front();
                }
                let (orders, shared) = (state.orders.clone(), shared.clone());
                tokio::spawn(async move {
                    let carry = carry(client, server, &orders);
                    orders.cut.run_until_cancelled(carry).await;
                    shared.lock().closed += 1;
                });
            }
        });
        relay
    }

    /// Sends the next connections to `servers` in turn, and all further ones to the last of them.
    pub(crate) fn route<'a>(&self, servers: impl IntoIterator<Item = &'a http::Uri>) {
        let address = |url: &http::Uri| url.authority().unwrap().to_string();
        self.state.lock().servers = servers.into_iter().map(address).collect();
    }

    /// The open connections stay open, and carry nothing ever again. New ones work.
    pub(crate) fn silence(&self) {
        std::mem::take(&mut self.state.lock().orders.silenced).cancel();
    }

    /// The same, for every new connection too.
    pub(crate) fn silence_for_good(&self) {
        self.state.lock().orders.silenced.cancel();
    }

    /// Closes the open connections, and with `refuse` each new one too.
    pub(crate) fn cut(&self, refuse: bool) {
        let orders = &mut self.state.lock().orders;
        orders.refusing = refuse;
        std::mem::take(&mut orders.cut).cancel();
    }

    pub(crate) fn accepted(&self) -> usize {
        self.state.lock().accepted
    }

    pub(crate) fn open(&self) -> usize {
        let state = self.state.lock();
        state.accepted - state.closed
    }
}

async fn carry(mut client: TcpStream, server: String, orders: &Orders) -> Option<()> {
    let server = TcpStream::connect(server).await.ok();
    let mut server = server.filter(|_| !orders.refusing)?;
    client.set_nodelay(true).ok()?;
    server.set_nodelay(true).ok()?;
    let copy = copy_bidirectional(&mut client, &mut server);
    match orders.silenced.run_until_cancelled(copy).await {
        Some(_) => Some(()),
        None => std::future::pending().await,
    }
}
