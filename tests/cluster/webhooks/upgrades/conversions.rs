//! Live objects at a version that the new release adds.

use kube::{CustomResourceExt, core::crd::merge_crds};
use lapstrake::webhook::{Conversion, Review, Validator, Verdict};

use super::*;

/// Defines the versions `v1` and `v2` of a Site in `group`. The second renames and limits a field.
macro_rules! versions {
    ($group:literal) => {
        #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
        #[kube(group = $group, version = "v1", kind = "Site", root = "V1", namespaced)]
        struct V1Spec {
            host: String,
        }

        #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
        #[kube(group = $group, version = "v2", kind = "Site", root = "V2", namespaced)]
        struct V2Spec {
            #[schemars(length(max = 8))]
            hostname: String,
        }
    };
}

#[tokio::test]
async fn objects_go_through_the_new_conversion_to_a_version_that_is_not_installed() {
    versions!("convert.upgrades.example.com");
    let world = World::new().await;
    world.install_crd(&V1::crd()).await.unwrap();
    let create = async |name: &str| {
        world
            .post(V1::new(name, V1Spec { host: name.into() }))
            .await
    };
    create("fine").await;

    let to_hub = |old: V1| {
        assert_ne!(old.spec.host, "panics", "no such host");
        V2::new(
            "",
            V2Spec {
                hostname: old.spec.host,
            },
        )
    };
    let from_hub = |new: V2| {
        V1::new(
            "",
            V1Spec {
                host: new.spec.hostname,
            },
        )
    };
    let validator = Validator::new("host", async |review: Review<V2>| {
        let is_local = review.object().spec.hostname == "local";
        Result::<_>::Ok(Verdict::allow().deny_if(is_local, "spec.hostname", "is not public"))
    });
    let controller = Controller::<V2>::new("sites", world.admin());
    let pipeline = controller.build(ServiceBuilder::new(), no_handler).unwrap();
    let operator = pipeline
        .into_operator()
        .crd(V1::crd())
        .crd(V2::crd())
        .conversion(Conversion::<V2>::new().version(to_hub, from_hub))
        .validator(validator);
    let text = assert_report(operator.check_upgrade().await, true, &[]);
    assert_eq!(text, "Tried 1 object. Nothing was found that would break.");

    for name in ["much-too-long", "local", "panics"] {
        create(name).await;
    }
    let parts = [
        "v2: `spec.hostname` breaks the maxLength of 8",
        "/much-too-long: spec.hostname",
        "/local: spec.hostname: is not public",
        "v2: some objects cannot be converted",
        "/panics: ",
    ];
    // The check can be spawned, like any other future of the library.
    let report = tokio::spawn(async move { operator.check_upgrade().await });
    assert_report(report.await.unwrap(), false, &parts);
    assert_eq!(
        world.get::<Crd>(V1::crd_name()).await.spec.versions.len(),
        1
    );
}

#[tokio::test]
async fn a_renamed_field_without_a_conversion_would_be_lost() {
    versions!("unconverted.upgrades.example.com");
    let world = World::new().await;
    world.install_crd(&V1::crd()).await.unwrap();
    world
        .post(V1::new(
            "shop",
            V1Spec {
                host: "shop".into(),
            },
        ))
        .await;
    let mut crd = json!(merge_crds(vec![V1::crd(), V2::crd()], "v2").unwrap());
    let parts = ["v2: `spec.host` is not in the new schema, so its data would be lost"];
    assert_report(release(world, &crd).check_upgrade().await, false, &parts);

    let service = json!({"service": {"namespace": "default", "name": "other"}});
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": service});
    crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
    let parts = ["v2: no object could be tried", "The check is incomplete"];
    assert_report(release(world, &crd).check_upgrade().await, false, &parts);

    let allow = async |_: Review<V2>| Result::<_>::Ok(Verdict::allow());
    let stray = release(world, &json!(V1::crd())).validator(Validator::new("all", allow));
    assert_report(
        stray.check_upgrade().await,
        false,
        &["would never be called"],
    );
}

#[tokio::test]
async fn a_fault_of_the_new_conversion_is_new_under_an_unchanged_schema() {
    versions!("changed.upgrades.example.com");
    let world = World::new().await;
    let conversion = |suffix: &'static str| {
        Conversion::<V2>::new()
            .stored_as::<V1>()
            .migration_rate(0)
            .version(
                move |old: V1| {
                    V2::new(
                        "",
                        V2Spec {
                            hostname: old.spec.host + suffix,
                        },
                    )
                },
                |new: V2| {
                    V1::new(
                        "",
                        V1Spec {
                            host: new.spec.hostname,
                        },
                    )
                },
            )
    };
    let add = |operator: Operator, suffix| {
        operator
            .crd(V1::crd())
            .crd(V2::crd())
            .conversion(conversion(suffix))
    };
    let _installed = world.serve(|operator| add(operator, "")).await;
    for name in ["shop", "already-too-long"] {
        world
            .post(V1::new(name, V1Spec { host: name.into() }))
            .await;
    }
    let new = |suffix| add(Operator::new("sites", world.admin()), suffix);
    assert_report(new("").check_upgrade().await, true, &[]);
    let text = assert_report(
        new(".example").check_upgrade().await,
        false,
        &["/shop: spec.hostname"],
    );
    assert!(!text.contains("already-too-long"), "{text}");
}
