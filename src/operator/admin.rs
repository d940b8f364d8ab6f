//! Starts the operator's two HTTP servers, and answers the probes and `/metrics`.
//!
//! The inspector has a server of its own. Probes must be reachable from the network, whereas the
//! inspector has no authentication and so usually listens on loopback.

use std::net::SocketAddr;

#[cfg(feature = "admin")]
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Operator, side_thread::SideThread};
use crate::error::{Error, ErrorKind};

/// Which of the operator's two HTTP servers to start.
#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    /// The server of `/healthz`, `/readyz` and `/metrics`. It runs on this thread, so that it answers
    /// while handlers block the program's threads.
    #[cfg_attr(
        not(feature = "admin"),
        expect(dead_code, reason = "no server is started")
    )]
    Admin(&'a SideThread),
    /// The server of the inspector's web page.
    Inspector,
}

/// A running HTTP server, which stops listening when this value is dropped.
pub(super) struct Server {
    /// The address that the server is bound to. If port 0 was asked for, this has the real port.
    pub(super) address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

/// Starts an HTTP server in a new task. Fails with [`ErrorKind::Config`] if `address` cannot be
/// bound.
#[cfg(feature = "admin")]
pub(super) fn serve(
    role: Role<'_>,
    address: SocketAddr,
    operator: Operator,
) -> Result<Server, Error> {
    let routes = match role {
        Role::Admin(_) => admin_routes(operator),
        Role::Inspector => super::inspector::routes(operator, address.ip().is_loopback()),
    };
    let (name, remedy) = match role {
        Role::Admin(_) => ("admin server", "choose another admin address"),
        Role::Inspector => ("inspector", "choose another inspector address"),
    };
    let cannot_listen =
        |error| Error::cannot(ErrorKind::Config, "listen on", address, error).remedy(remedy);
    let (listener, address) = crate::util::listen(address).map_err(cannot_listen)?;
    tracing::info!(%address, "the {name} is listening");
    let serving = async move {
        // A socket belongs to the runtime that it is registered with, so the task registers it.
        match tokio::net::TcpListener::from_std(listener) {
            Ok(listener) => _ = axum::serve(listener, routes).await,
            Err(error) => tracing::error!(%address, %error, "the {name} cannot listen"),
        }
    };
    let task = match role {
        Role::Admin(side) => side.spawn(serving),
        Role::Inspector => AbortOnDropHandle::new(tokio::spawn(serving)),
    };
    Ok(Server {
        address,
        _task: task,
    })
}

/// Always fails, because the HTTP servers need the `admin` feature.
#[cfg(not(feature = "admin"))]
pub(super) fn serve(_: Role<'_>, address: SocketAddr, _: Operator) -> Result<Server, Error> {
    Err(Error::cannot(
        ErrorKind::Config,
        "listen on",
        address,
        "this program was built without the admin server",
    )
    .remedy("enable lapstrake's `admin` feature"))
}

#[cfg(feature = "admin")]
fn admin_routes(operator: Operator) -> Router {
    Router::new()
        .route("/healthz", get(liveness))
        .route("/readyz", get(readiness))
        .route("/readyz/webhooks", get(webhook_readiness))
        .route("/metrics", get(metrics))
        .with_state(operator)
}

/// Answers `/healthz`, which fails only if the program's runtime is frozen. It ignores the cluster,
/// because restarting the pod would not fix that.
#[cfg(feature = "admin")]
async fn liveness(State(operator): State<Operator>) -> Response {
    match operator.current().and_then(|run| run.watchdog.freeze()) {
        Some(freeze) => (StatusCode::SERVICE_UNAVAILABLE, format!("{freeze}\n")).into_response(),
        None => "ok\n".into_response(),
    }
}

/// Answers `/readyz` with 200 or 503, and with a body that names each watch, poller or Lease that
/// is at fault.
#[cfg(feature = "admin")]
async fn readiness(State(operator): State<Operator>) -> Response {
    let health = operator.health();
    probe_response(health.is_ready(), &health)
}

/// Answers `/readyz/webhooks` with 200 while the replica should get reviews, and otherwise with 503.
#[cfg(feature = "admin")]
async fn webhook_readiness(State(operator): State<Operator>) -> Response {
    let health = operator.health();
    probe_response(health.serves_webhooks, &health)
}

#[cfg(feature = "admin")]
fn probe_response(passes: bool, health: &super::Health) -> Response {
    let status = if passes {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (status, format!("{health}\n")).into_response()
}

/// Answers `/metrics`, or gives 404 and the reason if lapstrake's recorder is not installed.
#[cfg(feature = "admin")]
async fn metrics(State(operator): State<Operator>) -> Response {
    const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

    // Updating the gauges calls the layers' own code, which must not hold up the probes.
    let rendered = tokio::task::spawn_blocking(move || {
        if let Some(run) = operator.current() {
            run.update_gauges();
        }
        super::prometheus::render()
    });
    match rendered.await {
        Ok(Ok(text)) => ([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        Ok(Err(reason)) => (StatusCode::NOT_FOUND, reason).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
