//! Tokens, client certificates and CAs that are rotated while the client runs.

use std::{fs, time::SystemTime};

use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::ServiceAccount};
use tempfile::TempDir;

use super::{authority::*, gateway::*, proxies::proxy_for, *};

/// The files from which a client gets its certificate, directly or through a credential plugin.
struct Files(TempDir);

impl Files {
    fn new(config: &mut Config, has_plugin: bool) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "cat",
            "args": [files.path("credential")],
            "interactiveMode": "Never",
        });
        config.auth_info = typed(if has_plugin {
            json!({"exec": plugin})
        } else {
            json!({"client-certificate": files.path("crt"), "client-key": files.path("key")})
        });
        files
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn store(&self, issued: Issued) {
        let status =
            json!({"clientCertificateData": issued.certificate, "clientKeyData": issued.key});
        fs::write(
            self.path("credential"),
            json!({"status": status}).to_string(),
        )
        .unwrap();
        fs::write(self.path("crt"), issued.certificate).unwrap();
        fs::write(self.path("key"), issued.key).unwrap();
    }
}

async fn who_am_i(client: &Client) -> kube::Result<Value> {
    let api = Api::<SelfSubjectReview>::all(client.clone());
    let review = api.create(&Default::default(), &Default::default()).await?;
    Ok(json!(review)["status"]["userInfo"]["username"].take())
}

async fn until_it_works(client: &Client) {
    let version = eventually("a request to succeed", || client.apiserver_version());
    version.await.unwrap();
}

#[tokio::test]
async fn a_client_certificate_is_replaced_after_a_401_and_before_it_expires() {
    let authority = Authority::new();
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&ca_file, authority.pem()).unwrap();
    let flag = format!("--client-ca-file={}", ca_file.path().display());
    let plane = ControlPlane::start(&[&flag]).await.unwrap();
    for has_plugin in [false, true] {
        let mut config = plane.config().await.unwrap();
        proxy_for(&mut config, "http").await;
        let files = Files::new(&mut config, has_plugin);

        // kube-apiserver completes the handshake with an expired certificate.
        files.store(authority.issue("expired", SystemTime::now() - HOUR));
        let client = client_for(&config);
        files.store(authority.issue("renewed", SystemTime::now() + HOUR));
        let error = who_am_i(&client).await.unwrap_err();
        assert!(matches!(error, kube::Error::Api(status) if status.code == 401));
        assert_eq!(who_am_i(&client).await.unwrap(), "renewed");

        let expiry = SystemTime::now() + Duration::from_secs(6);
        files.store(authority.issue("short-lived", expiry));
        let client = client_for(&config);
        files.store(authority.issue("renewed", SystemTime::now() + HOUR));
        let is_renewed = || async {
            let name = who_am_i(&client).await;
            // Only a request that a slow machine has delayed past the expiry may be refused.
            assert!(name.is_ok() || SystemTime::now() + 1000 * MS > expiry);
            name.ok().filter(|name| name == "renewed").ok_or("not yet")
        };
        eventually("the new certificate", is_renewed).await.unwrap();
    }
}

#[tokio::test]
async fn a_certificate_that_has_expired_while_the_client_was_idle_is_not_used() {
    let gateway = Gateway::start(World::new().await, HTTP1).await;
    let authority = &gateway.authority;
    *gateway.tls.lock() = authority.server(HTTP1, Some(authority));
    let mut config = gateway.config.clone();
    let files = Files::new(&mut config, true);
    // A client cannot be built in time if the machine is slow, so each try gets more.
    let mut life = Duration::from_secs(2);
    let (client, expiry) = loop {
        let expiry = SystemTime::now() + life;
        files.store(authority.issue("short-lived", expiry));
        let client = client_for(&config);
        if SystemTime::now() + 1000 * MS < expiry {
            break (client, expiry);
        }
        life *= 2;
    };
    files.store(authority.issue("renewed", SystemTime::now() + HOUR));
    until("the expiry", || SystemTime::now() > expiry + 1000 * MS).await;
    client.apiserver_version().await.unwrap();
}

#[tokio::test]
async fn a_client_certificate_is_replaced_after_a_gateway_has_failed_the_handshake() {
    for (protocol, has_plugin) in [(HTTP2, false), (HTTP2, true), (HTTP1, false)] {
        let gateway = Gateway::start(World::new().await, protocol).await;
        let authority = &gateway.authority;
        *gateway.tls.lock() = authority.server(protocol, Some(authority));
        let mut config = gateway.config.clone();
        proxy_for(&mut config, "socks5").await;
        let files = Files::new(&mut config, has_plugin);
        files.store(authority.issue("expired", SystemTime::now() - HOUR));
        let client = client_for(&config);
        client.apiserver_version().await.unwrap_err();
        files.store(authority.issue("renewed", SystemTime::now() + HOUR));
        until_it_works(&client).await;
    }
}

#[tokio::test]
async fn the_ca_file_of_a_kubeconfig_is_read_again_unless_the_program_has_chosen_other_roots() {
    for protocol in [HTTP2, HTTP1] {
        let gateway = Gateway::start(World::new().await, protocol).await;
        let folder = tempfile::tempdir().unwrap();
        let (ca_file, file) = (folder.path().join("ca.crt"), folder.path().join("config"));
        let server = gateway.config.cluster_url.to_string();
        let kubeconfig = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "b"}}],
            "clusters": [{"name": "b", "cluster": {"server": server, "certificate-authority": "ca.crt"}}],
        });
        fs::write(&ca_file, gateway.authority.pem()).unwrap();
        fs::write(&file, kubeconfig.to_string()).unwrap();
        let mut config = lapstrake::read_kubeconfig(&file).await.unwrap();
        config.proxy_url = None;
        proxy_for(&mut config, "http").await;
        let client = client_for(&config);
        client.apiserver_version().await.unwrap();

        let next = Authority::new();
        *gateway.tls.lock() = next.server(protocol, None);
        fs::write(&ca_file, next.pem()).unwrap();
        gateway.go_away();
        until("connections to close", || gateway.open_connections() == 0).await;
        until_it_works(&client).await;

        config.root_cert = Some(vec![Authority::new().der()]);
        let error = client_for(&config).apiserver_version().await.unwrap_err();
        assert!(error.to_string().contains("UnknownIssuer"), "{error}");
    }
}

#[tokio::test]
async fn a_rotated_token_is_picked_up_through_a_proxy() {
    let mut config = shared_config(World::new().await).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "revoked").unwrap();
    let kubeconfig = fs::read(ControlPlane::shared().await.unwrap().kubeconfig()).unwrap();
    let kubeconfig: Value = serde_json::from_slice(&kubeconfig).unwrap();
    config.auth_info = typed(json!({"tokenFile": file.path()}));
    proxy_for(&mut config, "http").await;
    let client = client_for(&config);
    fs::write(
        &file,
        kubeconfig["users"][0]["user"]["token"].as_str().unwrap(),
    )
    .unwrap();
    // Only on a very slow machine has kube's own timer read the file again by now.
    _ = who_am_i(&client).await;
    assert_eq!(who_am_i(&client).await.unwrap(), "admin");
}

#[tokio::test]
async fn refused_credentials_show_in_readiness_and_a_rotated_token_is_picked_up() {
    let (world, folder) = (World::new().await, tempfile::tempdir().unwrap());
    let (account, file) = (Account::new(world).await, folder.path().join("token"));
    for resource in ["foos", "configmaps"] {
        account.grant(world, resource, &["*"]).await;
    }
    std::fs::write(&file, &account.token).unwrap();
    let mut config = shared_config(world).await;
    (config.auth_info.token, config.auth_info.token_file) =
        (None, Some(file.display().to_string()));
    let controller = Controller::<Foo>::new("operator", lapstrake::client_for(config).unwrap())
        .namespaces([world.namespace()]);
    let running = world.start(
        controller.owns::<ConfigMap>(),
        filtered().layer(RetryLayer::new()),
        mirror,
    );
    world.create("a").await;
    world.served("a").await;

    // The server remembers a good token for 10 s.
    world.delete::<ServiceAccount>("operator").await;
    let rounds = AtomicUsize::new(0);
    let is_refused = || async {
        world
            .edit("a", &rounds.fetch_add(1, SeqCst).to_string())
            .await;
        Some(running.operator.health().to_string())
            .filter(|health| health.contains("its client is forbidden"))
            .ok_or("not yet")
    };
    assert!(
        eventually("a 401", is_refused)
            .await
            .unwrap()
            .contains("renew the credentials")
    );
    std::fs::write(&file, Account::new(world).await.token).unwrap();
    world.served("a").await;
    running.until_ready().await;
}
