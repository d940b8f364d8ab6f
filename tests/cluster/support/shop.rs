//! A service outside Kubernetes, for the tests of external nodes.

use std::collections::BTreeMap;

use lapstrake::layers::workflow::{External, Found};

use super::*;

/// A service that gives ids, and finds a resource by its key only if `by_key`. Otherwise keys make `create` idempotent.
#[derive(Default)]
pub(crate) struct Shop {
    /// Key and value, by id.
    pub(crate) things: Mutex<BTreeMap<String, (String, String)>>,
    pub(crate) calls: Mutex<Vec<&'static str>>,
    pub(crate) by_key: bool,
    pub(crate) refuses_deletes: AtomicBool,
    pub(crate) lags: AtomicBool,
}

impl Shop {
    pub(crate) fn new(by_key: bool) -> &'static Self {
        leak(Self {
            by_key,
            ..Self::default()
        })
    }

    pub(crate) fn contents(&self) -> Vec<String> {
        self.things
            .lock()
            .iter()
            .map(|(id, (_, value))| format!("{id}={value}"))
            .collect()
    }

    pub(crate) fn count(&self, call: &str) -> usize {
        self.calls
            .lock()
            .iter()
            .filter(|other| **other == call)
            .count()
    }

    pub(crate) fn flow(&'static self) -> WorkflowLayer<Foo> {
        let mut flow = WorkflowLayer::<Foo>::new();
        flow.external("thing", (), self, |object, ()| {
            Ok(object.spec.value.clone())
        });
        flow
    }
}

impl External for &'static Shop {
    type Spec = String;
    type Live = String;

    async fn fetch(&self, key: &str, id: Option<&str>) -> Result<Option<Found<String>>> {
        let things = self.things.lock();
        let found = things.iter().find(|(other, (its_key, _))| {
            id.map_or(self.by_key && its_key == key, |id| id == *other)
        });
        Ok(found
            .filter(|_| !self.lags.load(SeqCst))
            .map(|(id, (_, value))| Found::new(id, value.clone())))
    }

    async fn create(&self, key: &str, value: &String) -> Result<String> {
        self.calls.lock().push("create");
        let mut things = self.things.lock();
        let repeated = things
            .iter()
            .find(|(_, (its_key, _))| !self.by_key && its_key == key)
            .map(|(id, _)| id.clone());
        let id = repeated.unwrap_or_else(|| self.count("create").to_string());
        things.insert(id.clone(), (key.into(), value.clone()));
        Ok(id)
    }

    async fn update(&self, id: &str, value: &String) -> Result<()> {
        self.calls.lock().push("update");
        self.things
            .lock()
            .get_mut(id)
            .ok_or("no such thing")?
            .1
            .clone_from(value);
        Ok(())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        if self.refuses_deletes.load(SeqCst) {
            return Err("closed".into());
        }
        self.calls.lock().push("delete");
        self.things.lock().remove(id);
        Ok(())
    }
}
