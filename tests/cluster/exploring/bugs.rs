//! Small operators with one bug each, and their mended twins. The bugs are of the classes that the
//! studies Sieve and Acto found in real operators. Each handler has its bug unless it `is_mended`.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::*;

#[tokio::test]
async fn the_first_of_two_writes_is_taken_as_proof_of_the_second() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let is_set_up = cx.get::<ConfigMap>("authority").await?.is_some();
        cx.apply_owned(config_map("authority", "root")).await?;
        if !is_set_up || is_mended {
            cx.apply_owned(config_map("certificate", &object.name_any()))
                .await?;
        }
        Ok(Action::Done)
    }
    let build = |is_mended| {
        move |client| operator(client, move |object, cx| reconcile(object, cx, is_mended))
    };
    let words = [
        "configmaps/certificate is missing",
        "Fault: a crash just after `apply configmaps/authority` in step 1",
    ];
    twins(
        async |is_mended| explorer(build(is_mended), created()).await,
        &words,
    )
    .await;
}

#[tokio::test]
async fn only_the_status_remembers_a_generated_name() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let existing = match object.status().value {
            _ if is_mended => cx.list::<ConfigMap>().owned().await?.pop(),
            Some(name) => cx.get::<ConfigMap>(name).await?,
            None => None,
        };
        let name = match existing {
            Some(existing) => existing.name_any(),
            None if is_mended => cx
                .apply_owned(config_map("a-member", ""))
                .await?
                .object()?
                .name_any(),
            None => {
                let member: ConfigMap = typed(json!({"metadata": {"generateName": "a-member-"}}));
                cx.create(member).owned().await?.object()?.name_any()
            }
        };
        show(&object, &cx, name).await
    }
    let build = |is_mended| {
        move |client| operator(client, move |object, cx| reconcile(object, cx, is_mended))
    };
    let words = ["creates configmaps/a-member-* twice, and once in a clean run"];
    twins(
        async |is_mended| explorer(build(is_mended), created()).await,
        &words,
    )
    .await;
}

#[tokio::test]
async fn a_count_of_children_is_read_from_a_cache_that_lags() {
    async fn reconcile(_: Arc<Foo>, cx: Context) -> Result<Action> {
        let workers = cx.list::<ConfigMap>().await?;
        if workers.is_empty() {
            let worker: ConfigMap = typed(json!({"metadata": {"generateName": "worker-"}}));
            cx.create(worker).owned().await?;
        }
        for worker in workers {
            cx.merge_patch(&worker, json!({})).adopt().await?;
        }
        Ok(Action::Done)
    }
    let build = |is_mended: bool| {
        move |client| {
            let stack =
                ServiceBuilder::new().option_layer(is_mended.then(ReadAfterWriteLayer::new));
            let controller = controller(client).owns::<ConfigMap>();
            Ok(controller
                .build(stack.layer(RetryLayer::new()), reconcile)?
                .into_operator())
        }
    };
    let words = ["a watch that lags", "the layer for read-after-write"];
    twins(
        async |is_mended| explorer(build(is_mended), created()).await,
        &words,
    )
    .await;
}

#[tokio::test]
async fn a_cleanup_deletes_a_claim_by_its_name() {
    let build = |is_mended: bool| {
        let claim = || -> PersistentVolumeClaim {
            let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
            typed(json!({"metadata": {"name": "data"}, "spec": spec}))
        };
        let reconcile = move |_, cx: Context| async move {
            cx.apply_owned(claim()).await?;
            Result::<_>::Ok(Action::Done)
        };
        let cleanup = move |_, cx: Context| async move {
            let delete = cx.delete(&claim());
            if is_mended {
                delete.owned().await?
            } else {
                delete.await?
            };
            Result::<_>::Ok(Action::Done)
        };
        move |client| {
            let stack = filtered()
                .layer(RetryLayer::new())
                .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup));
            let controller = controller(client).owns::<PersistentVolumeClaim>();
            Ok(controller.build(stack, reconcile)?.into_operator())
        }
    };
    let words = [
        "deletes persistentvolumeclaims/data, which is still wanted",
        "a restart sees the old ones",
    ];
    twins(
        async |is_mended| explorer(build(is_mended), created()).await,
        &words,
    )
    .await;
}

#[tokio::test]
async fn scaling_down_removes_only_the_member_that_has_just_gone() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let count = object.spec.count.unwrap_or(0);
        let mut wanted = Vec::new();
        for index in 0..count {
            wanted.push(format!("member-{index}"));
            cx.apply_owned(config_map(&format!("member-{index}"), ""))
                .await?;
        }
        for member in cx.list::<ConfigMap>().owned().await? {
            let is_last = member.name_any() == format!("member-{count}");
            if is_last || (is_mended && !wanted.contains(&member.name_any())) {
                cx.delete(&member).await?;
            }
        }
        Ok(Action::Done)
    }
    let build = |is_mended| {
        move |client| operator(client, move |object, cx| reconcile(object, cx, is_mended))
    };
    let scenario = || {
        created()
            .patch::<Foo>("a", spec(json!({"count": 1})))
            .patch::<Foo>("a", spec(json!({"count": 0})))
    };
    let words = [
        "the operator is down during steps 2 to 3",
        "configmaps/member-1 exists",
    ];
    twins(
        async |is_mended| explorer(build(is_mended), scenario()).await,
        &words,
    )
    .await;
}

#[tokio::test]
async fn a_password_is_made_whenever_the_status_does_not_mention_one() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let is_missing = cx.get::<Secret>("password").await?.is_none();
        if is_missing || (object.status().value.is_none() && !is_mended) {
            cx.apply_owned(secret("password", &random_password()))
                .await?;
        } else {
            cx.merge_patch(&secret("password", ""), json!({}))
                .owned()
                .await?;
        }
        show(&object, &cx, "password").await
    }
    let build = |is_mended| {
        move |client| operator(client, move |object, cx| reconcile(object, cx, is_mended))
    };
    let words = ["replaces the random value of secrets/password data.password"];
    twins(
        async |is_mended| explorer(build(is_mended), created()).await,
        &words,
    )
    .await;
}

#[tokio::test]
async fn a_bad_spec_is_never_corrected_because_its_rollout_is_awaited() {
    async fn reconcile(object: Arc<Foo>, cx: Context, is_mended: bool) -> Result<Action> {
        let is_rolling = cx.get::<Deployment>("web").await?.is_some_and(|web| {
            web.status.as_ref().unwrap().observed_generation != web.metadata.generation
        });
        if !is_rolling || is_mended {
            let mut web = workload("Deployment", "web");
            web["spec"]["template"]["spec"]["containers"][0]["image"] = json!(object.spec.value);
            cx.apply_owned(typed::<Deployment>(web)).await?;
        }
        Ok(Action::Done)
    }
    let build = |is_mended| {
        move |client| {
            let controller = controller(client).owns::<Deployment>();
            let handler = move |object, cx| reconcile(object, cx, is_mended);
            Ok(controller.build(filtered(), handler)?.into_operator())
        }
    };
    let scenario = || {
        created()
            .patch::<Foo>("a", spec(json!({"value": "typo"})))
            .which_is_a_mistake()
            .patch::<Foo>("a", spec(json!({"value": "second"})))
    };
    let explorer = async |is_mended| {
        let explorer = explorer(build(is_mended), scenario()).await;
        explorer.ready_if(|workload| !workload.to_string().contains("typo"))
    };
    twins(
        explorer,
        &["image is \"second\", and \"typo\" in a clean run"],
    )
    .await;
}

#[tokio::test]
async fn a_failed_cleanup_is_ignored_and_a_bucket_outside_the_cluster_leaks() {
    let buckets = leak(Mutex::new(BTreeMap::<String, String>::new()));
    let build = move |is_mended: bool| {
        let reconcile = move |object: Arc<Foo>, _| async move {
            buckets
                .lock()
                .insert(object.namespace().unwrap(), object.spec.value.clone());
            Result::<_>::Ok(Action::Done)
        };
        let cleanup = move |object: Arc<Foo>, cx: Context| async move {
            match show(&object, &cx, "deleting").await {
                Ok(_) => _ = buckets.lock().remove(&object.namespace().unwrap()),
                Err(error)
                    if is_mended
                        && cx
                            .get::<Foo>("a")
                            .from_server()
                            .await?
                            .is_some_and(|live| live.uid() == object.uid()) =>
                {
                    return Err(error);
                }
                Err(_) => {}
            }
            Ok(Action::Done)
        };
        move |client| {
            let stack = filtered()
                .layer(RetryLayer::new())
                .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup));
            Ok(controller(client).build(stack, reconcile)?.into_operator())
        }
    };
    let explorer = async |is_mended| {
        let read =
            move |namespace| async move { Ok(json!({"bucket": buckets.lock().get(&namespace)})) };
        explorer(build(is_mended), created()).await.outside(read)
    };
    twins(
        explorer,
        &[
            "state outside the cluster is left",
            "outside bucket is \"first\"",
        ],
    )
    .await;
}
