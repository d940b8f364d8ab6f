//! A thread for the work that must go on when handlers block the program's own threads.

use std::thread::{self, JoinHandle};

use tokio::runtime::{self, Handle};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::instrument::WithSubscriber;

use crate::error::{Error, ErrorKind};

/// A thread with a tokio runtime of its own. Dropping this value ends the thread and its tasks.
pub(super) struct SideThread {
    runtime: Handle,
    stop: CancellationToken,
    /// This is `None` only while the value is being dropped.
    thread: Option<JoinHandle<()>>,
}

impl SideThread {
    /// Starts the thread. Fails with [`ErrorKind::Config`] if the system refuses that.
    pub(super) fn start() -> Result<Self, Error> {
        let cannot_start = |error| {
            let what = "the thread for leader election and the probes";
            Error::cannot(ErrorKind::Config, "start", what, error)
                .remedy("raise the limits on threads and open files")
        };
        let stop = CancellationToken::new();
        let stopped = stop.clone().cancelled_owned();
        let (send_handle, handle) = std::sync::mpsc::channel();
        // The runtime is built on its own thread, because dropping one in async code would panic.
        let run = move || match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                _ = send_handle.send(Ok(runtime.handle().clone()));
                runtime.block_on(stopped);
                // This does not wait for a credential plugin or a name lookup that is running.
                runtime.shutdown_background();
            }
            Err(error) => _ = send_handle.send(Err(error)),
        };
        let builder = thread::Builder::new().name("lapstrake-side".into());
        let thread = builder.spawn(run).map_err(cannot_start)?;
        let built = handle.recv().map_err(std::io::Error::other).flatten();
        Ok(Self {
            runtime: built.map_err(cannot_start)?,
            stop,
            thread: Some(thread),
        })
    }

    /// Runs `future` on this thread. It logs to the caller's subscriber.
    pub(super) fn spawn(
        &self,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(self.runtime.spawn(future.with_current_subscriber()))
    }
}

impl Drop for SideThread {
    fn drop(&mut self) {
        self.stop.cancel();
        // Waiting takes a moment at most, and frees the admin server's port for the next run.
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}
