//! How lists are asked for and read.

use http::{HeaderValue, Request, Response, header::ACCEPT};
use http_body_util::{BodyExt, StreamBody};
use kube::{client::Body, core::PartialObjectMeta};

use crate::support::*;

fn is_list_of(request: &Request<Body>, resource: &str) -> bool {
    let query = request.uri().query().unwrap_or_default();
    request.uri().path().ends_with(resource) && !query.contains("watch=true")
}

#[tokio::test]
async fn large_objects_are_trimmed_while_the_rest_of_their_page_is_still_on_its_way() {
    let (world, end_of_page) = (World::new().await, Pause::new());
    for number in 0..30 {
        let name = format!("large-{number}");
        world.post(config_map(&name, &"x".repeat(100_000))).await;
    }
    // This client delivers a list in pieces, and holds the last piece back.
    let admin = world.admin();
    let send = move |request: Request<Body>| {
        let admin = admin.clone();
        async move {
            let is_list = is_list_of(&request, "configmaps");
            let (head, body) = admin.send(request).await?.into_parts();
            if !is_list {
                return Ok::<_, kube::Error>(Response::from_parts(head, body.boxed_unsync()));
            }
            let pieces =
                futures::stream::unfold(body.collect_bytes().await?, move |mut rest| async move {
                    let piece = rest.split_to(rest.len().min(16 << 10));
                    if rest.is_empty() {
                        end_of_page.here().await;
                    }
                    (!piece.is_empty()).then(|| (Ok(http_body::Frame::data(piece)), rest))
                });
            Ok(Response::from_parts(
                head,
                StreamBody::new(pieces).boxed_unsync(),
            ))
        }
    };
    let client = Client::new(tower::service_fn(send), world.namespace());
    let trimmed = leak(AtomicUsize::new(0));
    let source = Source::new().transform(|map: &mut ConfigMap| {
        map.data = None;
        trimmed.fetch_add(1, SeqCst);
    });
    let controller = Controller::<Foo>::new("operator", client)
        .namespaces([world.namespace()])
        .watches(source);
    let running = world.start(controller, filtered(), no_handler);

    end_of_page.reached().await;
    let so_far = trimmed.load(SeqCst);
    assert!((27..30).contains(&so_far), "{so_far}");
    assert!(!running.operator.health().is_ready());
    end_of_page.release();
    running.until_ready().await;
    assert_eq!(trimmed.load(SeqCst), 30);
}

#[tokio::test]
async fn a_metadata_watch_works_on_a_server_that_sends_only_whole_objects() {
    let world = World::new().await;
    // This client stands for an aggregated API server that cannot trim objects to their metadata.
    let admin = world.admin();
    let send = move |mut request: Request<Body>| {
        let admin = admin.clone();
        async move {
            let accepted = request.headers()[ACCEPT].to_str().unwrap();
            if !accepted.split(',').any(|offer| offer == "application/json") {
                return Ok(Response::builder().status(406).body(Body::empty()).unwrap());
            }
            let plain = HeaderValue::from_static("application/json");
            request.headers_mut().insert(ACCEPT, plain);
            admin.send(request).await
        }
    };
    let client = Client::new(tower::service_fn(send), world.namespace());
    let controller = Controller::<Foo>::new("operator", client)
        .namespaces([world.namespace()])
        .refers_to(Source::<PartialObjectMeta<ConfigMap>>::new(), |_: &Foo| {
            ["listed", "watched"]
        });
    world.post(config_map("listed", "")).await;
    world.create("a").await;
    world.start(
        controller,
        filtered(),
        |object: Arc<Foo>, cx: Context| async move {
            let found = cx.list::<PartialObjectMeta<ConfigMap>>().related().await?;
            let names: Vec<String> = found.iter().map(|map| map.name_any()).collect();
            show(&object, &cx, names.join(",")).await
        },
    );
    world.shows("a", "listed").await;
    world.post(config_map("watched", "")).await;
    world.shows("a", "listed,watched").await;
}
