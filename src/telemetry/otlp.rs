//! Builds the OTLP exporter from the `OTEL_EXPORTER_OTLP_*` variables.
//!
//! The exporter's crate reads the headers and the compression by itself. It does not read the
//! variables for certificates.

use std::{fs, thread, time::Duration};

use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig, WithHttpConfig,
    WithTonicConfig,
    tonic_types::transport::{Certificate, ClientTlsConfig, Identity},
};

use super::variables::{Variable, invalid_variable, otlp_variable};
use crate::error::{Error, ErrorKind, Result, error_chain};

/// Builds the exporter that sends spans to `endpoint`. Call this within a tokio runtime.
pub(super) fn exporter(endpoint: &Variable) -> Result<SpanExporter, Error> {
    let has_scheme = endpoint.value.contains("://");
    let mut url = endpoint.value.clone();
    if !has_scheme {
        let insecure = otlp_variable("INSECURE");
        let is_insecure = insecure.is_some_and(|it| it.value.eq_ignore_ascii_case("true"));
        url.insert_str(0, if is_insecure { "http://" } else { "https://" });
    }
    let parsed = parse_http_url(&url).ok_or_else(|| {
        // The error does not quote the value, because a URL may contain a password.
        invalid_variable(&endpoint.name, "it is not an HTTP URL")
            .remedy("write one such as http://collector:4318")
    })?;
    let tls = match parsed.scheme_str() {
        Some("https") => Some(Tls::read()?),
        _ => None,
    };

    let exporter = if uses_grpc(has_scheme) {
        grpc_exporter(url, tls)
    } else {
        // The variable for all signals holds a base URL, and the one for traces a complete URL.
        if !endpoint.name.contains("TRACES") {
            url = format!("{}/v1/traces", url.trim_end_matches('/'));
        }
        http_exporter(url, tls)
    };
    exporter.map_err(|error| cannot_export(&*error))
}

/// Returns `true` for gRPC, and `false` for `http/protobuf`.
///
/// The default is `http/protobuf`, unless the endpoint has no scheme, which only gRPC allows.
fn uses_grpc(has_scheme: bool) -> bool {
    let Some(Variable { name, value }) = otlp_variable("PROTOCOL") else {
        return !has_scheme;
    };
    match value.to_lowercase().as_str() {
        "grpc" => true,
        "http/protobuf" => false,
        _ => {
            tracing::warn!("{name} is {value:?}, which is not supported; using http/protobuf");
            false
        }
    }
}

fn grpc_exporter(url: String, tls: Option<Tls>) -> Result<SpanExporter> {
    let mut builder = SpanExporter::builder().with_tonic().with_endpoint(url);
    if let Some(tls) = tls {
        let mut config = match tls.authorities {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(ClientFiles { certificate, key }) = tls.client {
            config = config.identity(Identity::from_pem(certificate, key));
        }
        builder = builder.with_tls_config(config);
    }
    Ok(builder.with_protocol(Protocol::Grpc).build()?)
}

fn http_exporter(url: String, tls: Option<Tls>) -> Result<SpanExporter> {
    let milliseconds = otlp_variable("TIMEOUT").and_then(|it| it.value.parse().ok());
    let timeout = milliseconds.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
    let mut client = reqwest::blocking::Client::builder().timeout(timeout);
    match tls {
        // The client would otherwise fail in an image that has no root certificates.
        None => client = client.tls_certs_only([]),
        Some(tls) => {
            if let Some(pem) = tls.authorities {
                client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
            }
            if let Some(ClientFiles { certificate, key }) = tls.client {
                let pem = [certificate, key].join(&b'\n');
                client = client.identity(reqwest::Identity::from_pem(&pem)?);
            }
        }
    }
    // A blocking client must not be built on a thread that is within a runtime.
    let client = thread::spawn(move || client.build()).join();
    let client = client.map_err(|_| "building the HTTP client panicked")??;
    let builder = SpanExporter::builder().with_http().with_endpoint(url);
    let builder = builder.with_protocol(Protocol::HttpBinary);
    Ok(builder.with_http_client(client).build()?)
}

/// The contents of the PEM files that the variables for TLS name.
struct Tls {
    /// The certificates to trust in place of the system's.
    authorities: Option<Vec<u8>>,
    client: Option<ClientFiles>,
}

/// What the exporter identifies itself with.
struct ClientFiles {
    certificate: Vec<u8>,
    key: Vec<u8>,
}

impl Tls {
    fn read() -> Result<Self, Error> {
        let client = match (read_file("CLIENT_CERTIFICATE")?, read_file("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some(ClientFiles { certificate, key }),
            (None, None) => None,
            _ => {
                let names = "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE or _CLIENT_KEY";
                return Err(invalid_variable(names, "only one is set").remedy("set both"));
            }
        };
        Ok(Self {
            authorities: read_file("CERTIFICATE")?,
            client,
        })
    }
}

/// Reads the file that the variable for `setting` names, if that variable is set.
fn read_file(setting: &str) -> Result<Option<Vec<u8>>, Error> {
    let Some(Variable { name, value }) = otlp_variable(setting) else {
        return Ok(None);
    };
    // The error does not quote the value, because somebody may have put the key itself there.
    let contents = fs::read(value)
        .map_err(|error| invalid_variable(&name, error).remedy("set the path of a PEM file"))?;
    Ok(Some(contents))
}

/// Parses an `http` or `https` URL that has a host, and either a valid port or no port.
fn parse_http_url(text: &str) -> Option<http::Uri> {
    let url: http::Uri = text.parse().ok()?;
    let is_http = matches!(url.scheme_str(), Some("http" | "https"));
    let authority = url.authority()?;
    // `Uri` accepts any text after the host's colon, and reports no port if it is not a number.
    let has_bad_port =
        authority.port().is_none() && !authority.as_str().ends_with(authority.host());
    let is_valid = is_http && !authority.host().is_empty() && !has_bad_port;
    is_valid.then_some(url)
}

pub(super) fn cannot_export(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::cannot(ErrorKind::Config, "export", "traces", error_chain(error))
}
