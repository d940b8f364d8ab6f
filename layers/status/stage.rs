//! Collects the parts of the status that one reconcile sets, until the layer sends them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use lapstrake::{Context, Error, ErrorKind, Snapshot};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    super::sealed::Sealed,
    READY,
    compose::{OBSERVED_GENERATION, Staged, stored_condition},
    decodable::Decoder,
};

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
    /// A second call in one reconcile replaces what the first has staged, and the layer logs a
    /// warning once if that drops a field. Where several steps or layers each have fields of their
    /// own, use [`merge_status`](Self::merge_status).
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if `status` does not serialise as a JSON object, or if no
    /// `StatusLayer` is above the caller.
    fn set_status(&self, status: impl Serialize) -> Result<(), Error>;

    /// Sets some fields of the primary's status, and leaves this controller's other fields alone.
    ///
    /// `fields` works like a JSON merge patch: objects are merged, any other value is replaced, and
    /// a field that is `None` or null is removed. A field stays until it is set again or removed,
    /// also through reconciles that do not stage it.
    ///
    /// [`set_status`](Self::set_status) does not drop the fields that the same reconcile merges,
    /// whichever call comes first. It does remove those that only an earlier reconcile has merged.
    ///
    /// ```
    /// # use lapstrake::{prelude::*, serde_json::json};
    /// # fn example(cx: Context) -> Result<()> {
    /// cx.merge_status(json!({"initialized": true}))?;
    /// cx.merge_status(json!({"replicas": 3, "lastError": null}))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if `fields` does not serialise as a JSON object, or if no
    /// `StatusLayer` is above the caller.
    fn merge_status(&self, fields: impl Serialize) -> Result<(), Error>;

    /// Sets the condition whose type is `name`. It stays until it is set again or removed.
    ///
    /// `holds` is `true`, `false`, or `None` for the status `Unknown`. `reason` is one word in
    /// CamelCase. A `message` is cut to 32 KiB, or to the limit in the CRD's schema.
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
    /// The generation of the primary that the status describes.
    pub(super) generation: Option<i64>,
    pub(super) staged: Mutex<Staged>,
    pub(super) decode: Decoder,
    /// The newest state of the primary that the reconcile's writes have shown.
    latest: Mutex<Snapshot>,
    /// Whether the layer has warned, for any primary, that `set_status` dropped staged fields.
    has_warned: Arc<AtomicBool>,
    /// Whether a write of this reconcile has removed the primary, which then has no status to write.
    /// This must not outlast the reconcile, because a restore of etcd can bring the same uid back.
    is_gone: AtomicBool,
    /// What a layer below has said with [`answer_for_ready`].
    pub(super) verdict: Mutex<Option<Verdict>>,
}

/// Whether a layer has found the fault for which `Ready` is false with `reason`.
#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub(super) reason: &'static str,
    pub(super) is_at_fault: bool,
}

/// Makes `Ready` show a fault of the calling layer, even if nothing else maintains that condition.
///
/// If `is_at_fault`, the caller must fail the reconcile, and `Ready` is false with `reason`.
/// Otherwise a stored `Ready` with that reason is replaced by the result of this reconcile.
pub(in super::super) fn answer_for_ready(cx: &Context, reason: &'static str, is_at_fault: bool) {
    if let Some(stage) = cx.extension::<Stage>() {
        *stage.verdict.lock() = Some(Verdict {
            reason,
            is_at_fault,
        });
    }
}

impl Stage {
    pub(super) fn new(
        primary: Snapshot,
        generation: Option<i64>,
        decode: Decoder,
        has_warned: Arc<AtomicBool>,
    ) -> Self {
        Self {
            latest: Mutex::new(primary.clone()),
            generation,
            decode,
            has_warned,
            primary,
            staged: Mutex::default(),
            is_gone: AtomicBool::new(false),
            verdict: Mutex::default(),
        }
    }

    /// Returns the stage of the reconcile that `cx` belongs to.
    pub(super) fn of(cx: &Context) -> Result<Arc<Self>, Error> {
        cx.extension().ok_or_else(|| {
            refusal(cx, "no StatusLayer is above this call")
                .remedy("add one to the stack, or write it with `apply_status`")
        })
    }

    pub(super) fn latest(&self) -> Snapshot {
        self.latest.lock().clone()
    }

    /// Takes note of a state of the primary, unless a newer one is known.
    pub(super) fn observe(&self, primary: Option<&Snapshot>) {
        let mut latest = self.latest.lock();
        if let Some(primary) = primary
            && primary.version().partial_cmp(latest.version()) != Some(std::cmp::Ordering::Less)
        {
            *latest = primary.clone();
        }
    }

    /// Warns, once for the layer, if staging `fields` would drop fields that are staged already.
    pub(super) fn warn_of_dropped_fields(&self, cx: &Context, fields: &Map<String, Value>) {
        let mut dropped = Vec::new();
        if let Some(earlier) = &self.staged.lock().fields {
            find_dropped(earlier, fields, "", &mut dropped);
        }
        dropped.retain(|path| path != OBSERVED_GENERATION);
        if !dropped.is_empty() && !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                controller = cx.controller(),
                fields = dropped.join(", "),
                "a whole status drops fields that `set_status` staged earlier in the reconcile; use \
                 `merge_status` to stage a part of the status"
            );
        }
    }

    /// Returns the reason of the fault that a layer below has found, if one has.
    pub(super) fn fault(&self) -> Option<&'static str> {
        let verdict = (*self.verdict.lock())?;
        verdict.is_at_fault.then_some(verdict.reason)
    }

    /// Returns `true` if the stored `Ready` is false with `reason`.
    pub(super) fn is_unready_for(&self, reason: &str) -> bool {
        let primary: Value = self.latest().decode().unwrap_or_default();
        stored_condition(&primary, READY).is_some_and(|ready| ready["reason"] == reason)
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

/// Adds to `dropped` the paths, each after `prefix`, that `earlier` has and `later` lacks.
fn find_dropped(
    earlier: &Map<String, Value>,
    later: &Map<String, Value>,
    prefix: &str,
    dropped: &mut Vec<String>,
) {
    for (name, value) in earlier {
        match (value, later.get(name)) {
            (_, None) => dropped.push(format!("{prefix}{name}")),
            (Value::Object(earlier), Some(Value::Object(later))) => {
                find_dropped(earlier, later, &format!("{prefix}{name}."), dropped);
            }
            _ => {}
        }
    }
}

impl StatusExt for Context {
    fn set_status(&self, status: impl Serialize) -> Result<(), Error> {
        let stage = Stage::of(self)?;
        let status = serde_json::to_value(status).map_err(|error| refusal(self, error))?;
        // A merge patch treats null as removal, so merging into an empty object drops the nulls.
        let mut fields = json!({});
        json_patch::merge(&mut fields, &status);
        let Value::Object(fields) = fields else {
            return Err(refusal(self, "it is not a struct or a map"));
        };
        stage.warn_of_dropped_fields(self, &fields);
        stage.staged.lock().set_status(fields, &stage.primary)
    }

    fn merge_status(&self, fields: impl Serialize) -> Result<(), Error> {
        let stage = Stage::of(self)?;
        let fields = serde_json::to_value(fields).map_err(|error| refusal(self, error))?;
        let Value::Object(patch) = fields else {
            return Err(refusal(self, "it is not a struct or a map"));
        };
        stage.staged.lock().merge_status(patch, &stage.primary)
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
        let mut condition =
            json!({"type": name, "status": status, "reason": reason, "message": message});
        // The conditions of most built-in kinds have no `observedGeneration` field.
        if !self.primary().kind().is_built_in()
            && let Some(generation) = stage.generation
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
