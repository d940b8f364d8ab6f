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

/// The variable that chooses the version of Kubernetes, and the version that is installed without it.
const VERSION_VARIABLE: &str = "LAPSTRAKE_KUBERNETES_VERSION";
const DEFAULT_VERSION: &str = "1.34.3";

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
    ///
    /// If a version is asked for, they are always installed, since others may be of any version.
    pub(super) fn locate() -> Result<Self, Error> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let binaries = match (variable("KUBEBUILDER_ASSETS"), variable(VERSION_VARIABLE)) {
            (Some(_), Some(_)) => {
                let message = format!("KUBEBUILDER_ASSETS and {VERSION_VARIABLE} are both set");
                return Err(Error::new(ErrorKind::Testkit, message).remedy("unset one"));
            }
            (Some(folder), None) => Self::InFolder(folder.into()),
            (None, None) if REQUIRED.iter().all(|name| which::which(name).is_ok()) => Self::OnPath,
            (None, None) => Self::InFolder(install(DEFAULT_VERSION)?),
            (None, Some(text)) => Self::InFolder(install(parse_version(&text.to_string_lossy())?)?),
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

/// Returns the `1.30` of `1.30` or `v1.30`, or the same with a patch version.
fn parse_version(text: &str) -> Result<&str, Error> {
    let version = text.trim().trim_start_matches('v');
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    if matches!(version.split('.').count(), 2 | 3) && version.split('.').all(is_number) {
        return Ok(version);
    }
    let message = format!("{VERSION_VARIABLE} is {text:?}");
    Err(Error::new(ErrorKind::Testkit, message).remedy("write a version such as 1.30 or 1.30.3"))
}

/// Installs the programs in the user's cache folder, unless an earlier run has installed them, and
/// returns the folder that holds them.
fn install(version: &str) -> Result<PathBuf, Error> {
    let cache = dirs::cache_dir()
        .ok_or_else(|| Error::new(ErrorKind::Testkit, "this user has no cache folder"))
        .map_err(|error| error.remedy(REMEDY))?;
    let conda = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(|name| which::which(name).ok());
    let cache = cache.join("lapstrake");
    install_in(&cache, version, conda.as_deref(), release::install)
        .map_err(|error| error.remedy(REMEDY))
}

/// Installs from conda-forge with the tool `conda`. If there is no such tool, or it fails, as it does on
/// a platform for which conda-forge has no build, `download` installs Kubernetes' envtest release.
fn install_in(
    cache: &Path,
    version: &str,
    conda: Option<&Path>,
    download: impl Fn(&Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    // Several test processes may start at once. One of them installs, and the others wait here.
    let operation = format!("install the control plane in {}", cache.display());
    fs::create_dir_all(cache).map_err(failed(&operation))?;
    let lock_file = File::create(cache.join("lock")).map_err(failed(&operation))?;
    lock_file.lock().map_err(failed(&operation))?;

    // The checksums are for one release, which stands in for any of its minor version.
    let has_download = version
        .split('.')
        .take(2)
        .eq(DEFAULT_VERSION.split('.').take(2));
    let download = || {
        let prefix = cache.join(release::NAME);
        install_once(&prefix, || Ok(download(&prefix.join("bin"))?))
    };
    // This file saves each later run another attempt with conda.
    let conda_failed = cache.join(format!("conda-forge-{version}-failed"));
    let Some(conda) = conda.filter(|_| !conda_failed.exists()) else {
        if !has_download {
            let message =
                format!("installing Kubernetes {version} takes micromamba, mamba or conda");
            return Err(Error::new(ErrorKind::Testkit, message));
        }
        return download().map_err(failed(&operation));
    };

    let prefix = cache.join(format!("conda-forge-{version}"));
    let conda_error = match install_once(&prefix, || install_with_conda(conda, &prefix, version)) {
        Err(error) if has_download => error,
        result => return result.map_err(failed(&operation)),
    };
    let bin = download()
        .map_err(|error| format!("{conda_error}\nThe download failed too: {error}"))
        .map_err(failed(&operation))?;
    fs::write(&conda_failed, conda_error.to_string()).map_err(failed(&operation))?;
    announce(&format!(
        "conda-forge failed, so the download is used; {} says why, and deleting it tries again",
        conda_failed.display()
    ));
    Ok(bin)
}

/// Calls `install` to fill `prefix`, unless that has succeeded before. Returns the folder of programs.
fn install_once(prefix: &Path, install: impl FnOnce() -> Result<()>) -> Result<PathBuf> {
    // This file is created last, so that an installation which was interrupted is done again.
    let complete_marker = prefix.join("complete");
    if !complete_marker.exists() {
        let place = prefix.display();
        announce(&format!(
            "installing etcd and kube-apiserver in {place} (once)"
        ));
        if prefix.exists() {
            fs::remove_dir_all(prefix)?;
        }
        install()?;
        File::create(complete_marker)?;
    }
    Ok(prefix.join("bin"))
}

/// Writes directly to standard error, because the test harness would capture the output of `eprintln!`.
fn announce(message: &str) {
    _ = io::stderr().write_all(format!("lapstrake: {message}\n").as_bytes());
}

/// Runs the conda tool at the path `conda` to create an environment with the programs at `prefix`.
fn install_with_conda(conda: &Path, prefix: &Path, version: &str) -> Result<()> {
    let packages = [
        format!("kubernetes-server={version}"),
        format!("kubernetes-client={version}"),
        "etcd".into(),
    ];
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
        .chain(packages.iter().map(OsStr::new));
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_failure_of_conda_leads_to_the_download_and_is_not_repeated() {
        let cache = tempfile::tempdir().unwrap();
        let conda = which::which("false").unwrap();
        let install = |version, download: &dyn Fn(&Path) -> Result<(), Error>| {
            install_in(cache.path(), version, Some(&conda), download)
        };
        let offline = |_: &Path| Err(Error::new(ErrorKind::Testkit, "no network"));
        let error = install(DEFAULT_VERSION, &offline).unwrap_err().to_string();
        let has_both = error.contains("ended with") && error.contains("no network");
        assert!(has_both, "{error}");

        let downloads = Cell::new(0);
        let online = |bin: &Path| {
            downloads.set(downloads.get() + 1);
            fs::create_dir_all(bin).map_err(failed("download"))
        };
        for _ in 0..2 {
            let bin = install(DEFAULT_VERSION, &online).unwrap();
            assert_eq!(bin, cache.path().join(release::NAME).join("bin"));
        }
        assert_eq!(downloads.get(), 1);

        // The download must never pass for another version.
        install("1.30", &online).unwrap_err();
        install_in(cache.path(), "1.30", None, online).unwrap_err();
    }

    #[test]
    fn a_version_is_two_or_three_numbers() {
        assert_eq!(parse_version(" v1.30.3\n").unwrap(), "1.30.3");
        assert_eq!(parse_version("1.30").unwrap(), "1.30");
        for text in ["1", "1.", "latest", "1.30.x", "../1.30", "1.30.3.1"] {
            parse_version(text).unwrap_err();
        }
    }
}
