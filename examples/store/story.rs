//! The chapters of one store's life. Each begins with what a person does, and then checks what the
//! operator has made of it.

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    batch::v1::Job,
    core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use lapstrake::{Object, testkit::eventually};
use serde_json::{Value, json};

use super::{
    objects::BACKUP,
    operator::{LEADER, Store},
    stage::{BAD_IMAGE, Stage},
};

const NAME: &str = "shop";
const FIRST_IMAGE: &str = "example.com/store:1";
const SECOND_IMAGE: &str = "example.com/store:2";
const DASHBOARD: &str = "shop-dashboard";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chapter {
    Create,
    BadUpgrade,
    Upgrade,
    Enlarge,
    LoseDashboard,
    BackUp,
    Delete,
}

pub(crate) const CHAPTERS: [Chapter; 7] = [
    Chapter::Create,
    Chapter::BadUpgrade,
    Chapter::Upgrade,
    Chapter::Enlarge,
    Chapter::LoseDashboard,
    Chapter::BackUp,
    Chapter::Delete,
];

impl Chapter {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Create => "Create a store with three members",
            Self::BadUpgrade => "Upgrade it to schema 2, with a typo in the image",
            Self::Upgrade => "Correct the image",
            Self::Enlarge => "Enlarge its volumes",
            Self::LoseDashboard => "Delete its dashboard by mistake",
            Self::BackUp => "Back it up every second, and keep two backups",
            Self::Delete => "Delete the store",
        }
    }

    /// Does what a person does at the start of the chapter.
    pub(crate) async fn begin(self, stage: &Stage) -> Result<()> {
        match self {
            Self::Create => {
                let spec =
                    json!({"image": FIRST_IMAGE, "replicas": 3, "storage": "1Gi", "schema": 1});
                let store = json!({"apiVersion": "example.com/v1", "kind": "Store",
                    "metadata": {"name": NAME}, "spec": spec});
                stage.sandbox.apply(&store).await?;
                Ok(())
            }
            Self::BadUpgrade => {
                // The members have elected the one that Kubernetes would restart first.
                let label = json!({"metadata": {"labels": {LEADER: "true"}}});
                patch::<Pod>(stage, "shop-2", label).await?;
                edit(stage, json!({"image": BAD_IMAGE, "schema": 2})).await
            }
            Self::Upgrade => edit(stage, json!({"image": SECOND_IMAGE})).await,
            Self::Enlarge => edit(stage, json!({"storage": "2Gi"})).await,
            Self::LoseDashboard => Ok(stage.sandbox.delete::<ConfigMap>(DASHBOARD).await?),
            Self::BackUp => {
                edit(
                    stage,
                    json!({"backupSchedule": "* * * * * *", "backupsKept": 2}),
                )
                .await
            }
            Self::Delete => Ok(stage.sandbox.delete::<Store>(NAME).await?),
        }
    }

    /// Waits for the chapter's outcome, checks it, and describes it.
    pub(crate) async fn check(self, stage: &Stage) -> Result<String> {
        let outcome = match self {
            Self::Create => created(stage).await?,
            Self::BadUpgrade => stopped(stage).await?,
            Self::Upgrade => upgraded(stage).await?,
            Self::Enlarge => enlarged(stage).await?,
            Self::LoseDashboard => {
                stage
                    .sandbox
                    .wait_for(DASHBOARD, |_: &ConfigMap| true)
                    .await?;
                "The monitoring bundle has put it back.".into()
            }
            Self::BackUp => backed_up(stage).await?,
            Self::Delete => deleted(stage).await?,
        };
        check_nothing_is_lost(stage).await?;
        Ok(outcome)
    }
}

async fn created(stage: &Stage) -> Result<String> {
    until_ready(stage).await?;
    let members = stage.members_started(FIRST_IMAGE);
    ensure!(members == ["shop-0", "shop-1", "shop-2"], "{members:?} ran");
    let migrations = stage.jobs_started("schema");
    ensure!(migrations == ["shop-schema-1"], "{migrations:?} ran");
    ensure!(monitors(stage).await? == 1, "there is no PodMonitor");
    Ok(format!(
        "{members:?} run, with a new password, and {migrations:?} has made the schema."
    ))
}

async fn stopped(stage: &Stage) -> Result<String> {
    // The pod is merely `Pending` until the kubelet has reported on its container.
    let last_word = "shop-1 is not running (ContainerCreating)";
    let message = until_condition(stage, "False", last_word).await?;
    until("the bad member to start", || {
        !stage.members_started(BAD_IMAGE).is_empty()
    })
    .await?;
    let broken = stage.members_started(BAD_IMAGE);
    ensure!(broken == ["shop-1"], "{broken:?} have the bad image");
    Ok(format!(
        "The rollout stops at the first member. Ready is False: {message}"
    ))
}

async fn upgraded(stage: &Stage) -> Result<String> {
    until_ready(stage).await?;
    let broken = stage.members_started(BAD_IMAGE);
    ensure!(broken == ["shop-1"], "{broken:?} have had the bad image");
    let order = stage.members_started(SECOND_IMAGE);
    ensure!(
        order == ["shop-1", "shop-0", "shop-2"],
        "the order was {order:?}"
    );
    stage.sandbox.wait_gone::<Job>("shop-schema-1").await?;
    Ok(format!(
        "The members are updated as {order:?}, the leader last, and then the schema."
    ))
}

async fn enlarged(stage: &Stage) -> Result<String> {
    until_ready(stage).await?;
    let set = stage.sandbox.wait_for(NAME, |_: &StatefulSet| true).await?;
    let template = &json!(set)["spec"]["volumeClaimTemplates"][0];
    let size = &template["spec"]["resources"]["requests"]["storage"];
    ensure!(size == "2Gi", "the claim template asks for {size}");

    for ordinal in 0..3 {
        let has_grown =
            |claim: &PersistentVolumeClaim| json!(claim)["status"]["capacity"]["storage"] == "2Gi";
        let claim = format!("data-shop-{ordinal}");
        stage.sandbox.wait_for(claim, has_grown).await?;
        let is_taken_back = |pod: &Pod| {
            let mut owners = pod.owner_references().iter();
            owners.any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
        };
        let pod = format!("shop-{ordinal}");
        stage.sandbox.wait_for(pod, is_taken_back).await?;
    }
    let started = stage.members_started(SECOND_IMAGE);
    ensure!(started.len() == 3, "members were restarted: {started:?}");
    Ok("The claims have grown, and a new StatefulSet has taken over the running pods.".into())
}

async fn backed_up(stage: &Stage) -> Result<String> {
    until("four backups", || stage.jobs_started("backup").len() >= 4).await?;
    edit(stage, json!({"backupSchedule": null})).await?;
    until_ready(stage).await?;

    let check = || async {
        let mut made = stage.jobs_started("backup");
        made.sort();
        let kept = stage.list::<Job>(BACKUP).await?;
        let kept: Vec<String> = kept.iter().map(ResourceExt::name_any).collect();
        ensure!(
            kept.len() == 2 && made.ends_with(&kept),
            "{kept:?} of {made:?}"
        );
        Ok((made, kept))
    };
    let (made, kept) = eventually("only the latest backups to be kept", check).await?;
    ensure!(
        made.is_sorted_by(|a, b| a < b),
        "a backup ran twice: {made:?}"
    );
    Ok(format!("Of {} backups, {kept:?} are kept.", made.len()))
}

async fn deleted(stage: &Stage) -> Result<String> {
    stage.sandbox.wait_gone::<Store>(NAME).await?;
    let check = || async {
        let left = [
            stage.list::<Pod>("").await?.len(),
            stage.list::<StatefulSet>("").await?.len(),
            stage.list::<Job>("").await?.len(),
            stage.list::<Service>("").await?.len(),
            stage.list::<PodDisruptionBudget>("").await?.len(),
            stage.list::<ConfigMap>("").await?.len(),
            monitors(stage).await?,
        ];
        ensure!(left == [0; 7], "{left:?} objects are left");
        Ok(())
    };
    eventually("the store's objects to be gone", check).await?;
    let migrations = stage.jobs_started("schema");
    ensure!(
        migrations == ["shop-schema-1", "shop-schema-2"],
        "{migrations:?} ran"
    );
    Ok("Only its password and its three claims are left. Each migration has run once.".into())
}

/// Checks that the password and the claims are those that the first chapter made.
async fn check_nothing_is_lost(stage: &Stage) -> Result<()> {
    let secrets = stage.list::<Secret>("").await?;
    let claims = stage.list::<PersistentVolumeClaim>("").await?;
    ensure!(
        (secrets.len(), claims.len()) == (1, 3),
        "the password or a claim is missing"
    );

    let mut first = stage.first_seen.lock();
    let password = secrets
        .iter()
        .map(|secret| (&secret.metadata, json!(secret.data)));
    let volumes = claims.iter().map(|claim| (&claim.metadata, Value::Null));
    for (metadata, contents) in password.chain(volumes) {
        let name = metadata.name.clone().unwrap_or_default();
        let now = json!([metadata.uid, metadata.deletion_timestamp, contents]);
        let then = first.entry(name.clone()).or_insert_with(|| now.clone());
        ensure!(*then == now, "{name} has been deleted or overwritten");
    }
    Ok(())
}

async fn monitors(stage: &Stage) -> Result<usize> {
    let kind = GroupVersionKind::gvk("monitoring.coreos.com", "v1", "PodMonitor");
    let resource = ApiResource::from_gvk(&kind);
    let api = Api::<DynamicObject>::default_namespaced_with(stage.sandbox.admin(), &resource);
    Ok(api.list(&Default::default()).await?.items.len())
}

async fn edit(stage: &Stage, spec: Value) -> Result<()> {
    patch::<Store>(stage, NAME, json!({"spec": spec})).await
}

async fn patch<K>(stage: &Stage, name: &str, patch: Value) -> Result<()>
where
    K: Object<Scope = k8s_openapi::NamespaceResourceScope>,
{
    let api = Api::<K>::default_namespaced(stage.sandbox.admin());
    let patch = Patch::Merge(patch);
    api.patch(name, &PatchParams::default(), &patch).await?;
    Ok(())
}

async fn until_ready(stage: &Stage) -> Result<String> {
    until_condition(stage, "True", "").await
}

/// Waits until the Store's `Ready` condition is about its current spec, and has `status` and a
/// message with `text`. Returns that message.
async fn until_condition(stage: &Stage, status: &str, text: &str) -> Result<String> {
    let message = |store: &Store| {
        let mut conditions = store.status.as_ref()?.conditions.iter();
        let ready = conditions.find(|condition| condition.type_ == "Ready")?;
        let is_current = ready.observed_generation == store.metadata.generation;
        let matches = is_current && ready.status == status && ready.message.contains(text);
        matches.then(|| ready.message.clone())
    };
    let store = stage
        .sandbox
        .wait_for(NAME, |store| message(store).is_some());
    Ok(message(&store.await?).unwrap_or_default())
}

async fn until(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    let check = || async { holds().then_some(()).ok_or("not yet") };
    Ok(eventually(what, check).await?)
}
