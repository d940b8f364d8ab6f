//! The faults that the explorer injects, and the plans that say where.

use std::fmt;

/// A kind of fault that [`explore`](super::explore) injects. They are listed from the simplest to the
/// most disruptive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fault {
    /// The operator dies just before or just after one of its writes, and starts again.
    Crash,
    /// A write is stored, but the operator gets a connection error.
    LostAnswer,
    /// A write is answered with 500, and is not stored.
    RefusedWrite,
    /// From one write on, the watch of that kind is held back while the operator reconciles again.
    HeldWatch,
    /// Somebody deletes an object that the operator has made.
    ChildDeleted,
    /// The operator is down during several steps, and so sees only their result. If it is down from
    /// the start, that compares a series of edits with creating their result afresh.
    MergedSteps,
    /// The primaries are deleted, and are made again before the garbage collector has acted.
    Recreation,
    /// The operator restarts, and its cache of the primaries shows an earlier state for a while.
    StaleRestart,
    /// Every object is restored from a backup, and so has a new uid and no status.
    Restore,
}

/// One run's fault, with the place at which it strikes. Steps are counted from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Clean,
    AtWrite(Strike, WriteId),
    /// The object with this label is deleted after the step.
    DeleteChild(usize, String),
    /// The operator is down from before the first of these steps until after the second.
    Merge(usize, usize),
    /// The primaries are deleted and made again after the step. With a `Stale`, the operator then
    /// restarts on a cache that shows the old primaries.
    Recreate(usize, Option<Stale>),
    /// After the step, the operator restarts on a cache that shows the primaries as before the step.
    Rewind(usize),
    Restore(usize, Owners),
}

/// What happens at a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strike {
    CrashBefore,
    CrashAfter,
    LoseAnswer,
    Refuse,
    HoldWatch,
}

/// How a stale cache shows primaries that have been deleted and made again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stale {
    Live,
    Terminating,
}

/// What a restore does with ownerReferences. Velero drops them, and `kubectl apply` keeps them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owners {
    Dropped,
    Kept,
}

/// Names a write in a way that holds from run to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct WriteId {
    pub(super) step: usize,
    pub(super) verb: &'static str,
    /// The object's label with any subresource, in which `*` ends a name that varies.
    pub(super) target: String,
    /// How many writes with this verb and target come before it in the step.
    pub(super) repeat: usize,
}

impl Plan {
    pub(super) fn fault(&self) -> Option<Fault> {
        Some(match self {
            Self::Clean => return None,
            Self::AtWrite(Strike::CrashBefore | Strike::CrashAfter, _) => Fault::Crash,
            Self::AtWrite(Strike::LoseAnswer, _) => Fault::LostAnswer,
            Self::AtWrite(Strike::Refuse, _) => Fault::RefusedWrite,
            Self::AtWrite(Strike::HoldWatch, _) => Fault::HeldWatch,
            Self::DeleteChild(..) => Fault::ChildDeleted,
            Self::Merge(..) => Fault::MergedSteps,
            Self::Recreate(_, None) => Fault::Recreation,
            Self::Recreate(_, Some(_)) | Self::Rewind(_) => Fault::StaleRestart,
            Self::Restore(..) => Fault::Restore,
        })
    }

    /// Returns `true` if the operator is given less, or other, work to do than in a clean run.
    pub(super) fn changes_history(&self) -> bool {
        !matches!(self, Self::Clean | Self::AtWrite(..))
    }

    /// Returns the name by which the plan is replayed. It needs no quotes in a shell.
    pub(super) fn name(&self) -> String {
        let name = match self {
            Self::Clean => "clean".into(),
            Self::AtWrite(strike, write) => {
                let strike = match strike {
                    Strike::CrashBefore => "crash-before",
                    Strike::CrashAfter => "crash-after",
                    Strike::LoseAnswer => "lose-answer",
                    Strike::Refuse => "refuse",
                    Strike::HoldWatch => "hold-watch",
                };
                let (step, repeat) = (write.step + 1, write.repeat + 1);
                format!("{step}:{strike}:{}:{}:{repeat}", write.verb, write.target)
            }
            Self::DeleteChild(step, label) => format!("{}:delete:{label}", step + 1),
            Self::Merge(first, last) => format!("{}-{}:merge", first + 1, last + 1),
            Self::Recreate(step, None) => format!("{}:recreate", step + 1),
            Self::Recreate(step, Some(stale)) => format!("{}:recreate:stale-{stale:?}", step + 1),
            Self::Rewind(step) => format!("{}:stale", step + 1),
            Self::Restore(step, owners) => format!("{}:restore:owners-{owners:?}", step + 1),
        };
        let is_special = |c: char| !c.is_ascii_alphanumeric() && !"-./:".contains(c);
        name.to_lowercase().replace(is_special, "_")
    }
}

/// Says in words what the plan does.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clean => f.write_str("no fault at all"),
            Self::AtWrite(strike, write) => {
                let strike = match strike {
                    Strike::CrashBefore => "a crash just before",
                    Strike::CrashAfter => "a crash just after",
                    Strike::LoseAnswer => "a lost answer to",
                    Strike::Refuse => "a refusal of",
                    Strike::HoldWatch => "a watch that lags from",
                };
                let step = write.step + 1;
                write!(
                    f,
                    "{strike} `{} {}` in step {step}",
                    write.verb, write.target
                )
            }
            Self::DeleteChild(step, label) => {
                write!(f, "{label} is deleted after step {}", step + 1)
            }
            Self::Merge(first, last) => {
                write!(
                    f,
                    "the operator is down during steps {} to {}",
                    first + 1,
                    last + 1
                )
            }
            Self::Recreate(step, stale) => {
                write!(
                    f,
                    "the primaries are deleted and made again after step {}",
                    step + 1
                )?;
                match stale {
                    None => Ok(()),
                    Some(Stale::Live) => f.write_str(", and a restart still sees the old ones"),
                    Some(Stale::Terminating) => {
                        f.write_str(", and a restart sees the old ones being deleted")
                    }
                }
            }
            Self::Rewind(step) => write!(f, "a restart on a cache from before step {}", step + 1),
            Self::Restore(step, owners) => {
                let with = if *owners == Owners::Kept {
                    "with"
                } else {
                    "without"
                };
                write!(
                    f,
                    "a restore {with} ownerReferences after step {}",
                    step + 1
                )
            }
        }
    }
}
