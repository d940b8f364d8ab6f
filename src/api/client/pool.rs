//! Picks a connection for each request, and resends a request that the server has not processed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::StatusCode;
use kube::{Config, client::Body};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, timeout},
};

use super::{
    Request, Response, body,
    connector::is_tls_failure,
    credentials::{Credentials, Identity},
    link::{Failure, Link, send_http1},
    monitor::{self, Wariness},
    purpose::Purpose,
    timeouts::{Timeouts, timed_out},
};
use crate::{
    error::{Result, error_chain},
    telemetry,
};

/// If a request fails or is cancelled after waiting this long without a response, its connection
/// may be dead, and gets no more requests.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// How many watches share connections with other requests. Further watches get connections of their
/// own. A server that sends GOAWAY at random does so in answer to requests, and the watches of a
/// busy connection would have to move again and again.
const SHARING_WATCHES: usize = 32;
/// The most times that one request is sent. Under random GOAWAYs, a request in a burst can be
/// unlucky many times in a row.
const MAX_SENDS: u32 = 20;
/// A request is not sent again once this long has passed since it was made.
const RESEND_LIMIT: Duration = Duration::from_secs(30);
/// The first resend is immediate. The random wait before each later one may be longer by this much.
const RESEND_STEP: Duration = Duration::from_millis(10);

/// The pool of connections to one API server.
pub(super) struct Pool {
    pub(super) credentials: Arc<Credentials>,
    pub(super) timeouts: Timeouts,
    pub(super) wariness: Wariness,
    lanes: Mutex<Lanes>,
    open_watches: AtomicUsize,
    /// The capacity of the connection that was opened last, which the next is assumed to have. It
    /// is unlimited at first, so that a burst of requests waits for one connection to tell it.
    usual_capacity: AtomicUsize,
}

/// The connections that new requests may use, including those that are still being opened.
#[derive(Default)]
struct Lanes {
    general: Vec<Arc<Connection>>,
    only_watches: Vec<Arc<Connection>>,
}

/// A connection that is opened by the first request to use it. Concurrent requests wait for that
/// one handshake, and share its result or its error message.
///
/// The pool and each [`Slot`] hold a clone of its `Arc`. A connection that has been retired from
/// the pool therefore closes when its last stream ends.
pub(super) struct Connection {
    link: OnceCell<Result<Link, String>>,
    capacity: AtomicUsize,
    /// The number of slots, which rises only under the pool's lock.
    streams: AtomicUsize,
    /// Whether a request has used the connection since the monitor last asked.
    was_used: AtomicBool,
}

/// The room for one request on a connection, which is held until the response's body is dropped.
struct Slot {
    pool: Arc<Pool>,
    connection: Arc<Connection>,
    is_watch: bool,
}

/// What has come of one attempt to send a request.
enum Attempt {
    Answered(Response),
    /// The connection has no room or had closed before the request came, so nothing was sent.
    Misplaced,
    /// The request can safely be sent again.
    Unprocessed(tower::BoxError),
}

impl Pool {
    /// Creates an empty pool. Fails if the certificates, credentials or proxy are unusable.
    pub(super) fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            credentials: Arc::new(Credentials::new(config)?),
            timeouts: Timeouts::new(config),
            wariness: Wariness::default(),
            lanes: Mutex::default(),
            open_watches: AtomicUsize::new(0),
            usual_capacity: AtomicUsize::new(usize::MAX),
        })
    }

    /// Authorizes and sends `request`, and returns the response as soon as its headers arrive.
    pub(super) async fn send(
        self: &Arc<Self>,
        request: http::Request<Body>,
        purpose: Purpose,
    ) -> Result<Response> {
        let identity = self.credentials.fresh_identity().await;
        let mut request = identity.authorize(request).await?;
        // lapstrake's own requests already have this header. Adding it here covers the requests
        // that users make directly through the client.
        if !request.headers().contains_key("traceparent") {
            telemetry::propagate(request.headers_mut());
        }
        let outcome = if purpose == Purpose::Upgrade {
            Box::pin(self.upgrade(&identity, &request)).await
        } else {
            self.send_until_processed(&request, purpose).await
        };
        let is_rejected = match &outcome {
            Ok(response) => response.status() == StatusCode::UNAUTHORIZED,
            // Over HTTP/1.1, a handshake can fail in the course of any request.
            Err(error) => is_tls_failure(&**error),
        };
        if is_rejected {
            // The caller still gets this outcome. Only later requests use the new credentials.
            self.credentials.reload().await;
        }
        outcome
    }

    /// Sends a request on a connection of its own, over HTTP/1.1 because HTTP/2 has no upgrades.
    async fn upgrade(&self, identity: &Identity, request: &Request) -> Result<Response> {
        let limit = self.timeouts.response(Purpose::Upgrade);
        timeout(limit, send_http1(&identity.connector.http1(), request))
            .await
            .map_err(|_| timed_out("waiting for the response", limit))?
    }

    async fn send_until_processed(
        self: &Arc<Self>,
        request: &Request,
        purpose: Purpose,
    ) -> Result<Response> {
        let began = Instant::now();
        let mut sends = 0;
        loop {
            let error = match self.attempt(request, purpose).await? {
                Attempt::Answered(response) => return Ok(response),
                Attempt::Misplaced => continue,
                Attempt::Unprocessed(error) => error,
            };
            sends += 1;
            if sends >= MAX_SENDS || began.elapsed() >= RESEND_LIMIT {
                return Err(format!("the request was turned away {sends} times: {error}").into());
            }
            tracing::debug!(%error, "sending a request again that the server has not processed");
            if sends > 1 {
                sleep((RESEND_STEP * sends).mul_f64(fastrand::f64())).await;
            }
        }
    }

    /// Sends `request` at most once. Fails if it must not be sent again.
    async fn attempt(self: &Arc<Self>, request: &Request, purpose: Purpose) -> Result<Attempt> {
        let slot = self.reserve(purpose == Purpose::Watch);
        let connection = slot.connection.clone();
        let mut guard = RetireOnDrop {
            pool: self,
            connection: &connection,
            started_at: Instant::now(),
            is_armed: true,
        };
        let was_open = connection.link.initialized();
        // The future that connects is large and rarely needed. Boxing it keeps it out of the future
        // of every request.
        let link = connection
            .link
            .get_or_init(|| Box::pin(self.open(&connection)))
            .await;
        let link = link.as_ref().map_err(String::as_str)?;

        if was_open && !Arc::ptr_eq(&link.identity, &self.credentials.identity()) {
            // The credentials have been read again, and the connection may have an old certificate.
            self.retire(&connection);
            return Ok(Attempt::Misplaced);
        }
        // A request beyond the server's limit would wait behind watches that stay open for minutes.
        let capacity = link.capacity();
        connection.capacity.store(capacity, Relaxed);
        if connection.streams() > capacity {
            guard.is_armed = false;
            return Ok(Attempt::Misplaced);
        }

        let limit = self.timeouts.response(purpose);
        let outcome = timeout(limit, link.send(request, self.timeouts))
            .await
            .map_err(|_| timed_out("waiting for the response", limit))?;
        match outcome {
            Ok(response) => {
                guard.is_armed = false;
                if purpose == Purpose::StoredWrite && response.status().is_success() {
                    link.trust();
                }
                let response = body::supervise(response, link, purpose, self.timeouts, slot);
                Ok(Attempt::Answered(response))
            }
            Err(Failure::NotSent(_)) if was_open => {
                self.retire(&connection);
                Ok(Attempt::Misplaced)
            }
            Err(Failure::NotSent(error) | Failure::Unprocessed(error)) => {
                self.retire(&connection);
                Ok(Attempt::Unprocessed(error))
            }
            Err(Failure::Other(error)) => Err(error),
        }
    }

    /// Takes a slot on the first connection that has room. If all are full, it adds a connection
    /// that is not yet opened. Whether a connection still works is found out only by using it.
    fn reserve(self: &Arc<Self>, is_watch: bool) -> Slot {
        let mut lanes = self.lanes.lock();
        let lane = if is_watch && self.open_watches.fetch_add(1, Relaxed) >= SHARING_WATCHES {
            &mut lanes.only_watches
        } else {
            &mut lanes.general
        };
        let with_room = lane
            .iter()
            .find(|it| it.streams() < it.capacity.load(Relaxed));
        let connection = match with_room {
            Some(connection) => connection.clone(),
            None => {
                let connection = Connection::new(self.usual_capacity.load(Relaxed));
                lane.push_mut(Arc::new(connection)).clone()
            }
        };
        connection.streams.fetch_add(1, Relaxed);
        connection.was_used.store(true, Relaxed);
        Slot {
            pool: self.clone(),
            connection,
            is_watch,
        }
    }

    /// Opens `connection`, and starts its monitor. The error is a string, because every request
    /// that waits for this connection needs a copy of it.
    async fn open(self: &Arc<Self>, connection: &Arc<Connection>) -> Result<Link, String> {
        match monitor::open_vetted(self).await {
            Ok(link) => {
                self.usual_capacity.store(link.capacity(), Relaxed);
                monitor::spawn(self, connection);
                Ok(link)
            }
            Err(error) => {
                self.retire(connection);
                Err(error_chain(&*error))
            }
        }
    }

    /// Gives `connection` no more requests. Its open streams continue.
    pub(super) fn retire(&self, connection: &Connection) {
        self.retire_where(|other| std::ptr::eq(other, connection));
    }

    pub(super) fn retire_where(&self, condition: impl Fn(&Connection) -> bool) {
        let mut lanes = self.lanes.lock();
        lanes.general.retain(|it| !condition(it));
        lanes.only_watches.retain(|it| !condition(it));
    }
}

impl Connection {
    fn new(capacity: usize) -> Self {
        Self {
            link: OnceCell::new(),
            capacity: AtomicUsize::new(capacity),
            streams: AtomicUsize::new(0),
            was_used: AtomicBool::new(false),
        }
    }

    /// Returns `None` if the connection is still being opened, or could not be opened.
    pub(super) fn link(&self) -> Option<&Link> {
        self.link.get()?.as_ref().ok()
    }

    pub(super) fn streams(&self) -> usize {
        self.streams.load(Relaxed)
    }

    /// Returns `true` if a request is open, or has been made since the last call.
    pub(super) fn take_was_used(&self) -> bool {
        self.was_used.swap(false, Relaxed) || self.streams() > 0
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.connection.streams.fetch_sub(1, Relaxed);
        if self.is_watch {
            self.pool.open_watches.fetch_sub(1, Relaxed);
        }
    }
}

/// Removes a connection from the pool if a request on it ends without a response, after waiting for
/// at least [`SUSPECT_AFTER`]. The request may have failed, timed out or been cancelled.
///
/// Pings take up to 25 s to detect a dead connection, and a leader's Lease expires sooner than
/// that. With this guard, the attempt after a timed-out renewal gets another connection. Streams
/// that are already open on the retired connection continue.
struct RetireOnDrop<'a> {
    pool: &'a Pool,
    connection: &'a Connection,
    started_at: Instant,
    is_armed: bool,
}

impl Drop for RetireOnDrop<'_> {
    fn drop(&mut self) {
        if self.is_armed && self.started_at.elapsed() >= SUSPECT_AFTER {
            self.pool.retire(self.connection);
        }
    }
}
