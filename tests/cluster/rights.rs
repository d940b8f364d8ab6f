//! Rights that are missing, granted and revoked, for real service accounts.

use lapstrake::{Pipeline, SourceState, layers::retry::Backoff};

use crate::support::*;

async fn pipeline(
    account: &Account,
    worlds: &[&'static World],
) -> Result<Pipeline, lapstrake::Error> {
    let controller = Controller::<Foo>::new("operator", account.client().await).owns::<ConfigMap>();
    let stack = filtered()
        .layer(TraceLayer::new())
        .layer(RetryLayer::new().policy(Backoff::new(50 * MS, 50 * MS)));
    let controller = controller.namespaces(worlds.iter().map(|world| world.namespace()));
    worlds[0].build(
        controller,
        stack.layer(FinalizerLayer::new(FINALIZER)),
        mirror,
    )
}

#[tokio::test]
async fn strict_start_up_fails_runs_nothing_and_leaves_no_watch() {
    let world = World::new().await;
    let account = Account::new(world).await;
    account.grant(world, "configmaps", &["*"]).await;
    world.create("a").await;
    let running = launch(pipeline(&account, &[world]).await, "");
    let operator = running.operator.clone();
    assert_says(
        &running.failure().await,
        ErrorKind::Forbidden,
        &["cannot list resource \"foos\""],
    );
    assert!(world.all_runs().is_empty() && operator.health().sources.is_empty());
}

#[tokio::test]
async fn tolerant_start_up_names_what_is_forbidden_and_runs_no_pass_without_it() {
    let world = World::new().await;
    let account = Account::new(world).await;
    world.create("a").await;
    let running = launch(pipeline(&account, &[world]).await, "--tolerant");
    let forbidden = |kind| {
        format!(
            "operator: {kind} in namespace {} is forbidden",
            world.namespace()
        )
    };
    running.until_health(&forbidden("Foo")).await;
    account.grant(world, "foos", &["*"]).await;
    until("the primaries' watch", || {
        running.operator.health().faults().count() == 1
    })
    .await;
    running.until_health(&forbidden("ConfigMap")).await;
    assert!(world.all_runs().is_empty());
    account.grant(world, "configmaps", &["*"]).await;
    world.served("a").await;
    running.until_ready().await;
}

#[tokio::test]
async fn a_forbidden_namespace_holds_up_no_other_and_is_picked_up_later() {
    let (open, closed) = (World::new().await, World::new().await);
    let account = Account::new(open).await;
    let running = launch(pipeline(&account, &[open, closed]).await, "--tolerant");
    for world in [open, closed] {
        world.create("a").await;
        for resource in ["foos", "configmaps"] {
            running
                .until_health(&format!("{} is forbidden", closed.namespace()))
                .await;
            account.grant(world, resource, &["*"]).await;
        }
        world.served("a").await;
    }
    running.until_ready().await;
}

#[tokio::test]
async fn revoked_rights_are_reported_and_the_work_is_finished_when_they_return() {
    let (home, other) = (World::new().await, World::new().await);
    let account = Account::new(home).await;
    for (world, resource) in [
        (home, "foos"),
        (home, "configmaps"),
        (other, "foos"),
        (other, "configmaps"),
    ] {
        account.grant(world, resource, &["*"]).await;
    }
    let running = launch(pipeline(&account, &[home, other]).await, "");
    other.create("doomed").await;
    other.served("doomed").await;

    account.revoke(other, "configmaps").await;
    other.create("new").await;
    // The server checks a watch's rights only when it opens.
    home.traffic()
        .expire_watches(|watch| watch.resource == "configmaps")
        .await
        .unwrap();
    until("the report", || {
        running
            .operator
            .health()
            .faults()
            .any(|source| source.state == SourceState::Forbidden)
    })
    .await;
    account.revoke(other, "foos").await;
    other.delete::<Foo>("doomed").await;
    assert!(
        until_logged(&format!("cannot patch Foo {}/doomed", other.namespace()))
            .await
            .contains("grant that right")
    );
    home.create("a").await;
    home.served("a").await;

    for resource in ["foos", "configmaps"] {
        account.grant(other, resource, &["*"]).await;
    }
    other.wait_gone::<Foo>("doomed").await.unwrap();
    other.served("new").await;
    running.until_ready().await;
}

#[tokio::test]
async fn missing_rights_on_the_lease_fail_start_up_even_when_tolerant() {
    let world = World::new().await;
    let account = Account::new(world).await;
    account.grant(world, "leases", &["get"]).await;
    let error = launch(
        pipeline(&account, &[world]).await,
        "--leader-elect --tolerant",
    )
    .failure()
    .await;
    assert_says(
        &error,
        ErrorKind::Forbidden,
        &[
            &format!("Lease {}/operator", world.namespace()),
            "no right to create, update",
        ],
    );
}
