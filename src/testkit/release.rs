//! Kubernetes' own test release, for machines with no conda tool.

use std::{
    env::consts::{ARCH, OS},
    fs,
    path::Path,
    time::Duration,
};

use flate2::read::GzDecoder;
use sha2::{Digest, Sha512};

use super::{binaries::REQUIRED, failed};
use crate::error::{Error, ErrorKind, Result};

pub(super) const NAME: &str = "envtest-v1.34.1";
/// Several times the size of the real archive.
const SIZE_LIMIT: u64 = 512 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

/// Downloads the release for this machine, and puts its programs in `bin`.
pub(super) fn install(bin: &Path) -> Result<(), Error> {
    let (platform, sha512) = match (OS, ARCH) {
        ("linux", "x86_64") => (
            "linux-amd64",
            "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
        ),
        ("linux", "aarch64") => (
            "linux-arm64",
            "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
        ),
        ("macos", "x86_64") => (
            "darwin-amd64",
            "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
        ),
        ("macos", "aarch64") => (
            "darwin-arm64",
            "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
        ),
        _ => {
            return Err(Error::new(
                ErrorKind::Testkit,
                format!("Kubernetes has no test release for {OS} on {ARCH}"),
            ));
        }
    };
    let url = format!(
        "https://github.com/kubernetes-sigs/controller-tools/releases/download/{NAME}/{NAME}-{platform}.tar.gz"
    );
    fetch(&url, sha512, bin).map_err(failed(format!("install {url}")))
}

fn fetch(url: &str, sha512: &str, bin: &Path) -> Result<()> {
    crate::util::choose_cryptography();
    let mut response = ureq::get(url)
        .config()
        .timeout_global(Some(TIME_LIMIT))
        .build()
        .call()?;
    let archive = response
        .body_mut()
        .with_config()
        .limit(SIZE_LIMIT)
        .read_to_vec()?;
    let actual = hex::encode(Sha512::digest(&archive));
    if actual != sha512 {
        return Err(format!("its SHA-512 is {actual}, and should be {sha512}").into());
    }
    fs::create_dir_all(bin)?;
    for entry in tar::Archive::new(GzDecoder::new(&*archive)).entries()? {
        let mut entry = entry?;
        // By base name, so that no path in the archive decides where a file goes.
        let program = REQUIRED
            .into_iter()
            .chain(["kubectl"])
            .find(|name| entry.path().is_ok_and(|path| path.ends_with(name)));
        if let Some(program) = program.filter(|_| entry.header().entry_type().is_file()) {
            entry.unpack(bin.join(program))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
        os::unix::fs::PermissionsExt,
    };

    use super::*;

    fn archive() -> Vec<u8> {
        let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            flate2::Compression::fast(),
        ));
        for name in ["etcd", "kube-apiserver", "kubectl", "README"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            header.set_mode(0o755);
            tar.append_data(
                &mut header,
                format!("controller-tools/envtest/{name}"),
                name.as_bytes(),
            )
            .unwrap();
        }
        tar.into_inner().unwrap().finish().unwrap()
    }

    fn serve_once(status: &'static str, body: Vec<u8>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/release.tar.gz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream)
                .lines()
                .find(|line| line.as_ref().unwrap().is_empty());
            write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n",
                body.len()
            )
            .unwrap();
            stream.write_all(&body).unwrap();
        });
        url
    }

    #[test]
    fn the_three_programs_are_taken_by_base_name() {
        let (bin, archive) = (tempfile::tempdir().unwrap(), archive());
        let sha512 = hex::encode(Sha512::digest(&archive));
        fetch(&serve_once("200 OK", archive), &sha512, bin.path()).unwrap();
        for name in ["etcd", "kube-apiserver", "kubectl"] {
            let path = bin.path().join(name);
            assert_eq!(fs::read_to_string(&path).unwrap(), name);
            assert_ne!(fs::metadata(&path).unwrap().permissions().mode() & 0o100, 0);
        }
        assert_eq!(fs::read_dir(bin.path()).unwrap().count(), 3);
    }

    #[test]
    fn a_wrong_checksum_or_a_failed_download_installs_nothing() {
        let bin = tempfile::tempdir().unwrap();
        for (status, complaint) in [("200 OK", "SHA-512"), ("404 Not Found", "404")] {
            let error = fetch(&serve_once(status, archive()), "00", bin.path()).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
        assert_eq!(fs::read_dir(bin.path()).unwrap().count(), 0);
    }
}
