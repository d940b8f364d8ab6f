//! Finds out that an object is hot, and remembers it from one write to the next.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{OWNER_REFERENCES, apply::Served, sections};
use crate::object::{Key, Kind, Snapshot, Target};

/// For this long after a conflict has shown an object to be hot, writes to it go straight to a guard.
///
/// Guarded writes do not extend the time. Their echoes trigger reconciles, so a handler that writes
/// something new each time would otherwise keep its object hot by itself.
const HOT_FOR: Duration = Duration::from_secs(5);

/// Until this long after that conflict, one more conflict is enough to show that the object is hot.
const WARM_FOR: Duration = Duration::from_secs(300);

/// One primary remembers at most this many hot objects.
const MAX_REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Level {
    #[default]
    Cold,
    /// The object was hot a while ago, or its watch has just shown many changes.
    Warm,
    Hot,
    /// The API server refused a guarded patch for no reason that the object shows, so the rest of
    /// the write relies on the resourceVersion.
    Unguardable,
}

/// What one write knows about how others change its object.
#[derive(Default)]
pub(in super::super) struct Heat {
    level: Level,
    /// The sections that others were seen to change, once two states have been compared.
    busy: Option<BTreeSet<String>>,
    /// Whether the last two states that were compared differ in their ownerReferences.
    pub(super) have_owners_moved: bool,
    /// Whether a conflict during this write has shown the object to be hot.
    is_proved: bool,
    /// Whether the API server has returned the object during this write.
    pub(in super::super) has_read: bool,
    /// The response to the dry run of an apply, which is good only until the next request.
    pub(in super::super) preview: Option<Snapshot>,
    /// An apply that has been stored by a guarded patch.
    pub(in super::super) served: Option<Box<Served>>,
}

impl Heat {
    pub(in super::super) fn is_hot(&self) -> bool {
        self.level == Level::Hot
    }

    /// Returns `true` if a resourceVersion precondition is worth adding only to prove the echo.
    pub(in super::super) fn can_prove_echo(&self) -> bool {
        matches!(self.level, Level::Cold | Level::Warm)
    }

    pub(super) fn is_busy(&self, section: &str) -> bool {
        let busy = self.busy.as_ref();
        busy.is_some_and(|busy| busy.contains(section))
    }

    /// Notes a conflict with a resourceVersion that we added. `was_fresh` says whether the API server
    /// had just returned that resourceVersion, so that a lagging cache cannot explain the conflict.
    ///
    /// Returns `true` if a guarded patch can follow with no further read.
    pub(in super::super) fn note_conflict(&mut self, was_fresh: bool) -> bool {
        let turns_hot = self.level == Level::Warm || (self.level == Level::Cold && was_fresh);
        if turns_hot {
            self.level = Level::Hot;
            self.is_proved = true;
        }
        turns_hot && self.busy.is_some()
    }

    /// Notes the sections in which two states of the object differ.
    pub(in super::super) fn compare(&mut self, earlier: &Snapshot, later: &Snapshot) {
        if earlier.uid() != later.uid() {
            return;
        }
        let (Ok(earlier), Ok(later)) = (earlier.decode::<Value>(), later.decode::<Value>()) else {
            return;
        };
        self.have_owners_moved =
            earlier.pointer(OWNER_REFERENCES) != later.pointer(OWNER_REFERENCES);
        let all = sections(&earlier).chain(sections(&later));
        let changed = all.filter(|section| earlier.pointer(section) != later.pointer(section));
        self.busy.get_or_insert_default().extend(changed);
    }

    /// Makes one conflict enough to show that the object is hot.
    pub(in super::super) fn warm_up(&mut self) {
        if self.level == Level::Cold {
            self.level = Level::Warm;
        }
    }

    /// Makes the rest of the write use guards, whether or not the object is hot.
    pub(in super::super) fn insist_on_guards(&mut self) {
        self.level = Level::Hot;
    }

    pub(in super::super) fn give_up_guards(&mut self) {
        self.level = Level::Unguardable;
    }
}

/// The objects that one primary's writes have found to be hot.
#[derive(Default)]
pub(in super::super) struct HotObjects(Mutex<HashMap<(Kind, Key), Remembered>>);

struct Remembered {
    proved_at: Instant,
    busy: BTreeSet<String>,
}

impl HotObjects {
    /// Returns the heat with which a write to `target` starts.
    pub(in super::super) fn recall(&self, target: &Target) -> Heat {
        let objects = self.0.lock();
        let Some(found) = objects.get(&(target.kind.clone(), target.key.clone())) else {
            return Heat::default();
        };
        let level = match found.proved_at.elapsed() {
            age if age < HOT_FOR => Level::Hot,
            age if age < WARM_FOR => Level::Warm,
            _ => return Heat::default(),
        };
        Heat {
            level,
            busy: Some(found.busy.clone()),
            ..Heat::default()
        }
    }

    /// Remembers what a write to `target` that ended hot has learned. An object on which the
    /// resourceVersion precondition held again is forgotten.
    pub(in super::super) fn remember(&self, target: &Target, heat: &Heat) {
        let name = (target.kind.clone(), target.key.clone());
        let busy = heat.busy.clone().unwrap_or_default();
        let mut objects = self.0.lock();
        if !heat.is_hot() {
            objects.remove(&name);
        } else if heat.is_proved {
            objects.retain(|_, found| found.proved_at.elapsed() < WARM_FOR);
            if objects.len() >= MAX_REMEMBERED {
                objects.clear();
            }
            let proved_at = Instant::now();
            objects.insert(name, Remembered { proved_at, busy });
        } else if let Some(found) = objects.get_mut(&name) {
            found.busy = busy;
        }
    }
}
