//! The state that all the reconciles of one controller share.

use std::sync::{Arc, OnceLock};

use super::{DryRunState, Publisher, Warnings};
use crate::{
    error::{Error, ErrorKind},
    object::Cluster,
    queue::SharedQueue,
    source::{Obstacles, PollState, Sources},
    util::Slots,
};

/// The state that all the reconciles of one controller share. It is created when the controller's
/// watches start, and lasts across terms of leadership until the operator stops.
pub(crate) struct ControllerState {
    pub(crate) name: String,
    /// The field manager of the controller's writes.
    pub(crate) manager: Arc<str>,
    /// The cluster that the primaries are in.
    pub(crate) cluster: Cluster,
    pub(crate) sources: Arc<Sources>,
    pub(crate) obstacles: Obstacles,
    /// The controller's pollers, each with the values that it has last fetched.
    pub(crate) polls: Vec<PollState>,
    pub(crate) queue: Arc<SharedQueue>,
    /// The user's values from `Controller::state`, one of each type.
    pub(crate) state: Arc<Slots>,
    /// Whether the handler is called in every phase, as `Controller::all_events` asks.
    pub(crate) all_events: bool,
    pub(crate) events: Publisher,
    /// This is `None` unless the operator is making a dry run.
    pub(crate) dry_run: Option<DryRunState>,
    /// Whether reconciles are recorded for the inspector.
    pub(crate) is_inspected: bool,
    /// The `lapstrake_queue_wait_seconds` metric of this controller.
    pub(crate) queue_wait: metrics::Histogram,
    pub(crate) warnings: Arc<Warnings>,
    /// The message of the first configuration error that a reconcile has found.
    pub(crate) refusal: OnceLock<String>,
}

impl ControllerState {
    /// Records a configuration `error` that a reconcile has found, and returns it. The controller
    /// then stops, even if a layer or the handler swallows the error.
    pub(crate) fn refuse(&self, error: Error) -> Error {
        self.refusal.get_or_init(|| error.to_string());
        error
    }

    /// Fails once a reconcile has found a configuration error. The controller must then stop.
    pub(crate) fn ensure_not_refused(&self) -> Result<(), Error> {
        match self.refusal.get() {
            Some(refusal) => Err(Error::new(ErrorKind::Config, refusal)),
            None => Ok(()),
        }
    }
}
