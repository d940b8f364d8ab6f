//! Intercepts the writes to the primary that are made below the status layer.

use std::sync::Arc;

use kube::api::{DynamicObject, ObjectMeta};
use lapstrake::{
    Context, Error, ErrorKind, EventType, Result,
    write::{Body, Outcome, Write, Writer, Written},
};
use serde_json::{Value, json};

use super::{
    super::own_events::{Mode, OwnEventsExt},
    FAILED, READY,
    compose::Staged,
    decodable, old_versions, refusal,
    schema::Schema,
    stage::Stage,
    trail::Trail,
};

/// The reason of the Event which says that a status, or a part of it, could not be stored.
pub(super) const STATUS_REFUSED: &str = "StatusRefused";

/// One apply is sent at most this often. Each refusal may show only one difference in the schema.
const MAX_TRIES: usize = 10;

/// A write option that marks the writes with which the status layer itself ends a reconcile.
#[derive(Clone)]
pub(super) struct Final;

/// Returns an object that names the primary, for a write that does not depend on its Rust type.
pub(super) fn untyped_primary(cx: &Context) -> DynamicObject {
    let key = cx.primary().key();
    let metadata = ObjectMeta {
        name: Some(key.name().into()),
        namespace: key.namespace().map(Into::into),
        ..ObjectMeta::default()
    };
    DynamicObject {
        types: None,
        metadata,
        data: json!({}),
    }
}

/// Applies everything that is staged. A primary that has been deleted meanwhile is no error.
pub(super) async fn send_staged(cx: &Context, stage: &Stage) -> Result<(), Error> {
    if stage.staged.lock().is_empty() {
        return Ok(());
    }
    // The apply is empty here, and `intercept` fills it with what is staged.
    let apply = cx
        .apply_status(&untyped_primary(cx), json!({}))
        .of_kind(cx.primary().kind());
    match apply.option(Final).mode(Mode::MatchAndFilter).await {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::Gone => Ok(()),
        Err(error) if !refusal::undeclared_fields(&error).is_empty() => {
            Err(error.remedy("add that field to the status in the CRD"))
        }
        Err(error) => Err(error),
    }
}

/// Sends a write from below the layer. A write of the primary's status is completed and checked
/// first, and the effect of any write on the primary is noted.
pub(super) async fn intercept(cx: Context, inner: Writer, write: Write) -> Result<Written> {
    if write.target().uid() != cx.primary().uid() {
        return inner.send(write).await;
    }
    let stage = Stage::of(&cx)?;
    stage.observe(write.live());
    let is_status = write.is_status();
    let written = if is_status && let Some(staged) = take_staged(&cx, &stage, &write)? {
        // Most writes are to other objects, so boxing this future keeps theirs small.
        Box::pin(apply(&cx, &stage, inner, write, staged)).await?
    } else {
        if is_status || write.option::<Final>().is_some() {
            decodable::check(&cx, stage.decode, &write, &stage.latest()).await?;
        }
        inner.send(write).await?
    };

    stage.observe(written.snapshot());
    stage.set_gone(written.snapshot().is_none());
    if is_status {
        Trail::of(&cx).lock().last_status = Some(Box::new(written.receipt().clone()));
    }
    Ok(written)
}

/// Returns all the changes that `write` must carry, if it is an apply by our field manager. The API
/// server removes whatever an apply leaves out, such as our conditions.
fn take_staged(cx: &Context, stage: &Stage, write: &Write) -> Result<Option<Arc<Staged>>, Error> {
    let Body::Apply(sent) = write.body() else {
        return Ok(None);
    };
    if write.manager() != cx.field_manager() {
        return Ok(None);
    }
    if write.option::<Final>().is_some() {
        return Ok(Some(Arc::new(stage.staged.lock().clone())));
    }
    let fields = sent["status"].as_object().cloned().unwrap_or_default();
    stage.warn_of_dropped_fields(cx, &fields);
    let mut pending = stage.staged.lock();
    let was_staged_true = pending.status_of(READY) == Some("True");
    pending.set_status(fields, &stage.primary)?;
    let mut staged = pending.clone();
    // A true `Ready` would only flap if the reconcile is bound to fail. One that a workflow has staged
    // before the rest of a retry has run would flap too, so it waits for the reconcile's final apply.
    let is_premature =
        was_staged_true && staged.status_of(READY) == Some("True") && stage.is_unready_for(FAILED);
    if stage.fault().is_some() || is_premature {
        staged.conditions.retain(|(name, _)| name != READY);
    }
    // These fields are being sent now, so the reconcile's final apply finds them on the object.
    pending.fields = None;
    Ok(Some(Arc::new(staged)))
}

/// Applies `staged`, and does so again after each refusal whose cause the layer can remove.
async fn apply(
    cx: &Context,
    stage: &Stage,
    inner: Writer,
    write: Write,
    staged: Arc<Staged>,
) -> Result<Written> {
    let mut schema = Trail::of(cx).lock().schema();
    let mut has_repaired = false;
    let mut tries = 1;
    loop {
        let attempt = complete(cx, stage, write.clone(), &staged, &schema).await?;
        let result = inner.clone().send(attempt.clone()).await;
        let learnt = learn(&schema, &attempt, &result)?;
        let has_learnt = learnt != schema;
        if has_learnt {
            report_missing_fields(cx, &schema, &learnt);
            Trail::of(cx).lock().set_schema(learnt.clone());
            schema = learnt;
        }

        let refused = result
            .as_ref()
            .err()
            .and_then(|error| Error::find(&**error));
        let Some(refused) = refused.filter(|_| tries < MAX_TRIES) else {
            return result;
        };
        if !has_repaired && refusal::is_about_stored_field(refused) {
            has_repaired = old_versions::repair(cx, &stage.latest()).await?;
            if !has_repaired {
                return result;
            }
        } else if !has_learnt {
            return result;
        }
        tries += 1;
    }
}

/// Gives `write` the whole status that `staged` asks for, and checks that the result will decode.
async fn complete(
    cx: &Context,
    stage: &Stage,
    mut write: Write,
    staged: &Arc<Staged>,
    schema: &Schema,
) -> Result<Write, Error> {
    let manager = cx.field_manager().to_owned();
    let live = write.live().cloned().unwrap_or_else(|| stage.latest());
    let composed = staged.compose(&live, &manager, schema)?;
    *write.body_mut() = Body::Apply(composed.body);
    if composed.is_change {
        decodable::check(cx, stage.decode, &write, &live).await?;
    }
    let staged = staged.clone();
    let schema = schema.clone();
    write.rebuild_with(move |live| Ok(staged.compose(live, &manager, &schema)?.body));
    Ok(write)
}

/// Returns `schema` with what the `result` of the apply `sent` adds to it.
fn learn(schema: &Schema, sent: &Write, result: &Result<Written>) -> Result<Schema, Error> {
    /// Decoding only the status is much cheaper than decoding the object.
    #[derive(serde::Deserialize)]
    struct Stored {
        #[serde(default)]
        status: Value,
    }

    let mut learnt = schema.clone();
    match result {
        Ok(written) if written.outcome() == Outcome::Skipped => {}
        Ok(written) => {
            if let (Body::Apply(sent), Some(stored)) = (sent.body(), written.snapshot()) {
                learnt.learn_from_response(&sent["status"], &stored.decode::<Stored>()?.status);
            }
        }
        Err(error) => {
            if let Some(error) = Error::find(&**error) {
                learnt.learn_from_refusal(error);
            }
        }
    }
    Ok(learnt)
}

fn report_missing_fields(cx: &Context, before: &Schema, after: &Schema) {
    for name in after.missing_fields.difference(&before.missing_fields) {
        let note = format!(
            "the status is written without `status.{name}`, which its schema lacks; add that field \
             to the status in the CRD"
        );
        tracing::warn!(object = %cx.primary(), "{note}");
        cx.event(EventType::Warning, STATUS_REFUSED, note);
    }
}
