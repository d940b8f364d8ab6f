//! Describes which objects a watch covers, and in what form it caches them.

use std::{fmt, time::Duration};

use super::{Division, bodies::without_body};
use crate::{
    api::Call,
    object::{FieldSelector, Kind, LabelSelector, Shard, SlotSet, Snapshot},
    util::Function,
};

/// The `Accept` header that asks for a list with only the metadata of each object. An aggregated API
/// server may be unable to send that, so whole objects are accepted too.
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// The same as [`METADATA_LIST`], for watch events.
const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// The objects that a watch covers. Sources whose scopes are equal share one watch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) kind: Kind,
    /// The namespace to watch, or `None` for every namespace.
    pub(crate) namespace: Option<String>,
    pub(crate) labels: LabelSelector,
    pub(crate) fields: FieldSelector,
    /// The share of the objects that this replica handles, or `None` for all of them.
    pub(crate) shard: Option<Shard>,
    /// This is set if the watch keeps only the objects in the slots that this replica serves.
    pub(crate) division: Option<Division>,
    /// Whether the server is asked for only the metadata of each object.
    pub(crate) metadata_only: bool,
    /// Whether reads fetch the rest of each object that they find. This implies `metadata_only`.
    pub(crate) bodies_on_demand: bool,
    pub(crate) transform: Option<Function<Transform>>,
    /// This is set if the kind is optional, meaning that it may be missing from the cluster.
    pub(crate) recheck: Option<Function<Recheck>>,
}

/// A function that trims an object before the object is cached.
pub(crate) type Transform = dyn Fn(&Snapshot) -> Snapshot + Send + Sync;

/// A function that takes how long an optional kind has been missing, and returns how long to wait
/// before looking for the kind again.
pub(crate) type Recheck = dyn Fn(Duration) -> Duration + Send + Sync;

impl Scope {
    /// Returns the scope that covers every object of `kind`, unmodified.
    pub(crate) fn all(kind: Kind) -> Self {
        Self {
            kind,
            namespace: None,
            labels: LabelSelector::default(),
            fields: FieldSelector::default(),
            shard: None,
            division: None,
            metadata_only: false,
            bodies_on_demand: false,
            transform: None,
            recheck: None,
        }
    }

    pub(crate) fn equals_except_namespace(&self, other: &Self) -> bool {
        // Destructuring makes the compiler point here when a field is added.
        let Self {
            kind,
            namespace: _,
            labels,
            fields,
            shard,
            division,
            metadata_only,
            bodies_on_demand,
            transform,
            recheck,
        } = self;
        *kind == other.kind
            && *labels == other.labels
            && *fields == other.fields
            && *shard == other.shard
            && *division == other.division
            && *metadata_only == other.metadata_only
            && *bodies_on_demand == other.bodies_on_demand
            && *transform == other.transform
            && *recheck == other.recheck
    }

    /// Returns `true` if a read from the watch can give more of an object than its metadata.
    pub(crate) fn offers_bodies(&self) -> bool {
        !self.metadata_only || self.bodies_on_demand
    }

    /// Returns `true` if the scope has a label or field selector. An object can then leave the
    /// watch without being deleted.
    pub(crate) fn has_selector(&self) -> bool {
        !self.labels.selects_all() || !self.fields.selects_all()
    }

    /// Returns `true` if `object` is within the scope's namespace, shard and selectors.
    pub(super) fn selects(&self, object: &Snapshot) -> bool {
        let namespace = self.namespace.as_deref();
        let is_in_namespace = namespace.is_none() || object.key().namespace() == namespace;
        is_in_namespace
            && self.is_in_shard(object)
            && self.labels.matches(object)
            && self.fields.matches(object)
    }

    /// Returns `true` if `object` belongs to the scope's shard, or the scope is not sharded.
    ///
    /// The client must check this itself. API servers before 1.36, and later ones without the
    /// feature gate, ignore `shardSelector` and send the objects of every shard.
    pub(super) fn is_in_shard(&self, object: &Snapshot) -> bool {
        self.shard.is_none_or(|shard| shard.holds(object.uid()))
    }

    /// Returns `true` if `object` belongs to `slots`, or the scope has no division.
    pub(super) fn is_in_slots(&self, object: &Snapshot, slots: SlotSet) -> bool {
        let division = self.division.as_ref();
        division.is_none_or(|division| division.includes(object, slots))
    }

    /// Converts an object from the server to the form in which the cache keeps it.
    pub(crate) fn reduce(&self, object: Snapshot) -> Snapshot {
        match &self.transform {
            Some(transform) => (transform.0)(&object),
            None if self.bodies_on_demand => without_body(&object),
            // Trimming is the server's job, so this only marks the object as incomplete.
            None if self.metadata_only => object.reduced(None),
            None => object,
        }
    }

    /// Builds a request for the objects in this scope. `operation` is `"list"` or `"watch"`.
    pub(crate) fn call(&self, operation: &'static str) -> Call<'_> {
        self.call_in_slots(operation, SlotSet::ALL)
    }

    /// Builds a request as [`Scope::call`] does, but for no dependents outside `slots`.
    pub(super) fn call_in_slots(&self, operation: &'static str, slots: SlotSet) -> Call<'_> {
        let mut labels = self.labels.to_string();
        if let Some(division) = &self.division
            && let Some(term) = division.selector(slots)
        {
            let separator = if labels.is_empty() { "" } else { "," };
            labels = format!("{labels}{separator}{term}");
        }
        let mut call = Call::collection(operation, &self.kind, self.namespace.as_deref());
        let shard = self.shard.map(Shard::selector).unwrap_or_default();
        for (name, value) in [
            ("labelSelector", labels),
            ("fieldSelector", self.fields.to_string()),
            ("shardSelector", shard),
        ] {
            if !value.is_empty() {
                call = call.param(name, &value);
            }
        }
        if !self.metadata_only {
            call
        } else if operation == "list" {
            call.accepting(METADATA_LIST)
        } else {
            call.accepting(METADATA)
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
        for selector in [self.labels.to_string(), self.fields.to_string()] {
            if !selector.is_empty() {
                write!(f, " with {selector}")?;
            }
        }
        Ok(())
    }
}
