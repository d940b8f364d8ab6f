//! Saves CPU time by reading a busy connection in batches.
//!
//! Waking the process for each response and each watch event costs more than handling it, because
//! other processes have evicted our data from the CPU's caches in the meantime. While several
//! writes are waiting for the API server, reading therefore pauses for a fraction of the time that
//! the server takes to answer anyway. There is no pause if few writes are in flight, or if the
//! server is fast.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{self, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep},
};

/// Reading pauses only while at least this many writes are in flight.
const MIN_WRITES_IN_FLIGHT: u32 = 2;
/// A pause lasts for the average latency of a write, divided by this number. Data that arrives
/// during a pause is delayed by half of the pause, on average.
const LATENCY_DIVISOR: u32 = 3;
const MAX_PAUSE: Duration = Duration::from_millis(50);
/// A shorter pause is skipped, because tokio's timers have a resolution of one millisecond.
const MIN_PAUSE: Duration = Duration::from_millis(1);

/// Measures the writes on one connection, and decides how long reading from it should pause.
#[derive(Default)]
pub(super) struct Pace {
    load: Mutex<Load>,
    socket_writes: AtomicU64,
}

#[derive(Default)]
struct Load {
    /// The number of writes that are waiting for their response's headers.
    in_flight: u32,
    /// An exponential moving average of how long writes have waited for their response's headers.
    latency: Duration,
}

/// Counts one write request as in flight. Dropping this guard records the write's latency.
pub(super) struct InFlightWrite<'a> {
    pace: &'a Pace,
    started_at: Instant,
}

impl Pace {
    /// Records that a write request is being sent. Drop the guard when the response's headers
    /// arrive.
    pub(super) fn begin_write(&self) -> InFlightWrite<'_> {
        self.load.lock().in_flight += 1;
        InFlightWrite {
            pace: self,
            started_at: Instant::now(),
        }
    }

    /// Returns how many times the connection has tried to write to its socket.
    pub(super) fn socket_writes(&self) -> u64 {
        self.socket_writes.load(Ordering::SeqCst)
    }

    /// Returns how long reading should pause under the current load, or `None` for no pause.
    fn pause(&self) -> Option<Duration> {
        let load = self.load.lock();
        let pause = load.latency / LATENCY_DIVISOR;
        let should_pause = load.in_flight >= MIN_WRITES_IN_FLIGHT && pause >= MIN_PAUSE;
        should_pause.then_some(pause)
    }
}

impl Drop for InFlightWrite<'_> {
    fn drop(&mut self) {
        let mut load = self.pace.load.lock();
        load.in_flight -= 1;
        // Capping each sample keeps every pause within `MAX_PAUSE`.
        let sample = self.started_at.elapsed().min(MAX_PAUSE * LATENCY_DIVISOR);
        load.latency = (load.latency * 7 + sample) / 8;
    }
}

/// A socket whose reads pause for as long as its [`Pace`] says. Writing to it never pauses.
///
/// A pause begins only after all the data that had arrived has been read, so a large response that
/// keeps arriving is not slowed down.
pub(super) struct Paced<T> {
    io: T,
    pace: Arc<Pace>,
    /// The timer that ends the current pause. It is reused for every pause.
    timer: Pin<Box<Sleep>>,
    /// Whether the latest read from `io` completed, rather than having to wait.
    last_read_was_ready: bool,
    is_paused: bool,
}

impl<T> Paced<T> {
    pub(super) fn new(io: T, pace: Arc<Pace>) -> Self {
        Self {
            io,
            pace,
            timer: Box::pin(sleep(Duration::ZERO)),
            last_read_was_ready: false,
            is_paused: false,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Paced<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            if this.is_paused {
                ready!(this.timer.as_mut().poll(task));
                this.is_paused = false;
            }

            let read = Pin::new(&mut this.io).poll_read(task, buffer);
            let is_end_of_batch = this.last_read_was_ready && read.is_pending();
            this.last_read_was_ready = read.is_ready();
            if !is_end_of_batch {
                return read;
            }
            let Some(pause) = this.pace.pause() else {
                return read;
            };

            // The pending read registered this task's waker with the socket, so new data would wake
            // the task during the pause. Polling again with a no-op waker replaces that
            // registration. If data has arrived between the two polls, it is returned at once.
            let mut no_wake = task::Context::from_waker(task::Waker::noop());
            let read = Pin::new(&mut this.io).poll_read(&mut no_wake, buffer);
            if read.is_ready() {
                this.last_read_was_ready = true;
                return read;
            }
            this.timer.as_mut().reset(Instant::now() + pause);
            this.is_paused = true;
        }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Paced<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.pace.socket_writes.fetch_add(1, Ordering::SeqCst);
        Pin::new(&mut self.io).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pace.socket_writes.fetch_add(1, Ordering::SeqCst);
        Pin::new(&mut self.io).poll_write_vectored(task, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(task)
    }

    fn poll_shutdown(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(task)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    /// Returns how long a message waits to be read if it arrives 1 ms after the previous message
    /// was read, while `in_flight` writes are waiting and earlier writes have each taken `latency`.
    async fn delay(in_flight: usize, latency: Duration) -> Duration {
        let pace = Arc::<Pace>::default();
        for _ in 0..100 {
            let _answered = pace.begin_write();
            sleep(latency).await;
        }
        let _waiting = Vec::from_iter((0..in_flight).map(|_| pace.begin_write()));
        let (client, mut server) = duplex(8);
        let mut client = Paced::new(client, pace.clone());

        // The first message is never delayed.
        server.write_all(&[1, 2]).await.unwrap();
        let began = Instant::now();
        assert_eq!(client.read_u16().await.unwrap(), 0x0102);
        assert_eq!(began.elapsed(), Duration::ZERO);

        let send_later = async {
            sleep(MIN_PAUSE).await;
            server.write_u8(3).await.unwrap();
            Instant::now()
        };
        let (read, sent_at) = tokio::join!(biased; client.read_u8(), send_later);
        assert_eq!(read.unwrap(), 3);
        sent_at.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn reading_pauses_only_while_writes_wait_and_for_a_bounded_share_of_their_time() {
        for (in_flight, latency, expected) in [
            (0, 30, 0),
            (1, 30, 0),
            (2, 2, 0),
            (2, 30, 9),
            (16, 30_000, 49),
        ] {
            let delay = delay(in_flight, Duration::from_millis(latency)).await;
            assert_eq!(
                delay,
                Duration::from_millis(expected),
                "{in_flight} at {latency} ms"
            );
        }
    }
}
