//! Configuration mistakes: each is logged once, and a strict controller refuses it.

use std::task::{self, Poll};

use lapstrake::{
    BoxError, Declaration, DeclaredLayer, Handler, PassFuture, Pipeline, Stack, layers,
    testkit::Trial,
};
use tower::{
    Layer, ServiceExt,
    layer::{layer_fn, util::Identity},
    timeout::TimeoutLayer,
};

use crate::support::*;

/// Returns a layer that has `declaration` and does nothing else.
fn declared(declaration: Declaration) -> DeclaredLayer<Identity> {
    declaration.wrap(Identity::new())
}

/// Returns a stack with just one layer, which has `declaration` and does nothing else.
fn stack_of(
    declaration: Declaration,
) -> ServiceBuilder<tower::layer::util::Stack<DeclaredLayer<Identity>, Identity>> {
    ServiceBuilder::new().layer(declared(declaration))
}

/// A service that calls `Declaration::enter`, and whose layer has not called `register`.
#[derive(Clone)]
struct Unregistered<S> {
    declaration: Declaration,
    inner: S,
}

impl<S: Stack<Foo>> tower::Service<Request<Foo>> for Unregistered<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<Foo>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.declaration.enter(req, |req| next.run(req))
    }
}

/// Returns a layer that forgets to register `declaration`.
fn forgetful<S>(declaration: Declaration) -> impl Layer<S, Service = Unregistered<S>> {
    layer_fn(move |inner| Unregistered {
        declaration: declaration.clone(),
        inner,
    })
}

/// Returns a source whose second field selector replaces its first.
fn replaced_fields() -> Source<Secret> {
    Source::new().fields("type=first").fields("type=second")
}

const REPLACED_FIELDS: &str = "replaced the field selector";

/// Runs `pipeline`, whose handler must end in `mirror`, until it has reconciled two primaries.
async fn serve_two(world: &World, pipeline: Result<Pipeline, lapstrake::Error>) {
    let running = launch(pipeline, "");
    for name in ["a", "b"] {
        world.create(name).await;
        world.served(name).await;
    }
    running.stop().await;
}

/// Runs `pipeline` until a reconcile stops the controller with an error that holds `text`.
async fn assert_stops(pipeline: Result<Pipeline, lapstrake::Error>, text: &str) {
    let error = launch(pipeline, "").failure().await;
    assert_says(&error, ErrorKind::Config, &["strict controller", text]);
}

#[track_caller]
fn assert_refused(pipeline: Result<Pipeline, lapstrake::Error>, text: &str) {
    let error = pipeline.unwrap_err();
    assert_says(&error, ErrorKind::Config, &["strict controller", text]);
}

#[track_caller]
fn assert_warned_once(text: &str) {
    let lines = warned(text);
    assert_eq!(lines.len(), 1, "{lines:?}");
    assert!(lines[0].contains("controller=\"operator\""), "{lines:?}");
}

#[tokio::test]
async fn a_layers_own_warning_is_logged_once_and_refused_when_strict() {
    let world = World::new().await;
    let audit = Declaration::new("audit")
        .warn_unless(true, "all is well")
        .warn_unless(false, "it has no sink");
    let stack = stack_of(audit);

    let pipeline = world.controller().build(stack.clone(), mirror);
    assert_warned_once("audit: it has no sink");
    serve_two(world, pipeline).await;
    assert_warned_once("audit: it has no sink");
    assert_eq!(warned("all is well"), [""; 0]);

    let strict = world.controller().strict().build(stack, mirror);
    assert_refused(strict, "audit: it has no sink");
}

#[tokio::test]
async fn the_layers_of_a_finished_service_warn_once_and_stop_a_strict_controller() {
    let world = World::new().await;
    let mistakes = [
        (
            Declaration::new("audit").warn_unless(false, "it has no sink"),
            "audit: it has no sink",
        ),
        (
            Declaration::new("keys").watches("keys", replaced_fields()),
            REPLACED_FIELDS,
        ),
        (
            Declaration::new("hold").above("Retry", ""),
            "did you mean \"RetryLayer\"",
        ),
    ];
    let [audit, keys, hold] = mistakes.clone().map(|(layer, _)| declared(layer));
    let service = ServiceBuilder::new()
        .layer(audit)
        .layer(keys)
        .layer(hold)
        .layer(RetryLayer::new())
        .service(Handler::new(mirror));
    serve_two(world, world.controller().build_service(service)).await;

    for (layer, text) in mistakes {
        assert_warned_once(text);
        let service = stack_of(layer)
            .layer(RetryLayer::new())
            .service(Handler::new(mirror));
        assert_stops(world.controller().strict().build_service(service), text).await;
    }
}

#[tokio::test]
async fn a_warning_is_not_repeated_when_the_controller_runs_again() {
    let world = World::new().await;
    let audit = Declaration::new("audit").warn_unless(false, "it has no sink");
    let service = stack_of(audit).service(Handler::new(mirror));
    let pipeline = world.controller().build_service(service).unwrap();
    for name in ["a", "b"] {
        let running = launch(Ok(pipeline.clone()), "");
        world.create(name).await;
        world.served(name).await;
        running.stop().await;
    }
    assert_warned_once("audit: it has no sink");
}

#[tokio::test]
async fn build_reports_the_sources_of_primaries_secondaries_and_layers() {
    let world = World::new().await;
    let build = |controller: Controller<Foo>, layer| controller.build(stack_of(layer), no_handler);
    let plain = || Declaration::new("plain");
    let primaries = || {
        Source::<Foo>::new()
            .filter(Filter::labels())
            .filter(Filter::generation())
    };
    let secondaries = || {
        Source::<Service>::new()
            .fields("metadata.name=first")
            .one("second")
    };
    let keys = || Declaration::new("keys").watches("keys", replaced_fields());

    let lenient = world.controller().primaries(primaries());
    assert!(build(lenient.watches(secondaries()), keys()).is_ok());
    assert_warned_once("source of Foo");
    assert_warned_once("source of Service");
    assert_warned_once("source of Secret");

    let strict = || world.controller().strict();
    let with_primaries = build(strict().primaries(primaries()), plain());
    assert_refused(with_primaries, "source of Foo");
    let with_secondaries = build(strict().watches(secondaries()), plain());
    assert_refused(with_secondaries, "source of Service");
    assert_refused(build(strict(), keys()), "keys: in the source of Secret");
}

#[tokio::test]
async fn the_later_field_selector_still_replaces_the_earlier() {
    let secrets = Source::<Secret>::new;
    for source in [
        secrets()
            .fields("metadata.name=first")
            .fields("metadata.name=second"),
        secrets().fields("metadata.name=first").one("second"),
        secrets().one("first").fields("metadata.name=second"),
    ] {
        let world = World::new().await;
        for name in ["first", "second"] {
            let secret = Secret {
                metadata: named(name),
                ..Default::default()
            };
            world.post(secret).await;
        }
        let controller = world.controller().watches(source);
        let cached = world
            .in_pass(controller, ServiceBuilder::new(), |_, cx| async move {
                Ok(cx.list::<Secret>().await?)
            })
            .await;
        world.stop_all();
        let names: Vec<String> = cached.iter().map(|secret| secret.name_any()).collect();
        assert_eq!(names, ["second"]);
        assert_warned_once(REPLACED_FIELDS);
    }
}

#[tokio::test]
async fn the_later_filter_still_replaces_the_earlier() {
    let world = World::new().await;
    let primaries = Source::<Foo>::new()
        .filter(Filter::labels())
        .filter(Filter::generation());
    let controller = world.controller().primaries(primaries);
    world.start(controller, ServiceBuilder::new(), no_handler);
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);

    world.label::<Foo>("a", "changed").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world.edit("a", "changed").await;
    assert_eq!(world.settled_runs("a").await, 2);
    assert_warned_once("replaced the first filter");
}

#[tokio::test]
async fn a_source_that_reconciles_add_warns_once_and_stops_a_strict_controller() {
    /// Adds a source whose name and warning differ for each primary, and swallows any error.
    async fn reconcile(object: Arc<Foo>, cx: Context) -> Result<Action> {
        let name = object.name_any();
        let source = Source::<Secret>::new().fields("type=first").one(&*name);
        _ = cx.add_source(&name, source);
        mirror(object, cx).await
    }

    let world = World::new().await;
    let build = |controller: Controller<Foo>| controller.build(ServiceBuilder::new(), reconcile);
    serve_two(world, build(world.controller())).await;
    assert_warned_once(REPLACED_FIELDS);
    assert_stops(build(world.controller().strict()), REPLACED_FIELDS).await;
}

#[tokio::test]
async fn a_layer_that_forgot_to_register_warns_once_and_starts_no_watch() {
    const WARNING: &str = "forgetful never called `Declaration::register`";
    let world = World::new().await;
    let build = |controller: Controller<Foo>| {
        let declaration = Declaration::new("forgetful").watches("keys", Source::<Secret>::new());
        controller.build(ServiceBuilder::new().layer(forgetful(declaration)), mirror)
    };
    serve_two(world, build(world.controller())).await;
    assert_warned_once(WARNING);
    let for_secrets = world.requests(|request| request.resource == "secrets");
    assert_eq!(for_secrets, [""; 0]);
    assert_stops(build(world.controller().strict()), WARNING).await;
}

#[tokio::test]
async fn layers_that_share_a_name_or_register_outside_build_are_not_taken_for_forgetful() {
    let world = World::new().await;
    let on_another_thread = layer_fn(|inner| {
        let apply = move || declared(Declaration::new("on another thread")).layer(inner);
        std::thread::spawn(apply).join().unwrap()
    });
    let lazy = from_fn(|req: Request<Foo>, next: Next<Foo>| {
        let mut next = Some(next);
        let inner = tower::service_fn(move |req| next.take().unwrap().run(req));
        let service = declared(Declaration::new("lazy")).layer(inner);
        service.oneshot(req)
    });
    let stack = ServiceBuilder::new()
        .layer(declared(Declaration::new("twin")))
        .layer(declared(Declaration::new("twin")))
        .layer(lazy)
        .layer(on_another_thread);
    serve_two(world, world.controller().strict().build(stack, mirror)).await;
}

#[tokio::test]
async fn a_trial_accepts_a_strict_controller() {
    let operator = |client| {
        let controller = Controller::<Foo>::new("operator", client).strict();
        let stack = ServiceBuilder::new().layer(RetryLayer::new());
        Ok(controller.build(stack, no_handler)?.into_operator())
    };
    let primary = Foo::new("a", FooSpec::default());
    let tried = Trial::new().pass(operator, &primary).await.unwrap();
    assert_eq!(tried.result.unwrap(), Action::Done);
}

#[tokio::test]
async fn a_misspelt_name_in_a_rule_warns_once_and_is_refused_when_strict() {
    let world = World::new().await;
    let build = |controller: Controller<Foo>, layer| {
        let stack = stack_of(layer).layer(FinalizerLayer::new(FINALIZER));
        controller.build(stack, mirror)
    };
    let hold = || Declaration::new("hold");
    let suggestion = "did you mean \"FinalizerLayer\"";

    let lenient = build(world.controller(), hold().below("FinaliserLayer", ""));
    serve_two(world, lenient).await;
    assert_warned_once(suggestion);

    let strict = || world.controller().strict();
    for name in ["FinaliserLayer", "finalizerlayer", "Finalizer"] {
        assert_refused(build(strict(), hold().above(name, "")), suggestion);
        assert_refused(build(strict(), hold().below(name, "")), suggestion);
    }
    // These name a layer that is present, one that is absent, and one that resembles only `hold`.
    for name in [layers::finalizer::NAME, layers::retry::NAME, "hold2"] {
        assert!(build(strict(), hold().above(name, "")).is_ok(), "{name}");
    }
}

#[tokio::test]
async fn no_built_in_layers_name_is_taken_for_a_misspelling_of_another() {
    let world = World::new().await;
    let names = [
        layers::events::NAME,
        layers::finalizer::NAME,
        layers::metrics::NAME,
        layers::own_events::NAME,
        layers::rate_limit::NAME,
        layers::read_after_write::NAME,
        layers::retry::NAME,
        layers::status::NAME,
        layers::trace::NAME,
        layers::workflow::NAME,
    ];
    for named in names {
        for present in names {
            let stack = stack_of(Declaration::new("audit").above(named, ""))
                .layer(declared(Declaration::new(present)));
            let built = world.controller().strict().build(stack, no_handler);
            assert!(built.is_ok(), "{built:?}");
        }
    }
}

#[tokio::test]
async fn a_strict_controller_runs_a_correct_stack_of_all_the_built_in_layers() {
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("settings", (), |object: &Foo, ()| {
        config_map(&object.name_any(), &object.spec.value)
    });
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RateLimitLayer::new(100, MS))
        .layer(RetryLayer::new())
        .layer(EventsLayer::new())
        .layer(StatusLayer::new())
        .layer(FinalizerLayer::new(FINALIZER))
        .layer(flow);
    let strict = || world.controller_of::<Foo>().strict();
    let finished = strict().build_service(stack.service(Handler::new(no_handler)));
    let built = strict().build(stack, no_handler);
    for (pipeline, name) in [(built, "a"), (finished, "b")] {
        let running = launch(pipeline, "");
        world.create(name).await;
        world.ready(name).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn the_rules_watches_and_permissions_of_a_wrapped_layer_count() {
    let world = World::new().await;
    let timeout = Declaration::new("timeout")
        .below(layers::retry::NAME, "time-outs would not be retried")
        .watches("key", Source::<Secret>::new().one("key"))
        .uses(Right::of::<Service>(&["delete"]))
        .wrap(TimeoutLayer::new(HOUR));

    let harmful = ServiceBuilder::new()
        .layer(timeout.clone())
        .layer(RetryLayer::new());
    let error = world.controller().build(harmful, no_handler).unwrap_err();
    assert_says(&error, ErrorKind::Config, &["timeout is above RetryLayer"]);

    let count_keys = |object: Arc<Foo>, cx: Context| async move {
        let keys = cx.list::<Secret>().related_by("key").await?;
        show(&object, &cx, keys.len().to_string()).await
    };
    let stack = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .layer(timeout);
    let running = world.start(world.controller().strict(), stack, count_keys);
    world.create("a").await;
    world.shows("a", "0").await;
    let key = Secret {
        metadata: named("key"),
        ..Default::default()
    };
    world.post(key).await;
    world.shows("a", "1").await;

    let granted = granted(&running.operator).join("\n");
    assert!(granted.contains("secrets get,list,watch"), "{granted}");
    assert!(granted.contains("services delete"), "{granted}");
}
