//! An admission webhook with its Rust types erased, as the operator keeps and serves it.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::authentication::v1::UserInfo;

use super::{
    Admission, Mutation, Operation, Verdict,
    judge::{Decision, decide},
    options::Options,
    wire::Request,
};
use crate::{
    error::{Error, Result},
    object::{Kind, Object, Snapshot},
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

    /// Returns the verdict on a dry run of an update that writes `object` back unchanged.
    pub(crate) async fn judge_stored(&self, object: &Snapshot) -> Result<Verdict> {
        let request = Request {
            uid: String::new(),
            operation: Operation::Update,
            object: object.clone(),
            old: Some(object.clone()),
            user: UserInfo::default(),
            is_status: false,
            is_dry_run: true,
        };
        Ok((self.decide)(Arc::new(request)).await?.verdict)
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
