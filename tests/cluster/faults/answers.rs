//! Bad answers from a server that is up.

use http_body_util::{BodyExt, Full};
use kube::client::Body;
use lapstrake::Recourse;
use tokio::time::Instant;

use crate::support::*;

/// A client that answers with what `tamper` gives, if anything, and else asks the world's.
fn tampered(
    world: &World,
    tamper: impl Fn(&http::Request<Body>) -> Option<http::Response<String>> + Send + 'static,
) -> kube::Client {
    let client = world.client();
    let service = tower::service_fn(move |request| {
        let (made_up, client) = (tamper(&request), client.clone());
        async move {
            Ok::<_, kube::Error>(match made_up {
                Some(answer) => answer.map(|text| {
                    Full::from(text)
                        .map_err(|never| match never {})
                        .boxed_unsync()
                }),
                None => client.send(request).await?.map(BodyExt::boxed_unsync),
            })
        }
    });
    kube::Client::new(service, world.namespace())
}

fn answer(code: u16, text: &str) -> http::Response<String> {
    http::Response::builder()
        .status(code)
        .body(text.into())
        .unwrap()
}

#[tokio::test]
async fn a_list_that_fails_between_pages_shows_no_half_and_a_truncated_event_loses_nothing() {
    let (world, script) = (
        World::new().await,
        leak(Mutex::new(Vec::<(&str, http::Response<String>)>::new())),
    );
    world
        .create_many((0..505).map(|index| format!("item-{index:03}")))
        .await;
    let client = tampered(world, |request| {
        let mut script = script.lock();
        script
            .pop_if(|(part, _)| request.uri().to_string().contains(*part))
            .map(|(_, answer)| answer)
    });
    let expired = r#"{"kind": "Status", "code": 410, "reason": "Expired", "message": "the continue token is too old"}"#;
    let faults = || {
        let pages = [
            answer(410, expired),
            answer(500, "broken"),
            answer(200, r#"{"metadata": {}, "items": [{"meta"#),
        ];
        [(
            "watch=true",
            answer(200, r#"{"type": "MODIFIED", "object": {"metadata": {"na"#),
        )]
        .into_iter()
        .chain(pages.map(|page| ("continue=", page)))
    };
    script.lock().extend(faults());
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    world.start(controller, ServiceBuilder::new(), async |_, cx: Context| {
        assert!(cx.list::<Foo>().snapshots().await?.len() >= 505);
        Result::<_>::Ok(Action::Done)
    });
    world.until_runs("item-504", 1).await;
    world.edit("item-504", "second").await;
    world.until_runs("item-504", 2).await;
    world.settle().await;
    assert_eq!(
        (
            world.all_runs().len(),
            script.lock().len(),
            warned("panicked").len()
        ),
        (506, 0, 0)
    );
    // The first page once, because a second page that is cut short or fails is asked for again. Then
    // all in one piece once the token had expired, and both pages after the event.
    let is_paged = |request: &lapstrake::testkit::Exchange| {
        (request.verb == "list").then(|| request.query.contains("limit="))
    };
    assert_eq!(
        world
            .traffic()
            .requests()
            .iter()
            .filter_map(is_paged)
            .collect::<Vec<_>>(),
        [true, false, true, true]
    );
}

#[tokio::test]
async fn a_watch_that_the_server_keeps_closing_with_no_event_is_reported_and_replaced_by_lists() {
    let world = World::new().await;
    let client = tampered(world, |request| {
        request
            .uri()
            .to_string()
            .contains("watch=true")
            .then(|| answer(200, ""))
    });
    world.start(
        Controller::<Foo>::new("operator", client).namespaces([world.namespace()]),
        ServiceBuilder::new(),
        mirror,
    );
    until_logged("keeps closing the watch").await;
    world.create("a").await;
    world.served("a").await;
}

#[tokio::test]
async fn a_gateway_that_says_404_to_everything_does_not_pass_for_an_uninstalled_kind() {
    let (world, is_lost) = (World::new().await, leak(AtomicBool::new(false)));
    let client = tampered(world, |_| {
        is_lost.load(SeqCst).then(|| answer(404, "no route"))
    });
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    let running = world.start(
        controller.watches(Source::<ConfigMap>::new().optional()),
        filtered(),
        mirror,
    );
    world.create("a").await;
    world.served("a").await;
    world.settle().await;
    is_lost.store(true, SeqCst);
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "configmaps")
        .await
        .unwrap();
    running.until_health("ConfigMap in namespace").await;
    assert!(
        world
            .mark_primaries()
            .await
            .get::<ConfigMap>("a")
            .await
            .unwrap()
            .is_some()
    );
}

#[tokio::test]
async fn one_failure_at_start_up_does_not_make_a_slow_list_fatal() {
    let world = World::new().await;
    let _failed = world
        .traffic()
        .fail(500, |request| request.is("list", "foos"))
        .times(1);
    let slow = world
        .traffic()
        .hold_responses(|request| request.is("list", "foos"));
    let running = launch(
        world.controller().build(filtered(), mirror),
        "--startup-limit 1ms",
    );
    slow.reached().await.unwrap();
    slow.release();
    running.until_ready().await;
}

#[tokio::test]
async fn retry_after_is_obeyed_by_watches_and_by_retries_and_a_busy_server_is_not_listed_again() {
    let (world, times) = (
        World::new().await,
        leak(Mutex::new(
            std::collections::BTreeMap::<_, Vec<Instant>>::new(),
        )),
    );
    let client = tampered(world, |request| {
        let (uri, mut times) = (request.uri().to_string(), times.lock());
        let sort = [("watch=true", "watch"), ("/status", "write")]
            .into_iter()
            .find(|(part, _)| uri.contains(part) && uri.contains("foos"))?;
        let times = times.entry(sort.1).or_default();
        times.push(Instant::now());
        // As the server's own flow control answers: in plain text.
        (times.len() == 1).then(|| {
            http::Response::builder()
                .status(429)
                .header("retry-after", "2")
                .body("Too many requests".into())
                .unwrap()
        })
    });
    world.create("a").await;
    let controller = Controller::<Foo>::new("operator", client)
        .namespaces([world.namespace()])
        .owns::<ConfigMap>();
    let running = world.start(controller, filtered().layer(RetryLayer::new()), mirror);
    world.served("a").await;
    until("the watch to be tried again", || {
        times.lock()["watch"].len() == 2
    })
    .await;
    running.until_ready().await;
    assert!(
        times
            .lock()
            .values()
            .all(|times| times[1] - times[0] >= 2000 * MS)
    );
    assert_eq!(
        world.requests(|request| request.is("list", "foos")).len(),
        1
    );
}

#[tokio::test]
async fn each_refusal_is_sorted_by_what_can_cure_it_and_a_hopeless_write_is_not_repeated_soon() {
    let world = World::new().await;
    world.post(config_map("theirs", "x")).await;
    let sorted = world.in_pass(world.controller(), ServiceBuilder::new(), async |_, cx| {
        let mut elsewhere = config_map("x", "");
        elsewhere.metadata.namespace = Some("missing".into());
        let mut stale = config_map("theirs", "y");
        stale.metadata.resource_version = Some("1".into());
        let misspelt = typed::<DynamicObject>(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x"}, "dta": {}}),
        );
        let mut errors = vec![
            cx.update(stale).await.unwrap_err(),
            cx.apply(elsewhere).await.unwrap_err(),
            cx.apply(config_map("theirs", "y"))
                .no_force()
                .await
                .unwrap_err(),
            cx.apply_owned(config_map("theirs", "y")).await.unwrap_err(),
            cx.apply(config_map("Not A Name", "")).await.unwrap_err(),
            cx.apply(config_map("x", &"x".repeat(2 << 20)))
                .await
                .unwrap_err(),
            cx.apply(misspelt).await.unwrap_err(),
        ];
        for code in [408, 429, 500, 503, 504, 401, 403, 405, 400, 415] {
            let _failing = world.traffic().fail(code, |request| request.is_write());
            errors.push(cx.create(config_map("x", "")).await.unwrap_err());
        }
        Ok(errors
            .iter()
            .map(lapstrake::Error::recourse)
            .collect::<Vec<_>>())
    });
    let (soon, change, report) = (Recourse::RetrySoon, Recourse::AwaitChange, Recourse::Report);
    let expected = [
        &[soon][..],
        &[change; 3],
        &[report; 3],
        &[soon; 5],
        &[change; 3],
        &[report; 2],
    ]
    .concat();
    assert_eq!(sorted.await, expected);

    let world = World::new().await;
    world.start(
        world.controller(),
        filtered().layer(RetryLayer::new()),
        async |object: Arc<Foo>, cx: Context| match &*object.name_any() {
            "hopeless" if object.spec.value == "first" => cx
                .apply_owned(config_map("Not A Name", ""))
                .await
                .map(|_| Action::Done)
                .map_err(Into::into),
            "flaky" if cx.attempt() < 3 => Err("busy".into()),
            _ => mirror(object, cx).await,
        },
    );
    world.create("hopeless").await;
    world.until_runs("hopeless", 1).await;
    world.create("flaky").await;
    world.served("flaky").await;
    assert_eq!(world.attempts("hopeless"), [0]);
    world.edit("hopeless", "mended").await;
    world.served("hopeless").await;
}

#[tokio::test]
async fn a_watch_that_is_refused_waits_longer_each_time_and_starts_over_after_it_has_worked() {
    let (world, times) = (World::new().await, leak(Mutex::new(Vec::new())));
    let running = world.run(ServiceBuilder::new(), no_handler).await;
    let refuse = |code| {
        world.traffic().fail(code, |request| {
            request.is("list", "configmaps") && {
                times.lock().push(Instant::now());
                true
            }
        })
    };
    for (round, code) in [403, 404].into_iter().enumerate() {
        let refused = refuse(code);
        world
            .traffic()
            .expire_watches(|watch| watch.resource == "configmaps")
            .await
            .unwrap();
        until("four lists", || times.lock().len() == 4).await;
        running.until_health("ConfigMap in namespace").await;
        refused.release();
        running.until_ready().await;
        // Each wait is at least half of 0.4 s, 0.8 s and 1.6 s. Had the second round not started over, 45 s would pass.
        let times = std::mem::take(&mut *times.lock());
        assert!(
            times
                .windows(2)
                .zip([200, 400, 800])
                .all(|(pair, least)| pair[1] - pair[0] >= least * MS),
            "{times:?}"
        );
        if round == 0 {
            tokio::time::sleep(5100 * MS).await;
        }
    }
}

#[tokio::test]
async fn a_change_of_schema_that_alters_objects_with_no_event_brings_a_pass() {
    let (world, kind) = (
        World::new().await,
        leak(Kind::new("schema.example.com/v1", "Shape", "shapes")),
    );
    let mut crd = open_crd("schema.example.com", "Shape", &["v1"]);
    world.apply(&crd).await.unwrap();
    world
        .apply(&json!({"apiVersion": kind.api_version(), "kind": "Shape", "metadata": {"name": "a"}, "spec": {}}))
        .await
        .unwrap();
    let controller = world
        .controller_of::<Foo>()
        .refers_to(Source::untyped(kind.clone()), |object| [object.name_any()]);
    let running = world.start(
        controller,
        filtered().layer(RetryLayer::new()),
        async |object: Arc<Foo>, cx: Context| {
            let shape = cx
                .get::<DynamicObject>("a")
                .of_kind(kind)
                .await?
                .ok_or("no shape")?;
            show(&object, &cx, shape.data["spec"].to_string()).await
        },
    );
    world.create("a").await;
    world.shows("a", "{}").await;
    let sides =
        json!({"type": "object", "properties": {"sides": {"type": "integer", "default": 4}}});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": {"spec": sides}});
    world.apply(&crd).await.unwrap();
    world.shows("a", r#"{"sides":4}"#).await;
    running.until_ready().await;
}

#[tokio::test]
async fn versions_that_are_not_numbers_cost_passes_and_lose_nothing() {
    let world = World::new().await;
    let client = world.client();
    // Every version gets a letter on its way to the operator, and loses it on the way back.
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let client = client.clone();
        async move {
            let (mut parts, body) = request.into_parts();
            parts.uri = parts
                .uri
                .to_string()
                .replace("resourceVersion=v~", "resourceVersion=")
                .replace("resourceVersion=v%7E", "resourceVersion=")
                .parse()?;
            let body = String::from_utf8(body.collect_bytes().await?.into())?.replace("v~", "");
            let (parts, body) = client
                .send(http::Request::from_parts(parts, body.into_bytes().into()))
                .await?
                .into_parts();
            let reader = tokio_util::io::StreamReader::new(futures::TryStreamExt::map_err(
                body.into_data_stream(),
                std::io::Error::other,
            ));
            let lines =
                tokio_util::codec::FramedRead::new(reader, tokio_util::codec::LinesCodec::new());
            let marked = |line: String| {
                http_body::Frame::data(bytes::Bytes::from(
                    line.replace(r#""resourceVersion":""#, r#""resourceVersion":"v~"#) + "\n",
                ))
            };
            Result::<_>::Ok(http::Response::from_parts(
                parts,
                http_body_util::StreamBody::new(futures::TryStreamExt::map_ok(lines, marked)),
            ))
        }
    });
    let controller = Controller::<Foo>::new("operator", kube::Client::new(service, "default"))
        .namespaces([world.namespace()]);
    let running = world.start(
        controller.owns::<ConfigMap>(),
        filtered().layer(RetryLayer::new()),
        async |object: Arc<Foo>, cx: Context| {
            assert!(object.resource_version().unwrap().starts_with("v~"));
            mirror(object, cx).await
        },
    );
    world.create("a").await;
    world.until_runs("a", 2).await;
    for value in ["second", "third"] {
        world.edit("a", value).await;
        world.served("a").await;
        world
            .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
            .await;
        world
            .wait_for("a", |child| value_of(child) == value)
            .await
            .unwrap();
    }
    world.assert_settled(&running.operator).await.unwrap();
    assert_eq!(warned("failed"), [""; 0]);
}

#[tokio::test]
async fn a_panic_on_a_watch_s_task_shows_in_readiness_and_the_watch_starts_again() {
    let (world, kind) = (
        World::new().await,
        Kind::new("panic.example.com/v1", "Late", "lates"),
    );
    let (armed, asked) = (leak(AtomicBool::new(false)), leak(AtomicUsize::new(0)));
    let source = Source::untyped(kind).recheck(move |_| {
        assert!(!armed.swap(false, SeqCst), "a bad schedule");
        asked.fetch_add(1, SeqCst);
        50 * MS
    });
    let running = world.start(world.controller().watches(source), filtered(), mirror);
    running.until_ready().await;
    armed.store(true, SeqCst);
    running.until_health("a bad schedule").await;
    let before = asked.load(SeqCst);
    running.until_ready().await;
    until("the watch to look again", || asked.load(SeqCst) > before).await;
}
