//! Holds back the work of a node that has `during` while its maintenance window is closed.

use std::fmt;

use lapstrake::{
    AnyObject, Error, Key, Object, Phase, Snapshot,
    write::{Outcome, WriteCall},
};

use super::super::schedule::{ScheduleExt, WindowState};
use super::{NodeBuilder, spec::Role, work::Job};

impl<K, V> NodeBuilder<'_, K, V> {
    /// Lets the node disturb what is running only while the maintenance window `name` is open. The
    /// window is declared by a `ScheduleLayer` above the workflow.
    ///
    /// | Node | What waits for the window |
    /// |---|---|
    /// | `apply`, `bundle` | A change to an existing object, its replacement or its deletion |
    /// | `rollout` | The eviction of the next member, unless that member is down |
    /// | `run_once`, `step_once` | The start of work that has not been done |
    /// | `step` | The step |
    ///
    /// A node with nothing to do is ready at any time. A missing object is created at once, and the
    /// primary's own deletion waits for no window. A node that is held back is waiting, so the nodes
    /// after it wait too, but [`ready_within`](Self::ready_within) does not fail it. A node that has
    /// only old objects to prune is ready, and reports that it has kept them.
    #[doc(alias = "maintenance")]
    pub fn during(self, name: impl Into<String>) -> Self {
        self.only_for(&[Role::Write, Role::Step], "during", |spec| {
            spec.window = Some(name.into());
        })
    }
}

impl<K> Job<'_, K> {
    /// Returns the node's maintenance window if that is closed now.
    pub(super) fn closed_window(self) -> Result<Option<WindowState>, Error> {
        let Some(name) = &self.node.window else {
            return Ok(None);
        };
        let window = self.cx().window(name)?;
        Ok((!window.is_open()).then_some(window))
    }

    /// Returns `true`, and makes the node wait, if `deed` must wait for the node's window.
    pub(super) fn holds_back(self, deed: impl fmt::Display) -> Result<bool, Error> {
        let Some(window) = self.closed_window()? else {
            return Ok(false);
        };
        let mut held = self.run.held.lock();
        held.entry(self.index())
            .or_insert_with(|| format!("{deed} is held back: {window}"));
        Ok(true)
    }

    /// Returns `true` if the deletion of the unwanted `object` must wait for the node's window.
    pub(super) fn holds_back_deletion(self, object: &Snapshot) -> Result<bool, Error> {
        if self.cx().phase() != Phase::Live || object.is_terminating() {
            return Ok(false);
        }
        self.holds_back(format_args!("the deletion of {}", object.target()))
    }
}

/// Returns the live object if `apply` need not or may not change it while the window is closed.
/// Returns `None` if the object is missing, or if the window has opened meanwhile.
///
/// The apply is sent as a dry run, so an invalid change fails the node long before the window.
pub(super) async fn preview<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    key: &Key,
    apply: WriteCall<T>,
) -> Result<Option<Snapshot>, Error> {
    let written = apply.dry_run().await?;
    match written.outcome() {
        Outcome::Created => Ok(None),
        Outcome::Changed => {
            if !job.holds_back(format_args!("a change to {}", written.target()))? {
                return Ok(None);
            }
            job.fetch(key).await
        }
        _ => Ok(written.snapshot().cloned()),
    }
}
