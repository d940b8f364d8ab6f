//! Sends requests to an API server.

mod access;
mod call;
mod client;
mod cluster;
mod congestion;
mod discovery;
mod dry_run;
mod kubeconfig;
mod list;
mod page;
mod refusal;
mod warnings;

pub(crate) use access::Access;
pub(crate) use call::{Call, alters_path};
pub(crate) use client::ConfigRequest;
#[cfg(feature = "webhook")]
pub(crate) use client::certificate::validity;
pub use client::{client, client_for};
pub(crate) use cluster::Reply;
pub use discovery::Discovery;
pub(crate) use dry_run::{Averted, Effect, dry_run_client};
pub use kubeconfig::read_kubeconfig;
pub(crate) use kubeconfig::{impersonating, infer_config};
pub(crate) use refusal::says_immutable;
