//! Workflows.

mod conditions;
mod declaring;
mod deletion;
mod dependents;
mod external;
mod failures;
mod garbage;
mod keeping;
mod once;
mod pruning;
mod readiness;
mod remote;
mod unread_status;

use crate::support::*;

type Flow = WorkflowLayer<Foo>;

/// A desired ConfigMap that holds the primary's value, whatever it comes after.
fn copy<A>(name: &'static str) -> impl Fn(&Foo, A) -> ConfigMap {
    move |object, _| config_map(name, &object.spec.value)
}

/// As many ConfigMaps as the primary's count, each with its value.
fn many<A>(object: &Foo, _: A) -> Vec<ConfigMap> {
    (0..object.spec.count.unwrap_or(0))
        .map(|index| config_map(&format!("item-{index}"), &object.spec.value))
        .collect()
}

fn is_on(object: &Foo) -> bool {
    object.spec.value != "off"
}

impl World {
    async fn holds(&self, name: &str, value: &str) -> ConfigMap {
        self.wait_for(name, |found| value_of(found) == value)
            .await
            .unwrap()
    }

    async fn delete_for_good(&self, name: &str) {
        self.delete::<Foo>(name).await;
        self.wait_gone::<Foo>(name).await.unwrap();
    }

    /// The names that the operator has asked to delete, in order.
    fn deletes(&self) -> Vec<String> {
        self.traffic()
            .requests()
            .into_iter()
            .filter(|request| request.verb == "delete")
            .map(|request| request.name)
            .collect()
    }
}
