//! Provides an operator's command line, generates its manifests, and checks a cluster against it.
//!
//! The manifests and the check both start from `needs.rs`, which collects the kinds and RBAC
//! permissions that the operator's controllers, layers and settings need.

mod check;
mod cli;
#[cfg(feature = "webhook")]
mod conversions;
mod crds;
mod helm;
mod install;
mod manifests;
mod needs;
mod olm;
mod rules;
mod upgrade;
#[cfg(feature = "webhook")]
mod webhooks;
mod workload;

pub use check::Check;
pub use cli::Cli;
pub use install::Install;
#[cfg(all(feature = "testkit", feature = "webhook"))]
pub(crate) use upgrade::Schema;
pub use upgrade::UpgradeCheck;
