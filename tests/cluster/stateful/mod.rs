//! Replacements and rollouts.
