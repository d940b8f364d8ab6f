//! Finds the client certificate in a TLS configuration, and reads when it expires.

use std::{ops::Range, time::SystemTime};

use k8s_openapi::jiff::{civil::DateTime, tz::TimeZone};
use rustls::{ClientConfig, pki_types::CertificateDer};

/// The tag of a certificate's optional version field.
const VERSION: u8 = 0xa0;
/// The tag of a time with a two-digit year.
const UTC_TIME: u8 = 0x17;

/// Returns the certificate that `tls` presents to servers, if it has one.
pub(super) fn client_certificate(tls: &ClientConfig) -> Option<CertificateDer<'static>> {
    let algorithms = tls.crypto_provider().signature_verification_algorithms;
    let resolver = &tls.client_auth_cert_resolver;
    let key = resolver.resolve(&[], &algorithms.supported_schemes())?;
    key.cert.first().cloned()
}

/// Returns the `notAfter` time of a DER certificate.
pub(super) fn expiry(der: &[u8]) -> Option<SystemTime> {
    Some(validity(der)?.end)
}

/// Returns the `notBefore` and `notAfter` times of a DER certificate, whose fields RFC 5280 lists
/// in section 4.1.
pub(crate) fn validity(der: &[u8]) -> Option<Range<SystemTime>> {
    let (_, certificate) = elements(der).next()?;
    let (_, signed_part) = elements(certificate).next()?;
    // The serial number, the signature algorithm and the issuer come before the validity.
    let (_, validity) = elements(signed_part)
        .skip_while(|(tag, _)| *tag == VERSION)
        .nth(3)?;
    let mut times = elements(validity).map(|(tag, text)| time(tag, text));
    Some(times.next()??..times.next()??)
}

fn time(tag: u8, text: &[u8]) -> Option<SystemTime> {
    let text = str::from_utf8(text).ok()?;
    let century = match tag {
        UTC_TIME if text < "50" => "20",
        UTC_TIME => "19",
        _ => "",
    };
    let time = DateTime::strptime("%Y%m%d%H%M%SZ", format!("{century}{text}")).ok()?;
    Some(TimeZone::UTC.to_timestamp(time).ok()?.into())
}

/// Yields the tag and the contents of each DER element in `bytes`, up to the first malformed one.
fn elements(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let tag = *bytes.split_off_first()?;
        let mut length = usize::from(*bytes.split_off_first()?);
        // In the long form, the first byte says how many bytes the length has.
        if let Some(digits) = length.checked_sub(0x80) {
            length = 0;
            for digit in bytes.split_off(..digits)? {
                length = length.checked_mul(256)? + usize::from(*digit);
            }
        }
        Some((tag, bytes.split_off(..length)?))
    })
}

#[cfg(all(test, feature = "testkit"))]
mod tests {
    use super::*;

    #[test]
    fn the_expiry_is_read_in_both_formats_and_never_from_a_part_of_a_certificate() {
        let key = rcgen::KeyPair::generate().unwrap();
        for year in [1999, 2049, 2050, 4096] {
            let mut params = rcgen::CertificateParams::default();
            params.not_after = rcgen::date_time_ymd(year, 3, 4);
            let certificate = params.self_signed(&key).unwrap();
            let der = certificate.der();
            assert_eq!(expiry(der), Some(params.not_after.into()));
            assert!((0..der.len()).all(|length| expiry(&der[..length]).is_none()));
        }
    }
}
