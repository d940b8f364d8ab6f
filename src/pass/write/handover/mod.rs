//! Edits an object's `managedFields` ahead of an apply, so that the apply removes the right fields.
//!
//! An apply removes a field that it leaves out if our apply entry owns that field and no other entry
//! does. These cases need another outcome than the entries as they are would give:
//!
//! - The API server keeps separate entries for a manager's applies and for its other writes, so a
//!   field that we once set by create or update could never be removed.
//! - A tool that restores our object from a backup becomes a second owner of all its fields.
//! - The API server stores some fields under a second name, which nobody owns.
//! - A replica count that we leave to an autoscaler would fall back to its default.
//! - A field that we never stated makes the result of the apply invalid.

mod entries;
mod replicas;

use serde_json::{Map, Value, json};

use super::{
    Body, Write,
    body::metadata_mut,
    field_set::{self, Path, path_of},
    manager::patch_manager,
    repair::{Cure, immutable},
    state::WriteState,
    wire,
};
use crate::{
    error::Error,
    object::{ManagedFields, Snapshot},
    source::MANAGED_BY,
};
use entries::Entries;
pub(super) use replicas::{kept_replicas, needs_scale_discovery};

/// The manager to which the API server credits the fields of an object that has no `managedFields`.
const BEFORE_FIRST_APPLY: &str = "before-first-apply";

/// The places in which built-in kinds hold the spec of their Pods.
const POD_SPECS: [&[&str]; 2] = [
    &["spec", "template", "spec"],
    &["spec", "jobTemplate", "spec", "template", "spec"],
];

/// These fields of `metadata` are never handed over. An apply must not drop a finalizer, and an
/// apply without `.owned()` must not drop the owner reference that a create has set.
const NEVER_HANDED_OVER: [&str; 2] = ["f:finalizers", "f:ownerReferences"];

/// The fields of one `managedFields` entry, as two trees in the `FieldsV1` format.
struct Split {
    /// The fields that the apply takes over.
    handed_over: Value,
    /// The fields that stay in the entry.
    kept: Value,
}

impl Write {
    /// Returns `true` if this write is an apply, and the `managedFields` entries in `live` show that
    /// its field manager has also written fields by create or update.
    ///
    /// The apply takes those fields over and removes the ones that it leaves out. It may therefore
    /// change an object that seems to match it, and a layer must not skip it unless it states all of
    /// those fields too.
    pub fn inherits_fields_of(&self, live: &[ManagedFields]) -> bool {
        self.body().is_apply()
            && live
                .iter()
                .any(|entry| self.split_managed_fields(entry).is_some())
    }

    /// Returns the `fieldsV1` tree of the fields in the entries `live` that this apply takes over.
    pub(super) fn inherited_fields(&self, live: &[ManagedFields]) -> Value {
        let mut inherited = json!({});
        for split in live
            .iter()
            .filter_map(|entry| self.split_managed_fields(entry))
        {
            field_set::add_all(&mut inherited, split.handed_over);
        }
        inherited
    }

    /// Returns `true` if this is an apply that takes over fields only once it has to remove one.
    ///
    /// A handover patches the object itself, and an operator often may patch only its status. An
    /// apply that is not forced cannot wait, because it would conflict with our own other entry.
    pub(super) fn hands_over_lazily(&self) -> bool {
        self.body().is_apply() && self.is_status() && self.is_forced()
    }

    /// Divides the fields of `entry`, or returns `None` if it has none to hand over to this write.
    fn split_managed_fields(&self, entry: &ManagedFields) -> Option<Split> {
        if entry.is_applied()
            || !entry.is_of(self.manager(), self.is_status())
            || entry.api_version != self.target().kind.api_version()
        {
            return None;
        }
        let mut handed_over: Map<String, Value> = entry.fields.parse().ok()?;
        let mut kept = json!({});
        if let Some(Value::Object(metadata)) = handed_over.get_mut("f:metadata") {
            for name in NEVER_HANDED_OVER {
                if let Some(fields) = metadata.remove(name) {
                    kept["f:metadata"][name] = fields;
                }
            }
            if metadata.is_empty() {
                handed_over.remove("f:metadata");
            }
        }
        if handed_over.is_empty() {
            return None;
        }
        Some(Split {
            handed_over: handed_over.into(),
            kept,
        })
    }
}

/// Returns `true` if `live` is only a part of its object, and shows that sending `write` without a
/// handover would do what cannot be mended afterwards.
pub(super) fn needs_full_object(write: &Write, live: &Snapshot) -> bool {
    if !write.body().is_apply() || write.is_status() {
        return false;
    }
    let entries = live.managed_fields().unwrap_or_default();
    replicas::are_dropped(write, &entries) || may_leave_fields_behind(write, &entries)
}

/// Returns `live` with the `managedFields` that it must have before `write` is sent, or `None` if
/// no handover is needed or `live` is not the full object.
pub(super) fn handed_over(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
) -> Result<Option<Value>, Error> {
    let Body::Apply(stated) = write.body() else {
        return Ok(None);
    };
    if !live.is_whole() || (write.is_status() && !live.may_have_been_updated()) {
        return Ok(None);
    }
    let listed = live.managed_fields()?;
    let cure = state.repair.as_ref().and_then(|repair| repair.cure());
    // A dry run stores no handover, so it states the replica count instead.
    let keeps_replicas =
        !write.parts().dry_run && kept_replicas(write, state, live, &listed)?.is_some();
    let may_leave_fields = !write.is_status() && may_leave_fields_behind(write, &listed);
    if cure.is_none() && !keeps_replicas && !may_leave_fields && !write.inherits_fields_of(&listed)
    {
        return Ok(None);
    }

    if write.hands_over_lazily() {
        let desired = wire::object_to_apply(write, stated, state)?;
        let dropped = field_set::unstated(&write.inherited_fields(&listed), Some(&desired));
        // A guarded patch removes the dropped fields by itself.
        if dropped.is_empty() || state.uses_guards() {
            return Ok(None);
        }
    }

    let mut object: Value = live.decode()?;
    let mut entries = Entries::new(write, live, listed);
    entries.inherit();
    if keeps_replicas {
        entries.release(&replicas::path());
    }
    if may_leave_fields {
        let desired = wire::object_to_apply(write, stated, state)?;
        check_headless_service(write, &entries, &object, &desired)?;
        claim_second_names(write, &mut entries, &desired);
        take_from_copies(write, &mut entries, &desired);
    }
    match cure {
        Some(Cure::Remove(obstacles)) => {
            for obstacle in obstacles {
                entries.claim(obstacle);
            }
        }
        Some(Cure::MoveEntriesToOurVersion) => entries.move_to_our_version(),
        None => {}
    }

    let (Some(changed), Some(metadata)) = (entries.into_changed(), metadata_mut(&mut object))
    else {
        return Ok(None);
    };
    metadata.insert("managedFields".into(), changed.into());
    Ok(Some(object))
}

/// Returns the `managedFields` that `live` would have if our manager had applied `fields` and not
/// patched them, or `None` if it has those already. `added` are the fields that the patch added.
pub(super) fn settled(
    write: &Write,
    live: &Snapshot,
    fields: &Value,
    added: &[Path],
) -> Result<Option<Vec<Value>>, Error> {
    let mut entries = Entries::new(write, live, live.managed_fields()?);
    entries.inherit();
    entries.own_exactly(fields);
    entries.take_from(added, |entry, _| {
        entry.is_of(write.manager(), write.is_status())
    });
    Ok(entries.into_changed())
}

/// Returns `false` if everything that the apply stops stating is sure to be removed. Most applies
/// are told apart here, by a search of the entries' text and without decoding the object.
fn may_leave_fields_behind(write: &Write, entries: &[ManagedFields]) -> bool {
    let is_ours =
        |entry: &&ManagedFields| entry.is_applied() && entry.is_of(write.manager(), false);
    let (Body::Apply(stated), Some(ours)) = (write.body(), entries.iter().find(is_ours)) else {
        return false;
    };
    let kind = &write.target().kind;
    if kind.is_secret() && ours.fields.contains(r#""f:stringData""#) {
        return true;
    }
    if drops_cluster_ip(write, stated) && ours.fields.contains(r#""f:clusterIP""#) {
        return true;
    }
    if kind.is_built_in()
        && ours.fields.contains(r#""f:serviceAccountName""#)
        && !POD_SPECS.iter().any(|names| {
            let pod = names.iter().fold(stated, |value, name| &value[name]);
            pod.get("serviceAccountName").is_some()
        })
    {
        return true;
    }
    entries.iter().any(|entry| {
        let has_mark =
            || entry.fields.contains("f:ownerReferences") || entry.fields.contains(MANAGED_BY);
        is_foreign_update(write, entry) && (entry.manager == BEFORE_FIRST_APPLY || has_mark())
    })
}

/// Returns `true` if `entry` records somebody else's creates, updates or patches of the object.
fn is_foreign_update(write: &Write, entry: &ManagedFields) -> bool {
    !entry.is_applied()
        && entry.subresource.is_empty()
        && entry.manager != write.manager()
        && *entry.manager != *patch_manager(write.manager())
}

fn drops_cluster_ip(write: &Write, stated: &Value) -> bool {
    let spec = &stated["spec"];
    write.target().kind.is("v1", "Service")
        && spec.get("clusterIP").is_none()
        && spec.get("clusterIPs").is_none()
        && spec["type"] != "ExternalName"
}

/// Refuses an apply that stops stating `clusterIP: None`. The API server would accept it, and leave
/// the Service headless.
fn check_headless_service(
    write: &Write,
    entries: &Entries<'_>,
    live: &Value,
    desired: &Value,
) -> Result<(), Error> {
    if drops_cluster_ip(write, desired)
        && live["spec"]["clusterIP"] == "None"
        && field_set::contains(entries.ours(), &path_of(&["spec", "clusterIP"]))
    {
        return Err(immutable(
            write,
            live,
            "spec.clusterIP",
            "the Service is headless",
        ));
    }
    Ok(())
}

/// Takes over the second name of each field that we stop stating, so that its value goes too.
fn claim_second_names(write: &Write, entries: &mut Entries<'_>, desired: &Value) {
    let kind = &write.target().kind;
    if !kind.is_built_in() {
        return;
    }
    let unstated = field_set::unstated(entries.ours(), Some(desired));
    for path in unstated {
        match field_set::names_in(&path).as_slice() {
            // We send `stringData` as `data`, but an earlier writer with our name may not have.
            ["stringData", key] if kind.is_secret() => {
                let stored = path_of(&["data", key]);
                let is_dropped = desired["data"].get(key).is_none();
                if is_dropped && !entries.is_owned_by_others(&path) {
                    entries.share(&stored);
                }
            }
            // The API server fills an empty `serviceAccountName` from its deprecated alias.
            [pod @ .., "serviceAccountName"] if POD_SPECS.contains(&pod) => {
                entries.share(&path_of(&[pod, &["serviceAccount"]].concat()));
            }
            _ => {}
        }
    }
}

/// Takes the fields that we stop stating away from the entries that only record a copy of our work.
///
/// An update comes to own only the fields that it changes. So if an update entry shares our own
/// ownerReference or label with us, its manager wrote an object that already had our marks.
fn take_from_copies(write: &Write, entries: &mut Entries<'_>, desired: &Value) {
    let mut marks = vec![path_of(&["metadata", "labels", MANAGED_BY])];
    let references = &entries.ours()["f:metadata"]["f:ownerReferences"];
    for (label, _) in field_set::children(references) {
        let mut mark = path_of(&["metadata", "ownerReferences"]);
        mark.push(label.clone());
        marks.push(mark);
    }
    marks.retain(|mark| field_set::contains(entries.ours(), mark));

    let mut unstated = field_set::unstated(entries.ours(), Some(desired));
    unstated.retain(|path| !is_never_handed_over(path));
    entries.take_from(&unstated, |entry, fields| {
        let has_mark = marks.iter().any(|mark| field_set::contains(fields, mark));
        is_foreign_update(write, entry) && (entry.manager == BEFORE_FIRST_APPLY || has_mark)
    });
}

fn is_never_handed_over(path: &Path) -> bool {
    matches!(path.as_slice(), [first, second, ..]
        if first == "f:metadata" && NEVER_HANDED_OVER.contains(&second.as_str()))
}
