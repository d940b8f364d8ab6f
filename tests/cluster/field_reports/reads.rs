//! Reads of objects that a cache does not hold.

use super::*;

/// Returns a workflow that writes a Secret, and so watches only the Secrets that it manages.
fn writing_a_secret() -> Flow {
    let mut flow = Flow::new();
    flow.apply("login", (), |_, ()| secret("login", "generated"));
    flow
}

/// Creates a primary, and checks that a handler which looks for the user's Secret finds it, gets
/// an error or causes a warning. The handler reports `Missed` if its read gives nothing.
async fn assert_not_missed_in_silence(world: &World) {
    world.create("a").await;
    let line = until_says::<Foo>(world, &[]).await;
    let is_silent = warned("Secret").is_empty();
    assert!(!(line.contains("Missed") && is_silent), "{line}");
}

fn report(cx: &Context, is_found: bool) -> Result<Action> {
    let reason = if is_found { "Found" } else { "Missed" };
    cx.set_condition("Ready", is_found, reason, "")?;
    Ok(Action::Done)
}

#[tokio::test]
async fn a_read_node_finds_an_unlabelled_object_of_a_kind_that_another_node_writes() {
    let world = World::new().await;
    world.post(config_map("input", "from the user")).await;
    let mut flow = Flow::new();
    let input = flow
        .read("input", (), Source::<ConfigMap>::new(), |_| "input")
        .node();
    flow.apply("output", input, |_, input| {
        config_map("output", value_of(&input))
    });
    run(world, flow);
    world.create("a").await;

    until_ready(world).await;
    assert_eq!(value_of(&world.get("output").await), "from the user");
}

#[tokio::test]
async fn a_get_does_not_silently_miss_an_object_outside_the_selector_of_a_watch() {
    let world = World::new().await;
    world.post(secret("single-sign-on", "theirs")).await;
    let labelled = Source::<Secret>::new().labels("part-of=operator");
    let controller = world.controller_of().watches(labelled.by_label("primary"));
    let mut flow = Flow::new();
    flow.apply("settings", (), |_, ()| config_map("settings", ""));
    let handler = |_, cx: Context| async move {
        let found = cx.get::<Secret>("single-sign-on").await?;
        report(&cx, found.is_some())
    };
    start(world, controller, flow.without_ready_condition(), handler);

    assert_not_missed_in_silence(world).await;
}

#[tokio::test]
async fn a_list_does_not_silently_miss_the_objects_that_no_node_wrote() {
    let world = World::new().await;
    world.post(secret("authority", "theirs")).await;
    let handler = |_, cx: Context| async move {
        let all = cx.list::<Secret>().await?;
        report(&cx, all.iter().any(|one| one.name_any() == "authority"))
    };
    let flow = writing_a_secret().without_ready_condition();
    start(world, world.controller_of(), flow, handler);

    assert_not_missed_in_silence(world).await;
}

#[tokio::test]
async fn a_get_in_a_namespace_that_may_not_be_read_is_an_error() {
    let elsewhere = World::new().await;
    let world = World::new().await;
    elsewhere.post(secret("hidden", "theirs")).await;
    let traffic = world.traffic();
    let _ban = traffic.fail(403, |request| request.namespace == elsewhere.namespace());

    let read = move |_, cx: Context| async move {
        let get = || {
            cx.get::<Secret>("hidden")
                .in_namespace(elsewhere.namespace())
        };
        Ok((get().await, get().from_server().await))
    };
    let stack = full_stack().layer(writing_a_secret());
    let (cached, direct) = world.in_pass(world.controller_of(), stack, read).await;
    assert!(cached.is_err(), "{cached:?}");
    assert_eq!(direct.unwrap_err().kind(), ErrorKind::Forbidden);
}
