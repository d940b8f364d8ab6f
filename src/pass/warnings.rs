//! Reports settings that are probably mistakes: as warnings, or as errors in a strict controller.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};

/// Reports the probable mistakes in one controller's configuration.
///
/// `Controller::build` and every run of the controller share one value, so a warning is not
/// repeated when the controller is restarted.
pub(crate) struct Warnings {
    controller: String,
    /// Whether `Controller::strict` was called, which turns each warning into an error.
    is_strict: bool,
    /// The topics that a warning has been logged for.
    logged: Mutex<HashSet<String>>,
}

impl Warnings {
    pub(crate) fn new(controller: &str, is_strict: bool) -> Self {
        Self {
            controller: controller.into(),
            is_strict,
            logged: Mutex::default(),
        }
    }

    /// Logs `warning`, unless this controller has logged the same text before.
    ///
    /// A strict controller logs nothing, and returns the warning as an `ErrorKind::Config` error.
    pub(crate) fn report(&self, warning: &str) -> Result<(), Error> {
        self.report_topic(warning, warning)
    }

    /// Logs `warning`, unless this controller has logged a warning with the same `topic` before.
    /// Use this for a warning whose text can differ from one primary to the next.
    ///
    /// A strict controller logs nothing, and returns the warning as an `ErrorKind::Config` error.
    pub(super) fn report_topic(&self, topic: &str, warning: &str) -> Result<(), Error> {
        if self.is_strict {
            return Err(Error::cannot(
                ErrorKind::Config,
                "run strict controller",
                &self.controller,
                warning,
            ));
        }
        self.log_once(topic, warning);
        Ok(())
    }

    /// Logs `warning`, unless this controller has logged a warning with the same `topic` before. A
    /// strict controller does the same.
    pub(super) fn log_once(&self, topic: &str, warning: &str) {
        let is_new = self.logged.lock().insert(topic.into());
        if is_new {
            tracing::warn!(controller = self.controller, "{warning}");
        }
    }
}
