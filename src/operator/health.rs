//! Reports whether an operator is ready, and which of its watches or pollers are failing.

use std::fmt;

use k8s_openapi::api::core::v1::Namespace;

use crate::{
    cache::Watch,
    error::{Error, ErrorKind},
    object::Kind,
    pass::ControllerState,
};

/// The health of an operator at one moment, as [`Operator::health`](crate::Operator::health)
/// returns it.
///
/// Its `Display` output is the body of the `/readyz` endpoint.
#[derive(Clone, Debug, Default)]
#[doc(alias = "readiness")]
#[non_exhaustive]
pub struct Health {
    /// Whether the operator is running.
    pub running: bool,
    /// Whether this replica may reconcile, because it holds the Lease or leader election is off.
    /// Under [`balance`](crate::Settings::balance), that is so for every replica that works.
    pub leading: bool,
    /// Whether the webhooks' Service should send reviews to this replica, as `/readyz/webhooks`
    /// reports. That takes a trusted certificate, and it ends when shutdown begins.
    pub serves_webhooks: bool,
    /// An entry for each watch and poller of each controller, for the Lease, for the webhooks'
    /// certificate, for any client
    /// whose credentials the API server has recently refused, and for a runtime that is frozen.
    pub sources: Vec<SourceHealth>,
    /// An entry for each [leader task](crate::Operator::leader_task) that this replica runs when it
    /// leads. A failing task does not make the operator unready.
    pub tasks: Vec<TaskHealth>,
}

/// The state of one [leader task](crate::Operator::leader_task).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskHealth {
    /// The task's name.
    pub name: String,
    /// Whether a call of the task is in progress.
    pub running: bool,
    /// How many calls have failed in a row. The count is reset when a call succeeds or has run for
    /// a minute, and when the term of leadership ends.
    pub failures: u32,
    /// The message of the last failure, or `None` if `failures` is 0.
    pub error: Option<String>,
    /// What the task last [reported](crate::TaskContext::report) in its latest term of leadership.
    pub progress: Option<String>,
}

/// The health of one thing that an operator depends on: a watch, a poller, a client or the Lease.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceHealth {
    /// The name of the controller that uses the source. For the Lease, this is the operator's name.
    pub controller: String,
    /// A description of the source, such as `ConfigMap in namespace default`.
    pub source: String,
    /// Whether the source works, and how it is failing if it does not.
    pub state: SourceState,
    /// The message of the source's last error, or `None` if the source is not failing now.
    pub error: Option<String>,
}

/// Whether a watch, a poller, a client or the Lease is working.
///
/// The state of a watch depends on its connection and not on the age of its last event, because a
/// healthy watch of an idle kind can be silent for over ten minutes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SourceState {
    /// The source is working.
    Healthy,
    /// The watched kind is optional, and the cluster does not have it. The operator is still ready.
    NotInstalled,
    /// The watch has not completed its first list yet.
    Unsynced,
    /// The API server refused the credentials, or they lack an RBAC permission.
    Forbidden,
    /// The source's last attempt failed for a reason other than credentials or RBAC permissions.
    #[doc(alias = "disconnected")]
    OutOfContact,
}

impl Health {
    /// Returns `true` if the operator is running and has no [`faults`](Self::faults). A healthy
    /// standby replica is ready, although it does not hold the Lease.
    pub fn is_ready(&self) -> bool {
        self.running && self.faults().next().is_none()
    }

    /// Returns the sources that are unsynced, forbidden or disconnected.
    pub fn faults(&self) -> impl Iterator<Item = &SourceHealth> {
        self.sources.iter().filter(|source| {
            !matches!(
                source.state,
                SourceState::Healthy | SourceState::NotInstalled
            )
        })
    }
}

impl SourceHealth {
    /// Describes one source. If the source has a `failure`, that error decides its state.
    pub(super) fn new(
        controller: &str,
        source: String,
        failure: Option<&Error>,
        state_without_failure: SourceState,
    ) -> Self {
        let state = match failure.map(Error::kind) {
            None => state_without_failure,
            Some(ErrorKind::Forbidden) => SourceState::Forbidden,
            Some(_) => SourceState::OutOfContact,
        };
        Self {
            controller: controller.into(),
            source,
            state,
            error: failure.map(ToString::to_string),
        }
    }

    /// Describes the watches, the pollers and the client of `controller`, sorted by description.
    pub(super) fn all_of(controller: &ControllerState) -> Vec<Self> {
        let mut sources = Vec::new();
        let awaits_namespaces = controller.sources.awaits_namespaces();
        for watch in controller.sources.view().all() {
            let status = watch.status();
            let state = if !is_synced(watch, awaits_namespaces) {
                SourceState::Unsynced
            } else if status.absent {
                SourceState::NotInstalled
            } else {
                SourceState::Healthy
            };
            sources.push(Self::new(
                &controller.name,
                watch.scope().to_string(),
                status.failure.as_deref(),
                state,
            ));
        }
        for poller in &controller.polls {
            let failure = poller
                .failure()
                .map(|message| Error::new(ErrorKind::Poll, message));
            sources.push(Self::new(
                &controller.name,
                format!("poller {}", poller.poll.name),
                failure.as_ref(),
                SourceState::Healthy,
            ));
        }
        // An open watch keeps working after its credentials expire, so the watches alone would not
        // show that the API server is answering new requests with 401.
        if let Some(refusal) = controller.cluster.recent_unauthorized() {
            sources.push(Self::new(
                &controller.name,
                "its client".into(),
                Some(&refusal),
                SourceState::Healthy,
            ));
        }
        sources.sort_by(|a, b| a.source.cmp(&b.source));
        sources
    }
}

/// Returns `true` if `watch` has completed its first list.
///
/// While its controller `awaits_namespaces`, a watch of Namespaces does not count as synced. It
/// stands in for the watches in the selected namespaces, which do not exist yet.
pub(super) fn is_synced(watch: &Watch, awaits_namespaces: bool) -> bool {
    let stands_in = awaits_namespaces && watch.scope().kind == Kind::of::<Namespace>();
    !stands_in && watch.status().synced
}

impl SourceState {
    /// Returns the words by which `/readyz` and the inspector show this state.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::NotInstalled => "not installed",
            Self::Unsynced => "unsynced",
            Self::Forbidden => "forbidden",
            Self::OutOfContact => "out of contact",
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let summary = if !self.running {
            "not running"
        } else if !self.is_ready() {
            "not ready"
        } else if self.leading {
            "ready"
        } else {
            "ready, standing by"
        };
        f.write_str(summary)?;
        for fault in self.faults() {
            let state = fault.state.label();
            write!(f, "\n{}: {} is {state}", fault.controller, fault.source)?;
            if let Some(error) = &fault.error {
                write!(f, ": {error}")?;
            }
        }
        for task in &self.tasks {
            if let Some(error) = &task.error {
                write!(f, "\ntask {} is failing: {error}", task.name)?;
            }
        }
        Ok(())
    }
}
