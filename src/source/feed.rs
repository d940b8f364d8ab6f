use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

use parking_lot::RwLock;

use super::{Link, Route, Sources};
use crate::{
    cache::{Change, Query, Scope, Subscriber},
    object::{Key, Snapshot},
    queue::{Departure, Lane, Trigger},
};

/// Carries the changes of one watch to one controller's queue, along all the routes that share the watch.
pub(super) struct Feed {
    pub(super) sources: Weak<Sources>,
    pub(super) scope: Scope,
    pub(super) routes: RwLock<Vec<Arc<Route>>>,
}

impl Feed {
    /// What is not in a watch with a selector may only have left it.
    fn departure(&self) -> Departure {
        if self.scope.has_selector() {
            Departure::Unknown
        } else {
            Departure::Deleted
        }
    }
}

impl Subscriber for Feed {
    fn listed(&self, objects: &[Snapshot]) {
        let Some(sources) = self.sources.upgrade() else {
            return;
        };
        let routes = self.routes.read().clone();
        let is_primary = routes
            .iter()
            .any(|route| matches!(route.link, Link::Primary));
        sources.queue.update(|queue, now| {
            if is_primary {
                // This watch may be taking over from one of another width.
                let listed: HashSet<&str> = objects.iter().map(Snapshot::uid).collect();
                let is_within = |known: &&Snapshot| {
                    self.scope.namespace.is_none()
                        || self.scope.namespace.as_deref() == known.key().namespace()
                };
                let missing: Vec<Snapshot> = queue
                    .primaries()
                    .filter(is_within)
                    .filter(|known| !listed.contains(known.uid()))
                    .cloned()
                    .collect();
                missing
                    .iter()
                    .for_each(|last| queue.depart(last, self.departure(), now));
                for object in objects {
                    queue.observe(object, now);
                    queue.trigger(object.key(), Trigger::Relisted, Lane::Backlog, now);
                }
            }
        });
        let keys: Vec<Key> = routes
            .iter()
            .flat_map(|route| {
                objects
                    .iter()
                    .flat_map(|object| primaries_of(&sources, route, object))
            })
            .collect();
        sources.queue.update(|queue, now| {
            keys.iter()
                .for_each(|key| queue.trigger(key, Trigger::Relisted, Lane::Backlog, now))
        });
    }

    fn changed(&self, change: &Change, event: Option<&Snapshot>) {
        let Some(sources) = self.sources.upgrade() else {
            return;
        };
        let (mut keys, mut as_primary) = (Vec::new(), None);
        for route in self.routes.read().iter() {
            match route.link {
                Link::Primary => as_primary = Some(route.admits(change)),
                Link::Namespaces => sources.changed.notify_one(),
                _ => {
                    let [old, new] = [&change.old, &change.new].map(|side| {
                        side.as_ref()
                            .map(|object| primaries_of(&sources, route, object))
                    });
                    if old != new || route.admits(change) {
                        keys.extend(old.into_iter().chain(new).flatten());
                    }
                }
            }
        }
        let trigger = match (event, &change.new) {
            (None, _) => Trigger::Relisted,
            (Some(object), None) => Trigger::Deleted {
                target: object.target().clone(),
            },
            (Some(object), Some(_)) => Trigger::Changed {
                target: object.target().clone(),
                version: object.version().clone(),
            },
        };
        // All under one lock. A pass that started between two copies of a trigger would be followed by another.
        sources.queue.update(|queue, now| {
            match (as_primary, &change.new, event.or(change.old.as_ref())) {
                (Some(admitted), Some(new), _) => {
                    keys.extend((queue.observe(new, now) || admitted).then(|| new.key().clone()));
                }
                (Some(_), None, Some(last)) => queue.depart(last, self.departure(), now),
                _ => {}
            }
            keys.iter()
                .for_each(|key| queue.trigger(key, trigger.clone(), Lane::Fresh, now));
        });
    }

    fn doubt_everything(&self) {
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

    fn status_changed(&self) {
        if let Some(sources) = self.sources.upgrade() {
            sources.changed.notify_one();
        }
    }
}

fn primaries_of(sources: &Sources, route: &Route, object: &Snapshot) -> Vec<Key> {
    match &route.link {
        Link::Primary | Link::Namespaces => Vec::new(),
        // By name and not by uid, so that a re-created primary hears of what its predecessor left.
        Link::Owner => {
            let primary = &sources.primary;
            let namespace = object.key().namespace().filter(|_| primary.is_namespaced());
            let owners = object
                .owners()
                .iter()
                .filter(|owner| primary.is(&owner.api_version, &owner.kind));
            owners
                .map(|owner| Key::new(namespace, &owner.name))
                .collect()
        }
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
