//! The machine that a replay runs on. It has addresses and a clock, but no memory.
//!
//! The job's accesses run one after another, and the host never runs ahead of them. Copies in each
//! direction run in parallel with them, and delay only the work that waits for a copy. An object is written
//! when it is allocated, and read at each use or, if it has no use, before it is freed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Speeds;
use crate::backend::limits::Room;
use crate::backend::numa::NodeChain;
use crate::backend::{Backend, Event, Fingerprint, Signal, Spec};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

/// More than any trace needs of either tier.
pub(super) const UNLIMITED: Bytes = Bytes(1 << 50);

pub(super) struct ReplayMachine {
    spec: Spec,
    /// The link's speed in bytes a second.
    link: f64,
    /// The fast tier's speed in bytes a second.
    fast: f64,
    clock: Arc<Mutex<Clock>>,
    next_address: Mutex<u64>,
    pub chain: Option<Arc<dyn NodeChain>>,
}

/// The simulated time of the host and of each stream, in seconds.
struct Clock {
    host: f64,
    streams: Vec<f64>,
}

impl Clock {
    fn tail(&mut self, stream: Stream) -> &mut f64 {
        let tail = &mut self.streams[stream.0 as usize];
        *tail = tail.max(self.host);
        tail
    }
}

impl ReplayMachine {
    pub fn new(fast_name: &'static str, granularity: Bytes, speeds: Speeds) -> Self {
        let spec = Spec {
            name: "a replay".into(),
            kind: "replay",
            fast_name,
            fast_total: UNLIMITED,
            slow_total: UNLIMITED,
            granularity,
            shares_pages: true,
        };
        let clock = Arc::new(Mutex::new(Clock { host: 0.0, streams: vec![0.0] }));
        let (link, fast) = (speeds.link.0 as f64, speeds.fast.0 as f64);
        Self { spec, link, fast, clock, next_address: Mutex::new(0), chain: None }
    }

    /// Runs `seconds` of the job's work on `stream`.
    pub fn work(&self, stream: Stream, seconds: f64) {
        let mut clock = self.clock.lock();
        clock.host = *clock.tail(stream) + seconds;
    }

    pub fn now(&self) -> f64 {
        self.clock.lock().host
    }

    fn addresses(&self, len: Bytes, align: Bytes) -> Result<Addr> {
        let mut next = self.next_address.lock();
        let start = (*next + 1).next_multiple_of(align.0);
        if start > 1 << 62 {
            return Err(Error::backend("the replay", "the trace has used up all addresses"));
        }
        *next = start + len.0;
        Ok(Addr(start))
    }
}

struct ClockEvent {
    time: f64,
    clock: Arc<Mutex<Clock>>,
}

impl Signal for ClockEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        let mut clock = self.clock.lock();
        let tail = clock.tail(stream);
        *tail = tail.max(self.time);
        Ok(())
    }

    fn is_done(&self) -> Result<bool> {
        Ok(self.time <= self.clock.lock().host)
    }

    fn synchronize(&self) -> Result<()> {
        let host = &mut self.clock.lock().host;
        *host = host.max(self.time);
        Ok(())
    }

    fn observe(&self) -> Result<Duration> {
        Ok(Duration::try_from_secs_f64(self.time).unwrap_or(Duration::MAX))
    }
}

/// A fingerprint that never finds a change: in a replay, only the announced writes happen.
struct Unchanged;

impl Fingerprint for Unchanged {
    fn take(&mut self, _of: Span, _stream: Stream) -> Result<()> {
        Ok(())
    }

    fn copy_if_changed(&mut self, _from: Span, _to: Addr, _stream: Stream) -> Result<()> {
        Ok(())
    }
}

impl Backend for ReplayMachine {
    fn is_model(&self) -> bool {
        true
    }

    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn chain(&self) -> Option<Arc<dyn NodeChain>> {
        self.chain.clone()
    }

    fn fast_free(&self) -> Result<Bytes> {
        Ok(UNLIMITED)
    }

    fn slow_room(&self) -> Room {
        Room { free: UNLIMITED, total: UNLIMITED, source: "a replay" }
    }

    fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr> {
        self.addresses(len, page)
    }

    fn unreserve(&self, _span: Span) -> Result<()> {
        Ok(())
    }

    fn commit(&self, _span: Span, _page: Bytes) -> Result<bool> {
        Ok(true)
    }

    fn decommit(&self, _span: Span, _page: Bytes) -> Result<()> {
        Ok(())
    }

    fn remap(&self, spans: &[Span], page: Bytes) -> Result<Addr> {
        self.addresses(spans.iter().map(|span| span.len).sum(), page)
    }

    fn undo_remap(&self, _span: Span) -> Result<()> {
        Ok(())
    }

    fn pin(&self, len: Bytes) -> Result<Option<Addr>> {
        self.addresses(len, self.spec.granularity).map(Some)
    }

    fn unpin(&self, _span: Span) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<Stream> {
        let streams = &mut self.clock.lock().streams;
        streams.push(0.0);
        Ok(Stream(streams.len() as u64 - 1))
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        let time = *self.clock.lock().tail(stream);
        Ok(Arc::new(ClockEvent { time, clock: self.clock.clone() }))
    }

    fn copy(&self, from: Span, _to: Addr, stream: Stream) -> Result<()> {
        *self.clock.lock().tail(stream) += from.len.0 as f64 / self.link;
        Ok(())
    }

    fn copy_within(&self, from: Span, _to: Addr, stream: Stream) -> Result<()> {
        *self.clock.lock().tail(stream) += 2.0 * from.len.0 as f64 / self.fast;
        Ok(())
    }

    fn fingerprint(&self) -> Result<Box<dyn Fingerprint>> {
        Ok(Box::new(Unchanged))
    }

    fn pause(&self, stream: Stream, time: Duration) -> Result<()> {
        *self.clock.lock().tail(stream) += time.as_secs_f64();
        Ok(())
    }
}
