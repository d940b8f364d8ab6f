//! Starts, stops and restores the etcd and kube-apiserver that tests run against.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, Config};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{
    binaries::Binaries,
    failed,
    process::Process,
    server_config::{ETCD_DATA, ServerConfig},
    within,
};
use crate::{
    api::{client_for, read_kubeconfig},
    error::{Error, Result},
};

const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const ADDED_API_SERVER: &str = "an added kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";

const CONTROLLER_MANAGER_REMEDY: &str = "the envtest release lacks it, so put micromamba, mamba or \
    conda on PATH and let the test kit install the servers, or run `micromamba create --prefix DIR \
    --channel conda-forge kubernetes-server etcd` and set KUBEBUILDER_ASSETS to DIR/bin";

/// The name of the copy of etcd's data folder, inside the control plane's temporary folder.
const ETCD_BACKUP: &str = "backup";

/// How many times to try starting the servers. Another process can take a port after we have found
/// it free and before the server binds it, and the start is then tried again with new ports.
const START_TRIES: usize = 3;

/// How long to wait for kube-apiserver to become ready. That normally takes a few seconds, but it
/// takes over a minute when several control planes start at once on one busy core.
const START_LIMIT: Duration = Duration::from_secs(240);

/// An etcd and a kube-apiserver that listen on loopback. Dropping this value stops them and deletes
/// their data. There is no kubelet and no scheduler, so Pods run only if the test starts a
/// [stand-in](super::Sandbox::kubelet).
///
/// The programs come from the folder that `KUBEBUILDER_ASSETS` names, or else from `PATH`. If they
/// are not on `PATH` either, they are installed once in the user's cache folder. They are installed
/// from conda-forge if micromamba, mamba or conda is on `PATH`, and otherwise from Kubernetes'
/// envtest release, which is checked against a pinned SHA-512.
#[doc(alias = "envtest")]
#[derive(Debug)]
pub struct ControlPlane {
    /// The programs that have been started and not stopped. This field is declared before `folder`
    /// so that the programs are killed before their folder is dropped.
    running: Mutex<Vec<RunningProgram>>,
    /// The latest arguments of each program, with which a stopped program is started again.
    arguments: Mutex<HashMap<&'static str, Vec<String>>>,
    binaries: Binaries,
    etcd_url: String,
    kubeconfig: PathBuf,
    /// The temporary folder that holds etcd's data, the credentials and the logs.
    folder: TempDir,
}

#[derive(Debug)]
struct RunningProgram {
    name: &'static str,
    process: Process,
}

impl ControlPlane {
    /// Returns the control plane that all tests in this process share, and starts it on first use.
    /// Each test should work in a namespace of its own, which a [`Sandbox`](super::Sandbox)
    /// provides.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the programs cannot be found
    /// or installed, or if the servers do not become ready. The next call then tries again.
    pub async fn shared() -> Result<&'static Self, Error> {
        static SHARED: OnceCell<ControlPlane> = OnceCell::const_new();
        SHARED.get_or_try_init(|| Self::start(&[])).await
    }

    /// Starts a control plane that no other test uses, and waits until it is ready. `flags` are
    /// added to the command line of kube-apiserver.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the programs cannot be found
    /// or installed, if a server exits, or if kube-apiserver is not ready within four minutes.
    pub async fn start(flags: &[&str]) -> Result<Self, Error> {
        let mut tries = 1;
        loop {
            let binaries = tokio::task::spawn_blocking(Binaries::locate)
                .await
                .map_err(failed("find the programs"))??;
            let error = match Self::launch(binaries, flags).await {
                Ok(plane) => return Ok(plane),
                Err(error) => error,
            };
            let is_port_taken = error.to_string().contains("address already in use");
            if !is_port_taken || tries >= START_TRIES {
                return Err(failed("start the control plane")(error));
            }
            tries += 1;
        }
    }

    /// Makes one attempt to start etcd and kube-apiserver, in a new folder and on new ports.
    async fn launch(binaries: Binaries, flags: &[&str]) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lapstrake-").tempdir()?;
        let path = folder.path().to_owned();
        let config = ServerConfig::new(&path)?;
        let plane = Self {
            running: Mutex::default(),
            arguments: Mutex::default(),
            binaries,
            etcd_url: config.etcd_client_url(),
            kubeconfig: folder.path().join("kubeconfig"),
            folder,
        };
        config.write_credentials(&plane.kubeconfig)?;
        plane.spawn(ETCD, config.etcd_arguments())?;
        plane.spawn(
            API_SERVER,
            config.api_server_arguments(&plane.etcd_url, flags),
        )?;
        plane.wait_until_ready(plane.client().await?).await?;
        Ok(plane)
    }

    /// Waits until the server of `client` reports that it is ready and has created the `default`
    /// namespace. Fails at once if any of the running programs exits.
    async fn wait_until_ready(&self, client: Client) -> Result<()> {
        let is_ready = || async {
            let readyz = http::Request::get("/readyz").body(Vec::new())?;
            client.request_text(readyz).await?;
            Api::<Namespace>::all(client.clone()).get("default").await?;
            Ok(())
        };
        self.wait_while_running("kube-apiserver to be ready", is_ready)
            .await
    }

    /// Repeats `probe` until it succeeds. Fails at once if any of the running programs exits.
    pub(super) async fn wait_while_running<F: Future<Output = Result<()>>>(
        &self,
        what: &str,
        probe: impl Fn() -> F,
    ) -> Result<()> {
        // An outer `Err` means "not ready yet" and is retried. An inner `Err` ends the wait.
        let check = || async {
            if let Some(message) = self.describe_exited_program()? {
                return Ok(Err(message));
            }
            probe().await.map(Ok)
        };
        within(START_LIMIT, what, check).await??;
        Ok(())
    }

    /// Returns an error message if a program that should be running has exited.
    fn describe_exited_program(&self) -> io::Result<Option<String>> {
        for program in self.running.lock().iter_mut() {
            if let Some(status) = program.process.exit_status()? {
                let log = program.process.log_tail();
                return Ok(Some(format!("a server ended with {status}:\n{log}")));
            }
        }
        Ok(None)
    }

    /// Remembers `arguments` for `program`, and starts the program unless it is already running.
    fn spawn(&self, program: &'static str, arguments: Vec<String>) -> Result<(), Error> {
        self.arguments.lock().insert(program, arguments);
        self.ensure_running(program)
    }

    /// Starts `program` with its latest arguments, unless it is already running.
    fn ensure_running(&self, program: &'static str) -> Result<(), Error> {
        let mut running = self.running.lock();
        if running.iter().any(|other| other.name == program) {
            return Ok(());
        }
        let arguments = self.arguments.lock().get(program).cloned();
        let path = self.binaries.path(program)?;
        let process = Process::spawn(&path, arguments.unwrap_or_default(), self.folder.path())
            .map_err(failed(format!("start {program}")))?;
        running.push(RunningProgram {
            name: program,
            process,
        });
        Ok(())
    }

    /// Sends `signal` to `program` and waits for it to exit. Does nothing if it is not running.
    async fn stop(&self, program: &'static str, signal: &'static str) -> Result<(), Error> {
        let running = self
            .running
            .lock()
            .extract_if(.., |other| other.name == program)
            .next();
        let Some(RunningProgram { process, .. }) = running else {
            return Ok(());
        };
        let operation = format!("end {program}");
        tokio::task::spawn_blocking(move || process.stop(signal))
            .await
            .map_err(failed(&operation))?
            .map_err(failed(&operation))
    }

    /// Kills kube-apiserver with SIGKILL. [`resume`](Self::resume) starts it again.
    ///
    /// Use this only on a control plane from [`start`](Self::start), because it would break the
    /// other tests on the shared control plane.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the process cannot be
    /// signalled or waited for.
    pub async fn kill_api_server(&self) -> Result<(), Error> {
        self.stop(API_SERVER, "KILL").await
    }

    /// Starts etcd and kube-apiserver again if they have been stopped, on the same ports as before,
    /// and waits until they are ready.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if a server cannot be started,
    /// exits, or is not ready within four minutes.
    pub async fn resume(&self) -> Result<(), Error> {
        self.ensure_running(ETCD)?;
        self.ensure_running(API_SERVER)?;
        self.wait_until_ready(self.client().await?)
            .await
            .map_err(failed("start the control plane again"))
    }

    /// Stops both servers, copies etcd's data for [`restore`](Self::restore), and starts the
    /// servers again. The copy replaces any earlier backup.
    ///
    /// Use this only on a control plane from [`start`](Self::start), because it would break the
    /// other tests on the shared control plane.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the data cannot be copied,
    /// or if the servers cannot be stopped or started.
    pub async fn back_up(&self) -> Result<(), Error> {
        self.copy_while_stopped(ETCD_DATA, ETCD_BACKUP).await
    }

    /// Stops both servers, replaces etcd's data with the last [backup](Self::back_up), and starts
    /// the servers again. Every change since the backup is lost, and resourceVersions go backwards.
    ///
    /// Use this only on a control plane from [`start`](Self::start), because it would break the
    /// other tests on the shared control plane.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if there is no backup, if the
    /// data cannot be copied, or if the servers cannot be stopped or started.
    pub async fn restore(&self) -> Result<(), Error> {
        self.copy_while_stopped(ETCD_BACKUP, ETCD_DATA).await
    }

    /// Stops both servers, replaces the folder `to` with a copy of the folder `from`, and starts
    /// the servers again. Both names are relative to the control plane's temporary folder.
    async fn copy_while_stopped(&self, from: &str, to: &str) -> Result<(), Error> {
        let from = self.folder.path().join(from);
        let to = self.folder.path().join(to);
        fs::metadata(&from).map_err(failed("find a backup"))?;
        self.kill_api_server().await?;
        self.stop(ETCD, "TERM").await?;
        // The destination does not exist before the first backup, so a failure here is expected.
        _ = fs::remove_dir_all(&to);
        let output = std::process::Command::new("cp")
            .arg("-Rp")
            .args([from, to])
            .output()
            .map_err(failed("run cp"))?;
        if !output.status.success() {
            let cause = String::from_utf8_lossy(&output.stderr).into_owned();
            return Err(failed("copy etcd's data")(cause));
        }
        self.resume().await
    }

    /// Starts kube-controller-manager with the named `controllers`, such as
    /// `garbage-collector-controller`. `flags` are added to its command line. For the usual
    /// controllers, use [`start_workload_controllers`](Self::start_workload_controllers).
    ///
    /// kube-controller-manager acts on every namespace, so use a control plane from
    /// [`start`](Self::start) and not the shared control plane. Install your CRDs first, because
    /// kube-controller-manager looks for new kinds only every 30 seconds.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the program is missing or
    /// cannot be started. conda-forge's package has the program, but the envtest release does not.
    pub fn start_controller_manager(
        &self,
        controllers: &[&str],
        flags: &[&str],
    ) -> Result<(), Error> {
        self.binaries
            .path(CONTROLLER_MANAGER)
            .map_err(|error| error.remedy(CONTROLLER_MANAGER_REMEDY))?;
        let mut arguments = vec![
            format!("--kubeconfig={}", self.kubeconfig.display()),
            controllers_flag(controllers),
            "--leader-elect=false".into(),
            "--secure-port=0".into(),
        ];
        arguments.extend(flags.iter().map(ToString::to_string));
        self.spawn(CONTROLLER_MANAGER, arguments)
    }

    /// Fails if kube-controller-manager has been started with other controllers than these.
    pub(super) fn ensure_no_other_controllers(&self, controllers: &[&str]) -> Result<(), Error> {
        match self.arguments.lock().get(CONTROLLER_MANAGER) {
            Some(arguments) if !arguments.contains(&controllers_flag(controllers)) => {
                Err(failed("start kube-controller-manager")(
                    "it is already running with other controllers",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Starts one more kube-apiserver with the same credentials, waits until it is ready, and
    /// returns an administrator's configuration for it. It runs until the control plane is dropped.
    ///
    /// The server stores its data at `etcd_url`. Pass [`etcd_url`](Self::etcd_url), or the URL of a
    /// relay to it with which the test cuts this server off from etcd.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if the server cannot be
    /// started, exits, or is not ready within four minutes.
    #[doc(hidden)] // Only lapstrake's own tests need this.
    pub async fn add_api_server(&self, etcd_url: &str) -> Result<Config, Error> {
        let start = async {
            let server = ServerConfig::new(self.folder.path())?;
            // A program's log is named after the program, so each server needs its own folder.
            let scratch = tempfile::tempdir_in(self.folder.path())?.keep();
            let path = self.binaries.path(API_SERVER)?;
            let process =
                Process::spawn(&path, server.api_server_arguments(etcd_url, &[]), &scratch)?;
            self.running.lock().push(RunningProgram {
                name: ADDED_API_SERVER,
                process,
            });
            let mut config = self.config().await?;
            config.cluster_url = server.api_server_url().parse()?;
            self.wait_until_ready(client_for(config.clone())?).await?;
            Result::<_>::Ok(config)
        };
        start.await.map_err(failed("add an API server"))
    }

    /// Returns the URL at which etcd serves its clients, without TLS.
    #[doc(hidden)] // Only lapstrake's own tests need this.
    pub fn etcd_url(&self) -> &str {
        &self.etcd_url
    }

    /// Returns the path of a kubeconfig file with an administrator's credentials for this control
    /// plane.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Returns the path of `kubectl`, which is looked for in the same place as the servers.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if `kubectl` is not there.
    pub fn kubectl(&self) -> Result<PathBuf, Error> {
        self.binaries.path("kubectl")
    }

    /// Returns a client configuration with an administrator's credentials. You can change it and
    /// then pass it to [`client_for`].
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`](crate::ErrorKind::Config) if the control plane's kubeconfig
    /// cannot be read.
    pub async fn config(&self) -> Result<Config, Error> {
        let mut config = read_kubeconfig(&self.kubeconfig).await?;
        // A proxy from `HTTPS_PROXY` could not reach the servers on this machine's loopback.
        config.proxy_url = None;
        Ok(config)
    }

    /// Returns a new client with an administrator's credentials.
    ///
    /// The client works only for as long as the tokio runtime in which it was created. Each
    /// `#[tokio::test]` has its own runtime, so each test must create its own client.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`](crate::ErrorKind::Config) if the control plane's kubeconfig
    /// cannot be read, or if no client can be built from it.
    pub async fn client(&self) -> Result<Client, Error> {
        client_for(self.config().await?)
    }
}

fn controllers_flag(controllers: &[&str]) -> String {
    format!("--controllers={}", controllers.join(","))
}
