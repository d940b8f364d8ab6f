//! Lets code outside a controller request reconciles.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{
    object::Key,
    queue::{Lane, SharedQueue, Trigger},
};

/// A handle through which application code, such as a webhook's handler, requests reconciles.
///
/// Give a clone to [`Controller::notified_by`](crate::Controller::notified_by). Clones are cheap.
/// A call never blocks, and several requests for one primary merge into one reconcile. Calls do
/// nothing while the controller is not running, since it reconciles every primary when it starts.
///
/// ```
/// let notifier = lapstrake::Notifier::new();
/// notifier.notify(&lapstrake::Key::new(Some("default"), "my-site"));
/// ```
#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<Vec<Weak<SharedQueue>>>>);

impl Notifier {
    /// Creates a notifier that is not yet connected to any controller.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requests a reconcile of the primary at `key`. Does nothing if there is no such primary.
    pub fn notify(&self, key: &Key) {
        for queue in self.queues() {
            queue.update(|queue, now| queue.trigger(key, Trigger::External, Lane::Fresh, now));
        }
    }

    /// Requests a reconcile of every primary. These reconciles have a lower priority than those
    /// that a change to an object causes.
    pub fn notify_all(&self) {
        for queue in self.queues() {
            queue.update(|queue, now| queue.trigger_all(&Trigger::External, now));
        }
    }

    /// Sends later requests to `queue` too, for as long as that queue exists.
    pub(crate) fn attach(&self, queue: &Arc<SharedQueue>) {
        let mut queues = self.0.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    }

    /// Returns the queues of the attached controllers that are still running.
    fn queues(&self) -> Vec<Arc<SharedQueue>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}
