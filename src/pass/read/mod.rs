//! The read service, and the calls on [`Context`](crate::Context) that use it.
//!
//! A call becomes one [`Read`] for each watch that covers it, or one for the server. A layer sees them through
//! [`Request::wrap_reads`](crate::Request::wrap_reads).

mod call;

use std::sync::Arc;

use smol_str::SmolStr;

pub use crate::cache::Answer;
use crate::{
    cache::{Query, Scope, Watch},
    error::Error,
    object::{Key, Kind, Snapshot, Version},
    pass::{Pass, Port},
};
pub(super) use call::newest;
pub use call::{GetCall, ListCall};

/// The read service of a pass.
pub type Reader = Port<Read, Answer>;

/// A question for one watch's cache, or for the server.
#[derive(Clone, Debug)]
pub struct Read {
    pub(super) kind: Kind,
    pub(super) namespace: Option<SmolStr>,
    pub(super) query: Query,
    pub(super) watch: Option<Watch>,
}

impl Read {
    /// The kind that is asked for.
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// The watch whose cache answers, or `None` if the server does.
    pub fn watch(&self) -> Option<&Watch> {
        self.watch.as_ref()
    }

    /// The one key that is asked for, if this is a get.
    pub fn key(&self) -> Option<Key> {
        match &self.query {
            Query::Name(name) => Some(Key::new(self.namespace.as_deref(), name)),
            Query::All | Query::Index(..) => None,
        }
    }

    /// Whether `object`, which is of the right kind, belongs in the answer.
    pub fn selects(&self, object: &Snapshot) -> bool {
        (self.namespace.is_none() || self.namespace.as_deref() == object.key().namespace())
            && match &self.query {
                Query::Name(name) => object.key().name() == name,
                Query::All => true,
                Query::Index(index, value) => index.files_under(object, value),
            }
    }
}

/// The base of the read service.
pub(crate) async fn perform(pass: Arc<Pass>, read: Read) -> Result<Answer, Error> {
    let Some(watch) = &read.watch else {
        return Box::pin(ask_server(&pass, &read)).await;
    };
    watch.until_up_to_date().await?;
    Ok(watch.find(read.namespace.as_deref(), &read.query))
}

async fn ask_server(pass: &Pass, read: &Read) -> Result<Answer, Error> {
    let namespace = read.namespace.as_deref();
    let (cluster, mut objects) = (&pass.controller.cluster, Vec::new());
    let watches = pass
        .controller
        .sources
        .view()
        .covering(&read.kind, namespace);
    let wake_on_relist = pass.wake_on_relist(watches.clone());
    let position = match read.key() {
        Some(key) => {
            let seen: Vec<_> = watches
                .iter()
                .filter_map(|watch| Some((watch, watch.last_seen(&key)?)))
                .collect();
            objects.extend(cluster.get(&read.kind, &key).await?);
            for (watch, object) in seen.iter().filter(|_| objects.is_empty()) {
                watch.await_deletion(object.target());
            }
            Version::default()
        }
        None => {
            let scope = Scope {
                namespace: namespace.map(Into::into),
                ..Scope::all(read.kind.clone())
            };
            cluster
                .list(
                    &scope.kind,
                    || scope.call("list"),
                    true,
                    |object| objects.extend(Some(object).filter(|object| read.selects(object))),
                )
                .await?
        }
    };
    objects.iter().for_each(wake_on_relist);
    Ok(Answer { objects, position })
}
