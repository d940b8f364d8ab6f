//! The work of `external` and `external_set` nodes, which manage resources outside Kubernetes.
//!
//! Each resource has a record, which is a ConfigMap that holds the resource's idempotency key and
//! id. The record is written before the resource is created, and deleted after the resource is
//! gone. The operator can therefore be interrupted after any step:
//!
//! - After it has recorded the key, the next reconcile finds nothing by that key, and creates the
//!   resource.
//! - After it has created the resource, the next reconcile finds the resource by its key, or
//!   repeats the creation with the same idempotency key.
//! - After it has recorded the id, the next reconcile finds the resource by that id.
//! - After it has deleted the resource, the next reconcile finds nothing, and deletes the record.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::ConfigMap;
use lapstrake::{Error, Key, Kind, Object, Phase, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    External, Found,
    node::{Value, Values},
    record::{Identity, Record},
    state,
    work::{Job, Work, WorkOutput, run_all},
};

/// The member name of an `external` node's resource. Such a node is handled as a set of one.
pub(super) const ONLY_MEMBER: &str = "";

/// How long an eventually consistent service may take to show a resource that it has created.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(120);

/// The user's function, wrapped so that it takes the values of all nodes and returns each desired
/// resource under its member name.
type DesiredFn<K, S> = dyn Fn(&K, &Values) -> Result<BTreeMap<String, S>> + Send + Sync;

/// A function that turns a node's existing resources into the node's value.
type ToValueFn<L> = fn(BTreeMap<String, Found<L>>) -> Option<Value>;

/// The work of a node that manages resources of the service `E` for primaries of the type `K`.
pub(super) struct Resources<K, E: External> {
    pub(super) service: E,
    pub(super) desired: Box<DesiredFn<K, E::Spec>>,
    pub(super) to_value: ToValueFn<E::Live>,
    /// Whether the node is an `external_set` rather than an `external` node.
    pub(super) is_set: bool,
}

/// The state of one external resource after a node has worked on it.
struct ResourceStatus<L> {
    /// The resource, or `None` if the external service does not show it.
    found: Option<Found<L>>,
    /// The reason why the node must wait for this resource, if it must.
    waiting: Option<String>,
}

/// The result of looking for an external resource.
struct Lookup<L> {
    /// The identity by which the resource was found or, if it was not, our best guess at it.
    identity: Identity,
    found: Option<Found<L>>,
}

impl<K: Object, E: External> Work<K> for Resources<K, E> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.apply_all(job).boxed()
    }

    fn remove<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.delete_unwanted(job).boxed()
    }
}

impl<K: Object, E: External> Resources<K, E> {
    /// Creates or updates every resource that the node wants.
    async fn apply_all(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let specs = (self.desired)(job.primary(), &job.run.values)?;
        let mut members = Vec::new();
        for (member, spec) in &specs {
            let key = state::key_of(job.cx(), &job.node.name, member);
            // Reserving the record protects its resource from deletion in this run.
            job.want(&Kind::of::<ConfigMap>(), &key)?;
            members.push(self.apply_one(job, key, member, spec));
        }
        let statuses = run_all(members).await?;
        Ok(self.summarize(specs.into_keys().zip(statuses)))
    }

    /// Deletes the node's resources, except those whose records were asked for in this run.
    ///
    /// The candidates are the records that carry this primary's uid and this node's name, and the
    /// records that this node remembers writing. [`Self::delete_one`] checks each of them further.
    async fn delete_unwanted(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let cx = job.cx();
        let node = &job.node.name;
        let mut keys = BTreeSet::from_iter(state::record_keys(cx, node).await?);
        keys.extend(cx.object_state::<KnownIdentities>().keys(job.index()));
        // If a record was deleted while the operator was down, the deletion of the primary is the
        // last chance to find its resource by the idempotency key. We cannot do this for a set,
        // whose member names were lost with its records.
        if !self.is_set && cx.phase() == Phase::Terminating {
            keys.insert(state::key_of(cx, node, ONLY_MEMBER));
        }

        let mut deletions = Vec::new();
        for key in keys {
            if job.reserve_for_deletion(&Kind::of::<ConfigMap>(), &key) {
                deletions.push(self.delete_one(job, key));
            }
        }
        let remaining = run_all(deletions).await?;
        if remaining.iter().all(Option::is_none) {
            return Ok(WorkOutput::default());
        }
        // The remaining resources are listed under their ids, as member names are not at hand.
        let statuses = remaining.into_iter().flatten().map(|found| {
            let id = found.id.clone();
            let status = ResourceStatus {
                found: Some(found),
                waiting: Some(format!("resource {id} still exists")),
            };
            (id, status)
        });
        Ok(self.summarize(statuses))
    }

    /// Combines the statuses of the node's resources, which are given by name. The node waits with
    /// the reason of the first resource that has one.
    fn summarize(
        &self,
        statuses: impl Iterator<Item = (String, ResourceStatus<E::Live>)>,
    ) -> WorkOutput {
        let mut existing = BTreeMap::new();
        let mut waiting = None;
        for (name, status) in statuses {
            if let Some(found) = status.found {
                existing.insert(name, found);
            }
            waiting = waiting.or(status.waiting);
        }
        WorkOutput {
            value: (self.to_value)(existing),
            waiting,
            needs_polling: true,
        }
    }

    /// Brings one resource to the state `spec`. `key` names the resource's record.
    ///
    /// The resource is created only if [`Self::look_up`] finds nothing and we have not just created
    /// it. It is updated only if `External::fetch` has returned it in a state other than `spec`.
    async fn apply_one(
        &self,
        job: Job<'_, K>,
        key: Key,
        member: &str,
        spec: &E::Spec,
    ) -> Result<ResourceStatus<E::Live>> {
        let cx = job.cx();
        let node = &job.node.name;
        let record = Record::read_to_use(cx, key, job.primary()).await?;
        let Lookup {
            mut identity,
            mut found,
        } = self.look_up(job, &record).await?;

        if let Some(found) = &found {
            identity.id = Some(found.id.clone());
            save_identity(job, &record, member, &identity).await?;
        } else if !may_be_invisible(job, &record) {
            if let Some(id) = identity.id.take() {
                tracing::warn!(
                    record = %record.key,
                    id,
                    "an external resource is gone; creating it again"
                );
            }
            // The idempotency key is recorded first, so that no resource exists without a record.
            save_identity(job, &record, member, &identity).await?;
            if cx.would(format_args!(
                "create an external resource for node {node:?}"
            )) {
                return Ok(ResourceStatus {
                    found: None,
                    waiting: Some("a dry run does not create it".into()),
                });
            }
            found = self
                .create(job, &record, member, &mut identity, spec)
                .await?;
        }

        let id = identity.id.unwrap_or_default();
        if found.as_ref().is_some_and(|found| found.live != *spec) {
            if cx.would(format_args!(
                "update external resource {id} of node {node:?}"
            )) {
                return Ok(ResourceStatus {
                    found,
                    waiting: None,
                });
            }
            self.service.update(&id, spec).await?;
            found = self.service.fetch(&identity.key, Some(&id)).await?;
        }
        let waiting = match &found {
            None => Some(format!("resource {id} is not to be seen yet")),
            Some(found) if found.live != *spec => {
                Some(format!("resource {id} still differs from its spec"))
            }
            Some(_) => None,
        };
        Ok(ResourceStatus { found, waiting })
    }

    /// Creates a resource, and stores its id in `identity` and in its record. Returns the resource
    /// if the external service already shows it.
    async fn create(
        &self,
        job: Job<'_, K>,
        record: &Record<'_>,
        member: &str,
        identity: &mut Identity,
        spec: &E::Spec,
    ) -> Result<Option<Found<E::Live>>> {
        tracing::info!(record = %record.key, key = identity.key, "creating an external resource");
        identity.id = Some(self.service.create(&identity.key, spec).await?);
        let unseen = job.cx().object_state::<UnseenCreations>();
        unseen.insert(&record.key);
        // The new resource is ours even if its record was another primary's when we read it.
        let known = job.cx().object_state::<KnownIdentities>();
        known.insert(job.index(), &record.key, identity);
        save_identity(job, record, member, identity).await?;

        let id = identity.id.as_deref();
        let found = self.service.fetch(&identity.key, id).await?;
        if found.is_some() {
            unseen.remove(&record.key);
        }
        Ok(found)
    }

    /// Deletes one resource and then its record, which `key` names. Returns the resource if it
    /// still exists afterwards.
    ///
    /// Nothing is deleted if the record was written for another primary, and only
    /// a resource that `External::fetch` has returned is deleted. The record is deleted once
    /// `fetch` finds nothing, so a failure at any step leaves the resource's id in the cluster.
    async fn delete_one(&self, job: Job<'_, K>, key: Key) -> Result<Option<Found<E::Live>>> {
        let cx = job.cx();
        let node = &job.node.name;
        let Some(record) = Record::read_to_delete(cx, key.clone()).await? else {
            return Ok(None);
        };

        let Lookup { identity, found } = self.look_up(job, &record).await?;
        if let Some(Found { id, .. }) = &found {
            if !cx.would(format_args!(
                "delete external resource {id} of node {node:?}"
            )) {
                self.service.delete(id).await?;
                let remaining = self.service.fetch(&identity.key, Some(id)).await?;
                if remaining.is_some() {
                    return Ok(remaining);
                }
                job.announce_deletion(format_args!("external resource {id:?}"));
            }
        } else if may_be_invisible(job, &record) {
            // Deleting the record now would leak the resource once it appears.
            let reason = "a resource that has just been created is not to be seen yet, \
                          and so cannot be deleted";
            return Err(reason.into());
        } else if let Some(id) = record.identity().and_then(|stored| stored.id) {
            // A service that deletes slowly has finished since an earlier reconcile asked it to.
            job.announce_deletion(format_args!("external resource {id:?}"));
        } else if record.exists() && identity.id.is_none() {
            tracing::warn!(
                record = %key,
                key = identity.key,
                "a creation was never confirmed; if it did happen and `fetch` cannot find it by \
                 this key, the resource remains"
            );
        }

        record.delete().await?;
        cx.object_state::<KnownIdentities>()
            .remove(job.index(), key);
        Ok(None)
    }

    /// Looks for a resource by the identity in its record, then by the identity that we remember,
    /// and then by its idempotency key alone.
    ///
    /// This fails if the record is damaged and nothing is found. The resource may then exist under
    /// an id that has been lost, so it is safe neither to create another nor to delete the record.
    async fn look_up(&self, job: Job<'_, K>, record: &Record<'_>) -> Result<Lookup<E::Live>> {
        let cx = job.cx();
        let remembered = cx
            .object_state::<KnownIdentities>()
            .get(job.index(), &record.key);
        let stored = record.identity();
        let best_guess = stored
            .clone()
            .or_else(|| remembered.clone())
            .unwrap_or_else(|| record.initial_identity());

        for identity in identities_to_try(&best_guess, remembered) {
            let id = identity.id.as_deref();
            let Some(found) = self.service.fetch(&identity.key, id).await? else {
                continue;
            };
            cx.object_state::<UnseenCreations>().remove(&record.key);
            // A record without an id is not damaged. It is what an interrupted creation leaves.
            let record_is_wrong = match &stored {
                Some(stored) => stored.id.as_ref().is_some_and(|id| *id != found.id),
                None => true,
            };
            if record_is_wrong {
                tracing::warn!(
                    record = %record.key,
                    id = found.id,
                    "a state object is missing or damaged, but its resource was found"
                );
            }
            return Ok(Lookup {
                identity,
                found: Some(found),
            });
        }
        if stored.is_none() && record.exists() {
            return Err(record.damaged_error().into());
        }
        Ok(Lookup {
            identity: best_guess,
            found: None,
        })
    }
}

/// Returns the distinct identities under which a resource may be found, the likeliest first.
fn identities_to_try(best_guess: &Identity, remembered: Option<Identity>) -> Vec<Identity> {
    let mut identities = vec![best_guess.clone()];
    if let Some(remembered) = remembered
        && remembered != *best_guess
    {
        identities.push(remembered);
    }
    let key_alone = Identity {
        key: best_guess.key.clone(),
        id: None,
    };
    if !identities.contains(&key_alone) {
        identities.push(key_alone);
    }
    identities
}

/// Stores a resource's identity in memory and in its record.
///
/// Memory comes first, so that the identity survives a failure to write the record. But another
/// primary's resource becomes ours only with that write. If we remembered it any earlier, we could
/// later update or delete a resource that we never took over.
async fn save_identity<K: Object>(
    job: Job<'_, K>,
    record: &Record<'_>,
    member: &str,
    identity: &Identity,
) -> Result<(), Error> {
    let known = job.cx().object_state::<KnownIdentities>();
    if !record.is_inherited() {
        known.insert(job.index(), &record.key, identity);
        return record.write(&job.node.name, member, identity).await;
    }
    record.write(&job.node.name, member, identity).await?;
    known.insert(job.index(), &record.key, identity);
    Ok(())
}

/// Returns `true` if we created the record's resource so recently that the external service may not
/// show it yet. Failing to find such a resource does not prove that it is gone.
fn may_be_invisible<K>(job: Job<'_, K>, record: &Record<'_>) -> bool {
    let unseen = job.cx().object_state::<UnseenCreations>();
    unseen.is_recent(&record.key)
}

/// The last known identities of one primary's external resources. They are kept in memory in case a
/// record is deleted or damaged.
#[derive(Default)]
struct KnownIdentities {
    /// Each identity, by the index of its node and by the name and namespace of its record.
    identities: Mutex<BTreeMap<(usize, Key), Identity>>,
}

impl KnownIdentities {
    fn get(&self, node: usize, record: &Key) -> Option<Identity> {
        self.identities.lock().get(&(node, record.clone())).cloned()
    }

    fn insert(&self, node: usize, record: &Key, identity: &Identity) {
        let mut identities = self.identities.lock();
        identities.insert((node, record.clone()), identity.clone());
    }

    fn remove(&self, node: usize, record: Key) {
        self.identities.lock().remove(&(node, record));
    }

    /// Returns the name and namespace of each record for which `node` has stored an identity.
    fn keys(&self, node: usize) -> Vec<Key> {
        let identities = self.identities.lock();
        identities
            .keys()
            .filter(|(writer, _)| *writer == node)
            .map(|(_, record)| record.clone())
            .collect()
    }
}

/// The external resources that we have created for one primary, and that `External::fetch` has not
/// returned since.
#[derive(Default)]
struct UnseenCreations {
    /// The time of each creation, by the name and namespace of the resource's record.
    created_at: Mutex<BTreeMap<Key, Instant>>,
}

impl UnseenCreations {
    fn insert(&self, record: &Key) {
        self.created_at
            .lock()
            .insert(record.clone(), Instant::now());
    }

    fn remove(&self, record: &Key) {
        self.created_at.lock().remove(record);
    }

    /// Returns `true` if the record's resource was created within [`VISIBILITY_TIMEOUT`] and has
    /// not been seen. Older creations are forgotten.
    fn is_recent(&self, record: &Key) -> bool {
        let mut created_at = self.created_at.lock();
        created_at.retain(|_, time| time.elapsed() < VISIBILITY_TIMEOUT);
        created_at.contains_key(record)
    }
}
