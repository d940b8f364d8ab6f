//! Watches the pods and the claims of one namespace, and makes the requests that they need.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    pin::pin,
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim, Pod};
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde_json::json;
use tokio::{sync::Notify, time::sleep};

use super::{
    PodFate, claims,
    pods::{self, NODE},
    status::NODE_IP,
    step::{apply, merge},
};
use crate::{
    error::Error,
    object::{Cluster, Key, Kind},
};

/// How long to wait before repeating a request that the API server could not answer.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// How many watch events are taken in at once. Only the last state of each object is acted on.
const EVENT_BATCH: usize = 256;

/// Creates the Node to which pods are bound, and reports it as ready. The pod garbage collector
/// would delete pods whose node does not exist.
pub(super) async fn register_node(admin: &Cluster) -> Result<(), Error> {
    let kind = Kind::of::<Node>();
    let key = Key::new(None, NODE);
    let labels = json!({"kubernetes.io/hostname": NODE, "kubernetes.io/os": "linux"});
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE, "labels": labels}});
    apply(admin, &kind, &node).await?;
    let status = json!({"status": {
        "addresses": [{"type": "InternalIP", "address": NODE_IP}],
        "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
    }});
    merge(admin, &kind, &key, Some("status"), &status).await?;
    // Admission taints a new Node as not ready, which would keep DaemonSets away from it.
    merge(admin, &kind, &key, None, &json!({"spec": {"taints": null}})).await
}

/// Serves `namespace` until a request is refused, and returns that error.
pub(super) async fn serve(
    admin: &Cluster,
    namespace: &str,
    rule: impl FnMut(&Pod) -> PodFate,
    recheck: &Notify,
) -> Error {
    let pod_api = Api::<Pod>::namespaced(admin.client().clone(), namespace);
    let claim_api = Api::<PersistentVolumeClaim>::namespaced(admin.client().clone(), namespace);
    let pod_events = watcher(pod_api, watcher::Config::default()).default_backoff();
    let claim_events = watcher(claim_api, watcher::Config::default()).default_backoff();
    let mut pod_events = pin!(pod_events.ready_chunks(EVENT_BATCH));
    let mut claim_events = pin!(claim_events.ready_chunks(EVENT_BATCH));

    let mut server = Server {
        admin,
        rule,
        pods: Mirror::default(),
        claims: Mirror::default(),
        troubles: Troubles::default(),
    };
    loop {
        let must_retry = !server.pods.due.is_empty() || !server.claims.due.is_empty();
        tokio::select! {
            Some(events) = pod_events.next() => server.pods.take_in(events, &mut server.troubles),
            Some(events) = claim_events.next() => {
                server.claims.take_in(events, &mut server.troubles);
                server.pods.mark_due(is_unscheduled);
            }
            () = recheck.notified() => server.pods.mark_due(|_| true),
            () = sleep(RETRY_DELAY), if must_retry => {}
        }
        if let Err(error) = server.serve_due().await {
            return error;
        }
    }
}

fn is_unscheduled(pod: &Pod) -> bool {
    let spec = pod.spec.as_ref();
    spec.is_none_or(|spec| spec.node_name.is_none())
}

struct Server<'a, R> {
    admin: &'a Cluster,
    rule: R,
    pods: Mirror<Pod>,
    claims: Mirror<PersistentVolumeClaim>,
    troubles: Troubles,
}

impl<R: FnMut(&Pod) -> PodFate> Server<'_, R> {
    /// Takes the next step for each object that is due. The watch event of that step makes the
    /// object due again.
    async fn serve_due(&mut self) -> Result<(), Error> {
        let kind = Kind::of::<PersistentVolumeClaim>();
        for name in mem::take(&mut self.claims.due) {
            let Some(claim) = self.claims.objects.get(&name) else {
                continue;
            };
            let claim = json!(claim);
            for step in claims::next_steps(&claim) {
                let result = step.send(self.admin, &kind, &claim).await;
                if self.troubles.needs_retry(result)? {
                    self.claims.due.insert(name);
                    break;
                }
            }
        }

        let kind = Kind::of::<Pod>();
        for name in mem::take(&mut self.pods.due) {
            let Some(typed) = self.pods.objects.get(&name) else {
                continue;
            };
            let pod = json!(typed);
            let claims = &self.claims.objects;
            let is_usable = |name: &str| claims::is_usable(&json!(claims.get(name)));
            let Some(step) = pods::next_step(&pod, is_usable, || (self.rule)(typed)) else {
                continue;
            };
            let result = step.send(self.admin, &kind, &pod).await;
            if self.troubles.needs_retry(result)? {
                self.pods.due.insert(name);
            }
        }
        Ok(())
    }
}

/// The objects of one kind, as their watch has shown them.
#[derive(Default)]
struct Mirror<K> {
    objects: BTreeMap<String, K>,
    /// The names of the objects that may need a request.
    due: BTreeSet<String>,
}

impl<K: ResourceExt> Mirror<K> {
    fn take_in(&mut self, events: Vec<watcher::Result<Event<K>>>, troubles: &mut Troubles) {
        for event in events {
            match event {
                Ok(Event::Init) => self.objects.clear(),
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    self.due.insert(object.name_any());
                    self.objects.insert(object.name_any(), object);
                }
                Ok(Event::Delete(object)) => _ = self.objects.remove(&object.name_any()),
                Ok(Event::InitDone) => {}
                Err(error) => troubles.report(error.to_string()),
            }
        }
    }

    fn mark_due(&mut self, is_due: impl Fn(&K) -> bool) {
        let due = self.objects.iter().filter(|(_, object)| is_due(object));
        self.due.extend(due.map(|(name, _)| name.clone()));
    }
}

/// The failures that may pass, such as those of a test that stops the API server.
#[derive(Default)]
struct Troubles {
    reported: BTreeSet<String>,
}

impl Troubles {
    /// Prints `message`, unless it has been printed before.
    fn report(&mut self, message: String) {
        if !self.reported.contains(&message) {
            eprintln!("lapstrake: the kubelet will try again: {message}");
            self.reported.insert(message);
        }
    }

    /// Returns whether a request that ended with `result` must be repeated. Fails if the API server
    /// has refused the request for good.
    fn needs_retry(&mut self, result: Result<(), Error>) -> Result<bool, Error> {
        let Err(error) = result else {
            return Ok(false);
        };
        match error.code() {
            // The object has changed or gone, and a watch event will say how.
            Some(404 | 409) => Ok(false),
            // No pod can be bound in a namespace that is being deleted.
            Some(403) if is_namespace_terminating(&error) => Ok(false),
            None | Some(408 | 429 | 500..) => {
                self.report(error.to_string());
                Ok(true)
            }
            Some(_) => Err(error),
        }
    }
}

fn is_namespace_terminating(error: &Error) -> bool {
    let details = error.status().and_then(|status| status.details.as_ref());
    details.is_some_and(|details| {
        let mut causes = details.causes.iter();
        causes.any(|cause| cause.reason == "NamespaceTerminating")
    })
}
