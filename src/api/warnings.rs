//! Reads and reports the `Warning` headers in which the API server tells of deprecated APIs, unknown
//! fields and the remarks of admission webhooks and policies.

use std::hash::{DefaultHasher, Hash, Hasher};

use http::{HeaderMap, header::WARNING};

use super::Call;
use crate::object::Cluster;

const COUNTER: &str = "lapstrake_api_warnings_total";

/// The only code that Kubernetes uses. The others are about HTTP caches.
const PERSISTENT_WARNING: &str = "299";

/// An operator remembers at most this many logged warnings for a cluster, and then starts afresh.
const MAX_REMEMBERED: usize = 4096;

const WITHHELD: &str = "(withheld, because it may quote the Secret's values)";

/// Returns the texts of the warnings in `headers`.
pub(super) fn texts(headers: &HeaderMap) -> Vec<String> {
    let mut texts = Vec::new();
    for header in headers.get_all(WARNING) {
        let header = String::from_utf8_lossy(header.as_bytes());
        let mut rest = &*header;
        while let Some((code, text, after)) = first_warning(rest) {
            if code == PERSISTENT_WARNING {
                texts.push(text);
            }
            rest = after;
        }
    }
    texts
}

/// Splits the first warning off a comma-separated list of them. Each has the form of RFC 7234,
/// section 5.5: a code, an agent, a quoted text and perhaps a quoted date.
fn first_warning(list: &str) -> Option<(&str, String, &str)> {
    let (code, rest) = list.trim_start_matches([',', ' ', '\t']).split_once(' ')?;
    let (_agent, rest) = rest.split_once(' ')?;
    let (text, rest) = quoted(rest)?;
    let rest = quoted(rest).map_or(rest, |(_date, rest)| rest);
    Some((code, text, rest))
}

/// Splits a quoted string off the start of `input`, and removes its escapes.
fn quoted(input: &str) -> Option<(String, &str)> {
    let mut characters = input.trim_start().strip_prefix('"')?.chars();
    let mut text = String::new();
    loop {
        match characters.next()? {
            '"' => return Some((text, characters.as_str())),
            '\\' => text.push(characters.next()?),
            other => text.push(other),
        }
    }
}

/// Counts each warning in the response to `call`, and logs those that are new for its kind.
pub(super) fn report(cluster: &Cluster, call: &Call<'_>, headers: &HeaderMap) {
    for text in texts(headers) {
        metrics::counter!(COUNTER, "kind" => call.kind().label()).increment(1);

        let mut hasher = DefaultHasher::new();
        (call.kind(), &text).hash(&mut hasher);
        let mut logged = cluster.logged_warnings().lock();
        if logged.len() >= MAX_REMEMBERED {
            logged.clear();
        }
        let is_new = logged.insert(hasher.finish());
        drop(logged);
        if is_new {
            let warning = if call.writes_secret() {
                WITHHELD
            } else {
                &text
            };
            tracing::warn!(
                object = call.subject(),
                warning,
                "the API server sent a warning"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_escapes_and_dates_are_read_and_other_codes_and_malformed_headers_are_not() {
        let mut headers = HeaderMap::new();
        for header in [
            r#"299 - "unknown field \"a, b\\\"", 110 cache "stale",299 host:1 "größer""#,
            r#"299 - "dated" "Sat, 25 Aug 2012 23:34:45 GMT", 299 - "last""#,
            r#"299 - "never closed\"#,
            "299 - unquoted",
            "",
        ] {
            headers.append(WARNING, header.as_bytes().try_into().unwrap());
        }
        let expected = [r#"unknown field "a, b\""#, "größer", "dated", "last"];
        assert_eq!(texts(&headers), expected);
    }
}
