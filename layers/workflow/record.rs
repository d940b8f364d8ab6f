//! Reads, writes and deletes records: the ConfigMaps that each identify one external resource.

use std::collections::BTreeMap;

use kube::ResourceExt;
use lapstrake::{Context, Error, ErrorKind, Key, Object};

use super::{
    state::{self, FINALIZER, STATE_NODE_ANNOTATION},
    stored::{Provenance, Stored},
};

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
    stored: Stored<'a>,
}

impl<'a> Record<'a> {
    /// Reads a record in order to create or update its resource. Fails if the record is a copy or a
    /// restore that no person has confirmed.
    pub(super) async fn read_to_use(
        cx: &'a Context,
        key: Key,
        primary: &impl Object,
    ) -> Result<Self, Error> {
        let record = Self::read(cx, key).await?;
        record.stored.check_usable(primary).await?;
        Ok(record)
    }

    /// Reads a record in order to delete its resource. Returns `None` if the record was written for
    /// another uid than the primary's, in which case the resource is not ours to delete.
    pub(super) async fn read_to_delete(cx: &'a Context, key: Key) -> Result<Option<Self>, Error> {
        let record = Self::read(cx, key).await?;
        match record.stored.provenance() {
            Some(Provenance::Ours) | None => Ok(Some(record)),
            Some(Provenance::Predecessor | Provenance::Foreign) => Ok(None),
        }
    }

    async fn read(cx: &'a Context, key: Key) -> Result<Self, Error> {
        let mut stored = Stored::read(cx, key.clone()).await?;
        stored.release_if_abandoned().await?;
        Ok(Self { cx, key, stored })
    }

    /// Returns `true` if the ConfigMap existed when it was read, even if its data is damaged.
    pub(super) fn exists(&self) -> bool {
        self.stored.object().is_some()
    }

    /// Returns `true` if the record was another primary's when it was read.
    pub(super) fn is_inherited(&self) -> bool {
        let provenance = self.stored.provenance();
        provenance.is_some_and(|provenance| provenance != Provenance::Ours)
    }

    /// Returns the stored identity, or `None` if the record is missing or damaged. A record is
    /// damaged if it has no idempotency key, or if its phase does not agree with its id.
    pub(super) fn identity(&self) -> Option<Identity> {
        let data = self.stored.object()?.data.as_ref()?;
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
        self.stored.write(record).await
    }

    /// Removes the record's finalizer and deletes the record, if it exists.
    ///
    /// The caller must first check that the external resource is gone.
    pub(super) async fn delete(self) -> Result<(), Error> {
        self.stored.delete().await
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
