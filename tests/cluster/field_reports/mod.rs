//! Situations that users of backup tools, GitOps tools and server-side apply have run into.
//!
//! Each test runs an operator with the ordinary stack and no workaround, over a primary called `a`.

mod apply;
mod copies;
mod pruning;
mod reads;
mod shop;
mod status;

use k8s_openapi::api::events::v1::Event;
use kube::Api;
use lapstrake::{HandlerFuture, layers::retry::Backoff};

use crate::support::*;

type Flow = WorkflowLayer<Foo>;

/// Starts `controller` with the ordinary stack.
fn start<K: Object, F: HandlerFuture>(
    world: &'static World,
    controller: Controller<K>,
    flow: WorkflowLayer<K>,
    handler: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
) -> Running {
    let stack = ServiceBuilder::new()
        .layer(EventsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new().policy(Backoff::new(50 * MS, 2000 * MS)))
        .layer(StatusLayer::new().ready_condition())
        .layer(FinalizerLayer::new(FINALIZER))
        .layer(flow);
    world.start(controller, stack, handler)
}

/// Starts an operator whose workflow does all the work.
fn run(world: &'static World, flow: Flow) -> Running {
    start(world, world.controller_of(), flow, no_handler)
}

/// Runs `flow` until a new primary is ready, and then stops the operator.
async fn run_once(world: &'static World, flow: Flow) {
    let running = run(world, flow);
    world.create("a").await;
    until_ready(world).await;
    running.stop().await;
}

/// Returns the primary's `Ready` conditions that are about its present generation, each as
/// `status reason: message`.
async fn ready_line<K: Object>(world: &World) -> String {
    let primary = json!(world.find::<K>("a").await);
    let generation = &primary["metadata"]["generation"];
    let conditions = primary["status"]["conditions"].as_array();
    let mut line = String::new();
    for condition in conditions.into_iter().flatten() {
        if condition["type"] == "Ready" && condition["observedGeneration"] == *generation {
            let text = |field: &str| condition[field].as_str().unwrap_or_default();
            line += &format!("{} {}: {}", text("status"), text("reason"), text("message"));
        }
    }
    line
}

/// Waits until the primary has a current `Ready` condition that holds all of `parts`.
async fn until_says<K: Object>(world: &World, parts: &[&str]) -> String {
    let check = || async {
        let line = ready_line::<K>(world).await;
        if !line.is_empty() && parts.iter().all(|part| line.contains(part)) {
            Ok(line)
        } else {
            Err(line)
        }
    };
    let what = format!("`Ready` to say {parts:?}");
    eventually(&what, check).await.unwrap()
}

async fn until_ready(world: &World) {
    until_says::<Foo>(world, &["True "]).await;
}

/// Waits until `text` is in the primary's `Ready` condition or in an Event.
async fn until_told<K: Object>(world: &World, text: &str) {
    let events = Api::<Event>::default_namespaced(world.admin());
    let check = || async {
        let listed = events.list(&Default::default()).await.unwrap();
        let mut told = Vec::from_iter(listed.into_iter().filter_map(|event| event.note));
        told.push(ready_line::<K>(world).await);
        if told.iter().any(|line| line.contains(text)) {
            Ok(())
        } else {
            Err(told)
        }
    };
    let what = format!("`Ready` or an Event to mention {text}");
    eventually(&what, check).await.unwrap();
}

async fn delete_primary<K: Object>(world: &World) {
    world.delete::<K>("a").await;
    world.wait_gone::<K>("a").await.unwrap();
}

/// Returns what a backup tool keeps of an object: its contents, name, labels and annotations.
fn backed_up<K: Object>(mut object: K) -> K {
    let metadata = std::mem::take(object.meta_mut());
    *object.meta_mut() = ObjectMeta {
        name: metadata.name,
        labels: metadata.labels,
        annotations: metadata.annotations,
        ..Default::default()
    };
    object
}

/// Deletes an object whatever its finalizers, and returns it as it was.
async fn lose<K: Object>(world: &World, name: &str) -> K {
    let object = world.get::<K>(name).await;
    world.set_finalizers::<K>(name, &[]).await;
    world.delete::<K>(name).await;
    world.wait_gone::<K>(name).await.unwrap();
    object
}

/// Loses an object and restores it from a backup, with a new uid and no ownerReferences.
async fn restore<K: Object>(world: &World, name: &str) -> K {
    let lost = lose::<K>(world, name).await;
    world.post(backed_up(lost)).await
}

fn secret(name: &str, password: &str) -> Secret {
    Secret {
        metadata: named(name),
        string_data: Some([("password".into(), password.into())].into()),
        ..Default::default()
    }
}
