//! What a user of the operator does, step by step.

use std::fmt;

use serde_json::Value;

use crate::object::{Key, Kind, Object};

/// The text that stands for a run's namespace, in a scenario and in a report.
pub(super) const NAMESPACE: &str = "$NAMESPACE";

/// A few steps that create, edit and delete objects. The operator comes to rest after each.
///
/// An object without a namespace goes in the run's own. In any text, `$NAMESPACE` stands for the name
/// of that namespace. Put it in the names of other namespaces and of cluster-scoped objects, so that
/// runs can overlap.
#[derive(Clone, Default)]
#[must_use]
pub struct Scenario {
    pub(super) steps: Vec<Step>,
}

#[derive(Clone)]
pub(super) struct Step {
    pub(super) action: Action,
    /// Whether the operator may be failing when it has come to rest after this step.
    pub(super) may_fail: bool,
}

#[derive(Clone)]
pub(super) enum Action {
    Apply(String),
    Patch(Kind, Key, Value),
    Delete(Kind, Key),
    /// The last step of every run, which deletes the scenario's primaries.
    DeletePrimaries,
}

impl Scenario {
    /// Returns a scenario with no steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a step that applies the objects in `yaml`, which may also be JSON.
    pub fn apply(self, yaml: impl Into<String>) -> Self {
        self.then(Action::Apply(yaml.into()))
    }

    /// Adds a step that changes an object by a JSON merge patch. A patch that has only the field
    /// `status` goes to that subresource.
    pub fn patch<K: Object>(self, name: impl Into<Key>, patch: Value) -> Self {
        self.then(Action::Patch(Kind::of::<K>(), name.into(), patch))
    }

    /// Adds a step that deletes an object.
    pub fn delete<K: Object>(self, name: impl Into<Key>) -> Self {
        self.then(Action::Delete(Kind::of::<K>(), name.into()))
    }

    /// Says that the previous step is a user's mistake, such as a spec that the operator refuses.
    ///
    /// The operator may then be failing when it comes to rest, though it may not panic. After the
    /// next step that has no such mark, all must be as if the mistake had not been made.
    pub fn which_is_a_mistake(mut self) -> Self {
        if let Some(step) = self.steps.last_mut() {
            step.may_fail = true;
        }
        self
    }

    pub(super) fn then(mut self, action: Action) -> Self {
        let may_fail = false;
        self.steps.push(Step { action, may_fail });
        self
    }
}

/// Shows only the number of steps, because a step may hold a Secret.
impl fmt::Debug for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scenario({} steps)", self.steps.len())
    }
}
