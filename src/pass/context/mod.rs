//! What a pass can ask of the runtime. Reads and writes are in `read` and `write`.

mod reads;
mod reports;
mod sources;
mod writes;

use std::{
    any::{Any, type_name},
    fmt,
    sync::Arc,
    time::Duration,
};

use futures::TryFutureExt;
use tokio::time::Instant;

use super::Pass;
use crate::{
    error::{Error, ErrorKind},
    object::{Kind, Snapshot, Target},
    pass::{
        read::{self, Reader},
        write::{self, Write, Writer, Written},
    },
    queue::{Lane, Phase, RetryDecision, Trigger, after},
};

/// A pass's way to the cluster, the caches and the queue. Cheap to clone.
///
/// Its reads and writes go through services that layers wrap, which is what makes a write visible to the next read
/// and keeps it from triggering its writer. Calls on a bare `kube::Api` get none of that. Once its pass has ended,
/// a context refuses to write.
///
/// ```
/// use lapstrake::{k8s_openapi::api::core::v1::{ConfigMap, Secret}, prelude::*};
///
/// async fn reconcile(settings: Arc<ConfigMap>, cx: Context) -> Result<Action> {
///     if cx.get::<Secret>(settings.name_any()).await?.is_none() {
///         cx.apply_owned(Secret { string_data: settings.data.clone(), ..Default::default() }).await?;
///     }
///     Ok(Action::Done)
/// }
/// ```
#[derive(Clone)]
pub struct Context {
    pub(crate) pass: Arc<Pass>,
    /// The primary as the layers above last showed it.
    pub(crate) latest: Snapshot,
    pub(crate) phase: Phase,
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
}

impl Context {
    pub(crate) fn new(pass: Arc<Pass>, phase: Phase) -> Self {
        let (for_reads, for_writes) = (pass.clone(), pass.clone());
        let reader = Reader::new(move |read| read::perform(for_reads.clone(), read).err_into());
        let writer = Writer::new(move |write| write::perform(for_writes.clone(), write).err_into());
        Self {
            latest: pass.object.clone(),
            pass,
            phase,
            reader,
            writer,
        }
    }

    /// The name of the controller.
    pub fn controller(&self) -> &str {
        &self.pass.controller.name
    }

    /// The field manager of the controller's creates, updates and applies.
    pub fn field_manager(&self) -> &str {
        &self.pass.controller.manager
    }

    /// The kind, key and uid of this pass's primary.
    pub fn primary(&self) -> &Target {
        self.pass.object.target()
    }

    /// Where the primary is in its life. Outside all-events mode, a handler sees only [`Phase::Live`].
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The controller's client, for what the context does not offer: logs, evictions, other subresources.
    pub fn client(&self) -> &kube::Client {
        self.pass.controller.cluster.client()
    }

    /// The value of type `T` that was given to [`Controller::state`](crate::Controller::state).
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

    /// This primary's value of type `T`, made on first use. It lasts from pass to pass and is dropped with the
    /// primary's uid. To change it, give it a mutex or an atomic.
    pub fn object_state<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        self.pass.object_state.get_or_default()
    }

    /// Leaves a value for other layers and the handler, for this pass only. It replaces one of the same type.
    pub fn insert_extension<T: Any + Send + Sync>(&self, value: T) {
        self.pass.extensions.insert(value);
    }

    /// The value of type `T` that was left in this pass.
    pub fn extension<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.pass.extensions.get()
    }

    /// How many attempts have failed in a row: 0 in a first try, 1 in the first retry.
    ///
    /// A pass that a trigger brought forward does not add to the count when it fails. Success resets it, and so
    /// does a new generation or, for a kind that keeps none, a change outside metadata and status.
    pub fn attempt(&self) -> u32 {
        self.pass.attempt
    }

    /// How long this pass's oldest trigger waited for it.
    pub fn queue_wait(&self) -> Duration {
        self.pass.waited
    }

    /// Says that this pass has no cause but our own writes, so that traces and the inspector can leave it out.
    pub fn mark_echo(&self) {
        self.pass.decisions.lock().is_echo = true;
    }

    /// Whether a layer has said so.
    pub fn is_echo(&self) -> bool {
        self.pass.decisions.lock().is_echo
    }

    /// Asks for a pass no later than `delay` from now, however this one ends. The earliest request wins.
    pub fn wake_within(&self, delay: Duration) {
        let at = after(Instant::now(), delay);
        let wake_at = &mut self.pass.decisions.lock().wake_at;
        *wake_at = Some(wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Says when to retry if this pass fails, or with `None` not to. If nobody says, the retry comes after 60 s.
    ///
    /// When a trigger brought this pass forward, the retry that was already pending stands.
    pub fn retry_after(&self, delay: Option<Duration>) {
        self.pass.decisions.lock().retry = delay.map_or(RetryDecision::Never, RetryDecision::After);
    }

    /// Says that this pass's failure has been logged. Otherwise the runtime logs it, so that none is silent.
    pub fn mark_failure_reported(&self) {
        self.pass.decisions.lock().failure_reported = true;
    }

    /// Whether triggers have come since this pass began, other than the echoes of its writes.
    ///
    /// If so, work that the next pass would redo can be left to it: once this has answered `true`, that pass is
    /// not skipped as an echo.
    pub fn is_another_pass_due(&self) -> bool {
        let Pass {
            controller,
            object: primary,
            write_log,
            ..
        } = &*self.pass;
        let pending = controller
            .queue
            .with(|queue, _| queue.pending(primary.uid()).to_vec());
        let due = pending
            .iter()
            .any(|trigger| !write_log.lock().explains(trigger));
        if due {
            controller.queue.update(|queue, now| {
                queue.trigger(primary.key(), Trigger::External, Lane::Fresh, now)
            });
        }
        due
    }

    /// Tells `observer` how each later write of this pass ends, also one that a layer skips or refuses.
    pub fn on_write(
        &self,
        observer: impl Fn(&Write, Result<&Written, &Error>) + Send + Sync + 'static,
    ) {
        self.pass
            .decisions
            .lock()
            .observers
            .push(Arc::new(observer));
    }

    /// The namespace for an object of `kind`: none if that is cluster-scoped, else the given one or the primary's.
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
        namespace.map(Some).ok_or_else(|| {
            let cause = format!(
                "it has no namespace, and {} has none to lend it",
                self.primary()
            );
            Error::cannot(ErrorKind::Usage, "address a", kind, cause).remedy("give it a namespace")
        })
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("primary", self.primary())
            .finish_non_exhaustive()
    }
}
