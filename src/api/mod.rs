//! Sends requests to an API server.

mod access;
mod call;
mod client;
mod cluster;

pub(crate) use access::Access;
pub(crate) use call::Call;
pub use client::{client, client_for, read_kubeconfig};
pub(crate) use client::{impersonating, infer_config};
pub(crate) use cluster::Reply;
