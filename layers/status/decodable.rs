//! Refuses a status with which the primary would no longer decode as its Rust type.
//!
//! The controller sets such a primary aside. No later reconcile could mend its status or remove its
//! finalizer.

use kube::{
    Api,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use lapstrake::{
    Context, Error, ErrorKind, Object, Snapshot,
    write::{Body, Write},
};
use serde_json::{Value, json};

use super::ownership::owned_status;

/// Tries to decode an object as the primary's Rust type. The error names the field.
pub(super) type Decoder = fn(&Value) -> Result<(), String>;

/// The [`Decoder`] for primaries of the type `K`.
pub(super) fn decode_as<K: Object>(object: &Value) -> Result<(), String> {
    match serde_path_to_error::deserialize::<_, K>(object) {
        Ok(_) => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}

/// Fails with `ErrorKind::Decode` if `write` would turn `live` into an object that does not decode.
pub(super) async fn check(
    cx: &Context,
    decode: Decoder,
    write: &Write,
    live: &Snapshot,
) -> Result<(), Error> {
    let Err(mut fault) = decode(&predict(write, live)?) else {
        return Ok(());
    };
    // If another writer has already broken the object, this write is not to blame.
    if decode(&live.decode()?).is_err() {
        return Ok(());
    }
    // The prediction knows neither the schema's defaults nor the fields that other managers own
    // too, so the API server has the last word. This is rare, and boxing keeps the future small.
    match Box::pin(dry_run(cx, write)).await {
        Some(Ok(object)) => match decode(&json!(object)) {
            Ok(()) => return Ok(()),
            Err(confirmed) => fault = confirmed,
        },
        // The write itself will be refused in the same way, with the server's own explanation.
        Some(Err(kube::Error::Api(status))) if status.code == 422 => return Ok(()),
        Some(Err(_)) | None => {}
    }
    let cause = format!("the object would no longer decode as its Rust type: {fault}");
    let error = write.error(ErrorKind::Decode, cause);
    Err(error.remedy("write a status that fits the type, or make the field optional"))
}

/// Returns `live` with the status that `write` is expected to leave.
fn predict(write: &Write, live: &Snapshot) -> Result<Value, Error> {
    let mut object: Value = live.decode()?;
    let sent = match write.body() {
        Body::JsonPatch(edit) => return edit.apply_to(live),
        Body::MergePatch(sent) => sent,
        Body::Apply(sent) => {
            let owned = owned_status(live, &object, write.manager())?;
            if let Some(status) = object.get_mut("status") {
                remove_fields(status, &owned.into());
            }
            sent
        }
        Body::Update(sent) => {
            json_patch::merge(&mut object, &json!({"status": null}));
            sent
        }
        _ => return Ok(object),
    };
    if let Some(status) = sent.get("status") {
        json_patch::merge(&mut object, &json!({"status": status}));
    }
    Ok(object)
}

/// Removes from `value` the fields that `part` has too.
fn remove_fields(value: &mut Value, part: &Value) {
    let (Value::Object(fields), Value::Object(part)) = (value, part) else {
        return;
    };
    fields.retain(|name, field| match part.get(name) {
        Some(inner) if inner == field => false,
        Some(inner) => {
            remove_fields(field, inner);
            true
        }
        None => true,
    });
}

/// Asks the API server what an apply or a merge patch would store. Returns `None` for other verbs.
async fn dry_run(cx: &Context, write: &Write) -> Option<kube::Result<DynamicObject>> {
    let kind = write.target().kind();
    let key = write.target().key();
    let params = PatchParams::apply(write.manager()).dry_run();
    let (params, patch) = match write.body() {
        Body::Apply(sent) => {
            let mut sent = sent.clone();
            json_patch::merge(&mut sent, &json!({"metadata": {"name": key.name()}}));
            (params.force(), Patch::Apply(sent))
        }
        Body::MergePatch(sent) => (params, Patch::Merge(sent.clone())),
        _ => return None,
    };
    let resource = ApiResource {
        group: kind.group().into(),
        version: kind.api_version().rsplit('/').next()?.into(),
        api_version: kind.api_version().into(),
        kind: kind.name().into(),
        plural: kind.plural().into(),
    };
    let client = cx.client().clone();
    let api = match key.namespace() {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    };
    Some(api.patch_status(key.name(), &params, &patch).await)
}
