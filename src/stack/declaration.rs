//! What a layer tells the controller about itself: its name, its ordering rules and its needs.

use std::{future::ready, sync::Arc};

use futures::FutureExt;

use super::{DeclaredLayer, PassFuture, Request, Right, registration};
use crate::{
    error::{Error, ErrorKind, Result},
    object::AnyObject,
    pass::Warnings,
    queue::Action,
    source::{Route, Source},
    util::Function,
};

/// Describes a layer to the controller: its name, where in a stack it must be, and the watches and
/// RBAC permissions that it needs.
///
/// A layer is *above* another if it was added to the `ServiceBuilder` earlier, which puts it
/// further from the handler. A stack that breaks an ordering rule is refused, with an error that
/// gives the reason and the fix.
///
/// Rules refer to other layers by name. The module of each built-in layer has the layer's name in a
/// constant, such as [`layers::finalizer::NAME`](crate::layers::finalizer::NAME).
///
/// ```
/// use lapstrake::{Declaration, layers::finalizer, prelude::*};
///
/// # type Hello = lapstrake::k8s_openapi::api::core::v1::ConfigMap;
/// # async fn freeze(req: Request<Hello>, next: Next<Hello>) -> Result<Action> {
/// #     next.run(req).await
/// # }
/// let rules =
///     Declaration::new("freeze").above(finalizer::NAME, "cleanup would run during a freeze");
/// let layer = from_fn(freeze).declare(rules);
/// ```
///
/// Attach a declaration to a function with [`FromFnLayer::declare`](crate::FromFnLayer::declare),
/// or to any tower layer with [`wrap`](Self::wrap). A layer can also hold its own declaration. It
/// must then call both [`register`](Self::register) in `Layer::layer` and [`enter`](Self::enter) in
/// `Service::call`.
#[derive(Clone, Debug)]
pub struct Declaration(Arc<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    name: &'static str,
    rules: Vec<Rule>,
    /// The messages about the layer's invalid settings. The first is the error that refuses the
    /// stack.
    faults: Vec<String>,
    /// The messages about settings of the layer that are valid but probably mistakes.
    warnings: Vec<String>,
    /// The sources that the layer watches, each with the name under which the layer reads it.
    routes: Vec<(String, Route)>,
    rights: Vec<Right>,
    upkeep: Option<Function<Upkeep>>,
}

/// A layer's periodic housekeeping. The argument is the name of the controller.
type Upkeep = dyn Fn(&str) + Send + Sync;

/// A constraint on where a layer stands in a stack, relative to the layer called `other`.
#[derive(Clone, Debug)]
struct Rule {
    relation: Relation,
    other: &'static str,
    /// What goes wrong if the rule is broken. The error message has it after the word "so".
    harm: String,
}

/// Where the layer that declares a [`Rule`] must stand, relative to the rule's other layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Relation {
    /// The declaring layer must be above the other layer, if the stack has that layer.
    Above,
    /// The declaring layer must be below the other layer, if the stack has that layer.
    Below,
    /// The stack must have the other layer, above the declaring layer.
    NeedsAbove,
    /// The stack must not have a second layer with the declaring layer's name.
    Once,
}

impl Declaration {
    /// Creates the declaration of a layer called `name`, with no rules and no needs.
    pub fn new(name: &'static str) -> Self {
        Self(Arc::new(Inner {
            name,
            rules: Vec::new(),
            faults: Vec::new(),
            warnings: Vec::new(),
            routes: Vec::new(),
            rights: Vec::new(),
            upkeep: None,
        }))
    }

    /// Requires this layer to be above the layer called `other`, if the stack has that layer.
    ///
    /// `harm` says what would go wrong otherwise, and becomes part of the error message.
    ///
    /// To name a built-in layer, use its constant, such as
    /// [`layers::finalizer::NAME`](crate::layers::finalizer::NAME). The controller warns if the
    /// stack lacks `other` but has a layer with nearly that name.
    #[must_use]
    pub fn above(self, other: &'static str, harm: impl Into<String>) -> Self {
        self.rule(Relation::Above, other, harm)
    }

    /// Requires this layer to be below the layer called `other`, if the stack has that layer.
    ///
    /// `harm` says what would go wrong otherwise, and becomes part of the error message.
    ///
    /// To name a built-in layer, use its constant, such as
    /// [`layers::retry::NAME`](crate::layers::retry::NAME). The controller warns if the stack lacks
    /// `other` but has a layer with nearly that name.
    #[must_use]
    pub fn below(self, other: &'static str, harm: impl Into<String>) -> Self {
        self.rule(Relation::Below, other, harm)
    }

    /// Requires the stack to have the layer called `other`, above this layer.
    ///
    /// `harm` says what would go wrong otherwise, and becomes part of the error message.
    #[must_use]
    pub fn needs_above(self, other: &'static str, harm: impl Into<String>) -> Self {
        self.rule(Relation::NeedsAbove, other, harm)
    }

    /// Forbids the stack to have two layers with this layer's name.
    ///
    /// `harm` says what would go wrong otherwise, and becomes part of the error message.
    #[must_use]
    pub fn once(self, harm: impl Into<String>) -> Self {
        let name = self.0.name;
        self.rule(Relation::Once, name, harm)
    }

    /// Makes the controller watch `source` for this layer.
    ///
    /// The layer can then list the objects that `source` maps to a primary with
    /// [`related_by(name)`](crate::read::ListCall::related_by).
    #[must_use]
    pub fn watches<S: AnyObject>(mut self, name: impl Into<String>, source: Source<S>) -> Self {
        self.inner_mut().routes.push((name.into(), source.route));
        self
    }

    /// Declares an RBAC permission that the layer needs, so that the manifests grant it.
    ///
    /// The permissions to read what the layer [`watches`](Self::watches) need not be declared.
    #[must_use]
    pub fn uses(mut self, right: Right) -> Self {
        self.inner_mut().rights.push(right);
        self
    }

    /// Sets a function for periodic housekeeping, such as dropping old state and setting gauges.
    ///
    /// While the controller runs, `upkeep` is called with the controller's name every few seconds,
    /// and before metrics are scraped. It must return quickly.
    #[must_use]
    pub fn upkeep(mut self, upkeep: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.inner_mut().upkeep = Some(Function(Arc::new(upkeep)));
        self
    }

    /// Reports an invalid setting of the layer, unless `holds` is true.
    ///
    /// The controller refuses the stack with an [`ErrorKind::Config`] error, whose message is the
    /// layer's name followed by `fault`.
    #[must_use]
    pub fn require(mut self, holds: bool, fault: impl Into<String>) -> Self {
        if !holds {
            self.inner_mut().faults.push(fault.into());
        }
        self
    }

    /// Reports a setting of the layer that is probably a mistake, unless `holds` is true.
    ///
    /// The controller logs the layer's name and `warning` once, and runs. A
    /// [strict](crate::Controller::strict) controller refuses the stack instead.
    #[must_use]
    pub fn warn_unless(mut self, holds: bool, warning: impl Into<String>) -> Self {
        if !holds {
            self.inner_mut().warnings.push(warning.into());
        }
        self
    }

    /// Attaches this declaration to any tower `layer`.
    ///
    /// The returned layer calls [`register`](Self::register) and [`enter`](Self::enter), so `layer`
    /// itself need not know about lapstrake.
    ///
    /// ```
    /// use lapstrake::{Declaration, layers::retry, prelude::*, tower::timeout::TimeoutLayer};
    ///
    /// let timeout = Declaration::new("timeout")
    ///     .below(retry::NAME, "time-outs would escape the retry policy")
    ///     .wrap(TimeoutLayer::new(Duration::from_secs(30)));
    /// let stack = ServiceBuilder::new()
    ///     .layer(RetryLayer::new())
    ///     .layer(timeout);
    /// ```
    #[must_use]
    pub fn wrap<L>(self, layer: L) -> DeclaredLayer<L> {
        DeclaredLayer::new(self, layer)
    }

    /// Hands this declaration to the [`Controller::build`](crate::Controller::build) that is
    /// applying the layer. Call it in `Layer::layer`.
    ///
    /// `build` collects only the layers that are applied during that call, on the same thread. In a
    /// stack given to `build`, the declaration of any other layer is ignored. In a service given to
    /// [`build_service`](crate::Controller::build_service), [`enter`](Self::enter) hands the
    /// declaration over instead.
    pub fn register(&self) {
        registration::register(self);
    }

    /// Calls `work`, which is the layer's part in one reconcile, if the layer's rules hold. Call it
    /// in `Service::call`.
    ///
    /// A service that was finished with `.service(..)` hides its layers from the controller. For
    /// such a service, this method checks the layer's rules and starts its watches.
    ///
    /// In a stack given to [`Controller::build`](crate::Controller::build), this method logs one
    /// warning if the layer has not called [`register`](Self::register).
    ///
    /// # Errors
    ///
    /// The future fails with [`ErrorKind::Config`], and the controller stops, if the layer breaks a
    /// rule or has an invalid setting, or if a [strict](crate::Controller::strict) controller would
    /// have had to warn. `work` is then not called. Otherwise the future has the result of `work`.
    pub fn enter<K, F>(&self, mut req: Request<K>, work: impl FnOnce(Request<K>) -> F) -> PassFuture
    where
        F: Future<Output = Result<Action>> + Send + 'static,
    {
        match req.enter(self) {
            Ok(()) => work(req).boxed(),
            Err(error) => ready(Err(error.into())).boxed(),
        }
    }

    fn rule(mut self, relation: Relation, other: &'static str, harm: impl Into<String>) -> Self {
        self.inner_mut().rules.push(Rule {
            relation,
            other,
            harm: harm.into(),
        });
        self
    }

    /// Returns the fields for changing. They are copied first if a clone shares them.
    fn inner_mut(&mut self) -> &mut Inner {
        Arc::make_mut(&mut self.0)
    }

    pub(crate) fn name(&self) -> &'static str {
        self.0.name
    }

    /// Returns the sources that the layer watches, each with its name.
    pub(crate) fn routes(&self) -> &[(String, Route)] {
        &self.0.routes
    }

    /// Returns the RBAC permissions that the layer has declared with [`uses`](Self::uses).
    pub(crate) fn rights(&self) -> &[Right] {
        &self.0.rights
    }

    /// Calls the layer's [`upkeep`](Self::upkeep) function, if it has one.
    pub(crate) fn run_upkeep(&self, controller: &str) {
        if let Some(upkeep) = &self.0.upkeep {
            upkeep.0(controller);
        }
    }

    /// Returns the names in this layer's `above` and `below` rules. A stack may lack those layers.
    pub(super) fn optional_neighbours(&self) -> impl Iterator<Item = &'static str> {
        self.0
            .rules
            .iter()
            .filter(|rule| matches!(rule.relation, Relation::Above | Relation::Below))
            .map(|rule| rule.other)
    }

    /// Reports the warnings of this layer and of the sources that it watches. Fails if the
    /// controller is strict and there is a warning.
    pub(super) fn report_warnings(&self, warnings: &Warnings) -> Result<(), Error> {
        let of_sources = self.0.routes.iter().flat_map(|(_, route)| &route.warnings);
        for warning in self.0.warnings.iter().chain(of_sources) {
            warnings.report(&format!("{}: {warning}", self.0.name))?;
        }
        Ok(())
    }

    /// Fails if this layer has an invalid setting, or if a rule forbids it to be below the layers
    /// in `above`.
    ///
    /// Both this layer's rules and the rules of the layers in `above` are checked. Calling this for
    /// each layer from the top of a stack down therefore checks every rule in the stack.
    pub(super) fn check(&self, above: &[Self]) -> Result<(), Error> {
        let name = self.0.name;
        if let Some(fault) = self.0.faults.first() {
            return Err(Error::new(ErrorKind::Config, format!("{name}: {fault}")));
        }
        for rule in &self.0.rules {
            rule.check(name, above)?;
        }
        for upper in above {
            for rule in &upper.0.rules {
                if rule.relation == Relation::Below && rule.other == name {
                    let message = wrong_order(upper.0.name, name, &rule.harm);
                    return Err(Error::new(ErrorKind::Config, message));
                }
            }
        }
        Ok(())
    }
}

impl Rule {
    /// Fails if the layers in `above` break this rule, which the layer called `name` declared.
    ///
    /// A `Below` rule never fails here. It is broken by a layer further down the stack, so
    /// `Declaration::check` finds that when it checks the lower layer.
    fn check(&self, name: &str, above: &[Declaration]) -> Result<(), Error> {
        let Self { other, harm, .. } = self;
        let is_other_above = above.iter().any(|layer| layer.name() == *other);
        let message = match self.relation {
            Relation::Above if is_other_above => wrong_order(other, name, harm),
            Relation::Once if is_other_above => format!("the stack has {name} twice, so {harm}"),
            Relation::NeedsAbove if !is_other_above => format!(
                "{name} has no {other} above it, so {harm}; add {other} to the ServiceBuilder \
                 before {name}"
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Config, message))
    }
}

/// Returns the error message for a stack that has the layer `upper` above the layer `lower`, when
/// a rule requires the opposite order.
fn wrong_order(upper: &str, lower: &str, harm: &str) -> String {
    format!("{upper} is above {lower}, so {harm}; add {lower} to the ServiceBuilder before {upper}")
}
