//! Copies the Secret `registry` from the operator's own namespace into every namespace that has the
//! label `example.com/registry=true`.
//!
//! The controller reconciles Namespaces, and not the Secret. Each Namespace owns its copy, so the
//! original Secret is never written to and needs no finalizer.

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::ObjectMeta;
use lapstrake::prelude::*;

/// The name of the original Secret and of each copy.
const SECRET: &str = "registry";
/// The label by which a namespace asks for a copy.
const LABEL: &str = "example.com/registry";

/// Returns the copies that `namespace` should have, which is one or none. `originals` is empty if
/// the original Secret does not exist.
///
/// The workflow deletes a copy that this function no longer returns.
fn copies(namespace: &Namespace, originals: Arc<Vec<Secret>>) -> Vec<Secret> {
    let Some(original) = originals.first() else {
        return Vec::new();
    };
    let label = namespace.labels().get(LABEL);
    let wants_copy = label.is_some_and(|value| value == "true");
    let holds_original = original.metadata.namespace == namespace.metadata.name;
    if !wants_copy || holds_original {
        return Vec::new();
    }
    vec![Secret {
        metadata: ObjectMeta {
            name: Some(SECRET.into()),
            namespace: Some(namespace.name_any()),
            ..Default::default()
        },
        type_: original.type_.clone(),
        data: original.data.clone(),
        ..Default::default()
    }]
}

fn operator(client: Client) -> Result<Operator> {
    let original_key = Key::new(Some(client.default_namespace()), SECRET);
    let original_source = Source::<Secret>::new().one(original_key);

    let mut flow = WorkflowLayer::<Namespace>::new();
    // `read_all` gives an empty list once the original is deleted, so the copies are deleted too.
    // With `read`, the workflow would wait for the original to return, and would keep the copies.
    let originals = flow.read_all("original", (), original_source).node();
    flow.apply("copy", originals, copies).in_all_namespaces();

    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(30))
        .layer(flow);
    // The controller watches every Namespace, without a label selector, because a Namespace that
    // loses the label must still be reconciled in order to delete its copy.
    let namespaces = Source::new().filter(Filter::labels());
    let controller = Controller::<Namespace>::new("copy-secret", client)
        .strict()
        .primaries(namespaces)
        .build(stack, no_handler)?;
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
    use lapstrake::testkit::{Sandbox, Scenario, Trial, explore};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn namespace(name: &str, wants_copy: bool) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": name, "labels": {LABEL: wants_copy.to_string()}},
        })
    }

    fn original(token: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": SECRET},
            "stringData": {"token": token},
        })
    }

    /// Returns a condition that is true of a Secret that holds `token`.
    fn holds(token: &str) -> impl Fn(&Secret) -> bool {
        move |secret| match &secret.data {
            Some(data) => data["token"].0 == token.as_bytes(),
            None => false,
        }
    }

    #[tokio::test]
    async fn copies_follow_the_secret_and_the_labels() -> Result<()> {
        // Each sandbox is a namespace. The operator and the original Secret are in `home`.
        let home = Sandbox::new().await?;
        let a = Sandbox::new().await?;
        let b = Sandbox::new().await?;
        let operator = home.install(operator).await?;
        tokio::spawn(operator.run_until(std::future::pending()));

        // A labelled namespace gets a copy, and the copy follows edits of the original.
        home.apply(&namespace(a.namespace(), true)).await?;
        home.apply(&original("one")).await?;
        a.wait_for(SECRET, holds("one")).await?;
        home.apply(&original("two")).await?;
        a.wait_for(SECRET, holds("two")).await?;

        // When the label moves to another namespace, so does the copy.
        home.apply(&namespace(a.namespace(), false)).await?;
        home.apply(&namespace(b.namespace(), true)).await?;
        a.wait_gone::<Secret>(SECRET).await?;
        b.wait_for(SECRET, holds("two")).await?;
        home.assert_settled(&operator).await?;

        // A deleted copy is restored, but deleting the original deletes the copy.
        b.delete::<Secret>(SECRET).await?;
        b.wait_for(SECRET, holds("two")).await?;
        home.delete::<Secret>(SECRET).await?;
        b.wait_gone::<Secret>(SECRET).await?;
        home.assert_settled(&operator).await?;
        Ok(())
    }

    #[tokio::test]
    async fn only_other_labelled_namespaces_get_a_copy() -> Result<()> {
        let original: Secret = from_value(original("one"))?;
        // In a `Trial`, the operator and the original Secret are in the namespace `default`.
        let cases = [("team", true, 1), ("team", false, 0), ("default", true, 0)];
        for (name, wants_copy, writes) in cases {
            let namespace: Namespace = from_value(namespace(name, wants_copy))?;
            let pass = Trial::new()
                .with(&original)
                .pass(operator, &namespace)
                .await?;
            assert_eq!(pass.writes().len(), writes, "{name}: {:?}", pass.result);
            pass.result?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn no_fault_leaves_a_wrong_copy() -> Result<()> {
        let scenario = Scenario::new()
            .apply(original("one").to_string())
            .apply(namespace("$NAMESPACE-team", true).to_string())
            .apply(original("two").to_string())
            .apply(namespace("$NAMESPACE-team", false).to_string());
        // The operator acts on every namespace, so the exploration starts a control plane of its own.
        explore(operator, scenario).await?;
        Ok(())
    }
}
