//! The part of the chaos test that copies, restores and strips objects, as backup tools and people do.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, api::Patch};

use super::chaos::NAMES;
use crate::support::*;

/// The second namespace that the replicas serve, which gets copies of primaries and their state.
pub(super) const CLONES: &str = "clones";
/// The end of the name of a copy that no node asks for.
pub(super) const COPY_SUFFIX: &str = "-copy";
/// An annotation that tells the checker which objects the copier made. The operator ignores it.
pub(super) const COPY_MARK: &str = "test.example.com/copy";
pub(super) const STATE_OF_UID: &str = "lapstrake.dev/state-of-uid";
/// The only primary that is lost and restored. It is not served again until the storm is over.
const RESTORED: &str = "e";

pub(super) struct Copier {
    world: &'static World,
    rng: fastrand::Rng,
    /// The uids of the primaries that were removed without their cleanup.
    pub(super) lost: HashSet<String>,
    /// The uids of the primaries that were confirmed as restores.
    pub(super) confirmed: HashSet<String>,
    pub(super) copies: usize,
}

impl Copier {
    pub(super) async fn new(world: &'static World, rng: fastrand::Rng) -> Self {
        let mut clones = Namespace::default();
        clones.metadata.name = Some(CLONES.into());
        let namespaces = Api::all(world.admin());
        namespaces
            .create(&Default::default(), &clones)
            .await
            .unwrap();
        Self {
            world,
            rng,
            lost: HashSet::new(),
            confirmed: HashSet::new(),
            copies: 0,
        }
    }

    fn primaries(&self, namespace: &str) -> Api<Foo> {
        Api::namespaced(self.world.admin(), namespace)
    }

    fn config_maps(&self, namespace: &str) -> Api<ConfigMap> {
        Api::namespaced(self.world.admin(), namespace)
    }

    /// Does one thing at random. It may fail, or be cut short, after any request.
    pub(super) async fn act(&mut self) -> Result<()> {
        let name = NAMES[self.rng.usize(..NAMES.len())];
        match self.rng.u8(..12) {
            0..3 => {
                let suffix = ["root", "link", "0"][self.rng.usize(..3)];
                let children = self.config_maps(self.world.namespace());
                let child = children.get(&format!("{name}-{suffix}")).await?;
                self.copy_aside(child).await
            }
            3 => self.copy_aside(self.record_of(name).await?).await,
            4..7 => self.clone_primary(name).await,
            7 => self.restore_child(&format!("{name}-root")).await,
            // Each object keeps one proof, since a replica that has none rightly leaves it alone.
            8 => self.strip(&format!("{name}-root"), "ownerReferences").await,
            9 => self.strip(&format!("{name}-link"), "annotations").await,
            _ => self.restore_primary().await,
        }
    }

    /// Does what a person must do before all can come to rest: deletes the clones, and confirms the
    /// restored primary. Fails until the clones are gone.
    pub(super) async fn tidy_up(&mut self) -> Result<()> {
        let primaries = self.primaries(self.world.namespace());
        if let Some(primary) = primaries.get_opt(RESTORED).await?
            && let Ok(record) = self.record_of(RESTORED).await
            && record.annotations().get(STATE_OF_UID) != primary.metadata.uid.as_ref()
        {
            let uid = primary.uid().unwrap();
            let patch = json!({"metadata": {"annotations": {"lapstrake.dev/adopt": uid}}});
            self.confirmed.insert(uid);
            primaries
                .patch(RESTORED, &Default::default(), &Patch::Merge(patch))
                .await?;
        }
        let clones = self.primaries(CLONES);
        let remaining = clones.list(&Default::default()).await?.items;
        for clone in &remaining {
            clones
                .delete(&clone.name_any(), &Default::default())
                .await?;
        }
        match remaining.first() {
            Some(clone) => Err(format!("a clone's deletion does not end: {}", json!(clone)).into()),
            None => Ok(()),
        }
    }

    /// Returns the state object of a primary's external resource.
    async fn record_of(&self, primary: &str) -> Result<ConfigMap> {
        let all = self
            .config_maps(self.world.namespace())
            .list(&Default::default())
            .await?;
        let is_record = |name: String| {
            name.starts_with(&format!("{primary}-state-")) && !name.ends_with(COPY_SUFFIX)
        };
        let record = all.into_iter().find(|object| is_record(object.name_any()));
        Ok(record.ok_or("it has no state object")?)
    }

    /// Puts a copy of `original` in the place of whatever has its name in `namespace`.
    async fn put_copy(
        &mut self,
        namespace: &str,
        original: ConfigMap,
        keeps_owner: bool,
    ) -> Result<()> {
        let api = self.config_maps(namespace);
        let name = original.name_any();
        let mut copy = ConfigMap {
            metadata: portable(&original.metadata),
            data: original.data,
            ..ConfigMap::default()
        };
        copy.annotations_mut()
            .insert(COPY_MARK.into(), "true".into());
        if keeps_owner {
            copy.metadata.owner_references = original.metadata.owner_references;
        }
        remove(&api, &name).await?;
        api.create(&Default::default(), &copy).await?;
        self.copies += 1;
        // The API server credits a new object to its maker, so some tools put the old entries back.
        if self.rng.u8(..3) == 0 {
            let patch = json!({"metadata": {"managedFields": original.metadata.managed_fields}});
            api.patch(&name, &Default::default(), &Patch::Merge(patch))
                .await?;
        }
        Ok(())
    }

    async fn copy_aside(&mut self, mut object: ConfigMap) -> Result<()> {
        object.metadata.name = Some(object.name_any() + COPY_SUFFIX);
        let keeps_owner = self.rng.u8(..4) > 0;
        self.put_copy(self.world.namespace(), object, keeps_owner)
            .await
    }

    async fn restore_child(&mut self, name: &str) -> Result<()> {
        let child = self.config_maps(self.world.namespace()).get(name).await?;
        self.put_copy(self.world.namespace(), child, false).await
    }

    async fn strip(&self, name: &str, mark: &str) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {mark: null}}));
        let children = self.config_maps(self.world.namespace());
        children.patch(name, &Default::default(), &patch).await?;
        Ok(())
    }

    /// Copies a primary and its state to the other namespace, or deletes the copy that is there.
    async fn clone_primary(&mut self, name: &str) -> Result<()> {
        let clones = self.primaries(CLONES);
        if clones.get_opt(name).await?.is_some() {
            clones.delete(name, &Default::default()).await?;
            return Ok(());
        }
        let mut primary = self.primaries(self.world.namespace()).get(name).await?;
        self.put_copy(CLONES, self.record_of(name).await?, false)
            .await?;
        primary.metadata = portable(&primary.metadata);
        primary.spec.value = "the clone's".into();
        clones.create(&Default::default(), &primary).await?;
        Ok(())
    }

    /// Removes a primary and its state without any cleanup, and creates both again.
    async fn restore_primary(&mut self) -> Result<()> {
        let primaries = self.primaries(self.world.namespace());
        let mut primary = primaries.get(RESTORED).await?;
        let record = self.record_of(RESTORED).await?;
        self.lost.extend(primary.uid());
        remove(&primaries, RESTORED).await?;
        self.put_copy(self.world.namespace(), record, false).await?;
        primary.metadata = portable(&primary.metadata);
        primaries.create(&Default::default(), &primary).await?;
        Ok(())
    }
}

/// Returns the metadata that a backup tool keeps.
fn portable(metadata: &ObjectMeta) -> ObjectMeta {
    ObjectMeta {
        name: metadata.name.clone(),
        labels: metadata.labels.clone(),
        annotations: metadata.annotations.clone(),
        finalizers: metadata.finalizers.clone(),
        ..ObjectMeta::default()
    }
}

/// Deletes an object whatever its finalizers, if it exists.
async fn remove<K: Object + std::fmt::Debug>(api: &Api<K>, name: &str) -> Result<()> {
    let removal = async {
        if api.delete(name, &Default::default()).await?.is_left() {
            let patch = Patch::Merge(json!({"metadata": {"finalizers": null}}));
            api.patch(name, &Default::default(), &patch).await?;
        }
        Ok(())
    };
    match removal.await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => Ok(result?),
    }
}
