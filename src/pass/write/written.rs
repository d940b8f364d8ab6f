use std::{marker::PhantomData, sync::Arc};

use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Snapshot, Target, Version},
};

/// What a write did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The object is new.
    Created,
    /// The object is at another version than before. Without a lock, someone else may have put it there.
    Changed,
    /// The server had nothing to do.
    Unchanged,
    /// A layer did not send the write.
    Skipped,
    /// The object is gone: it was deleted, or lost its last finalizer. One that is left terminating has `Changed`.
    Deleted,
}

impl Outcome {
    /// Its name in lower case.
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

/// The result of a write. `K` is the caller's type; layers see none.
#[derive(Clone, Debug)]
pub struct Written<K = ()> {
    pub(super) outcome: Outcome,
    pub(super) target: Target,
    pub(super) version: Version,
    pub(super) snapshot: Option<Snapshot>,
    pub(super) own_versions: Vec<Version>,
    object: PhantomData<fn() -> K>,
}

impl Written {
    /// The answer of a layer that does not send a write, because `live` is already as wanted.
    pub fn skipped(live: Snapshot) -> Self {
        Self::present(Outcome::Skipped, live)
    }

    pub(super) fn present(outcome: Outcome, object: Snapshot) -> Self {
        let absent = Self::absent(outcome, object.target().clone(), object.version().clone());
        Self {
            snapshot: Some(object),
            ..absent
        }
    }

    pub(super) fn absent(outcome: Outcome, target: Target, version: Version) -> Self {
        Self {
            outcome,
            target,
            version,
            snapshot: None,
            own_versions: Vec::new(),
            object: PhantomData,
        }
    }

    pub(super) fn typed<K>(self) -> Written<K> {
        let Self {
            outcome,
            target,
            version,
            snapshot,
            own_versions,
            ..
        } = self;
        Written {
            outcome,
            target,
            version,
            snapshot,
            own_versions,
            object: PhantomData,
        }
    }
}

impl<K> Written<K> {
    /// What the write did.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The object that was written, with its uid and any name that the server gave it.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The object's version after the write. For one that is gone, the last that is known, which may be empty.
    pub fn version(&self) -> &Version {
        &self.version
    }

    /// The object after the write, unless it is gone.
    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    /// The versions that this write is proved to have made.
    ///
    /// A response's version proves nothing: a write that changes nothing returns the version of whoever wrote last.
    /// Proof is a 201, or a lock that held and a version that moved. There can be more than one, since an apply
    /// may first have to hand fields or an owner reference over.
    pub fn own_versions(&self) -> &[Version] {
        &self.own_versions
    }
}

impl<K: AnyObject> Written<K> {
    /// Decodes the object as it is after the write. Fails with [`ErrorKind::Gone`] if it is gone.
    pub fn object(&self) -> Result<Arc<K>, Error> {
        self.snapshot()
            .ok_or_else(|| Error::cannot(ErrorKind::Gone, "read", &self.target, "it is gone"))?
            .decode()
    }
}
