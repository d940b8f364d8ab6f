//! The client works through each kind of proxy, and can upgrade a connection.

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::{authority::Authority, gateway::HTTP1, *};

/// Starts a proxy that leads only to the server of `config`, and makes `config` use it. Returns the
/// number of tunnels so far.
pub(super) async fn proxy_for(config: &mut Config, scheme: &'static str) -> &'static AtomicUsize {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("{scheme}://me:p%40ss@{}", listener.local_addr().unwrap());
    config.proxy_url = Some(url.parse().unwrap());
    let authority = Authority::new();
    let acceptor = tokio_rustls::TlsAcceptor::from(authority.server(HTTP1, None));
    if scheme == "https" {
        config.root_cert.as_mut().unwrap().push(authority.der());
    }
    let port = config.cluster_url.port_u16().unwrap();
    let tunnels = leak(AtomicUsize::new(0));
    tokio::spawn(async move {
        loop {
            let socket = listener.accept().await.unwrap().0;
            tunnels.fetch_add(1, SeqCst);
            if scheme == "https" {
                tokio::spawn(tunnel(acceptor.accept(socket).await.unwrap(), scheme, port));
            } else {
                tokio::spawn(tunnel(socket, scheme, port));
            }
        }
    });
    tunnels
}

async fn tunnel(client: impl AsyncRead + AsyncWrite + Unpin, scheme: &str, port: u16) {
    let mut client = BufReader::new(client);
    if scheme.starts_with("socks5") {
        client.read_exact(&mut [0; 3]).await.unwrap();
        client.write_all(&[5, 0]).await.unwrap();
        let mut request = [0; 8];
        client.read_exact(&mut request).await.unwrap();
        assert_eq!(request, [5, 1, 0, 1, 127, 0, 0, 1]);
        assert_eq!(client.read_u16().await.unwrap(), port);
        client
            .write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
            .await
            .unwrap();
    } else {
        let mut head = String::new();
        while client.read_line(&mut head).await.unwrap() > 2 {}
        assert!(
            head.starts_with(&format!("CONNECT 127.0.0.1:{port} ")),
            "{head}"
        );
        // This is `me:p@ss`.
        assert!(head.contains("Basic bWU6cEBzcw=="), "{head}");
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    }
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
}

#[tokio::test]
async fn each_kind_of_proxy_carries_one_http2_connection() {
    let world = World::new().await;
    for scheme in ["http", "https", "socks5", "socks5h"] {
        let mut config = shared_config(world).await;
        let tunnels = proxy_for(&mut config, scheme).await;
        let client = client_for(&config);
        let _watch = open_watch(&client).await;
        let response = client.send(get("/version")).await.unwrap();
        assert_eq!(response.status(), 200);
        assert_eq!(response.version(), http::Version::HTTP_2);
        assert_eq!(tunnels.load(SeqCst), 1, "{scheme}");
    }
}

#[tokio::test]
async fn a_proxy_of_an_unknown_kind_is_refused_without_quoting_its_password() {
    let mut config = Config::new("https://127.0.0.1:1".parse().unwrap());
    config.proxy_url = "ftp://me:secret@127.0.0.1:1".parse().ok();
    let error = lapstrake::client_for(config).map(drop).unwrap_err();
    assert_says(&error, ErrorKind::Config, &["socks5h"]);
    assert!(!error.to_string().contains("secret"));
}

/// `exec`, `attach` and `portforward` need a kubelet. A watch over a WebSocket is upgraded in the
/// same way, and needs only the API server.
#[tokio::test]
async fn a_connection_is_upgraded_to_a_websocket_with_and_without_a_proxy() {
    let world = World::new().await;
    world.post(config_map("there", "")).await;
    for is_proxied in [false, true] {
        let mut config = shared_config(world).await;
        if is_proxied {
            proxy_for(&mut config, "http").await;
        }
        let client = client_for(&config);
        let request = http::Request::get(format!("{}?watch=true", config_maps_path(&client)))
            .header("connection", "Upgrade")
            .header("upgrade", "websocket")
            .header("origin", "https://127.0.0.1")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", "MDEyMzQ1Njc4OWFiY2RlZg==");
        let response = client
            .send(request.body(Body::empty()).unwrap())
            .await
            .unwrap();
        assert_eq!(response.status(), 101);
        let mut socket = hyper_util::rt::TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        let mut seen = Vec::new();
        while !String::from_utf8_lossy(&seen).contains("there") {
            assert_ne!(soon(socket.read_buf(&mut seen)).await.unwrap(), 0);
        }
    }
}
