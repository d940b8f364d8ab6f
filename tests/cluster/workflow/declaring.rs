//! What a workflow says of itself, and what is refused before it runs.

use lapstrake::Handler;

use super::*;

#[tokio::test]
async fn a_workflow_that_cannot_work_is_refused_when_it_is_built() {
    let world = World::new().await;
    let refused = |declare: &dyn Fn(&mut Flow), text: &str| {
        let mut flow = Flow::new();
        declare(&mut flow);
        let error = world
            .controller_of()
            .build(ServiceBuilder::new().layer(flow), no_handler)
            .unwrap_err();
        assert_says(&error, ErrorKind::Config, &[text]);
    };
    refused(
        &|flow| {
            ["x", "y"]
                .into_iter()
                .for_each(|name| _ = flow.apply("same", (), copy(name)))
        },
        r#"node "same": another node has that name"#,
    );
    refused(&|flow| _ = flow.apply("", (), copy("x")), "it has no name");
    refused(
        &|flow| {
            flow.apply("ordered", (), copy("x")).delete_in_order();
            flow.apply("far", (), copy("y")).in_all_namespaces();
        },
        r#"while it deletes for "ordered" and "far"; add FinalizerLayer"#,
    );
    refused(
        &|flow| _ = flow.apply("x", (), |_, ()| typed::<DynamicObject>(json!({}))),
        "add `.of_kind(..)`",
    );
    refused(
        &|flow| _ = flow.step("x", (), async |_, (), _| Ok(())).adopt(),
        "`adopt` is not for a step",
    );
    refused(
        &|flow| _ = flow.apply("x", (), copy("x")).poll_every(Duration::ZERO),
        "`poll_every` is 0",
    );
    let foreign = Flow::new().apply("foreign", (), copy("x")).node();
    refused(
        &|flow| _ = flow.apply("x", foreign, copy("x")),
        "after a node of another workflow",
    );

    let mut flow = Flow::new();
    flow.apply("x", (), copy("x"));
    let stack = || ServiceBuilder::new().layer(flow.clone());
    for (built, text) in [
        (
            world
                .controller_of()
                .build(stack().layer(StatusLayer::new()), no_handler),
            "its failures would never reach the status",
        ),
        (
            world
                .controller_of()
                .build(stack().layer(FinalizerLayer::new(FINALIZER)), no_handler),
            "would outlive the finalizer",
        ),
        (
            world
                .controller_of()
                .build(stack().layer(RetryLayer::new()), no_handler),
            "WorkflowLayer is above RetryLayer",
        ),
        (
            world
                .controller_of()
                .build(stack().layer(Flow::new()), no_handler),
            "has WorkflowLayer twice",
        ),
        (
            world
                .controller_of()
                .field_manager("a,b=c")
                .build(stack(), no_handler),
            "which no label can hold",
        ),
    ] {
        assert_says(&built.unwrap_err(), ErrorKind::Config, &[text]);
    }
}

#[tokio::test]
async fn nodes_declare_their_rights_and_draw_themselves() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let input = flow
        .read("in\"put]", (), Source::<Secret>::new(), |_| "x")
        .node();
    let step = flow.step("check", (), async |_, (), _| Ok(())).node();
    flow.apply("<b>out", (input, step), copy("x"))
        .active_if(is_on);
    let lines = [
        "flowchart TD",
        "    n0[\"in#34;put#93;<br/>reads Secret\"]",
        "    n1[\"check<br/>step\"]",
        "    n2[\"#60;b#62;out<br/>ConfigMap\"]",
        "    style n2 stroke-dasharray: 4",
        "    n0 --> n2",
        "    n1 --> n2",
    ];
    assert_eq!(flow.mermaid().lines().collect::<Vec<_>>(), lines);

    let rights = granted(
        &world
            .controller_of()
            .build(full_stack().layer(flow), no_handler)
            .unwrap()
            .into_operator(),
    );
    let expected = [
        "configmaps create,delete,get,list,patch,watch",
        "secrets get,list,watch",
        "foos get,list,patch,watch",
        "foos/finalizers update",
        "foos/status patch",
    ];
    assert_eq!(
        rights,
        expected.map(|right| format!("{}: {right}", world.namespace()))
    );
}

#[tokio::test]
async fn a_finished_service_starts_the_watches_of_its_workflow_in_its_first_pass() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let input = flow
        .read("input", (), Source::<Secret>::new(), |object| {
            object.name_any()
        })
        .node();
    flow.apply("child", input, copy("child"));
    let _running = launch(
        world
            .controller_of()
            .build_service(full_stack().layer(flow).service(Handler::new(no_handler))),
        "",
    );
    world.create("a").await;
    world.says("a", "Secret a is not there").await;
    world
        .post(Secret {
            metadata: named("a"),
            ..Default::default()
        })
        .await;
    world.ready("a").await;
    world.delete::<ConfigMap>("child").await;
    world.holds("child", "first").await;
}
