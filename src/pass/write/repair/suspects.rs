//! Lists what may be in the way of an apply: the parts of the merged object that we do not state.
//!
//! The API server often names our own field where two fields exclude each other, so its causes say
//! only roughly where to look.

use std::{cmp::Reverse, collections::BTreeMap};

use serde_json::Value;

use super::{
    super::field_set::{self, Path},
    causes::Cause,
    merge::{Owners, Preview},
};

/// What one trial leaves out: a field, a list item, or several items of one list.
pub(super) type Removal = Vec<Path>;

/// A field or a list item that the merged object has and the desired object lacks.
struct Suspect {
    path: Path,
    /// Whether it lies inside another suspect.
    is_inner: bool,
    is_owned_by_others: bool,
    is_scalar: bool,
}

/// How likely a suspect is to be behind a cause. The fields are compared in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likelihood {
    /// The cause has the suspect as its field, or its name in the message.
    is_named: bool,
    /// The number of field names with which the paths of the suspect and the cause both begin.
    shared_names: usize,
    /// Removing a part of a suspect takes less away than removing all of it.
    is_inner: bool,
    encloses_cause: bool,
    is_owned_by_others: bool,
    /// The members of a union are nearly always objects.
    is_compound: bool,
}

/// Returns the suspects for `causes`, the likeliest first. Other managers' fields are among them
/// only if `may_take` is `true`.
pub(super) fn ranked(preview: &Preview<'_>, causes: &[Cause], may_take: bool) -> Vec<Removal> {
    let mut suspects = Vec::new();
    let desired = Some(preview.desired);
    collect(
        &preview.merged,
        desired,
        &preview.owners(),
        &[],
        &mut suspects,
    );

    suspects.retain(|suspect| may_take || !suspect.is_owned_by_others);

    let mut ranked = Vec::new();
    for suspect in &suspects {
        let likelihoods = causes.iter().filter_map(|cause| suspect.likelihood(cause));
        if let Some(likelihood) = likelihoods.max() {
            ranked.push((Reverse(likelihood), &suspect.path));
        }
    }
    ranked.sort();
    let singles = ranked.into_iter().map(|(_, path)| vec![path.clone()]);
    singles.chain(item_groups(&suspects, causes)).collect()
}

/// Returns the suspect items of each list whose items have a field that is among `causes`.
///
/// Some objections hold until all of those items are gone. A Service's port, for example, may lack
/// a name only if it is the only port.
fn item_groups(suspects: &[Suspect], causes: &[Cause]) -> impl Iterator<Item = Removal> {
    let mut by_list: BTreeMap<&[String], Removal> = BTreeMap::new();
    for suspect in suspects {
        let Some((label, list)) = suspect.path.split_last() else {
            continue;
        };
        let is_about_items = |cause: &Cause| {
            let names = cause.names();
            names
                .split_last()
                .is_some_and(|(_, parent)| parent == field_set::names_in(list))
        };
        if label.starts_with("k:") && causes.iter().any(is_about_items) {
            by_list.entry(list).or_default().push(suspect.path.clone());
        }
    }
    by_list.into_values().filter(|items| items.len() > 1)
}

/// Adds the suspects below `merged`, which is the value at `path`.
fn collect(
    merged: &Value,
    desired: Option<&Value>,
    owners: &Owners<'_>,
    path: &[String],
    suspects: &mut Vec<Suspect>,
) {
    for (label, part) in owners.parts(merged).unwrap_or_default() {
        let stated = desired.and_then(|desired| field_set::part_of(desired, &label));
        let owners = owners.of_part(&label);
        let path = [path, &[label]].concat();
        if is_protected(&path) {
            continue;
        }
        if stated.is_none() {
            suspects.push(Suspect {
                path: path.clone(),
                is_inner: desired.is_none(),
                is_owned_by_others: owners.include_others(),
                is_scalar: !part.is_object() && !part.is_array(),
            });
        }
        collect(part, stated, &owners, &path, suspects);
    }
}

/// Returns `true` for what a repair never removes: others rely on the finalizers, ownerReferences
/// and labels that they have set, and on the replica count.
fn is_protected(path: &[String]) -> bool {
    matches!(
        field_set::names_in(path).as_slice(),
        ["metadata" | "status"] | ["spec", "replicas"]
    )
}

impl Suspect {
    /// Returns `None` if the suspect has nothing to do with `cause`.
    fn likelihood(&self, cause: &Cause) -> Option<Likelihood> {
        let names = field_set::names_in(&self.path);
        let cause_names = cause.names();
        let pairs = names.iter().zip(&cause_names);
        let shared_names = pairs.take_while(|(ours, theirs)| ours == theirs).count();

        let field_name = self.path.last()?.strip_prefix("f:");
        let is_item = field_name.is_none();
        let encloses_cause = shared_names == names.len();
        let is_near = shared_names + 2 >= cause_names.len();
        let is_mentioned = field_name.is_some_and(|name| cause.mentions(name));
        let is_cause = names == cause_names && !is_item;

        let is_related = if self.is_inner {
            (is_item && encloses_cause) || (is_mentioned && is_near)
        } else {
            encloses_cause || is_mentioned || is_near
        };
        is_related.then_some(Likelihood {
            is_named: is_cause || is_mentioned,
            shared_names,
            is_inner: self.is_inner,
            encloses_cause,
            is_owned_by_others: self.is_owned_by_others,
            is_compound: !self.is_scalar,
        })
    }
}
