use std::{any::Any, error::Error as StdError, fmt, iter, time::Duration};

use kube::core::Status;
use tower::BoxError;

/// What handlers and layers return. Any error converts into a [`BoxError`] with `?`.
pub type Result<T, E = BoxError> = std::result::Result<T, E>;

/// An error that the library raised. Its message names the object, the operation, the cause and any remedy.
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

struct Inner {
    kind: ErrorKind,
    message: String,
    status: Option<Status>,
    source: Option<BoxError>,
}

/// The sorts of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, a kubeconfig or the order of layers is wrong.
    Config,
    /// A call cannot work as it was made: an object with no name, say, or a read of a kind that is not watched.
    Usage,
    /// The object does not fit its Rust type.
    Decode,
    /// The object is gone, or never was. A namesake with another uid does not count.
    Gone,
    /// A create met an object of the same name.
    AlreadyExists,
    /// The caller's lock did not hold, or an unforced apply met another manager's field.
    Conflict,
    /// The object is not the primary's, or Kubernetes would not let it be.
    Ownership,
    /// The kind has no `status` subresource.
    NoStatus,
    /// The object is larger than the server takes.
    TooLarge,
    /// The server does not serve the kind.
    UnknownKind,
    /// The server refused the credentials, or they lack the right.
    Forbidden,
    /// The server answered with another error: see [`Error::status`].
    Api,
    /// No whole answer came from the server. A write may have landed all the same.
    Unreachable,
    /// The pass that the context belongs to has ended.
    PassEnded,
    /// The Lease has run out, so another replica may be leading.
    NotLeader,
    /// A poller's fetch failed.
    Poll,
    /// A handler or a layer panicked.
    Panic,
    /// A layer failed with an error of its own, which is the source.
    Layer,
    /// The test kit could not do as asked, or what it waited for did not happen.
    Testkit,
}

/// What can cure an error, from the most hopeful to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Recourse {
    /// Time. No answer came, the server was busy or failed, or the call lost a race.
    RetrySoon,
    /// A change in the cluster: to credentials, rights, a quota, a CRD, a namespace or someone else's object.
    AwaitChange,
    /// A person. The request is malformed, invalid or too large, and would be again.
    Report,
}

impl Error {
    /// The first of the library's errors in a chain of causes.
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        iter::successors(Some(error), |&error| error.source())
            .find_map(|error| error.downcast_ref())
    }

    /// An error that reads "cannot `operation` `object`: `cause`". For layers' own refusals too.
    pub fn cannot(
        kind: ErrorKind,
        operation: &str,
        object: impl fmt::Display,
        cause: impl fmt::Display,
    ) -> Self {
        Self::new(kind, format!("cannot {operation} {object}: {cause}"))
    }

    /// The error for a panic that was caught, with its message.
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
        }))
    }

    /// Adds to the message what to do about it.
    #[must_use]
    pub fn remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {remedy}", self.0.message.trim_end_matches('.'));
        self
    }

    pub(crate) fn with_status(mut self, status: Status) -> Self {
        self.0.status = Some(status);
        self
    }

    /// Takes back an error that went through a tower service, where a layer may have put its own.
    pub(crate) fn unbox(error: BoxError, doing: impl fmt::Display) -> Self {
        error
            .downcast()
            .map(|error| *error)
            .unwrap_or_else(|foreign| {
                let mut error = Self::new(ErrorKind::Layer, format!("cannot {doing}"));
                error.0.source = Some(foreign);
                error
            })
    }

    /// A copy, with any source folded into the message.
    pub(crate) fn duplicate(&self) -> Self {
        Self(Box::new(Inner {
            kind: self.0.kind,
            message: error_chain(self),
            status: self.0.status.clone(),
            source: None,
        }))
    }

    /// What sort of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The server's answer, if that is what failed.
    pub fn status(&self) -> Option<&Status> {
        self.0.status.as_ref()
    }

    /// What can cure it.
    pub fn recourse(&self) -> Recourse {
        use ErrorKind::*;
        let is_about_fields = || {
            let causes = self
                .status()
                .into_iter()
                .flat_map(|status| &status.details)
                .flat_map(|details| &details.causes);
            causes
                .into_iter()
                .any(|cause| cause.reason == "FieldManagerConflict")
        };
        match (self.kind(), self.code()) {
            (Config | Usage | NoStatus | TooLarge, _) => Recourse::Report,
            (Forbidden | UnknownKind | Ownership | Decode, _) => Recourse::AwaitChange,
            (Conflict, _) if is_about_fields() => Recourse::AwaitChange,
            (Api, Some(408 | 410 | 425 | 429)) => Recourse::RetrySoon,
            // The namespace is missing, or the CRD is being deleted.
            (Api, Some(404 | 405)) => Recourse::AwaitChange,
            (Api, Some(..500)) => Recourse::Report,
            // The server gives this when an apply does not fit the schema.
            (Api, _)
                if self
                    .0
                    .message
                    .contains("failed to create typed patch object") =>
            {
                Recourse::Report
            }
            _ => Recourse::RetrySoon,
        }
    }

    /// How long the server asked us to wait before trying again, up to five minutes. Zero if it did not.
    pub fn retry_after(&self) -> Duration {
        let asked = self
            .status()
            .and_then(|status| status.details.as_ref())
            .map_or(0, |details| details.retry_after_seconds);
        Duration::from_secs(asked.min(300).into())
    }

    pub(crate) fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// This is the form that a failing `main` prints, so it is the message too.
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

/// An error and all its causes as one text, leaving out a cause that the text so far already quotes.
pub fn error_chain(error: &(dyn StdError + 'static)) -> String {
    let mut text = error.to_string();
    for cause in iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string)
    {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
