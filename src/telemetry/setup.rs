//! Configures logging and OTLP trace export from environment variables.

use std::io::IsTerminal;

use opentelemetry::{InstrumentationScope, trace::TracerProvider};
use opentelemetry_sdk::trace::{BatchSpanProcessor, SdkTracerProvider};
use tokio::runtime::Runtime;
use tracing::{Metadata, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{FilterExt, filter_fn},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use super::{
    export::Conventions,
    fields::QuickFields,
    otlp,
    variables::{Variable, invalid_variable, otlp_variable, variable, variable_is},
};
use crate::{
    error::{Error, ErrorKind},
    util::install_crypto_provider,
};

/// A span that declares this field is left out of logs unless `RUST_LOG` enables `debug`.
const DETAIL_FIELD: &str = "lapstrake.detail";

/// Keeps trace export running.
///
/// Dropping the guard sends the spans that are still queued, which blocks for up to 5 s, and then
/// ends the export.
#[derive(Debug)]
#[must_use = "dropping it ends the export"]
pub struct Guard(Option<Export>);

/// A running export of spans to a collector.
#[derive(Debug)]
struct Export {
    provider: SdkTracerProvider,
    /// The runtime on which the gRPC exporter does its I/O. Using the program's runtime could
    /// deadlock: if that runtime has one thread, a flush would block the thread that has to send
    /// the spans.
    runtime: Runtime,
}

/// Installs a global `tracing` subscriber that writes logs and exports traces.
///
/// [`logs`] and [`layer`] describe the two halves, and the environment variables that configure
/// them. Keep the returned guard until the program ends.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if `RUST_LOG` or `LAPSTRAKE_LOG_FORMAT` is malformed, or if the
/// program already has a global subscriber. In the last case, add [`layer`] to that subscriber instead.
pub fn init() -> Result<Guard, Error> {
    let (export, guard) = layer()?;
    // If traces are not exported, `export` is a `None` layer, which has no filter. Installing it
    // would make tracing create every span, including those that the log filter rejects.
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

/// Returns a `tracing` layer that writes logs to standard error.
///
/// `RUST_LOG` selects the lines, by default those at `info` and above. `LAPSTRAKE_LOG_FORMAT` is
/// `text`, which is the default, or `json`.
///
/// A line that is logged during a reconcile includes the fields of the reconcile's `pass` span,
/// with the trace id if traces are exported. If `RUST_LOG` enables `debug` for any target, lines
/// also include the spans that declare the field `lapstrake.detail`, such as those of writes and
/// of workflow nodes.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if `RUST_LOG` or `LAPSTRAKE_LOG_FORMAT` is malformed.
pub fn logs<S: Subscriber + for<'a> LookupSpan<'a>>() -> Result<impl Layer<S>, Error> {
    let rust_log = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .parse(variable("RUST_LOG").unwrap_or_default())
        .map_err(|error| {
            invalid_variable("RUST_LOG", error)
                .remedy("write levels and targets, as in `info,lapstrake=debug`")
        })?;

    // The `pass` span is enabled whatever `RUST_LOG` says, so that a warning names its object even
    // under `RUST_LOG=warn`.
    let pass_spans = filter_fn(|metadata| metadata.is_span() && metadata.name() == "pass")
        .with_max_level_hint(LevelFilter::INFO);

    // The fields of an enabled span are formatted even if nothing is logged inside it. Most spans
    // are detail spans, so disabling those saves most of that work.
    let shows_details = rust_log.max_level_hint() > Some(LevelFilter::INFO);
    let detail_filter = filter_fn(move |metadata| shows_details || !is_detail_span(metadata))
        .with_max_level_hint(LevelFilter::TRACE);

    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let format = variable("LAPSTRAKE_LOG_FORMAT").map(|format| format.to_lowercase());
    let log = match format.as_deref() {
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
            let error = invalid_variable("LAPSTRAKE_LOG_FORMAT", format!("it is {other:?}"));
            return Err(error.remedy("set `text` or `json`"));
        }
    };
    Ok(log.with_filter(rust_log.and(detail_filter).or(pass_spans)))
}

fn is_detail_span(metadata: &Metadata<'_>) -> bool {
    metadata.is_span() && metadata.fields().field(DETAIL_FIELD).is_some()
}

/// Returns a `tracing` layer that exports spans at `info` and above over OTLP, and a guard that
/// keeps the export running.
///
/// The standard `OTEL_*` environment variables configure the export. If they set no endpoint, the
/// layer does nothing. Use this function in place of [`init`] if your program builds its own
/// subscriber:
///
/// ```no_run
/// use tracing_subscriber::prelude::*;
///
/// let (export, _telemetry) = lapstrake::telemetry::layer()?;
/// tracing_subscriber::registry()
///     .with(export)
///     .with(tracing_subscriber::fmt::layer())
///     .init();
/// # Ok::<_, lapstrake::Error>(())
/// ```
///
/// Finished spans wait in a queue of `OTEL_BSP_MAX_QUEUE_SIZE` entries, 2,048 by default, and
/// another thread sends them. If the collector cannot keep up, spans are dropped with a warning.
///
/// # Errors
///
/// No value of an `OTEL_*` variable is an error. An unsupported protocol gets a warning on standard
/// error, and the default. An endpoint or a certificate that cannot be used gets a warning, and no export.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> Result<(impl Layer<S>, Guard), Error> {
    let guard = start_export_or_warn();
    let layer = guard.0.as_ref().map(|export| {
        let scope = InstrumentationScope::builder("lapstrake")
            .with_version(env!("CARGO_PKG_VERSION"))
            .build();
        tracing_opentelemetry::layer()
            .with_tracer(export.provider.tracer_with_scope(scope))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(LevelFilter::INFO)
    });
    Ok((layer, guard))
}

/// Starts exporting spans, unless the environment disables export, sets no endpoint, or sets something
/// that cannot be used. Platforms inject these variables, so none of them may stop the operator.
fn start_export_or_warn() -> Guard {
    if variable_is("OTEL_SDK_DISABLED", "true") || variable_is("OTEL_TRACES_EXPORTER", "none") {
        return Guard(None);
    }
    let Some(endpoint) = otlp_variable("ENDPOINT") else {
        return Guard(None);
    };
    // The program has no subscriber yet, so this one logs the warnings, including those of the SDK.
    let log = tracing_subscriber::registry().with(logs().ok());
    tracing::subscriber::with_default(log, || {
        let export = start_export(&endpoint);
        let warn = |error: &Error| tracing::warn!(%error, "no traces will be exported");
        Guard(export.inspect_err(warn).ok())
    })
}

fn start_export(endpoint: &Variable) -> Result<Export, Error> {
    install_crypto_provider();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("otlp")
        .enable_all()
        .build()
        .map_err(|error| otlp::cannot_export(&error))?;
    let exporter = {
        let _entered = runtime.enter();
        otlp::exporter(endpoint)
    };
    let exporter = match exporter {
        Ok(exporter) => exporter,
        Err(error) => {
            // Dropping a runtime would panic if the caller is inside another runtime.
            runtime.shutdown_background();
            return Err(error);
        }
    };
    let processor = Conventions {
        inner: BatchSpanProcessor::builder(exporter).build(),
    };
    let provider = SdkTracerProvider::builder()
        .with_span_processor(processor)
        .build();
    Ok(Export { provider, runtime })
}

impl Drop for Guard {
    fn drop(&mut self) {
        let Some(Export { provider, runtime }) = self.0.take() else {
            return;
        };
        if let Err(error) = provider.shutdown() {
            tracing::warn!(%error, "the last spans may not have reached the collector");
        }
        runtime.shutdown_background();
    }
}
