//! Shows a custom layer that refuses deletes during a change freeze.
//!
//! The operator keeps a ConfigMap for each page of a `Book`. While its own namespace has a
//! ConfigMap called `freeze`, it still creates and updates pages, but it deletes none.
//!
//! The layer can stop only the operator's own deletes. If a `Book` is deleted with foreground
//! propagation, Kubernetes' garbage collector deletes its pages in spite of the freeze.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, api::ObjectMeta};
use lapstrake::{
    Declaration,
    layers::{finalizer, retry::permanent, workflow},
    prelude::*,
    write::Body,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name of the ConfigMap that announces a freeze. The layer and its watch have this name too.
const FREEZE: &str = "freeze";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Book",
    namespaced,
    status = "BookStatus"
)]
struct BookSpec {
    /// The text of each page, keyed by the name of the page.
    pages: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct BookStatus {
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

/// The custom layer. During a freeze it fails every delete that the layers below it or the handler
/// make, and lets all other writes through.
async fn freeze<K: Object>(mut req: Request<K>, next: Next<K>) -> Result<Action> {
    let markers = req.context().list::<ConfigMap>().related_by(FREEZE).await?;
    let is_frozen = !markers.is_empty();
    if is_frozen {
        req.wrap_writes(async |write, inner| match write.body() {
            // The error is marked as permanent because retrying is pointless. The layer watches the
            // `freeze` ConfigMap, so deleting that ConfigMap triggers a new reconcile.
            Body::Delete(_) => {
                let message = format!("{} stays in a freeze", write.target());
                Err(permanent(message).into())
            }
            _ => inner.send(write).await,
        });
    }
    next.run(req).await
}

/// Declares what the [`freeze`] layer needs from its controller: a watch of the `freeze` ConfigMap
/// in `namespace`, and a place in the stack above the layers that delete.
///
/// Any change to that ConfigMap, including its deletion, triggers a reconcile of every primary.
fn freeze_declaration(namespace: &str) -> Declaration {
    let marker = Source::<ConfigMap>::new().one(Key::new(Some(namespace), FREEZE));
    Declaration::new(FREEZE)
        .watches(FREEZE, marker)
        .above(finalizer::NAME, "a cleanup would delete in a freeze")
        .above(workflow::NAME, "dependents would be deleted in a freeze")
}

/// Returns a ConfigMap for each page of `book`. The second argument would hold the results of the
/// workflow nodes that this one depends on, but there are none.
fn pages(book: &Book, (): ()) -> Vec<ConfigMap> {
    let mut config_maps = Vec::new();
    for (name, text) in &book.spec.pages {
        config_maps.push(ConfigMap {
            metadata: ObjectMeta {
                name: Some(format!("{}-{name}", book.name_any())),
                ..Default::default()
            },
            data: Some([("text".into(), text.clone())].into()),
            ..Default::default()
        });
    }
    config_maps
}

fn operator(client: Client) -> Result<Operator> {
    let mut flow = WorkflowLayer::<Book>::new();
    // With `delete_in_order`, the operator itself deletes the pages of a deleted Book. Without it,
    // the garbage collector would delete them, and no layer can stop the garbage collector.
    flow.apply("pages", (), pages).delete_in_order();

    let declaration = freeze_declaration(client.default_namespace());
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .layer(StatusLayer::new())
        .timeout(Duration::from_secs(30))
        .layer(from_fn(freeze::<Book>).declare(declaration))
        .layer(FinalizerLayer::new("example.com/pages"))
        .layer(flow);
    let controller = Controller::<Book>::new("books", client)
        .strict()
        .build(stack, no_handler)?;
    Ok(controller.into_operator().crd(Book::crd()))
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
    use kube::Api;
    use lapstrake::testkit::{ControlPlane, Sandbox, Scenario, Trial, explore};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn book(pages: Value) -> Value {
        json!({
            "apiVersion": "example.com/v1",
            "kind": "Book",
            "metadata": {"name": "log"},
            "spec": {"pages": pages},
        })
    }

    /// Returns the ConfigMap that announces a freeze.
    fn marker() -> Value {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": FREEZE}})
    }

    /// Returns `true` if the status of `book` reports that the freeze has refused a delete.
    fn is_held(book: &Book) -> bool {
        let Some(status) = &book.status else {
            return false;
        };
        status
            .conditions
            .iter()
            .any(|condition| condition.message.contains("in a freeze"))
    }

    #[tokio::test]
    async fn deletes_wait_for_the_end_of_a_freeze() -> Result<()> {
        let sandbox = Sandbox::new().await?;
        let operator = sandbox.install(operator).await?;
        tokio::spawn(operator.run_until(std::future::pending()));
        let maps = Api::<ConfigMap>::default_namespaced(sandbox.admin());

        // During a freeze, a new page is created, but a page that leaves the spec is not deleted.
        sandbox.apply(&book(json!({"a": "one"}))).await?;
        sandbox.apply(&marker()).await?;
        sandbox.assert_settled(&operator).await?;
        sandbox.apply(&book(json!({"b": "two"}))).await?;
        sandbox.wait_for("log", is_held).await?;
        maps.get("log-a").await?;
        maps.get("log-b").await?;
        sandbox.delete::<ConfigMap>(FREEZE).await?;
        sandbox.wait_gone::<ConfigMap>("log-a").await?;

        // A Book that is deleted during a freeze stays, with its pages, until the freeze ends.
        sandbox.apply(&marker()).await?;
        sandbox.assert_settled(&operator).await?;
        sandbox.delete::<Book>("log").await?;
        sandbox.wait_for("log", is_held).await?;
        maps.get("log-b").await?;
        sandbox.delete::<ConfigMap>(FREEZE).await?;
        sandbox.wait_gone::<ConfigMap>("log-b").await?;
        sandbox.wait_gone::<Book>("log").await?;
        sandbox.assert_settled(&operator).await?;
        Ok(())
    }

    /// Builds an operator that has only the freeze layer, and that tries to delete every Book.
    fn shredder(client: Client) -> Result<Operator> {
        async fn shred(book: Arc<Book>, cx: Context) -> Result<Action> {
            cx.delete::<Book>(&book).await?;
            Ok(Action::Done)
        }

        let layer = from_fn(freeze::<Book>).declare(freeze_declaration("default"));
        let stack = ServiceBuilder::new().layer(layer);
        let controller = Controller::<Book>::new("shredder", client)
            .strict()
            .build(stack, shred)?;
        Ok(controller.into_operator())
    }

    #[tokio::test]
    async fn the_layer_refuses_a_delete_only_in_a_freeze() -> Result<()> {
        let book: Book = from_value(book(json!({})))?;
        let marker: ConfigMap = from_value(marker())?;

        let pass = Trial::new().pass(shredder, &book).await?;
        assert_eq!(pass.writes(), ["delete books log"]);

        let pass = Trial::new().with(&marker).pass(shredder, &book).await?;
        assert!(pass.writes().is_empty());
        assert!(pass.result.is_err());
        Ok(())
    }

    #[tokio::test]
    async fn no_fault_harms_a_book() -> Result<()> {
        // A Book that loses a page in a freeze fails until the freeze ends.
        let scenario = Scenario::new()
            .apply(book(json!({"a": "one"})).to_string())
            .apply(marker().to_string())
            .apply(book(json!({"b": "two"})).to_string())
            .which_is_a_mistake()
            .delete::<ConfigMap>(FREEZE);
        let plane = ControlPlane::shared().await?;
        explore(operator, scenario).on(plane).await?;
        Ok(())
    }
}
