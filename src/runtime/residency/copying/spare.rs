//! The slow copies that bound objects keep while they are in fast memory.
//!
//! With such a copy, an unchanged object leaves with no transfer. But unplanned evictions reach every object
//! in turn, and would pin host memory for all of them. A copy is freed as soon as its object is written.

use std::cmp::Reverse;

use crate::heap::Release;
use crate::object::Object;
use crate::order::Fence;
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::{Bytes, ObjectId, Result, Tier};

/// The slow tier grows for unplanned copies only up to this many eighths of the job's excess over budget.
const EIGHTHS_OF_EXCESS: u64 = 9;

impl State {
    pub fn drop_spare_copy(&mut self, id: ObjectId) -> Result<bool> {
        let object = self.objects.get_mut(id)?;
        let Some(binding) = object.binding.as_mut().filter(|it| it.live == Tier::Fast) else {
            return Ok(false);
        };
        let Some(block) = object.slow.take() else { return Ok(false) };
        binding.changed = true;
        let mut fence = Fence::from_iter(object.copy);
        fence.extend(self.streams.iter().map(|&stream| self.order.mark(stream)));
        self.slow.free(block, Release::After(fence));
        self.note_plain_copy(id).map(|()| true)
    }

    /// Frees copies that no plan counts on, if a contiguous slow block of `size` would otherwise grow the slow
    /// tier beyond what the job's excess calls for. Free bytes don't count unless they lie side by side: with
    /// weights of mixed sizes, up to a fifth of the tier is in holes that are too small for the largest.
    pub(super) fn free_copies_for(&mut self, size: Bytes, at: &mut At<'_>) -> Result<()> {
        let (limit, stream) = (self.host_for_excess(), self.engine.outbound.stream);
        while self.slow.pinned() + size > limit
            && self.slow.place_without_growth(size, stream, &mut self.order)?.is_none()
        {
            if self.drop_copy_like(size)? {
                continue;
            }
            // After a change of plan, switch a prefetched object that will stay now, so its copy
            // can be freed.
            let stays = |id: &&ObjectId| !self.policy.counts_on_copy(**id);
            match self.switching.arriving.iter().find(stays) {
                Some(&id) if at.can_rebind(id) && at.can_switch() => self.arrive(id, at)?,
                _ => break,
            }
        }
        Ok(())
    }

    /// As [`free_copies_for`](Self::free_copies_for), for a block that may be scattered over any holes.
    pub(super) fn free_copies_for_scattered(&mut self, size: Bytes) -> Result<()> {
        let limit = self.host_for_excess().max(self.slow.pinned());
        while self.slow.used() + size > limit && self.drop_copy_like(size)? {}
        Ok(())
    }

    fn host_for_excess(&self) -> Bytes {
        self.counts.needed.saturating_sub(self.fast.capacity()) * EIGHTHS_OF_EXCESS / 8
    }

    /// Frees the smallest unplanned copy of at least `size`, or else the largest. False if there is none.
    fn drop_copy_like(&mut self, size: Bytes) -> Result<bool> {
        let rank = |(id, it): (ObjectId, &Object)| {
            (it.size < size, it.size.abs_diff(size), Reverse(it.last_access), id)
        };
        let best = self.unplanned_copies().map(rank).min();
        best.map_or(Ok(false), |(.., id)| self.drop_spare_copy(id))
    }

    pub fn drop_unplanned_copies(&mut self) -> Result<()> {
        let ids: Vec<ObjectId> = self.unplanned_copies().map(|(id, _)| id).collect();
        ids.into_iter().try_for_each(|id| self.drop_spare_copy(id).map(drop))
    }

    fn unplanned_copies(&self) -> impl Iterator<Item = (ObjectId, &Object)> {
        let bound =
            self.objects.bound.ids.iter().filter_map(|&id| Some((id, self.objects.get(id).ok()?)));
        bound.filter(|&(id, object)| {
            let is_spare = object.slow.is_some() && matches!(object.live(), Some((_, Tier::Fast)));
            is_spare && !self.policy.counts_on_copy(id)
        })
    }
}
