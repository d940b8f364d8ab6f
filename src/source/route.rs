//! The untyped form of a source, which is what a running controller works with.

use std::{fmt, sync::Arc};

use super::{
    MANAGED_BY, Namespaces,
    filter::Predicate,
    mapping::{Mapper, index_by_keys, with_default_namespace},
};
use crate::{
    cache::{Change, Index, Scope, Watch},
    error::{Error, ErrorKind},
    object::{FieldSelector, Kind, LabelSelector},
};

/// A source with its type erased. It says what to watch, and which primaries a change triggers.
#[derive(Clone)]
pub(crate) struct Route {
    /// The name under which a layer or a reconcile added the source. Other sources have no name.
    pub(crate) name: Option<String>,
    /// The objects to watch. The scope's namespace is always `None` here, and is filled in for each
    /// watch that the route starts.
    pub(crate) scope: Scope,
    pub(crate) link: Link,
    /// The annotation that a [`Link::Mapped`] reads, if it maps by nothing else.
    pub(super) annotation: Option<String>,
    /// Whether a [`Link::Mapped`] calls a user's function, which may look at any field.
    pub(super) maps_whole_objects: bool,
    /// The namespaces to watch, or `None` to follow the controller's namespaces. Inside the list,
    /// `None` stands for every namespace.
    pub(crate) namespaces: Option<Vec<Option<String>>>,
    /// Whether [`Route::bind`] must narrow the label selector to the objects whose [`MANAGED_BY`]
    /// label names the controller's field manager.
    pub(super) managed: bool,
    /// Whether the operator's `--selector` or `--shard` has narrowed the scope.
    pub(crate) is_narrowed: bool,
    /// The indexes that the user added, each with its name.
    pub(crate) indexes: Vec<(String, Index)>,
    pub(super) filter: Option<Arc<Predicate>>,
    /// The error message for the first invalid setting. Builder methods cannot fail, so
    /// [`Route::bind`] returns this error later.
    invalid_setting: Option<String>,
    /// One message for each setting that a later builder call replaced. The controller reports
    /// these messages when it is given the source.
    pub(crate) warnings: Vec<String>,
}

/// How the objects of a source relate to the controller's primaries.
#[derive(Clone)]
pub(crate) enum Link {
    /// The objects are the primaries themselves.
    Primary,
    /// Each object names its primaries in its `ownerReferences`.
    Owner,
    /// The function takes a secondary and returns the keys of its primaries. The index, which
    /// [`Route::bind`] adds, finds secondaries by those keys.
    Mapped(Arc<Mapper>, Option<Index>),
    /// The function takes a primary and returns the keys of its secondaries. The index finds
    /// primaries by those keys.
    Referred(Arc<Mapper>, Index),
    /// The objects are the Namespaces that the controller's namespace selector matches. A change
    /// starts or stops other watches, and triggers no primary directly.
    Namespaces,
}

impl Route {
    pub(super) fn new(scope: Scope, link: Link) -> Self {
        Self {
            name: None,
            scope,
            link,
            annotation: None,
            maps_whole_objects: false,
            namespaces: None,
            managed: false,
            is_narrowed: false,
            indexes: Vec::new(),
            filter: None,
            invalid_setting: None,
            warnings: Vec::new(),
        }
    }

    /// Adds the requirements of `selector` to the label selector.
    pub(super) fn add_labels(&mut self, selector: &str) {
        match selector.parse::<LabelSelector>() {
            Ok(labels) => self.scope.labels = labels.and(&self.scope.labels),
            Err(error) => self.record_invalid_setting(&error),
        }
    }

    /// Replaces the field selector, and records a warning if the new selector lacks a term of the
    /// old one. The warning names the builder `method` that was called, and ends with `remedy`.
    pub(super) fn set_fields(&mut self, selector: &str, method: &str, remedy: &str) {
        let fields: FieldSelector = match selector.parse() {
            Ok(fields) => fields,
            Err(error) => {
                self.record_invalid_setting(&error);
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
    pub(super) fn set_filter(&mut self, filter: Arc<Predicate>) {
        if self.filter.is_some() {
            self.warnings.push(format!(
                "in the source of {}, a second `Source::filter` replaced the first filter; \
                 combine them with `Filter::and` or `Filter::or`",
                self.scope.kind
            ));
        }
        self.filter = Some(filter);
    }

    fn record_invalid_setting(&mut self, error: &Error) {
        if self.invalid_setting.is_none() {
            self.invalid_setting = Some(error.to_string());
        }
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Returns `true` if this route watches the controller's primaries.
    pub(super) fn is_primary(&self) -> bool {
        matches!(self.link, Link::Primary)
    }

    /// Returns `true` if this route watches secondaries, whose changes trigger primaries.
    pub(super) fn is_secondary(&self) -> bool {
        !matches!(self.link, Link::Primary | Link::Namespaces)
    }

    /// Returns `true` if the route has a filter that the author of a handler may not know of: one
    /// from the operator's settings, or the [`MANAGED_BY`] label in a source that a layer added.
    pub(crate) fn has_implicit_filter(&self) -> bool {
        self.is_narrowed || (self.managed && self.name.is_some())
    }

    /// Returns `true` if `watch` is one of the watches that this route could have started.
    pub(crate) fn uses(&self, watch: &Watch) -> bool {
        let scope = watch.scope();
        if !scope.equals_except_namespace(&self.scope) {
            return false;
        }
        match &self.namespaces {
            Some(own) if scope.kind.is_namespaced() => own.contains(&scope.namespace),
            _ => true,
        }
    }

    /// Validates the route, and completes it with what only the controller knows: the kind of the
    /// `primary`, and the name of the field `manager`.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::Config`] if a setting is invalid, or if settings contradict each other.
    pub(crate) fn bind(mut self, primary: &Kind, manager: &str) -> Result<Self, Error> {
        self.validate()?;
        if self.managed {
            let Some(managed) = LabelSelector::equal(MANAGED_BY, manager) else {
                let cause = "it is selected by the field manager's name, which no label can hold";
                return Err(self.cannot_watch(cause).remedy(format!(
                    "in place of {manager:?}, give one of up to 63 letters, digits, `-`, `_` \
                     and `.`"
                )));
            };
            self.scope.labels = managed.and(&self.scope.labels);
        }
        if let Link::Mapped(mapper, index) = &mut self.link {
            *mapper = with_default_namespace(mapper.clone(), primary);
            *index = Some(index_by_keys(mapper));
        }
        Ok(self)
    }

    fn validate(&self) -> Result<(), Error> {
        if let Some(message) = &self.invalid_setting {
            return Err(Error::new(ErrorKind::Config, message.clone()));
        }
        let is_in_another_cluster = self.scope.kind.cluster().is_some();
        if self.is_primary() && (is_in_another_cluster || self.namespaces.is_some()) {
            return Err(self
                .cannot_watch("primaries have no cluster or namespaces but the controller's")
                .remedy("set those on the controller"));
        }
        if matches!(self.link, Link::Owner) && is_in_another_cluster {
            return Err(self
                .cannot_watch("owner references do not reach another cluster")
                .remedy("map by annotation, label or closure"));
        }
        if self.scope.bodies_on_demand
            && let Some(user) = self.user_of_every_body()
        {
            return Err(self
                .cannot_watch(&format!("{user} needs the body of every object"))
                .remedy("leave out that, or `bodies_on_demand`"));
        }
        if let Some(namespaces) = &self.namespaces {
            for name in namespaces.iter().flatten() {
                Namespaces::from([name]).check()?;
            }
        }
        Ok(())
    }

    /// Names the part of the route that cannot work with the metadata of objects alone, if any.
    fn user_of_every_body(&self) -> Option<&'static str> {
        let is_mapped = matches!(self.link, Link::Mapped(..));
        let users = [
            (self.is_primary(), "a source of primaries"),
            (self.filter.is_some(), "`Source::filter`"),
            (self.scope.transform.is_some(), "`Source::transform`"),
            (!self.indexes.is_empty(), "`Source::index`"),
            (is_mapped && self.maps_whole_objects, "`Source::map`"),
        ];
        let (_, name) = users.into_iter().find(|(is_present, _)| *is_present)?;
        Some(name)
    }

    fn cannot_watch(&self, cause: &str) -> Error {
        Error::cannot(ErrorKind::Config, "watch", &self.scope.kind, cause)
    }

    /// Returns `true` if `change` should trigger a reconcile.
    ///
    /// The filter decides only about ordinary updates. It cannot hide a creation, a deletion, a new
    /// uid, a new deletionTimestamp or the removal of a finalizer.
    pub(super) fn admits(&self, change: &Change) -> bool {
        let (Some(filter), Some(old), Some(new)) = (&self.filter, &change.old, &change.new) else {
            return true;
        };
        old.uid() != new.uid()
            || old.is_terminating() != new.is_terminating()
            || new.finalizer_count() < old.finalizer_count()
            || filter(old, new)
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({})", self.scope)
    }
}
