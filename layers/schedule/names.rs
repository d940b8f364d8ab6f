//! Makes the names of records and runs. They are stored in clusters, so they must never change.

use lapstrake::{Context, Target};
use sha2::{Digest, Sha256};

use super::{time::timestamp, timetable::Second};

/// Returns the name of the primary's record.
///
/// The name depends on the primary's uid. A copy of the primary therefore never finds the record of
/// the original, even if that record was copied along with it.
pub(super) fn record(cx: &Context) -> String {
    let primary = cx.primary();
    let hash = hash(&[cx.field_manager(), primary.uid().unwrap_or_default()]);
    let prefix = label(primary.key().name(), 37);
    format!("{prefix}-schedule-{hash:016x}")
}

pub(super) fn run_id(primary: &Target, task: &str, time: Second) -> String {
    let (kind, key) = (primary.kind(), primary.key());
    let hash = hash(&[kind.group(), kind.name(), &key.to_string(), task]) >> 32;
    let task = label(task, 12);
    let name = label(key.name(), 26 - task.len());
    let time = timestamp(time).strftime("%Y%m%d-%H%M%S");
    format!("{name}-{task}-{hash:08x}-{time}")
}

fn hash(parts: &[&str]) -> u64 {
    let digest = Sha256::digest(serde_json::json!(parts).to_string());
    let bytes = digest.iter().take(8);
    bytes.fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}

/// Turns the start of `text` into a DNS label of at most `length` characters.
fn label(text: &str, length: usize) -> String {
    let characters = text.chars().take(length).map(|character| {
        if character.is_ascii_alphanumeric() {
            character.to_ascii_lowercase()
        } else {
            '-'
        }
    });
    match characters.collect::<String>().trim_matches('-') {
        "" => "x".into(),
        label => label.into(),
    }
}
