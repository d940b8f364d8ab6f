//! Serves one replica's webhooks, from before its caches have synced until after it has drained.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::super::{Health, Operator, Run, SourceHealth, SourceState};
use crate::{
    error::Error,
    object::Cluster,
    webhook::{Certificates, Server},
};

/// The webhook server of a running operator. Dropping it stops the server as a crash would.
pub(crate) struct Serving {
    pub(crate) server: Server,
    certificates: Arc<Certificates>,
    _maintenance: AbortOnDropHandle<Infallible>,
    /// Whether the API server needs this server in order to list the operator's own kinds.
    pub(in super::super) converts: bool,
    linger: Duration,
    /// Whether the replica has been able to take reviews at some time.
    has_served: AtomicBool,
    is_stopping: AtomicBool,
}

/// The replicas behind the test kit's stand-in for a Service.
#[derive(Default)]
pub(crate) struct Replicas(pub(crate) Mutex<Vec<Weak<Run>>>);

impl Serving {
    /// Starts the server and the upkeep of its certificate. Returns `None` if `operator` has no
    /// webhook, or makes a dry run.
    pub(in super::super) fn start(
        operator: &Operator,
        cluster: &Cluster,
    ) -> Result<Option<Self>, Error> {
        let settings = &operator.settings;
        if operator.webhooks.is_empty() || settings.dry_run {
            return Ok(None);
        }
        let mut plan = operator.certificate_plan(settings, operator.client.default_namespace())?;
        let mut address = settings.webhooks.address;
        let mut linger = settings.webhooks.linger;
        // The test kit's Service finds each replica by itself, and drops it with no delay.
        if let Some((_, service)) = &operator.test_service {
            address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
            linger = linger.min(Duration::from_secs(1));
            plan.trusters = operator.webhooks.trusters(service);
            plan.service = service.clone();
        }

        let certificates = Arc::new(Certificates::default());
        let server = Server::start(address, operator.webhooks.endpoints(), certificates.clone())?;
        let maintenance = certificates.clone().maintain(cluster.clone(), plan);
        Ok(Some(Self {
            server,
            certificates,
            _maintenance: AbortOnDropHandle::new(tokio::spawn(maintenance)),
            converts: operator.webhooks.converts(),
            linger,
            has_served: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        }))
    }

    /// Returns `true` if the Service should send reviews to this replica.
    ///
    /// A validator may read the caches, so a replica waits until it `has_started`. But a list that
    /// `is_failing` may be waiting for this very replica to convert its objects. Once a replica
    /// serves, a broken watch does not stop it, because that would refuse every write in the cluster.
    pub(in super::super) fn is_ready(&self, has_started: bool, is_failing: bool) -> bool {
        if self.is_stopping.load(Relaxed) || !self.certificates.is_ready() {
            return false;
        }
        if has_started || (self.converts && is_failing) {
            self.has_served.store(true, Relaxed);
        }
        self.has_served.load(Relaxed)
    }

    pub(in super::super) fn certificate_health(&self, operator: &str) -> SourceHealth {
        let state = if self.certificates.is_ready() {
            SourceState::Healthy
        } else {
            SourceState::Unsynced
        };
        let failure = self.certificates.failure();
        let source = "its webhook certificate".into();
        SourceHealth::new(operator, source, failure.as_deref(), state)
    }

    /// Describes the server and each webhook for the inspector.
    pub(in super::super) fn summary(&self, health: &Health) -> Value {
        let activities = self.server.activities();
        json!({
            "serving": health.serves_webhooks,
            "error": self.certificates.failure().map(|error| error.to_string()),
            "each": activities.iter().map(|activity| activity.summary()).collect::<Value>(),
        })
    }

    /// Runs `work`, which ends some time after `stop` is cancelled, and then closes the server.
    ///
    /// The API server goes on sending reviews until it has heard that the pod is terminating, so the
    /// server lingers. It also outlasts `work`, whose last writes may need this replica's webhooks.
    pub(in super::super) async fn outlast<T>(
        &self,
        work: impl Future<Output = T>,
        stop: &CancellationToken,
    ) -> T {
        let work = async {
            let result = work.await;
            stop.cancel();
            result
        };
        let linger = async {
            stop.cancelled().await;
            self.is_stopping.store(true, Relaxed);
            self.server.stop_keeping_alive();
            if self.certificates.is_ready() {
                sleep(self.linger).await;
            }
        };
        let (result, ()) = tokio::join!(work, linger);
        self.server.close().await;
        result
    }
}
