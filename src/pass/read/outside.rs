//! Lets code outside a reconcile read a controller's caches.

use std::{fmt, sync::Arc, time::Duration};

use futures::TryFutureExt;
use k8s_openapi::api::core::v1::Namespace;
use tokio::{
    sync::watch,
    task::yield_now,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{GetCall, ListCall, Reader, call::Origin, perform};
use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Kind},
    pass::ControllerState,
};

/// How often a read warns that it is still waiting for its controller to be run.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// How long a read waits for a watch that is answered with 429. The API server answers so while it
/// rebuilds its own cache of a kind, as it does after each change of the CRD, such as a new `caBundle`.
const BUSY_LIMIT: Duration = Duration::from_secs(30);

/// The least time between two tries of such a read.
const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// Reads the caches of one controller from outside its reconciles, for example in an HTTP handler
/// or a [leader task](crate::Operator::leader_task). It is cheap to clone.
///
/// Get it from [`Controller::reader`](crate::Controller::reader) or
/// [`Pipeline::reader`](crate::Pipeline::reader), before or while the controller runs. It works on
/// a standby replica too, and follows the controller's namespaces and sources as they change.
///
/// ```
/// use lapstrake::{k8s_openapi::api::core::v1::Pod, prelude::*, read::CacheReader};
///
/// async fn count_members(caches: &CacheReader, namespace: &str) -> Result<usize> {
///     let pods = caches.list::<Pod>().in_namespace(namespace);
///     Ok(pods.labels("app=db").await?.len())
/// }
/// ```
///
/// A read waits until the operator has been started and the cache has synced, so an object is never
/// missing only because it has not been listed yet. Put a timeout around a read that must not wait.
///
/// A cache is behind the API server by the delay of its watch. No layer sees these reads, so they
/// may not show a write that has just returned, even one from a reconcile. Add `.from_server()` to
/// a read that must show it.
#[derive(Clone)]
#[doc(alias = "Store", alias = "Lister")]
pub struct CacheReader {
    controller: Arc<str>,
    runs: watch::Receiver<Runs>,
}

/// The runs of one controller. A dry run can be in progress beside the real run.
#[derive(Default)]
struct Runs {
    current: Vec<Connection>,
    has_any_ended: bool,
}

/// A reader's access to one run of a controller.
#[derive(Clone)]
pub(super) struct Connection {
    pub(super) controller: Arc<ControllerState>,
    /// The read service, which no layer wraps.
    pub(super) service: Reader,
    stopped: CancellationToken,
}

/// Tells the [`CacheReader`]s of one controller when that controller starts and stops.
#[derive(Default)]
pub(crate) struct Readers(watch::Sender<Runs>);

/// Keeps one run of a controller open to its readers. Their reads fail once this is dropped.
pub(crate) struct OpenToReaders {
    runs: watch::Sender<Runs>,
    stopped: CancellationToken,
}

impl Readers {
    /// Returns a new reader. `controller` is the controller's name, for messages.
    pub(crate) fn reader(&self, controller: &str) -> CacheReader {
        CacheReader {
            controller: controller.into(),
            runs: self.0.subscribe(),
        }
    }

    /// Lets the readers read the caches of `controller`, which has just started.
    pub(crate) fn open(&self, controller: &Arc<ControllerState>) -> OpenToReaders {
        let for_reads = controller.clone();
        let serve = move |read| {
            let controller = for_reads.clone();
            async move { perform(&controller, None, read).await }.err_into()
        };
        let stopped = CancellationToken::new();
        let connection = Connection {
            controller: controller.clone(),
            service: Reader::new(serve),
            stopped: stopped.clone(),
        };
        self.0.send_modify(|runs| runs.current.push(connection));
        OpenToReaders {
            runs: self.0.clone(),
            stopped,
        }
    }
}

impl Drop for OpenToReaders {
    fn drop(&mut self) {
        self.stopped.cancel();
        // The user's state is dropped with the controller, and that must not happen under the lock.
        let mut ended = Vec::new();
        self.runs.send_modify(|runs| {
            ended.extend(
                runs.current
                    .extract_if(.., |run| run.stopped.is_cancelled()),
            );
            runs.has_any_ended = true;
        });
    }
}

impl CacheReader {
    /// Reads the object called `name`, as [`Context::get`](crate::Context::get) does. There is no
    /// primary to lend its namespace, so a namespaced kind needs
    /// [`in_namespace`](GetCall::in_namespace).
    ///
    /// # Errors
    ///
    /// The awaited call fails as that of `Context::get` does, for example with
    /// [`ErrorKind::Usage`] if the controller does not watch the kind in that namespace, and with
    /// the watch's error while the API server cannot be reached. It also fails with
    /// [`ErrorKind::Usage`] if the operator has stopped and has not been started again.
    pub fn get<K: AnyObject>(&self, name: impl Into<String>) -> GetCall<K> {
        GetCall::new(Origin::Outside(self.clone()), name.into())
    }

    /// Lists the objects of kind `K` in every watched namespace, as
    /// [`Context::list`](crate::Context::list) does.
    ///
    /// # Errors
    ///
    /// The awaited call fails as that of `Context::list` does, but never stops a strict controller.
    /// It also fails:
    ///
    /// - With [`ErrorKind::Usage`] if the operator has stopped and has not been started again.
    /// - With [`ErrorKind::Usage`] after [`owned`](ListCall::owned), [`related`](ListCall::related)
    ///   or [`related_by`](ListCall::related_by), which need a primary.
    /// - With the watch's error if one of the namespaces cannot be listed. Add
    ///   [`cached_only`](ListCall::cached_only) to leave that namespace out.
    pub fn list<K: AnyObject>(&self) -> ListCall<K> {
        ListCall::new(Origin::Outside(self.clone()))
    }

    /// Calls `read` with the running controller, once its watches have been started. It is called
    /// again if it fails because the watches were replaced meanwhile, or the API server is busy.
    pub(super) async fn read<T, F>(&self, read: impl Fn(Connection) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let connection = self.connect().await?;
        let sources = &connection.controller.sources;
        let began = Instant::now();
        let attempts = async {
            loop {
                connection.until_namespaces_are_known().await?;
                let view = sources.view();
                match read(connection.clone()).await {
                    Err(error)
                        if error.kind() == ErrorKind::Usage
                            && !Arc::ptr_eq(&view, &sources.view()) => {}
                    Err(error) if error.code() == Some(429) && began.elapsed() < BUSY_LIMIT => {
                        sleep(error.retry_after().max(BUSY_PAUSE)).await;
                    }
                    result => return result,
                }
            }
        };
        // A read that is waiting keeps the controller's watches alive, so it must end with the run.
        let result = connection.stopped.run_until_cancelled(attempts).await;
        result.unwrap_or_else(|| Err(self.cannot_read(STOPPED)))
    }

    /// Waits until the controller has been started, and returns its current run.
    async fn connect(&self) -> Result<Connection, Error> {
        let mut runs = self.runs.clone();
        loop {
            {
                let runs = runs.borrow_and_update();
                let is_dry_run = |run: &&Connection| run.controller.dry_run.is_some();
                if let Some(run) = runs.current.iter().min_by_key(is_dry_run) {
                    return Ok(run.clone());
                }
                if runs.has_any_ended {
                    return Err(self.cannot_read(STOPPED));
                }
            }
            match timeout(WARNING_INTERVAL, runs.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => return Err(self.cannot_read("it was dropped without being run")),
                Err(_) => tracing::warn!(
                    controller = &*self.controller,
                    "a read is waiting for the controller, which has not been run yet"
                ),
            }
        }
    }

    fn cannot_read(&self, cause: &str) -> Error {
        let operation = "read the caches of controller";
        Error::cannot(ErrorKind::Usage, operation, &self.controller, cause)
    }
}

const STOPPED: &str = "its operator has stopped";

impl Connection {
    /// Waits until the controller has watches in the namespaces that it selects by label. Before
    /// that, a list would find nothing to read.
    async fn until_namespaces_are_known(&self) -> Result<(), Error> {
        let sources = &self.controller.sources;
        while sources.awaits_namespaces() {
            for watch in sources.view().covering(&Kind::of::<Namespace>(), None) {
                match watch.until_up_to_date().await {
                    // A new selector has replaced this watch.
                    Err(error) if error.kind() == ErrorKind::Usage => {}
                    result => result?,
                }
            }
            yield_now().await;
            sources.sync_watches();
        }
        Ok(())
    }
}

impl fmt::Debug for CacheReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheReader")
            .field("controller", &self.controller)
            .finish_non_exhaustive()
    }
}
