use std::sync::Arc;

use crate::{
    Key, Kind, Snapshot, Trigger,
    queue::{Lane, SharedQueue},
    watch::{Change, Origin, Subscriber},
};

/// Carries a watch's changes to a controller's queue.
pub(super) struct Feed {
    pub(super) queue: Arc<SharedQueue>,
    pub(super) role: Role,
}

pub(super) enum Role {
    Primary,
    OwnedBy(Kind),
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
        match (&self.role, &change.old, &change.new) {
            (Role::Primary, _, Some(new)) => self.queue.update(|queue, now| {
                queue.observe(new);
                queue.trigger(new.key(), trigger, lane, now);
            }),
            (Role::Primary, Some(old), None) => self.queue.update(|queue, _| queue.remove(old.key())),
            (Role::Primary, None, None) => {}
            // Old and new both: a primary must hear that a secondary has moved away.
            (Role::OwnedBy(primary), old, new) => {
                for key in old.iter().chain(new).flat_map(|object| owners(object, primary)) {
                    self.queue.update(|queue, now| queue.trigger(&key, trigger.clone(), lane, now));
                }
            }
        }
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
