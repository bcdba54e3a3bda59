//! Answers one kernel heap's requests from the device, in batches, on the service's thread.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::layout::SLAB;
use super::ring::{Ask, Ring, RingRequest, Unit};
use super::space::Space;
use super::spares::Recall;
use crate::backend::Event;
use crate::runtime::PageHolder;
use crate::service::Client;
use crate::units::{Span, Spans};
use crate::{Addr, Bytes, Failure, Reason, Result, Tier};

/// A kernel can't wake a thread. So after a request the service polls for a while, and then sleeps
/// between looks, for a sixteenth of the time that it has been idle.
const POLLING: Duration = Duration::from_millis(2);
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
/// Empty pages stay mapped for this long after the last request, unless somebody needs them.
const LINGER: Duration = Duration::from_secs(1);
const MOST_AHEAD: Bytes = Bytes::mib(256);
/// The most extra memory that a batch's last request for a slab gets, if no other request is waiting. The
/// device keeps the extra slabs as spares.
const MOST_MORE: Bytes = Bytes::mib(32);
/// As in `ring.cuh`, `stock.cuh` and `runs.cuh`.
const ONLY_FAST: u64 = 1 << 51;
const RUN_LENGTH: u64 = 0xff;
const IS_IN_HOST: u64 = 1;
const MORE_SHIFT: u32 = 1;
/// How long a caller that holds the runtime's lock waits for the server's lock.
const SHORT_WAIT: Duration = Duration::from_millis(1);

pub(super) struct RequestServer {
    pub ring: Ring<AtomicU64>,
    pub space: Space,
    /// Blocks that the host has freed, each with the end of its last use.
    pub freed: Vec<(Span, Event)>,
    pub counts: Counts,
    /// The way to get spare slabs back. `None` where no kernel runs,
    /// so that the device can have no spares.
    pub recall: Option<Recall>,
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

impl RequestServer {
    pub fn new(ring: Ring<AtomicU64>, space: Space, recall: Option<Recall>) -> Self {
        Self {
            ring,
            recall,
            space,
            freed: Vec::new(),
            counts: Counts::default(),
            driver_said: String::new(),
            last_work: Instant::now(),
            polls: false,
        }
    }

    /// Serves requests on the service's thread, and returns how long that may sleep.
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

    /// Takes back what has been freed, and answers nothing else.
    fn serve_frees(&mut self) {
        self.reap();
        if !self.ring.has_stopped() {
            self.ring.collect_frees().into_iter().for_each(|request| self.take_back(request));
        }
    }

    pub fn may_have_spares(&self) -> bool {
        let is_flagged = self.ring.has_spares().load(Ordering::Acquire) != 0;
        self.recall.as_ref().is_some_and(|recall| is_flagged || recall.is_running())
    }

    /// Gets back the device's spare slabs, if it answers soon. That is impossible once the ring has
    /// stopped.
    pub fn recall_spares(&mut self) {
        if let Some(recall) = self.recall.as_mut().filter(|_| !self.ring.has_stopped()) {
            // After a failure they stay where they are, and the next caller tries again.
            _ = recall.start(self.ring.has_spares(), &*self.space.frames.backend);
        }
        while self.recall.as_ref().is_some_and(Recall::is_worth_waiting_for) {
            self.serve_frees();
            std::thread::yield_now();
        }
        self.serve_frees();
    }

    fn take_back(&mut self, request: RingRequest) {
        self.counts.cancelled += u64::from(matches!(request.ask, Ask::Cancel(_)));
        let outcome = match request.ask {
            Ask::Cancel(Some((Unit::Slab, granted))) => {
                let (first, more) = (granted - granted % SLAB.0, (granted % SLAB.0) >> MORE_SHIFT);
                (0..=more).try_for_each(|index| self.free(Unit::Slab, first + index * SLAB.0))
            }
            Ask::Give(unit, offset) | Ask::Cancel(Some((unit, offset))) => self.free(unit, offset),
            Ask::Cancel(None) => Ok(()),
            Ask::Take(..) | Ask::Unknown => Err(Reason::BadHandle),
        };
        self.ring.answer(request, outcome.map(|()| 0));
    }

    fn free(&mut self, unit: Unit, offset: u64) -> Result<(), Reason> {
        let start = self.base() + Bytes(offset);
        let freed = self.space.forget(unit, start).map(|span| self.space.give(unit, span));
        freed.inspect_err(|&reason| self.ring.report_free(reason, start.0))
    }

    fn hand_out(&mut self, requests: Vec<RingRequest>) {
        let sized = |request: RingRequest| match request.ask {
            Ask::Take(Unit::Block, len) => (Bytes(len & !ONLY_FAST), Unit::Block, request),
            _ => (run_in(&request).max(SLAB), Unit::Slab, request),
        };
        let mut requests: Vec<_> = self.ration_runs(requests).into_iter().map(sized).collect();
        // Serve small requests first, so that they don't wait while gigabytes are mapped.
        requests.sort_by_key(|request| request.0);
        let page = self.space.frames.size;
        let demand = [Unit::Slab, Unit::Block].map(|unit| {
            let lens = requests.iter().filter(|request| request.1 == unit && request.0 <= page);
            (unit, lens.map(|request| request.0).sum::<Bytes>())
        });
        // Ignore a failure here: it happens again, and is reported, for the request that needs the memory.
        for (unit, len) in demand.into_iter().filter(|&(_, len)| len > page) {
            _ = self.space.prepare(unit, len, true);
        }
        let last_slab = requests.iter().rposition(|request| request.1 == Unit::Slab);
        // A request at least as large as a refused one of its kind would be refused too.
        let mut refused = [[None; 2]; 2];
        for (index, (len, unit, request)) in requests.into_iter().enumerate() {
            let only_fast = matches!(request.ask, Ask::Take(_, value) if value & ONLY_FAST != 0);
            let refusal = &mut refused[unit as usize][usize::from(only_fast)];
            let outcome = refusal.map_or_else(|| self.take(unit, len, only_fast), Err);
            *refusal = outcome.err();
            let gets_more = last_slab == Some(index) && only_fast && self.ring.is_quiet();
            let reply = outcome.and_then(|start| {
                let flags = match unit {
                    Unit::Block => 0,
                    _ if run_in(&request) > Bytes::ZERO => self.run_flags(Span::new(start, len))?,
                    Unit::Slab => self.slab_flags(start, gets_more),
                };
                Ok((start - self.base()).0 | flags)
            });
            self.ring.answer(request, reply);
        }
        for (unit, len) in demand {
            let ahead = (self.space.region(unit).used() / 16).min(MOST_AHEAD);
            if len > Bytes::ZERO
                && refused == [[None; 2]; 2]
                && self.space.region(unit).ready() < ahead / 2
            {
                _ = self.space.prepare(unit, ahead, false);
            }
        }
    }

    /// Refuses the requests for *runs* (adjacent slabs that hold one block) that would give slabs more than
    /// half of the room, and returns the other requests. A run may be twice as large as its block. After a
    /// refusal, the device asks for a large block of the exact size instead.
    fn ration_runs(&mut self, mut requests: Vec<RingRequest>) -> Vec<RingRequest> {
        if requests.iter().all(|request| run_in(request) == Bytes::ZERO) {
            return requests;
        }
        let region = self.space.region(Unit::Slab);
        let room = self.space.frames.runtime.fast_room() + region.ready();
        let mut left = room.saturating_sub(region.used()) / 2;
        let is_too_much = |request: &mut RingRequest| {
            let fits = run_in(request) <= left;
            left -= if fits { run_in(request) } else { Bytes::ZERO };
            !fits
        };
        requests.extract_if(.., is_too_much).for_each(|it| self.ring.answer(it, Err(Reason::Full)));
        requests
    }

    /// The low bits of the reply that grants a run. A run in host memory is taken back, and the request
    /// refused.
    fn run_flags(&mut self, run: Span) -> Result<u64, Reason> {
        let region = self.space.region(Unit::Slab);
        if run.pages(SLAB).all(|slab| region.tier_at(slab) == Some(Tier::Fast)) {
            return Ok((run.len.0 / SLAB.0 - 1) << MORE_SHIFT);
        }
        self.space.give(Unit::Slab, run);
        Err(Reason::Full)
    }

    /// The low bits of the reply that grants a slab. With `gets_more`, the free, mapped slabs that follow
    /// it are granted too, up to an eighth of what the device has.
    fn slab_flags(&mut self, slab: Addr, gets_more: bool) -> u64 {
        let region = self.space.region(Unit::Slab);
        if region.tier_at(slab) != Some(Tier::Fast) {
            return IS_IN_HOST;
        }
        // Grant no extra slabs near the budget, where they could force the next request into host memory.
        if !gets_more || self.space.frames.runtime.fast_room() < region.used() {
            return 0;
        }
        let most = (region.used() / 8).min(MOST_MORE).0 / SLAB.0;
        let is_taken = |&index: &u64| self.space.take_fast_slab(slab + SLAB * index);
        ((1..=most).take_while(is_taken).count() as u64) << MORE_SHIFT
    }

    pub fn take(&mut self, unit: Unit, len: Bytes, only_fast: bool) -> Result<Addr, Reason> {
        match self.space.take(unit, len, only_fast) {
            Ok(start) => start.ok_or(Reason::Full),
            Err(error) => {
                self.driver_said = error.to_string();
                Err(Reason::Driver)
            }
        }
    }

    /// Takes back the blocks that the host has freed and the device is done with, and the late frees.
    fn reap(&mut self) {
        while let Some((unit, offset)) = self.ring.next_late() {
            _ = self.free(unit, offset);
        }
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

/// The size of the run of slabs that a request asks for, or zero.
fn run_in(request: &RingRequest) -> Bytes {
    match request.ask {
        Ask::Take(Unit::Slab, value) => SLAB * (value & RUN_LENGTH),
        _ => Bytes::ZERO,
    }
}

/// A request server, as the service and the runtime see it.
pub(super) struct SharedServer {
    pub server: Mutex<RequestServer>,
    pub expects_work: AtomicBool,
}

impl Client for SharedServer {
    fn attend(&self) -> Duration {
        // Don't block: a host thread that holds the server's lock may be waiting for the service.
        let Some(mut server) = self.server.try_lock() else { return SHORTEST_SLEEP };
        let expects_work = self.expects_work.swap(false, Ordering::Relaxed);
        // A policy may panic, and then the device has to be told.
        panic::catch_unwind(AssertUnwindSafe(|| server.attend(expects_work))).unwrap_or_else(|_| {
            server.ring.stop();
            LONGEST_SLEEP
        })
    }
}

impl PageHolder for SharedServer {
    fn surrender(&self) -> Spans {
        let Some(mut server) = self.server.try_lock_for(SHORT_WAIT) else { return Spans::new() };
        server.recall_spares();
        server.space.surrender()
    }
}
