//! Traces, metrics, events, the inspector and dry runs.

mod collector;
mod dashboard;
mod dry_run;
mod events;
mod exporting;
mod foreign_spans;
mod inspector;
mod inspector_page;
mod metrics;
mod traces;

use crate::support::*;

/// In a Secret, and so never to be seen.
const MARKER: &str = "top-secret-marker-0123456";

fn secret(name: &str) -> Secret {
    Secret {
        metadata: named(name),
        string_data: Some([("key".into(), MARKER.into())].into()),
        ..Default::default()
    }
}

#[track_caller]
fn assert_discreet(text: &str) {
    let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &MARKER[..24]);
    let leak = text
        .lines()
        .find(|line| line.contains(MARKER) || line.contains(&encoded));
    assert_eq!(leak, None);
}
