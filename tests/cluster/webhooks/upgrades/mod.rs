//! What `check` says before an upgrade.
