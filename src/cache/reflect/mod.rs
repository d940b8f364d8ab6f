//! The loop that keeps a watch's cache in step with the server, and recovers from failures.
//!
//! | What happens | Next step |
//! |---|---|
//! | A list completes | Watch from the list's resourceVersion |
//! | An optional kind is not served | Empty the cache, and list again on the kind's schedule |
//! | A list fails | Back off and list again, without paging if the continue token expired |
//! | The server ends the watch | Watch again from the last resourceVersion |
//! | This replica loses slots | Watch again at once, with a narrower selector |
//! | Three watches in a row end at once with no event | Back off and list again |
//! | The watch gets 429, or breaks within moments of an event | Back off and watch again |
//! | The watch fails in any other way | Back off and list again |
//!
//! The last row exists because etcd may have been restored from a backup while we were
//! disconnected. The server would accept a watch from our last resourceVersion, and then send
//! nothing until its own resourceVersions had caught up. If they had caught up already, only a list
//! could reveal the restore. For that reason no reconcile starts between a request that gets no
//! response and the next list.

mod requests;

use std::{
    convert::Infallible,
    mem,
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::{Watch, backoff::Backoff, registry::Shared};
use crate::error::{Error, ErrorKind};

/// A time too short for a server to go down, have etcd restored and come back. A watch that was
/// interrupted for less than this can resume without a list.
const MOMENT: Duration = Duration::from_secs(2);
/// How many watches in a row may end at once with no event before the loop lists again.
const MAX_EMPTY_WATCHES: u32 = 3;
/// The shortest wait before looking for an optional kind again, whatever the user's schedule says.
const MIN_RECHECK: Duration = Duration::from_millis(50);
/// A watch that stayed open for this long has worked, and resets the back-off.
///
/// A successful list does not reset the back-off. If it did, a server that can list but cannot
/// watch would be listed without pause.
const STEADY_WATCH: Duration = Duration::from_secs(5);
/// The extra wait before the loop starts over after a panic, which is likely to happen again.
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(15);

/// The request that the loop makes next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    List,
    Watch,
}

impl Watch {
    /// Lists and watches until the task is aborted. After a panic, or when the cache is asked to
    /// catch up, the loop starts over with a list.
    pub(super) async fn reflect(self, shared: Shared) {
        shared.lists_begun.cancelled().await;
        let mut status = self.0.status.subscribe();
        loop {
            let catch_ups = status.borrow().catch_ups_requested;
            let new_reflector = || Reflector::new(&self, &shared, catch_ups);
            let run_until_panic = async {
                let Err(payload) = AssertUnwindSafe(new_reflector().run()).catch_unwind().await;
                let cause = Error::from_panic(&*payload);
                let error = Error::cannot(ErrorKind::Panic, "watch", self.scope(), cause);
                new_reflector().fail(error).await;
                sleep(PAUSE_AFTER_PANIC).await;
            };
            // The result of `wait_for` holds a lock on the status, so it is dropped at once.
            let asked_to_catch_up = status
                .wait_for(|status| status.catch_ups_requested != catch_ups)
                .map(drop);
            tokio::select! {
                biased;
                () = asked_to_catch_up => {}
                () = run_until_panic => {}
            }
        }
    }
}

/// The state of one watch's list-and-watch loop. A new value always begins with a list.
struct Reflector<'a> {
    watch: &'a Watch,
    shared: &'a Shared,
    /// How many requests to catch up had been made when this loop began. Each of its lists
    /// satisfies them all.
    catch_ups: u64,
    backoff: Backoff,
    /// How many watches in a row the server has closed at once with no event.
    empty_watches: u32,
    /// Whether the next list is read in pages. This is `false` after a list took so long that its
    /// continue token expired, because the next paged list would probably fail in the same way.
    paged: bool,
    /// When an optional kind was first found missing, or `None` if the kind is installed.
    missing_since: Option<Instant>,
}

impl<'a> Reflector<'a> {
    fn new(watch: &'a Watch, shared: &'a Shared, catch_ups: u64) -> Self {
        Self {
            watch,
            shared,
            catch_ups,
            backoff: Backoff::default(),
            empty_watches: 0,
            paged: true,
            missing_since: None,
        }
    }

    async fn run(mut self) -> Infallible {
        let mut step = Step::List;
        loop {
            step = match step {
                Step::List => self.list().await,
                Step::Watch => self.watch().await,
            }
        }
    }

    /// Lists once, waits for as long as the outcome requires, and returns the next step.
    async fn list(&mut self) -> Step {
        let watch = self.watch;
        let paged = mem::replace(&mut self.paged, true);
        let turn = self.shared.list_turns.acquire().await;
        watch.0.status.send_if_modified(|status| {
            status.first_listed_at.get_or_insert_with(Instant::now);
            // Nobody waits for this field.
            false
        });
        // Boxing the list keeps the task of a watch at rest small.
        let listed = Box::pin(watch.list(&self.shared.cluster, paged)).await;
        drop(turn);
        let installed = match listed {
            Ok(installed) => installed,
            Err(error) => {
                self.paged = error.code() != Some(410);
                return self.fail(error).await;
            }
        };
        watch.update_status(|status| {
            // Normally only an open watch request shows that a failure is over. But a missing kind
            // gets no watch request, and start-up must not see an old failure after the first list.
            if !installed || !status.synced {
                status.failure = None;
            }
            status.synced = true;
            status.disconnected = false;
            status.catch_ups_done = self.catch_ups;
        });

        let was_installed = self.missing_since.is_none();
        if installed != was_installed {
            tracing::info!(watch = %watch.scope(), installed, "an optional kind");
        }
        match &watch.scope().recheck {
            Some(recheck) if !installed => {
                let since = self.missing_since.get_or_insert_with(Instant::now);
                let wait = (recheck.0)(since.elapsed());
                sleep(wait.max(MIN_RECHECK)).await;
                Step::List
            }
            _ => {
                self.missing_since = None;
                Step::Watch
            }
        }
    }

    /// Runs one watch request to its end, backs off, and returns the next step.
    async fn watch(&mut self) -> Step {
        let start_version = self.watch.position();
        let mut opened_at = None;
        let mut status = self.watch.0.status.subscribe();
        let narrowings = status.borrow().narrowings;
        let narrowed = status.wait_for(|status| status.narrowings != narrowings);
        let result = tokio::select! {
            biased;
            result = self.watch.follow(&self.shared.cluster, &mut opened_at) => result,
            () = narrowed.map(drop) => return Step::Watch,
        };

        // A server that cannot encode the next event closes the watch at once, with no error. Every
        // watch from the same resourceVersion ends that way, so only a list gets past the event.
        let was_empty = result.is_ok()
            && opened_at.is_some_and(|at| at.elapsed() < MOMENT)
            && self.watch.position() == start_version;
        self.empty_watches = if was_empty { self.empty_watches + 1 } else { 0 };
        if self.empty_watches >= MAX_EMPTY_WATCHES {
            let cause = "the server keeps closing the watch with no event";
            let error = Error::cannot(ErrorKind::Api, "watch", self.watch.scope(), cause);
            return self.fail(error).await;
        }

        if opened_at.is_some_and(|at| at.elapsed() >= STEADY_WATCH) {
            self.backoff = Backoff::default();
        }
        match result {
            Ok(()) => {
                sleep(self.backoff.next(None)).await;
                Step::Watch
            }
            Err(error) => self.recover(error, opened_at.is_some()).await,
        }
    }

    /// Handles a watch request that ended with `error`, and returns the next step. `was_open` says
    /// whether the server had accepted the request.
    async fn recover(&mut self, error: Error, was_open: bool) -> Step {
        let scope = self.watch.scope();
        metrics::counter!("lapstrake_watch_restarts_total", "kind" => scope.kind.label())
            .increment(1);

        // Two errors are routine, and do not count as failures: the server keeps only a limited
        // history of events, and an optional kind can be uninstalled.
        let has_expired = error.code() == Some(410);
        let was_uninstalled = error.kind() == ErrorKind::UnknownKind && scope.recheck.is_some();
        if has_expired || was_uninstalled {
            tracing::debug!(%error, "listing again");
            sleep(self.backoff.next(None)).await;
            return Step::List;
        }

        let broke_just_now =
            error.kind() == ErrorKind::Unreachable && was_open && self.watch.silence() < MOMENT;
        let can_resume = error.code() == Some(429) || broke_just_now;
        self.back_off(error, can_resume).await
    }

    /// Reports a failure that calls for a new list, backs off, and returns [`Step::List`].
    async fn fail(&mut self, error: Error) -> Step {
        self.back_off(error, false).await
    }

    /// Reports a failure in the log and the status, backs off, and returns the next step.
    /// `can_resume` says whether the error allows watching again without a list.
    async fn back_off(&mut self, error: Error, can_resume: bool) -> Step {
        if self.shared.logs_failures.load(Ordering::Relaxed) {
            tracing::warn!(%error, "the watch is down, and changes are not seen until it is back");
        }
        let wait = self.backoff.next(Some(&error));
        let is_unreachable = error.kind() == ErrorKind::Unreachable;
        let could_miss_a_restore = is_unreachable && wait > MOMENT;
        let resumes = can_resume && !could_miss_a_restore;
        // A disconnected watch stops reconciles from starting. An outage of another cluster must
        // not stop the work in the operator's own cluster.
        let is_own_cluster = self.watch.scope().kind.cluster().is_none();
        self.watch.update_status(|status| {
            if is_unreachable && !resumes && status.synced && is_own_cluster {
                status.disconnected = true;
            }
            status.failure = Some(Arc::new(error));
        });
        sleep(wait).await;
        if resumes { Step::Watch } else { Step::List }
    }
}
