//! The outermost layer of every test's stack. It counts passes, and answers those of the marker itself.

use std::collections::HashSet;

use lapstrake::Key;

use super::*;

pub(crate) const MARKER: &str = "marker";

#[derive(Default)]
pub(crate) struct Probe {
    pub(crate) begun: AtomicUsize,
    pub(crate) in_flight: Mutex<HashSet<Key>>,
    pub(crate) overlapped: AtomicBool,
    /// The marker as its latest pass saw it, and that pass's context.
    pub(crate) marker: Mutex<Option<(String, Context)>>,
}

impl Probe {
    pub(crate) async fn run<K: Object>(
        &'static self,
        req: Request<K>,
        next: Next<K>,
    ) -> Result<Action> {
        let key = req.snapshot().key().clone();
        if key.name() == MARKER {
            *self.marker.lock() =
                Some((req.snapshot().version().to_string(), req.context().clone()));
            return Ok(Action::Done);
        }
        self.begun.fetch_add(1, SeqCst);
        if !self.in_flight.lock().insert(key.clone()) {
            self.overlapped.store(true, SeqCst);
        }
        let _in_flight = InFlight(self, key);
        next.run(req).await
    }
}

struct InFlight(&'static Probe, Key);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.in_flight.lock().remove(&self.1);
    }
}
