//! Making a job on the CPU take the same course in every run, so that a test of a plan does not depend on the
//! machine's load. Tests turn it on with `HALOMEM_REPEATABLE`. Those of random programs turn it off, and so
//! meet other plans in each run.
//!
//! A plan learns three things from the clock: how long work takes, how fast the link is, and whether a copy
//! has ended. The first two become constants. A copy counts as ended once the job has waited for it or a later
//! one, or has gone on for a fixed number of events. The copies still run on their own threads, so a job that
//! fails to wait for one still gets a wrong result.
//!
//! The heaps choose between equal holes by address, so new memory is also mapped at rising addresses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::mapping::{GAP, HUGE_PAGE};
use super::{Event, Signal, Stopwatch};
use crate::{Addr, Bytes, Result, Stream};

/// The seconds of each timed stretch of work.
const LAP: f64 = 200e-6;
/// The link's speed, in bytes a second.
pub(super) const LINK: f64 = 5e9;
/// An event counts as reached after this many later ones, on any stream.
const LAG: u64 = 8;

/// Where the next mapping goes. The first is far below the addresses that the kernel picks by itself.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(1 << 44);

#[derive(Default)]
pub(super) struct Repeatable {
    /// The number of the latest event.
    latest: Arc<AtomicU64>,
    /// For each stream, the number of the latest event that the job has waited for.
    awaited: Mutex<FxHashMap<Stream, Arc<AtomicU64>>>,
}

impl Repeatable {
    pub fn if_asked_for() -> Option<Self> {
        std::env::var_os("HALOMEM_REPEATABLE").map(|_| Self::default())
    }

    /// An address above all earlier ones, with room to map `len` at a multiple of `align`.
    pub fn next_address(&self, len: Bytes, align: Bytes) -> Addr {
        // The kernel pads a large request by a huge page.
        let room = (len + align + GAP * 2).round_up(HUGE_PAGE) + HUGE_PAGE;
        Addr(NEXT_ADDRESS.fetch_add(room.0, Ordering::Relaxed))
    }

    /// Wraps the latest event of `stream`.
    pub fn event(&self, event: Event, stream: Stream) -> Event {
        let number = self.latest.fetch_add(1, Ordering::Relaxed) + 1;
        // The default stream is the job's own thread, so its events are complete as soon as they are
        // recorded.
        if stream == Stream::DEFAULT {
            return event;
        }
        let awaited = self.awaited.lock().entry(stream).or_default().clone();
        Arc::new(LateEvent { event, number, latest: self.latest.clone(), awaited })
    }
}

struct LateEvent {
    event: Event,
    number: u64,
    latest: Arc<AtomicU64>,
    awaited: Arc<AtomicU64>,
}

impl Signal for LateEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        if stream == Stream::DEFAULT { self.synchronize() } else { self.event.hold_back(stream) }
    }

    fn is_done(&self) -> Result<bool> {
        if self.latest.load(Ordering::Relaxed) >= self.number + LAG {
            self.synchronize()?;
        }
        Ok(self.awaited.load(Ordering::Acquire) >= self.number)
    }

    fn synchronize(&self) -> Result<()> {
        self.event.synchronize()?;
        self.awaited.fetch_max(self.number, Ordering::Release);
        Ok(())
    }

    fn observe(&self) -> Result<Duration> {
        self.event.observe()
    }
}

pub(super) struct FixedLap;

impl Stopwatch for FixedLap {
    fn stop(&mut self) {}

    fn seconds(&self) -> Option<f64> {
        Some(LAP)
    }
}
