//! What a kind of node does, and what it is given to do it with.

use std::{
    collections::hash_map::Entry,
    fmt,
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream,
};
use kube::api::DynamicObject;
use lapstrake::{AnyObject, Context, Error, ErrorKind, Key, Kind, Result, Snapshot};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{
    graph::{Graph, Spec},
    node::Value,
};

/// How many members of one set are worked on at once.
const SET_CONCURRENCY: usize = 16;

pub(super) trait Work<K>: Send + Sync + 'static {
    /// Makes the world match. It says what it wants, through [`Job::want`], before it writes.
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<Made>>;

    /// Deletes what the node has made and nobody wants in this run. It waits for what is left, which is its value.
    fn remove<'a>(&'a self, _: Job<'a, K>) -> BoxFuture<'a, Result<Made>> {
        std::future::ready(Ok(Made::default())).boxed()
    }
}

/// The work of a node that makes nothing.
pub(super) fn work_fn<K>(
    apply: impl for<'a> Fn(Job<'a, K>) -> BoxFuture<'a, Result<Made>> + Send + Sync + 'static,
) -> impl Work<K> {
    struct WorkFn<F>(F);

    impl<K, F: for<'a> Fn(Job<'a, K>) -> BoxFuture<'a, Result<Made>> + Send + Sync + 'static>
        Work<K> for WorkFn<F>
    {
        fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<Made>> {
            self.0(job)
        }
    }

    WorkFn(apply)
}

#[derive(Default)]
pub(super) struct Made {
    pub(super) value: Option<Value>,
    /// Why it is not done.
    pub(super) waiting: Option<String>,
    /// Whether no watch would show the end of that wait.
    pub(super) unwatched: bool,
}

impl Made {
    pub(super) fn of(value: Value) -> Self {
        Self {
            value: Some(value),
            ..Self::default()
        }
    }

    pub(super) fn waiting(reason: String) -> Self {
        Self {
            waiting: Some(reason),
            ..Self::default()
        }
    }
}

/// One run of a workflow over one primary.
pub(super) struct Run<'a, K> {
    pub(super) graph: &'a Graph<K>,
    pub(super) cx: Context,
    pub(super) primary: Arc<K>,
    pub(super) values: Vec<OnceLock<Value>>,
    pub(super) witness: OnceCell<()>,
    /// Each object that a node has asked for, or has taken it upon itself to delete.
    taken: Mutex<HashMap<(Kind, Key), usize>>,
    /// What the nodes that read have seen, by source.
    seen: Mutex<Vec<(String, Vec<Snapshot>)>>,
}

impl<'a, K> Run<'a, K> {
    pub(super) fn new(graph: &'a Graph<K>, primary: Arc<K>, cx: Context) -> Self {
        let values = graph.nodes.iter().map(|_| OnceLock::new()).collect();
        Self {
            graph,
            cx,
            primary,
            values,
            witness: OnceCell::new(),
            taken: Mutex::default(),
            seen: Mutex::default(),
        }
    }

    /// Whether a later node has changed what an earlier one read. No trigger would tell: that change is our own.
    pub(super) async fn has_stale_reads(&self) -> Result<bool, Error> {
        let seen = std::mem::take(&mut *self.seen.lock());
        for (source, then) in seen {
            let now = self
                .cx
                .list::<DynamicObject>()
                .related_by(source)
                .snapshots()
                .await?;
            if !now
                .iter()
                .map(Snapshot::version)
                .eq(then.iter().map(Snapshot::version))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// One node's part in a run.
pub(super) struct Job<'a, K> {
    pub(super) run: &'a Run<'a, K>,
    pub(super) node: &'a Spec<K>,
    /// Whether every node of its kind has said what it wants, so that the rest of that kind is unwanted.
    pub(super) sweeps: bool,
}

impl<'a, K> Job<'a, K> {
    pub(super) fn cx(self) -> &'a Context {
        &self.run.cx
    }

    pub(super) fn primary(self) -> &'a K {
        &self.run.primary
    }

    pub(super) fn index(self) -> usize {
        self.node.id.index
    }

    /// Reads what the node's source links to the primary.
    pub(super) async fn read<T: AnyObject>(self) -> Result<Vec<T>, Error> {
        let objects = self
            .cx()
            .list::<T>()
            .related_by(self.node.source_name())
            .snapshots()
            .await?;
        self.run
            .seen
            .lock()
            .push((self.node.source_name(), objects.clone()));
        objects.iter().map(Snapshot::decode).collect()
    }

    /// Fails if another node wants the object too.
    pub(super) fn want(self, kind: &Kind, key: &Key) -> Result<(), Error> {
        let first = *self
            .run
            .taken
            .lock()
            .entry((kind.clone(), key.clone()))
            .or_insert(self.index());
        if first == self.index() {
            return Ok(());
        }
        let cause = format!("node {:?} wants it too", self.run.graph.nodes[first].name);
        Err(self
            .refuse(format!("{kind} {key}"), cause)
            .remedy("give each an object of its own"))
    }

    pub(super) fn is_wanted(self, kind: &Kind, key: &Key) -> bool {
        self.run
            .taken
            .lock()
            .contains_key(&(kind.clone(), key.clone()))
    }

    /// Whether this node is the one to delete an object: nobody wants it, and nobody else is deleting it.
    pub(super) fn take(self, kind: &Kind, key: &Key) -> bool {
        match self.run.taken.lock().entry((kind.clone(), key.clone())) {
            Entry::Occupied(_) => false,
            Entry::Vacant(entry) => *entry.insert(self.index()) == self.index(),
        }
    }

    pub(super) fn refuse(self, object: impl fmt::Display, cause: impl fmt::Display) -> Error {
        Error::cannot(
            ErrorKind::Usage,
            "write",
            format!("{object} for node {:?}", self.node.name),
            cause,
        )
    }
}

impl<K> Clone for Job<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Job<'_, K> {}

/// Runs the work on all the members of a set to its end, and gives their results in order, or the first failure.
pub(super) async fn for_all<T, E>(
    mut members: Vec<impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, E> {
    if members.len() < 2 {
        // Most nodes have one object, and nothing to prune.
        return OptionFuture::from(members.pop())
            .await
            .into_iter()
            .collect();
    }
    stream::iter(members)
        .buffered(SET_CONCURRENCY)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .collect()
}
