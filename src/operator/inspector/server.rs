use axum::{
    Json, Router,
    extract::{Query, Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;

use super::view;
use crate::{object::Key, operator::Operator};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Question {
    search: String,
    controller: String,
    namespace: String,
    name: String,
}

pub(crate) fn routes(operator: Operator, on_loopback: bool) -> Router {
    let file = |media_type: &'static str, text: &'static str| {
        get(([(header::CONTENT_TYPE, media_type)], text))
    };
    let overview = async |State(operator): State<Operator>, Query(question): Query<Question>| {
        let overview = operator
            .current()
            .map(|run| view::overview(&run, question.search.trim()));
        overview.map(Json).ok_or((
            StatusCode::SERVICE_UNAVAILABLE,
            "the operator is not running",
        ))
    };
    let object = async |State(operator): State<Operator>, Query(question): Query<Question>| {
        let key = Key::new(
            Some(&*question.namespace).filter(|namespace| !namespace.is_empty()),
            &question.name,
        );
        let object = operator
            .current()
            .and_then(|run| view::object(&run, &question.controller, &key));
        object.map(Json).ok_or((
            StatusCode::NOT_FOUND,
            "the controller knows no such primary",
        ))
    };
    Router::new()
        .route(
            "/",
            file("text/html; charset=utf-8", include_str!("page.html")),
        )
        .route(
            "/page.css",
            file("text/css; charset=utf-8", include_str!("page.css")),
        )
        .route(
            "/page.js",
            file("text/javascript; charset=utf-8", include_str!("page.js")),
        )
        .route("/api/overview", get(overview))
        .route("/api/object", get(object))
        .layer(from_fn(move |request, next| {
            guard(request, next, on_loopback)
        }))
        .with_state(operator)
}

async fn guard(request: Request, next: Next, on_loopback: bool) -> Response {
    // Otherwise any web page could read it, through a name that it points at 127.0.0.1.
    let host = request
        .headers()
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_local = host.is_some_and(|at| {
        at.host() == "localhost"
            || at
                .host()
                .trim_matches(['[', ']'])
                .parse::<std::net::IpAddr>()
                .is_ok()
    });
    if on_loopback && !is_local {
        return (StatusCode::FORBIDDEN, "ask for localhost or an IP address").into_response();
    }
    let mut response = next.run(request).await;
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
