//! The node that moves the pods of a StatefulSet to its current template, one at a time.
//!
//! The node stores nothing. Each pod's revision label says whether it has been replaced, so a
//! rollout goes on from where it was after a crash or a failover.

mod members;
mod plan;
mod work;

use std::{fmt, sync::Arc};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use lapstrake::{BoxError, Context, Object, Result};

use super::{After, NodeBuilder, Readiness, WorkflowLayer, add::parent_values, spec::Role};
use work::RolloutWork;

type RankFn = dyn Fn(&Pod) -> i64 + Send + Sync;
type HealthCheck = dyn Fn(&Pod) -> Readiness + Send + Sync;
type Hook = dyn Fn(Arc<Pod>, Context) -> BoxFuture<'static, Result<Readiness>> + Send + Sync;

/// Says which StatefulSet a [`rollout`](WorkflowLayer::rollout) node updates, and how.
#[must_use]
pub struct Rollout {
    set: Arc<StatefulSet>,
    rank: Option<Box<RankFn>>,
    health_checks: Vec<Box<HealthCheck>>,
    before_eviction: Option<Box<Hook>>,
}

impl Rollout {
    /// Updates the pods of `set`, from the highest ordinal to the lowest. A member is healthy once
    /// its pod has been ready for the set's `minReadySeconds`.
    pub fn of(set: Arc<StatefulSet>) -> Self {
        Self {
            set,
            rank: None,
            health_checks: Vec::new(),
            before_eviction: None,
        }
    }

    /// Updates the members with a lower `rank` first. The rank is a number or a `bool`, so a
    /// function that returns `true` for the leader puts the leader last.
    ///
    /// The ranks are asked for again before each eviction, so they may change during a rollout.
    pub fn order_by<R: Into<i64>>(
        mut self,
        rank: impl Fn(&Pod) -> R + Send + Sync + 'static,
    ) -> Self {
        self.rank = Some(Box::new(move |pod| rank(pod).into()));
        self
    }

    /// Adds a check that a ready pod must also pass to count as healthy, such as that it has caught
    /// up with its leader. A check that returns [`Readiness::Failed`] for an updated member fails
    /// the node.
    pub fn healthy_when<R: Into<Readiness>>(
        mut self,
        check: impl Fn(&Pod) -> R + Send + Sync + 'static,
    ) -> Self {
        self.health_checks
            .push(Box::new(move |pod| check(pod).into()));
        self
    }

    /// Calls `prepare` when it is a member's turn, and evicts the member only once `prepare` returns
    /// `true` or [`Readiness::Ready`]. Use it to hand over leadership, or to drain connections.
    ///
    /// `prepare` is called again until the eviction succeeds, so it must be idempotent. It is not
    /// called in a dry run, or for a member that is down.
    pub fn before_eviction<F, R, E>(
        mut self,
        prepare: impl Fn(Arc<Pod>, Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, E>> + Send + 'static,
        R: Into<Readiness>,
        E: Into<BoxError>,
    {
        self.before_eviction = Some(Box::new(move |pod, cx| {
            let preparing = prepare(pod, cx).map_ok(|ready| ready.into());
            preparing.map_err(|error| error.into()).boxed()
        }));
        self
    }
}

impl fmt::Debug for Rollout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rollout")
            .field("set", &self.set.metadata.name)
            .finish_non_exhaustive()
    }
}

impl<K: Object> WorkflowLayer<K> {
    /// Adds a node that **evicts** the outdated pods of a StatefulSet one at a time, so that
    /// Kubernetes creates them again from the current template. The set's update strategy must be
    /// `OnDelete`. The node is ready when every member is updated and healthy.
    ///
    /// A member is evicted only while all the others are healthy, and only if no PodDisruptionBudget
    /// objects. The rollout stops for as long as an updated member is unhealthy. An outdated member
    /// that is down goes first, so that a corrected template repairs what a bad one broke. A member
    /// is down if a container of it is not running, or if it has been unready for a minute.
    ///
    /// Do not give the StatefulSet's own node a readiness check, which would block this node just
    /// when a bad member has to be replaced.
    ///
    /// ```
    /// use lapstrake::{layers::workflow::Rollout, prelude::*};
    /// # use lapstrake::k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Service as App};
    /// # fn database(_: &App, _: ()) -> StatefulSet { StatefulSet::default() }
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// let db = flow.apply("db", (), database).node();
    /// flow.rollout("upgrade", db, |_, db| {
    ///     Rollout::of(db).order_by(|pod| pod.labels().contains_key("example.com/leader"))
    /// });
    /// ```
    pub fn rollout<A: After>(
        &mut self,
        name: impl Into<String>,
        after: A,
        rollout: impl Fn(&K, A::Given) -> Rollout + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, ()> {
        let parents = after.nodes();
        let work = RolloutWork {
            describe: Box::new(move |primary, values| {
                Ok(rollout(primary, parent_values(&after, values)?))
            }),
        };
        self.add_node(name.into(), parents, Role::Step, work)
    }
}
