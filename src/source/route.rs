use std::{fmt, sync::Arc};

use super::{Namespaces, filter::Passes};
use crate::{
    cache::{Change, Index, Scope, Watch},
    error::{Error, ErrorKind},
    object::{FieldSelector, Key, Kind, LabelSelector, Snapshot},
    source::MANAGED_BY,
};

pub(crate) type Mapper = dyn Fn(&Snapshot) -> Vec<Key> + Send + Sync;

/// A source with its type erased: what to watch, and how a change reaches primaries.
#[derive(Clone)]
pub(crate) struct Route {
    /// Only a source that a layer or a pass adds has one.
    pub(crate) name: Option<String>,
    /// With no namespace yet.
    pub(crate) scope: Scope,
    pub(crate) link: Link,
    /// `None` follows the controller's. Otherwise the inner `None` is every namespace.
    pub(crate) namespaces: Option<Vec<Option<String>>>,
    /// Whether the selector is still to be narrowed to what the controller manages.
    pub(super) managed: bool,
    pub(crate) indexes: Vec<(String, Index)>,
    pub(super) filter: Option<Arc<Passes>>,
    /// The first bad setting, which `build` reports.
    pub(super) fault: Option<String>,
    /// One message for each setting that a later builder call replaced. `Controller::build` logs
    /// them.
    #[allow(dead_code)]
    pub(crate) warnings: Vec<String>,
}

#[derive(Clone)]
pub(crate) enum Link {
    Primary,
    Owner,
    /// From a secondary to its primaries. The index files secondaries by those keys.
    Mapped(Arc<Mapper>, Option<Index>),
    /// From a primary to its secondaries. The index files primaries by those keys.
    Referred(Arc<Mapper>, Index),
    /// The watch that a namespace selector needs.
    Namespaces,
}

impl Route {
    pub(super) fn new(scope: Scope, link: Link) -> Self {
        Self {
            name: None,
            scope,
            link,
            namespaces: None,
            managed: false,
            indexes: Vec::new(),
            filter: None,
            fault: None,
            warnings: Vec::new(),
        }
    }

    /// Replaces the field selector, and records a warning if the new selector lacks a term of the
    /// old one. The warning names the builder `method` that was called, and ends with `remedy`.
    pub(super) fn set_fields(&mut self, selector: &str, method: &str, remedy: &str) {
        let fields: FieldSelector = match selector.parse() {
            Ok(fields) => fields,
            Err(error) => {
                self.fault.get_or_insert(error.to_string());
                return;
            }
        };
        let old = self.scope.fields.to_string();
        let new = fields.to_string();
        let is_kept = |term: &str| new.split(',').any(|other| other == term);
        if !old.split_terminator(',').all(is_kept) {
            self.warnings.push(format!(
                "in the source of {}, `{method}` replaced the field selector {old:?} with \
                 {new:?}; {remedy}",
                self.scope.kind
            ));
        }
        self.scope.fields = fields;
    }

    /// Replaces the filter, and records a warning if there was one already.
    pub(super) fn set_filter(&mut self, filter: Arc<Passes>) {
        if self.filter.is_some() {
            self.warnings.push(format!(
                "in the source of {}, a second `Source::filter` replaced the first filter; \
                 combine them with `Filter::and` or `Filter::or`",
                self.scope.kind
            ));
        }
        self.filter = Some(filter);
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Whether `watch` is one of those that this route could have started.
    pub(crate) fn uses(&self, watch: &Watch) -> bool {
        let scope = watch.scope();
        scope.equals_except_namespace(&self.scope)
            && (!scope.kind.is_namespaced()
                || self
                    .namespaces
                    .as_ref()
                    .is_none_or(|own| own.contains(&scope.namespace)))
    }

    /// Fits the route to the controller that it is to serve.
    pub(crate) fn bind(mut self, primary: &Kind, manager: &str) -> Result<Self, Error> {
        let refuse = |cause| Error::cannot(ErrorKind::Config, "watch", &self.scope.kind, cause);
        if let Some(fault) = self.fault.take() {
            return Err(Error::new(ErrorKind::Config, fault));
        }
        if matches!(self.link, Link::Primary)
            && (self.scope.kind.cluster().is_some() || self.namespaces.is_some())
        {
            return Err(
                refuse("primaries have no cluster or namespaces but the controller's")
                    .remedy("set those on the controller"),
            );
        }
        if matches!(self.link, Link::Owner) && self.scope.kind.cluster().is_some() {
            return Err(refuse("owner references do not reach another cluster")
                .remedy("map by annotation, label or closure"));
        }
        if let Some(names) = &self.namespaces {
            names
                .iter()
                .flatten()
                .try_for_each(|name| Namespaces::from([name]).check())?;
        }
        if self.managed {
            let managed = LabelSelector::equal(MANAGED_BY, manager).ok_or_else(|| {
                refuse("it is selected by the field manager's name, which no label can hold")
                    .remedy(format!("in place of {manager:?}, give one of up to 63 letters, digits, `-`, `_` and `.`"))
            })?;
            self.scope.labels = managed.and(&self.scope.labels);
        }
        if let Link::Mapped(mapper, index) = &mut self.link {
            *mapper = placed(mapper.clone(), primary);
            *index = Some(index_of(mapper));
        }
        Ok(self)
    }

    /// Whether the filter, if there is one, lets a change trigger.
    pub(super) fn admits(&self, change: &Change) -> bool {
        match (&self.filter, &change.old, &change.new) {
            (Some(passes), Some(old), Some(new)) => {
                old.uid() != new.uid()
                    || old.is_terminating() != new.is_terminating()
                    || new.finalizer_count() < old.finalizer_count()
                    || passes(old, new)
            }
            _ => true,
        }
    }
}

/// Gives the keys of objects of `kind` the namespace of the object that named them, where they need one and have none.
pub(crate) fn placed(mapper: Arc<Mapper>, kind: &Kind) -> Arc<Mapper> {
    let is_namespaced = kind.is_namespaced();
    Arc::new(move |object| {
        let place = |key: Key| {
            Key::new(
                key.namespace()
                    .or(object.key().namespace())
                    .filter(|_| is_namespaced),
                key.name(),
            )
        };
        mapper(object).into_iter().map(place).collect()
    })
}

pub(crate) fn index_of(mapper: &Arc<Mapper>) -> Index {
    let mapper = mapper.clone();
    Index::of(move |object| mapper(object).iter().map(Key::to_string).collect())
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({})", self.scope)
    }
}
