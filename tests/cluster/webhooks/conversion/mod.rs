//! Conversion between the versions of a CRD.

mod answers;
mod declarations;
pub(super) mod sites;

use lapstrake::webhook::Conversion;
use sites::*;

use crate::support::*;

/// Serves `conversion` without its migration, so that managers stay at the version that they used.
async fn serve<const N: usize>(conversion: Conversion<New<N>>) -> (Sites, Running) {
    let sites = Sites::new(N).await;
    let add = |operator| {
        sites
            .ship(operator)
            .conversion(conversion.migration_rate(0))
    };
    let running = sites.world.serve(add).await;
    sites.until_converting().await;
    (sites, running)
}

#[tokio::test]
async fn fields_that_a_version_cannot_hold_survive_edits_at_that_version() {
    let (sites, _running) = serve(versions::<1>()).await;
    let endpoints =
        json!([{"id": "a", "port": 1, "weight": 10}, {"id": "b", "port": 2, "weight": 20}]);
    let spec = json!({"hostname": "one", "tls": {"secret": "s"}, "endpoints": endpoints});
    sites.apply(NEW, "new", "site", spec).await;

    // An old client replaces the whole object. It renames, reorders, removes and adds.
    let mut site = sites.api(OLD).get("site").await.unwrap();
    assert_eq!(site.data["spec"]["host"], "one");
    site.data["spec"]["host"] = "two".into();
    site.data["spec"]["legacy"] = "kept".into();
    site.data["spec"]["ports"] = json!([{"label": "c", "number": 3}, {"label": "b", "number": 4}]);
    let params = Default::default();
    sites
        .api(OLD)
        .replace("site", &params, &site)
        .await
        .unwrap();
    let status = json!({"status": {"address": "here", "phase": "Up"}});
    sites.try_apply(OLD, "old", "site", status).await.unwrap();

    let site = sites
        .merge(NEW, "new", "site", json!({"spec": {"size": 3}}))
        .await;
    let endpoints = json!([{"id": "c", "port": 3}, {"id": "b", "port": 4, "weight": 20}]);
    let spec = json!({"hostname": "two", "size": 3, "tls": {"secret": "s"}, "names": [],
        "endpoints": endpoints, "tier": "basic"});
    assert_eq!(site["spec"], spec);
    let status = json!({"status": {"url": "there"}});
    let patch = kube::api::Patch::Merge(status);
    sites
        .api(NEW)
        .patch_status("site", &Default::default(), &patch)
        .await
        .unwrap();
    let site = sites.get(OLD, "site").await;
    assert_eq!(site["spec"]["legacy"], "kept");
    assert_eq!(site["status"], json!({"address": "there", "phase": "Up"}));
}

async fn managers_at_two_versions_keep_and_prune_their_own_fields(sites: Sites) {
    let port = |label: &str| json!({"label": label, "number": 1});
    let mut old =
        json!({"host": "one", "replicas": 2, "legacy": "x", "ports": [port("a"), port("b")]});
    sites.apply(OLD, "old", "site", old.clone()).await;
    let mut new = json!({"tls": {"secret": "s", "strict": true}, "names": ["n"],
        "endpoints": [{"id": "a", "weight": 5}, {"id": "c", "port": 3, "weight": 7}]});
    // The default that the first apply has filled in belongs to nobody.
    sites.apply(NEW, "new", "site", new.clone()).await;

    // Applying the same again changes nothing.
    let before = sites.get(NEW, "site").await;
    sites.apply(OLD, "old", "site", old.clone()).await;
    sites.apply(NEW, "new", "site", new.clone()).await;
    let after = sites.get(NEW, "site").await;
    assert_eq!(after["spec"], before["spec"]);
    assert_eq!(
        after["metadata"]["generation"],
        before["metadata"]["generation"]
    );

    // A renamed field still has its owner.
    let theft = json!({"spec": {"hostname": "other"}});
    let error = sites
        .try_apply(NEW, "thief", "site", theft)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains(r#"conflict with "old""#),
        "{error}"
    );

    // Each manager drops some fields that both versions have, and some that only its own has.
    new["tls"] = json!({"secret": "s"});
    new["endpoints"] = json!([{"id": "a", "weight": 5}, {"id": "c", "port": 3}]);
    new.as_object_mut().unwrap().remove("names");
    sites.apply(NEW, "new", "site", new).await;
    assert_eq!(sites.get(OLD, "site").await["spec"]["legacy"], "x");
    old = json!({"host": "one", "ports": [port("a")]});
    let site = sites.apply(OLD, "old", "site", old).await;
    assert_eq!(site["spec"].get("legacy"), None);
    let endpoints = json!([{"id": "a", "port": 1, "weight": 5}, {"id": "c", "port": 3}]);
    let spec = json!({"hostname": "one", "tls": {"secret": "s"}, "names": [],
        "endpoints": endpoints, "tier": "basic"});
    assert_eq!(sites.get(NEW, "site").await["spec"], spec);
}

#[tokio::test]
async fn server_side_apply_works_across_versions() {
    let (sites, _running) = serve(versions::<2>()).await;
    managers_at_two_versions_keep_and_prune_their_own_fields(sites).await;
}

#[tokio::test]
async fn server_side_apply_works_while_the_old_version_is_stored() {
    let (sites, _running) = serve(versions::<3>().stored_as::<Old<3>>()).await;
    assert_eq!(sites.stored_versions().await, [OLD]);
    managers_at_two_versions_keep_and_prune_their_own_fields(sites).await;
}

#[tokio::test]
async fn an_object_that_cannot_be_converted_is_named_and_hurts_no_other() {
    let (sites, _running) = serve(versions::<4>()).await;
    sites.apply(OLD, "old", "good", json!({"host": "a"})).await;
    let bad = json!({"host": POISON, "replicas": 7, "aliases": []});
    sites.apply(OLD, "old", "bad", bad.clone()).await;
    let line = until_logged("this host cannot be converted").await;
    assert!(
        line.contains(&format!("{}/bad", sites.world.namespace())),
        "{line}"
    );

    for version in [OLD, NEW] {
        let list = sites.api(version).list(&Default::default()).await.unwrap();
        assert_eq!(list.items.len(), 2);
    }
    // No controller can take it for a site, and nothing of it is lost.
    assert_eq!(sites.get(NEW, "bad").await.get("spec"), None);
    assert_eq!(sites.get(OLD, "bad").await["spec"], bad);
    sites
        .merge(OLD, "old", "bad", json!({"spec": {"host": "b"}}))
        .await;
    let mended = sites.get(NEW, "bad").await;
    assert_eq!(mended["spec"]["size"], 7);
    assert_eq!(mended["metadata"].get("annotations"), None);
}

#[tokio::test]
async fn an_operator_that_watches_a_version_which_is_not_stored_starts_from_cold() {
    let sites = Sites::new(5).await;
    let world = sites.world;
    world.install_crd(&sites.crd(OLD)).await.unwrap();
    sites
        .apply(OLD, "old", "site", json!({"host": "one"}))
        .await;

    let seen = leak(Mutex::new(None));
    let build = |client| {
        let reconcile = move |site: Arc<New<5>>, _| async move {
            *seen.lock() = Some(site.0.spec.hostname.clone());
            Ok::<_, tower::BoxError>(Action::Done)
        };
        let pipeline = Controller::new("sites", client).build(ServiceBuilder::new(), reconcile)?;
        let conversion = versions::<5>().stored_as::<Old<5>>();
        Ok(sites.ship(pipeline.into_operator()).conversion(conversion))
    };
    let running = Running::new(world.install(build).await.unwrap());
    until("the first reconcile", || seen.lock().is_some()).await;
    assert_eq!(seen.lock().as_deref(), Some("one"));
    running.until_ready().await;
}
