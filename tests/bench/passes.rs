//! What a pass costs when it sends nothing. Each sample is 1,000 passes on one thread, from the trigger through the
//! queue and the stack and back, so its milliseconds read as microseconds a pass. The caches come from a real server.

use std::sync::atomic::{AtomicUsize, Ordering};

use divan::Bencher;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use lapstrake::{Handler, HandlerFuture, Notifier, Stack, prelude::*, testkit::Sandbox};
use serde_json::{from_value, json};
use tokio::{runtime::Runtime, sync::Notify};
use tower::Layer;
use tracing_subscriber::prelude::*;

const PRIMARIES: usize = 200;
const ROUNDS: usize = 5;

fn main() {
    divan::main();
}

struct Rig {
    runtime: Runtime,
    sandbox: Sandbox,
}

impl Rig {
    fn new() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let sandbox = runtime.block_on(Sandbox::new()).unwrap();
        for index in 0..PRIMARIES {
            let metadata = json!({"name": format!("site-{index}")});
            let primary = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"html": "<p>"}});
            runtime.block_on(sandbox.apply(&primary)).unwrap();
        }
        Self { runtime, sandbox }
    }

    /// Runs an operator until all has settled, and then for as long as `bencher` takes.
    fn run<L, F>(
        &self,
        bencher: Option<Bencher>,
        stack: ServiceBuilder<L>,
        handler: fn(Arc<ConfigMap>, Context) -> F,
    ) where
        L: Layer<Handler<ConfigMap>, Service: Stack<ConfigMap>>,
        F: HandlerFuture + 'static,
    {
        let (notifier, round) = (
            Notifier::new(),
            Arc::new((AtomicUsize::new(0), Notify::new())),
        );
        let counted = round.clone();
        let handler = move |object, cx| {
            if (counted.0.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(PRIMARIES) {
                counted.1.notify_one();
            }
            handler(object, cx)
        };
        let controller =
            Controller::new("passes", self.sandbox.admin()).namespaces([self.sandbox.namespace()]);
        let pipeline = controller
            .owns::<Deployment>()
            .notified_by(&notifier)
            .build(stack, handler)
            .unwrap();
        let running = self
            .runtime
            .spawn(pipeline.into_operator().run_until(std::future::pending()));
        self.runtime.block_on(async {
            round.1.notified().await;
            tokio::time::sleep(Duration::from_secs(2)).await;
        });
        round.0.store(0, Ordering::Relaxed);
        let sample = || {
            for _ in 0..ROUNDS {
                notifier.notify_all();
                self.runtime.block_on(round.1.notified());
            }
        };
        bencher
            .into_iter()
            .for_each(|bencher| bencher.bench_local(sample));
        running.abort();
    }
}

async fn nothing(_: Arc<ConfigMap>, _: Context) -> Result<Action> {
    Ok(Action::Done)
}

fn filtered() -> ServiceBuilder<impl Layer<Handler<ConfigMap>, Service: Stack<ConfigMap>>> {
    ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
}

fn finalizer() -> FinalizerLayer<ConfigMap> {
    FinalizerLayer::new("bench.example.com/cleanup")
}

fn standard() -> ServiceBuilder<impl Layer<Handler<ConfigMap>, Service: Stack<ConfigMap>>> {
    ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(60))
        .layer(finalizer())
}

mod stack {
    use super::*;

    /// The queue, the dispatcher and the decoding of the primary.
    #[divan::bench]
    fn bare(bencher: Bencher) {
        Rig::new().run(Some(bencher), ServiceBuilder::new(), nothing);
    }

    #[divan::bench]
    fn standard(bencher: Bencher) {
        Rig::new().run(Some(bencher), super::standard(), nothing);
    }

    #[divan::bench]
    fn standard_with_logs(bencher: Bencher) {
        let _logs = tracing_subscriber::registry()
            .with(lapstrake::telemetry::logs().unwrap())
            .set_default();
        standard(bencher);
    }
}

/// Each alone. Its overhead is what it takes beyond `stack::bare`.
mod layer {
    use super::*;

    macro_rules! alone {
        ($($name:ident: $layer:expr,)*) => {$(
            #[divan::bench]
            fn $name(bencher: Bencher) {
                Rig::new().run(Some(bencher), ServiceBuilder::new().layer($layer), nothing);
            }
        )*};
    }

    alone! {
        events: EventsLayer::new(),
        finalizer: super::finalizer(),
        metrics: MetricsLayer::new(),
        rate_limit: RateLimitLayer::new(1000, Duration::from_millis(1)),
        read_after_write: ReadAfterWriteLayer::new(),
        read_after_write_and_own_events: filtered().into_inner(),
        retry: RetryLayer::new(),
        status: StatusLayer::<ConfigMap>::new(),
        trace: TraceLayer::new(),
        workflow: WorkflowLayer::<ConfigMap>::new(),
    }
}

/// A pass that builds a Deployment and applies it, which a matcher finds needless.
mod matcher {
    use super::*;

    async fn apply(site: Arc<ConfigMap>, cx: Context) -> Result<Action> {
        let labels = json!({"site": site.name_any()});
        let container =
            json!({"name": "web", "image": "nginx", "resources": {"requests": {"cpu": "0.5"}}});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        cx.apply_owned(from_value::<Deployment>(
            json!({"metadata": {}, "spec": spec}),
        )?)
        .await?;
        Ok(Action::Done)
    }

    #[divan::bench]
    fn remembered(bencher: Bencher) {
        Rig::new().run(Some(bencher), filtered(), apply);
    }

    #[divan::bench]
    fn stateless(bencher: Bencher) {
        let rig = Rig::new();
        rig.run(None, filtered(), apply);
        rig.run(Some(bencher), filtered(), apply);
    }
}
