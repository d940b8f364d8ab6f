//! Upgrades a cluster through the three releases, and checks each outcome.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::{
    api::{admissionregistration::v1::ValidatingWebhookConfiguration, core::v1::ConfigMap},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, CustomResourceExt, ResourceExt,
    api::{Patch, PatchParams},
};
use lapstrake::{
    Error, Key, Object, Operator, Settings,
    testkit::{ControlPlane, Sandbox, check_round_trips, eventually},
};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{
    api::{v1, v1alpha1},
    releases,
};

const CRD: &str = "sites.example.com";

/// The field manager of the people who apply the sites.
const TEAM: &str = "team";

/// One replica of a release.
struct Replica {
    stop: CancellationToken,
    task: JoinHandle<Result<(), Error>>,
}

pub(crate) async fn play() -> Result<()> {
    try_the_conversion()?;

    println!("\nStarting etcd and kube-apiserver");
    let plane = ControlPlane::start(&[]).await?;
    let sandbox = Sandbox::on(&plane).await?;

    println!("\nInstall the first release, and create two sites at v1alpha1");
    let first = Replica::start(&sandbox, releases::first).await?;
    for name in ["shop", "blog"] {
        let spec = json!({"host": format!("{name}.example.com"), "replicas": 2});
        apply::<v1alpha1::Site>(&sandbox, name, spec).await?;
        until_served_as(&sandbox, name, Some(&format!("{name}.example.com"))).await?;
    }

    println!("\nAsk whether the third release, which has only v1, could follow at once");
    let report = releases::third(sandbox.admin()).map_err(anyhow::Error::from_boxed)?;
    match report.check_upgrade().await?.into_result() {
        Ok(report) => bail!("the check has passed: {report}"),
        Err(refusal) => println!("{}", indented(&refusal.to_string())),
    }

    println!("\nUpgrade to the second release, which adds v1 and renames `host` to `hostname`");
    check_upgrade(&sandbox, releases::second).await?;
    let second = Replica::start(&sandbox, releases::second).await?;
    first.stop().await?;
    let shop = get::<v1::Site>(&sandbox, "shop").await?;
    let hostname = shop.spec.hostname.unwrap_or_default();
    ensure!(
        hostname == "shop.example.com",
        "its hostname is {hostname:?}"
    );
    println!("  At v1, the site `shop` has the hostname {hostname}.");

    fill_in_a_default(&sandbox).await?;
    refuse_a_bad_edit(&sandbox).await?;
    rotate_the_certificate(&sandbox).await?;
    migrate(&sandbox).await?;

    println!("\nUpgrade to the third release, which removes v1alpha1");
    check_upgrade(&sandbox, releases::third).await?;
    let third = Replica::start(&sandbox, releases::third).await?;
    second.stop().await?;
    apply_after_the_removal(&sandbox).await?;
    third.stop().await
}

/// This needs no server, so an operator would have it among its unit tests.
fn try_the_conversion() -> Result<()> {
    println!("Convert generated sites to the other version and back");
    let crds = [v1alpha1::Site::crd(), v1::Site::crd()];
    let annotated = check_round_trips(&releases::versions(), crds)?;
    ensure!(annotated == ["v1 spec.contact"], "{annotated:?}");
    println!("  No field is lost. An annotation keeps `spec.contact`, which v1alpha1 lacks.");
    Ok(())
}

async fn fill_in_a_default(sandbox: &Sandbox) -> Result<()> {
    println!("\nCreate a site at v1 with no contact, and edit it with an old client");
    let spec = json!({"hostname": "docs.example.com", "replicas": 1});
    let created = apply::<v1::Site>(sandbox, "docs", spec).await?;
    let contact = created.spec.contact.context("it has no contact")?;

    let mut old = get::<v1alpha1::Site>(sandbox, "docs").await?;
    old.spec.replicas = 3;
    let api = Api::<v1alpha1::Site>::default_namespaced(sandbox.admin());
    api.replace("docs", &Default::default(), &old).await?;
    let edited = get::<v1::Site>(sandbox, "docs").await?.spec;
    ensure!(
        (edited.replicas, edited.contact.as_ref()) == (3, Some(&contact)),
        "{edited:?}"
    );
    println!(
        "  The mutator has made {contact:?} its contact, which survives the edit at v1alpha1."
    );
    Ok(())
}

async fn refuse_a_bad_edit(sandbox: &Sandbox) -> Result<()> {
    println!("\nGive the blog the shop's hostname");
    let spec = json!({"host": "shop.example.com", "replicas": 2});
    let Err(refusal) = apply::<v1alpha1::Site>(sandbox, "blog", spec).await else {
        bail!("the edit is allowed");
    };
    let reason = "spec.hostname: is taken by site shop";
    ensure!(refusal.to_string().contains(reason), "{refusal}");
    println!("  The validator refuses it: {reason}.");
    Ok(())
}

async fn rotate_the_certificate(sandbox: &Sandbox) -> Result<()> {
    println!("\nKeep writing until the certificate has been replaced");
    sandbox.stop_reusing_webhook_connections();
    let first = trusted_cas(sandbox).await?;
    for writes in 1..3000 {
        let spec = json!({"hostname": "news.example.com", "replicas": writes});
        apply::<v1::Site>(sandbox, "news", spec).await?;
        let trusted = trusted_cas(sandbox).await?;
        if !trusted.iter().any(|ca| first.contains(ca)) {
            println!("  The API server now trusts only a new CA. None of {writes} writes failed.");
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    bail!("the certificate has not been replaced")
}

/// Returns the certificates in the validator's `caBundle`, as text.
async fn trusted_cas(sandbox: &Sandbox) -> Result<Vec<String>> {
    let api = Api::<ValidatingWebhookConfiguration>::all(sandbox.admin());
    let mut configurations = api.list(&Default::default()).await?.into_iter();
    let webhook = configurations.find_map(|configuration| configuration.webhooks?.pop());
    let bundle = webhook.and_then(|webhook| webhook.client_config.ca_bundle);
    let text = String::from_utf8(bundle.context("there is no caBundle")?.0)?;
    let certificates = text.split("-----BEGIN").skip(1);
    Ok(certificates.map(|text| text.trim().to_owned()).collect())
}

async fn migrate(sandbox: &Sandbox) -> Result<()> {
    println!("\nWait for the migration");
    let is_migrated =
        |crd: &CustomResourceDefinition| json!(crd.status)["storedVersions"] == json!(["v1"]);
    sandbox.wait_for(Key::new(None, CRD), is_migrated).await?;
    let check = || async {
        let sites = Api::<v1::Site>::default_namespaced(sandbox.admin());
        let settings = Api::<ConfigMap>::default_namespaced(sandbox.admin());
        let sites = sites.list(&Default::default()).await?;
        let settings = settings.list(&Default::default()).await?;
        let managers = sites.iter().flat_map(ResourceExt::managed_fields);
        let owners = settings.iter().flat_map(ResourceExt::owner_references);
        let mut named = managers
            .map(|entry| entry.api_version.as_deref())
            .chain(owners.map(|owner| Some(&*owner.api_version)));
        ensure!(named.all(|version| version == Some("example.com/v1")));
        Ok(())
    };
    eventually("nothing to name v1alpha1", check).await?;
    println!("  Only v1 is stored, and no field manager or ownerReference names v1alpha1.");
    Ok(())
}

/// The team last applied the blog at `v1alpha1`, where its name was in the field `host`.
async fn apply_after_the_removal(sandbox: &Sandbox) -> Result<()> {
    let is_gone = || async {
        let found = get::<v1alpha1::Site>(sandbox, "blog").await;
        found.err().ok_or("v1alpha1 is still served")
    };
    eventually("v1alpha1 to be removed", is_gone).await?;
    let blog = apply::<v1::Site>(sandbox, "blog", json!({"replicas": 5})).await?;
    ensure!(
        (blog.spec.replicas, &blog.spec.hostname) == (5, &None),
        "{:?}",
        blog.spec
    );
    until_served_as(sandbox, "blog", None).await?;
    println!("  An apply works, and removes the hostname that its manager once set as `host`.");
    Ok(())
}

impl Replica {
    /// Applies the manifests of a release, starts a replica, and waits until that is ready.
    async fn start(
        sandbox: &Sandbox,
        release: fn(Client) -> lapstrake::Result<Operator>,
    ) -> Result<Self> {
        let mut settings = Settings::default();
        settings.leader_elect = true;
        settings.webhooks.certificate_lifetime = Duration::from_secs(20);
        let build = |client| Ok(release(client)?.settings(settings));
        let operator = sandbox.install_cluster_wide(build).await?;

        let stop = CancellationToken::new();
        let task = tokio::spawn(operator.run_until(stop.clone().cancelled_owned()));
        sandbox.wait_for_webhooks(&operator).await?;
        // The validator reads a cache, which can be listed only once the conversion is served.
        let has_synced = || async {
            let health = operator.health();
            ensure!(health.is_ready(), "{health}");
            Ok(())
        };
        eventually("the caches to sync", has_synced).await?;
        Ok(Self { stop, task })
    }

    async fn stop(self) -> Result<()> {
        self.stop.cancel();
        Ok(self.task.await??)
    }
}

/// Does what `check --upgrade` of a release does, and fails if that does.
async fn check_upgrade(
    sandbox: &Sandbox,
    release: fn(Client) -> lapstrake::Result<Operator>,
) -> Result<()> {
    let operator = release(sandbox.admin()).map_err(anyhow::Error::from_boxed)?;
    let report = operator.check_upgrade().await?.into_result()?;
    println!("{}", indented(&report.to_string()));
    Ok(())
}

async fn apply<K>(sandbox: &Sandbox, name: &str, spec: Value) -> kube::Result<K>
where
    K: Object<Scope = k8s_openapi::NamespaceResourceScope>,
{
    let site = json!({"apiVersion": K::api_version(&()), "kind": "Site",
        "metadata": {"name": name}, "spec": spec});
    let api = Api::<K>::default_namespaced(sandbox.admin());
    api.patch(name, &PatchParams::apply(TEAM), &Patch::Apply(site))
        .await
}

async fn get<K>(sandbox: &Sandbox, name: &str) -> kube::Result<K>
where
    K: Object<Scope = k8s_openapi::NamespaceResourceScope>,
{
    Api::default_namespaced(sandbox.admin()).get(name).await
}

/// Waits until the controller has put `hostname` in the site's ConfigMap.
async fn until_served_as(sandbox: &Sandbox, name: &str, hostname: Option<&str>) -> Result<()> {
    let has_name = |settings: &ConfigMap| json!(settings.data)["server_name"] == json!(hostname);
    sandbox.wait_for(name, has_name).await?;
    Ok(())
}

fn indented(text: &str) -> String {
    format!("  {}", text.replace('\n', "\n  "))
}
