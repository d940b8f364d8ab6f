//! Keeps a ConfigMap for each page of a `Book`, and deletes none while its own namespace has the ConfigMap `freeze`.
//!
//! Only the operator's deletes are held. A foreground deletion of a `Book` is the garbage collector's work.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, api::ObjectMeta};
use lapstrake::{Declaration, layers::retry::permanent, prelude::*, write::Body};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const FREEZE: &str = "freeze";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Book", namespaced, status = "BookStatus")]
struct BookSpec {
    /// The text of each page, by name.
    pages: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct BookStatus {
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

/// The layer: in a freeze, deletes from below it fail, and other writes go through.
async fn freeze<K: Object>(mut req: Request<K>, next: Next<K>) -> Result<Action> {
    let frozen = !req.context().list::<ConfigMap>().related_by(FREEZE).await?.is_empty();
    if frozen {
        req.wrap_writes(async |write, inner| match write.body() {
            // No retry is needed: the end of the freeze brings a pass.
            Body::Delete(_) => Err(permanent(format!("{} stays in a freeze", write.target())).into()),
            _ => inner.send(write).await,
        });
    }
    next.run(req).await
}

/// What the layer watches, and where it must stand. Each primary hears when the ConfigMap goes.
fn freeze_declaration(namespace: &str) -> Declaration {
    Declaration::new(FREEZE)
        .watches(FREEZE, Source::<ConfigMap>::new().one(Key::new(Some(namespace), FREEZE)))
        .above("FinalizerLayer", "a cleanup would delete in a freeze")
        .above("WorkflowLayer", "dependents would be deleted in a freeze")
}

fn pages(book: &Book, (): ()) -> Vec<ConfigMap> {
    let page = |(name, text): (&String, &String)| ConfigMap {
        metadata: ObjectMeta { name: Some(format!("{}-{name}", book.name_any())), ..Default::default() },
        data: Some([("text".into(), text.clone())].into()),
        ..Default::default()
    };
    book.spec.pages.iter().map(page).collect()
}

fn operator(client: Client) -> Result<Operator> {
    let mut flow = WorkflowLayer::<Book>::new();
    // Otherwise a deleted book's pages are left to the garbage collector, which no layer can stop.
    flow.apply("pages", (), pages).delete_in_order();
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .layer(StatusLayer::new())
        .timeout(Duration::from_secs(30))
        .layer(from_fn(freeze::<Book>).declare(freeze_declaration(client.default_namespace())))
        .layer(FinalizerLayer::new("example.com/pages"))
        .layer(flow);
    let books = Controller::<Book>::new("books", client).build(stack, no_handler)?;
    Ok(books.into_operator().crd(Book::crd()))
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    Cli::parse().execute(operator).await
}

#[cfg(test)]
mod tests {
    use kube::Api;
    use lapstrake::testkit::{Sandbox, Trial};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn book(pages: Value) -> Value {
        json!({"apiVersion": "example.com/v1", "kind": "Book", "metadata": {"name": "log"}, "spec": {"pages": pages}})
    }

    fn marker() -> Value {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": FREEZE}})
    }

    fn is_held(book: &Book) -> bool {
        book.status.iter().flat_map(|status| &status.conditions).any(|ready| ready.message.contains("in a freeze"))
    }

    #[tokio::test]
    async fn deletes_wait_for_the_end_of_a_freeze() -> Result<()> {
        let sandbox = Sandbox::new().await?;
        let operator = sandbox.install(operator).await?;
        tokio::spawn(operator.run_until(std::future::pending()));
        let maps = Api::<ConfigMap>::default_namespaced(sandbox.admin());

        // A page that is dropped stays, while a new one is written.
        sandbox.apply(&book(json!({"a": "one"}))).await?;
        sandbox.apply(&marker()).await?;
        sandbox.assert_settled(&operator).await?;
        sandbox.apply(&book(json!({"b": "two"}))).await?;
        sandbox.wait_for("log", is_held).await?;
        maps.get("log-a").await?;
        maps.get("log-b").await?;
        sandbox.delete::<ConfigMap>(FREEZE).await?;
        sandbox.wait_gone::<ConfigMap>("log-a").await?;

        // So does a book that is deleted, with its pages.
        sandbox.apply(&marker()).await?;
        sandbox.assert_settled(&operator).await?;
        sandbox.delete::<Book>("log").await?;
        sandbox.wait_for("log", is_held).await?;
        maps.get("log-b").await?;
        sandbox.delete::<ConfigMap>(FREEZE).await?;
        sandbox.wait_gone::<ConfigMap>("log-b").await?;
        sandbox.wait_gone::<Book>("log").await?;
        Ok(sandbox.assert_settled(&operator).await?)
    }

    #[tokio::test]
    async fn the_layer_refuses_a_delete_only_in_a_freeze() -> Result<()> {
        fn shredder(client: Client) -> Result<Operator> {
            let stack = ServiceBuilder::new().layer(from_fn(freeze::<Book>).declare(freeze_declaration("default")));
            let shred = async |book: Arc<Book>, cx: Context| cx.delete::<Book>(&book).await.map(|_| Action::Done);
            Ok(Controller::new("shredder", client).build(stack, shred)?.into_operator())
        }
        let (book, marker): (Book, ConfigMap) = (from_value(book(json!({})))?, from_value(marker())?);

        assert_eq!(Trial::new().pass(shredder, &book).await?.writes(), ["delete books log"]);
        let pass = Trial::new().with(&marker).pass(shredder, &book).await?;
        assert!(pass.writes().is_empty());
        assert!(pass.result.is_err());
        Ok(())
    }
}
