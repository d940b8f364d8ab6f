//! The inspector's page in a browser, as somebody uses it during an incident.

use lapstrake::layers::retry::Backoff;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{inspector::troubled, *};
use crate::{
    election::LONG,
    examples::{example, signal},
};

const NOTICE_IS_IN_VIEW: &str =
    "scrollY > 0 && document.getElementById('trouble').getBoundingClientRect().top >= 0";
const LOOKS_STALE: &str = "getComputedStyle(document.querySelector('main')).opacity < 1";
const ROWS: &str = "document.querySelectorAll('td.name').length";

fn page_of(url: &str, world: &World, name: &str) -> String {
    let namespace = world.namespace();
    format!("{url}#controller=operator&namespace={namespace}&name={name}")
}

/// Starts an operator that does nothing, and returns its inspector's URL too.
async fn idle(world: &'static World, flags: &str) -> (Running, String) {
    let pipeline = world.build(world.controller(), ServiceBuilder::new(), no_handler);
    let running = launch(pipeline, &format!("--inspector :0 {flags}"));
    running.until_ready().await;
    let url = running.inspector().await;
    (running, url)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_deleted_object_and_a_stopped_operator_do_not_look_live() {
    let world = World::new().await;
    let (running, url) = troubled(world).await;
    let browser = Browser::open(&page_of(&url, world, "stuck")).await;
    assert_eq!(browser.run(LOOKS_STALE).await, false);
    browser.run("scrollTo(0, 10000)").await;
    world.delete::<Foo>("stuck").await;
    browser.until_text("#trouble", "stuck was deleted").await;
    assert_eq!(browser.run(NOTICE_IS_IN_VIEW).await, true);
    assert_eq!(browser.run(LOOKS_STALE).await, true);

    browser.follow("operator").await;
    browser.follow("/fine").await;
    browser.until_text("h1", "/fine").await;
    browser.until("trouble.hidden").await;
    browser.run("history.go(-2)").await;
    browser.until_text("#trouble", "stuck was deleted").await;
    assert_eq!(browser.run("main.innerText").await, "");

    browser.run("history.go(2)").await;
    browser.until_text("h1", "/fine").await;
    browser.run("scrollTo(0, 10000)").await;
    running.stop().await;
    browser.until_text("#trouble", "Out of date").await;
    assert_eq!(browser.run(NOTICE_IS_IN_VIEW).await, true);
    assert_eq!(browser.run(LOOKS_STALE).await, true);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_suspended_operator_gets_a_notice_with_the_age_of_the_data() {
    let world = World::new().await;
    let crds = example("webpage").arg("crds").output().await.unwrap();
    let crds = String::from_utf8(crds.stdout).unwrap();
    world.apply_yaml(&crds).await.unwrap();
    let mut command = example("webpage");
    command.args(["run", "--inspector=:0", "--namespace", world.namespace()]);
    let plane = ControlPlane::shared().await.unwrap();
    let mut operator = command
        .env("KUBECONFIG", plane.kubeconfig())
        .spawn()
        .unwrap();
    let mut log = BufReader::new(operator.stderr.take().unwrap()).lines();
    let url = loop {
        let line = log.next_line().await.unwrap().unwrap();
        if let Some((_, address)) = line.split_once("inspector is listening address=") {
            break format!("http://{address}/");
        }
    };
    let browser = Browser::open(&url).await;

    signal(&operator, "STOP").await;
    browser.until_text("#trouble", "does not answer").await;
    browser.until_text("#trouble", " s old").await;
    signal(&operator, "CONT").await;
    let is_live = format!("trouble.hidden && !({LOOKS_STALE})");
    browser.until(&is_live).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_object_s_page_says_when_the_operator_is_cut_off_or_stands_by() {
    let world = World::new().await;
    world.create("a").await;
    let (leader, url) = idle(world, LONG).await;
    until("a leader", || leader.leads()).await;
    let browser = Browser::open(&page_of(&url, world, "a")).await;
    browser.until("trouble.hidden").await;

    let outage = world.traffic().fail(503, |_| true);
    world.traffic().expire_watches(|_| true).await.unwrap();
    browser.until_text("#trouble", "may be old").await;
    browser.until_text("#trouble", "out of contact").await;
    drop(outage);
    browser.until("trouble.hidden").await;

    let (_standby, url) = idle(world, LONG).await;
    let url = json!({"url": page_of(&url, world, "a")});
    browser.call("Page.navigate", url).await;
    browser.until_text("#trouble", "is a standby").await;
    browser.until_text("#why", "is a standby").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_update_keeps_the_selection_the_focus_the_scroll_position_and_a_click() {
    let world = World::new().await;
    let (_running, url) = troubled(world).await;
    let browser = Browser::open(&page_of(&url, world, "stuck")).await;
    browser.resize(400, 700).await;
    let prepare = "getSelection().selectAllChildren(document.querySelector('h1'));
        document.querySelector('.scroll').scrollLeft = 90; getSelection().toString()";
    let selected = browser.run(prepare).await;
    assert!(selected.as_str().unwrap().contains("/stuck"));
    world.mark_ready::<Deployment>("stuck").await.unwrap();
    browser.until_text("h1", "settled").await;
    browser
        .until("getSelection().toString().includes('/stuck')")
        .await;
    let scrolled = "document.querySelector('.scroll').scrollLeft";
    assert_eq!(browser.run(scrolled).await, 90);

    browser.resize(1200, 900).await;
    browser.follow("operator").await;
    let link = "[...document.links].find((a) => a.textContent.endsWith('/stuck'))";
    browser.until(&format!("({link}.focus(), true)")).await;
    // This moves the row up the list, past others.
    world
        .set_finalizers::<Foo>("stuck", &["a.example.com/b"])
        .await;
    world.delete::<Foo>("stuck").await;
    browser.until_text("main", "a.example.com/b").await;
    let has_focus = format!("document.activeElement === {link}");
    assert_eq!(browser.run(&has_focus).await, true);

    let click = async |kind: &str| {
        let corner = format!("{link}.getClientRects()[0].toJSON()");
        let corner = browser.run(&corner).await;
        let [x, y] = ["x", "y"].map(|axis| corner[axis].as_f64().unwrap() + 5.0);
        let event = json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1});
        browser.call("Input.dispatchMouseEvent", event).await;
    };
    click("mousePressed").await;
    world
        .set_finalizers::<Foo>("fine", &["a.example.com/c"])
        .await;
    world.delete::<Foo>("fine").await;
    browser.until_text("main", "a.example.com/c").await;
    click("mouseReleased").await;
    browser
        .until_text("#why", "finalizers hold it: a.example.com/b")
        .await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn hundreds_of_objects_can_be_searched_paged_and_filtered_and_the_address_keeps_it() {
    let world = World::new().await;
    let names = (0..230).map(|index| format!("item-{index:03}"));
    world.create_many(names).await;
    world
        .set_finalizers::<Foo>("item-200", &["a.example.com/b"])
        .await;
    world.delete::<Foo>("item-200").await;
    let (_running, url) = idle(world, "").await;
    world.settle().await;
    let browser = Browser::open(&url).await;
    for listed in ["101 to 200 of 231", "201 to 231 of 231"] {
        browser.follow("Next").await;
        browser.until_text(".pager", listed).await;
    }
    browser.until_text("main", "item-229").await;
    browser.follow("waiting").await;
    browser.until(&format!("{ROWS} === 1")).await;
    browser.until_text("td.name", "item-200").await;
    browser.follow("primaries").await;
    browser.until(&format!("{ROWS} === 100")).await;

    browser.run("search.focus()").await;
    browser
        .call("Input.insertText", json!({"text": "ITEM-1"}))
        .await;
    browser.until_text("td.name", "item-100").await;
    browser.run("scrollTo(0, 1500)").await;
    browser.follow("/item-150").await;
    browser.until_text("h1", "item-150").await;
    let is_as_left = "scrollY === 1500 && search.value === 'ITEM-1' \
        && location.hash.includes('ITEM-1') && main.innerText.includes('item-199')";
    browser.run("history.back()").await;
    browser.until(is_as_left).await;
    browser.run("window.isOld = true").await;
    browser.call("Page.reload", json!({})).await;
    browser
        .until(&format!("!window.isOld && {is_as_left}"))
        .await;
}

async fn pause(req: Request<Foo>, next: Next<Foo>) -> Result<Action> {
    if req.object().annotations().contains_key("paused") {
        return Ok(Action::Skipped);
    }
    next.run(req).await
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn retries_a_pause_and_leaving_the_selector_are_named_and_fit_a_narrow_window() {
    let world = World::new().await;
    let stack = filtered()
        .layer(RetryLayer::new().policy(Backoff::new(50 * MS, HOUR)))
        .layer(from_fn(pause));
    let pipeline = world.build(world.controller(), stack, failing);
    let running = launch(pipeline, "--inspector :0 --selector !out");
    let name = "n".repeat(253);
    world.create(&name).await;
    let browser = Browser::open(&running.inspector().await).await;
    browser.resize(400, 700).await;
    let fits = "document.documentElement.scrollWidth <= innerWidth";
    browser.until_text("main", "out of order").await;
    assert_eq!(browser.run(fits).await, true);

    browser.follow(&name).await;
    let cells = "[...document.querySelectorAll('td')].map((it) => it.innerText)";
    browser.until(&format!("{cells}.includes('retry')")).await;
    let has_date = format!("{cells}.some((it) => /^\\w+ \\d+, 2\\d\\d\\d/.test(it))");
    assert_eq!(browser.run(&has_date).await, true);
    assert_eq!(browser.run(fits).await, true);

    world.annotate::<Foo>(&name, "paused", "").await;
    browser.until_text("h1", "skipped").await;
    let why = "inspector_page::pause; before that it failed: out of order";
    browser.until_text("#why", why).await;

    let out = json!({"metadata": {"labels": {"out": ""}}});
    world.patch::<Foo>(&name, out).await;
    let notice = "still exists, but has left the controller's selector";
    browser.until_text("#trouble", notice).await;
    assert_eq!(browser.run(fits).await, true);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_one_failure_among_a_hundred_writes_is_in_view_and_the_others_are_folded() {
    let world = World::new().await;
    let handler = async |_: Arc<Foo>, cx: Context| {
        for index in 0..99 {
            cx.apply(config_map(&format!("map-{index}"), "")).await?;
        }
        cx.apply(config_map("No_Name", "")).await?;
        Result::<_>::Ok(Action::Done)
    };
    let stack = filtered().layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR)));
    let pipeline = world.build(world.controller(), stack, handler);
    let running = launch(pipeline, "--inspector :0");
    world.create("a").await;
    let browser = Browser::open(&running.inspector().await).await;
    browser.follow("/a").await;
    let writes = "tr:last-child td:last-child";
    browser
        .until_text(&format!("{writes} div"), "No_Name failed")
        .await;
    browser
        .until_text(&format!("{writes} summary"), "96 more")
        .await;
    let has_tenth = "main.innerText.includes('/map-10 ')";
    let open = format!("document.querySelector('{writes} details').open");
    assert_eq!(browser.run(&open).await, false);

    browser.run(&format!("{open} = true")).await;
    world.set_finalizers::<Foo>("a", &["a.example.com/b"]).await;
    browser.until_text("main", "a.example.com/b").await;
    assert_eq!(browser.run(&format!("{open} && {has_tenth}")).await, true);
}
