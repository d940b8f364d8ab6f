//! Records each reconcile and its writes, so that the demo can print them.

use std::sync::mpsc;

use lapstrake::{error_chain, prelude::*};
use tokio::{sync::watch, time::timeout};

use super::page::WebPage;

/// How long no reconcile must have started or ended before the journal is printed.
const QUIET_PERIOD: Duration = Duration::from_millis(250);

/// A log of reconciles, which the operator writes and the demo prints. Clones share one log.
#[derive(Clone, Default)]
pub(crate) struct Journal {
    entries: watch::Sender<Entries>,
}

#[derive(Default)]
struct Entries {
    /// The lines that have not been printed yet.
    lines: Vec<String>,
    /// The number of reconciles that are running.
    in_flight: usize,
}

impl Journal {
    /// Runs one reconcile, and records its triggers, writes and outcome. `from_fn` turns this
    /// function into a layer.
    pub(crate) async fn record(self, req: Request<WebPage>, next: Next<WebPage>) -> Result<Action> {
        let heading = format!("pass over {} ({})", req.object().name_any(), req.triggers());

        // The lines about writes are held back, so that they can follow the reconcile's outcome.
        let (sender, write_lines) = mpsc::channel();
        req.context().on_write(move |write, result| {
            let outcome = match result {
                Ok(written) => format!("{:?}", written.outcome()),
                Err(error) => error.to_string(),
            };
            _ = sender.send(format!("    {write}: {outcome}"));
        });

        self.entries.send_modify(|entries| entries.in_flight += 1);
        let result = next.run(req).await;
        let outcome = match &result {
            Ok(action) => format!("{action:?}"),
            Err(error) => error_chain(&**error),
        };
        self.entries.send_modify(|entries| {
            entries.in_flight -= 1;
            entries.lines.push(format!("  {heading}: {outcome}"));
            entries.lines.extend(write_lines.try_iter());
        });
        result
    }

    /// Waits until the operator is quiet, and then prints what has been recorded since last time.
    ///
    /// Each write comes back from the watch a moment later as an echo. Waiting lets the demo show
    /// those echoes under the step that caused them.
    pub(crate) async fn print(&self) {
        let mut changes = self.entries.subscribe();
        loop {
            let is_quiet = timeout(QUIET_PERIOD, changes.changed()).await.is_err();
            if is_quiet && changes.borrow().in_flight == 0 {
                break;
            }
        }
        self.entries.send_modify(|entries| {
            for line in entries.lines.drain(..) {
                println!("{line}");
            }
        });
    }

    /// Prints reconciles as they happen, for ever.
    pub(crate) async fn follow(&self) -> ! {
        loop {
            self.print().await;
        }
    }
}
