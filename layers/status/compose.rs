//! Builds the complete status to apply, from the changes that a reconcile has staged and from the
//! status that the object already has.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use lapstrake::{Error, Snapshot};
use serde_json::{Map, Value, json};

use super::{
    super::field_set::items_of, READY, kstatus::is_kstatus, ownership::StatusOwnership,
    schema::Schema,
};

pub(super) const CONDITIONS: &str = "conditions";
pub(super) const OBSERVED_GENERATION: &str = "observedGeneration";
pub(super) const LAST_TRANSITION_TIME: &str = "lastTransitionTime";

/// The changes to a primary's status that a reconcile has asked for.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Staged {
    /// The new values of all our status fields other than `conditions`. If this is `None`, the
    /// fields that our field manager owns keep their current values.
    pub(super) fields: Option<Map<String, Value>>,
    /// JSON merge patches that are applied in order to those fields.
    pub(super) patches: Vec<Map<String, Value>>,
    /// The fields that keep their stored values, whatever is staged for them.
    pub(super) unchanged_fields: Vec<String>,
    /// The type and the new value of each changed condition, in the order in which they were last
    /// set. The value `None` removes the condition.
    pub(super) conditions: Vec<(String, Option<Value>)>,
    /// The new `status.observedGeneration`, or `None` to leave that field alone.
    pub(super) observed_generation: Option<i64>,
    /// The types of the conditions that the error hook has staged.
    pub(super) hook_conditions: Vec<String>,
    /// Whether the status describes a failed reconcile.
    pub(super) is_failure: bool,
    /// Whether the layer has staged `Reconciling` and `Stalled` to go with `Ready`.
    pub(super) has_kstatus: bool,
}

/// The result of [`Staged::compose`].
pub(super) struct Composed {
    /// The body of the server-side apply.
    pub(super) body: Value,
    /// Whether the body differs from the part of the stored status that we own.
    pub(super) is_change: bool,
}

impl Staged {
    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_none()
            && self.patches.is_empty()
            && self.conditions.is_empty()
            && self.observed_generation.is_none()
    }

    /// Iterates over the names of the staged fields at the top level of the status.
    pub(super) fn field_names(&self) -> impl Iterator<Item = &String> {
        self.fields.iter().chain(&self.patches).flat_map(Map::keys)
    }

    /// Returns `true` if the condition of the type `name` is staged to be set or removed.
    pub(super) fn has_condition(&self, name: &str) -> bool {
        self.conditions.iter().any(|(other, _)| other == name)
    }

    /// Returns the `status`, such as `True`, that is staged for the condition of the type `name`.
    pub(super) fn status_of(&self, name: &str) -> Option<&str> {
        let (_, condition) = self.conditions.iter().find(|(other, _)| other == name)?;
        condition.as_ref()?["status"].as_str()
    }

    /// Returns `true` if `Ready`, `Reconciling` or `Stalled` is staged to be set.
    pub(super) fn says_how_it_stands(&self) -> bool {
        let mut set = self.conditions.iter().filter(|(_, value)| value.is_some());
        set.any(|(name, _)| name == READY || is_kstatus(name))
    }

    /// Unstages `Ready`, and the conditions that the layer has staged to go with it.
    pub(super) fn forget_how_it_stands(&mut self) {
        let mut conditions = std::mem::take(&mut self.conditions);
        conditions.retain(|(name, _)| !self.goes_with_ready(name));
        self.conditions = conditions;
    }

    /// Returns `true` if the condition of the type `name` is `Ready`, or is derived from it.
    pub(super) fn goes_with_ready(&self, name: &str) -> bool {
        name == READY || (self.has_kstatus && is_kstatus(name))
    }

    /// Returns `true` if the condition of the type `name` goes with `Ready` or is the error hook's.
    pub(super) fn describes_failure(&self, name: &str) -> bool {
        self.goes_with_ready(name) || self.hook_conditions.iter().any(|other| other == name)
    }

    /// Stages a whole status, which replaces any fields that were staged before.
    pub(super) fn set_status(
        &mut self,
        mut status: Map<String, Value>,
        original: &Snapshot,
    ) -> Result<(), Error> {
        self.take_conditions(&mut status, original)?;
        self.fields = Some(status);
        Ok(())
    }

    /// Stages a JSON merge patch for the status.
    pub(super) fn merge_status(
        &mut self,
        mut patch: Map<String, Value>,
        original: &Snapshot,
    ) -> Result<(), Error> {
        self.take_conditions(&mut patch, original)?;
        self.patches.push(patch);
        Ok(())
    }

    /// Removes the conditions from `status`, and stages each of them separately.
    ///
    /// A handler often builds its status from a copy of the primary's status. Conditions that are
    /// unchanged from `original`, the primary at the start of the reconcile, are therefore not
    /// staged. They may belong to other writers, or have been set again during this reconcile.
    fn take_conditions(
        &mut self,
        status: &mut Map<String, Value>,
        original: &Snapshot,
    ) -> Result<(), Error> {
        if let Some(Value::Array(conditions)) = status.remove(CONDITIONS) {
            let original: Value = original.decode()?;
            let original_conditions = conditions_of(&original);
            for condition in conditions {
                let is_copied = original_conditions
                    .iter()
                    .any(|original| is_copy_of(&condition, original));
                if !is_copied {
                    let name = text_field(&condition, "type").to_owned();
                    self.set_condition(name, Some(condition));
                }
            }
        }
        Ok(())
    }

    /// Stages the condition of the type `name`, or its removal if `condition` is `None`.
    pub(super) fn set_condition(&mut self, name: String, condition: Option<Value>) {
        self.conditions.retain(|(other, _)| *other != name);
        self.conditions.push((name, condition));
    }

    /// Returns the body of a server-side apply that makes the staged changes to the status of
    /// `live`.
    ///
    /// An apply removes the fields that its manager owns but does not send. The body therefore
    /// repeats everything that `manager` owns in the status and that has not been replaced.
    pub(super) fn compose(
        &self,
        live: &Snapshot,
        manager: &str,
        schema: &Schema,
    ) -> Result<Composed, Error> {
        let object: Value = live.decode()?;
        let entries = live.managed_fields()?;
        let ownership = StatusOwnership::new(&entries, manager);
        let our_status = ownership.our_part_of(&object["status"]);

        let mut status = self.compose_fields(&our_status);
        let hides_failure = self.is_failure && schema.lacks(CONDITIONS);
        if let Some(generation) = self.observed_generation
            && !hides_failure
        {
            status.insert(OBSERVED_GENERATION.into(), generation.into());
        }

        if !self.conditions.is_empty() {
            let live_conditions = conditions_of(&object);
            // If the schema keys the conditions by type, an apply merges them and we send only our
            // own. Otherwise an apply replaces the list, so we must send other writers' too.
            let mut conditions = if ownership.are_conditions_keyed {
                items_of(status.get(CONDITIONS)).to_vec()
            } else {
                live_conditions.to_vec()
            };
            self.update_conditions(&mut conditions, live_conditions, schema);
            status.insert(CONDITIONS.into(), conditions.into());
        }
        status.retain(|name, _| !schema.lacks(name));

        let is_change = status != our_status;
        let kind = live.target().kind();
        let body = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "status": status});
        Ok(Composed { body, is_change })
    }

    /// Returns `our_status`, the part of the stored status that we own, with the staged fields.
    fn compose_fields(&self, our_status: &Map<String, Value>) -> Map<String, Value> {
        let mut status = self.fields.as_ref().unwrap_or(our_status).clone();
        for (name, patch) in self.patches.iter().flatten() {
            if patch.is_null() {
                status.remove(name);
            } else {
                json_patch::merge(status.entry(name).or_insert(Value::Null), patch);
            }
        }
        for name in &self.unchanged_fields {
            match our_status.get(name) {
                Some(stored) => status.insert(name.clone(), stored.clone()),
                None => status.remove(name),
            };
        }
        // These two fields are staged separately, so replacing the other fields keeps them.
        for name in [CONDITIONS, OBSERVED_GENERATION] {
            if let Some(stored) = our_status.get(name) {
                status.entry(name).or_insert_with(|| stored.clone());
            }
        }
        status
    }

    /// Makes the staged changes to `conditions`. A changed condition keeps its place in the list,
    /// and a new condition goes at the end. `live_conditions` supplies the transition times.
    fn update_conditions(
        &self,
        conditions: &mut Vec<Value>,
        live_conditions: &[Value],
        schema: &Schema,
    ) {
        for (name, staged) in &self.conditions {
            let has_this_type = |condition: &Value| text_field(condition, "type") == name;
            let index = conditions.iter().position(has_this_type);
            let Some(staged) = staged else {
                if let Some(index) = index {
                    conditions.remove(index);
                }
                continue;
            };
            let live = live_conditions.iter().find(|live| has_this_type(live));
            let updated = finish_condition(staged.clone(), live, schema);
            match index.and_then(|index| conditions.get_mut(index)) {
                Some(existing) => *existing = updated,
                None => conditions.push(updated),
            }
        }
    }
}

/// Returns `true` if `condition` is an unchanged copy of the condition `original`.
///
/// `lastTransitionTime` is compared too. It tells a copy from a condition that the handler has
/// built afresh with the same status, reason and message.
fn is_copy_of(condition: &Value, original: &Value) -> bool {
    let has_same_text = ["type", "status", "reason", "message", LAST_TRANSITION_TIME]
        .iter()
        .all(|name| text_field(original, name) == text_field(condition, name));
    has_same_text && original[OBSERVED_GENERATION] == condition[OBSERVED_GENERATION]
}

/// Sets the `lastTransitionTime` of `condition`, which replaces the condition `live`, and fits it
/// to `schema`.
///
/// The time from `live` is kept while the condition's `status` is unchanged, even if its reason or
/// message has changed. Otherwise the time is the one in `condition`, or else the current time.
fn finish_condition(mut condition: Value, live: Option<&Value>, schema: &Schema) -> Value {
    let kept_time = match live {
        Some(live) if live["status"] == condition["status"] => schema.transition_time(live),
        _ => None,
    };
    if let Some(fields) = condition.as_object_mut() {
        let time = kept_time
            .cloned()
            .or_else(|| fields.remove(LAST_TRANSITION_TIME))
            .unwrap_or_else(|| json!(Time(Timestamp::now())));
        fields.insert(LAST_TRANSITION_TIME.into(), time);
        schema.fit(fields);
    }
    condition
}

/// Returns the condition of the type `name` in the status of `object`.
pub(super) fn stored_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    conditions_of(object)
        .iter()
        .find(|condition| condition["type"] == name)
}

/// Returns the `status.conditions` of `object`, or an empty slice if it has none.
pub(super) fn conditions_of(object: &Value) -> &[Value] {
    items_of(object["status"].get(CONDITIONS))
}

/// Returns the field `name` of `condition`, or `""` if the field is missing or is not a string.
fn text_field<'a>(condition: &'a Value, name: &str) -> &'a str {
    condition[name].as_str().unwrap_or_default()
}
