//! The check that a new release makes of a cluster in which an old one is installed.

mod conversions;
mod dropping;
mod schemas;
mod validators;

use kube::CustomResource;
use lapstrake::{Cli, Settings, UpgradeCheck, clap::Parser};
use serde::{Deserialize, Serialize};

use crate::support::*;

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// A CRD of Sites whose only version, `v1`, has `fields` in its spec.
fn site_crd(group: &str, fields: &str) -> Value {
    let mut crd = open_crd(group, "Site", &["v1"]);
    let spec = json!({"type": "object", "properties": yaml(fields)});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": {"spec": spec}});
    crd
}

fn site(api_version: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": "Site", "metadata": {"name": name}, "spec": spec})
}

/// A release that ships `crd`, run by an administrator.
fn release(world: &World, crd: &Value) -> Operator {
    Operator::new("sites", world.admin()).crd(typed(crd.clone()))
}

/// Checks that the report passes or fails as expected and has each of `parts`, and returns its text.
#[track_caller]
fn assert_report(
    report: Result<UpgradeCheck, lapstrake::Error>,
    passes: bool,
    parts: &[&str],
) -> String {
    let report = report.unwrap();
    let text = report.to_string();
    assert_eq!(report.into_result().is_ok(), passes, "{text}");
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
    text
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "typed.upgrades.example.com",
    version = "v1",
    kind = "Site",
    namespaced,
    schema = "disabled"
)]
struct SiteSpec {
    port: u16,
}

#[tokio::test]
async fn the_command_fails_while_an_object_does_not_fit_the_new_type() {
    let world = World::new().await;
    let crd = site_crd("typed.upgrades.example.com", "{port: {type: integer}}");
    let api_version = "typed.upgrades.example.com/v1";
    world.apply(&crd).await.unwrap();
    let large = site(api_version, "large", json!({"port": 70_000}));
    world.apply(&large).await.unwrap();

    let build = |client| -> Result<Operator> {
        let controller = Controller::<Site>::new("sites", client);
        let pipeline = controller.build(ServiceBuilder::new(), no_handler)?;
        Ok(pipeline.into_operator().crd(typed(crd.clone())))
    };
    let report = build(world.admin()).unwrap().check_upgrade().await;
    let parts = [
        "Failure: controller sites",
        "/large: `spec.port` does not fit the Rust type",
    ];
    assert_report(report, false, &parts);

    let kubeconfig = ControlPlane::shared().await.unwrap().kubeconfig();
    let kubeconfig = format!("--kubeconfig={}", kubeconfig.display());
    let check = |flags: &[&str]| {
        Cli::parse_from([&["sites", "check", &kubeconfig], flags].concat()).execute(build)
    };
    assert_eq!(check(&["--upgrade"]).await, ExitCode::FAILURE);
    assert_eq!(check(&[]).await, ExitCode::SUCCESS);
    assert_eq!(
        check(&["--upgrade", "--namespace=other"]).await,
        ExitCode::SUCCESS
    );
    world
        .patch::<Site>("large", json!({"spec": {"port": 80}}))
        .await;
    assert_eq!(check(&["--upgrade"]).await, ExitCode::SUCCESS);
}

#[tokio::test]
async fn what_the_new_manifests_add_may_be_missing_and_nothing_is_changed() {
    let world = World::new().await;
    let crd = site_crd("fresh.upgrades.example.com", "{}");
    let kind = Kind::new("fresh.upgrades.example.com/v1", "Site", "sites");
    let operator = release(world, &crd).uses(lapstrake::Right::untyped(kind, &["get"]));
    let text = assert_report(operator.check_upgrade().await, true, &[]);
    assert_eq!(text, "Tried 0 objects. Nothing was found that would break.");
    assert!(
        world
            .find::<Crd>("sites.fresh.upgrades.example.com")
            .await
            .is_none()
    );

    let foreign = Kind::new("absent.upgrades.example.com/v1", "Mesh", "meshes");
    let operator = operator.uses(lapstrake::Right::untyped(foreign, &["get"]));
    assert_report(operator.check_upgrade().await, false, &["needs Mesh"]);
}

#[tokio::test]
async fn a_check_that_may_not_read_is_incomplete() {
    let world = World::new().await;
    let crd = site_crd("unread.upgrades.example.com", "{}");
    world.apply(&crd).await.unwrap();
    let client = Account::new(world).await.client().await;
    let operator = Operator::new("sites", client).crd(typed(crd));
    let parts = [
        "Not judged: sites.unread.upgrades.example.com: whether the API server accepts",
        "Incomplete: could not compare the CRD",
        "The check is incomplete",
    ];
    assert_report(operator.check_upgrade().await, false, &parts);
}
