use std::{cell::RefCell, future::ready, sync::Arc};

use futures::FutureExt;

use crate::{
    error::{Error, ErrorKind, Result},
    object::AnyObject,
    queue::Action,
    source::{Route, Source},
    stack::{PassFuture, Request, Right},
    util::Function,
};

tokio::task_local! {
    /// Gathers declarations while `build` applies a `ServiceBuilder`. Boxing and `buffer` hide a layer's type from
    /// the controller, but not this call.
    static COLLECTOR: RefCell<Vec<Declaration>>;
}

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
        // No collector: the user is finishing the service, and `enter` will speak for the layer.
        _ = COLLECTOR.try_with(|collected| collected.borrow_mut().push(self.clone()));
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

/// Runs `apply`, which applies layers, and checks all that they declare, which it gives from the top down.
pub(crate) fn checked<S>(apply: impl FnOnce() -> S) -> Result<(S, Vec<Declaration>), Error> {
    let (service, innermost_first) = COLLECTOR.sync_scope(RefCell::default(), || {
        (apply(), COLLECTOR.with(RefCell::take))
    });
    let mut above = Vec::new();
    for layer in innermost_first.into_iter().rev() {
        layer.check(&above)?;
        above.push(layer);
    }
    Ok((service, above))
}
