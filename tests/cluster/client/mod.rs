//! What `lapstrake::client()` does when connections, credentials and servers fail.

mod authority;
mod checks;
mod connections;
mod credentials;
mod gateway;
mod proxies;
mod requests;
mod resends;
mod sick_servers;

use kube::{Api, Client, Config, client::Body};

use crate::{faults::relay::Relay, support::*};

/// An administrator's configuration for `plane`, with the namespace of `world` as its default.
async fn config_on(plane: &ControlPlane, world: &World) -> Config {
    let mut config = plane.config().await.unwrap();
    config.default_namespace = world.namespace().into();
    config
}

async fn shared_config(world: &World) -> Config {
    config_on(ControlPlane::shared().await.unwrap(), world).await
}

fn client_for(config: &Config) -> Client {
    lapstrake::client_for(config.clone()).unwrap()
}

/// Puts a relay between `config` and its server.
async fn relay_for(config: &mut Config) -> Relay {
    let relay = Relay::to(config).await;
    config.cluster_url = relay.url.parse().unwrap();
    relay
}

fn get(path: &str) -> http::Request<Body> {
    http::Request::get(path).body(Body::empty()).unwrap()
}

fn config_maps_path(client: &Client) -> String {
    format!(
        "/api/v1/namespaces/{}/configmaps",
        client.default_namespace()
    )
}

/// Opens a watch of the ConfigMaps in the client's namespace.
async fn open_watch(client: &Client) -> Body {
    let path = format!("{}?watch=true&resourceVersion=0", config_maps_path(client));
    let response = client.send(get(&path)).await.unwrap();
    assert_eq!(response.status(), 200);
    response.into_body()
}

/// Reads from `watch` until `text` has arrived.
async fn until_watch_shows(watch: &mut Body, text: &str) {
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains(text) {
        let frame = soon(http_body_util::BodyExt::frame(watch)).await;
        seen.extend(frame.unwrap().unwrap().into_data().unwrap());
    }
}

/// Fails the test if `future` hangs.
async fn soon<T>(future: impl Future<Output = T>) -> T {
    let limit = Duration::from_secs(60);
    tokio::time::timeout(limit, future).await.unwrap()
}

/// Moves tokio's clock on by `seconds`, a second at a time, and lets the tasks of this thread
/// exchange messages in between. No client with pings may be talking to another process meanwhile.
async fn hurry(seconds: u32) {
    for _ in 0..seconds {
        tokio::time::pause();
        tokio::time::advance(1000 * MS).await;
        tokio::time::resume();
        for _ in 0..10 {
            tokio::time::sleep(MS).await;
        }
    }
}

/// Moves tokio's clock on until `condition` holds, for at most ten minutes.
async fn hurry_until(what: &str, condition: impl Fn() -> bool) {
    for _ in 0..600 {
        if condition() {
            return;
        }
        hurry(1).await;
    }
    panic!("waited in vain for {what}");
}
