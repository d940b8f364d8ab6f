//! Limits the requests in flight to what a server accepts, once the server has begun to refuse some.

mod window;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use window::Window;

/// A request that takes longer than this gives up its slot. Otherwise a few requests that wait for
/// a slow webhook would hold up all the others.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// How often a waiting request checks whether the limit is to be lifted. Nothing else would end its
/// wait if the slots were held by futures that nobody polls.
const RECHECK_PERIOD: Duration = Duration::from_secs(10);

/// Hands out slots for requests, in the order in which they were asked for.
pub(crate) struct Limiter {
    state: Mutex<State>,
    /// Is told each new limit, or `None` when the limit is lifted.
    report: Box<dyn Fn(Option<usize>) + Send + Sync>,
}

#[derive(Default)]
struct State {
    window: Window,
    in_flight: usize,
    waiting: VecDeque<oneshot::Sender<Slot>>,
}

/// The permission to have one request in flight. Dropping it lets the next request go.
pub(crate) struct Slot {
    limiter: Arc<Limiter>,
    /// How many requests were in flight when this one was let go, with itself.
    crowd: usize,
    is_held: bool,
}

impl State {
    fn has_room(&self) -> bool {
        let limit = self.window.limit();
        limit.is_none_or(|limit| self.in_flight < limit)
    }

    fn take_slot(&mut self, limiter: &Arc<Limiter>) -> Slot {
        self.in_flight += 1;
        Slot {
            limiter: limiter.clone(),
            crowd: self.in_flight,
            is_held: true,
        }
    }
}

impl Limiter {
    pub(crate) fn new(report: impl Fn(Option<usize>) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            report: Box::new(report),
        })
    }

    /// Waits for a slot. There is no wait until the server has refused a request.
    pub(crate) async fn acquire(self: &Arc<Self>) -> Slot {
        let granted = self.update(|state| {
            state.window.expire(Instant::now);
            if state.waiting.is_empty() && state.has_room() {
                return Ok(state.take_slot(self));
            }
            let (sender, receiver) = oneshot::channel();
            state.waiting.push_back(sender);
            Err(receiver)
        });
        match granted {
            Ok(slot) => slot,
            // Few requests wait, so boxing this future keeps the future of every request small.
            Err(receiver) => Box::pin(self.wait_for(receiver)).await,
        }
    }

    async fn wait_for(self: &Arc<Self>, mut receiver: oneshot::Receiver<Slot>) -> Slot {
        loop {
            match timeout(RECHECK_PERIOD, &mut receiver).await {
                Ok(slot) => return slot.unwrap_or_else(|_| self.jump_queue()),
                Err(_) => self.update(|state| state.window.expire(Instant::now)),
            }
        }
    }

    /// Takes a slot at once, even if that exceeds the limit.
    pub(crate) fn jump_queue(self: &Arc<Self>) -> Slot {
        self.update(|state| {
            state.window.expire(Instant::now);
            state.take_slot(self)
        })
    }

    /// Changes the state, and then lets go as many waiting requests as there is room for.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut granted = Vec::new();
        let mut state = self.state.lock();
        let limit = state.window.limit();
        let result = change(&mut state);
        if state.window.limit() != limit {
            (self.report)(state.window.limit());
        }
        while state.has_room()
            && let Some(waiter) = state.waiting.pop_front()
        {
            if !waiter.is_closed() {
                granted.push((waiter, state.take_slot(self)));
            }
        }
        // A slot whose waiter has just gone is dropped, and that takes the lock again.
        drop(state);
        for (waiter, slot) in granted {
            _ = waiter.send(slot);
        }
        result
    }
}

impl Slot {
    /// Awaits `request`, and gives the slot up meanwhile if that takes long.
    pub(crate) async fn hold_during<T>(
        &mut self,
        mut request: impl Future<Output = T> + Unpin,
    ) -> T {
        if let Ok(response) = timeout(LONGEST_HOLD, &mut request).await {
            return response;
        }
        self.release(|_, _| {});
        request.await
    }

    /// Notes that the server has taken the request on, whatever its answer was.
    pub(crate) fn admitted(mut self) {
        self.release(|window, _| window.admitted(Instant::now));
    }

    /// Notes that the server has refused the request for lack of capacity.
    pub(crate) fn refused(mut self) {
        self.release(|window, crowd| window.refused(crowd, Instant::now()));
    }

    /// Notes the same of a request that must get through, so that the others make room for it.
    pub(crate) fn refused_urgent(mut self) {
        self.release(|window, crowd| window.make_room(crowd, Instant::now()));
    }

    /// Frees the slot. `adapt` is told the most requests that are known to have been in flight with it.
    fn release(&mut self, adapt: impl FnOnce(&mut Window, usize)) {
        let was_held = std::mem::take(&mut self.is_held);
        self.limiter.update(|state| {
            adapt(&mut state.window, self.crowd.max(state.in_flight));
            state.in_flight -= usize::from(was_held);
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.is_held {
            self.release(|_, _| {});
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::pending};

    use super::*;

    /// Returns a limiter whose limit is one.
    async fn narrow() -> Arc<Limiter> {
        let limiter = Limiter::new(|_| {});
        limiter.acquire().await.refused();
        limiter
    }

    #[tokio::test(start_paused = true)]
    async fn slots_go_in_order_past_waiters_that_have_gone_and_an_urgent_request_never_waits() {
        let limiter = narrow().await;
        let held = limiter.acquire().await;
        let mut waiters = [(); 3].map(|()| Box::pin(limiter.acquire()));
        for waiter in &mut waiters {
            assert!(waiter.now_or_never().is_none());
        }
        limiter.jump_queue().admitted();
        let [gone, second, mut third] = waiters;
        drop(gone);
        held.admitted();
        assert!((&mut third).now_or_never().is_none());
        // This waiter has been sent the slot, and goes without taking it.
        drop(second);
        assert!(third.now_or_never().is_some());
        assert_eq!(limiter.state.lock().in_flight, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_hangs_gives_up_its_slot() {
        let limiter = narrow().await;
        let mut held = limiter.acquire().await;
        let began = Instant::now();
        tokio::select! {
            () = held.hold_during(pending()) => unreachable!(),
            _ = limiter.acquire() => assert_eq!(began.elapsed(), LONGEST_HOLD),
        }
    }
}
