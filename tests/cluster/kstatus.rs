//! The conditions `Reconciling` and `Stalled`.
