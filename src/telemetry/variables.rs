//! Reads the environment variables that configure logs and traces.

use std::{env, fmt};

use crate::error::{Error, ErrorKind};

/// Returns the trimmed value of an environment variable, or `None` if it is unset or blank.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?;
    let value = value.trim();
    (!value.is_empty()).then(|| value.to_owned())
}

/// Returns `true` if an environment variable has the value `expected`, ignoring case.
pub(super) fn variable_is(name: &str, expected: &str) -> bool {
    variable(name).is_some_and(|value| value.eq_ignore_ascii_case(expected))
}

/// An environment variable that is set. Its name is kept for error messages.
pub(super) struct Variable {
    pub(super) name: String,
    pub(super) value: String,
}

/// Reads `OTEL_EXPORTER_OTLP_TRACES_{setting}` or, if that is not set, the more general
/// `OTEL_EXPORTER_OTLP_{setting}`.
pub(super) fn otlp_variable(setting: &str) -> Option<Variable> {
    for signal in ["TRACES_", ""] {
        let name = format!("OTEL_EXPORTER_OTLP_{signal}{setting}");
        if let Some(value) = variable(&name) {
            return Some(Variable { name, value });
        }
    }
    None
}

pub(super) fn invalid_variable(name: &str, cause: impl fmt::Display) -> Error {
    Error::cannot(ErrorKind::Config, "use", name, cause)
}
