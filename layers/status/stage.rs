use std::sync::Arc;

use lapstrake::{Context, Error, ErrorKind, Snapshot};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use super::compose::Staged;

/// The longest message that the standard `Condition` schema takes.
const MESSAGE_BYTES: usize = 32768;

/// The calls that [`StatusLayer`](super::StatusLayer) adds to a context. They stage; the layer sends.
///
/// Each fails with `ErrorKind::Usage` in a stack without that layer.
pub trait StatusExt: super::super::sealed::Sealed {
    /// Sets our part of the primary's status. A field that is `None` is removed. In a pass that does not call this,
    /// the fields stay as they are.
    fn set_status(&self, status: impl Serialize) -> Result<(), Error>;

    /// Sets the condition of type `name`, which then stays until it is set again or removed.
    ///
    /// `holds` is `true`, `false`, or `None` for unknown. `reason` is one word in CamelCase. A message is cut to 32 KiB.
    fn set_condition(
        &self,
        name: &str,
        holds: impl Into<Option<bool>>,
        reason: &str,
        message: &str,
    ) -> Result<(), Error>;

    /// Removes our condition of type `name`.
    fn remove_condition(&self, name: &str) -> Result<(), Error>;
}

/// Where one pass stages its status.
pub(super) struct Stage {
    pub(super) primary: Snapshot,
    pub(super) staged: Mutex<Staged>,
}

impl Stage {
    pub(super) fn of(cx: &Context) -> Result<Arc<Self>, Error> {
        cx.extension().ok_or_else(|| {
            Error::cannot(
                ErrorKind::Usage,
                "stage the status of",
                cx.primary(),
                "no StatusLayer is above this call",
            )
            .remedy("add one to the stack, or write it with `apply_status`")
        })
    }
}

impl StatusExt for Context {
    fn set_status(&self, status: impl Serialize) -> Result<(), Error> {
        let stage = Stage::of(self)?;
        let refuse = |cause: String| {
            Error::cannot(
                ErrorKind::Usage,
                "stage the status of",
                self.primary(),
                cause,
            )
        };
        let mut fields = json!({});
        // Merging into nothing leaves out the nulls.
        json_patch::merge(
            &mut fields,
            &serde_json::to_value(status).map_err(|error| refuse(error.to_string()))?,
        );
        match fields {
            Value::Object(fields) => stage.staged.lock().set_status(fields, &stage.primary),
            _ => Err(refuse("it is not a struct or a map".into())),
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
        let status = holds
            .into()
            .map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let message = message.get(..message.floor_char_boundary(MESSAGE_BYTES));
        let mut condition =
            json!({"type": name, "status": status, "reason": reason, "message": message});
        // The conditions of most built-in kinds have no such field.
        if let Some(generation) = stage
            .primary
            .generation()
            .filter(|_| !self.primary().kind().is_built_in())
        {
            condition["observedGeneration"] = generation.into();
        }
        stage
            .staged
            .lock()
            .set_condition(name.into(), Some(condition));
        Ok(())
    }

    fn remove_condition(&self, name: &str) -> Result<(), Error> {
        Stage::of(self)?
            .staged
            .lock()
            .set_condition(name.into(), None);
        Ok(())
    }
}
