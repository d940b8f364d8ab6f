//! The nodes that keep resources outside Kubernetes.
//!
//! | Interrupted after | The next pass |
//! |---|---|
//! | recording the intent | finds nothing by the key, and creates |
//! | creating | finds the resource by the key, or creates again with the same key |
//! | recording the id | finds it by the id |
//! | deleting | finds nothing, and deletes the record |

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::ConfigMap;
use lapstrake::{Key, Kind, Object, Phase, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    node::{Value, Values},
    state::{self, Identity, Record},
    work::{Job, Made, Work, for_all},
};

/// A service that keeps resources of one sort, and gives each an id.
///
/// Each resource has a `key`, which is known before it is created and stays the same for the life of its primary. So
/// that a crash between `create` and the recording of the id makes no second resource, either `fetch` must find a
/// resource by its key, or `create` must pass the key on as an idempotency key.
///
/// ```
/// use lapstrake::{layers::workflow::{External, Found}, prelude::*};
/// # struct Dns;
/// # impl Dns {
/// #     async fn find_by_tag(&self, _: &str) -> Result<Option<(String, String)>> { Ok(None) }
/// #     async fn add(&self, _: &str, _: &str) -> Result<String> { Ok(String::new()) }
/// #     async fn change(&self, _: &str, _: &str) -> Result<()> { Ok(()) }
/// #     async fn remove(&self, _: &str) -> Result<()> { Ok(()) }
/// # }
///
/// impl External for Dns {
///     type Spec = String;
///     type Live = String;
///
///     async fn fetch(&self, key: &str, _: Option<&str>) -> Result<Option<Found<String>>> {
///         Ok(self.find_by_tag(key).await?.map(|(id, host)| Found::new(id, host)))
///     }
///     async fn create(&self, key: &str, host: &String) -> Result<String> {
///         self.add(host, key).await
///     }
///     async fn update(&self, id: &str, host: &String) -> Result<()> {
///         self.change(id, host).await
///     }
///     async fn delete(&self, id: &str) -> Result<()> {
///         self.remove(id).await
///     }
/// }
///
/// # let mut flow = WorkflowLayer::<lapstrake::k8s_openapi::api::core::v1::Service>::new();
/// flow.external("dns", (), Dns, |app, ()| Ok(format!("{}.example.com", app.name_any())));
/// ```
pub trait External: Send + Sync + 'static {
    /// What a resource should be.
    type Spec: Send + Sync + 'static;
    /// What one is. It is updated unless it equals its spec.
    type Live: PartialEq<Self::Spec> + Send + Sync + 'static;

    /// Finds the resource with this id or, if none is known, the one that was created with this key.
    fn fetch(
        &self,
        key: &str,
        id: Option<&str>,
    ) -> impl Future<Output = Result<Option<Found<Self::Live>>>> + Send;

    /// Creates a resource, and gives its id.
    fn create(&self, key: &str, spec: &Self::Spec) -> impl Future<Output = Result<String>> + Send;

    /// Brings a resource in line with `spec`.
    fn update(&self, id: &str, spec: &Self::Spec) -> impl Future<Output = Result<()>> + Send;

    /// Deletes a resource. It is called again for as long as `fetch` finds it.
    fn delete(&self, id: &str) -> impl Future<Output = Result<()>> + Send;
}

/// An external resource that exists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found<L> {
    /// The id that the service gave it.
    pub id: String,
    /// Its state.
    pub live: L,
}

impl<L> Found<L> {
    /// The resource with this id, in this state.
    pub fn new(id: impl Into<String>, live: L) -> Self {
        Self {
            id: id.into(),
            live,
        }
    }
}

type Specs<K, S> = dyn Fn(&K, &Values) -> Result<BTreeMap<String, S>> + Send + Sync;
type Gather<L> = fn(BTreeMap<String, Found<L>>) -> Option<Value>;

pub(super) struct Externals<K, E: External> {
    pub(super) service: E,
    pub(super) desired: Box<Specs<K, E::Spec>>,
    pub(super) gather: Gather<E::Live>,
    pub(super) is_set: bool,
}

/// What we last knew of a primary's resources, by node and record, in case a record is lost or damaged.
#[derive(Default)]
struct Known(Mutex<BTreeMap<(usize, Key), Identity>>);

/// When we created those of a primary's resources that have not been seen since, by record.
#[derive(Default)]
struct Unseen(Mutex<BTreeMap<Key, Instant>>);

/// How long a service may take to show a resource that it has created.
const VISIBILITY: Duration = Duration::from_secs(120);

/// A resource as far as it can be seen, and what is still awaited of it.
type Progress<L> = (Option<Found<L>>, Option<String>);

impl<K: Object, E: External> Work<K> for Externals<K, E> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<Made>> {
        async move {
            let specs = (self.desired)(job.primary(), &job.run.values)?;
            let mut members = Vec::new();
            for (member, spec) in &specs {
                let key = state::key_of(job.cx(), &job.node.name, member);
                job.want(&Kind::of::<ConfigMap>(), &key)?;
                members.push(self.converge(job, key, member, spec));
            }
            let progress = for_all(members).await?;
            Ok(self.sum_up(specs.into_keys().zip(progress)))
        }
        .boxed()
    }

    fn remove<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<Made>> {
        async move {
            let (cx, node) = (job.cx(), &job.node.name);
            let mut keys: BTreeSet<Key> = state::records_of(cx, node).await?.into_iter().collect();
            let known = cx.object_state::<Known>();
            keys.extend(
                known
                    .0
                    .lock()
                    .keys()
                    .filter(|(index, _)| *index == job.index())
                    .map(|(_, key)| key.clone()),
            );
            // The last chance to find a resource whose record went while we were down.
            keys.extend(
                (!self.is_set && cx.phase() == Phase::Terminating)
                    .then(|| state::key_of(cx, node, "")),
            );
            keys.retain(|key| job.take(&Kind::of::<ConfigMap>(), key));
            let left = for_all(keys.into_iter().map(|key| self.delete(job, key)).collect()).await?;
            if left.iter().all(Option::is_none) {
                return Ok(Made::default());
            }
            let awaited = |found: Found<E::Live>| {
                let reason = format!("resource {} still exists", found.id);
                (found.id.clone(), (Some(found), Some(reason)))
            };
            Ok(self.sum_up(left.into_iter().flatten().map(awaited)))
        }
        .boxed()
    }
}

impl<K: Object, E: External> Externals<K, E> {
    fn sum_up(&self, members: impl Iterator<Item = (String, Progress<E::Live>)>) -> Made {
        let (mut all, mut waiting) = (BTreeMap::new(), None);
        for (member, (found, reason)) in members {
            all.extend(found.map(|found| (member, found)));
            waiting = waiting.or(reason);
        }
        Made {
            value: (self.gather)(all),
            waiting,
            unwatched: true,
        }
    }

    async fn converge(
        &self,
        job: Job<'_, K>,
        key: Key,
        member: &str,
        spec: &E::Spec,
    ) -> Result<Progress<E::Live>> {
        let record = Record::read(job.cx(), key).await?;
        let (mut identity, found) = self.find(job, &record).await?;
        let known = job.cx().object_state::<Known>();
        let keep = async |identity: &Identity| {
            known
                .0
                .lock()
                .insert((job.index(), record.key.clone()), identity.clone());
            record.write(&job.node.name, member, identity).await
        };
        let mut found = match found {
            Some(found) => {
                identity.id = Some(found.id.clone());
                keep(&identity).await?;
                Some(found)
            }
            None if is_unseen(job, &record) => None,
            None => {
                if let Some(id) = identity.id.take() {
                    tracing::warn!(record = %record.key, id, "an external resource is gone; creating it again");
                }
                keep(&identity).await?;
                if job.cx().would(format_args!(
                    "create an external resource for node {:?}",
                    job.node.name
                )) {
                    return Ok((None, Some("a dry run does not create it".into())));
                }
                tracing::info!(record = %record.key, key = identity.key, "creating an external resource");
                identity.id = Some(self.service.create(&identity.key, spec).await?);
                let unseen = job.cx().object_state::<Unseen>();
                unseen.0.lock().insert(record.key.clone(), Instant::now());
                keep(&identity).await?;
                let found = self
                    .service
                    .fetch(&identity.key, identity.id.as_deref())
                    .await?;
                found.inspect(|_| _ = unseen.0.lock().remove(&record.key))
            }
        };
        let id = identity.id.unwrap_or_default();
        if found.as_ref().is_some_and(|found| found.live != *spec) {
            if job.cx().would(format_args!(
                "update external resource {id} of node {:?}",
                job.node.name
            )) {
                return Ok((found, None));
            }
            self.service.update(&id, spec).await?;
            found = self.service.fetch(&identity.key, Some(&id)).await?;
        }
        let waiting = match &found {
            None => Some(format!("resource {id} is not to be seen yet")),
            Some(found) => {
                (found.live != *spec).then(|| format!("resource {id} still differs from its spec"))
            }
        };
        Ok((found, waiting))
    }

    /// Gives the resource if it is still there. Its record goes last, so that a failure loses nothing.
    async fn delete(&self, job: Job<'_, K>, key: Key) -> Result<Option<Found<E::Live>>> {
        let record = Record::read(job.cx(), key.clone()).await?;
        if record.is_inherited() {
            return Ok(None);
        }
        let (identity, found) = self.find(job, &record).await?;
        if found.is_none() && is_unseen(job, &record) {
            return Err("a resource that has just been created is not to be seen yet, and so cannot be deleted".into());
        }
        if found.is_none() && record.exists() && identity.id.is_none() {
            tracing::warn!(record = %key, key = identity.key, "a creation was never confirmed; if it did happen and `fetch` cannot find it by this key, the resource remains");
        }
        if let Some(found) = found
            && !job.cx().would(format_args!(
                "delete external resource {} of node {:?}",
                found.id, job.node.name
            ))
        {
            self.service.delete(&found.id).await?;
            if let Some(left) = self.service.fetch(&identity.key, Some(&found.id)).await? {
                return Ok(Some(left));
            }
        }
        record.delete().await?;
        job.cx()
            .object_state::<Known>()
            .0
            .lock()
            .remove(&(job.index(), key));
        Ok(None)
    }

    /// Looks for a resource in every way that is known: by its record, by our memory, and by its key alone.
    async fn find(
        &self,
        job: Job<'_, K>,
        record: &Record<'_>,
    ) -> Result<(Identity, Option<Found<E::Live>>)> {
        let remembered = job
            .cx()
            .object_state::<Known>()
            .0
            .lock()
            .get(&(job.index(), record.key.clone()))
            .cloned();
        let stored = record.identity();
        let best = stored
            .clone()
            .or(remembered.clone())
            .unwrap_or_else(|| record.first_identity());
        let mut leads = vec![best.clone()];
        for lead in remembered.into_iter().chain([Identity {
            id: None,
            ..best.clone()
        }]) {
            leads.extend((!leads.contains(&lead)).then_some(lead));
        }
        for lead in leads {
            if let Some(found) = self.service.fetch(&lead.key, lead.id.as_deref()).await? {
                job.cx()
                    .object_state::<Unseen>()
                    .0
                    .lock()
                    .remove(&record.key);
                if stored.is_none_or(|stored| stored.id.is_some_and(|id| id != found.id)) {
                    tracing::warn!(record = %record.key, id = found.id, "a state object is missing or damaged, but its resource was found");
                }
                return Ok((lead, Some(found)));
            }
        }
        if stored.is_none() && record.exists() {
            return Err(record.damaged().into());
        }
        Ok((best, None))
    }
}

fn is_unseen<K>(job: Job<'_, K>, record: &Record<'_>) -> bool {
    let unseen = job.cx().object_state::<Unseen>();
    let mut unseen = unseen.0.lock();
    unseen.retain(|_, created| created.elapsed() < VISIBILITY);
    unseen.contains_key(&record.key)
}
