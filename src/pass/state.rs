//! The state that all the reconciles of one controller share.

use std::sync::{Arc, OnceLock};

use super::{DryRunState, Publisher, Warnings};
use crate::{
    error::{Error, ErrorKind},
    object::Cluster,
    queue::SharedQueue,
    source::{PollState, Sources},
    util::Slots,
};

/// One run of a controller: what its passes share.
pub(crate) struct ControllerState {
    pub(crate) name: String,
    pub(crate) manager: Arc<str>,
    pub(crate) cluster: Cluster,
    pub(crate) sources: Arc<Sources>,
    pub(crate) polls: Vec<PollState>,
    pub(crate) queue: Arc<SharedQueue>,
    pub(crate) state: Arc<Slots>,
    pub(crate) all_events: bool,
    pub(crate) events: Publisher,
    pub(crate) dry_run: Option<DryRunState>,
    /// Whether passes are recorded for the inspector.
    pub(crate) is_inspected: bool,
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
