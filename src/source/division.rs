//! Chooses the sources of which a replica under `--balance` caches only its own share.

use std::sync::Arc;

use super::{Link, Route};
use crate::{cache::Division, object::Kind};

/// Divides the routes that a controller was built with. The first is that of the primaries.
pub(crate) fn divide_all(mut routes: Vec<Route>, primary: &Kind) -> Vec<Route> {
    // An index must find every object, so the indexes of the primaries get a watch of their own.
    if let Some(first) = routes.first_mut()
        && !first.indexes.is_empty()
    {
        let mut whole = first.clone();
        whole.link = Link::Mapped(Arc::new(|_| Vec::new()), None);
        whole.filter = None;
        first.indexes.clear();
        routes.push(whole);
    }
    let divided = |route: &Route| divide(route.clone(), routes.iter(), primary);
    routes.iter().map(divided).collect()
}

/// Divides `route`, unless one of the `others` needs all of the same objects anyway.
pub(super) fn divide<'a>(
    mut route: Route,
    mut others: impl Iterator<Item = &'a Route>,
    primary: &Kind,
) -> Route {
    let needs_all =
        |other: &Route| other.scope == route.scope && division_of(other, primary).is_none();
    if route.is_primary() || !others.any(needs_all) {
        route.scope.division = division_of(&route, primary);
    }
    route
}

/// Returns how to tell the slot of each object of `route`, or `None` if any primary may need it.
fn division_of(route: &Route, primary: &Kind) -> Option<Division> {
    if route.is_primary() {
        return Some(Division::Name);
    }
    // A transform may remove the label and the annotation from the cached objects.
    if !route.indexes.is_empty() || route.scope.transform.is_some() {
        return None;
    }
    match (&route.link, &route.annotation) {
        (Link::Owner, _) => Some(Division::Owner(primary.clone())),
        (Link::Mapped(..), Some(key)) => Some(Division::Annotation {
            key: key.clone(),
            primary: primary.clone(),
        }),
        _ => None,
    }
}
