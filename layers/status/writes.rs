//! Intercepts the writes to the primary that are made below the status layer.

use lapstrake::{
    Context, Result, Trigger,
    write::{Body, Certainty, Receipt, Write, Writer, Written},
};
use parking_lot::Mutex;

use super::stage::Stage;

/// A write option that marks the apply with which the status layer itself ends a reconcile.
#[derive(Clone)]
pub(super) struct Final;

/// What the layer remembers about one primary's status, from one reconcile to the next.
#[derive(Default)]
pub(super) struct Trail {
    /// The receipt of our last write to the status. It is dropped once a reconcile has succeeded.
    last_status: Option<Box<Receipt>>,
    last_failed: bool,
}

impl Trail {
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
}

/// Sends a write from below the layer. An apply of the primary's status is completed first, and the
/// effect of any write on the primary is noted.
pub(super) async fn intercept(cx: Context, inner: Writer, mut write: Write) -> Result<Written> {
    if write.target().uid() != cx.primary().uid() {
        return inner.send(write).await;
    }
    let is_status = write.is_status();
    if is_status && write.manager() == cx.field_manager() {
        complete_apply(&cx, &mut write)?;
    }
    let written = inner.send(write).await?;

    if let Some(stage) = cx.extension::<Stage>() {
        stage.set_gone(written.snapshot().is_none());
    }
    if is_status {
        let trail = cx.object_state::<Mutex<Trail>>();
        trail.lock().last_status = Some(Box::new(written.receipt().clone()));
    }
    Ok(written)
}

/// Makes an apply of the status hold everything that we own there, and not only what its caller
/// passed. The API server removes whatever an apply leaves out, such as our conditions.
fn complete_apply(cx: &Context, write: &mut Write) -> Result<()> {
    let Body::Apply(sent) = write.body() else {
        return Ok(());
    };
    let stage = Stage::of(cx)?;
    let mut pending = stage.staged.lock();
    if write.option::<Final>().is_none() {
        let fields = sent["status"].as_object().cloned().unwrap_or_default();
        pending.set_status(fields, &stage.primary)?;
    }
    let staged = pending.clone();
    // These fields are being sent now, so the reconcile's final apply finds them on the object.
    pending.fields = None;

    let manager = cx.field_manager().to_owned();
    let live = write.live().unwrap_or(&stage.primary);
    *write.body_mut() = Body::Apply(staged.compose(live, &manager)?);
    write.rebuild_with(move |live| staged.compose(live, &manager));
    Ok(())
}
