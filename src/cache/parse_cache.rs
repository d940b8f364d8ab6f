//! Avoids parsing an object twice when we write it.
//!
//! The response to a write and the watch event for that write carry the same bytes. Whichever
//! arrives first is parsed and kept here. The second then needs no parsing, and shares the memory
//! of the first. A miss costs only time.

use std::collections::VecDeque;

use super::Watch;
use crate::object::Snapshot;

/// How many parsed objects are kept. The oldest is dropped to make room, and is then parsed twice.
const MAX_KEPT: usize = 64;
/// Objects whose JSON is longer than this are not kept, and so are parsed twice.
const MAX_BYTES: usize = 32 << 10;

/// The objects of one watch that have arrived as a response or as an event, but not yet as both.
#[derive(Default)]
pub(super) struct ParseCache {
    /// Events are kept only while this is above zero, since no response can match them otherwise.
    writes_in_flight: usize,
    kept: VecDeque<Parsed>,
}

/// An object's JSON, and the result of parsing it.
struct Parsed {
    text: String,
    object: Snapshot,
    /// Whether the text came in a watch event, as opposed to the response to a write.
    is_event: bool,
}

impl ParseCache {
    /// Removes and returns the object that was parsed from exactly this `text`, if it is kept.
    pub(super) fn take(&mut self, text: &str) -> Option<Snapshot> {
        let place = self.kept.iter().position(|parsed| parsed.text == text)?;
        self.kept.remove(place).map(|parsed| parsed.object)
    }

    /// Records a watch event that matched no kept response, in case its response is still to come.
    pub(super) fn note_event(&mut self, text: &str, object: &Snapshot) {
        // Events arrive in order of resourceVersion. A kept response that is no newer than this
        // event will therefore never be matched.
        self.kept
            .retain(|parsed| parsed.is_event || parsed.object.version() > object.version());
        if self.writes_in_flight > 0 && text.len() <= MAX_BYTES {
            self.keep(Parsed {
                text: text.into(),
                object: object.clone(),
                is_event: true,
            });
        }
    }

    fn keep(&mut self, parsed: Parsed) {
        if self.kept.len() == MAX_KEPT {
            self.kept.pop_front();
        }
        self.kept.push_back(parsed);
    }
}

/// A guard for a write that is in flight to an object of a watch's kind. While the guard lives, the
/// watch keeps the objects that it parses from events, since one of them may match the response.
pub(crate) struct ExpectedResponse<'a> {
    watch: &'a Watch,
}

impl Watch {
    /// Announces a write that is about to be sent, and returns a guard that parses its response.
    ///
    /// Returns `None` if the watch receives only metadata, since its events then match no response.
    pub(crate) fn expect_response(&self) -> Option<ExpectedResponse<'_>> {
        if self.scope().metadata_only {
            return None;
        }
        self.0.parse_cache.lock().writes_in_flight += 1;
        Some(ExpectedResponse { watch: self })
    }
}

impl ExpectedResponse<'_> {
    /// Parses the body of the response, or reuses the object from the event if that came first.
    pub(crate) fn parse(self, mut text: String) -> serde_json::Result<Snapshot> {
        let parse_cache = &self.watch.0.parse_cache;
        // A response ends with a newline, but the object inside an event does not.
        text.truncate(text.trim_end().len());
        if let Some(object) = parse_cache.lock().take(&text) {
            return Ok(object);
        }
        let object = Snapshot::parse(&self.watch.scope().kind, &text)?;
        if text.len() <= MAX_BYTES && *object.version() > self.watch.position() {
            parse_cache.lock().keep(Parsed {
                text,
                object: object.clone(),
                is_event: false,
            });
        }
        Ok(object)
    }
}

impl Drop for ExpectedResponse<'_> {
    fn drop(&mut self) {
        let mut parse_cache = self.watch.0.parse_cache.lock();
        parse_cache.writes_in_flight -= 1;
        if parse_cache.writes_in_flight == 0 {
            parse_cache.kept.retain(|parsed| !parsed.is_event);
        }
    }
}
