//! `async fn(Request<K>) -> Result<Action, BoxError>`
//!
//! lapstrake is a library for Kubernetes operators in which reconciliation is a tower `Service`. The runtime
//! watches, caches and queues; every policy is a [layer](layers) that you stack in a `ServiceBuilder`, beside
//! tower's own and yours.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! | To | See |
//! |---|---|
//! | Choose what to watch or poll | [`Controller`], [`Source`], [`Poller`] |
//! | Deploy it | [`Cli`], [`Right`] |
//! | Run in production | [`Operator`], [`Settings`], [`Health`] |
//! | See what it does, and why | [`telemetry`], [`Context::event`], [`Settings::inspector`], [`DryRun`] |
//! | Read and write in a pass | [`Context`], [`read`], [`write`](mod@write) |
//! | Declare dependents and their order | [`layers::workflow`] |
//! | Say when the next pass runs | [`Action`] |
//! | Write a layer | [`from_fn`], [`Request`], [`Declaration`] |
//! | Test against a real API server | `testkit`, behind the feature of that name |
//!
//! A *primary* is an object that a controller reconciles, and a *secondary* any other that it watches. A *pass* is
//! one call of the stack for one primary, and a *trigger* is a reason for one. An *echo* is the watch event that
//! our own write causes.

// Lets `layers/` name the core as any other crate would.
extern crate self as lapstrake;

#[path = "../layers/mod.rs"]
pub mod layers;
pub mod prelude;
pub mod read;
pub mod telemetry;
#[cfg(feature = "testkit")]
pub mod testkit;
pub mod write;

mod client;
mod cluster;
mod context;
mod controller;
mod declaration;
mod deploy;
mod dry_run;
mod error;
mod events;
mod from_fn;
mod handler;
mod inspector;
mod object;
mod operator;
mod port;
mod queue;
mod request;
mod rights;
mod select;
mod slots;
mod source;
mod table;
mod trigger;
mod watch;

pub use client::{client, client_for, read_kubeconfig};
pub use cluster::Cluster;
pub use context::Context;
pub use controller::{Controller, Pipeline};
pub use declaration::Declaration;
pub use deploy::{Check, Cli, Install};
pub use dry_run::DryRun;
pub use error::{Error, ErrorKind, Recourse, Result, error_chain};
pub use from_fn::{FromFn, FromFnLayer, Next, Stack, from_fn};
pub use handler::{Handler, HandlerFuture, HandlerOutput, no_handler};
pub use inspector::Progress;
pub use kube::runtime::events::EventType;
pub use object::{
    AnyObject, AsObject, Key, Kind, ManagedFields, Object, Snapshot, Target, Version,
};
pub use operator::{Health, Operator, Settings, SourceHealth, SourceState};
pub use port::Port;
pub use request::{Action, Phase, Request};
pub use rights::Right;
pub use select::{LabelSelector, Shard};
pub use source::{Filter, MANAGED_BY, Namespaces, Notifier, Poller, Source};
pub use tower::BoxError;
pub use trigger::{Trigger, Triggers};
pub use watch::Watch;
pub use {clap, json_patch, k8s_openapi, kube, serde_json, tower};

/// The future of a pass, as the built-in layers return it.
pub type PassFuture = futures::future::BoxFuture<'static, Result<Action>>;

/// Compiles the code in the manual.
#[cfg(all(doctest, feature = "testkit"))]
mod manual {
    #[doc = include_str!("../docs/deploying.md")]
    mod deploying {}
    #[doc = include_str!("../docs/from-kube-runtime.md")]
    mod from_kube_runtime {}
    #[doc = include_str!("../docs/layers.md")]
    mod layers {}
    #[doc = include_str!("../docs/observing.md")]
    mod observing {}
    #[doc = include_str!("../docs/production.md")]
    mod production {}
    #[doc = include_str!("../docs/sources.md")]
    mod sources {}
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
    #[doc = include_str!("../docs/tutorial.md")]
    mod tutorial {}
    #[doc = include_str!("../docs/workflows.md")]
    mod workflows {}
    #[doc = include_str!("../docs/writes.md")]
    mod writes {}
    #[doc = include_str!("../docs/writing-a-layer.md")]
    mod writing_a_layer {}
    #[doc = include_str!("../README.md")]
    mod readme {}
}
