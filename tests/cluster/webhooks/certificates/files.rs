//! A certificate that somebody else mounts.

use std::fs;

use super::*;

#[tokio::test]
async fn mounted_files_are_served_and_read_again_with_no_request_or_permission() {
    let world = World::new().await;
    let mount = tempfile::tempdir().unwrap();
    let write = |name, pem| fs::write(mount.path().join(name), pem).unwrap();
    let line = format!("--webhook-certificates {}", mount.path().display());
    let operator = world.install_replica(&line).await;
    let rights = granted(&operator).concat();
    assert!(
        !rights.contains("secrets") && !rights.contains("webhook"),
        "{rights}"
    );
    let replica = Running::new(operator);
    replica.until_health("tls.crt").await;
    assert!(!replica.operator.health().serves_webhooks);

    let [(old, old_key), (new, new_key)] = [world; 2].map(self_signed);
    write("tls.crt", &old);
    write("tls.key", &old_key);
    world.until_served(&old).await;

    write("tls.crt", &new);
    replica
        .until_health("tls.key is not the key of tls.crt")
        .await;
    world.until_served(&old).await;
    write("tls.key", &new_key);
    world.until_served(&new).await;
    replica.until_ready().await;

    let is_ours = |resource: &str| ["secrets", VALIDATING, MUTATING].contains(&resource);
    assert_eq!(world.requests(|it| is_ours(&it.resource)), [""; 0]);
}
