//! Watches single objects that belong to someone else and stand in a primary's way.
//!
//! No source links such an object to the primary, and a filtered cache may not hold it at all.
//! Without a watch of its own, its removal would go unnoticed until the primary's next retry.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{sync::Semaphore, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    cache::{Change, Registry, Scope, Subscriber, Watch},
    object::{Key, Snapshot, escape},
    queue::{Lane, SharedQueue, Trigger},
};

/// One controller watches at most this many obstacles. Other primaries wait for their retries.
const MAX_WATCHES: usize = 256;

/// A watch ends after this long, in case the primary no longer wants the name. If it still does, its
/// next retry starts another watch.
const LIFETIME: Duration = Duration::from_secs(3600);

/// Starts the watches on one controller's obstacles.
pub(crate) struct Obstacles {
    registry: Arc<Registry>,
    queue: Weak<SharedQueue>,
    room: Arc<Semaphore>,
}

/// The watch on one obstacle. Dropping it ends the watch.
pub(crate) struct ObstacleWatch {
    is_spent: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl ObstacleWatch {
    /// Returns `true` if the watch no longer looks at its obstacle.
    pub(crate) fn is_spent(&self) -> bool {
        self.is_spent.load(Ordering::Acquire)
    }
}

impl Obstacles {
    pub(crate) fn new(registry: Arc<Registry>, queue: &Arc<SharedQueue>) -> Self {
        Self {
            registry,
            queue: Arc::downgrade(queue),
            room: Arc::new(Semaphore::new(MAX_WATCHES)),
        }
    }

    /// Triggers `primary` once, as soon as `obstacle` is deleted, replaced or given other owners.
    /// Returns `None` if there is no room for another watch.
    pub(crate) fn watch(&self, obstacle: &Snapshot, primary: Key) -> Option<ObstacleWatch> {
        let permit = self.room.clone().try_acquire_owned().ok()?;
        let key = obstacle.key();
        let scope = Scope {
            namespace: key.namespace().map(Into::into),
            fields: format!("metadata.name={}", escape(key.name()))
                .parse()
                .ok()?,
            metadata_only: true,
            ..Scope::all(obstacle.target().kind().clone())
        };
        let running = self.registry.acquire(&scope);
        let sentinel = Arc::new(Sentinel {
            obstacle: obstacle.reduced(None),
            released: CancellationToken::new(),
        });
        let queue = self.queue.clone();
        let is_spent = Arc::new(AtomicBool::new(false));
        let task_is_spent = is_spent.clone();
        let task = tokio::spawn(async move {
            let _permit = permit;
            running.watch.join(sentinel.clone());
            let is_released = timeout(LIFETIME, sentinel.released.cancelled())
                .await
                .is_ok();
            running.watch.leave(&*sentinel);
            // The triggered reconcile can run on another thread before this task has ended. If it
            // finds the name taken again, it must already see that it needs a new watch.
            task_is_spent.store(true, Ordering::Release);
            if is_released && let Some(queue) = queue.upgrade() {
                queue.update(|queue, now| {
                    queue.trigger(&primary, Trigger::External, Lane::Fresh, now)
                });
            }
        });
        Some(ObstacleWatch {
            is_spent,
            _task: AbortOnDropHandle::new(task),
        })
    }
}

/// Compares each state that the watch delivers with the state in which the obstacle was found.
struct Sentinel {
    obstacle: Snapshot,
    released: CancellationToken,
}

impl Sentinel {
    /// Other changes are ignored, because the object's owner may be writing it all the time.
    fn compare(&self, now: Option<&Snapshot>) {
        let is_unchanged = now.is_some_and(|now| {
            let owners_now = now.owners().iter().map(|owner| &owner.uid);
            let owners_then = self.obstacle.owners().iter().map(|owner| &owner.uid);
            now.uid() == self.obstacle.uid()
                && now.is_terminating() == self.obstacle.is_terminating()
                && owners_now.eq(owners_then)
        });
        if !is_unchanged {
            self.released.cancel();
        }
    }
}

impl Subscriber for Sentinel {
    fn listed(&self, objects: &[Snapshot]) {
        self.compare(objects.first());
    }

    fn changed(&self, change: &Change, _: Option<&Snapshot>) {
        self.compare(change.new.as_ref());
    }

    fn changes_unknown(&self) {
        self.released.cancel();
    }

    fn recovered(&self) {}

    fn status_changed(&self, _: &Watch) {}
}
