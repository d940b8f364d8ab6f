//! What the clean runs have in common, and in which fields they differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    super::recording::Recording,
    Names,
    normal::{Normalizer, State},
};

/// A word that is shorter than this could be alike in two values by chance.
const MIN_RANDOM_WORD: usize = 6;

/// A field of a state, as the key of its object and its path.
pub(super) type Place = (String, String);

pub(in super::super) struct Baseline {
    pub(in super::super) runs: Vec<Recording>,
    pub(in super::super) names: Arc<Names>,
    /// For each clean run, its state after each step.
    pub(super) states: Vec<Vec<State>>,
    /// The fields whose values vary, by alias and path, each with the words in it that do not.
    varying: BTreeMap<Place, BTreeSet<String>>,
    /// The sections in which even the names of the fields vary, by alias and path.
    varying_sections: BTreeSet<Place>,
}

impl Baseline {
    pub(in super::super) fn learn(runs: Vec<Recording>) -> Self {
        let names = Arc::new(Names::learn(&runs));
        let states_of = |run: &Recording| {
            let rests = run.rests.iter();
            rests
                .map(|rest| Normalizer::new(&names, run, &rest.objects).state(rest))
                .collect()
        };
        let states: Vec<Vec<State>> = runs.iter().map(states_of).collect();
        let mut varying = BTreeMap::<Place, BTreeSet<String>>::new();
        let mut varying_sections = BTreeSet::new();
        for (index, run) in states.iter().enumerate() {
            let other_run = &states[(index + 1) % states.len()];
            for (state, other_state) in run.iter().zip(other_run) {
                for (key, object) in state {
                    let Some(other) = other_state.get(key) else {
                        continue;
                    };
                    for (path, value) in &object.fields {
                        match other.fields.get(path) {
                            Some(other) if other == value => {}
                            Some(other) => {
                                let stable = varying.entry((object.alias.clone(), path.clone()));
                                stable.or_default().extend(&words(value) & &words(other));
                            }
                            None => {
                                _ = varying_sections
                                    .insert((object.alias.clone(), section_of(path, &other.fields)))
                            }
                        }
                    }
                }
            }
        }
        Self {
            runs,
            names,
            states,
            varying,
            varying_sections,
        }
    }

    pub(in super::super) fn first(&self) -> &Recording {
        &self.runs[0]
    }

    /// Returns the fields and sections that are not compared, in the form in which reports name them.
    pub(in super::super) fn masked(&self) -> Vec<String> {
        let places = self.varying.keys().chain(&self.varying_sections);
        places
            .map(|(alias, path)| format!("{alias} {path}"))
            .collect()
    }

    pub(super) fn value_varies(&self, alias: &str, path: &str) -> bool {
        self.varying.contains_key(&(alias.into(), path.into()))
    }

    pub(super) fn presence_varies(&self, alias: &str, path: &str) -> bool {
        let mut sections = self.varying_sections.iter();
        sections.any(|(other, section)| other == alias && is_below(path, section))
    }

    /// Returns the words of `value` that are new in each run, such as a password in a URL. A field
    /// that does not vary has none.
    pub(super) fn random_words(&self, alias: &str, path: &str, value: &str) -> BTreeSet<String> {
        match self.varying.get(&(alias.into(), path.into())) {
            Some(stable) => &words(value) - stable,
            None => BTreeSet::new(),
        }
    }

    /// Returns `true` if the fields `a` and `b` of `state` have a random word in common, or if either
    /// is missing.
    pub(super) fn agree(&self, state: &State, a: &Place, b: &Place) -> bool {
        let random = |(key, path): &Place| {
            let object = state.get(key)?;
            Some(self.random_words(&object.alias, path, object.fields.get(path)?))
        };
        random(a)
            .zip(random(b))
            .is_none_or(|(a, b)| !a.is_disjoint(&b))
    }

    /// Returns the pairs of fields that hold one random value after `step`, in every clean run.
    pub(super) fn copies(&self, step: usize) -> Vec<(Place, Place)> {
        let mut holders = BTreeMap::<String, Vec<Place>>::new();
        for (key, object) in &self.states[0][step] {
            for (path, value) in &object.fields {
                for word in self.random_words(&object.alias, path, value) {
                    holders
                        .entry(word)
                        .or_default()
                        .push((key.clone(), path.clone()));
                }
            }
        }
        let mut pairs = Vec::new();
        for pair in holders.values().flat_map(|places| places.windows(2)) {
            if self
                .states
                .iter()
                .all(|run| self.agree(&run[step], &pair[0], &pair[1]))
            {
                pairs.push((pair[0].clone(), pair[1].clone()));
            }
        }
        pairs
    }
}

/// Returns `true` if `path` is `section`, or leads to a field within it.
pub(super) fn is_below(path: &str, section: &str) -> bool {
    let rest = path.strip_prefix(section);
    section.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

/// Returns the innermost section of `path` that `other` has too, or else the path itself.
fn section_of(path: &str, other: &BTreeMap<String, String>) -> String {
    let mut sections = path.rmatch_indices(['.', '[']).map(|(end, _)| &path[..end]);
    let shared = sections.find(|section| other.keys().any(|path| is_below(path, section)));
    shared.unwrap_or(path).into()
}

/// Returns the long words of `value`, or all of it if it has none.
fn words(value: &str) -> BTreeSet<String> {
    let words = value.split(|c: char| !c.is_alphanumeric());
    let long: BTreeSet<String> = words
        .filter(|word| word.len() >= MIN_RANDOM_WORD)
        .map(Into::into)
        .collect();
    if long.is_empty() && value.len() >= MIN_RANDOM_WORD {
        return BTreeSet::from([value.into()]);
    }
    long
}
