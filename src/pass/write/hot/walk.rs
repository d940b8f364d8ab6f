//! Finds the patch operations that make our fields of a stored object equal to those of a preview.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    super::field_set::{children, key_in, position_of},
    patch::GuardedPatch,
};
use crate::util::pointer_to;

/// The nodes of three `fieldsV1` trees at one place in the object.
#[derive(Clone, Copy)]
pub(super) struct Trees<'a> {
    /// What our manager owns in the stored object.
    pub(super) before: Option<&'a Value>,
    /// What our manager owns in the preview.
    pub(super) after: Option<&'a Value>,
    /// What other managers own in the preview.
    pub(super) others: Option<&'a Value>,
}

impl<'a> Trees<'a> {
    fn at(self, label: &str) -> Self {
        let at = |tree: Option<&'a Value>| tree?.get(label);
        Self {
            before: at(self.before),
            after: at(self.after),
            others: at(self.others),
        }
    }

    fn our_labels(self) -> BTreeSet<&'a String> {
        let nodes = [self.before, self.after].into_iter().flatten();
        nodes.flat_map(children).map(|(label, _)| label).collect()
    }

    /// Returns `true` if the parts of the value have owners of their own.
    fn is_granular(self) -> bool {
        let nodes = [self.before, self.after, self.others].into_iter().flatten();
        nodes.flat_map(children).next().is_some()
    }
}

/// Walks the stored object and the preview along our fields, and fills a patch.
pub(super) struct Walk<'a> {
    patch: &'a mut GuardedPatch,
    /// Whether a scalar is overwritten only if it still has the stored value. A forced apply whose
    /// body does not depend on the object overwrites whatever it finds.
    pub(super) tests_values: bool,
    pub(super) has_found_difference: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(patch: &'a mut GuardedPatch) -> Self {
        Self {
            patch,
            tests_values: false,
            has_found_difference: false,
        }
    }

    pub(super) fn fields(&mut self, path: &str, stored: &Value, wanted: &Value, trees: Trees<'_>) {
        for label in trees.our_labels() {
            if let Some(name) = label.strip_prefix("f:") {
                let path = pointer_to(path, name);
                self.field(&path, stored.get(name), wanted.get(name), trees.at(label));
            }
        }
    }

    fn field(
        &mut self,
        path: &str,
        stored: Option<&Value>,
        wanted: Option<&Value>,
        trees: Trees<'_>,
    ) {
        let is_granular = trees.is_granular() || path == "/metadata";
        match (stored, wanted) {
            (Some(stored @ Value::Object(_)), Some(wanted @ Value::Object(_))) if is_granular => {
                return self.fields(path, stored, wanted, trees);
            }
            (Some(Value::Array(stored)), Some(Value::Array(wanted))) if is_granular => {
                if let Some(places) = places(stored, wanted, trees) {
                    return self.items(path, stored, wanted, &places, trees);
                }
            }
            // We give the field up, and another manager keeps it.
            _ if !is_granular && trees.after.is_none() && trees.others.is_some() => return,
            _ => {}
        }

        self.has_found_difference |= stored != wanted;
        let is_scalar = |value: &Value| !value.is_object() && !value.is_array();
        match wanted {
            Some(wanted) if is_scalar(wanted) && trees.after.is_some() && !self.tests_values => {
                self.patch.add(path, wanted);
            }
            _ => {
                self.patch.require(path, stored);
                match wanted {
                    _ if stored == wanted => {}
                    Some(wanted) => self.patch.add(path, wanted),
                    None => self.patch.remove(path),
                }
            }
        }
    }

    /// Changes our items of a keyed list or a set one by one, so that others' items may change too.
    fn items(
        &mut self,
        path: &str,
        stored: &[Value],
        wanted: &[Value],
        places: &[Place<'_>],
        trees: Trees<'_>,
    ) {
        let mut removed = BTreeSet::new();
        let mut added = BTreeSet::new();
        for place in places {
            let Some(index) = place.stored else {
                added.extend(place.wanted);
                continue;
            };
            let path = format!("{path}/{index}");
            let item = &stored[index];
            let trees = trees.at(place.label);
            let wanted = place.wanted.map(|index| &wanted[index]);
            match (wanted, key_in(place.label)) {
                (Some(wanted), Some(key)) if trees.is_granular() => {
                    for name in key.keys() {
                        self.patch.require(&pointer_to(&path, name), item.get(name));
                    }
                    self.fields(&path, item, wanted, trees);
                    continue;
                }
                (Some(wanted), _) if wanted == item => {}
                (Some(wanted), _) => {
                    self.has_found_difference = true;
                    self.patch.replace(&path, wanted);
                }
                (None, _) => _ = removed.insert(index),
            }
            self.patch.require(&path, Some(item));
        }
        self.has_found_difference |= !removed.is_empty() || !added.is_empty();
        for index in removed.into_iter().rev() {
            self.patch.remove(&format!("{path}/{index}"));
        }
        for index in added {
            self.patch.add(&format!("{path}/{index}"), &wanted[index]);
        }
    }
}

/// Where one of our items is in the stored list and in the wanted one.
struct Place<'a> {
    label: &'a str,
    stored: Option<usize>,
    wanted: Option<usize>,
}

/// Finds our items in both lists. Returns `None` if removing and inserting those items cannot turn
/// the one list into the other, because items have moved or others have added or removed some.
fn places<'a>(stored: &[Value], wanted: &[Value], trees: Trees<'a>) -> Option<Vec<Place<'a>>> {
    let place = |label: &'a String| Place {
        label,
        stored: position_of(stored, label),
        wanted: position_of(wanted, label),
    };
    let mut places: Vec<_> = trees.our_labels().into_iter().map(place).collect();
    places.sort_by_key(|place| place.stored);
    let kept = places.iter().filter(|place| place.stored.is_some());
    let is_in_order = kept.filter_map(|place| place.wanted).is_sorted();
    let ours_before = places.iter().filter_map(|place| place.stored).count();
    let ours_after = places.iter().filter_map(|place| place.wanted).count();
    let has_same_others = stored.len() + ours_after == wanted.len() + ours_before;
    let is_same_set = (places.iter()).all(|place| place.stored.is_some() == place.wanted.is_some());
    (is_in_order && (has_same_others || is_same_set)).then_some(places)
}
