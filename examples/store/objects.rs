//! The Kubernetes objects that a Store is made of.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Secret, Service},
    policy::v1::PodDisruptionBudget,
};
use lapstrake::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::operator::Store;

/// The label of the Jobs that make backups.
pub(crate) const BACKUP: &str = "example.com/backup";

pub(crate) fn password(store: &Store) -> Result<Secret> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
    let data = json!({"password": hex::encode(bytes)});
    typed(json!({"metadata": {"name": store.name_any()}, "stringData": data}))
}

/// Returns the claims under the names that the StatefulSet would give them. Kubernetes never
/// enlarges a claim that it has made from a template, so the operator keeps the claims itself.
pub(crate) fn claims(store: &Store) -> Result<Vec<PersistentVolumeClaim>> {
    let mut claims = Vec::new();
    for ordinal in 0..store.spec.replicas {
        let name = format!("data-{}-{ordinal}", store.name_any());
        claims.push(typed(claim(store, &name))?);
    }
    Ok(claims)
}

fn claim(store: &Store, name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": store.spec.storage}},
    }})
}

pub(crate) fn service(store: &Store) -> Result<Service> {
    typed(json!({"metadata": {"name": store.name_any()}, "spec": {
        "clusterIP": "None",
        "selector": member_labels(store),
        "ports": [{"name": "store", "port": 7000}],
    }}))
}

pub(crate) fn budget(store: &Store) -> Result<PodDisruptionBudget> {
    typed(json!({"metadata": {"name": store.name_any()}, "spec": {
        "maxUnavailable": 1,
        "selector": {"matchLabels": member_labels(store)},
    }}))
}

pub(crate) fn members(store: &Store) -> Result<StatefulSet> {
    let mut server = container(store, &["serve"]);
    server["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    typed(json!({"metadata": {"name": store.name_any()}, "spec": {
        "replicas": store.spec.replicas,
        "serviceName": store.name_any(),
        "selector": {"matchLabels": member_labels(store)},
        "updateStrategy": {"type": "OnDelete"},
        "template": {
            "metadata": {"labels": member_labels(store)},
            "spec": {"containers": [server]},
        },
        "volumeClaimTemplates": [claim(store, "data")],
    }}))
}

pub(crate) fn migration(store: &Store) -> Result<Job> {
    let schema = store.spec.schema.to_string();
    let name = format!("{}-schema-{schema}", store.name_any());
    job(store, &name, &["migrate", "--to", &schema])
}

pub(crate) fn backup(store: &Store, id: &str) -> Result<Job> {
    let mut backup = job(store, id, &["back-up", "--as", id])?;
    backup.labels_mut().insert(BACKUP.into(), "true".into());
    Ok(backup)
}

fn job(store: &Store, name: &str, arguments: &[&str]) -> Result<Job> {
    let pod = json!({"restartPolicy": "Never", "containers": [container(store, arguments)]});
    typed(json!({"metadata": {"name": name}, "spec": {"template": {"spec": pod}}}))
}

fn container(store: &Store, arguments: &[&str]) -> Value {
    let password = json!({"secretKeyRef": {"name": store.name_any(), "key": "password"}});
    json!({
        "name": "store",
        "image": store.spec.image,
        "args": arguments,
        "env": [{"name": "PASSWORD", "valueFrom": password}],
    })
}

fn member_labels(store: &Store) -> Value {
    json!({"example.com/store": store.name_any()})
}

fn typed<K: DeserializeOwned>(object: Value) -> Result<K> {
    Ok(serde_json::from_value(object)?)
}
