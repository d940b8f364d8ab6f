//! The layer's work in one reconcile: it drops echoes at the start, and then matches each write.

use std::sync::Arc;

use lapstrake::{
    Context, Request, Result, Snapshot, Target, Trigger, Watch,
    write::{Body, Write, Writer, Written},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Mode,
    echoes::Echoes,
    last_writes::{Attempt, LastWrites, hash_request},
    matcher::{self, ChosenMatcher, Finding},
    schemas::Schemas,
};

const ECHOES_DROPPED: &str = "lapstrake_echoes_dropped_total";
const FIGHTS: &str = "lapstrake_fights_total";

/// Describes the layer's counters and starts them at zero, so that their first rise shows as a rate.
pub(super) fn register_metrics(controller: &str) {
    metrics::describe_counter!(
        ECHOES_DROPPED,
        "Triggers that were dropped as echoes of our own writes."
    );
    metrics::describe_counter!(
        FIGHTS,
        "Writes that had been undone five or more times in a row."
    );
    count(ECHOES_DROPPED, controller, 0);
    count(FIGHTS, controller, 0);
}

fn count(name: &'static str, controller: &str, more: usize) {
    metrics::counter!(name, "controller" => controller.to_owned()).increment(more as u64);
}

/// What the layer remembers about one primary, from one reconcile to the next.
#[derive(Default)]
struct State {
    echoes: Echoes,
    last_writes: LastWrites,
}

/// The layer's part in one reconcile.
pub(super) struct OwnEventsPass {
    state: Arc<Mutex<State>>,
    default_mode: Mode,
    schemas: Schemas,
    /// The primary as it was when the reconcile entered this layer.
    primary: Snapshot,
    cx: Context,
}

impl OwnEventsPass {
    pub(super) fn new<K>(req: &Request<K>, default_mode: Mode, schemas: Schemas) -> Self {
        Self {
            state: req.context().object_state(),
            default_mode,
            schemas,
            primary: req.snapshot().clone(),
            cx: req.context().clone(),
        }
    }

    /// Returns `false` if all of `triggers` are echoes, or if a fight is making us wait.
    ///
    /// Reconciles of one primary never overlap, so every earlier write has its response by now. It
    /// therefore does not matter whether an echo arrived before that response or after it.
    pub(super) fn should_reconcile(&self, triggers: &[Trigger]) -> bool {
        let mut state = self.state.lock();
        let now = Instant::now();
        let lists = |target: &Target| self.lists(target);
        let foreign = state.echoes.remove_from(triggers, lists, now);
        let dropped = triggers.len() - foreign.len();
        if dropped > 0 {
            count(ECHOES_DROPPED, self.cx.controller(), dropped);
        }
        if foreign.is_empty() {
            self.cx.mark_echo();
            return false;
        }

        let last_writes = &mut state.last_writes;
        last_writes.expire(now);
        if let Some(wait) = last_writes.backoff_remaining(&foreign, &self.primary, now) {
            self.cx.wake_within(wait);
            return false;
        }
        true
    }

    /// Skips `write` if it would change nothing. Otherwise sends it, and remembers its result.
    pub(super) async fn write(self: Arc<Self>, inner: Writer, mut write: Write) -> Result<Written> {
        let mode = write.option().copied().unwrap_or(self.default_mode);
        tracing::Span::current().record("mode", tracing::field::debug(mode));
        if mode == Mode::OptimisticLock && !matches!(write.body(), Body::Create(_)) {
            write.lock_on_given_version()?;
        }
        // With no watch there is no cached object to compare with, and no echo to expect.
        if write.watches().is_empty() && write.live().is_none() {
            return inner.send(write).await;
        }
        if mode != Mode::CacheOnly {
            write.seek_proof();
        }

        let attempt = Attempt {
            request: hash_request(&write)?,
            lists: self.lists(write.target()),
            write: &write,
        };
        if let Some(live) = self.already_matching(&attempt, mode).await? {
            return Ok(Written::skipped(live.clone()));
        }
        let written = inner.send(write.clone()).await?;
        // A write in a dry run is matched like any other, but no watch will see it.
        if !write.watches().is_empty() {
            self.remember(&attempt, mode, &written);
        }
        Ok(written)
    }

    /// Returns the cached object if `mode` allows skipping, and the write would not change it.
    async fn already_matching<'a>(
        &self,
        attempt: &Attempt<'a>,
        mode: Mode,
    ) -> Result<Option<&'a Snapshot>> {
        let write = attempt.write;
        let matcher: Option<&ChosenMatcher> = write.option();
        let may_skip = match mode {
            Mode::MatchAndFilter | Mode::OptimisticLock => true,
            Mode::CacheOnly => matcher.is_some(),
            Mode::Force => false,
        };
        let (true, Some(live)) = (may_skip, write.live()) else {
            tracing::debug!(%write, ?mode, "sending, with no comparison");
            return Ok(None);
        };
        if self.state.lock().last_writes.prove_needless(attempt, live) {
            return Ok(Some(live));
        }
        let difference = match matcher::find_difference(matcher, write, live)? {
            Finding::Match => None,
            Finding::Difference(field) => Some(field),
            Finding::DependsOnSchema => {
                // This is rare, and boxing it keeps the future of every write small.
                let hints = Box::pin(self.schemas.hints(&self.cx, write.target().kind())).await;
                matcher::difference_given(hints.as_deref(), write, live)?
            }
        };
        if let Some(field) = difference {
            tracing::debug!(%write, field, "sending, since a field differs");
            return Ok(None);
        }
        Ok(Some(live))
    }

    fn remember(&self, attempt: &Attempt<'_>, mode: Mode, written: &Written) {
        let mut state = self.state.lock();
        let now = Instant::now();
        if mode != Mode::CacheOnly && !self.changed_primary_spec(attempt.write, written) {
            let watches = attempt.write.watches().len();
            state.echoes.expect(written, watches, attempt.lists, now);
        }
        let is_fight = state
            .last_writes
            .record(attempt, written, &self.primary, now);
        if is_fight {
            count(FIGHTS, self.cx.controller(), 1);
        }
    }

    /// Returns how many lists the watches that cover `target` have made so far.
    ///
    /// A `Trigger::Relisted` tells of a list too, but this layer never sees the trigger if a layer
    /// above it ends that reconcile. So the watches are asked directly.
    fn lists(&self, target: &Target) -> u64 {
        let watches = self.cx.watches(target.kind(), target.key().namespace());
        watches.iter().map(Watch::lists).sum()
    }

    /// Returns `true` if the write changed the primary's spec or began its deletion.
    ///
    /// The layers that ran before such a write saw the old primary, so its echo must trigger another
    /// reconcile.
    fn changed_primary_spec(&self, write: &Write, written: &Written) -> bool {
        if write.is_status() || written.target().uid() != Some(self.primary.uid()) {
            return false;
        }
        match written.snapshot() {
            Some(after) => !after.asks_the_same_as(&self.primary),
            None => true,
        }
    }
}
