//! Giving fast memory back in the middle of a job: when the budget is lowered, and when libraries
//! have taken the margin that was left for them.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use super::owner::At;
use super::{Runtime, State};
use crate::policy::Need;
use crate::{Bytes, Result, Stream};

impl Runtime {
    /// Lowers the budget to `most`, or raises it again, up to the one that was configured.
    pub(crate) fn limit_budget(&self, most: Bytes) -> Result<()> {
        self.make_way(|state| state.fast.set_budget(most))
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
    /// Before an allocation on a card that is nearly full.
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

    /// A kernel heap's kernels may be waiting for the lock, so beside one this is left to `step`.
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
