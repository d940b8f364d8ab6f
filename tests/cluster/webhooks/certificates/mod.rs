//! The webhooks' certificate: how it is made, rotated and trusted, and what it survives.

mod bundles;
mod crds;
mod files;
mod rotation;
mod secret;

use std::net::Ipv4Addr;

use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration as Mutating, ValidatingWebhookConfiguration as Validating,
    },
};
use kube::api::{Api, Patch, PatchParams};
use lapstrake::webhook::{Mutation, Mutator, Review, Validator, Verdict};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{net::TcpStream, task::JoinHandle};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use crate::support::*;

/// The name of the Service and of the Secret.
const NAME: &str = "operator-under-test-webhook";
const VALIDATING: &str = "validatingwebhookconfigurations";
const MUTATING: &str = "mutatingwebhookconfigurations";

async fn validate(review: Review<Foo>) -> Result<Verdict> {
    let is_bad = review.object().spec.value == "bad";
    Ok(Verdict::allow().deny_if(is_bad, "spec.value", "is bad"))
}

/// Copies a number in the value to the count, which shows that the mutator was called.
async fn mutate(review: Review<Foo>) -> Result<Mutation<Foo>> {
    let mut object = review.object().clone();
    object.spec.count = object.spec.value.parse().ok();
    Ok(Mutation::to(object))
}

fn with_webhooks(operator: Operator, line: &str) -> Operator {
    operator
        .settings(flags(line))
        .validator(Validator::new("value", validate))
        .mutator(Mutator::new("count", mutate))
}

fn part(secret: &Secret, name: &str) -> String {
    String::from_utf8(secret.data.as_ref().unwrap()[name].0.clone()).unwrap()
}

/// A client that writes without pause, through both webhooks.
struct Writer {
    stop: CancellationToken,
    task: JoinHandle<(usize, Vec<String>)>,
}

impl Writer {
    async fn start(world: &'static World) -> Self {
        world.create("written").await;
        let api = Api::<Foo>::namespaced(world.admin(), world.namespace());
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let mut requests = 0;
            let mut failures = Vec::new();
            while !stopped.is_cancelled() {
                requests += 1;
                let patch = Patch::Merge(json!({"spec": {"value": requests.to_string()}}));
                match api.patch("written", &PatchParams::default(), &patch).await {
                    Ok(object) => assert_eq!(json!(object.spec.count), json!(requests)),
                    Err(error) => failures.push(error.to_string()),
                }
            }
            (requests, failures)
        });
        Self { stop, task }
    }

    /// Asserts that no request has failed, and returns how many were made.
    async fn finish(self) -> usize {
        self.stop.cancel();
        let (requests, failures) = self.task.await.unwrap();
        let (failed, first) = (failures.len(), failures.first());
        assert!(
            requests > 0 && failed == 0,
            "{failed} of {requests} failed: {first:?}"
        );
        requests
    }
}

impl World {
    async fn install_replica(&self, line: &str) -> Operator {
        self.install_webhooks(|operator| with_webhooks(operator, line))
            .await
    }

    /// Runs a replica that gets each review on a new connection.
    async fn replica(&self, line: &str) -> Running {
        let running = self.serve(|operator| with_webhooks(operator, line)).await;
        self.stop_reusing_webhook_connections();
        running
    }

    fn configuration_name(&self) -> String {
        format!("{NAME}.{}", self.namespace())
    }

    async fn validating(&self) -> Validating {
        let api = Api::all(self.admin());
        api.get(&self.configuration_name()).await.unwrap()
    }

    /// The validator's `caBundle`.
    async fn ca_bundle(&self) -> String {
        let webhook = self.validating().await.webhooks.unwrap().remove(0);
        String::from_utf8(webhook.client_config.ca_bundle.unwrap_or_default().0).unwrap()
    }

    /// Sets the validator's `caBundle`, or removes it if `pem` is empty.
    async fn set_ca_bundle(&self, pem: &str) {
        let name = self.validating().await.webhooks.unwrap().remove(0).name;
        let bundle = (!pem.is_empty()).then(|| ByteString(pem.into()));
        let patch = json!({"webhooks": [{"name": name, "clientConfig": {"caBundle": bundle}}]});
        let api = Api::<Validating>::all(self.admin());
        let params = PatchParams::default();
        let patch = Patch::Strategic(patch);
        api.patch(&self.configuration_name(), &params, &patch)
            .await
            .unwrap();
    }

    async fn until_ca_bundle(&self, condition: impl Fn(&str) -> bool) {
        let check = || async {
            let bundle = self.ca_bundle().await;
            condition(&bundle).then_some(()).ok_or(bundle)
        };
        eventually("the caBundle", check).await.unwrap();
    }

    async fn stored_ca(&self) -> String {
        part(&self.get(NAME).await, "ca.crt")
    }

    /// Waits until the Secret's newest CA is not `old`, and returns it.
    async fn next_ca(&self, old: &str) -> String {
        let is_new = |secret: &Secret| part(secret, "ca.crt") != old;
        part(&self.wait_for(NAME, is_new).await.unwrap(), "ca.crt")
    }

    /// Waits until ten connections in a row to the Service get a certificate of `ca`.
    async fn until_served(&self, ca: &str) {
        let webhook = self.validating().await.webhooks.unwrap().remove(0);
        let port = webhook.client_config.service.unwrap().port.unwrap() as u16;
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(ca.as_bytes()).unwrap())
            .unwrap();
        #[allow(deprecated, reason = "the provider that the library installs")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(roots);
        let connector = TlsConnector::from(Arc::new(config.with_no_client_auth()));
        let check = || async {
            for _ in 0..10 {
                let name = format!("{NAME}.{}.svc", self.namespace());
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                connector.connect(name.try_into().unwrap(), stream).await?;
            }
            Ok::<_, std::io::Error>(())
        };
        eventually("the certificate to be served", check)
            .await
            .unwrap();
    }

    /// Waits until the API server can call the validator.
    async fn until_validated(&self) {
        let api = Api::<Foo>::namespaced(self.admin(), self.namespace());
        let spec = FooSpec {
            value: "bad".into(),
            count: None,
        };
        let bad = Foo::new("bad", spec);
        let dry_run = kube::api::PostParams {
            dry_run: true,
            ..Default::default()
        };
        let check = || async {
            match api.create(&dry_run, &bad).await {
                Err(error) if error.to_string().contains("is bad") => Ok(()),
                other => Err(other.map(drop)),
            }
        };
        eventually("a refusal", check).await.unwrap();
    }
}

/// Returns a certificate for the Service of `world` that is its own CA, and its key.
fn self_signed(world: &World) -> (String, String) {
    let name = format!("{NAME}.{}.svc", world.namespace());
    let made = rcgen::generate_simple_self_signed([name]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}
