//! Dropping a version that something still names.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::api::{Api, Patch};
use lapstrake::webhook::{Review, Validator, Verdict};

use super::*;

const GROUP: &str = "drop.upgrades.example.com";
const V1: &str = "drop.upgrades.example.com/v1";
const V2: &str = "drop.upgrades.example.com/v2";

fn configuration(name: &str, webhook: &str, versions: &[&str]) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [{
            "name": webhook,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"service": {"namespace": "default", "name": "absent"}},
            "rules": [{"apiGroups": [GROUP], "apiVersions": versions, "resources": ["sites"], "operations": ["DELETE"]}],
        }],
    })
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "drop.upgrades.example.com",
    version = "v2",
    kind = "Site",
    root = "NewSite",
    namespaced,
    schema = "disabled"
)]
struct NewSiteSpec {}

/// The search covers every kind, so other tests' broken conversions would leave it incomplete.
#[tokio::test]
async fn a_version_can_be_dropped_only_once_nothing_names_it() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    let world = World::bare(&plane).await;
    world
        .apply(&open_crd(GROUP, "Site", &["v1"]))
        .await
        .unwrap();
    let owner = world
        .apply(&site(V1, "shop", json!({"a": 1})))
        .await
        .unwrap();
    let child = |api_version: &str| {
        let owner =
            json!({"apiVersion": api_version, "kind": "Site", "name": "shop", "uid": owner.uid()});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child", "ownerReferences": [owner]}})
    };
    world.apply(&child(V1)).await.unwrap();
    world
        .apply(&configuration("policy", "a.example.com", &["v1"]))
        .await
        .unwrap();
    world
        .apply(&configuration("both", "b.example.com", &["v1", "v2"]))
        .await
        .unwrap();
    let both = open_crd(GROUP, "Site", &["v1", "v2"]);
    world.apply(&both).await.unwrap();

    let only_v2 = open_crd(GROUP, "Site", &["v2"]);
    let new = release(world, &only_v2);
    let causes = [
        "v1 cannot be dropped while `status.storedVersions` lists it",
        "/shop: managed by `",
        "/child: owned by Site shop",
        "ValidatingWebhookConfiguration policy: webhook a.example.com",
    ];
    let text = assert_report(new.check_upgrade().await, false, &causes);
    assert!(
        !text.contains("b.example.com") && !text.contains("ncomplete"),
        "{text}"
    );

    // A version that stays in the CRD unserved hurts only the ownerReferences.
    let mut unserved = both.clone();
    unserved["spec"]["versions"][0]["served"] = false.into();
    let parts = ["v1 cannot stop being served while ownerReferences name it"];
    let text = assert_report(
        release(world, &unserved).check_upgrade().await,
        false,
        &parts,
    );
    assert_eq!(text.matches("Failure").count(), 1, "{text}");

    let migrated = Patch::Merge(json!({"status": {"storedVersions": ["v2"]}}));
    let crds = Api::<Crd>::all(world.admin());
    crds.patch_status(&format!("sites.{GROUP}"), &Default::default(), &migrated)
        .await
        .unwrap();
    assert_report(new.check_upgrade().await, false, &causes[1..]);
    world
        .apply(&site(V2, "shop", json!({"a": 2})))
        .await
        .unwrap();
    assert_report(new.check_upgrade().await, false, &causes[2..]);
    world.apply(&child(V2)).await.unwrap();
    assert_report(new.check_upgrade().await, false, &causes[3..]);
    world
        .delete::<ValidatingWebhookConfiguration>("policy")
        .await;
    assert_report(new.check_upgrade().await, true, &["v1 is removed"]);

    // The operator's own configuration is replaced, but only if the new release has one.
    let own = configuration("own", &format!("all.sites.{GROUP}"), &["v1"]);
    world.apply(&own).await.unwrap();
    assert_report(new.check_upgrade().await, false, &["Configuration own"]);
    let allow = async |_: Review<NewSite>| Result::<_>::Ok(Verdict::allow());
    let validating = new.clone().validator(Validator::new("all", allow));
    assert_report(validating.check_upgrade().await, true, &[]);
    world.delete::<ValidatingWebhookConfiguration>("own").await;

    let refusal = world
        .traffic()
        .fail(403, |request| request.is("list", "secrets"));
    let limited = Operator::new("sites", world.traffic().wrap(world.admin()));
    let report = limited.crd(typed(only_v2.clone())).check_upgrade().await;
    assert_report(
        report,
        false,
        &[
            "could not be searched",
            "- Secret (v1)",
            "The check is incomplete",
        ],
    );
    drop(refusal);

    world.apply(&only_v2).await.unwrap();
    world
        .apply(&site(V2, "shop", json!({"a": 3})))
        .await
        .unwrap();

    // The object is stored at v2, so to read it at v3 takes a webhook, and nothing serves that.
    let mut stranded = open_crd(GROUP, "Site", &["v2", "v3"]);
    let service = json!({"service": {"namespace": "default", "name": "absent"}});
    stranded["spec"]["conversion"] = json!({
        "strategy": "Webhook",
        "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": service},
    });
    let params = kube::api::PatchParams::apply("test").force();
    crds.patch(&format!("sites.{GROUP}"), &params, &Patch::Apply(stranded))
        .await
        .unwrap();
    let next = release(world, &open_crd(GROUP, "Site", &["v2", "v3"]));
    let fails = || async {
        let text = next.check_upgrade().await?.to_string();
        Result::<_>::Ok(
            text.contains("conversion webhook")
                .then_some(())
                .ok_or(text)?,
        )
    };
    eventually("the conversion to fail", fails).await.unwrap();
    assert_report(
        next.check_upgrade().await,
        false,
        &["Incomplete: could not try each Site"],
    );
}
