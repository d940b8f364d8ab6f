//! The work of `apply` and `create_once` nodes, which write Kubernetes objects.

use std::{collections::BTreeMap, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use lapstrake::{AnyObject, Error, ErrorKind, Key, Object, Result, Snapshot};

use super::{
    desired::DesiredState,
    node::{Value, Values},
    proof, prune, replace,
    work::{Job, Work, WorkOutput, run_all},
    write::{WriteMethod, write_all},
};

/// How many times a node computes its desired objects from live objects that keep changing, before
/// it gives up and fails.
const MAX_COMPUTATIONS: u32 = 5;

/// The user's function, wrapped so that it takes the values of all nodes and picks its own inputs.
pub(super) type DesiredFn<K, T> = dyn Fn(&K, &Values) -> Result<DesiredState<T>> + Send + Sync;

/// The live objects that a `compute` or `compute_all` function is shown.
type LiveObjects = BTreeMap<Key, Snapshot>;

/// The work of a node that writes objects of the type `T` for primaries of the type `K`.
pub(super) struct Objects<K, T> {
    pub(super) desired: Box<DesiredFn<K, T>>,
    /// Turns the node's objects into the node's value, which is one object or a `Vec`.
    pub(super) to_value: Box<dyn Fn(Vec<T>) -> Option<Value> + Send + Sync>,
    /// Whether the node manages a `Vec` of objects rather than exactly one.
    pub(super) is_set: bool,
    pub(super) method: WriteMethod,
}

impl<K: Object, T: AnyObject> Work<K> for Objects<K, T> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.apply_objects(job).boxed()
    }

    fn remove<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.remove_objects(job).boxed()
    }

    fn applies(&self) -> bool {
        matches!(self.method, WriteMethod::Apply)
    }
}

impl<K: Object, T: AnyObject> Objects<K, T> {
    /// Writes the node's desired objects. The node waits if any of them is terminating, because
    /// that object has to be created again once it is gone.
    async fn apply_objects(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let objects = match self.write_desired(job).await {
            Ok(objects) => objects,
            Err(error)
                if job.node.if_installed
                    && error.downcast_ref().is_some_and(is_being_uninstalled) =>
            {
                return Ok(WorkOutput {
                    value: None,
                    waiting: Some(format!("{} is being uninstalled", job.kind()?)),
                    needs_polling: true,
                });
            }
            Err(error) => return Err(error),
        };
        let waiting = objects
            .iter()
            .find(|object| object.is_terminating())
            .map(prune::describe_terminating);
        let value = if job.node.value_is_used {
            self.decode_value(&objects)?
        } else {
            None
        };
        Ok(WorkOutput {
            value,
            waiting,
            needs_polling: false,
        })
    }

    /// Deletes the node's objects that no node wants in this run, and waits for any that are still
    /// terminating. [`prune::delete_unwanted`] first checks that this node wrote each object and
    /// that the object still belongs to the primary.
    async fn remove_objects(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let terminating = prune::delete_unwanted(job).await?;
        let Some(first) = terminating.first() else {
            return Ok(WorkOutput::default());
        };
        let value = if job.node.deleted_when.is_some() {
            self.decode_value(&terminating)?
        } else {
            None
        };
        // The node's watch selects objects by their label and links them to the primary by their
        // owner. It may therefore not report the end of an object that has lost those marks.
        let all_are_watched = terminating.iter().all(|snapshot| {
            snapshot
                .decode()
                .is_ok_and(|object| job.is_marked(snapshot.key(), &object))
        });
        Ok(WorkOutput {
            value,
            waiting: Some(prune::describe_terminating(first)),
            needs_polling: !all_are_watched,
        })
    }

    fn decode_value(&self, objects: &[Snapshot]) -> Result<Option<Value>, Error> {
        let decoded = objects
            .iter()
            .map(Snapshot::decode)
            .collect::<Result<_, _>>()?;
        Ok((self.to_value)(decoded))
    }

    /// Asks the user's function for the desired objects, writes them, and returns their new state.
    async fn write_desired(&self, job: Job<'_, K>) -> Result<Vec<Snapshot>> {
        match (self.desired)(job.primary(), &job.run.values)? {
            DesiredState::Known(objects) => {
                let objects = job.validate_and_mark(objects?)?;
                Ok(write_all(job, self.method, objects).await?)
            }
            // The future is boxed so that the nodes that do not compute do not pay for its size.
            computed => Box::pin(self.compute_and_write(job, computed)).await,
        }
    }

    /// Computes the desired objects from the live objects, and writes them.
    ///
    /// A write to an existing object carries the resourceVersion that the computation saw as a
    /// precondition, so it cannot overwrite a change that the computation missed. If a live object
    /// has changed or gone, the live objects are read again and the computation is repeated.
    async fn compute_and_write(
        &self,
        job: Job<'_, K>,
        first: DesiredState<T>,
    ) -> Result<Vec<Snapshot>> {
        let mut first = Some(first);
        let mut live: Option<LiveObjects> = None;
        for _ in 0..MAX_COMPUTATIONS {
            // A computation can run only once, so each retry asks the user's function for another.
            let desired = match first.take() {
                Some(first) => first,
                None => (self.desired)(job.primary(), &job.run.values)?,
            };
            let compute = match desired {
                DesiredState::Computed(compute) => compute,
                DesiredState::Known(objects) => {
                    let objects = job.validate_and_mark(objects?)?;
                    return Ok(write_all(job, self.method, objects).await?);
                }
            };
            let live = match &mut live {
                Some(live) => live,
                None => live.insert(self.cached_objects(job).await?),
            };
            let inputs = live
                .values()
                .map(Snapshot::decode::<Arc<T>>)
                .collect::<Result<_, _>>()?;
            let computed = compute(job.cx().clone(), inputs).await?;
            let replacements = job.node.replaces.then(|| computed.clone());
            let mut objects = job.validate_and_mark(computed)?;

            // The cache does not hold an object that has lost its label or has yet to be adopted.
            // If the API server has such an object, the computation wrongly took it to be missing,
            // and must see the object before we overwrite it.
            let unseen_keys = objects
                .iter()
                .map(|desired| &desired.key)
                .filter(|key| !live.contains_key(key))
                .collect();
            let overlooked = fetch_all(job, unseen_keys).await?;
            if !overlooked.is_empty() {
                if !self.is_set {
                    live.clear();
                }
                live.extend(overlooked);
                continue;
            }

            for desired in &mut objects {
                let seen_version = live
                    .get(&desired.key)
                    .map(|live| live.version().to_string());
                desired.object.meta_mut().resource_version = seen_version;
            }
            match write_all(job, self.method, objects).await {
                Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Gone) => {
                    *live = fetch_all(job, live.keys().collect()).await?;
                }
                Err(error) if error.is_about_immutable_field() && replacements.is_some() => {
                    let computed = replacements.unwrap_or_default();
                    let afresh = self.compute_afresh(job).await?;
                    let written = replace::write_if_independent(job, computed, afresh).await?;
                    return Ok(written.ok_or(error)?);
                }
                result => return Ok(result?),
            }
        }
        let cause = format!(
            "it changed each of the {MAX_COMPUTATIONS} times that its desired state was computed"
        );
        Err(Error::cannot(ErrorKind::Conflict, "write a", job.kind()?, cause).into())
    }

    /// Asks the user's function for the objects that it would want if the node had none yet.
    async fn compute_afresh(&self, job: Job<'_, K>) -> Result<Vec<T>> {
        match (self.desired)(job.primary(), &job.run.values)? {
            DesiredState::Known(objects) => objects,
            DesiredState::Computed(compute) => compute(job.cx().clone(), Vec::new()).await,
        }
    }

    /// Returns the cached objects that this node has written for the primary. For a node that is
    /// not a set, it returns at most one object.
    async fn cached_objects(&self, job: Job<'_, K>) -> Result<LiveObjects, Error> {
        let mut objects = Vec::new();
        for object in job.list_cached().await? {
            // Decoding thousands of objects must not hold the thread.
            tokio::task::coop::consume_budget().await;
            let decoded = object.decode()?;
            let is_copy = proof::is_misplaced(job.cx().primary(), object.key(), &decoded);
            if job.writer_of(&decoded) == Some(&job.node.name) && !is_copy {
                objects.push(object);
            }
        }
        // After a rename, the old object may still be terminating beside the new object. Sorting
        // puts the new object first.
        objects.sort_by_key(Snapshot::is_terminating);
        if !self.is_set {
            objects.truncate(1);
        }
        Ok(objects.into_iter().map(with_key).collect())
    }
}

/// Gets objects of the node's kind from the API server, and returns those that exist.
async fn fetch_all<K: Object>(job: Job<'_, K>, keys: Vec<&Key>) -> Result<LiveObjects, Error> {
    let fetches = keys.into_iter().map(|key| job.fetch(key)).collect();
    let objects = run_all(fetches).await?;
    Ok(objects.into_iter().flatten().map(with_key).collect())
}

fn with_key(object: Snapshot) -> (Key, Snapshot) {
    (object.key().clone(), object)
}

/// Returns `true` if a write failed because the CRD of its kind is being deleted.
///
/// The API server deletes such a CRD's objects and refuses new objects before discovery stops
/// listing the kind. An `if_installed` node is therefore still active for a while.
fn is_being_uninstalled(error: &Error) -> bool {
    const REFUSAL: &str = "custom resource definition is terminating";
    error.kind() == ErrorKind::UnknownKind
        || error
            .status()
            .is_some_and(|status| status.message.contains(REFUSAL))
}
