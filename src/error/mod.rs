//! Describes and classifies failures.

use std::{any::Any, error::Error as StdError, fmt, iter, time::Duration};

use kube::core::{Status, response::StatusDetails};
use tower::BoxError;

/// Part of the API server's message when the body of a server-side apply does not fit the schema.
/// The server reports that mistake as a 5xx error, although a retry cannot succeed.
const SCHEMA_MISMATCH: &str = "failed to create typed patch object";

/// The result type of handlers and layers. The `?` operator converts any error into the default
/// error type, [`BoxError`].
pub type Result<T, E = BoxError> = std::result::Result<T, E>;

/// An error that lapstrake raised.
///
/// Its message names the operation, the object, the cause and, if one is known, the fix. Use
/// [`kind`](Self::kind) to tell errors apart in code.
///
/// ```
/// use lapstrake::{Context, ErrorKind, k8s_openapi::api::core::v1::Secret};
///
/// async fn create_once(cx: &Context, secret: Secret) -> lapstrake::Result<()> {
///     match cx.create(secret).await {
///         Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
///         _ => Ok(()),
///     }
/// }
/// ```
pub struct Error(Box<Inner>);

/// The contents of an [`Error`], which are boxed to keep every `Result` small.
struct Inner {
    kind: ErrorKind,
    message: String,
    /// The API server's response, if the server refused a request.
    status: Option<Status>,
    /// The layer's own error, in an error of kind [`ErrorKind::Layer`].
    source: Option<BoxError>,
    /// The uid of the object whose immutable field an apply would have changed.
    immutable_in: Option<Box<str>>,
}

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, a kubeconfig or the order of the layers is invalid.
    Config,
    /// The call cannot work as it was made. For example, it writes an object that has no name, or
    /// reads a kind that is not watched.
    Usage,
    /// An object cannot be deserialized into its Rust type, or a watch event is malformed.
    Decode,
    /// The object has been deleted, or never existed. If the call was meant for one uid, an object
    /// with the same name and another uid does not count as that object.
    #[doc(alias = "NotFound")]
    Gone,
    /// A create failed because an object with the same name exists.
    AlreadyExists,
    /// The caller's resourceVersion precondition failed, or a server-side apply without `force`
    /// would have changed a field that another field manager owns.
    Conflict,
    /// The object is not owned by the primary, or Kubernetes does not allow the primary to own it.
    Ownership,
    /// The kind has no `status` subresource.
    NoStatus,
    /// The object is larger than the API server accepts.
    TooLarge,
    /// The API server does not serve the kind, for example because its CRD is not installed.
    UnknownKind,
    /// The API server answered 401 Unauthorized or 403 Forbidden. Usually the credentials are
    /// invalid, or they lack an RBAC permission.
    #[doc(alias = "Unauthorized")]
    Forbidden,
    /// The API server answered with an error that no other variant covers. [`Error::status`]
    /// returns the response.
    Api,
    /// No complete response came from the API server. If the request was a write, the server may
    /// still have performed it.
    Unreachable,
    /// A [`Context`](crate::Context) was used after its reconcile had ended.
    PassEnded,
    /// This replica's Lease has expired, so another replica may be the leader.
    NotLeader,
    /// The fetch function of a [`Poller`](crate::Poller) failed.
    Poll,
    /// A handler or a layer panicked.
    Panic,
    /// A layer failed with an error of its own type, which is this error's `source()`.
    Layer,
    /// An operation of the test kit failed, or a condition that the test kit waited for was never
    /// met.
    Testkit,
}

/// What has to happen before a failed operation can succeed, as returned by [`Error::recourse`].
///
/// The variants are ordered from the most likely to clear up by itself to the least likely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Recourse {
    /// Trying again may succeed. No response came, the API server was busy or failed, or the call
    /// lost a race with another writer.
    RetrySoon,
    /// Something in the cluster must change first, such as credentials, RBAC permissions, a quota,
    /// a CRD, a namespace or someone else's object.
    AwaitChange,
    /// A person must step in. The request is malformed, invalid or too large, so repeating it would
    /// fail in the same way.
    Report,
}

impl Error {
    /// Returns the first lapstrake error among `error` and its chain of `source()`s.
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        iter::successors(Some(error), |&error| error.source())
            .find_map(|error| error.downcast_ref())
    }

    /// Creates an error whose message is "cannot `operation` `object`: `cause`".
    ///
    /// Layers can use this to report their own failures in the same form as lapstrake's.
    pub fn cannot(
        kind: ErrorKind,
        operation: &str,
        object: impl fmt::Display,
        cause: impl fmt::Display,
    ) -> Self {
        Self::new(kind, format!("cannot {operation} {object}: {cause}"))
    }

    /// Creates an [`ErrorKind::Panic`] error from the payload of a caught panic. The error quotes
    /// the panic's message, if the payload is a string.
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let message = payload
            .downcast_ref::<&str>()
            .copied()
            .or_else(|| payload.downcast_ref().map(String::as_str));
        Self::new(
            ErrorKind::Panic,
            format!("panicked: {}", message.unwrap_or("no message")),
        )
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            kind,
            message: message.into(),
            status: None,
            source: None,
            immutable_in: None,
        }))
    }

    /// Appends advice on how to fix the error to its message, after a semicolon.
    #[must_use]
    pub fn remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {remedy}", self.0.message.trim_end_matches('.'));
        self
    }

    /// Puts `summary` before the message, which may end in pages of the API server's words.
    pub(crate) fn led_by(mut self, summary: impl fmt::Display) -> Self {
        self.0.message = format!("{summary}; {}", self.0.message);
        self
    }

    /// Marks this error as the refusal to change an immutable field of the object with `uid`.
    pub(crate) fn with_immutable_field_in(mut self, uid: Option<&str>) -> Self {
        self.0.immutable_in = uid.map(Into::into);
        self
    }

    pub(crate) fn immutable_in(&self) -> Option<&str> {
        self.0.immutable_in.as_deref()
    }

    /// Returns `true` if an apply was refused because the existing object cannot be changed in that
    /// way, and not because the applied object is invalid by itself.
    pub fn is_about_immutable_field(&self) -> bool {
        self.immutable_in().is_some()
    }

    pub(crate) fn with_status(mut self, status: Status) -> Self {
        self.0.status = Some(status);
        self
    }

    /// Recovers an `Error` from the `BoxError` that a tower service returned.
    ///
    /// A layer may have failed with an error of another type. That error becomes the source of an
    /// [`ErrorKind::Layer`] error whose message is "cannot `doing`".
    pub(crate) fn unbox(error: BoxError, doing: impl fmt::Display) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => *ours,
            Err(foreign) => {
                let mut error = Self::new(ErrorKind::Layer, format!("cannot {doing}"));
                error.0.source = Some(foreign);
                error
            }
        }
    }

    /// Returns a copy of this error. A source cannot be cloned, so the copy has the source's text
    /// in its message instead.
    pub(crate) fn duplicate(&self) -> Self {
        Self(Box::new(Inner {
            kind: self.0.kind,
            message: error_chain(self),
            status: self.0.status.clone(),
            source: None,
            immutable_in: self.0.immutable_in.clone(),
        }))
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the `Status` that the API server sent, if this error is the server's refusal of a
    /// request.
    pub fn status(&self) -> Option<&Status> {
        self.0.status.as_ref()
    }

    /// Returns what has to happen before the failed operation can succeed.
    pub fn recourse(&self) -> Recourse {
        use ErrorKind::*;
        match (self.kind(), self.code()) {
            (Config | Usage | NoStatus | TooLarge, _) => Recourse::Report,
            (Forbidden | UnknownKind | Ownership | Decode, _) => Recourse::AwaitChange,
            (Conflict, _) if self.is_field_manager_conflict() => Recourse::AwaitChange,
            (Api, Some(408 | 410 | 425 | 429)) => Recourse::RetrySoon,
            // The namespace is missing (404), or the CRD is being deleted (405).
            (Api, Some(404 | 405)) => Recourse::AwaitChange,
            (Api, Some(..500)) => Recourse::Report,
            (Api, _) if self.0.message.contains(SCHEMA_MISMATCH) => Recourse::Report,
            _ => Recourse::RetrySoon,
        }
    }

    /// Returns `true` if the server refused an apply because of another manager's field.
    fn is_field_manager_conflict(&self) -> bool {
        self.details().is_some_and(|details| {
            let mut causes = details.causes.iter();
            causes.any(|cause| cause.reason == "FieldManagerConflict")
        })
    }

    /// Returns how long the API server asked us to wait before trying again, capped at five
    /// minutes. Returns zero if the server did not ask for a delay.
    pub fn retry_after(&self) -> Duration {
        let seconds = self
            .details()
            .map_or(0, |details| details.retry_after_seconds);
        Duration::from_secs(seconds.min(300).into())
    }

    fn details(&self) -> Option<&StatusDetails> {
        self.status()?.details.as_ref()
    }

    /// Returns the HTTP status code, if this error is the API server's refusal of a request.
    pub(crate) fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Prints the message and its causes rather than the fields, because a `main` that returns an error
/// prints the `Debug` form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&error_chain(self))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Formats an error and its chain of `source()`s as one string, separated by colons.
///
/// A source is left out if the string already contains its text, because many errors quote their
/// source in their own message.
pub fn error_chain(error: &(dyn StdError + 'static)) -> String {
    let mut text = error.to_string();
    for source in iter::successors(error.source(), |&source| source.source()) {
        let cause = source.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
