//! A model server with one primary, and replicas of an operator that runs a task for it.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use lapstrake::{
    Settings,
    layers::schedule::{Cron, Run, Window},
    prelude::*,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};

use crate::{handler::Foo, server::Server};

pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const HOUR: Duration = Duration::from_secs(3600);

/// How a piece of the user's code behaves.
#[derive(Clone, Copy, Default)]
pub(super) enum Mood {
    #[default]
    Works,
    Fails,
    Panics,
    Hangs,
}

impl Mood {
    async fn act(self) -> Result<()> {
        match self {
            Self::Works => Ok(()),
            Self::Fails => Err("out of order".into()),
            Self::Panics => panic!("out of order"),
            Self::Hangs => std::future::pending().await,
        }
    }
}

/// One call of the task.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) run: Run,
    pub(super) replica: &'static str,
    /// The true time of the call, whatever the replica's clock showed.
    pub(super) at: Timestamp,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) cron: Option<Cron>,
    pub(super) window: Option<Window>,
    pub(super) task: Mood,
    pub(super) handler: Mood,
    pub(super) has_leases: bool,
    /// How far the clocks of all replicas are from the true time.
    pub(super) step: SignedDuration,
    pub(super) calls: Vec<Call>,
    /// When the handler ran, and how it found the window.
    pub(super) reconciles: Vec<(Timestamp, String)>,
}

#[derive(Clone)]
pub(super) struct Site {
    pub(super) server: Server,
    pub(super) state: Arc<Mutex<State>>,
    start: Timestamp,
    origin: Instant,
}

impl Site {
    pub(super) fn new(start: &str, cron: Cron) -> Self {
        Self::seeded(0, start, cron)
    }

    pub(super) fn seeded(seed: u64, start: &str, cron: Cron) -> Self {
        let server = Server::new(seed);
        let metadata = json!({"name": "a", "namespace": "default"});
        let primary = json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "metadata": metadata, "spec": {}});
        server.state().put("foos", primary);
        let state = State {
            cron: Some(cron),
            ..State::default()
        };
        Self {
            server,
            state: Arc::new(Mutex::new(state)),
            start: start.parse().unwrap(),
            origin: Instant::now(),
        }
    }

    fn now(&self) -> Timestamp {
        self.start + self.origin.elapsed()
    }

    pub(super) async fn until(&self, time: &str) {
        let time: Timestamp = time.parse().unwrap();
        sleep_until(self.origin + self.start.duration_until(time).unsigned_abs()).await;
    }

    /// Changes the primary's schedule, along with its spec.
    pub(super) async fn reschedule(&self, cron: Option<Cron>) {
        self.state.lock().cron = cron;
        let mut primary = self.primary();
        primary["spec"]["value"] = primary["metadata"]["generation"].clone();
        self.server.state().put("foos", primary);
        sleep(Duration::from_secs(10)).await;
    }

    pub(super) fn primary(&self) -> Value {
        self.server.state().get("foos", "a").unwrap()
    }

    /// Returns the scheduled time of each call, as the day of the month and the time in UTC.
    pub(super) fn runs(&self) -> Vec<String> {
        let calls = self.calls().into_iter();
        calls.map(|call| short(call.run.scheduled())).collect()
    }

    pub(super) fn calls(&self) -> Vec<Call> {
        self.state.lock().calls.clone()
    }

    pub(super) fn start(&self) -> JoinHandle<()> {
        self.start_replica("only", SignedDuration::ZERO)
    }

    /// Starts a replica whose clock is off by `skew`. Aborting the returned task kills the replica.
    pub(super) fn start_replica(
        &self,
        replica: &'static str,
        skew: SignedDuration,
    ) -> JoinHandle<()> {
        let [a, b, c, d, e] = [(); 5].map(|()| self.clone());
        let task = move |_, run, _| {
            let at = a.now();
            let mut state = a.state.lock();
            state.calls.push(Call { run, replica, at });
            state.task.act()
        };
        let handler = move |_: Arc<Foo>, cx: Context| {
            let window = cx.window("maintenance").unwrap().to_string();
            let mut state = b.state.lock();
            state.reconciles.push((b.now(), window));
            let work = state.handler.act();
            async { work.await.map(|()| Action::Done) }
        };
        let schedules = ScheduleLayer::<Foo>::new()
            .task("backup", move |_| c.state.lock().cron.clone(), task)
            .window("maintenance", move |_| d.state.lock().window.clone())
            .clock(move || e.now() + skew + e.state.lock().step);
        let stack = ServiceBuilder::new()
            .layer(ReadAfterWriteLayer::new())
            .layer(OwnEventsLayer::new())
            .layer(RetryLayer::new())
            .layer(StatusLayer::new().ready_condition())
            .timeout(5 * MINUTE)
            .layer(schedules);
        let controller = Controller::new("operator", self.server.client()).namespaces(["default"]);
        let mut settings = Settings::default();
        settings.tolerant = true;
        settings.leader_elect = self.state.lock().has_leases;
        let pipeline = controller.build(stack, handler).unwrap();
        let operator = pipeline.into_operator().settings(settings);
        tokio::spawn(async move { operator.run_until(std::future::pending()).await.unwrap() })
    }
}

pub(super) fn short(time: Timestamp) -> String {
    time.strftime("%d %H:%M").to_string()
}
