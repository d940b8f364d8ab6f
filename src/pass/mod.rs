//! What one reconcile can do: read, write, report, and ask for the next reconcile.
//!
//! Layers and handlers do all of that through a [`Context`]. The contexts of one reconcile share a
//! [`Pass`], and the reconciles of one controller share a [`ControllerState`].

mod context;
mod dry_run;
mod events;
mod history;
mod leader;
mod port;
pub mod read;
mod reconcile;
mod state;
mod warnings;
pub mod write;

pub use context::Context;
pub use dry_run::DryRun;
pub(crate) use dry_run::DryRunState;
pub(crate) use events::Publisher;
pub use history::Progress;
pub(crate) use history::{History, Reached, Recording};
pub(crate) use leader::{LeaderPermit, LeaseStatus, Term};
pub use port::Port;
pub(crate) use reconcile::{LayerDecisions, Pass, SeenGone};
pub(crate) use state::ControllerState;
pub(crate) use warnings::Warnings;
