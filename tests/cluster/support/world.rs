use std::{ops::Deref, time::Instant};

use kube::{
    Api, CustomResourceExt,
    api::{DynamicObject, Patch, PatchParams, PostParams},
    core::ApiResource,
};
use lapstrake::{
    Error, Handler, HandlerFuture, Kind, Pipeline, Stack,
    testkit::{ControlPlane, Exchange, Sandbox},
};
use tokio::sync::OnceCell;
use tower::{Layer, util::BoxCloneService};

use super::{
    probe::{MARKER, Probe},
    *,
};

/// One call of a handler.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub(crate) object: Value,
    pub(crate) attempt: u32,
    pub(crate) at: Instant,
}

/// A sandbox, and what the operator in it has done.
pub(crate) struct World {
    sandbox: Sandbox,
    pub(crate) probe: Probe,
    runs: Mutex<Vec<Run>>,
    markers: AtomicUsize,
    started: Mutex<Vec<tokio::task::AbortHandle>>,
}

impl Deref for World {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl World {
    pub(crate) async fn new() -> &'static Self {
        static CRDS: OnceCell<()> = OnceCell::const_new();
        let world = Self::bare(ControlPlane::shared().await.unwrap()).await;
        CRDS.get_or_init(|| world.install_crds()).await;
        world
    }

    /// A namespace in a second cluster, for tests of operators that use two. Those tests share its
    /// control plane, since starting one takes seconds. The tests' CRDs are not installed there.
    pub(crate) async fn in_other_cluster() -> &'static Self {
        static PLANE: OnceCell<ControlPlane> = OnceCell::const_new();
        let plane = PLANE.get_or_try_init(|| ControlPlane::start(&[])).await;
        Self::bare(plane.unwrap()).await
    }

    /// For a test that needs a control plane of its own.
    pub(crate) async fn on(plane: &ControlPlane) -> &'static Self {
        let world = Self::bare(plane).await;
        world.install_crds().await;
        world
    }

    /// The same, where the CRDs are installed already.
    pub(crate) async fn bare(plane: &ControlPlane) -> &'static Self {
        logs::capture();
        let sandbox = Sandbox::on(plane).await.unwrap();
        leak(Self {
            sandbox,
            probe: Probe::default(),
            runs: Mutex::default(),
            markers: 0.into(),
            started: Mutex::default(),
        })
    }

    async fn install_crds(&self) {
        for crd in [Foo::crd(), Globe::crd()] {
            self.install_crd(&crd).await.unwrap();
        }
    }

    /// A controller for this namespace's Foos, which owns ConfigMaps.
    pub(crate) fn controller(&self) -> Controller<Foo> {
        self.controller_of().owns::<ConfigMap>()
    }

    pub(crate) fn controller_of<K: Object>(&self) -> Controller<K> {
        Controller::new("operator", self.client()).namespaces([self.namespace()])
    }

    /// Builds with the probe on top, and a record of the handler's runs.
    pub(crate) fn build<K: Object, L, F>(
        &'static self,
        controller: Controller<K>,
        stack: ServiceBuilder<L>,
        handler: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Result<Pipeline, Error>
    where
        L: Layer<Handler<K>, Service: Stack<K>>,
        F: HandlerFuture,
    {
        // Boxed, so that the runtime is compiled once for each kind and not once for each test.
        let stack = ServiceBuilder::new()
            .layer_fn(BoxCloneService::new)
            .layer(from_fn(move |req: Request<K>, next| {
                self.probe.run(req, next)
            }))
            .layer(stack.into_inner());
        controller.build(stack, move |object: Arc<K>, cx: Context| {
            self.runs.lock().push(Run {
                object: json!(object),
                attempt: cx.attempt(),
                at: Instant::now(),
            });
            handler(object, cx)
        })
    }

    pub(crate) fn start<K: Object, L, F>(
        &'static self,
        controller: Controller<K>,
        stack: ServiceBuilder<L>,
        handler: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Running
    where
        L: Layer<Handler<K>, Service: Stack<K>>,
        F: HandlerFuture,
    {
        let running = Running::new(
            self.build(controller, stack, handler)
                .unwrap()
                .into_operator(),
        );
        self.started.lock().push(running.task.abort_handle());
        running
    }

    /// Ends every controller that was started here, as a crash would.
    pub(crate) fn stop_all(&self) {
        self.started.lock().drain(..).for_each(|task| task.abort());
    }

    /// Starts the usual controller, and waits until it is watching.
    pub(crate) async fn run<L, F>(
        &'static self,
        stack: ServiceBuilder<L>,
        handler: impl Fn(Arc<Foo>, Context) -> F + Send + Sync + 'static,
    ) -> Running
    where
        L: Layer<Handler<Foo>, Service: Stack<Foo>>,
        F: HandlerFuture,
    {
        let running = self.start(self.controller(), stack, handler);
        self.mark_primaries().await;
        running
    }

    /// Runs a workflow in a full stack.
    pub(crate) fn flow(&'static self, flow: WorkflowLayer<Foo>) -> Running {
        self.start(self.controller_of(), full_stack().layer(flow), no_handler)
    }

    /// Waits until a Foo's `Ready` condition is about its present spec and holds `text`, and gives it as
    /// `status reason: message`.
    pub(crate) async fn says(&self, name: &str, text: &str) -> String {
        let ready = |object: &Foo| {
            let ready = object
                .status()
                .conditions?
                .into_iter()
                .find(|condition| condition.type_ == "Ready")?;
            let line = format!("{} {}: {}", ready.status, ready.reason, ready.message);
            Some(line).filter(|line| {
                ready.observed_generation == object.metadata.generation && line.contains(text)
            })
        };
        ready(
            &self
                .wait_for(name, |object| ready(object).is_some())
                .await
                .unwrap(),
        )
        .unwrap()
    }

    pub(crate) async fn ready(&self, name: &str) {
        self.says(name, "True Reconciled").await;
    }

    pub(crate) fn runs(&self, name: &str) -> Vec<Run> {
        self.runs
            .lock()
            .iter()
            .filter(|run| run.object["metadata"]["name"] == name)
            .cloned()
            .collect()
    }

    pub(crate) fn all_runs(&self) -> Vec<Run> {
        self.runs.lock().clone()
    }

    pub(crate) fn attempts(&self, name: &str) -> Vec<u32> {
        self.runs(name).iter().map(|run| run.attempt).collect()
    }

    pub(crate) async fn until_runs(&self, name: &str, count: usize) -> Vec<Run> {
        let check = || async {
            Some(self.runs(name))
                .filter(|runs| runs.len() >= count)
                .ok_or(self.runs(name).len())
        };
        eventually(&format!("{count} runs of {name}"), check)
            .await
            .unwrap()
    }

    /// How often the handler has run for `name`, once nothing more is going to happen.
    pub(crate) async fn settled_runs(&self, name: &str) -> usize {
        self.settle().await;
        self.runs(name).len()
    }

    /// Sends a marker through the Foos' watch and the queue.
    pub(crate) async fn mark_primaries(&self) -> Context {
        let mut marker = json!(Foo::new(MARKER, FooSpec::default()));
        marker["spec"]["count"] = self.markers.fetch_add(1, SeqCst).into();
        let version = self.apply(&marker).await.unwrap().version().to_string();
        let seen = || async {
            self.probe
                .marker
                .lock()
                .clone()
                .filter(|(seen, _)| *seen == version)
                .ok_or("not yet")
        };
        eventually("the marker's pass", seen).await.unwrap().1
    }

    /// Waits until the operator has heard of all that has happened so far, by sending a marker through each watch.
    pub(crate) async fn sync(&self) {
        let cx = self.mark_primaries().await;
        let bare =
            |kind: &str| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": MARKER}});
        let mut service = bare("Service");
        service["spec"] = json!({"clusterIP": "None"});
        let markers = [
            (Kind::of::<ConfigMap>(), bare("ConfigMap")),
            (Kind::of::<Secret>(), bare("Secret")),
            (Kind::of::<Service>(), service),
            (Kind::of::<Deployment>(), workload("Deployment", MARKER)),
            (
                Kind::new("apps/v1", "StatefulSet", "statefulsets"),
                workload("StatefulSet", MARKER),
            ),
        ];
        for (kind, mut marker) in markers {
            for watch in cx.watches(&kind, Some(self.namespace())) {
                marker["metadata"]["labels"] = json!({"round": self.markers.fetch_add(1, SeqCst).to_string(), lapstrake::MANAGED_BY: "operator"});
                let written = self.apply(&marker).await.unwrap();
                until("a watch to deliver its marker", || {
                    watch.position() >= *written.version()
                })
                .await;
            }
        }
        self.mark_primaries().await;
    }

    /// Waits until every pass that events call for has run.
    pub(crate) async fn settle(&self) {
        let round = || async {
            until("passes to end", || self.probe.in_flight.lock().is_empty()).await;
            let before = self.probe.begun.load(SeqCst);
            self.sync().await;
            if self.probe.begun.load(SeqCst) == before {
                Ok(())
            } else {
                Err("passes keep coming")
            }
        };
        eventually("the operator to settle", round).await.unwrap();
        assert!(
            !self.probe.overlapped.load(SeqCst),
            "two passes over one object overlapped"
        );
    }

    fn api(&self, kind: &Kind) -> Api<DynamicObject> {
        let resource = ApiResource {
            group: kind.group().into(),
            version: kind.api_version().rsplit('/').next().unwrap().into(),
            api_version: kind.api_version().into(),
            kind: kind.name().into(),
            plural: kind.plural().into(),
        };
        if kind.is_namespaced() {
            Api::default_namespaced_with(self.admin(), &resource)
        } else {
            Api::all_with(self.admin(), &resource)
        }
    }

    pub(crate) async fn post<K: Object>(&self, object: K) -> K {
        let object = serde_json::from_value(json!(object)).unwrap();
        let params = PostParams {
            field_manager: Some("user".into()),
            ..Default::default()
        };
        self.api(&Kind::of::<K>())
            .create(&params, &object)
            .await
            .unwrap()
            .try_parse()
            .unwrap()
    }

    pub(crate) async fn create(&self, name: &str) -> Foo {
        self.post(Foo::new(
            name,
            FooSpec {
                value: "first".into(),
                count: None,
            },
        ))
        .await
    }

    pub(crate) async fn create_many(&self, names: impl Iterator<Item = String>) {
        futures::StreamExt::for_each_concurrent(
            futures::stream::iter(names),
            8,
            |name| async move { drop(self.create(&name).await) },
        )
        .await;
    }

    pub(crate) async fn patch<K: Object>(&self, name: &str, patch: Value) {
        self.api(&Kind::of::<K>())
            .patch(name, &PatchParams::apply("user"), &Patch::Merge(patch))
            .await
            .unwrap();
    }

    pub(crate) async fn edit(&self, name: &str, value: &str) {
        self.patch::<Foo>(name, json!({"spec": {"value": value}}))
            .await;
    }

    pub(crate) async fn set_count(&self, name: &str, count: usize) {
        self.patch::<Foo>(name, json!({"spec": {"count": count}}))
            .await;
    }

    pub(crate) async fn create_ready(&self, name: &str) {
        self.create(name).await;
        self.ready(name).await;
    }

    pub(crate) async fn annotate<K: Object>(&self, name: &str, key: &str, value: impl Into<Value>) {
        self.patch::<K>(
            name,
            json!({"metadata": {"annotations": {key: value.into()}}}),
        )
        .await;
    }

    pub(crate) async fn set_finalizers<K: Object>(&self, name: &str, finalizers: &[&str]) {
        self.patch::<K>(name, json!({"metadata": {"finalizers": finalizers}}))
            .await;
    }

    /// Waits until a Foo's status has `value`.
    pub(crate) async fn shows(&self, name: &str, value: &str) -> Foo {
        self.wait_for(name, |object: &Foo| {
            object.status().value.as_deref() == Some(value)
        })
        .await
        .unwrap()
    }

    pub(crate) async fn label<K: Object>(&self, name: &str, value: &str) {
        self.patch::<K>(name, json!({"metadata": {"labels": {"touched": value}}}))
            .await;
    }

    pub(crate) async fn delete<K: Object>(&self, name: &str) {
        self.sandbox.delete::<K>(name).await.unwrap();
    }

    pub(crate) async fn find<K: Object>(&self, name: &str) -> Option<K> {
        self.api(&Kind::of::<K>())
            .get_opt(name)
            .await
            .unwrap()
            .map(|object| object.try_parse().unwrap())
    }

    pub(crate) async fn get<K: Object>(&self, name: &str) -> K {
        self.wait_for(name, |_| true).await.unwrap()
    }

    /// The names of all objects of a kind but the marker.
    pub(crate) async fn names<K: Object>(&self) -> Vec<String> {
        let list = self
            .api(&Kind::of::<K>())
            .list(&Default::default())
            .await
            .unwrap();
        list.iter()
            .map(ResourceExt::name_any)
            .filter(|name| name != MARKER)
            .collect()
    }

    /// Waits until a Foo's status says that its present spec has been served.
    pub(crate) async fn served(&self, name: &str) -> Foo {
        let is_served = |object: &Foo| {
            let (status, wanted) = (object.status(), object.served());
            (status.value, status.observed_generation) == (wanted.value, wanted.observed_generation)
        };
        self.wait_for(name, is_served).await.unwrap()
    }

    /// The operator's writes, as in `apply configmaps a: 201`.
    pub(crate) fn writes(&self) -> Vec<String> {
        self.requests(Exchange::is_write)
    }

    pub(crate) fn failed_requests(&self) -> Vec<String> {
        self.requests(|request| request.code.is_some_and(|code| code >= 400))
    }

    pub(crate) fn requests(&self, filter: impl Fn(&Exchange) -> bool) -> Vec<String> {
        self.traffic()
            .requests()
            .iter()
            .filter(|request| filter(request))
            .map(ToString::to_string)
            .collect()
    }

    /// Runs `body` once, as the pass over a new Foo called `a`, and gives what it returns.
    pub(crate) async fn in_pass<L, T: Send + 'static, F>(
        &'static self,
        controller: Controller<Foo>,
        stack: ServiceBuilder<L>,
        body: impl FnOnce(Arc<Foo>, Context) -> F + Send + 'static,
    ) -> T
    where
        L: Layer<Handler<Foo>, Service: Stack<Foo>>,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let once = Mutex::new(Some((body, sender)));
        if self.find::<Foo>("a").await.is_none() {
            self.create("a").await;
        }
        self.start(
            controller,
            stack,
            move |object: Arc<Foo>, cx| -> lapstrake::PassFuture {
                let once = (object.name_any() == "a")
                    .then(|| once.lock().take())
                    .flatten();
                Box::pin(async move {
                    if let Some((body, sender)) = once {
                        _ = sender.send(body(object, cx).await);
                    }
                    Ok(Action::Done)
                })
            },
        );
        tokio::time::timeout(Duration::from_secs(120), receiver)
            .await
            .unwrap()
            .expect("the pass panicked")
            .unwrap()
    }
}
