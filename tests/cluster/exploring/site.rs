//! The exploration of `examples/site`, which a test and a benchmark share.

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../../examples/site/main.rs"]
mod example;

use lapstrake::testkit::{Explorer, Scenario, explore};
use serde_json::json;

/// The example has no CRD of its own, because the operators that it is compared with share one.
const CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sites.bench.example.com}
spec:
  group: bench.example.com
  scope: Namespaced
  names: {kind: Site, plural: sites}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
";

/// Returns an exploration in which a Site is created, edited and deleted.
pub(crate) fn exploration() -> Explorer<'static> {
    let site = |html: &str, replicas: i32| {
        let site = json!({"apiVersion": "bench.example.com/v1", "kind": "Site",
            "metadata": {"name": "a"}, "spec": {"html": html, "replicas": replicas}});
        site.to_string()
    };
    let scenario = Scenario::new().apply(site("one", 1)).apply(site("two", 2));
    explore(example::operator, scenario).given(CRD)
}
