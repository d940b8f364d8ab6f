//! Objects that are deleted and created again because an immutable field has changed.

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Namespace, PersistentVolumeClaim, Pod},
    rbac::v1::RoleBinding,
};
use kube::Resource;
use lapstrake::{layers::workflow::compute, testkit::PodFate};

use super::*;

/// A Deployment whose selector, which is immutable, holds the primary's value.
fn web(object: &Foo) -> Deployment {
    let mut web = workload("Deployment", "web");
    let labels = json!({"app": object.spec.value});
    web["spec"]["selector"]["matchLabels"] = labels.clone();
    web["spec"]["template"]["metadata"]["labels"] = labels;
    typed(web)
}

fn sealed(name: &str, value: &str) -> ConfigMap {
    ConfigMap {
        immutable: Some(true),
        ..config_map(name, value)
    }
}

fn replacing<T: Object>(desired: impl Fn(&Foo) -> T + Send + Sync + 'static) -> Flow {
    let mut flow = Flow::new();
    flow.apply("it", (), move |object, ()| desired(object))
        .replace_if_immutable();
    flow
}

impl World {
    /// Creates a primary, waits until it is ready, and returns the uid of its object `name`.
    async fn first_uid<K: Object>(&self, name: &str) -> String {
        self.create_ready("a").await;
        self.uid::<K>(name).await
    }
}

#[tokio::test]
async fn each_wording_of_immutability_leads_to_one_replacement_by_uid() {
    let world = World::new().await;
    let mut flow = replacing(web);
    flow.apply("sealed", (), |object, ()| {
        sealed("sealed", &object.spec.value)
    })
    .replace_if_immutable();
    let headless = |object: &Foo, ()| -> Service {
        let address = (object.spec.value == "first").then_some("None");
        typed(json!({"metadata": {"name": "headless"},
            "spec": {"clusterIP": address, "ports": [{"port": 80}]}}))
    };
    flow.apply("headless", (), headless).replace_if_immutable();
    let binding = |object: &Foo, ()| -> RoleBinding {
        let role = json!({"apiGroup": "", "kind": "Role", "name": object.spec.value});
        typed(json!({"metadata": {"name": "binding"}, "roleRef": role}))
    };
    flow.apply("binding", (), binding).replace_if_immutable();
    let job = |object: &Foo, ()| -> Job {
        let mut job = json!(batch_job("job", None));
        job["spec"]["template"]["spec"]["containers"][0]["image"] = json!(object.spec.value);
        typed(job)
    };
    flow.apply("job", (), job).replace_if_immutable();
    let running = world.flow(flow);
    let old_uid = world.first_uid::<Deployment>("web").await;

    world.edit("a", "second").await;
    world.ready("a").await;
    world.assert_settled(&running.operator).await.unwrap();
    let mut removed = world.removed();
    removed.sort();
    assert_eq!(removed, ["binding", "headless", "job", "sealed", "web"]);
    assert_eq!(value_of(&world.get("sealed").await), "second");
    assert_ne!(world.uid::<Deployment>("web").await, old_uid);
    let requests = world.traffic().requests();
    let delete = requests
        .iter()
        .find(|sent| sent.is("delete", "deployments"));
    assert_eq!(delete.unwrap().body["preconditions"]["uid"], old_uid);
    world.until_event("Replaced: deleted Deployment").await;
}

#[tokio::test]
async fn a_rule_of_a_crd_counts_as_immutability_whatever_its_words() {
    let world = World::new().await;
    let mut crd = open_crd("replacing.example.com", "Shard", &["v1"]);
    let rule = json!({"rule": "self == oldSelf", "message": "pick one and stay with it"});
    let zone = json!({"type": "string", "x-kubernetes-validations": [rule]});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"spec": {"type": "object", "properties": {"zone": zone}}});
    world.install_crd(&typed(crd)).await.unwrap();
    let kind = Kind::new("replacing.example.com/v1", "Shard", "shards");
    let mut flow = Flow::new();
    let shard = |object: &Foo, ()| -> DynamicObject {
        typed(json!({"metadata": {"name": "shard"}, "spec": {"zone": object.spec.value}}))
    };
    flow.apply("shard", (), shard)
        .of_kind(&kind)
        .replace_if_immutable();
    let _running = world.flow(flow);
    world.create_ready("a").await;

    world.edit("a", "second").await;
    world.ready("a").await;
    assert_eq!(world.removed(), ["shard"]);
}

#[tokio::test]
async fn an_object_stays_if_its_successor_is_invalid_or_would_not_be_admitted() {
    let world = World::new().await;
    let desired = |object: &Foo| {
        let mut web = web(object);
        if object.spec.value == "typo" {
            web.spec.as_mut().unwrap().replicas = Some(-1);
        }
        web
    };
    let _running = world.flow(replacing(desired));
    let uid = world.first_uid::<Deployment>("web").await;

    world.edit("a", "typo").await;
    world.says("a", "greater than or equal to 0").await;
    let quota = world
        .traffic()
        .fail(403, |request| request.is("create", "deployments"));
    world.edit("a", "second").await;
    world.says("a", "a dry run of the new object failed").await;
    assert_eq!(world.uid::<Deployment>("web").await, uid);
    assert!(world.removed().is_empty());

    quota.release();
    world.ready("a").await;
    assert_eq!(world.removed(), ["web"]);
}

#[tokio::test]
async fn nothing_is_replaced_without_the_option_or_if_it_holds_data() {
    let world = World::new().await;
    let claim = |object: &Foo| -> PersistentVolumeClaim {
        typed(json!({"metadata": {"name": "data"}, "spec": {
            "storageClassName": object.spec.value, "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        }}))
    };
    let mut flow = replacing(claim);
    flow.apply("web", (), |object, ()| web(object));
    let group = format!("{}.example.com", world.namespace());
    let crd = move |object: &Foo, ()| -> Crd {
        let mut crd = open_crd(&group, "Thing", &["v1"]);
        if object.spec.value == "second" {
            crd["spec"]["scope"] = json!("Cluster");
        }
        typed(crd)
    };
    let is_established = lapstrake::layers::workflow::ready::condition("Established");
    flow.apply("crd", (), crd)
        .replace_if_immutable()
        .ready_when(is_established);
    let _running = world.flow(flow);
    world.first_uid::<PersistentVolumeClaim>("data").await;

    world.edit("a", "second").await;
    world.says("a", "is not replaced").await;
    let logs = logged("is immutable").join("\n");
    for kind in ["PersistentVolumeClaim", "CustomResourceDefinition"] {
        let reason = format!("deleting a {kind} would destroy what it holds");
        assert!(logs.contains(&reason), "{logs}");
    }
    assert!(logs.contains("`spec.selector` is immutable"), "{logs}");
    assert!(world.removed().is_empty());
}

#[tokio::test]
async fn only_an_apply_to_an_object_of_the_primary_may_replace() {
    let world = World::new().await;
    world.post(sealed("theirs", "kept")).await;
    let check = |_, cx: Context| async move {
        let unowned = cx.apply(sealed("theirs", "new")).replace_if_immutable();
        assert_says(
            &unowned.await.unwrap_err(),
            ErrorKind::Usage,
            &["apply_owned"],
        );
        let owned = cx
            .apply_owned(sealed("theirs", "new"))
            .replace_if_immutable();
        assert_says(&owned.await.unwrap_err(), ErrorKind::Ownership, &[]);

        // A stack with no layers replaces too, and a dry run of the call only says so.
        cx.apply_owned(sealed("ours", "old")).await.unwrap();
        let replace = || cx.apply_owned(sealed("ours", "new")).replace_if_immutable();
        assert_eq!(
            replace().dry_run().await.unwrap().outcome(),
            Outcome::Changed
        );
        assert_eq!(replace().await.unwrap().outcome(), Outcome::Created);
        Ok(())
    };
    world
        .in_pass(world.controller_of(), ServiceBuilder::new(), check)
        .await;
    assert_eq!(world.removed(), ["ours"]);
    assert_eq!(value_of(&world.get("theirs").await), "kept");
}

#[tokio::test]
async fn the_option_is_refused_on_a_node_that_keeps_its_objects() {
    let world = World::new().await;
    let (mut retained, mut once) = (Flow::new(), Flow::new());
    retained
        .apply("it", (), |_, ()| Namespace::default())
        .retain()
        .replace_if_immutable();
    once.create_once("it", (), |_, ()| Secret::default())
        .replace_if_immutable();
    for flow in [retained, once] {
        let built = world
            .controller()
            .build(full_stack().layer(flow), no_handler);
        assert_says(
            &built.unwrap_err(),
            ErrorKind::Config,
            &["replace_if_immutable"],
        );
    }
}

#[tokio::test]
async fn an_object_that_takes_the_name_meanwhile_is_not_deleted() {
    let world = World::new().await;
    let _running = world.flow(replacing(|object| sealed("it", &object.spec.value)));
    world.first_uid::<ConfigMap>("it").await;

    let delete = world.traffic().hold_requests(|sent| sent.verb == "delete");
    world.edit("a", "second").await;
    delete.reached().await.unwrap();
    world.delete::<ConfigMap>("it").await;
    world.post(config_map("it", "theirs")).await;
    delete.release();
    world.says("a", "has no controller").await;
    assert_eq!(value_of(&world.get("it").await), "theirs");
}

#[tokio::test]
async fn a_node_waits_for_an_old_object_that_a_finalizer_holds() {
    let world = World::new().await;
    let running = world.flow(replacing(web));
    world.first_uid::<Deployment>("web").await;
    world
        .set_finalizers::<Deployment>("web", &[FINALIZER])
        .await;

    world.edit("a", "second").await;
    world.says("a", "is terminating, held by").await;
    running.stop().await;
    world.edit("a", "third").await;
    let _running = world.flow(replacing(web));
    world.says("a", "is terminating, held by").await;
    world.set_finalizers::<Deployment>("web", &[]).await;
    world.ready("a").await;
    assert_eq!(world.removed(), ["web"]);
}

#[tokio::test]
async fn a_computed_object_is_replaced_only_if_it_needs_nothing_from_the_old_one() {
    let world = World::new().await;
    let mut flow = Flow::new();
    let password = |object: &Foo, ()| {
        let mut desired = sealed("password", &object.spec.value);
        compute(|_, live: Option<Arc<ConfigMap>>| async move {
            let kept = live.and_then(|live| live.data.as_ref()?.get("password").cloned());
            let password = kept.unwrap_or_else(|| fastrand::u64(..).to_string());
            desired
                .data
                .as_mut()
                .unwrap()
                .insert("password".into(), password);
            Result::<_>::Ok(desired)
        })
    };
    flow.apply("password", (), password).replace_if_immutable();
    let plain = |object: &Foo, ()| {
        let desired = sealed("plain", &object.spec.value);
        compute(|_, _: Option<Arc<ConfigMap>>| async { Result::<_>::Ok(desired) })
    };
    flow.apply("plain", (), plain).replace_if_immutable();
    let _running = world.flow(flow);
    world.first_uid::<ConfigMap>("password").await;

    world.edit("a", "second").await;
    world.says("a", "was made from the old one").await;
    assert_eq!(value_of(&world.get("plain").await), "second");
    assert_eq!(world.removed(), ["plain"]);
}

#[tokio::test]
async fn an_object_that_admission_changes_at_each_creation_is_not_replaced_again_and_again() {
    let world = World::new().await;
    let replace = |cx: &Context| cx.apply_owned(sealed("it", "ours")).replace_if_immutable();
    let check = move |object: Arc<Foo>, cx: Context| async move {
        // The test stands in for a webhook, and leaves an object that differs from the applied one.
        let mutate = async || {
            if world.find::<ConfigMap>("it").await.is_some() {
                world.delete::<ConfigMap>("it").await;
            }
            let mut mutated = sealed("it", "mutated");
            mutated.metadata.owner_references =
                Some(Vec::from_iter(object.controller_owner_ref(&())));
            world.post(mutated).await;
        };
        mutate().await;
        replace(&cx).await.unwrap();
        mutate().await;
        Ok(replace(&cx).await.unwrap_err())
    };
    let error = world
        .in_pass(world.controller_of(), ServiceBuilder::new(), check)
        .await;
    assert_says(&error, ErrorKind::Api, &["mutating webhook"]);
    assert_eq!(world.removed(), ["it"]);
}

/// The StatefulSet `db` with the primary's value as its immutable `serviceName`, after `edit`.
fn renamed(edit: fn(&Foo, &mut Value)) -> Flow {
    replacing(move |object| -> StatefulSet {
        let mut set = database(object);
        set["spec"]["template"]["spec"]["containers"][0]["image"] = json!("db");
        set["spec"]["serviceName"] = json!(object.spec.value);
        edit(object, &mut set);
        typed(set)
    })
}

#[tokio::test]
async fn a_stateful_set_is_not_replaced_by_one_that_would_lose_pods() {
    let world = World::new().await;
    let _running = world.flow(renamed(|object, set| match &*object.spec.value {
        "relabelled" => {
            set["spec"]["selector"]["matchLabels"] = json!({"tier": "db"});
            set["spec"]["template"]["metadata"]["labels"] = json!({"tier": "db"});
        }
        "autoscaled" => set["spec"]["replicas"] = Value::Null,
        _ => {}
    }));
    world.first_uid::<StatefulSet>("db").await;

    world.edit("a", "relabelled").await;
    world.says("a", "could then not be taken back").await;
    world.edit("a", "autoscaled").await;
    world.says("a", "from 3 pods to 1").await;
    assert!(world.removed().is_empty());
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_pods_of_a_stateful_set_run_on_through_a_crash_in_its_replacement() {
    let world = World::bare(plane().await).await;
    let _kubelet = world.kubelet(PodFate::healthy).await.unwrap();
    let _running = world.flow(renamed(|_, _| {}));
    let old_uid = world.first_uid::<StatefulSet>("db").await;
    let pods = async || {
        let mut uids = Vec::new();
        for name in ["db-0", "db-1", "db-2"] {
            uids.push(world.uid::<Pod>(name).await);
        }
        uids
    };
    let before = pods().await;

    let delete = world.traffic().hold_responses(|sent| sent.verb == "delete");
    world.edit("a", "second").await;
    delete.reached().await.unwrap();
    world.stop_all();
    world.wait_gone::<StatefulSet>("db").await.unwrap();
    delete.release();
    assert!(world.get::<Pod>("db-0").await.owner_references().is_empty());

    let _running = world.flow(renamed(|_, _| {}));
    let is_whole = |set: &StatefulSet| json!(set)["status"]["readyReplicas"] == 3;
    let set = world.wait_for("db", is_whole).await.unwrap();
    assert_ne!(set.uid().unwrap(), old_uid);
    assert_eq!(pods().await, before);
}
