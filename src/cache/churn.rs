//! Counts each object's recent changes, to tell which objects are written all the time.

use std::{hash::BuildHasher, mem, time::Duration};

use foldhash::{HashMap, fast::FixedState};
use tokio::time::Instant;

/// Changes are counted in periods of this length. The present period and the one before it count.
const PERIOD: Duration = Duration::from_secs(2);
/// An object churns if it has changed this often in those two periods. A rollout does not get there.
const MANY_CHANGES: u8 = 12;

/// The numbers of changes to the objects of one watch, by the hash of each object's uid.
#[derive(Default)]
pub(super) struct Churn {
    present: HashMap<u64, u8>,
    previous: HashMap<u64, u8>,
    present_since: Option<Instant>,
}

impl Churn {
    pub(super) fn count_change(&mut self, uid: &str, now: Instant) {
        self.advance(now);
        let count = self.present.entry(hash(uid)).or_default();
        *count = count.saturating_add(1);
    }

    pub(super) fn is_churning(&mut self, uid: &str, now: Instant) -> bool {
        self.advance(now);
        let count_in = |period: &HashMap<u64, u8>| period.get(&hash(uid)).copied().unwrap_or(0);
        count_in(&self.present).saturating_add(count_in(&self.previous)) >= MANY_CHANGES
    }

    fn advance(&mut self, now: Instant) {
        let age = now - *self.present_since.get_or_insert(now);
        if age < PERIOD {
            return;
        }
        let ended = mem::take(&mut self.present);
        self.previous = if age < 2 * PERIOD {
            ended
        } else {
            HashMap::default()
        };
        self.present_since = Some(now);
    }
}

fn hash(uid: &str) -> u64 {
    FixedState::default().hash_one(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_object_that_has_just_changed_many_times_churns() {
        let mut churn = Churn::default();
        let mut now = Instant::now();
        for tick in 1..=600 {
            now += Duration::from_millis(50);
            churn.count_change("hot", now);
            if tick % 20 == 0 {
                churn.count_change("calm", now);
            }
            assert_eq!(churn.is_churning("hot", now), tick >= 12);
            assert!(!churn.is_churning("calm", now));
        }
        assert!(!churn.is_churning("hot", now + 2 * PERIOD));
        assert_eq!(churn.present.capacity() + churn.previous.capacity(), 0);
    }
}
