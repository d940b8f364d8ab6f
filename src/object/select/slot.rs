//! Divides primaries into a fixed number of slots by the hash of their names.
//!
//! Replicas of different releases share slots, and dependents carry a slot's number in a label. The
//! number of slots and the hash must therefore never change.

use std::{
    fmt,
    hash::Hasher,
    ops::{BitAnd, BitOr, Sub},
};

use crate::object::Key;

/// One of the 256 parts into which an operator with `--balance` divides its primaries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub(crate) u8);

impl Slot {
    pub(crate) const COUNT: usize = 256;

    /// Returns the slot of the primary at `key`.
    ///
    /// The uid plays no part. A primary that is deleted and created again thus stays with the
    /// replica that may still be reconciling its predecessor, and finds that one's dependents.
    pub(crate) fn of(key: &Key) -> Self {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(key.namespace().unwrap_or_default().as_bytes());
        hasher.write(b"/");
        hasher.write(key.name().as_bytes());
        let [highest, ..] = scramble(hasher.finish()).to_be_bytes();
        Self(highest)
    }

    /// Parses a slot's number, in the one spelling that [`Display`](fmt::Display) gives it.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let slot = Self(text.parse().ok()?);
        (slot.to_string() == text).then_some(slot)
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Self)
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Makes every bit of the result depend on every bit of `value`, as the last step of SplitMix64
/// does. FNV alone gives nearly the same high bits to names that differ only at their ends.
pub(crate) fn scramble(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A set of slots, with one bit for each. The default is the empty set.
///
/// It is written as 64 hexadecimal digits, in which the lowest bit stands for slot 0.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct SlotSet {
    high: u128,
    low: u128,
}

impl SlotSet {
    pub(crate) const NONE: Self = Self { high: 0, low: 0 };
    pub(crate) const ALL: Self = Self {
        high: u128::MAX,
        low: u128::MAX,
    };

    pub(crate) fn parse(text: &str) -> Option<Self> {
        if text.len() != 64 {
            return None;
        }
        let (high, low) = text.split_at_checked(32)?;
        Some(Self {
            high: u128::from_str_radix(high, 16).ok()?,
            low: u128::from_str_radix(low, 16).ok()?,
        })
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn len(self) -> usize {
        (self.high.count_ones() + self.low.count_ones()) as usize
    }

    pub(crate) fn contains(self, slot: Slot) -> bool {
        !(self & slot.into()).is_empty()
    }

    /// Returns `true` if the set has the slot of the primary at `key`.
    pub(crate) fn covers(self, key: &Key) -> bool {
        self == Self::ALL || self.contains(Slot::of(key))
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Slot> {
        Slot::all().filter(move |slot| self.contains(*slot))
    }
}

impl From<Slot> for SlotSet {
    fn from(Slot(number): Slot) -> Self {
        let bit = 1 << (number % 128);
        if number < 128 {
            Self { high: 0, low: bit }
        } else {
            Self { high: bit, low: 0 }
        }
    }
}

impl FromIterator<Slot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let add = |set: Self, slot: Slot| set | slot.into();
        slots.into_iter().fold(Self::NONE, add)
    }
}

impl BitOr for SlotSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            high: self.high | other.high,
            low: self.low | other.low,
        }
    }
}

impl BitAnd for SlotSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self {
            high: self.high & other.high,
            low: self.low & other.low,
        }
    }
}

impl Sub for SlotSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            high: self.high & !other.high,
            low: self.low & !other.low,
        }
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}{:032x}", self.high, self.low)
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set()
            .entries(self.iter().map(|slot| slot.0))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slot_of_a_name_never_changes() {
        let keys = [
            (Some("default"), "shop"),
            (Some("team"), "shop"),
            (None, "shop"),
        ];
        let slots = keys.map(|(namespace, name)| Slot::of(&Key::new(namespace, name)).0);
        assert_eq!(slots, [172, 223, 9]);
    }

    #[test]
    fn names_that_differ_only_in_a_number_spread_evenly() {
        let mut counts = [0; Slot::COUNT];
        for index in 0..25_600 {
            let key = Key::new(Some("default"), &format!("site-{index}"));
            counts[usize::from(Slot::of(&key).0)] += 1;
        }
        assert!(counts.iter().all(|count| (60..140).contains(count)));
    }

    #[test]
    fn a_set_comes_back_from_its_text() {
        let set = SlotSet::from_iter([0, 4, 128, 255].map(Slot));
        let text = "8000000000000000000000000000000100000000000000000000000000000011";
        assert_eq!(set.to_string(), text);
        assert_eq!(SlotSet::parse(text), Some(set));
        for damaged in ["", &text[1..], &text.replace('8', "g"), &"é".repeat(32)] {
            assert_eq!(SlotSet::parse(damaged), None);
        }
        let slots = ["7", "07", "+7", "256", "any"].map(Slot::parse);
        assert_eq!(slots, [Some(Slot(7)), None, None, None, None]);
    }
}
