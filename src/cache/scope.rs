use std::{fmt, time::Duration};

use crate::{
    api::Call,
    object::{FieldSelector, Kind, LabelSelector, Shard, Snapshot},
    util::Function,
};

/// What a watch covers. Sources with equal scopes share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) kind: Kind,
    /// `None` covers every namespace.
    pub(crate) namespace: Option<String>,
    pub(crate) labels: LabelSelector,
    pub(crate) fields: FieldSelector,
    pub(crate) shard: Option<Shard>,
    pub(crate) metadata_only: bool,
    pub(crate) transform: Option<Function<Transform>>,
    /// For an optional kind: when to look for it again, given how long it has been missing.
    pub(crate) recheck: Option<Function<Recheck>>,
}

pub(crate) type Transform = dyn Fn(&Snapshot) -> Snapshot + Send + Sync;
pub(crate) type Recheck = dyn Fn(Duration) -> Duration + Send + Sync;

impl Scope {
    pub(crate) fn all(kind: Kind) -> Self {
        let (labels, fields) = Default::default();
        Self {
            kind,
            namespace: None,
            labels,
            fields,
            shard: None,
            metadata_only: false,
            transform: None,
            recheck: None,
        }
    }

    pub(crate) fn equals_except_namespace(&self, other: &Self) -> bool {
        let Self {
            kind,
            namespace: _,
            labels,
            fields,
            shard,
            metadata_only,
            transform,
            recheck,
        } = self;
        (kind, labels, fields, shard) == (&other.kind, &other.labels, &other.fields, &other.shard)
            && (metadata_only, transform, recheck)
                == (&other.metadata_only, &other.transform, &other.recheck)
    }

    /// Whether an object can leave the watch without being deleted.
    pub(crate) fn has_selector(&self) -> bool {
        !self.labels.selects_all() || !self.fields.selects_all()
    }

    pub(super) fn selects(&self, object: &Snapshot) -> bool {
        self.namespace
            .as_deref()
            .is_none_or(|namespace| object.key().namespace() == Some(namespace))
            && self.is_in_shard(object)
            && self.labels.matches(object)
            && self.fields.matches(object)
    }

    /// Servers before 1.36, and later ones without the feature gate, send every shard.
    pub(super) fn is_in_shard(&self, object: &Snapshot) -> bool {
        self.shard.is_none_or(|shard| shard.holds(object.uid()))
    }

    /// The form in which the cache keeps an object that the server sent it.
    pub(super) fn reduce(&self, object: Snapshot) -> Snapshot {
        match &self.transform {
            Some(transform) => (transform.0)(&object),
            None if self.metadata_only => object.reduced(None),
            None => object,
        }
    }

    pub(crate) fn call(&self, operation: &'static str) -> Call<'_> {
        let mut call = Call::collection(operation, &self.kind, self.namespace.as_deref());
        let shard = self.shard.map(Shard::selector).unwrap_or_default();
        for (name, value) in [
            ("labelSelector", self.labels.to_string()),
            ("fieldSelector", self.fields.to_string()),
            ("shardSelector", shard),
        ] {
            if !value.is_empty() {
                call = call.param(name, &value);
            }
        }
        match operation {
            _ if !self.metadata_only => call,
            "list" => {
                call.accepting("application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1")
            }
            _ => call.accepting("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(cluster) = self.kind.cluster() {
            write!(f, " of cluster {}", cluster.name())?;
        }
        if let Some(namespace) = &self.namespace {
            write!(f, " in namespace {namespace}")?;
        }
        for selector in [self.labels.to_string(), self.fields.to_string()]
            .iter()
            .filter(|text| !text.is_empty())
        {
            write!(f, " with {selector}")?;
        }
        Ok(())
    }
}
