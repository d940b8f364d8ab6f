//! Makes the claims of StatefulSets, which many operators go on to expand or delete.

use k8s_openapi::api::{
    apps::v1::{StatefulSet, StatefulSetSpec},
    core::v1::PersistentVolumeClaim as Claim,
};
use kube::ResourceExt;
use serde_json::json;

use super::{
    super::{
        recording::Actor,
        state::{Id, Objects},
    },
    stage::Stage,
};
use crate::{
    error::Error,
    object::{Key, Kind},
};

/// Only this many members of a StatefulSet get claims, however many replicas it asks for.
const MAX_MEMBERS: i32 = 16;

/// Creates each claim that a member of a StatefulSet lacks. Returns `true` if there was any.
pub(super) async fn create_missing(stage: &Stage, objects: &Objects) -> Result<bool, Error> {
    let (sets, claims) = (Kind::of::<StatefulSet>(), Kind::of::<Claim>());
    let mut has_written = false;
    for (id, object) in objects {
        if !id.is_of(&sets) || object.is_terminating() || !stage.is_ours(id) {
            continue;
        }
        let Ok(set) = object.decode::<StatefulSet>() else {
            continue;
        };
        for claim in claims_of(set) {
            let key = Key::new(id.key.namespace(), &claim.name_any());
            if !objects.contains_key(&Id::new(&claims, key.clone())) {
                stage
                    .create(Actor::Cluster, &claims, &key, &json!(claim))
                    .await?;
                has_written = true;
            }
        }
    }
    Ok(has_written)
}

/// Returns the claims of the members of `set`, named and labelled as Kubernetes does it.
fn claims_of(set: StatefulSet) -> Vec<Claim> {
    let name = set.name_any();
    // The spec is an `Option` only in the types of Kubernetes before 1.37.
    let spec: Option<&StatefulSetSpec> = Option::from(&set.spec);
    let spec = spec.cloned().unwrap_or_default();
    let first = spec.ordinals.and_then(|ordinals| ordinals.start);
    let first = first.unwrap_or(0);
    let members = spec.replicas.unwrap_or(1).min(MAX_MEMBERS);
    let labels = spec.selector.match_labels.unwrap_or_default();
    let mut claims = Vec::new();
    for template in spec.volume_claim_templates.unwrap_or_default() {
        for ordinal in first..first.saturating_add(members) {
            let mut claim = template.clone();
            claim.metadata.name = Some(format!("{}-{name}-{ordinal}", template.name_any()));
            claim.labels_mut().extend(labels.clone());
            claim.status = None;
            claims.push(claim);
        }
    }
    claims
}
