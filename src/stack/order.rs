//! Checks the layers of a stack: when the controller is built, or else as reconciles enter them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;

use super::{Declaration, registration, spelling};
use crate::{
    error::Error,
    pass::{ControllerState, Warnings},
    source::SourceHandle,
};

/// Fails if one of `layers` has an invalid setting or breaks an ordering rule. `layers` is a whole
/// stack, from the outermost layer to the innermost.
pub(crate) fn check_order(layers: &[Declaration]) -> Result<(), Error> {
    for (position, layer) in layers.iter().enumerate() {
        layer.check(&layers[..position])?;
    }
    Ok(())
}

/// Reports the probable mistakes in `layers`, which is a whole stack. Fails if the controller is
/// strict and there is a mistake.
pub(crate) fn report_mistakes(layers: &[Declaration], warnings: &Warnings) -> Result<(), Error> {
    for layer in layers {
        layer.report_warnings(warnings)?;
    }
    spelling::check(layers, warnings)
}

/// The checks that one run of a controller makes as each reconcile goes down its stack.
pub(crate) enum OrderCheck {
    /// `Controller::build` applied these layers, and checked them before the controller started.
    /// They are listed from the outermost to the innermost.
    Built(Vec<Declaration>),
    /// The user finished the service with `.service(..)`, which hides its layers from the
    /// controller. Each layer is checked when a reconcile enters it.
    Hidden(HiddenLayers),
}

/// What reconciles have revealed about the layers of a service that the user finished.
#[derive(Default)]
pub(crate) struct HiddenLayers {
    /// The layers that have been entered, one for each name, from the outermost to the innermost.
    layers: Mutex<Vec<Declaration>>,
    /// Keeps the watches of those layers running. The key is the name of the source.
    sources: Mutex<HashMap<String, Arc<SourceHandle>>>,
    /// Whether the names in the layers' ordering rules have been checked for misspellings.
    is_spelling_checked: AtomicBool,
}

impl OrderCheck {
    /// `collected` holds the declarations that `build` checked, or `None` for a finished service.
    pub(crate) fn new(collected: Option<Vec<Declaration>>) -> Self {
        match collected {
            Some(layers) => Self::Built(layers),
            None => Self::Hidden(HiddenLayers::default()),
        }
    }

    /// Returns the layers that are known so far, from the outermost to the innermost.
    pub(crate) fn layers(&self) -> Vec<Declaration> {
        match self {
            Self::Built(layers) => layers.clone(),
            Self::Hidden(hidden) => hidden.layers.lock().clone(),
        }
    }

    /// Checks `layer` as a reconcile enters it. A failure also stops the controller.
    ///
    /// `entered` holds the hidden layers that this reconcile has entered so far. If `layer` is
    /// hidden too, it is added to them, and its watches are started.
    pub(super) fn enter(
        &self,
        layer: &Declaration,
        entered: &mut Vec<Declaration>,
        controller: &ControllerState,
    ) -> Result<(), Error> {
        let result = match self {
            Self::Built(layers) => check_registered(layer, layers, &controller.warnings),
            Self::Hidden(hidden) => hidden.enter(layer, entered, controller),
        };
        result.map_err(|error| controller.refuse(error))
    }

    /// Looks for misspelt names in the ordering rules of hidden layers, once a reconcile has
    /// `entered` all of them. A failure also stops the controller.
    ///
    /// This has to wait for the handler, because until then a name that no layer has had so far
    /// could belong to a layer further down.
    pub(super) fn reach_handler(
        &self,
        entered: &[Declaration],
        controller: &ControllerState,
    ) -> Result<(), Error> {
        if let Self::Hidden(hidden) = self
            && !hidden.is_spelling_checked.load(Ordering::Relaxed)
        {
            spelling::check(entered, &controller.warnings)
                .map_err(|error| controller.refuse(error))?;
            hidden.is_spelling_checked.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// Reports a layer that calls `Declaration::enter` but has forgotten `Declaration::register`.
///
/// The layer's watches are not started here, because the operator's manifests lack the RBAC
/// permissions for them. This runs for each layer in each reconcile, so a layer that `build` has
/// `collected` costs no lock and no allocation.
fn check_registered(
    layer: &Declaration,
    collected: &[Declaration],
    warnings: &Warnings,
) -> Result<(), Error> {
    let name = layer.name();
    let is_collected = collected.iter().any(|other| other.name() == name);
    if is_collected || registration::is_registered_outside_build(name) {
        return Ok(());
    }
    warnings.report(&format!(
        "{name} never called `Declaration::register`, so its ordering rules, watches, RBAC \
         permissions and upkeep are ignored; call `register` in `Layer::layer`, or use \
         `Declaration::wrap`"
    ))
}

impl HiddenLayers {
    /// Checks `layer` against the layers that the reconcile has `entered` above it, starts its
    /// watches, and adds it to `entered`.
    fn enter(
        &self,
        layer: &Declaration,
        entered: &mut Vec<Declaration>,
        controller: &ControllerState,
    ) -> Result<(), Error> {
        layer.check(entered)?;
        layer.report_warnings(&controller.warnings)?;
        self.record(layer, controller)?;
        entered.push(layer.clone());
        Ok(())
    }

    /// Adds `layer` to the known layers, and starts those of its watches that are not running yet.
    fn record(&self, layer: &Declaration, controller: &ControllerState) -> Result<(), Error> {
        let mut layers = self.layers.lock();
        if layers.iter().all(|known| known.name() != layer.name()) {
            layers.push(layer.clone());
        }
        let mut sources = self.sources.lock();
        for (name, route) in layer.routes() {
            if !sources.contains_key(name) {
                let handle = controller
                    .sources
                    .claim(name, route.clone(), &controller.manager)?;
                sources.insert(name.clone(), handle);
            }
        }
        Ok(())
    }
}
