//! Reads and tasks that run outside a reconcile.
