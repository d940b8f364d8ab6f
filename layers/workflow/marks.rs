//! Marks objects as written by a workflow node, and finds them again by those marks.
//!
//! An object has the `managed-by` label, annotations with its node's name and its origin, and the
//! primary's uid in an ownerReference or in owner annotations. All of these can be copied, so the
//! `proof` module decides whether an object that has them is really the node's.

use std::collections::HashSet;

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{
    AnyObject, Error, Key, Kind, MANAGED_BY, Object, Snapshot,
    read::GetCall,
    write::{Takeover, WriteCall},
};

use super::super::own_events::{Mode, OwnEventsExt};
use super::{
    proof::{self, ORIGIN_ANNOTATION},
    spec::Namespaces,
    work::Job,
};

/// The annotation that holds the name of the node that wrote an object.
pub(super) const NODE_ANNOTATION: &str = "lapstrake.dev/node";

/// The annotation on an object of a node with `retain`. It keeps the object from being pruned even
/// after a later version of the operator has dropped that node.
pub(super) const RETAIN_ANNOTATION: &str = "lapstrake.dev/retain";

/// A desired object that has been validated and carries its node's label and annotation.
pub(super) struct MarkedObject<T> {
    /// The object's name and namespace, with the default namespace filled in.
    pub(super) key: Key,
    /// The object is boxed because it can take kilobytes, and every future on the way to the API
    /// server would otherwise hold a copy.
    pub(super) object: Box<T>,
}

impl<'a, K: Object> Job<'a, K> {
    /// Returns the kind of the node's objects.
    pub(super) fn kind(self) -> Result<&'a Kind, Error> {
        self.node
            .kind
            .as_ref()
            .ok_or_else(|| self.usage_error("an untyped object", "its kind is not known"))
    }

    /// Checks the names and namespaces of the node's desired objects, and gives each object the
    /// node's label and annotations. Any value that the user set for those is replaced.
    pub(super) fn validate_and_mark<T: AnyObject>(
        self,
        objects: Vec<T>,
    ) -> Result<Vec<MarkedObject<T>>, Error> {
        let kind = self.kind()?;
        let may_have_duplicates = objects.len() > 1;
        let mut keys = HashSet::new();
        let mut marked = Vec::with_capacity(objects.len());
        for object in objects {
            let mut object = Box::new(object);
            let meta = object.meta();
            let name = non_empty(&meta.name).unwrap_or_default();
            let key = self.validated_key(kind, non_empty(&meta.namespace), name)?;
            if may_have_duplicates && !keys.insert(key.clone()) {
                let cause = "its set has that name twice";
                return Err(self.usage_error(format!("{kind} {key}"), cause));
            }
            object
                .labels_mut()
                .insert(MANAGED_BY.into(), self.cx().field_manager().into());
            for (name, value) in self.annotations(&key) {
                match value {
                    Some(value) => object.annotations_mut().insert(name.into(), value),
                    None => object.annotations_mut().remove(name),
                };
            }
            // A desired object that was copied from another object may still have that object's
            // uid and resourceVersion, which would become preconditions of our write.
            object.meta_mut().uid = None;
            object.meta_mut().resource_version = None;
            marked.push(MarkedObject { key, object });
        }
        Ok(marked)
    }

    /// Returns the annotations that the node's object `key` must have, or with `None` must not have.
    pub(super) fn annotations(self, key: &Key) -> [(&'static str, Option<String>); 3] {
        [
            (NODE_ANNOTATION, Some(self.node.name.clone())),
            (
                ORIGIN_ANNOTATION,
                Some(proof::origin(key, self.cx().primary())),
            ),
            (RETAIN_ANNOTATION, self.node.retain.then(|| "true".into())),
        ]
    }

    /// Returns the name and namespace of a desired object. Fails if either is missing, or if the
    /// node does not watch that namespace.
    pub(super) fn validated_key(
        self,
        kind: &Kind,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Key, Error> {
        if name.is_empty() {
            let error = self.usage_error(format!("a {kind}"), "it has no name");
            return Err(error.remedy("set metadata.name"));
        }
        if !kind.is_namespaced() {
            return Ok(Key::new(None, name));
        }
        let Some(namespace) = namespace.or(self.primary_namespace()) else {
            let error = self.usage_error(format!("{kind} {name}"), "it has no namespace");
            return Err(error.remedy("set metadata.namespace"));
        };
        let key = Key::new(Some(namespace), name);
        if !self.watches_namespace(kind, namespace) {
            let cause = "the node does not reach that namespace";
            let error = self.usage_error(format!("{kind} {key}"), cause);
            return Err(error.remedy("add `.in_namespaces(..)` or `.in_all_namespaces()`"));
        }
        Ok(key)
    }

    /// Returns `true` if the node looks for its objects in `namespace`. The node could neither
    /// repair nor prune an object that it had written anywhere else.
    fn watches_namespace(self, kind: &Kind, namespace: &str) -> bool {
        match &self.node.namespaces {
            Namespaces::OfPrimary => match self.primary_namespace() {
                Some(primary_namespace) => primary_namespace == namespace,
                None => !self.cx().watches(kind, Some(namespace)).is_empty(),
            },
            Namespaces::Named(names) => names.iter().any(|name| name == namespace),
            Namespaces::All => true,
        }
    }

    fn primary_namespace(self) -> Option<&'a str> {
        self.cx().primary().key().namespace()
    }

    /// Makes `call` set the primary as its object's owner, and check the existing owner first.
    ///
    /// `judge` decides about an existing object whose controller reference does not settle the
    /// matter, and a refusal fails the call with `ErrorKind::Ownership`. The request carries a
    /// resourceVersion precondition, so the object cannot change between the check and the write.
    pub(super) fn with_owner_check<T: 'static>(
        self,
        call: WriteCall<T>,
        judge: impl Fn(&Snapshot) -> Takeover + Send + Sync + 'static,
    ) -> Result<WriteCall<T>, Error> {
        let primary = self.cx().primary().clone();
        let judge = move |live: &Snapshot| {
            if live
                .controller_uid()
                .is_some_and(|uid| Some(uid) == primary.uid())
            {
                Takeover::Undecided
            } else {
                judge(live)
            }
        };
        let mut call = call
            .of_kind(self.kind()?)
            .mode(Mode::MatchAndFilter)
            .take_over_if(judge);
        if let Some(key) = &self.node.owner_annotation {
            call = call.owned_by_annotation(key);
        }
        if self.node.adopt {
            call = call.adopt();
        }
        Ok(call)
    }

    /// Lists the cached objects of the node's kind that have our `managed-by` label and name the
    /// primary as their owner. The list includes the objects of other nodes of the same kind.
    pub(super) async fn list_cached(self) -> Result<Vec<Snapshot>, Error> {
        let mut list = self
            .cx()
            .list::<DynamicObject>()
            .related_by(self.node.source_name());
        if self.node.namespaces == Namespaces::OfPrimary
            && let Some(namespace) = self.primary_namespace()
        {
            list = list.in_namespace(namespace);
        }
        list.snapshots().await
    }

    /// Returns the name of the node that wrote `object`, according to the object's annotation.
    ///
    /// Returns `None` unless the object also has this primary's uid, in its controller
    /// ownerReference or, for a node that uses those, in its owner annotations.
    pub(super) fn writer_of(self, object: &DynamicObject) -> Option<&String> {
        let primary_uid = self.cx().primary().uid();
        let belongs_to_primary = match &self.node.owner_annotation {
            Some(key) => {
                let owner_uid = object.annotations().get(&format!("{key}-uid"));
                owner_uid.map(String::as_str) == primary_uid
            }
            None => object
                .owner_references()
                .iter()
                .any(|owner| owner.controller == Some(true) && Some(&*owner.uid) == primary_uid),
        };
        if belongs_to_primary {
            object.annotations().get(NODE_ANNOTATION)
        } else {
            None
        }
    }

    /// Returns `true` if the object `key` has every mark that this node would give it today.
    pub(super) fn is_marked(self, key: &Key, object: &DynamicObject) -> bool {
        let primary = self.cx().primary();
        let has_label =
            object.labels().get(MANAGED_BY).map(String::as_str) == Some(self.cx().field_manager());
        let has_annotations = self
            .annotations(key)
            .iter()
            .all(|(name, value)| object.annotations().get(*name) == value.as_ref());
        // The garbage collector cannot resolve a reference to an API version that has been dropped.
        let has_outdated_reference = object.owner_references().iter().any(|owner| {
            Some(&*owner.uid) == primary.uid()
                && owner.controller == Some(true)
                && owner.api_version != primary.kind().api_version()
        });
        self.writer_of(object).is_some() && has_label && has_annotations && !has_outdated_reference
    }

    /// Prepares a read of one object of the node's kind, which by default uses the cache.
    pub(super) fn get(self, key: &Key) -> Result<GetCall<DynamicObject>, Error> {
        Ok(self
            .cx()
            .get(key.name())
            .of_kind(self.kind()?)
            .in_namespace(key.namespace().unwrap_or_default())
            .cached_only())
    }

    /// Gets one object of the node's kind from the API server. Unlike a read from the cache, this
    /// also finds an object that lacks our `managed-by` label.
    pub(super) async fn fetch(self, key: &Key) -> Result<Option<Snapshot>, Error> {
        self.get(key)?.from_server().snapshot().await
    }
}

fn non_empty(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}
