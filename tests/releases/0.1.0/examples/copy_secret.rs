//! Copies the Secret `registry` from the operator's own namespace into each one labelled `example.com/registry=true`.
//!
//! The primary is the Namespace. It owns its copy, so the original is never written to and needs no finalizer.

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::ObjectMeta;
use lapstrake::prelude::*;

const SECRET: &str = "registry";
const LABEL: &str = "example.com/registry";

/// One copy or none. The workflow deletes a copy that is no longer returned.
fn copies(namespace: &Namespace, originals: Arc<Vec<Secret>>) -> Vec<Secret> {
    let labelled = namespace.labels().get(LABEL).is_some_and(|value| value == "true");
    let wanted = |original: &&Secret| labelled && original.metadata.namespace != namespace.metadata.name;
    let copy = |original: &Secret| Secret {
        metadata: ObjectMeta { name: Some(SECRET.into()), namespace: Some(namespace.name_any()), ..Default::default() },
        type_: original.type_.clone(),
        data: original.data.clone(),
        ..Default::default()
    };
    originals.iter().filter(wanted).map(copy).collect()
}

fn operator(client: Client) -> Result<Operator> {
    let original = Source::<Secret>::new().one(Key::new(Some(client.default_namespace()), SECRET));
    let mut flow = WorkflowLayer::<Namespace>::new();
    // `read` would wait for a deleted original, and so keep its copies.
    let original = flow.read_all("original", (), original).node();
    flow.apply("copy", original, copies).in_all_namespaces();

    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(30))
        .layer(flow);
    // No selector: a namespace that loses the label still needs a pass, to lose its copy.
    let controller = Controller::new("copy-secret", client).primaries(Source::new().filter(Filter::labels()));
    Ok(controller.build(stack, no_handler)?.into_operator())
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    Cli::parse().execute(operator).await
}

#[cfg(test)]
mod tests {
    use lapstrake::testkit::{Sandbox, Trial};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn namespace(name: &str, wants: bool) -> Value {
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {LABEL: wants.to_string()}}})
    }

    fn original(token: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SECRET}, "stringData": {"token": token}})
    }

    fn holds(token: &str) -> impl Fn(&Secret) -> bool {
        move |copy| copy.data.as_ref().is_some_and(|data| data["token"].0 == token.as_bytes())
    }

    #[tokio::test]
    async fn copies_follow_the_secret_and_the_labels() -> Result<()> {
        let (home, a, b) = (Sandbox::new().await?, Sandbox::new().await?, Sandbox::new().await?);
        let operator = home.install(operator).await?;
        tokio::spawn(operator.run_until(std::future::pending()));

        home.apply(&namespace(a.namespace(), true)).await?;
        home.apply(&original("one")).await?;
        a.wait_for(SECRET, holds("one")).await?;
        home.apply(&original("two")).await?;
        a.wait_for(SECRET, holds("two")).await?;

        home.apply(&namespace(a.namespace(), false)).await?;
        home.apply(&namespace(b.namespace(), true)).await?;
        a.wait_gone::<Secret>(SECRET).await?;
        b.wait_for(SECRET, holds("two")).await?;
        home.assert_settled(&operator).await?;

        b.delete::<Secret>(SECRET).await?;
        b.wait_for(SECRET, holds("two")).await?;
        home.delete::<Secret>(SECRET).await?;
        b.wait_gone::<Secret>(SECRET).await?;
        Ok(home.assert_settled(&operator).await?)
    }

    #[tokio::test]
    async fn only_other_labelled_namespaces_get_a_copy() -> Result<()> {
        let original: Secret = from_value(original("one"))?;
        for (name, wants, writes) in [("team", true, 1), ("team", false, 0), ("default", true, 0)] {
            let namespace: Namespace = from_value(namespace(name, wants))?;
            let pass = Trial::new().with(&original).pass(operator, &namespace).await?;
            assert_eq!(pass.writes().len(), writes, "{name}: {:?}", pass.result);
            pass.result?;
        }
        Ok(())
    }
}
