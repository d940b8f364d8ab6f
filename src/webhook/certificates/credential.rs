//! Makes and parses certificates and keys.
//!
//! No type here that holds a key implements `Debug`, and no error quotes its input.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::{
    RootCertStore,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

use super::crypto_provider;
use crate::{api::validity, webhook::WebhookService};

/// How long before it was issued a certificate is valid, for API servers whose clocks are behind.
pub(super) const BACKDATING: Duration = Duration::from_secs(3600);

/// The certificate of a CA.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Ca {
    pub(super) der: Arc<[u8]>,
    pub(super) validity: Range<SystemTime>,
}

impl Ca {
    /// Returns the certificates in `pem`. Like the API server, it skips whatever else is there.
    pub(super) fn parse_all(pem: &[u8]) -> Vec<Self> {
        let parse = |der: CertificateDer<'_>| {
            let validity = validity(&der)?;
            let der = der.as_ref().into();
            Some(Self { der, validity })
        };
        let certificates = CertificateDer::pem_slice_iter(pem).flatten();
        certificates.filter_map(parse).collect()
    }

    pub(super) fn to_pem(&self) -> String {
        let mut pem = String::from("-----BEGIN CERTIFICATE-----\n");
        for line in self.der.chunks(48) {
            BASE64_STANDARD.encode_string(line, &mut pem);
            pem.push('\n');
        }
        pem + "-----END CERTIFICATE-----\n"
    }
}

/// A certificate chain with its key, ready to be served.
#[derive(Clone)]
pub(super) struct Leaf {
    pub(super) key: Arc<CertifiedKey>,
    pub(super) validity: Range<SystemTime>,
}

impl Leaf {
    /// Parses the contents of `tls.crt` and `tls.key`, or says what is wrong with them.
    pub(super) fn parse(chain: &[u8], key: &[u8]) -> Result<Self, &'static str> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain).collect();
        let chain = chain.map_err(|_| "tls.crt is cut short or is not PEM")?;
        let first = chain.first().ok_or("tls.crt holds no certificate")?;
        let validity = validity(first).ok_or("tls.crt holds a malformed certificate")?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "tls.key holds no whole, unencrypted PKCS#1, PKCS#8 or SEC1 key")?;
        let provider = crypto_provider().map_err(|_| "rustls has no provider")?;
        let key = CertifiedKey::from_der(chain, key, &provider).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "tls.key is not the key of tls.crt",
            rustls::Error::InvalidCertificate(_) => "tls.crt holds a malformed certificate",
            _ => "tls.key is malformed, or its algorithm or size is not supported",
        })?;
        let key = Arc::new(key);
        Ok(Self { key, validity })
    }
}

/// A certificate, its key and its CA, in PEM.
#[derive(Clone)]
pub(super) struct Pems {
    pub(super) certificate: Vec<u8>,
    pub(super) key: Vec<u8>,
    pub(super) ca: Vec<u8>,
}

impl Pems {
    /// Makes a CA, and with it a certificate for `service`. The CA's key is thrown away, so nobody
    /// can make a second certificate that the CA vouches for.
    pub(super) fn issue(
        service: &WebhookService,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Self, rcgen::Error> {
        let params = |names: Vec<String>, role: &str| {
            let mut params = CertificateParams::new(names)?;
            params.not_before = (now - BACKDATING).into();
            params.not_after = (now + lifetime).into();
            // A verifier looks an issuer up by name, so the CAs in a bundle have different names.
            let name = format!("lapstrake {role} {:016x}", fastrand::u64(..));
            params.distinguished_name.push(DnType::CommonName, name);
            Ok::<_, rcgen::Error>(params)
        };
        let mut ca = params(Vec::new(), "webhook CA")?;
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let ca_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;

        let mut leaf = params(vec![dns_name(service)], "webhook")?;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = leaf.signed_by(&key, &Issuer::from_params(&ca, &ca_key))?;
        Ok(Self {
            certificate: certificate.pem().into(),
            key: key.serialize_pem().into(),
            ca: ca.self_signed(&ca_key)?.pem().into(),
        })
    }
}

/// A certificate for our Service, which is known to fit its key and its CA.
#[derive(Clone)]
pub(super) struct Credential {
    pub(super) ca: Ca,
    pub(super) leaf: Leaf,
    pub(super) pems: Pems,
}

impl Credential {
    /// Checks everything about `pems` but whether they are valid now, or says what is wrong.
    pub(super) fn parse(pems: Pems, service: &WebhookService) -> Result<Self, &'static str> {
        const WRONG_CA: &str = "ca.crt is not the CA of tls.crt";
        let leaf = Leaf::parse(&pems.certificate, &pems.key)?;
        let [ca] = <[Ca; 1]>::try_from(Ca::parse_all(&pems.ca)).map_err(|_| WRONG_CA)?;
        // A rotation is planned from the dates of the CA alone.
        if ca.validity != leaf.validity {
            return Err(WRONG_CA);
        }
        let certificate = leaf.key.end_entity_cert();
        let certificate = certificate.and_then(ParsedCertificate::try_from);
        let certificate = certificate.map_err(|_| "tls.crt holds a malformed certificate")?;

        let mut roots = RootCertStore::empty();
        roots.add(ca.der.as_ref().into()).map_err(|_| WRONG_CA)?;
        let provider = crypto_provider().map_err(|_| "rustls has no provider")?;
        let algorithms = provider.signature_verification_algorithms.all;
        let start = ca.validity.start.duration_since(SystemTime::UNIX_EPOCH);
        let start = UnixTime::since_unix_epoch(start.unwrap_or_default());
        verify_server_cert_signed_by_trust_anchor(&certificate, &roots, &[], start, algorithms)
            .map_err(|_| WRONG_CA)?;

        let name = ServerName::try_from(dns_name(service));
        if !name.is_ok_and(|name| verify_server_name(&certificate, &name).is_ok()) {
            return Err("tls.crt is for another Service");
        }
        Ok(Self { ca, leaf, pems })
    }
}

/// Returns the name that the API server expects in the certificate of `service`.
fn dns_name(service: &WebhookService) -> String {
    format!("{}.{}.svc", service.name, service.namespace)
}
