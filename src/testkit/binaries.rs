//! Finds etcd and kube-apiserver, and installs them in the user's cache folder if they are missing.

use std::{
    env,
    ffi::OsStr,
    fmt,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use super::{failed, process::Process, release};
use crate::error::{Error, ErrorKind, Result};

/// The programs without which the control plane cannot start.
pub(super) const REQUIRED: [&str; 2] = ["etcd", "kube-apiserver"];

/// The name of the subfolder of the cache folder in which the conda packages are installed.
const CONDA_FOLDER: &str = "conda-forge-1.34.3";
const CONDA_PACKAGES: [&str; 3] = [
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd",
];

/// The advice that is added to any error about finding or installing the programs.
const REMEDY: &str = "set KUBEBUILDER_ASSETS to a folder that holds etcd and kube-apiserver";

/// The location of the control plane's programs.
#[derive(Debug)]
pub(super) enum Binaries {
    /// All the programs are in this folder.
    InFolder(PathBuf),
    /// The programs are found through the `PATH` environment variable.
    OnPath,
}

impl Binaries {
    /// Finds the programs in `KUBEBUILDER_ASSETS` or on `PATH`, or else installs them. This blocks
    /// the thread until any installation has finished.
    pub(super) fn locate() -> Result<Self, Error> {
        let binaries = if let Some(folder) = env::var_os("KUBEBUILDER_ASSETS")
            && !folder.is_empty()
        {
            Self::InFolder(folder.into())
        } else if REQUIRED.iter().all(|name| which::which(name).is_ok()) {
            Self::OnPath
        } else {
            Self::InFolder(install().map_err(|error| error.remedy(REMEDY))?)
        };
        for name in REQUIRED {
            binaries.path(name).map_err(|error| error.remedy(REMEDY))?;
        }
        Ok(binaries)
    }

    /// Returns the path of the program `name`, or an error if there is no such executable file.
    pub(super) fn path(&self, name: &str) -> Result<PathBuf, Error> {
        let not_in = |place: &dyn fmt::Display| {
            Error::new(ErrorKind::Testkit, format!("{name} is not in {place}"))
        };
        match self {
            Self::InFolder(folder) => {
                which::which(folder.join(name)).map_err(|_| not_in(&folder.display()))
            }
            Self::OnPath => which::which(name).map_err(|_| not_in(&"PATH")),
        }
    }
}

/// Installs the programs in the user's cache folder, unless an earlier run has installed them, and
/// returns the folder that holds them. They come from conda-forge if a conda tool is on `PATH`, and
/// otherwise from Kubernetes' envtest release.
fn install() -> Result<PathBuf, Error> {
    let cache = dirs::cache_dir()
        .ok_or_else(|| Error::new(ErrorKind::Testkit, "this user has no cache folder"))?
        .join("lapstrake");
    let conda = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(|name| which::which(name).ok());
    let prefix = match conda {
        Some(_) => cache.join(CONDA_FOLDER),
        None => cache.join(release::NAME),
    };
    let bin = prefix.join("bin");
    // This file is created last, so that an installation which was interrupted is done again.
    let complete_marker = prefix.join("complete");
    let operation = format!("install the control plane in {}", prefix.display());

    // Several test processes may start at once. One of them installs, and the others wait here.
    fs::create_dir_all(&cache).map_err(failed(&operation))?;
    let lock_file = File::create(cache.join("lock")).map_err(failed(&operation))?;
    lock_file.lock().map_err(failed(&operation))?;
    if complete_marker.exists() {
        return Ok(bin);
    }

    announce_installation(&prefix);
    if prefix.exists() {
        fs::remove_dir_all(&prefix).map_err(failed(&operation))?;
    }
    match conda {
        Some(conda) => install_with_conda(&conda, &prefix).map_err(failed(&operation))?,
        None => release::install(&bin)?,
    }
    File::create(complete_marker).map_err(failed(&operation))?;
    Ok(bin)
}

/// Tells the user why the test is about to take a long time. The message is written directly to
/// standard error, because the test harness would capture the output of `eprintln!`.
fn announce_installation(prefix: &Path) {
    let message = format!(
        "lapstrake: installing etcd and kube-apiserver in {} (once)\n",
        prefix.display()
    );
    _ = io::stderr().write_all(message.as_bytes());
}

/// Runs the conda tool at the path `conda` to create an environment with the programs at `prefix`.
fn install_with_conda(conda: &Path, prefix: &Path) -> Result<()> {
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
                let log = process.log_tail();
                return Err(format!("{} ended with {status}:\n{log}", conda.display()).into());
            }
            None => thread::sleep(Duration::from_millis(100)),
        }
    }
}
