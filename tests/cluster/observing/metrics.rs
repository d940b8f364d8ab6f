//! Metrics, and the dashboard and alerts that read them.

use std::process::Stdio;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use super::*;
use crate::examples::example;

/// The sum of the series whose lines hold all of `parts`.
fn total(metrics: &PrometheusHandle, parts: &[&str]) -> f64 {
    let text = metrics.render();
    let lines = text
        .lines()
        .filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

async fn until_total(metrics: &PrometheusHandle, parts: &[&str], wanted: impl Fn(f64) -> bool) {
    let check = || async {
        wanted(total(metrics, parts))
            .then_some(())
            .ok_or_else(|| metrics.render())
    };
    eventually(&parts.join(" "), check).await.unwrap();
}

#[tokio::test]
async fn metrics_count_what_happens_name_no_object_and_return_to_their_baseline() {
    // The test's tasks all run on its thread.
    let recorder = PrometheusBuilder::new().build_recorder();
    let (metrics, _installed) = (
        &recorder.handle(),
        ::metrics::set_default_local_recorder(&recorder),
    );
    let (world, mut flow, pause) = (
        World::new().await,
        WorkflowLayer::<Foo>::new(),
        Pause::new(),
    );
    flow.apply("child", (), |object, ()| config_map(&object.name_any(), ""));
    let stack = ServiceBuilder::new()
        .layer(MetricsLayer::new())
        .layer(full_stack().into_inner())
        .layer(flow);
    let running = world.start(
        world.controller_of().concurrency(2),
        stack,
        move |object: Arc<Foo>, cx: Context| async move {
            match &*object.spec.value {
                "flaky" if cx.attempt() < 2 => return Err("no luck"),
                "failing" => return Err("no luck"),
                "slow" => pause.here().await,
                _ => {}
            }
            Ok(Action::Done)
        },
    );
    running.until_ready().await;
    world.create("object-a").await;
    world.ready("object-a").await;
    world.edit("object-a", "flaky").await;
    world.ready("object-a").await;
    world.settle().await;
    for (parts, expected) in [
        (&["passes_total", "done"][..], 2),
        (&["passes_total", "failed"], 2),
        (&["pass_duration_seconds_count"], 4),
        (&["retries_total"], 2),
        (&["triggers_total", "timer"], 2),
        (&["writes_total", "ConfigMap", "sent"], 1),
        (&["writes_total", "ConfigMap", "skipped"], 3),
        // With the test's own marker.
        (&["api_requests_total", "patch", "ConfigMap", "201"], 2),
        (&["node_outcomes_total", "child", "ready"], 4),
    ] {
        assert_eq!(
            total(metrics, parts),
            f64::from(expected),
            "{parts:?} in {}",
            metrics.render()
        );
    }
    assert_eq!(
        total(metrics, &["echoes_dropped_total"]),
        total(metrics, &["writes_total", "sent"])
    );

    // One of each trouble at once.
    world.edit("object-a", "failing").await;
    world.says("object-a", "no luck").await;
    world.apply(&json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "metadata": {"name": "object-bad"}, "spec": {"count": -5}})).await.unwrap();
    until_logged("set aside").await;
    for index in 0..3 {
        world
            .post(Foo::new(
                &format!("object-slow-{index}"),
                FooSpec {
                    value: "slow".into(),
                    count: None,
                },
            ))
            .await;
    }
    until("both workers to be held", || pause.arrivals() == 2).await;
    let deaf = world.traffic().fail(503, |request| {
        request.resource == "configmaps" && !request.is_write()
    });
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "configmaps")
        .await
        .unwrap();
    let troubles = [
        "failing_primaries",
        "undecodable_objects",
        "queue_depth",
        "passes_in_flight",
        "oldest_pass_age",
        "watches_down",
    ];
    for name in
        troubles
            .into_iter()
            .chain(["watch_restarts_total", "watch_silence_seconds", "leader"])
    {
        until_total(metrics, &[name], |value| value > 0.0).await;
    }
    deaf.release();
    pause.release();

    let churn = || (0..100).map(|index| format!("object-{index}"));
    world.create_many(churn()).await;
    let owner =
        json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "name": "nobody", "uid": "1"});
    let stray = json!({"name": "stray", "labels": {lapstrake::MANAGED_BY: "operator"}, "ownerReferences": [owner]});
    world
        .apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": stray}))
        .await
        .unwrap();
    // Each object has a deadline of its own, because two workers can be slow to serve them all.
    for name in churn() {
        world.ready(&name).await;
    }
    for name in world
        .names::<Foo>()
        .await
        .iter()
        .filter(|name| *name != "object-bad")
    {
        world.delete::<Foo>(name).await;
    }
    world.delete::<Foo>("object-bad").await;
    // The marker stays.
    until_total(metrics, &["lapstrake_primaries"], |value| value == 1.0).await;
    for name in troubles.into_iter().chain(["overlay_entries"]) {
        until_total(metrics, &[name], |value| value == 0.0).await;
    }
    let text = metrics.render();
    assert!(
        !text.contains("object-")
            && !text.contains(world.namespace())
            && text.lines().count() < 200,
        "{text}"
    );
    running.stop().await;
    assert_eq!(total(metrics, &["lapstrake_leader"]), 0.0);
}

pub(super) async fn promtool(args: &[&str], input: &str) {
    let mut command = Command::new("promtool");
    command
        .args(args)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().expect("install Prometheus");
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .await
        .unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

fn names_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("lapstrake_"))
}

#[tokio::test]
async fn warnings_are_counted_and_a_refused_renewal_of_the_lease_limits_the_other_requests() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let metrics = &recorder.handle();
    let _installed = ::metrics::set_default_local_recorder(&recorder);
    let world = World::new().await;
    let handler = |_, cx: Context| async move {
        let misspelt =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x"}, "dta": 1});
        cx.create(typed::<DynamicObject>(misspelt)).await?;
        Result::<_>::Ok(Action::Done)
    };
    let is_busy = leak(AtomicBool::new(false));
    let send = move |request: http::Request<kube::client::Body>| async move {
        if is_busy.load(SeqCst) && request.uri().path().contains("/leases/") {
            return Ok(crate::throttling::too_many_requests());
        }
        world.client().send(request).await
    };
    let client = Client::new(tower::service_fn(send), world.namespace());
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    let _running = launch(
        world.build(controller, filtered(), handler),
        crate::election::LONG,
    );
    world.create("a").await;
    until_total(metrics, &["api_warnings_total", "ConfigMap"], |count| {
        count == 1.0
    })
    .await;

    assert_eq!(total(metrics, &["api_concurrency_limit"]), 0.0);
    is_busy.store(true, SeqCst);
    until_total(metrics, &["api_concurrency_limit"], |limit| limit >= 1.0).await;
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn prometheus_scrapes_the_operator_and_takes_the_rules_and_every_query_of_the_dashboard() {
    let (world, plane, folder) = (
        World::new().await,
        ControlPlane::shared().await.unwrap(),
        tempfile::tempdir().unwrap(),
    );
    world
        .apply_yaml(
            &String::from_utf8(
                example("webpage")
                    .arg("crds")
                    .output()
                    .await
                    .unwrap()
                    .stdout,
            )
            .unwrap(),
        )
        .await
        .unwrap();
    world
        .apply_yaml(include_str!("../../../examples/webpage/sample.yaml"))
        .await
        .unwrap();
    let mut operator = example("webpage");
    operator
        .args(["run", "--kubeconfig"])
        .arg(plane.kubeconfig())
        .args([
            "--admin-address=127.0.0.1:0",
            "--balance",
            "--lease-namespace",
            world.namespace(),
            "--namespace",
            world.namespace(),
        ]);
    let mut operator = operator.spawn().unwrap();
    let mut log = BufReader::new(operator.stderr.take().unwrap()).lines();
    let target = log
        .next_line()
        .await
        .unwrap()
        .unwrap()
        .rsplit_once("address=")
        .unwrap()
        .1
        .to_owned();
    world.get::<Service>("hello").await;

    let root = env!("CARGO_MANIFEST_DIR");
    let scrape = json!({"job_name": "operator", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]});
    let config =
        json!({"rule_files": [format!("{root}/docs/alerts.yaml")], "scrape_configs": [scrape]});
    std::fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let address = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]);
    let _server = server
        .current_dir(&folder)
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .expect("install Prometheus");
    let query = async |query: &str| {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("query", query)
            .finish();
        let answer = http_client()
            .get(format!("http://{address}/api/v1/query?{query}"))
            .send()
            .await?
            .text()
            .await?;
        let answer: Value = serde_json::from_str(&answer)?;
        Result::<_>::Ok(
            answer["data"]["result"]
                .as_array()
                .ok_or(answer.to_string())?
                .len(),
        )
    };
    let until_answered = async |text: &str| {
        let check = || async {
            query(text).await.and_then(|series| {
                if series > 0 {
                    Ok(())
                } else {
                    Err("no series".into())
                }
            })
        };
        eventually(text, check).await.unwrap();
    };

    let (dashboard, rules) = (
        include_str!("../../../docs/dashboard.json"),
        include_str!("../../../docs/alerts.yaml"),
    );
    let panels = serde_json::from_str::<Value>(dashboard).unwrap()["panels"].take();
    let targets: Vec<&Value> = panels
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .collect();
    assert!(targets.len() > 20);
    for target in targets {
        let text = target["expr"].as_str().unwrap();
        until_answered(
            &text
                .replace("$job", ".*")
                .replace("$controller", ".*")
                .replace("$__rate_interval", "1m"),
        )
        .await;
    }
    for name in names_in(dashboard).chain(names_in(rules)) {
        // This operator has no webhooks. The tests of certificates read this gauge.
        if name != "lapstrake_webhook_certificate_failures" {
            until_answered(name).await;
        }
    }

    let (_, metrics) = http_get(&format!("http://{target}/metrics")).await;
    promtool(&["check", "metrics"], &metrics).await;
    promtool(&["check", "rules", "docs/alerts.yaml"], "").await;
    promtool(&["test", "rules", "tests/alerts.yaml"], "").await;
    for alert in rules
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert!(
            include_str!("../../alerts.yaml").contains(alert),
            "{alert} is not tested"
        );
    }
    let served: std::collections::BTreeSet<_> = metrics
        .lines()
        .filter(|line| line.starts_with("# TYPE"))
        .flat_map(names_in)
        .collect();
    assert_eq!(
        served,
        names_in(include_str!("../../../docs/observing.md")).collect()
    );
}
