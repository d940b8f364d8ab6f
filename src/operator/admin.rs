//! `/healthz` and `/readyz`.

use std::net::SocketAddr;

use tokio_util::task::AbortOnDropHandle;

use crate::{Error, ErrorKind, Operator};

#[cfg(feature = "admin")]
pub(super) async fn serve(address: SocketAddr, operator: Operator) -> Result<AbortOnDropHandle<()>, Error> {
    use axum::{Router, http::StatusCode, routing::get};

    let refuse =
        |error| Error::cannot(ErrorKind::Config, "listen on", address, error).remedy("choose another admin address");
    let listener = tokio::net::TcpListener::bind(address).await.map_err(refuse)?;
    tracing::info!(address = %listener.local_addr().map_err(refuse)?, "the admin server is listening");
    let readiness = move || {
        let health = operator.health();
        let code = if health.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        std::future::ready((code, format!("{health}\n")))
    };
    // Liveness asks nothing of the cluster: a restart would not mend that.
    let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
    Ok(AbortOnDropHandle::new(tokio::spawn(async move { _ = axum::serve(listener, routes).await })))
}

#[cfg(not(feature = "admin"))]
pub(super) async fn serve(address: SocketAddr, _: Operator) -> Result<AbortOnDropHandle<()>, Error> {
    Err(Error::cannot(ErrorKind::Config, "listen on", address, "this program was built without the admin server")
        .remedy("enable lapstrake's `admin` feature"))
}
