//! Calls an operator's webhook server directly, with the trust that the API server has been given.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use lapstrake::{Key, testkit::Sandbox};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// What the configuration of a sandbox's operator says about its first validator.
pub(crate) struct Caller {
    pub(crate) path: String,
    /// The port of the test kit's stand-in for the Service.
    pub(crate) port: u16,
    name: ServerName<'static>,
    tls: TlsConnector,
}

pub(crate) struct Connection(SendRequest<Full<Bytes>>);

impl Caller {
    pub(crate) async fn of(sandbox: &Sandbox) -> Self {
        let service = format!("operator-under-test-webhook.{}", sandbox.namespace());
        let found = sandbox.wait_for(Key::new(None, &service), |_| true);
        let configuration: ValidatingWebhookConfiguration = found.await.unwrap();
        let client = configuration.webhooks.unwrap().remove(0).client_config;

        let mut roots = RootCertStore::empty();
        for ca in CertificateDer::pem_slice_iter(&client.ca_bundle.unwrap().0) {
            roots.add(ca.unwrap()).unwrap();
        }
        let provider = CryptoProvider::get_default().unwrap().clone();
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let reference = client.service.unwrap();
        Self {
            path: reference.path.unwrap(),
            port: reference.port.unwrap().try_into().unwrap(),
            name: format!("{service}.svc").try_into().unwrap(),
            tls: Arc::new(config).into(),
        }
    }

    pub(crate) async fn stream(&self) -> TlsStream<TcpStream> {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        self.tls.connect(self.name.clone(), stream).await.unwrap()
    }

    pub(crate) async fn connect(&self) -> Connection {
        let (sender, connection) = handshake(TokioIo::new(self.stream().await)).await.unwrap();
        tokio::spawn(connection);
        Connection(sender)
    }
}

impl Connection {
    pub(crate) async fn post(&mut self, path: &str, body: Bytes) -> http::Response<Value> {
        let request = http::Request::post(path).header("host", "webhook");
        self.0.ready().await.unwrap();
        let response = self.0.send_request(request.body(Full::new(body)).unwrap());
        let (head, body) = response.await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        http::Response::from_parts(head, serde_json::from_slice(&body).unwrap())
    }
}

/// Returns the review of creating a ConfigMap that holds `value`.
pub(crate) fn review_of(value: &str) -> Bytes {
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "a", "namespace": "b"}, "data": {"value": value}});
    let request = json!({"uid": "1", "operation": "CREATE", "object": object,
        "kind": {"group": "", "version": "v1", "kind": "ConfigMap"}});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
        "request": request});
    review.to_string().into()
}
