//! What happened in one run.

use std::collections::BTreeSet;

use serde_json::Value;

use super::state::{Id, Objects};
use crate::{
    error::ErrorKind,
    object::{Kind, Snapshot},
};

#[derive(Clone, Default)]
pub(super) struct Recording {
    pub(super) namespace: String,
    /// The step that is being played.
    pub(super) step: usize,
    pub(super) entries: Vec<Entry>,
    pub(super) rests: Vec<Rest>,
    /// The objects as the latest list and the writes since then have shown them.
    pub(super) latest: Objects,
    /// The state outside the cluster before the first step.
    pub(super) outside_at_start: Value,
    /// Every kind that has been written or watched, at one version each.
    pub(super) kinds: Vec<Kind>,
    /// The kinds that the operator has watched, by their plurals.
    pub(super) watched: BTreeSet<String>,
    pub(super) primary_kinds: Vec<Kind>,
    /// The index of the entry at which the plan's fault has struck last, if it has.
    pub(super) struck_at: Option<usize>,
    /// Why the run ended before its last step, if it did.
    pub(super) halt: Option<Halt>,
}

/// One line of a run's timeline.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) step: usize,
    pub(super) actor: Actor,
    pub(super) deed: Deed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Actor {
    /// The scenario.
    User,
    Operator,
    /// The explorer in the part of the garbage collector or of a workload's controller.
    Cluster,
    /// The explorer, injecting its fault.
    Fault,
}

#[derive(Clone)]
pub(super) enum Deed {
    Write(Write),
    Note(String),
}

#[derive(Clone)]
pub(super) struct Write {
    pub(super) verb: &'static str,
    /// The object. After a create with `generateName`, this has the name that was generated.
    pub(super) id: Id,
    /// The subresource with a slash before it, or nothing.
    pub(super) subresource: String,
    pub(super) effect: Effect,
    /// The object after the write, if the response showed it.
    pub(super) object: Option<Snapshot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Created,
    Changed,
    Unchanged,
    /// A delete has set the object's deletionTimestamp.
    Terminating,
    Gone,
    /// The API server answered with this status code.
    Refused(u16),
}

/// The state in which the operator came to rest.
#[derive(Clone)]
pub(super) struct Rest {
    pub(super) step: usize,
    /// How many entries had been recorded by then.
    pub(super) entries: usize,
    pub(super) objects: Objects,
    pub(super) outside: Value,
    pub(super) failing: Vec<Failing>,
}

/// A primary whose reconciles keep failing.
#[derive(Clone)]
pub(super) struct Failing {
    pub(super) primary: Id,
    pub(super) error: String,
    pub(super) kind: Option<ErrorKind>,
}

#[derive(Clone, Debug)]
pub(super) enum Halt {
    /// The operator did not come to rest, for this reason.
    Restless(String),
    /// The operator's `run` returned with this error.
    Stopped(String),
    /// The plan makes no sense here, or the explorer's own request failed.
    Unplayable(String),
}

impl Write {
    /// Returns `true` if this was a delete that took effect.
    pub(super) fn is_deletion(&self) -> bool {
        self.verb == "delete" && matches!(self.effect, Effect::Terminating | Effect::Gone)
    }

    /// Makes the change of this write in `objects`.
    pub(super) fn apply_to(&self, objects: &mut Objects) {
        if self.effect == Effect::Gone {
            objects.remove(&self.id);
        } else if let Some(object) = &self.object {
            objects.insert(self.id.clone(), object.clone());
        }
    }
}

impl Recording {
    /// Returns `true` if a primary was being deleted when the objects were last listed.
    pub(super) fn has_terminating_primary(&self) -> bool {
        let mut objects = self.latest.iter();
        objects.any(|(id, object)| self.is_primary(id) && object.is_terminating())
    }

    pub(super) fn note(&mut self, actor: Actor, text: impl Into<String>) {
        self.push(actor, Deed::Note(text.into()));
    }

    /// Records that the fault has struck, as `text` describes.
    pub(super) fn strike(&mut self, text: impl Into<String>) {
        self.struck_at = Some(self.entries.len());
        self.note(Actor::Fault, text);
    }

    /// Records a write that got the status `code`. `object` is the object in the response, and is
    /// `None` if the response was a `Status` or that of a subresource.
    pub(super) fn write(
        &mut self,
        actor: Actor,
        (verb, id, subresource): (&'static str, Id, &str),
        code: u16,
        object: Option<Snapshot>,
    ) -> Write {
        let id = object.as_ref().map_or(id, Id::of);
        let before = self.latest.get(&id).map(Snapshot::version);
        let effect = match &object {
            _ if code >= 300 => Effect::Refused(code),
            Some(_) if code == 201 => Effect::Created,
            Some(object) if object.is_gone() => Effect::Gone,
            Some(object) if verb == "delete" && !object.is_terminating() => Effect::Gone,
            None if verb == "delete" => Effect::Gone,
            Some(object) if before == Some(object.version()) => Effect::Unchanged,
            Some(_) if verb == "delete" => Effect::Terminating,
            _ => Effect::Changed,
        };
        if let Some(object) = &object {
            self.add_kind(object.target().kind());
        }
        let write = Write {
            verb,
            id,
            subresource: subresource.into(),
            effect,
            object,
        };
        write.apply_to(&mut self.latest);
        self.push(actor, Deed::Write(write.clone()));
        write
    }

    fn push(&mut self, actor: Actor, deed: Deed) {
        let step = self.step;
        self.entries.push(Entry { step, actor, deed });
    }

    pub(super) fn add_kind(&mut self, kind: &Kind) {
        let is_same =
            |other: &Kind| other.group() == kind.group() && other.plural() == kind.plural();
        if !self.kinds.iter().any(is_same) {
            self.kinds.push(kind.clone());
        }
    }

    pub(super) fn is_primary(&self, id: &Id) -> bool {
        self.primary_kinds.iter().any(|kind| id.is_of(kind))
    }

    /// Returns each write with its entry.
    pub(super) fn writes(&self) -> impl Iterator<Item = (&Entry, &Write)> {
        self.entries.iter().filter_map(|entry| match &entry.deed {
            Deed::Write(write) => Some((entry, write)),
            Deed::Note(_) => None,
        })
    }

    /// Returns the objects that `actor` has created.
    pub(super) fn created_by(&self, actor: Actor) -> BTreeSet<&Id> {
        self.writes()
            .filter(|(entry, write)| entry.actor == actor && write.effect == Effect::Created)
            .map(|(_, write)| &write.id)
            .collect()
    }

    /// Returns every state of every object that the run has seen.
    pub(super) fn all_seen(&self) -> impl Iterator<Item = &Snapshot> {
        let written = self.writes().filter_map(|(_, write)| write.object.as_ref());
        written.chain(self.rests.iter().flat_map(|rest| rest.objects.values()))
    }

    /// Returns an object that this run has written and that another run would write too.
    pub(super) fn shared_object(&self) -> Option<&Id> {
        let mut written = self.writes().map(|(_, write)| &write.id);
        written.find(|id| !id.key.to_string().contains(&self.namespace))
    }
}
