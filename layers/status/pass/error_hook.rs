//! Calls the user's error hook after a failure, and removes its conditions after a success.

use std::{
    collections::BTreeSet,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};

use kube::ResourceExt;
use lapstrake::{BoxError, Error, Object, error_chain};

use super::{
    super::{
        READY,
        error_conditions::{self, STALLED},
        kstatus::is_kstatus,
        trail::Trail,
    },
    StatusPass,
};

impl<K: Object> StatusPass<'_, K> {
    /// Calls the error hook, and records which conditions it sets.
    pub(super) async fn run_error_hook(&self, failure: &BoxError) {
        let Some(hook) = &self.layer.on_error else {
            return;
        };
        let earlier = mem::take(&mut self.stage.staged.lock().conditions);
        let caught = catch_unwind(AssertUnwindSafe(|| hook(&self.object, failure, &self.cx)));
        if let Err(error) = caught.unwrap_or_else(|payload| Err(Error::from_panic(&*payload))) {
            tracing::warn!(error = error_chain(&error), "the error hook failed");
        }

        let recorded = error_conditions::load(&self.cx, self.object.annotations());
        let mut types = recorded.clone();
        types.retain(|name| {
            !earlier
                .iter()
                .any(|(other, set)| other == name && set.is_some())
        });
        {
            let mut staged = self.stage.staged.lock();
            for (name, condition) in mem::replace(&mut staged.conditions, earlier) {
                // The next success sets the conditions that the layer maintains anyway.
                let is_reset = (name == READY && self.layer.ready_condition)
                    || (is_kstatus(&name) && self.layer.kstatus_conditions);
                if condition.is_some() && !is_reset {
                    types.insert(name.clone());
                }
                staged.hook_conditions.push(name.clone());
                staged.set_condition(name, condition);
            }
        }
        // The types are stored before the conditions, so that a crash in between loses nothing.
        if types != recorded {
            error_conditions::store(&self.cx, &types).await;
        }
    }

    /// Stages the removal of the error hook's conditions that this reconcile has not set. Returns
    /// the types to record once the status is written, if they differ from the recorded ones.
    pub(super) fn stage_removal_of_error_conditions(
        &self,
    ) -> Result<Option<BTreeSet<String>>, Error> {
        if self.layer.on_error.is_none() {
            return Ok(None);
        }
        let recorded = error_conditions::load(&self.cx, self.object.annotations());
        let stored = self.stored_conditions()?;
        let last_failed = Trail::of(&self.cx).lock().last_failed;
        let mut staged = self.stage.staged.lock();
        let mut remaining = BTreeSet::new();
        for name in &recorded {
            // `Stalled` is in the list by default, so the hook may never have set it.
            let is_foreign = name == STALLED
                && !last_failed
                && stored.contains(name)
                && stored.seems_foreign(name);
            if is_foreign || staged.status_of(name).is_some() {
                continue;
            }
            if stored.contains(name) {
                staged.set_condition(name.clone(), None);
            }
            if name == STALLED {
                remaining.insert(name.clone());
            }
        }
        Ok((remaining != recorded).then_some(remaining))
    }
}
