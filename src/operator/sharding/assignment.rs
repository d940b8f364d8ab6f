//! Decides which replica should serve each slot.
//!
//! Every replica works this out for itself, from the seats that are available. Replicas of different
//! releases must agree, or a slot could be wanted by nobody, so the rule must never change.

use std::cmp::Reverse;

use crate::object::{Slot, SlotSet, scramble};

/// Returns the slots that the replica in seat `own` should serve, when `seats` are available.
///
/// This is rendezvous hashing with a bound on the load. Each pair of a slot and a seat has a fixed
/// score. From the best score down, a slot goes to the first seat that has room for it. Shares thus
/// differ by one slot at most, and a new or a lost seat moves little more than its own share.
pub(super) fn share_of(own: u32, seats: &[u32]) -> SlotSet {
    let Some(even_share) = Slot::COUNT.checked_div(seats.len()) else {
        return SlotSet::NONE;
    };
    let mut larger_shares_left = Slot::COUNT % seats.len();

    let mut pairs = Vec::with_capacity(Slot::COUNT * seats.len());
    for (index, &seat) in seats.iter().enumerate() {
        for slot in Slot::all() {
            pairs.push((Reverse(score(seat, slot)), slot, index));
        }
    }
    pairs.sort_unstable_by_key(|(score, ..)| *score);

    let mut sizes = vec![0; seats.len()];
    let mut assigned = SlotSet::NONE;
    let mut share = SlotSet::NONE;
    for (_, slot, index) in pairs {
        let size = &mut sizes[index];
        let has_room = *size < even_share || (*size == even_share && larger_shares_left > 0);
        if !has_room || assigned.contains(slot) {
            continue;
        }
        if *size == even_share {
            larger_shares_left -= 1;
        }
        *size += 1;
        assigned = assigned | slot.into();
        if seats[index] == own {
            share = share | slot.into();
        }
    }
    share
}

/// No two pairs have the same score, because [`scramble`] is one-to-one.
fn score(seat: u32, Slot(slot): Slot) -> u64 {
    scramble((u64::from(seat) + 1) << 8 | u64::from(slot))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(seats: &[u32]) -> Vec<SlotSet> {
        seats.iter().map(|seat| share_of(*seat, seats)).collect()
    }

    #[test]
    fn each_slot_has_one_replica_and_shares_differ_by_one_at_most() {
        for count in [1, 2, 3, 5, 7, 16, 33] {
            let seats: Vec<u32> = (0..count).map(|seat| seat * 3).collect();
            let shares = shares(&seats);
            let sizes = || shares.iter().map(|share| share.len());
            assert_eq!(sizes().sum::<usize>(), Slot::COUNT);
            let all: SlotSet = shares.iter().flat_map(|share| share.iter()).collect();
            assert_eq!(all, SlotSet::ALL);
            assert!(sizes().max().unwrap() - sizes().min().unwrap() <= 1);
        }
        let crowd: Vec<u32> = (0..300).collect();
        assert!(share_of(0, &crowd).len() <= 1);
    }

    #[test]
    fn a_join_or_a_leave_moves_little_more_than_one_share() {
        for count in 2..=10 {
            let all: Vec<u32> = (0..count).collect();
            let before = shares(&all);
            for leaver in [0, count - 1] {
                let rest: Vec<u32> = (0..count).filter(|seat| *seat != leaver).collect();
                let gained = |seat: &u32| (share_of(*seat, &rest) - before[*seat as usize]).len();
                let moved: usize = rest.iter().map(gained).sum();
                let share = Slot::COUNT / all.len();
                assert!(moved <= share + 20, "{moved} of {count} without {leaver}");
            }
        }
    }

    #[test]
    fn the_assignment_never_changes() {
        let share = "77cb028904102c24068e480c007044331225413ab4864151004d0244507a33b0";
        assert_eq!(share_of(1, &[0, 1, 2]).to_string(), share);
    }
}
