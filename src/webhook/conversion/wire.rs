//! Reads a `ConversionReview`, and answers it.

use std::time::Duration;

use futures::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AnyConversion, erased::describe};
use crate::{
    error::{Error, Result},
    webhook::endpoint::{Accepted, Answer, Endpoint, decode_review, malformed},
};

const API_VERSION: &str = "apiextensions.k8s.io/v1";
const KIND: &str = "ConversionReview";

/// How long the API server waits for a conversion. A CRD cannot change that.
const TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review {
    api_version: String,
    kind: String,
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired: String,
    objects: Vec<Value>,
}

impl Endpoint for AnyConversion {
    fn path(&self) -> String {
        format!("/convert/{}", self.crd_name())
    }

    fn time_limit(&self) -> Duration {
        TIME_LIMIT
    }

    fn accept(&self, body: &[u8]) -> Result<Accepted, Error> {
        let review: Review = decode_review(KIND, body)?;
        if review.api_version != API_VERSION || review.kind != KIND {
            return Err(malformed(
                KIND,
                format!("it is not a {KIND} of {API_VERSION}"),
            ));
        }
        let subject = match review.request.objects.as_slice() {
            [object] => describe(object),
            objects => format!("{} objects", objects.len()),
        };
        Ok(Accepted {
            operation: "convert",
            subject,
            user: String::new(),
            is_secret: false,
            answer: self.clone().respond(review.request).boxed(),
        })
    }
}

impl AnyConversion {
    async fn respond(self, request: Request) -> Result<Answer> {
        let mut objects = Vec::new();
        let mut outcome = "converted";
        let mut reason = None;
        let mut result = json!({"status": "Success"});
        for object in request.objects {
            match self.convert_at_any_cost(&object, &request.desired) {
                Ok(converted) => {
                    objects.push(converted.object);
                    if let Some(error) = converted.fault {
                        tracing::error!(%error, "an object is served without some of its content");
                        outcome = "incomplete";
                        reason = Some(error.to_string());
                    }
                }
                Err(error) => {
                    tracing::error!(%error, "a conversion has failed");
                    result = json!({"status": "Failure", "message": error.to_string()});
                    outcome = "refused";
                    reason = Some(error.to_string());
                    objects.clear();
                    break;
                }
            }
            // A long list must not hold the thread, nor outlast the time limit.
            tokio::task::coop::consume_budget().await;
        }
        let response = json!({"uid": request.uid, "result": result, "convertedObjects": objects});
        let review = json!({"apiVersion": API_VERSION, "kind": KIND, "response": response});
        Ok(Answer {
            body: serde_json::to_vec(&review)?,
            outcome,
            reason,
        })
    }
}
