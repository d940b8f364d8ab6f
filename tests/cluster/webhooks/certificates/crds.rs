//! The `caBundle` in the conversion stanza of a CRD.

use lapstrake::webhook::Conversion;

use super::*;

const CRD: &str = "sites.certificates.example.com";

macro_rules! version {
    ($module:ident, $version:literal) => {
        mod $module {
            #[derive(kube::CustomResource, Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            #[kube(group = "certificates.example.com", version = $version, kind = "Site", namespaced)]
            pub(super) struct SiteSpec {
                pub(super) host: String,
            }
        }
    };
}
version!(v1, "v1");
version!(v2, "v2");

fn with_conversion(operator: Operator) -> Operator {
    let to_hub = |site: v1::Site| {
        let host = site.spec.host.to_uppercase();
        v2::Site::new("", v2::SiteSpec { host })
    };
    let from_hub = |site: v2::Site| {
        let host = site.spec.host.to_lowercase();
        v1::Site::new("", v1::SiteSpec { host })
    };
    operator
        .crd(v1::Site::crd())
        .crd(v2::Site::crd())
        .conversion(Conversion::<v2::Site>::new().version(to_hub, from_hub))
}

#[tokio::test]
async fn the_bundle_of_a_crd_is_restored_and_a_missing_stanza_is_reported() {
    let world = World::new().await;
    let replica = world.serve(with_conversion).await;
    let ca = json!(ByteString(world.stored_ca().await.into()));
    let crds = Api::<Crd>::all(world.admin());
    let stanza = || async { json!(crds.get(CRD).await.unwrap().spec.conversion) };
    let injected = stanza().await;
    assert_eq!(injected["webhook"]["clientConfig"]["caBundle"], ca);

    let set_stanza = |stanza| world.patch::<Crd>(CRD, json!({"spec": {"conversion": stanza}}));
    set_stanza(json!({"strategy": "None", "webhook": null})).await;
    replica
        .until_health("it has no webhook that calls the Service")
        .await;
    assert!(replica.operator.health().serves_webhooks);

    let mut cleared = injected.clone();
    cleared["webhook"]["clientConfig"]["caBundle"] = Value::Null;
    set_stanza(cleared).await;
    let is_restored = || async {
        let stanza = stanza().await;
        (stanza == injected).then_some(()).ok_or(stanza)
    };
    eventually("the caBundle", is_restored).await.unwrap();

    let host = "EXAMPLE.COM".into();
    world
        .post(v2::Site::new("site", v2::SiteSpec { host }))
        .await;
    let old = Api::<v1::Site>::namespaced(world.admin(), world.namespace());
    let converts = || async {
        let host = old
            .get("site")
            .await
            .map_err(|error| error.to_string())?
            .spec
            .host;
        (host == "example.com").then_some(()).ok_or(host)
    };
    eventually("a conversion", converts).await.unwrap();
    // A conversion webhook that is gone would trouble the other tests' control plane.
    crds.delete(CRD, &Default::default()).await.unwrap();
    let is_gone = || async {
        crds.get_opt(CRD)
            .await
            .unwrap()
            .map_or(Ok(()), |_| Err("it exists"))
    };
    eventually("the CRD to go", is_gone).await.unwrap();
}
