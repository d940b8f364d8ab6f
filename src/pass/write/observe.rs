//! Finds the latest known state of the object that a write goes to. The API server is asked only
//! for a body that its watch fetches on demand.

use std::mem;

use super::Write;
use crate::{
    cache::Query,
    error::{Error, Recourse},
    object::Snapshot,
    pass::Context,
};

/// What we believe the API server holds under the name that a write goes to.
#[derive(Clone, Debug)]
pub(super) enum Known {
    /// No synced cache covers the name, and the API server has not been asked.
    Nothing,
    /// No object has the name.
    Absent,
    /// This object has the name. Its uid may differ from the one that the write is meant for.
    At(Snapshot),
}

impl Known {
    pub(super) fn object(&self) -> Option<&Snapshot> {
        match self {
            Self::At(object) => Some(object),
            Self::Nothing | Self::Absent => None,
        }
    }
}

impl From<Option<Snapshot>> for Known {
    fn from(object: Option<Snapshot>) -> Self {
        object.map_or(Self::Absent, Self::At)
    }
}

/// Tells `write` which watches cover its object, and what is known about that object.
///
/// The object is read through the read service, so layers such as read-after-write have their say.
/// A response that this reconcile has already received wins over an older cached state.
pub(super) async fn observe(cx: &Context, write: &mut Write) -> Result<(), Error> {
    let parts = write.parts_mut();
    let kind = &parts.target.kind;
    let key = &parts.target.key;

    let mut synced = Vec::new();
    for watch in cx.watches(kind, key.namespace()) {
        match watch.until_up_to_date().await {
            Ok(()) => {
                synced.push(watch.clone());
                parts.watches.push(watch);
            }
            // A disconnected watch cannot say anything about the object. It still counts as
            // covering the write, because its next list may be older than the write.
            Err(error) if error.recourse() == Recourse::RetrySoon => parts.watches.push(watch),
            Err(_) => {}
        }
    }
    if !synced.is_empty() && !parts.body.is_create() {
        let query = Query::Name(key.name().into());
        let needs_body = !parts.body.is_delete();
        let found = cx.read_through(synced, kind, key.namespace(), &query, needs_body);
        parts.known = Known::from(found.await?.pop());
    }

    let log = cx.pass.write_log.lock();
    let cached = mem::replace(&mut parts.known, Known::Nothing);
    parts.known = log.latest(&parts.target, cached);
    let versions = [&mut parts.required_version, &mut parts.given_version];
    for version in versions.into_iter().flatten() {
        log.advance(&parts.target, version, parts.is_status);
    }
    Ok(())
}
