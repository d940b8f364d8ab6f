//! The methods of `Context` that report to people: Events, the inspector and the dry run.

use std::fmt;

use kube::runtime::events::EventType;
use parking_lot::Mutex;

use super::Context;
use crate::pass::{History, Progress};

impl Context {
    /// Publishes a Kubernetes Event about the primary, in the background. `reason` is one word in CamelCase.
    ///
    /// Repeats are folded into one Event with a count. Each reason gets 10 at once and then one a minute, and the rest
    /// are dropped. A note is cut to 1 KiB. It takes the rights to create and patch `events.k8s.io` events; a failure is
    /// only logged.
    pub fn event(&self, sort: EventType, reason: &str, note: impl Into<String>) {
        if self.is_dry_run() {
            return;
        }
        self.pass
            .controller
            .events
            .publish(self, sort, reason, note.into());
    }

    /// Gives the inspector a graph to draw for the primary. `parts` is called only if the inspector is on.
    pub fn show_progress(&self, parts: impl FnOnce() -> Vec<Progress>) {
        if self.pass.controller.is_inspected {
            self.object_state::<Mutex<History>>().lock().graph = parts();
        }
    }

    /// Whether this is a dry run. The context's writes are then not stored, and code that acts in any other way, also
    /// through [`client`](Self::client), must hold back by itself.
    pub fn is_dry_run(&self) -> bool {
        self.pass.controller.dry_run.is_some()
    }

    /// In a dry run, adds "would `deed`" to the report and answers `true`, on which the caller leaves the deed undone.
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
        let dry_run = self.pass.controller.dry_run.as_ref();
        dry_run
            .inspect(|dry_run| dry_run.would(self.primary(), &deed))
            .is_some()
    }
}
