//! Tracks the writes whose outcome is unknown, and finds out from the API server what they did.

use std::time::Duration;

use kube::api::DynamicObject;
use lapstrake::{BoxError, Context, Error, ErrorKind, Target};
use parking_lot::Mutex;

/// The writes of one primary's reconciles that have been sent, but that have not had a response
/// which shows whether they were stored.
#[derive(Default)]
pub(super) struct Unanswered {
    /// The object of each write. An object is listed once for each unanswered write to it.
    targets: Mutex<Vec<Target>>,
}

impl Unanswered {
    pub(super) fn is_empty(&self) -> bool {
        self.targets.lock().is_empty()
    }

    pub(super) fn add(&self, target: Target) {
        self.targets.lock().push(target);
    }

    /// Marks one write to `target` as answered. Other writes to the same object stay unanswered.
    pub(super) fn remove_one(&self, target: &Target) {
        let mut targets = self.targets.lock();
        if let Some(index) = targets.iter().rposition(|other| other == target) {
            targets.swap_remove(index);
        }
        // Every primary has such a list and it is nearly always empty, so its memory is freed.
        if targets.is_empty() {
            targets.shrink_to_fit();
        }
    }

    /// Marks every write to `target` as answered.
    fn remove_all(&self, target: &Target) {
        self.targets.lock().retain(|other| other != target);
    }

    fn last(&self) -> Option<Target> {
        self.targets.lock().last().cloned()
    }
}

/// Returns `true` if a write that failed with `error` may nevertheless have been stored.
///
/// Only a refusal proves that the write was not stored. A 5xx response proves nothing, because it
/// may come from a proxy, or from the API server after it has stored the write. An error of a type
/// that is not lapstrake's, such as the error of a timeout layer, proves nothing either.
pub(super) fn may_have_been_stored(error: &BoxError) -> bool {
    let Some(error) = error.downcast_ref::<Error>() else {
        return true;
    };
    error.kind() == ErrorKind::Unreachable
        || error.status().is_some_and(|status| status.code >= 500)
}

/// Reads from the API server every object that the primary's unanswered writes may have changed.
/// The read-after-write layer records reads from the server, so later reads show what was found.
///
/// If a read fails in a way that waiting could fix, this schedules a retry of the reconcile and
/// returns the error. The remaining writes then stay unanswered.
pub(super) async fn catch_up(cx: &Context) -> Result<(), Error> {
    let unanswered = cx.object_state::<Unanswered>();
    while let Some(target) = unanswered.last() {
        match read_from_server(cx, &target).await {
            Ok(()) => {}
            Err(error) if matches!(error.kind(), ErrorKind::UnknownKind | ErrorKind::Forbidden) => {
                // This read may never succeed. Waiting for it would block every later reconcile of
                // the primary, including the reconcile that lets the primary be deleted.
                tracing::warn!(%error, "going on without knowing whether a write landed");
            }
            Err(error) => {
                // The retry layer is usually below the read-after-write layer and will not see this
                // error, so the retry is scheduled here. The delay doubles from 250 ms to 16 s.
                let doublings = cx.attempt().min(6);
                cx.retry_after(Some(Duration::from_millis(250 << doublings)));
                return Err(error);
            }
        }
        unanswered.remove_all(&target);
    }
    Ok(())
}

/// Reads `target` from the API server, with a get if possible and otherwise with a list.
async fn read_from_server(cx: &Context, target: &Target) -> Result<(), Error> {
    // A create that uses `generateName` has no name until it is answered.
    let result = if target.key().name().is_empty() {
        list_from_server(cx, target).await
    } else {
        get_from_server(cx, target).await
    };
    match result {
        // The operator may lack the RBAC permission to get this kind. It watches the kind, though,
        // and so it has the permission to list it.
        Err(error) if error.kind() == ErrorKind::Forbidden => list_from_server(cx, target).await,
        result => result,
    }
}

async fn get_from_server(cx: &Context, target: &Target) -> Result<(), Error> {
    cx.get::<DynamicObject>(target.key().name())
        .of_kind(target.kind())
        .in_namespace(target.key().namespace().unwrap_or_default())
        .from_server()
        .snapshot()
        .await?;
    Ok(())
}

/// Lists the objects that have the same kind and namespace as `target`.
async fn list_from_server(cx: &Context, target: &Target) -> Result<(), Error> {
    cx.list::<DynamicObject>()
        .of_kind(target.kind())
        .in_namespace(target.key().namespace().unwrap_or_default())
        .from_server()
        .snapshots()
        .await?;
    Ok(())
}
