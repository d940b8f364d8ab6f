//! The examples, as the programs that users run.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use lapstrake::testkit::ControlPlane;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::support::*;

/// `cargo test` builds the examples beside the tests; `cargo test --test cluster` does not.
pub(crate) fn example(name: &str) -> Command {
    let path = std::env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name("examples")
        .join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    let mut command = Command::new(path);
    command
        .env_remove("RUST_LOG")
        .env_remove("KUBERNETES_SERVICE_HOST")
        .env("KUBECONFIG", "/nonexistent/kubeconfig");
    std::env::vars()
        .filter(|(name, _)| name.starts_with("OTEL_"))
        .for_each(|(name, _)| _ = command.env_remove(name));
    command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command
}

pub(crate) async fn signal(child: &Child, name: &str) {
    let sent = Command::new("kill")
        .args([format!("-{name}"), child.id().unwrap().to_string()])
        .status()
        .await;
    assert!(sent.unwrap().success());
}

pub(crate) async fn finish(child: Child) -> (bool, String, String) {
    let output = tokio::time::timeout(Duration::from_secs(180), child.wait_with_output())
        .await
        .unwrap()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// Waits until no process names `folder`, and nothing is in it.
async fn until_nothing_is_left(folder: &Path) {
    let check = || async {
        let listing = String::from_utf8_lossy(
            &Command::new("ps")
                .args(["-Aww", "-o", "args"])
                .output()
                .await
                .unwrap()
                .stdout,
        )
        .into_owned();
        let processes: Vec<String> = listing
            .lines()
            .filter(|line| line.contains(folder.to_str().unwrap()))
            .map(Into::into)
            .collect();
        let files: Vec<PathBuf> = std::fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        if processes.is_empty() && files.is_empty() {
            Ok(())
        } else {
            Err((processes, files))
        }
    };
    eventually("the control plane to go", check).await.unwrap();
}

#[tokio::test]
async fn the_demo_checks_each_step_and_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let (success, out, log) = finish(
        example("webpage")
            .env("TMPDIR", scratch.path())
            .spawn()
            .unwrap(),
    )
    .await;
    assert!(success && out.contains("All outcomes held."), "{out}{log}");
    assert!(
        out.contains("pass over hello") && out.contains("apply ConfigMap") && log.contains("INFO"),
        "{out}{log}"
    );
    for part in [
        "Event Serving",
        "+ spec.template.spec.containers[0].image: \"nginx:1.30\"",
        "│  └─ write apply ConfigMap hello: sent created",
    ] {
        assert!(out.contains(part), "{out}");
    }
    until_nothing_is_left(scratch.path()).await;
}

#[tokio::test]
async fn the_demo_applies_files_stays_within_reach_and_leaves_nothing_behind_when_killed() {
    let (scratch, files) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let file = files.path().join("my pages.yaml");
    std::fs::write(
        &file,
        "{apiVersion: example.com/v1, kind: WebPage, metadata: {name: mine}, spec: {html: hi}}",
    )
    .unwrap();
    let mut demo = example("webpage")
        .env("TMPDIR", scratch.path())
        .arg("--stay")
        .arg(file)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut inspector = String::new();
    let kubectl = loop {
        let line = lines.next_line().await.unwrap().expect("the demo ended");
        inspector.extend(line.trim().strip_suffix(" is the inspector"));
        if line.contains("--kubeconfig") {
            break line;
        }
    };
    let listed = Command::new("sh")
        .args(["-c", &kubectl])
        .env("HOME", files.path())
        .output()
        .await
        .unwrap();
    assert!(
        String::from_utf8_lossy(&listed.stdout).contains("http://mine."),
        "{listed:?}"
    );
    assert!(
        http_get(&format!("{inspector}api/overview"))
            .await
            .1
            .contains("server: its controller has not seen")
    );
    signal(&demo, "KILL").await;
    until_nothing_is_left(scratch.path()).await;
}

#[tokio::test]
async fn hello_runs_on_a_cluster_until_it_is_signalled() {
    let (world, plane) = (World::new().await, ControlPlane::shared().await.unwrap());
    let (success, _, log) = finish(example("hello").arg("run").spawn().unwrap()).await;
    assert!(
        !success
            && log.contains("/nonexistent/kubeconfig is unreadable")
            && log.contains("point KUBECONFIG"),
        "{log}"
    );
    let hello = || {
        example("hello")
            .arg("run")
            .env("KUBECONFIG", plane.kubeconfig())
            .spawn()
            .unwrap()
    };
    let (success, _, log) = finish(hello()).await;
    assert!(!success && log.contains("install its CRD"), "{log}");

    world
        .apply_yaml(
            &finish(example("hello").arg("crds").spawn().unwrap())
                .await
                .1,
        )
        .await
        .unwrap();
    for name in ["TERM", "INT"] {
        let operator = hello();
        world.apply(&json!({"apiVersion": "example.com/v1", "kind": "Hello", "metadata": {"name": "a"}, "spec": {"name": name}})).await.unwrap();
        world
            .wait_for("a", |child: &ConfigMap| {
                json!(child.data)["greeting"] == format!("Hello, {name}!")
            })
            .await
            .unwrap();
        signal(&operator, name).await;
        let (success, _, log) = finish(operator).await;
        assert!(success && log.contains("stopping"), "{log}");
    }
}
