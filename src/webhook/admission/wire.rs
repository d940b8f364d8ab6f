//! Reads and writes `AdmissionReview`s of `admission.k8s.io/v1`.

use base64::{Engine, prelude::BASE64_STANDARD};
use json_patch::Patch;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{Operation, Verdict};
use crate::{
    error::Error,
    object::{Key, Kind, Snapshot},
    webhook::endpoint::{decode_review, malformed},
};

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireReview<'a> {
    api_version: String,
    #[serde(borrow)]
    request: WireRequest<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireRequest<'a> {
    uid: String,
    kind: WireKind,
    operation: String,
    #[serde(default)]
    sub_resource: String,
    #[serde(default)]
    user_info: UserInfo,
    #[serde(default)]
    dry_run: bool,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
    options: Option<WireOptions>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireOptions {
    field_manager: Option<String>,
}

#[derive(Deserialize)]
struct WireKind {
    #[serde(default)]
    group: String,
    version: String,
    kind: String,
}

/// The request of a review, whose objects have not been given a Rust type yet.
pub(super) struct Request {
    pub(super) uid: String,
    pub(super) operation: Operation,
    /// The new object or, for a delete, the stored one.
    pub(super) object: Snapshot,
    /// The stored object of an update.
    pub(super) old: Option<Snapshot>,
    pub(super) user: UserInfo,
    pub(super) is_status: bool,
    pub(super) is_dry_run: bool,
    pub(super) field_manager: Option<String>,
}

impl Request {
    /// Decodes a review that must be about `kind`.
    pub(super) fn decode(kind: &Kind, body: &[u8]) -> Result<Self, Error> {
        let review: WireReview<'_> = decode_review(KIND, body)?;
        if review.api_version != API_VERSION {
            return Err(malformed(KIND, format!("it is not of {API_VERSION}")));
        }
        let request = review.request;
        let WireKind {
            group,
            version,
            kind: name,
        } = &request.kind;
        let is_our_version = kind.api_version().rsplit('/').next() == Some(version);
        if group != kind.group() || name != kind.name() || !is_our_version {
            let error = malformed(KIND, format!("it is not about a {kind:?}"));
            return Err(error.remedy("apply this release's manifests"));
        }
        let mut operations = Operation::ALL.into_iter();
        let operation = operations
            .find(|operation| operation.word().eq_ignore_ascii_case(&request.operation))
            .ok_or_else(|| malformed(KIND, "its operation is not CREATE, UPDATE or DELETE"))?;

        let parse = |field: &str, object: Option<&RawValue>| {
            let snapshot = object.and_then(|object| Snapshot::parse(kind, object.get()).ok());
            snapshot.ok_or_else(|| malformed(KIND, format!("its `{field}` is not an object")))
        };
        let (object, old) = match operation {
            Operation::Create => (parse("object", request.object)?, None),
            Operation::Update => (
                parse("object", request.object)?,
                Some(parse("oldObject", request.old_object)?),
            ),
            Operation::Delete => (parse("oldObject", request.old_object)?, None),
        };
        Ok(Self {
            uid: request.uid,
            operation,
            object,
            old,
            user: request.user_info,
            is_status: request.sub_resource == "status",
            is_dry_run: request.dry_run,
            field_manager: request.options.and_then(|options| options.field_manager),
        })
    }

    pub(super) fn key(&self) -> &Key {
        self.object.key()
    }

    /// Encodes the review that answers this request. A denial carries no patch.
    pub(super) fn respond(&self, verdict: &Verdict, patch: Option<&Patch>) -> Vec<u8> {
        let mut response = json!({
            "uid": self.uid,
            "allowed": verdict.is_allowed(),
            "warnings": verdict.warnings,
        });
        if !verdict.is_allowed() {
            let mut causes = Vec::new();
            for (field, message) in &verdict.denials {
                causes.push(
                    json!({"reason": "FieldValueInvalid", "field": field, "message": message}),
                );
            }
            let kind = self.object.target().kind();
            response["status"] = json!({
                "code": 422,
                "reason": "Invalid",
                "message": verdict.to_string(),
                "details": {
                    "group": kind.group(),
                    "kind": kind.name(),
                    "name": self.key().name(),
                    "causes": causes,
                },
            });
        } else if let Some(patch) = patch {
            response["patchType"] = "JSONPatch".into();
            response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
        }
        let review = json!({"apiVersion": API_VERSION, "kind": KIND, "response": response});
        review.to_string().into_bytes()
    }
}
