//! The operator, whose workflow has a node of each kind that changes or deletes things.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use lapstrake::{
    Settings,
    layers::{
        retry::Backoff,
        workflow::{External, Found},
    },
    prelude::*,
};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{
    NAMESPACES,
    oracle::{Oracle, Resource},
};
use crate::{handler::Foo, server::Server};

tokio::task_local! {
    /// The primary whose reconcile is making a request, as that reconcile sees it.
    pub(super) static PRIMARY: Arc<Foo>;
}

/// The nodes that write ConfigMaps.
pub(super) const NODES: [&str; 3] = ["item", "note", "once"];

/// Returns the names that `node` asks for, if the primary's spec has `value`.
pub(super) fn names(primary: &str, value: u8, node: &str) -> Vec<String> {
    let count = match node {
        "item" => value,
        "note" => u8::from(value != 1),
        _ => 1,
    };
    (0..count)
        .map(|index| format!("{primary}-{node}-{index}"))
        .collect()
}

fn children(primary: &Foo, node: &str, content: &str) -> Vec<ConfigMap> {
    let child = |name| ConfigMap {
        metadata: ObjectMeta {
            name: Some(name),
            ..ObjectMeta::default()
        },
        data: Some([("value".into(), content.into())].into()),
        ..ConfigMap::default()
    };
    let names = names(&primary.name_any(), value(primary), node);
    names.into_iter().map(child).collect()
}

pub(super) fn value(primary: &Foo) -> u8 {
    primary.spec.value.unwrap()
}

/// An external service whose resources the oracle keeps.
struct Service {
    server: Server,
    oracle: Arc<Mutex<Oracle>>,
}

impl Service {
    async fn set(&self, id: &str, value: Option<u8>) -> Result<()> {
        self.server.delay().await;
        self.server
            .state()
            .note(format_args!("resource {id} is set to {value:?}"));
        let mut oracle = self.oracle.lock();
        let mut resource = oracle.resources.remove(id).ok_or("no such resource")?;
        oracle.judge_use(&resource.key);
        if let Some(value) = value {
            resource.value = value;
            oracle.resources.insert(id.into(), resource);
        }
        Ok(())
    }
}

impl External for Service {
    type Spec = u8;
    type Live = u8;

    async fn fetch(&self, key: &str, id: Option<&str>) -> Result<Option<Found<u8>>> {
        let oracle = self.oracle.lock();
        let found = oracle.resources.iter().find(|(its_id, resource)| match id {
            Some(id) => *its_id == id,
            None => resource.key == key,
        });
        Ok(found.map(|(id, resource)| Found::new(id, resource.value)))
    }

    async fn create(&self, key: &str, value: &u8) -> Result<String> {
        let id = format!("{:x}", self.server.state().rng.u64(..));
        self.server
            .state()
            .note(format_args!("resource {id} is created with the key {key}"));
        let resource = Resource {
            key: key.into(),
            value: *value,
        };
        self.oracle.lock().judge_use(key);
        self.oracle.lock().resources.insert(id.clone(), resource);
        self.server.delay().await;
        Ok(id)
    }

    async fn update(&self, id: &str, value: &u8) -> Result<()> {
        self.set(id, Some(*value)).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.set(id, None).await
    }
}

/// No node comes after another, so one that is refused an object does not hold up the rest.
fn workflow(service: Service) -> WorkflowLayer<Foo> {
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("item", (), |primary, ()| {
        children(primary, "item", &value(primary).to_string())
    })
    .delete_in_order();
    flow.apply("note", (), |primary, ()| {
        children(primary, "note", &value(primary).to_string())
    })
    .owned_by_annotation("test.example.com/owner");
    flow.create_once("once", (), |primary, ()| {
        children(primary, "once", &fastrand::u32(..).to_string())
    });
    flow.external("resource", (), service, |primary, ()| Ok(value(primary)));
    flow
}

pub(super) fn start(seed: u64, server: &Server, oracle: &Arc<Mutex<Oracle>>) -> JoinHandle<()> {
    let service = Service {
        server: server.clone(),
        oracle: oracle.clone(),
    };
    // A refused node fails again and again, so short delays would take most of a seed's time.
    let backoff = Backoff::new(
        Duration::from_millis(100 * (1 + seed % 10)),
        Duration::from_secs(10),
    );
    let stack = ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new().policy(backoff))
        .layer(StatusLayer::new())
        .layer(FinalizerLayer::new("test.example.com/cleanup"))
        .layer(from_fn(|req: Request<Foo>, next: Next<Foo>| {
            PRIMARY.scope(req.object().clone(), async move { next.run(req).await })
        }))
        .layer(workflow(service));
    let controller = Controller::<Foo>::new("operator", server.client()).namespaces(NAMESPACES);
    let handler = async |_: Arc<Foo>, _: Context| Result::<_>::Ok(Action::Done);
    let pipeline = controller.build(stack, handler).unwrap();
    let mut settings = Settings::default();
    settings.tolerant = true;
    let operator = pipeline.into_operator().settings(settings);
    tokio::spawn(async move { operator.run_until(std::future::pending()).await.unwrap() })
}
