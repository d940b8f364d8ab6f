//! Completes the objects of a watch with bodies on demand, and keeps the bodies that a primary uses.

use std::{mem, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Read, Reader};
use crate::{
    cache::{Answer, Body, BodyCell, Query, Watch},
    error::Result,
    object::{Key, LabelSelector, Snapshot},
    pass::Pass,
};

/// Says which of the objects in an answer the reader needs whole.
#[derive(Clone, Copy)]
pub(in crate::pass) struct Demand<'a> {
    /// The reconcile whose primary keeps the bodies, or `None` for a `CacheReader`.
    pub(in crate::pass) pass: Option<&'a Pass>,
    /// The reader drops the objects that lack these labels.
    pub(in crate::pass) labels: &'a LabelSelector,
}

/// The bodies that one reconcile has used. They pass to its primary's state when it ends.
#[derive(Default)]
struct Used(Mutex<HashMap<(Watch, Key), Arc<BodyCell>>>);

/// Sends `read` through `service`, and replaces the metadata in the answer with whole objects.
///
/// A fetched object may be newer than the cache. It is left out if it no longer belongs in the answer.
pub(super) async fn read_whole(service: &Reader, read: Read, demand: Demand<'_>) -> Result<Answer> {
    let mut answer = service.send(read.clone()).await?;
    let Some(watch) = read.watch() else {
        return Ok(answer);
    };
    for head in mem::take(&mut answer.objects) {
        if !demand.labels.matches(&head) {
            answer.objects.push(head);
            continue;
        }
        let cell = watch.body_cell(head.key());
        if let Some(pass) = demand.pass {
            let used = pass.extensions.get_or_default::<Used>();
            let name = (watch.clone(), head.key().clone());
            used.0.lock().insert(name, cell.clone());
        }
        if let Some(object) = body_of(service, watch, &head, &cell).await?
            && (object.version() == head.version()
                || (watch.as_cached(&object).is_some() && read.selects(&object)))
        {
            answer.objects.push(object);
        }
    }
    Ok(answer)
}

/// Returns the body in `cell` if it is that of `head`, and otherwise fetches the current one.
async fn body_of(
    service: &Reader,
    watch: &Watch,
    head: &Snapshot,
    cell: &BodyCell,
) -> Result<Option<Snapshot>> {
    let mut held = cell.lock().await;
    let lists = watch.lists();
    if let Some(body) = &*held
        && body.lists == lists
        && body.object.version() == head.version()
        && body.object.uid() == head.uid()
    {
        return Ok(Some(body.object.clone()));
    }
    let read = Read {
        kind: head.target().kind().clone(),
        namespace: head.key().namespace().map(Into::into),
        query: Query::Name(head.key().name().into()),
        watch: None,
        labels: LabelSelector::default(),
        follows_miss: true,
    };
    let object = service.send(read).await?.objects.pop();
    *held = object.clone().map(|object| Body { object, lists });
    Ok(object)
}

/// Makes the primary of `pass`, which is ending, keep exactly the bodies that the reconcile has used.
/// If it used none and `did_its_work` is `false`, as for an echo, the primary keeps those that it had.
pub(crate) fn keep_used_bodies(pass: &Pass, did_its_work: bool) {
    match pass.extensions.get::<Used>() {
        Some(used) => {
            let cells = mem::take(&mut *used.0.lock());
            pass.object_state.insert(Used(Mutex::new(cells)));
        }
        None if did_its_work => pass.object_state.remove::<Used>(),
        None => {}
    }
}
