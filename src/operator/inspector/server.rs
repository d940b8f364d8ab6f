//! Defines the inspector's HTTP routes and security headers.

use std::net::IpAddr;

use axum::{
    Json, Router,
    extract::{Query, Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use serde::Deserialize;

use super::view::{self, Listing};
use crate::{object::Key, operator::Operator};

/// The Content-Security-Policy of the inspector. The page may load only its own script, style sheet
/// and JSON, and no other page may put it in a frame.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; base-uri 'none'; frame-ancestors 'none'";

/// The query parameters of the two JSON endpoints. A parameter that is missing is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Params {
    /// For `/api/overview`, the text that the `namespace/name` of a listed primary must contain.
    search: String,
    /// For `/api/overview`, the state that a listed primary must be in.
    state: String,
    /// For `/api/overview`, how many pages of primaries to pass over.
    page: usize,
    /// For `/api/object`, the name of the primary's controller.
    controller: String,
    /// For `/api/object`, the primary's namespace, which is empty if it is cluster-scoped.
    namespace: String,
    /// For `/api/object`, the primary's name.
    name: String,
}

/// Returns the inspector's routes. `on_loopback` says whether the server listens on a loopback
/// address, in which case requests for other host names are refused.
pub(in crate::operator) fn routes(operator: Operator, on_loopback: bool) -> Router {
    let html = static_file("text/html; charset=utf-8", include_str!("page.html"));
    let css = static_file("text/css; charset=utf-8", include_str!("page.css"));
    let script = |text| static_file("text/javascript; charset=utf-8", text);
    Router::new()
        .route("/", html)
        .route("/page.css", css)
        .route("/page.js", script(include_str!("page.js")))
        .route("/draw.js", script(include_str!("draw.js")))
        .route("/dom.js", script(include_str!("dom.js")))
        .route("/api/overview", get(overview))
        .route("/api/object", get(object))
        .layer(from_fn(move |request, next| {
            guard(request, next, on_loopback)
        }))
        .with_state(operator)
}

fn static_file(media_type: &'static str, text: &'static str) -> MethodRouter<Operator> {
    get(([(header::CONTENT_TYPE, media_type)], text))
}

/// Answers `/api/overview` with a summary of every controller.
async fn overview(State(operator): State<Operator>, Query(params): Query<Params>) -> Response {
    let Some(run) = operator.current() else {
        let reason = "the operator is not running";
        return (StatusCode::SERVICE_UNAVAILABLE, reason).into_response();
    };
    let listing = Listing {
        search: params.search.trim(),
        state: &params.state,
        page: params.page,
    };
    Json(view::overview(&run, &listing)).into_response()
}

/// Answers `/api/object` with the details of one primary.
async fn object(State(operator): State<Operator>, Query(params): Query<Params>) -> Response {
    let namespace = match params.namespace.as_str() {
        "" => None,
        namespace => Some(namespace),
    };
    let key = Key::new(namespace, &params.name);
    let Some(run) = operator.current() else {
        return (StatusCode::NOT_FOUND, "the operator is not running").into_response();
    };
    match view::object(&run, &params.controller, &key) {
        Some(details) => Json(details).into_response(),
        None => {
            let reason = view::explain_absence(&run, &params.controller, &key).await;
            (StatusCode::NOT_FOUND, reason).into_response()
        }
    }
}

/// Protects a loopback inspector from DNS rebinding, and adds security headers to each page served.
async fn guard(request: Request, next: Next, on_loopback: bool) -> Response {
    // Without this check, any web site could point its own host name at 127.0.0.1, and then read
    // the inspector through the browser of a developer who visits that site.
    if on_loopback && !is_for_localhost_or_ip(&request) {
        return (StatusCode::FORBIDDEN, "ask for localhost or an IP address").into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        let value = HeaderValue::from_static(value);
        response.headers_mut().insert(name, value);
    }
    response
}

/// Returns `true` if the `Host` header of `request` is `localhost` or an IP address.
fn is_for_localhost_or_ip(request: &Request) -> bool {
    let Some(header) = request.headers().get(header::HOST) else {
        return false;
    };
    let Ok(authority) = Authority::try_from(header.as_bytes()) else {
        return false;
    };
    let host = authority.host();
    // An IPv6 address is written in brackets.
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
