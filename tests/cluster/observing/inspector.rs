//! The inspector's JSON, and its page in a browser.

use lapstrake::layers::{retry::Backoff, workflow::ready::rolled_out};

use super::*;

const MARKUP: &str = "<img src=x onerror=document.title='ran'> & </script>";

/// An operator with a primary in each state, and its inspector's URL.
pub(super) async fn troubled(world: &'static World) -> (Running, String) {
    let mut flow = WorkflowLayer::<Foo>::new();
    let creds = flow
        .apply("creds", (), |object, ()| secret(&object.name_any()))
        .node();
    let settings = flow
        .apply("settings", (), |object, ()| {
            config_map(&object.name_any(), "private contents")
        })
        .node();
    let db = flow.apply("db", creds, |object, _| {
        typed::<Deployment>(workload("Deployment", &object.name_any()))
    });
    let db = db.ready_when(rolled_out).node();
    flow.step("<b>web</b>", (db, settings), async |_, _, _| Ok(()));
    let stack = filtered()
        .layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR)))
        .layer(StatusLayer::new())
        .layer(flow);
    let handler = async |object: Arc<Foo>, _| {
        if object.name_any() == "failing" {
            Err(MARKUP)
        } else {
            Ok(Action::Done)
        }
    };
    let running = launch(
        world.build(world.controller_of(), stack, handler),
        "--inspector :0",
    );
    running.until_ready().await;
    for (name, text) in [
        ("fine", "Waiting"),
        ("stuck", "Waiting"),
        ("failing", "Failed"),
    ] {
        world.create(name).await;
        world.says(name, text).await;
    }
    world.mark_ready::<Deployment>("fine").await.unwrap();
    world.ready("fine").await;
    world.apply(&json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "metadata": {"name": "odd"}, "spec": {"count": -12345}})).await.unwrap();
    world.settle().await;
    let url = running.inspector().await;
    (running, url)
}

async fn get_json(url: String) -> Value {
    let (code, text) = http_get(&url).await;
    assert_discreet(&text);
    assert!(
        code == 200 && !text.contains("private contents") && !text.contains("-12345"),
        "{text}"
    );
    serde_json::from_str(&text).unwrap()
}

#[tokio::test]
async fn the_inspector_says_what_fails_and_waits_and_why_and_keeps_a_bounded_history() {
    let world = World::new().await;
    let (_running, url) = troubled(world).await;
    assert!(url.starts_with("http://127.0.0.1:"));
    let controller = get_json(format!("{url}api/overview")).await["controllers"][0].take();
    assert_eq!(
        controller["stack"],
        json!([
            "ReadAfterWriteLayer",
            "OwnEventsLayer",
            "RetryLayer",
            "StatusLayer",
            "WorkflowLayer"
        ])
    );
    assert_eq!(
        (
            controller["sources"].as_array().unwrap().len(),
            &controller["sources"][0]["state"]
        ),
        (4, &json!("healthy"))
    );
    let rows = controller["objects"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["name"] != "marker");
    let rows: Vec<_> = rows
        .map(|row| json!([row["name"], row["state"], row["why"]]))
        .collect();
    let expected = json!([
        [
            "odd",
            "undecodable",
            "it does not fit its Rust type; the log says where"
        ],
        ["failing", "failing", MARKUP],
        [
            "stuck",
            "waiting",
            "db: its controller has not seen generation 1"
        ],
        ["fine", "settled", null],
    ]);
    assert_eq!(json!(rows), expected);

    let object = |name| {
        get_json(format!(
            "{url}api/object?controller=operator&namespace={}&name={name}",
            world.namespace()
        ))
    };
    let (failing, stuck) = (object("failing").await, object("stuck").await);
    assert_eq!(
        (&failing["next"]["why"], &stuck["next"]["why"]),
        (&json!("a retry"), &json!("the maximum interval"))
    );
    let (passes, graph) = (&stuck["history"]["passes"], &stuck["history"]["graph"]);
    assert_eq!(
        (
            passes.as_array().unwrap().len(),
            passes[0]["writes"].as_array().unwrap().len()
        ),
        (1, 4)
    );
    assert!(
        passes[0]["triggers"][0]
            .as_str()
            .unwrap()
            .contains("/stuck changed")
            && stuck["history"]["echoes"] != 0
    );
    assert_eq!(
        graph[3],
        json!({"name": "<b>web</b>", "outcome": "blocked", "detail": "by db", "after": [1, 2]})
    );
    for round in 0..12 {
        world.edit("fine", &round.to_string()).await;
        world.ready("fine").await;
    }
    assert_eq!(
        object("fine").await["history"]["passes"]
            .as_array()
            .unwrap()
            .len(),
        10
    );
    object("odd").await;

    assert_eq!(
        http_get(&format!("{url}api/object?controller=operator&name=none"))
            .await
            .0,
        404
    );
    assert_eq!(
        http_client()
            .post(format!("{url}api/overview"))
            .send()
            .await
            .unwrap()
            .status(),
        405
    );
    assert_eq!(
        http_client()
            .get(&url)
            .header("host", "rebound.example.com")
            .send()
            .await
            .unwrap()
            .status(),
        403
    );
    let page = http_client().get(&url).send().await.unwrap();
    assert!(
        page.headers()["content-security-policy"]
            .to_str()
            .unwrap()
            .starts_with("default-src 'none'")
    );
}

#[tokio::test]
async fn the_inspector_is_off_unless_asked_for_and_lists_a_page_of_many_objects() {
    let world = World::new().await;
    let running = world.run(ServiceBuilder::new(), no_handler).await;
    assert_eq!(running.operator.inspector_address(), None);
    assert_eq!(
        flags("--inspector").inspector,
        "127.0.0.1:8082".parse().ok()
    );
    running.stop().await;

    world
        .create_many((0..150).map(|index| format!("item-{index}")))
        .await;
    let running = launch(
        world.build(world.controller(), ServiceBuilder::new(), no_handler),
        "--inspector :0",
    );
    running.until_ready().await;
    for (search, found, listed) in [("", 151, 100), ("item-14", 11, 11)] {
        let controller = get_json(format!(
            "{}api/overview?search={search}",
            running.inspector().await
        ))
        .await["controllers"][0]
            .take();
        assert_eq!(
            (
                &controller["found"],
                controller["objects"].as_array().unwrap().len()
            ),
            (&json!(found), listed)
        );
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_browser_finds_why_a_stuck_object_waits_and_markup_stays_text() {
    let (_running, url) = troubled(World::new().await).await;
    let overview = browse(&url).await;
    assert!(
        overview.contains("&lt;img src=x") && !overview.contains("<img"),
        "{overview}"
    );
    let mut links = overview
        .split("href=\"")
        .map(|rest| rest.split('"').next().unwrap().replace("&amp;", "&"));
    let page = browse(&format!(
        "{url}{}",
        links.find(|link| link.ends_with("name=stuck")).unwrap()
    ))
    .await;
    for part in [
        r#"class="why warn">db: its controller has not seen generation 1<"#,
        r#"<g class="warn waiting">"#,
        "&lt;b&gt;web",
        "apply Secret",
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
}
