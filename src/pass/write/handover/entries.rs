//! Moves fields between the `managedFields` entries of one object.

use std::mem;

use serde_json::{Value, json};

use super::{
    super::field_set::{self, Path},
    Split, Write,
};
use crate::object::{ManagedFields, Snapshot};

/// An object's `managedFields`, while they are edited for one apply.
pub(super) struct Entries<'a> {
    write: &'a Write,
    /// The fields of the entry that the apply will replace.
    ours: Value,
    /// The API version in which `ours` names its fields.
    our_version: String,
    others: Vec<Entry>,
    is_changed: bool,
}

struct Entry {
    listed: ManagedFields,
    /// The entry as the API server sent it, with any members that `ManagedFields` lacks.
    stored: Value,
    fields: Value,
}

impl<'a> Entries<'a> {
    /// Starts from `listed`, which are the entries of `live`.
    pub(super) fn new(write: &'a Write, live: &Snapshot, listed: Vec<ManagedFields>) -> Self {
        let mut entries = Self {
            write,
            ours: json!({}),
            our_version: write.target().kind.api_version().into(),
            others: Vec::new(),
            is_changed: false,
        };
        let stored: Vec<Value> =
            serde_json::from_str(&live.managed_fields_json()).unwrap_or_default();
        for (listed, stored) in listed.into_iter().zip(stored) {
            let fields = listed.tree();
            if listed.is_applied() && listed.is_of(write.manager(), write.is_status()) {
                field_set::add_all(&mut entries.ours, fields);
                entries.our_version = listed.api_version;
            } else {
                entries.others.push(Entry {
                    listed,
                    stored,
                    fields,
                });
            }
        }
        entries
    }

    pub(super) fn ours(&self) -> &Value {
        &self.ours
    }

    pub(super) fn is_owned_by_others(&self, path: &Path) -> bool {
        let mut others = self.others.iter();
        others.any(|entry| field_set::contains(&entry.fields, path))
    }

    /// Takes over the fields that our field manager wrote by create or update.
    pub(super) fn inherit(&mut self) {
        for entry in &mut self.others {
            if let Some(Split { handed_over, kept }) =
                self.write.split_managed_fields(&entry.listed)
            {
                field_set::add_all(&mut self.ours, handed_over);
                self.our_version.clone_from(&entry.listed.api_version);
                entry.fields = kept;
                self.is_changed = true;
            }
        }
    }

    /// Makes `fields`, which are named in the API version of the apply, all that we own.
    pub(super) fn own_exactly(&mut self, fields: &Value) {
        self.is_changed |= self.ours != *fields;
        self.ours = fields.clone();
        self.our_version = self.write.target().kind.api_version().into();
    }

    /// Gives up a field, so that it keeps its value when the apply leaves it out.
    pub(super) fn release(&mut self, path: &Path) {
        self.is_changed |= field_set::remove(&mut self.ours, path);
    }

    /// Makes us an owner of a field, so that the apply removes it unless another manager owns it.
    pub(super) fn share(&mut self, path: &Path) {
        if !field_set::contains(&self.ours, path) {
            field_set::insert(&mut self.ours, path);
            self.is_changed = true;
        }
    }

    /// Makes us the only owner of a field or a list item, so that the apply removes it.
    pub(super) fn claim(&mut self, path: &Path) {
        for entry in &mut self.others {
            field_set::remove(&mut entry.fields, path);
        }
        field_set::insert(&mut self.ours, path);
        self.is_changed = true;
    }

    /// Removes `paths` from each other entry that `chooses` accepts, given the entry and its fields.
    pub(super) fn take_from(
        &mut self,
        paths: &[Path],
        chooses: impl Fn(&ManagedFields, &Value) -> bool,
    ) {
        for entry in &mut self.others {
            if chooses(&entry.listed, &entry.fields) {
                for path in paths {
                    self.is_changed |= field_set::remove(&mut entry.fields, path);
                }
            }
        }
    }

    /// Makes every entry name the API version of the apply.
    pub(super) fn move_to_our_version(&mut self) {
        let version = self.write.target().kind.api_version();
        self.is_changed |= self.our_version != version;
        self.our_version = version.into();
        for mut entry in mem::take(&mut self.others) {
            self.is_changed |= entry.listed.api_version != version;
            if let Some(stored) = entry.stored.get_mut("apiVersion") {
                *stored = version.into();
            }
            // A manager has one update entry for each version, and those now become one.
            let twin = self.others.iter_mut().find(|other| {
                other.listed.manager == entry.listed.manager
                    && other.listed.operation == entry.listed.operation
                    && other.listed.subresource == entry.listed.subresource
            });
            match twin {
                Some(twin) => field_set::add_all(&mut twin.fields, entry.fields),
                None => self.others.push(entry),
            }
        }
    }

    /// Returns the entries as JSON, or `None` if they are still as they were.
    pub(super) fn into_changed(self) -> Option<Vec<Value>> {
        if !self.is_changed {
            return None;
        }
        let mut entries = Vec::new();
        for mut entry in self.others {
            if entry.fields == json!({}) {
                continue;
            }
            // A tree that is too deep to parse is null here, and stays as it was.
            if entry.fields.is_object()
                && let Some(stored) = entry.stored.get_mut("fieldsV1")
            {
                *stored = entry.fields;
            }
            entries.push(entry.stored);
        }
        entries.push(json!({
            "manager": self.write.manager(),
            "operation": "Apply",
            "apiVersion": self.our_version,
            "fieldsType": "FieldsV1",
            "fieldsV1": self.ours,
            "subresource": if self.write.is_status() { "status" } else { "" },
        }));
        Some(entries)
    }
}
