//! The state that all the reconciles of one controller share.

use std::sync::Arc;

use super::{DryRunState, Publisher};
use crate::{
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
}
