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

/// The watches of one run of an operator. Each runs for as long as some controller uses it.
pub(crate) struct Registry {
    cluster: Cluster,
    reporting: Arc<AtomicBool>,
    running: Mutex<HashMap<Scope, Weak<Running>>>,
}

pub(crate) struct Running {
    pub(crate) watch: Watch,
    _task: AbortOnDropHandle<()>,
}

impl Registry {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            reporting: Arc::default(),
            running: Mutex::default(),
        }
    }

    pub(crate) fn acquire(&self, scope: &Scope) -> Arc<Running> {
        let mut all = self.running.lock();
        if let Some(running) = all.get(scope).and_then(Weak::upgrade) {
            return running;
        }
        let watch = Watch::new(scope.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(
            watch
                .clone()
                .reflect(self.cluster.clone(), self.reporting.clone()),
        ));
        let running = Arc::new(Running { watch, _task: task });
        all.retain(|_, running| running.strong_count() > 0);
        all.insert(scope.clone(), Arc::downgrade(&running));
        running
    }

    /// Lets watches log their failures, once start-up no longer speaks for them.
    pub(crate) fn report_failures(&self) {
        self.reporting.store(true, Ordering::Relaxed);
    }

    /// Makes every cache count as behind until a list that starts after now is in.
    pub(crate) fn catch_up(&self) {
        let all: Vec<Arc<Running>> = self
            .running
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        for running in all {
            running.watch.update_status(|status| status.wanted += 1);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.watch
            .0
            .status
            .send_modify(|status| status.stopped = true);
    }
}
