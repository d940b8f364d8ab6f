//! What nearly every operator uses: `use lapstrake::prelude::*;`

#[doc(no_inline)]
pub use std::{sync::Arc, time::Duration};

#[doc(no_inline)]
pub use {kube::ResourceExt, tower::ServiceBuilder};

#[doc(no_inline)]
pub use crate::{
    Action, Context, Controller, EventType, Next, Object, Operator, Phase, Request, Result, Source, from_fn,
    layers::{
        EventsLayer, FinalizerLayer, MetricsLayer, OwnEventsLayer, RateLimitLayer, ReadAfterWriteLayer, RetryLayer,
        StatusLayer, TraceLayer, WorkflowLayer,
        own_events::{Mode, OwnEventsExt},
        status::StatusExt,
        workflow::WorkflowExt,
    },
};
