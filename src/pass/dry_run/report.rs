//! The result of a dry run, and how it is printed.

use std::fmt;

/// The result of [`Operator::dry_run`](crate::Operator::dry_run): what the operator would have
/// changed.
///
/// Its `Display` output is a diff for each primary, followed by a summary. The diff leaves out the
/// fields that the API server assigns, and hides the values and annotations of Secrets.
#[derive(Clone, Debug, Default)]
pub struct DryRun {
    /// How many primaries were reconciled.
    pub(super) passes: usize,
    /// How many primaries were not reconciled, because the run was stopped or because layers kept
    /// deferring them.
    pub(super) missed: usize,
    /// In a finished report, these are sorted by primary.
    pub(super) findings: Vec<Finding>,
}

/// One entry in the report of a dry run: a write, an action outside the cluster, or a failure.
#[derive(Clone, Debug)]
pub(super) struct Finding {
    /// The kind and the key of the primary whose reconcile made this finding, or the name of a
    /// client that belongs to no reconcile.
    pub(super) primary: String,
    pub(super) category: Category,
    /// The object that would have been written, or else a description of the action or the failure.
    pub(super) heading: String,
    /// A line for each value that a write would have added or removed.
    pub(super) diff: Vec<String>,
}

/// What a [`Finding`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Category {
    Create,
    Change,
    Delete,
    /// An action that was reported with `Context::would`, or a request that has no dry-run form.
    External,
    /// A reconcile that failed.
    Failure,
}

impl Category {
    /// Returns the text that is printed before the heading of a finding in this category.
    fn prefix(self) -> &'static str {
        match self {
            Self::Create => "+ create",
            Self::Change => "~ change",
            Self::Delete => "- delete",
            Self::External => "*",
            Self::Failure => "!",
        }
    }
}

impl DryRun {
    /// Returns the number of writes that would have changed something, plus the number of actions
    /// that were reported with [`Context::would`](crate::Context::would).
    ///
    /// Each write through [`Context::client`](crate::Context::client) counts, even if it would have
    /// changed nothing, and so does each request that was not sent because it has no dry-run form.
    pub fn changes(&self) -> usize {
        self.findings.len() - self.failures()
    }

    /// Returns the number of reconciles and leader tasks that failed.
    pub fn failures(&self) -> usize {
        self.count(Category::Failure)
    }

    fn count(&self, category: Category) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.category == category)
            .count()
    }

    fn write_summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passes = self.passes;
        let primaries = if passes == 1 { "primary" } else { "primaries" };
        let create = self.count(Category::Create);
        let change = self.count(Category::Change);
        let delete = self.count(Category::Delete);
        let external = self.count(Category::External);
        let failed = self.count(Category::Failure);
        write!(
            f,
            "Dry run over {passes} {primaries}: {create} to create, {change} to change, \
             {delete} to delete, {external} outside the cluster, {failed} failed. \
             Nothing was written."
        )?;
        if self.missed > 0 {
            write!(f, " {} had no pass.", self.missed)?;
        }
        Ok(())
    }
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for findings in self.findings.chunk_by(|a, b| a.primary == b.primary) {
            if let Some(first) = findings.first() {
                writeln!(f, "{}", printable(&first.primary))?;
            }
            for finding in findings {
                let prefix = finding.category.prefix();
                writeln!(f, "  {prefix} {}", printable(&finding.heading))?;
                for line in &finding.diff {
                    writeln!(f, "      {}", printable(line))?;
                }
            }
            writeln!(f)?;
        }
        self.write_summary(f)
    }
}

/// Replaces control characters with spaces. Names, values and error messages can come from anyone
/// who can write to the cluster, and must not send escape sequences to the user's terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
