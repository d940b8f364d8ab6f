//! Which writes are skipped.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{
    Api,
    api::{DeleteParams, DynamicObject, Patch, PatchParams},
    core::GroupVersionKind,
    discovery::Scope,
};
use lapstrake::{Kind, Source, layers::own_events::Standard, testkit::ControlPlane};
use serde::Deserialize;

use crate::support::*;

/// Apply `setup`, apply `first`, send each `meddle`, and apply `desired`. The flags are the server's own answer.
#[derive(Clone, Deserialize)]
struct Case {
    #[serde(default)]
    setup: Vec<Value>,
    first: Value,
    #[serde(default)]
    meddle: Vec<Meddle>,
    desired: Value,
    /// The last apply changes the content, or the fields that we own.
    #[serde(default)]
    write_needed: bool,
    /// And so would every further one.
    #[serde(default)]
    never_settles: bool,
}

#[derive(Clone, Deserialize)]
struct Meddle {
    manager: String,
    r#type: String,
    patch: Value,
    subresource: Option<String>,
}

impl Meddle {
    async fn send(&self, api: &Api<DynamicObject>, name: &str) {
        let params = PatchParams::apply(&self.manager);
        let (params, patch) = match &*self.r#type {
            "apply" => (params.force(), Patch::Apply(&self.patch)),
            "merge" => (params, Patch::Merge(&self.patch)),
            "json" => (
                params,
                Patch::Json(serde_json::from_value(self.patch.clone()).unwrap()),
            ),
            other => panic!("no patch type {other}"),
        };
        let request = kube::core::Request::new(api.resource_url());
        let request = match &self.subresource {
            Some(subresource) => request.patch_subresource(subresource, name, &params, &patch),
            None => request.patch(name, &params, &patch),
        };
        api.clone()
            .into_client()
            .request_text(request.unwrap())
            .await
            .unwrap();
    }
}

/// Gives the outcomes of applying `desired`, and of applying it once more.
async fn run_case(plane: &ControlPlane, case: Case, restart: bool) -> [Outcome; 2] {
    let world = World::bare(plane).await;
    for object in &case.setup {
        world.apply(object).await.unwrap();
    }
    let [first, desired]: [DynamicObject; 2] =
        [case.first, case.desired].map(|object| serde_json::from_value(object).unwrap());
    let types = GroupVersionKind::try_from(first.types.as_ref().unwrap()).unwrap();
    let (resource, capabilities) = kube::discovery::pinned_kind(&world.admin(), &types)
        .await
        .unwrap();
    let kind = Kind::new(&resource.api_version, &resource.kind, &resource.plural);
    let (kind, api) = match capabilities.scope {
        Scope::Namespaced => (
            kind,
            Api::<DynamicObject>::default_namespaced_with(world.admin(), &resource),
        ),
        Scope::Cluster => (
            kind.cluster_scoped(),
            Api::all_with(world.admin(), &resource),
        ),
    };
    let (kind, api, name) = (leak(kind), leak(api), leak(first.name_any()));
    let controller = || {
        world
            .controller_of::<Foo>()
            .watches(Source::untyped(kind.clone()))
    };

    let prepare = async move |cx: &Context| {
        let key = cx.apply(first).await?.target().key().clone();
        for meddle in &case.meddle {
            meddle.send(api, name).await;
        }
        let (latest, watch) = (
            api.get(name).await?.resource_version().unwrap(),
            cx.watches(kind, key.namespace()).remove(0),
        );
        until("the cache to have it", || {
            watch.position() >= latest.as_str().into()
        })
        .await;
        Result::<_>::Ok(())
    };
    let apply_twice = async move |cx: &Context| {
        Result::<_>::Ok([
            cx.apply(desired.clone()).await?.outcome(),
            cx.apply(desired).await?.outcome(),
        ])
    };
    let outcomes = if restart {
        world
            .in_pass(controller(), filtered(), move |_, cx| async move {
                prepare(&cx).await
            })
            .await;
        world
            .in_pass(controller(), filtered(), move |_, cx| async move {
                apply_twice(&cx).await
            })
            .await
    } else {
        let both = move |_, cx| async move {
            prepare(&cx).await?;
            apply_twice(&cx).await
        };
        world.in_pass(controller(), filtered(), both).await
    };
    world.stop_all();

    // The next run needs the name of a cluster-scoped object.
    api.delete(name, &DeleteParams::background()).await.unwrap();
    if !kind.is_namespaced() {
        let gone = || async {
            _ = api
                .patch(
                    name,
                    &PatchParams::default(),
                    &Patch::Merge(json!({"metadata": {"finalizers": null}})),
                )
                .await;
            if kind.name() == "Namespace" {
                let released =
                    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
                let request = http::Request::put(format!("/api/v1/namespaces/{name}/finalize"))
                    .body(released.to_string().into());
                _ = world.admin().request_text(request.unwrap()).await;
            }
            api.get_opt(name).await.unwrap().map_or(Ok(()), Err)
        };
        eventually("the object to go", gone).await.unwrap();
    }
    outcomes
}

#[tokio::test]
async fn matcher_cases() {
    let given = std::env::var_os("MATCHER_CASES").map(PathBuf::from);
    let folder = given
        .clone()
        .unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/matcher-cases"));
    let mut files: Vec<PathBuf> = std::fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| extension == "json")
    });
    files.sort();
    assert!(!files.is_empty(), "no cases in {folder:?}");
    let parse = |file: &PathBuf| {
        serde_json::from_slice(&std::fs::read(file).unwrap())
            .unwrap_or_else(|error| panic!("{file:?}: {error}"))
    };
    let cases: Vec<Case> = files.iter().map(parse).collect();

    // Its own, since cases install webhooks and the like.
    let plane = ControlPlane::start(&[]).await.unwrap();
    World::on(&plane).await;
    let has_resource_v1 = server_is_at_least(34).await;
    let mut faults = Vec::new();
    for (restart, run, floor) in [(false, "with memory", 0.9), (true, "after a restart", 0.65)] {
        let (mut needless, mut sent_anyway) = (0, Vec::new());
        for (file, case) in files.iter().zip(&cases) {
            if case.first["apiVersion"] == "resource.k8s.io/v1" && !has_resource_v1 {
                continue;
            }
            let name = file.file_stem().unwrap().to_string_lossy();
            println!("{name}, {run}");
            let [outcome, repeat] = run_case(&plane, case.clone(), restart).await;
            if case.write_needed && !case.never_settles && outcome == Outcome::Skipped {
                faults.push(format!("{name}, {run}: a needed write was skipped"));
            }
            if repeat != Outcome::Skipped {
                faults.push(format!("{name}, {run}: a repeat was sent"));
            }
            if !case.write_needed {
                needless += 1;
                sent_anyway.extend((outcome != Outcome::Skipped).then_some(name));
            }
        }
        let skipped = needless - sent_anyway.len();
        let share = skipped as f64 / needless.max(1) as f64;
        let line = format!(
            "{run}: skipped {skipped} of {needless} needless writes ({:.0}%); sent {sent_anyway:?}\n",
            share * 100.0
        );
        // Past the harness's capture.
        std::io::Write::write_all(&mut std::io::stdout(), line.as_bytes()).unwrap();
        if given.is_none() && share < floor {
            faults.push(line);
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[tokio::test]
async fn what_the_server_normalises_is_written_once_and_real_drift_is_still_repaired() {
    let world = World::new().await;
    let (mut deployment, mut set) = (workload("Deployment", "a"), workload("StatefulSet", "a"));
    let container = &mut deployment["spec"]["template"]["spec"]["containers"][0];
    container["env"] = json!([{"name": "EMPTY", "value": ""}, {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    container["resources"] = json!({"requests": {"cpu": "1000m"}});
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1024Mi"}}});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"key": "value"}});
    let service = json!({"apiVersion": "v1", "kind": "Service", "spec": {"ports": [{"port": 80}]}});
    let children = leak([deployment, set, secret, service]);
    let handler = move |_, cx: Context| async move {
        for child in children {
            let mut child = child.clone();
            child["metadata"] = json!({});
            cx.apply_owned(serde_json::from_value::<DynamicObject>(child)?)
                .await?;
        }
        Result::<_>::Ok(Action::Done)
    };
    world.create("a").await;
    for restart in 0..2 {
        let sets = Source::untyped(Kind::new("apps/v1", "StatefulSet", "statefulsets"));
        world.start(
            world
                .controller()
                .owns::<Deployment>()
                .owns::<Secret>()
                .owns::<Service>()
                .watches(sets),
            filtered(),
            handler,
        );
        for round in 1..=5 {
            world.until_runs("a", restart * 6 + round).await;
            world.label::<Foo>("a", &format!("{restart}-{round}")).await;
        }
        world.settle().await;
        assert_eq!(world.writes().len(), 4 + restart);
        assert_eq!(
            world.get::<Secret>("a").await.data.unwrap()["key"].0,
            b"value"
        );
        world.stop_all();
        world
            .patch::<Secret>("a", json!({"stringData": {"key": "drift"}}))
            .await;
    }
}

#[tokio::test]
async fn every_form_of_write_is_skipped_only_when_it_would_change_nothing() {
    for form in FORMS {
        let world = World::new().await;
        let write = async move |cx: &Context, number, mode| {
            let latest = cx.get::<Foo>("a").await?.unwrap();
            Result::<_>::Ok(form.write(cx, &latest, number, mode).await?.outcome())
        };
        world
            .in_pass(world.controller(), filtered(), move |_, cx| async move {
                write(&cx, 1, Mode::MatchAndFilter).await
            })
            .await;
        // Another controller, which has no memory of that.
        let outcomes = world
            .in_pass(world.controller(), filtered(), move |_, cx| async move {
                let mut outcomes = Vec::new();
                for mode in MODES {
                    outcomes.push(write(&cx, 1, mode).await?);
                }
                outcomes.push(write(&cx, 2, Mode::MatchAndFilter).await?);
                Ok(outcomes)
            })
            .await;
        assert_eq!(
            outcomes,
            [
                Outcome::Skipped,
                Outcome::Skipped,
                Outcome::Unchanged,
                Outcome::Unchanged,
                Outcome::Changed
            ],
            "{form:?}"
        );
    }
}

#[tokio::test]
async fn a_removal_and_a_top_level_field_are_differences() {
    let world = World::new().await;
    let outcomes = world
        .in_pass(
            world.controller().owns::<ServiceAccount>(),
            filtered(),
            |object, cx| async move {
                let child = cx.create(config_map("child", "x")).await?.object()?;
                cx.apply_status(&object, json!({"value": "x", "count": 1}))
                    .await?;
                let account = |automount| ServiceAccount {
                    automount_service_account_token: Some(automount),
                    ..Default::default()
                };
                cx.apply_owned(account(true)).await?;
                Ok([
                    cx.update(ConfigMap {
                        data: None,
                        ..(*child).clone()
                    })
                    .await?
                    .outcome(),
                    cx.apply_status(&object, json!({"value": "x"}))
                        .await?
                        .outcome(),
                    cx.apply_owned(account(false)).await?.outcome(),
                ])
            },
        )
        .await;
    assert_eq!(outcomes, [Outcome::Changed; 3]);
}

#[tokio::test]
async fn a_closure_or_ignored_paths_decide_in_place_of_the_standard_matcher() {
    let world = World::new().await;
    let deployment = |replicas: i32, image: &str| {
        let mut object = workload("Deployment", "a");
        object["spec"]["replicas"] = replicas.into();
        object["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
        serde_json::from_value::<Deployment>(object).unwrap()
    };
    let (outcomes, error) = world
        .in_pass(
            world.controller().owns::<Deployment>(),
            filtered(),
            move |_, cx| async move {
                cx.apply_owned(deployment(1, "one")).await?;
                world
                    .patch::<Deployment>("a", json!({"spec": {"replicas": 5}}))
                    .await;
                world.sync().await;
                let scaled = || Standard::new().ignore("/spec/replicas");
                let same_labels =
                    |wanted: &Deployment, live: &Deployment| wanted.labels() == live.labels();
                let outcomes = [
                    cx.apply_owned(deployment(1, "one"))
                        .matcher(scaled())
                        .await?,
                    cx.apply_owned(deployment(1, "one"))
                        .matcher(scaled())
                        .mode(Mode::CacheOnly)
                        .await?,
                    cx.apply_owned(deployment(1, "two"))
                        .matcher(scaled().ignore("/spec/template/spec/containers/*/image"))
                        .await?,
                    cx.apply_owned(deployment(1, "two"))
                        .matcher(same_labels)
                        .await?,
                    cx.apply_owned(deployment(1, "two"))
                        .matcher(scaled())
                        .await?,
                ];
                let error = cx
                    .apply_owned(deployment(2, "two"))
                    .matcher(Standard::new().ignore("spec.replicas"))
                    .await
                    .unwrap_err();
                Ok((outcomes.map(|written| written.outcome()), error))
            },
        )
        .await;
    assert_eq!(
        outcomes,
        [
            Outcome::Skipped,
            Outcome::Skipped,
            Outcome::Skipped,
            Outcome::Skipped,
            Outcome::Changed
        ]
    );
    assert!(
        error.kind() == ErrorKind::Usage && error.to_string().contains("JSON pointer"),
        "{error}"
    );
}

#[tokio::test]
async fn a_dependent_that_never_matches_does_not_loop() {
    let world = World::new().await;
    world
        .run(filtered(), |_, cx: Context| async move {
            let changing = config_map("a", &format!("{:?}", std::time::Instant::now()));
            cx.apply_owned(changing)
                .matcher(|_: &ConfigMap, _: &ConfigMap| false)
                .await
                .map(|_| Action::Done)
        })
        .await;
    world.create("a").await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (1, 1)
    );
}
