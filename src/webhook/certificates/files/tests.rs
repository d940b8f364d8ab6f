use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tempfile::TempDir;

use super::{super::credential::Pems, *};

const DAY: Duration = Duration::from_secs(86_400);

/// Makes a certificate that lasts for a day from `time`.
fn issue(time: SystemTime) -> Pems {
    let service = WebhookService {
        name: "webhook".into(),
        namespace: "default".into(),
        port: 443,
    };
    Pems::issue(&service, time, DAY).unwrap()
}

fn write(path: &Path, chain: &[u8], key: &[u8]) {
    fs::write(path.join("tls.crt"), chain).unwrap();
    fs::write(path.join("tls.key"), key).unwrap();
}

#[track_caller]
fn assert_serves(state: &State, pems: &Pems) {
    let expected = Leaf::parse(&pems.certificate, &pems.key).unwrap();
    assert!(state.is_ready, "{:?}", state.failures);
    assert!(state.leaf.as_ref().unwrap().key.cert[0] == expected.key.cert[0]);
}

#[cfg(unix)]
#[test]
fn the_kubelets_swap_of_a_link_is_followed() {
    use std::os::unix::fs::symlink;

    let now = SystemTime::now();
    let mount = TempDir::new().unwrap();
    let path = mount.path();
    for name in ["tls.crt", "tls.key"] {
        symlink(format!("..data/{name}"), path.join(name)).unwrap();
    }
    let mut folder = Folder::new(path);
    let state = folder.poll(now);
    assert!(!state.is_ready && state.failures[0].to_string().contains("tls.crt"));

    for generation in ["..1", "..2"] {
        let pems = issue(now);
        fs::create_dir(path.join(generation)).unwrap();
        write(&path.join(generation), &pems.certificate, &pems.key);
        symlink(generation, path.join("..data_tmp")).unwrap();
        fs::rename(path.join("..data_tmp"), path.join("..data")).unwrap();
        let state = folder.poll(now);
        assert_serves(&state, &pems);
        assert!(state.failures.is_empty());
    }
}

#[test]
fn a_chain_with_crlf_and_a_sec1_key_is_served_whole() {
    let now = SystemTime::now();
    let pems = issue(now);
    // A P-256 key in PKCS#8 is a header of 29 bytes and then the key in SEC1.
    let pkcs8 = PrivateKeyDer::from_pem_slice(&pems.key).unwrap();
    let sec1 = BASE64_STANDARD.encode(&pkcs8.secret_der()[29..]);
    let label = "EC PRIVATE KEY";
    let key = format!("-----BEGIN {label}-----\r\n{sec1}\r\n-----END {label}-----\r\n");
    let chain = String::from_utf8([&pems.certificate[..], &pems.ca].concat()).unwrap();
    let chain = chain.replace('\n', "\r\n");
    let mount = TempDir::new().unwrap();
    write(mount.path(), chain.as_bytes(), key.as_bytes());

    let state = Folder::new(mount.path()).poll(now);
    assert_serves(&state, &pems);
    assert_eq!(state.leaf.unwrap().key.cert.len(), 2);
}

#[test]
fn a_bad_pair_is_reported_without_its_key_and_the_old_one_is_kept() {
    let now = SystemTime::now();
    let [good, next, expired, early] = [now, now, now - 2 * DAY, now + DAY].map(issue);
    let mount = TempDir::new().unwrap();
    let mut folder = Folder::new(mount.path());
    write(mount.path(), &good.certificate, &good.key);
    assert_serves(&folder.poll(now), &good);

    let huge = vec![b'\n'; 1 + (1 << 20)];
    let cases: [(&[u8], &[u8], &str); 8] = [
        (&next.certificate, &good.key, "is not the key of tls.crt"),
        (&next.certificate[..200], &next.key, "cut short"),
        (&next.certificate, &next.key[..150], "holds no whole"),
        (&next.key, &next.certificate, "holds no certificate"),
        (b"", b"", "holds no certificate"),
        (&huge, &next.key, "over the limit of 1 MiB"),
        (&expired.certificate, &expired.key, "expired at"),
        (&early.certificate, &early.key, "is not valid until"),
    ];
    for (chain, key, cause) in cases {
        write(mount.path(), chain, key);
        let state = folder.poll(now);
        assert_serves(&state, &good);
        let error = format!("{0} {0:?}", state.failures[0]);
        assert!(error.contains(cause), "{error}");
        for line in str::from_utf8(key).unwrap().lines() {
            assert!(line.len() < 20 || !error.contains(line), "{error}");
        }
    }

    // The files stay as they are, and only the time passes.
    assert_serves(&folder.poll(now + DAY), &early);
    let state = folder.poll(now + 3 * DAY);
    assert!(!state.is_ready && state.failures[0].to_string().contains("expired at"));
}
