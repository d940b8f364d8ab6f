use std::{
    any::{TypeId, type_name},
    collections::HashMap,
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    cache::Watch,
    error::{Error, ErrorKind},
    object::{AnyObject, Kind},
    pass::Context,
    source::{PollState, Source, SourceHandle},
};

/// The sources that one primary has added, by name.
#[derive(Default)]
struct SourceHandles(Mutex<HashMap<String, Arc<SourceHandle>>>);

impl Context {
    /// Starts watching `source` while the controller runs. Reads of its kind wait until its cache is whole.
    ///
    /// Sources are told apart by `name`, so this can be called in every pass: if one of that name is running, it is
    /// shared. It stops when every primary that added it has removed it or is gone.
    pub fn add_source<S: AnyObject>(&self, name: &str, source: Source<S>) -> Result<(), Error> {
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
        let claim = self
            .pass
            .controller
            .sources
            .claim(name, source.route, self.field_manager())?;
        self.object_state::<SourceHandles>()
            .0
            .lock()
            .insert(name.into(), claim);
        Ok(())
    }

    /// Says that this primary no longer needs the source that it added as `name`.
    pub fn remove_source(&self, name: &str) {
        self.object_state::<SourceHandles>().0.lock().remove(name);
    }

    /// Whether the server serves a kind that is watched as [optional](Source::optional).
    pub async fn is_installed(&self, kind: &Kind) -> Result<bool, Error> {
        let watch = self
            .watches(kind, self.primary().key().namespace())
            .pop()
            .or_else(|| self.watches(kind, None).pop());
        let watch = watch.ok_or_else(|| {
            Error::cannot(
                ErrorKind::Usage,
                "tell whether the server has",
                kind,
                "no watch covers it",
            )
            .remedy("watch it with an optional `Source`")
        })?;
        watch.until_up_to_date().await?;
        Ok(!watch.status().absent)
    }

    /// The controller's watches that cover `kind` in `namespace`, or anywhere if that is `None`.
    pub fn watches(&self, kind: &Kind, namespace: Option<&str>) -> Vec<Watch> {
        self.pass
            .controller
            .sources
            .view()
            .covering(kind, namespace)
    }

    /// The `T` that a [`Poller`](crate::Poller) last found for this primary. It waits for the first answer, and fails if that does.
    pub async fn polled<T: Send + Sync + 'static>(&self) -> Result<Option<Arc<T>>, Error> {
        let (state, primary) = (self.poll_state::<T>()?, &self.pass.object);
        state.get(primary, &self.pass.controller.queue).await
    }

    /// Says that this pass has made the polled thing `value`. Later reads show it, a poll that agrees triggers
    /// nothing, and one that began earlier is ignored.
    pub fn set_polled<T: Send + Sync + 'static>(&self, value: Option<T>) -> Result<(), Error> {
        let (state, primary) = (self.poll_state::<T>()?, &self.pass.object);
        state.set(primary, value);
        Ok(())
    }

    fn poll_state<T: 'static>(&self) -> Result<&PollState, Error> {
        self.pass
            .controller
            .polls
            .iter()
            .find(|state| state.poll.value_type == TypeId::of::<T>())
            .ok_or_else(|| {
                Error::cannot(
                    ErrorKind::Usage,
                    "find a poller of",
                    type_name::<T>(),
                    "the controller has none",
                )
                .remedy("add one with `Controller::polls`")
            })
    }
}
