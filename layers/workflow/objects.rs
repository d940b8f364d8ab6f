//! The nodes that write Kubernetes objects.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use futures::{FutureExt, future::BoxFuture};
use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{
    AnyObject, Error, ErrorKind, Key, Kind, MANAGED_BY, Object, Result, Snapshot, write::WriteCall,
};
use serde_json::json;

use super::{
    super::own_events::{Mode, OwnEventsExt},
    desired::Wish,
    graph::Reach,
    node::{Value, Values},
    prune::{self, NodeObjects},
    state,
    work::{Job, Made, Work, for_all},
};

/// The annotation that holds the name of the node that wrote an object.
pub(super) const NODE: &str = "lapstrake.dev/node";
/// How often a desired state is computed from a live object that keeps changing.
const ROUNDS: u32 = 5;

type Wisher<K, T> = dyn Fn(&K, &Values) -> Result<Wish<T>> + Send + Sync;

pub(super) struct Objects<K, T> {
    pub(super) desired: Box<Wisher<K, T>>,
    pub(super) gather: Box<dyn Fn(Vec<T>) -> Option<Value> + Send + Sync>,
    pub(super) is_set: bool,
    pub(super) once: bool,
}

impl<K: Object, T: AnyObject> Work<K> for Objects<K, T> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<Made>> {
        async move {
            let objects = match self.converge(job).await {
                Err(error)
                    if job.node.optional
                        && error.downcast_ref().is_some_and(is_being_uninstalled) =>
                {
                    return Ok(Made {
                        unwatched: true,
                        ..Made::waiting(format!("{} is being uninstalled", job.kind()?))
                    });
                }
                objects => objects?,
            };
            let waiting = objects
                .iter()
                .find(|object| object.is_terminating())
                .map(prune::still_terminating);
            Ok(Made {
                value: if job.node.is_read {
                    self.value(&objects)?
                } else {
                    None
                },
                waiting,
                unwatched: false,
            })
        }
        .boxed()
    }

    fn remove<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<Made>> {
        async move {
            let left = prune::prune(job).await?;
            let Some(first) = left.first() else {
                return Ok(Made::default());
            };
            let value = if job.node.deleted_when.is_some() {
                self.value(&left)?
            } else {
                None
            };
            let unwatched = left.iter().any(|object| {
                object
                    .decode()
                    .map_or(true, |object| !job.is_marked(&object))
            });
            Ok(Made {
                value,
                waiting: Some(prune::still_terminating(first)),
                unwatched,
            })
        }
        .boxed()
    }
}

impl<K: Object, T: AnyObject> Objects<K, T> {
    fn value(&self, objects: &[Snapshot]) -> Result<Option<Value>, Error> {
        Ok((self.gather)(
            objects
                .iter()
                .map(Snapshot::decode)
                .collect::<Result<_, _>>()?,
        ))
    }

    async fn converge(&self, job: Job<'_, K>) -> Result<Vec<Snapshot>> {
        match (self.desired)(job.primary(), &job.run.values)? {
            Wish::Known(objects) => Ok(self.write_all(job, job.place(objects?)?).await?),
            computed => Box::pin(self.compute(job, computed)).await,
        }
    }

    /// A state that was computed from live objects lands only on those.
    async fn compute(&self, job: Job<'_, K>, first: Wish<T>) -> Result<Vec<Snapshot>> {
        let (mut first, mut live) = (Some(first), None::<BTreeMap<Key, Snapshot>>);
        for _ in 0..ROUNDS {
            let compute = match first
                .take()
                .map_or_else(|| (self.desired)(job.primary(), &job.run.values), Ok)?
            {
                Wish::Known(objects) => {
                    return Ok(self.write_all(job, job.place(objects?)?).await?);
                }
                Wish::Computed(compute) => compute,
            };
            let live = match &mut live {
                Some(live) => live,
                None => live.insert(self.cached(job).await?),
            };
            let shown = live
                .values()
                .map(Snapshot::decode::<Arc<T>>)
                .collect::<Result<_, _>>()?;
            let mut objects = job.place(compute(job.cx().clone(), shown).await?)?;

            // The cache does not hold an object that has lost its label, or is yet to be adopted.
            let unseen = objects
                .iter()
                .filter(|(key, _)| !live.contains_key(key))
                .map(|(key, _)| job.fetch(key));
            let missed: Vec<Snapshot> = for_all(unseen.collect())
                .await?
                .into_iter()
                .flatten()
                .collect();
            if !missed.is_empty() {
                live.retain(|_, _| self.is_set);
                live.extend(missed.into_iter().map(by_key));
                continue;
            }
            for (key, object) in &mut objects {
                object.meta_mut().resource_version =
                    live.get(key).map(|live| live.version().to_string());
            }
            match self.write_all(job, objects).await {
                Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Gone) => {
                    let fresh = for_all(live.keys().map(|key| job.fetch(key)).collect()).await?;
                    *live = fresh.into_iter().flatten().map(by_key).collect();
                }
                written => return Ok(written?),
            }
        }
        let cause =
            format!("it changed each of the {ROUNDS} times that its desired state was computed");
        Err(Error::cannot(ErrorKind::Conflict, "write a", job.kind()?, cause).into())
    }

    async fn cached(&self, job: Job<'_, K>) -> Result<BTreeMap<Key, Snapshot>, Error> {
        let mut own = Vec::new();
        for object in job.related().await? {
            own.extend(
                job.writer_of(&object.decode()?)
                    .is_some_and(|node| *node == job.node.name)
                    .then_some(object),
            );
        }
        // After a rename, the old object may linger.
        own.sort_by_key(Snapshot::is_terminating);
        Ok(own
            .into_iter()
            .take(if self.is_set { usize::MAX } else { 1 })
            .map(by_key)
            .collect())
    }

    async fn write_all(
        &self,
        job: Job<'_, K>,
        objects: Vec<(Key, Box<T>)>,
    ) -> Result<Vec<Snapshot>, Error> {
        let kind = job.kind()?;
        objects
            .iter()
            .try_for_each(|(key, _)| job.want(kind, key))?;
        if job.node.annotation.is_some() && !objects.is_empty() {
            job.run
                .witness
                .get_or_try_init(|| Box::pin(state::witness(job.cx())))
                .await?;
        }
        for_all(
            objects
                .into_iter()
                .map(|(key, object)| self.write(job, key, object))
                .collect(),
        )
        .await
    }

    async fn write(
        &self,
        job: Job<'_, K>,
        key: Key,
        mut object: Box<T>,
    ) -> Result<Snapshot, Error> {
        let written = job.cx().object_state::<NodeObjects>();
        // Annotations are easily lost, so an object that we are known to have written is claimed again.
        let known = job
            .node
            .annotation
            .as_ref()
            .and_then(|_| written.uid(job.index(), &key));
        let spare = known.as_ref().map(|_| object.clone());
        let mut result = self.send(job, &key, object, job.node.adopt).await;
        if let (Err(error), Some(spare)) = (&result, spare)
            && error.kind() == ErrorKind::Ownership
            && Box::pin(job.fetch(&key))
                .await?
                .is_some_and(|live| Some(live.uid()) == known.as_deref())
        {
            object = spare;
            object.meta_mut().uid = known;
            result = self.send(job, &key, object, true).await;
        }
        result.inspect(|object| written.note(job.index(), object))
    }

    async fn send(
        &self,
        job: Job<'_, K>,
        key: &Key,
        object: Box<T>,
        adopt: bool,
    ) -> Result<Snapshot, Error> {
        if self.once {
            return Box::pin(create_once(job, key, *object, adopt)).await;
        }
        let apply = job.claim(job.cx().apply(*object), adopt)?;
        still_there(&apply.await?)
    }
}

async fn create_once<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    key: &Key,
    object: T,
    adopt: bool,
) -> Result<Snapshot, Error> {
    let cx = job.cx();
    // `desired` may give other contents each time, so all that an existing object gets is our marks.
    let marks = json!({"metadata": {"labels": {MANAGED_BY: cx.field_manager()}, "annotations": {NODE: job.node.name}}});
    let mark = job.claim(cx.merge_patch::<T>(&object, marks), adopt)?;
    still_there(&match job.get(key)?.snapshot().await? {
        Some(live) if job.is_marked(&live.decode()?) => return Ok(live),
        Some(_) => mark.await?,
        None => match job.claim(cx.create(object), adopt)?.await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => mark.await?,
            created => created?,
        },
    })
}

fn still_there<T>(written: &lapstrake::write::Written<T>) -> Result<Snapshot, Error> {
    written
        .snapshot()
        .cloned()
        .ok_or_else(|| Error::cannot(ErrorKind::Gone, "write", written.target(), "it is gone"))
}

impl<'a, K: Object> Job<'a, K> {
    pub(super) fn kind(self) -> Result<&'a Kind, Error> {
        self.node
            .kind
            .as_ref()
            .ok_or_else(|| self.refuse("an untyped object", "its kind is not known"))
    }

    /// Checks the objects' names and namespaces, and marks them as the node's. They are boxed because they run to
    /// kilobytes, which each future on the way would hold.
    fn place<T: AnyObject>(self, objects: Vec<T>) -> Result<Vec<(Key, Box<T>)>, Error> {
        let (kind, mut keys, is_alone) = (self.kind()?, HashSet::new(), objects.len() == 1);
        let place = |mut object: Box<T>| {
            let key = self.key_of(kind, &*object)?;
            if !is_alone && !keys.insert(key.clone()) {
                return Err(self.refuse(format!("{kind} {key}"), "its set has that name twice"));
            }
            object
                .labels_mut()
                .insert(MANAGED_BY.into(), self.cx().field_manager().into());
            object
                .annotations_mut()
                .insert(NODE.into(), self.node.name.clone());
            // Left in a copy of another object, these would guard the write.
            let meta = object.meta_mut();
            (meta.uid, meta.resource_version) = (None, None);
            Ok((key, object))
        };
        objects.into_iter().map(Box::new).map(place).collect()
    }

    fn key_of(self, kind: &Kind, object: &impl AnyObject) -> Result<Key, Error> {
        let [name, namespace] = [&object.meta().name, &object.meta().namespace]
            .map(|text| text.as_deref().filter(|text| !text.is_empty()));
        let name = name.ok_or_else(|| {
            self.refuse(format!("a {kind}"), "it has no name")
                .remedy("set metadata.name")
        })?;
        if !kind.is_namespaced() {
            return Ok(Key::new(None, name));
        }
        let home = self.cx().primary().key().namespace();
        let namespace = namespace.or(home).ok_or_else(|| {
            self.refuse(format!("{kind} {name}"), "it has no namespace")
                .remedy("set metadata.namespace")
        })?;
        let is_watched = match &self.node.reach {
            Reach::Home => home.map_or_else(
                || !self.cx().watches(kind, Some(namespace)).is_empty(),
                |home| home == namespace,
            ),
            Reach::Named(names) => names.iter().any(|named| named == namespace),
            Reach::All => true,
        };
        let key = Key::new(Some(namespace), name);
        if !is_watched {
            return Err(self
                .refuse(
                    format!("{kind} {key}"),
                    "the node does not reach that namespace",
                )
                .remedy("add `.in_namespaces(..)` or `.in_all_namespaces()`"));
        }
        Ok(key)
    }

    /// Makes a write one that goes only to an object of the primary's.
    pub(super) fn claim<T: 'static>(
        self,
        call: WriteCall<T>,
        adopt: bool,
    ) -> Result<WriteCall<T>, Error> {
        let call = call
            .of_kind(self.kind()?)
            .mode(Mode::MatchAndFilter)
            .owned();
        let call = self
            .node
            .annotation
            .iter()
            .fold(call, |call, key| call.owned_by_annotation(key));
        Ok(if adopt { call.adopt() } else { call })
    }

    /// The cached objects of the node's kind that name the primary.
    pub(super) async fn related(self) -> Result<Vec<Snapshot>, Error> {
        let home = self
            .cx()
            .primary()
            .key()
            .namespace()
            .filter(|_| self.node.reach == Reach::Home);
        let list = self
            .cx()
            .list::<DynamicObject>()
            .related_by(self.node.source_name());
        home.into_iter()
            .fold(list, |list, home| list.in_namespace(home))
            .snapshots()
            .await
    }

    /// The node that wrote an object, if it is the primary's.
    pub(super) fn writer_of(self, object: &DynamicObject) -> Option<&String> {
        let uid = self.cx().primary().uid();
        let is_ours = match &self.node.annotation {
            Some(key) => {
                object
                    .annotations()
                    .get(&format!("{key}-uid"))
                    .map(String::as_str)
                    == uid
            }
            None => object
                .owner_references()
                .iter()
                .any(|owner| owner.controller == Some(true) && Some(&*owner.uid) == uid),
        };
        object.annotations().get(NODE).filter(|_| is_ours)
    }

    fn is_marked(self, object: &DynamicObject) -> bool {
        self.writer_of(object) == Some(&self.node.name)
            && object
                .labels()
                .get(MANAGED_BY)
                .is_some_and(|manager| manager == self.cx().field_manager())
    }

    fn get(self, key: &Key) -> Result<lapstrake::read::GetCall<DynamicObject>, Error> {
        Ok(self
            .cx()
            .get(key.name())
            .of_kind(self.kind()?)
            .in_namespace(key.namespace().unwrap_or_default()))
    }

    pub(super) async fn fetch(self, key: &Key) -> Result<Option<Snapshot>, Error> {
        self.get(key)?.from_server().snapshot().await
    }
}

fn by_key(object: Snapshot) -> (Key, Snapshot) {
    (object.key().clone(), object)
}

/// A CRD that is being deleted loses its objects, and refuses new ones, before discovery stops listing it.
fn is_being_uninstalled(error: &Error) -> bool {
    error.kind() == ErrorKind::UnknownKind
        || error.status().is_some_and(|status| {
            status
                .message
                .contains("custom resource definition is terminating")
        })
}
