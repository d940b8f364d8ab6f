use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Queue, QueueConfig};

/// The queue as watches, passes and the dispatcher share it.
pub(crate) struct SharedQueue {
    queue: Mutex<Queue>,
    changed: Notify,
}

impl SharedQueue {
    pub(crate) fn new(config: QueueConfig) -> Self {
        Self {
            queue: Mutex::new(Queue::new(config, fastrand::u64(..))),
            changed: Notify::new(),
        }
    }

    /// Changes the queue, and tells the dispatcher if it has anything to do about that.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Queue, Instant) -> T) -> T {
        let (result, is_news) = self.with(|queue, now| {
            let before = queue.outlook();
            let result = change(queue, now);
            (result, queue.can_start() || queue.outlook() != before)
        });
        if is_news {
            self.changed.notify_one();
        }
        result
    }

    /// For the dispatcher itself, and for those who only look.
    pub(crate) fn with<T>(&self, look: impl FnOnce(&mut Queue, Instant) -> T) -> T {
        look(&mut self.queue.lock(), Instant::now())
    }

    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }
}
