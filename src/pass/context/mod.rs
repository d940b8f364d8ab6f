//! The [`Context`] through which layers and handlers use the runtime.
//!
//! This file has the methods about the reconcile itself. The methods that read, write, write
//! subresources, manage sources and report to people each have a file of their own.

mod reads;
mod reports;
mod sources;
mod subresources;
mod writes;

use std::{
    any::{Any, type_name},
    fmt,
    sync::Arc,
    time::Duration,
};

use futures::TryFutureExt;
use tokio::time::Instant;

use super::{
    Pass,
    read::{self, Reader},
    write::{self, Write, Writer, Written},
};
use crate::{
    error::{Error, ErrorKind},
    object::{Kind, Snapshot, Target},
    queue::{Lane, Phase, RetryDecision, Trigger, after},
};

/// The handle through which one reconcile reads and writes objects, keeps state, and schedules the
/// next reconcile. It is cheap to clone.
///
/// The context's reads and writes go through services that layers can wrap. That is how layers make
/// a write visible to the next read, and keep a write from triggering the primary that made it.
/// Requests made with a plain `kube::Api` bypass the layers, and get neither benefit.
///
/// Once its reconcile has ended, a context refuses to write.
///
/// ```
/// use lapstrake::{
///     k8s_openapi::api::core::v1::{ConfigMap, Secret},
///     prelude::*,
/// };
///
/// async fn reconcile(settings: Arc<ConfigMap>, cx: Context) -> Result<Action> {
///     if cx.get::<Secret>(settings.name_any()).await?.is_none() {
///         let secret = Secret {
///             string_data: settings.data.clone(),
///             ..Default::default()
///         };
///         cx.apply_owned(secret).await?;
///     }
///     Ok(Action::Done)
/// }
/// ```
#[derive(Clone)]
pub struct Context {
    pub(crate) pass: Arc<Pass>,
    /// The newest known state of the primary. A layer can replace it for the layers below with
    /// `Request::advance`.
    pub(crate) latest: Snapshot,
    pub(crate) phase: Phase,
    /// The read service, as the layers above have wrapped it.
    pub(crate) reader: Reader,
    /// The write service, as the layers above have wrapped it.
    pub(crate) writer: Writer,
}

impl Context {
    /// Creates the context of a reconcile, with read and write services that no layer has wrapped
    /// yet.
    pub(crate) fn new(pass: Arc<Pass>, phase: Phase) -> Self {
        let for_reads = pass.clone();
        let for_writes = pass.clone();
        let reader = Reader::new(move |read| {
            let pass = for_reads.clone();
            async move { read::perform(&pass.controller, Some(&pass), read).await }.err_into()
        });
        let writer = Writer::new(move |write| write::perform(for_writes.clone(), write).err_into());
        Self {
            latest: pass.object.clone(),
            pass,
            phase,
            reader,
            writer,
        }
    }

    /// Returns the name of the controller.
    pub fn controller(&self) -> &str {
        &self.pass.controller.name
    }

    /// Returns the field manager that the controller uses for creates, updates and server-side
    /// applies.
    pub fn field_manager(&self) -> &str {
        &self.pass.controller.manager
    }

    /// Returns the kind, namespace, name and uid of the primary, which is the object being
    /// reconciled.
    pub fn primary(&self) -> &Target {
        self.pass.object.target()
    }

    /// Returns the primary's phase, which says whether it is live, terminating, gone or no longer
    /// watched.
    ///
    /// A handler sees only [`Phase::Live`], unless the controller is in [all-events
    /// mode](crate::Controller::all_events).
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Returns the controller's client, for requests that the context does not offer, such as logs.
    ///
    /// Layers do not see the requests that are made with this client, and it does not check that
    /// this replica is still the leader. To write to a subresource, prefer [`evict`](Self::evict),
    /// [`scale`](Self::scale), [`resize`](Self::resize),
    /// [`create_subresource`](Self::create_subresource) or
    /// [`patch_subresource`](Self::patch_subresource).
    ///
    /// In a [dry run](Self::is_dry_run), the client sends each write with `dryRun=All` and adds it
    /// to the report. A request that has no dry-run form, such as `exec`, fails without being sent.
    pub fn client(&self) -> &kube::Client {
        match &self.pass.dry_run_client {
            Some(client) => client,
            None => self.pass.controller.cluster.client(),
        }
    }

    /// Returns the value of type `T` that was given to
    /// [`Controller::state`](crate::Controller::state).
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if the controller has no value of exactly that type.
    pub fn state<T: Any + Send + Sync>(&self) -> Result<Arc<T>, Error> {
        self.pass.controller.state.get().ok_or_else(|| {
            Error::cannot(
                ErrorKind::Usage,
                "find state of type",
                type_name::<T>(),
                "the controller has none",
            )
            .remedy("pass a value of exactly that type to `Controller::state`")
        })
    }

    /// Returns this primary's value of type `T`, which is created with `T::default()` on first use.
    ///
    /// The value lasts from one reconcile to the next, and is dropped when the primary is gone. An
    /// object that is re-created with the same name gets a new value. To change the value, give `T`
    /// a mutex or an atomic.
    pub fn object_state<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        self.pass.object_state.get_or_default()
    }

    /// Stores `value` until this reconcile ends, so that other layers and the handler can read it
    /// with [`extension`](Self::extension). It replaces any earlier value of the same type.
    pub fn insert_extension<T: Any + Send + Sync>(&self, value: T) {
        self.pass.extensions.insert(value);
    }

    /// Returns the value of type `T` that [`insert_extension`](Self::insert_extension) has stored
    /// during this reconcile, if there is one.
    pub fn extension<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.pass.extensions.get()
    }

    /// Returns how many attempts to reconcile this primary have failed in a row. That is 0 in the
    /// first try, and 1 in the first retry.
    ///
    /// If a trigger starts a reconcile before the pending retry is due, a failure of that reconcile
    /// does not add to the count. The count is reset by a success, and by a new
    /// `metadata.generation`. For a kind that has no generation, it is reset by any change outside
    /// `metadata` and `status`.
    pub fn attempt(&self) -> u32 {
        self.pass.attempt
    }

    /// Returns how long the oldest trigger of this reconcile waited in the queue.
    pub fn queue_wait(&self) -> Duration {
        self.pass.waited
    }

    /// Records that our own writes caused every trigger of this reconcile, so that traces and the
    /// inspector can leave the reconcile out.
    pub fn mark_echo(&self) {
        self.pass.decisions.lock().is_echo = true;
    }

    /// Returns `true` if a layer has called [`mark_echo`](Self::mark_echo) during this reconcile.
    ///
    /// `OwnEventsLayer` does that when our own writes caused every trigger. A layer above it should
    /// ask after the inner service has returned.
    pub fn is_echo(&self) -> bool {
        self.pass.decisions.lock().is_echo
    }

    /// Schedules another reconcile of this primary no later than `delay` from now, whatever the
    /// result of this reconcile is.
    ///
    /// If this is called more than once, the earliest time wins.
    #[doc(alias = "requeue")]
    pub fn wake_within(&self, delay: Duration) {
        let requested = after(Instant::now(), delay);
        let mut decisions = self.pass.decisions.lock();
        if decisions.wake_at.is_none_or(|current| requested < current) {
            decisions.wake_at = Some(requested);
        }
    }

    /// Sets how long to wait before retrying if this reconcile fails. `None` means that it is not
    /// retried.
    ///
    /// If nothing calls this, a failed reconcile is retried after 60 seconds. If a trigger started
    /// this reconcile before a pending retry was due, the time of the pending retry is kept.
    pub fn retry_after(&self, delay: Option<Duration>) {
        self.pass.decisions.lock().retry = delay.map_or(RetryDecision::Never, RetryDecision::After);
    }

    /// Like [`retry_after`](Self::retry_after), but a pending retry is not kept.
    pub(crate) fn replace_retry(&self, delay: Option<Duration>) {
        self.pass.decisions.lock().retry = RetryDecision::Instead(delay);
    }

    /// Records that a layer has logged this reconcile's error.
    ///
    /// The runtime logs the error of any failed reconcile that is not marked, so that no failure is
    /// silent.
    pub fn mark_failure_reported(&self) {
        self.pass.decisions.lock().failure_reported = true;
    }

    /// Returns `true` if the primary has been triggered again since this reconcile began. The
    /// echoes of this reconcile's own writes do not count.
    ///
    /// In that case the caller can skip work that the next reconcile would do again. Once this
    /// method has returned `true`, the next reconcile is not skipped as an echo.
    pub fn is_another_pass_due(&self) -> bool {
        let queue = &self.pass.controller.queue;
        let primary = &self.pass.object;
        let pending = queue.with(|queue, _| queue.pending(primary.uid()).to_vec());
        let is_due = pending
            .iter()
            .any(|trigger| !self.pass.write_log.lock().explains(trigger));
        if is_due {
            // A layer could still filter out the pending triggers, for example as the echoes of an
            // earlier reconcile's writes. An `External` trigger is never an echo, so adding one
            // makes sure that the promised reconcile runs.
            queue.update(|queue, now| {
                queue.trigger(primary.key(), Trigger::External, Lane::Fresh, now);
            });
        }
        is_due
    }

    /// Calls `observer` with each later write of this reconcile and with its result.
    ///
    /// The observer also sees the writes that a layer skips or refuses, wherever that layer is in
    /// the stack.
    pub fn on_write(
        &self,
        observer: impl Fn(&Write, Result<&Written, &Error>) + Send + Sync + 'static,
    ) {
        let mut decisions = self.pass.decisions.lock();
        decisions.observers.push(Arc::new(observer));
    }

    /// Returns the namespace in which to read or write an object of `kind`: the `given` namespace,
    /// or else the primary's. Returns `None` if `kind` is cluster-scoped.
    ///
    /// Fails with `ErrorKind::Usage` if `kind` is namespaced, no namespace is given, and the
    /// primary is cluster-scoped.
    pub(crate) fn namespace_for<'a>(
        &'a self,
        kind: &Kind,
        given: Option<&'a str>,
    ) -> Result<Option<&'a str>, Error> {
        if !kind.is_namespaced() {
            return Ok(None);
        }
        let namespace = given
            .filter(|given| !given.is_empty())
            .or(self.primary().key().namespace());
        if namespace.is_none() {
            let primary = self.primary();
            let cause = format!("it has no namespace, and {primary} has none to lend it");
            let error = Error::cannot(ErrorKind::Usage, "address a", kind, cause);
            return Err(error.remedy("give it a namespace"));
        }
        Ok(namespace)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("primary", self.primary())
            .finish_non_exhaustive()
    }
}
