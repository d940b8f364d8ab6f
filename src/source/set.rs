//! Keeps a controller's watches in line with its sources and namespaces, both of which can change while it runs.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    sync::{Arc, Weak},
};

use k8s_openapi::api::core::v1::Namespace;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::{Link, Namespaces, Route, feed::Feed, namespaces::Choice, view::View};
use crate::{
    cache::{Index, Query, Registry, Running, Scope, Watch},
    error::Error,
    object::{Kind, Snapshot},
    queue::{Departure, Gate, SharedQueue},
};

pub(crate) struct Sources {
    pub(crate) primary: Kind,
    pub(super) queue: Arc<SharedQueue>,
    /// Says that the watches or the gate may need to change. Others only ring it, since they hold locks.
    pub(super) changed: Notify,
    registry: Arc<Registry>,
    namespaces: Namespaces,
    fixed: Vec<Arc<Route>>,
    state: Mutex<State>,
    view: RwLock<Arc<View>>,
}

#[derive(Default)]
struct State {
    /// Sources that passes have added, by name, for as long as a primary claims them.
    added: BTreeMap<String, (Arc<Route>, Weak<SourceHandle>)>,
    bindings: HashMap<Scope, Binding>,
    namespace_route: Option<Arc<Route>>,
}

/// The controller's use of one watch.
struct Binding {
    running: Arc<Running>,
    feed: Arc<Feed>,
    indexes: Vec<Index>,
}

/// Keeps an added source running.
pub(crate) struct SourceHandle(Weak<Sources>);

impl Sources {
    /// The first of `routes` is the primary's.
    pub(crate) fn start(
        primary: Kind,
        routes: Vec<Arc<Route>>,
        namespaces: Namespaces,
        registry: Arc<Registry>,
        queue: Arc<SharedQueue>,
    ) -> Arc<Self> {
        let (changed, state, view) = Default::default();
        let sources = Arc::new(Self {
            primary,
            queue,
            changed,
            registry,
            namespaces,
            fixed: routes,
            state,
            view,
        });
        sources.align();
        sources
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    pub(crate) async fn maintain(self: Arc<Self>) -> Infallible {
        let mut namespaces = self.namespaces.0.subscribe();
        loop {
            self.align();
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                _ = namespaces.changed() => {}
            }
        }
    }

    /// Starts `route` under `name`, unless a source of that name is running.
    pub(crate) fn claim(
        self: &Arc<Self>,
        name: &str,
        route: Route,
        manager: &str,
    ) -> Result<Arc<SourceHandle>, Error> {
        let mut state = self.state.lock();
        if let Some(claim) = state.added.get(name).and_then(|(_, claim)| claim.upgrade()) {
            return Ok(claim);
        }
        let route = route.named(name).bind(&self.primary, manager)?;
        let claim = Arc::new(SourceHandle(Arc::downgrade(self)));
        state
            .added
            .insert(name.into(), (Arc::new(route), Arc::downgrade(&claim)));
        self.align_locked(&mut state);
        Ok(claim)
    }

    pub(crate) fn align(self: &Arc<Self>) {
        self.align_locked(&mut self.state.lock());
    }

    fn align_locked(self: &Arc<Self>, state: &mut State) {
        state.added.retain(|_, (_, claim)| claim.strong_count() > 0);
        let namespaces = self.resolve_namespaces(state);
        let added = state.added.values().map(|(route, _)| route);
        let routes: Vec<Arc<Route>> = self
            .fixed
            .iter()
            .chain(added)
            .chain(&state.namespace_route)
            .cloned()
            .collect();
        let mut wanted = HashMap::<Scope, Vec<Arc<Route>>>::new();
        for route in &routes {
            let places = route.namespaces.as_ref().unwrap_or(&namespaces);
            for namespace in if route.scope.kind.is_namespaced() {
                places.as_slice()
            } else {
                &[None]
            } {
                wanted
                    .entry(Scope {
                        namespace: namespace.clone(),
                        ..route.scope.clone()
                    })
                    .or_default()
                    .push(route.clone());
            }
        }

        let is_bound = |(scope, routes): (&Scope, &Vec<Arc<Route>>)| {
            let same = |binding: &Binding| {
                binding
                    .feed
                    .routes
                    .read()
                    .iter()
                    .map(Arc::as_ptr)
                    .eq(routes.iter().map(Arc::as_ptr))
            };
            state.bindings.get(scope).is_some_and(same)
        };
        if wanted.len() != state.bindings.len() || !wanted.iter().all(is_bound) {
            self.rebind(state, wanted, routes, &namespaces);
        }
        let gate = self.gate(state);
        self.queue.update(|queue, now| queue.set_gate(gate, now));
    }

    /// The controller's namespaces, where `None` is all of them.
    fn resolve_namespaces(&self, state: &mut State) -> Vec<Option<String>> {
        let choice = self.namespaces.choice();
        let Choice::Labelled(labels) = choice else {
            state.namespace_route = None;
            return match choice {
                Choice::Only(names) => names.into_iter().map(Some).collect(),
                _ => vec![None],
            };
        };
        let scope = Scope {
            labels,
            metadata_only: true,
            ..Scope::all(Kind::of::<Namespace>())
        };
        let watch = state
            .bindings
            .get(&scope)
            .map(|binding| &binding.running.watch)
            .filter(|watch| watch.status().synced);
        let names = match watch {
            Some(watch) => watch
                .find(None, &Query::All)
                .objects
                .iter()
                .map(|object| Some(object.key().name().into()))
                .collect(),
            // Until the new selector has an answer, the old namespaces stay.
            None => self
                .view()
                .primaries
                .iter()
                .map(|watch| watch.scope().namespace.clone())
                .filter(|_| self.primary.is_namespaced())
                .collect(),
        };
        if state
            .namespace_route
            .as_ref()
            .is_none_or(|route| route.scope != scope)
        {
            state.namespace_route = Some(Arc::new(Route::new(scope, Link::Namespaces)));
        }
        names
    }

    fn rebind(
        self: &Arc<Self>,
        state: &mut State,
        wanted: HashMap<Scope, Vec<Arc<Route>>>,
        routes: Vec<Arc<Route>>,
        namespaces: &[Option<String>],
    ) {
        // No pass may start on a half-changed set of watches.
        self.queue
            .update(|queue, now| queue.set_gate(Gate::closed(), now));
        // The old watches go first: two that overlapped could tell the queue of one object out of order.
        let retired: Vec<Binding> = state
            .bindings
            .extract_if(|scope, _| !wanted.contains_key(scope))
            .map(|(_, binding)| binding)
            .collect();
        for Binding {
            running,
            feed,
            indexes,
        } in &retired
        {
            running.watch.leave(&**feed);
            running.watch.reindex(indexes, &[]);
        }
        let covered: HashSet<Option<&str>> = namespaces.iter().map(Option::as_deref).collect();
        if self.primary.is_namespaced() && !covered.contains(&None) {
            self.queue.update(|queue, now| {
                let left: Vec<Snapshot> = queue
                    .primaries()
                    .filter(|object| !covered.contains(&object.key().namespace()))
                    .cloned()
                    .collect();
                left.iter()
                    .for_each(|last| queue.depart(last, Departure::Unwatched, now));
            });
        }

        let mut view = View {
            routes,
            ..View::default()
        };
        let mut joining = Vec::new();
        // In a fixed order, so that a simulated run can be repeated.
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_by_cached_key(|(scope, _)| scope.to_string());
        for (scope, routes) in wanted {
            let binding = state.bindings.entry(scope.clone()).or_insert_with(|| {
                let feed = Arc::new(Feed {
                    sources: Arc::downgrade(self),
                    scope: scope.clone(),
                    routes: RwLock::default(),
                });
                Binding {
                    running: self.registry.acquire(&scope),
                    feed,
                    indexes: Vec::new(),
                }
            });
            let (watch, is_primary) = (
                &binding.running.watch,
                routes
                    .iter()
                    .any(|route| matches!(route.link, Link::Primary)),
            );
            let indexes = indexes(&routes, if is_primary { &view.routes } else { &[] });
            watch.reindex(&binding.indexes, &indexes);
            binding.indexes = indexes;
            if binding.feed.routes.read().is_empty() {
                joining.push((watch.clone(), binding.feed.clone()));
            }
            *binding.feed.routes.write() = routes;
            view.primaries.extend(is_primary.then(|| watch.clone()));
            view.watches
                .entry(scope.kind)
                .or_default()
                .entry(scope.namespace.map(Into::into))
                .or_default()
                .push(watch.clone());
        }
        *self.view.write() = Arc::new(view);
        joining
            .into_iter()
            .for_each(|(watch, feed): (Watch, _)| watch.join(feed));
        // A secondary that went while its watch was being replaced is in no list.
        if retired.iter().any(|binding| {
            binding.feed.routes.read().iter().any(|route| {
                matches!(
                    route.link,
                    Link::Owner | Link::Mapped(..) | Link::Referred(..)
                )
            })
        }) && !self.primary.is_namespaced()
        {
            self.queue
                .update(|queue, now| queue.trigger_all(&crate::queue::Trigger::Relisted, now));
        }
    }

    /// A primary waits for the caches of its own namespace, and for those that all share. An added source holds
    /// nobody up; reads wait for it.
    fn gate(&self, state: &State) -> Gate {
        let mut gate = Gate::default();
        for (scope, binding) in &state.bindings {
            let status = binding.running.watch.status();
            let is_fixed = |route: &&Arc<Route>| {
                matches!(route.link, Link::Namespaces)
                    || self.fixed.iter().any(|fixed| Arc::ptr_eq(fixed, route))
            };
            for route in binding
                .feed
                .routes
                .read()
                .iter()
                .filter(is_fixed)
                .filter(|_| !status.is_up_to_date())
            {
                match scope
                    .namespace
                    .as_ref()
                    .filter(|_| route.namespaces.is_none())
                {
                    Some(namespace) if self.primary.is_namespaced() => {
                        _ = gate.closed_in.insert(namespace.clone())
                    }
                    // A cluster-scoped primary uses every namespace, and one that is forbidden must not hold it up.
                    Some(_) if status.failure.is_some() && !status.lost => {}
                    _ => gate.closed = true,
                }
            }
        }
        gate
    }
}

/// The indexes of a watch that serves `routes`. One that holds primaries also files them by what they refer to.
fn indexes(routes: &[Arc<Route>], referring: &[Arc<Route>]) -> Vec<Index> {
    let named = routes
        .iter()
        .flat_map(|route| &route.indexes)
        .map(|(_, index)| index);
    let mapped = routes.iter().filter_map(|route| {
        if let Link::Mapped(_, index) = &route.link {
            index.as_ref()
        } else {
            None
        }
    });
    let referred = referring.iter().filter_map(|route| {
        if let Link::Referred(_, index) = &route.link {
            Some(index)
        } else {
            None
        }
    });
    named.chain(mapped).chain(referred).cloned().collect()
}

impl Drop for SourceHandle {
    fn drop(&mut self) {
        if let Some(sources) = self.0.upgrade() {
            sources.changed.notify_one();
        }
    }
}
