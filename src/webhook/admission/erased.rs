//! An admission webhook with its Rust types erased, as the operator keeps and serves it.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::authentication::v1::UserInfo;
use serde_json::Value;

use super::{
    Admission, Mutation, Operation, Verdict,
    judge::{Decision, decide},
    options::{Options, parse_all},
    wire::Request,
};
use crate::{
    error::{Error, Result},
    object::{Kind, LabelSelector, Object, Snapshot},
    webhook::endpoint::{Accepted, Answer, Endpoint},
};

/// Which of the two admission phases a webhook takes part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    Mutator,
    Validator,
}

type Decide = dyn Fn(Arc<Request>) -> BoxFuture<'static, Result<Decision>> + Send + Sync;

pub(crate) struct AnyAdmission {
    pub(crate) name: String,
    pub(crate) sort: Sort,
    pub(crate) kind: Kind,
    pub(super) options: Options,
    decide: Box<Decide>,
}

impl AnyAdmission {
    pub(crate) fn new<K, A>(admission: &Admission<K, A>, sort: Sort) -> Self
    where
        K: Object,
        A: Into<Mutation<K>> + Send + 'static,
    {
        let service = admission.service.clone();
        let sees_finalizers = admission.options.sees_finalizers;
        Self {
            name: admission.name.clone(),
            sort,
            kind: Kind::of::<K>(),
            options: admission.options.clone(),
            decide: Box::new(move |request| {
                decide(service.clone(), sort, sees_finalizers, request).boxed()
            }),
        }
    }

    /// Judges a dry run of an update from `stored` to `object`. Returns the verdict and, if the
    /// webhook has changed it, the object.
    pub(crate) async fn judge_stored(
        &self,
        stored: Snapshot,
        object: Snapshot,
    ) -> Result<(Verdict, Option<Snapshot>)> {
        let request = Request {
            uid: String::new(),
            operation: Operation::Update,
            object: object.clone(),
            old: Some(stored),
            user: UserInfo::default(),
            is_status: false,
            is_dry_run: true,
            field_manager: None,
        };
        let decision = (self.decide)(Arc::new(request)).await?;
        let Some(patch) = &decision.patch else {
            return Ok((decision.verdict, None));
        };
        let mut mutated: Value = object.decode()?;
        json_patch::patch(&mut mutated, patch)?;
        let mutated = Snapshot::parse(&self.kind, &mutated.to_string())?;
        Ok((decision.verdict, Some(mutated)))
    }

    pub(crate) fn sees_updates(&self) -> bool {
        self.options.operations.contains(&Operation::Update)
    }

    pub(crate) fn has_match_conditions(&self) -> bool {
        !self.options.match_conditions.is_empty()
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.options.timeout
    }

    /// Returns the user's selectors of namespaces and of objects.
    pub(crate) fn selectors(&self) -> Result<(LabelSelector, LabelSelector), Error> {
        let namespaces = parse_all(&self.options.namespace_selectors)?;
        Ok((namespaces, parse_all(&self.options.object_selectors)?))
    }

    /// Returns the namespaces that the webhook does not see if its operator runs in `own_namespace`.
    pub(crate) fn exempt_namespaces(&self, own_namespace: &str) -> Vec<String> {
        if self.needs_exemptions() {
            vec!["kube-system".into(), own_namespace.into()]
        } else {
            Vec::new()
        }
    }

    /// Returns the paths of the fields that `verdict` denies, without the messages about them.
    pub(crate) fn denied_fields(verdict: &Verdict) -> Vec<&str> {
        let fields = verdict.denials.iter().map(|(field, _)| field.as_str());
        fields.filter(|field| !field.is_empty()).collect()
    }
}

impl Endpoint for AnyAdmission {
    fn path(&self) -> String {
        match self.sort {
            Sort::Mutator => format!("/mutate/{}", self.qualified_name()),
            Sort::Validator => format!("/validate/{}", self.qualified_name()),
        }
    }

    fn time_limit(&self) -> Duration {
        self.options.timeout
    }

    fn accept(&self, body: &[u8]) -> Result<Accepted, Error> {
        let request = Arc::new(Request::decode(&self.kind, body)?);
        let deciding = (self.decide)(request.clone());
        Ok(Accepted {
            operation: request.operation.word(),
            subject: request.object.target().to_string(),
            user: request.user.username.clone().unwrap_or_default(),
            is_secret: self.kind.is_secret(),
            answer: async move {
                let decision = deciding.await?;
                let verdict = &decision.verdict;
                Ok(Answer {
                    body: request.respond(verdict, decision.patch.as_ref()),
                    outcome: decision.outcome(),
                    reason: (!verdict.is_allowed()).then(|| verdict.to_string()),
                })
            }
            .boxed(),
        })
    }
}
