use std::{fmt, sync::Arc, time::Duration};

use crate::{
    Context, Error, Object, Result, Snapshot, Triggers,
    read::{Answer, Read, Reader},
    write::{Write, Writer, Written},
};

/// One pass over one primary: what a stack is called with.
pub struct Request<K> {
    object: Arc<K>,
    triggers: Triggers,
    cx: Context,
}

/// Where a primary is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// It exists and nobody has asked to delete it.
    Live,
    /// It has a deletion mark, and finalizers hold it.
    Terminating,
    /// It no longer exists, and the request holds its last known state. Only in all-events mode.
    Gone,
    /// It has left the controller's selector or namespaces, and may well still exist. This is its last pass, and comes
    /// only if it has finalizers, or in all-events mode.
    Unwatched,
}

impl Phase {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        if snapshot.is_terminating() {
            Self::Terminating
        } else {
            Self::Live
        }
    }
}

/// How a pass ended, and so when the next one runs.
///
/// | Result | Triggers | Timer | Count of failures |
/// |---|---|---|---|
/// | `Done`, `Requeue` | consumed | replaced | reset |
/// | `Skipped` | consumed | kept | kept |
/// | `Deferred` | put back | kept | kept |
/// | an error | consumed | see [`Context::retry_after`] | see [`Context::attempt`] |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// All is as it should be. The next pass comes with a trigger, or after the maximum interval.
    Done,
    /// Run again after this long, or sooner if a trigger comes.
    Requeue(Duration),
    /// Nothing was done, and these triggers need no pass. A pending requeue or retry stands.
    Skipped,
    /// Nothing was done yet. Run with these triggers after this long, and not before.
    Deferred(Duration),
}

impl Action {
    /// `done`, `requeue`, `skipped` or `deferred`, as spans and metrics have it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Requeue(_) => "requeue",
            Self::Skipped => "skipped",
            Self::Deferred(_) => "deferred",
        }
    }
}

impl<K: Object> Request<K> {
    pub(crate) fn new(triggers: Triggers, cx: Context) -> Result<Self, Error> {
        Ok(Self {
            object: cx.latest.decode()?,
            triggers,
            cx,
        })
    }

    /// Shows the layers below a later state of the primary, and the phase that goes with it.
    ///
    /// `None`, or a namesake with another uid, means that the primary is [`Phase::Gone`]. An older version is
    /// ignored.
    pub fn advance(&mut self, latest: Option<&Snapshot>) -> Result<(), Error> {
        match latest.filter(|latest| latest.uid() == self.cx.latest.uid()) {
            None => self.cx.phase = Phase::Gone,
            Some(latest) if latest.version() <= self.cx.latest.version() => {}
            Some(latest) => {
                self.object = latest.decode()?;
                self.cx.phase = Phase::of(latest);
                self.cx.latest = latest.clone();
            }
        }
        Ok(())
    }
}

impl<K> Request<K> {
    /// The primary.
    pub fn object(&self) -> &Arc<K> {
        &self.object
    }

    /// The primary as the server sent it.
    pub fn snapshot(&self) -> &Snapshot {
        &self.cx.latest
    }

    /// Where the primary is in its life.
    pub fn phase(&self) -> Phase {
        self.cx.phase
    }

    /// Why this pass runs.
    pub fn triggers(&self) -> &Triggers {
        &self.triggers
    }

    /// The pass's context, with the reads and writes that the layers above have wrapped.
    pub fn context(&self) -> &Context {
        &self.cx
    }

    /// Sends the writes of the layers below, and of the handler, through a function of yours.
    ///
    /// `around` gets each write, and the service as it is so far. So a write meets the layers from the handler outward,
    /// as a result does, and the outermost layer is nearest to the server.
    ///
    /// ```
    /// use lapstrake::{prelude::*, write::Body};
    ///
    /// async fn never_delete<K: Object>(mut req: Request<K>, next: Next<K>) -> Result<Action> {
    ///     req.wrap_writes(async |write, inner| match write.body() {
    ///         Body::Delete(_) => Err(format!("{} must stay", write.target()).into()),
    ///         _ => inner.send(write).await,
    ///     });
    ///     next.run(req).await
    /// }
    /// ```
    ///
    /// The service is tower's, so its layers fit there too:
    ///
    /// ```
    /// use lapstrake::{prelude::*, tower::{ServiceExt, timeout::Timeout}};
    ///
    /// async fn quick_writes<K: Object>(mut req: Request<K>, next: Next<K>) -> Result<Action> {
    ///     req.wrap_writes(|write, inner| Timeout::new(inner, Duration::from_secs(5)).oneshot(write));
    ///     next.run(req).await
    /// }
    /// ```
    pub fn wrap_writes<F>(&mut self, around: impl Fn(Write, Writer) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Written>> + Send + 'static,
    {
        self.cx.writer.wrap(around);
    }

    /// Does for reads what [`wrap_writes`](Self::wrap_writes) does for writes.
    pub fn wrap_reads<F>(&mut self, around: impl Fn(Read, Reader) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Answer>> + Send + 'static,
    {
        self.cx.reader.wrap(around);
    }
}

impl<K> fmt::Debug for Request<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("object", &self.cx.latest)
            .field("phase", &self.cx.phase)
            .field("triggers", &self.triggers)
            .finish_non_exhaustive()
    }
}
