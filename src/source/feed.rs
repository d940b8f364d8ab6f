//! Turns the changes that one watch reports into triggers in one controller's queue.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{Link, Route, Sources};
use crate::{
    cache::{Change, Query, Scope, Subscriber, Watch, WatchStatus},
    object::{Key, Snapshot},
    queue::{Departure, Hold, Lane, Queue, Trigger},
};

/// One controller's subscription to one watch.
pub(super) struct Feed {
    pub(super) sources: Weak<Sources>,
    /// The scope of the watch.
    pub(super) scope: Scope,
    /// All the controller's routes that share the watch. Each change is sent along every route.
    pub(super) routes: RwLock<Vec<Arc<Route>>>,
    /// Whether this feed was started when a watch of primaries was stopped, so that the queue may
    /// know primaries in its scope that it has not delivered itself.
    pub(super) replaces_primaries: bool,
    /// The hold that this feed has put on the queue, while its cache is not up to date.
    pub(super) hold: Mutex<Option<Hold>>,
}

impl Feed {
    /// Makes the right primaries wait for `watch`, or none once this feed has left its watch.
    pub(super) fn update_hold(&self, sources: &Sources, watch: Option<&Watch>) {
        // The status is read under the lock, so that an older status cannot overtake a newer one.
        let mut hold = self.hold.lock();
        let wanted = watch.and_then(|watch| self.hold_for(sources, &watch.status()));
        if *hold == wanted {
            return;
        }
        sources.queue.update(|queue, now| {
            if let Some(new) = &wanted {
                queue.hold(new);
            }
            if let Some(old) = &*hold {
                queue.release(old, now);
            }
        });
        *hold = wanted;
    }

    /// Works out which primaries must wait while the watch has this `status`.
    ///
    /// A primary waits for the caches of its own namespace, and for the caches that all primaries
    /// share. A source that a reconcile has added to the running controller delays no primary.
    /// Instead, each read of that source waits until its cache is up to date.
    fn hold_for(&self, sources: &Sources, status: &WatchStatus) -> Option<Hold> {
        if status.is_up_to_date() {
            return None;
        }
        let mut hold = None;
        for route in self.routes.read().iter() {
            if sources.is_added(route) {
                continue;
            }
            // A watch serves every primary, unless it is one of those that are started for each of
            // the controller's namespaces.
            let (Some(namespace), None) = (&self.scope.namespace, &route.namespaces) else {
                return Some(Hold::All);
            };
            if sources.primary.is_namespaced() {
                hold = Some(Hold::Namespace(namespace.clone()));
                continue;
            }
            // A cluster-scoped primary uses the caches of all the controller's namespaces. One
            // namespace whose watch is refused, for example with 403, must not block it.
            let is_refused = status.failure.is_some() && !status.disconnected;
            if !is_refused {
                return Some(Hold::All);
            }
        }
        hold
    }

    /// Returns what can be concluded when a primary disappears from this watch. If the watch has a
    /// selector, the primary may still exist and merely have stopped matching.
    fn departure(&self) -> Departure {
        if self.scope.has_selector() {
            Departure::Unknown
        } else {
            Departure::Deleted
        }
    }

    /// Triggers, with low priority, the primaries that `objects` are or belong to. If
    /// `removes_others` is set, the other primaries in this watch's namespace leave the queue.
    fn trigger_backlog(&self, objects: &[Snapshot], removes_others: bool) {
        let Some(sources) = self.sources.upgrade() else {
            return;
        };
        let routes = self.routes.read().clone();
        let holds_primaries = routes.iter().any(|route| route.is_primary());
        let has_started = sources.queue.update(|queue, now| {
            if holds_primaries {
                if removes_others {
                    self.remove_unlisted_primaries(queue, objects, now);
                }
                for object in objects {
                    queue.observe(object, now);
                    queue.trigger(object.key(), Trigger::Relisted, Lane::Backlog, now);
                }
            }
            queue.has_started()
        });
        // Before the first reconcile, every primary is already waiting for one that will see this list.
        if !has_started {
            return;
        }

        // Mappings run users' code and read caches, so the queue is not locked while they run.
        let mut keys = Vec::new();
        for route in &routes {
            for object in objects {
                keys.extend(primaries_of(&sources, route, object));
            }
        }
        sources.queue.update(|queue, now| {
            for key in &keys {
                queue.trigger(key, Trigger::Relisted, Lane::Backlog, now);
            }
        });
    }

    /// Removes from the queue the primaries that are in this watch's namespace but not in `listed`.
    ///
    /// The queue can know such primaries if this watch replaces another, as when a watch of every
    /// namespace replaces the watches of single namespaces.
    fn remove_unlisted_primaries(&self, queue: &mut Queue, listed: &[Snapshot], now: Instant) {
        let listed_uids: HashSet<&str> = listed.iter().map(Snapshot::uid).collect();
        let namespace = self.scope.namespace.as_deref();
        let missing: Vec<Snapshot> = queue
            .primaries()
            .filter(|known| namespace.is_none() || known.key().namespace() == namespace)
            .filter(|known| !listed_uids.contains(known.uid()))
            .cloned()
            .collect();
        for last in &missing {
            queue.depart(last, self.departure(), now);
        }
    }
}

impl Subscriber for Feed {
    fn listed(&self, objects: &[Snapshot]) {
        self.trigger_backlog(objects, self.replaces_primaries);
    }

    fn gained(&self, objects: &[Snapshot]) {
        self.trigger_backlog(objects, false);
    }

    fn changed(&self, change: &Change, event: Option<&Snapshot>) {
        let Some(sources) = self.sources.upgrade() else {
            return;
        };
        let mut keys = Vec::new();
        let mut is_primary = false;
        let mut passes_primary_filter = false;
        for route in self.routes.read().iter() {
            match route.link {
                Link::Primary => {
                    is_primary = true;
                    passes_primary_filter = route.admits(change);
                }
                Link::Namespaces => sources.changed.notify_one(),
                Link::Owner | Link::Mapped(..) | Link::Referred(..) => {
                    let map = |object| primaries_of(&sources, route, object);
                    let old = change.old.as_ref().map(map);
                    let new = change.new.as_ref().map(map);
                    // If the change links the secondary to other primaries, the old and the new
                    // ones are triggered even if the source's filter rejects the change.
                    if old != new || route.admits(change) {
                        keys.extend(old.unwrap_or_default());
                        keys.extend(new.unwrap_or_default());
                    }
                }
            }
        }

        keys.sort_unstable();
        keys.dedup();
        let lane = Lane::for_change_to(keys.len());
        let trigger = trigger_for(change, event);
        // Several routes can lead to the same primary, so all the triggers are added under one
        // lock. A reconcile that started between two copies would be followed by a needless second.
        sources.queue.update(|queue, now| {
            if is_primary {
                if let Some(new) = &change.new {
                    let must_reconcile = queue.observe(new, now);
                    if must_reconcile || passes_primary_filter {
                        queue.trigger(new.key(), trigger.clone(), Lane::Fresh, now);
                    }
                } else if let Some(last) = event.or(change.old.as_ref()) {
                    queue.depart(last, self.departure(), now);
                }
            }
            for key in &keys {
                queue.trigger(key, trigger.clone(), lane, now);
            }
        });
    }

    fn changes_unknown(&self) {
        if let Some(sources) = self.sources.upgrade() {
            sources
                .queue
                .update(|queue, now| queue.trigger_all(&Trigger::Relisted, now));
        }
    }

    fn recovered(&self) {
        if let Some(sources) = self.sources.upgrade() {
            sources.queue.update(|queue, now| queue.retry_now(now));
        }
    }

    fn status_changed(&self, watch: &Watch) {
        let Some(sources) = self.sources.upgrade() else {
            return;
        };
        self.update_hold(&sources, Some(watch));
        let selects_namespaces = |route: &Arc<Route>| matches!(route.link, Link::Namespaces);
        if self.routes.read().iter().any(selects_namespaces) {
            sources.changed.notify_one();
        }
    }
}

/// Returns the trigger that describes `change`. `event` is the object in the watch event, or `None`
/// if a relist found the change.
fn trigger_for(change: &Change, event: Option<&Snapshot>) -> Trigger {
    let Some(object) = event else {
        return Trigger::Relisted;
    };
    let target = object.target().clone();
    if change.new.is_none() {
        return Trigger::Deleted { target };
    }
    let version = object.version().clone();
    Trigger::Changed { target, version }
}

/// Returns the keys of the primaries to which `route` links the secondary `object`.
fn primaries_of(sources: &Sources, route: &Route, object: &Snapshot) -> Vec<Key> {
    match &route.link {
        Link::Primary | Link::Namespaces => Vec::new(),
        Link::Owner => object.owner_keys(&sources.primary),
        Link::Mapped(mapper, _) => mapper(object),
        Link::Referred(_, index) => {
            let query = Query::Index(index.clone(), object.key().to_string().into());
            let view = sources.view();
            view.primaries
                .iter()
                .flat_map(|watch| watch.find(None, &query).objects)
                .map(|primary| primary.key().clone())
                .collect()
        }
    }
}
