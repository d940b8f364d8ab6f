//! Chooses a client's time limits, from the user's configuration and lapstrake's defaults.

use std::{io, time::Duration};

use kube::Config;
use tower::BoxError;

use super::purpose::Purpose;

/// The default limit for opening a connection, including the TLS handshake.
const CONNECT: Duration = Duration::from_secs(10);
/// How long a GET waits for the response's headers. The API server itself gives up after 60 s.
const RESPONSE_TO_READ: Duration = Duration::from_secs(65);
/// How long a write waits for the response's headers. The API server itself gives up after 34 s.
const RESPONSE_TO_WRITE: Duration = Duration::from_secs(35);

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    pub(super) connect: Duration,
    /// The part of `connect` that may be spent on reaching one of the host's addresses.
    pub(super) reach: Duration,
    read: Option<Duration>,
    /// How long the server may accept no more of a request's body.
    pub(super) write: Option<Duration>,
}

impl Timeouts {
    /// Takes from `config` each timeout that differs from kube's default.
    pub(super) fn new(config: &Config) -> Self {
        let defaults = Config::new(config.cluster_url.clone());
        let chosen = |value: Option<Duration>, default| value.filter(|_| value != default);
        let connect = chosen(config.connect_timeout, defaults.connect_timeout);
        Self {
            connect: connect.unwrap_or(CONNECT),
            reach: connect.unwrap_or(CONNECT / 2),
            read: chosen(config.read_timeout, defaults.read_timeout),
            write: chosen(config.write_timeout, defaults.write_timeout),
        }
    }

    /// Returns how long a request waits for its response's headers.
    pub(super) fn response(self, purpose: Purpose) -> Duration {
        match self.read {
            Some(read) => read,
            None if purpose.is_write() => RESPONSE_TO_WRITE,
            None => RESPONSE_TO_READ,
        }
    }

    /// Returns how long a response's body may be silent. A watch or a followed log is silent
    /// whenever nothing happens, so it has no limit.
    pub(super) fn silence(self, purpose: Purpose) -> Option<Duration> {
        let may_be_silent = matches!(purpose, Purpose::Watch | Purpose::Follow);
        self.read.filter(|_| !may_be_silent)
    }
}

/// Returns the error that says that `what` has taken longer than `limit`.
pub(super) fn timed_out(what: &str, limit: Duration) -> BoxError {
    let message = format!("{what} timed out after {limit:?}");
    io::Error::new(io::ErrorKind::TimedOut, message).into()
}
