//! The HTTPS server of an operator's webhooks. This file accepts connections and ends them.

mod activity;
mod exchange;

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::{ServerConfig, server::ResolvesServerCert};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{certificates::crypto_provider, endpoint::Endpoint};
use crate::error::{Error, ErrorKind};
use activity::Activity;
use exchange::Router;

/// The server keeps at most this many connections open. Further clients wait in the listen queue.
const MAX_CONNECTIONS: usize = 1024;

/// How long a new connection may take to finish its TLS handshake and send its first request.
const FIRST_REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// How long a connection may be idle between requests. The API server gives up its idle connections
/// after 90 s. If we closed first, a review that it was just sending would fail.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

/// The most bytes that a request's line and headers may have.
const MAX_HEAD_BYTES: usize = 64 << 10;

/// How long the server pauses after it has failed to accept, as when it is out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A running server. Dropping it closes every connection at once, as a crash would.
pub(crate) struct Server {
    /// The address that the server is bound to. If port 0 was asked for, this has the real port.
    #[cfg_attr(
        not(feature = "testkit"),
        expect(dead_code, reason = "only the test kit reads it")
    )]
    pub(crate) address: SocketAddr,
    router: Arc<Router>,
    closing: CancellationToken,
    /// Cancelled when the last connection has ended after `closing`.
    closed: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl Server {
    /// Starts to serve `endpoints`. Fails with [`ErrorKind::Config`] if `address` cannot be bound.
    pub(crate) fn start(
        address: SocketAddr,
        endpoints: Vec<Arc<dyn Endpoint>>,
        certificate: Arc<dyn ResolvesServerCert>,
    ) -> Result<Self, Error> {
        let cannot_listen = |error| {
            Error::cannot(ErrorKind::Config, "listen on", address, error)
                .remedy("choose another webhook address")
        };
        let (listener, address) = crate::util::listen(address).map_err(cannot_listen)?;
        let listener = TcpListener::from_std(listener).map_err(cannot_listen)?;
        tracing::info!(%address, "the webhook server is listening");

        let mut tls = ServerConfig::builder_with_provider(crypto_provider()?)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::cannot(ErrorKind::Config, "serve", "TLS", error))?
            .with_no_client_auth()
            .with_cert_resolver(certificate);
        // The API server speaks only HTTP/1.1 to a Service.
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        let acceptor = TlsAcceptor::from(Arc::new(tls));

        let router = Arc::new(Router::new(endpoints));
        let closing = CancellationToken::new();
        let accepting = accept_all(listener, acceptor, router.clone(), closing.clone());
        let closed = CancellationToken::new();
        let is_open = closed.clone().drop_guard();
        let task = tokio::spawn(async move {
            accepting.await;
            drop(is_open);
        });
        Ok(Self {
            address,
            router,
            closing,
            closed,
            _task: AbortOnDropHandle::new(task),
        })
    }

    /// Returns what each webhook has done so far.
    pub(crate) fn activities(&self) -> Vec<Arc<Activity>> {
        self.router.activities()
    }

    /// Makes each further response end its connection, so that the API server connects anew for the
    /// next review, and may reach another replica.
    pub(crate) fn stop_keeping_alive(&self) {
        self.router.keeps_alive.store(false, Relaxed);
    }

    /// Stops accepting, and waits until the reviews that have begun are answered.
    pub(crate) async fn close(&self) {
        self.closing.cancel();
        self.closed.cancelled().await;
    }
}

async fn accept_all(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    router: Arc<Router>,
    closing: CancellationToken,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            () = closing.cancelled() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => {
                    let serving = serve(stream, acceptor.clone(), router.clone(), closing.clone());
                    connections.spawn(serving);
                }
                Err(error) => {
                    tracing::warn!(%error, "the webhook server cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

/// Serves one connection until the client ends it, exceeds a limit, or the server closes.
async fn serve(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    router: Arc<Router>,
    closing: CancellationToken,
) {
    _ = stream.set_nodelay(true);
    let mut first_request_due = pin!(sleep(FIRST_REQUEST_LIMIT));
    let stream = tokio::select! {
        stream = acceptor.accept(stream) => match stream {
            Ok(stream) => stream,
            Err(error) => return router.note_failed_handshake(&error),
        },
        () = &mut first_request_due => return,
        () = closing.cancelled() => return,
    };

    let has_begun = CancellationToken::new();
    let respond = |request| {
        has_begun.cancel();
        let router = router.clone();
        async move { Ok::<_, Infallible>(router.respond(request).await) }
    };
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_header_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service_fn(respond));
    let mut connection = pin!(connection);
    tokio::select! {
        _ = &mut connection => {}
        Some(()) = has_begun.run_until_cancelled(first_request_due) => {}
        () = closing.cancelled() => {
            connection.as_mut().graceful_shutdown();
            // A client that never reads its response must not hold up the shutdown.
            _ = timeout(router.longest_exchange(), connection).await;
        }
    }
}
