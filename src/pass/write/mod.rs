//! The write service, and the calls on [`Context`](crate::Context) that use it.
//!
//! | Call | Request | Goes to |
//! |---|---|---|
//! | `create(object)` | POST | a new object |
//! | `apply(object)` | server-side apply | the object, which it creates if need be |
//! | `update(object)` | PUT | the object, locked on its `resourceVersion` |
//! | `patch(&object, closure)` | JSON patch | the object's latest state |
//! | `merge_patch(&object, json)` | merge patch | the object |
//! | `delete(&object)` | DELETE | the object |
//!
//! Each gives a [`WriteCall`], which takes options and is then awaited. It becomes one [`Write`], which a layer
//! sees through [`Request::wrap_writes`](crate::Request::wrap_writes).

mod call;
mod edit;
mod handover;
mod log;
mod ownership;
mod send;
mod span;
mod wire;
mod written;

use std::{any::Any, fmt, sync::Arc};

use kube::api::PropagationPolicy;
use serde_json::Value;

use crate::{
    cache::Watch,
    error::{Error, ErrorKind},
    object::{Snapshot, Target, Version},
    pass::Port,
};
pub use call::WriteCall;
pub(crate) use call::check_manager;
pub use edit::Edit;
pub(crate) use log::WriteLog;
use ownership::DesiredOwner;
pub(crate) use send::perform;
pub use span::ending;
pub use written::{Outcome, Written};

/// The write service of a pass.
pub type Writer = Port<Write, Written>;

/// One write, of any kind, on its way to the server. Its `Debug` form shows no contents.
#[derive(Clone)]
pub struct Write(Arc<Parts>);

#[derive(Clone)]
struct Parts {
    target: Target,
    status: bool,
    body: Arc<Body>,
    manager: Arc<str>,
    force: bool,
    lock: Option<Version>,
    given_version: Option<Version>,
    prove: bool,
    rebuild: Option<Arc<Rebuild>>,
    owner: Option<DesiredOwner>,
    known: Known,
    watches: Vec<Watch>,
    dry_run: bool,
    options: http::Extensions,
}

type Rebuild = dyn Fn(&Snapshot) -> Result<Value, Error> + Send + Sync;

/// A write's verb, and what it sends. For a status write, an object holds only `status` beside its identity.
#[derive(Clone)]
#[non_exhaustive]
pub enum Body {
    /// The object to create.
    Create(Value),
    /// The object that replaces the stored one.
    Update(Value),
    /// The fields that the manager is to own.
    Apply(Value),
    /// A change to make to the latest state.
    JsonPatch(Edit),
    /// An RFC 7386 patch.
    MergePatch(Value),
    /// A deletion, and what becomes of the object's dependents.
    Delete(PropagationPolicy),
}

/// What we believe the server holds under the target's key.
#[derive(Clone)]
enum Known {
    Nothing,
    Absent,
    At(Snapshot),
}

impl Known {
    fn object(&self) -> Option<&Snapshot> {
        match self {
            Self::At(object) => Some(object),
            Self::Nothing | Self::Absent => None,
        }
    }
}

impl From<Option<Snapshot>> for Known {
    fn from(object: Option<Snapshot>) -> Self {
        object.map_or(Self::Absent, Self::At)
    }
}

impl Write {
    /// The object to write. If the target has a uid, the write lands on no other.
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Whether it goes to the `status` subresource.
    pub fn is_status(&self) -> bool {
        self.0.status
    }

    /// The verb, and what is sent.
    pub fn body(&self) -> &Body {
        &self.0.body
    }

    /// Lets a layer change what is sent. The object's name, namespace, uid and version are set after the layers.
    pub fn body_mut(&mut self) -> &mut Body {
        Arc::make_mut(&mut self.parts_mut().body)
    }

    /// For an apply whose object depends on the live one: `rebuild` makes what is sent, from the version that the
    /// write is locked on. It runs again after a conflict, as the closure of a JSON patch does.
    pub fn rebuild_with(
        &mut self,
        rebuild: impl Fn(&Snapshot) -> Result<Value, Error> + Send + Sync + 'static,
    ) {
        self.parts_mut().rebuild = Some(Arc::new(rebuild));
    }

    /// Whether an apply takes the fields of other managers.
    pub fn is_forced(&self) -> bool {
        self.0.force
    }

    /// The field manager.
    pub fn manager(&self) -> &str {
        &self.0.manager
    }

    /// The watches that will see the write. In a dry run none will, so its response must not be kept.
    pub fn watches(&self) -> &[Watch] {
        if self.0.dry_run { &[] } else { &self.0.watches }
    }

    /// The cached object, if a watch has it whole and the write may go to it as it is: the uid, the owner and the
    /// caller's lock all agree. Only then may a layer skip the write.
    pub fn live(&self) -> Option<&Snapshot> {
        self.0.known.object().filter(|live| {
            !self.0.watches.is_empty()
                && live.is_whole()
                && self.0.target.uid().is_none_or(|uid| uid == live.uid())
                && self
                    .0
                    .lock
                    .as_ref()
                    .is_none_or(|lock| lock == live.version())
                && self
                    .0
                    .owner
                    .as_ref()
                    .is_none_or(|owner| owner.is_held(live))
        })
    }

    /// Makes the version of the object that the caller passed a lock, as it always is for `update` and `apply`:
    /// if the server has another, the caller gets [`ErrorKind::Conflict`]. Fails if the object had no version.
    pub fn lock_on_given_version(&mut self) -> Result<(), Error> {
        self.parts_mut().lock = self
            .0
            .lock
            .as_ref()
            .or(self.0.given_version.as_ref())
            .cloned();
        if self.0.lock.is_none() {
            return Err(self
                .error(
                    ErrorKind::Usage,
                    "it is to be locked, but has no resourceVersion to lock on",
                )
                .remedy(
                    "pass an object that was read from the cluster, or write without the lock",
                ));
        }
        Ok(())
    }

    /// Asks for proof of which versions this write makes: see [`Written::own_versions`].
    ///
    /// The write is then locked on the cached version. A conflict with that lock does not reach the caller: the
    /// object is read and the write is sent again, in the end without the lock and so without the proof.
    pub fn seek_proof(&mut self) {
        self.parts_mut().prove = !self.watches().is_empty();
    }

    /// The value of type `T` that the caller left for a layer, with [`WriteCall::option`].
    pub fn option<T: Any + Send + Sync>(&self) -> Option<&T> {
        self.0.options.get()
    }

    fn parts_mut(&mut self) -> &mut Parts {
        Arc::make_mut(&mut self.0)
    }

    /// The verb and subresource in words: `apply`, or `patch the status of`.
    fn operation(&self) -> &'static str {
        match (self.body(), self.0.status) {
            (Body::Update(_), true) => "update the status of",
            (Body::Apply(_), true) => "apply the status of",
            (Body::JsonPatch(_) | Body::MergePatch(_), true) => "patch the status of",
            (Body::JsonPatch(_) | Body::MergePatch(_), false) => "patch",
            (body, _) => body.verb(),
        }
    }

    /// An error that names this write and its object.
    pub fn error(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        Error::cannot(kind, self.operation(), &self.0.target, cause)
    }
}

impl Body {
    /// The name of the method on [`Context`](crate::Context) that makes such a write.
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Update(_) => "update",
            Self::Apply(_) => "apply",
            Self::JsonPatch(_) => "patch",
            Self::MergePatch(_) => "merge_patch",
            Self::Delete(_) => "delete",
        }
    }

    /// The object, for the verbs that send one whole.
    fn object_mut(&mut self) -> Option<&mut Value> {
        match self {
            Self::Create(object) | Self::Update(object) | Self::Apply(object) => Some(object),
            Self::JsonPatch(_) | Self::MergePatch(_) | Self::Delete(_) => None,
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.operation(), self.0.target)
    }
}

impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Write({self})")
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.verb())
    }
}

/// The `metadata` of a JSON object, which is made if it is not there.
fn metadata_mut(object: &mut Value) -> Option<&mut serde_json::Map<String, Value>> {
    let metadata = object
        .as_object_mut()?
        .entry("metadata")
        .or_insert(Value::Null);
    if metadata.is_null() {
        *metadata = Value::Object(serde_json::Map::new());
    }
    metadata.as_object_mut()
}
