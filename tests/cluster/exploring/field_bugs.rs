//! Operators with bugs of the kinds that Sieve and Acto have reported in well-known operators.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim as Claim, Pod},
};
use kube::api::{Api, Patch, PatchParams, PropagationPolicy};
use lapstrake::layers::workflow::ready::completed;

use super::*;

const EXPANDABLE: &str = "{apiVersion: storage.k8s.io/v1, kind: StorageClass, \
    metadata: {name: expandable}, provisioner: example.com/disks, allowVolumeExpansion: true}";

/// Returns the step that creates the primary `a`.
fn created_with(spec: Value) -> Scenario {
    let primary = json!({"apiVersion": "test.example.com/v1", "kind": "Foo",
        "metadata": {"name": "a"}, "spec": spec});
    Scenario::new().apply(primary.to_string())
}

/// Returns a StatefulSet whose members each have a claim of `size`.
fn members(name: &str, replicas: u32, size: &str) -> StatefulSet {
    let mut set = workload("StatefulSet", name);
    set["spec"]["replicas"] = json!(replicas);
    set["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Delete"});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": {
        "storageClassName": "expandable", "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": size}},
    }}]);
    typed(set)
}

fn gibibytes(claim: &Value) -> u32 {
    let size = claim["spec"]["resources"]["requests"]["storage"].as_str();
    size.unwrap().trim_end_matches("Gi").parse().unwrap()
}

async fn claims_of(name: &str, cx: &Context) -> Result<Vec<Arc<Claim>>> {
    let selector = format!("app={name}");
    Ok(cx.list::<Claim>().labels(&selector).await?)
}

/// Builds an operator that watches StatefulSets and claims.
fn database<F>(
    client: Client,
    reconcile: impl Fn(Arc<Foo>, Context) -> F + Send + Sync + 'static,
) -> Result<Operator>
where
    F: Future<Output = Result<Action>> + Send + 'static,
{
    let controller = controller(client).owns::<StatefulSet>().owns::<Claim>();
    let handler = move |object, cx| -> PassFuture { Box::pin(reconcile(object, cx)) };
    let stack = filtered().layer(RetryLayer::new());
    Ok(controller.build(stack, handler)?.into_operator())
}

/// After rabbitmq/cluster-operator#782. The StatefulSet's template is the only sign that the claims
/// are too small, and it is deleted before they are expanded.
#[tokio::test]
async fn claims_are_expanded_after_their_stateful_set_is_deleted() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let name = object.name_any();
        let wanted = object.spec.count.unwrap_or(1);
        let size = format!("{wanted}Gi");
        let expand = async || {
            for claim in claims_of(&name, &cx).await? {
                if gibibytes(&json!(claim)) < wanted {
                    let larger = json!({"resources": {"requests": {"storage": size}}});
                    cx.merge_patch(&claim, spec(larger)).await?;
                }
            }
            Result::<_>::Ok(())
        };
        if is_mended {
            expand().await?;
        }
        if let Some(set) = cx.get::<StatefulSet>(&name).await? {
            let current = gibibytes(&json!(set)["spec"]["volumeClaimTemplates"][0]);
            if set.metadata.deletion_timestamp.is_some() || current > wanted {
                return Ok(Action::Done);
            }
            if current < wanted {
                cx.delete(&set)
                    .propagation(PropagationPolicy::Orphan)
                    .await?;
                expand().await?;
                return Ok(Action::Requeue(50 * MS));
            }
        }
        cx.apply_owned(members(&name, 1, &size)).await?;
        Ok(Action::Done)
    }
    let explorer = async |is_mended| {
        let scenario =
            created_with(json!({"count": 10})).patch::<Foo>("a", spec(json!({"count": 15})));
        let build = move |client| database(client, move |o, cx| reconcile(o, cx, is_mended));
        explorer(build, scenario).await.given(EXPANDABLE)
    };
    let words = [
        "a crash just after `delete statefulsets/a`",
        r#"storage is "10Gi", and "15Gi""#,
    ];
    twins(explorer, &words).await;
}

/// After pravega/zookeeper-operator#314. An old spec from a stale cache looks like a scale-down.
#[tokio::test]
async fn a_stale_count_of_members_deletes_a_claim_that_is_in_use() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let name = object.name_any();
        if is_mended {
            let live = cx.get::<Foo>(&name).from_server().await?;
            let version = |object: &Foo| (object.uid(), object.metadata.generation);
            if live.is_none_or(|live| version(&live) != version(&object)) {
                return Ok(Action::Done);
            }
        }
        let replicas = object.spec.count.unwrap_or(1);
        cx.apply_owned(members(&name, replicas, "1Gi")).await?;
        for claim in claims_of(&name, &cx).await? {
            let ordinal = claim.name_any().rsplit('-').next().unwrap().parse::<u32>();
            if ordinal.unwrap() >= replicas && claim.metadata.deletion_timestamp.is_none() {
                cx.delete(&claim).await?;
            }
        }
        Ok(Action::Done)
    }
    let explorer = async |is_mended| {
        let scenario = created()
            .patch::<Foo>("a", spec(json!({"count": 1})))
            .patch::<Foo>("a", spec(json!({"count": 2})));
        let build = move |client| database(client, move |o, cx| reconcile(o, cx, is_mended));
        explorer(build, scenario).await.given(EXPANDABLE)
    };
    let words = [
        "deletes persistentvolumeclaims/data-a-1",
        "a restart on a cache from before step 3",
    ];
    twins(explorer, &words).await;
}

/// After k8ssandra/cass-operator#330. The operator writes through a plain `kube::Api`.
#[tokio::test]
async fn labels_are_merged_into_a_service_and_so_never_removed() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let name = object.name_any();
        let pairs = object.spec.value.split(',');
        let labels = BTreeMap::from_iter(pairs.filter_map(|pair| pair.split_once('=')));
        let owner = kube::Resource::controller_owner_ref(&*object, &());
        let service: Service = typed(json!({
            "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
            "spec": {"selector": {"app": name}, "ports": [{"port": 9042}]},
        }));
        let api = Api::<Service>::default_namespaced(cx.client().clone());
        if is_mended {
            let params = PatchParams::apply("twin").force();
            api.patch(&name, &params, &Patch::Apply(service)).await?;
        } else if let Some(mut live) = api.get_opt(&name).await? {
            live.labels_mut().extend(service.labels().clone());
            live.metadata.owner_references = service.metadata.owner_references;
            api.replace(&name, &Default::default(), &live).await?;
        } else {
            api.create(&Default::default(), &service).await?;
        }
        Ok(Action::Done)
    }
    let explorer = async |is_mended| {
        let scenario = created_with(json!({"value": "team=red,tier=gold"}))
            .patch::<Foo>("a", spec(json!({"value": "team=blue"})));
        let build = move |client| {
            let stack = filtered().layer(RetryLayer::new());
            let controller = controller(client).owns::<Service>();
            let built = controller.build(stack, move |o, cx| reconcile(o, cx, is_mended))?;
            Ok(built.into_operator())
        };
        explorer(build, scenario).await
    };
    let words = ["services/a metadata.labels.tier", "never removes"];
    twins(explorer, &words).await;
}

/// After konpyutaika/nifikop#49. A pod reads its configuration only when it starts, and the need to
/// restart it is known only to the reconcile that changes the ConfigMap.
#[tokio::test]
async fn a_pod_is_restarted_only_by_the_reconcile_that_changes_its_configuration() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let (name, value) = (object.name_any(), &object.spec.value);
        let before = cx.get::<ConfigMap>(&name).await?;
        cx.apply_owned(config_map(&name, value)).await?;
        let mut pod: Pod = typed(json!({"metadata": {"name": name}, "spec": {
            "containers": [{"name": "main", "image": "nifi",
                "envFrom": [{"configMapRef": {"name": name}}]}],
        }}));
        if is_mended {
            pod.annotations_mut().insert("config".into(), value.clone());
        }
        let Some(running) = cx.get::<Pod>(&name).await? else {
            cx.create(pod).owned().await?;
            return Ok(Action::Done);
        };
        let is_outdated = match is_mended {
            true => running.annotations().get("config") != Some(value),
            false => before.is_some_and(|before| value_of(&before) != value),
        };
        if is_outdated {
            cx.delete(&running).await?;
            return Ok(Action::Requeue(50 * MS));
        }
        Ok(Action::Done)
    }
    let explorer = async |is_mended| {
        let scenario = created().patch::<Foo>("a", spec(json!({"value": "second"})));
        let build = move |client| {
            let stack = filtered().layer(RetryLayer::new());
            let controller = controller(client).owns::<ConfigMap>().owns::<Pod>();
            let built = controller.build(stack, move |o, cx| reconcile(o, cx, is_mended))?;
            Ok(built.into_operator())
        };
        explorer(build, scenario).await
    };
    let words = [
        "pods/a is not replaced in step 2",
        "a crash just after `apply configmaps/a`",
    ];
    twins(explorer, &words).await;
}

/// The operator saves calls to a DNS provider by remembering what it has sent for each name. That
/// memory outlives the primary, so a new primary with the same name gets no record.
#[tokio::test]
async fn what_has_been_sent_is_remembered_by_name() {
    type Records = Mutex<HashMap<String, String>>;
    fn host(object: &Foo) -> String {
        format!("{}.{}", object.name_any(), object.namespace().unwrap())
    }
    fn build(client: Client, zone: &'static Records, is_mended: bool) -> Result<Operator> {
        let sent = Records::default();
        let publish = move |object: Arc<Foo>, _| {
            let key = match is_mended {
                true => object.uid().unwrap(),
                false => host(&object),
            };
            let target = &object.spec.value;
            if sent.lock().insert(key, target.clone()).as_ref() != Some(target) {
                zone.lock().insert(host(&object), target.clone());
            }
            async { Result::<_>::Ok(Action::Done) }
        };
        let withdraw = move |object: Arc<Foo>, _| {
            zone.lock().remove(&host(&object));
            async { Result::<_>::Ok(Action::Done) }
        };
        let stack = filtered()
            .layer(RetryLayer::new())
            .layer(FinalizerLayer::new(FINALIZER).cleanup(withdraw));
        Ok(controller(client).build(stack, publish)?.into_operator())
    }
    let explorer = async |is_mended| {
        let zone = leak(Records::default());
        let record = move |namespace| async move {
            Ok(json!({"record": zone.lock().get(&format!("a.{namespace}"))}))
        };
        let scenario = created().patch::<Foo>("a", spec(json!({"value": "second"})));
        let build = move |client| build(client, zone, is_mended);
        explorer(build, scenario).await.outside(record)
    };
    let words = ["outside record is missing", "by the primary's name"];
    twins(explorer, &words).await;
}

/// One of Acto's recovery failures, in a workflow. The Job that prepares the database is made once,
/// so one that got a mistyped image blocks the server even after the spec is corrected.
#[tokio::test]
async fn a_job_with_a_mistyped_image_is_never_replaced() {
    fn build(client: Client, is_mended: bool) -> Result<Operator> {
        let job = move |object: &Foo, ()| -> Job {
            let version = &object.spec.value;
            let name = match is_mended {
                true => format!("prepare-{version}"),
                false => "prepare".into(),
            };
            let mut job = json!(batch_job(&name, None));
            job["spec"]["template"]["spec"]["containers"][0]["image"] =
                json!(format!("db:{version}"));
            typed(job)
        };
        let server = |_: &Foo, _| -> Deployment { typed(workload("Deployment", "server")) };
        let mut flow = WorkflowLayer::<Foo>::new();
        let prepared = flow.create_once("prepare", (), job);
        let prepared = prepared.ready_when(completed).node();
        flow.apply("server", prepared, server);
        let built = controller(client).build(full_stack().layer(flow), no_handler)?;
        Ok(built.into_operator())
    }
    let explorer = async |is_mended| {
        let scenario = created_with(json!({"value": "typo"}))
            .which_is_a_mistake()
            .patch::<Foo>("a", spec(json!({"value": "v1"})));
        let explorer = explorer(move |client| build(client, is_mended), scenario).await;
        explorer.ready_if(|workload| !workload.to_string().contains("db:typo"))
    };
    let words = [
        "Failure 1: deployments/server",
        "twin@1-2:merge",
        "bad spec",
    ];
    twins(explorer, &words).await;
}

#[tokio::test]
async fn a_password_that_is_copied_out_of_a_secret_stays_out_of_the_report() {
    // The bug is that the URL is never updated.
    async fn reconcile(object: Arc<Foo>, cx: Context) -> Result<Action> {
        let login = cx.get::<Secret>("login").await?.ok_or("no login")?;
        let password = str::from_utf8(&login.data.as_ref().unwrap()["password"].0)?;
        let url = format!("db://app:{password}@{}", object.spec.value);
        if cx.get::<ConfigMap>("url").await?.is_none() {
            cx.apply_owned(config_map("url", &url)).await?;
        }
        Ok(Action::Done)
    }
    let scenario = Scenario::new()
        .apply(json!(secret("login", "open-sesame")).to_string())
        .apply(
            "{apiVersion: test.example.com/v1, kind: Foo, metadata: {name: a}, spec: {value: one}}",
        )
        .patch::<Foo>("a", spec(json!({"value": "two"})));
    let explorer = explorer(|client| operator(client, reconcile), scenario).await;
    let report = explorer.replay("twin@2-3:merge").report().await.unwrap();
    let text = report.to_string();
    assert!(text.contains("db://app:<hidden>@two"), "{text}");
    assert!(!text.contains("sesame"), "{text}");
}
