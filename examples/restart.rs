//! Restarts the pods of a Deployment when a ConfigMap that they use changes. A Deployment opts in
//! with the label `example.com/restart=true`.
//!
//! The operator stores a digest of each ConfigMap in an annotation of the Deployment, so it also
//! notices a change that was made while it was not running.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Container, Volume},
};
use lapstrake::prelude::*;
use serde_json::json;

/// The annotation of a Deployment that holds, as JSON, the digest of each of its ConfigMaps when
/// the operator last saw them.
const SEEN: &str = "example.com/config-digests";

/// The annotation of the pod template that the operator changes in order to restart the pods. It
/// counts the restarts. The Deployment's generation would not do as a value, because that starts
/// again at 1 after a restore from a backup, and writing the same value again restarts nothing.
const RESTARTS: &str = "example.com/restarts";

/// Returns the names of the ConfigMaps that the Deployment's pods mount or take variables from.
fn config_maps(app: &Deployment) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    if let Some(spec) = &app.spec
        && let Some(pod) = &spec.template.spec
    {
        for volume in pod.volumes.iter().flatten() {
            names.extend(config_maps_of_volume(volume));
        }
        let init_containers = pod.init_containers.iter().flatten();
        for container in pod.containers.iter().chain(init_containers) {
            names.extend(config_maps_of_container(container));
        }
    }
    names
}

/// Returns the names of the ConfigMaps that `volume` holds, directly or by projection.
fn config_maps_of_volume(volume: &Volume) -> Vec<String> {
    let mut names = Vec::new();
    if let Some(config_map) = &volume.config_map {
        names.push(config_map.name.clone());
    }
    if let Some(projected) = &volume.projected {
        for source in projected.sources.iter().flatten() {
            if let Some(config_map) = &source.config_map {
                names.push(config_map.name.clone());
            }
        }
    }
    names
}

/// Returns the names of the ConfigMaps that `container` takes environment variables from.
fn config_maps_of_container(container: &Container) -> Vec<String> {
    let mut names = Vec::new();
    for source in container.env_from.iter().flatten() {
        if let Some(config_map) = &source.config_map_ref {
            names.push(config_map.name.clone());
        }
    }
    for variable in container.env.iter().flatten() {
        if let Some(source) = &variable.value_from
            && let Some(config_map) = &source.config_map_key_ref
        {
            names.push(config_map.name.clone());
        }
    }
    names
}

/// Hashes the contents of a ConfigMap with 64-bit FNV-1a.
///
/// The standard library's hasher may change from one Rust release to the next. With that hasher,
/// upgrading the operator could change every digest, and so restart every Deployment.
fn digest(config_map: &ConfigMap) -> Result<u64> {
    const OFFSET_BASIS: u64 = 0xcbf29ce484222325;
    const PRIME: u64 = 0x100000001b3;

    let contents = serde_json::to_vec(&(&config_map.data, &config_map.binary_data))?;
    let mut hash = OFFSET_BASIS;
    for byte in contents {
        hash ^= u64::from(byte);
        hash = hash.wrapping_mul(PRIME);
    }
    Ok(hash)
}

/// Returns the digests that are stored on `app`, by the name of the ConfigMap. An annotation that
/// is missing or malformed counts as empty.
fn stored_digests(app: &Deployment) -> BTreeMap<String, u64> {
    match app.annotations().get(SEEN) {
        Some(text) => serde_json::from_str(text).unwrap_or_default(),
        None => BTreeMap::new(),
    }
}

/// Returns how often the operator has restarted the pods of `app`.
fn restarts(app: &Deployment) -> u64 {
    let read = || {
        let metadata = app.spec.as_ref()?.template.metadata.as_ref()?;
        metadata.annotations.as_ref()?.get(RESTARTS)?.parse().ok()
    };
    read().unwrap_or(0)
}

async fn reconcile(app: Arc<Deployment>, cx: Context) -> Result<Action> {
    let stored = stored_digests(&app);
    let mut digests = BTreeMap::new();
    let mut needs_restart = false;
    for name in config_maps(&app) {
        let old = stored.get(&name).copied();
        let new = match cx.get::<ConfigMap>(&name).await? {
            Some(config_map) => digest(&config_map)?,
            // Deleting a ConfigMap must not restart the pods, as new pods may not start without it.
            None => old.unwrap_or_default(),
        };
        // A ConfigMap that has no stored digest yet is only recorded, and causes no restart.
        if old.is_some_and(|old| old != new) {
            needs_restart = true;
        }
        digests.insert(name, new);
    }

    let digests = serde_json::to_string(&digests)?;
    let mut patch = json!({"metadata": {"annotations": {SEEN: digests}}});
    if needs_restart {
        let count = restarts(&app).wrapping_add(1).to_string();
        patch["spec"] = json!({"template": {"metadata": {"annotations": {RESTARTS: count}}}});
    }
    cx.merge_patch(&app, patch).await?;
    Ok(Action::Done)
}

fn operator(client: Client) -> Result<Operator> {
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(30));
    // The generation filter ignores the many status updates that a Deployment gets in a rollout.
    let deployments = Source::new()
        .labels("example.com/restart=true")
        .filter(Filter::generation());
    let controller = Controller::<Deployment>::new("restart", client)
        .strict()
        .primaries(deployments)
        // A change to a ConfigMap triggers each Deployment for which `config_maps` names it.
        .refers_to(Source::<ConfigMap>::new(), config_maps)
        // lapstrake cannot see what `reconcile` writes, so this RBAC permission must be declared.
        .uses(Right::of::<Deployment>(&["patch"]))
        .build(stack, reconcile)?;
    Ok(controller.into_operator())
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    Cli::parse().execute(operator).await
}

#[cfg(test)]
mod tests {
    use lapstrake::testkit::{ControlPlane, Sandbox, Scenario, Trial, explore};
    use serde_json::{Value, from_value};

    use super::*;

    /// Returns a Deployment that takes its variables from the ConfigMap `env`.
    fn web() -> Value {
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "labels": {"example.com/restart": "true"}},
            "spec": {
                "selector": {"matchLabels": {"app": "web"}},
                "template": {
                    "metadata": {"labels": {"app": "web"}},
                    "spec": {
                        "containers": [{
                            "name": "web",
                            "image": "web",
                            "envFrom": [{"configMapRef": {"name": "env"}}],
                        }],
                    },
                },
            },
        })
    }

    fn config(name: &str, level: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name},
            "data": {"LEVEL": level},
        })
    }

    #[tokio::test]
    async fn each_change_to_a_used_config_map_restarts() -> Result<()> {
        let sandbox = Sandbox::new().await?;
        let operator = sandbox.install(operator).await?;
        sandbox.apply(&config("env", "info")).await?;
        sandbox.apply(&web()).await?;
        tokio::spawn(operator.run_until(std::future::pending()));

        // Neither the first reconcile nor a ConfigMap that the pods do not use causes a restart.
        sandbox.apply(&config("unused", "debug")).await?;
        sandbox.assert_settled(&operator).await?;
        let mut app = sandbox
            .wait_for("web", |app: &Deployment| {
                app.annotations().contains_key(SEEN)
            })
            .await?;
        assert_eq!(restarts(&app), 0);

        for level in ["debug", "info"] {
            sandbox.apply(&config("env", level)).await?;
            app = sandbox
                .wait_for("web", |new: &Deployment| restarts(new) > restarts(&app))
                .await?;
        }
        sandbox.assert_settled(&operator).await?;

        // One patch stored the first digest, and each of the two changes took one more.
        let requests = sandbox.traffic().requests();
        let patches = requests
            .iter()
            .filter(|request| request.is("patch", "deployments"));
        assert_eq!(patches.count(), 3);
        Ok(())
    }

    #[tokio::test]
    async fn a_changed_config_map_restarts_and_a_deleted_one_does_not() -> Result<()> {
        let mut app: Deployment = from_value(web())?;
        app.annotations_mut()
            .insert(SEEN.into(), json!({"env": 1}).to_string());
        let changed: ConfigMap = from_value(config("env", "debug"))?;

        let pass = Trial::new().with(&changed).pass(operator, &app).await?;
        assert_eq!(restarts(&pass.get("web")?), 1);

        let pass = Trial::new().pass(operator, &app).await?;
        assert!(pass.writes().is_empty(), "{:?}", pass.writes());
        assert_eq!(pass.result?, Action::Done);
        Ok(())
    }

    #[tokio::test]
    async fn a_deployment_that_has_been_restored_is_restarted_again() -> Result<()> {
        let mut app = web();
        app["metadata"]["generation"] = json!(1);
        app["metadata"]["annotations"] = json!({SEEN: r#"{"env": 1}"#});
        app["spec"]["template"]["metadata"]["annotations"] = json!({RESTARTS: "1"});
        let app: Deployment = from_value(app)?;
        let changed: ConfigMap = from_value(config("env", "debug"))?;

        let pass = Trial::new().with(&changed).pass(operator, &app).await?;
        assert_eq!(restarts(&pass.get("web")?), 2);
        Ok(())
    }

    #[tokio::test]
    async fn no_fault_repeats_a_restart() -> Result<()> {
        let scenario = Scenario::new()
            .apply(config("env", "info").to_string())
            .apply(web().to_string())
            .apply(config("env", "debug").to_string());
        let plane = ControlPlane::shared().await?;
        // A Deployment that is made after the change needs no restart, so the count may differ.
        let count = format!("spec.template.metadata.annotations.{RESTARTS}");
        explore(operator, scenario)
            .on(plane)
            .ignore("deployments/web", count)
            .at_rest("one change causes at most one restart", |state| {
                state.list().iter().all(|app| restarts(app) <= 1)
            })
            .await?;
        Ok(())
    }
}
