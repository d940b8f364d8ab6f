//! Starts the writes that a replica has decided on, and records how they end.

use std::time::{Duration, Instant};

use futures::{FutureExt, future::BoxFuture};
use tokio::time::timeout;

use super::{
    super::{
        credential::{Ca, Pems},
        rotation::Write,
        secret::{self, Stored},
    },
    Upkeep,
};
use crate::{
    error::{Error, ErrorKind},
    object::Version,
};

/// The time limit for reading the Secret's resourceVersion and the API server's clock.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(15);

/// A write in progress, which ends as [`Attempt::result`] says.
type Writing<'a> = BoxFuture<'a, Result<Option<Ca>, Error>>;

/// The end of an attempt to write.
pub(super) struct Attempt {
    /// The index of the bundle, or `None` for the Secret.
    bundle: Option<usize>,
    /// The newest CA that was written, or `None` if the replica's view proved to be outdated.
    result: Result<Option<Ca>, Error>,
}

impl<'a> Upkeep<'a> {
    pub(super) fn start_due(&mut self, writes: Vec<Write>, stored: &Stored, now: Instant) {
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
    pub(super) fn confirm_view(&self) -> BoxFuture<'a, Result<bool, Error>> {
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

    pub(super) fn end(&mut self, attempt: Attempt) {
        match attempt.bundle.and_then(|index| self.bundles.get_mut(index)) {
            Some((_, watched)) => watched.end_write(attempt.result),
            None => self.secret.end_write(attempt.result),
        }
    }
}
