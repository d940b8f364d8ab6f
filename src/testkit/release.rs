//! Downloads Kubernetes' envtest release of the control plane, for machines without a conda tool.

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

/// The tag of the release, which is also the name of its subfolder in the cache folder.
pub(super) const NAME: &str = "envtest-v1.34.1";

const DOWNLOADS_URL: &str = "https://github.com/kubernetes-sigs/controller-tools/releases/download";

/// The most bytes that are downloaded, which is several times the size of the real archive.
const SIZE_LIMIT: u64 = 512 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

/// The release's archive for one operating system and processor architecture.
struct Archive {
    /// The operating system and the architecture, as the archive's file name spells them.
    platform: &'static str,
    /// The archive's expected checksum, in hexadecimal.
    sha512: &'static str,
}

impl Archive {
    fn for_this_machine() -> Option<Self> {
        let archive = match (OS, ARCH) {
            ("linux", "x86_64") => Self {
                platform: "linux-amd64",
                sha512: "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0\
                         f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
            },
            ("linux", "aarch64") => Self {
                platform: "linux-arm64",
                sha512: "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63\
                         d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
            },
            ("macos", "x86_64") => Self {
                platform: "darwin-amd64",
                sha512: "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651\
                         b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
            },
            ("macos", "aarch64") => Self {
                platform: "darwin-arm64",
                sha512: "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffc\
                         af759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
            },
            _ => return None,
        };
        Some(archive)
    }
}

/// Downloads the release for this machine, and puts its programs in the folder `bin`.
pub(super) fn install(bin: &Path) -> Result<(), Error> {
    let Some(Archive { platform, sha512 }) = Archive::for_this_machine() else {
        let message = format!("Kubernetes has no test release for {OS} on {ARCH}");
        return Err(Error::new(ErrorKind::Testkit, message));
    };
    let url = format!("{DOWNLOADS_URL}/{NAME}/{NAME}-{platform}.tar.gz");
    fetch(&url, sha512, bin).map_err(failed(format!("install {url}")))
}

/// Downloads the archive at `url`, and unpacks its programs into the folder `bin`. Nothing is
/// unpacked unless the archive has the checksum `sha512`.
fn fetch(url: &str, sha512: &str, bin: &Path) -> Result<()> {
    crate::util::install_crypto_provider();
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
    unpack_programs(&archive, bin)
}

/// Unpacks etcd, kube-apiserver and kubectl from a `.tar.gz` archive into the folder `bin`.
fn unpack_programs(archive: &[u8], bin: &Path) -> Result<()> {
    fs::create_dir_all(bin)?;
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        // The destination is built from our own list of names, so that a path in the archive can
        // never make a file land outside `bin`.
        let program = REQUIRED
            .into_iter()
            .chain(["kubectl"])
            .find(|name| entry.path().is_ok_and(|path| path.ends_with(name)));
        if let Some(program) = program
            && entry.header().entry_type().is_file()
        {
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

    /// Builds a `.tar.gz` like the real release, in which each file contains its own name.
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

    /// Answers one HTTP request on loopback with `status` and `body`, and returns the URL to use.
    fn serve_once(status: &'static str, body: Vec<u8>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/release.tar.gz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            // An empty line ends the request's headers.
            for line in BufReader::new(&stream).lines() {
                if line.unwrap().is_empty() {
                    break;
                }
            }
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
        let bin = tempfile::tempdir().unwrap();
        let archive = archive();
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
