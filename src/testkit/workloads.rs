//! Runs Kubernetes' own workload controllers on a control plane.

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use tokio::sync::OnceCell;

use super::{ControlPlane, failed};
use crate::error::Error;

/// The controllers that create, protect and clean up after pods. The node lifecycle controller is
/// left out, because it would evict the pods of the stand-in kubelet, which sends no heartbeats.
const CONTROLLERS: [&str; 13] = [
    "cronjob-controller",
    "daemonset-controller",
    "deployment-controller",
    "disruption-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "replicaset-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "ttl-after-finished-controller",
];

/// The default limit of 20 requests a second would make tests that run side by side wait.
const FLAGS: [&str; 2] = ["--kube-api-qps=500", "--kube-api-burst=1000"];

impl ControlPlane {
    /// Returns a second control plane that all tests in this process share, on which the
    /// [workload controllers](Self::start_workload_controllers) run. It is started on first use.
    ///
    /// # Errors
    ///
    /// Fails as [`start`](Self::start) and
    /// [`start_workload_controllers`](Self::start_workload_controllers) do. The next call then
    /// tries again.
    pub async fn shared_with_workloads() -> Result<&'static Self, Error> {
        static SHARED: OnceCell<ControlPlane> = OnceCell::const_new();
        let start = || async {
            let plane = Self::start(&[]).await?;
            plane.start_workload_controllers().await?;
            Ok(plane)
        };
        SHARED.get_or_try_init(start).await
    }

    /// Starts kube-controller-manager with the controllers that workloads need, and waits until
    /// they are running. For their pods to run, add a [kubelet](super::Sandbox::kubelet).
    ///
    /// These are the controllers of Deployments, ReplicaSets, StatefulSets, DaemonSets, Jobs,
    /// CronJobs, PodDisruptionBudgets, Namespaces and ServiceAccounts, the protection of claims
    /// that are in use, and the garbage collectors.
    ///
    /// They act on every namespace, so do not start them on the [shared](Self::shared) control
    /// plane. The garbage collector takes up to 30 seconds to notice a CRD that is installed later.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if kube-controller-manager is
    /// missing, is already running with other controllers, exits, or is not running within four
    /// minutes. If it is missing, the message says how to get it.
    pub async fn start_workload_controllers(&self) -> Result<(), Error> {
        self.ensure_no_other_controllers(&CONTROLLERS)?;
        self.start_controller_manager(&CONTROLLERS, &FLAGS)?;
        // The controllers share their informers, which start when all controllers have started.
        // The work of any one controller therefore shows that all of them are running.
        let accounts = Api::<ServiceAccount>::namespaced(self.client().await?, "default");
        let has_worked = || async {
            accounts.get("default").await?;
            Ok(())
        };
        self.wait_while_running("kube-controller-manager to start", has_worked)
            .await
            .map_err(failed("start the workload controllers"))
    }
}
