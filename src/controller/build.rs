//! Turns a [`Controller`] and its stack into a [`Pipeline`].

use std::{mem, sync::Arc};

use tower::{Layer, ServiceBuilder};

use super::{Controller, Pipeline};
use crate::{
    error::Error,
    object::Object,
    pass::{Context, write::check_manager},
    source::Link,
    stack::{Declaration, Handler, HandlerFuture, Stack, check_order, collect},
};

impl<K: Object> Controller<K> {
    /// Puts the layers of `stack` around `handler`, and checks the controller's settings and the
    /// order of the layers. The returned [`Pipeline`] is ready to run.
    ///
    /// The handler is an `async fn(Arc<K>, Context) -> Result<Action, E>`, for any
    /// `E: Into<BoxError>`.
    ///
    /// Settings that are valid but probably mistakes are logged as warnings.
    /// [`strict`](Self::strict) lists them.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`](crate::ErrorKind::Config) if:
    ///
    /// - The layers break an ordering rule, or a layer has an invalid setting.
    /// - A source is invalid, for example because its selector cannot be parsed.
    /// - The field manager or the name of a namespace is invalid.
    /// - The concurrency, the resync period or the period of a poller is zero.
    /// - Two indexes of one kind have the same name, or two pollers fetch the same type.
    /// - The controller is [strict](Self::strict), and would otherwise have logged a warning.
    pub fn build<L, F>(
        self,
        stack: ServiceBuilder<L>,
        handler: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Result<Pipeline, Error>
    where
        L: Layer<Handler<K>, Service: Stack<K>>,
        F: HandlerFuture,
    {
        let (service, layers) = collect(|| stack.service(Handler::new(handler)));
        self.finish(service, Some(layers))
    }

    /// Builds the controller around a service that you have finished yourself, usually with a
    /// [`Handler`] at the bottom.
    ///
    /// A finished service hides its layers, so their order is checked as the first reconcile enters
    /// them. A broken ordering rule then stops the controller. The operator's manifests cannot be
    /// generated, because the layers' RBAC permissions are not known.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`](crate::ErrorKind::Config) in the cases that
    /// [`build`](Self::build) lists, except for those that concern layers.
    pub fn build_service(self, service: impl Stack<K>) -> Result<Pipeline, Error> {
        self.finish(service, None)
    }

    /// Checks the configuration and joins it to `service`.
    ///
    /// `layers` holds the declarations of the service's layers from the outermost to the innermost,
    /// or is `None` if the user finished the service.
    pub(super) fn finish(
        self,
        service: impl Stack<K>,
        layers: Option<Vec<Declaration>>,
    ) -> Result<Pipeline, Error> {
        let Self {
            mut primary,
            mut config,
        } = self;
        let known_layers = layers.as_deref().unwrap_or_default();
        check_order(known_layers)?;
        check_manager(config.manager())?;

        // `Sources::start` expects the route of the primaries to come first.
        primary.route.link = Link::Primary;
        let mut routes = vec![primary.route];
        routes.extend(mem::take(&mut config.routes));
        for (name, route) in known_layers.iter().flat_map(Declaration::routes) {
            routes.push(route.clone().named(name));
        }
        for route in routes {
            let bound = route.bind(&config.kind, config.manager())?;
            config.routes.push(bound);
        }
        config.layers = layers;

        config.check()?;
        config.report_warnings()?;
        Ok(Pipeline::new(Arc::new(config), service))
    }
}
