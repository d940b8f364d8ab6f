//! A gateway on loopback, which ends TLS itself and passes requests on to a real API server.

use std::pin::pin;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::{authority::Authority, *};

pub(super) const HTTP1: &str = "http/1.1";
pub(super) const HTTP2: &str = "h2";

type Response = http::Response<axum::body::Body>;
type Responding = BoxFuture<'static, kube::Result<Response>>;

pub(super) struct Gateway {
    /// The configuration of a client of the gateway.
    pub(super) config: Config,
    pub(super) authority: Authority,
    /// The TLS settings for new connections.
    pub(super) tls: Mutex<Arc<rustls::ServerConfig>>,
    upstream: Client,
    rules: Mutex<Vec<(&'static str, Answer)>>,
    seen: Mutex<Vec<Seen>>,
    going_away: Mutex<CancellationToken>,
    connections: AtomicUsize,
    closed: AtomicUsize,
}

/// What the gateway does with a request instead of passing it on.
#[derive(Clone, Copy)]
pub(super) enum Answer {
    Text(u16, &'static str),
    /// It sends the headers and this text, and never ends the body.
    Stall(&'static str),
    /// It neither reads the request's body nor responds.
    Never,
}

#[derive(Clone, Debug)]
pub(super) struct Seen {
    /// The number of the connection, counted from 0.
    pub(super) connection: usize,
    pub(super) uri: String,
    pub(super) headers: http::HeaderMap,
    /// Whether the API server compressed its response.
    pub(super) was_compressed: bool,
}

/// Serves the gateway's connection that has this number.
struct Responder(&'static Gateway, usize);

impl hyper::service::Service<http::Request<Incoming>> for Responder {
    type Response = Response;
    type Error = kube::Error;
    type Future = Responding;

    fn call(&self, request: http::Request<Incoming>) -> Responding {
        self.0.respond(request, self.1)
    }
}

impl Gateway {
    pub(super) async fn start(world: &World, protocol: &'static str) -> &'static Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let authority = Authority::new();
        let mut config = authority.config_for(&listener);
        config.default_namespace = world.namespace().into();
        let gateway = leak(Self {
            config,
            tls: authority.server(protocol, None).into(),
            authority,
            // kube's own client has no pings, which would time out when a test moves the clock.
            upstream: Client::try_from(shared_config(world).await).unwrap(),
            rules: Mutex::default(),
            seen: Mutex::default(),
            going_away: Mutex::default(),
            connections: 0.into(),
            closed: 0.into(),
        });
        tokio::spawn(async move {
            loop {
                let socket = listener.accept().await.unwrap().0;
                let connection = gateway.connections.fetch_add(1, SeqCst);
                tokio::spawn(async move {
                    gateway.serve(socket, connection, protocol).await;
                    gateway.closed.fetch_add(1, SeqCst);
                });
            }
        });
        gateway
    }

    async fn serve(&'static self, socket: TcpStream, connection: usize, protocol: &'static str) {
        socket.set_nodelay(true).unwrap();
        let going_away = self.going_away.lock().clone();
        let acceptor = tokio_rustls::TlsAcceptor::from(self.tls.lock().clone());
        let Ok(socket) = acceptor.accept(socket).await.map(TokioIo::new) else {
            return;
        };
        let service = Responder(self, connection);
        if protocol == HTTP1 {
            let mut serving = pin!(http1::Builder::new().serve_connection(socket, service));
            tokio::select! {
                _ = &mut serving => return,
                () = going_away.cancelled() => serving.as_mut().graceful_shutdown(),
            }
            _ = serving.await;
        } else {
            let server = http2::Builder::new(TokioExecutor::new());
            let mut serving = pin!(server.serve_connection(socket, service));
            tokio::select! {
                _ = &mut serving => return,
                () = going_away.cancelled() => serving.as_mut().graceful_shutdown(),
            }
            _ = serving.await;
        }
    }

    fn respond(&'static self, request: http::Request<Incoming>, connection: usize) -> Responding {
        let (mut head, body) = request.into_parts();
        let uri = head.uri.path_and_query().unwrap().to_string();
        let rules = self.rules.lock();
        let rule = rules.iter().rfind(|(part, _)| uri.contains(part)).copied();
        let mut seen = self.seen.lock();
        let index = seen.len();
        seen.push(Seen {
            connection,
            uri,
            headers: head.headers.clone(),
            was_compressed: false,
        });
        let frame = |text: &'static str| {
            stream::iter([kube::Result::<_>::Ok(Frame::data(Bytes::from(text)))])
        };
        async move {
            let (code, frames) = match rule {
                Some((_, Answer::Text(code, text))) => (code, frame(text).boxed()),
                Some((_, Answer::Stall(text))) => {
                    (200, frame(text).chain(stream::pending()).boxed())
                }
                Some((_, Answer::Never)) => return std::future::pending().await,
                None => {
                    head.version = http::Version::HTTP_11;
                    let body = body.collect().await.unwrap().to_bytes();
                    let request = http::Request::from_parts(head, body.into());
                    let response = self.upstream.send(request).await?;
                    self.seen.lock()[index].was_compressed =
                        response.headers().contains_key("content-encoding");
                    return Ok(response.map(axum::body::Body::new));
                }
            };
            let response = http::Response::builder()
                .status(code)
                .header("content-type", "application/json");
            Ok(response
                .body(axum::body::Body::new(StreamBody::new(frames)))
                .unwrap())
        }
        .boxed()
    }

    /// From now on, gives `answer` to each request whose path or query contains `part`.
    pub(super) fn answer(&self, part: &'static str, answer: Answer) {
        self.rules.lock().push((part, answer));
    }

    /// Returns the requests so far whose path or query contains `part`.
    pub(super) fn seen(&self, part: &str) -> Vec<Seen> {
        let mut seen = self.seen.lock().clone();
        seen.retain(|request| request.uri.contains(part));
        seen
    }

    /// Sends GOAWAY on the open connections, which close once their requests have ended.
    pub(super) fn go_away(&self) {
        std::mem::take(&mut *self.going_away.lock()).cancel();
    }

    pub(super) fn open_connections(&self) -> usize {
        self.connections.load(SeqCst) - self.closed.load(SeqCst)
    }
}
