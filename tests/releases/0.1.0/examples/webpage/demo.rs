//! Runs the operator on a control plane of its own, as the account that its manifests make, and checks what it does.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    events::v1::Event,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use lapstrake::{
    Kind, Settings, Target, telemetry,
    testkit::{ControlPlane, Sandbox, eventually},
};
use serde_json::json;
use tracing_subscriber::{filter::LevelFilter, prelude::*};

use crate::{
    journal::Journal,
    operator::{self, FINALIZER, PAUSED},
    page::WebPage,
    tree::Tree,
};

const SAMPLE: &str = include_str!("sample.yaml");

pub(crate) async fn run(files: &[PathBuf], stay: bool, mut settings: Settings) -> Result<()> {
    let read =
        |file: &PathBuf| std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()));
    let texts = files.iter().map(read).collect::<Result<Vec<_>>>()?;

    // What `telemetry::init` does, and a layer of our own.
    let ((export, _telemetry), tree) = (telemetry::layer()?, Tree::default());
    let layers = tracing_subscriber::registry().with(export).with(telemetry::logs()?);
    layers.with(tree.clone().with_filter(LevelFilter::INFO)).init();

    println!("Starting etcd, kube-apiserver and the operator");
    let plane = ControlPlane::start(&["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]).await?;
    let demo = Demo { sandbox: Sandbox::on(&plane).await?, journal: Journal::default() };
    let build = |client| {
        let mut settings = settings.clone();
        // The manifests would refuse a port of 0, which is of use here.
        settings.admin_address = None;
        Ok(operator::build(client, operator::IMAGE, Some(demo.journal.clone()))?.settings(settings))
    };
    let operator = demo.sandbox.install(build).await?;
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    settings.inspector.get_or_insert(any_port);
    settings.admin_address.get_or_insert(any_port);
    let operator = operator.settings(settings);

    let script = async {
        if files.is_empty() {
            demo.tour().await?;
        }
        for (file, text) in files.iter().zip(&texts) {
            demo.apply(file, text).await.with_context(|| file.display().to_string())?;
        }
        print!("\nAll outcomes held. The busiest pass, as its trace shows it:\n{tree}");
        if stay {
            let (kubectl, kubeconfig) = (plane.kubectl()?, plane.kubeconfig());
            println!("\nStill running; Ctrl-C stops it. To reach it:");
            operator.inspector_address().inspect(|address| println!("  http://{address}/ is the inspector"));
            println!("  {kubectl:?} --kubeconfig {kubeconfig:?} --namespace {} get webpages", demo.sandbox.namespace());
            demo.journal.follow().await;
        }
        Ok(())
    };
    let mut finished = false;
    let result = tokio::select! {
        result = script => { finished = true; result }
        result = operator.run() => result.map_err(Into::into),
    };
    if result.is_err() {
        demo.journal.print().await;
    }
    ensure!(finished || stay || result.is_err(), "stopped before the outcomes were checked");
    result
}

struct Demo {
    sandbox: Sandbox,
    journal: Journal,
}

impl Demo {
    async fn tour(&self) -> Result<()> {
        let sandbox = &self.sandbox;
        let (pages, config_maps) = (
            Api::<WebPage>::default_namespaced(sandbox.admin()),
            Api::<ConfigMap>::default_namespaced(sandbox.admin()),
        );
        let params = PatchParams::default();

        self.step("Create the page", async {
            let created = sandbox.apply_yaml(SAMPLE).await?;
            self.until_served(&created).await
        })
        .await?;
        self.step("Edit it", async {
            pages
                .patch("hello", &params, &Patch::Merge(json!({"spec": {"html": "<h1>Edited</h1>", "replicas": 2}})))
                .await?;
            self.until_served_in(sandbox.namespace(), "hello").await
        })
        .await?;
        self.step("Its Deployment becomes ready", async {
            sandbox.mark_ready::<Deployment>("hello").await?;
            sandbox
                .wait_for("hello", |page: &WebPage| {
                    page.status.as_ref().is_some_and(|status| status.ready_replicas == Some(2))
                })
                .await?;
            let events = Api::<Event>::default_namespaced(sandbox.admin());
            let first = || async { events.list(&Default::default()).await?.items.pop().context("there is none") };
            let event = eventually("an Event", first).await?;
            println!("  Event {}: {}", event.reason.unwrap_or_default(), event.note.unwrap_or_default());
            Ok(())
        })
        .await?;
        self.step("Install the ServiceMonitor CRD", async {
            sandbox.apply_yaml(include_str!("monitor-crd.yaml")).await?;
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("monitoring.coreos.com", "v1", "ServiceMonitor"));
            let monitors = Api::<DynamicObject>::default_namespaced_with(sandbox.admin(), &kind);
            Ok(eventually("the page's ServiceMonitor", || monitors.get("hello")).await.map(drop)?)
        })
        .await?;
        self.step("Damage its ConfigMap", async {
            config_maps.patch("hello", &params, &Patch::Merge(json!({"data": {"index.html": "defaced"}}))).await?;
            self.until_served_in(sandbox.namespace(), "hello").await
        })
        .await?;
        self.step("Try a version of the operator with another image, in a dry run", async {
            let found = operator::build(sandbox.client(), "nginx:1.30", None)?.dry_run().await?;
            found.to_string().lines().for_each(|line| println!("{}", format!("  {line}").trim_end()));
            let stored = json!(sandbox.wait_for("hello", |_: &Deployment| true).await?.spec).to_string();
            ensure!(found.changes() > 0 && stored.contains(operator::IMAGE), "it was no dry run");
            Ok(())
        })
        .await?;
        self.step("Delete the page", async {
            sandbox.delete::<WebPage>("hello").await?;
            sandbox.wait_gone::<WebPage>("hello").await?;
            Ok(sandbox.wait_gone::<Service>("hello").await?)
        })
        .await
    }

    async fn apply(&self, file: &Path, text: &str) -> Result<()> {
        self.step(&format!("Apply {}", file.display()), async {
            let applied = self.sandbox.apply_yaml(text).await?;
            ensure!(!applied.is_empty(), "it holds no object");
            self.until_served(&applied).await
        })
        .await
    }

    async fn step(&self, title: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        println!("\n{title}");
        work.await?;
        self.journal.print().await;
        println!("  ok");
        Ok(())
    }

    async fn until_served(&self, objects: &[Target]) -> Result<()> {
        for page in objects.iter().filter(|object| *object.kind() == Kind::of::<WebPage>()) {
            self.until_served_in(page.key().namespace().unwrap_or_default(), page.key().name()).await?;
        }
        Ok(())
    }

    /// Waits until the page's finalizer, status and children are what its spec asks for.
    async fn until_served_in(&self, namespace: &str, name: &str) -> Result<()> {
        let check = || async {
            let admin = || self.sandbox.admin();
            let page: WebPage = Api::namespaced(admin(), namespace).get(name).await?;
            ensure!(page.finalizers() == [FINALIZER], "its finalizers are {:?}", page.finalizers());
            if page.annotations().contains_key(PAUSED) {
                return Ok(());
            }
            let status = page.status.clone().unwrap_or_default();
            ensure!(status.observed_generation == page.metadata.generation, "its status is {status:?}");
            let config_map: ConfigMap = Api::namespaced(admin(), namespace).get(name).await?;
            ensure!(config_map.data == page.config_map().data, "its ConfigMap holds {:?}", config_map.data);
            let deployment: Deployment = Api::namespaced(admin(), namespace).get(name).await?;
            let replicas = deployment.spec.and_then(|spec| spec.replicas);
            ensure!(replicas == Some(page.spec.replicas.into()), "its Deployment has {replicas:?} replicas");
            let service: Service = Api::namespaced(admin(), namespace).get(name).await?;
            ensure!(
                service.owner_references().iter().any(|owner| Some(&owner.uid) == page.uid().as_ref()),
                "its Service is not its own"
            );
            Ok(())
        };
        Ok(eventually(&format!("page {name} to be served"), || async {
            check().await.map_err(|error| error.to_string())
        })
        .await?)
    }
}
