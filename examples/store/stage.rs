//! The cluster in which the story is played, and a record of what has run in it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, CustomResourceExt, ResourceExt, api::ListParams};
use lapstrake::{
    Object,
    testkit::{ControlPlane, Kubelet, PodFate, Sandbox},
};
use parking_lot::Mutex;
use serde_json::Value;

use super::operator::Store;

/// An image that cannot be pulled.
pub(crate) const BAD_IMAGE: &str = "example.com/store:typo";

/// The name under which the test kit installs the operator's manifests.
pub(crate) const OPERATOR: &str = "operator-under-test";

/// Starts a control plane with the workload controllers.
pub(crate) async fn start_cluster() -> Result<ControlPlane> {
    let plane = ControlPlane::start(&[]).await?;
    // The garbage collector is slow to notice a CRD that is installed after it has started.
    let sandbox = Sandbox::on(&plane).await?;
    sandbox.apply_yaml(include_str!("cluster.yaml")).await?;
    sandbox.install_crd(&Store::crd()).await?;
    plane.start_workload_controllers().await?;
    Ok(plane)
}

/// A namespace with a stand-in kubelet.
pub(crate) struct Stage {
    pub(crate) sandbox: Sandbox,
    /// Every pod that the kubelet has been given, in order.
    started: Arc<Mutex<Vec<Pod>>>,
    /// What identifies the password and each claim, by their names, as they were first seen.
    pub(crate) first_seen: Mutex<BTreeMap<String, Value>>,
    _kubelet: Kubelet,
}

impl Stage {
    pub(crate) async fn on(plane: &ControlPlane) -> Result<Self> {
        let sandbox = Sandbox::on(plane).await?;
        let started = Arc::<Mutex<Vec<Pod>>>::default();
        let record = started.clone();
        let rule = move |pod: &Pod| {
            let mut record = record.lock();
            if !record.iter().any(|earlier| earlier.uid() == pod.uid()) {
                record.push(pod.clone());
            }
            if image_of(pod) == BAD_IMAGE {
                PodFate::Pending
            } else {
                PodFate::healthy(pod)
            }
        };
        Ok(Self {
            _kubelet: sandbox.kubelet(rule).await?,
            sandbox,
            started,
            first_seen: Mutex::default(),
        })
    }

    /// Returns the names of the store's members that have been started with `image`, in order.
    pub(crate) fn members_started(&self, image: &str) -> Vec<String> {
        let started = self.started.lock();
        let members = started.iter().filter(|pod| job_of(pod).is_none());
        members
            .filter(|pod| image_of(pod) == image)
            .map(ResourceExt::name_any)
            .collect()
    }

    /// Returns the names of the Jobs that have run and whose names have `word`, in order. A Job
    /// that has run twice is listed twice.
    pub(crate) fn jobs_started(&self, word: &str) -> Vec<String> {
        let started = self.started.lock();
        let jobs = started.iter().filter_map(job_of);
        jobs.filter(|name| name.contains(word)).cloned().collect()
    }

    /// Lists the objects of one kind that `labels` selects in the stage's namespace, apart from
    /// those of the operator's own manifests.
    pub(crate) async fn list<K>(&self, labels: &str) -> Result<Vec<K>>
    where
        K: Object<Scope = k8s_openapi::NamespaceResourceScope>,
    {
        let api = Api::<K>::default_namespaced(self.sandbox.admin());
        let mut objects = api.list(&ListParams::default().labels(labels)).await?.items;
        objects.retain(|object| !object.name_any().starts_with(OPERATOR));
        Ok(objects)
    }
}

fn image_of(pod: &Pod) -> &str {
    let container = pod.spec.as_ref().and_then(|spec| spec.containers.first());
    container
        .and_then(|container| container.image.as_deref())
        .unwrap_or_default()
}

fn job_of(pod: &Pod) -> Option<&String> {
    pod.labels().get("batch.kubernetes.io/job-name")
}
