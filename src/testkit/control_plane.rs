use std::{
    collections::HashMap,
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, Config};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{binaries::Binaries, failed, process::Process, within};
use crate::{
    api::{client_for, read_kubeconfig},
    error::{Error, Result},
};

/// A port can be taken between our finding it free and the server's binding it.
const START_TRIES: usize = 3;
/// It takes seconds, but several servers that start on one busy core take over a minute.
const START_LIMIT: Duration = Duration::from_secs(240);

/// An etcd and a kube-apiserver on loopback, stopped when dropped. There is no kubelet and no scheduler.
///
/// The programs come from the folder in `KUBEBUILDER_ASSETS`, or from `PATH`. Otherwise they are installed once in
/// the user's cache folder: from conda-forge if micromamba, mamba or conda is on `PATH`, or else from Kubernetes'
/// test release, which is checked against a pinned SHA-512.
#[derive(Debug)]
pub struct ControlPlane {
    processes: Mutex<Vec<(&'static str, Process)>>,
    /// What each program was last started with.
    arguments: Mutex<HashMap<&'static str, Vec<String>>>,
    binaries: Binaries,
    kubeconfig: PathBuf,
    folder: TempDir,
}

impl ControlPlane {
    /// The control plane of this process, started on first use. Tests share it, each in its own namespace.
    pub async fn shared() -> Result<&'static Self, Error> {
        static SHARED: OnceCell<ControlPlane> = OnceCell::const_new();
        SHARED.get_or_try_init(|| Self::start(&[])).await
    }

    /// Starts a control plane of the caller's own, with more `flags` for kube-apiserver.
    pub async fn start(flags: &[&str]) -> Result<Self, Error> {
        let mut tries = 1;
        loop {
            let binaries = tokio::task::spawn_blocking(Binaries::locate)
                .await
                .map_err(failed("find the programs"))??;
            match Self::launch(binaries, flags).await {
                Err(error)
                    if tries < START_TRIES
                        && error.to_string().contains("address already in use") =>
                {
                    tries += 1
                }
                result => return result.map_err(failed("start the control plane")),
            }
        }
    }

    async fn launch(binaries: Binaries, flags: &[&str]) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lapstrake-").tempdir()?;
        let kubeconfig = folder.path().join("kubeconfig");
        let plane = Self {
            processes: Mutex::default(),
            arguments: Mutex::default(),
            binaries,
            kubeconfig,
            folder,
        };
        let file = |name: &str| plane.folder.path().join(name).display().to_string();
        let [store, peer, api] = free_ports()?;

        let key = rcgen::KeyPair::generate()?;
        fs::write(
            file("tls.crt"),
            rcgen::CertificateParams::new(["127.0.0.1".into()])?
                .self_signed(&key)?
                .pem(),
        )?;
        fs::write(file("private.key"), key.serialize_pem())?;
        fs::write(file("public.key"), key.public_key_pem())?;
        let mut token = [0; 16];
        getrandom::fill(&mut token)?;
        let token = hex::encode(token);
        fs::write(
            file("tokens.csv"),
            format!("{token},admin,admin,system:masters\n"),
        )?;
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://127.0.0.1:{api}"), "certificate-authority": file("tls.crt")}}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "default"}}],
        });
        fs::write(&plane.kubeconfig, config.to_string())?;

        let (store, peer) = (
            format!("http://127.0.0.1:{store}"),
            format!("http://127.0.0.1:{peer}"),
        );
        plane.spawn(
            "etcd",
            [
                format!("--data-dir={}", file("etcd")),
                format!("--listen-client-urls={store}"),
                format!("--advertise-client-urls={store}"),
                format!("--listen-peer-urls={peer}"),
                format!("--initial-advertise-peer-urls={peer}"),
                format!("--initial-cluster=default={peer}"),
                "--unsafe-no-fsync".into(),
            ],
        )?;
        let standard = [
            format!("--etcd-servers={store}"),
            format!("--secure-port={api}"),
            format!("--tls-cert-file={}", file("tls.crt")),
            format!("--tls-private-key-file={}", file("private.key")),
            format!("--token-auth-file={}", file("tokens.csv")),
            format!("--service-account-key-file={}", file("public.key")),
            format!("--service-account-signing-key-file={}", file("private.key")),
        ];
        let fixed = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16",
            // It would hold every Pod up for an account that only the controller manager makes.
            "--disable-admission-plugins=ServiceAccount",
        ];
        plane.spawn(
            "kube-apiserver",
            standard
                .into_iter()
                .chain(fixed.iter().chain(flags).map(ToString::to_string)),
        )?;
        plane.until_ready().await?;
        Ok(plane)
    }

    async fn until_ready(&self) -> Result<()> {
        let client = self.client().await?;
        let check = || async {
            for (_, process) in self.processes.lock().iter_mut() {
                if let Some(status) = process.exit_status()? {
                    return Ok(Err(format!(
                        "a server ended with {status}:\n{}",
                        process.last_words()
                    )));
                }
            }
            client
                .request_text(http::Request::get("/readyz").body(Vec::new())?)
                .await?;
            Api::<Namespace>::all(client.clone()).get("default").await?;
            Ok::<_, tower::BoxError>(Ok(()))
        };
        Ok(within(START_LIMIT, "kube-apiserver to be ready", check).await??)
    }

    fn spawn(
        &self,
        program: &'static str,
        args: impl IntoIterator<Item = String>,
    ) -> Result<(), Error> {
        self.arguments
            .lock()
            .insert(program, args.into_iter().collect());
        self.ensure_running(program)
    }

    fn ensure_running(&self, program: &'static str) -> Result<(), Error> {
        let mut processes = self.processes.lock();
        if processes.iter().all(|(name, _)| *name != program) {
            let args = self
                .arguments
                .lock()
                .get(program)
                .cloned()
                .unwrap_or_default();
            let process = Process::spawn(&self.binaries.path(program)?, args, self.folder.path());
            processes.push((
                program,
                process.map_err(failed(format!("start {program}")))?,
            ));
        }
        Ok(())
    }

    async fn end(&self, program: &'static str, signal: &'static str) -> Result<(), Error> {
        let running = self
            .processes
            .lock()
            .extract_if(.., |(name, _)| *name == program)
            .next();
        let ended = tokio::task::spawn_blocking(move || {
            running.map_or(Ok(()), |(_, process)| process.end(signal))
        });
        ended
            .await
            .map_err(failed(format!("end {program}")))?
            .map_err(failed(format!("end {program}")))
    }

    /// Kills kube-apiserver. Like the three calls that follow, it is for a control plane of your own.
    pub async fn kill_api_server(&self) -> Result<(), Error> {
        self.end("kube-apiserver", "KILL").await
    }

    /// Starts what has been stopped, at its old address, and waits until it is ready.
    pub async fn resume(&self) -> Result<(), Error> {
        ["etcd", "kube-apiserver"]
            .into_iter()
            .try_for_each(|program| self.ensure_running(program))?;
        self.until_ready()
            .await
            .map_err(failed("start the control plane again"))
    }

    /// Stops both servers, copies etcd's data, and resumes.
    pub async fn back_up(&self) -> Result<(), Error> {
        self.copy_data("etcd", "backup").await
    }

    /// Stops both servers, and resumes on the last [backup](Self::back_up). Versions then run backwards.
    pub async fn restore(&self) -> Result<(), Error> {
        self.copy_data("backup", "etcd").await
    }

    async fn copy_data(&self, from: &str, to: &str) -> Result<(), Error> {
        let (from, to) = (self.folder.path().join(from), self.folder.path().join(to));
        fs::metadata(&from).map_err(failed("find a backup"))?;
        self.kill_api_server().await?;
        self.end("etcd", "TERM").await?;
        _ = fs::remove_dir_all(&to);
        let copied = std::process::Command::new("cp")
            .arg("-Rp")
            .args([from, to])
            .output()
            .map_err(failed("run cp"))?;
        if !copied.status.success() {
            return Err(failed("copy etcd's data")(
                String::from_utf8_lossy(&copied.stderr).into_owned(),
            ));
        }
        self.resume().await
    }

    /// Starts kube-controller-manager with the named controllers, such as `garbage-collector-controller`, and more
    /// `flags`.
    ///
    /// It acts on every namespace, so use a control plane of your own. Install CRDs first: it looks for new ones
    /// only every 30 s. Kubernetes' test release lacks the program; conda-forge's has it.
    pub fn start_controller_manager(
        &self,
        controllers: &[&str],
        flags: &[&str],
    ) -> Result<(), Error> {
        let chosen = [
            format!("--kubeconfig={}", self.kubeconfig.display()),
            format!("--controllers={}", controllers.join(",")),
        ];
        let rest = ["--leader-elect=false", "--secure-port=0"]
            .iter()
            .chain(flags)
            .map(ToString::to_string);
        self.spawn("kube-controller-manager", chosen.into_iter().chain(rest))
    }

    /// A kubeconfig file with an administrator's credentials.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The `kubectl` that came with the servers.
    pub fn kubectl(&self) -> Result<PathBuf, Error> {
        self.binaries.path("kubectl")
    }

    /// An administrator's configuration, to change and give to [`client_for`].
    pub async fn config(&self) -> Result<Config, Error> {
        let mut config = read_kubeconfig(&self.kubeconfig).await?;
        // A proxy from the environment has no way to our loopback.
        config.proxy_url = None;
        Ok(config)
    }

    /// An administrator's client. It works only while the runtime that made it runs, so each test makes its own.
    pub async fn client(&self) -> Result<Client, Error> {
        client_for(self.config().await?)
    }
}

fn free_ports() -> std::io::Result<[u16; 3]> {
    // All three are held at once, so that they differ.
    let bind = || TcpListener::bind("127.0.0.1:0");
    let [a, b, c] = [bind()?, bind()?, bind()?];
    Ok([
        a.local_addr()?.port(),
        b.local_addr()?.port(),
        c.local_addr()?.port(),
    ])
}
