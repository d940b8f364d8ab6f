//! Runs the WebPage operator on a local control plane, and checks what the operator does.
//!
//! The operator runs as the service account from its own manifests, so the demo also shows that the
//! generated RBAC permissions are sufficient.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    events::v1::Event,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use lapstrake::{
    Kind, Operator, Settings, Target, telemetry,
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

/// The name of the WebPage in `sample.yaml`, which is also the name of each of its dependents.
const SAMPLE_NAME: &str = "hello";

/// This flag makes the API server check the RBAC permissions that setting an owner reference needs,
/// as some clusters do.
const ENFORCE_OWNER_PERMISSIONS: &str =
    "--enable-admission-plugins=OwnerReferencesPermissionEnforcement";

/// A YAML file that was named on the command line.
struct YamlFile {
    path: PathBuf,
    text: String,
}

/// Runs the demo. It applies the files at `paths`, or gives a tour with a sample page if there are
/// none. With `stay`, it then keeps running until it is interrupted.
pub(crate) async fn run(paths: &[PathBuf], stay: bool, settings: Settings) -> Result<()> {
    let files = read_files(paths)?;

    // This sets up the same logs and traces as `telemetry::init`, and adds the `Tree` layer.
    let (export, _telemetry) = telemetry::layer()?;
    let tree = Tree::default();
    tracing_subscriber::registry()
        .with(export)
        .with(telemetry::logs()?)
        .with(tree.clone().with_filter(LevelFilter::INFO))
        .init();

    println!("Starting etcd, kube-apiserver and the operator");
    let plane = ControlPlane::start(&[ENFORCE_OWNER_PERMISSIONS]).await?;
    let demo = Demo {
        sandbox: Sandbox::on(&plane).await?,
        journal: Journal::default(),
    };
    let operator = demo.install(settings).await?;

    let script = async {
        if files.is_empty() {
            demo.tour().await?;
        }
        for file in &files {
            let path = file.path.display().to_string();
            let title = format!("Apply {path}");
            let result = demo.step(&title, demo.apply(&file.text)).await;
            result.context(path)?;
        }
        print!("\nAll outcomes held. The busiest pass, as its trace shows it:\n{tree}");
        if stay {
            demo.print_how_to_connect(&plane, &operator)?;
            demo.journal.follow().await;
        }
        Ok(())
    };

    let mut script_ended = false;
    let result = tokio::select! {
        result = script => {
            script_ended = true;
            result
        }
        // The operator returns only if it fails, or if the process gets SIGINT or SIGTERM.
        result = operator.run() => result.map_err(Into::into),
    };
    if result.is_err() {
        demo.journal.print().await;
        return result;
    }
    ensure!(
        script_ended || stay,
        "stopped before the outcomes were checked"
    );
    Ok(())
}

fn read_files(paths: &[PathBuf]) -> Result<Vec<YamlFile>> {
    let mut files = Vec::new();
    for path in paths {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        files.push(YamlFile {
            path: path.clone(),
            text,
        });
    }
    Ok(files)
}

/// The namespace that the demo works in, and the record of what the operator does there.
struct Demo {
    sandbox: Sandbox,
    journal: Journal,
}

impl Demo {
    /// Applies the operator's manifests, and returns an operator that acts as their service
    /// account. Its inspector and admin server get free ports, unless `settings` names addresses.
    async fn install(&self, mut settings: Settings) -> Result<Operator> {
        // Manifests cannot be generated for an admin server on port 0, which is useful in a demo,
        // so the admin address is left out while they are generated.
        let mut manifest_settings = settings.clone();
        manifest_settings.admin_address = None;
        let build = |client| {
            let operator = operator::build(client, operator::IMAGE, Some(self.journal.clone()))?;
            Ok(operator.settings(manifest_settings.clone()))
        };
        let operator = self.sandbox.install_cluster_wide(build).await?;

        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        settings.inspector.get_or_insert(any_port);
        settings.admin_address.get_or_insert(any_port);
        Ok(operator.settings(settings))
    }

    /// Prints the address of the inspector, and a kubectl command that reaches the control plane.
    fn print_how_to_connect(&self, plane: &ControlPlane, operator: &Operator) -> Result<()> {
        let kubectl = plane.kubectl()?;
        let kubeconfig = plane.kubeconfig();
        let namespace = self.sandbox.namespace();
        println!("\nStill running; Ctrl-C stops it. To reach it:");
        if let Some(address) = operator.inspector_address() {
            println!("  http://{address}/ is the inspector");
        }
        println!("  {kubectl:?} --kubeconfig {kubeconfig:?} --namespace {namespace} get webpages");
        Ok(())
    }

    /// Prints `title`, runs `work`, and then prints the reconciles that `work` caused.
    async fn step(&self, title: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        println!("\n{title}");
        work.await?;
        self.journal.print().await;
        println!("  ok");
        Ok(())
    }

    /// Takes the sample page from creation to deletion, and checks the outcome of each step.
    async fn tour(&self) -> Result<()> {
        let sample = include_str!("sample.yaml");
        self.step("Create the page", self.apply(sample)).await?;
        self.step("Edit it", self.edit_page()).await?;
        self.step("Its Deployment becomes ready", self.mark_ready())
            .await?;
        self.step("Install the ServiceMonitor CRD", self.install_monitor_crd())
            .await?;
        self.step("Damage its ConfigMap", self.damage_config_map())
            .await?;
        self.step(
            "Try a version of the operator with another image, in a dry run",
            self.dry_run_new_image(),
        )
        .await?;
        self.step("Delete the page", self.delete_page()).await
    }

    /// Applies the objects in `yaml`, and waits until each WebPage among them is served.
    async fn apply(&self, yaml: &str) -> Result<()> {
        let applied: Vec<Target> = self.sandbox.apply_yaml(yaml).await?;
        ensure!(!applied.is_empty(), "it holds no object");
        for object in &applied {
            if *object.kind() == Kind::of::<WebPage>() {
                let namespace = object.key().namespace().unwrap_or_default();
                self.wait_served(namespace, object.key().name()).await?;
            }
        }
        Ok(())
    }

    /// Changes the sample page's HTML and replicas, and waits for its dependents to follow.
    async fn edit_page(&self) -> Result<()> {
        let pages = Api::<WebPage>::default_namespaced(self.sandbox.admin());
        let params = PatchParams::default();
        let patch = Patch::Merge(json!({"spec": {"html": "<h1>Edited</h1>", "replicas": 2}}));
        pages.patch(SAMPLE_NAME, &params, &patch).await?;
        self.wait_served(self.sandbox.namespace(), SAMPLE_NAME)
            .await
    }

    /// Marks the Deployment as ready, since the local control plane runs no pods. Then waits for
    /// the operator to report that in the page's status and in an Event.
    async fn mark_ready(&self) -> Result<()> {
        self.sandbox.mark_ready::<Deployment>(SAMPLE_NAME).await?;
        let is_ready = |page: &WebPage| match &page.status {
            Some(status) => status.ready_replicas == Some(2),
            None => false,
        };
        self.sandbox.wait_for(SAMPLE_NAME, is_ready).await?;

        let events = Api::<Event>::default_namespaced(self.sandbox.admin());
        let find_event = || async {
            let mut list = events.list(&ListParams::default()).await?;
            list.items.pop().context("there is none")
        };
        let event = eventually("an Event", find_event).await?;
        let reason = event.reason.unwrap_or_default();
        let note = event.note.unwrap_or_default();
        println!("  Event {reason}: {note}");
        Ok(())
    }

    /// Installs the ServiceMonitor CRD, and waits for the running operator to notice it and to
    /// create the page's ServiceMonitor.
    async fn install_monitor_crd(&self) -> Result<()> {
        let crd = include_str!("monitor-crd.yaml");
        self.sandbox.apply_yaml(crd).await?;

        let kind = GroupVersionKind::gvk("monitoring.coreos.com", "v1", "ServiceMonitor");
        let resource = ApiResource::from_gvk(&kind);
        let monitors =
            Api::<DynamicObject>::default_namespaced_with(self.sandbox.admin(), &resource);
        eventually("the page's ServiceMonitor", || monitors.get(SAMPLE_NAME)).await?;
        Ok(())
    }

    /// Overwrites the HTML in the page's ConfigMap, and waits for the operator to restore it.
    async fn damage_config_map(&self) -> Result<()> {
        let config_maps = Api::<ConfigMap>::default_namespaced(self.sandbox.admin());
        let params = PatchParams::default();
        let patch = Patch::Merge(json!({"data": {"index.html": "defaced"}}));
        config_maps.patch(SAMPLE_NAME, &params, &patch).await?;
        self.wait_served(self.sandbox.namespace(), SAMPLE_NAME)
            .await
    }

    /// Prints what an operator with a newer image would change, and checks that the stored
    /// Deployment still has the old image.
    async fn dry_run_new_image(&self) -> Result<()> {
        let new_operator = operator::build(self.sandbox.client(), "nginx:1.30", None)?;
        let report = new_operator.dry_run().await?;
        for line in report.to_string().lines() {
            let indented = format!("  {line}");
            println!("{}", indented.trim_end());
        }

        let deployments = Api::<Deployment>::default_namespaced(self.sandbox.admin());
        let stored = deployments.get(SAMPLE_NAME).await?;
        let has_old_image = json!(stored.spec).to_string().contains(operator::IMAGE);
        ensure!(report.changes() > 0 && has_old_image, "it was no dry run");
        Ok(())
    }

    /// Deletes the sample page, and waits until the page and its Service are gone.
    async fn delete_page(&self) -> Result<()> {
        self.sandbox.delete::<WebPage>(SAMPLE_NAME).await?;
        self.sandbox.wait_gone::<WebPage>(SAMPLE_NAME).await?;
        self.sandbox.wait_gone::<Service>(SAMPLE_NAME).await?;
        Ok(())
    }

    /// Waits until the finalizer, the status and the dependents of a WebPage match its spec.
    async fn wait_served(&self, namespace: &str, name: &str) -> Result<()> {
        let check = || async {
            let result = self.check_served(namespace, name).await;
            result.map_err(|error| error.to_string())
        };
        eventually(&format!("page {name} to be served"), check).await?;
        Ok(())
    }

    /// Fails unless the finalizer, the status and the dependents of a WebPage match its spec now.
    /// A paused page only needs to have its finalizer.
    async fn check_served(&self, namespace: &str, name: &str) -> Result<()> {
        let admin = || self.sandbox.admin();

        let page: WebPage = Api::namespaced(admin(), namespace).get(name).await?;
        let finalizers = page.finalizers();
        ensure!(
            finalizers == [FINALIZER],
            "its finalizers are {finalizers:?}"
        );
        if page.annotations().contains_key(PAUSED) {
            return Ok(());
        }

        let status = page.status.clone().unwrap_or_default();
        ensure!(
            status.observed_generation == page.metadata.generation,
            "its status is {status:?}"
        );

        let config_map: ConfigMap = Api::namespaced(admin(), namespace).get(name).await?;
        ensure!(
            config_map.data == page.config_map().data,
            "its ConfigMap holds {:?}",
            config_map.data
        );

        let deployment: Deployment = Api::namespaced(admin(), namespace).get(name).await?;
        let replicas = deployment.spec.and_then(|spec| spec.replicas);
        ensure!(
            replicas == Some(page.spec.replicas.into()),
            "its Deployment has {replicas:?} replicas"
        );

        let service: Service = Api::namespaced(admin(), namespace).get(name).await?;
        let is_owned_by_page = service
            .owner_references()
            .iter()
            .any(|owner| Some(&owner.uid) == page.metadata.uid.as_ref());
        ensure!(is_owned_by_page, "its Service is not its own");
        Ok(())
    }
}
