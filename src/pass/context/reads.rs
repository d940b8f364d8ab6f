//! The methods of `Context` that read objects.

use super::Context;
use crate::{
    cache::{Query, Watch},
    error::Error,
    object::{AnyObject, Kind, LabelSelector, Snapshot},
    pass::read::{Demand, GetCall, ListCall, Origin, read_caches},
};

impl Context {
    /// Reads the object called `name` from the cache. The namespace defaults to the primary's.
    ///
    /// Set any options on the returned [`GetCall`], and then await it. If the cache is not synced
    /// yet, the read waits for it.
    ///
    /// `None` means that the object does not exist. If the object is not cached and a selector or a
    /// shard could be the reason, the API server is asked, unless you add
    /// [`cached_only`](GetCall::cached_only). A workflow, for example, caches only the objects that
    /// it manages. A change to an object that is not cached triggers no reconcile.
    ///
    /// # Errors
    ///
    /// The awaited call fails with one of these kinds of error:
    ///
    /// - [`Usage`](crate::ErrorKind::Usage) if no watch covers the object, or if its kind or its
    ///   namespace is not known.
    /// - [`Decode`](crate::ErrorKind::Decode) if the object exists but cannot be decoded as a `K`.
    ///   Such an object is never reported as `None`.
    /// - The error of the watch if its cache is not synced and it is failing, or the error of the
    ///   request for a read from the API server. Examples are
    ///   [`Forbidden`](crate::ErrorKind::Forbidden) and
    ///   [`Unreachable`](crate::ErrorKind::Unreachable).
    /// - [`Layer`](crate::ErrorKind::Layer) if a layer fails the read with an error of its own.
    pub fn get<K: AnyObject>(&self, name: impl Into<String>) -> GetCall<K> {
        GetCall::new(Origin::Pass(self.clone()), name.into())
    }

    /// Lists the cached objects of kind `K` in every watched namespace, sorted by namespace and
    /// name.
    ///
    /// Set any options on the returned [`ListCall`], and then await it. If a cache is not synced
    /// yet, the read waits for it. An object that cannot be decoded as a `K` is logged and left
    /// out, unless the list is of the primary's owned or related objects.
    ///
    /// The list has only the objects that the controller's sources select. The controller warns
    /// once if that is because of a filter which you did not put on a source yourself: a workflow's
    /// `managed-by` label, or the operator's selector or shard. Add
    /// [`cached_only`](ListCall::cached_only) to accept the filter, or
    /// [`from_server`](ListCall::from_server) to list every object. A list by
    /// [`labels`](ListCall::labels) asks the API server by itself if the cache could lack a match.
    ///
    /// # Errors
    ///
    /// The awaited call fails with one of these kinds of error:
    ///
    /// - [`Usage`](crate::ErrorKind::Usage) if no watch covers the kind, if the kind is not known,
    ///   or if no index or source has the name that an option gives.
    /// - [`Config`](crate::ErrorKind::Config) in place of that warning, if the controller is
    ///   [strict](crate::Controller::strict). The controller then stops.
    /// - [`Config`](crate::ErrorKind::Config) if a [label selector](ListCall::labels) is malformed.
    /// - [`Decode`](crate::ErrorKind::Decode) if an owned or related object cannot be decoded.
    /// - The error of the watch if its cache is not synced and it is failing, or the error of the
    ///   request for a read from the API server. Examples are
    ///   [`Forbidden`](crate::ErrorKind::Forbidden) and
    ///   [`Unreachable`](crate::ErrorKind::Unreachable).
    /// - [`Layer`](crate::ErrorKind::Layer) if a layer fails the read with an error of its own.
    pub fn list<K: AnyObject>(&self) -> ListCall<K> {
        ListCall::new(Origin::Pass(self.clone()))
    }

    /// Sends `query` through the read service once for each of `watches`. Returns the newest state
    /// of each object in the answers, sorted by key. Bodies on demand are fetched if `needs_bodies`.
    pub(crate) async fn read_through(
        &self,
        watches: Vec<Watch>,
        kind: &Kind,
        namespace: Option<&str>,
        query: &Query,
        needs_bodies: bool,
    ) -> Result<Vec<Snapshot>, Error> {
        let labels = LabelSelector::default();
        let demand = needs_bodies.then_some(Demand {
            pass: Some(&self.pass),
            labels: &labels,
        });
        read_caches(&self.reader, watches, kind, namespace, query, demand).await
    }
}
