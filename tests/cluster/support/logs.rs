//! Each test runs on a thread of its own, with all its tasks, so the thread's log is the test's.

use std::{cell::RefCell, io, sync::Once};

use tracing_subscriber::EnvFilter;

thread_local!(static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.extend(bytes));
        // Shown when the test fails.
        print!("{}", String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the log afresh.
pub(crate) fn capture() {
    LOG.with_borrow_mut(Vec::clear);
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let log = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new("info,lapstrake=trace"))
            .with_ansi(false);
        // A test of the library's own set-up has installed that.
        _ = log
            .with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE)
            .with_writer(|| ThreadLog)
            .try_init();
    });
}

/// The lines logged so far that hold `text`.
pub(crate) fn logged(text: &str) -> Vec<String> {
    LOG.with_borrow(|log| {
        String::from_utf8_lossy(log)
            .lines()
            .filter(|line| line.contains(text))
            .map(Into::into)
            .collect()
    })
}

/// The same of warnings alone. The line that closes a failed span has its error too.
pub(crate) fn warned(text: &str) -> Vec<String> {
    logged(text)
        .into_iter()
        .filter(|line| line.contains(" WARN "))
        .collect()
}

pub(crate) async fn until_logged(text: &str) -> String {
    lapstrake::testkit::eventually(text, || async { logged(text).pop().ok_or("not logged") })
        .await
        .unwrap()
}
