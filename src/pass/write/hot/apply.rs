//! Stores the preview of an apply with a guarded patch, and then corrects `managedFields`.
//!
//! The preview shows the values and the field ownership that the apply would leave. It also shows
//! what others have changed since we saw the object, and by the time of the patch that is out of
//! date. So the patch touches only the fields that our manager owned before or owns in the preview.
//!
//! The API server credits a patch to an `Update` entry, whatever `managedFields` the patch sets. A
//! second patch therefore *settles* the apply: it gives our manager the entry from the preview. If
//! that patch is never made, the next apply takes the `Update` entry over as it does any other.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{
    super::{
        Write, Written,
        decide::NextStep,
        field_set::{self, Path, position_of},
        handover,
        state::WriteState,
        wire,
    },
    GuardedPatch, Purpose, owner_guards,
    patch::{MANAGED_FIELDS, stored_entries},
    walk::{Trees, Walk},
};
use crate::{error::Error, object::Snapshot};

/// The patch that settles an apply is sent at most this often.
const MAX_SETTLE_TRIES: u32 = 3;

/// The field ownership that an apply must end with.
pub(in super::super) struct Applied {
    /// The `fieldsV1` tree of our manager in the preview, or `None` if the server keeps no such thing.
    fields: Option<Value>,
    /// The paths in `fields` that the object did not have before.
    added: Vec<Path>,
}

/// An apply whose values have been stored.
pub(in super::super) struct Served {
    applied: Applied,
    /// The result of the guarded patch.
    pub(in super::super) written: Written,
    /// How many mutating requests the write had made by then.
    tries: u32,
}

impl Applied {
    pub(in super::super) fn served(self, written: Written, tries: u32) -> Box<Served> {
        Box::new(Served {
            applied: self,
            written,
            tries,
        })
    }
}

/// The `fieldsV1` trees of one state of the object, as one apply sees them.
struct Owners {
    /// What our manager has applied.
    applied: Value,
    /// What our manager has written in other ways, and the apply takes over.
    inherited: Value,
    others: Value,
}

impl Owners {
    fn of(write: &Write, object: &Snapshot) -> Result<Self, Error> {
        let entries = object.managed_fields()?;
        let mut owners = Self {
            applied: json!({}),
            inherited: write.inherited_fields(&entries),
            others: json!({}),
        };
        for entry in entries {
            if !entry.is_of(write.manager(), write.is_status()) {
                field_set::add_all(&mut owners.others, entry.tree());
            } else if entry.is_applied() {
                field_set::add_all(&mut owners.applied, entry.tree());
            }
        }
        Ok(owners)
    }

    fn ours(&self) -> Value {
        let mut ours = self.applied.clone();
        field_set::add_all(&mut ours, self.inherited.clone());
        ours
    }
}

/// Makes `patch` change our fields of `live`, whose JSON is `stored`, to those of `preview`.
pub(super) fn store(
    patch: &mut GuardedPatch,
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
    stored: &Value,
    preview: &Snapshot,
) -> Result<Applied, Error> {
    let before = Owners::of(write, live)?;
    let after = Owners::of(write, preview)?;
    let stated = wire::stated_object(write, state)?;
    let mut wanted: Value = preview.decode()?;
    // The preview was made without a handover, so it still has what we inherit and do not state.
    for path in field_set::unstated(&before.inherited, Some(&stated)) {
        if !field_set::contains(&after.others, &path) {
            remove_at(&mut wanted, &path);
        }
    }

    // A cache may not show our own last apply yet, and then we would miss a field to remove.
    let entries = live.managed_fields()?.into_iter().zip(stored_entries(live));
    for (index, (entry, json)) in entries.enumerate() {
        if entry.is_applied() && entry.is_of(write.manager(), write.is_status()) {
            patch.require(&format!("{MANAGED_FIELDS}/{index}"), Some(&json));
        }
    }

    let is_tracked = !preview.managed_fields()?.is_empty();
    let fields = if is_tracked {
        after.applied
    } else {
        fields_stated_by(&stated)
    };
    let trees = Trees {
        before: Some(&before.ours()),
        after: Some(&fields),
        others: Some(&after.others),
    };
    let mut walk = Walk::new(patch);
    walk.tests_values = write.parts().rebuild.is_some() || !write.is_forced();
    walk.fields("", stored, &wanted, trees);
    Ok(Applied {
        added: field_set::unstated(&fields, Some(stored)),
        fields: is_tracked.then_some(fields),
    })
}

/// Picks the next step of an apply whose values have been stored.
pub(in super::super) fn settle(
    write: &Write,
    state: &WriteState,
    served: &Served,
) -> Result<NextStep, Error> {
    if !state.fresh {
        return Ok(NextStep::GetObject);
    }
    let as_served = || Ok(NextStep::Finish(Ok(served.written.clone())));
    let (Some(fields), Some(patched), Some(live)) = (
        &served.applied.fields,
        served.written.snapshot(),
        state.known.object(),
    ) else {
        return as_served();
    };
    // A layer may conclude from the result that repeating the apply would change nothing. So a state
    // in which somebody has changed our fields again must be neither claimed nor returned.
    let stored: Value = live.decode()?;
    let owners = Owners::of(write, live)?;
    if live.uid() != patched.uid() || differ(&stored, &patched.decode()?, fields, &owners.others) {
        return as_served();
    }

    // An operator often may patch only the status of its primary, and `managedFields` cannot be
    // changed that way. Two entries that together hold the right fields serve as well as one.
    let leaves = |tree| BTreeSet::from_iter(field_set::unstated(tree, None));
    let can_stay = write.hands_over_lazily() && leaves(&owners.ours()) == leaves(fields);
    let tries = state.tries - served.tries;
    let may_try = tries == 0 || (state.rejection.is_some() && tries < MAX_SETTLE_TRIES);
    if may_try
        && !can_stay
        && let Some(entries) = handover::settled(write, live, fields, &served.applied.added)?
    {
        let mut patch = owner_guards(write, live, &stored);
        patch.set_managed_fields(live, &entries);
        if let Some(step) = patch.into_step(live, Purpose::Metadata) {
            return Ok(step);
        }
    }
    let written = Written::present(served.written.outcome(), live.clone());
    Ok(NextStep::Finish(Ok(written)))
}

/// Returns `true` if two states of an object differ in any of `fields`.
fn differ(one: &Value, other: &Value, fields: &Value, others: &Value) -> bool {
    let trees = Trees {
        before: None,
        after: Some(fields),
        others: Some(others),
    };
    let mut unused = GuardedPatch::default();
    let mut walk = Walk::new(&mut unused);
    walk.fields("", one, other, trees);
    walk.has_found_difference
}

/// Returns the fields of `object` as a `fieldsV1` tree in which every list is atomic.
fn fields_stated_by(object: &Value) -> Value {
    let mut tree = Map::new();
    for (name, value) in object.as_object().into_iter().flatten() {
        tree.insert(format!("f:{name}"), fields_stated_by(value));
    }
    tree.into()
}

fn remove_at(value: &mut Value, path: &[String]) -> Option<()> {
    let (label, rest) = path.split_first()?;
    match (label.strip_prefix("f:"), value) {
        (Some(name), Value::Object(fields)) if rest.is_empty() => fields.remove(name).map(drop),
        (Some(name), value) => remove_at(value.get_mut(name)?, rest),
        (None, value) => {
            let items = value.as_array_mut()?;
            let index = position_of(items, label)?;
            if rest.is_empty() {
                items.remove(index);
                return Some(());
            }
            remove_at(items.get_mut(index)?, rest)
        }
    }
}
