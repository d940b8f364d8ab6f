//! Restarts each Deployment labelled `example.com/restart=true` when a ConfigMap that its pods use changes.
//!
//! Digests of the ConfigMaps are kept on the Deployment, so a change made while the operator is down counts too.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use lapstrake::prelude::*;
use serde_json::json;

/// On the Deployment: the digest of each ConfigMap as last seen, in JSON.
const SEEN: &str = "example.com/config-digests";
/// On its pod template: the generation that was last restarted.
const RESTARTED: &str = "example.com/restarted-generation";

/// The ConfigMaps that the pods mount, or take variables from.
fn config_maps(app: &Deployment) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let Some(pod) = app.spec.as_ref().and_then(|spec| spec.template.spec.as_ref()) else { return names };
    for volume in pod.volumes.iter().flatten() {
        names.extend(volume.config_map.iter().map(|map| map.name.clone()));
        let projected = volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
        names.extend(projected.filter_map(|source| Some(source.config_map.as_ref()?.name.clone())));
    }
    for container in pod.containers.iter().chain(pod.init_containers.iter().flatten()) {
        let (whole, single) = (container.env_from.iter().flatten(), container.env.iter().flatten());
        names.extend(whole.filter_map(|from| Some(from.config_map_ref.as_ref()?.name.clone())));
        names.extend(single.filter_map(|var| Some(var.value_from.as_ref()?.config_map_key_ref.as_ref()?.name.clone())));
    }
    names
}

/// FNV-1a of the contents. The standard hasher may change with the compiler, which would restart everything.
fn digest(map: &ConfigMap) -> Result<u64> {
    let bytes = serde_json::to_vec(&(&map.data, &map.binary_data))?;
    Ok(bytes.iter().fold(0xcbf29ce484222325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100000001b3)))
}

async fn reconcile(app: Arc<Deployment>, cx: Context) -> Result<Action> {
    let seen: BTreeMap<String, u64> =
        app.annotations().get(SEEN).and_then(|seen| serde_json::from_str(seen).ok()).unwrap_or_default();
    let mut now = BTreeMap::new();
    for name in config_maps(&app) {
        let digest = match cx.get::<ConfigMap>(&name).await? {
            Some(map) => digest(&map)?,
            // A deletion is no change: new pods might not start without it.
            None => seen.get(&name).copied().unwrap_or_default(),
        };
        now.insert(name, digest);
    }

    let mut patch = json!({"metadata": {"annotations": {SEEN: serde_json::to_string(&now)?}}});
    // A ConfigMap that is seen for the first time is only recorded.
    if now.iter().any(|(name, digest)| seen.get(name).is_some_and(|old| old != digest)) {
        let generation = app.metadata.generation.unwrap_or_default().to_string();
        patch["spec"] = json!({"template": {"metadata": {"annotations": {RESTARTED: generation}}}});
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
    let controller = Controller::<Deployment>::new("restart", client)
        .primaries(Source::new().labels("example.com/restart=true").filter(Filter::generation()))
        .refers_to(Source::<ConfigMap>::new(), config_maps)
        .uses(Right::of::<Deployment>(&["patch"]));
    Ok(controller.build(stack, reconcile)?.into_operator())
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    Cli::parse().execute(operator).await
}

#[cfg(test)]
mod tests {
    use lapstrake::testkit::{Sandbox, Trial};
    use serde_json::{Value, from_value};

    use super::*;

    fn web() -> Value {
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"name": "web", "labels": {"example.com/restart": "true"}},
            "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": {
                "metadata": {"labels": {"app": "web"}},
                "spec": {"containers": [{"name": "web", "image": "web", "envFrom": [{"configMapRef": {"name": "env"}}]}]},
            }},
        })
    }

    fn config(name: &str, level: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"LEVEL": level}})
    }

    fn restarted(app: &Deployment) -> Option<&String> {
        app.spec.as_ref()?.template.metadata.as_ref()?.annotations.as_ref()?.get(RESTARTED)
    }

    #[tokio::test]
    async fn each_change_to_a_used_config_map_restarts() -> Result<()> {
        let sandbox = Sandbox::new().await?;
        let operator = sandbox.install(operator).await?;
        sandbox.apply(&config("env", "info")).await?;
        sandbox.apply(&web()).await?;
        tokio::spawn(operator.run_until(std::future::pending()));

        sandbox.apply(&config("unused", "debug")).await?;
        sandbox.assert_settled(&operator).await?;
        let mut app = sandbox.wait_for("web", |app: &Deployment| app.annotations().contains_key(SEEN)).await?;
        assert_eq!(restarted(&app), None);

        for level in ["debug", "info"] {
            sandbox.apply(&config("env", level)).await?;
            app = sandbox.wait_for("web", |new: &Deployment| restarted(new) != restarted(&app)).await?;
        }
        sandbox.assert_settled(&operator).await?;
        assert_eq!(sandbox.traffic().requests().iter().filter(|request| request.is("patch", "deployments")).count(), 3);
        Ok(())
    }

    #[tokio::test]
    async fn a_changed_config_map_restarts_and_a_deleted_one_does_not() -> Result<()> {
        let mut app: Deployment = from_value(web())?;
        app.annotations_mut().insert(SEEN.into(), json!({"env": 1}).to_string());
        let changed: ConfigMap = from_value(config("env", "debug"))?;

        let pass = Trial::new().with(&changed).pass(operator, &app).await?;
        assert!(restarted(&pass.get("web")?).is_some());
        let pass = Trial::new().pass(operator, &app).await?;
        assert!(pass.writes().is_empty(), "{:?}", pass.writes());
        assert_eq!(pass.result?, Action::Done);
        Ok(())
    }
}
