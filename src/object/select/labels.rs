use std::{
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
};

use kube::core::{Expression, Selector, SelectorExt};

use crate::{
    error::{Error, ErrorKind},
    object::Snapshot,
};

/// A label selector, parsed from the form that `kubectl --selector` takes. The default selects everything.
///
/// ```
/// let selector: lapstrake::LabelSelector = "team=web, tier in (a, b), !legacy".parse()?;
/// # Ok::<_, lapstrake::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelSelector(Selector);

impl LabelSelector {
    /// `None` if no label can have that value.
    pub(crate) fn equal(key: &str, text: &str) -> Option<Self> {
        let value = value(text).filter(|value| value == text)?;
        Some(Self(Expression::Equal(key.into(), value).into()))
    }

    /// Selects what both select.
    pub(crate) fn and(mut self, other: &Self) -> Self {
        self.0.extend(other.0.clone());
        self
    }

    pub(crate) fn selects_all(&self) -> bool {
        self.0.selects_all()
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
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = c == '(' || in_set && c != ')';
            c == ',' && !in_set
        });
        let parse = |term: &str| {
            expression(term.trim()).ok_or_else(|| {
                Error::cannot(ErrorKind::Config, "read the label selector", format!("{text:?}"), format!("{term:?} is malformed"))
                    .remedy("write terms such as `key=value`, `key!=value`, `key in (a,b)`, `key` or `!key`, with commas between")
            })
        };
        terms.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn expression(term: &str) -> Option<Expression> {
    if let Some(rest) = term.strip_prefix('!') {
        return Some(Expression::DoesNotExist(key(rest)?));
    }
    let (name, rest) = term.split_at(
        term.find(|c: char| "=!".contains(c) || c.is_whitespace())
            .unwrap_or(term.len()),
    );
    let (name, rest) = (key(name)?, rest.trim());
    let set = |text: &str| {
        text.trim()
            .strip_prefix('(')?
            .strip_suffix(')')?
            .split(',')
            .map(value)
            .collect::<Option<_>>()
    };
    Some(if rest.is_empty() {
        Expression::Exists(name)
    } else if let Some(rest) = rest.strip_prefix("!=") {
        Expression::NotEqual(name, value(rest)?)
    } else if let Some(rest) = rest.strip_prefix("==").or_else(|| rest.strip_prefix('=')) {
        Expression::Equal(name, value(rest)?)
    } else if let Some(rest) = rest.strip_prefix("notin") {
        Expression::NotIn(name, set(rest)?)
    } else {
        Expression::In(name, set(rest.strip_prefix("in")?)?)
    })
}

fn key(text: &str) -> Option<String> {
    let text = text.trim();
    let (prefix, name) = text
        .split_once('/')
        .map_or((None, text), |(prefix, name)| (Some(prefix), name));
    let valid = prefix.is_none_or(crate::object::is_dns_subdomain)
        && value(name).is_some_and(|value| !value.is_empty() && value == name);
    valid.then(|| text.into())
}

fn value(text: &str) -> Option<String> {
    let text = text.trim();
    let valid = text.len() <= 63
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && text.trim_matches(['-', '_', '.']) == text;
    valid.then(|| text.into())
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
