//! Checks that the server behind each connection can still reach etcd, and leaves it if it cannot.
//!
//! An API server that has lost etcd answers pings, accepts watches and even sends bookmarks, but it
//! reports no change. Only a request on the same connection can tell it from a quiet cluster.
//!
//! | What the monitor finds | What it does |
//! |---|---|
//! | A write has succeeded in the last 15 s | Nothing |
//! | No request is open | Nothing, and after 90 s it retires the connection |
//! | `/readyz` names no failure of etcd | Checks again in 15 s |
//! | `/readyz` says that etcd has failed, or is not answered | Checks every 5 s, and after 15 s closes the connection |
//! | No check can be sent, as after a GOAWAY | Ends the watches, which resume on another connection |

use std::{
    future::poll_fn,
    sync::{Arc, Weak},
    time::Duration,
};

use http::header;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{
    link::{Incoming, Link},
    pool::{Connection, Pool},
    user_agent::UserAgent,
};
use crate::error::Result;

/// The time from one sign of a server's health to the next check.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// How long a check waits for its response. The server gives etcd 2 s to answer.
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// The time from a failed check to the next.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How long every check must fail before the connection is closed. Closing makes its watches list
/// again, which is too high a price for an election in etcd or a spike of load.
const DOUBT_LIMIT: Duration = Duration::from_secs(15);
/// How long after a failed check every new connection is checked before it is used.
const WARY_PERIOD: Duration = Duration::from_secs(120);
/// How many connections in a row may reach a sick server before the waiting requests fail.
const VETTING_TRIES: u32 = 3;
/// How long a connection stays in the pool without being used.
const IDLE_LIMIT: Duration = Duration::from_secs(90);
/// The time from retiring a connection to ending its watches. A watch that ended at once, with no
/// event, would look like a fault of the server.
const NOTICE: Duration = Duration::from_secs(3);
/// The most that is read of the response to a check, which has a short line for each component.
const MAX_REPORT_BYTES: usize = 64 << 10;

const LOST_ETCD: &str = "the API server reports that it cannot reach etcd";
const NO_ANSWER: &str = "the API server has stopped answering requests";

/// Remembers when a check last failed on any connection of a pool.
#[derive(Default)]
pub(super) struct Wariness(Mutex<Option<Instant>>);

impl Wariness {
    fn raise(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    fn is_raised(&self) -> bool {
        self.0.lock().is_some_and(|at| at.elapsed() < WARY_PERIOD)
    }
}

/// The result of one check.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Finding {
    /// The server is ready, or the response says nothing about etcd, as with a gateway's 404.
    NothingWrong,
    LostEtcd,
    /// Neither the response nor any other data has arrived in time.
    NoAnswer,
    /// The check could not be sent, or its stream was reset.
    Unknown,
}

/// Opens a connection. Soon after a failed check, a load balancer may still lead to the sick
/// server, where a list would hang for a minute. The new connection must then pass a check first.
pub(super) async fn open_vetted(pool: &Pool) -> Result<Link> {
    let mut tries = 1;
    loop {
        let link = Link::open(&pool.credentials, pool.timeouts.connect).await?;
        if !pool.wariness.is_raised() {
            return Ok(link);
        }
        let is_last_try = tries >= VETTING_TRIES;
        match check(pool, &link).await {
            Finding::LostEtcd if is_last_try => return Err(LOST_ETCD.into()),
            Finding::LostEtcd => {}
            // A gateway that swallows only the checks must not lock the client out.
            Finding::NoAnswer if !is_last_try => {}
            _ => return Ok(link),
        }
        tries += 1;
    }
}

/// Starts the task that looks after `connection` for as long as it exists.
pub(super) fn spawn(pool: &Arc<Pool>, connection: &Arc<Connection>) {
    let monitor = Monitor {
        pool: Arc::downgrade(pool),
        connection: Arc::downgrade(connection),
    };
    tokio::spawn(async move { monitor.run().await });
}

/// The references are weak, so that the monitor does not keep its connection open.
struct Monitor {
    pool: Weak<Pool>,
    connection: Weak<Connection>,
}

impl Monitor {
    /// Returns, always with `None`, when there is nothing left to look after.
    async fn run(&self) -> Option<()> {
        let mut used_at = Instant::now();
        let mut due_at = used_at + CHECK_INTERVAL;
        loop {
            sleep_until(due_at).await;
            let pool = self.pool.upgrade()?;
            let connection = self.connection.upgrade()?;
            let link = connection.link()?;
            if connection.take_was_used() {
                used_at = Instant::now();
            } else if used_at.elapsed() >= IDLE_LIMIT {
                pool.retire(&connection);
            }

            due_at = link.trusted_at() + CHECK_INTERVAL;
            if due_at > Instant::now() {
                continue;
            }
            if connection.streams() > 0 {
                examine(&pool, &connection, link).await;
            }
            if link.liveness.leaving.is_cancelled() {
                return None;
            }
            due_at = Instant::now() + CHECK_INTERVAL;
        }
    }
}

impl Drop for Monitor {
    /// If the monitor's runtime ends, the requests of other runtimes must get a new connection.
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade()
            && let Some(connection) = self.connection.upgrade()
        {
            pool.retire(&connection);
        }
    }
}

/// Checks a connection until its server is cleared of doubt or the connection is given up.
async fn examine(pool: &Pool, connection: &Connection, link: &Link) {
    let began = Instant::now();
    let mut has_failed_before = false;
    while link.trusted_at() < began {
        // With a certificate that has been replaced, a check would sooner or later get only a 401.
        let is_outdated = link.identity.certificate != pool.credentials.identity().certificate;
        if is_outdated || !link.can_send_beside(connection.streams()) {
            pool.retire(connection);
            sleep(NOTICE).await;
            tracing::debug!("moving the watches of a connection that cannot be checked");
            return link.liveness.leaving.cancel();
        }
        let reason = match check(pool, link).await {
            Finding::NothingWrong => return link.trust(),
            Finding::Unknown if link.can_send_beside(0) => return,
            Finding::Unknown => continue,
            Finding::LostEtcd => LOST_ETCD,
            Finding::NoAnswer => NO_ANSWER,
        };
        if has_failed_before && began.elapsed() >= DOUBT_LIMIT && link.trusted_at() < began {
            tracing::warn!(reason, "closing a connection to the API server");
            pool.wariness.raise();
            // Any connection without a sign of health since then may lead to the same server.
            pool.retire_where(|other| other.link().is_some_and(|it| it.trusted_at() < began));
            return link.liveness.close(reason);
        }
        tracing::debug!(reason, "a connection has failed its check");
        has_failed_before = true;
        sleep(RECHECK_INTERVAL).await;
    }
}

/// Asks for `/readyz` on `link`. Kubernetes lets every client read that path, and exempts it from
/// API Priority and Fairness, so a server that is merely busy still answers.
async fn check(pool: &Pool, link: &Link) -> Finding {
    let mut request = http::Request::new(Body::empty());
    *request.uri_mut() = http::Uri::from_static("/readyz");
    let identity = pool.credentials.fresh_identity().await;
    let Ok(Ok(mut request)) = timeout(CHECK_TIMEOUT, identity.authorize(request)).await else {
        return Finding::Unknown;
    };
    if !request.headers().contains_key(header::USER_AGENT) {
        UserAgent::Default.add_to(&mut request);
    }

    let frames = link.liveness.frames_received();
    let deadline = Instant::now() + CHECK_TIMEOUT;
    let response = match timeout_at(deadline, link.send(&request, pool.timeouts)).await {
        Ok(Ok(response)) => response,
        Ok(Err(_)) => return Finding::Unknown,
        Err(_) if link.liveness.frames_received() == frames => return Finding::NoAnswer,
        Err(_) => return Finding::NothingWrong,
    };
    let has_failed = response.status().is_server_error();
    let Ok(Ok(report)) = timeout_at(deadline, read_report(response.into_body())).await else {
        return Finding::Unknown;
    };
    if has_failed && blames_etcd(&report) {
        pool.wariness.raise();
        return Finding::LostEtcd;
    }
    Finding::NothingWrong
}

/// Reads the text of the response to a check, up to about [`MAX_REPORT_BYTES`].
async fn read_report(mut body: Incoming) -> Result<String> {
    let mut report = Vec::new();
    while report.len() < MAX_REPORT_BYTES
        && let Some(frame) = poll_fn(|task| body.poll_frame(task)).await
    {
        report.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(String::from_utf8_lossy(&report).into_owned())
}

/// Returns `true` if a report from `/readyz` lists the main etcd cluster as failed. A server that
/// is unready for another reason, such as a shutdown, still serves its watches.
fn blames_etcd(report: &str) -> bool {
    report.lines().any(|line| {
        line.starts_with("[-]etcd failed") || line.starts_with("[-]etcd-readiness failed")
    })
}
