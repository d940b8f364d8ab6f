//! Shares the queue between tasks, and wakes the dispatcher, which starts reconciles.

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Queue, QueueConfig};

/// A [`Queue`] behind a lock, for use by a controller's watches, reconciles and dispatcher.
pub(crate) struct SharedQueue {
    queue: Mutex<Queue>,
    /// Wakes the dispatcher.
    changed: Notify,
}

impl SharedQueue {
    pub(crate) fn new(config: QueueConfig) -> Self {
        Self {
            queue: Mutex::new(Queue::new(config, fastrand::u64(..))),
            changed: Notify::new(),
        }
    }

    /// Calls `change` with the locked queue and the current time. Then wakes the dispatcher if a
    /// reconcile can start, or if what the dispatcher is waiting for has changed.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Queue, Instant) -> T) -> T {
        let mut queue = self.queue.lock();
        let now = Instant::now();
        let could_start = queue.can_start();
        let old_wake_up = queue.next_wake_up();
        let result = change(&mut queue, now);
        let must_notify = could_start || queue.can_start() || queue.next_wake_up() != old_wake_up;
        drop(queue);
        if must_notify {
            self.changed.notify_one();
        }
        result
    }

    /// Calls `look` with the locked queue and the current time, and does not wake the dispatcher.
    ///
    /// This is for the dispatcher itself, and for callers that cannot make a reconcile due.
    pub(crate) fn with<T>(&self, look: impl FnOnce(&mut Queue, Instant) -> T) -> T {
        look(&mut self.queue.lock(), Instant::now())
    }

    /// Waits until [`SharedQueue::update`] makes a change that the dispatcher must look at.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }
}
