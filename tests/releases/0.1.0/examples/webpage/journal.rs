//! Writes down each pass and its writes, for the demo to print.

use lapstrake::{error_chain, prelude::*};
use tokio::sync::watch;

use crate::page::WebPage;

#[derive(Clone, Default)]
pub(crate) struct Journal(watch::Sender<Entries>);

#[derive(Default)]
struct Entries {
    lines: Vec<String>,
    in_flight: usize,
}

impl Journal {
    /// The body of a layer.
    pub(crate) async fn record(self, req: Request<WebPage>, next: Next<WebPage>) -> Result<Action> {
        let heading = format!("pass over {} ({})", req.object().name_any(), req.triggers());
        let (log, writes) = std::sync::mpsc::channel();
        req.context().on_write(move |write, result| {
            let outcome = result.map_or_else(|error| error.to_string(), |written| format!("{:?}", written.outcome()));
            _ = log.send(format!("    {write}: {outcome}"));
        });
        self.0.send_modify(|entries| entries.in_flight += 1);
        let result = next.run(req).await;
        let outcome = result.as_ref().map_or_else(|error| error_chain(&**error), |action| format!("{action:?}"));
        self.0.send_modify(|entries| {
            entries.in_flight -= 1;
            entries.lines.push(format!("  {heading}: {outcome}"));
            entries.lines.extend(writes.try_iter());
        });
        result
    }

    /// Waits for a lull, so that echoes are shown with the step that caused them, and prints what has happened.
    pub(crate) async fn print(&self) {
        const LULL: Duration = Duration::from_millis(250);
        let mut changes = self.0.subscribe();
        while tokio::time::timeout(LULL, changes.changed()).await.is_ok() || changes.borrow().in_flight > 0 {}
        self.0.send_modify(|entries| entries.lines.drain(..).for_each(|line| println!("{line}")));
    }

    /// Prints passes as they come, for ever.
    pub(crate) async fn follow(&self) -> ! {
        loop {
            self.print().await;
        }
    }
}
