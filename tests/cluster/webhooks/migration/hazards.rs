//! What can get in a migration's way, and when it must hold back.

use super::*;

async fn with_sites(number: usize, count: usize) -> Sites {
    let sites = first_release(number).await;
    for index in 0..count {
        let name = format!("site-{index}");
        sites
            .apply(OLD, "gitops", &name, json!({"host": "a"}))
            .await;
    }
    sites
}

async fn version_of_manager(sites: &Sites, name: &str) -> Value {
    sites.get(NEW, name).await["metadata"]["managedFields"][0]["apiVersion"].take()
}

#[tokio::test]
async fn a_bad_object_is_named_and_holds_back_only_stored_versions() {
    let sites = with_sites(12, 2).await;
    sites
        .apply(OLD, "gitops", "bad", json!({"host": POISON}))
        .await;
    let running = Running::new(upgrade::<12>(&sites, |operator| operator).await);
    let health = running.until_health("1 failed").await;
    assert!(
        health.contains(&format!("Site {}/bad", sites.world.namespace())),
        "{health}"
    );
    assert_eq!(
        version_of_manager(&sites, "site-1").await,
        sites.api_version(NEW)
    );
    assert_eq!(sites.stored_versions().await, [OLD, NEW]);

    sites
        .merge(OLD, "gitops", "bad", json!({"spec": {"host": "b"}}))
        .await;
    until_migrated(&running).await;
    assert_eq!(sites.stored_versions().await, [NEW]);
}

#[tokio::test]
async fn an_operator_of_some_namespaces_leaves_the_crd_alone() {
    let sites = with_sites(13, 1).await;
    let settings = flags(&format!("--namespace {}", sites.world.namespace()));
    let running = Running::new(upgrade::<13>(&sites, |it| it.settings(settings)).await);
    assert!(until_migrated(&running).await.contains("namespaces only"));
    assert_eq!(
        version_of_manager(&sites, "site-0").await,
        sites.api_version(NEW)
    );
    assert_eq!(sites.stored_versions().await, [OLD, NEW]);
}

#[tokio::test]
async fn a_storage_version_that_changes_and_changes_back_starts_the_migration_again() {
    let sites = with_sites(14, 1).await;
    let world = sites.world;
    let operator = upgrade::<14>(&sites, |operator| operator).await;
    let narrows = |it: &Exchange| it.body["status"]["storedVersions"].is_array();
    let held = world.traffic().hold_requests(narrows);
    let running = Running::new(operator);
    held.reached().await.unwrap();
    let crds = Api::<Crd>::all(world.admin());
    for is_old in [true, false] {
        let mut crd = sites.installed().await;
        for version in &mut crd.spec.versions {
            version.storage = (version.name == OLD) == is_old;
        }
        crds.replace(&crd.name_any(), &Default::default(), &crd)
            .await
            .unwrap();
    }
    let rewrites = site_patches(world);
    held.release();
    until_logged("may have changed meanwhile").await;
    until_migrated(&running).await;
    assert!(site_patches(world) > rewrites);
    assert_eq!(sites.stored_versions().await, [NEW]);
}

#[tokio::test]
async fn it_outlasts_an_expired_token_and_a_busy_server() {
    let sites = first_release(15).await;
    // Objects without managers need only one write each, and no conversion of their fields.
    let create = |index| {
        let sites = &sites;
        async move {
            let site = json!({"apiVersion": sites.api_version(OLD), "kind": "Site", "spec": {"host": "a"},
                "metadata": {"name": format!("site-{index}")}});
            sites
                .api(OLD)
                .create(&Default::default(), &typed(site))
                .await
                .unwrap();
        }
    };
    stream::iter(0..251).for_each_concurrent(8, create).await;
    let operator = upgrade::<15>(&sites, |operator| operator).await;
    let traffic = sites.world.traffic();
    let expired = traffic
        .fail(410, |it| it.query.contains("continue="))
        .times(1);
    let busy = traffic.fail(429, patches_a_site).times(2);
    let running = Running::new(operator);
    until_advanced(&running, || progress(&running).starts_with("migrated")).await;
    assert_eq!((expired.hits(), busy.hits()), (1, 2));
    assert!(site_patches(sites.world) <= 2 * 251);
    assert_eq!(
        version_of_manager(&sites, "site-99").await,
        sites.api_version(NEW)
    );
}

#[tokio::test]
async fn late_writers_at_the_old_version_are_mended_at_the_next_start_and_nothing_else_is_written()
{
    let sites = with_sites(16, 3).await;
    let world = sites.world;
    let operator = upgrade::<16>(&sites, |operator| operator).await;
    operator.dry_run().await.unwrap();
    assert_eq!(
        world.requests(|it| it.resource.starts_with("sites") && it.is_write()),
        [""; 0]
    );

    let running = Running::new(operator.clone());
    until_migrated(&running).await;
    let late = json!({"host": "b", "replicas": 1, "legacy": "x"});
    sites.apply(OLD, "gitops", "site-0", late).await;
    running.stop().await;

    let before = site_patches(world);
    let running = Running::new(operator);
    assert!(
        until_migrated(&running)
            .await
            .ends_with("3 objects seen, 1 written, 0 failed")
    );
    assert_eq!(site_patches(world), before + 1);
    assert_eq!(
        version_of_manager(&sites, "site-0").await,
        sites.api_version(NEW)
    );

    world.wait_for_webhooks(&running.operator).await.unwrap();
    // The manager's entry is at the new version, and still prunes what it drops at the old one.
    let site = sites
        .apply(OLD, "gitops", "site-0", json!({"host": "b"}))
        .await;
    assert_eq!(site["spec"], json!({"host": "b", "aliases": []}));
}

#[tokio::test]
async fn managers_that_name_a_removed_version_can_apply_again() {
    let sites = Sites::new(17).await;
    let world = sites.world;
    let mut both = sites.crd(NEW);
    let mut alike = both.spec.versions[0].clone();
    (alike.name, alike.storage) = (OLD.into(), false);
    both.spec.versions.push(alike);
    world.install_crd(&both).await.unwrap();
    sites
        .apply(OLD, "gitops", "site", json!({"hostname": "a", "size": 1}))
        .await;

    let last = |it: Operator| {
        it.crd(sites.crd(NEW))
            .conversion(Conversion::<New<17>>::new())
    };
    let operator = world.install_webhooks(last).await;
    let apply = || sites.try_apply(NEW, "other", "site", json!({"spec": {"hostname": "a"}}));
    let is_gone = || async { sites.api(OLD).get("site").await.err().ok_or("it is served") };
    eventually("the old version to go", is_gone).await.unwrap();
    assert!(apply().await.is_err());

    until_migrated(&Running::new(operator)).await;
    apply().await.unwrap();
    let site = sites
        .apply(NEW, "gitops", "site", json!({"hostname": "a"}))
        .await;
    assert_eq!(site["spec"].get("size"), None);
}
