//! What the layer remembers about one primary's status, from one reconcile to the next.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use lapstrake::{
    Context, Trigger, Version,
    write::{Certainty, Receipt},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::schema::Schema;

/// How long what was learnt about the schema is used. Nothing tells us when the CRD is upgraded.
const SCHEMA_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Trail {
    /// The receipt of our last write to the status. It is dropped once a reconcile has succeeded.
    pub(super) last_status: Option<Box<Receipt>>,
    pub(super) last_failed: bool,
    /// Whether a reconcile has set `Ready`, which shows that the condition is this controller's.
    pub(super) has_set_ready: bool,
    /// Whether the layer has made `Ready` false in place of the code that normally sets it.
    pub(super) has_overruled_ready: bool,
    /// Most primaries never need this part, so it is boxed to keep their trails small.
    troubles: Option<Box<Troubles>>,
}

/// What the layer remembers only after something has gone wrong.
#[derive(Default)]
pub(super) struct Troubles {
    /// What is known about the schema, and when it was learnt.
    schema: Option<(Schema, Instant)>,
    /// The last reconcile, if it was cancelled before it could write its status.
    pub(super) cut_short: Option<CutShort>,
    /// The last refusal for which every fallback has been tried.
    pub(super) handled: Option<HandledRefusal>,
    /// The types of the error hook's conditions, if they have changed since the operator started.
    pub(super) error_conditions: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct CutShort {
    /// The generation that the cancelled reconcile was working on.
    pub(super) generation: Option<i64>,
}

#[derive(PartialEq)]
pub(super) struct HandledRefusal {
    /// The hash of the texts of the refusal and of the reconcile's own error.
    pub(super) text_hash: u64,
    /// The primary's resourceVersion after the fallbacks.
    pub(super) version: Version,
}

impl Trail {
    pub(super) fn of(cx: &Context) -> Arc<Mutex<Self>> {
        cx.object_state()
    }

    /// Returns `true` if the last reconcile failed, and its status write caused all of `triggers`.
    pub(super) fn is_echo_of_failure(&self, triggers: &[Trigger]) -> bool {
        let is_echo = |trigger| match &self.last_status {
            Some(receipt) => receipt.explains(trigger) == Certainty::Proved,
            None => false,
        };
        self.last_failed && triggers.iter().all(is_echo)
    }

    /// Records how a reconcile ended, after its status has been written.
    pub(super) fn end_pass(&mut self, has_failed: bool) {
        self.last_failed = has_failed;
        if !has_failed {
            self.last_status = None;
        }
    }

    pub(super) fn troubles(&self) -> Option<&Troubles> {
        self.troubles.as_deref()
    }

    pub(super) fn troubles_mut(&mut self) -> &mut Troubles {
        self.troubles.get_or_insert_default()
    }

    pub(super) fn schema(&self) -> Schema {
        match self
            .troubles()
            .and_then(|troubles| troubles.schema.as_ref())
        {
            Some((schema, learnt)) if learnt.elapsed() < SCHEMA_LIFETIME => schema.clone(),
            _ => Schema::default(),
        }
    }

    pub(super) fn set_schema(&mut self, schema: Schema) {
        self.troubles_mut().schema = Some((schema, Instant::now()));
    }
}
