//! Names the program in the `User-Agent` of requests that have none.

use std::{env, path::Path, sync::LazyLock};

use http::{HeaderValue, Method, header};
use kube::Config;

use super::purpose::{Target, parameter};

/// The program's name and lapstrake's version, as in `site-operator lapstrake/0.1.0`.
static DEFAULT: LazyLock<HeaderValue> = LazyLock::new(|| {
    let command = env::args_os().next().unwrap_or_default();
    let program = Path::new(&command).file_name().unwrap_or_default();
    let program = program
        .to_string_lossy()
        .replace(|c: char| !c.is_ascii_graphic(), "-");
    let text = format!("{program} lapstrake/{}", env!("CARGO_PKG_VERSION"));
    HeaderValue::from_str(text.trim_start()).unwrap_or(HeaderValue::from_static("lapstrake"))
});

/// Where the `User-Agent` of a client's requests comes from.
#[derive(Clone, Copy)]
pub(super) enum UserAgent {
    Default,
    /// `Config::headers` has one, which is added together with the credentials.
    Configured,
}

impl UserAgent {
    pub(super) fn new(config: &Config) -> Self {
        let mut names = config.headers.iter().map(|(name, _)| name);
        if names.any(|name| name == header::USER_AGENT) {
            Self::Configured
        } else {
            Self::Default
        }
    }

    pub(super) fn add_to<B>(self, request: &mut http::Request<B>) {
        let headers = request.headers_mut();
        match (self, headers.get(header::USER_AGENT)) {
            (Self::Default, None) => {
                headers.insert(header::USER_AGENT, DEFAULT.clone());
                keep_field_manager(request);
            }
            // The server reads only the first value, so the runtime's would hide the user's.
            (Self::Configured, Some(value))
                if value.to_str().is_ok_and(|it| it.contains("lapstrake/")) =>
            {
                headers.remove(header::USER_AGENT);
            }
            _ => {}
        }
    }
}

/// Gives a write that names no field manager the one that it would get without a `User-Agent`.
///
/// The API server derives the default manager from that header, and uses `unknown` if there is
/// none. Objects that a program has already written have that name in their managedFields, and the
/// name must not change when the program is renamed or lapstrake is upgraded.
fn keep_field_manager<B>(request: &mut http::Request<B>) {
    let uri = request.uri();
    let has_manager = matches!(
        *request.method(),
        Method::POST | Method::PUT | Method::PATCH
    ) && Target::of(uri)
        .is_some_and(|target| target.subresource != Some("proxy"));
    // An apply has no default manager, and the server must go on refusing one that names none.
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_apply = content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/apply-"));
    if !has_manager || is_apply || parameter(uri, "fieldManager").is_some() {
        return;
    }
    let query = uri.query().unwrap_or_default();
    let separator = if query.is_empty() { "" } else { "&" };
    if let Ok(uri) = format!("{}?{query}{separator}fieldManager=unknown", uri.path()).parse() {
        *request.uri_mut() = uri;
    }
}
