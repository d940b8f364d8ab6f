//! Gives a request its Rust type, calls the user's service, and works out the patch.

use std::sync::Arc;

use json_patch::Patch;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use super::{Mutation, Operation, Review, Sort, Verdict, exempt, patch, wire::Request};
use crate::{error::Result, object::Object};

/// What a webhook makes of a request.
pub(super) struct Decision {
    pub(super) verdict: Verdict,
    pub(super) patch: Option<Patch>,
    /// Whether the user's service was left out of the decision.
    is_unseen: bool,
}

impl Decision {
    fn unseen(verdict: Verdict) -> Self {
        Self {
            verdict,
            patch: None,
            is_unseen: true,
        }
    }

    /// Returns the word by which metrics, spans and the inspector report the decision.
    pub(super) fn outcome(&self) -> &'static str {
        if !self.verdict.is_allowed() {
            "denied"
        } else if self.is_unseen {
            "skipped"
        } else if self.patch.is_some() {
            "patched"
        } else {
            "allowed"
        }
    }
}

pub(super) async fn decide<K: Object, A: Into<Mutation<K>>>(
    service: BoxCloneSyncService<Review<K>, A, BoxError>,
    sort: Sort,
    sees_finalizers: bool,
    request: Arc<Request>,
) -> Result<Decision> {
    // A mutator is left out too. Otherwise its change would make the validators judge the update.
    if !sees_finalizers
        && let Some(old) = &request.old
        && exempt::only_lets_go::<K>(old, &request.object)
    {
        return Ok(Decision::unseen(Verdict::allow()));
    }
    if exempt::only_migrates(&request) {
        return Ok(Decision::unseen(Verdict::allow()));
    }
    let object: Arc<K> = match request.object.decode() {
        Ok(object) => object,
        Err(error) if sort == Sort::Validator && request.operation != Operation::Delete => {
            let verdict = Verdict::allow().deny("", error.to_string());
            return Ok(Decision::unseen(verdict));
        }
        Err(error) => {
            let warning = format!("a webhook has not seen this object: {error}");
            return Ok(Decision::unseen(Verdict::allow().warn(warning)));
        }
    };

    let review = Review {
        operation: request.operation,
        object: object.clone(),
        old: request.old.as_ref().and_then(|old| old.decode().ok()),
        user: Arc::new(request.user.clone()),
        is_status: request.is_status,
        is_dry_run: request.is_dry_run,
    };
    let mutation: Mutation<K> = service.oneshot(review).await?.into();
    let patch = match &mutation.object {
        Some(mutated) if request.operation != Operation::Delete => {
            patch::between(&request.object, &*object, mutated)?
        }
        _ => None,
    };
    Ok(Decision {
        verdict: mutation.verdict,
        patch,
        is_unseen: false,
    })
}
