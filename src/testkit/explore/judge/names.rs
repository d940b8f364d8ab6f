//! Gives objects names that hold from run to run, although parts of their real names are random.

use std::collections::BTreeSet;

use super::super::{
    recording::Recording,
    state::{Id, json_of},
};

/// Which names vary, as the clean runs have shown it.
#[derive(Default)]
pub(in super::super) struct Names {
    /// The labels of the objects that every clean run has had.
    stable: BTreeSet<String>,
    /// The beginnings of the labels that vary.
    prefixes: BTreeSet<String>,
}

impl Names {
    pub(super) fn learn(runs: &[Recording]) -> Self {
        let labels_in = |run: &Recording| -> BTreeSet<String> {
            let objects = run.all_seen();
            objects
                .map(|object| Id::of(object).label(&run.namespace))
                .collect()
        };
        let labels: Vec<BTreeSet<String>> = runs.iter().map(labels_in).collect();
        let mut stable = labels.first().cloned().unwrap_or_default();
        stable.retain(|label| labels.iter().all(|others| others.contains(label)));

        let mut prefixes = BTreeSet::new();
        for (index, run) in runs.iter().enumerate() {
            let others = &labels[(index + 1) % runs.len()];
            for object in run.all_seen() {
                let label = Id::of(object).label(&run.namespace);
                if stable.contains(&label) {
                    continue;
                }
                if json_of(object)["metadata"]["generateName"].is_string() {
                    // The API server adds five characters.
                    prefixes.insert(label[..label.len().saturating_sub(5)].to_owned());
                    continue;
                }
                let candidates = others.difference(&stable);
                let shared = candidates.filter_map(|other| shared_words(&label, other));
                prefixes.extend(shared.max_by_key(|prefix| prefix.len()).map(Into::into));
            }
        }
        Self { stable, prefixes }
    }

    /// Returns the label of `id` in the run that has `namespace`, with `*` for a part that varies.
    pub(in super::super) fn alias(&self, id: &Id, namespace: &str) -> String {
        let label = id.label(namespace);
        if self.stable.contains(&label) {
            return label;
        }
        let prefixes = self
            .prefixes
            .iter()
            .filter(|prefix| label.starts_with(*prefix));
        match prefixes.max_by_key(|prefix| prefix.len()) {
            Some(prefix) => format!("{prefix}*"),
            None => label,
        }
    }
}

/// Returns the beginning that two labels share, up to a separator, because two random suffixes may
/// begin alike by chance. Returns `None` if the labels are of different kinds.
fn shared_words<'a>(label: &'a str, other: &str) -> Option<&'a str> {
    let shared = label
        .bytes()
        .zip(other.bytes())
        .take_while(|(a, b)| a == b)
        .count();
    let end = label.get(..shared)?.rfind(['/', '-', '.'])?;
    label.get(..=end)
}
