//! Sends requests to an API server.

mod access;
mod call;
mod client;
mod cluster;
mod kubeconfig;
mod refusal;

pub(crate) use access::Access;
pub(crate) use call::Call;
pub use client::{client, client_for};
pub(crate) use cluster::Reply;
pub use kubeconfig::read_kubeconfig;
pub(crate) use kubeconfig::{impersonating, infer_config};
