//! Records each call of a webhook in a span, in metrics, and for the inspector.

use std::{
    collections::{BTreeMap, VecDeque},
    error::Error as StdError,
};

use http::HeaderMap;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::{Span, field::Empty};

use crate::{
    telemetry::{TraceParent, record_failure, truncate, truncated_error},
    webhook::endpoint::{Accepted, Answer},
};

const REVIEWS: &str = "lapstrake_webhook_reviews_total";
const DURATION: &str = "lapstrake_webhook_duration_seconds";

/// The outcomes that mean that a webhook could not do its job.
const FAULTS: [&str; 3] = ["failed", "malformed", "abandoned"];

/// The inspector shows this many of a webhook's latest denials and faults.
const MAX_REMEMBERED: usize = 20;

/// A name or a reason is recorded with at most this many bytes.
const MAX_TEXT_BYTES: usize = 1024;

/// What is recorded in place of a text that may quote a Secret.
const WITHHELD: &str = "(withheld, because it may quote the Secret)";

/// What one webhook has done since the operator started.
pub(crate) struct Activity {
    pub(super) path: String,
    duration: metrics::Histogram,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    /// How many calls have had each outcome.
    counts: BTreeMap<&'static str, u64>,
    /// The latest calls that have a reason, oldest first. Allowed writes would soon push them out.
    refusals: VecDeque<Record>,
}

#[derive(Clone)]
struct Record {
    began: Instant,
    operation: &'static str,
    subject: String,
    user: String,
    outcome: &'static str,
    reason: Option<String>,
}

/// A call that is in progress. It is recorded when it is dropped, as `abandoned` if the client has
/// hung up before the answer.
pub(super) struct Call<'a> {
    activity: &'a Activity,
    pub(super) span: Span,
    record: Record,
    is_secret: bool,
}

impl Activity {
    /// Also starts the counters of faults at zero, so that their first rise shows as a rate.
    pub(super) fn new(path: String) -> Self {
        metrics::describe_counter!(REVIEWS, "Calls of each webhook, by their outcome.");
        metrics::describe_histogram!(
            DURATION,
            metrics::Unit::Seconds,
            "The time that a webhook took to answer."
        );
        for outcome in FAULTS {
            count(&path, outcome, 0);
        }
        Self {
            duration: metrics::histogram!(DURATION, "webhook" => path.clone()),
            history: Mutex::default(),
            path,
        }
    }

    /// Opens the span of a call. If the API server is tracing the request, the span links to that.
    pub(super) fn begin(&self, headers: &HeaderMap) -> Call<'_> {
        let span = tracing::info_span!(
            parent: None,
            "review",
            otel.name = format_args!("review {}", self.path),
            otel.kind = "server",
            lapstrake.webhook = self.path,
            lapstrake.webhook.operation = Empty,
            lapstrake.webhook.object = Empty,
            lapstrake.outcome = Empty,
            error = Empty,
            "error.type" = Empty,
        );
        let header = headers
            .get("traceparent")
            .and_then(|text| text.to_str().ok());
        if let Some(request) = header.and_then(TraceParent::parse) {
            request.link_from(&span, "request");
        }
        let record = Record {
            began: Instant::now(),
            operation: "",
            subject: String::new(),
            user: String::new(),
            outcome: "abandoned",
            reason: Some("the client hung up before the answer".into()),
        };
        Call {
            activity: self,
            span,
            record,
            is_secret: false,
        }
    }

    /// Describes the webhook for the inspector, with its latest refusal first.
    pub(crate) fn summary(&self) -> Value {
        let history = self.history.lock();
        let describe = |record: &Record| {
            json!({
                "ago": record.began.elapsed().as_secs_f64(),
                "operation": record.operation,
                "object": record.subject,
                "user": record.user,
                "outcome": record.outcome,
                "reason": record.reason,
            })
        };
        json!({
            "path": self.path,
            "counts": history.counts,
            "refusals": history.refusals.iter().rev().map(describe).collect::<Value>(),
        })
    }
}

impl Call<'_> {
    pub(super) fn describe(&mut self, accepted: &Accepted) {
        self.is_secret = accepted.is_secret;
        self.record.operation = accepted.operation;
        self.record.subject = truncate(accepted.subject.clone(), MAX_TEXT_BYTES);
        self.record.user = truncate(accepted.user.clone(), MAX_TEXT_BYTES);
        self.span
            .record("lapstrake.webhook.operation", accepted.operation)
            .record("lapstrake.webhook.object", &self.record.subject);
    }

    pub(super) fn finish(&mut self, answer: &Answer) {
        self.conclude(answer.outcome, answer.reason.clone());
    }

    /// Records that the request held no review that could be answered.
    pub(super) fn reject(&mut self, reason: &str) {
        self.conclude("malformed", Some(reason.into()));
    }

    /// Records and logs that the webhook has failed, panicked or run out of time.
    pub(super) fn fail(&mut self, error: &(dyn StdError + 'static)) {
        if self.is_secret {
            self.span
                .record("error.type", "_OTHER")
                .record("error", WITHHELD);
        } else {
            record_failure(&self.span, error);
        }
        self.conclude("failed", Some(truncated_error(error)));
        tracing::warn!(error = self.record.reason, "a webhook has failed");
    }

    fn conclude(&mut self, outcome: &'static str, reason: Option<String>) {
        self.record.outcome = outcome;
        self.record.reason = match reason {
            Some(_) if self.is_secret => Some(WITHHELD.into()),
            reason => reason.map(|reason| truncate(reason, MAX_TEXT_BYTES)),
        };
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let Self {
            activity, record, ..
        } = self;
        self.span.record("lapstrake.outcome", record.outcome);
        count(&activity.path, record.outcome, 1);
        activity.duration.record(record.began.elapsed());

        let mut history = activity.history.lock();
        *history.counts.entry(record.outcome).or_default() += 1;
        if record.reason.is_some() {
            if history.refusals.len() >= MAX_REMEMBERED {
                history.refusals.pop_front();
            }
            history.refusals.push_back(record.clone());
        }
    }
}

fn count(path: &str, outcome: &'static str, more: u64) {
    metrics::counter!(REVIEWS, "webhook" => path.to_owned(), "outcome" => outcome).increment(more);
}
