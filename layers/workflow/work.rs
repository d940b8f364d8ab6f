//! The trait that each kind of node implements, and the state that the nodes of one run share.

use std::{
    collections::{BTreeSet, hash_map::Entry},
    fmt,
    sync::{Arc, OnceLock},
};

use foldhash::{HashMap, HashSet};
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream,
};
use kube::api::DynamicObject;
use lapstrake::{
    AnyObject, Cluster, Context, Declaration, Error, ErrorKind, Key, Kind, Result, Snapshot,
};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{
    graph::Graph, group_kind::GroupKind, node::Value, notices::DeletionCause, spec::NodeSpec,
};

/// The largest number of objects or external resources that one node works on concurrently.
const SET_CONCURRENCY: usize = 16;

/// The behaviour of one kind of workflow node, for primaries of the type `K`.
pub(super) trait Work<K>: Send + Sync + 'static {
    /// Brings the node's dependents to their desired state, and returns the node's value.
    ///
    /// An implementation must call [`Job::want`] for each object before it writes any. That call
    /// protects the object from deletion for the rest of the run.
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>>;

    /// Deletes the node's dependents, except those that any node has asked for in this run.
    ///
    /// If some dependents still exist afterwards, the output says that the node is waiting, and its
    /// value holds those dependents. The default suits a node that has no dependents.
    fn remove<'a>(&'a self, _: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        std::future::ready(Ok(WorkOutput::default())).boxed()
    }

    /// Adds what the work needs, beyond the watch and the RBAC permissions for the node's kind, to
    /// the layer's declaration.
    fn declare(&self, _: &NodeSpec<K>, declaration: Declaration) -> Declaration {
        declaration
    }

    /// Returns `true` if the node keeps objects in their desired state with server-side apply.
    fn applies(&self) -> bool {
        false
    }

    /// Stops the watches that the work has started for this primary, because the node with the index
    /// `node` is inactive.
    fn suspend(&self, _: &Context, _node: usize) {}

    /// Lets go of whatever the node holds with a finalizer, as the last step of deleting the primary.
    /// It is called for every node, also if the node is inactive or the primary `is_orphaning`.
    fn release<'a>(
        &'a self,
        _: Job<'a, K>,
        _is_orphaning: bool,
    ) -> BoxFuture<'a, Result<(), Error>> {
        std::future::ready(Ok(())).boxed()
    }
}

/// Turns a closure into the [`Work`] of a node that has no dependents to delete.
pub(super) fn work_fn<K>(
    apply: impl for<'a> Fn(Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> + Send + Sync + 'static,
) -> impl Work<K> {
    struct WorkFn<F>(F);

    impl<K, F> Work<K> for WorkFn<F>
    where
        F: for<'a> Fn(Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> + Send + Sync + 'static,
    {
        fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
            self.0(job)
        }
    }

    WorkFn(apply)
}

/// The result of applying or removing a node, before the user's checks have looked at it.
#[derive(Default)]
pub(super) struct WorkOutput {
    /// The node's value, or `None` if it has none or nothing would read it.
    pub(super) value: Option<Value>,
    /// The reason why the work is not finished, or `None` if it is.
    pub(super) waiting: Option<String>,
    /// Whether the node must poll while it waits, because no watch event would end the wait.
    pub(super) needs_polling: bool,
}

impl WorkOutput {
    /// Returns the output of work that has finished with `value`.
    pub(super) fn done(value: Value) -> Self {
        Self {
            value: Some(value),
            ..Self::default()
        }
    }

    /// Returns the output of work that has no value yet, and waits for a watch event.
    pub(super) fn waiting(reason: String) -> Self {
        Self {
            waiting: Some(reason),
            ..Self::default()
        }
    }
}

/// The state that all nodes share during one run of a workflow for one primary.
pub(super) struct Run<'a, K> {
    pub(super) graph: &'a Graph<K>,
    pub(super) cx: Context,
    pub(super) primary: Arc<K>,
    /// The value of each node that has run, at the node's index.
    pub(super) values: Vec<OnceLock<Value>>,
    /// A cell that is filled once this run has written the witness, which is the ConfigMap that
    /// later shows whether the primary was deleted with the orphan policy. The cell holds the uid of
    /// the primary's predecessor, if the witness proves that there was one.
    pub(super) witness_written: OnceCell<Option<String>>,
    /// A sentence for each thing that was not deleted, because nothing proves that it is ours.
    pub(super) kept: Mutex<BTreeSet<String>>,
    /// What each node, by its index, has held back because its maintenance window is closed.
    pub(super) held: Mutex<HashMap<usize, String>>,
    /// The objects that a node wants to exist in this run, or is deleting, each with that node's
    /// index. No other node may delete such an object.
    reserved: Mutex<HashMap<ObjectId, usize>>,
    /// A cell that is filled for the first task that deletes, when every node has been applied.
    pub(super) uncertain: OnceLock<Uncertain>,
    /// What the `read` and `read_all` nodes have seen in this run.
    reads: Mutex<Vec<Read>>,
}

/// Identifies an object, whichever version of its kind a node uses.
type ObjectId = (GroupKind, Option<Cluster>, Key);

fn object_id(kind: &Kind, key: &Key) -> ObjectId {
    (GroupKind::of(kind), kind.cluster().cloned(), key.clone())
}

/// The kinds that are written by a node that is blocked, failed or inactive in this run.
///
/// Such a node has not said which objects it wants. It may be about to take over an object from a
/// node that the workflow no longer has, so those objects must not be deleted for these kinds.
pub(super) enum Uncertain {
    Kinds(HashSet<(GroupKind, Option<Cluster>)>),
    /// One of those nodes is a bundle, which could want an object of any kind.
    Everything,
}

/// The objects that one `read` or `read_all` node saw when it ran.
struct Read {
    source_name: String,
    objects: Vec<Snapshot>,
}

impl<'a, K> Run<'a, K> {
    pub(super) fn new(graph: &'a Graph<K>, primary: Arc<K>, cx: Context) -> Self {
        let values = graph.nodes.iter().map(|_| OnceLock::new()).collect();
        Self {
            graph,
            cx,
            primary,
            values,
            witness_written: OnceCell::new(),
            kept: Mutex::default(),
            held: Mutex::default(),
            reserved: Mutex::default(),
            uncertain: OnceLock::new(),
            reads: Mutex::default(),
        }
    }

    /// Returns `true` if the run knows all the objects of `kind` that the workflow's nodes want.
    pub(super) fn may_delete_strays(&self, kind: &Kind) -> bool {
        match self.uncertain.get() {
            Some(Uncertain::Kinds(kinds)) => {
                !kinds.contains(&(GroupKind::of(kind), kind.cluster().cloned()))
            }
            Some(Uncertain::Everything) | None => false,
        }
    }

    /// Returns `true` if the objects that a `read` or `read_all` node saw have changed since.
    ///
    /// Suppose that one node reads an object and a later node writes it. The watch event for that
    /// write is dropped as an echo of our own write, so no trigger would make the first node read
    /// the object again. The caller must ask for another reconcile itself.
    pub(super) async fn has_stale_reads(&self) -> Result<bool, Error> {
        let reads = std::mem::take(&mut *self.reads.lock());
        for read in reads {
            let current = self
                .cx
                .list::<DynamicObject>()
                .related_by(read.source_name)
                .snapshots()
                .await?;
            let versions_now = current.iter().map(Snapshot::version);
            let versions_read = read.objects.iter().map(Snapshot::version);
            if !versions_now.eq(versions_read) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A node together with the run that it takes part in. Each task of the node receives one.
pub(super) struct Job<'a, K> {
    pub(super) run: &'a Run<'a, K>,
    pub(super) node: &'a NodeSpec<K>,
    /// Whether this task may also delete objects that were written by a node that the workflow no
    /// longer has. That is safe only if the run knows all the objects that the current nodes want
    /// of this kind, since one of those nodes might be taking such an object over.
    pub(super) may_delete_strays: bool,
    /// The reason that this task gives for anything that it deletes.
    pub(super) cause: DeletionCause,
}

impl<'a, K> Job<'a, K> {
    pub(super) fn cx(self) -> &'a Context {
        &self.run.cx
    }

    pub(super) fn primary(self) -> &'a K {
        &self.run.primary
    }

    /// Returns the node's index in its workflow.
    pub(super) fn index(self) -> usize {
        self.node.id.index
    }

    /// Reads the cached objects that the node's source links to the primary, and records them for
    /// [`Run::has_stale_reads`].
    pub(super) async fn read<T: AnyObject>(self) -> Result<Vec<T>, Error> {
        let objects = self
            .cx()
            .list::<T>()
            .related_by(self.node.source_name())
            .snapshots()
            .await?;
        self.run.reads.lock().push(Read {
            source_name: self.node.source_name(),
            objects: objects.clone(),
        });
        objects.iter().map(Snapshot::decode).collect()
    }

    /// Runs a readiness check, and reads the schemas that it needs in order to decide.
    pub(super) async fn check_readiness<T>(self, check: impl Fn() -> T) -> Result<T, Error> {
        let cluster = self.node.kind.as_ref().and_then(Kind::cluster);
        let cluster = cluster.or(self.node.cluster.as_ref());
        let schemas = &self.run.graph.schemas;
        schemas.evaluate(self.cx(), cluster, check).await
    }

    /// Reserves an object for this node to write, so that no node deletes it in this run.
    ///
    /// This fails if another node wants the same object, since the two nodes would overwrite each
    /// other's changes.
    pub(super) fn want(self, kind: &Kind, key: &Key) -> Result<(), Error> {
        let holder = *self
            .run
            .reserved
            .lock()
            .entry(object_id(kind, key))
            .or_insert(self.index());
        if holder == self.index() {
            return Ok(());
        }
        let cause = format!("node {:?} wants it too", self.run.graph.nodes[holder].name);
        Err(self
            .usage_error(format!("{kind} {key}"), cause)
            .remedy("give each an object of its own"))
    }

    /// Returns `true` if any node in this run wants the object or has undertaken to delete it.
    pub(super) fn is_reserved(self, kind: &Kind, key: &Key) -> bool {
        let reserved = self.run.reserved.lock();
        reserved.contains_key(&object_id(kind, key))
    }

    /// Reserves an object for this node to delete. Returns `false`, and the caller must leave the
    /// object alone, if any node in this run wants the object or is already deleting it.
    pub(super) fn reserve_for_deletion(self, kind: &Kind, key: &Key) -> bool {
        match self.run.reserved.lock().entry(object_id(kind, key)) {
            Entry::Occupied(_) => false,
            Entry::Vacant(entry) => {
                entry.insert(self.index());
                true
            }
        }
    }

    /// Builds the error for an object that this node asked for but is not allowed to write.
    pub(super) fn usage_error(self, object: impl fmt::Display, cause: impl fmt::Display) -> Error {
        let object = format!("{object} for node {:?}", self.node.name);
        Error::cannot(ErrorKind::Usage, "write", object, cause)
    }
}

impl<K> Clone for Job<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Job<'_, K> {}

/// Runs the futures concurrently, and returns their results in order, or else the first error.
///
/// Every future runs to its end even if another has failed, so that one bad member of a set does
/// not hold up the rest or cancel a request that is under way.
pub(super) async fn run_all<T, E>(
    mut futures: Vec<impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, E> {
    // Most nodes have one object to write and none to prune, and need not pay for a stream.
    if futures.len() < 2 {
        let result = OptionFuture::from(futures.pop()).await;
        return result.into_iter().collect();
    }
    // The futures end in any order, so that one that waits for a busy server holds up no other.
    let mut results: Vec<_> = stream::iter(futures.into_iter().enumerate())
        .map(numbered)
        .buffer_unordered(SET_CONCURRENCY)
        .collect()
        .await;
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

async fn numbered<F: Future>((index, future): (usize, F)) -> (usize, F::Output) {
    (index, future.await)
}
