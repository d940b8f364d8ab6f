//! A small map whose keys are types.

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;

/// A thread-safe collection that holds at most one value of each type.
///
/// It is expected to hold only a few values, so scanning a vector is faster than using a map.
#[derive(Default)]
pub(crate) struct Slots(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Slots {
    pub(crate) fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        find(&self.0.lock())
    }

    pub(crate) fn get_or_default<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut slots = self.0.lock();
        if let Some(value) = find(&slots) {
            return value;
        }
        let value = Arc::<T>::default();
        slots.push(value.clone());
        value
    }

    /// Stores `value`, and replaces any earlier value of the same type.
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
    let slot = slots.iter().find(|slot| slot.is::<T>())?;
    slot.clone().downcast().ok()
}
