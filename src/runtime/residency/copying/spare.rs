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
        Ok(true)
    }

    /// Frees copies that no plan counts on, if a new slow block of `size` would otherwise grow the slow
    /// tier beyond what the job's excess calls for.
    pub(super) fn free_copies_for(&mut self, size: Bytes, at: &mut At<'_>) -> Result<()> {
        let excess = self.counts.needed.saturating_sub(self.fast.capacity());
        let limit = (excess * EIGHTHS_OF_EXCESS / 8).max(Bytes(self.slow.usage.used.high_water));
        while self.slow.used() + size > limit {
            let rank = |(id, it): (ObjectId, &Object)| {
                (it.size < size, it.size.abs_diff(size), Reverse(it.last_access), id)
            };
            if let Some((.., id)) = self.unplanned_copies().map(rank).min() {
                self.drop_spare_copy(id)?;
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
