//! Starts watches, shares them between controllers, and stops them when they are no longer used.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{Scope, Watch};
use crate::object::Cluster;

/// The watches of one run of an operator. Each watch runs for as long as some controller uses it.
pub(crate) struct Registry {
    /// The cluster to watch for kinds that do not name another cluster.
    cluster: Cluster,
    /// Whether watches log their own failures. See [`Registry::report_failures`].
    logs_failures: Arc<AtomicBool>,
    running: Mutex<HashMap<Scope, Weak<Running>>>,
}

/// A watch and the task that keeps its cache current. Dropping this value stops the watch.
pub(crate) struct Running {
    pub(crate) watch: Watch,
    _task: AbortOnDropHandle<()>,
}

impl Registry {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            logs_failures: Arc::default(),
            running: Mutex::default(),
        }
    }

    /// Returns the operator's own cluster.
    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Returns the running watch for `scope`, and starts one if there is none.
    pub(crate) fn acquire(&self, scope: &Scope) -> Arc<Running> {
        let mut all = self.running.lock();
        if let Some(running) = all.get(scope).and_then(Weak::upgrade) {
            return running;
        }
        let watch = Watch::new(scope.clone());
        let reflect = watch
            .clone()
            .reflect(self.cluster.clone(), self.logs_failures.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(reflect));
        let running = Arc::new(Running { watch, _task: task });
        all.retain(|_, running| running.strong_count() > 0);
        all.insert(scope.clone(), Arc::downgrade(&running));
        running
    }

    /// Makes every watch log its own failures from now on.
    ///
    /// Until this is called, the operator's start-up decides whether a failure is a warning or is
    /// fatal. The watches stay quiet meanwhile, so that the user gets only one message.
    pub(crate) fn report_failures(&self) {
        self.logs_failures.store(true, Ordering::Relaxed);
    }

    /// Makes every watch list again. No cache counts as up to date until a list that began after
    /// this call has arrived.
    pub(crate) fn catch_up(&self) {
        let all: Vec<Arc<Running>> = self
            .running
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        for running in all {
            running
                .watch
                .update_status(|status| status.catch_ups_requested += 1);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Handles on the watch can outlive its task, and must not wait for a list that never comes.
        let status = &self.watch.0.status;
        status.send_modify(|status| status.stopped = true);
    }
}
