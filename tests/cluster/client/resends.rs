//! A request is sent again if, and only if, the server has certainly not processed it.

use std::collections::VecDeque;

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpListener,
};

use super::{authority::Authority, gateway::HTTP2, *};

/// What a scripted HTTP/2 server does when a request has arrived.
#[derive(Clone, Copy, Debug)]
enum Reaction {
    Respond,
    /// RST_STREAM with this error code.
    Reset(u8),
    /// GOAWAY with a last id of 0, which is below the request's.
    GoAwayBefore,
    /// GOAWAY with the request's id as the last and this error code, and then the socket closes.
    GoAwayAfter(u8),
    Close,
}

const NO_ERROR: u8 = 0;
const INTERNAL_ERROR: u8 = 2;
const REFUSED_STREAM: u8 = 7;

/// A server that writes frames itself, because no real server sends these on demand.
struct Scripted {
    /// The reactions to the next requests. Further requests get a response.
    script: Mutex<VecDeque<Reaction>>,
    /// The number of the connection and the body of each request so far.
    received: Mutex<Vec<(usize, String)>>,
}

impl Scripted {
    async fn start(script: &[Reaction]) -> (&'static Self, Client) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let authority = Authority::new();
        let client = client_for(&authority.config_for(&listener));
        let acceptor = tokio_rustls::TlsAcceptor::from(authority.server(HTTP2, None));
        let server = leak(Self {
            script: Mutex::new(script.iter().copied().collect()),
            received: Mutex::default(),
        });
        tokio::spawn(async move {
            for connection in 0.. {
                let socket = listener.accept().await.unwrap().0;
                let socket = acceptor.accept(socket).await.unwrap();
                tokio::spawn(server.serve(socket, connection));
            }
        });
        (server, client)
    }

    async fn serve(
        &self,
        mut socket: impl AsyncRead + AsyncWrite + Unpin,
        connection: usize,
    ) -> std::io::Result<()> {
        let (data, headers, reset, settings, go_away) = (0, 1, 3, 4, 7);
        socket.read_exact(&mut [0; 24]).await?;
        socket.write_all(&frame(settings, 0, [0; 4], &[])).await?;
        loop {
            socket.flush().await?;
            let mut head = [0; 9];
            socket.read_exact(&mut head).await?;
            let mut payload = vec![0; usize::from(u16::from_be_bytes([head[1], head[2]]))];
            socket.read_exact(&mut payload).await?;
            if head[3] != data {
                continue;
            }
            let stream = [head[5], head[6], head[7], head[8]];
            let body = String::from_utf8(payload).unwrap();
            self.received.lock().push((connection, body));
            let reaction = self.script.lock().pop_front();
            let reply = match reaction.unwrap_or(Reaction::Respond) {
                // The flags end the headers and the stream, and the one header is `:status: 200`.
                Reaction::Respond => frame(headers, 5, stream, &[0x88]),
                Reaction::Reset(code) => frame(reset, 0, stream, &[0, 0, 0, code]),
                Reaction::GoAwayBefore => frame(go_away, 0, [0; 4], &[0; 8]),
                Reaction::GoAwayAfter(code) => {
                    let payload = [stream, [0, 0, 0, code]].concat();
                    socket
                        .write_all(&frame(go_away, 0, [0; 4], &payload))
                        .await?;
                    return socket.shutdown().await;
                }
                Reaction::Close => return Ok(()),
            };
            socket.write_all(&reply).await?;
        }
    }
}

fn frame(kind: u8, flags: u8, stream: [u8; 4], payload: &[u8]) -> Vec<u8> {
    [
        &[0, 0, payload.len() as u8, kind, flags][..],
        &stream,
        payload,
    ]
    .concat()
}

async fn post(client: &Client, body: &str) -> kube::Result<String> {
    let request = http::Request::post("/api/v1/nodes").body(body.into());
    soon(client.request_text(request.unwrap())).await
}

#[tokio::test]
async fn a_request_that_the_server_turns_away_is_sent_again_on_a_new_connection() {
    let script = [Reaction::GoAwayBefore, Reaction::Reset(REFUSED_STREAM)];
    let (server, client) = Scripted::start(&script).await;
    post(&client, "a").await.unwrap();
    assert_eq!(
        *server.received.lock(),
        [0, 1, 2].map(|it| (it, "a".into()))
    );
}

#[tokio::test]
async fn a_request_that_may_have_been_processed_is_never_sent_again() {
    for reaction in [
        Reaction::GoAwayAfter(NO_ERROR),
        Reaction::GoAwayAfter(INTERNAL_ERROR),
        Reaction::Reset(INTERNAL_ERROR),
        Reaction::Close,
    ] {
        let (server, client) = Scripted::start(&[Reaction::Respond, reaction]).await;
        post(&client, "a").await.unwrap();
        post(&client, "b").await.unwrap_err();
        post(&client, "c").await.unwrap();
        let bodies = Vec::from_iter(server.received.lock().drain(..).map(|(_, body)| body));
        assert_eq!(bodies, ["a", "b", "c"], "{reaction:?}");
    }
}

#[tokio::test]
async fn a_server_that_turns_everything_away_is_given_up() {
    let (server, client) = Scripted::start(&[Reaction::Reset(REFUSED_STREAM); 21]).await;
    let error = post(&client, "a").await.unwrap_err().to_string();
    let sends = server.received.lock().len();
    assert!((2..=20).contains(&sends), "{sends}");
    assert!(
        error.contains(&format!("turned away {sends} times")),
        "{error}"
    );
}

/// The connection's task runs on a runtime that stands still while the request is queued, and then
/// ends.
#[tokio::test]
async fn a_request_that_is_queued_on_a_connection_whose_runtime_ends_gets_another() {
    let (server, client) = Scripted::start(&[]).await;
    let first = client.clone();
    let other_runtime = tokio::task::spawn_blocking(move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build().unwrap();
        runtime.block_on(post(&first, "a")).unwrap();
        runtime
    });
    let other_runtime = other_runtime.await.unwrap();

    let mut queued = std::pin::pin!(post(&client, "b"));
    for _ in 0..10 {
        assert!(futures::poll!(&mut queued).is_pending());
        tokio::task::yield_now().await;
    }
    other_runtime.shutdown_background();
    queued.await.unwrap();
    assert_eq!(*server.received.lock(), [(0, "a".into()), (1, "b".into())]);
}

#[tokio::test]
async fn no_pass_fails_on_a_server_that_sends_goaway_at_random() {
    let plane = ControlPlane::start(&["--goaway-chance=0.02"])
        .await
        .unwrap();
    let world = World::on(&plane).await;
    let names = || (0..300).map(|index| format!("item-{index}"));
    world.create_many(names()).await;
    let mut config = config_on(&plane, world).await;
    let relay = relay_for(&mut config).await;
    let controller = Controller::<Foo>::new("operator", client_for(&config))
        .namespaces([world.namespace()])
        .owns::<ConfigMap>();
    world.start(controller, filtered().layer(RetryLayer::new()), mirror);
    for name in names() {
        world.served(&name).await;
    }
    assert!(world.all_runs().iter().all(|run| run.attempt == 0));
    assert_eq!(warned("failed"), [""; 0]);
    // The chance that none of 600 writes draws a GOAWAY is about one in 200,000.
    assert!(relay.accepted() > 1);
    // One connection takes requests, and each of the two watches may keep an older one open.
    until("old connections to close", || relay.open() <= 3).await;

    // In a burst, a GOAWAY turns away many requests at once, and some of them again and again.
    let client = client_for(&config);
    let watches = futures::future::join_all((0..500).map(|_| open_watch(&client))).await;
    drop((client, watches));
    until("their connections to close", || relay.open() <= 3).await;
}
