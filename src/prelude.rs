//! The items that nearly every operator uses. Import them with `use lapstrake::prelude::*;`.

#[doc(no_inline)]
pub use std::{process::ExitCode, sync::Arc, time::Duration};

#[doc(no_inline)]
pub use {
    clap::Parser as _,
    kube::{Client, CustomResourceExt as _, ResourceExt},
    tower::ServiceBuilder,
};

#[doc(no_inline)]
pub use crate::{
    Action, Cli, Context, Controller, EventType, Filter, Key, Next, Object, Operator, Phase,
    Request, Result, Right, Source, from_fn,
    layers::{
        EventsLayer, FinalizerLayer, MetricsLayer, OwnEventsLayer, RateLimitLayer,
        ReadAfterWriteLayer, RetryLayer, ScheduleLayer, StatusLayer, TraceLayer, WorkflowLayer,
        own_events::{Mode, OwnEventsExt},
        schedule::ScheduleExt,
        status::StatusExt,
        workflow::WorkflowExt,
    },
    no_handler,
};
