//! Keeps track of the conditions that the error hook has set, so that a success can remove them.
//!
//! A condition has no field that could say who set it, and `managedFields` do not tell the items of
//! an atomic list apart. So an annotation on the primary lists the types. Without the annotation,
//! the list is just `Stalled`, which by convention describes a failure.

use std::collections::{BTreeMap, BTreeSet};

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{Context, error_chain};
use serde_json::json;

use super::{
    super::own_events::{Mode, OwnEventsExt},
    trail::Trail,
    writes::untyped_primary,
};

/// The annotation's value is a JSON object with a list of condition types for each field manager.
const ANNOTATION: &str = "lapstrake.dev/error-conditions";

pub(super) const STALLED: &str = "Stalled";

type Types = BTreeSet<String>;

/// Returns the types of the conditions that count as the error hook's.
pub(super) fn load(cx: &Context, annotations: &BTreeMap<String, String>) -> Types {
    let trail = Trail::of(cx);
    let remembered = trail
        .lock()
        .troubles()
        .and_then(|troubles| troubles.error_conditions.clone());
    remembered
        .or_else(|| parse(annotations).remove(cx.field_manager()))
        .unwrap_or_else(|| [STALLED.into()].into())
}

/// Records `types` in memory, and in the annotation so that they outlast a restart.
pub(super) async fn store(cx: &Context, types: &Types) {
    Trail::of(cx).lock().troubles_mut().error_conditions = Some(types.clone());
    let kind = cx.primary().kind();
    // Some built-in kinds, such as Deployment, get a new generation when an annotation changes.
    if kind.is_built_in() {
        return;
    }
    let manager = cx.field_manager().to_owned();
    let types = types.clone();
    let edit = move |primary: &mut DynamicObject| annotate(primary, &manager, &types);
    let patch = cx.patch(&untyped_primary(cx), edit).of_kind(kind);
    // The layer does not ask for the permission to patch the primary, so the write may be refused.
    if let Err(error) = patch.mode(Mode::MatchAndFilter).await {
        let error = error_chain(&error);
        tracing::warn!(
            error,
            "the error hook's conditions are tracked only until a restart"
        );
    }
}

fn annotate(primary: &mut DynamicObject, manager: &str, types: &Types) {
    let mut by_manager = parse(primary.annotations());
    if types.iter().eq([STALLED]) {
        by_manager.remove(manager);
    } else {
        by_manager.insert(manager.into(), types.clone());
    }
    let annotations = primary.annotations_mut();
    if by_manager.is_empty() {
        annotations.remove(ANNOTATION);
    } else {
        annotations.insert(ANNOTATION.into(), json!(by_manager).to_string());
    }
}

fn parse(annotations: &BTreeMap<String, String>) -> BTreeMap<String, Types> {
    let parsed = annotations
        .get(ANNOTATION)
        .and_then(|text| serde_json::from_str(text).ok());
    parsed.unwrap_or_default()
}
