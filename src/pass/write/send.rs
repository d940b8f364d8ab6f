//! The base of the write service. It makes every request of a write, in one loop.

use std::sync::Arc;

use super::{
    SCALE, Write, Written,
    classify::{Form, Response, Sent, Verdict, classify},
    decide::{NextStep, decide},
    hot::Purpose,
    record::Recorder,
    repair::{Probe, Repair},
    state::{Preconditions, WriteState},
    subresource::SubresourceResponse,
    wire,
};
use crate::{
    api::{Call, Reply},
    cache::Watch,
    error::Error,
    object::{Snapshot, Target},
    pass::Pass,
};

/// Carries out a write that has come through all the layers.
pub(crate) async fn perform(pass: Arc<Pass>, write: Write) -> Result<Written, Error> {
    let mut recorder = Recorder::begin(&pass, &write);
    let mut state = WriteState::new(&write);
    state.heat = recorder.earlier_heat();
    let mut result = request_loop(&pass, &write, &mut state, &mut recorder).await;
    // The values of the apply are stored, and the next apply will correct `managedFields`.
    if let (Err(error), Some(served)) = (&result, &state.heat.served) {
        tracing::debug!(%write, %error, "cannot correct managedFields after a guarded patch");
        result = Ok(served.written.clone());
    }
    recorder.finish(result, &state)
}

/// Makes the request that `decide` asks for and takes in the response, until the write is over.
///
/// Most writes go round once. A write goes round again after a read, after a preparatory patch,
/// after a conflict, and for each dry run of a repair or of an apply to a hot object. `decide` ends
/// the loop after 16 mutating requests.
async fn request_loop(
    pass: &Pass,
    write: &Write,
    state: &mut WriteState,
    recorder: &mut Recorder<'_>,
) -> Result<Written, Error> {
    loop {
        let mut applied = None;
        let (call, sent) = match decide(write, state) {
            NextStep::Finish(result) => {
                recorder.decided(&result, state);
                return result;
            }
            NextStep::GetObject => {
                let read = get(pass, write.target()).await;
                // An operator may lack the permission to read, and must still see why it was refused.
                let object = read.map_err(|error| match &state.repair {
                    Some(repair) => repair.refusal.duplicate(),
                    None => error,
                })?;
                recorder.read(object.as_ref(), state);
                state.learn(object);
                continue;
            }
            NextStep::GetOwner => {
                state.owner = Some(get(pass, pass.object.target()).await);
                continue;
            }
            NextStep::DiscoverScale => {
                let cluster = &pass.controller.cluster;
                let asking = cluster.has_subresource(&write.target().kind, SCALE);
                state.has_scale = Some(Box::pin(asking).await?);
                continue;
            }
            NextStep::Probe(probe) => {
                pass.ensure_running(write)?;
                let response = Box::pin(dry_run(pass, write, &probe, state)).await;
                if let Some(repair) = &mut state.repair {
                    repair.learn(*probe, response);
                }
                continue;
            }
            NextStep::Prepare { live, wanted } => {
                let call = wire::preparation(write, &live, &wanted)?;
                (call, Sent::preparation(Preconditions::at(&live)))
            }
            NextStep::Send(preconditions) => {
                let call = wire::request(write, &preconditions, state)?;
                (call, Sent::write(preconditions))
            }
            NextStep::Preview(live) => {
                let uid = Preconditions::uid_of(&live);
                let call = wire::request(write, &uid, state)?.param("dryRun", "All");
                (call, Sent::write(uid).in_form(Form::Preview))
            }
            NextStep::SendGuarded {
                live,
                body,
                purpose,
            } => {
                let uid = Preconditions::uid_of(&live);
                let sent = match purpose {
                    Purpose::Metadata => Sent::preparation(uid),
                    Purpose::Write => Sent::write(uid),
                    Purpose::Apply(ownership) => {
                        applied = Some(ownership);
                        Sent::write(uid)
                    }
                };
                let call = wire::guarded(write, body, sent.is_preparation);
                (call, sent.in_form(Form::Guarded))
            }
        };

        let response = mutate(pass, write, call, &sent, recorder).await;

        match classify(write, state, &sent, response) {
            Verdict::Done(written) => {
                recorder.response(&sent, &written);
                let Some(applied) = applied else {
                    return Ok(written);
                };
                state.continue_from(written.clone());
                state.heat.served = Some(applied.served(written, state.tries));
            }
            Verdict::Prepared(written) | Verdict::NeedsHandover(written) => {
                recorder.response(&sent, &written);
                state.continue_from(written);
            }
            Verdict::Accepted(response) => state.accept(response),
            Verdict::Previewed(preview) => state.heat.preview = Some(preview),
            Verdict::CannotHandOver => state.heat.insist_on_guards(),
            Verdict::Stale(error) if sent.form == Form::Plain => {
                state.reject(error, sent.preconditions);
            }
            Verdict::Stale(error) => state.reject_guarded(error, sent.preconditions),
            Verdict::Obstructed(error) => {
                let repair = Repair::new(error, recorder.earlier_failure());
                state.begin_repair(repair, &sent.preconditions);
            }
            Verdict::Failed(error) => return Err(error),
        }
    }
}

/// Reads the object that has the kind and the name of `target`, whatever its uid.
async fn get(pass: &Pass, target: &Target) -> Result<Option<Snapshot>, Error> {
    // Most writes need no read, so boxing this future keeps the future of every write small.
    Box::pin(pass.controller.cluster.get(&target.kind, &target.key)).await
}

/// Makes the dry run that a repair asks for, and returns the object that it would have stored.
async fn dry_run(
    pass: &Pass,
    write: &Write,
    probe: &Probe,
    state: &WriteState,
) -> Result<Snapshot, Error> {
    let mut call = wire::probe(write, probe, state.known.object())?;
    let reply = pass.controller.cluster.send(&mut call).await?;
    let object = Snapshot::parse(&write.target().kind, &reply.text);
    object.map_err(|_| call.unreachable("a malformed response"))
}

/// Sends one mutating request, and parses its response.
async fn mutate(
    pass: &Pass,
    write: &Write,
    call: Call<'_>,
    sent: &Sent,
    recorder: &mut Recorder<'_>,
) -> Result<Response, Error> {
    // The reconcile may end, or the Lease expire, during an earlier request or while this one waits.
    let check = || pass.ensure_running(write);
    let mut call = call.checked_by(&check);
    // Only the read just before it tells such a delete who owns the object.
    let is_owned_delete = write.body().is_delete() && write.parts().owner.is_some();
    if is_owned_delete && sent.preconditions.version.is_none() {
        call = call.without_resends();
    }
    // The watch event for this write has the same JSON as the response, and is parsed only once.
    // A preview has no event, and its resourceVersion is that of other contents.
    let mut watches = write
        .watches()
        .iter()
        .filter(|_| sent.form != Form::Preview);
    let parse_cache = watches.find_map(Watch::expect_response);
    let Reply {
        created,
        text,
        warnings,
    } = pass.controller.cluster.send(&mut call).await?;
    recorder.warned(warnings);
    let parsed = if write.body().subresource().is_some() && !sent.is_preparation {
        serde_json::from_str(&text).map(|body| Response::Subresource(SubresourceResponse(body)))
    } else {
        let object = match parse_cache {
            Some(parse_cache) => parse_cache.parse(text),
            None => Snapshot::parse(&write.target().kind, &text),
        };
        object.map(|object| Response::Object { object, created })
    };
    parsed.map_err(|_| call.unreachable("a malformed response"))
}
