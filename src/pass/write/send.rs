//! The base of the write service. It makes every request of a write, in one loop.

use std::sync::Arc;

use super::{
    Write, Written,
    classify::{Response, Sent, Verdict, classify},
    decide::{NextStep, decide},
    record::Recorder,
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
    let result = request_loop(&pass, &write, &mut state, &mut recorder).await;
    recorder.finish(result, &state)
}

/// Makes the request that `decide` asks for and takes in the response, until the write is over.
///
/// Most writes go round once. A write goes round again after a read, after a preparatory patch,
/// and after a conflict. `decide` ends the loop after 16 mutating requests.
async fn request_loop(
    pass: &Pass,
    write: &Write,
    state: &mut WriteState,
    recorder: &mut Recorder<'_>,
) -> Result<Written, Error> {
    loop {
        let (call, sent) = match decide(write, state) {
            NextStep::Finish(result) => return result,
            NextStep::GetObject => {
                let object = get(pass, write.target()).await?;
                recorder.read(object.as_ref(), state);
                state.learn(object);
                continue;
            }
            NextStep::GetOwner => {
                state.owner = Some(get(pass, pass.object.target()).await);
                continue;
            }
            NextStep::Prepare { live, wanted } => {
                let call = wire::preparation(write, &live, &wanted)?;
                (call, Sent::preparation(Preconditions::at(&live)))
            }
            NextStep::Send(preconditions) => {
                let call = wire::request(write, &preconditions, state.known.object())?;
                (call, Sent::write(preconditions))
            }
        };

        // The reconcile may have ended, or the Lease expired, during an earlier request.
        pass.ensure_running(write)?;
        let response = mutate(pass, write, call, &sent).await;

        match classify(write, state, &sent, response) {
            Verdict::Done(written) => {
                recorder.response(&sent, &written);
                return Ok(written);
            }
            Verdict::Prepared(written) | Verdict::NeedsHandover(written) => {
                recorder.response(&sent, &written);
                state.continue_from(written);
            }
            Verdict::Accepted(response) => state.accept(response),
            Verdict::Stale(error) => state.reject(error, sent.preconditions),
            Verdict::Failed(error) => return Err(error),
        }
    }
}

/// Reads the object that has the kind and the name of `target`, whatever its uid.
async fn get(pass: &Pass, target: &Target) -> Result<Option<Snapshot>, Error> {
    // Most writes need no read, so boxing this future keeps the future of every write small.
    Box::pin(pass.controller.cluster.get(&target.kind, &target.key)).await
}

/// Sends one mutating request, and parses its response.
async fn mutate(
    pass: &Pass,
    write: &Write,
    mut call: Call<'_>,
    sent: &Sent,
) -> Result<Response, Error> {
    // The watch event for this write has the same JSON as the response, and is parsed only once.
    let parse_cache = write.watches().iter().find_map(Watch::expect_response);
    let Reply { created, text } = pass.controller.cluster.send(&mut call).await?;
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
