//! The request that a validator or a mutator is given.

use std::{fmt, sync::Arc};

use k8s_openapi::api::authentication::v1::UserInfo;

use crate::object::{Kind, Object};

/// What a request does to its object. A patch and a server-side apply are a create or an update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// The object is being created.
    Create,
    /// The object is being changed, or written again with no change.
    Update,
    /// The object is being deleted.
    Delete,
}

impl Operation {
    pub(super) const ALL: [Self; 3] = [Self::Create, Self::Update, Self::Delete];

    /// Returns the operation's name in lower case.
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

/// A write that the API server is about to store, as a [`Validator`](super::Validator) or a
/// [`Mutator`](super::Mutator) sees it. It is cheap to clone.
///
/// The constructors are for unit tests of your function. Its `Debug` form never shows the objects.
#[doc(alias("AdmissionReview", "AdmissionRequest"))]
pub struct Review<K> {
    pub(super) operation: Operation,
    pub(super) object: Arc<K>,
    pub(super) old: Option<Arc<K>>,
    pub(super) user: Arc<UserInfo>,
    pub(super) is_status: bool,
    pub(super) is_dry_run: bool,
}

impl<K: Object> Review<K> {
    /// Returns the review of creating `object`, by a user with no name.
    pub fn of_create(object: K) -> Self {
        Self {
            operation: Operation::Create,
            object: Arc::new(object),
            old: None,
            user: Arc::default(),
            is_status: false,
            is_dry_run: false,
        }
    }

    /// Returns the review of changing `old` into `new`, by a user with no name.
    pub fn of_update(old: K, new: K) -> Self {
        Self {
            operation: Operation::Update,
            old: Some(Arc::new(old)),
            ..Self::of_create(new)
        }
    }

    /// Returns the review of deleting `object`, by a user with no name.
    pub fn of_delete(object: K) -> Self {
        Self {
            operation: Operation::Delete,
            ..Self::of_create(object)
        }
    }

    /// Returns this review as if `user` had made the request.
    #[must_use]
    pub fn by(self, user: UserInfo) -> Self {
        let user = Arc::new(user);
        Self { user, ..self }
    }

    /// Returns what the request does.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Returns the object as it would be stored or, for a delete, as it is stored.
    ///
    /// In a create, a mutator sees no uid, and with `generateName` no name. A validator sees both.
    pub fn object(&self) -> &K {
        &self.object
    }

    /// Returns the stored object that an update would replace.
    ///
    /// This is `None` for a create and a delete. It is also `None` if the stored object does not fit
    /// `K`, so that such an object can still be corrected.
    #[doc(alias = "oldObject")]
    pub fn old(&self) -> Option<&K> {
        self.old.as_deref()
    }

    /// Returns who has made the request.
    pub fn user(&self) -> &UserInfo {
        &self.user
    }

    /// Returns `true` if the request goes to the `status` subresource, which a webhook sees only
    /// with [`on_status`](super::Admission::on_status).
    pub fn is_status(&self) -> bool {
        self.is_status
    }

    /// Returns `true` if the API server will store nothing. The webhook must then have no side effect.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }
}

impl<K> Clone for Review<K> {
    fn clone(&self) -> Self {
        Self {
            object: self.object.clone(),
            old: self.old.clone(),
            user: self.user.clone(),
            ..*self
        }
    }
}

impl<K: Object> fmt::Debug for Review<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Review")
            .field("operation", &self.operation)
            .field("kind", &Kind::of::<K>())
            .field("name", &self.object.meta().name)
            .finish_non_exhaustive()
    }
}
