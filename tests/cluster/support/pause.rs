use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio_util::sync::CancellationToken;

use super::{leak, until};

/// A place in a handler where passes wait until the test lets them go.
#[derive(Default)]
pub(crate) struct Pause {
    arrivals: AtomicUsize,
    released: CancellationToken,
}

impl Pause {
    pub(crate) fn new() -> &'static Self {
        leak(Self::default())
    }

    pub(crate) async fn here(&self) {
        self.arrivals.fetch_add(1, SeqCst);
        self.released.cancelled().await;
    }

    pub(crate) fn arrivals(&self) -> usize {
        self.arrivals.load(SeqCst)
    }

    pub(crate) async fn reached(&self) {
        until("a pass to reach the pause", || self.arrivals() > 0).await;
    }

    pub(crate) fn release(&self) {
        self.released.cancel();
    }
}
