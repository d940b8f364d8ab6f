//! Parses and evaluates label selectors.

use std::{
    collections::BTreeSet,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
};

use kube::core::{Expression, Selector, SelectorExt};

use crate::{
    error::{Error, ErrorKind},
    object::{Snapshot, is_dns_subdomain},
};

/// A label selector, parsed from the syntax that `kubectl --selector` accepts.
///
/// The default value selects every object. Parsing a malformed selector fails with
/// [`ErrorKind::Config`].
///
/// ```
/// let selector: lapstrake::LabelSelector = "team=web, tier in (a, b), !legacy".parse()?;
/// # Ok::<_, lapstrake::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelSelector(Selector);

impl LabelSelector {
    /// Returns the selector `key=text`, or `None` if `text` is not a valid label value.
    pub(crate) fn equal(key: &str, text: &str) -> Option<Self> {
        if !is_label_value(text) {
            return None;
        }
        Some(Self(Expression::Equal(key.into(), text.into()).into()))
    }

    /// Returns a selector for the objects that both `self` and `other` select.
    pub(crate) fn and(mut self, other: &Self) -> Self {
        self.0.extend(other.0.clone());
        self
    }

    /// Returns the terms as the `matchExpressions` of a selector in a Kubernetes object.
    #[cfg(feature = "webhook")]
    pub(crate) fn to_expressions(&self) -> Vec<serde_json::Value> {
        let as_json = |term: Expression| {
            let operator = match term {
                Expression::In(..) | Expression::Equal(..) => "In",
                Expression::NotIn(..) | Expression::NotEqual(..) => "NotIn",
                Expression::Exists(_) => "Exists",
                Expression::DoesNotExist(_) => "DoesNotExist",
            };
            let (key, values) = key_and_values(&term);
            serde_json::json!({"key": key, "operator": operator, "values": values})
        };
        self.0.clone().into_iter().map(as_json).collect()
    }

    pub(crate) fn selects_all(&self) -> bool {
        self.0.selects_all()
    }

    /// Returns `true` if the terms of `self` ensure that each term of `wider` is met.
    pub(crate) fn implies(&self, wider: &Self) -> bool {
        wider.0.clone().into_iter().all(|term| {
            let (key, mut values) = key_and_values(&term);
            let mut on_key = Selector::default();
            for own in self.0.clone() {
                let (own_key, own_values) = key_and_values(&own);
                if own_key == key {
                    values.extend(own_values);
                    on_key.extend([own]);
                }
            }
            // All the values that no term names behave alike, so one invalid value stands for them.
            values.push("?".into());
            let present = values
                .into_iter()
                .map(|value| [(key.clone(), value)].into());
            let mut cases = present.chain([Default::default()]);
            cases.all(|labels| !on_key.matches(&labels) || term.matches(&labels))
        })
    }

    pub(crate) fn matches(&self, object: &Snapshot) -> bool {
        self.selects_all() || self.0.matches(&object.labels())
    }
}

impl FromStr for LabelSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let selector = split_terms(text)
            .map(|term| parse_term(term.trim()).ok_or_else(|| malformed(text, term)))
            .collect::<Result<Selector, Error>>()?;
        Ok(Self(selector))
    }
}

/// Returns the label that `term` is about, and the values that it names.
fn key_and_values(term: &Expression) -> (String, Vec<String>) {
    match term.clone() {
        Expression::In(key, set) | Expression::NotIn(key, set) => (key, Vec::from_iter(set)),
        Expression::Equal(key, value) | Expression::NotEqual(key, value) => (key, vec![value]),
        Expression::Exists(key) | Expression::DoesNotExist(key) => (key, Vec::new()),
    }
}

fn malformed(selector: &str, term: &str) -> Error {
    Error::cannot(
        ErrorKind::Config,
        "read the label selector",
        format!("{selector:?}"),
        format!("{term:?} is malformed"),
    )
    .remedy(
        "write terms such as `key=value`, `key!=value`, `key in (a,b)`, `key` or `!key`, \
         with commas between",
    )
}

/// Splits a selector at each comma that is not inside the parentheses of a set.
fn split_terms(text: &str) -> impl Iterator<Item = &str> {
    let mut is_in_set = false;
    text.split(move |c| {
        match c {
            '(' => is_in_set = true,
            ')' => is_in_set = false,
            _ => {}
        }
        c == ',' && !is_in_set
    })
}

/// Parses one term of a selector, such as `a=b`, `a in (b, c)` or `!a`.
fn parse_term(term: &str) -> Option<Expression> {
    if let Some(key) = term.strip_prefix('!') {
        return Some(Expression::DoesNotExist(parse_key(key)?));
    }
    let key_end = term
        .find(|c: char| "=!".contains(c) || c.is_whitespace())
        .unwrap_or(term.len());
    let (key, rest) = term.split_at(key_end);
    let key = parse_key(key)?;
    let rest = rest.trim();
    let expression = if rest.is_empty() {
        Expression::Exists(key)
    } else if let Some(value) = rest.strip_prefix("!=") {
        Expression::NotEqual(key, parse_value(value)?)
    } else if let Some(value) = rest.strip_prefix("==").or_else(|| rest.strip_prefix('=')) {
        Expression::Equal(key, parse_value(value)?)
    } else if let Some(set) = rest.strip_prefix("notin") {
        Expression::NotIn(key, parse_set(set)?)
    } else {
        let set = rest.strip_prefix("in")?;
        Expression::In(key, parse_set(set)?)
    };
    Some(expression)
}

/// Parses a list of label values in parentheses, such as `(a, b)`.
fn parse_set(text: &str) -> Option<BTreeSet<String>> {
    let values = text.trim().strip_prefix('(')?.strip_suffix(')')?;
    values.split(',').map(parse_value).collect()
}

/// Parses a label key: a name, with an optional DNS subdomain and a slash before it.
fn parse_key(text: &str) -> Option<String> {
    let key = text.trim();
    let name = match key.split_once('/') {
        Some((prefix, name)) if is_dns_subdomain(prefix) => name,
        Some(_) => return None,
        None => key,
    };
    // The name follows the same rules as a label value, except that it cannot be empty.
    let is_valid = !name.is_empty() && is_label_value(name);
    is_valid.then(|| key.into())
}

/// Parses a label value, ignoring any whitespace around it.
fn parse_value(text: &str) -> Option<String> {
    let value = text.trim();
    is_label_value(value).then(|| value.into())
}

/// Returns `true` if `text` is empty, or is at most 63 letters, digits, hyphens, underscores and
/// dots that start and end with a letter or a digit.
fn is_label_value(text: &str) -> bool {
    const PUNCTUATION: [char; 3] = ['-', '_', '.'];
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || PUNCTUATION.contains(&c);
    text.len() <= 63
        && text.chars().all(is_allowed)
        && !text.starts_with(PUNCTUATION)
        && !text.ends_with(PUNCTUATION)
}

impl Hash for LabelSelector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_string().hash(state);
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_term_is_read_with_or_without_spaces() {
        let selector: LabelSelector = " a = 1,b==2 ,c!=, x.io/d in (1, 2),e notin(3),f,! g"
            .parse()
            .unwrap();
        assert_eq!(
            selector.to_string(),
            "a=1,b=2,c!=,x.io/d in (1,2),e notin (3),f,!g"
        );
        assert!(" ".parse::<LabelSelector>().unwrap().selects_all());
    }

    #[test]
    fn a_selector_implies_only_what_all_its_objects_meet() {
        for (narrow, wide, expected) in [
            ("a=1", "", true),
            ("a=1,b=2", "a in (1,2),b", true),
            ("a in (1,2),a!=2", "a=1", true),
            ("!a", "a!=1", true),
            ("a notin (1,2)", "a!=1", true),
            ("", "a!=1", false),
            ("a", "a=1", false),
            ("a!=1", "a", false),
            ("a!=1", "!a", false),
            ("a in (1,2)", "a=1", false),
            ("b=1", "a=1", false),
        ] {
            let [narrow, wide] = [narrow, wide].map(|text| text.parse::<LabelSelector>().unwrap());
            assert_eq!(narrow.implies(&wide), expected, "{narrow} and {wide}");
        }
    }

    #[test]
    fn malformed_terms_are_refused() {
        for text in [
            "=a",
            "a=b c",
            "a,,b",
            "a=b,",
            "a in b",
            "a in (b",
            "a=b&watch=true",
            "a=-b",
            "A.io/b",
            "a/b/c",
            "!a=b",
            "a=é",
            "a/ b",
        ] {
            assert!(text.parse::<LabelSelector>().is_err(), "{text}");
        }
    }
}
