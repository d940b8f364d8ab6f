//! Starts and stops a controller's watches to match its sources and namespaces, both of which can
//! change while the controller runs.

mod namespaces;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    sync::{Arc, Weak, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::Notify, time::sleep};

use super::{
    Link, Namespaces, Route, division::divide, feed::Feed, indexes::AddedIndex, view::View,
};
use crate::{
    cache::{Index, Registry, Running, Scope, WatchStatus},
    error::Error,
    object::{Kind, Snapshot},
    queue::{Departure, Hold, SharedQueue, Trigger},
};

/// After the watches have been realigned, the next realignment waits this long for each watch. Its
/// cost grows with their number, so namespaces that are created in a burst are taken in batches.
const PAUSE_PER_WATCH: Duration = Duration::from_micros(25);

/// The sources of one running controller, and the watches that serve them.
pub(crate) struct Sources {
    /// The kind of the controller's primaries.
    pub(crate) primary: Kind,
    pub(super) queue: Arc<SharedQueue>,
    /// Wakes [`Sources::maintain`] when the watches may need to change. Code that holds a watch's
    /// locks notifies this, because calling [`Sources::sync_watches`] could deadlock.
    pub(super) changed: Notify,
    registry: Arc<Registry>,
    namespaces: Namespaces,
    /// The routes that the controller was built with, as opposed to those that reconciles add.
    fixed: Vec<Arc<Route>>,
    state: Mutex<State>,
    view: RwLock<Arc<View>>,
    /// Whether the namespaces are selected by label, and the view lacks their watches so far.
    awaits_namespaces: AtomicBool,
}

/// The part of [`Sources`] that changes when watches start and stop.
#[derive(Default)]
struct State {
    /// The sources that reconciles have added, by name.
    added: BTreeMap<String, AddedSource>,
    /// The watches that the controller uses now.
    bindings: HashMap<Scope, Binding>,
    /// The route that watches Namespaces, if the controller selects its namespaces by label.
    namespace_route: Option<Arc<Route>>,
    /// The status that the watch of `namespace_route` had when the namespaces were last read from it.
    namespace_status: WatchStatus,
    /// Whether the queue is on hold because that status was not up to date.
    holds_for_namespaces: bool,
}

/// A source that a reconcile has added. It runs for as long as some primary holds its handle.
struct AddedSource {
    route: Arc<Route>,
    handle: Weak<SourceHandle>,
}

/// One controller's use of one watch, which other controllers may share.
struct Binding {
    running: Arc<Running>,
    feed: Arc<Feed>,
    /// The indexes that this controller has added to the watch's cache.
    indexes: Vec<Arc<AddedIndex>>,
}

/// The routes that each watch should serve, by the scope of the watch.
type RoutesByScope = HashMap<Scope, Vec<Arc<Route>>>;

/// Keeps a source that a reconcile added running. The source stops when this handle is dropped.
pub(crate) struct SourceHandle(Weak<Sources>);

impl Sources {
    /// Starts the watches for `routes`, the first of which is the route of the primaries.
    pub(crate) fn start(
        primary: Kind,
        routes: Vec<Arc<Route>>,
        namespaces: Namespaces,
        registry: Arc<Registry>,
        queue: Arc<SharedQueue>,
    ) -> Arc<Self> {
        let sources = Arc::new(Self {
            primary,
            queue,
            changed: Notify::new(),
            registry,
            namespaces,
            fixed: routes,
            state: Mutex::default(),
            view: RwLock::default(),
            awaits_namespaces: AtomicBool::new(false),
        });
        sources.sync_watches();
        sources
    }

    /// Returns the controller's watches as they are now.
    pub(crate) fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    /// Returns `true` if the controller cannot do its work because it has lost its API server: it
    /// sees no change to any primary, or every primary is waiting for a cache that is disconnected.
    pub(crate) fn is_blind(&self) -> bool {
        let view = self.view();
        self.fixed.iter().any(|route| {
            let is_down = |status: WatchStatus| {
                status.disconnected || (route.is_primary() && status.has_lost_server())
            };
            let mut watches = view.covering(&route.scope.kind, None);
            watches.retain(|watch| route.uses(watch));
            !watches.is_empty() && watches.iter().all(|watch| is_down(watch.status()))
        })
    }

    /// Calls [`Sources::sync_watches`] whenever the sources or the namespaces change.
    pub(crate) async fn maintain(self: Arc<Self>) -> Infallible {
        let mut namespaces = self.namespaces.subscribe();
        loop {
            self.sync_watches();
            let pause = PAUSE_PER_WATCH.mul_f64(self.state.lock().bindings.len() as f64);
            if pause >= Duration::from_millis(1) {
                sleep(pause).await;
            }
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                _ = namespaces.changed() => {}
            }
        }
    }

    /// Returns a handle on the added source called `name`. If no such source is running, `route` is
    /// started under that name. `manager` is the controller's field manager.
    ///
    /// # Errors
    ///
    /// Returns the error of [`Route::bind`] if the route has to be started and is invalid.
    pub(crate) fn claim(
        self: &Arc<Self>,
        name: &str,
        route: Route,
        manager: &str,
    ) -> Result<Arc<SourceHandle>, Error> {
        let mut state = self.state.lock();
        if let Some(added) = state.added.get(name)
            && let Some(handle) = added.handle.upgrade()
        {
            return Ok(handle);
        }
        let mut route = route.named(name).bind(&self.primary, manager)?;
        let is_divided = |route: &Arc<Route>| route.scope.division.is_some();
        if self.fixed.first().is_some_and(is_divided) {
            route = divide(route, self.fixed.iter().map(Arc::as_ref), &self.primary);
        }
        let handle = Arc::new(SourceHandle(Arc::downgrade(self)));
        let added = AddedSource {
            route: Arc::new(route),
            handle: Arc::downgrade(&handle),
        };
        state.added.insert(name.into(), added);
        self.align_locked(&mut state);
        Ok(handle)
    }

    /// Starts and stops watches to match the current sources and namespaces.
    pub(crate) fn sync_watches(self: &Arc<Self>) {
        self.align_locked(&mut self.state.lock());
    }

    fn align_locked(self: &Arc<Self>, state: &mut State) {
        state
            .added
            .retain(|_, added| added.handle.strong_count() > 0);
        let namespaces = self.resolve_namespaces(state);
        let added = state.added.values().map(|added| &added.route);
        let routes: Vec<Arc<Route>> = self
            .fixed
            .iter()
            .chain(added)
            .chain(&state.namespace_route)
            .cloned()
            .collect();
        let wanted = group_by_scope(&routes, &namespaces);
        if !state.is_bound_to(&wanted) {
            self.rebind(state, wanted, routes, &namespaces);
        }
        self.follow_namespace_status(state);
    }

    /// Replaces the controller's watches with the `wanted` ones, and publishes a new [`View`].
    fn rebind(
        self: &Arc<Self>,
        state: &mut State,
        wanted: RoutesByScope,
        routes: Vec<Arc<Route>>,
        namespaces: &[Option<String>],
    ) {
        // No reconcile may start while the set of watches is half changed.
        self.queue.update(|queue, _| queue.hold(&Hold::All));

        // The old watches are left before the new ones are joined. Two watches that overlapped
        // could otherwise report the states of one object to the queue out of order.
        let retired: Vec<Binding> = state
            .bindings
            .extract_if(|scope, _| !wanted.contains_key(scope))
            .map(|(_, binding)| binding)
            .collect();
        for binding in &retired {
            binding.running.watch.leave(&*binding.feed);
            binding.feed.update_hold(self, None);
        }
        self.remove_primaries_outside(namespaces);
        let replaces_primaries = retired.iter().any(Binding::serves_primaries);
        self.bind_watches(state, wanted, routes, replaces_primaries);

        // A secondary that was deleted while its watch was being replaced is in no list, so nothing
        // else would trigger a cluster-scoped primary. When the namespaces change, the watches of
        // namespaced primaries are replaced too, and the new lists trigger those primaries.
        if retired.iter().any(Binding::serves_secondaries) && !self.primary.is_namespaced() {
            self.queue
                .update(|queue, now| queue.trigger_all(&Trigger::Relisted, now));
        }
        self.queue
            .update(|queue, now| queue.release(&Hold::All, now));
    }

    /// Tells the queue that the primaries outside `namespaces` are no longer watched.
    fn remove_primaries_outside(&self, namespaces: &[Option<String>]) {
        let covered: HashSet<Option<&str>> = namespaces.iter().map(Option::as_deref).collect();
        if !self.primary.is_namespaced() || covered.contains(&None) {
            return;
        }
        self.queue.update(|queue, now| {
            let outside: Vec<Snapshot> = queue
                .primaries()
                .filter(|object| !covered.contains(&object.key().namespace()))
                .cloned()
                .collect();
            for last in &outside {
                queue.depart(last, Departure::Unwatched, now);
            }
        });
    }

    /// Starts the `wanted` watches that are missing, updates the routes and indexes of all of them,
    /// and publishes a new [`View`].
    fn bind_watches(
        self: &Arc<Self>,
        state: &mut State,
        wanted: RoutesByScope,
        all_routes: Vec<Arc<Route>>,
        replaces_primaries: bool,
    ) {
        let mut view = View::new(all_routes);
        let mut to_join = Vec::new();
        // Watches start in a fixed order, so that a simulated run can be repeated exactly.
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_by_cached_key(|(scope, _)| scope.to_string());
        for (scope, routes) in wanted {
            let binding = state
                .bindings
                .entry(scope)
                .or_insert_with_key(|scope| self.new_binding(scope, replaces_primaries));
            let watch = &binding.running.watch;
            let holds_primaries = routes.iter().any(|route| route.is_primary());

            let mut indexes = own_indexes(&routes);
            if holds_primaries {
                indexes.extend(reference_indexes(&view.routes));
            }
            let keep = |index| AddedIndex::find_or_add(&binding.indexes, watch, index);
            binding.indexes = indexes.into_iter().map(keep).collect();
            view.indexes.extend_from_slice(&binding.indexes);

            let is_new = binding.feed.routes.read().is_empty();
            if is_new {
                to_join.push((watch.clone(), binding.feed.clone()));
            }
            *binding.feed.routes.write() = routes;
            view.add(watch, holds_primaries);
        }
        // A feed that joins a synced watch maps its objects to primaries at once, and uses the view
        // to do so. The view is therefore published first.
        *self.view.write() = Arc::new(view);
        for (watch, feed) in to_join {
            watch.join(feed);
        }
        for Binding { running, feed, .. } in state.bindings.values() {
            feed.update_hold(self, Some(&running.watch));
        }
    }

    /// Acquires the watch for `scope`. The binding's feed has no routes, and has not joined yet.
    fn new_binding(self: &Arc<Self>, scope: &Scope, replaces_primaries: bool) -> Binding {
        let feed = Arc::new(Feed {
            sources: Arc::downgrade(self),
            scope: scope.clone(),
            routes: RwLock::default(),
            replaces_primaries,
            hold: Mutex::default(),
        });
        Binding {
            running: self.registry.acquire(scope),
            feed,
            indexes: Vec::new(),
        }
    }

    /// Returns `true` if a reconcile added `route` while the controller was running.
    pub(super) fn is_added(&self, route: &Arc<Route>) -> bool {
        !matches!(route.link, Link::Namespaces)
            && !self.fixed.iter().any(|fixed| Arc::ptr_eq(fixed, route))
    }
}

impl State {
    /// Returns `true` if the controller already uses exactly the `wanted` watches and routes.
    fn is_bound_to(&self, wanted: &RoutesByScope) -> bool {
        wanted.len() == self.bindings.len()
            && wanted.iter().all(|(scope, routes)| {
                let binding = self.bindings.get(scope);
                binding.is_some_and(|binding| binding.serves_exactly(routes))
            })
    }
}

impl Binding {
    fn serves_exactly(&self, routes: &[Arc<Route>]) -> bool {
        let own = self.feed.routes.read();
        let wanted = routes.iter().map(Arc::as_ptr);
        own.iter().map(Arc::as_ptr).eq(wanted)
    }

    fn serves_primaries(&self) -> bool {
        let routes = self.feed.routes.read();
        routes.iter().any(|route| route.is_primary())
    }

    fn serves_secondaries(&self) -> bool {
        let routes = self.feed.routes.read();
        routes.iter().any(|route| route.is_secondary())
    }
}

/// Returns the watches that `routes` need. A route of a namespaced kind needs one watch for each of
/// its own namespaces, or else for each of the controller's `namespaces`.
fn group_by_scope(routes: &[Arc<Route>], namespaces: &[Option<String>]) -> RoutesByScope {
    let mut wanted = RoutesByScope::new();
    for route in routes {
        let route_namespaces = if route.scope.kind.is_namespaced() {
            route.namespaces.as_deref().unwrap_or(namespaces)
        } else {
            &[None]
        };
        for namespace in route_namespaces {
            let scope = Scope {
                namespace: namespace.clone(),
                ..route.scope.clone()
            };
            wanted.entry(scope).or_default().push(route.clone());
        }
    }
    wanted
}

/// Returns the indexes that `routes` need on their own watch: those that the user added, and those
/// that find secondaries by the primaries to which they map.
fn own_indexes(routes: &[Arc<Route>]) -> Vec<Index> {
    let named = routes
        .iter()
        .flat_map(|route| &route.indexes)
        .map(|(_, index)| index);
    let mapped = routes.iter().filter_map(|route| match &route.link {
        Link::Mapped(_, index) => index.as_ref(),
        _ => None,
    });
    named.chain(mapped).cloned().collect()
}

/// Returns the indexes that `routes` need on the watches of the primaries. Each of them finds
/// primaries by the secondaries that they refer to.
fn reference_indexes(routes: &[Arc<Route>]) -> impl Iterator<Item = Index> {
    routes.iter().filter_map(|route| match &route.link {
        Link::Referred(_, index) => Some(index.clone()),
        _ => None,
    })
}

impl Drop for SourceHandle {
    fn drop(&mut self) {
        if let Some(sources) = self.0.upgrade() {
            sources.changed.notify_one();
        }
    }
}
