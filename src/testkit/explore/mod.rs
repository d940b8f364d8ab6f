//! Searches for the crash and staleness bugs in an operator, by playing one scenario under many faults.
//!
//! [`search`] makes the clean runs, has [`plans`] derive faults from them, and has [`run`] play the
//! scenario once for each. [`judge`] compares the recordings, and [`report`] words the result.

mod edits;
mod fault;
mod judge;
mod plans;
mod recording;
mod report;
mod run;
mod scenario;
mod search;
mod state;

use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use kube::Client;
use serde_json::Value;

use super::ControlPlane;
use crate::{
    error::{Error, Result},
    operator::Operator,
};
pub use fault::Fault;
pub use report::Exploration;
pub use scenario::Scenario;
pub use state::ClusterState;

/// The environment variable that names the one plan to run.
const REPLAY: &str = "LAPSTRAKE_REPLAY";

type Build = dyn Fn(Client) -> Result<Operator> + Send + Sync;
type Outside = dyn Fn(String) -> BoxFuture<'static, Result<Value>> + Send + Sync;
type Predicate<T> = dyn Fn(&T) -> bool + Send + Sync;

/// Plays `scenario` on the operator that `build` returns, first undisturbed and then once for each
/// [`Fault`] at each place where it could strike, and fails if any run ends badly.
///
/// ```no_run
/// use lapstrake::{
///     prelude::*,
///     serde_json::json,
///     testkit::{Scenario, explore},
/// };
/// # type Site = lapstrake::k8s_openapi::api::core::v1::ConfigMap;
/// # fn operator(_: Client) -> Result<Operator> { unimplemented!() }
///
/// # async fn test() -> Result<()> {
/// let scenario = Scenario::new()
///     .apply("{apiVersion: example.com/v1, kind: Site, metadata: {name: a}, spec: {replicas: 1}}")
///     .patch::<Site>("a", json!({"spec": {"replicas": 3}}));
/// explore(operator, scenario).await?;
/// # Ok(()) }
/// ```
///
/// Each run has a namespace of its own, which is the default namespace of the client that `build` is
/// given, and ends by deleting the scenario's primaries. `build` is called again after each crash, so
/// whatever it creates is forgotten then, and whatever it captures is not.
///
/// # Errors
///
/// Awaiting the result fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit), and the whole
/// report as its message, if a run has failed or if the time limit has left plans untried. It also
/// fails if the scenario cannot be played at all. [`Explorer::report`] returns the report instead.
pub fn explore(
    build: impl Fn(Client) -> Result<Operator> + Send + Sync + 'static,
    scenario: Scenario,
) -> Explorer<'static> {
    let subject = Subject {
        build: Box::new(build),
        given: Vec::new(),
        outside: None,
        becomes_ready: Box::new(|_| true),
    };
    let thread = std::thread::current();
    Explorer {
        subject,
        scenario,
        rules: Rules::default(),
        plane: None,
        skipped: Vec::new(),
        generated: None,
        concurrency: 4,
        time_limit: Duration::from_secs(600),
        replay: std::env::var(REPLAY).ok(),
        // The test harness names each thread after its test.
        test: thread.name().filter(|name| *name != "main").map(Into::into),
    }
}

/// An exploration that has not started yet. Give it options, and then await it.
#[must_use = "an exploration does nothing until it is awaited"]
pub struct Explorer<'a> {
    subject: Subject,
    scenario: Scenario,
    rules: Rules,
    plane: Option<&'a ControlPlane>,
    skipped: Vec<Fault>,
    /// The seed and the number of the edits that are drawn from the schema.
    generated: Option<(u64, usize)>,
    concurrency: usize,
    time_limit: Duration,
    replay: Option<String>,
    /// The name of the test that is exploring, for the line that replays a failure.
    test: Option<String>,
}

/// The operator, and the world that it is run in.
struct Subject {
    build: Box<Build>,
    /// The YAML texts that are applied once, before all runs.
    given: Vec<String>,
    outside: Option<Box<Outside>>,
    becomes_ready: Box<Predicate<Value>>,
}

/// What the user has added to the oracles, and taken from them.
#[derive(Default)]
struct Rules {
    always: Vec<(String, Arc<Predicate<ClusterState>>)>,
    at_rest: Vec<(String, Arc<Predicate<ClusterState>>)>,
    /// Each exception's pattern for objects, and the path of its field.
    ignored: Vec<(String, String)>,
}

impl Explorer<'_> {
    /// Runs on `plane`, instead of a control plane that is started for this exploration. It must have
    /// no kube-controller-manager, because the explorer plays the part of that.
    pub fn on(self, plane: &ControlPlane) -> Explorer<'_> {
        Explorer {
            plane: Some(plane),
            ..self
        }
    }

    /// Applies `yaml` once, before all runs. Use it for what the cluster is expected to have, such as
    /// other operators' CRDs or a StorageClass. The operator's own CRDs are installed anyway.
    pub fn given(mut self, yaml: impl Into<String>) -> Self {
        self.subject.given.push(yaml.into());
        self
    }

    /// Includes state outside the cluster in every comparison.
    ///
    /// `read` is given a run's namespace, and describes what that run has made, for example in a fake
    /// of a cloud's API. Runs overlap, so the fake must keep them apart. After the primaries have been
    /// deleted, the description must be what it was at the start.
    pub fn outside<F>(mut self, read: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Value>> + Send + 'static,
    {
        self.subject.outside = Some(Box::new(move |namespace| read(namespace).boxed()));
        self
    }

    /// Chooses which workloads become ready. `is_healthy` is given each as JSON, once for each of its
    /// generations. By default every workload becomes ready, and every Job completes.
    pub fn ready_if(mut self, is_healthy: impl Fn(&Value) -> bool + Send + Sync + 'static) -> Self {
        self.subject.becomes_ready = Box::new(is_healthy);
        self
    }

    /// Adds an invariant that no write of the operator may turn from true to false.
    pub fn always(
        mut self,
        name: impl Into<String>,
        holds: impl Fn(&ClusterState) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.rules.always.push((name.into(), Arc::new(holds)));
        self
    }

    /// Adds an invariant that must hold whenever the operator has come to rest.
    pub fn at_rest(
        mut self,
        name: impl Into<String>,
        holds: impl Fn(&ClusterState) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.rules.at_rest.push((name.into(), Arc::new(holds)));
        self
    }

    /// Makes an exception for a field that may differ, such as a count of attempts.
    ///
    /// `object` and `field` are written as the report prints them, as in `sites/a` and
    /// `status.attempts`. A `*` at the end of `object` stands for any text. The exception covers all
    /// that is below `field`. An empty `field` covers the object itself: whether it exists, how often
    /// it is created, and whether it is left behind.
    pub fn ignore(mut self, object: impl Into<String>, field: impl Into<String>) -> Self {
        self.rules.ignored.push((object.into(), field.into()));
        self
    }

    /// Also tries `count` edits that are drawn from the schema of the primary's CRD. The same `seed`
    /// always gives the same edits.
    ///
    /// Each edit changes one field of the spec after the scenario's last step, and is then undone. The
    /// operator may fail on an edit, but it may not panic, and it must recover. If it does not fail, it
    /// must end as it would for a new primary with that spec. A field of the spec that you
    /// [`ignore`](Self::ignore) is not edited.
    pub fn generated_specs(mut self, seed: u64, count: usize) -> Self {
        self.generated = Some((seed, count));
        self
    }

    /// Leaves out one kind of fault. The report says so.
    pub fn skip(mut self, fault: Fault) -> Self {
        self.skipped.push(fault);
        self
    }

    /// Sets how many runs are made at once. The default is 4. Runs that would disturb each other, such
    /// as those with cluster-scoped objects, are made one at a time whatever this says.
    pub fn concurrency(mut self, runs: usize) -> Self {
        self.concurrency = runs.max(1);
        self
    }

    /// Sets the time after which no further plan is started. The default is ten minutes. An
    /// exploration that runs out of time fails.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Runs only the plan that a report has called `plan`, as the variable `LAPSTRAKE_REPLAY` does.
    pub fn replay(mut self, plan: impl Into<String>) -> Self {
        self.replay = Some(plan.into());
        self
    }

    /// Makes the exploration, and returns its report whether or not it has passed.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the control plane or the
    /// operator cannot be started, if a step of the scenario is refused in a clean run, if the
    /// operator writes nothing at all, or if the plan to replay does not exist.
    pub async fn report(self) -> Result<Exploration, Error> {
        search::search(&self).await
    }
}

impl<'a> IntoFuture for Explorer<'a> {
    type Output = Result<Exploration, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move { self.report().await?.into_result() }.boxed()
    }
}

impl fmt::Debug for Explorer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Explorer")
            .field("scenario", &self.scenario)
            .finish_non_exhaustive()
    }
}
