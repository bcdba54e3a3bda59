//! Making a job on the CPU take the same course in every run, so that a test of a plan does not depend on the
//! machine's load. Tests turn it on with `HALOMEM_REPEATABLE`.
//!
//! A plan learns three things from the clock: how long work takes, how fast the link is, and whether a copy
//! has ended. The first two become constants. A copy counts as ended only once the job has waited for it or a
//! later one, as on a GPU that is far behind its host. The copies still run on their own threads, so a
//! missing wait still gives a wrong result.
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

/// It starts far below where the kernel maps memory by itself.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(1 << 44);

/// For each stream, the number of its latest event, and of the latest that the job has waited for.
#[derive(Default)]
pub(super) struct Repeatable(Mutex<FxHashMap<Stream, (u64, Arc<AtomicU64>)>>);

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
        // This is the job's own thread, so it has reached the event.
        if stream == Stream::DEFAULT {
            return event;
        }
        let mut streams = self.0.lock();
        let (number, awaited) = streams.entry(stream).or_default();
        *number += 1;
        Arc::new(LateEvent { event, number: *number, awaited: awaited.clone() })
    }
}

struct LateEvent {
    event: Event,
    number: u64,
    awaited: Arc<AtomicU64>,
}

impl Signal for LateEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        if stream == Stream::DEFAULT { self.synchronize() } else { self.event.hold_back(stream) }
    }

    fn is_done(&self) -> Result<bool> {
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
