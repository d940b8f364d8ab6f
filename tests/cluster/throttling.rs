//! An API server that refuses requests with 429 Too Many Requests.

use kube::{Client, client::Body};
use lapstrake::testkit::Exchange;

use crate::support::*;

/// Stands in for API Priority and Fairness, so that the test decides when a request ends.
#[derive(Default)]
struct Seats {
    /// The writes that are at the server now.
    taken: AtomicUsize,
    admitted: AtomicUsize,
    refused: AtomicUsize,
}

pub(crate) fn too_many_requests() -> http::Response<Body> {
    let response = http::Response::builder()
        .status(429)
        .header("retry-after", "1");
    let text = "Too many requests, please try again later.\n";
    response.body(text.as_bytes().to_vec().into()).unwrap()
}

impl Seats {
    /// Returns a client whose writes are refused while `count` others are in flight. It always has a
    /// seat for the Lease.
    fn client(&'static self, world: &'static World, count: usize) -> Client {
        let send = move |request: http::Request<Body>| async move {
            if request.method() == "GET" || request.uri().path().contains("/leases") {
                return world.client().send(request).await;
            }
            let take = |taken| (taken < count).then_some(taken + 1);
            if self.taken.fetch_update(SeqCst, SeqCst, take).is_err() {
                self.refused.fetch_add(1, SeqCst);
                return Ok(too_many_requests());
            }
            let response = world.client().send(request).await;
            self.taken.fetch_sub(1, SeqCst);
            self.admitted.fetch_add(1, SeqCst);
            response
        };
        Client::new(tower::service_fn(send), world.namespace())
    }

    fn controller(&'static self, world: &'static World, count: usize) -> Controller<Foo> {
        Controller::new("operator", self.client(world, count)).namespaces([world.namespace()])
    }

    #[track_caller]
    fn assert_few_were_refused(&self) {
        let (admitted, refused) = (self.admitted.load(SeqCst), self.refused.load(SeqCst));
        assert!(
            refused > 0 && refused * 10 < admitted,
            "{refused} for {admitted}"
        );
    }
}

#[tokio::test]
async fn many_primaries_share_three_seats_with_few_refusals() {
    let (world, seats) = (World::new().await, leak(Seats::default()));
    let names = || (0..200).map(|index| format!("p{index}"));
    world.create_many(names()).await;
    let controller = seats.controller(world, 3).owns::<ConfigMap>();
    world.start(controller, filtered().layer(RetryLayer::new()), mirror);
    for name in names() {
        world.served(&name).await;
    }
    seats.assert_few_were_refused();
}

#[tokio::test]
async fn one_large_set_gets_through_three_seats_with_few_refusals() {
    let (world, seats) = (World::new().await, leak(Seats::default()));
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("set", (), |_, ()| {
        Vec::from_iter((0..400).map(|index| config_map(&format!("c{index}"), "")))
    });
    world.create("a").await;
    world.start(
        seats.controller(world, 3),
        full_stack().layer(flow),
        no_handler,
    );
    world.ready("a").await;
    seats.assert_few_were_refused();
}

#[tokio::test]
async fn a_refusal_by_real_flow_control_is_sent_again_within_the_reconcile() {
    // One seat in all, which each priority level gets by rounding up.
    let flags = [
        "--max-requests-inflight=1",
        "--max-mutating-requests-inflight=1",
    ];
    let plane = ControlPlane::start(&flags).await.unwrap();
    let world = World::on(&plane).await;
    let object = |kind: &str, spec: Value| {
        let api_version = "flowcontrol.apiserver.k8s.io/v1";
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "narrow"}, "spec": spec})
    };
    let limited = json!({
        "nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"},
    });
    let level = object(
        "PriorityLevelConfiguration",
        json!({"type": "Limited", "limited": limited}),
    );
    let rule = json!({
        "subjects": [{"kind": "Group", "group": {"name": "system:serviceaccounts"}}],
        "resourceRules": [{"verbs": ["patch"], "apiGroups": [""], "resources": ["configmaps"], "namespaces": ["*"]}],
    });
    let schema = json!({"priorityLevelConfiguration": {"name": "narrow"}, "matchingPrecedence": 50, "rules": [rule]});
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "operator"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "operator", "namespace": world.namespace()}],
    });
    for object in [level, object("FlowSchema", schema), binding] {
        world.apply(&object).await.unwrap();
    }

    let client = world.client_as("operator").unwrap();
    let controller = Controller::new("operator", client).namespaces([world.namespace()]);
    let pass = world.in_pass(controller, ServiceBuilder::new(), move |_, cx| async move {
        let is_refused = |request: &Exchange| request.code == Some(429) && request.is_write();
        // The server takes a moment to start using the new schema.
        for round in 0..100 {
            let write = |index| cx.apply(config_map(&format!("c{index}"), &round.to_string()));
            futures::future::try_join_all((0..8).map(|index| write(index).into_future())).await?;
            if !world.requests(is_refused).is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    });
    assert!(pass.await, "the server refused nothing");
}

#[tokio::test]
async fn a_write_that_waits_is_not_sent_once_its_reconcile_has_ended() {
    let (world, seats) = (World::new().await, leak(Seats::default()));
    let pass = world.in_pass(
        seats.controller(world, 0),
        ServiceBuilder::new(),
        move |_, cx| async move {
            let write = tokio::spawn(cx.apply(config_map("late", "")).into_future());
            until("a refusal", || seats.refused.load(SeqCst) > 0).await;
            Ok(write)
        },
    );
    let error = pass.await.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PassEnded, "{error}");
}

#[tokio::test]
async fn requests_that_hang_hold_up_neither_other_writes_nor_the_lease() {
    let (world, refusals) = (World::new().await, leak(AtomicUsize::new(1)));
    let send = move |request: http::Request<Body>| async move {
        let refuse = |left: usize| left.checked_sub(1);
        if request.method() == "PATCH" && refusals.fetch_update(SeqCst, SeqCst, refuse).is_ok() {
            return Ok(too_many_requests());
        }
        world.client().send(request).await
    };
    let client = Client::new(tower::service_fn(send), world.namespace());
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    let flags = "--leader-elect";
    launch(
        world.build(controller, ServiceBuilder::new(), mirror),
        flags,
    );
    // The only write in flight is refused, which leaves a limit of one.
    world.create("first").await;
    world.served("first").await;

    let hung = world
        .traffic()
        .hold_requests(|request| request.is_write() && request.name == "sick");
    world.create("sick").await;
    hung.reached().await.unwrap();
    let renewals = || {
        world
            .requests(|request| request.is("update", "leases"))
            .len()
    };
    let before = renewals();
    world.create("healthy").await;
    world.served("healthy").await;
    until("a renewal", || renewals() > before).await;
    assert_eq!(hung.hits(), 1);
}
