//! Collects the parts of the status that one reconcile sets, until the layer sends them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use lapstrake::{Context, Error, ErrorKind, Snapshot};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use super::{super::sealed::Sealed, compose::Staged};

/// The schema of Kubernetes' standard `Condition` type refuses a longer message.
const MESSAGE_BYTES: usize = 32768;

/// The methods that [`StatusLayer`](super::StatusLayer) adds to a [`Context`].
///
/// They make no request. Each stages a part of the primary's status, and the layer sends all the
/// parts in one write when the reconcile ends.
pub trait StatusExt: Sealed {
    /// Sets the fields of the primary's status that this controller owns.
    ///
    /// A field that is `None` or left out is removed. If a reconcile does not call this method, the
    /// fields stay as they are.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if `status` does not serialise as a JSON object, or if no
    /// `StatusLayer` is above the caller.
    fn set_status(&self, status: impl Serialize) -> Result<(), Error>;

    /// Sets the condition whose type is `name`. It stays until it is set again or removed.
    ///
    /// `holds` is `true`, `false`, or `None` for the status `Unknown`. `reason` is one word in
    /// CamelCase. A `message` is cut to 32 KiB.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if no `StatusLayer` is above the caller.
    fn set_condition(
        &self,
        name: &str,
        holds: impl Into<Option<bool>>,
        reason: &str,
        message: &str,
    ) -> Result<(), Error>;

    /// Removes this controller's condition whose type is `name`.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if no `StatusLayer` is above the caller.
    fn remove_condition(&self, name: &str) -> Result<(), Error>;
}

/// The status layer's state for one reconcile. It is kept in the reconcile's extensions.
pub(super) struct Stage {
    /// The primary as it was when the reconcile entered the status layer.
    pub(super) primary: Snapshot,
    pub(super) staged: Mutex<Staged>,
    /// Whether a write of this reconcile has removed the primary, which then has no status to write.
    /// This must not outlast the reconcile, because a restore of etcd can bring the same uid back.
    is_gone: AtomicBool,
}

impl Stage {
    pub(super) fn new(primary: Snapshot) -> Self {
        Self {
            primary,
            staged: Mutex::default(),
            is_gone: AtomicBool::new(false),
        }
    }

    /// Returns the stage of the reconcile that `cx` belongs to.
    pub(super) fn of(cx: &Context) -> Result<Arc<Self>, Error> {
        cx.extension().ok_or_else(|| {
            refusal(cx, "no StatusLayer is above this call")
                .remedy("add one to the stack, or write it with `apply_status`")
        })
    }

    pub(super) fn is_gone(&self) -> bool {
        self.is_gone.load(Ordering::Relaxed)
    }

    pub(super) fn set_gone(&self, is_gone: bool) {
        self.is_gone.store(is_gone, Ordering::Relaxed);
    }
}

fn refusal(cx: &Context, cause: impl std::fmt::Display) -> Error {
    Error::cannot(ErrorKind::Usage, "stage the status of", cx.primary(), cause)
}

impl StatusExt for Context {
    fn set_status(&self, status: impl Serialize) -> Result<(), Error> {
        let stage = Stage::of(self)?;
        let status = serde_json::to_value(status).map_err(|error| refusal(self, error))?;
        // A merge patch treats null as removal, so merging into an empty object drops the nulls.
        let mut fields = json!({});
        json_patch::merge(&mut fields, &status);
        match fields {
            Value::Object(fields) => stage.staged.lock().set_status(fields, &stage.primary),
            _ => Err(refusal(self, "it is not a struct or a map")),
        }
    }

    fn set_condition(
        &self,
        name: &str,
        holds: impl Into<Option<bool>>,
        reason: &str,
        message: &str,
    ) -> Result<(), Error> {
        let stage = Stage::of(self)?;
        let status = match holds.into() {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let message = message.get(..message.floor_char_boundary(MESSAGE_BYTES));
        let mut condition =
            json!({"type": name, "status": status, "reason": reason, "message": message});
        // The conditions of most built-in kinds have no `observedGeneration` field.
        if !self.primary().kind().is_built_in()
            && let Some(generation) = stage.primary.generation()
        {
            condition["observedGeneration"] = generation.into();
        }
        let mut staged = stage.staged.lock();
        staged.set_condition(name.into(), Some(condition));
        Ok(())
    }

    fn remove_condition(&self, name: &str) -> Result<(), Error> {
        let stage = Stage::of(self)?;
        stage.staged.lock().set_condition(name.into(), None);
        Ok(())
    }
}
