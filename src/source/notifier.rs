use std::{
    fmt,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{
    object::Key,
    queue::{Lane, SharedQueue, Trigger},
};

/// Lets application code, such as a webhook's handler, ask for passes. Cheap to clone.
///
/// Give it to [`Controller::notified_by`](crate::Controller::notified_by). A call never blocks, and calls for one
/// primary merge. While the controller is not running they do nothing: start-up gives every primary a pass anyway.
///
/// ```
/// let notifier = lapstrake::Notifier::new();
/// notifier.notify(&lapstrake::Key::new(Some("default"), "my-site"));
/// ```
#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<Vec<Weak<SharedQueue>>>>);

impl Notifier {
    /// A notifier with no controller yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for a pass over the primary at `key`, if there is one.
    pub fn notify(&self, key: &Key) {
        self.queues().iter().for_each(|queue| {
            queue.update(|queue, now| queue.trigger(key, Trigger::External, Lane::Fresh, now))
        });
    }

    /// Asks for a pass over every primary. Fresh changes go first.
    pub fn notify_all(&self) {
        self.queues().iter().for_each(|queue| {
            queue.update(|queue, now| queue.trigger_all(&Trigger::External, now))
        });
    }

    pub(crate) fn attach(&self, queue: &Arc<SharedQueue>) {
        let mut queues = self.0.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    }

    fn queues(&self) -> Vec<Arc<SharedQueue>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}
