//! The methods of `Context` that read objects.

use super::Context;
use crate::{
    cache::{Query, Watch},
    error::Error,
    object::{AnyObject, Kind, Snapshot},
    pass::read::{GetCall, ListCall, Read, newest},
};

impl Context {
    /// Reads one object from the cache, by default in the primary's namespace. Await it, after any options.
    ///
    /// An object that does not decode is an error, never `None`.
    pub fn get<K: AnyObject>(&self, name: impl Into<String>) -> GetCall<K> {
        GetCall::new(self, name.into())
    }

    /// Reads the cached objects of a kind, in order of key. Await it, after any options.
    ///
    /// An object that does not decode is named in the log and left out.
    pub fn list<K: AnyObject>(&self) -> ListCall<K> {
        ListCall::new(self)
    }

    /// Asks each of `watches` through the read service, and keeps the newest state of each object.
    pub(crate) async fn read_through(
        &self,
        watches: impl IntoIterator<Item = Option<Watch>>,
        kind: &Kind,
        namespace: Option<&str>,
        query: &Query,
    ) -> Result<Vec<Snapshot>, Error> {
        let mut objects = Vec::new();
        for watch in watches {
            let read = Read {
                kind: kind.clone(),
                namespace: namespace.map(Into::into),
                query: query.clone(),
                watch,
            };
            let found = self
                .reader
                .send(read)
                .await
                .map_err(|error| Error::unbox(error, format!("read {kind}")))?;
            if objects.is_empty() {
                objects = found.objects
            } else {
                objects.extend(found.objects)
            }
        }
        Ok(newest(objects))
    }
}
