//! What releases leave in a cluster. Each file in `tests/formats` is kept for good, and every later release must run on it.

mod stateful;

use std::path::{Path, PathBuf};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use lapstrake::layers::workflow::{External, Found};

use crate::support::*;

const UID: &str = "00000000-0000-0000-0000-000000000000";
/// Stands for the uid of the state object that holds it.
const OWN_UID: &str = "11111111-1111-1111-1111-111111111111";
const STATE_UID: &str = "lapstrake.dev/state-uid";
const TIME: &str = "2026-01-01T00:00:00";

/// A service with room for one resource, which it finds only by its id.
#[derive(Default)]
struct Shelf(Mutex<Option<String>>, AtomicUsize);

impl External for &'static Shelf {
    type Spec = String;
    type Live = String;

    async fn fetch(&self, _: &str, id: Option<&str>) -> Result<Option<Found<String>>> {
        Ok(self
            .0
            .lock()
            .clone()
            .filter(|_| id == Some("7"))
            .map(|value| Found::new("7", value)))
    }

    async fn create(&self, _: &str, value: &String) -> Result<String> {
        self.1.fetch_add(1, SeqCst);
        self.update("7", value).await.map(|()| "7".into())
    }

    async fn update(&self, _: &str, value: &String) -> Result<()> {
        *self.0.lock() = Some(value.clone());
        Ok(())
    }

    async fn delete(&self, _: &str) -> Result<()> {
        *self.0.lock() = None;
        Ok(())
    }
}

fn start(home: &'static World, away: &'static World, shelf: &'static Shelf) -> Running {
    let mut flow = WorkflowLayer::<Foo>::new();
    let items = |object: &Foo, ()| {
        (0..object.spec.count.unwrap_or(2))
            .map(|index| config_map(&format!("item-{index}"), &object.spec.value))
            .collect::<Vec<_>>()
    };
    flow.apply("items", (), items);
    flow.create_once("once", (), |_, ()| {
        config_map("once", &fastrand::u64(..).to_string())
    });
    let far = |object: &Foo, ()| {
        let metadata = ObjectMeta {
            namespace: Some(away.namespace().into()),
            ..named("far")
        };
        ConfigMap {
            metadata,
            ..config_map("", &object.spec.value)
        }
    };
    flow.apply("far", (), far).in_namespaces([away.namespace()]);
    flow.external("thing", (), shelf, |object, ()| {
        Ok(object.spec.value.clone())
    });
    launch(
        home.build(home.controller_of(), full_stack().layer(flow), no_handler),
        "--leader-elect",
    )
}

/// The primary first, and the Lease last.
async fn stored(home: &World, away: &World) -> Vec<Value> {
    let mut objects = vec![json!(home.get::<Foo>("a").await)];
    for world in [home, away] {
        for name in world.names::<ConfigMap>().await {
            objects.push(json!(world.get::<ConfigMap>(&name).await));
        }
    }
    objects.push(json!(home.get::<Lease>("operator").await));
    objects
}

/// Puts fixed values for those that differ from run to run.
fn steady(name: &str, value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|field, _| {
                name != "metadata"
                    || !["uid", "resourceVersion", "creationTimestamp"].contains(&&**field)
            });
            fields
                .iter_mut()
                .for_each(|(name, value)| steady(name, value));
        }
        Value::Array(items) => {
            items.iter_mut().for_each(|item| steady("", item));
            // The server orders them by their times, which are in seconds.
            if name == "managedFields" {
                items.sort_by_key(Value::to_string);
            }
        }
        Value::String(text) if name == "time" || name == "lastTransitionTime" => {
            *text = format!("{TIME}Z")
        }
        Value::String(text) if name.ends_with("Time") => *text = format!("{TIME}.000000Z"),
        Value::String(text) if name == STATE_UID => *text = OWN_UID.into(),
        Value::String(text) if name == "holderIdentity" => *text = "pod_0123456789abcdef".into(),
        Value::String(text) if name == "value" && text.parse::<u64>().is_ok() => *text = "1".into(),
        _ => {}
    }
}

fn formats() -> Vec<PathBuf> {
    formats_in("tests/formats", 1)
}

/// Returns the file of each format in `folder`, from the format `first` on.
fn formats_in(folder: &str, first: u32) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    (first..)
        .map(|version| folder.join(format!("{version}.json")))
        .take_while(|file| file.exists())
        .collect()
}

/// If this fails on purpose, set `NEW_FORMAT` to the path of the next file, and leave the earlier ones as they are.
#[tokio::test]
async fn what_is_left_today_is_the_latest_format() {
    let (home, away) = (World::new().await, World::new().await);
    let _running = start(home, away, leak(Shelf::default()));
    let uid = home.create("a").await.uid().unwrap();
    home.ready("a").await;
    let text = json!(stored(home, away).await).to_string();
    let mut objects: Value = text
        .replace(&uid, UID)
        .replace(home.namespace(), "HOME")
        .replace(away.namespace(), "AWAY")
        .parse()
        .unwrap();
    steady("", &mut objects);
    // Which fields of the Lease its manager has touched depends on whether it has been renewed yet.
    objects.as_array_mut().unwrap().last_mut().unwrap()["metadata"]
        .as_object_mut()
        .unwrap()
        .remove("managedFields");
    assert_is_latest(&objects, "NEW_FORMAT", formats);
}

/// Compares `objects` with the last of `files`, after saving them at the path in `variable`, if set.
fn assert_is_latest(objects: &Value, variable: &str, files: fn() -> Vec<PathBuf>) {
    let text = format!("{objects:#}\n");
    if let Some(file) = std::env::var_os(variable) {
        std::fs::write(file, &text).unwrap();
    }
    let latest = std::fs::read_to_string(files().last().unwrap()).unwrap();
    assert_eq!(text, latest);
}

/// Creates an object, and then puts back the `managedFields` that creating it has changed.
async fn put<K: Object>(world: &World, object: &Value) -> K {
    let created = world.post::<K>(typed(object.clone())).await;
    if object["metadata"]["annotations"][STATE_UID] == OWN_UID {
        world
            .annotate::<K>(&created.name_any(), STATE_UID, created.uid())
            .await;
    }
    if let Some(status) = object.get("status") {
        let (foos, patch) = (
            Api::<Foo>::default_namespaced(world.admin()),
            Patch::Merge(json!({"status": status})),
        );
        foos.patch_status(&created.name_any(), &PatchParams::default(), &patch)
            .await
            .unwrap();
    }
    if let Some(entries) = object["metadata"].get("managedFields") {
        world
            .patch::<K>(
                &created.name_any(),
                json!({"metadata": {"managedFields": entries}}),
            )
            .await;
    }
    created
}

/// Removes the annotations that format 2 has added, with the traces that writing them leaves.
fn forget_later_marks(object: &mut Value) {
    if object["kind"] != "ConfigMap" {
        return;
    }
    let annotations = json!({"lapstrake.dev/origin": null, STATE_UID: null});
    let metadata =
        json!({"annotations": annotations, "managedFields": null, "resourceVersion": null});
    json_patch::merge(&mut object["metadata"], &metadata);
}

#[tokio::test]
async fn what_each_release_left_is_taken_up_unchanged_and_then_served_pruned_and_deleted() {
    assert!(!formats().is_empty());
    for file in formats() {
        let (home, away, shelf) = (
            World::new().await,
            World::new().await,
            leak(Shelf::default()),
        );
        let text = std::fs::read_to_string(&file)
            .unwrap()
            .replace("HOME", home.namespace())
            .replace("AWAY", away.namespace());
        let uid = put::<Foo>(home, &text.parse::<Value>().unwrap()[0])
            .await
            .uid()
            .unwrap();
        for object in &serde_json::from_str::<Vec<Value>>(&text.replace(UID, &uid)).unwrap()[1..] {
            let world = if object["metadata"]["namespace"] == home.namespace() {
                home
            } else {
                away
            };
            match object["kind"].as_str() {
                Some("Lease") => drop(put::<Lease>(world, object).await),
                _ => drop(put::<ConfigMap>(world, object).await),
            }
        }
        *shelf.0.lock() = Some("first".into());
        let mut before = stored(home, away).await;

        let running = start(home, away, shelf);
        home.until_runs("a", 1).await;
        home.assert_settled(&running.operator).await.unwrap();
        let mut after = stored(home, away).await;
        let [was, is] = [before.pop().unwrap(), after.pop().unwrap()];
        assert_eq!(
            (&is["metadata"]["uid"], &is["spec"]["leaseTransitions"]),
            (&was["metadata"]["uid"], &json!(1))
        );
        if Some(&file) != formats().last() {
            for object in before.iter_mut().chain(&mut after) {
                forget_later_marks(object);
            }
        }
        assert_eq!((after, shelf.1.load(SeqCst)), (before, 0));

        home.patch::<Foo>("a", json!({"spec": {"value": "second", "count": 1}}))
            .await;
        home.ready("a").await;
        assert!(home.find::<ConfigMap>("item-1").await.is_none());
        assert_eq!(value_of(&away.get("far").await), "second");
        assert_eq!(shelf.0.lock().as_deref(), Some("second"));
        home.delete::<Foo>("a").await;
        home.wait_gone::<Foo>("a").await.unwrap();
        assert_eq!(
            (
                away.names::<ConfigMap>().await.len(),
                shelf.0.lock().clone()
            ),
            (0, None)
        );
        for name in home.names::<ConfigMap>().await {
            assert_eq!(home.get::<ConfigMap>(&name).await.finalizers(), [""; 0]);
        }
    }
}
