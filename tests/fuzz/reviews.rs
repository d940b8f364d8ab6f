//! No body causes a panic in a webhook, and each answer is a review that keeps the protocol.

#![no_main]

#[path = "../../examples/versions/api.rs"]
mod api;

use std::sync::LazyLock;

use api::{from_v1, to_v1, v1::Site};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use lapstrake::{
    Result, json_patch,
    webhook::{Conversion, Mutation, Mutator, Review, Validator, Verdict},
};
use serde_json::{Value, value::RawValue};

static VALIDATOR: LazyLock<Validator<Site>> = LazyLock::new(|| Validator::new("a", validate));
static MUTATOR: LazyLock<Mutator<Site>> = LazyLock::new(|| Mutator::new("a", mutate));
static CONVERSION: LazyLock<Conversion<Site>> =
    LazyLock::new(|| Conversion::new().version(to_v1, from_v1));

async fn validate(review: Review<Site>) -> Result<Verdict> {
    let name = review.object().spec.hostname.clone().unwrap_or_default();
    Ok(Verdict::allow()
        .deny_if(review.old().is_some(), "spec", &name)
        .warn(name))
}

async fn mutate(review: Review<Site>) -> Result<Mutation<Site>> {
    let mut site = review.object().clone();
    site.spec.contact = Some("filled in".into());
    let labels = site.metadata.labels.get_or_insert_default();
    labels.insert("a/b~c".into(), "d".into());
    Ok(Mutation::to(site))
}

/// The part of a review that the checks need. Unlike a `Value`, it may be nested to any depth.
#[derive(serde::Deserialize)]
struct Sent<'a> {
    #[serde(borrow)]
    request: SentRequest<'a>,
}

#[derive(serde::Deserialize)]
struct SentRequest<'a> {
    uid: String,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let answers = [
        VALIDATOR.answer(body).now_or_never().unwrap(),
        MUTATOR.answer(body).now_or_never().unwrap(),
        CONVERSION.answer(body).now_or_never().unwrap(),
    ];
    for answer in answers.into_iter().flatten() {
        let (Ok(sent), Ok(answer)) = (
            serde_json::from_slice::<Sent<'_>>(body),
            serde_json::from_slice::<Value>(&answer),
        ) else {
            continue;
        };
        let response = &answer["response"];
        assert_eq!(response["uid"], sent.request.uid);

        // A patch fits the object that was sent, and has the mutator's effect.
        let object = sent
            .request
            .object
            .map(|object| object.get().parse::<Value>());
        if let (Some(patch), Some(Ok(mut object))) = (response["patch"].as_str(), object) {
            let patch: json_patch::Patch =
                serde_json::from_slice(&BASE64_STANDARD.decode(patch).unwrap()).unwrap();
            json_patch::patch(&mut object, &patch).unwrap();
            assert_eq!(object["spec"]["contact"], "filled in");
        }
    }
});
