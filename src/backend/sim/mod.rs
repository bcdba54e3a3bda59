//! A simulated device for tests. It holds real bytes, runs its streams in virtual time, and fails
//! when two streams touch a range with no event between them.

mod extra_tiers;
mod gpus;
mod machine;
mod sabotage;
mod stopwatch;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::extra_tier::ExtraTier;
use super::limits::Room;
use super::{Backend, Event, Fingerprint, Peering, Signal, Spec, Stopwatch, Stream, codec};
use crate::units::Span;
use crate::{Addr, Bytes, Result};
use machine::{Machine, Mode, VectorClock};

/// The machine that a [`Sim`] stands for.
#[derive(Clone, Copy, Debug)]
pub struct SimSpec {
    /// The fast tier's memory.
    pub fast: Bytes,
    /// The slow tier's memory.
    pub slow: Bytes,
    /// What a copy stream moves in a second.
    pub link: Bytes,
}

/// A simulated device, for [`Runtime::simulated`](crate::Runtime::simulated). Its times are
/// simulated too.
#[derive(Clone)]
pub struct Sim {
    spec: Arc<Spec>,
    link: Bytes,
    ordinal: u32,
    machine: Arc<Mutex<Machine>>,
    account: Arc<Mutex<Account>>,
}

#[derive(Default)]
struct Account {
    committed: Bytes,
    pinned: Bytes,
    taken_by_others: Bytes,
    margin: Bytes,
    memory_calls: u64,
    extra_tiers: extra_tiers::ExtraTiers,
    sabotage: sabotage::Sabotage,
}

impl Sim {
    /// A new, empty machine.
    pub fn new(spec: SimSpec) -> Self {
        let mut machine = Machine::default();
        Self {
            ordinal: machine.add_gpu(true),
            spec: Arc::new(Spec {
                name: "a simulated device".into(),
                kind: "sim",
                fast_name: "device",
                fast_total: spec.fast,
                slow_total: spec.slow,
                granularity: Bytes::kib(4),
                shares_pages: true,
            }),
            link: spec.link.max(Bytes(1)),
            machine: Arc::new(Mutex::new(machine)),
            account: Arc::default(),
        }
    }

    /// Queues a kernel that takes `time` and sets `len` bytes at `addr` to `value`.
    pub fn fill(
        &self,
        addr: Addr,
        len: Bytes,
        value: u8,
        stream: Stream,
        time: Duration,
    ) -> Result<()> {
        self.check_reach(addr)?;
        let (stream, mut machine) = (self.resolve(stream)?, self.machine.lock());
        machine.begin(stream, time)?;
        machine.access(Span::new(addr, len), stream, Mode::Write, |bytes| bytes.fill(value))
    }

    /// Queues a kernel that takes `time` and reads `len` bytes at `addr`. Returns what it will see.
    pub fn load(&self, addr: Addr, len: Bytes, stream: Stream, time: Duration) -> Result<Vec<u8>> {
        self.check_reach(addr)?;
        self.gather(Span::new(addr, len), Mode::Read, stream, time)
    }

    /// Makes later work on `stream` wait for what is now queued on `other`.
    pub fn wait_stream(&self, stream: Stream, other: Stream) -> Result<()> {
        let (stream, other) = (self.resolve(stream)?, self.resolve(other)?);
        let mut machine = self.machine.lock();
        let moment = machine.tail(other)?.clone();
        machine.tail(stream).map(|tail| tail.join(&moment))
    }

    /// Destroys a stream. Its work goes on, and any later call that names it is a fault.
    pub fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.resolve(stream).map(|stream| self.machine.lock().destroyed.push(stream))
    }

    /// Waits for every stream, and returns the virtual time.
    pub fn synchronize(&self) -> Duration {
        let mut machine = self.machine.lock();
        machine.drain();
        machine.host.time
    }

    /// The virtual time up to which the host has waited.
    pub fn host_time(&self) -> Duration {
        self.machine.lock().host.time
    }

    /// Every race and bad access so far, also those whose error the caller dropped.
    pub fn faults(&self) -> Vec<String> {
        self.machine.lock().faults.clone()
    }

    /// How often memory was mapped, pinned or released.
    pub fn memory_calls(&self) -> u64 {
        self.account.lock().memory_calls
    }

    /// The fast and the slow memory that is held now.
    pub fn held(&self) -> (Bytes, Bytes) {
        let account = self.account.lock();
        (account.committed, account.pinned)
    }

    /// Sets how much of the fast memory another process holds.
    pub fn set_taken_by_others(&self, taken: Bytes) {
        self.account.lock().taken_by_others = taken;
    }

    /// Sets how much of the fast memory the runtime is to leave free for libraries.
    pub fn set_margin(&self, margin: Bytes) {
        self.account.lock().margin = margin;
    }

    fn resolve(&self, stream: Stream) -> Result<Stream> {
        self.machine.lock().resolve(self.ordinal, stream)
    }

    fn gather(&self, span: Span, mode: Mode, stream: Stream, time: Duration) -> Result<Vec<u8>> {
        let mut seen = Vec::with_capacity(span.len.usize());
        let (stream, mut machine) = (self.resolve(stream)?, self.machine.lock());
        machine.begin(stream, time)?;
        machine.access(span, stream, mode, |bytes| seen.extend_from_slice(bytes))?;
        Ok(seen)
    }

    fn transfer(
        &self,
        from: Span,
        mode: Mode,
        to: Addr,
        speed: Bytes,
        stream: Stream,
    ) -> Result<()> {
        self.enter("copy")?;
        let hops = self.account.lock().extra_tiers.route(from, to);
        let time = Duration::from_secs_f64((from.len * hops).0 as f64 / speed.0 as f64);
        let mut bytes = self.gather(from, mode, stream, time)?;
        self.garble(&mut bytes);
        self.store(&bytes, to, stream)
    }

    fn wait_for(&self, stream: Stream) -> Result<()> {
        let (stream, mut machine) = (self.resolve(stream)?, self.machine.lock());
        let moment = machine.tail(stream)?.clone();
        machine.host.join(&moment);
        Ok(())
    }

    fn free(&self) -> Bytes {
        let account = self.account.lock();
        self.spec.fast_total.saturating_sub(account.committed + account.taken_by_others)
    }

    fn store(&self, mut from: &[u8], to: Addr, stream: Stream) -> Result<()> {
        let stream = self.resolve(stream)?;
        self.machine.lock().access(
            Span::new(to, Bytes(from.len() as u64)),
            stream,
            Mode::Write,
            |bytes| {
                let (now, later) = from.split_at(bytes.len());
                bytes.copy_from_slice(now);
                from = later;
            },
        )
    }

    fn memory_call(&self, change: impl FnOnce(&mut Account)) {
        let mut account = self.account.lock();
        account.memory_calls += 1;
        change(&mut account);
    }
}

struct SimEvent {
    moment: VectorClock,
    sim: Sim,
}

impl Signal for SimEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        self.sim.enter("hold_back")?;
        let stream = self.sim.resolve(stream)?;
        self.sim.machine.lock().tail(stream)?.join(&self.moment);
        Ok(())
    }

    fn is_done(&self) -> Result<bool> {
        self.sim.enter("is_done")?;
        let host = &mut self.sim.machine.lock().host;
        // The host is infinitely fast, so it sees work finish only by waiting.
        let done = self.moment.time <= host.time;
        if done {
            host.join(&self.moment);
        }
        Ok(done)
    }

    fn synchronize(&self) -> Result<()> {
        self.sim.enter("synchronize")?;
        self.sim.machine.lock().host.join(&self.moment);
        Ok(())
    }

    fn observe(&self) -> Result<Duration> {
        Ok(self.moment.time)
    }
}

struct SimFingerprint {
    sim: Sim,
    content: Vec<u8>,
}

impl Fingerprint for SimFingerprint {
    fn take(&mut self, of: Span, stream: Stream) -> Result<()> {
        self.sim.enter("take")?;
        self.content = self.sim.gather(of, Mode::Peek, stream, Duration::ZERO)?;
        Ok(())
    }

    fn copy_if_changed(&mut self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.sim.enter("copy_if_changed")?;
        self.sim.check_reach(to)?;
        let now = self.sim.gather(from, Mode::Read, stream, Duration::ZERO)?;
        if now == self.content { Ok(()) } else { self.sim.copy(from, to, stream) }
    }
}

impl Backend for Sim {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn fast_free(&self) -> Result<Bytes> {
        self.enter("fast_free").map(|()| self.free())
    }

    fn fast_margin(&self) -> Bytes {
        self.account.lock().margin
    }

    fn fast_promised(&self) -> Bytes {
        self.account.lock().extra_tiers.managed_cap
    }

    fn peering(&self) -> Option<&dyn Peering> {
        Some(self)
    }

    fn slow_room(&self) -> Room {
        let total = self.spec.slow_total;
        Room { free: total - self.account.lock().pinned, total, source: "the simulated host" }
    }

    fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr> {
        self.enter("reserve")?;
        self.memory_call(|_| ());
        Ok(self.machine.lock().addresses(len, page))
    }

    fn unreserve(&self, _span: Span) -> Result<()> {
        self.enter("unreserve")?;
        self.memory_call(|_| ());
        Ok(())
    }

    fn commit(&self, span: Span, page: Bytes) -> Result<bool> {
        self.enter("commit")?;
        if span.len > self.free().saturating_sub(self.fast_promised()) {
            return Ok(false);
        }
        self.memory_call(|account| account.committed += span.len);
        let machine = &mut *self.machine.lock();
        span.pages(page)
            .for_each(|start| machine.create(Span::new(start, page), Some(self.ordinal)));
        Ok(true)
    }

    fn decommit(&self, span: Span, _page: Bytes) -> Result<()> {
        self.enter("decommit")?;
        self.machine.lock().unmap(span)?;
        self.memory_call(|account| account.committed -= span.len);
        Ok(())
    }

    fn remap(&self, spans: &[Span], page: Bytes) -> Result<Addr> {
        self.enter("remap")?;
        self.dawdle();
        let len = spans.iter().map(|span| span.len).sum();
        let remapped = Span::new(self.reserve(len, page)?, len);
        let frames = spans.iter().flat_map(|span| span.pages(page));
        let mut machine = self.machine.lock();
        remapped.pages(page).zip(frames).try_for_each(|(at, frame)| machine.alias(at, frame))?;
        Ok(remapped.start)
    }

    fn undo_remap(&self, span: Span) -> Result<()> {
        self.enter("undo_remap")?;
        self.machine.lock().unmap(span)?;
        self.memory_call(|_| ());
        Ok(())
    }

    fn commit_host(&self, span: Span, page: Bytes) -> Result<bool> {
        self.enter("commit_host")?;
        if span.len > self.slow_room().free {
            return Ok(false);
        }
        self.memory_call(|account| account.pinned += span.len);
        span.pages(page).for_each(|start| self.machine.lock().create(Span::new(start, page), None));
        Ok(true)
    }

    fn decommit_host(&self, span: Span, _page: Bytes) -> Result<()> {
        self.enter("decommit_host")?;
        self.unpin(span)
    }

    fn alias(&self, at: Span, spans: &[Span], page: Bytes) -> Result<()> {
        self.enter("alias")?;
        self.memory_call(|_| ());
        let frames = spans.iter().flat_map(|span| span.pages(page));
        let mut machine = self.machine.lock();
        at.pages(page).zip(frames).try_for_each(|(at, frame)| machine.alias(at, frame))
    }

    fn unalias(&self, span: Span, _page: Bytes) -> Result<()> {
        self.enter("unalias")?;
        self.memory_call(|_| ());
        self.machine.lock().unmap(span)
    }

    fn unified(&self, cap: Bytes) -> Result<Option<Box<dyn ExtraTier>>> {
        self.enter("unified")?;
        self.account.lock().extra_tiers.managed_cap += cap;
        Ok(Some(Box::new(extra_tiers::SimExtraTier { sim: self.clone(), peer: None })))
    }

    fn peers(&self) -> Result<Option<Vec<u32>>> {
        self.enter("peers")?;
        Ok(Some((1..=self.account.lock().extra_tiers.peers.len() as u32).collect()))
    }

    fn peer(&self, ordinal: u32) -> Result<Box<dyn ExtraTier>> {
        self.enter("peer")?;
        Ok(Box::new(extra_tiers::SimExtraTier {
            sim: self.clone(),
            peer: Some(ordinal as usize - 1),
        }))
    }

    fn pin(&self, len: Bytes) -> Result<Option<Addr>> {
        self.enter("pin")?;
        if len > self.slow_room().free {
            return Ok(None);
        }
        self.memory_call(|account| account.pinned += len);
        let mut machine = self.machine.lock();
        let start = machine.addresses(len, self.spec.granularity);
        machine.create(Span::new(start, len), None);
        Ok(Some(start))
    }

    fn unpin(&self, span: Span) -> Result<()> {
        self.enter("unpin")?;
        self.machine.lock().unmap(span)?;
        self.memory_call(|account| account.pinned -= span.len);
        Ok(())
    }

    fn create_stream(&self) -> Result<Stream> {
        self.enter("create_stream")?;
        Ok(self.machine.lock().add_stream(self.ordinal))
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        self.enter("record")?;
        let stream = self.resolve(stream)?;
        let moment = self.machine.lock().tail(stream)?.clone();
        Ok(Arc::new(SimEvent { moment, sim: self.clone() }))
    }

    fn record_all(&self, _stream: Stream) -> Result<Event> {
        self.enter("record_all")?;
        Ok(Arc::new(SimEvent { moment: self.machine.lock().end_of_all(), sim: self.clone() }))
    }

    fn stopwatch(&self, stream: Stream) -> Option<Box<dyn Stopwatch>> {
        Some(Box::new(stopwatch::VirtualTime::start(self.clone(), self.resolve(stream).ok()?)?))
    }

    fn host_clock(&self) -> Option<Duration> {
        self.clock()
    }

    fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.check_access(from.start).and(self.check_access(to))?;
        self.transfer(from, Mode::Read, to, self.link, stream)
    }

    fn copy_within(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        // As on an H200, whose memory moves 4,300 GB/s in reads and writes together.
        self.transfer(from, Mode::Read, to, self.link * 40, stream)
    }

    fn copy_compressed(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let chunk = |at| self.copy(Span::new(at, codec::KEPT), to + (at - from.start), stream);
        from.pages(codec::CHUNK).try_for_each(chunk)
    }

    fn expand(&self, run: Span, stream: Stream) -> Result<()> {
        self.enter("expand")?;
        let time = Duration::from_secs_f64(codec::expansion_time(run.len, self.memory_speed()));
        let mut bytes = self.gather(run, Mode::Read, stream, time)?;
        codec::expand_run(&mut bytes);
        self.store(&bytes, run.start, stream)
    }

    fn snapshot(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.transfer(from, Mode::Peek, to, self.link, stream)
    }

    fn fingerprint(&self) -> Result<Box<dyn Fingerprint>> {
        self.enter("fingerprint")?;
        Ok(Box::new(SimFingerprint { sim: self.clone(), content: Vec::new() }))
    }

    fn pause(&self, stream: Stream, time: Duration) -> Result<()> {
        let stream = self.resolve(stream)?;
        self.machine.lock().begin(stream, time)
    }

    /// A new stream is ordered after nothing but what the host has waited for.
    fn edit_pinned(&self, span: Span, edit: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        let stream = self.create_stream()?;
        let mut bytes = self.gather(span, Mode::Read, stream, Duration::ZERO)?;
        edit(&mut bytes);
        self.store(&bytes, span.start, stream)?;
        self.wait_for(stream)
    }

    fn write(&self, from: &[u8], to: Addr, stream: Stream) -> Result<()> {
        self.enter("write")?;
        self.check_access(to)?;
        self.pause(stream, Duration::ZERO)?;
        self.store(from, to, stream)?;
        self.wait_for(stream)
    }

    fn read(&self, from: Addr, to: &mut [u8], stream: Stream) -> Result<()> {
        self.enter("read")?;
        self.check_access(from)?;
        let span = Span::new(from, Bytes(to.len() as u64));
        to.copy_from_slice(&self.gather(span, Mode::Read, stream, Duration::ZERO)?);
        self.wait_for(stream)
    }
}
