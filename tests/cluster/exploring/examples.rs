//! The examples pass the explorer. `copy_secret`, `freeze` and `restart` have tests in their own
//! files, and are explored there.

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../../examples/hello.rs"]
mod hello;

#[allow(dead_code, reason = "only the third release is explored")]
#[path = "../../../examples/versions"]
mod versions {
    mod api;
    pub(super) mod releases;
}

#[allow(dead_code, reason = "the demo is not played")]
#[path = "../../../examples/webpage"]
mod webpage {
    mod journal;
    pub(super) mod operator;
    mod page;
}

use tokio::sync::OnceCell;

use super::*;
use crate::{
    postgres::{self, Postgres},
    stateful::store,
};

/// Runs an exploration on the control plane that these tests share, and prints its report. The
/// examples' CRDs and the store's default StorageClass would disturb other tests.
async fn passes(explorer: Explorer<'_>) {
    static PLANE: OnceCell<ControlPlane> = OnceCell::const_new();
    let start = || async { ControlPlane::start(&[]).await.unwrap() };
    match explorer.on(PLANE.get_or_init(start).await).await {
        Ok(report) => println!("{report}"),
        Err(error) => panic!("{error}"),
    }
}

/// Returns a scenario in which the primary `a` of `kind` is given each of `specs` in turn.
fn with_specs(kind: &str, specs: impl IntoIterator<Item = Value>) -> Scenario {
    specs.into_iter().fold(Scenario::new(), |scenario, spec| {
        let primary = json!({"apiVersion": "example.com/v1", "kind": kind,
            "metadata": {"name": "a"}, "spec": spec});
        scenario.apply(primary.to_string())
    })
}

#[tokio::test]
async fn hello_passes() {
    let specs = ["world", "moon"].map(|name| json!({"name": name}));
    passes(explore(hello::operator, with_specs("Hello", specs))).await;
}

#[tokio::test]
async fn site_passes() {
    passes(site::exploration()).await;
}

#[tokio::test]
async fn versions_passes() {
    let specs = ["a.example.com", "b.example.com"];
    let specs = specs.map(|name| json!({"hostname": name, "replicas": 1}));
    passes(explore(
        versions::releases::third,
        with_specs("Site", specs),
    ))
    .await;
}

#[tokio::test]
#[ignore = "needs a minute or more"]
async fn webpage_passes() {
    use webpage::operator::{IMAGE, build};

    let specs = [("one", 1), ("two", 2)];
    let specs = specs.map(|(html, replicas)| json!({"html": html, "replicas": replicas}));
    let build = |client| Ok(build(client, IMAGE, None)?);
    let monitors = include_str!("../../../examples/webpage/monitor-crd.yaml");
    passes(explore(build, with_specs("WebPage", specs)).given(monitors)).await;
}

#[tokio::test]
#[ignore = "needs a minute or more"]
async fn store_passes() {
    // The edit enlarges the volume, which replaces the StatefulSet, and migrates the data.
    let specs = [("1Gi", 1), ("2Gi", 2)].map(|(storage, schema)| {
        json!({"image": "example.com/store:1", "replicas": 1, "storage": storage, "schema": schema})
    });
    let build = |client| Ok(store::operator::build(client)?);
    let cluster = include_str!("../../../examples/store/cluster.yaml");
    let explorer = explore(build, with_specs("Store", specs)).given(cluster);
    // There are nearly 200 plans, and other tests run beside them.
    passes(explorer.time_limit(HOUR)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_passes() {
    let server = Arc::new(Postgres::start().await);
    let url = postgres::url(server.port);
    let build = move |client| postgres::operator::build(client, &url, Duration::from_secs(60));
    // Each run's role and database are named after its namespace.
    let specs = [5, 10].map(|limit| json!({"name": "$NAMESPACE", "connectionLimit": limit}));
    let read = move |namespace: String| {
        let server = server.clone();
        async move {
            let query = "SELECT 'role with limit ' || rolconnlimit FROM pg_roles WHERE rolname = $1
                UNION SELECT 'database' FROM pg_database WHERE datname = $1 ORDER BY 1";
            let rows = server.admin.query(query, &[&namespace]).await?;
            Ok(rows.iter().map(|row| row.get::<_, String>(0)).collect())
        }
    };
    passes(explore(build, with_specs("Database", specs)).outside(read)).await;
}
