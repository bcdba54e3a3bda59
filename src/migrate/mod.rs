//! The copy engine: one stream for each direction of the link.
//!
//! Copies are queued by the thread that decides on them. That keeps their order the same from step to step,
//! which the heap needs in order to reach a stable layout.

mod in_place;
mod monitor;
mod verify;

use std::sync::Arc;
use std::time::Duration;

use crate::backend::Backend;
use crate::backend::codec::{self, Runs};
use crate::heap::Block;
use crate::order::{Mark, Order};
use crate::stats::Latency;
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream, Tier};
use monitor::Monitor;
pub(crate) use verify::verify;

/// The shortest stall that is counted. A shorter one is lost in the monitor thread's own wake-up time.
const SHORTEST_STALL: Duration = Duration::from_micros(50);

/// Our copies let other users of the link go first about once in this many bytes.
const PIECE: Bytes = Bytes::mib(32);

/// One direction of the link.
pub(crate) struct Lane {
    backend: Arc<dyn Backend>,
    pub stream: Stream,
    to: Tier,
    pub bytes: Bytes,
    /// A delay before each copy, which tests set.
    pub delay: Duration,
    pub verifies: bool,
    monitor: Monitor,
}

/// A way to copy a range, and how many bytes cross the link for a range of a given length.
#[derive(Clone, Copy)]
struct Transfer {
    call: fn(&(dyn Backend + 'static), Span, Addr, Stream) -> Result<()>,
    bytes: fn(Bytes) -> Bytes,
}

const PLAIN: Transfer = Transfer { call: Backend::copy, bytes: |len| len };
const SNAPSHOT: Transfer = Transfer { call: Backend::snapshot, ..PLAIN };
const COMPRESSED: Transfer = Transfer { call: Backend::copy_compressed, bytes: codec::kept };

impl Lane {
    fn new(backend: &Arc<dyn Backend>, to: Tier, verifies: bool) -> Result<Self> {
        let name = if to == Tier::Slow { "out" } else { "in" };
        Ok(Self {
            backend: backend.clone(),
            stream: backend.create_stream()?,
            to,
            bytes: Bytes::ZERO,
            delay: Duration::ZERO,
            verifies,
            monitor: Monitor::start(name, Duration::ZERO)?,
        })
    }

    /// Queues a copy between blocks of one size, behind `after`. Returns its end.
    pub fn copy(
        &mut self,
        from: &Block,
        to: &Block,
        after: &[Mark],
        order: &mut Order,
    ) -> Result<Mark> {
        let end = self.queue(after, order, |lane| {
            let (mut sources, mut targets, mut s, mut t) = (from.ranges(), to.ranges(), 0, 0);
            while let (Some(source), Some(target)) = (sources.get_mut(s), targets.get_mut(t)) {
                let piece = source.prefix(target.len);
                lane.send(piece, target.start, PLAIN)?;
                (*source, *target) = (source.skip(piece.len), target.skip(piece.len));
                s += usize::from(source.len == Bytes::ZERO);
                t += usize::from(target.len == Bytes::ZERO);
            }
            Ok(())
        })?;
        if self.verifies {
            verify(&*self.backend, &from.ranges(), &to.ranges(), self.stream)?;
        }
        Ok(end)
    }

    /// Checks a bound object's move at its switch, if the settings ask for that.
    pub fn verify(&self, from: Span, to: Span, stream: Stream) -> Result<()> {
        if self.verifies { verify(&*self.backend, &[from], &[to], stream) } else { Ok(()) }
    }

    /// A copy whose source may be written meanwhile, so that only its caller can verify it. The source's
    /// `runs` are compressed.
    pub fn snapshot(
        &mut self,
        from: Span,
        runs: &Runs,
        to: Addr,
        after: &[Mark],
        order: &mut Order,
    ) -> Result<Mark> {
        self.queue(after, order, |lane| {
            let (mut rest, target) = (from, |part: Span| to + (part.start - from.start));
            for run in runs.within(from) {
                lane.send(rest.prefix(run.start - rest.start), target(rest), SNAPSHOT)?;
                lane.send(run, target(run), COMPRESSED)?;
                rest = rest.skip(run.end() - rest.start);
            }
            lane.send(rest, target(rest), SNAPSHOT)
        })
    }

    /// Makes the lane wait for `after`, calls `send` to queue the copies, and times them.
    fn queue(
        &mut self,
        after: &[Mark],
        order: &mut Order,
        send: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Mark> {
        order.wait(self.stream, after)?;
        let (started, before) = (self.backend.record(self.stream)?, self.bytes);
        if !self.delay.is_zero() {
            self.backend.pause(self.stream, self.delay)?;
        }
        send(self)?;
        let end = order.seal(self.stream)?;
        if let Some(ended) = order.event(end)? {
            self.monitor.watch(started, ended, self.bytes - before);
        }
        Ok(end)
    }

    fn send(&mut self, from: Span, to: Addr, transfer: Transfer) -> Result<()> {
        for start in from.pages(PIECE) {
            let piece = from.skip(start - from.start).prefix(PIECE);
            let bytes = (transfer.bytes)(piece.len);
            if (self.bytes + bytes).round_down(PIECE) > self.bytes {
                self.backend.give_way(self.stream, self.to);
            }
            (transfer.call)(&*self.backend, piece, to + (start - from.start), self.stream)?;
            self.bytes += bytes;
        }
        Ok(())
    }

    pub fn latency(&self) -> Latency {
        self.monitor.latency()
    }

    pub fn speed(&self) -> Option<f64> {
        self.backend.fixed_link().or_else(|| self.monitor.speed())
    }
}

pub(crate) struct Engine {
    backend: Arc<dyn Backend>,
    /// Fast to slow.
    pub outbound: Lane,
    pub inbound: Lane,
    stalls: Monitor,
}

impl Engine {
    pub fn new(backend: Arc<dyn Backend>, verifies: bool) -> Result<Self> {
        let outbound = Lane::new(&backend, Tier::Slow, verifies)?;
        let inbound = Lane::new(&backend, Tier::Fast, verifies)?;
        let stalls = Monitor::start("stalls", SHORTEST_STALL)?;
        Ok(Self { backend, outbound, inbound, stalls })
    }

    /// Makes the job's `stream` wait for a copy, and has the wait timed.
    pub fn wait(&mut self, stream: Stream, copy: Mark, order: &mut Order) -> Result<()> {
        let Some(finished) = order.pending(stream, copy)? else { return Ok(()) };
        if finished.is_done()? {
            return Ok(());
        }
        let reached = order.record(stream)?;
        order.wait(stream, &[copy])?;
        self.stalls.watch(reached, finished, Bytes::ZERO);
        Ok(())
    }

    /// The bytes that have crossed the link, in both directions.
    pub fn bytes_moved(&self) -> Bytes {
        self.outbound.bytes + self.inbound.bytes
    }

    pub fn stalls(&self) -> Latency {
        self.stalls.latency()
    }

    /// Waits for the copies in flight and stops the workers. Later copies work, untimed.
    pub fn stop(&mut self) {
        self.outbound.monitor.stop();
        self.inbound.monitor.stop();
        self.stalls.stop();
    }
}
