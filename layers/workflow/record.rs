//! Reads, writes and deletes records: the ConfigMaps that each identify one external resource.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use lapstrake::{Context, Error, ErrorKind, Key};

use super::super::own_events::{Mode, OwnEventsExt};
use super::state::{self, FINALIZER, PRIMARY_UID_ANNOTATION, STATE_NODE_ANNOTATION};

/// The values by which `External::fetch` looks for an external resource.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Identity {
    /// The idempotency key, which we choose before the resource is created.
    pub(super) key: String,
    /// The id that the external service gave the resource, or `None` if we do not know it yet.
    pub(super) id: Option<String>,
}

/// The ConfigMap that stores the [`Identity`] of one external resource, as it was when it was read.
pub(super) struct Record<'a> {
    cx: &'a Context,
    /// The ConfigMap's name and namespace.
    pub(super) key: Key,
    /// The ConfigMap, or `None` if there is none. [`Record::write`] does not update this field.
    stored: Option<Arc<ConfigMap>>,
}

impl<'a> Record<'a> {
    /// Reads a record. If the cache does not have the record, the API server is asked, because
    /// wrongly treating a record as missing could create a second resource.
    ///
    /// If the record is terminating and does not have this primary's uid, it was left by an earlier
    /// primary with the same name that went without its cleanup. Nothing else would ever remove the
    /// record's finalizer, so this function logs the resource's id, removes the finalizer and
    /// treats the record as missing.
    pub(super) async fn read(cx: &'a Context, key: Key) -> Result<Self, Error> {
        let namespace = state::namespace(cx);
        let get = || cx.get::<ConfigMap>(key.name()).in_namespace(namespace);
        let mut stored = get().await?;
        if stored.is_none() {
            stored = get().from_server().await?;
        }
        if let Some(abandoned) = stored.take_if(|stored| is_abandoned(cx, stored)) {
            tracing::warn!(
                record = %key,
                id = state::resource_id(&abandoned),
                "an earlier primary of this name went without its cleanup, \
                 and its external resource may remain"
            );
            state::remove_finalizer(cx, &abandoned).await?;
        }
        Ok(Self { cx, key, stored })
    }

    /// Returns `true` if the ConfigMap existed when it was read, even if its data is damaged.
    pub(super) fn exists(&self) -> bool {
        self.stored.is_some()
    }

    /// Returns `true` if the record was written for an earlier primary with the same name, and this
    /// primary has not taken it over.
    pub(super) fn belongs_to_earlier_primary(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| {
            stored.annotations().contains_key(PRIMARY_UID_ANNOTATION)
                && !state::has_primary_uid(self.cx, stored)
        })
    }

    /// Returns the stored identity, or `None` if the record is missing or damaged. A record is
    /// damaged if it has no idempotency key, or if its phase does not agree with its id.
    pub(super) fn identity(&self) -> Option<Identity> {
        let data = self.stored.as_ref()?.data.as_ref()?;
        let field = |name: &str| data.get(name).filter(|text| !text.is_empty());
        let identity = Identity {
            key: field("key")?.clone(),
            id: field("id").cloned(),
        };
        (field("phase")? == identity.phase()).then_some(identity)
    }

    /// Returns the identity for a resource that has not been created yet.
    ///
    /// The idempotency key consists of the primary's uid and the hash in the record's name. It is
    /// therefore the same after a restart, or after the record has been lost.
    pub(super) fn initial_identity(&self) -> Identity {
        let primary_uid = self.cx.primary().uid().unwrap_or_default();
        let hash = self.key.name().rsplit('-').next().unwrap_or_default();
        Identity {
            key: format!("{primary_uid}-{hash}"),
            id: None,
        }
    }

    /// Stores `identity` in the record, as that of the given `member` of the given `node`.
    ///
    /// The write adopts and overwrites a ConfigMap of the record's name that has no controller,
    /// which is how a primary takes over a record that an earlier primary orphaned. It checks the
    /// owner first, and fails if the ConfigMap has an unrelated controller.
    pub(super) async fn write(
        &self,
        node: &str,
        member: &str,
        identity: &Identity,
    ) -> Result<(), Error> {
        let mut record = state::empty_object(self.cx, &self.key);
        record
            .annotations_mut()
            .insert(STATE_NODE_ANNOTATION.into(), node.into());
        record.finalizers_mut().push(FINALIZER.into());
        record.data = Some(BTreeMap::from([
            ("key".into(), identity.key.clone()),
            ("id".into(), identity.id.clone().unwrap_or_default()),
            ("phase".into(), identity.phase().into()),
            ("member".into(), member.into()),
        ]));
        self.cx
            .apply(record)
            .adopt()
            .mode(Mode::MatchAndFilter)
            .await?;
        Ok(())
    }

    /// Removes the record's finalizer and deletes the record, if it exists.
    ///
    /// The caller must first check that the external resource is gone, and that the record does not
    /// belong to an earlier primary. Both requests apply only to the uid that was read.
    pub(super) async fn delete(self) -> Result<(), Error> {
        let Some(stored) = &self.stored else {
            return Ok(());
        };
        state::remove_finalizer(self.cx, stored).await?;
        self.cx.delete(stored).mode(Mode::MatchAndFilter).await?;
        Ok(())
    }

    /// Builds the error for a damaged record whose resource could not be found in any other way.
    pub(super) fn damaged_error(&self) -> Error {
        Error::cannot(
            ErrorKind::Decode,
            "use the state in ConfigMap",
            &self.key,
            "it is damaged, and the resource that it stood for was not found by its key",
        )
        .remedy("restore it or, if there is no such resource, remove its finalizer and delete it")
    }
}

impl Identity {
    /// Returns the value of the `phase` field in this identity's record. The field tells a record
    /// that has no id yet from a record that has lost its id.
    fn phase(&self) -> &'static str {
        match self.id {
            Some(_) => "created",
            None => "creating",
        }
    }
}

/// Returns `true` if a record is terminating and was not written for the current primary.
fn is_abandoned(cx: &Context, record: &ConfigMap) -> bool {
    record.metadata.deletion_timestamp.is_some() && !state::has_primary_uid(cx, record)
}
