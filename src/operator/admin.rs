//! The operator's two servers: one for probes and metrics, and the inspector, which is kept apart since probes must be
//! open to the network.

use std::net::SocketAddr;

use tokio_util::task::AbortOnDropHandle;

use crate::{
    error::{Error, ErrorKind},
    operator::Operator,
};

#[derive(Clone, Copy)]
pub(super) enum Site {
    Admin,
    Inspector,
}

/// Serves until it is dropped.
pub(super) struct Server {
    pub(super) address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

#[cfg(feature = "admin")]
pub(super) async fn serve(
    site: Site,
    address: SocketAddr,
    operator: Operator,
) -> Result<Server, Error> {
    let (name, routes) = match site {
        Site::Admin => ("admin server", routes(operator)),
        Site::Inspector => (
            "inspector",
            crate::operator::inspector::routes(operator, address.ip().is_loopback()),
        ),
    };
    let refuse = |error| {
        Error::cannot(ErrorKind::Config, "listen on", address, error).remedy(format!(
            "choose another {} address",
            name.trim_end_matches(" server")
        ))
    };
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .map_err(refuse)?;
    let address = listener.local_addr().map_err(refuse)?;
    tracing::info!(%address, "the {name} is listening");
    Ok(Server {
        address,
        _task: AbortOnDropHandle::new(tokio::spawn(async move {
            _ = axum::serve(listener, routes).await
        })),
    })
}

#[cfg(feature = "admin")]
fn routes(operator: Operator) -> axum::Router {
    use axum::{extract::State, http::StatusCode, routing::get};

    let readiness = async |State(operator): State<Operator>| {
        let health = operator.health();
        (
            if health.is_ready() {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            },
            format!("{health}\n"),
        )
    };
    let metrics = async |State(operator): State<Operator>| {
        operator.current().iter().for_each(|run| run.measure());
        let format = [(
            http::header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )];
        super::prometheus::render()
            .map(|text| (format, text))
            .map_err(|why| (StatusCode::NOT_FOUND, why))
    };
    // Liveness asks nothing of the cluster: a restart would not mend that.
    let routes = axum::Router::new().route("/healthz", get("ok\n"));
    routes
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(operator)
}

#[cfg(not(feature = "admin"))]
pub(super) async fn serve(_: Site, address: SocketAddr, _: Operator) -> Result<Server, Error> {
    Err(Error::cannot(
        ErrorKind::Config,
        "listen on",
        address,
        "this program was built without the admin server",
    )
    .remedy("enable lapstrake's `admin` feature"))
}
