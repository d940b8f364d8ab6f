//! The base of the write service: plan against what we believe the server holds, send, and on finding that belief
//! stale, read the object and plan again.

use std::sync::Arc;

use kube::core::Status;
use serde_json::Value;

use super::{
    Body, Known, Outcome, Write, Written, handover,
    ownership::{DesiredOwner, Ownership},
    wire::{self, Preconditions},
};
use crate::{
    api::{Call, Reply},
    cache::Watch,
    error::{Error, ErrorKind},
    object::{Snapshot, Version},
    pass::{DryRunState, Pass, SeenGone},
};

/// A write that keeps losing the race gives up its proof after this many conflicts.
const CONFLICTS_FOR_PROOF: u32 = 3;
/// Bounds the rounds of one write, each of which is at most a read and a request.
const MAX_ROUNDS: u32 = 16;

pub(crate) async fn perform(pass: Arc<Pass>, write: Write) -> Result<Written, Error> {
    let wake_on_relist = pass.wake_on_relist(write.watches().to_vec());
    let (known, lock) = (write.0.known.clone(), write.0.lock.clone());
    let mut sender = Sender {
        pass: &pass,
        write: &write,
        known,
        lock,
        fresh: false,
        conflicts: 0,
        own_versions: Vec::new(),
    };
    if let Some(dry_run) = &pass.controller.dry_run {
        return Box::pin(sender.rehearse(dry_run)).await;
    }
    let result = sender.run().await;
    if sender.conflicts > 0 {
        tracing::Span::current().record("conflicts", i64::from(sender.conflicts));
    }
    let mut written = result?;
    written.own_versions = sender.own_versions;
    match written.snapshot() {
        Some(object) => wake_on_relist(object),
        None => {
            write
                .watches()
                .iter()
                .for_each(|watch| watch.await_deletion(&written.target));
            if written.target.uid() == Some(pass.object.uid()) {
                pass.object_state.insert(SeenGone);
            }
        }
    }
    Ok(written)
}

struct Sender<'a> {
    pass: &'a Pass,
    write: &'a Write,
    known: Known,
    /// Whether `known` came from the server during this write. The cache's word is never enough to refuse.
    fresh: bool,
    /// The caller's lock, moved along by our own preparations.
    lock: Option<Version>,
    conflicts: u32,
    own_versions: Vec<Version>,
}

enum NextStep {
    Read,
    /// Patch the object itself from the first state to the second, and then plan again.
    Prepare(Snapshot, Value),
    Send(Preconditions),
    AlreadyGone,
}

impl Sender<'_> {
    /// The answer to a dry run has the old version whatever it changes, so only a comparison tells.
    async fn rehearse(&mut self, dry_run: &DryRunState) -> Result<Written, Error> {
        if !matches!(self.write.body(), Body::Create(_)) {
            self.read().await?;
        }
        let before = self.known.object().cloned();
        let mut written = self.run().await?;
        let before = before.filter(|before| Some(before.uid()) == written.target.uid());
        if dry_run.record(
            self.pass.object.target(),
            self.write,
            before.as_ref(),
            written.snapshot(),
        ) && written.outcome == Outcome::Unchanged
        {
            written.outcome = Outcome::Changed;
        }
        Ok(written)
    }

    async fn run(&mut self) -> Result<Written, Error> {
        for _ in 0..MAX_ROUNDS {
            match self.plan().await {
                Ok(NextStep::Send(preconditions)) => {
                    let call = wire::request(
                        self.write,
                        &preconditions,
                        self.known.object(),
                        self.pass.object.target(),
                    )?;
                    let Some(written) = self.send(call, &preconditions).await? else {
                        continue;
                    };
                    // With no watch to show it beforehand, the response is the first sign of fields to hand over.
                    match (
                        self.known.object().is_some_and(Snapshot::is_whole)
                            || written.outcome == Outcome::Created,
                        &written.snapshot,
                    ) {
                        (false, Some(live))
                            if self.write.inherits_fields_of(&live.managed_fields()?) =>
                        {
                            self.learn(written)
                        }
                        _ => return Ok(written),
                    }
                }
                Ok(NextStep::Prepare(live, wanted)) => {
                    if let Some(written) = self
                        .send(
                            wire::preparation(self.write, &live, &wanted)?,
                            &Preconditions::at(&live),
                        )
                        .await?
                    {
                        self.learn(written);
                    }
                }
                Ok(NextStep::AlreadyGone) => return Ok(self.gone(Outcome::Unchanged, None)),
                Err(refusal) if self.fresh => return Err(refusal),
                Ok(NextStep::Read) | Err(_) => self.read().await?,
            }
        }
        Err(self
            .write
            .error(
                ErrorKind::Conflict,
                format!("it changed under each of {MAX_ROUNDS} tries"),
            )
            .remedy("retry later"))
    }

    async fn plan(&self) -> Result<NextStep, Error> {
        let write = self.write;
        let as_given = Preconditions {
            uid: write.0.target.uid.clone(),
            version: self.lock.clone(),
        };
        match &self.known {
            _ if matches!(write.body(), Body::Create(_)) => {
                Ok(NextStep::Send(Preconditions::default()))
            }
            Known::At(live) if !live.is_whole() && self.needs_content() => Ok(NextStep::Read),
            Known::At(live) if write.0.target.uid().is_none_or(|uid| uid == live.uid()) => {
                self.plan_for(live, as_given).await
            }
            Known::Nothing if self.can_go_unseen() => Ok(NextStep::Send(as_given)),
            Known::Nothing => Ok(NextStep::Read),
            Known::Absent if self.may_create() => {
                // No object has version 1, so this creates, or conflicts with one that we have not seen.
                Ok(NextStep::Send(Preconditions {
                    uid: None,
                    version: self.wants_lock().then(|| "1".into()),
                }))
            }
            _ if !self.fresh => Ok(NextStep::Read),
            _ if matches!(write.body(), Body::Delete(_)) => Ok(NextStep::AlreadyGone),
            Known::Absent => Err(write.error(ErrorKind::Gone, "it does not exist")),
            Known::At(_) => Err(write.error(
                ErrorKind::Gone,
                "it was deleted, and another object has its name",
            )),
        }
    }

    async fn plan_for(&self, live: &Snapshot, as_given: Preconditions) -> Result<NextStep, Error> {
        let write = self.write;
        if self
            .lock
            .as_ref()
            .is_some_and(|lock| lock != live.version())
        {
            let cause = format!(
                "it has changed since it was read, and is now at version {}",
                live.version()
            );
            return Err(write
                .error(ErrorKind::Conflict, cause)
                .remedy("read it again and repeat the change"));
        }
        if let Some(owner) = &write.0.owner {
            let standing = owner.standing(write, live)?;
            if standing != Ownership::Held && !matches!(write.body(), Body::Delete(_)) {
                Box::pin(self.ensure_primary_exists()).await?;
            }
            // An apply cannot remove a reference that another entry owns, and a patch sets none by itself.
            let must_prepare = match write.body() {
                Body::Apply(_) if !write.0.status => {
                    standing == Ownership::Succeeding && owner.annotation.is_none()
                }
                Body::Update(_) if !write.0.status => false,
                Body::Delete(_) => false,
                _ => standing != Ownership::Held,
            };
            if must_prepare {
                let mut wanted = live.decode()?;
                owner.stamp(&mut wanted);
                return Ok(NextStep::Prepare(live.clone(), wanted));
            }
        }
        if live.is_whole()
            && let Some(wanted) = handover::handed_over(write, live)?
        {
            return Ok(NextStep::Prepare(live.clone(), wanted));
        }
        Ok(NextStep::Send(match write.body() {
            _ if self.lock.is_some() || self.wants_lock() => Preconditions::at(live),
            Body::Delete(_) => Preconditions {
                version: None,
                ..Preconditions::at(live)
            },
            _ => as_given,
        }))
    }

    /// The cache may not know yet that the primary has been deleted. The object's controller is then our successor,
    /// or it has none because the deletion orphaned it.
    async fn ensure_primary_exists(&self) -> Result<(), Error> {
        let primary = self.pass.object.target();
        let live = self
            .pass
            .controller
            .cluster
            .get(&primary.kind, &primary.key)
            .await?;
        if live.is_none_or(|live| Some(live.uid()) != primary.uid() || live.is_terminating()) {
            return Err(self.write.error(
                ErrorKind::Gone,
                format!("its owner-to-be, {primary}, has been deleted"),
            ));
        }
        Ok(())
    }

    /// Whether to lock on the known version although the caller gave no lock.
    fn wants_lock(&self) -> bool {
        let write = self.write;
        let needs_lock = match write.body() {
            _ if write.0.rebuild.is_some() => true,
            Body::JsonPatch(_) => true,
            // A custom resource takes no PUT without a version.
            Body::Update(_) => true,
            // It must keep the finalizers of the version that it lands on.
            Body::Apply(_) if write.0.target.is_namesake_of(self.pass.object.target()) => true,
            // A custom resource's `/status` ignores a wrong uid.
            _ => write.0.status && write.0.target.uid.is_some(),
        };
        needs_lock
            || write.0.owner.is_some()
            || write.0.prove && self.conflicts < CONFLICTS_FOR_PROOF
    }

    /// Whether the version, uid and owners of the object are not enough to go on.
    fn needs_content(&self) -> bool {
        let write = self.write;
        let is_claimed =
            |owner: &DesiredOwner| self.known.object().is_some_and(|live| owner.is_held(live));
        matches!(write.body(), Body::JsonPatch(_))
            || matches!(write.body(), Body::Apply(_))
                && write.0.target.is_namesake_of(self.pass.object.target())
            || !write.0.owner.iter().all(is_claimed)
    }

    /// Whether the write is fully guarded without a look at the object.
    fn can_go_unseen(&self) -> bool {
        let (write, locked, has_uid) = (
            self.write,
            self.lock.is_some(),
            self.write.0.target.uid.is_some(),
        );
        write.0.owner.is_none()
            && write.0.rebuild.is_none()
            && match write.body() {
                Body::JsonPatch(_) => false,
                Body::Delete(_) => has_uid,
                // An apply with a stale version, but no uid, brings a deleted object back.
                Body::Apply(_) if locked => has_uid,
                _ => locked || !self.wants_lock(),
            }
    }

    fn may_create(&self) -> bool {
        let write = self.write;
        matches!(write.body(), Body::Apply(_))
            && !write.0.status
            && write.0.target.uid.is_none()
            && self.lock.is_none()
    }

    async fn read(&mut self) -> Result<(), Error> {
        let target = &self.write.0.target;
        self.known = Box::pin(self.pass.controller.cluster.get(&target.kind, &target.key))
            .await?
            .into();
        self.fresh = true;
        Ok(())
    }

    fn learn(&mut self, written: Written) {
        self.lock = self.lock.take().map(|_| written.version);
        (self.known, self.fresh) = (written.snapshot.into(), true);
    }

    /// `None` means that the object was not as we believed. It has been read again, for the next plan.
    async fn send(
        &mut self,
        mut call: Call<'_>,
        preconditions: &Preconditions,
    ) -> Result<Option<Written>, Error> {
        self.pass.ensure_running(self.write)?;
        let expected = self.write.watches().iter().find_map(Watch::expect_response);
        let error = match self.pass.controller.cluster.send(&mut call).await {
            Ok(Reply { created, text }) => {
                let object = match expected {
                    Some(expected) => expected.parse(text),
                    None => Snapshot::parse(&self.write.0.target.kind, &text),
                };
                let written = self.interpret(
                    object.map_err(|_| call.unreachable("a malformed response"))?,
                    created,
                    preconditions,
                );
                if !self.write.0.dry_run {
                    self.pass.write_log.lock().record(
                        self.write,
                        preconditions.version.clone(),
                        &written,
                    );
                }
                return Ok(Some(written));
            }
            Err(error)
                if !error
                    .status()
                    .is_some_and(|status| self.may_be_stale(&error, status)) =>
            {
                return Err(error);
            }
            Err(error) => error,
        };
        self.conflicts += 1;
        // Absent on a fresh read both before and after, so this is no race.
        let was_absent = self.fresh && matches!(self.known, Known::Absent);
        self.read().await?;
        let stood_still = self.known.object().map_or(was_absent, |live| {
            preconditions
                .uid
                .as_ref()
                .is_none_or(|uid| uid == live.shared_uid())
                && preconditions
                    .version
                    .as_ref()
                    .is_none_or(|version| version == live.version())
        });
        match error.kind() {
            _ if !stood_still => Ok(None),
            ErrorKind::Gone | ErrorKind::UnknownKind if self.write.0.status => Err(self
                .write
                .error(ErrorKind::NoStatus, "its kind has no status subresource")
                .remedy("add `subresources: {status: {}}` to the CRD, or write the object itself")),
            _ => Err(error),
        }
    }

    /// Whether a refusal could come from the object having changed, gone or been replaced.
    fn may_be_stale(&self, error: &Error, status: &Status) -> bool {
        let causes = || status.details.iter().flat_map(|details| &details.causes);
        match (self.write.body(), error.kind()) {
            (Body::Create(_), _) => false,
            (_, ErrorKind::Gone | ErrorKind::AlreadyExists) => true,
            (_, ErrorKind::UnknownKind) => self.write.0.status,
            (_, ErrorKind::Conflict) => {
                causes().all(|cause| cause.reason != "FieldManagerConflict")
            }
            // A JSON patch whose `test` fails, or whose path has gone, is a 422 with no cause.
            _ => {
                status.code == 422
                    && (causes().next().is_none()
                        || causes().any(|cause| cause.field == "metadata.uid"))
            }
        }
    }

    fn interpret(
        &mut self,
        object: Snapshot,
        created: bool,
        preconditions: &Preconditions,
    ) -> Written {
        // A delete that is final answers with a `Status`, or for some kinds with the object as it was.
        if matches!(self.write.body(), Body::Delete(_)) && !object.is_terminating() {
            return self.gone(Outcome::Deleted, preconditions.uid.as_deref());
        }
        if object.is_gone() {
            return Written::absent(
                Outcome::Deleted,
                object.target().clone(),
                object.version().clone(),
            );
        }
        let before = preconditions
            .version
            .as_ref()
            .or(self.known.object().map(Snapshot::version));
        let outcome = match before {
            _ if created => Outcome::Created,
            Some(before) if before == object.version() => Outcome::Unchanged,
            _ => Outcome::Changed,
        };
        // Versions with no order cannot keep a read from going back, so their echoes must bring a pass.
        if (created || preconditions.version.is_some() && outcome == Outcome::Changed)
            && object.version().is_ordered()
        {
            self.own_versions.push(object.version().clone());
        }
        Written::present(outcome, object)
    }

    /// Names the uid that is no more, and the last version that we knew it at.
    fn gone(&self, outcome: Outcome, uid: Option<&str>) -> Written {
        let write = self.write;
        let uid = uid
            .or(write.0.target.uid())
            .or(write.0.known.object().map(Snapshot::uid));
        let last = [&self.known, &write.0.known]
            .into_iter()
            .filter_map(Known::object)
            .find(|seen| Some(seen.uid()) == uid);
        let version = last
            .map(Snapshot::version)
            .or(write.0.given_version.as_ref())
            .cloned()
            .unwrap_or_default();
        Written::absent(
            outcome,
            crate::object::Target {
                uid: uid.map(Into::into),
                ..write.0.target.clone()
            },
            version,
        )
    }
}
