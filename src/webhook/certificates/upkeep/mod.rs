//! Carries out the decisions of [`Rotation`] for one replica.
//!
//! It has watches of its own and takes no notice of leader election. The controllers' caches may
//! be waiting for a conversion, which waits for the certificate.

mod writes;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use super::{
    CertificatePlan, Certificates, State, Truster,
    bundle::Stanzas,
    clock::{self, Clock},
    credential::{Ca, Credential},
    rotation::{Rotation, View},
    secret::{self, Stored},
    watched::Watched,
};
use crate::{
    cache::Registry,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind},
};
use writes::Attempt;

struct Upkeep<'a> {
    cluster: &'a Cluster,
    plan: &'a CertificatePlan,
    lifetime: Duration,
    clock: &'a Mutex<Clock>,
    rotation: Rotation,
    /// The credentials of [`Rotation::held`].
    held: Vec<Credential>,
    secret: Watched<Stored>,
    bundles: Vec<(&'a Truster, Watched<Stanzas>)>,
    /// The writes run beside the loop, so that one that hangs holds up nothing else.
    attempts: FuturesUnordered<BoxFuture<'a, Attempt>>,
}

pub(super) async fn run(
    certificates: &Certificates,
    cluster: &Cluster,
    plan: &CertificatePlan,
    lifetime: Duration,
) -> Infallible {
    let registry = Registry::new(cluster.clone());
    registry.begin_lists();
    let changes = Arc::new(Notify::new());
    let mut bundles = Vec::new();
    for truster in &plan.trusters {
        let key = Key::new(None, truster.name());
        let watched = Watched::start(&registry, truster.kind(), key, &changes);
        bundles.push((truster, watched));
    }
    let key = secret::key(&plan.service);
    let clock = Mutex::default();
    let mut upkeep = Upkeep {
        cluster,
        plan,
        lifetime,
        clock: &clock,
        rotation: Rotation::new(lifetime),
        held: Vec::new(),
        secret: Watched::start(&registry, Kind::of::<Secret>(), key, &changes),
        bundles,
        attempts: FuturesUnordered::new(),
    };
    // This sets the clock. If it fails, the watch of the Secret fails too, and reports why.
    let _ = upkeep.confirm_view().await;
    loop {
        let (state, pause) = upkeep.step();
        certificates.publish(&plan.service, state);
        tokio::select! {
            Some(attempt) = upkeep.attempts.next() => upkeep.end(attempt),
            () = changes.notified() => {}
            () = sleep(pause) => {}
        }
    }
}

impl Upkeep<'_> {
    /// Starts the writes that are due. Returns the replica's state, and how long that can be left.
    fn step(&mut self) -> (State, Duration) {
        let service = &self.plan.service;
        self.secret.refresh(|secret| match secret {
            Some(secret) => secret::read(secret, service),
            None => Ok(Stored::default()),
        });
        for (truster, watched) in &mut self.bundles {
            watched.refresh(|object| truster.read(object, service));
        }

        let stored = self.secret.contents().cloned().unwrap_or_default();
        let cas: Vec<Ca> = stored.credentials.iter().map(|it| it.ca.clone()).collect();
        let bundles = self.bundles.iter();
        let bundles = bundles.map(|(_, watched)| watched.seen(|stanzas| &stanzas.bundle));
        let now = Instant::now();
        let view = View {
            time: self.clock.lock().now(),
            instant: now,
            stored: self.secret.seen(|_| cas.as_slice()),
            bundles: bundles.collect(),
        };
        let writes = self.rotation.step(&view);
        let is_ready = self.rotation.is_ready(&view);
        let mut pause = self.rotation.pause(&view);
        let credential = |ca| stored.find(ca).or_else(|| self.find_held(ca)).cloned();
        self.held = self.rotation.held().iter().filter_map(credential).collect();

        self.start_due(writes, &stored, now);
        let pacings = self.bundles.iter().map(|(_, watched)| &watched.pacing);
        for pacing in pacings.chain([&self.secret.pacing]) {
            if let Some(until) = pacing.held_until().filter(|until| *until > now) {
                pause = pause.min(until - now);
            }
        }
        let served = self.rotation.served().and_then(|ca| self.find_held(ca));
        let state = State {
            leaf: served.map(|served| served.leaf.clone()),
            is_ready,
            failures: self.failures(now),
        };
        (state, pause)
    }

    fn find_held(&self, ca: &Ca) -> Option<&Credential> {
        self.held.iter().find(|held| held.ca == *ca)
    }

    /// Returns all that is going wrong, with causes before their effects.
    fn failures(&self, now: Instant) -> Vec<Arc<Error>> {
        const CONTESTED: &str = "another writer keeps undoing the change, so it is made less often";
        const REMEDY: &str = "find that writer in the object's managedFields or the audit log, \
                              and make it leave the field alone";
        let key = secret::key(&self.plan.service);
        let mut failures = Vec::from_iter(self.secret.failure());
        if self.secret.pacing.is_contested(now) {
            let operation = "keep the certificate in Secret";
            let error = Error::cannot(ErrorKind::Ownership, operation, &key, CONTESTED);
            failures.push(error.remedy(REMEDY).into());
        }
        for (truster, watched) in &self.bundles {
            failures.extend(watched.failure());
            if let Some(Err(error)) = watched.contents().map(|it| truster.check_injector(it)) {
                failures.push(error.into());
            } else if watched.pacing.is_contested(now) {
                let error = truster.cannot_inject(ErrorKind::Ownership, CONTESTED);
                failures.push(error.remedy(REMEDY).into());
            }
        }
        if let Some(served) = self.rotation.served()
            && served.validity.end <= self.clock.lock().now()
        {
            let cause = format!("it expired at {}", clock::display(served.validity.end));
            let operation = "serve the certificate of Secret";
            failures.push(Error::cannot(ErrorKind::Config, operation, &key, cause).into());
        }
        failures
    }
}
