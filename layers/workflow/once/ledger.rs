//! The state object in which a node that runs once records the keys that it has finished.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use lapstrake::{Error, ErrorKind, Key, Object, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::super::{
    state::{self, FINALIZER, STATE_NODE_ANNOTATION},
    stored::Stored,
    work::Job,
};

/// The member name of a node's ledger, which keeps it apart from the record of an `external` node
/// that once had the same name.
const MEMBER: &str = "(runs)";

/// The field of the ConfigMap that holds the [`Runs`], as JSON.
const FIELD: &str = "runs";

/// Only this many keys are remembered, each of at most this length, so that they fit a ConfigMap.
const MAX_KEYS: usize = 500;
const MAX_KEY_BYTES: usize = 256;

/// What one node has done for one primary.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
struct Runs {
    /// The keys whose work has succeeded, oldest first.
    done: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    failed: Option<Failure>,
}

/// A failed Job that its TTL will delete.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Failure {
    key: String,
    /// The primary's generation when the failure was seen.
    generation: Option<i64>,
    reason: String,
}

/// For each node, the keys that have succeeded but are not saved yet. A failure to write the ledger
/// then does not repeat the work.
#[derive(Default)]
struct Unsaved(Mutex<HashMap<usize, Vec<String>>>);

/// One node's ledger, as it was read and then changed in this run.
pub(super) struct Ledger<'a, K> {
    job: Job<'a, K>,
    stored: Stored<'a>,
    runs: Runs,
}

/// Returns the key for which the node is to run now. A node without `keyed_by` has the empty key.
pub(super) fn current_key<K>(job: Job<'_, K>) -> Result<String> {
    let key = match &job.node.keyed_by {
        Some(key_of) => key_of(job.primary()),
        None => String::new(),
    };
    if key.len() > MAX_KEY_BYTES {
        let length = key.len();
        let message =
            format!("its key has {length} bytes, and the limit is {MAX_KEY_BYTES}; use a hash");
        return Err(message.into());
    }
    Ok(key)
}

fn key_of<K>(job: Job<'_, K>) -> Key {
    state::key_of(job.cx(), &job.node.name, MEMBER)
}

impl<'a, K: Object> Ledger<'a, K> {
    /// Reads the node's ledger.
    ///
    /// A ledger that was restored under the same primary's name is taken back, as the objects that
    /// it speaks of are. One that was copied from another namespace needs a person's confirmation.
    pub(super) async fn read(job: Job<'a, K>) -> Result<Self, Error> {
        Self::from_stored(job, Stored::read(job.cx(), key_of(job)).await?).await
    }

    async fn from_stored(job: Job<'a, K>, mut stored: Stored<'a>) -> Result<Self, Error> {
        stored.release_if_abandoned().await?;
        if !stored.names_our_primary() {
            stored.check_usable(job.primary()).await?;
        }
        let runs = match stored.object() {
            Some(object) => parse(object, &stored.key)?,
            None => Runs::default(),
        };
        let mut ledger = Self { job, stored, runs };
        let unsaved = job.cx().object_state::<Unsaved>();
        for key in unsaved.0.lock().get(&job.index()).into_iter().flatten() {
            ledger.add_done(key);
        }
        Ok(ledger)
    }

    pub(super) fn is_done(&self, key: &str) -> bool {
        self.runs.done.iter().any(|done| done == key)
    }

    /// Reads the ledger again from the API server, and returns `true` if `key` is done after all.
    ///
    /// Call this before starting any work. In a stack without `ReadAfterWriteLayer`, the cache may
    /// not show what the previous reconcile recorded.
    pub(super) async fn refresh_and_check(&mut self, key: &str) -> Result<bool, Error> {
        let stored = Stored::read_from_server(self.job.cx(), key_of(self.job)).await?;
        *self = Self::from_stored(self.job, stored).await?;
        Ok(self.is_done(key))
    }

    /// Returns why the Job for `key` failed, unless the primary's spec has changed since.
    pub(super) fn failure(&self, key: &str) -> Option<&str> {
        let failure = self.runs.failed.as_ref()?;
        let is_current = failure.generation == self.job.primary().meta().generation;
        (failure.key == key && is_current).then_some(&*failure.reason)
    }

    pub(super) fn mark_done(&mut self, key: &str) {
        self.add_done(key);
        self.runs.failed = None;
        let unsaved = self.job.cx().object_state::<Unsaved>();
        let mut unsaved = unsaved.0.lock();
        let keys = unsaved.entry(self.job.index()).or_default();
        if !keys.iter().any(|other| other == key) {
            keys.push(key.into());
        }
    }

    pub(super) fn mark_failed(&mut self, key: &str, reason: String) {
        self.runs.failed = Some(Failure {
            key: key.into(),
            generation: self.job.primary().meta().generation,
            reason,
        });
    }

    fn add_done(&mut self, key: &str) {
        if self.is_done(key) {
            return;
        }
        if self.runs.done.len() >= MAX_KEYS {
            self.runs.done.remove(0);
        }
        self.runs.done.push(key.into());
    }

    /// Writes the ledger, which also repairs its marks. It exists from the node's first run on, so
    /// that later reconciles find it in the cache.
    pub(super) async fn save(&self) -> Result<()> {
        let cx = self.job.cx();
        let mut object = state::empty_object(cx, &self.stored.key);
        let node = self.job.node.name.clone();
        object
            .annotations_mut()
            .insert(STATE_NODE_ANNOTATION.into(), node);
        object.finalizers_mut().push(FINALIZER.into());
        object.data = Some(BTreeMap::from([
            ("member".into(), MEMBER.into()),
            (FIELD.into(), serde_json::to_string(&self.runs)?),
        ]));
        self.stored.write(object).await?;
        cx.object_state::<Unsaved>()
            .0
            .lock()
            .remove(&self.job.index());
        Ok(())
    }

    /// Deletes the ledger of a primary that is being deleted, so that a new primary of the same name
    /// does the work again. A primary that is orphaning its dependents leaves the ledger with them.
    pub(super) async fn discard(job: Job<'a, K>, is_orphaning: bool) -> Result<(), Error> {
        if !is_orphaning {
            Stored::read(job.cx(), key_of(job)).await?.delete().await?;
        }
        Ok(())
    }
}

/// Decodes a ledger. A damaged one is an error, because taking it for empty would repeat the work.
fn parse(object: &ConfigMap, key: &Key) -> Result<Runs, Error> {
    let text = object.data.as_ref().and_then(|data| data.get(FIELD));
    let runs = text.and_then(|text| serde_json::from_str(text).ok());
    runs.ok_or_else(|| {
        let cause = "it is damaged, so it is not known which work has been done";
        Error::cannot(ErrorKind::Decode, "use the state in ConfigMap", key, cause)
            .remedy("restore it or, to run the work again, remove its finalizer and delete it")
    })
}
