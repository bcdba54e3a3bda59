//! Going on when the slow tier is full.
//!
//! Objects that are in both tiers then give up their slow copies, one at a time, so a plan goes on with fewer
//! copies in flight. A victim that still finds no room in the slow tier stays, and another
//! is evicted instead.

use std::cmp::Reverse;

use crate::heap::{Block, Release};
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::{Bytes, ObjectId, Result, Stream};

impl State {
    /// A slow block for a request that can go nowhere else. All spare slow copies are freed for it
    /// if need be.
    pub fn allocate_slow(&mut self, size: Bytes, stream: Stream) -> Result<Option<Block>> {
        self.timer.pause();
        match self.slow.allocate(size, stream, &mut self.order)? {
            None if self.drop_all_copies()? => self.slow.allocate(size, stream, &mut self.order),
            block => Ok(block),
        }
    }

    /// Frees the slow copy of every object that is in both tiers. False if there were none.
    fn drop_all_copies(&mut self) -> Result<bool> {
        let mut has_dropped = false;
        for id in self.objects.bound.ids.clone() {
            has_dropped |= self.drop_spare_copy(id)?;
        }
        for id in self.objects.movable.ids.clone() {
            let object = self.objects.get_mut(id)?;
            if let Some(copy) = object.slow.take() {
                self.slow.free(copy, Release::After(object.busy_until()));
                has_dropped = true;
            }
        }
        Ok(has_dropped)
    }

    /// A slow block for a bound object's write-back.
    pub(super) fn allocate_copy(&mut self, size: Bytes, at: &mut At<'_>) -> Result<Option<Block>> {
        loop {
            let block = self.slow.allocate(size, self.engine.outbound.stream, &mut self.order)?;
            if block.is_some() || !self.give_up_a_copy(size, at)? {
                return Ok(block);
            }
        }
    }

    /// Frees one bound object's slow copy of at least `least`. False if there is none. An object that is
    /// leaving keeps its copy, and one that is arriving has to be waited for, so it comes last.
    pub(super) fn give_up_a_copy(&mut self, least: Bytes, at: &mut At<'_>) -> Result<bool> {
        let arriving = &self.switching.arriving;
        let can_switch = !arriving.is_empty() && at.can_switch();
        let rank = |&id: &ObjectId| {
            let object = self.objects.get(id).ok()?;
            let is_in_both = object.fast.is_some() && object.slow.is_some();
            if !is_in_both || object.size < least || object.binding.as_ref()?.is_leaving {
                return None;
            }
            let turn = arriving.iter().position(|&other| other == id);
            let is_counted_on = self.policy.counts_on_copy(id);
            let rank = (object.size, turn, is_counted_on, Reverse(object.last_access), id);
            (turn.is_none() || (can_switch && at.can_rebind(id))).then_some(rank)
        };
        let Some((_, turn, .., id)) = self.objects.bound.ids.iter().filter_map(rank).min() else {
            return Ok(false);
        };
        if turn.is_some() {
            self.arrive(id, at)?;
        }
        self.drop_spare_copy(id)
    }
}
