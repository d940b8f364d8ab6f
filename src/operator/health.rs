use std::fmt;

use crate::{
    error::{Error, ErrorKind},
    pass::ControllerState,
};

/// How an operator stands, from [`Operator::health`](crate::Operator::health). It displays as the text of `/readyz`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Health {
    /// Whether it is running.
    pub running: bool,
    /// Whether it may run passes: it holds the Lease, or there is no election.
    pub leading: bool,
    /// Every watch and poller of every controller, the Lease, and any client whose credentials were just refused.
    pub sources: Vec<SourceHealth>,
}

/// How one source stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceHealth {
    /// The name of its controller or, for the Lease, of the operator.
    pub controller: String,
    /// As in `ConfigMap in namespace default`.
    pub source: String,
    /// Its state.
    pub state: SourceState,
    /// The last failure, while it lasts.
    pub error: Option<String>,
}

/// The state of a source. It follows the connection and not the age of the last event, since an idle kind can be
/// silent for over ten minutes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SourceState {
    /// It works.
    Healthy,
    /// Its kind is optional and not installed, which is no fault.
    NotInstalled,
    /// Its first list is not in yet.
    Unsynced,
    /// The server refuses it.
    Forbidden,
    /// Its last attempt failed in some other way.
    OutOfContact,
}

impl Health {
    /// Whether it is running and no source is at fault. A healthy standby is ready.
    pub fn is_ready(&self) -> bool {
        self.running && self.faults().next().is_none()
    }

    /// The sources that are unsynced, forbidden or out of contact.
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
    pub(super) fn new(
        controller: &str,
        source: String,
        failure: Option<&Error>,
        otherwise: SourceState,
    ) -> Self {
        let state = failure.map_or(otherwise, |error| match error.kind() {
            ErrorKind::Forbidden => SourceState::Forbidden,
            _ => SourceState::OutOfContact,
        });
        Self {
            controller: controller.into(),
            source,
            state,
            error: failure.map(ToString::to_string),
        }
    }

    pub(super) fn all_of(controller: &ControllerState) -> Vec<Self> {
        let mut sources = Vec::new();
        for watch in controller.sources.view().all() {
            let status = watch.status();
            let state = match (status.synced, status.absent) {
                (false, _) => SourceState::Unsynced,
                (true, true) => SourceState::NotInstalled,
                (true, false) => SourceState::Healthy,
            };
            sources.push(Self::new(
                &controller.name,
                watch.scope().to_string(),
                status.failure.as_deref(),
                state,
            ));
        }
        for state in &controller.polls {
            let failure = state
                .failure()
                .map(|message| Error::new(ErrorKind::Poll, message));
            sources.push(Self::new(
                &controller.name,
                format!("poller {}", state.poll.name),
                failure.as_ref(),
                SourceState::Healthy,
            ));
        }
        if let Some(refusal) = controller.cluster.refusal() {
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

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.running, self.is_ready(), self.leading) {
            (false, ..) => "not running",
            (true, false, _) => "not ready",
            (true, true, true) => "ready",
            (true, true, false) => "ready, standing by",
        })?;
        for SourceHealth {
            controller,
            source,
            state,
            error,
        } in self.faults()
        {
            let state = match state {
                SourceState::Unsynced => "unsynced",
                SourceState::Forbidden => "forbidden",
                _ => "out of contact",
            };
            write!(f, "\n{controller}: {source} is {state}")?;
            error.iter().try_for_each(|error| write!(f, ": {error}"))?;
        }
        Ok(())
    }
}
