//! Reads and writes the Secret through which the replicas agree on their certificates.
//!
//! Its layout is a stored format, which `docs/certificates.md` describes.

use std::time::Instant;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, header};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{
    FIELD_MANAGER,
    clock::Clock,
    credential::{Ca, Credential, Pems},
};
use crate::{
    api::Call,
    cache::Scope,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Snapshot, Version},
    webhook::WebhookService,
};

/// The Secret's `type`, which proves that an operator made it. Unlike a label, a type cannot be
/// edited away, and unlike a uid it survives a restore from a backup.
const TYPE: &str = "lapstrake.dev/webhook-certificate";
/// The keys of the newest certificate, its private key and its CA.
const NEWEST: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];
/// The keys of the certificate that is served until the newest one is trusted.
const PREVIOUS: [&str; 3] = ["previous-tls.crt", "previous-tls.key", "previous-ca.crt"];

/// The usable contents of the Secret.
#[derive(Default)]
pub(super) struct Stored {
    /// The credentials that are whole and are for our Service, with the newest last.
    pub(super) credentials: Vec<Credential>,
    /// What is wrong with the newest credential, if it had to be left out.
    pub(super) damage: Option<&'static str>,
}

impl Stored {
    pub(super) fn find(&self, ca: &Ca) -> Option<&Credential> {
        self.credentials.iter().find(|stored| stored.ca == *ca)
    }
}

pub(super) fn key(service: &WebhookService) -> Key {
    Key::new(Some(&service.namespace), &service.name)
}

/// Reads the Secret of `service`. Fails if somebody else made it.
pub(super) fn read(secret: &Snapshot, service: &WebhookService) -> Result<Stored, Error> {
    let secret: Secret = secret.decode()?;
    if secret.type_.as_deref() != Some(TYPE) {
        let object = format!("Secret {}", key(service));
        let cause = format!("its type is not {TYPE}, so somebody else made it");
        let operation = "keep the certificate in";
        let error = Error::cannot(ErrorKind::Ownership, operation, object, cause);
        return Err(error.remedy(
            "delete it if nothing uses it, or mount it and give --webhook-certificates, or choose \
             another name with --webhook-service",
        ));
    }
    let data = secret.data.unwrap_or_default();
    let parse = |names: [&str; 3]| {
        let value = |name| data.get(name).map(|value| value.0.clone());
        let [certificate, key, ca] = names.map(|name| value(name).unwrap_or_default());
        let pems = Pems {
            certificate,
            key,
            ca,
        };
        Credential::parse(pems, service)
    };
    let newest = parse(NEWEST);
    Ok(Stored {
        damage: newest.as_ref().err().copied(),
        credentials: [parse(PREVIOUS), newest].into_iter().flatten().collect(),
    })
}

/// Returns the Secret's `data`. An absent credential is null, which a merge patch removes.
fn data(newest: &Pems, previous: Option<&Pems>) -> Value {
    let mut data = serde_json::Map::new();
    for ([certificate, key, ca], pems) in [(NEWEST, Some(newest)), (PREVIOUS, previous)] {
        let values = [
            (certificate, pems.map(|pems| &pems.certificate)),
            (key, pems.map(|pems| &pems.key)),
            (ca, pems.map(|pems| &pems.ca)),
        ];
        for (name, value) in values {
            let value = value.map(|value| BASE64_STANDARD.encode(value));
            data.insert(name.into(), value.into());
        }
    }
    data.into()
}

/// Stores the credentials if the Secret is still at `version`, or is still absent if that is `None`.
pub(super) async fn write(
    cluster: &Cluster,
    service: &WebhookService,
    version: Option<&Version>,
    newest: &Pems,
    previous: Option<&Pems>,
) -> Result<(), Error> {
    let kind = Kind::of::<Secret>();
    let key = key(service);
    let mut data = data(newest, previous);
    let call = if let Some(version) = version {
        let patch = json!({"metadata": {"resourceVersion": version.as_str()}, "data": data});
        let call = Call::object("patch", &kind, &key);
        let body = patch.to_string().into();
        call.sending(Method::PATCH, "application/merge-patch+json", body)
    } else {
        if let Value::Object(data) = &mut data {
            data.retain(|_, value| !value.is_null());
        }
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": service.name, "namespace": service.namespace},
            "type": TYPE,
            "data": data,
        });
        let call = Call::object("create", &kind, &key);
        call.sending(Method::POST, "application/json", secret.to_string().into())
    };
    let mut call = call.param("fieldManager", FIELD_MANAGER);
    cluster.send(&mut call).await.map(drop)
}

/// Asks the API server for the Secret's resourceVersion, which is `None` if there is no Secret, and
/// sets `clock` by the response.
pub(super) async fn look_up(
    cluster: &Cluster,
    scope: &Scope,
    clock: Clock,
) -> Result<(Option<String>, Clock), Error> {
    // A list has a successful response, and so has headers, even if the Secret is absent.
    let mut call = scope.call("list").accepting(
        "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
    );
    let sent_at = Instant::now();
    let response = cluster.open(&mut call).await?;
    let clock = match response.headers().get(header::DATE) {
        Some(date) => clock.corrected(date.as_bytes(), sent_at.elapsed()),
        None => clock,
    };
    let body = response.into_body().collect_bytes().await;
    let list: Option<Value> = body
        .ok()
        .and_then(|body| serde_json::from_slice(&body).ok());
    let list = list.ok_or_else(|| call.unreachable("the list was cut short or malformed"))?;
    let version = list.pointer("/items/0/metadata/resourceVersion");
    Ok((version.and_then(Value::as_str).map(Into::into), clock))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    /// The stored format. Secrets like this one are in users' clusters, and must stay readable.
    const FROZEN: &str = r#"{
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "shop-webhook", "namespace": "shop", "resourceVersion": "7"},
        "type": "lapstrake.dev/webhook-certificate",
        "data": {
            "tls.crt": "<new certificate>",
            "tls.key": "<new key>",
            "ca.crt": "<new CA>",
            "previous-tls.crt": "<old certificate>",
            "previous-tls.key": "<old key>",
            "previous-ca.crt": "<old CA>"
        }
    }"#;

    fn service(namespace: &str) -> WebhookService {
        WebhookService {
            name: "shop-webhook".into(),
            namespace: namespace.into(),
            port: 443,
        }
    }

    fn issue(time: SystemTime) -> Pems {
        Pems::issue(&service("shop"), time, Duration::from_secs(600)).unwrap()
    }

    fn frozen(new: &Pems, old: &Pems) -> Snapshot {
        let mut json = FROZEN.to_owned();
        for (age, pems) in [("new", new), ("old", old)] {
            let parts = [
                ("certificate", &pems.certificate),
                ("key", &pems.key),
                ("CA", &pems.ca),
            ];
            for (part, pem) in parts {
                json = json.replace(&format!("<{age} {part}>"), &BASE64_STANDARD.encode(pem));
            }
        }
        Snapshot::parse(&Kind::of::<Secret>(), &json).unwrap()
    }

    #[test]
    fn the_stored_format_is_read_and_written() {
        let [new, old] = [SystemTime::now(); 2].map(issue);
        let secret = frozen(&new, &old);
        let stored = read(&secret, &service("shop")).unwrap();
        let cas = stored
            .credentials
            .iter()
            .map(|it| it.ca.to_pem().into_bytes());
        assert!(cas.eq([old.ca.clone(), new.ca.clone()]));
        assert!(data(&new, Some(&old)) == secret.decode::<Value>().unwrap()["data"]);
    }

    #[test]
    fn a_credential_whose_parts_do_not_fit_is_left_out() {
        let [new, old] = [SystemTime::now(); 2].map(issue);
        let mut damaged = [new.clone(), new.clone(), new.clone()];
        damaged[0].key = old.key.clone();
        damaged[1].ca = old.ca.clone();
        damaged[2].certificate.truncate(100);
        for (pems, cause) in damaged
            .iter()
            .zip(["not the key", "not the CA", "cut short"])
        {
            let stored = read(&frozen(pems, &old), &service("shop")).unwrap();
            assert!(stored.damage.unwrap().contains(cause));
            assert_eq!(stored.credentials.len(), 1);
        }
        let copy = read(&frozen(&new, &old), &service("elsewhere")).unwrap();
        assert_eq!(copy.damage, Some("tls.crt is for another Service"));
        assert!(copy.credentials.is_empty());
    }
}
