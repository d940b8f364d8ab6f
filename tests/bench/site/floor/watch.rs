//! Splits a watch into its events, and resumes it when the server ends it.

use std::mem;

use anyhow::{Context, Result};
use memchr::memchr;
use serde_json::Value;

use crate::connection::{Connection, Received};

pub(crate) struct Watch {
    /// The path and the query, up to the value of `resourceVersion`.
    path: String,
    stream: Option<u32>,
    /// The JSON of the last whole event. It is parsed only if the watch must be resumed.
    last_event: Vec<u8>,
    partial_event: Vec<u8>,
}

impl Watch {
    pub(crate) fn new(collection: &str, selector: &str) -> Self {
        Self {
            path: format!("{collection}?watch=1&labelSelector={selector}&resourceVersion="),
            stream: None,
            last_event: Vec::new(),
            partial_event: Vec::new(),
        }
    }

    pub(crate) fn is_on(&self, stream: u32) -> bool {
        self.stream == Some(stream)
    }

    /// Queues the watch's request, unless it is open. A server that is short of CPU ends watches.
    pub(crate) fn keep_open(&mut self, connection: &mut Connection) -> Result<()> {
        if self.stream.is_some() {
            return Ok(());
        }
        let mut path = self.path.clone();
        if self.last_event.is_empty() {
            // The server begins with the objects in its cache, so no list is needed.
            path.push('0');
        } else {
            let event: Value = serde_json::from_slice(&self.last_event)?;
            let version = event["object"]["metadata"]["resourceVersion"].as_str();
            let version = version.with_context(|| format!("{path} ended with {event}"))?;
            path.push_str(version);
        }
        self.partial_event.clear();
        self.stream = Some(connection.send("GET", &path, "application/json", ""));
        Ok(())
    }

    /// Passes the JSON of each event that `received` completes to `handle`.
    pub(crate) fn read(
        &mut self,
        received: &Received,
        mut handle: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut rest = received.body;
        while let Some(end) = memchr(b'\n', rest) {
            self.partial_event.extend(&rest[..end]);
            rest = &rest[end + 1..];
            // A server whose cache is still starting answers with a Status, and ends the stream.
            if self.partial_event.starts_with(br#"{"type":"#) {
                mem::swap(&mut self.last_event, &mut self.partial_event);
                handle(&self.last_event)?;
            }
            self.partial_event.clear();
        }
        self.partial_event.extend(rest);
        if received.is_last {
            self.stream = None;
        }
        Ok(())
    }
}
