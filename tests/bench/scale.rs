//! Checks that memory comes back as primaries come and go, and that time grows no faster than the size of the job.

use std::{alloc::System, process::ExitCode};

use cap::Cap;
use cpu_time::ProcessTime;
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret},
};
use kube::{Api, api::ObjectMeta};
use lapstrake::{prelude::*, testkit::Sandbox};
use serde_json::{Value, from_value, json};
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::task::AbortOnDropHandle;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const PRIMARIES: usize = 20_000;
const BATCH: usize = 500;
/// Under 7 bytes for each primary, which is less than anything that could be kept of one.
const SLACK: usize = 128 << 10;
/// For four times the size. A quadratic cost would make it 16.
const GROWTH: f64 = 6.0;

/// Runs `flow` in the standard stack. Each call of the handler or the cleanup adds a permit.
fn start(
    sandbox: &Sandbox,
    flow: WorkflowLayer<ConfigMap>,
) -> (AbortOnDropHandle<impl Sized + use<>>, Arc<Semaphore>) {
    let calls = Arc::new(Semaphore::new(0));
    let count = |action| {
        let calls = calls.clone();
        move |_, _| {
            calls.add_permits(1);
            std::future::ready(Result::<_>::Ok(action))
        }
    };
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RateLimitLayer::new(100, Duration::from_secs(1)))
        .layer(RetryLayer::new())
        .layer(FinalizerLayer::new("bench.example.com/cleanup").cleanup(count(Action::Done)))
        .layer(flow);
    // The sandbox's other client would keep a record of every request.
    let controller =
        Controller::<ConfigMap>::new("scale", sandbox.admin()).namespaces([sandbox.namespace()]);
    let pipeline = controller
        .build(stack, count(Action::Requeue(Duration::from_secs(3600))))
        .unwrap();
    (
        AbortOnDropHandle::new(tokio::spawn(
            pipeline.into_operator().run_until(std::future::pending()),
        )),
        calls,
    )
}

fn named(name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        ..Default::default()
    }
}

async fn churn() -> bool {
    let (sandbox, mut flow) = (
        Sandbox::new().await.unwrap(),
        WorkflowLayer::<ConfigMap>::new(),
    );
    let child = |primary: &ConfigMap, ()| Secret {
        metadata: named(primary.name_any()),
        ..Default::default()
    };
    flow.apply("child", (), child).delete_in_order();
    let (_running, calls) = start(&sandbox, flow);
    let (api, mut at_rest) = (
        &Api::<ConfigMap>::default_namespaced(sandbox.admin()),
        Vec::with_capacity(16),
    );
    for first in (0..PRIMARIES).step_by(BATCH) {
        let names = || stream::iter(first..first + BATCH).map(|index| format!("primary-{index}"));
        let create = async |name| {
            api.create(
                &Default::default(),
                &ConfigMap {
                    metadata: named(name),
                    ..Default::default()
                },
            )
            .await
            .unwrap();
        };
        names().for_each_concurrent(8, create).await;
        calls.acquire_many(BATCH as u32).await.unwrap().forget();
        let loaded = HEAP.allocated();
        names()
            .for_each_concurrent(8, async |name| {
                drop(api.delete(&name, &Default::default()).await.unwrap())
            })
            .await;
        calls.acquire_many(BATCH as u32).await.unwrap().forget();
        // By the second batch, tables and buffers have grown to fit one.
        if first == BATCH || (first + BATCH).is_multiple_of(5000) {
            sleep(Duration::from_secs(7)).await;
            at_rest.push(HEAP.allocated());
            let (seen, loaded, idle) = (first + BATCH, loaded >> 10, HEAP.allocated() >> 10);
            println!(
                "{seen:6} primaries so far: heap {loaded} KiB with {BATCH} of them, {idle} KiB with none"
            );
        }
    }
    at_rest.iter().all(|heap| *heap <= at_rest[0] + SLACK)
}

/// The operator's CPU time in milliseconds, from its start to the end of one pass: one that writes, and one after a
/// restart that finds all as it should be.
async fn cost<T: Object>(size: usize, desired: fn(usize) -> Vec<Value>) -> [f64; 2] {
    let sandbox = Sandbox::new().await.unwrap();
    sandbox
        .apply(&json!(ConfigMap {
            metadata: named("primary".into()),
            ..Default::default()
        }))
        .await
        .unwrap();
    let (objects, mut costs): (Vec<T>, _) = (from_value(desired(size).into()).unwrap(), [0.0; 2]);
    for cost in &mut costs {
        let (mut flow, objects) = (WorkflowLayer::<ConfigMap>::new(), objects.clone());
        flow.apply("children", (), move |_, ()| objects.clone());
        let began = ProcessTime::now();
        let (_running, calls) = start(&sandbox, flow);
        calls.acquire().await.unwrap().forget();
        *cost = began.elapsed().as_secs_f64() * 1e3;
    }
    costs
}

async fn growth<T: Object>(job: &str, size: usize, desired: fn(usize) -> Vec<Value>) -> bool {
    let (small, full) = (
        cost::<T>(size / 4, desired).await,
        cost::<T>(size, desired).await,
    );
    for (index, pass) in ["written", "matched"].iter().enumerate() {
        println!(
            "{job:24} {pass}: {:6.1} ms at a quarter of the size, {:6.1} ms at all of it",
            small[index], full[index]
        );
    }
    full.iter()
        .zip(small)
        .all(|(full, small)| *full <= small * GROWTH)
}

fn large(kibibytes: usize) -> Vec<Value> {
    let data: Value = (0..kibibytes)
        .map(|index| (index.to_string(), "x".repeat(1020)))
        .collect();
    vec![json!({"metadata": {"name": "large"}, "stringData": data})]
}

fn long(items: usize) -> Vec<Value> {
    let env: Value = (0..items)
        .map(|index| json!({"name": format!("V{index}"), "value": "x"}))
        .collect();
    vec![
        json!({"metadata": {"name": "long"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": {
            "metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "main", "image": "x", "env": env}]},
        }}}),
    ]
}

fn many(children: usize) -> Vec<Value> {
    (0..children)
        .map(|index| json!({"metadata": {"name": format!("child-{index}")}}))
        .collect()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let verdicts = [
        growth::<Secret>("An object of 1 MiB", 1024, large).await,
        growth::<Deployment>("A list of 10,000 items", 10_000, long).await,
        growth::<Secret>("5,000 children", 5000, many).await,
        churn().await,
    ];
    if verdicts == [true; 4] {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
