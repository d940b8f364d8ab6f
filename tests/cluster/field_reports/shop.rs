//! A service outside Kubernetes.

use std::collections::BTreeMap;

use lapstrake::layers::workflow::{External, Found};

use super::*;

/// Holds a value for each resource. A resource's id is the key with which it was created.
#[derive(Default)]
pub(super) struct Shop(Mutex<BTreeMap<String, String>>);

impl Shop {
    pub(super) fn ids(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    /// Returns a workflow that keeps the primary's value in one resource.
    pub(super) fn flow(&'static self) -> Flow {
        let mut flow = Flow::new();
        flow.external("database", (), self, |primary, ()| {
            Ok(primary.spec.value.clone())
        });
        flow
    }
}

impl External for &'static Shop {
    type Spec = String;
    type Live = String;

    async fn fetch(&self, key: &str, id: Option<&str>) -> Result<Option<Found<String>>> {
        let id = id.unwrap_or(key);
        let value = self.0.lock().get(id).cloned();
        Ok(value.map(|value| Found::new(id, value)))
    }

    async fn create(&self, key: &str, value: &String) -> Result<String> {
        self.0.lock().insert(key.into(), value.clone());
        Ok(key.into())
    }

    async fn update(&self, id: &str, value: &String) -> Result<()> {
        self.0.lock().insert(id.into(), value.clone());
        Ok(())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.0.lock().remove(id);
        Ok(())
    }
}
