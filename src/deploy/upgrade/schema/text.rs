//! Tests a string against a schema's `pattern` and `format`.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::{Timestamp, civil::Date};
use parking_lot::Mutex;
use regex::Regex;

/// The formats of strings that the API server validates, without their hyphens. It ignores any other.
const FORMATS: &str = "bsonobjectid byte cidr creditcard date datetime duration email hexcolor \
                       hostname ipv4 ipv6 isbn isbn10 isbn13 k8slongname k8sshortname mac rgbcolor \
                       ssn uri uuid uuid3 uuid4 uuid5";

pub(super) fn is_validated_format(format: &str) -> bool {
    let format = format.replace('-', "");
    FORMATS.split(' ').any(|known| known == format)
}

/// Returns whether the API server takes `text` for `format`, or `None` if that is not known.
pub(super) fn has_format(format: &str, text: &str) -> Option<bool> {
    let is_valid = match format {
        "byte" => BASE64_STANDARD.decode(text).is_ok(),
        "date" => text.len() == 10 && text.parse::<Date>().is_ok(),
        "date-time" => {
            // jiff also takes the forms of ISO 8601 that RFC 3339 leaves out.
            let has_separators =
                matches!(text.get(10..11), Some("T" | "t")) && text.get(16..17) == Some(":");
            has_separators && !text.ends_with(']') && text.parse::<Timestamp>().is_ok()
        }
        "ipv4" => text.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
        _ if is_validated_format(format) => return None,
        _ => true,
    };
    Some(is_valid)
}

/// The patterns of one schema, each compiled when it is first used.
#[derive(Default)]
pub(super) struct Patterns(Mutex<HashMap<String, Option<Regex>>>);

impl Patterns {
    /// Returns whether `text` matches, or `None` if `pattern` has syntax that only Go knows.
    pub(super) fn matches(&self, pattern: &str, text: &str) -> Option<bool> {
        let mut compiled = self.0.lock();
        let entry = compiled.entry(pattern.into());
        let regex = entry.or_insert_with(|| Regex::new(&from_go(pattern)).ok());
        Some(regex.as_ref()?.is_match(text))
    }
}

/// Rewrites the syntax that means one thing to Go and another to the `regex` crate. In Go, the Perl
/// classes hold only ASCII, and a bracketed class has no nested classes or set operators.
fn from_go(pattern: &str) -> String {
    let mut rewritten = String::new();
    let mut depth = 0;
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\\' => match characters.next().unwrap_or('\\') {
                'd' => rewritten.push_str("[0-9]"),
                'D' => rewritten.push_str("[^0-9]"),
                'w' => rewritten.push_str("[[:word:]]"),
                'W' => rewritten.push_str("[[:^word:]]"),
                's' => rewritten.push_str(r"[\t\n\f\r ]"),
                'S' => rewritten.push_str(r"[^\t\n\f\r ]"),
                'b' => rewritten.push_str(r"(?-u:\b)"),
                'B' => rewritten.push_str(r"(?-u:\B)"),
                literal @ ('<' | '>') => rewritten.push(literal),
                other => rewritten.extend(['\\', other]),
            },
            '[' if depth == 0 || characters.peek() == Some(&':') => {
                depth += 1;
                rewritten.push(character);
            }
            ']' if depth > 0 => {
                depth -= 1;
                rewritten.push(character);
            }
            '[' | '&' | '~' if depth > 0 => rewritten.extend(['\\', character]),
            _ => rewritten.push(character),
        }
    }
    rewritten
}
