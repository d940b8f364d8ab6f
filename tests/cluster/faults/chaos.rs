//! Two replicas, users, a meddler, a copier and faults, all at random. The seed picks what is done, and the machine the
//! timing.
//!
//! `CHAOS_MINUTES=30 cargo test --test cluster chaos -- --ignored --nocapture` makes a long run, and `CHAOS_SEED` sets
//! the seed.

use std::{collections::HashSet, path::Path, process::Stdio, time::Instant};

use kube::{
    Api, CustomResourceExt,
    api::{DeleteParams, Patch, Preconditions},
};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{
    audit::{self, Auditor},
    copier::Copier,
    relay::Relay,
    replica,
};
use crate::{examples::signal, support::*};

const ROLE: &str = "LAPSTRAKE_TEST_REPLICA";
pub(super) const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// Longer than the longest retry of a replica.
const QUIET: Duration = Duration::from_secs(6);
const FAULTS: [Fault; 8] = [
    Fault::Partition,
    Fault::Kill,
    Fault::Restore,
    Fault::Stop,
    Fault::Cut,
    Fault::Outage,
    Fault::Schema,
    Fault::Silence,
];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Stop,
    Partition,
    Cut,
    Silence,
    Outage,
    Restore,
    Schema,
}

struct Replica {
    name: String,
    relay: Relay,
    process: Child,
}

struct Chaos<'a> {
    plane: &'a ControlPlane,
    world: &'static World,
    folder: &'a Path,
    replicas: Vec<Replica>,
    started: usize,
    /// Primaries that a restore took away, or left without their finalizer.
    lost: HashSet<String>,
    /// Held while the users must wait.
    gate: &'a tokio::sync::Mutex<()>,
    rng: fastrand::Rng,
}

/// One thing that a user or the meddler does. It may fail.
async fn disturb(world: &World, rng: &mut fastrand::Rng) -> Result<()> {
    let (primaries, children) = (
        Api::<Foo>::default_namespaced(world.admin()),
        Api::<ConfigMap>::default_namespaced(world.admin()),
    );
    let (name, params) = (NAMES[rng.usize(..NAMES.len())], Default::default());
    let spec = FooSpec {
        value: rng.u16(..).to_string(),
        count: Some(rng.u32(..4)),
    };
    let child = format!("{name}-{}", ["root", "link", "0", "2"][rng.usize(..4)]);
    match rng.u8(..10) {
        0..3 => drop(
            primaries
                .patch(name, &params, &Patch::Merge(json!({"spec": spec})))
                .await?,
        ),
        3..6 => drop(
            primaries
                .create(&Default::default(), &Foo::new(name, spec))
                .await?,
        ),
        6 => {
            // Without the version, the server can let it go in the instant that it gains its finalizer.
            let preconditions = Preconditions {
                resource_version: primaries.get(name).await?.resource_version(),
                uid: None,
            };
            primaries
                .delete(name, &DeleteParams::default().preconditions(preconditions))
                .await?;
        }
        7 => drop(
            children
                .patch(
                    &child,
                    &params,
                    &Patch::Merge(json!({"data": {"value": "meddled"}})),
                )
                .await?,
        ),
        8 => drop(children.delete(&child, &Default::default()).await?),
        _ => drop(
            children
                .patch(
                    &format!("{name}-link"),
                    &params,
                    &Patch::Merge(json!({"metadata": {"labels": null}})),
                )
                .await?,
        ),
    }
    Ok(())
}

impl Chaos<'_> {
    async fn start_replica(&mut self, relay: Relay) {
        self.started += 1;
        let name = format!("replica-{}", self.started);
        let paths = [self.plane.kubeconfig(), self.folder].map(Path::display);
        let role = format!(
            "{name}\n{}\n{}\n{}\n{}",
            relay.url,
            paths[0],
            self.world.namespace(),
            paths[1]
        );
        let log = std::fs::File::create(self.folder.join(format!("{name}.log"))).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["faults::chaos::", "--ignored", "--nocapture"])
            .env(ROLE, role)
            .env("HOSTNAME", &name);
        let process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        self.replicas.push(Replica {
            name,
            relay,
            process,
        });
    }

    /// The leader, more often than not.
    async fn victim(&mut self) -> usize {
        let lease = self
            .world
            .find::<k8s_openapi::api::coordination::v1::Lease>("operator")
            .await;
        let holder = lease
            .and_then(|lease| lease.spec?.holder_identity)
            .unwrap_or_default();
        let leader = self
            .replicas
            .iter()
            .position(|replica| holder.starts_with(&format!("{}_", replica.name)));
        leader
            .filter(|_| self.rng.u8(..8) > 0)
            .unwrap_or(self.rng.usize(..2))
    }

    async fn primaries(&self) -> Vec<Foo> {
        let api = Api::<Foo>::default_namespaced(self.world.admin());
        eventually("a list", || async { api.list(&Default::default()).await })
            .await
            .unwrap()
            .items
    }

    async fn strike(&mut self, fault: Fault) {
        let victim = self.victim().await;
        let relay = self.replicas[victim].relay.clone();
        match fault {
            Fault::Kill | Fault::Stop => {
                let mut replica = self.replicas.swap_remove(victim);
                // Held, since waiting would close it, and so end the replica another way.
                let _lifeline = replica.process.stdin.take();
                signal(
                    &replica.process,
                    if matches!(fault, Fault::Kill) {
                        "KILL"
                    } else {
                        "TERM"
                    },
                )
                .await;
                timeout(Duration::from_secs(60), replica.process.wait())
                    .await
                    .expect("a replica does not stop")
                    .unwrap();
                self.start_replica(relay).await;
            }
            Fault::Partition | Fault::Cut => {
                relay.cut(true);
                sleep(if matches!(fault, Fault::Cut) {
                    self.rng.u32(..1000) * MS
                } else {
                    7000 * MS
                })
                .await;
                relay.cut(false);
            }
            Fault::Silence => relay.silence(),
            Fault::Outage => {
                self.plane.kill_api_server().await.unwrap();
                sleep(self.rng.u32(..3000) * MS).await;
                self.plane.resume().await.unwrap();
            }
            Fault::Restore => {
                self.plane.back_up().await.unwrap();
                sleep(self.rng.u32(3000..8000) * MS).await;
                let _users = self.gate.lock().await;
                self.lost
                    .extend(self.primaries().await.iter().filter_map(Foo::uid));
                self.lost.extend(
                    replica::resources(self.folder)
                        .iter()
                        .map(|[_, key, _]| key.rsplit_once('-').unwrap().0.to_owned()),
                );
                self.replicas
                    .iter()
                    .for_each(|replica| replica.relay.cut(true));
                self.plane.restore().await.unwrap();
                let config_maps = Api::<ConfigMap>::default_namespaced(self.world.admin());
                let mark = || async { config_maps.get_opt(audit::RESTORE_MARK).await };
                eventually("the restore to be marked", mark).await.unwrap();
                for primary in self.primaries().await {
                    _ = if primary.finalizers().is_empty() {
                        self.lost.insert(primary.uid().unwrap())
                    } else {
                        self.lost.remove(&primary.uid().unwrap())
                    };
                }
                self.replicas
                    .iter()
                    .for_each(|replica| replica.relay.cut(false));
            }
            Fault::Schema => {
                let mut crd = json!(Foo::crd());
                crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] =
                    self.rng.u32(..).to_string().into();
                self.world.apply(&crd).await.unwrap();
            }
        }
    }

    /// Waits until all has converged and gone quiet.
    async fn check(&mut self, auditor: &mut Auditor, copier: &mut Copier) -> Result<(), String> {
        let (began, mut quiet_since) = (Instant::now(), Instant::now());
        loop {
            sleep(500 * MS).await;
            for replica in &mut self.replicas {
                replica
                    .process
                    .try_wait()
                    .unwrap()
                    .map_or(Ok(()), |status| {
                        Err(format!("{} ended: {status}", replica.name))
                    })?;
            }
            // The log is read first, so that a confirmation cannot excuse a write that came before it.
            let requests = auditor.read(&copier.confirmed)?;
            let lost = &self.lost | &copier.lost;
            auditor.read_uses(self.folder, &lost)?;
            let state = match copier.tidy_up().await {
                Ok(()) => audit::check_state(self.world, self.folder, &lost).await,
                Err(error) => Err(error.to_string()),
            };
            if !requests.is_empty() || state.is_err() {
                quiet_since = Instant::now();
            } else if quiet_since.elapsed() > QUIET {
                return Ok(());
            }
            if began.elapsed() > Duration::from_secs(120) {
                return Err(state
                    .err()
                    .unwrap_or(format!("it does not go quiet: {requests:#?}")));
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs a minute or two"]
async fn under_random_faults_all_converges_and_no_write_strays_or_comes_from_a_standby() {
    if let Ok(role) = std::env::var(ROLE) {
        return replica::run(&role).await;
    }
    let setting = |name| {
        std::env::var(name)
            .ok()
            .map(|text: String| text.parse::<u64>().expect(name))
    };
    let (seed, minutes) = (
        setting("CHAOS_SEED").unwrap_or(1),
        setting("CHAOS_MINUTES").unwrap_or(0),
    );
    let mut folder = tempfile::Builder::new()
        .prefix("chaos-")
        .disable_cleanup(true)
        .tempdir()
        .unwrap();
    let file = |name| folder.path().join(name).display().to_string();
    println!(
        "CHAOS_SEED={seed}; after a failure, the logs stay in {}",
        folder.path().display()
    );
    std::fs::write(file("policy"), audit::policy().to_string()).unwrap();
    let flags = [
        format!("--audit-policy-file={}", file("policy")),
        format!("--audit-log-path={}", file("audit")),
        "--audit-log-maxsize=100000".into(),
    ];
    let plane = ControlPlane::start(&flags.each_ref().map(String::as_str))
        .await
        .unwrap();
    let (world, gate, mut rng) = (
        World::on(&plane).await,
        tokio::sync::Mutex::new(()),
        fastrand::Rng::with_seed(seed),
    );
    let (replicas, lost) = Default::default();
    let mut chaos = Chaos {
        plane: &plane,
        world,
        folder: folder.path(),
        replicas,
        started: 0,
        lost,
        gate: &gate,
        rng: rng.fork(),
    };
    let mut copier = Copier::new(world, rng.fork()).await;
    for _ in 0..2 {
        chaos
            .start_replica(Relay::to(&plane.config().await.unwrap()).await)
            .await;
    }

    // A lost change is made good by the next one, so the run is many storms, each checked at rest.
    let (began, mut auditor) = (Instant::now(), Auditor::new(file("audit").as_ref()));
    for round in 0.. {
        let mut faults = FAULTS;
        if round > 0 {
            rng.shuffle(&mut faults);
        }
        std::fs::write(file(replica::STORM), "").unwrap();
        let storm = async {
            for fault in &faults[..4] {
                sleep(chaos.rng.u32(2000..5000) * MS).await;
                chaos.strike(*fault).await;
            }
            sleep(chaos.rng.u32(..3000) * MS).await;
        };
        let users = async {
            loop {
                sleep(rng.u32(..150) * MS).await;
                let _turn = gate.lock().await;
                _ = disturb(world, &mut rng).await;
                if rng.u8(..3) == 0 {
                    _ = copier.act().await;
                }
            }
        };
        tokio::select! {
            () = storm => {}
            never = users => never,
        }
        std::fs::remove_file(file(replica::STORM)).unwrap();
        let verdict = chaos.check(&mut auditor, &mut copier).await;
        println!(
            "{:4} s: {:?}; {} writes, {} copies and {} confirmed restores so far",
            began.elapsed().as_secs(),
            &faults[..4],
            auditor.writes,
            copier.copies,
            copier.confirmed.len()
        );
        verdict.unwrap_or_else(|violation| panic!("seed {seed}, round {round}: {violation}"));
        if began.elapsed().as_secs() >= minutes * 60 {
            break;
        }
    }
    assert!(auditor.writes > 50);
    assert!(copier.copies > 0);
    drop(chaos);
    folder.disable_cleanup(false);
}
