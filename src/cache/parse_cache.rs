//! A write's response and its event carry the same bytes. Whichever comes first is kept for the other, which then
//! needs no parsing and shares its memory.

use std::collections::VecDeque;

use super::Watch;
use crate::object::Snapshot;

/// What does not fit is parsed twice.
const MAX_KEPT: usize = 64;
const MAX_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(super) struct ParseCache {
    writes_in_flight: usize,
    firsts: VecDeque<First>,
}

struct First {
    text: String,
    object: Snapshot,
    is_event: bool,
}

impl ParseCache {
    pub(super) fn take(&mut self, text: &str) -> Option<Snapshot> {
        let place = self.firsts.iter().position(|first| first.text == text)?;
        self.firsts.remove(place).map(|first| first.object)
    }

    /// Takes note of an event that had no twin.
    pub(super) fn note_event(&mut self, text: &str, object: &Snapshot) {
        // The event of a response that is no newer than this one will not come.
        self.firsts
            .retain(|first| first.is_event || first.object.version() > object.version());
        if self.writes_in_flight > 0 && text.len() <= MAX_BYTES {
            self.keep(First {
                text: text.into(),
                object: object.clone(),
                is_event: true,
            });
        }
    }

    fn keep(&mut self, first: First) {
        if self.firsts.len() == MAX_KEPT {
            self.firsts.pop_front();
        }
        self.firsts.push_back(first);
    }
}

/// A write that is in flight to an object of a watch's kind.
pub(crate) struct Expected<'a>(&'a Watch);

impl Watch {
    /// `None` if the watch's events are not whole objects.
    pub(crate) fn expect_response(&self) -> Option<Expected<'_>> {
        (!self.scope().metadata_only).then(|| {
            self.0.parse_cache.lock().writes_in_flight += 1;
            Expected(self)
        })
    }
}

impl Expected<'_> {
    pub(crate) fn parse(self, mut text: String) -> serde_json::Result<Snapshot> {
        text.truncate(text.trim_end().len());
        if let Some(object) = self.0.0.parse_cache.lock().take(&text) {
            return Ok(object);
        }
        let object = Snapshot::parse(&self.0.scope().kind, &text)?;
        if text.len() <= MAX_BYTES && *object.version() > self.0.position() {
            self.0.0.parse_cache.lock().keep(First {
                text,
                object: object.clone(),
                is_event: false,
            });
        }
        Ok(object)
    }
}

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        let mut parse_cache = self.0.0.parse_cache.lock();
        parse_cache.writes_in_flight -= 1;
        if parse_cache.writes_in_flight == 0 {
            parse_cache.firsts.retain(|first| !first.is_event);
        }
    }
}
