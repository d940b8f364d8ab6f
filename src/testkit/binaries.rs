//! Finds etcd and kube-apiserver, and installs them once if they are nowhere.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use super::{failed, process::Process, release};
use crate::error::{Error, ErrorKind, Result};

pub(super) const REQUIRED: [&str; 2] = ["etcd", "kube-apiserver"];
const CONDA_NAME: &str = "conda-forge-1.34.3";
const CONDA_PACKAGES: [&str; 3] = [
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd",
];
const REMEDY: &str = "set KUBEBUILDER_ASSETS to a folder that holds etcd and kube-apiserver";

/// Where the programs are: one folder, or else `PATH`.
#[derive(Debug)]
pub(super) struct Binaries(Option<PathBuf>);

impl Binaries {
    /// Blocks, for as long as an installation takes.
    pub(super) fn locate() -> Result<Self, Error> {
        let binaries = match env::var_os("KUBEBUILDER_ASSETS").filter(|folder| !folder.is_empty()) {
            Some(folder) => Self(Some(folder.into())),
            None if REQUIRED.iter().all(|name| which::which(name).is_ok()) => Self(None),
            None => Self(Some(install().map_err(|error| error.remedy(REMEDY))?)),
        };
        for name in REQUIRED {
            binaries.path(name).map_err(|error| error.remedy(REMEDY))?;
        }
        Ok(binaries)
    }

    pub(super) fn path(&self, name: &str) -> Result<PathBuf, Error> {
        which::which(self.0.clone().unwrap_or_default().join(name)).map_err(|_| {
            let place = self
                .0
                .as_ref()
                .map_or("PATH".into(), |folder| folder.display().to_string());
            Error::new(ErrorKind::Testkit, format!("{name} is not in {place}"))
        })
    }
}

fn install() -> Result<PathBuf, Error> {
    let cache = dirs::cache_dir()
        .ok_or_else(|| Error::new(ErrorKind::Testkit, "this user has no cache folder"))?
        .join("lapstrake");
    let conda = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(|name| which::which(name).ok());
    let prefix = cache.join(if conda.is_some() {
        CONDA_NAME
    } else {
        release::NAME
    });
    // Written last, so that an installation which was cut short is done again.
    let (bin, complete) = (prefix.join("bin"), prefix.join("complete"));
    let doing = format!("install the control plane in {}", prefix.display());

    let lock = fs::create_dir_all(&cache)
        .and_then(|()| File::create(cache.join("lock")))
        .map_err(failed(&doing))?;
    lock.lock().map_err(failed(&doing))?;
    if complete.exists() {
        return Ok(bin);
    }
    // Past the test harness's capture: nobody should wait for a download without knowing.
    _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        format!(
            "lapstrake: installing etcd and kube-apiserver in {} (once)\n",
            prefix.display()
        )
        .as_bytes(),
    );
    if prefix.exists() {
        fs::remove_dir_all(&prefix).map_err(failed(&doing))?;
    }
    match conda {
        Some(conda) => install_with(&conda, &prefix).map_err(failed(&doing))?,
        None => release::install(&bin)?,
    }
    File::create(complete).map_err(failed(&doing))?;
    Ok(bin)
}

fn install_with(conda: &Path, prefix: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let options = [
        "create",
        "--yes",
        "--quiet",
        "--override-channels",
        "--channel",
        "conda-forge",
        "--prefix",
    ];
    let args = options
        .map(OsStr::new)
        .into_iter()
        .chain([prefix.as_os_str()])
        .chain(CONDA_PACKAGES.map(OsStr::new));
    let mut process = Process::spawn(conda, args, scratch.path())?;
    loop {
        match process.exit_status()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => {
                return Err(format!(
                    "{} ended with {status}:\n{}",
                    conda.display(),
                    process.last_words()
                )
                .into());
            }
            None => thread::sleep(Duration::from_millis(100)),
        }
    }
}
