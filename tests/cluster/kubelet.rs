//! The test kit's stand-in kubelet, alone and under Kubernetes' own workload controllers.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::{Api, api::Patch};
use lapstrake::testkit::{PodFate, Sandbox};

use crate::support::*;

async fn with_workloads() -> Sandbox {
    let plane = ControlPlane::shared_with_workloads().await.unwrap();
    Sandbox::on(plane).await.unwrap()
}

fn pod(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"containers": [{"name": "main", "image": "nginx"}]}})
}

fn claim(name: &str, size: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}})
}

/// Waits until the object has `value` at the JSON pointer `path`, and returns the object.
async fn has<K: Object>(sandbox: &Sandbox, name: &str, path: &str, value: Value) -> Value {
    let has_value = |object: &K| json!(object).pointer(path) == Some(&value);
    json!(sandbox.wait_for(name, has_value).await.unwrap())
}

async fn in_phase(sandbox: &Sandbox, name: &str, phase: &str) -> Value {
    has::<Pod>(sandbox, name, "/status/phase", json!(phase)).await
}

fn condition(object: &Value, name: &str) -> Value {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    let found = conditions.find(|condition| condition["type"] == name);
    found.cloned().unwrap_or_default()
}

async fn until_true<K: Object>(sandbox: &Sandbox, name: &str, condition_type: &str) -> Value {
    let is_true = |object: &K| condition(&json!(object), condition_type)["status"] == "True";
    json!(sandbox.wait_for(name, is_true).await.unwrap())
}

/// Sends a new pod through the kubelet, which has by then dealt with what came before.
async fn mark(sandbox: &Sandbox, name: &str) {
    sandbox.apply(&pod(name)).await.unwrap();
    let has_started = |pod: &Pod| !json!(pod)["status"]["startTime"].is_null();
    sandbox.wait_for(name, has_started).await.unwrap();
}

#[tokio::test]
async fn a_pod_follows_the_rule_until_it_has_finished() {
    let sandbox = Sandbox::new().await.unwrap();
    let fate = leak(Mutex::new(PodFate::Pending));
    let kubelet = sandbox.kubelet(|_| *fate.lock()).await.unwrap();
    let decide = |new| {
        *fate.lock() = new;
        kubelet.recheck();
    };
    let mut manifest = pod("a");
    manifest["spec"]["initContainers"] = json!([{"name": "setup", "image": "busybox"}]);
    sandbox.apply(&manifest).await.unwrap();
    let waiting = "/status/containerStatuses/0/state/waiting/reason";
    has::<Pod>(&sandbox, "a", waiting, json!("ContainerCreating")).await;

    decide(PodFate::Ready);
    let ready = until_true::<Pod>(&sandbox, "a", "Ready").await;
    assert!(ready["status"]["podIP"].is_string(), "{ready}");
    assert_eq!(
        ready["status"]["observedGeneration"],
        ready["metadata"]["generation"]
    );

    decide(PodFate::Pending);
    let unready = has::<Pod>(
        &sandbox,
        "a",
        "/status/containerStatuses/0/ready",
        json!(false),
    )
    .await;
    assert_eq!(unready["status"]["phase"], "Running");
    assert_eq!(unready["status"]["podIP"], ready["status"]["podIP"]);

    decide(PodFate::Failed);
    let failed = in_phase(&sandbox, "a", "Failed").await;
    decide(PodFate::Ready);
    mark(&sandbox, "marker").await;
    assert_eq!(in_phase(&sandbox, "a", "Failed").await, failed);
}

#[tokio::test]
async fn a_deleted_pod_ends_before_it_is_removed() {
    let sandbox = Sandbox::new().await.unwrap();
    let _kubelet = sandbox.kubelet(|_| PodFate::Ready).await.unwrap();
    for (name, policy, phase) in [
        ("server", "Always", "Succeeded"),
        ("work", "Never", "Failed"),
    ] {
        let mut manifest = pod(name);
        manifest["spec"]["restartPolicy"] = json!(policy);
        manifest["metadata"]["finalizers"] = json!([FINALIZER]);
        sandbox.apply(&manifest).await.unwrap();
        in_phase(&sandbox, name, "Running").await;
        sandbox.delete::<Pod>(name).await.unwrap();
        let grace = "/metadata/deletionGracePeriodSeconds";
        let ended = has::<Pod>(&sandbox, name, grace, json!(0)).await;
        assert_eq!(ended["status"]["phase"], phase);

        manifest["metadata"]["finalizers"] = json!([]);
        sandbox.apply(&manifest).await.unwrap();
        sandbox.wait_gone::<Pod>(name).await.unwrap();
    }
}

#[tokio::test]
async fn a_pod_waits_for_its_claim_and_its_gates() {
    let sandbox = Sandbox::new().await.unwrap();
    let _kubelet = sandbox.kubelet(PodFate::healthy).await.unwrap();
    let mut gated = pod("gated");
    gated["spec"]["schedulingGates"] = json!([{"name": "example.com/wait"}]);
    let mut mounting = pod("mounting");
    mounting["spec"]["readinessGates"] = json!([{"conditionType": "example.com/joined"}]);
    mounting["spec"]["volumes"] =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    for manifest in [&gated, &mounting] {
        sandbox.apply(manifest).await.unwrap();
    }
    mark(&sandbox, "marker").await;
    for name in ["gated", "mounting"] {
        assert!(in_phase(&sandbox, name, "Pending").await["spec"]["nodeName"].is_null());
    }

    sandbox.apply(&pod("gated")).await.unwrap();
    until_true::<Pod>(&sandbox, "gated", "Ready").await;
    sandbox.apply(&claim("data", "1Gi")).await.unwrap();
    let running = until_true::<Pod>(&sandbox, "mounting", "ContainersReady").await;
    assert_eq!(
        condition(&running, "Ready")["reason"],
        "ReadinessGatesNotReady"
    );

    let joined = json!([{"type": "example.com/joined", "status": "True"}]);
    let patch = Patch::Strategic(json!({"status": {"conditions": joined}}));
    let pods = Api::<Pod>::default_namespaced(sandbox.admin());
    pods.patch_status("mounting", &Default::default(), &patch)
        .await
        .unwrap();
    until_true::<Pod>(&sandbox, "mounting", "Ready").await;
}

#[tokio::test]
async fn a_pod_is_resized_and_given_a_new_image_in_place() {
    let sandbox = Sandbox::new().await.unwrap();
    let _kubelet = sandbox.kubelet(PodFate::healthy).await.unwrap();
    let mut manifest = pod("a");
    manifest["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "100m"}});
    sandbox.apply(&manifest).await.unwrap();
    in_phase(&sandbox, "a", "Running").await;

    let pods = Api::<Pod>::default_namespaced(sandbox.admin());
    let change = |container: Value| Patch::Strategic(json!({"spec": {"containers": [container]}}));
    if server_is_at_least(33).await {
        let larger = change(json!({"name": "main", "resources": {"requests": {"cpu": "200m"}}}));
        pods.patch_subresource("resize", "a", &Default::default(), &larger)
            .await
            .unwrap();
        let cpu = "/status/containerStatuses/0/resources/requests/cpu";
        let resized = has::<Pod>(&sandbox, "a", cpu, json!("200m")).await;
        // A pod's status has this field from 1.34 on.
        if server_is_at_least(34).await {
            assert_eq!(
                resized["status"]["observedGeneration"],
                resized["metadata"]["generation"]
            );
        }
    }

    let newer = change(json!({"name": "main", "image": "nginx:2"}));
    pods.patch("a", &Default::default(), &newer).await.unwrap();
    has::<Pod>(
        &sandbox,
        "a",
        "/status/containerStatuses/0/restartCount",
        json!(1),
    )
    .await;
}

#[tokio::test]
async fn a_claim_is_bound_and_grows() {
    let sandbox = Sandbox::new().await.unwrap();
    let _kubelet = sandbox.kubelet(PodFate::healthy).await.unwrap();
    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass",
        "metadata": {"name": sandbox.namespace()},
        "provisioner": "example.com/disks", "allowVolumeExpansion": true});
    sandbox.apply(&class).await.unwrap();
    for size in ["1Gi", "2Gi"] {
        let mut manifest = claim("data", size);
        manifest["spec"]["storageClassName"] = json!(sandbox.namespace());
        // Admission learns of the class through a watch.
        eventually("the claim to be accepted", || sandbox.apply(&manifest))
            .await
            .unwrap();
        let capacity = "/status/capacity/storage";
        let bound = has::<PersistentVolumeClaim>(&sandbox, "data", capacity, json!(size)).await;
        let volume = bound["spec"]["volumeName"].as_str().unwrap();
        has::<PersistentVolume>(&sandbox, volume, "/spec/capacity/storage", json!(size)).await;
    }
}

#[tokio::test]
async fn a_panic_in_the_rule_ends_a_wait_and_a_second_kubelet_is_refused() {
    let sandbox = Sandbox::new().await.unwrap();
    let kubelet = sandbox.kubelet(|_| panic!("no such pod")).await.unwrap();
    let second = sandbox.kubelet(PodFate::healthy).await;
    assert_says(&second.unwrap_err(), ErrorKind::Testkit, &["has one"]);
    sandbox.apply(&pod("a")).await.unwrap();
    let error = sandbox.wait_gone::<Pod>("a").await.unwrap_err();
    assert_says(&error, ErrorKind::Testkit, &["has stopped", "no such pod"]);
    assert!(kubelet.check().is_err());

    drop(kubelet);
    let _kubelet = sandbox.kubelet(PodFate::healthy).await.unwrap();
    in_phase(&sandbox, "a", "Running").await;
}

#[tokio::test]
async fn a_kubelet_outlasts_a_restart_of_the_api_server() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    let sandbox = Sandbox::on(&plane).await.unwrap();
    let (is_done, was_told) = (leak(AtomicBool::new(false)), leak(AtomicBool::new(false)));
    let rule = |_: &Pod| {
        if !is_done.load(SeqCst) {
            return PodFate::Ready;
        }
        was_told.store(true, SeqCst);
        PodFate::Succeeded
    };
    let kubelet = sandbox.kubelet(rule).await.unwrap();
    sandbox.apply(&pod("a")).await.unwrap();
    in_phase(&sandbox, "a", "Running").await;

    plane.kill_api_server().await.unwrap();
    is_done.store(true, SeqCst);
    kubelet.recheck();
    until("the rule to be asked", || was_told.load(SeqCst)).await;
    plane.resume().await.unwrap();
    in_phase(&sandbox, "a", "Succeeded").await;
}

#[tokio::test]
#[should_panic(expected = "has stopped")]
async fn a_failure_that_nobody_has_seen_fails_the_test() {
    let sandbox = Sandbox::new().await.unwrap();
    let was_asked = leak(AtomicBool::new(false));
    let rule = |_: &Pod| {
        was_asked.store(true, SeqCst);
        panic!("no such pod")
    };
    let _kubelet = sandbox.kubelet(rule).await.unwrap();
    sandbox.apply(&pod("a")).await.unwrap();
    until("the rule to be asked", || was_asked.load(SeqCst)).await;
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_deployments_rolling_update_waits_for_its_new_pods() {
    let sandbox = with_workloads().await;
    let is_broken = leak(AtomicBool::new(true));
    let rule = |pod: &Pod| {
        let is_new = json!(pod)["spec"]["containers"][0]["image"] == "nginx:2";
        if is_new && is_broken.load(SeqCst) {
            PodFate::Unready
        } else {
            PodFate::Ready
        }
    };
    let kubelet = sandbox.kubelet(rule).await.unwrap();
    let mut web = workload("Deployment", "web");
    web["spec"]["replicas"] = json!(3);
    sandbox.apply(&web).await.unwrap();
    has::<Deployment>(&sandbox, "web", "/status/availableReplicas", json!(3)).await;

    web["spec"]["template"]["spec"]["containers"][0]["image"] = json!("nginx:2");
    sandbox.apply(&web).await.unwrap();
    let stuck = has::<Deployment>(&sandbox, "web", "/status/replicas", json!(4)).await;
    assert_eq!(stuck["status"]["availableReplicas"], 3);

    is_broken.store(false, SeqCst);
    kubelet.recheck();
    has::<Deployment>(&sandbox, "web", "/status/updatedReplicas", json!(3)).await;
    has::<Deployment>(&sandbox, "web", "/status/replicas", json!(3)).await;
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_stateful_set_is_updated_and_keeps_its_claims() {
    let sandbox = with_workloads().await;
    let _kubelet = sandbox.kubelet(PodFate::healthy).await.unwrap();
    let mut set = workload("StatefulSet", "db");
    set["spec"]["replicas"] = json!(2);
    set["spec"]["volumeClaimTemplates"] = json!([claim("data", "1Gi")]);
    sandbox.apply(&set).await.unwrap();
    has::<StatefulSet>(&sandbox, "db", "/status/readyReplicas", json!(2)).await;
    let bound =
        || has::<PersistentVolumeClaim>(&sandbox, "data-db-0", "/status/phase", json!("Bound"));
    let before = bound().await;

    set["spec"]["template"]["spec"]["containers"][0]["image"] = json!("nginx:2");
    sandbox.apply(&set).await.unwrap();
    has::<Pod>(
        &sandbox,
        "db-0",
        "/status/containerStatuses/0/image",
        json!("nginx:2"),
    )
    .await;
    assert_eq!(bound().await, before);

    sandbox.delete::<StatefulSet>("db").await.unwrap();
    sandbox
        .delete::<PersistentVolumeClaim>("data-db-0")
        .await
        .unwrap();
    sandbox
        .wait_gone::<PersistentVolumeClaim>("data-db-0")
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn one_job_succeeds_and_one_fails_beside_a_daemon_set() {
    let sandbox = with_workloads().await;
    let rule = |pod: &Pod| match pod.labels().get("job-name") {
        Some(job) if job == "bad" => PodFate::Failed,
        _ => PodFate::healthy(pod),
    };
    let _kubelet = sandbox.kubelet(rule).await.unwrap();
    for (name, end) in [("good", "Complete"), ("bad", "Failed")] {
        let mut job = json!(batch_job(name, None));
        job["spec"]["backoffLimit"] = json!(0);
        sandbox.apply(&job).await.unwrap();
        until_true::<Job>(&sandbox, name, end).await;
    }
    sandbox
        .apply(&workload("DaemonSet", "agent"))
        .await
        .unwrap();
    has::<DaemonSet>(&sandbox, "agent", "/status/numberReady", json!(1)).await;
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_budget_refuses_an_eviction_until_the_other_pod_is_ready() {
    let sandbox = with_workloads().await;
    let fate = leak(Mutex::new(PodFate::Unready));
    let rule = |pod: &Pod| match pod.name_any().as_str() {
        "db-1" => *fate.lock(),
        _ => PodFate::Ready,
    };
    let kubelet = sandbox.kubelet(rule).await.unwrap();
    let mut set = workload("StatefulSet", "db");
    set["spec"]["replicas"] = json!(2);
    sandbox.apply(&set).await.unwrap();
    let budget = "{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: db},
        spec: {maxUnavailable: 1, selector: {matchLabels: {app: db}}}}";
    sandbox.apply_yaml(budget).await.unwrap();
    has::<PodDisruptionBudget>(&sandbox, "db", "/status/currentHealthy", json!(1)).await;
    let old = until_true::<Pod>(&sandbox, "db-0", "Ready").await;

    let pods = Api::<Pod>::default_namespaced(sandbox.admin());
    let refusal = pods.evict("db-0", &Default::default()).await.unwrap_err();
    assert!(
        refusal.to_string().contains("disruption budget"),
        "{refusal}"
    );

    *fate.lock() = PodFate::Ready;
    kubelet.recheck();
    has::<PodDisruptionBudget>(&sandbox, "db", "/status/disruptionsAllowed", json!(1)).await;
    pods.evict("db-0", &Default::default()).await.unwrap();
    let is_new = |pod: &Pod| json!(pod.uid()) != old["metadata"]["uid"];
    sandbox.wait_for("db-0", is_new).await.unwrap();
    until_true::<Pod>(&sandbox, "db-0", "Ready").await;
}
