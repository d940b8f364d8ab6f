//! Generates the credentials, the kubeconfig and the command lines of a new control plane.

use std::{fs, io, net::TcpListener, path::Path};

use serde_json::json;

use crate::error::Result;

/// The name of etcd's data folder, inside the control plane's temporary folder.
pub(super) const ETCD_DATA: &str = "etcd";

const CERTIFICATE: &str = "tls.crt";
/// The file with the key that both serves TLS and signs the tokens of service accounts.
const PRIVATE_KEY: &str = "private.key";
const PUBLIC_KEY: &str = "public.key";
const TOKENS: &str = "tokens.csv";

/// The folder that holds a control plane's files, and the loopback ports on which it listens.
pub(super) struct ServerConfig<'a> {
    folder: &'a Path,
    etcd_client_port: u16,
    etcd_peer_port: u16,
    api_server_port: u16,
}

impl<'a> ServerConfig<'a> {
    /// Chooses three ports that are free at this moment.
    pub(super) fn new(folder: &'a Path) -> io::Result<Self> {
        // All three listeners are open at the same time, so that their ports differ.
        let etcd_client = TcpListener::bind("127.0.0.1:0")?;
        let etcd_peer = TcpListener::bind("127.0.0.1:0")?;
        let api_server = TcpListener::bind("127.0.0.1:0")?;
        Ok(Self {
            folder,
            etcd_client_port: etcd_client.local_addr()?.port(),
            etcd_peer_port: etcd_peer.local_addr()?.port(),
            api_server_port: api_server.local_addr()?.port(),
        })
    }

    /// Returns the URL at which the API server listens.
    pub(super) fn api_server_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.api_server_port)
    }

    /// Writes a new key pair, a self-signed certificate and a random administrator's token to the
    /// folder. Also writes a kubeconfig that uses the token to the path `kubeconfig`.
    pub(super) fn write_credentials(&self, kubeconfig: &Path) -> Result<()> {
        let key = rcgen::KeyPair::generate()?;
        let certificate = rcgen::CertificateParams::new(["127.0.0.1".into()])?.self_signed(&key)?;
        fs::write(self.path(CERTIFICATE), certificate.pem())?;
        fs::write(self.path(PRIVATE_KEY), key.serialize_pem())?;
        fs::write(self.path(PUBLIC_KEY), key.public_key_pem())?;

        let mut random_bytes = [0; 16];
        getrandom::fill(&mut random_bytes)?;
        let token = hex::encode(random_bytes);
        // The columns are the token, the user's name, the user's uid and the user's group.
        let token_line = format!("{token},admin,admin,system:masters\n");
        fs::write(self.path(TOKENS), token_line)?;

        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{
                "name": "test",
                "cluster": {
                    "server": self.api_server_url(),
                    "certificate-authority": self.path(CERTIFICATE),
                },
            }],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{
                "name": "test",
                "context": {"cluster": "test", "user": "admin", "namespace": "default"},
            }],
        });
        fs::write(kubeconfig, config.to_string())?;
        Ok(())
    }

    pub(super) fn etcd_arguments(&self) -> Vec<String> {
        let client_url = self.etcd_client_url();
        let peer_url = format!("http://127.0.0.1:{}", self.etcd_peer_port);
        vec![
            format!("--data-dir={}", self.path(ETCD_DATA)),
            format!("--listen-client-urls={client_url}"),
            format!("--advertise-client-urls={client_url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster=default={peer_url}"),
            "--unsafe-no-fsync".into(),
        ]
    }

    /// Returns the arguments for a kube-apiserver that stores its data at `etcd_url`, with the
    /// test's `extra_flags` at the end.
    pub(super) fn api_server_arguments(&self, etcd_url: &str, extra_flags: &[&str]) -> Vec<String> {
        let private_key = self.path(PRIVATE_KEY);
        let mut arguments = vec![
            format!("--etcd-servers={etcd_url}"),
            format!("--secure-port={}", self.api_server_port),
            format!("--tls-cert-file={}", self.path(CERTIFICATE)),
            format!("--tls-private-key-file={private_key}"),
            format!("--token-auth-file={}", self.path(TOKENS)),
            format!("--service-account-key-file={}", self.path(PUBLIC_KEY)),
            format!("--service-account-signing-key-file={private_key}"),
            "--bind-address=127.0.0.1".into(),
            "--advertise-address=127.0.0.1".into(),
            "--endpoint-reconciler-type=none".into(),
            "--authorization-mode=RBAC".into(),
            "--service-account-issuer=https://127.0.0.1".into(),
            "--service-cluster-ip-range=10.96.0.0/16".into(),
            // This plugin admits a Pod only once the Pod's ServiceAccount exists. The `default`
            // account of a namespace is created by kube-controller-manager, which is not running.
            "--disable-admission-plugins=ServiceAccount".into(),
        ];
        arguments.extend(extra_flags.iter().map(ToString::to_string));
        arguments
    }

    pub(super) fn etcd_client_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.etcd_client_port)
    }

    /// Returns the full path of the entry `name` in the control plane's folder, as text.
    fn path(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }
}
