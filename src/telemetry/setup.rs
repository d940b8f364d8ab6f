//! Logs and OTLP export, as the environment asks for them.

use std::{env, io::IsTerminal};

use opentelemetry::{InstrumentationScope, trace::TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithTonicConfig, tonic_types::transport::ClientTlsConfig};
use opentelemetry_sdk::trace::{BatchSpanProcessor, SdkTracerProvider};
use tokio::runtime::Runtime;
use tracing::{Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{FilterExt, filter_fn},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use super::{export::Conventions, fields::QuickFields};
use crate::error::{Error, ErrorKind, error_chain};

/// Sends the spans that are still queued when it is dropped, which blocks for up to 5 s.
#[derive(Debug)]
#[must_use = "dropping it ends the export"]
pub struct Guard(Option<(SdkTracerProvider, Runtime)>);

/// Installs [`logs`] and [`layer`] as the program's subscriber.
pub fn init() -> Result<Guard, Error> {
    let (export, guard) = layer()?;
    // Beside a layer that has no filter, even an absent one, every span is made and none can be left out.
    let installed = match guard.0 {
        Some(_) => tracing_subscriber::registry()
            .with(export)
            .with(logs()?)
            .try_init(),
        None => tracing_subscriber::registry().with(logs()?).try_init(),
    };
    installed.map_err(|error| {
        Error::cannot(ErrorKind::Config, "set up", "telemetry", error)
            .remedy("add `telemetry::layer()` to that subscriber")
    })?;
    Ok(guard)
}

/// Writes logs to standard error. `RUST_LOG` says which, by default `info` and above, and `LAPSTRAKE_LOG_FORMAT` is
/// `text` or `json`. A line from within a pass names the pass, and its trace if traces are exported. From `debug` on
/// it also names the node and the write.
pub fn logs<S: Subscriber + for<'a> LookupSpan<'a>>() -> Result<impl Layer<S>, Error> {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let filter = filter
        .parse(variable("RUST_LOG").unwrap_or_default())
        .map_err(|error| {
            refuse("RUST_LOG", error)
                .remedy("write levels and targets, as in `info,lapstrake=debug`")
        })?;
    let passes = filter_fn(|span| span.is_span() && span.name() == "pass")
        .with_max_level_hint(LevelFilter::INFO);
    // A span is formatted whether or not anything is logged in it, and these two sorts are most of them.
    let is_detailed = filter.max_level_hint() > Some(LevelFilter::INFO);
    let is_detail = |span: &tracing::Metadata<'_>| {
        span.is_span() && span.fields().field("lapstrake.detail").is_some()
    };
    let details = filter_fn(move |span| is_detailed || !is_detail(span));
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let log = match variable("LAPSTRAKE_LOG_FORMAT")
        .map(|format| format.to_lowercase())
        .as_deref()
    {
        None | Some("text") => {
            let is_coloured = std::io::stderr().is_terminal() && variable("NO_COLOR").is_none();
            log.with_ansi(is_coloured).fmt_fields(QuickFields).boxed()
        }
        Some("json") => log
            .json()
            .flatten_event(true)
            .with_current_span(false)
            .boxed(),
        Some(other) => {
            return Err(refuse("LAPSTRAKE_LOG_FORMAT", format!("it is {other:?}"))
                .remedy("set `text` or `json`"));
        }
    };
    Ok(log.with_filter(
        filter
            .and(details.with_max_level_hint(LevelFilter::TRACE))
            .or(passes),
    ))
}

/// Exports spans at `info` and above over OTLP, as the standard `OTEL_*` variables say. With no endpoint set it does
/// nothing. For a program with a subscriber of its own:
///
/// ```no_run
/// use tracing_subscriber::prelude::*;
///
/// let (export, _telemetry) = lapstrake::telemetry::layer()?;
/// tracing_subscriber::registry().with(export).with(tracing_subscriber::fmt::layer()).init();
/// # Ok::<_, lapstrake::Error>(())
/// ```
///
/// Spans wait in a queue of `OTEL_BSP_MAX_QUEUE_SIZE`, 2,048 by default, and are sent from another thread. If the
/// collector cannot keep up they are dropped, with a warning.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> Result<(impl Layer<S>, Guard), Error> {
    let guard = Guard(start()?);
    let export = guard.0.as_ref().map(|(provider, _)| {
        let scope = InstrumentationScope::builder("lapstrake")
            .with_version(env!("CARGO_PKG_VERSION"))
            .build();
        let export = tracing_opentelemetry::layer().with_tracer(provider.tracer_with_scope(scope));
        export
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(LevelFilter::INFO)
    });
    Ok((export, guard))
}

fn start() -> Result<Option<(SdkTracerProvider, Runtime)>, Error> {
    let is =
        |name, value: &str| variable(name).is_some_and(|text| text.eq_ignore_ascii_case(value));
    let is_off = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
    let Some((name, endpoint)) = otlp_variable("ENDPOINT").filter(|_| !is_off) else {
        return Ok(None);
    };
    // The value is not quoted, since a URL may hold a password.
    let url = endpoint.parse::<http::Uri>().ok().filter(|url| {
        let has_bad_port = url
            .authority()
            .is_some_and(|at| at.port().is_none() && !at.as_str().ends_with(at.host()));
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|host| !host.is_empty())
            && !has_bad_port
    });
    let url = url.ok_or_else(|| {
        refuse(&name, "it is not an HTTP URL").remedy("write one such as http://collector:4318")
    })?;
    let is_grpc = match otlp_variable("PROTOCOL") {
        Some((_, protocol)) if protocol == "grpc" => true,
        Some((name, protocol)) if protocol != "http/protobuf" => {
            return Err(refuse(&name, format!("it is {protocol:?}"))
                .remedy("set `grpc` or `http/protobuf`"));
        }
        _ => false,
    };

    crate::util::choose_cryptography();
    let fail = |error: &(dyn std::error::Error + 'static)| {
        Error::cannot(ErrorKind::Config, "export", "traces", error_chain(error))
    };
    // gRPC needs a runtime. On the program's own, a flush that blocks its only thread would wait for itself.
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder
        .worker_threads(1)
        .thread_name("otlp")
        .enable_all()
        .build()
        .map_err(|error| fail(&error))?;
    let exporter = {
        let _entered = runtime.enter();
        let grpc = || SpanExporter::builder().with_tonic();
        match (is_grpc, url.scheme_str()) {
            (true, Some("https")) => grpc()
                .with_tls_config(ClientTlsConfig::new().with_native_roots())
                .build(),
            (true, _) => grpc().build(),
            (false, _) => SpanExporter::builder().with_http().build(),
        }
    };
    match exporter {
        Ok(exporter) => {
            let processor = Conventions(BatchSpanProcessor::builder(exporter).build());
            Ok(Some((
                SdkTracerProvider::builder()
                    .with_span_processor(processor)
                    .build(),
                runtime,
            )))
        }
        Err(error) => {
            runtime.shutdown_background();
            Err(fail(&error))
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name)
        .ok()
        .map(|text| text.trim().to_owned())
        .filter(|text| !text.is_empty())
}

/// The name and value of the setting for traces, or else of the general one.
fn otlp_variable(setting: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{setting}"));
    names
        .into_iter()
        .find_map(|name| variable(&name).map(|value| (name, value)))
}

fn refuse(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::cannot(ErrorKind::Config, "use", name, cause)
}

impl Drop for Guard {
    fn drop(&mut self) {
        let Some((provider, runtime)) = self.0.take() else {
            return;
        };
        if let Err(error) = provider.shutdown() {
            tracing::warn!(%error, "the last spans may not have reached the collector");
        }
        runtime.shutdown_background();
    }
}
