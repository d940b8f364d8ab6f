//! The settings of one controller, and the checks on them.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::stream::BoxStream;
use kube::Client;

use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind},
    pass::{
        Warnings,
        read::{CacheReader, Readers},
    },
    queue::QueueConfig,
    source::{Namespaces, Notifier, Poll, Route},
    stack::{Declaration, Right, report_mistakes},
    util::Slots,
};

/// A stream of the keys of primaries to reconcile, from `Controller::triggered_by`.
///
/// The controller holds the lock while it is the leader and reads the stream. The stream is not
/// moved out, so that the controller can go on reading it in its next term of leadership.
pub(super) type KeyStream = tokio::sync::Mutex<BoxStream<'static, Key>>;

/// Everything that was set on a `Controller`, without the Rust type of its primaries.
pub(super) struct ControllerConfig {
    pub(super) name: String,
    pub(super) client: Client,
    /// The field manager, if the user has chosen one. The default is the controller's name.
    pub(super) manager: Option<String>,
    /// The kind of the primaries.
    pub(super) kind: Kind,
    /// The sources to watch. Until the controller is built, these are only the secondaries.
    /// Building puts the primaries' source first, and the sources that layers declare last.
    pub(super) routes: Vec<Route>,
    pub(super) namespaces: Namespaces,
    pub(super) polls: Vec<Poll>,
    pub(super) notifiers: Vec<Notifier>,
    pub(super) streams: Vec<KeyStream>,
    pub(super) queue: QueueConfig,
    /// The user's values from `Controller::state`, one of each type.
    pub(super) state: Arc<Slots>,
    /// The RBAC permissions from `Controller::uses`. Those of watches and layers are not included.
    pub(super) rights: Vec<Right>,
    /// The declarations of the layers, from the outermost to the innermost. This is `None` for a
    /// service that the user finished, because such a service hides its layers.
    pub(super) layers: Option<Vec<Declaration>>,
    pub(super) warnings: Arc<Warnings>,
    pub(super) readers: Readers,
    /// Whether the program has asked for a reader of the controller's caches.
    pub(super) has_lent_reader: AtomicBool,
}

impl ControllerConfig {
    pub(super) fn reader(&self) -> CacheReader {
        self.has_lent_reader.store(true, Ordering::Relaxed);
        self.readers.reader(&self.name)
    }

    /// Returns the field manager of the controller's writes.
    pub(super) fn manager(&self) -> &str {
        self.manager.as_deref().unwrap_or(&self.name)
    }

    /// Fails with `ErrorKind::Config` if the controller could not run with these settings.
    pub(super) fn check(&self) -> Result<(), Error> {
        self.namespaces.check()?;
        self.check_queue()?;
        self.check_indexes()?;
        self.check_polls()
    }

    /// Reports the probable mistakes in the sources and the layers. Fails if the controller is
    /// strict and there is a mistake.
    pub(super) fn report_warnings(&self) -> Result<(), Error> {
        // A route with a name was declared by a layer, and `report_mistakes` reports it.
        for route in self.routes.iter().filter(|route| route.name.is_none()) {
            for warning in &route.warnings {
                self.warnings.report(warning)?;
            }
        }
        let layers = self.layers.as_deref().unwrap_or_default();
        report_mistakes(layers, &self.warnings)
    }

    fn check_queue(&self) -> Result<(), Error> {
        if self.queue.concurrency == 0 {
            let cause = "with a concurrency of 0 no pass would run";
            return Err(self.invalid(cause, "give 1 or more"));
        }
        if self.queue.max_interval.is_zero() {
            let cause = "with a maximum interval of 0 passes would never pause";
            return Err(self.invalid(cause, "give a longer one"));
        }
        Ok(())
    }

    /// Fails if two indexes of one kind have the same name, since reads find an index by its name.
    fn check_indexes(&self) -> Result<(), Error> {
        let mut seen = HashSet::new();
        for route in &self.routes {
            let kind = &route.scope.kind;
            for (name, _) in &route.indexes {
                if !seen.insert((kind, name)) {
                    let cause = format!("{kind} has two indexes called {name:?}");
                    return Err(self.invalid(&cause, "rename one"));
                }
            }
        }
        Ok(())
    }

    /// Fails if a poller has a period of zero, or if two pollers fetch the same type. Reconciles
    /// find a poller by the type that it fetches.
    fn check_polls(&self) -> Result<(), Error> {
        let mut value_types = HashSet::new();
        for poll in &self.polls {
            if poll.period.is_zero() {
                let cause = format!("poller {:?} has a period of 0", poll.name);
                return Err(self.invalid(&cause, "give a longer one"));
            }
            if !value_types.insert(poll.value_type) {
                let cause = format!("poller {:?} gives the same type as another", poll.name);
                return Err(self.invalid(&cause, "wrap one in a type of its own"));
            }
        }
        Ok(())
    }

    /// Returns the error for an invalid setting.
    fn invalid(&self, cause: &str, remedy: &str) -> Error {
        Error::cannot(ErrorKind::Config, "build controller", &self.name, cause).remedy(remedy)
    }
}
