//! `async fn(Request<K>) -> Result<Action, BoxError>`
//!
//! lapstrake is a library for Kubernetes operators in which reconciliation is a tower `Service`.
//! The runtime watches, caches and queues objects. Every policy, such as retries or finalizers, is
//! a [layer](layers) that you stack in a `ServiceBuilder`, beside tower's layers and your own.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | Choose what to watch or poll | [`Controller`], [`Source`], [`Poller`] |
//! | Deploy the operator | [`Cli`], [`Right`] |
//! | Run in production | [`Operator`], [`Settings`], [`Health`] |
//! | See what the operator does | [`telemetry`], [`Context::event`], [`Settings::inspector`] |
//! | Preview what the operator would change | [`DryRun`] |
//! | Read and write during a reconcile | [`Context`], [`read`], [`write`](mod@write) |
//! | Declare dependents and their order | [`layers::workflow`] |
//! | Say when the next reconcile runs | [`Action`] |
//! | Write a layer | [`from_fn`], [`Request`], [`Declaration`] |
//! | Validate, default and convert objects | `webhook`, behind the feature of that name |
//! | Test against a real API server | `testkit`, behind the feature of that name |
//!
//! # Terms
//!
//! - A *primary* is an object that a controller reconciles.
//! - A *secondary* is any other object that the controller watches.
//! - A *dependent* is an object or an external resource that the controller manages for a primary.
//! - A *trigger* is a reason to reconcile a primary, such as a watch event or a timer.
//! - An *echo* is the watch event that one of the controller's own writes causes.
//! - A *pass* is one reconcile: one call of the stack of layers for one primary. The word appears
//!   in the names of types, spans and metrics.

// This lets the code in `layers/` import from `lapstrake::`, as a layer in another crate would.
extern crate self as lapstrake;

#[path = "../layers/mod.rs"]
pub mod layers;
pub mod prelude;

// Each of these folders imports only from those above it, and `tests/layout.rs` checks that.
// The blank lines keep rustfmt from sorting them.

mod util;

mod error;

mod object;

pub mod telemetry;

mod api;

mod cache;

mod queue;

mod source;

mod pass;

mod stack;

mod controller;

#[cfg(feature = "webhook")]
pub mod webhook;

mod operator;

mod deploy;

#[cfg(feature = "testkit")]
pub mod testkit;

pub use api::{client, client_for, read_kubeconfig};
pub use cache::Watch;
pub use controller::{Controller, Pipeline};
pub use deploy::{Check, Cli, Install, UpgradeCheck};
pub use error::{Error, ErrorKind, Recourse, Result, error_chain};
pub use kube::runtime::events::EventType;
pub use object::{
    AnyObject, AsObject, Cluster, Key, Kind, LabelSelector, ManagedFields, Object, Shard, Snapshot,
    Target, Version,
};
#[cfg(feature = "webhook")]
pub use operator::WebhookSettings;
pub use operator::{
    Health, Operator, Settings, SourceHealth, SourceState, TaskContext, TaskHealth,
};
pub use pass::{Context, DryRun, Port, Progress, read, write};
pub use queue::{Action, Phase, Trigger, Triggers};
pub use source::{Filter, MANAGED_BY, Namespaces, Notifier, Poller, Source};
pub use stack::{
    Declaration, Declared, DeclaredLayer, FromFn, FromFnLayer, Handler, HandlerFuture,
    HandlerOutput, Next, PassFuture, Request, Right, Stack, from_fn, no_handler,
};
pub use tower::BoxError;
pub use {clap, json_patch, k8s_openapi, kube, serde_json, tower};

/// Includes the manual and the README as doc comments, so that their examples run as doctests.
#[cfg(all(doctest, feature = "testkit"))]
mod manual {
    #[doc = include_str!("../docs/bundles.md")]
    mod bundles {}
    #[doc = include_str!("../docs/deploying.md")]
    mod deploying {}
    #[doc = include_str!("../docs/exploring.md")]
    mod exploring {}
    #[doc = include_str!("../docs/from-kube-runtime.md")]
    mod from_kube_runtime {}
    #[doc = include_str!("../docs/layers.md")]
    mod layers {}
    #[doc = include_str!("../docs/observing.md")]
    mod observing {}
    #[doc = include_str!("../docs/production.md")]
    mod production {}
    #[doc = include_str!("../docs/schedules.md")]
    mod schedules {}
    #[doc = include_str!("../docs/sources.md")]
    mod sources {}
    #[doc = include_str!("../docs/stateful.md")]
    mod stateful {}
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
    #[cfg(feature = "webhook")]
    #[doc = include_str!("../docs/versions.md")]
    mod versions {}
    #[cfg(feature = "webhook")]
    #[doc = include_str!("../docs/webhooks.md")]
    mod webhooks {}
    #[doc = include_str!("../docs/workflows.md")]
    mod workflows {}
    #[doc = include_str!("../docs/writes.md")]
    mod writes {}
    #[doc = include_str!("../docs/writing-a-layer.md")]
    mod writing_a_layer {}
    #[doc = include_str!("../README.md")]
    mod readme {}
}
