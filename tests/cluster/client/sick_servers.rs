//! An operator on an API server that loses etcd, while another server of the cluster keeps it.

use super::*;

/// A cluster with two API servers behind a load balancer, and an operator on the second server.
struct Rig {
    world: &'static World,
    running: Running,
    balancer: Relay,
    /// The second server's way to etcd.
    etcd: Relay,
    healthy: http::Uri,
    sick: http::Uri,
    _plane: ControlPlane,
}

impl Rig {
    async fn new(flags: &str) -> Self {
        let plane = ControlPlane::start(&[]).await.unwrap();
        let world = World::on(&plane).await;
        let etcd = Relay::to_url(&plane.etcd_url().parse().unwrap()).await;
        let mut config = plane.add_api_server(&etcd.url).await.unwrap();
        config.default_namespace = world.namespace().into();
        let sick = config.cluster_url.clone();
        let balancer = relay_for(&mut config).await;
        let controller = Controller::<Foo>::new("operator", client_for(&config))
            .namespaces([world.namespace()])
            .owns::<ConfigMap>();
        let stack = filtered().layer(RetryLayer::new());
        let running = launch(controller.build(stack, mirror), flags);
        world.create("a").await;
        world.served("a").await;
        Self {
            world,
            running,
            balancer,
            etcd,
            healthy: plane.config().await.unwrap().cluster_url,
            sick,
            _plane: plane,
        }
    }

    /// Edits the primary through the healthy server, and waits until the edit is served.
    async fn serve_an_edit(&self) {
        let began = std::time::Instant::now();
        self.world.edit("a", "second").await;
        until_logged("closing a connection to the API server").await;
        self.world.shows("a", "second").await;
        println!("the edit was served after {:?}", began.elapsed());
        self.running.until_ready().await;
    }
}

#[tokio::test]
#[ignore = "needs a minute"]
async fn an_edit_is_served_although_the_next_connection_reaches_the_sick_server_again() {
    let rig = Rig::new("").await;
    rig.balancer.route([&rig.sick, &rig.healthy]);
    rig.etcd.silence_for_good();
    rig.serve_an_edit().await;
    assert_eq!(rig.balancer.accepted(), 3);
}

#[tokio::test]
#[ignore = "needs a minute"]
async fn a_leader_serves_an_edit_after_its_server_has_lost_etcd() {
    let rig = Rig::new("--leader-elect").await;
    rig.balancer.route([&rig.healthy]);
    rig.etcd.cut(true);
    rig.serve_an_edit().await;
}

#[tokio::test]
#[ignore = "needs a minute"]
async fn readiness_fails_for_as_long_as_no_healthy_server_can_be_reached() {
    let rig = Rig::new("").await;
    rig.etcd.cut(true);
    rig.running.until_health("cannot reach etcd").await;
    let before = rig.balancer.accepted();
    until("more connections", || {
        assert!(!rig.running.operator.health().is_ready());
        rig.balancer.accepted() > before + 3
    })
    .await;
    rig.balancer.route([&rig.healthy]);
    rig.serve_an_edit().await;
}
