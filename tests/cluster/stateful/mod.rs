//! What operators of stateful software need: replacements, rollouts and maintenance windows.

mod replacing;
mod rollouts;
pub(crate) mod store;
mod windows;

use k8s_openapi::api::apps::v1::StatefulSet;
use tokio::sync::OnceCell;

use crate::support::*;

type Flow = WorkflowLayer<Foo>;

/// Returns the control plane that these tests share, on which the workload controllers run.
async fn plane() -> &'static ControlPlane {
    static PLANE: OnceCell<ControlPlane> = OnceCell::const_new();
    let start = || async {
        let plane = store::stage::start_cluster().await.unwrap();
        World::on(&plane).await;
        plane
    };
    PLANE.get_or_init(start).await
}

/// A StatefulSet called `db` with three pods, whose image is the primary's value.
fn database(object: &Foo) -> Value {
    let mut set = workload("StatefulSet", "db");
    set["spec"]["replicas"] = json!(3);
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    set["spec"]["template"]["spec"]["containers"][0]["image"] = json!(object.spec.value);
    set
}

impl World {
    async fn uid<K: Object>(&self, name: &str) -> String {
        self.get::<K>(name).await.uid().unwrap()
    }

    /// The deletes and evictions that the API server has accepted and carried out, by name.
    fn removed(&self) -> Vec<String> {
        let requests = self.traffic().requests().into_iter();
        requests
            .filter(|request| request.verb == "delete" || request.resource == "pods/eviction")
            .filter(|request| request.code.is_some_and(|code| code < 300))
            .filter(|request| !request.query.contains("dryRun"))
            .map(|request| request.name)
            .collect()
    }
}
