//! Giving memory back in the middle of a job: when the budget is lowered, when libraries have taken the
//! margin that was left for them, and when the first steps have pinned more than the rest need.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::ops::Range;

use super::owner::At;
use super::sizing::check_budget;
use super::{Owner, Runtime, State};
use crate::policy::Need;
use crate::{Bytes, Result, Size, Stream};

/// The rounds in which the slow tier's use is measured, to decide how much pinned memory to keep.
const HOST_WATCHED: Range<u64> = 8..16;

impl Runtime {
    /// Lowers the budget to `most`, or raises it again, up to the one that was configured.
    pub(crate) fn limit_budget(&self, most: Bytes) -> Result<()> {
        self.make_way(|state| state.fast.set_budget(most))
    }

    /// Replaces the configured budget, capped at this job's `share` of the card. With `None`, the new budget
    /// is all the memory that is free.
    pub(crate) fn change_budget(&self, budget: Option<Size>, share: Bytes) -> Result<()> {
        let spec = self.backend.spec();
        self.make_way(|state| {
            let budget = match budget {
                Some(size) => check_budget(size, spec.fast_total, state.fast.page(), &spec.name)?,
                None => state.fast.measure_capacity().map(|()| state.fast.possible_budget())?,
            };
            state.fast.set_largest_budget(budget)?;
            state.rounds.start_over();
            state.pass.has_overflowed &= budget < state.counts.needed;
            state.fast.set_budget(share)
        })
    }

    /// The size of the job's objects and the room on the card, if the objects don't fit there.
    pub(crate) fn excess_over_the_card(&self) -> Result<Option<(Bytes, Bytes)>> {
        let State { fast, counts, .. } = &mut *self.state.lock();
        fast.measure_capacity()?;
        Ok(Some((counts.live, fast.possible_budget())).filter(|(live, room)| live > room))
    }

    /// Gives back the memory beyond the budget, evicting bound objects too if need be.
    pub(crate) fn repay_beside(&self, stream: Stream, owner: &mut dyn Owner) -> Result<()> {
        self.state.lock().beside_graphs(stream, owner, State::repay_unless_lending)
    }

    /// Leaves `extra` bytes more of the card free from now on.
    pub(crate) fn widen_margin(&self, extra: Bytes) -> Result<()> {
        self.make_way(|state| state.fast.widen_margin(extra))
    }

    /// What a library may plan to take for its scratch space.
    pub(crate) fn room_for_scratch(&self) -> Bytes {
        let fast = &self.state.lock().fast;
        // Under pressure nothing is free, but room is made on demand.
        fast.assured_room().max(fast.capacity() / 16)
    }

    fn make_way(&self, change: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        self.let_kernels_end(|_| true)?;
        self.state.lock().attempt(|state| {
            state.relax_capture().and_then(|_relaxed| change(state))?;
            let stream = state.streams.first().copied();
            stream.map_or(Ok(()), |stream| state.repay(&mut At::on(stream)))
        })
    }
}

impl State {
    /// Whether the card has room for a budget that is larger by an eighth.
    pub(super) fn can_grow(&self) -> bool {
        self.fast.possible_budget() > self.fast.capacity() + self.fast.capacity() / 8
    }

    /// Gives back, once, the pinned memory that only the first rounds needed. Called as each round ends.
    /// It waits for the stream, so it does nothing if there is a kernel heap, whose kernels may
    /// need the lock.
    pub(super) fn mind_the_host(&mut self, round: u64) -> Result<()> {
        let may_wait = self.slow.may_wait && self.residency.copies() && !self.graphs.is_capturing();
        let Some(&stream) = self.streams.first().filter(|_| may_wait) else { return Ok(()) };
        if round == HOST_WATCHED.start {
            self.drop_unplanned_copies()?;
            self.slow.recent_use = Bytes::ZERO;
        }
        let used = self.slow.recent_use.max(self.slow.used());
        if round == HOST_WATCHED.end && self.slow.pinned() > used * 5 / 4 {
            self.slow.trim_to(used * 9 / 8, stream, &mut self.order)?;
        }
        Ok(())
    }

    /// Before an allocation on a nearly full card, gives memory back if others have taken the margin.
    #[cold]
    pub(super) fn mind_the_card(&mut self, stream: Stream) -> Result<()> {
        if self.graphs.is_capturing()
            || !self.residency.copies()
            || !self.fast.look_at_the_card()?
        {
            return Ok(());
        }
        self.repay_unless_lending(&mut At::on(stream))
    }

    /// Calls `repay`, unless a kernel heap's kernels may be waiting for the lock. Then `step` does it.
    pub(super) fn repay_unless_lending(&mut self, at: &mut At<'_>) -> Result<()> {
        if self.lending.is_some() { Ok(()) } else { self.repay(at) }
    }

    /// Evicts and unmaps until the heap is within its capacity, as far as that can be done now.
    /// It waits for the stream.
    pub(super) fn repay(&mut self, at: &mut At<'_>) -> Result<()> {
        let may_evict = !self.graphs.is_capturing() && self.residency.copies();
        if self.fast.overdraft() == Bytes::ZERO || !may_evict {
            return Ok(());
        }
        self.timer.pause();
        self.recall();
        while self.fast.free_pages() < self.fast.overdraft() && self.evict_one(Need::Use, at)? {}
        if self.fast.free_pages() == Bytes::ZERO {
            return Ok(());
        }
        self.fast.trim_to(self.fast.capacity(), at.stream, &mut self.order)
    }
}
