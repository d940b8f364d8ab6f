//! The migration of stored objects.

mod hazards;
mod three_versions;

use std::time::Instant;

use futures::{StreamExt, stream};
use kube::{Api, api::ListParams};
use lapstrake::{
    Right,
    testkit::Exchange,
    webhook::{Conversion, Review, Validator, Verdict},
};

use super::conversion::sites::*;
use crate::support::*;

/// Returns the sites of a group whose CRD has only the old version.
async fn first_release(number: usize) -> Sites {
    let sites = Sites::new(number).await;
    sites.world.install_crd(&sites.crd(OLD)).await.unwrap();
    sites
}

/// Installs the release that has both versions. Its pods would elect a leader, but a killed one would
/// then keep the next waiting for the Lease.
async fn upgrade<const N: usize>(
    sites: &Sites,
    add: impl FnOnce(Operator) -> Operator,
) -> Operator {
    let conversion = versions::<N>().migration_rate(500);
    let build = |operator| add(sites.ship(operator).conversion(conversion));
    sites.world.install_webhooks(build).await
}

fn progress(running: &Running) -> String {
    let tasks = running.operator.health().tasks;
    let progress = tasks.first().and_then(|task| task.progress.clone());
    progress.unwrap_or_default()
}

async fn until_migrated(running: &Running) -> String {
    let check = || async {
        let progress = progress(running);
        if progress.starts_with("migrated") {
            Ok(progress)
        } else {
            Err((progress, running.operator.health().to_string()))
        }
    };
    eventually("the migration", check).await.unwrap()
}

fn patches_a_site(exchange: &Exchange) -> bool {
    exchange.is_write() && exchange.resource.starts_with("sites")
}

fn site_patches(world: &World) -> usize {
    let requests = world.traffic().requests();
    requests
        .iter()
        .filter(|it| patches_a_site(it) && it.code == Some(200))
        .count()
}

/// Returns the apiVersion and the fields of each manager of `object`.
fn managers(object: &Value) -> Value {
    let mut managers = json!({});
    for entry in object["metadata"]["managedFields"].as_array().unwrap() {
        let mut fields = entry["fieldsV1"].clone();
        // The API server does not give a manager at the new version the annotation for `legacy`.
        fields.as_object_mut().unwrap().remove("f:metadata");
        managers[entry["manager"].as_str().unwrap()] = json!([entry["apiVersion"], fields]);
    }
    managers
}

/// Has four managers write the site `name` at the old version.
async fn write_old(sites: &Sites, name: &str) {
    let ports = json!([{"label": "web", "number": 80}]);
    let spec = json!({"host": name, "legacy": "x", "aliases": ["www"], "ports": ports});
    sites.apply(OLD, "gitops", name, spec).await;
    let ports = json!([{"label": "web", "note": "public"}, {"label": "stats", "number": 9090}]);
    sites
        .apply(OLD, "monitor", name, json!({"ports": ports}))
        .await;
    sites
        .merge(OLD, "scaler", name, json!({"spec": {"replicas": 3}}))
        .await;
    let status = json!({"status": {"address": "here"}});
    sites
        .try_apply(OLD, "controller", name, status)
        .await
        .unwrap();
}

/// Has the same managers write the same at the new version.
async fn write_new(sites: &Sites, name: &str) -> Value {
    let endpoints = json!([{"id": "web", "port": 80}]);
    let spec = json!({"hostname": name, "names": ["www"], "endpoints": endpoints});
    sites.apply(NEW, "gitops", name, spec).await;
    let endpoints = json!([{"id": "web", "comment": "public"}, {"id": "stats", "port": 9090}]);
    sites
        .apply(NEW, "monitor", name, json!({"endpoints": endpoints}))
        .await;
    sites
        .merge(NEW, "scaler", name, json!({"spec": {"size": 3}}))
        .await;
    let status = json!({"status": {"url": "here"}});
    sites
        .try_apply(NEW, "controller", name, status)
        .await
        .unwrap()
}

/// Set `MIGRATION_OBJECTS` for a larger run.
#[tokio::test]
async fn a_migration_that_is_killed_three_times_loses_no_field_and_no_owner() {
    let count: usize = std::env::var("MIGRATION_OBJECTS").map_or(24, |it| it.parse().unwrap());
    let names: Vec<String> = (0..count).map(|index| format!("site-{index}")).collect();
    let sites = &first_release(10).await;
    let world = sites.world;
    let each = || stream::iter(&names);
    each()
        .for_each_concurrent(8, |name| write_old(sites, name))
        .await;
    let generation = sites.get(OLD, "site-0").await["metadata"]["generation"].clone();

    let began = Instant::now();
    let operator = upgrade::<10>(sites, |operator| operator).await;
    // Each object takes two writes. A run is killed when the API server has carried out a write whose
    // answer has not arrived.
    for quarter in 1..=3 {
        let running = Running::new(operator.clone());
        let goal = quarter * count / 2;
        let mut sent = site_patches(world);
        let held = world.traffic().hold_responses(move |exchange| {
            sent += usize::from(patches_a_site(exchange));
            patches_a_site(exchange) && sent > goal
        });
        until_advanced(&running, || held.hits() > 0).await;
        running.task.abort();
        _ = running.task.await;
        until("the run to end", || operator.health().tasks.is_empty()).await;
        assert_eq!(sites.stored_versions().await, [OLD, NEW]);
    }
    let running = Running::new(operator);
    until_advanced(&running, || progress(&running).starts_with("migrated")).await;
    let patches = site_patches(world);
    println!(
        "{count} objects took {:?} and {patches} patches",
        began.elapsed()
    );
    assert!(patches <= 2 * count, "{patches} patches");
    // At the new version, a kill in the middle of this write would make the API server erase the
    // object's managers. The kills above hit that moment only now and then.
    let mut rewrites = world.traffic().requests();
    rewrites.retain(|it| it.is("patch", "sites/status"));
    assert!(rewrites.len() >= count, "{} rewrites", rewrites.len());
    for rewrite in rewrites {
        assert_eq!(rewrite.body["apiVersion"], json!(sites.api_version(OLD)));
    }
    assert_eq!(sites.stored_versions().await, [NEW]);
    assert!(
        !sites
            .installed()
            .await
            .annotations()
            .contains_key("lapstrake.dev/migration")
    );

    // The last run may have needed no conversion, and finished before its webhook was ready.
    world.wait_for_webhooks(&running.operator).await.unwrap();

    // The API server itself says who should own what.
    let model = write_new(sites, "model").await;
    let list = sites.api(NEW).list(&ListParams::default()).await.unwrap();
    assert_eq!(list.items.len(), count + 1);
    for site in list.items.iter().filter(|site| site.name_any() != "model") {
        let mut spec = model["spec"].clone();
        spec["hostname"] = site.name_any().into();
        let site = json!(site);
        assert_eq!((&site["spec"], &site["status"]), (&spec, &model["status"]));
        assert_eq!(managers(&site), managers(&model));
        assert_eq!(site["metadata"]["generation"], generation);
    }
    let has_legacy = |name| async move {
        assert_eq!(sites.get(OLD, name).await["spec"]["legacy"], "x");
    };
    each()
        .map(String::as_str)
        .for_each_concurrent(8, has_legacy)
        .await;
    running.stop().await;

    // The next release has no old version and no webhook.
    let last = |operator: Operator| {
        operator
            .crd(sites.crd(NEW))
            .conversion(Conversion::<New<10>>::new())
    };
    _ = world.install_webhooks(last).await;
    assert_eq!(
        sites.installed().await.spec.conversion.unwrap().strategy,
        "None"
    );
    let is_gone = || async {
        sites
            .api(OLD)
            .get("model")
            .await
            .err()
            .ok_or("it is served")
    };
    eventually("the old version to go", is_gone).await.unwrap();
    let prune = |name| async move {
        let site = sites.apply(NEW, "monitor", name, json!({})).await;
        assert_eq!(
            site["spec"]["endpoints"],
            json!([{"id": "web", "port": 80}])
        );
        let site = sites
            .apply(NEW, "gitops", name, json!({"hostname": "new"}))
            .await;
        assert_eq!(
            site["spec"],
            json!({"hostname": "new", "size": 3, "names": [], "tier": "basic"})
        );
        assert_eq!(site["metadata"].get("annotations"), None);
        let status = json!({"status": {}});
        let site = sites
            .try_apply(NEW, "controller", name, status)
            .await
            .unwrap();
        assert_eq!(site["status"].get("url"), None);
    };
    each()
        .map(String::as_str)
        .for_each_concurrent(8, prune)
        .await;
}

/// Waits for `condition`, for as long as the migration keeps advancing.
async fn until_advanced(running: &Running, condition: impl Fn() -> bool) {
    while !condition() {
        let last = progress(running);
        let advances = || async {
            let has_advanced = condition() || progress(running) != last;
            has_advanced
                .then_some(())
                .ok_or_else(|| (last.clone(), running.operator.health().to_string()))
        };
        eventually("the migration to advance", advances)
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn owner_references_move_and_keep_their_managers_whatever_the_validators_say() {
    let sites = first_release(11).await;
    let world = sites.world;
    let parent = sites
        .apply(OLD, "gitops", "parent", json!({"host": "a"}))
        .await;
    let owner = |version| {
        let uid = &parent["metadata"]["uid"];
        json!([{"apiVersion": sites.api_version(version), "kind": "Site", "name": "parent", "uid": uid}])
    };
    let child = json!({"metadata": {"ownerReferences": owner(OLD)}, "spec": {"host": "b"}});
    sites
        .try_apply(OLD, "gitops", "child", child)
        .await
        .unwrap();
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "owned", "ownerReferences": owner(OLD)}});
    world.apply(&config_map).await.unwrap();
    let before: ConfigMap = world.get("owned").await;

    let build = |client| {
        let refuse = |_: Review<New<11>>| async {
            Ok::<_, tower::BoxError>(Verdict::allow().deny("", "no"))
        };
        let controller = Controller::<New<11>>::new("sites", client).owns::<ConfigMap>();
        let controller = controller.uses(Right::of::<ConfigMap>(&["patch"]));
        let operator = controller
            .build(ServiceBuilder::new(), no_handler)?
            .into_operator();
        let operator = operator.validator(Validator::new("refuse", refuse).on_status());
        Ok(sites.ship(operator).conversion(versions::<11>()))
    };
    let operator = world.install(build).await.unwrap();
    // The first run is killed between the two patches of the ConfigMap.
    let held = world
        .traffic()
        .hold_responses(|it| it.is_write() && it.resource == "configmaps");
    let running = Running::new(operator.clone());
    held.reached().await.unwrap();
    running.task.abort();
    _ = running.task.await;
    until("the run to end", || operator.health().tasks.is_empty()).await;
    held.release();
    let running = Running::new(operator);
    until_migrated(&running).await;

    let after: ConfigMap = world.get("owned").await;
    assert_eq!(json!(after.metadata.owner_references), owner(NEW));
    assert_eq!(
        after.metadata.managed_fields,
        before.metadata.managed_fields
    );
    let child = sites.get(NEW, "child").await;
    assert_eq!(child["metadata"]["ownerReferences"], owner(NEW));
    let entries = child["metadata"]["managedFields"].as_array().unwrap();
    assert_eq!(entries.len(), 1);
    let claims = &before.metadata.managed_fields.unwrap()[0].fields_v1;
    assert_eq!(
        entries[0]["fieldsV1"]["f:metadata"],
        json!(claims)["f:metadata"]
    );

    world.wait_for_webhooks(&running.operator).await.unwrap();
    // The migration's name lets nobody past a validator with a real change.
    let params = kube::api::PatchParams::apply("lapstrake-migration");
    let patch = kube::api::Patch::Merge(json!({"spec": {"size": 1}}));
    let error = sites
        .api(NEW)
        .patch("child", &params, &patch)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("denied"), "{error}");
}
