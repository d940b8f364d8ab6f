use std::sync::Arc;

use crate::{
    Key, Kind, Snapshot, Trigger,
    queue::{Lane, SharedQueue},
    watch::{Change, Origin, Subscriber},
};

/// Carries the changes of one kind to a controller's queue.
pub(super) struct Feed {
    pub(super) queue: Arc<SharedQueue>,
    pub(super) is_primary: bool,
    /// The kind of the primaries, if they own objects of this kind.
    pub(super) owned_by: Option<Kind>,
}

impl Subscriber for Feed {
    fn changed(&self, change: &Change, origin: Origin<'_>) {
        let (trigger, lane) = match origin {
            Origin::FirstList => (Trigger::Relisted, Lane::Backlog),
            Origin::Relist => (Trigger::Relisted, Lane::Fresh),
            Origin::Event(object) => {
                let (target, version) = (object.target().clone(), object.version().clone());
                let changed = change.new.is_some();
                (if changed { Trigger::Changed { target, version } } else { Trigger::Deleted { target } }, Lane::Fresh)
            }
        };
        // Old and new both: a primary must hear that a secondary has moved away.
        let sides = || change.old.iter().chain(&change.new);
        let owners = self.owned_by.iter().flat_map(|primary| sides().flat_map(|object| owners(object, primary)));
        // All under one lock. A pass that started between two copies of a trigger would be followed by another.
        self.queue.update(|queue, now| {
            match (&change.old, &change.new) {
                (_, Some(new)) if self.is_primary => {
                    queue.observe(new);
                    queue.trigger(new.key(), trigger.clone(), lane, now);
                }
                (Some(old), None) if self.is_primary => queue.remove(old.key()),
                _ => {}
            }
            owners.for_each(|key| queue.trigger(&key, trigger.clone(), lane, now));
        });
    }

    fn doubt_everything(&self) {
        self.queue.update(|queue, now| queue.trigger_all(&Trigger::Relisted, now));
    }
}

/// By name and not by uid, so that a re-created primary hears of what its predecessor left.
fn owners<'a>(object: &'a Snapshot, primary: &'a Kind) -> impl Iterator<Item = Key> + 'a {
    let namespace = object.key().namespace().filter(|_| primary.is_namespaced());
    let owners = object.owners().iter().filter(|owner| primary.is(&owner.api_version, &owner.kind));
    owners.map(move |owner| Key::new(namespace, &owner.name))
}
