//! `examples/site` as several processes that are stopped, killed and frozen, as the API server's audit
//! log shows them.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use futures::{StreamExt, stream};
use kube::{
    Api,
    api::{ApiResource, GroupVersionKind, Patch, PatchParams},
};
use tokio::process::Child;

use super::*;
use crate::examples::{example, signal};

const SITES: usize = 90;

struct Process {
    child: Child,
    output: PathBuf,
}

impl Process {
    /// Starts a replica, which the audit log and its Lease know by `name`.
    fn start(plane: &ControlPlane, folder: &Path, name: &str) -> Self {
        let text = fs::read_to_string(plane.kubeconfig()).unwrap();
        let mut config = documents(&text).remove(0);
        let user = json!({"as": name, "as-groups": ["system:masters"]});
        json_patch::merge(&mut config["users"][0]["user"], &user);
        let kubeconfig = folder.join(format!("{name}.json"));
        fs::write(&kubeconfig, config.to_string()).unwrap();

        let output = folder.join(format!("{name}.out"));
        let mut command = example("site");
        command
            .args(
                "--balance --lease-duration 10s --renew-deadline 6s --retry-period 500ms"
                    .split(' '),
            )
            .env("KUBECONFIG", kubeconfig)
            .env("HOSTNAME", name)
            .env("RUST_LOG", "warn")
            .stdout(fs::File::create(&output).unwrap())
            .stderr(Stdio::inherit());
        let child = command.spawn().unwrap();
        Self { child, output }
    }

    fn calls(&self) -> usize {
        fs::read_to_string(&self.output).unwrap().lines().count()
    }
}

struct Sites {
    client: Client,
    api: Api<DynamicObject>,
    edits: AtomicUsize,
    /// The steady edits pause while this is locked.
    turn: tokio::sync::Mutex<()>,
}

impl Sites {
    async fn edit(&self, index: usize) {
        let html = self.edits.fetch_add(1, SeqCst).to_string();
        let (name, params) = (format!("site-{index}"), PatchParams::apply("user"));
        let site = json!({"apiVersion": "bench.example.com/v1", "kind": "Site",
            "metadata": {"name": name}, "spec": {"html": html, "replicas": 1}});
        self.api
            .patch(&name, &params, &Patch::Apply(site))
            .await
            .unwrap();
    }

    async fn edit_steadily(&self) -> ! {
        loop {
            tokio::time::sleep(100 * MS).await;
            let _turn = self.turn.lock().await;
            self.edit(fastrand::usize(..SITES)).await;
        }
    }

    async fn edit_each(&self) {
        stream::iter(0..SITES)
            .for_each_concurrent(4, |index| self.edit(index))
            .await;
        self.until_served().await;
    }

    /// Waits until each Site's status and ConfigMap show its latest edit.
    async fn until_served(&self) {
        let check = || async {
            tokio::time::sleep(200 * MS).await;
            let pages = Api::<ConfigMap>::default_namespaced(self.client.clone());
            let pages = pages.list(&Default::default()).await.unwrap();
            let html = |page: ConfigMap| (page.name_any(), json!(page.data)["index.html"].clone());
            let pages: HashMap<String, Value> = pages.into_iter().map(html).collect();
            for site in self.api.list(&Default::default()).await.unwrap() {
                let is_served = pages.get(&site.name_any()) == Some(&site.data["spec"]["html"])
                    && site.data["status"]["observedGeneration"] == json!(site.metadata.generation);
                if !is_served {
                    return Err(site.name_any());
                }
            }
            Ok(())
        };
        eventually("every Site to be served", check).await.unwrap();
    }

    /// Waits until `processes` have settled, and checks that they share the work and lose none.
    async fn check(&self, processes: &[&Process]) {
        until_even(self.client.clone(), processes.len()).await;
        let _turn = self.turn.lock().await;
        self.until_served().await;
        // These edits take the place of the passes with which a replica takes over.
        self.edit_each().await;
        let before: Vec<usize> = processes.iter().map(|process| process.calls()).collect();
        self.edit_each().await;
        let new_calls = |(process, before): (&&Process, usize)| process.calls() - before;
        let calls: Vec<usize> = processes.iter().zip(before).map(new_calls).collect();
        assert_eq!(calls.iter().sum::<usize>(), SITES, "{calls:?}");
        let least = 0.7 * SITES as f64 / processes.len() as f64;
        assert!(
            calls.iter().all(|calls| *calls as f64 >= least),
            "{calls:?}"
        );
    }
}

/// Checks that each write came from a replica that claimed its slot at that time, and that the last
/// writer of that slot had lost it. Returns how often a slot had a new writer.
fn check_audit_log(log: &str) -> usize {
    let mut entries: Vec<Value> = log.lines().filter_map(|line| line.parse().ok()).collect();
    entries.sort_by_key(|entry| entry["requestReceivedTimestamp"].to_string());
    let mut seats = HashMap::<String, (String, Vec<usize>)>::new();
    // The last writer of each slot, and whether it still claims that slot.
    let mut writers = HashMap::<usize, (String, bool)>::new();
    let mut changes = 0;
    for entry in entries {
        let Some(replica) = entry["impersonatedUser"]["username"].as_str() else {
            continue;
        };
        let name = entry["objectRef"]["name"].as_str().unwrap_or_default();
        let resource = &entry["objectRef"]["resource"];
        let is_stored = entry["responseStatus"]["code"].as_u64() < Some(300);
        if resource == "leases" && is_stored {
            match seat_in(&entry["responseObject"]) {
                Some(seat) => seats.insert(name.into(), seat),
                None => seats.remove(name),
            };
        }
        let claims = |replica: &str, slot| {
            let is_its = |holder: &str| holder.split('_').next() == Some(replica);
            seats
                .values()
                .any(|(holder, slots)| is_its(holder) && slots.contains(&slot))
        };
        if resource == "leases" || resource == "selfsubjectaccessreviews" {
            for (slot, (writer, holds)) in &mut writers {
                *holds &= claims(writer, *slot);
            }
            continue;
        }
        let slot = slot_of("default", name);
        assert!(claims(replica, slot), "a write without a claim: {entry}");
        if let Some((last, holds)) = writers.insert(slot, (replica.into(), true))
            && last != replica
        {
            assert!(!holds, "{last} still had the slot: {entry}");
            changes += 1;
        }
    }
    changes
}

#[tokio::test]
#[ignore = "needs a minute or more"]
async fn sites_are_served_once_and_by_one_replica_through_sigterm_sigkill_and_sigstop() {
    let folder = tempfile::tempdir().unwrap();
    let (policy, log) = (folder.path().join("policy"), folder.path().join("audit"));
    let rules = json!([
        {"level": "RequestResponse", "users": ["admin"], "verbs": ["create", "patch"],
            "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "users": ["admin"], "verbs": ["create", "update", "patch", "delete"]},
    ]);
    let text = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy",
        "omitStages": ["RequestReceived"], "rules": rules});
    fs::write(&policy, text.to_string()).unwrap();
    let flags = [
        format!("--audit-policy-file={}", policy.display()),
        format!("--audit-log-path={}", log.display()),
    ];
    let plane = ControlPlane::start(&[&flags[0], &flags[1]]).await.unwrap();
    let crd = typed(open_crd("bench.example.com", "Site", &["v1"]));
    World::bare(&plane).await.install_crd(&crd).await.unwrap();
    let client = plane.client().await.unwrap();
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("bench.example.com", "v1", "Site"));
    let sites = Sites {
        api: Api::default_namespaced_with(client.clone(), &kind),
        client,
        edits: AtomicUsize::new(0),
        turn: Default::default(),
    };
    let start = |name| Process::start(&plane, folder.path(), name);

    let mut first = start("first");
    sites.edit_each().await;
    let story = async {
        sites.check(&[&first]).await;
        let (mut second, third) = (start("second"), start("third"));
        sites.check(&[&first, &second, &third]).await;

        // Nothing can recall a write that has passed its last check, so the replica is frozen between
        // two edits. When it wakes, the events of many edits are waiting for it.
        let turn = sites.turn.lock().await;
        sites.until_served().await;
        signal(&third.child, "STOP").await;
        drop(turn);
        sites.check(&[&first, &second]).await;
        signal(&third.child, "CONT").await;
        sites.check(&[&first, &second, &third]).await;

        signal(&first.child, "TERM").await;
        assert!(first.child.wait().await.unwrap().success());
        sites.check(&[&second, &third]).await;
        second.child.kill().await.unwrap();
        sites.check(&[&third]).await;
    };
    tokio::select! {
        () = story => {}
        never = sites.edit_steadily() => never,
    }
    let changes = check_audit_log(&fs::read_to_string(log).unwrap());
    assert!(changes > SITES, "only {changes} slots had a new writer");
}
