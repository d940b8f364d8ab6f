//! Says what usually lies behind each kind of failure.

use super::super::{
    fault::{Fault, Plan},
    judge::Oracle,
};

/// The cause of a failure that a generated edit brings about with no fault.
pub(super) const UNEXPECTED_VALUE: &str = "the schema allows a value that the operator cannot handle, \
    or cannot come back from. Handle the value or narrow the schema. If the field is not meant to be \
    edited, `ignore` it.";

pub(super) fn usual_cause(plan: &Plan, oracle: Oracle) -> &'static str {
    use {Fault::*, Oracle::*};
    match (oracle, plan.fault()) {
        (Unrepeatable, _) => {
            "the operator decides by chance, by the time or by state that the runs share. Faults can \
             be judged only against runs that end alike, so remove the cause or `ignore` the object."
        }
        (Stopped, _) => {
            "a kind is not installed, or the stack of layers is refused. `given` installs CRDs."
        }
        (Restless, _) => {
            "each reconcile writes something new, such as a counter, a time or a list in random order, \
             and so triggers the next. Or a reconcile waits in a loop instead of returning."
        }
        (PasswordChanged, _) => {
            "a random value is made in each reconcile, or whenever a note in memory or in the status \
             is missing. Make it only if its Secret is missing, as `create_once` does."
        }
        (CopiesDisagree, _) => {
            "a random value is used before it is stored, or is copied only once. Store it first, and \
             keep each copy equal to what is stored."
        }
        (NotReplaced, _) => {
            "only the reconcile that makes a change knows that a restart is due. Note on the object \
             what it was made from, and compare that with the spec in every reconcile."
        }
        (LeftBehind, None) => {
            "the object has no ownerReference and no cleanup deletes it, or the cleanup never ends. If \
             it is meant to stay, `retain` or `ignore` it."
        }
        (LeftBehind, Some(MergedSteps)) => {
            "the cleanup relies on seeing the deletion or the last edit. Hold the primary with a \
             finalizer, and clean up all that it may ever have had."
        }
        (LeftBehind, Some(Crash | LostAnswer | RefusedWrite)) => {
            "something is made before the finalizer or the record of it is stored, or the finalizer \
             is removed before the cleanup has succeeded."
        }
        (Failing, None) => {
            "the error says why. If the step is meant to fail, mark it with `which_is_a_mistake`."
        }
        (_, None) => {
            "the operator is wrong even without a fault, in the order or the content of its writes."
        }
        (ExtraCreation, Some(Crash | LostAnswer | RefusedWrite)) => {
            "an object gets a new name at each try, and only a later write remembers it. Derive the \
             name from the primary, or look for the object before you create it."
        }
        (_, Some(Crash)) => {
            "the handler takes one write as proof that a later one has happened too, or keeps its \
             progress in memory. Check each thing by itself in every reconcile."
        }
        (_, Some(LostAnswer)) => {
            "an error is taken to mean that the write was not stored. It may have been, so make the \
             write safe to repeat."
        }
        (_, Some(RefusedWrite)) => {
            "an error is swallowed or is marked as permanent, or work is noted as done before it has \
             succeeded. Return the error, so that the reconcile is retried."
        }
        (_, Some(HeldWatch)) => {
            "a read misses the operator's own last write. Add the layer for read-after-write, and \
             write through the `Context`."
        }
        (_, Some(ChildDeleted)) => {
            "the object's kind is not watched, or the handler skips its work when the status or its \
             memory says that all is done."
        }
        (_, Some(MergedSteps)) => {
            "the result depends on the way to it. The operator acts on changes instead of on the \
             present state, never removes or updates what an earlier spec asked for, or waits for a \
             bad spec to work before it reads the next. The clean run may be the one that is wrong."
        }
        (_, Some(Recreation)) => {
            "something is remembered or recognised by the primary's name. A new object of that name \
             has another uid, and inherits nothing."
        }
        (_, Some(StaleRestart)) => {
            "something is deleted by its name or labels on the word of the cache. Delete it with \
             `.owned()`, and read the primary `.from_server()` before you destroy data."
        }
        (_, Some(Restore)) => {
            "the status or a uid is the only record of something. A backup has neither, so find things \
             again by their names."
        }
    }
}
