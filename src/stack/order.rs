//! Checks the order of layers that `build` did not see, while reconciles go through them.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::Declaration;
use crate::{
    error::{Error, ErrorKind},
    pass::ControllerState,
    source::SourceHandle,
};

/// What one run of a controller knows about the layers in its stack.
///
/// `Controller::build` applies the layers itself, so it checks their order before the controller
/// starts. A service that the user finished with `.service(..)` hides its layers. Those are checked
/// here instead, as each one is entered.
pub(crate) struct OrderCheck {
    checked_by_build: bool,
    /// The layers that have declared themselves, from the outermost to the innermost.
    layers: Mutex<Vec<Declaration>>,
    /// Keeps the watches of hidden layers running, by the name of their source.
    claims: Mutex<HashMap<String, Arc<SourceHandle>>>,
    /// The message of the first rule that the stack has broken.
    refusal: OnceLock<String>,
}

impl OrderCheck {
    /// `collected` holds the declarations that `build` checked, or `None` for a finished service.
    pub(crate) fn new(collected: Option<Vec<Declaration>>) -> Self {
        Self {
            checked_by_build: collected.is_some(),
            layers: Mutex::new(collected.unwrap_or_default()),
            claims: Mutex::default(),
            refusal: OnceLock::new(),
        }
    }

    /// Returns the layers that are known so far, from the outermost to the innermost.
    pub(crate) fn layers(&self) -> Vec<Declaration> {
        self.layers.lock().clone()
    }

    /// Fails once a reconcile has found that the stack breaks a rule. The controller must then stop.
    pub(crate) fn verdict(&self) -> Result<(), Error> {
        match self.refusal.get() {
            Some(refusal) => Err(Error::new(ErrorKind::Config, refusal)),
            None => Ok(()),
        }
    }

    /// Checks `layer` against the layers that this reconcile has `entered` above it, adds it to
    /// them, and starts its watches. This does nothing for a stack that `build` has checked.
    pub(super) fn enter(
        &self,
        layer: &Declaration,
        entered: &mut Vec<Declaration>,
        controller: &ControllerState,
    ) -> Result<(), Error> {
        if self.checked_by_build {
            return Ok(());
        }
        let result = layer
            .check(entered)
            .and_then(|()| self.meet(layer, controller));
        match &result {
            Ok(()) => entered.push(layer.clone()),
            Err(error) => _ = self.refusal.set(error.to_string()),
        }
        result
    }

    /// Records a layer that `build` did not see, and starts its watches.
    fn meet(&self, layer: &Declaration, controller: &ControllerState) -> Result<(), Error> {
        let mut layers = self.layers.lock();
        if layers.iter().all(|met| met.name() != layer.name()) {
            layers.push(layer.clone());
        }
        let mut claims = self.claims.lock();
        for (name, route) in layer.routes() {
            if !claims.contains_key(name) {
                let claim = controller
                    .sources
                    .claim(name, route.clone(), &controller.manager)?;
                claims.insert(name.clone(), claim);
            }
        }
        Ok(())
    }
}
