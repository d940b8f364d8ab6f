//! Waiting for the pods that Kubernetes does not update by itself.

use k8s_openapi::api::apps::v1::{DaemonSet, StatefulSet};
use lapstrake::layers::workflow::{
    Readiness,
    ready::{fully_rolled_out, rolled_out},
};

use crate::support::*;

#[tokio::test]
async fn a_stateful_set_waits_for_the_pods_that_its_strategy_leaves_alone() {
    for (strategy, updated) in [
        (json!({"type": "OnDelete"}), 0),
        (json!({"rollingUpdate": {"partition": 2}}), 1),
    ] {
        let world = World::new().await;
        let mut set = workload("StatefulSet", "db");
        set["spec"]["replicas"] = json!(3);
        set["spec"]["updateStrategy"] = strategy;
        let mut flow = WorkflowLayer::<Foo>::new();
        flow.apply("db", (), move |_, ()| typed::<StatefulSet>(set.clone()))
            .ready_when(fully_rolled_out);
        world.flow(flow);
        world.create("a").await;
        world.get::<StatefulSet>("db").await;

        let status = json!({"status": {
            "observedGeneration": 1, "replicas": 3, "readyReplicas": 3, "availableReplicas": 3,
            "updatedReplicas": updated,
        }});
        let sets = kube::Api::<StatefulSet>::default_namespaced(world.admin());
        let patch = kube::api::Patch::Merge(status);
        let stored = sets.patch_status("db", &Default::default(), &patch).await;
        assert_eq!(rolled_out(&(), &stored.unwrap()), Readiness::Ready);
        world
            .says("a", &format!("{updated} of 3 pods are updated"))
            .await;
        world.mark_ready::<StatefulSet>("db").await.unwrap();
        world.ready("a").await;
        world.stop_all();
    }
}

#[test]
fn a_daemon_set_waits_for_its_old_pods_to_be_deleted() {
    let with_updated = |updated: i32| {
        let mut set = workload("DaemonSet", "agent");
        set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        set["status"] = json!({
            "desiredNumberScheduled": 2, "numberAvailable": 2, "updatedNumberScheduled": updated,
        });
        typed::<DaemonSet>(set)
    };
    let waiting = Readiness::Waiting("1 of 2 pods are updated".into());
    assert_eq!(rolled_out(&(), &with_updated(1)), Readiness::Ready);
    assert_eq!(fully_rolled_out(&(), &with_updated(1)), waiting);
    assert_eq!(fully_rolled_out(&(), &with_updated(2)), Readiness::Ready);
}
