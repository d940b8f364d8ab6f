//! Works out which namespaces a controller watches now, by name or by a label selector.

use std::sync::{Arc, atomic::Ordering};

use k8s_openapi::api::core::v1::Namespace;

use super::{Sources, State};
use crate::{
    cache::{Query, Scope},
    object::{Kind, LabelSelector, Snapshot},
    queue::Hold,
    source::{Link, NamespaceChoice, Route},
};

impl Sources {
    /// Returns `true` if the watches in the namespaces that a label selects have yet to be started.
    /// Ask this before [`Sources::view`], which has those watches once this has returned `false`.
    pub(crate) fn awaits_namespaces(&self) -> bool {
        self.awaits_namespaces.load(Ordering::Acquire)
    }

    /// Keeps the controller unready, and its queue on hold, until the watches have been aligned with
    /// an up-to-date list of the selected namespaces. That is later than the list's own arrival.
    pub(super) fn follow_namespace_status(&self, state: &mut State) {
        let is_selecting = state.namespace_route.is_some();
        let status = &state.namespace_status;
        self.awaits_namespaces
            .store(is_selecting && !status.synced, Ordering::Release);
        let must_hold = is_selecting && !status.is_up_to_date();
        if must_hold == state.holds_for_namespaces {
            return;
        }
        state.holds_for_namespaces = must_hold;
        self.queue.update(|queue, now| {
            if must_hold {
                queue.hold(&Hold::All);
            } else {
                queue.release(&Hold::All, now);
            }
        });
    }

    /// Returns the namespaces that the controller should watch now, where `None` stands for every
    /// namespace. Also sets or clears the route that a namespace selector needs.
    pub(super) fn resolve_namespaces(&self, state: &mut State) -> Vec<Option<String>> {
        match self.namespaces.choice() {
            NamespaceChoice::All => {
                state.namespace_route = None;
                vec![None]
            }
            NamespaceChoice::Only(names) => {
                state.namespace_route = None;
                names.into_iter().map(Some).collect()
            }
            NamespaceChoice::Labelled(labels) => self.select_namespaces(state, labels),
        }
    }

    /// Returns the namespaces that match `labels`, and sets the route that watches for them.
    fn select_namespaces(&self, state: &mut State, labels: LabelSelector) -> Vec<Option<String>> {
        let scope = Scope {
            labels,
            metadata_only: true,
            ..Scope::all(Kind::of::<Namespace>())
        };
        let watch = state.bindings.get(&scope).map(|bound| &bound.running.watch);
        state.namespace_status = watch.map(|watch| watch.status()).unwrap_or_default();
        let names = match watch {
            Some(watch) if state.namespace_status.synced => {
                let selected = watch.find(None, &Query::All).objects;
                let name = |namespace: &Snapshot| Some(namespace.key().name().into());
                selected.iter().map(name).collect()
            }
            // The old namespaces stay until the watch for a new selector has synced.
            _ => self.namespaces_of_primaries(),
        };
        let has_route = state
            .namespace_route
            .as_ref()
            .is_some_and(|route| route.scope == scope);
        if !has_route {
            state.namespace_route = Some(Arc::new(Route::new(scope, Link::Namespaces)));
        }
        names
    }

    /// Returns the namespaces in which primaries are being watched. There are none if the primaries
    /// are cluster-scoped.
    fn namespaces_of_primaries(&self) -> Vec<Option<String>> {
        if !self.primary.is_namespaced() {
            return Vec::new();
        }
        self.view()
            .primaries
            .iter()
            .map(|watch| watch.scope().namespace.clone())
            .collect()
    }
}
