//! The methods of `Context` that report to people: Events, the inspector and the dry run.

use std::fmt;

use kube::runtime::events::EventType;
use parking_lot::Mutex;

use super::Context;
use crate::pass::{History, Progress};

impl Context {
    /// Publishes a Kubernetes Event about the primary. `reason` should be one word in CamelCase.
    ///
    /// The Event is sent in the background, and a failure to send it is only logged. The operator
    /// needs the RBAC permissions in [`Right::events`](crate::Right::events), which are to create
    /// and patch Events in the `events.k8s.io` group. A dry run publishes nothing.
    ///
    /// Repeats are folded into one Event with a count. For each reason, a primary can publish 10
    /// Events at once and then one a minute, and further Events are dropped. `note` is truncated to
    /// 1 KiB.
    pub fn event(&self, sort: EventType, reason: &str, note: impl Into<String>) {
        if self.is_dry_run() {
            return;
        }
        let publisher = &self.pass.controller.events;
        publisher.publish(self, sort, reason, note.into());
    }

    /// Publishes a Kubernetes Event about the primary that is neither folded into an earlier one nor
    /// rate-limited. In every other way it is like one from [`event`](Self::event).
    ///
    /// Use it for things that each need a record of their own and do not recur in every reconcile,
    /// such as deletions. Up to 1,024 of a controller's Events can wait to be sent.
    pub fn unlimited_event(&self, sort: EventType, reason: &str, note: impl Into<String>) {
        if self.is_dry_run() {
            return;
        }
        let publisher = &self.pass.controller.events;
        publisher.publish_unlimited(self, sort, reason, note.into());
    }

    /// Gives the inspector a graph of the work on this primary, which replaces any earlier graph.
    ///
    /// `parts` is called only if the inspector is enabled.
    pub fn show_progress(&self, parts: impl FnOnce() -> Vec<Progress>) {
        if self.pass.controller.is_inspected {
            let graph = parts();
            self.object_state::<Mutex<History>>().lock().graph = graph;
        }
    }

    /// Returns `true` if the operator is making a dry run.
    ///
    /// In a dry run, the API server does not store the writes of the context, of its
    /// [`client`](Self::client), or of the client that [`Cli`](crate::Cli) provides. Code that has
    /// any other side effect, including a write through a client that the program has made itself,
    /// must check this method or [`would`](Self::would).
    pub fn is_dry_run(&self) -> bool {
        self.pass.controller.dry_run.is_some()
    }

    /// Returns `true` in a dry run, and then adds the line "would `deed`" to the dry run's report.
    ///
    /// Call this before a side effect that does not go through the context, and skip the side
    /// effect if it returns `true`.
    ///
    /// ```
    /// # async fn send_invoice() {}
    /// # async fn example(cx: lapstrake::Context) {
    /// if !cx.would("send an invoice") {
    ///     send_invoice().await;
    /// }
    /// # }
    /// ```
    #[must_use]
    pub fn would(&self, deed: impl fmt::Display) -> bool {
        let Some(dry_run) = &self.pass.controller.dry_run else {
            return false;
        };
        dry_run.would(self.primary(), &deed);
        true
    }
}
