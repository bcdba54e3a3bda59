//! The calls for an owner that sees each of the job's operators, as the PyTorch adapter does.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::num::NonZeroUsize;

use super::owner::At;
use super::{Allocation, Counts, Owner, Runtime, State, consulting};
use crate::trace::Action;
use crate::{Bytes, ObjectId, Result, Stream};

/// A storage of at least the budget divided by this is always watched, since a loss may be tiled from it.
const UNWATCHED_PER_BUDGET: u64 = 128;
/// A plan leaves about 1/`HEADROOM_PER_BUDGET` of the budget free.
const HEADROOM_PER_BUDGET: u64 = 50;

/// Running totals that show how short of memory the job has been.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pressure {
    pub moved: Bytes,
    pub spilled: Bytes,
    pub recomputed: Bytes,
    pub passes: u64,
}

/// The bytes that the job would hold with no budget, now and at the latest step's peak, and the `room` that a
/// plan has for them.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub now: Bytes,
    pub latest_peak: Bytes,
    pub room: Bytes,
}

impl Pressure {
    pub fn work(&self) -> Bytes {
        self.moved + self.spilled + self.recomputed
    }
}

impl State {
    fn pressure(&self) -> Pressure {
        let Counts { spilled, recomputed, passes, .. } = self.counts;
        Pressure { moved: self.engine.bytes_moved(), spilled, recomputed, passes }
    }
}

impl Runtime {
    /// Binds an object without a kind, for an owner that is passed to every allocation and fetch, so that
    /// no room has to be kept free for those. The object is bound even if this fails.
    pub(crate) fn enlist(&self, id: ObjectId, stream: Stream, owner: &mut dyn Owner) -> Result<()> {
        let state = &mut *self.state.lock();
        let at = &mut state.at(stream, Some(owner));
        let outcome = state.enlist(id, at);
        state.attempt(|_| outcome)
    }

    /// Unbinds an object, which stays for good at the address that its owner has.
    pub(crate) fn unbind(&self, id: ObjectId, stream: Stream) -> Result<()> {
        self.noting(Action::Unbind, Some(id), Some(stream))
            .attempt(|it| it.residency.unbind(it, id, stream))
    }

    /// Makes a bound object's address readable, wherever the object is.
    #[doc(hidden)]
    pub fn reveal(&self, id: ObjectId, owner: &mut dyn Owner) -> Result<()> {
        let state = &mut *self.state.lock();
        let at = &mut state.at(Stream::DEFAULT, Some(owner));
        state.attempt(|state| state.reveal(id, at))
    }

    /// Expands every compressed copy, or marks it as stale if its object is in fast memory.
    #[doc(hidden)]
    pub fn end_all_compression(&self, owner: &mut dyn Owner) -> Result<()> {
        let state = &mut *self.state.lock();
        let at = &mut state.at(Stream::DEFAULT, Some(owner));
        while let Some(&id) = state.switching.compressed.first() {
            state.attempt(|state| state.end_compression(id, at))?;
        }
        Ok(())
    }

    /// As [`switch`](Self::switch). `operators` is a hash of the operators since the last such call, by
    /// which the timer tells apart different work on the same kinds of objects.
    pub(crate) fn switch_after(
        &self,
        operators: u64,
        uses: &[(ObjectId, bool)],
        stream: Stream,
        owner: &mut dyn Owner,
    ) -> Result<()> {
        let mut state = self.noting_switch(uses, stream);
        state.timer.operators = operators;
        let switch = |state: &mut State, at: &mut At<'_>| state.residency.switch(state, uses, at);
        let Some(task) = state.beside_graphs(stream, owner, switch)? else { return Ok(()) };
        consulting::run(task, &mut state, stream);
        state.beside_graphs(stream, owner, State::end_switch)
    }

    /// Says that the uses of the last switch point have ended, without starting others.
    pub(crate) fn end_uses(&self, stream: Stream, owner: &mut dyn Owner) -> Result<()> {
        self.noting(Action::EndUses, None, Some(stream)).beside_graphs(
            stream,
            owner,
            |state, at| state.residency.end_uses(state, at),
        )
    }

    /// As [`fetch`](Self::fetch). If `owner` is given, bound objects can be evicted to make room.
    pub(crate) fn fetch_beside(
        &self,
        id: ObjectId,
        stream: Stream,
        owner: Option<&mut dyn Owner>,
    ) -> Result<Allocation> {
        let mut state = self.noting(Action::Fetch, Some(id), Some(stream));
        let at = &mut state.at(stream, owner);
        let fetched = self.insist(&mut state, |state| state.fetch(id, at));
        fetched.inspect(|_| consulting::run_task(&mut state, stream))
    }

    /// As [`end_idle_pass`](Self::end_idle_pass). False if the pass goes on.
    pub(crate) fn end_pass_if_idle(&self) -> bool {
        let mut state = self.state.lock();
        let is_idle = state.pass.saved == 0;
        if is_idle {
            state.observers.note(Action::EndIdlePass, None, None);
            let is_round = state.pass.is_open;
            state.end_pass();
            state.end_round_unless_stepped(is_round);
        }
        is_idle
    }

    /// Says that a forward follows a backward, and returns whether that ended the pass. A job whose autograd
    /// graphs always overlap, as in a pipeline, is never idle, so unless it marks its steps nothing else
    /// would end a pass.
    pub(crate) fn begin_forward(&self) -> bool {
        /// More than the micro-batches of most first steps, so that a step's mark has time to come.
        const MOST_OVERLAPS: u32 = 64;
        let mut state = self.state.lock();
        if state.counts.steps > 0 || state.pass.saved == 0 {
            return false;
        }
        state.observers.note(Action::Overlap, None, None);
        if state.pass.overlaps < MOST_OVERLAPS {
            state.pass.overlaps += 1;
            return false;
        }
        state.end_pass();
        state.end_round();
        true
    }

    pub(crate) fn has_room_for(&self, size: Bytes) -> bool {
        self.state.lock().fast.has_room_for(size)
    }

    /// Whether there would be room for `size` once the parked objects have left.
    pub(crate) fn can_make_room(&self, size: Bytes) -> bool {
        let State { fast, objects, .. } = &*self.state.lock();
        fast.has_room_for(size.saturating_sub(objects.movable.bytes))
    }

    pub(crate) fn capacity(&self) -> Bytes {
        self.state.lock().fast.capacity()
    }

    pub(crate) fn pressure(&self) -> Pressure {
        self.state.lock().pressure()
    }

    /// Registers a stream of the job's. Later moves wait for the stream, and the stream waits
    /// for earlier moves.
    pub(crate) fn meet_stream(&self, stream: Stream) -> Result<()> {
        let state = &mut *self.state.lock();
        if state.streams.contains(&stream) {
            return Ok(());
        }
        state.note_stream(stream);
        let has_own_work = !state.objects.bound.ids.is_empty() || state.pass.has_tiles;
        if has_own_work && !state.graphs.is_capturing() {
            state.attempt(|state| state.follow_the_job(stream))
        } else {
            Ok(())
        }
    }

    /// Makes later work on `stream` follow all that is now queued on `other`.
    pub(crate) fn follow(&self, stream: Stream, other: Stream) -> Result<()> {
        let state = &mut *self.state.lock();
        // A capture begins on an idle device.
        if stream == other || state.graphs.is_capturing() {
            return Ok(());
        }
        state.attempt(|state| state.order.follow(stream, other))
    }

    /// Queues `work` on `stream`, after all work now on the job's streams and before all their later work.
    pub(crate) fn among_all_streams<T>(
        &self,
        stream: Stream,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.state.lock().attempt(|state| state.follow_the_job(stream))?;
        let outcome = work();
        self.state.lock().attempt(|state| state.lead_the_job(stream)).and(outcome)
    }

    /// Whether the job has ever run out of room, or would with `more` bytes.
    pub(crate) fn is_short_of(&self, more: Bytes) -> bool {
        let state = &mut *self.state.lock();
        state.pass.has_overflowed || !state.fast.has_room_for(more)
    }

    /// Says that operators on `stream` are deferred, or run in tiles.
    pub(crate) fn begin_tiles(&self, stream: Stream) -> Result<()> {
        self.state.lock().pass.has_tiles = true;
        self.meet_stream(stream)
    }

    /// Counts a deferred result as live, since it would have memory without tiles.
    pub(crate) fn count_deferred(&self, size: Bytes) {
        self.state.lock().counts.add_live(size);
    }

    /// Stops counting a deferred result, which has died (`has_died`) or has been given memory.
    pub(crate) fn end_deferral(&self, size: Bytes, has_died: bool) {
        let counts = &mut self.state.lock().counts;
        counts.live = counts.live.saturating_sub(size);
        counts.tiled += if has_died { size } else { Bytes::ZERO };
    }

    pub(crate) fn size_of(&self, id: ObjectId) -> Bytes {
        self.state.lock().objects.get(id).map_or(Bytes::ZERO, |object| object.size)
    }

    pub(crate) fn fast_used(&self) -> Bytes {
        self.state.lock().fast.used()
    }

    /// Lets a storage of `size` go unwatched if it is small, the bytes that are not `movable` fit in half of
    /// the budget, and `are_as_expected` accepts the running totals. False if the storage has to be watched.
    pub(crate) fn try_to_leave_unwatched(
        &self,
        size: Bytes,
        movable: Bytes,
        are_as_expected: impl FnOnce(Pressure) -> bool,
    ) -> bool {
        let state = &mut *self.state.lock();
        let capacity = state.fast.capacity();
        // `movable` counts what has left the fast tier too.
        let may_go_unwatched = size < capacity / UNWATCHED_PER_BUDGET
            && state.counts.live.saturating_sub(movable) * 2 <= capacity
            && are_as_expected(state.pressure());
        let is_unmarked = may_go_unwatched && state.sites.sees_only_part;
        state.timer.unwatched = state.timer.unwatched.wrapping_add(is_unmarked.into());
        may_go_unwatched
    }

    pub(crate) fn demand(&self) -> Demand {
        let State { rounds, fast, counts, .. } = &*self.state.lock();
        let room = fast.capacity() - fast.capacity() / HEADROOM_PER_BUDGET;
        // Each pass of the first step was a round of its own.
        let latest_peak = if counts.steps > 1 { rounds.latest_need() } else { counts.needed };
        Demand { now: counts.live, latest_peak, room }
    }

    /// Tells the runtime that saves will be reported only for a forward's first `results`. `None` means all.
    pub(crate) fn set_watched_results(&self, results: Option<usize>) {
        let State { pass, sites, forecasts, .. } = &mut *self.state.lock();
        let head = results.and_then(NonZeroUsize::new);
        forecasts.is_new_kind |= std::mem::replace(&mut pass.head, head) != head && head.is_some();
        sites.sees_only_part = results.is_some();
    }

    /// Whether a shortage of memory is the only reason there could be to watch the job's operators.
    pub(crate) fn needs_no_watching(&self) -> bool {
        let State { objects, residency, observers, .. } = &*self.state.lock();
        objects.bound.ids.is_empty() && residency.copies() && !observers.is_recording()
    }

    /// The job's peak, if it has stayed within half of its budget and needs no watching.
    pub(crate) fn calm_peak(&self) -> Option<Bytes> {
        let is_plain = self.needs_no_watching();
        let State { fast, slow, pass, .. } = &*self.state.lock();
        let peak = Bytes(fast.usage.used.high_water);
        let was_short = pass.has_tiles || slow.usage.used.high_water > 0;
        (is_plain && !was_short && peak * 2 <= fast.capacity()).then_some(peak)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::policy::Registry;
    use crate::{Bytes, Config, Runtime, Sim, SimSpec, Stream};

    #[test]
    fn a_block_of_a_destroyed_stream_is_reused_after_that_streams_work() {
        let (size, time) = (Bytes::kib(64), Duration::from_millis(1));
        let sim = Sim::new(SimSpec { fast: size, slow: size, link: size });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        let theirs = runtime.create_stream().unwrap();
        let first =
            runtime.foreign_streams.during(theirs, || runtime.allocate(size, theirs)).unwrap();
        sim.fill(first.addr, size, 1, theirs, time).unwrap();
        runtime.foreign_streams.during(theirs, || runtime.free(first.id)).unwrap();
        sim.destroy_stream(theirs).unwrap();
        assert_eq!(runtime.allocate(size, Stream::DEFAULT).unwrap().addr, first.addr);
        sim.fill(first.addr, size, 2, Stream::DEFAULT, time).unwrap();
        drop(runtime);
        assert_eq!(sim.faults(), [""; 0]);
    }

    #[test]
    fn deferred_work_comes_after_every_streams_and_before_what_they_get_next() {
        let (size, time) = (Bytes::kib(64), Duration::from_millis(1));
        let sim = Sim::new(SimSpec { fast: size * 16, slow: size, link: size });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        let (ours, theirs) = (Stream::DEFAULT, runtime.create_stream().unwrap());
        let addr = runtime.allocate(size, theirs).unwrap().addr;
        runtime.begin_tiles(ours).unwrap();
        sim.fill(addr, size, 1, theirs, time).unwrap();
        runtime.among_all_streams(ours, || sim.fill(addr, size, 2, ours, time)).unwrap();
        assert_eq!(sim.load(addr, size, theirs, time).unwrap()[0], 2);
        assert_eq!(sim.faults(), [""; 0]);
    }
}
