//! Finds ordering rules that never apply because they misspell the name of the other layer.

use super::Declaration;
use crate::{error::Error, pass::Warnings};

/// The largest edit distance at which one name is taken for a misspelling of another.
const MAX_EDITS: usize = 2;

/// Reports each `above` or `below` rule that names a layer which `stack` lacks, if `stack` has a
/// layer with a similar name. `stack` must hold all of the controller's layers.
///
/// Naming an absent layer is not a mistake in itself, because most layers are optional.
pub(super) fn check(stack: &[Declaration], warnings: &Warnings) -> Result<(), Error> {
    let names = || stack.iter().map(Declaration::name);
    for layer in stack {
        for named in layer.optional_neighbours() {
            if names().any(|name| name == named) {
                continue;
            }
            let similar = names().find(|name| *name != layer.name() && is_misspelling(named, name));
            if let Some(similar) = similar {
                warnings.report(&format!(
                    "{} has an ordering rule about {named:?}, which is not in the stack, so the \
                     rule does nothing; did you mean {similar:?}?",
                    layer.name()
                ))?;
            }
        }
    }
    Ok(())
}

/// Returns `true` if a rule that says `named` was probably meant for the layer called `present`.
fn is_misspelling(named: &str, present: &str) -> bool {
    // A name such as `MyRetryLayer` belongs to a replacement for `RetryLayer`. The rules about
    // `RetryLayer` are spelt correctly, and the author of the replacement cannot change them.
    if present.ends_with(named) {
        return false;
    }
    let lacks_suffix = present.strip_suffix("Layer") == Some(named);
    lacks_suffix || strsim::osa_distance(named, present) <= MAX_EDITS
}

#[cfg(test)]
mod tests {
    use super::is_misspelling;

    #[test]
    fn two_edits_or_a_missing_suffix_are_a_misspelling() {
        for named in [
            "SanitiserLayer",
            "sanitizerlayer",
            "SnaitizerLayre",
            "Sanitizer",
        ] {
            assert!(is_misspelling(named, "SanitizerLayer"), "{named}");
        }
    }

    #[test]
    fn the_name_of_another_layer_is_not_a_misspelling() {
        assert!(!is_misspelling("sanitiserlayer", "SanitizerLayer"));
        assert!(!is_misspelling("Sanit", "SanitizerLayer"));
        assert!(!is_misspelling("RelayLayer", "MyRelayLayer"));
    }
}
