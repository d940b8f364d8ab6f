use std::{any::Any, sync::Arc};

use parking_lot::Mutex;

/// One value of each type. There are few, so a scan beats a map.
#[derive(Default)]
pub(crate) struct Slots(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Slots {
    pub(crate) fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        find(&self.0.lock())
    }

    pub(crate) fn get_or_default<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut slots = self.0.lock();
        find(&slots).unwrap_or_else(|| {
            let value = Arc::<T>::default();
            slots.push(value.clone());
            value
        })
    }

    pub(crate) fn insert<T: Any + Send + Sync>(&self, value: T) {
        let mut slots = self.0.lock();
        slots.retain(|slot| !slot.is::<T>());
        slots.push(Arc::new(value));
    }

    pub(crate) fn remove<T: Any>(&self) {
        self.0.lock().retain(|slot| !slot.is::<T>());
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

fn find<T: Any + Send + Sync>(slots: &[Arc<dyn Any + Send + Sync>]) -> Option<Arc<T>> {
    slots
        .iter()
        .find(|slot| slot.is::<T>())?
        .clone()
        .downcast()
        .ok()
}
