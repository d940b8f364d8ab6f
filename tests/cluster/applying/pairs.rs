//! Generates the pairs of objects for the differential test, from the choices in `shapes.yaml`.

use serde::Deserialize;
use serde_json::Map;

use super::*;

/// The objects of one kind that can be generated.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Shape {
    api_version: String,
    kind: String,
    plural: String,
    base: Value,
    /// The JSON pointer of the kind's Pod template, which gets the slots of `PodTemplate`.
    template: Option<String>,
    slots: Vec<Slot>,
}

/// Some fields of the object at one JSON pointer, and the values that they can have together.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Slot {
    at: String,
    choices: Vec<Map<String, Value>>,
    /// The name by which an error must call the slot, if the API server may refuse to change it.
    pub(super) immutable: Option<String>,
}

/// What somebody else does between the two applies.
#[derive(Debug)]
pub(super) enum Interference {
    Nothing,
    /// Each slot gets the choice with this index.
    Edit(Vec<(Slot, usize)>),
    Restore,
}

pub(super) struct Pair {
    pub(super) kind: Kind,
    pub(super) first: Value,
    pub(super) interference: Interference,
    pub(super) second: Value,
    /// The slots in which the two objects differ.
    pub(super) changed: Vec<Slot>,
}

pub(super) fn shapes() -> Vec<Shape> {
    let mut shapes: Vec<Shape> = typed(documents(include_str!("shapes.yaml")).into());
    let pod = shapes.remove(0);
    for shape in &mut shapes {
        shape.slots.push(pod.slots[0].clone());
        let Some(template) = &shape.template else {
            continue;
        };
        json_patch::merge(shape.base.pointer_mut(template).unwrap(), &pod.base);
        for slot in &pod.slots[1..] {
            shape.slots.push(Slot {
                at: format!("{template}{}", slot.at),
                choices: slot.choices.clone(),
                immutable: (shape.kind == "Job").then(|| "spec.template".into()),
            });
        }
    }
    shapes
}

impl Shape {
    pub(super) fn kind(&self) -> Kind {
        Kind::new(
            self.api_version.clone(),
            self.kind.clone(),
            self.plural.clone(),
        )
    }
}

impl Slot {
    /// Removes all of the slot's fields from `object`.
    pub(super) fn clear(&self, object: &mut Value) {
        if let Some(Value::Object(fields)) = object.pointer_mut(&self.at) {
            fields.retain(|name, _| !self.choices.iter().any(|choice| choice.contains_key(name)));
        }
    }

    pub(super) fn set(&self, object: &mut Value, choice: usize) {
        self.clear(object);
        for (name, value) in &self.choices[choice] {
            object.pointer_mut(&self.at).unwrap()[name] = value.clone();
        }
    }
}

impl Pair {
    pub(super) fn generate(shapes: &[Shape], seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        // Workloads have by far the most slots, so they get a larger share of the seeds.
        let weight = |shape: &Shape| shape.slots.len().div_ceil(4);
        let tickets = shapes
            .iter()
            .flat_map(|shape| std::iter::repeat_n(shape, weight(shape)));
        let tickets = Vec::from_iter(tickets);
        let shape = tickets[seed as usize % tickets.len()];

        let mut first = with(shape.base.clone(), "", json!({"metadata": {}}));
        let mut second = first.clone();
        let mut changed = Vec::new();
        let mut edits = Vec::new();
        for slot in &shape.slots {
            let before = random.usize(..slot.choices.len());
            let other = random.usize(..slot.choices.len());
            let odds = if slot.immutable.is_some() { 0.15 } else { 0.6 };
            let after = if random.f64() < odds { other } else { before };
            slot.set(&mut first, before);
            slot.set(&mut second, after);
            if before != after {
                changed.push(slot.clone());
            }
            if slot.immutable.is_none() && random.f64() < 0.35 {
                edits.push((slot.clone(), random.usize(..slot.choices.len())));
            }
        }
        let interference = match random.u8(..10) {
            0..3 => Interference::Nothing,
            // The API server refuses a Job that comes with the selector of an earlier one.
            3..5 if shape.kind != "Job" => Interference::Restore,
            _ => Interference::Edit(edits),
        };
        Self {
            kind: shape.kind(),
            first,
            interference,
            second,
            changed,
        }
    }
}
