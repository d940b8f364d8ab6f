//! Collects what an upgrade check finds, and prints it.

use std::{collections::BTreeMap, fmt};

use crate::{
    error::{Error, ErrorKind, error_chain},
    object::Target,
};

/// How many objects are named for each cause. The rest are only counted.
const MAX_NAMED: usize = 10;
/// How many characters are kept of what is said about one object.
const MAX_DETAIL: usize = 400;

/// What [`Operator::check_upgrade`](crate::Operator::check_upgrade) has found.
///
/// Its `Display` output lists each cause with up to 10 of the objects that it concerns, counts the
/// rest, and ends with a verdict. It never quotes a Secret's value.
#[must_use = "a check that has found failures is not an error until `into_result` is called"]
pub struct UpgradeCheck {
    findings: BTreeMap<(Severity, String), Affected>,
    /// How many live objects have been tried.
    pub(super) tried: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Severity {
    /// The check has left something out on purpose.
    Note,
    /// The new release is stricter, or behaves differently.
    Warning,
    /// Only a person or the API server can tell whether this does harm.
    Unjudged,
    /// A part of the check could not be carried out.
    Incomplete,
    /// The upgrade would be refused, break an object or lose data.
    Failure,
}

/// The things that one cause concerns.
#[derive(Default)]
struct Affected {
    named: Vec<String>,
    count: usize,
    /// The thing that was counted last. Objects are tried one after another, so this is enough to
    /// count an object once however many of its fields have the fault.
    last: String,
}

impl UpgradeCheck {
    pub(super) fn new() -> Self {
        Self {
            findings: BTreeMap::new(),
            tried: 0,
        }
    }

    /// Returns this report if the check was complete and has found no failure, and an error
    /// otherwise. Warnings, and changes that could not be judged, are not errors.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`], and the text of the report as the message.
    pub fn into_result(self) -> Result<Self, Error> {
        if self.is_ok() {
            Ok(self)
        } else {
            Err(Error::new(ErrorKind::Config, self.to_string()))
        }
    }

    pub(in crate::deploy) fn is_ok(&self) -> bool {
        self.count(Severity::Failure) == 0 && self.count(Severity::Incomplete) == 0
    }

    pub(super) fn add(&mut self, severity: Severity, cause: String) {
        self.findings.entry((severity, cause)).or_default();
    }

    /// Records that `cause` concerns `object`. Everything that is particular to the object belongs in
    /// `detail`, so that the report does not grow with the number of objects.
    pub(super) fn add_object(
        &mut self,
        severity: Severity,
        cause: String,
        object: &Target,
        detail: &str,
    ) {
        self.add_named(severity, cause, object.to_string(), detail);
    }

    /// Records that `cause` concerns the thing called `name`.
    pub(super) fn add_named(
        &mut self,
        severity: Severity,
        cause: String,
        name: String,
        detail: &str,
    ) {
        let affected = self.findings.entry((severity, cause)).or_default();
        if affected.last == name {
            return;
        }
        affected.count += 1;
        if affected.named.len() < MAX_NAMED {
            let mut line = name.clone();
            if !detail.is_empty() {
                line.push_str(": ");
                line.extend(detail.chars().take(MAX_DETAIL));
            }
            affected.named.push(line.replace(char::is_control, " "));
        }
        affected.last = name;
    }

    /// Records that `error` has kept the check from doing something.
    pub(super) fn could_not(&mut self, doing: impl fmt::Display, error: &Error) {
        let cause = format!("could not {doing}: {}", error_chain(error));
        self.add(Severity::Incomplete, cause);
    }

    fn count(&self, severity: Severity) -> usize {
        let keys = self.findings.keys();
        keys.filter(|(other, _)| *other == severity).count()
    }

    fn verdict(&self) -> &'static str {
        let is_complete = self.count(Severity::Incomplete) == 0;
        if self.count(Severity::Failure) > 0 {
            if is_complete {
                "Do not upgrade yet."
            } else {
                "Do not upgrade yet. The check is also incomplete."
            }
        } else if !is_complete {
            "The check is incomplete, so the upgrade may not be safe."
        } else if self.count(Severity::Unjudged) > 0 {
            "Nothing was found that would break, but review what was not judged."
        } else {
            "Nothing was found that would break."
        }
    }
}

impl fmt::Display for UpgradeCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((severity, cause), affected) in &self.findings {
            let label = match severity {
                Severity::Note => "Note",
                Severity::Warning => "Warning",
                Severity::Unjudged => "Not judged",
                Severity::Incomplete => "Incomplete",
                Severity::Failure => "Failure",
            };
            writeln!(f, "{label}: {}.", cause.trim_end_matches('.'))?;
            for line in &affected.named {
                writeln!(f, "  - {line}")?;
            }
            let rest = affected.count - affected.named.len();
            if rest > 0 {
                writeln!(f, "  - and {rest} more")?;
            }
        }
        let plural = if self.tried == 1 { "" } else { "s" };
        write!(f, "Tried {} object{plural}. {}", self.tried, self.verdict())
    }
}

impl fmt::Debug for UpgradeCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
