//! Reads and writes the `caBundle` fields of a webhook configuration or a CRD.

use std::{collections::HashSet, fmt};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Method;
use k8s_openapi::{
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde_json::{Value, json};

use super::{FIELD_MANAGER, Truster, credential::Ca, rotation::Bundle};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Snapshot, Version},
    webhook::WebhookService,
};

/// The annotations that ask cert-manager or OpenShift to keep an object's `caBundle`.
const INJECTOR_ANNOTATIONS: [&str; 4] = [
    "cert-manager.io/inject-ca-from",
    "cert-manager.io/inject-ca-from-secret",
    "cert-manager.io/inject-apiserver-ca",
    "service.beta.openshift.io/inject-cabundle",
];

/// The `clientConfig` fields of one object that name our Service.
pub(super) struct Stanzas {
    version: Version,
    /// The JSON pointer to each `clientConfig`.
    pointers: Vec<String>,
    pub(super) bundle: Bundle,
    /// The annotation that hands the object's bundles to another injector, if it has one.
    injector: Option<&'static str>,
}

impl Truster {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Mutating(_) => Kind::of::<MutatingWebhookConfiguration>(),
            Self::Validating(_) => Kind::of::<ValidatingWebhookConfiguration>(),
            Self::Crd(_) => Kind::of::<CustomResourceDefinition>(),
        }
    }

    pub(super) fn name(&self) -> &str {
        let (Self::Mutating(name) | Self::Validating(name) | Self::Crd(name)) = self;
        name
    }

    pub(super) fn cannot_inject(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        let object = format!("{} {}", self.kind(), self.name());
        Error::cannot(kind, "inject the CA into", object, cause)
    }

    /// Finds the stanzas of `service` in `object`. Fails if there is no object or no such stanza.
    pub(super) fn read(
        &self,
        object: Option<&Snapshot>,
        service: &WebhookService,
    ) -> Result<Stanzas, Error> {
        const REMEDY: &str = "apply the operator's manifests";
        let Some(snapshot) = object else {
            let error = self.cannot_inject(ErrorKind::Gone, "it does not exist");
            return Err(error.remedy(REMEDY));
        };
        let object: Value = snapshot.decode()?;
        let mut pointers = vec!["/spec/conversion/webhook/clientConfig".to_owned()];
        if let Some(Value::Array(webhooks)) = object.get("webhooks") {
            let indexes = 0..webhooks.len();
            pointers.extend(indexes.map(|index| format!("/webhooks/{index}/clientConfig")));
        }
        let text = |pointer: &str, field: &str| {
            let value = object.pointer(&format!("{pointer}/{field}"));
            value.and_then(Value::as_str).unwrap_or_default()
        };
        pointers.retain(|pointer| {
            text(pointer, "service/name") == service.name
                && text(pointer, "service/namespace") == service.namespace
        });
        if pointers.is_empty() {
            let WebhookService {
                name, namespace, ..
            } = service;
            let cause = format!("it has no webhook that calls the Service {namespace}/{name}");
            return Err(self.cannot_inject(ErrorKind::Config, cause).remedy(REMEDY));
        }

        let mut bundles = Vec::new();
        for pointer in &pointers {
            let pem = BASE64_STANDARD.decode(text(pointer, "caBundle"));
            bundles.push(Ca::parse_all(&pem.unwrap_or_default()));
        }
        let annotations = snapshot.annotations();
        let is_set = |name: &&str| annotations.get(*name).is_some_and(|value| value != "false");
        Ok(Stanzas {
            version: snapshot.version().clone(),
            pointers,
            bundle: combine(&bundles),
            injector: INJECTOR_ANNOTATIONS.into_iter().find(is_set),
        })
    }

    /// Fails if the object asks another injector for its bundles, which would undo each write.
    pub(super) fn check_injector(&self, stanzas: &Stanzas) -> Result<(), Error> {
        let Some(annotation) = stanzas.injector else {
            return Ok(());
        };
        let cause = format!("its annotation {annotation} gives that job to another injector");
        Err(self.cannot_inject(ErrorKind::Ownership, cause).remedy(
            "remove the annotation, or mount that injector's certificate and give \
             --webhook-certificates",
        ))
    }

    /// Sets the bundle of each of `stanzas` to `cas`, if the object has not changed since it was read.
    pub(super) async fn write(
        &self,
        cluster: &Cluster,
        stanzas: &Stanzas,
        cas: &[Ca],
    ) -> Result<(), Error> {
        let bundle = BASE64_STANDARD.encode(cas.iter().map(Ca::to_pem).collect::<String>());
        let version = stanzas.version.as_str();
        let mut patch =
            vec![json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version})];
        for pointer in &stanzas.pointers {
            patch
                .push(json!({"op": "add", "path": format!("{pointer}/caBundle"), "value": bundle}));
        }
        let body = Value::from(patch).to_string().into();
        let kind = self.kind();
        let key = Key::new(None, self.name());
        let mut call = Call::object("patch", &kind, &key)
            .sending(Method::PATCH, "application/json-patch+json", body)
            .param("fieldManager", FIELD_MANAGER);
        let reply = cluster.send(&mut call).await?;
        if matches!(self, Self::Crd(_)) {
            self.disown(cluster, &reply.text).await?;
        }
        Ok(())
    }

    /// Gives up the ownership of the bundle in `crd`. A bundle with an owner would outlast an apply
    /// that removes the conversion webhook, and the API server would refuse that CRD as invalid.
    async fn disown(&self, cluster: &Cluster, crd: &str) -> Result<(), Error> {
        let crd: Value = crd.parse().unwrap_or_default();
        let entries = crd["metadata"]["managedFields"].as_array();
        let mut entries = entries.into_iter().flatten();
        let Some(index) = entries.position(|entry| entry["manager"] == FIELD_MANAGER) else {
            return Ok(());
        };
        let entry = format!("/metadata/managedFields/{index}");
        let patch = json!([
            {"op": "test", "path": format!("{entry}/manager"), "value": FIELD_MANAGER},
            {"op": "remove", "path": entry},
        ]);
        let body = patch.to_string().into();
        let kind = self.kind();
        let key = Key::new(None, self.name());
        let mut call = Call::object("patch", &kind, &key)
            .sending(Method::PATCH, "application/json-patch+json", body)
            .param("fieldManager", FIELD_MANAGER);
        cluster.send(&mut call).await.map(drop)
    }
}

/// Sums up the bundles of one object's stanzas.
fn combine(bundles: &[Vec<Ca>]) -> Bundle {
    let mut seen = HashSet::new();
    let all = bundles.iter().flatten();
    let listed: Vec<Ca> = all.filter(|ca| seen.insert(*ca)).cloned().collect();
    let mut trusted: HashSet<Ca> = listed.iter().cloned().collect();
    for bundle in bundles {
        let held: HashSet<&Ca> = bundle.iter().collect();
        trusted.retain(|ca| held.contains(ca));
    }
    Bundle { listed, trusted }
}
