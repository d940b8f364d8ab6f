//! Works out whether the caches that answered a read could have missed an object.

use crate::{
    cache::{BY_OWNER, Division, Query, Watch},
    error::Error,
    object::{Key, Kind},
    pass::ControllerState,
    source::Route,
};

/// Returns `true` if an object that is not in the cache of `watch` is known not to exist at `key`.
/// The watch must cover the namespace of `key`.
pub(super) fn proves_absence(watch: &Watch, key: &Key) -> bool {
    let scope = watch.scope();
    let would_hold_it = scope.labels.selects_all()
        && scope.shard.is_none()
        && scope.division.is_none()
        && scope.fields.always_selects(key);
    // No object of an optional kind exists while the kind is not installed.
    would_hold_it || watch.status().absent
}

/// Returns `true` if objects that the list `query` asks for may be only in another replica's cache.
///
/// The answer does not depend on the slots that this replica has now, since those can change during
/// a read. A program thus makes the same requests with any number of replicas.
pub(super) fn is_divided_for(watch: &Watch, query: &Query) -> bool {
    match (&watch.scope().division, query) {
        (None, _) => false,
        // Only a primary's own reconcile asks for the objects that it owns.
        (Some(Division::Owner(_)), Query::Index(index, _)) if *index == *BY_OWNER => false,
        _ => true,
    }
}

/// Returns `true` if the namespaces and selectors of `wider` admit all that those of `narrower` do.
pub(super) fn subsumes(wider: &Watch, narrower: &Watch) -> bool {
    let (wide, narrow) = (wider.scope(), narrower.scope());
    spans(wider, narrower)
        && narrow.labels.implies(&wide.labels)
        && (wide.fields.selects_all() || wide.fields == narrow.fields)
}

/// Warns once that lists of `kind` go to the API server. A strict controller only warns too, since
/// the answer is right.
pub(super) fn report_divided_list(controller: &ControllerState, kind: &Kind) {
    let warning = format!(
        "each list of {kind} goes to the API server, because under --balance a replica caches only \
         its own share; use `.owned()` or `.related()`, or give the source an index, which makes \
         every replica cache it whole"
    );
    controller.warnings.log_once(&warning, &warning);
}

/// Warns once if a list from `watches` leaves objects out because of a filter that the author of
/// the list did not choose. In a strict controller, that fails the list.
pub(super) fn report_implicit_filter(
    controller: &ControllerState,
    watches: &[Watch],
) -> Result<(), Error> {
    if !watches.iter().any(is_filtered) {
        return Ok(());
    }
    let view = controller.sources.view();
    let is_chosen = |watch: &Watch| {
        let chooses = |route: &Route| route.uses(watch) && !route.has_implicit_filter();
        !is_filtered(watch) || view.routes.iter().any(|route| chooses(route))
    };
    let chosen: Vec<&Watch> = watches.iter().filter(|watch| is_chosen(watch)).collect();
    let Some(watch) = watches
        .iter()
        .find(|watch| !chosen.iter().any(|other| spans(other, watch)))
    else {
        return Ok(());
    };

    let kind = &watch.scope().kind;
    let warning = format!(
        "a list of {kind} leaves objects out, because the cache holds only those {}; watch the \
         kind with `Controller::watches`, or add `.from_server()` to list them all, or add \
         `.cached_only()` if the cached objects are the ones that you want",
        describe_filter(watch)
    );
    controller
        .warnings
        .report_topic(&format!("filtered list of {kind}"), &warning)
}

/// Warns once that lists of `kind` leave out the namespace of `watch`, which cannot be listed.
///
/// A strict controller only warns too. The cause is in the cluster and not in the program, and one
/// namespace must not stop the work in the others.
pub(super) fn report_unlistable(controller: &ControllerState, kind: &Kind, watch: &Watch) {
    let Some(failure) = watch.status().failure else {
        return;
    };
    let namespace = watch.scope().namespace.as_deref().unwrap_or_default();
    let topic = format!("a list of {kind} leaves out namespace {namespace}");
    controller
        .warnings
        .log_once(&topic, &format!("{topic}: {failure}"));
}

/// Returns `true` if `watch` covers a single namespace, has never synced, and is failing.
pub(super) fn is_unlistable_namespace(watch: &Watch) -> bool {
    watch.scope().namespace.is_some() && !watch.status().synced && watch.status().failure.is_some()
}

fn is_filtered(watch: &Watch) -> bool {
    watch.scope().has_selector() || watch.scope().shard.is_some()
}

/// Returns `true` if `wider` watches every namespace that `narrower` does.
fn spans(wider: &Watch, narrower: &Watch) -> bool {
    let namespace = &wider.scope().namespace;
    namespace.is_none() || *namespace == narrower.scope().namespace
}

/// Describes the objects that `watch` holds, as in `with tier=web in shard 0/2`.
fn describe_filter(watch: &Watch) -> String {
    let scope = watch.scope();
    let mut parts = Vec::new();
    if !scope.labels.selects_all() {
        parts.push(format!("with {}", scope.labels));
    }
    if let Some(shard) = scope.shard {
        parts.push(format!("in shard {shard}"));
    }
    parts.join(" ")
}
