//! Shares the whole objects that reconciles have fetched for a watch that caches only metadata.
//!
//! The watch refers to each body weakly, so a body is freed when no primary uses it any more.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Watch, registry::insert_weak};
use crate::object::{Key, Snapshot};

/// The annotation in which `kubectl apply` keeps a second copy of the whole object.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The place for the body of one object. It is locked while the body is being fetched, so that the
/// reconciles of a fan-out share one request.
pub(crate) type BodyCell = tokio::sync::Mutex<Option<Body>>;

pub(super) type BodyCells = HashMap<Key, Weak<BodyCell>>;

/// A whole object, as the API server has sent it.
pub(crate) struct Body {
    pub(crate) object: Snapshot,
    /// The value of [`Watch::lists`] before the request. A later list may follow a restore of etcd or
    /// a change to a CRD's defaults, after which the same resourceVersion can have other contents.
    pub(crate) lists: u64,
}

impl Watch {
    /// Returns the place for the body at `key`, which is empty unless some primary is using it.
    pub(crate) fn body_cell(&self, key: &Key) -> Arc<BodyCell> {
        let mut cells = self.0.bodies.lock();
        if let Some(cell) = cells.get(key).and_then(Weak::upgrade) {
            return cell;
        }
        let cell = Arc::default();
        insert_weak(&mut cells, key.clone(), &cell);
        cell
    }
}

/// Returns the part of `object` that a watch with bodies on demand keeps for every object.
pub(super) fn without_body(object: &Snapshot) -> Snapshot {
    #[derive(Deserialize)]
    struct Head {
        metadata: Value,
    }

    let head = object.decode().ok().map(|Head { mut metadata }| {
        if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
            annotations.remove(LAST_APPLIED);
        }
        json!({"metadata": metadata}).to_string()
    });
    object.reduced(head)
}
