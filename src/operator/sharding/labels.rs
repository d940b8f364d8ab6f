//! Corrects slot labels that hide an object from one of its primaries.
//!
//! Only the replica that serves the slot in the label is sent such an object. It sets the label to
//! the value that reaches every replica, which is right whoever the object belongs to by then.

use std::{convert::Infallible, time::Duration};

use http::Method;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    api::Call,
    cache::{ANY_SLOT, Registry, SLOT_LABEL},
    error::{Error, ErrorKind},
    object::{Cluster, Snapshot},
    pass::LeaderPermit,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Corrects the labels that the watches find to be wrong, for ever.
pub(super) async fn keep_correct(registry: &Registry, permit: &LeaderPermit) -> Infallible {
    loop {
        let mut failure = None;
        for watch in registry.watches() {
            for object in watch.mislabelled() {
                if let Err(error) = share(registry.cluster(), &object, permit).await {
                    failure = Some(error);
                }
            }
        }
        let Some(error) = failure else {
            sleep(CHECK_INTERVAL).await;
            continue;
        };
        tracing::warn!(
            %error,
            "the label {SLOT_LABEL} hides an object from one of its primaries; set it to {ANY_SLOT}"
        );
        sleep(PAUSE_AFTER_FAILURE).await;
    }
}

async fn share(cluster: &Cluster, object: &Snapshot, permit: &LeaderPermit) -> Result<(), Error> {
    let target = object.target();
    let patch = json!({"metadata": {"uid": object.uid(), "labels": {SLOT_LABEL: ANY_SLOT}}});
    let body = patch.to_string().into_bytes();
    let check = || {
        if permit.is_valid() {
            return Ok(());
        }
        let cause = "this replica's hold on the Lease has run out";
        Err(Error::cannot(ErrorKind::NotLeader, "patch", target, cause))
    };
    let mut call = Call::object("patch", target.kind(), target.key())
        .sending(Method::PATCH, "application/merge-patch+json", body)
        .checked_by(&check);
    match cluster.send(&mut call).await {
        Err(error) if !matches!(error.code(), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}
