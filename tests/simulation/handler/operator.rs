//! An operator that uses each kind of write, and checks every read against the writes that have returned.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{CustomResource, api::ObjectMeta};
use lapstrake::{Snapshot, Target, Version, prelude::*};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::server::{Server, rival::TAKEN};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "test.example.com",
    version = "v1",
    kind = "Foo",
    plural = "foos",
    namespaced
)]
#[kube(status = "Value", schema = "disabled")]
pub(crate) struct FooSpec {
    /// What its named child holds. With 0 there is to be no such child.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) value: Option<u8>,
}

#[derive(Default)]
pub(crate) struct Record {
    pub(crate) runs: usize,
    /// By the primary's uid: its own labels and its named child's, as its last pass found them.
    pub(crate) labels_seen: HashMap<String, [Value; 2]>,
    /// Whether a restore has made the record of our writes untrue.
    pub(crate) is_excused: bool,
    running: HashSet<String>,
    /// By kind and name: the uid and version of the latest write that has returned.
    floors: HashMap<(String, String), (String, Version)>,
    deleted: HashSet<String>,
}

impl Record {
    /// Starts the record afresh, if there has been a restore.
    pub(crate) fn pardon(&mut self) {
        if std::mem::take(&mut self.is_excused) {
            (self.floors, self.deleted) = Default::default();
        }
    }
}

#[derive(Clone)]
pub(crate) struct Operator {
    pub(crate) server: Server,
    pub(crate) record: Arc<Mutex<Record>>,
}

impl Operator {
    fn require(&self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.server.state().violations.push(violation());
        }
    }

    /// Promise: once a write returns, no read shows anything older.
    fn check_read(&self, kind: &str, name: &str, read: Option<&Snapshot>) {
        let record = self.record.lock();
        let floor = record.floors.get(&(kind.into(), name.into()));
        let holds = match (read, floor) {
            _ if record.is_excused => true,
            (Some(read), _) if record.deleted.contains(read.uid()) => false,
            (Some(read), Some((_, version))) => read.version() >= version,
            (None, Some((uid, _))) => self
                .server
                .state()
                .get(kind, name)
                .is_none_or(|live| live["metadata"]["uid"] != *uid),
            (_, None) => true,
        };
        self.require(holds, || {
            format!("read {read:?} of {name} after writing {floor:?}")
        });
    }

    async fn check_children(&self, cx: &Context) -> Result<()> {
        let listed = cx.list::<ConfigMap>().snapshots().await?;
        let written: Vec<String> = self
            .record
            .lock()
            .floors
            .keys()
            .filter(|(kind, _)| kind == "configmaps")
            .map(|(_, name)| name.clone())
            .collect();
        for name in written {
            self.check_read(
                "configmaps",
                &name,
                listed.iter().find(|child| child.key().name() == name),
            );
        }
        let name = cx.primary().key().name();
        self.check_read(
            "configmaps",
            name,
            cx.get::<ConfigMap>(name).snapshot().await?.as_ref(),
        );
        Ok(())
    }

    /// The innermost layer.
    pub(crate) async fn observe(self, req: Request<Foo>, next: Next<Foo>) -> Result<Action> {
        let name = req.object().name_any();
        self.check_read("foos", &name, Some(req.snapshot()));
        let record = self.record.clone();
        req.context().on_write(move |_, result| {
            let Ok(written) = result else { return };
            let (target, mut record): (&Target, _) = (written.target(), record.lock());
            let Some(uid) = target.uid().map(String::from) else {
                return;
            };
            if written.snapshot().is_none() {
                record.deleted.insert(uid.clone());
            }
            record.floors.insert(
                (target.kind().plural().into(), target.key().name().into()),
                (uid, written.version().clone()),
            );
        });
        let alone = self.record.lock().running.insert(name.clone());
        self.require(alone, || format!("two passes over {name} at once"));
        let result = next.run(req).await;
        self.record.lock().running.remove(&name);
        result
    }

    pub(crate) async fn reconcile(self, object: Arc<Foo>, cx: Context) -> Result<Action> {
        let (name, uid) = (object.name_any(), object.uid().unwrap());
        let child = cx.get::<ConfigMap>(&name).await?;
        self.record.lock().runs += 1;
        self.record.lock().labels_seen.insert(
            uid.clone(),
            [
                json!(object.metadata.labels),
                json!(
                    child
                        .as_ref()
                        // No event about another's object is meant for this primary.
                        .filter(|child| !child.annotations().contains_key(TAKEN))
                        .and_then(|child| child.metadata.labels.as_ref())
                ),
            ],
        );
        // Forced writes are mostly no-ops, which is when a response carries someone else's version.
        let mode = || {
            if self.server.state().faulty && fastrand::bool() {
                Mode::Force
            } else {
                Mode::MatchAndFilter
            }
        };
        self.check_children(&cx).await?;

        let data = Some([("value".into(), object.spec.value.unwrap().to_string())].into());
        match child {
            Some(child) if object.spec.value == Some(0) => {
                drop(cx.delete(&child).mode(mode()).await?)
            }
            None if object.spec.value == Some(0) => {}
            _ => drop(
                cx.apply_owned(ConfigMap {
                    data,
                    ..Default::default()
                })
                .mode(mode())
                .await?,
            ),
        }
        self.check_children(&cx).await?;
        if !cx
            .list::<ConfigMap>()
            .owned()
            .await?
            .iter()
            .any(|child| child.metadata.generate_name.is_some())
        {
            let metadata = ObjectMeta {
                generate_name: Some("generated-".into()),
                ..Default::default()
            };
            cx.create(ConfigMap {
                metadata,
                ..Default::default()
            })
            .owned()
            .await?;
        }
        self.check_children(&cx).await?;

        let status = json!({"writer": uid, "value": object.spec.value});
        let signed = json!({"metadata": {"annotations": {"writer": uid}}});
        match fastrand::u8(..3) {
            0 => cx
                .patch(&object, move |object| object.status = Some(status.clone()))
                .status(),
            1 => cx.merge_patch(&object, json!({"status": status})).status(),
            _ => cx.apply_status(&object, status),
        }
        .mode(mode())
        .await?;
        if fastrand::bool() {
            cx.merge_patch(&object, signed).mode(mode()).await?;
        } else {
            // With neither uid nor version, and a spec that says nothing.
            let mut bare = Foo::new(&name, FooSpec { value: None });
            bare.annotations_mut().insert("writer".into(), uid);
            cx.apply(bare).mode(mode()).await?;
        }
        Ok(Action::Done)
    }
}
