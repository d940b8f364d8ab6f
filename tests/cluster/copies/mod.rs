//! Objects that backup tools, replicators and people have copied, restored or stripped.

mod children;
mod deletions;
mod resources;

use crate::support::*;

type Flow = WorkflowLayer<Foo>;

const ADOPT: &str = "lapstrake.dev/adopt";

fn named_by_value<A>(object: &Foo, _: A) -> ConfigMap {
    config_map(&object.spec.value, "ours")
}

/// Runs `flow` for the Foos of several namespaces, and retries too slowly for a test to wait for.
fn serve(worlds: &[&'static World], flow: Flow) -> Running {
    let namespaces: Vec<&str> = worlds.iter().map(|world| world.namespace()).collect();
    let controller = worlds[0].controller_of::<Foo>().namespaces(namespaces);
    let stack = filtered()
        .layer(RetryLayer::new().policy(|_, _: &lapstrake::BoxError| Some(HOUR)))
        .layer(StatusLayer::new().ready_condition())
        .layer(FinalizerLayer::new(FINALIZER))
        .layer(flow);
    worlds[0].start(controller, stack, no_handler)
}

/// Removes an object without any cleanup, as the loss of a cluster does.
async fn lose<K: Object>(world: &World, name: &str) -> K {
    let object: K = world.get(name).await;
    world.set_finalizers::<K>(name, &[]).await;
    world.delete::<K>(name).await;
    // A running operator may create another object of that name at once.
    let is_gone = || async {
        let uid = world.find::<K>(name).await.and_then(|found| found.uid());
        (uid != object.uid()).then_some(()).ok_or("it is there")
    };
    eventually("the object to go", is_gone).await.unwrap();
    object
}

async fn confirm_restore(world: &World, name: &str) {
    let uid = world.get::<Foo>(name).await.uid();
    world.annotate::<Foo>(name, ADOPT, uid).await;
}

async fn delete_and_wait(world: &World, name: &str) {
    world.delete::<Foo>(name).await;
    world.wait_gone::<Foo>(name).await.unwrap();
}

async fn create_and_wait(world: &World, name: &str) -> Foo {
    world.create(name).await;
    world.ready(name).await;
    world.get(name).await
}
