//! A kind with three versions, of which two know each other only through the hub.

use kube::CustomResourceExt;
use metrics_exporter_prometheus::PrometheusBuilder;

use super::*;

const BETA: &str = "v1beta1";

mod beta {
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};

    #[derive(kube::CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1beta1", kind = "Site", namespaced)]
    #[kube(status = "super::new::Status")]
    pub(super) struct Spec {
        pub(super) domain: String,
        pub(super) count: Option<i32>,
        /// Only this version has it.
        pub(super) zone: Option<String>,
    }
}

fn all_versions<const N: usize>() -> Conversion<New<N>> {
    let to_hub = |In(site): In<beta::Site, N>| {
        let spec = new::Spec {
            hostname: site.spec.domain,
            size: site.spec.count,
            tls: None,
            names: Vec::new(),
            endpoints: None,
            tier: None,
        };
        In(new::Site {
            status: site.status,
            ..new::Site::new("ignored", spec)
        })
    };
    let from_hub = |In(site): New<N>| {
        let spec = beta::Spec {
            domain: site.spec.hostname,
            count: site.spec.size,
            zone: None,
        };
        In(beta::Site {
            status: site.status,
            ..beta::Site::new("ignored", spec)
        })
    };
    versions::<N>().version(to_hub, from_hub)
}

fn ship_all(sites: &Sites, operator: Operator) -> Operator {
    let mut crd = sites.crd(NEW);
    crd.spec.versions = beta::Site::crd().spec.versions;
    sites.ship(operator).crd(crd)
}

/// Has one manager at each version write a field that only its version has.
async fn write_at_each_version(sites: &Sites, name: &str) {
    let old = json!({"host": "one", "legacy": "x", "aliases": ["www"]});
    sites.apply(OLD, "old", name, old).await;
    let beta = json!({"count": 2, "zone": "east"});
    sites.apply(BETA, "beta", name, beta).await;
    let new = json!({"tls": {"secret": "s"}});
    sites.apply(NEW, "new", name, new).await;
}

async fn assert_each_version_has_its_fields(sites: &Sites, name: &str) {
    let old = json!({"host": "one", "replicas": 2, "legacy": "x", "aliases": ["www"]});
    let beta = json!({"domain": "one", "count": 2, "zone": "east"});
    let new = json!({"hostname": "one", "size": 2, "names": ["www"], "tls": {"secret": "s"}});
    for (version, expected) in [(OLD, old), (BETA, beta), (NEW, new)] {
        let mut spec = sites.get(version, name).await["spec"].take();
        // The API server fills this default in only where it reads or writes the hub version.
        spec.as_object_mut().unwrap().remove("tier");
        assert_eq!(spec, expected, "{name} at {version}");
    }
}

#[tokio::test]
async fn managers_at_three_versions_keep_and_prune_their_own_fields() {
    let sites = Sites::new(30).await;
    let conversion = all_versions::<30>().stored_as::<Old<30>>();
    let add = |operator| ship_all(&sites, operator).conversion(conversion.migration_rate(0));
    let _running = sites.world.serve(add).await;
    sites.until_converting().await;

    write_at_each_version(&sites, "site").await;
    assert_each_version_has_its_fields(&sites, "site").await;
    let theft = json!({"spec": {"replicas": 5}});
    let refusal = sites.try_apply(OLD, "thief", "site", theft).await;
    let refusal = refusal.unwrap_err().to_string();
    assert!(refusal.contains(r#"conflict with "beta""#), "{refusal}");

    let site = sites.apply(BETA, "beta", "site", json!({"count": 3})).await;
    assert_eq!(site["spec"], json!({"domain": "one", "count": 3}));
    assert_eq!(sites.get(OLD, "site").await["spec"]["legacy"], "x");
    assert_eq!(sites.get(NEW, "site").await["spec"]["tls"]["secret"], "s");
}

#[tokio::test]
async fn a_migration_from_two_stored_versions_keeps_every_field_and_shows_in_the_metrics() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let sites = &first_release(31).await;
    sites
        .apply(OLD, "old", "ancient", json!({"host": "a", "legacy": "y"}))
        .await;

    // The second release stores the beta version, and leaves the first release's objects as they are.
    let conversion = all_versions::<31>().stored_as::<In<beta::Site, 31>>();
    let add = |operator| ship_all(sites, operator).conversion(conversion.migration_rate(0));
    let running = sites.world.serve(add).await;
    sites.until_converting().await;
    write_at_each_version(sites, "shared").await;
    running.stop().await;

    let add = |operator| ship_all(sites, operator).conversion(all_versions::<31>());
    let operator = sites.world.install_webhooks(add).await;
    assert_eq!(sites.stored_versions().await, [OLD, BETA, NEW]);
    let running = Running::new(operator);
    until_migrated(&running).await;
    assert_eq!(sites.stored_versions().await, [NEW]);
    let labels = format!(r#"operator="operator",crd="sites.{}""#, sites.group);
    for series in [
        format!("lapstrake_migration_complete{{{labels}}} 1"),
        format!(r#"lapstrake_migration_objects_total{{{labels},outcome="written"}} 2"#),
    ] {
        let is_served = || async {
            let text = recorder.handle().render();
            text.contains(&series).then_some(()).ok_or(text)
        };
        eventually(&series, is_served).await.unwrap();
    }

    sites
        .world
        .wait_for_webhooks(&running.operator)
        .await
        .unwrap();
    assert_eq!(sites.get(OLD, "ancient").await["spec"]["legacy"], "y");
    assert_each_version_has_its_fields(sites, "shared").await;
    let new = sites.api_version(NEW);
    let expected = json!({
        "old": [new, {"f:spec": {"f:hostname": {}, "f:names": {}}}],
        "beta": [new, {"f:spec": {"f:size": {}}}],
        "new": [new, {"f:spec": {"f:tls": {"f:secret": {}}}}],
    });
    assert_eq!(managers(&sites.get(NEW, "shared").await), expected);
}
