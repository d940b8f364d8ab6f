use std::{fmt, sync::Arc};

use super::{Declaration, OrderCheck};
use crate::{
    cache::Answer,
    error::{Error, Result},
    object::{Object, Snapshot},
    pass::{
        Context,
        read::{Read, Reader},
        write::{Write, Writer, Written},
    },
    queue::{Phase, Triggers},
};

/// One pass over one primary: what a stack is called with.
pub struct Request<K> {
    object: Arc<K>,
    triggers: Triggers,
    cx: Context,
    order: Arc<OrderCheck>,
    /// The layers that this request has gone through, if `build` did not check their order.
    entered: Vec<Declaration>,
}

impl<K: Object> Request<K> {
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
    /// Checks the place of `layer` in the stack and starts its watches, unless `build` has.
    pub(super) fn enter(&mut self, layer: &Declaration) -> Result<(), Error> {
        self.order
            .enter(layer, &mut self.entered, &self.cx.pass.controller)
    }

    /// Makes the checks that need the whole stack, now that the request has entered every layer.
    pub(super) fn reach_handler(&self) -> Result<(), Error> {
        self.order
            .reach_handler(&self.entered, &self.cx.pass.controller)
    }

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
