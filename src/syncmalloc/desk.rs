//! A kernel heap's desk at the service: it answers the device's requests in batches.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::layout::SLAB;
use super::ring::{Ask, Request, Ring, Unit};
use super::space::Space;
use super::{Failure, Reason};
use crate::backend::Event;
use crate::runtime::Borrower;
use crate::service::Client;
use crate::units::{Span, Spans};
use crate::{Addr, Bytes, Result};

/// A kernel can't wake a thread. So after a request the service polls for a while, and then sleeps
/// between looks, for a sixteenth of the time that it has been idle.
const POLLING: Duration = Duration::from_millis(2);
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
/// Empty pages stay mapped for this long after the last request, unless somebody needs them.
const LINGER: Duration = Duration::from_secs(1);
const MOST_AHEAD: Bytes = Bytes::mib(256);
/// How long a caller that holds the runtime's lock waits for the desk's.
const SHORT_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Desk {
    pub ring: Ring<AtomicU64>,
    pub space: Space,
    /// Blocks that the host has freed, each with the end of its last use.
    pub freed: Vec<(Span, Event)>,
    pub counts: Counts,
    driver_said: String,
    last_work: Instant,
    polls: bool,
}

#[derive(Default)]
pub(super) struct Counts {
    pub requests: u64,
    pub batches: u64,
    pub cancelled: u64,
    pub moved: Bytes,
}

impl Desk {
    pub fn new(ring: Ring<AtomicU64>, space: Space) -> Self {
        Self {
            ring,
            space,
            freed: Vec::new(),
            counts: Counts::default(),
            driver_said: String::new(),
            last_work: Instant::now(),
            polls: false,
        }
    }

    /// The service's turn. Returns how long it may sleep.
    fn attend(&mut self, expects_work: bool) -> Duration {
        let served = self.serve();
        if served || expects_work {
            (self.last_work, self.polls) = (Instant::now(), self.polls || served);
        }
        let idle = self.last_work.elapsed();
        if idle > LINGER {
            _ = self.space.release_all();
        }
        self.polls &= idle < POLLING;
        if self.polls { Duration::ZERO } else { (idle / 16).clamp(SHORTEST_SLEEP, LONGEST_SLEEP) }
    }

    /// Answers what has come in. False if nothing had.
    pub fn serve(&mut self) -> bool {
        self.reap();
        if self.ring.has_stopped() {
            return false;
        }
        self.ring.beat();
        let mut batch = self.ring.collect();
        if batch.is_empty() {
            return false;
        }
        self.counts.requests += batch.len() as u64;
        self.counts.batches += 1;
        let takes =
            batch.split_off(batch.partition_point(|request| !matches!(request.ask, Ask::Take(..))));
        batch.into_iter().for_each(|request| self.take_back(request));
        self.hand_out(takes);
        true
    }

    fn take_back(&mut self, request: Request) {
        self.counts.cancelled += u64::from(matches!(request.ask, Ask::Cancel(_)));
        let outcome = match request.ask {
            Ask::Give(unit, offset) | Ask::Cancel(Some((unit, offset))) => {
                let start = self.base() + Bytes(offset);
                let span = self.space.forget(unit, start);
                span.map(|span| self.space.give(unit, span))
                    .inspect_err(|&reason| self.ring.report_free(reason, start.0))
            }
            Ask::Cancel(None) => Ok(()),
            Ask::Take(..) | Ask::Unknown => Err(Reason::BadHandle),
        };
        self.ring.answer(request, outcome.map(|()| 0));
    }

    fn hand_out(&mut self, requests: Vec<Request>) {
        let sized = |request: Request| match request.ask {
            Ask::Take(Unit::Block, len) => (Bytes(len), Unit::Block, request),
            _ => (SLAB, Unit::Slab, request),
        };
        let mut requests: Vec<_> = requests.into_iter().map(sized).collect();
        // Nobody should wait behind gigabytes being mapped.
        requests.sort_by_key(|request| request.0);
        let page = self.space.frames.size;
        let demand = [Unit::Slab, Unit::Block].map(|unit| {
            let lens = requests.iter().filter(|request| request.1 == unit && request.0 <= page);
            (unit, lens.map(|request| request.0).sum::<Bytes>())
        });
        // A failure here comes up again for the request that it matters to.
        for (unit, len) in demand.into_iter().filter(|&(_, len)| len > page) {
            _ = self.space.prepare(unit, len, true);
        }
        let mut refused = [None; 2];
        for (len, unit, request) in requests {
            // What is no smaller than a refused request would be refused too.
            let outcome = refused[unit as usize].map_or_else(|| self.take(unit, len), Err);
            refused[unit as usize] = outcome.err();
            self.ring.answer(request, outcome.map(|start| (start - self.base()).0));
        }
        for (unit, len) in demand {
            let ahead = (self.space.region(unit).used() / 16).min(MOST_AHEAD);
            if len > Bytes::ZERO
                && refused == [None; 2]
                && self.space.region(unit).ready() < ahead / 2
            {
                _ = self.space.prepare(unit, ahead, false);
            }
        }
    }

    pub fn take(&mut self, unit: Unit, len: Bytes) -> Result<Addr, Reason> {
        match self.space.take(unit, len) {
            Ok(start) => start.ok_or(Reason::Full),
            Err(error) => {
                self.driver_said = error.to_string();
                Err(Reason::Driver)
            }
        }
    }

    /// Takes back the blocks that the host has freed and the device is done with.
    fn reap(&mut self) {
        let is_done = |(_, event): &mut (Span, Event)| event.is_done().unwrap_or(false);
        for (span, _) in self.freed.extract_if(.., is_done) {
            self.space.give(Unit::Block, span);
        }
    }

    pub fn base(&self) -> Addr {
        self.space.region(Unit::Slab).span.start
    }

    pub fn failure(&self, reason: Reason, about: u64, was_free: bool) -> Failure {
        let detail = match reason {
            Reason::Driver => self.driver_said.clone(),
            Reason::Full => {
                let crate::Stats { fast, slow, .. } = self.space.frames.runtime.stats();
                let (fast_used, slow_used) =
                    (Bytes(fast.used.current), Bytes(slow.reserved.current));
                format!(
                    "the {} tier now holds {fast_used} of {}, and the host tier {slow_used} of {}",
                    fast.name, fast.capacity, slow.budget
                )
            }
            _ => String::new(),
        };
        Failure { reason, about, was_free, detail }
    }
}

/// A desk, as the service and the runtime see it.
pub(super) struct Shared {
    pub desk: Mutex<Desk>,
    pub expects_work: AtomicBool,
}

impl Client for Shared {
    fn attend(&self) -> Duration {
        // A host caller that has the desk may be waiting for the service.
        let Some(mut desk) = self.desk.try_lock() else { return SHORTEST_SLEEP };
        let expects_work = self.expects_work.swap(false, Ordering::Relaxed);
        // A policy may panic, and then the device has to be told.
        panic::catch_unwind(AssertUnwindSafe(|| desk.attend(expects_work))).unwrap_or_else(|_| {
            desk.ring.stop();
            LONGEST_SLEEP
        })
    }
}

impl Borrower for Shared {
    fn surrender(&self) -> Spans {
        let Some(mut desk) = self.desk.try_lock_for(SHORT_WAIT) else { return Spans::new() };
        desk.reap();
        if !desk.ring.has_stopped() {
            desk.ring.collect_frees().into_iter().for_each(|request| desk.take_back(request));
        }
        desk.space.surrender()
    }
}
