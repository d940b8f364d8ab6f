//! The `OTEL_EXPORTER_OTLP_*` variables, as platforms inject them.

use std::{path::Path, process::Stdio};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{RootCertStore, ServerConfig, server::WebPkiClientVerifier};
use tokio::{
    net::{TcpListener, TcpStream},
    process::Command,
};

use super::{collector::Collector, *};
use crate::examples::finish;

/// The environment variable that tells a test that it is the child process.
const IS_CHILD: &str = "LAPSTRAKE_TEST_EXPORT";

/// Runs a process that ends one span, with these `OTEL_EXPORTER_OTLP_` variables. Returns its log.
async fn export_with(variables: &[(&str, &str)]) -> String {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["a_platform_s_variables_never_stop", "--nocapture"]);
    child.env_clear().env(IS_CHILD, "1");
    for (name, value) in variables {
        child.env(format!("OTEL_EXPORTER_OTLP_{name}"), value);
    }
    child.stdout(Stdio::piped()).stderr(Stdio::piped());
    let (success, out, log) = finish(child.kill_on_drop(true).spawn().unwrap()).await;
    assert!(success, "{out}{log}");
    log
}

#[tokio::test]
async fn a_platform_s_variables_never_stop_the_program_and_it_exports_where_it_can() {
    if std::env::var_os(IS_CHILD).is_some() {
        let _telemetry = lapstrake::telemetry::init().unwrap();
        drop(tracing::info_span!("one"));
        return;
    }
    for (served, protocol, has_scheme, warning) in [
        ("http/protobuf", "http/json", true, "is not supported"),
        ("http/protobuf", "HTTP/Protobuf", false, ""),
        ("grpc", "GRPC", true, ""),
        ("grpc", "grpc", false, ""),
        ("grpc", "", false, ""),
    ] {
        let (collector, mut url) = Collector::start(served).await;
        if !has_scheme {
            url = url.replace("http://", "");
        }
        let variables = [
            ("ENDPOINT", &*url),
            ("PROTOCOL", protocol),
            ("INSECURE", "true"),
        ];
        let log = export_with(&variables).await;
        assert_eq!(log.is_empty(), warning.is_empty(), "{variables:?}: {log}");
        assert!(log.contains(warning), "{variables:?}: {log}");
        collector.first("one", json!({}));
    }

    let (collector, url) = Collector::start("http/protobuf").await;
    export_with(&[("TRACES_ENDPOINT", &format!("{url}/v1/traces"))]).await;
    collector.first("one", json!({}));

    for endpoint in [
        "http://",
        "ftp://127.0.0.1",
        "http://127.0.0.1:port",
        "http://me:hunter2@127.0.0.1 x",
    ] {
        let log = export_with(&[("ENDPOINT", endpoint)]).await;
        let names_it = log.contains("cannot use OTEL_EXPORTER_OTLP_ENDPOINT: ");
        assert!(names_it && !log.contains("hunter2"), "{endpoint}: {log}");
    }
}

/// Puts TLS in front of the collector at `url`, with a private CA that also signs the client that it
/// demands. Writes `ca`, `certificate` and `key` to `folder`, and returns the new address.
async fn with_tls(url: &str, folder: &Path) -> String {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let name = rcgen::DnType::CommonName;
    params.distinguished_name.push(name, "private");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    let certificate = params.signed_by(&key, &ca).unwrap();
    std::fs::write(folder.join("ca"), ca.pem()).unwrap();
    std::fs::write(folder.join("certificate"), certificate.pem()).unwrap();
    std::fs::write(folder.join("key"), key.serialize_pem()).unwrap();

    #[allow(deprecated, reason = "the provider that the library installs")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().clone()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = key.serialize_der().try_into().unwrap();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let collector = url.replace("http://", "");
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            if let Ok(mut client) = acceptor.accept(client).await {
                let mut server = TcpStream::connect(&collector).await.unwrap();
                _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        }
    });
    address
}

#[tokio::test]
async fn spans_reach_a_collector_with_a_private_ca_that_demands_a_client_certificate() {
    for protocol in ["http/protobuf", "grpc"] {
        let folder = tempfile::tempdir().unwrap();
        let (collector, url) = Collector::start(protocol).await;
        let address = with_tls(&url, folder.path()).await;
        let url = format!("https://{address}");
        let [ca, certificate, key] =
            ["ca", "certificate", "key"].map(|name| folder.path().join(name).display().to_string());
        let target = [("ENDPOINT", &*url), ("PROTOCOL", protocol)];
        let trust = [("CERTIFICATE", &*ca)];
        let identity = [("CLIENT_CERTIFICATE", &*certificate), ("CLIENT_KEY", &key)];

        export_with(&[&target[..], &trust].concat()).await;
        export_with(&[&target[..], &identity].concat()).await;
        let log = export_with(&[&target[..], &trust, &identity[..1]].concat()).await;
        assert!(log.contains("only one is set"), "{log}");
        let pem = std::fs::read_to_string(&key).unwrap();
        let log = export_with(&[&target[..], &[identity[0], ("CLIENT_KEY", &pem)]].concat()).await;
        let names_it = log.contains("OTEL_EXPORTER_OTLP_CLIENT_KEY");
        assert!(names_it && !log.contains("PRIVATE"), "{log}");
        assert!(collector.spans.lock().is_empty(), "{protocol}");

        // An endpoint with no scheme gets TLS too.
        for (count, endpoint) in [(1, &url), (2, &address)] {
            let target = [("ENDPOINT", &**endpoint), ("PROTOCOL", protocol)];
            let log = export_with(&[&target[..], &trust, &identity].concat()).await;
            assert_eq!(collector.spans.lock().len(), count, "{protocol}: {log}");
        }
    }
}
