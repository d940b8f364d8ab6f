//! The write service, and the calls on [`Context`](crate::Context) that use it.
//!
//! | Call | Request | Applies to |
//! |---|---|---|
//! | `create(object)` | POST | A new object |
//! | `apply(object)` | Server-side apply | The object, which is created if it is missing |
//! | `update(object)` | PUT | The object, with its `resourceVersion` as a precondition |
//! | `patch(&object, closure)` | JSON patch | The latest state of the object |
//! | `merge_patch(&object, json)` | JSON merge patch | The object |
//! | `delete(&object)` | DELETE | The object |
//! | `scale`, `resize`, `patch_subresource` | Patch | A subresource of the object |
//! | `create_subresource` | POST | A subresource of the object |
//!
//! Each call returns a [`WriteCall`], which takes options and is then awaited. Awaiting it sends
//! one [`Write`] through the layers and on to the API server, and the result is a [`Written`]. A
//! layer intercepts writes with [`Request::wrap_writes`](crate::Request::wrap_writes).

// A write takes these steps, in this order:
//
// 1. `call` and `draft` build and validate the `Write`.
// 2. `observe` finds the latest known state of the object.
// 3. The layers change, skip or forward the write.
// 4. `decide` picks the next request, with no I/O.
// 5. `send` makes that request. It holds the only loop, which runs over steps 4 to 7.
// 6. `classify` interprets the response, with no I/O.
// 7. `record` updates what the runtime remembers.
//
// For an apply, `decide` consults `handover` about the object's `managedFields`, and `repair` after
// a refusal that the object's contents could explain. It consults `hot` once the resourceVersion
// precondition that we add keeps conflicting. `replace` stands above all this, and makes several
// writes.

mod body;
mod call;
mod classify;
mod decide;
mod draft;
mod edit;
mod field_set;
#[cfg(test)]
mod fixtures;
mod handover;
mod hot;
mod log;
mod manager;
mod normalize;
mod observe;
mod ownership;
mod receipt;
mod record;
mod repair;
mod replace;
mod send;
mod slot_label;
mod span;
mod state;
mod subresource;
mod wire;
mod written;

use std::{any::Any, fmt, sync::Arc};

use serde_json::Value;

use super::Port;
use crate::{
    cache::Watch,
    error::{Error, ErrorKind},
    object::{Snapshot, Target, Version},
};
pub use body::Body;
pub use call::WriteCall;
pub use edit::Edit;
#[cfg(feature = "webhook")]
pub(crate) use edit::changes_between;
pub(crate) use log::WriteLog;
pub(crate) use manager::check_manager;
use observe::Known;
use ownership::DesiredOwner;
pub use ownership::Takeover;
pub use receipt::{Certainty, Receipt};
pub(crate) use send::perform;
pub use span::ending;
pub(crate) use subresource::{EVICTION, RESIZE, SCALE, SubresourceMethod};
pub use subresource::{Eviction, Subresource};
pub use written::{Outcome, Written};

/// The service through which a reconcile's writes reach the API server.
pub type Writer = Port<Write, Written>;

/// One write to an object of any kind, on its way through the layers to the API server.
///
/// Its `Debug` and `Display` forms name the verb and the object, and never show the contents.
#[derive(Clone)]
pub struct Write(Arc<Parts>);

/// The contents of a [`Write`]. Clones of a write share them until one of the clones is changed.
#[derive(Clone)]
struct Parts {
    target: Target,
    /// Whether the target has the kind, namespace and name of the primary being reconciled.
    is_primary: bool,
    /// Whether the write goes to the `status` subresource.
    is_status: bool,
    body: Arc<Body>,
    manager: Arc<str>,
    /// Whether an apply takes over fields that other field managers own.
    force: bool,
    /// The resourceVersion that the caller requires. A conflict with it is returned to the caller.
    required_version: Option<Version>,
    /// The resourceVersion of the object that the caller passed, whether or not it is required.
    given_version: Option<Version>,
    /// Whether a layer has called [`Write::seek_proof`].
    seeks_proof: bool,
    rebuild: Option<Arc<Rebuild>>,
    /// The controller that the object must have, or be given, for the write to go ahead.
    owner: Option<DesiredOwner>,
    /// What was known about the object when the write entered the layers.
    known: Known,
    /// The watches that cover the object's kind and namespace.
    watches: Vec<Watch>,
    /// Whether the API server stores nothing, because of the controller's dry run or `is_trial`.
    dry_run: bool,
    /// Whether the caller has asked for a dry run of this one write.
    is_trial: bool,
    options: http::Extensions,
}

/// Builds the body of an apply from the live object.
type Rebuild = dyn Fn(&Snapshot) -> Result<Value, Error> + Send + Sync;

impl Write {
    /// Returns the object to write. If the target has a uid, the write cannot reach a re-created
    /// object of the same name.
    pub fn target(&self) -> &Target {
        &self.parts().target
    }

    /// Returns `true` if the write goes to the `status` subresource.
    pub fn is_status(&self) -> bool {
        self.parts().is_status
    }

    /// Returns the verb of the write, with the content that it sends.
    pub fn body(&self) -> &Body {
        &self.parts().body
    }

    /// Lets a layer change the content that is sent.
    ///
    /// The name, namespace, uid and resourceVersion are filled in after the layers have run, so
    /// changing them in the body has no effect.
    pub fn body_mut(&mut self) -> &mut Body {
        Arc::make_mut(&mut self.parts_mut().body)
    }

    /// Makes the body of an apply depend on the live object.
    ///
    /// `rebuild` gets the latest known state of the object and returns the object to apply. The
    /// apply carries that state's resourceVersion as a precondition. After a conflict, the object
    /// is read again and `rebuild` runs again. If others change the object so often that the
    /// precondition keeps conflicting, the sections that they change may differ from what `rebuild`
    /// saw, apart from the fields that the apply states.
    pub fn rebuild_with(
        &mut self,
        rebuild: impl Fn(&Snapshot) -> Result<Value, Error> + Send + Sync + 'static,
    ) {
        self.parts_mut().rebuild = Some(Arc::new(rebuild));
    }

    /// Returns `true` if an apply takes over fields that other field managers own.
    pub fn is_forced(&self) -> bool {
        self.parts().force
    }

    /// Returns `true` if the API server will store nothing, because the whole controller is in a dry
    /// run or because the caller has asked for [one](WriteCall::dry_run).
    pub fn is_dry_run(&self) -> bool {
        self.parts().dry_run
    }

    /// Returns the field manager under which the API server records this write in `managedFields`.
    pub fn manager(&self) -> &str {
        &self.parts().manager
    }

    /// Returns the watches that will deliver the event that this write causes.
    ///
    /// In a dry run the API server stores nothing, so the list is empty and a layer must not cache
    /// the response.
    pub fn watches(&self) -> &[Watch] {
        if self.parts().dry_run {
            return &[];
        }
        &self.parts().watches
    }

    /// Returns the cached object, if a layer may compare the write with it and skip the write.
    ///
    /// That takes a watch that caches the object in full. The cached object must also have the
    /// uid, the owner and the resourceVersion that the write requires.
    pub fn live(&self) -> Option<&Snapshot> {
        let parts = self.parts();
        let live = parts.known.object()?;
        if parts.watches.is_empty() || !live.is_whole() {
            return None;
        }
        let has_owner = match &parts.owner {
            Some(owner) => owner.is_named_by(live),
            None => true,
        };
        let has_version = match &parts.required_version {
            Some(required) => required == live.version(),
            None => true,
        };
        (self.is_meant_for(live) && has_owner && has_version).then_some(live)
    }

    /// Makes the resourceVersion of the object that the caller passed a precondition of the write.
    ///
    /// `update` and `apply` always do this. If the API server has another resourceVersion, the
    /// write then fails with [`ErrorKind::Conflict`].
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if the caller's object had no resourceVersion.
    pub fn lock_on_given_version(&mut self) -> Result<(), Error> {
        let parts = self.parts_mut();
        if parts.required_version.is_none() {
            parts.required_version = parts.given_version.clone();
        }
        if parts.required_version.is_none() {
            let cause = "it is to be locked, but has no resourceVersion to lock on";
            let remedy = "pass an object that was read from the cluster, or write without the lock";
            return Err(self.error(ErrorKind::Usage, cause).remedy(remedy));
        }
        Ok(())
    }

    /// Asks for proof of which resourceVersions this write produces, so that its [`Receipt`] can
    /// answer [`Certainty::Proved`].
    ///
    /// The write then carries the cached resourceVersion as a precondition. A conflict with that
    /// precondition does not reach the caller: the object is read and the write is sent again.
    /// After two conflicts the write is sent without the precondition, and so without proof.
    pub fn seek_proof(&mut self) {
        self.parts_mut().seeks_proof = !self.watches().is_empty();
    }

    /// Returns the value of type `T` that the caller attached with [`WriteCall::option`].
    pub fn option<T: Any + Send + Sync>(&self) -> Option<&T> {
        self.parts().options.get()
    }

    /// Builds an error whose message names this write's verb and object, followed by `cause`.
    pub fn error(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        Error::cannot(kind, self.operation(), self.target(), cause)
    }

    fn parts(&self) -> &Parts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut Parts {
        Arc::make_mut(&mut self.0)
    }

    /// Returns `true` unless the write names a uid and `live` has another.
    fn is_meant_for(&self, live: &Snapshot) -> bool {
        self.target().uid().is_none_or(|uid| uid == live.uid())
    }

    /// Returns the verb and subresource as words for a message, such as `patch the status of`.
    fn operation(&self) -> &'static str {
        match (self.body(), self.is_status()) {
            (Body::Update(_), true) => "update the status of",
            (Body::Apply(_), true) => "apply the status of",
            (Body::JsonPatch(_) | Body::MergePatch(_), true) => "patch the status of",
            (Body::JsonPatch(_) | Body::MergePatch(_), false) => "patch",
            (Body::Subresource(subresource), _) => subresource.operation(),
            (body, _) => body.verb(),
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.operation(), self.target())
    }
}

impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Write({self})")
    }
}
