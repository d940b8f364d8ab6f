use std::{future::ready, sync::Arc};

use futures::FutureExt;

use super::{DeclaredLayer, registration};
use crate::{
    error::{Error, ErrorKind, Result},
    object::AnyObject,
    pass::Warnings,
    queue::Action,
    source::{Route, Source},
    stack::{PassFuture, Request, Right},
    util::Function,
};

/// What a layer says of itself: its name, where in a stack it can do its job, and the watches and rights that it needs.
///
/// "Above" means earlier in the `ServiceBuilder`, and so further from the handler. The built-in layers go by the
/// names of their types. A rule that is broken stops the controller with the reason and the mend.
///
/// ```
/// use lapstrake::{Declaration, prelude::*};
///
/// # type Hello = lapstrake::k8s_openapi::api::core::v1::ConfigMap;
/// # async fn freeze(req: Request<Hello>, next: Next<Hello>) -> Result<Action> { next.run(req).await }
/// let rules = Declaration::new("freeze").above("FinalizerLayer", "cleanup would run during a freeze");
/// let layer = from_fn(freeze).declare(rules);
/// ```
///
/// A hand-written layer calls [`register`](Self::register) in `Layer::layer`, and [`enter`](Self::enter) in
/// `Service::call`.
#[derive(Clone, Debug)]
pub struct Declaration(Arc<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    name: &'static str,
    rules: Vec<Rule>,
    faults: Vec<String>,
    warnings: Vec<String>,
    routes: Vec<(String, Route)>,
    rights: Vec<Right>,
    upkeep: Option<Function<Upkeep>>,
}

type Upkeep = dyn Fn(&str) + Send + Sync;

#[derive(Clone, Debug)]
struct Rule {
    relation: Relation,
    other: &'static str,
    harm: String,
}

#[derive(Clone, Copy, Debug)]
enum Relation {
    Above,
    Below,
    NeedsAbove,
    Once,
}

impl Declaration {
    /// A layer called `name`, with no rules.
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

    /// If the stack has `other`, this layer must be above it. `harm` says what happens otherwise.
    #[must_use]
    pub fn above(self, other: &'static str, harm: impl Into<String>) -> Self {
        self.rule(Relation::Above, other, harm)
    }

    /// If the stack has `other`, this layer must be below it. `harm` says what happens otherwise.
    #[must_use]
    pub fn below(self, other: &'static str, harm: impl Into<String>) -> Self {
        self.rule(Relation::Below, other, harm)
    }

    /// The stack must have `other`, above this layer. `harm` says what happens otherwise.
    #[must_use]
    pub fn needs_above(self, other: &'static str, harm: impl Into<String>) -> Self {
        self.rule(Relation::NeedsAbove, other, harm)
    }

    /// The stack may have this layer only once. `harm` says what happens otherwise.
    #[must_use]
    pub fn once(self, harm: impl Into<String>) -> Self {
        let name = self.0.name;
        self.rule(Relation::Once, name, harm)
    }

    /// Has the controller watch `source`. The layer reads what it links to a primary with
    /// [`related_by(name)`](crate::read::ListCall::related_by).
    #[must_use]
    pub fn watches<S: AnyObject>(mut self, name: impl Into<String>, source: Source<S>) -> Self {
        Arc::make_mut(&mut self.0)
            .routes
            .push((name.into(), source.route));
        self
    }

    /// Says that the layer needs `right`, beyond reading what it [`watches`](Self::watches).
    #[must_use]
    pub fn uses(mut self, right: Right) -> Self {
        Arc::make_mut(&mut self.0).rights.push(right);
        self
    }

    /// Has `upkeep` called with the controller's name every few seconds while that runs, and before metrics are
    /// scraped: to drop what the layer no longer needs, and to set its gauges. It must be quick.
    #[must_use]
    pub fn upkeep(mut self, upkeep: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).upkeep = Some(Function(Arc::new(upkeep)));
        self
    }

    pub(crate) fn keep_up(&self, controller: &str) {
        self.0.upkeep.iter().for_each(|upkeep| upkeep.0(controller));
    }

    pub(crate) fn name(&self) -> &'static str {
        self.0.name
    }

    pub(crate) fn routes(&self) -> &[(String, Route)] {
        &self.0.routes
    }

    pub(crate) fn rights(&self) -> &[Right] {
        &self.0.rights
    }

    /// Refuses the stack with `fault` unless `holds`: how a layer reports a bad setting.
    #[must_use]
    pub fn require(mut self, holds: bool, fault: impl Into<String>) -> Self {
        if !holds {
            Arc::make_mut(&mut self.0).faults.push(fault.into());
        }
        self
    }

    /// Reports a setting that is probably a mistake, unless `holds` is true.
    ///
    /// The controller logs `warning` once and runs. A strict controller refuses the stack instead.
    #[must_use]
    pub fn warn_unless(mut self, holds: bool, warning: impl Into<String>) -> Self {
        if !holds {
            Arc::make_mut(&mut self.0).warnings.push(warning.into());
        }
        self
    }

    fn rule(mut self, relation: Relation, other: &'static str, harm: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).rules.push(Rule {
            relation,
            other,
            harm: harm.into(),
        });
        self
    }

    /// Tells the controller whose `build` is applying the stack, if there is one.
    pub fn register(&self) {
        registration::register(self);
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

    /// Returns the names in this layer's `above` and `below` rules. The stack may lack those layers.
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

    /// Starts the layer's work on a pass, if its rules hold.
    ///
    /// A service that was finished with `.service(..)` was never seen by `build`, so it is checked here, as the pass
    /// goes down. A broken rule then fails the pass and stops the controller.
    pub fn enter<K, F>(&self, mut req: Request<K>, work: impl FnOnce(Request<K>) -> F) -> PassFuture
    where
        F: Future<Output = Result<Action>> + Send + 'static,
    {
        match req.enter(self) {
            Ok(()) => work(req).boxed(),
            Err(error) => ready(Err(error.into())).boxed(),
        }
    }

    /// Checks this layer against those `above` it, and their rules against it.
    pub(crate) fn check(&self, above: &[Self]) -> Result<(), Error> {
        let refuse = |message: String| Err(Error::new(ErrorKind::Config, message));
        let name = self.0.name;
        if let Some(fault) = self.0.faults.first() {
            return refuse(format!("{name}: {fault}"));
        }
        let swap = |upper: &str, harm: &str| {
            refuse(format!(
                "{upper} is above {name}, so {harm}; add {name} to the ServiceBuilder before {upper}"
            ))
        };
        for &Rule {
            relation,
            other,
            ref harm,
        } in &self.0.rules
        {
            match (relation, above.iter().any(|layer| layer.0.name == other)) {
                (Relation::Above, true) => return swap(other, harm),
                (Relation::Once, true) => {
                    return refuse(format!("the stack has {name} twice, so {harm}"));
                }
                (Relation::NeedsAbove, false) => {
                    return refuse(format!(
                        "{name} has no {other} above it, so {harm}; add {other} to the ServiceBuilder before {name}"
                    ));
                }
                _ => {}
            }
        }
        for upper in above {
            let broken =
                |rule: &&Rule| matches!(rule.relation, Relation::Below) && rule.other == name;
            if let Some(rule) = upper.0.rules.iter().find(broken) {
                return swap(upper.0.name, &rule.harm);
            }
        }
        Ok(())
    }
}
