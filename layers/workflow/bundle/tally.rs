//! Sums up what many objects say in one short message.

use std::fmt;

/// How many objects a message names, and how many characters it gives to each.
const MAX_NAMED: usize = 5;
const MAX_CHARACTERS: usize = 200;

/// The first few of any number of remarks.
#[derive(Default)]
pub(super) struct Tally {
    named: Vec<String>,
    count: usize,
}

impl Tally {
    pub(super) fn push(&mut self, mut remark: String) {
        self.count += 1;
        if self.named.len() == MAX_NAMED {
            return;
        }
        if let Some((end, _)) = remark.char_indices().nth(MAX_CHARACTERS) {
            remark.replace_range(end.., "...");
        }
        self.named.push(remark);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Returns the message, or `None` if there are no remarks.
    pub(super) fn message(&self) -> Option<String> {
        (!self.is_empty()).then(|| self.to_string())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.named.join(", "))?;
        match self.count - self.named.len() {
            0 => Ok(()),
            more => write!(f, ", and {more} more"),
        }
    }
}
