//! What a conversion answers, with no API server.

use kube::CustomResourceExt;
use lapstrake::{testkit::check_round_trips, webhook::Conversion};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sites::*;
use crate::support::*;

fn plain() -> Conversion<new::Site> {
    Conversion::new().version(to_hub, from_hub)
}

fn object(kind: &str, version: &str, spec: Value) -> Value {
    let api_version = format!("example.com/{version}");
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}, "spec": spec})
}

async fn respond<K: Object>(conversion: &Conversion<K>, object: &Value, version: &str) -> Value {
    let desired = format!("example.com/{version}");
    let review = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview",
        "request": {"uid": "1", "desiredAPIVersion": desired, "objects": [object]}});
    let answer = conversion
        .answer(review.to_string().as_bytes())
        .await
        .unwrap();
    serde_json::from_slice::<Value>(&answer).unwrap()["response"].take()
}

async fn convert<K: Object>(conversion: &Conversion<K>, object: &Value, version: &str) -> Value {
    let mut response = respond(conversion, object, version).await;
    assert_eq!(response["result"], json!({"status": "Success"}));
    response["convertedObjects"][0].take()
}

/// Clusters hold these annotations, so every later release must read them.
#[tokio::test]
async fn the_annotations_keep_their_format() {
    let endpoints = json!([{"id": "a", "port": 1, "weight": 5}]);
    let spec =
        json!({"hostname": "h", "names": [], "tls": {"secret": "s"}, "endpoints": endpoints});
    let site = object("Site", NEW, spec);
    let mut old = convert(&plain(), &site, OLD).await;
    let frozen = json!({
        "v1.kept.lapstrake.dev/40cf176f90fd5dab":
            r#"{"anchor":1,"path":["spec","tls","secret"],"value":"s"}"#,
        "v1.kept.lapstrake.dev/752616d4dc8743e2":
            r#"{"anchor":3,"path":["spec","endpoints",{"key":{"id":"a"}},"weight"],"value":5}"#,
    });
    assert_eq!(old["metadata"]["annotations"], frozen);
    assert_eq!(convert(&plain(), &old, NEW).await, site);

    let packed = "H4sIAAAAAAACA4uuVkrMS87IL1KyMtRRKkgsyVCyilYqLkhNVtJRKskpBpLFqclFqSVKsTpKZYk5palKVkrFSrWxAMfbraA5AAAA";
    old["metadata"]["annotations"] = json!({"v1.kept.lapstrake.dev/packed": packed});
    assert_eq!(
        convert(&plain(), &old, NEW).await["spec"]["tls"],
        json!({"secret": "s"})
    );

    let whole = "H4sIAAAAAAACA6tWKi5ITVayqlbKyC8uUbJSKsjPLM7PU6qtBQBwLEyXGgAAAA==";
    let stand_in = json!({"apiVersion": "example.com/v1", "kind": "Site",
        "metadata": {"name": "a", "annotations": {"v1alpha1.kept.lapstrake.dev/unconverted": whole}}});
    let original = object("Site", OLD, json!({"host": POISON}));
    assert_eq!(convert(&plain(), &stand_in, OLD).await, original);
}

#[tokio::test]
async fn what_is_absent_from_a_partial_object_stays_absent() {
    for (old, new) in [
        (json!({}), json!({})),
        (json!({"replicas": 2}), json!({"size": 2})),
        (json!({"host": "h"}), json!({"hostname": "h"})),
        (
            json!({"ports": [{"label": "a"}, {"label": "b", "number": 1}, {"label": "c"}]}),
            json!({"endpoints": [{"id": "a"}, {"id": "b", "port": 1}, {"id": "c"}]}),
        ),
    ] {
        let (old, new) = (object("Site", OLD, old), object("Site", NEW, new));
        assert_eq!(convert(&plain(), &old, NEW).await, new);
        assert_eq!(convert(&plain(), &new, OLD).await, old);
    }
}

#[tokio::test]
async fn damaged_and_copied_annotations_change_nothing() {
    let site = object("Site", NEW, json!({"hostname": "h", "names": []}));
    let mut old = convert(&plain(), &site, OLD).await;
    old["metadata"]["annotations"] = json!({
        "v1.kept.lapstrake.dev/1": "{",
        "v1.kept.lapstrake.dev/2": r#"{"path":["spec","tls"],"anchor":1,"value":"no object"}"#,
        "v1.kept.lapstrake.dev/3": r#"{"path":["spec","size"],"anchor":1,"value":9}"#,
        "v1.kept.lapstrake.dev/4": r#"{"path":["metadata","name"],"anchor":0,"value":"b"}"#,
        "v1.kept.lapstrake.dev/packed": "AAAA",
        "v1alpha1.kept.lapstrake.dev/5": r#"{"path":["spec","legacy"],"anchor":1,"value":"x"}"#,
    });
    assert_eq!(convert(&plain(), &old, NEW).await, site);
}

#[tokio::test]
async fn many_fields_are_packed_and_too_many_refuse_the_write_that_would_lose_them() {
    let endpoints = (0..2000).map(|n| json!({"id": format!("e{n}"), "port": 1, "weight": n}));
    let spec = json!({"hostname": "h", "names": [], "endpoints": endpoints.collect::<Value>()});
    let mut site = object("Site", NEW, spec);
    let old = convert(&plain(), &site, OLD).await;
    let annotations = old["metadata"]["annotations"].as_object().unwrap();
    assert_eq!(
        Vec::from_iter(annotations.keys()),
        ["v1.kept.lapstrake.dev/packed"]
    );
    assert!(convert(&plain(), &old, NEW).await == site);

    // `kubectl apply` has used up the room.
    let last_applied = "kubectl.kubernetes.io/last-applied-configuration";
    site["metadata"]["annotations"] = json!({last_applied: "x".repeat(255 << 10)});
    let old = convert(&plain(), &site, OLD).await;
    assert_eq!(
        old["metadata"]["annotations"]["v1.kept.lapstrake.dev/overflow"],
        ""
    );
    assert!(
        old["metadata"]["annotations"][last_applied]
            == site["metadata"]["annotations"][last_applied]
    );
    let result = &respond(&plain(), &old, NEW).await["result"];
    assert!(
        result["message"]
            .as_str()
            .unwrap()
            .contains("can be written only at v1"),
        "{result}"
    );
}

#[tokio::test]
async fn a_value_of_the_wrong_type_is_kept_and_an_unknown_version_is_refused() {
    let site = object("Site", OLD, json!({"host": "h", "replicas": 1u64 << 40}));
    let stand_in = convert(&plain(), &site, NEW).await;
    assert_eq!(stand_in.get("spec"), None);
    assert_eq!(convert(&plain(), &stand_in, OLD).await, site);
    assert_eq!(
        respond(&plain(), &site, "v9").await["result"]["status"],
        "Failure"
    );
    assert!(plain().answer(b"{}").await.is_err());
}

mod v1 {
    use super::*;

    #[derive(kube::CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1", kind = "Job")]
    pub(super) struct Spec {
        pub(super) url: String,
        pub(super) host: Option<String>,
        pub(super) steps: Vec<Step>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(super) struct Step {
        pub(super) run: String,
    }
}

mod v2 {
    use super::*;

    #[derive(kube::CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v2", kind = "Job")]
    pub(super) struct Spec {
        pub(super) source: Source,
        pub(super) hosts: Vec<String>,
        pub(super) steps: Vec<Step>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[serde(rename_all = "lowercase")]
    pub(super) enum Source {
        Git { url: String },
        Image { tag: String },
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub(super) struct Step {
        pub(super) run: String,
        pub(super) retries: Option<i32>,
    }
}

/// A conversion that loses a variant of a union, the tail of a list, and a field of unnamed items.
fn jobs() -> Conversion<v2::Job> {
    let to_hub = |job: v1::Job| {
        let steps = job.spec.steps.into_iter();
        let spec = v2::Spec {
            source: v2::Source::Git { url: job.spec.url },
            hosts: Vec::from_iter(job.spec.host),
            steps: steps
                .map(|step| v2::Step {
                    run: step.run,
                    retries: None,
                })
                .collect(),
        };
        v2::Job::new("", spec)
    };
    let from_hub = |job: v2::Job| {
        let steps = job.spec.steps.into_iter();
        let spec = v1::Spec {
            url: match job.spec.source {
                v2::Source::Git { url } => url,
                v2::Source::Image { .. } => String::new(),
            },
            host: job.spec.hosts.into_iter().next(),
            steps: steps.map(|step| v1::Step { run: step.run }).collect(),
        };
        v1::Job::new("", spec)
    };
    Conversion::new().version(to_hub, from_hub)
}

#[tokio::test]
async fn only_what_an_edit_has_not_contradicted_is_restored() {
    let step = |run: &str, retries: i32| json!({"run": run, "retries": retries});
    let spec = json!({"source": {"image": {"tag": "1"}}, "hosts": ["a", "b"],
        "steps": [step("x", 1), step("y", 2)]});
    let old = convert(&jobs(), &object("Job", "v2", spec.clone()), "v1").await;
    for (edit, effect) in [
        (json!({}), json!({})),
        (
            json!({"url": "u"}),
            json!({"source": {"image": null, "git": {"url": "u"}}}),
        ),
        (json!({"host": "c"}), json!({"hosts": ["c", "b"]})),
        (json!({"host": null}), json!({"hosts": []})),
        (
            json!({"steps": [{"run": "y"}]}),
            json!({"steps": [step("y", 2)]}),
        ),
        (
            json!({"steps": [{"run": "z"}, {"run": "y"}]}),
            json!({"steps": [step("z", 1), step("y", 2)]}),
        ),
        (
            json!({"steps": [{"run": "y"}, {"run": "z"}, {"run": "x"}]}),
            json!({"steps": [step("y", 2), {"run": "z"}, step("x", 1)]}),
        ),
    ] {
        let (mut edited, mut expected) = (old.clone(), spec.clone());
        json_patch::merge(&mut edited["spec"], &edit);
        json_patch::merge(&mut expected, &effect);
        assert_eq!(
            convert(&jobs(), &edited, "v2").await["spec"],
            expected,
            "{edit}"
        );
    }
}

fn crds() -> [Crd; 2] {
    [old::Site::crd(), new::Site::crd()]
}

#[test]
fn the_round_trip_check_passes_sound_conversions_and_lists_what_is_kept() {
    let kept = check_round_trips(&plain(), crds()).unwrap();
    let expected = [
        "v1 spec.endpoints[*].weight",
        "v1 spec.tier",
        "v1 spec.tls",
        "v1alpha1 spec.legacy",
        "v1alpha1 status.phase",
    ];
    assert_eq!(kept, expected);
    check_round_trips(&jobs(), [v1::Job::crd(), v2::Job::crd()]).unwrap();
}

#[test]
fn the_round_trip_check_shows_a_small_object_for_each_sort_of_fault() {
    let check = |change: fn(&mut new::Spec), crds| {
        let to_hub = move |site| {
            let mut site = to_hub(site);
            change(&mut site.spec);
            site
        };
        check_round_trips(&Conversion::new().version(to_hub, from_hub), crds).unwrap_err()
    };
    let error = check(|spec| spec.names.reverse(), crds());
    assert_says(&error, ErrorKind::Testkit, &["the functions disagree"]);
    assert!(!error.to_string().contains("size"), "{error}");

    let error = check(|spec| assert!(spec.size != Some(0), "no size"), crds());
    assert_says(&error, ErrorKind::Testkit, &["no size", r#""size":0"#]);

    let mut strict = json!(new::Site::crd());
    let size = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/size";
    strict.pointer_mut(size).unwrap()["minimum"] = 1.into();
    let error = check(|_| {}, [old::Site::crd(), typed(strict)]);
    assert_says(
        &error,
        ErrorKind::Testkit,
        &["from v1alpha1 to v1", "spec.size", "minimum"],
    );
}

#[test]
fn unknown_fields_are_carried_over_where_both_versions_preserve_them() {
    let preserving = |crd: Crd| {
        let mut crd = json!(crd);
        let spec = crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec");
        spec.unwrap()["x-kubernetes-preserve-unknown-fields"] = true.into();
        typed::<Crd>(crd)
    };
    let is_unknown = |field: &String| field.contains("key0");
    let [old, new] = crds();
    let kept = check_round_trips(&plain(), [preserving(old), new]).unwrap();
    assert!(kept.iter().any(is_unknown), "{kept:?}");
    let kept = check_round_trips(&plain(), crds().map(preserving)).unwrap();
    assert!(!kept.iter().any(is_unknown), "{kept:?}");
}
