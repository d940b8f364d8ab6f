//! Admission and conversion webhooks, which the operator serves and registers by itself.
//!
//! ```no_run
//! use lapstrake::{
//!     Pipeline,
//!     k8s_openapi::api::apps::v1::Deployment,
//!     prelude::*,
//!     webhook::{Review, Validator, Verdict},
//! };
//!
//! async fn limit_replicas(review: Review<Deployment>) -> Result<Verdict> {
//!     let replicas = review.object().spec.as_ref().and_then(|spec| spec.replicas);
//!     Ok(Verdict::allow().deny_if(replicas > Some(50), "spec.replicas", "must be at most 50"))
//! }
//!
//! # fn example(pipeline: Pipeline) -> Operator {
//! pipeline
//!     .into_operator()
//!     .validator(Validator::new("replicas", limit_replicas))
//! # }
//! ```
//!
//! That one declaration gives the HTTPS server, its certificate, and the Service, the webhook
//! configuration and the RBAC permissions in the operator's [manifests](crate::Operator::manifests).

mod admission;
mod certificates;
mod conversion;
mod endpoint;
mod migration;
mod registry;
mod server;
mod service;

pub use admission::{Admission, Mutation, Mutator, Operation, Review, Validator, Verdict};
pub(crate) use admission::{AnyAdmission, Sort};
pub(crate) use certificates::{CertificatePlan, CertificateSource, Certificates};
pub(crate) use conversion::AnyConversion;
pub use conversion::Conversion;
#[cfg(feature = "testkit")]
pub(crate) use conversion::Version as ConvertedVersion;
pub(crate) use endpoint::Endpoint;
pub(crate) use migration::{Collection, Migration};
pub(crate) use registry::Webhooks;
pub(crate) use server::Server;
pub(crate) use service::WebhookService;
