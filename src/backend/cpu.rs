//! The CPU's memory: a chain of NUMA nodes or, without one, two arenas of DRAM. Streams are worker
//! threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use parking_lot::{Condvar, Mutex, RwLock};

use super::limits::{Room, host_room};
use super::mapping::{self, HUGE_PAGE, pointer};
use super::numa::{NodeChain, Nodes};
use super::repeatable::{self, FixedLap, Repeatable};
use super::{Backend, Event, Fingerprint, Signal, Spec, Stopwatch, Stream, codec};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result};

type Job = Box<dyn FnOnce() + Send>;

/// The worker threads. Stream `n` is worker `n - 1`.
#[derive(Default)]
struct Workers(RwLock<Vec<(Sender<Job>, JoinHandle<()>)>>);

impl Workers {
    fn run(&self, stream: Stream, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let Some(index) = stream.0.checked_sub(1) else {
            job();
            return Ok(());
        };
        let sent = self.0.read().get(index as usize).and_then(|w| w.0.send(Box::new(job)).ok());
        sent.ok_or_else(|| Error::backend("queueing work", "the stream is not this runtime's"))
    }
}

/// The time at which a stream reached an event, or `None` until then.
#[derive(Default)]
struct Latch {
    reached: Mutex<Option<Duration>>,
    changed: Condvar,
}

impl Latch {
    fn wait(&self) -> Duration {
        let mut reached = self.reached.lock();
        self.changed.wait_while(&mut reached, |reached| reached.is_none());
        reached.unwrap_or_default()
    }
}

struct CpuEvent {
    latch: Arc<Latch>,
    workers: Arc<Workers>,
}

impl Signal for CpuEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        let latch = self.latch.clone();
        self.workers.run(stream, move || _ = latch.wait())
    }

    fn is_done(&self) -> Result<bool> {
        Ok(self.latch.reached.lock().is_some())
    }

    fn synchronize(&self) -> Result<()> {
        self.observe().map(drop)
    }

    fn observe(&self) -> Result<Duration> {
        Ok(self.latch.wait())
    }
}

struct CpuStopwatch {
    started: Instant,
    seconds: Option<f64>,
}

impl Stopwatch for CpuStopwatch {
    fn stop(&mut self) {
        self.seconds = Some(self.started.elapsed().as_secs_f64());
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}

struct CpuFingerprint {
    sum: Arc<AtomicU64>,
    workers: Arc<Workers>,
}

impl Fingerprint for CpuFingerprint {
    fn take(&mut self, of: Span, stream: Stream) -> Result<()> {
        let sum = self.sum.clone();
        self.workers.run(stream, move || sum.store(checksum(of), Ordering::Relaxed))
    }

    fn copy_if_changed(&mut self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let sum = self.sum.clone();
        self.workers.run(stream, move || {
            if checksum(from) != sum.load(Ordering::Relaxed) {
                copy(from, to);
            }
        })
    }
}

fn checksum(span: Span) -> u64 {
    // SAFETY: by the backend's contract the range stays mapped until this is done.
    let bytes = unsafe { std::slice::from_raw_parts(pointer(span.start).cast(), span.len.usize()) };
    xxhash_rust::xxh3::xxh3_64(bytes)
}

fn copy(from: Span, to: Addr) {
    // SAFETY: by the backend's contract the ranges are distinct and stay mapped until this is done.
    unsafe { libc::memcpy(pointer(to), pointer(from.start), from.len.usize()) };
}

pub(super) struct Cpu {
    spec: Spec,
    workers: Arc<Workers>,
    epoch: Instant,
    chain: Option<Arc<Nodes>>,
    repeatable: Option<Repeatable>,
}

impl Cpu {
    pub fn new() -> Self {
        let total = host_room().total;
        let spec = Spec {
            name: "the CPU, where both tiers are DRAM".into(),
            kind: "cpu",
            fast_name: "hbm",
            fast_total: total,
            slow_total: total,
            granularity: Bytes::kib(64),
            // Sharing pages needs a shared mapping, and a forked child would write into that.
            shares_pages: false,
        };
        let repeatable = Repeatable::if_asked_for();
        Self { spec, workers: Arc::default(), epoch: Instant::now(), chain: None, repeatable }
    }

    /// A backend of two DRAM arenas. `why` says why NUMA nodes are not used, and is shown in the summary.
    pub fn without_nodes(why: &str) -> Self {
        let mut cpu = Self::new();
        cpu.spec.name += &format!(" ({why})");
        cpu
    }

    pub fn on(chain: Nodes) -> Self {
        let mut cpu = Self::new();
        let (spec, slow) = (&mut cpu.spec, (1..chain.depth()).map(|l| chain.total(l)).sum());
        spec.name = chain.describe();
        spec.fast_total = spec.fast_total.min(chain.total(0));
        spec.slow_total = spec.slow_total.min(slow);
        cpu.chain = Some(Arc::new(chain));
        cpu
    }

    fn map(&self, len: Bytes, align: Bytes) -> Result<Option<Addr>> {
        match &self.repeatable {
            Some(it) => mapping::map_near(it.next_address(len, align), len, align),
            None => mapping::map(len, align),
        }
    }

    fn unmap(&self, span: Span) -> Result<()> {
        self.chain.as_ref().map_or_else(|| mapping::unmap(span), |chain| chain.unreserve(span))
    }
}

impl Backend for Cpu {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn chain(&self) -> Option<Arc<dyn NodeChain>> {
        Some(self.chain.clone()?)
    }

    fn fast_free(&self) -> Result<Bytes> {
        let free = host_room().free;
        Ok(self.chain.as_ref().map_or(free, |chain| free.min(chain.available(0))))
    }

    fn slow_room(&self) -> Room {
        let room = host_room();
        let Some(chain) = &self.chain else { return room };
        match (1..chain.depth()).map(|level| chain.available(level)).sum() {
            free if free < room.free => Room { free, source: "the memory of its nodes", ..room },
            _ => room,
        }
    }

    fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr> {
        let start = match &self.chain {
            Some(chain) => chain.reserve_fixed(len, page, 0)?,
            None => self.map(len, page)?,
        };
        start.ok_or_else(|| Error::backend("mmap", format!("no {len} of address space")))
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        self.unmap(span)
    }

    fn commit(&self, _span: Span, _page: Bytes) -> Result<bool> {
        Ok(true) // The kernel backs each page at its first touch.
    }

    fn decommit(&self, span: Span, _page: Bytes) -> Result<()> {
        mapping::advise(span, libc::MADV_DONTNEED);
        Ok(())
    }

    fn remap(&self, spans: &[Span], page: Bytes) -> Result<Addr> {
        spans.iter().try_for_each(|&span| self.decommit(span, page))?;
        self.reserve(spans.iter().map(|span| span.len).sum(), page)
    }

    fn undo_remap(&self, span: Span) -> Result<()> {
        self.unmap(span)
    }

    fn pin(&self, len: Bytes) -> Result<Option<Addr>> {
        let Some(chain) = &self.chain else { return self.map(len, HUGE_PAGE) };
        let level = (1..chain.depth()).find(|&level| chain.available(level) >= len);
        chain.reserve_fixed(len, HUGE_PAGE, level.unwrap_or(1))
    }

    fn unpin(&self, span: Span) -> Result<()> {
        self.unmap(span)
    }

    fn create_stream(&self) -> Result<Stream> {
        let (sender, jobs) = crossbeam_channel::unbounded::<Job>();
        let thread = super::spawn("stream", move || jobs.into_iter().for_each(|job| job()))?;
        let mut workers = self.workers.0.write();
        workers.push((sender, thread));
        Ok(Stream(workers.len() as u64))
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        let latch = Arc::new(Latch::default());
        let (shared, epoch) = (latch.clone(), self.epoch);
        self.workers.run(stream, move || {
            *shared.reached.lock() = Some(epoch.elapsed());
            shared.changed.notify_all();
        })?;
        let event = Arc::new(CpuEvent { latch, workers: self.workers.clone() });
        Ok(match &self.repeatable {
            Some(it) => it.event(event, stream),
            None => event,
        })
    }

    fn stopwatch(&self, stream: Stream) -> Option<Box<dyn Stopwatch>> {
        (stream == Stream::DEFAULT).then(|| match self.repeatable {
            Some(_) => Box::new(FixedLap) as _,
            None => Box::new(CpuStopwatch { started: Instant::now(), seconds: None }) as _,
        })
    }

    fn fixed_link(&self) -> Option<f64> {
        self.repeatable.as_ref().map(|_| repeatable::LINK)
    }

    fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.workers.run(stream, move || copy(from, to))
    }

    fn expand(&self, run: Span, stream: Stream) -> Result<()> {
        // SAFETY: by the backend's contract the range stays mapped until this is done.
        self.workers.run(stream, move || codec::expand_run(unsafe { mapping::bytes(run) }))
    }

    fn fingerprint(&self) -> Result<Box<dyn Fingerprint>> {
        Ok(Box::new(CpuFingerprint { sum: Arc::default(), workers: self.workers.clone() }))
    }

    fn pause(&self, stream: Stream, time: Duration) -> Result<()> {
        self.workers.run(stream, move || std::thread::sleep(time))
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        for (sender, thread) in self.workers.0.write().drain(..) {
            drop(sender);
            _ = thread.join();
        }
    }
}
