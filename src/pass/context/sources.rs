//! The methods of `Context` that add sources, discover kinds, inspect watches and read pollers.

use std::{
    any::{TypeId, type_name},
    collections::HashMap,
    sync::Arc,
};

use parking_lot::Mutex;

use super::Context;
use crate::{
    api::Discovery,
    cache::Watch,
    error::{Error, ErrorKind},
    object::{AnyObject, Kind, Snapshot},
    source::{PollState, Source, SourceHandle},
};

/// The sources that one primary has added with `Context::add_source`, by name.
///
/// Each handle keeps its source running. The handles are kept in the primary's per-object state, so
/// they are dropped when the primary is gone.
#[derive(Default)]
struct SourceHandles(Mutex<HashMap<String, Arc<SourceHandle>>>);

impl Context {
    /// Asks for a reconcile as soon as `obstacle` is deleted, replaced or given other owners.
    ///
    /// Call this when the reconcile cannot go on because of an object that no source links to the
    /// primary. A write that fails with [`ErrorKind::Ownership`] does so by itself.
    ///
    /// The object is watched by name for up to an hour, and only if the controller already watches
    /// its kind in its namespace. One controller watches at most 256 such objects.
    pub fn wake_when_released(&self, obstacle: &Snapshot) {
        self.pass.wake_when_released(obstacle);
    }

    /// Starts to watch `source` while the controller is running. Reads of the source's kind wait
    /// until its cache is synced.
    ///
    /// This can be called in every reconcile. If a source called `name` is already running, this
    /// primary shares that one, and `source` is not used. The watch stops when every primary that
    /// added it has called [`remove_source`](Self::remove_source) or is gone.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`] if `source` is invalid, for example because its selector
    /// cannot be parsed.
    ///
    /// If one of the source's settings has replaced another, the controller logs a warning once. In
    /// a [strict](crate::Controller::strict) controller this method fails with
    /// [`ErrorKind::Config`] instead, and the controller stops.
    pub fn add_source<S: AnyObject>(&self, name: &str, source: Source<S>) -> Result<(), Error> {
        self.report_source_warnings(&source)?;
        let sources = &self.pass.controller.sources;
        let handle = sources.claim(name, source.route, self.field_manager())?;
        let handles = self.object_state::<SourceHandles>();
        handles.0.lock().insert(name.into(), handle);
        Ok(())
    }

    /// Releases the source that this primary added under `name` with
    /// [`add_source`](Self::add_source). The watch stops if no other primary has added it.
    pub fn remove_source(&self, name: &str) {
        self.object_state::<SourceHandles>().0.lock().remove(name);
    }

    /// Returns `true` if the API server serves `kind`, which the controller must watch with an
    /// [optional](Source::optional) source. This waits until that watch has synced.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if the controller does not watch `kind`. If the watch is not
    /// synced and is failing, this fails with the watch's error, such as [`ErrorKind::Forbidden`]
    /// or [`ErrorKind::Unreachable`].
    pub async fn is_installed(&self, kind: &Kind) -> Result<bool, Error> {
        let in_own_namespace = self.watches(kind, self.primary().key().namespace()).pop();
        let Some(watch) = in_own_namespace.or_else(|| self.watches(kind, None).pop()) else {
            return Err(Error::cannot(
                ErrorKind::Usage,
                "tell whether the server has",
                kind,
                "no watch covers it",
            )
            .remedy("watch it with an optional `Source`"));
        };
        watch.until_up_to_date().await?;
        Ok(!watch.status().absent)
    }

    /// Returns the API discovery of the controller's cluster, for code that learns its kinds only
    /// while it runs.
    pub fn discovery(&self) -> Discovery {
        Discovery::new(&self.pass.controller.cluster)
    }

    /// Returns the controller's watches that cover `kind` in `namespace`. If `namespace` is `None`,
    /// this returns the watches of `kind` in every namespace.
    pub fn watches(&self, kind: &Kind, namespace: Option<&str>) -> Vec<Watch> {
        let view = self.pass.controller.sources.view();
        view.covering(kind, namespace)
    }

    /// Returns the `T` that a [`Poller`](crate::Poller) has last fetched for this primary, or
    /// `None` if the poller found nothing for it.
    ///
    /// If the poller has not fetched anything for this primary yet, this waits for the first fetch.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if the controller has no poller of `T`, and with
    /// [`ErrorKind::Poll`] if the first fetch fails.
    pub async fn polled<T: Send + Sync + 'static>(&self) -> Result<Option<Arc<T>>, Error> {
        let poller = self.poll_state::<T>()?;
        let primary = &self.pass.object;
        poller.get(primary, &self.pass.controller.queue).await
    }

    /// Tells the poller of `T` that this reconcile has changed the polled system, so that this
    /// primary's value is now `value`.
    ///
    /// Later calls of [`polled`](Self::polled) return `value`. A poll that fetches the same value
    /// triggers no reconcile, and the result of a poll that began before this call is ignored.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if the controller has no poller of `T`.
    pub fn set_polled<T: Send + Sync + 'static>(&self, value: Option<T>) -> Result<(), Error> {
        self.poll_state::<T>()?.set(&self.pass.object, value);
        Ok(())
    }

    /// Finds the controller's poller that fetches values of type `T`.
    fn poll_state<T: 'static>(&self) -> Result<&PollState, Error> {
        let pollers = &self.pass.controller.polls;
        let found = pollers
            .iter()
            .find(|poller| poller.poll.value_type == TypeId::of::<T>());
        found.ok_or_else(|| {
            Error::cannot(
                ErrorKind::Usage,
                "find a poller of",
                type_name::<T>(),
                "the controller has none",
            )
            .remedy("add one with `Controller::polls`")
        })
    }

    /// Logs the probable mistakes in a `source` that this reconcile adds, each only once for the
    /// controller. In a strict controller, a mistake fails this call and stops the controller.
    fn report_source_warnings<S: AnyObject>(&self, source: &Source<S>) -> Result<(), Error> {
        let controller = &self.pass.controller;
        for (position, warning) in source.route.warnings.iter().enumerate() {
            // The source's name and its selectors can differ for each primary, so the topic holds
            // neither. Otherwise one mistake would be logged once for every primary.
            let topic = format!("warning {position} of an added source of {}", source.kind());
            controller
                .warnings
                .report_topic(&topic, warning)
                .map_err(|error| controller.refuse(error))?;
        }
        Ok(())
    }
}
