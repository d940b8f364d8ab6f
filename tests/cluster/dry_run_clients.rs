//! The clients that an operator is handed in a dry run.

use std::process::ExitCode;

use clap::Parser;
use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, core::v1::Pod};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use lapstrake::{Cli, DryRun};

use crate::support::*;

pub(crate) fn pod(name: &str) -> Pod {
    typed(json!({
        "metadata": {"name": name, "labels": {"app": "web"}},
        "spec": {"containers": [{
            "name": "main", "image": "nginx", "resources": {"requests": {"cpu": "100m"}},
        }]},
    }))
}

/// Makes a dry run over one primary, with `body` as its handler.
pub(crate) async fn dry_run<F: Future<Output = Result<()>> + Send + 'static>(
    world: &'static World,
    body: impl Fn(Context) -> F + Send + Sync + 'static,
) -> DryRun {
    world.create("a").await;
    let handler = move |_: Arc<Foo>, cx| {
        let done = body(cx);
        async move { done.await.map(|()| Action::Done) }
    };
    let pipeline = world.build(world.controller(), filtered(), handler);
    pipeline.unwrap().into_operator().dry_run().await.unwrap()
}

/// Sends a request that kube's `Api` has no method for.
async fn send(client: &Client, method: &str, uri: &str, body: &str) -> Result<String> {
    let request = http::Request::builder().method(method).uri(uri);
    let request = request.header("content-type", "application/json");
    Ok(client.request_text(request.body(body.into())?).await?)
}

#[tokio::test]
async fn no_write_through_the_contexts_client_is_stored_and_each_is_reported() {
    let world = World::new().await;
    let namespace = world.namespace();
    let before = world.post(config_map("kept", "before")).await;
    world.post(pod("web")).await;
    let report = dry_run(world, move |cx| async move {
        let client = cx.client();
        let maps = Api::<ConfigMap>::default_namespaced(client.clone());
        let post = PostParams::default();
        let changed = config_map("kept", "after");
        maps.create(&post, &config_map("new", "classified")).await?;
        maps.replace("kept", &post, &changed).await?;
        let apply = PatchParams::apply("test").force();
        maps.patch("kept", &apply, &Patch::Apply(&changed)).await?;
        maps.delete("kept", &DeleteParams::default()).await?;
        maps.delete_collection(&DeleteParams::background(), &Default::default())
            .await?;
        let uri = format!("/api/v1/namespaces/{namespace}/configmaps/kept");
        send(client, "DELETE", &uri, "").await?;
        send(
            client,
            "DELETE",
            &format!("{uri}?dryRun=All"),
            r#"{"dryRun":[]}"#,
        )
        .await?;
        let pods = Api::<Pod>::default_namespaced(client.clone());
        pods.evict("web", &Default::default()).await?;
        Ok(())
    })
    .await;

    assert_eq!(world.find("kept").await, Some(before));
    assert_eq!(world.names::<ConfigMap>().await, ["kept"]);
    assert_eq!(world.names::<Pod>().await, ["web"]);
    let text = report.to_string();
    assert_eq!((report.changes(), report.failures()), (8, 0), "{text}");
    for line in [
        format!("Foo {namespace}/a\n  + create configmaps {namespace}/new"),
        format!("~ change configmaps {namespace}/kept"),
        format!("- delete configmaps {namespace}/*"),
        format!("- delete pods/eviction {namespace}/web"),
    ] {
        assert!(text.contains(&line), "{line} in {text}");
    }
    assert!(!text.contains("classified"), "{text}");
}

#[tokio::test]
async fn requests_that_would_change_nothing_work_and_are_not_reported() {
    let world = World::new().await;
    world.post(config_map("kept", "")).await;
    let report = dry_run(world, |cx| async move {
        let maps = Api::<ConfigMap>::default_namespaced(cx.client().clone());
        maps.get("kept").await?;
        maps.delete("kept", &DeleteParams::default().dry_run())
            .await?;
        let params = PostParams {
            dry_run: true,
            field_manager: None,
        };
        maps.create(&params, &config_map("new", "")).await?;
        assert!(maps.delete("missing", &Default::default()).await.is_err());
        let review: SelfSubjectAccessReview =
            typed(json!({"spec": {"resourceAttributes": {"verb": "get", "resource": "pods"}}}));
        let reviews = Api::all(cx.client().clone());
        let answer = reviews.create(&Default::default(), &review).await?;
        assert_eq!(json!(answer)["status"]["allowed"], true);
        Ok(())
    })
    .await;
    assert_eq!((report.changes(), report.failures()), (0, 0), "{report}");
}

#[tokio::test]
async fn a_request_that_has_no_dry_run_is_not_sent() {
    let world = World::new().await;
    let namespace = world.namespace();
    let report = dry_run(world, move |cx| async move {
        for (method, path, body) in [
            ("GET", "pods/web/exec?command=classified", ""),
            ("POST", "pods/web/exec?dryRun=All", ""),
            ("GET", "pods/web/attach", ""),
            ("GET", "pods/web/portforward", ""),
            ("GET", "services/web/proxy/flush", ""),
            ("PUT", "pods/web/restart", "{}"),
            ("DELETE", "pods/web", "gracePeriodSeconds: 0"),
        ] {
            let uri = format!("/api/v1/namespaces/{namespace}/{path}");
            let error = send(cx.client(), method, &uri, body).await.unwrap_err();
            assert!(error.to_string().contains("no dry-run form"), "{error}");
        }
        Ok(())
    })
    .await;
    assert_eq!(world.requests(|request| request.name == "web"), [""; 0]);
    let text = report.to_string();
    assert_eq!((report.changes(), report.failures()), (7, 0), "{text}");
    assert!(
        text.contains("pods/exec") && !text.contains("classified"),
        "{text}"
    );
}

#[tokio::test]
async fn the_client_that_the_command_line_provides_changes_nothing() {
    let world = World::new().await;
    world.create("a").await;
    let created = leak(AtomicBool::new(false));
    let build = |client: Client| {
        let maps = Api::<ConfigMap>::namespaced(client.clone(), world.namespace());
        let handler = move |_: Arc<Foo>, _: Context| {
            let maps = maps.clone();
            async move {
                maps.create(&Default::default(), &config_map("new", ""))
                    .await?;
                created.store(true, SeqCst);
                Result::<_>::Ok(Action::Done)
            }
        };
        let controller = Controller::<Foo>::new("operator", client);
        Ok(world
            .build(controller, filtered(), handler)?
            .into_operator())
    };
    let kubeconfig = ControlPlane::shared().await.unwrap().kubeconfig();
    let cli = Cli::parse_from([
        "operator",
        "run",
        "--dry-run",
        &format!("--kubeconfig={}", kubeconfig.display()),
        &format!("--namespace={}", world.namespace()),
    ]);
    assert_eq!(cli.execute(build).await, ExitCode::SUCCESS);
    assert!(created.load(SeqCst));
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}
