//! Carries out the decisions of [`Rotation`] for one replica.
//!
//! It has watches of its own and takes no notice of leader election. The controllers' caches may
//! be waiting for a conversion, which waits for the certificate.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    CertificatePlan, Certificates, State, Truster,
    bundle::Stanzas,
    clock::{self, Clock},
    credential::{Ca, Credential, Pems},
    rotation::{Rotation, View, Write},
    secret::{self, Stored},
    watched::Watched,
};
use crate::{
    cache::Registry,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Version},
};

/// The time limit for reading the Secret's resourceVersion and the API server's clock.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(15);

/// A write in progress, which ends as [`Attempt::result`] says.
type Writing<'a> = BoxFuture<'a, Result<Option<Ca>, Error>>;

/// The end of an attempt to write.
struct Attempt {
    /// The index of the bundle, or `None` for the Secret.
    bundle: Option<usize>,
    /// The newest CA that was written, or `None` if the replica's view proved to be outdated.
    result: Result<Option<Ca>, Error>,
}

struct Upkeep<'a> {
    cluster: &'a Cluster,
    plan: &'a CertificatePlan,
    lifetime: Duration,
    clock: &'a Mutex<Clock>,
    rotation: Rotation,
    served: Option<Credential>,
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
        served: None,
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

impl<'a> Upkeep<'a> {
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
        if let Some(served) = self.rotation.served().and_then(|ca| stored.find(ca)) {
            self.served = Some(served.clone());
        }

        self.start_due(writes, &stored, now);
        let pacings = self.bundles.iter().map(|(_, watched)| &watched.pacing);
        for pacing in pacings.chain([&self.secret.pacing]) {
            if let Some(until) = pacing.held_until().filter(|until| *until > now) {
                pause = pause.min(until - now);
            }
        }
        let state = State {
            leaf: self.served.as_ref().map(|served| served.leaf.clone()),
            is_ready,
            failures: self.failures(now),
        };
        (state, pause)
    }

    fn start_due(&mut self, writes: Vec<Write>, stored: &Stored, now: Instant) {
        if !writes.iter().any(|write| write.bundle().is_none()) {
            self.secret.pacing.rest();
        }
        for (index, (_, watched)) in self.bundles.iter_mut().enumerate() {
            if !writes.iter().any(|write| write.bundle() == Some(index)) {
                watched.pacing.rest();
            }
        }
        for write in writes {
            let bundle = write.bundle();
            let attempt = match write {
                Write::Issue { keep } => self.issue(stored, keep.as_ref(), now),
                Write::Inject { bundle, cas } => self.set_bundle(bundle, cas, false, now),
                Write::Prune { bundle, cas } => self.set_bundle(bundle, cas, true, now),
            };
            if let Some(attempt) = attempt {
                let attempt = attempt.map(move |result| Attempt { bundle, result });
                self.attempts.push(attempt.boxed());
            }
        }
    }

    /// Asks the API server whether this replica has the latest Secret and the right time.
    fn confirm_view(&self) -> BoxFuture<'a, Result<bool, Error>> {
        let Self { cluster, clock, .. } = *self;
        let scope = self.secret.scope().clone();
        let version = self.secret.version().cloned();
        let assumed = *clock.lock();
        Box::pin(async move {
            let found = timeout(LOOK_UP_TIMEOUT, secret::look_up(cluster, &scope, assumed)).await;
            let silent = |_| scope.call("list").unreachable("it timed out");
            let (latest, corrected) = found.map_err(silent)??;
            *clock.lock() = corrected;
            Ok(corrected == assumed && latest.as_deref() == version.as_ref().map(Version::as_str))
        })
    }

    /// Returns an attempt to add a certificate to the Secret, unless it is too soon for one.
    fn issue(&mut self, stored: &Stored, keep: Option<&Ca>, now: Instant) -> Option<Writing<'a>> {
        let Self {
            cluster,
            clock,
            lifetime,
            ..
        } = *self;
        let service = &self.plan.service;
        let time = clock.lock().now();
        let is_lost = |ca: &Ca| time < ca.validity.end && stored.find(ca).is_none();
        if self.secret.written.as_ref().is_some_and(is_lost) {
            self.secret.pacing.lacks_last_write(now);
        }
        if !self.secret.pacing.begin(now) {
            return None;
        }
        let confirmation = self.confirm_view();
        let version = self.secret.version().cloned();
        let previous = keep.and_then(|ca| Some(stored.find(ca)?.pems.clone()));
        let damage = stored.damage;
        Some(Box::pin(async move {
            if !confirmation.await? {
                return Ok(None);
            }
            let key = secret::key(service);
            let time = clock.lock().now();
            let newest = Pems::issue(service, time, lifetime).map_err(|error| {
                Error::cannot(ErrorKind::Config, "make a certificate for", &key, error)
            })?;
            let previous = previous.as_ref();
            secret::write(cluster, service, version.as_ref(), &newest, previous).await?;
            match damage {
                Some(cause) => tracing::warn!(secret = %key, cause, "replaced a bad certificate"),
                None => tracing::info!(secret = %key, "issued a certificate"),
            }
            Ok(Ca::parse_all(&newest.ca).pop())
        }))
    }

    /// Returns an attempt to set a bundle to `cas`, unless it is too soon or is not ours to set.
    fn set_bundle(
        &mut self,
        index: usize,
        mut cas: Vec<Ca>,
        prunes: bool,
        now: Instant,
    ) -> Option<Writing<'a>> {
        let Self { cluster, plan, .. } = *self;
        let confirmation = prunes.then(|| self.confirm_view());
        let (truster, watched) = self.bundles.get_mut(index)?;
        let truster = *truster;
        let stanzas = watched.contents()?.clone();
        truster.check_injector(&stanzas).ok()?;
        let is_lost = |ca: &Ca| cas.contains(ca) && !stanzas.bundle.trusted.contains(ca);
        if watched.written.as_ref().is_some_and(is_lost) {
            watched.pacing.lacks_last_write(now);
        }
        if !watched.pacing.begin(now) {
            return None;
        }
        Some(Box::pin(async move {
            if let Some(confirmation) = confirmation
                && !confirmation.await?
            {
                return Ok(None);
            }
            truster.write(cluster, &stanzas, &cas).await?;
            let kind = truster.kind();
            tracing::info!(%kind, name = truster.name(), cas = cas.len(), "set the caBundle");
            metrics::counter!(
                "lapstrake_webhook_ca_injections_total",
                "service" => plan.service.name.clone(),
                "kind" => kind.label(),
            )
            .increment(1);
            Ok(cas.pop())
        }))
    }

    fn end(&mut self, attempt: Attempt) {
        match attempt.bundle.and_then(|index| self.bundles.get_mut(index)) {
            Some((_, watched)) => watched.end_write(attempt.result),
            None => self.secret.end_write(attempt.result),
        }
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
        if let Some(served) = &self.served
            && served.ca.validity.end <= self.clock.lock().now()
        {
            let cause = format!("it expired at {}", clock::display(served.ca.validity.end));
            let operation = "serve the certificate of Secret";
            failures.push(Error::cannot(ErrorKind::Config, operation, &key, cause).into());
        }
        failures
    }
}
