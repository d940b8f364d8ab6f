//! What a conversion puts in the manifests, and which declarations are refused.

use lapstrake::{Install, webhook::Conversion};

use super::sites::*;
use crate::support::*;

fn of_kind(yaml: &str, kind: &str) -> Option<Value> {
    documents(yaml)
        .into_iter()
        .find(|object| object["kind"] == kind)
}

fn flags_of(crd: &Value) -> Value {
    let versions = crd["spec"]["versions"].as_array().unwrap().iter();
    versions
        .map(|it| json!([it["name"], it["served"], it["storage"]]))
        .collect()
}

#[tokio::test]
async fn the_manifests_register_the_conversion() {
    let sites = Sites::new(0).await;
    let operator = |conversion| {
        let operator = Operator::new("web", sites.world.admin());
        sites.ship(operator.conversion::<New<0>>(conversion))
    };
    let mut install = Install::new("image");
    install.own_namespace = "system".into();
    install.cert_manager = true;
    let manifests = operator(versions().not_served::<Old<0>>())
        .manifests(&install)
        .unwrap();
    let crd = of_kind(&manifests, "CustomResourceDefinition").unwrap();
    assert_eq!(
        flags_of(&crd),
        json!([[OLD, false, false], [NEW, true, true]])
    );
    let path = "/convert/sites.g0.sites.example.com";
    let service = json!({"name": "web-webhook", "namespace": "system", "port": 9443, "path": path});
    assert_eq!(
        crd["spec"]["conversion"]["webhook"]["clientConfig"],
        json!({"service": service})
    );
    let annotations = &crd["metadata"]["annotations"];
    assert_eq!(
        annotations["cert-manager.io/inject-ca-from"],
        "system/web-webhook"
    );

    let crds = operator(versions().stored_as::<Old<0>>()).crds().unwrap();
    let crd = of_kind(&crds, "CustomResourceDefinition").unwrap();
    assert_eq!(
        flags_of(&crd),
        json!([[OLD, true, true], [NEW, true, false]])
    );
    assert_eq!(crd["spec"]["conversion"]["strategy"], "Webhook");

    install.cert_manager = false;
    install.olm = Some("1.0.0".into());
    let csv = documents(&operator(versions()).manifests(&install).unwrap()).remove(0);
    let definition = &csv["spec"]["webhookdefinitions"][0];
    assert_eq!(definition["type"], "ConversionWebhook");
    assert_eq!(
        definition["conversionCRDs"],
        json!(["sites.g0.sites.example.com"])
    );
    assert_eq!(definition["webhookPath"], path);
    for mode in csv["spec"]["installModes"].as_array().unwrap() {
        assert_eq!(mode["supported"], mode["type"] == "AllNamespaces");
    }
}

#[tokio::test]
async fn the_crds_and_the_conversion_must_have_the_same_versions() {
    let sites = Sites::new(0).await;
    let bare = || Operator::new("web", sites.world.admin());
    let hub_only = Conversion::<New<0>>::new;
    let twice = versions::<0>().version(|site: New<0>| site, |site| site);
    for (operator, cause) in [
        (bare().conversion(hub_only()), "no CRD with version v1"),
        (
            bare().crd(sites.crd(NEW)).conversion(versions::<0>()),
            "no CRD with version v1alpha1",
        ),
        (
            sites.ship(bare()).conversion(hub_only()),
            "v1alpha1 has no conversion",
        ),
        (sites.ship(bare()).conversion(twice), "declared twice"),
        (
            sites
                .ship(bare())
                .conversion(versions::<0>().stored_as::<Foo>()),
            "not a version",
        ),
    ] {
        let error = operator.manifests(&Install::new("image")).unwrap_err();
        assert_says(&error, ErrorKind::Config, &[cause]);
        assert_says(
            &Running::new(operator).failure().await,
            ErrorKind::Config,
            &[cause],
        );
    }

    // Versions that have one schema need no webhook.
    let mut alike = sites.crd(NEW);
    alike.spec.versions[0].name = "v2".into();
    let operator = bare().crd(alike).crd(sites.crd(NEW)).conversion(hub_only());
    let manifests = operator.manifests(&Install::new("image")).unwrap();
    assert_eq!(of_kind(&manifests, "Service"), None);
    let crd = of_kind(&manifests, "CustomResourceDefinition").unwrap();
    assert_eq!(
        flags_of(&crd),
        json!([["v2", true, false], [NEW, true, true]])
    );
}
