//! Follows one object by a watch on its name.

use std::{sync::Arc, time::Instant};

use tokio::sync::Notify;

use super::{credential::Ca, pacing::Pacing, rotation::Seen};
use crate::{
    cache::{Change, Registry, Running, Scope, Subscriber, Watch},
    error::{Error, ErrorKind},
    object::{FieldSelector, Key, Kind, Snapshot, Version},
};

/// One object, what was last read from it, and the record of this replica's writes to it.
pub(super) struct Watched<T> {
    running: Arc<Running>,
    key: Key,
    snapshot: Option<Snapshot>,
    /// This is `None` until the first list has arrived.
    contents: Option<Result<Arc<T>, Arc<Error>>>,
    pub(super) pacing: Pacing,
    /// The newest CA that this replica has written to the object.
    pub(super) written: Option<Ca>,
}

impl<T> Watched<T> {
    /// Starts the watch, which notifies `changes` whenever there may be something new to read.
    pub(super) fn start(registry: &Registry, kind: Kind, key: Key, changes: &Arc<Notify>) -> Self {
        let running = registry.acquire(&Scope {
            namespace: key.namespace().map(Into::into),
            fields: FieldSelector::of_name(key.name()),
            ..Scope::all(kind)
        });
        running.watch.join(Arc::new(Notifier(changes.clone())));
        Self {
            running,
            key,
            snapshot: None,
            contents: None,
            pacing: Pacing::default(),
            written: None,
        }
    }

    /// Reads the object with `read`, if it has changed.
    pub(super) fn refresh(&mut self, read: impl FnOnce(Option<&Snapshot>) -> Result<T, Error>) {
        let watch = &self.running.watch;
        if !watch.status().synced {
            return;
        }
        let snapshot = watch.get(&self.key);
        let is_same = match (&snapshot, &self.snapshot) {
            (Some(new), Some(old)) => new.is_same_as(old),
            (new, old) => new.is_none() && old.is_none(),
        };
        if is_same && self.contents.is_some() {
            return;
        }
        self.contents = Some(read(snapshot.as_ref()).map(Arc::new).map_err(Arc::new));
        self.snapshot = snapshot;
        self.pacing.changed();
    }

    pub(super) fn scope(&self) -> &Scope {
        self.running.watch.scope()
    }

    /// Returns the resourceVersion that was last read, or `None` if the object was absent.
    pub(super) fn version(&self) -> Option<&Version> {
        self.snapshot.as_ref().map(Snapshot::version)
    }

    pub(super) fn contents(&self) -> Option<&Arc<T>> {
        self.contents.as_ref()?.as_ref().ok()
    }

    pub(super) fn seen<'a, U>(&'a self, part: impl FnOnce(&'a T) -> U) -> Seen<U> {
        match &self.contents {
            None => Seen::Unknown,
            Some(Err(_)) => Seen::Unusable,
            Some(Ok(contents)) => Seen::Found(part(contents)),
        }
    }

    /// Records the end of a write, which has the newest CA in it unless it was not made.
    pub(super) fn end_write(&mut self, result: Result<Option<Ca>, Error>) {
        let result = match result {
            Ok(Some(ca)) => {
                self.written = Some(ca);
                Ok(true)
            }
            Ok(None) => Ok(false),
            Err(error) => match error.kind() {
                // Another replica was first, and the watch will show what it wrote.
                ErrorKind::Conflict | ErrorKind::AlreadyExists => Ok(false),
                ErrorKind::Gone if self.snapshot.is_some() => Ok(false),
                _ => Err(error),
            },
        };
        self.pacing.end(Instant::now(), result);
    }

    /// Returns why the object cannot be watched, used or written.
    pub(super) fn failure(&self) -> Option<Arc<Error>> {
        let unusable = self.contents.clone().and_then(Result::err);
        let unwatched = self.running.watch.status().failure;
        unwatched.or(unusable).or(self.pacing.failure.clone())
    }
}

struct Notifier(Arc<Notify>);

impl Subscriber for Notifier {
    fn listed(&self, _: &[Snapshot]) {
        self.0.notify_one();
    }

    fn changed(&self, _: &Change, _: Option<&Snapshot>) {
        self.0.notify_one();
    }

    fn changes_unknown(&self) {
        self.0.notify_one();
    }

    fn recovered(&self) {
        self.0.notify_one();
    }

    fn status_changed(&self, _: &Watch) {
        self.0.notify_one();
    }
}
