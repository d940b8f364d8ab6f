//! The result of a write.

use std::{fmt, marker::PhantomData, sync::Arc};

use serde_json::Value;

use super::{Receipt, subresource::SubresourceResponse};
use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Snapshot, Target, Version},
};

/// What a write did to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The write created the object.
    Created,
    /// The object has a different resourceVersion than before the write. If the write had no
    /// resourceVersion precondition, another writer may have caused that change.
    Changed,
    /// The API server had nothing to change.
    Unchanged,
    /// A layer did not send the write, because the object was already as wanted.
    Skipped,
    /// The object no longer exists, because the write deleted it or removed its last finalizer. A
    /// delete that only sets the object's deletionTimestamp has the outcome `Changed`.
    Deleted,
}

impl Outcome {
    /// Returns the name of the variant in lower case, as spans and the inspector show it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Changed => "changed",
            Self::Unchanged => "unchanged",
            Self::Skipped => "skipped",
            Self::Deleted => "deleted",
        }
    }
}

/// The result of a successful write.
///
/// `K` is the Rust type of the object that the caller wrote. Layers handle writes of every kind, so
/// they see a `Written<()>`.
#[derive(Clone, Debug)]
pub struct Written<K = ()> {
    pub(super) receipt: Receipt,
    pub(super) snapshot: Option<Snapshot>,
    pub(super) response: Option<SubresourceResponse>,
    pub(super) warnings: Warnings,
    object: PhantomData<fn() -> K>,
}

/// The API server's warnings. Their `Debug` form is their number, because they may quote a Secret.
#[derive(Clone, Default)]
pub(super) struct Warnings(pub(super) Box<[String]>);

impl fmt::Debug for Warnings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.len().fmt(f)
    }
}

impl Written {
    /// Builds the result that a layer returns in place of sending a write, when the object `live`
    /// is already as the write would leave it.
    pub fn skipped(live: Snapshot) -> Self {
        Self::present(Outcome::Skipped, live)
    }

    /// Builds the result of a write after which `object` exists.
    pub(super) fn present(outcome: Outcome, object: Snapshot) -> Self {
        let mut written = Self::absent(outcome, object.target().clone(), object.version().clone());
        written.snapshot = Some(object);
        written
    }

    /// Builds the result of a write after which `target` does not exist.
    pub(super) fn absent(outcome: Outcome, target: Target, version: Version) -> Self {
        Self {
            receipt: Receipt {
                target,
                outcome,
                version,
                own_versions: Vec::new(),
            },
            snapshot: None,
            response: None,
            warnings: Warnings::default(),
            object: PhantomData,
        }
    }

    pub(super) fn typed<K>(self) -> Written<K> {
        Written {
            receipt: self.receipt,
            snapshot: self.snapshot,
            response: self.response,
            warnings: self.warnings,
            object: PhantomData,
        }
    }
}

impl<K> Written<K> {
    /// Returns what the write did to its object.
    pub fn outcome(&self) -> Outcome {
        self.receipt.outcome
    }

    /// Identifies the object that was written, with its uid and any name that the API server
    /// generated for it.
    pub fn target(&self) -> &Target {
        &self.receipt.target
    }

    /// Returns the object's resourceVersion after the write.
    ///
    /// For an object that no longer exists, this is the last known resourceVersion, and is empty if
    /// none is known.
    pub fn version(&self) -> &Version {
        &self.receipt.version
    }

    /// Returns the object as it is after the write, or `None` if it no longer exists.
    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    /// Returns the resourceVersions that this write is proved to have produced.
    ///
    /// The resourceVersion in a response proves nothing by itself, because a write that changes
    /// nothing returns that of whoever wrote last. Proof is a 201 Created, or a resourceVersion
    /// that moved while the write's precondition held. There can be several, because an apply may
    /// first have to patch the object's `managedFields` or `ownerReferences`.
    pub fn own_versions(&self) -> &[Version] {
        &self.receipt.own_versions
    }

    /// Returns the body of the response to a write to a subresource, such as a `Scale` or a
    /// `TokenRequest`. Other writes have none, because their response is the object itself.
    ///
    /// ```
    /// use lapstrake::{k8s_openapi::api::core::v1::ServiceAccount, prelude::*, serde_json::json};
    ///
    /// async fn token_for(account: &ServiceAccount, cx: &Context) -> Result<String> {
    ///     let request = json!({"spec": {"expirationSeconds": 600}});
    ///     let written = cx.create_subresource(account, "token", request).await?;
    ///     let token = written
    ///         .response()
    ///         .and_then(|response| response["status"]["token"].as_str());
    ///     Ok(token.ok_or("the response has no token")?.to_owned())
    /// }
    /// ```
    pub fn response(&self) -> Option<&Value> {
        self.response.as_ref().map(|response| &*response.0)
    }

    /// Returns the warnings that the API server sent with its responses to this write, such as about
    /// a deprecated API, an unknown field or an admission policy. A skipped write has none.
    ///
    /// lapstrake logs each distinct warning once. It withholds the text of a warning about a Secret,
    /// which may quote the Secret's values, but returns that text here.
    pub fn warnings(&self) -> &[String] {
        &self.warnings.0
    }

    /// Returns the receipt with which a layer can recognise the watch event of this write.
    pub fn receipt(&self) -> &Receipt {
        &self.receipt
    }
}

impl<K: AnyObject> Written<K> {
    /// Decodes the object as it is after the write.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Gone`] if the object no longer exists, and with
    /// [`ErrorKind::Decode`] if it does not fit `K`.
    pub fn object(&self) -> Result<Arc<K>, Error> {
        match self.snapshot() {
            Some(snapshot) => snapshot.decode(),
            None => Err(Error::cannot(
                ErrorKind::Gone,
                "read",
                self.target(),
                "it is gone",
            )),
        }
    }
}
