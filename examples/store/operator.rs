//! The operator of a replicated store: what it keeps, in which order, and when it may disturb it.

use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{Client, CustomResource, CustomResourceExt};
use lapstrake::{
    Error, Right,
    layers::{
        schedule::{Cron, Run, Window},
        workflow::{Readiness, Rollout, ready},
    },
    prelude::*,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objects;

/// The label that the store's own software puts on the pod that leads its replicas.
pub(crate) const LEADER: &str = "example.com/leader";

const MONITORING: &str = include_str!("monitoring.yaml");

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Store", namespaced)]
#[kube(status = "StoreStatus")]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoreSpec {
    pub(crate) image: String,
    #[schemars(range(min = 1, max = 9))]
    pub(crate) replicas: i32,
    /// The size of each member's volume, such as `10Gi`. It can only grow.
    pub(crate) storage: String,
    /// The version of the schema. The data is migrated once for each version.
    pub(crate) schema: u32,
    /// A cron expression for when backups are made. There are none without it.
    backup_schedule: Option<String>,
    /// How many of the latest backups are kept. The default is 7.
    backups_kept: Option<u16>,
    /// A cron expression for the start of the two hours in which members may be restarted. Without
    /// it, they may be restarted at any time.
    maintenance: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StoreStatus {
    pub(crate) observed_generation: Option<i64>,
    pub(crate) conditions: Vec<Condition>,
}

pub(crate) fn build(client: Client) -> Result<Operator, Error> {
    let schedules = ScheduleLayer::<Store>::new()
        .task("backup", backup_schedule, back_up)
        .window("maintenance", maintenance_window);
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(EventsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .layer(StatusLayer::new().kstatus_conditions())
        .layer(FinalizerLayer::new("example.com/store"))
        .layer(schedules)
        .layer(workflow());
    let controller = Controller::<Store>::new("store", client)
        .strict()
        .owns::<Job>()
        .uses(Right::of::<Job>(&["create", "delete"]))
        .build(stack, no_handler)?;
    Ok(controller.into_operator().crd(Store::crd()))
}

fn workflow() -> WorkflowLayer<Store> {
    let mut flow = WorkflowLayer::<Store>::new();

    // The password and the data outlive the Store, and a new Store of the same name gets them back.
    let password = flow
        .create_once("password", (), |store, ()| objects::password(store))
        .retain()
        .node();
    let claims = flow
        .apply("claims", (), |store, ()| objects::claims(store))
        .retain()
        .node();
    let service = flow
        .apply("service", (), |store, ()| objects::service(store))
        .node();
    let budget = flow
        .apply("budget", (), |store, ()| objects::budget(store))
        .only_if(|store| store.spec.replicas > 1)
        .node();

    // A StatefulSet's claim template is immutable, so a larger volume needs a new StatefulSet.
    let before_members = (password, claims, service, budget.optional());
    let members = flow
        .apply("members", before_members, |store, _| {
            objects::members(store)
        })
        .replace_if_immutable()
        .node();
    let upgraded = flow
        .rollout("upgrade", members, |_, members| {
            Rollout::of(members).order_by(|pod| pod.labels().contains_key(LEADER))
        })
        .during("maintenance")
        .node();
    flow.run_once("migrate", upgraded, |store, _| objects::migration(store))
        .keyed_by(|store| store.spec.schema);

    flow.bundle("monitoring", (), |store, ()| {
        MONITORING.replace("STORE", &store.name_any())
    })
    .sample(MONITORING.replace("STORE", "sample"))
    .if_installed();
    flow.try_step("retention", (), |store, (), cx| {
        delete_old_backups(store, cx)
    });
    flow
}

fn backup_schedule(store: &Store) -> Option<Cron> {
    store.spec.backup_schedule.as_ref().map(Cron::new)
}

fn maintenance_window(store: &Store) -> Option<Window> {
    let opens = Cron::new(store.spec.maintenance.as_ref()?);
    Some(Window::new(opens, Duration::from_secs(2 * 3600)))
}

/// Starts one backup. The Job is named after the run, so a repeat after a crash makes no second one.
async fn back_up(store: Arc<Store>, run: Run, cx: Context) -> Result<()> {
    match cx.create(objects::backup(&store, run.id())?).owned().await {
        Err(error) if error.kind() != lapstrake::ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}

/// Deletes the backups that are older than the latest complete ones. A backup that fails never
/// counts towards those, so it cannot push out a good one.
async fn delete_old_backups(store: Arc<Store>, cx: Context) -> Result<(), Error> {
    let mut backups = cx.list::<Job>().owned().labels(objects::BACKUP).await?;
    // The ids of runs sort by time.
    backups.sort_by_key(|backup| backup.name_any());
    let mut wanted = store.spec.backups_kept.unwrap_or(7).max(1);
    for backup in backups.iter().rev() {
        let result = ready::completed(&store, backup);
        if wanted > 0 && result == Readiness::Ready {
            wanted -= 1;
        } else if wanted == 0 && !matches!(result, Readiness::Waiting(_)) {
            cx.delete(backup).owned().await?;
        }
    }
    Ok(())
}
