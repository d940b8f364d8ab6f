//! Reads a busy connection in batches, as a network card moderates its interrupts.
//!
//! Waking for each response and each event costs more than the work does, since other processes have emptied
//! the processor's caches meanwhile. So while several writes wait on the server, reading pauses for a small share of
//! the time that the server is taking anyway. With few in flight, or a quick server, there is no pause.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep},
};

/// How many writes must be in flight.
const BUSY: u32 = 2;
/// A pause is the server's time for a write, divided by this. What comes meanwhile waits half of it on average.
const SHARE: u32 = 3;
const LONGEST: Duration = Duration::from_millis(50);
/// Timers are no finer.
const SHORTEST: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Pace(Mutex<Load>);

#[derive(Default)]
struct Load {
    in_flight: u32,
    /// A moving average of how long answers have taken to begin.
    latency: Duration,
}

/// One write, until its answer begins.
pub(super) struct Flight<'a>(&'a Pace, Instant);

impl Pace {
    pub(super) fn begin(&self) -> Flight<'_> {
        self.0.lock().in_flight += 1;
        Flight(self, Instant::now())
    }

    fn pause(&self) -> Option<Duration> {
        let load = self.0.lock();
        Some(load.latency / SHARE).filter(|pause| load.in_flight >= BUSY && *pause >= SHORTEST)
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let mut load = self.0.0.lock();
        load.in_flight -= 1;
        load.latency = (load.latency * 7 + self.1.elapsed().min(LONGEST * SHARE)) / 8;
    }
}

pub(super) struct Paced<T> {
    io: T,
    pace: Arc<Pace>,
    timer: Pin<Box<Sleep>>,
    has_read: bool,
    is_paused: bool,
}

impl<T> Paced<T> {
    pub(super) fn new(io: T, pace: Arc<Pace>) -> Self {
        Self {
            io,
            pace,
            timer: Box::pin(sleep(Duration::ZERO)),
            has_read: false,
            is_paused: false,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Paced<T> {
    /// A pause begins only once all that had come is read, so it never slows a large answer.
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
            let is_drained =
                std::mem::replace(&mut this.has_read, read.is_ready()) && read.is_pending();
            let Some(pause) = is_drained.then(|| this.pace.pause()).flatten() else {
                return read;
            };
            // Takes our waker back from the socket.
            if let read @ Poll::Ready(_) = Pin::new(&mut this.io)
                .poll_read(&mut task::Context::from_waker(task::Waker::noop()), buffer)
            {
                this.has_read = true;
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
        Pin::new(&mut self.io).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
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

    /// How long the second of two messages waits, if it comes 1 ms after the first was read.
    async fn delay(in_flight: usize, latency: Duration) -> Duration {
        let (pace, (ours, mut theirs)) = (Arc::<Pace>::default(), duplex(8));
        for _ in 0..100 {
            let _answered = pace.begin();
            sleep(latency).await;
        }
        let _flights = Vec::from_iter((0..in_flight).map(|_| pace.begin()));
        let mut ours = Paced::new(ours, pace.clone());
        theirs.write_all(&[1, 2]).await.unwrap();
        let began = Instant::now();
        assert_eq!(
            (ours.read_u16().await.unwrap(), began.elapsed()),
            (0x0102, Duration::ZERO)
        );
        let (read, sent) = tokio::join!(biased; ours.read_u8(), async {
            sleep(SHORTEST).await;
            theirs.write_u8(3).await.map(|()| Instant::now())
        });
        assert_eq!(read.unwrap(), 3);
        sent.unwrap().elapsed()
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
