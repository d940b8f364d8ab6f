//! Chooses how many requests may be in flight. This is a state machine with no I/O.
//!
//! Each refusal takes one off the limit, so one burst of refusals leaves exactly the number that the
//! server took on. A refused request has to wait for seconds, so the limit is raised seldom while
//! raising it fails, and in steps that double while it succeeds.

use std::time::Duration;

use tokio::time::Instant;

/// The time without a refusal after which the limit is first raised. It doubles with each raise that
/// ends in a refusal, up to the second value.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const MOST_PATIENCE: Duration = Duration::from_secs(16);
/// The time between raises that follow each other with no refusal.
const RAISE_PERIOD: Duration = Duration::from_millis(500);
/// Each slot that is added may cost a refusal, so it must be earned by this many admitted requests.
const ADMITTED_PER_SLOT: usize = 20;
/// The limit is lifted once it has grown beyond this, or after this long without a refusal.
const HIGHEST_LIMIT: usize = 1024;
const LIFTED_AFTER: Duration = Duration::from_secs(60);

/// The limit on requests in flight. There is none until the first refusal.
#[derive(Default)]
pub(super) struct Window(Option<Limited>);

struct Limited {
    limit: usize,
    /// What the next raise adds. It is more than one if there has been a raise since the last refusal.
    step: usize,
    /// How many requests have been admitted since the limit last changed.
    admitted: usize,
    patience: Duration,
    refused_at: Instant,
    raise_at: Instant,
}

impl Window {
    pub(super) fn limit(&self) -> Option<usize> {
        self.0.as_ref().map(|limited| limited.limit)
    }

    /// Lifts a limit that no refusal has confirmed for long. The clock is read only under a limit.
    pub(super) fn expire(&mut self, now: impl FnOnce() -> Instant) {
        self.0
            .take_if(|limited| now() >= limited.refused_at + LIFTED_AFTER);
    }

    /// Notes that the server has taken a request on.
    pub(super) fn admitted(&mut self, now: impl FnOnce() -> Instant) {
        let Some(limited) = &mut self.0 else {
            return;
        };
        let now = now();
        limited.admitted += 1;
        if now < limited.raise_at || limited.admitted < limited.step * ADMITTED_PER_SLOT {
            return;
        }
        limited.limit += limited.step;
        limited.step *= 2;
        limited.admitted = 0;
        limited.raise_at = now + RAISE_PERIOD;
        self.0.take_if(|limited| limited.limit > HIGHEST_LIMIT);
    }

    /// Notes that the server has refused one of `crowd` requests that were in flight together.
    pub(super) fn refused(&mut self, crowd: usize, now: Instant) {
        let has_been_raised = self.0.as_ref().is_some_and(|limited| limited.step > 1);
        self.lower_to(self.at_most(crowd).saturating_sub(1), has_been_raised, now);
    }

    /// Halves the limit, because the server has refused a request that must get through.
    pub(super) fn make_room(&mut self, crowd: usize, now: Instant) {
        self.lower_to(self.at_most(crowd).div_ceil(2), true, now);
    }

    fn at_most(&self, crowd: usize) -> usize {
        self.limit().map_or(crowd, |limit| limit.min(crowd))
    }

    fn lower_to(&mut self, limit: usize, waits_longer: bool, now: Instant) {
        let mut patience = (self.0.as_ref()).map_or(FIRST_PATIENCE, |limited| limited.patience);
        if waits_longer {
            patience = MOST_PATIENCE.min(patience * 2);
        }
        self.0 = Some(Limited {
            limit: limit.max(1),
            step: 1,
            admitted: 0,
            patience,
            refused_at: now,
            raise_at: now + patience,
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A client that always has `demand` requests to make, in rounds that each take `latency`.
    struct Client {
        window: Window,
        now: Instant,
        demand: usize,
        latency: Duration,
    }

    impl Client {
        /// Runs against a server with `seats` for `time`. Returns how many requests were admitted and
        /// how many refused, and how many a client that knew the seats would have had admitted.
        fn run(&mut self, seats: usize, time: Duration) -> [usize; 3] {
            let end = self.now + time;
            let [mut admitted, mut refused, mut ideal] = [0; 3];
            while self.now < end {
                self.window.expire(|| self.now);
                let sent = self.window.at_most(self.demand);
                assert!(sent >= 1);
                for in_flight in (seats + 1..=sent).rev() {
                    self.window.refused(in_flight, self.now);
                    refused += 1;
                }
                self.now += self.latency;
                for _ in 0..sent.min(seats) {
                    self.window.admitted(|| self.now);
                    admitted += 1;
                }
                ideal += self.demand.min(seats);
            }
            [admitted, refused, ideal]
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_limit_follows_the_seats_with_few_refusals_and_goes_with_the_last_of_them(
            phases in prop::collection::vec(1..40usize, 1..4),
            demand in 1..200usize,
            millis in 10..200u64,
        ) {
            let mut client = Client {
                window: Window::default(),
                now: Instant::now(),
                demand,
                latency: Duration::from_millis(millis),
            };
            for seats in phases {
                client.run(seats, LIFTED_AFTER * 2);
                let [admitted, refused, ideal] = client.run(seats, LIFTED_AFTER);
                prop_assert!(refused * 10 < admitted, "{refused} for {admitted}");
                prop_assert_eq!(admitted, ideal);
            }
            client.run(demand, LIFTED_AFTER + client.latency * 2);
            prop_assert_eq!(client.window.limit(), None);
        }
    }

    #[test]
    fn a_refusal_of_an_urgent_request_halves_the_limit() {
        let mut window = Window::default();
        let limits = [(); 5].map(|()| {
            window.make_room(12, Instant::now());
            window.limit()
        });
        assert_eq!(limits, [6, 3, 2, 1, 1].map(Some));
    }
}
