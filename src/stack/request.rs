//! The request that a stack receives for each reconcile.

use std::{fmt, sync::Arc};

use super::{Declaration, OrderCheck};
use crate::{
    cache::Answer,
    error::{Error, Result},
    object::{Object, Snapshot},
    pass::{
        Context, Reached,
        read::{Read, Reader},
        write::{Write, Writer, Written},
    },
    queue::{Phase, Triggers},
};

/// The input of one reconcile: the primary, the triggers that caused the reconcile, and its
/// [`Context`].
///
/// The controller calls its stack with a request, and each layer hands the request on to the next.
pub struct Request<K> {
    /// The primary, decoded from the snapshot in `cx.latest`.
    object: Arc<K>,
    triggers: Triggers,
    cx: Context,
    order: Arc<OrderCheck>,
    /// The layers that this request has entered. It stays empty if `Controller::build` has already
    /// checked their order.
    entered: Vec<Declaration>,
}

impl<K: Object> Request<K> {
    /// Creates the request for the reconcile that `cx` belongs to. Fails if the primary cannot be
    /// decoded as a `K`.
    pub(crate) fn new(
        triggers: Triggers,
        cx: Context,
        order: Arc<OrderCheck>,
    ) -> Result<Self, Error> {
        Ok(Self {
            object: cx.latest.decode()?,
            triggers,
            cx,
            order,
            entered: Vec::new(),
        })
    }

    /// Replaces the primary with a newer state of it, and updates the phase to match. The layers
    /// below and the handler see the new state.
    ///
    /// If `latest` is `None`, or is an object with the same name but another uid, the phase becomes
    /// [`Phase::Gone`]. If the resourceVersion of `latest` is not newer than the request's, nothing
    /// changes.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Decode`](crate::ErrorKind::Decode) if `latest` cannot be decoded as
    /// a `K`. The request is then unchanged.
    pub fn advance(&mut self, latest: Option<&Snapshot>) -> Result<(), Error> {
        let same_uid = latest.filter(|latest| latest.uid() == self.cx.latest.uid());
        match same_uid {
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
    /// Runs the checks on `layer` that `Controller::build` could not, and starts the layer's
    /// watches if `build` did not see the stack.
    pub(super) fn enter(&mut self, layer: &Declaration) -> Result<(), Error> {
        self.cx.pass.reach(|_| Reached::AtLeast(layer.name()));
        self.order
            .enter(layer, &mut self.entered, &self.cx.pass.controller)
    }

    /// Makes the checks that need the whole stack, now that the request has entered every layer.
    pub(super) fn reach_handler(&self) -> Result<(), Error> {
        self.cx.pass.reach(|_| Reached::Exactly("the handler"));
        self.order
            .reach_handler(&self.entered, &self.cx.pass.controller)
    }

    /// Returns the primary, which is the object being reconciled.
    pub fn object(&self) -> &Arc<K> {
        &self.object
    }

    /// Returns the primary in its undecoded form, as the API server sent it.
    pub fn snapshot(&self) -> &Snapshot {
        &self.cx.latest
    }

    /// Returns the primary's phase, which says whether it is live, terminating, gone or no longer
    /// watched.
    pub fn phase(&self) -> Phase {
        self.cx.phase
    }

    /// Returns the triggers, which are the reasons why this reconcile runs.
    pub fn triggers(&self) -> &Triggers {
        &self.triggers
    }

    /// Returns the context of this reconcile. Its reads and writes go through the functions that
    /// have been added so far with [`wrap_reads`](Self::wrap_reads) and
    /// [`wrap_writes`](Self::wrap_writes).
    pub fn context(&self) -> &Context {
        &self.cx
    }

    /// Intercepts the writes that the layers below and the handler make during this reconcile.
    ///
    /// `around` is called with each write, and with the service that would otherwise have received
    /// the write. It can change the write, send it on, or answer it without sending it. A write
    /// goes through the layers from the handler outward, so the outermost layer is the last to see
    /// the write before the API server does.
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
    /// The inner service is a tower `Service`, so tower's middleware can wrap it too:
    ///
    /// ```
    /// use lapstrake::{
    ///     prelude::*,
    ///     tower::{ServiceExt, timeout::Timeout},
    /// };
    ///
    /// async fn quick_writes<K: Object>(mut req: Request<K>, next: Next<K>) -> Result<Action> {
    ///     let limit = Duration::from_secs(5);
    ///     req.wrap_writes(move |write, inner| Timeout::new(inner, limit).oneshot(write));
    ///     next.run(req).await
    /// }
    /// ```
    pub fn wrap_writes<F>(&mut self, around: impl Fn(Write, Writer) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Written>> + Send + 'static,
    {
        self.cx.writer.wrap(around);
    }

    /// Intercepts the reads that the layers below and the handler make during this reconcile.
    ///
    /// `around` is called with each read, and with the service that would otherwise have answered
    /// the read. It can send the read on and change the answer, or answer the read itself. Reads go
    /// through the layers from the handler outward, as [writes](Self::wrap_writes) do.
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
