//! Collects the declarations of a stack's layers while `Controller::build` applies them.

use std::{cell::RefCell, collections::BTreeSet};

use parking_lot::Mutex;

use super::Declaration;

tokio::task_local! {
    /// The declarations that the `build` on this thread has collected, innermost layer first.
    ///
    /// Boxing and `buffer` hide a layer's type from the controller, so the controller cannot ask
    /// the layers for their declarations. Each layer adds its own here when it is applied.
    static COLLECTED: RefCell<Vec<Declaration>>;
}

/// The names of the layers that have called `Declaration::register` outside any `build`.
///
/// A layer can be applied ahead of `build`, on another thread, or during a reconcile. `build` does
/// not collect such a layer, but the layer has not forgotten to register, so it gets no warning.
static REGISTERED_OUTSIDE_BUILD: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

/// Hands `layer` to the `build` that is applying it. If there is none, only its name is recorded.
pub(super) fn register(layer: &Declaration) {
    let in_build = COLLECTED.try_with(|collected| collected.borrow_mut().push(layer.clone()));
    if in_build.is_err() {
        REGISTERED_OUTSIDE_BUILD.lock().insert(layer.name());
    }
}

/// Returns `true` if a layer called `name` has registered while no `build` was applying it.
pub(super) fn is_registered_outside_build(name: &str) -> bool {
    REGISTERED_OUTSIDE_BUILD.lock().contains(name)
}

/// Calls `apply`, which applies layers to a service. Returns that service, and the declarations
/// that the layers registered, from the outermost layer to the innermost.
pub(crate) fn collect<S>(apply: impl FnOnce() -> S) -> (S, Vec<Declaration>) {
    COLLECTED.sync_scope(RefCell::default(), || {
        let service = apply();
        let mut layers = COLLECTED.with(RefCell::take);
        // A `ServiceBuilder` applies its innermost layer first.
        layers.reverse();
        (service, layers)
    })
}
