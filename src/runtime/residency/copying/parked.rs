//! Where an object's content is: evicting, writing back and fetching.
//!
//! A step that fails leaves the object with a valid copy.

use crate::heap::{Block, Change, Release};
use crate::order::Fence;
use crate::policy::{Need, View};
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::trace::Action;
use crate::{Bytes, Error, ObjectId, Result, Stream, Tier};

impl State {
    pub fn spill(&mut self, size: Bytes) {
        self.counts.spilled += size;
        self.expect_crossing();
        self.observers.note(Action::Spill(size), None, None);
        self.note_unmovable(size);
    }

    /// Leaves a parked object with one contiguous block that later work on the stream may use.
    pub fn unpark(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let stream = at.stream;
        if self.objects.get(id)?.fast.is_none() {
            self.residency.bring_back(self, id, at)?;
        }
        self.wait_for(id, stream)?;
        let object = self.objects.get_mut(id)?;
        let fence = object.busy_until();
        (object.parked, object.copy, object.home) = (None, None, stream);
        object.other_streams.clear();
        // The job may write to it now, and nothing would tell us.
        if object.fast.is_some()
            && let Some(stale) = object.slow.take()
        {
            self.slow.free(stale, Release::After(fence));
        }
        self.objects.reindex(id);
        Ok(())
    }

    pub fn copy_back(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let stream = at.stream;
        let object = self.objects.get(id)?;
        let (size, is_contiguous) =
            (object.size, object.slow.as_ref().and_then(Block::addr).is_some());
        let wants_fast = self.wants_fast(size, Some(id));
        if (wants_fast || !is_contiguous)
            && let Some(block) = self.make_room(size, Need::Use, at)?
        {
            self.counts.on_demand += size;
            return self.copy_in(id, block, Tier::Fast, stream);
        }
        if !is_contiguous {
            let block =
                self.allocate_slow(size, stream)?.ok_or_else(|| self.out_of_memory(size))?;
            self.copy_in(id, block, Tier::Slow, stream)?;
        }
        self.expect_crossing();
        if wants_fast {
            self.spill(size);
        }
        Ok(())
    }

    /// A fast block, for which the policy's victims are evicted as needed.
    pub fn make_room(&mut self, size: Bytes, need: Need, at: &mut At<'_>) -> Result<Option<Block>> {
        if self.timer.is_running() && !self.fast.has_hole(size, at.stream) {
            self.timer.pause();
        }
        loop {
            if let Some(block) = self.allocate_by_clearing(size, at)? {
                return Ok(Some(block));
            }
            if let Some(block) = self.fast.allocate(size, at.stream, &mut self.order)? {
                return Ok(Some(block));
            }
            if self.recall() {
                continue;
            }
            self.pass.has_overflowed = true;
            let has_switchable = self.objects.switchable.bytes > Bytes::ZERO && at.can_switch();
            let switchable =
                if has_switchable { self.objects.switchable.bytes } else { Bytes::ZERO };
            let unmovable = self.fast.used() - self.objects.movable.bytes - switchable;
            if unmovable + size <= self.fast.capacity() && self.evict_one(need, at)? {
                continue;
            }
            if need == Need::Use && std::mem::take(&mut self.fast.keeps_small_pages) {
                continue;
            }
            if need != Need::Use || size > self.fast.capacity() || !self.enlist_more(size, at)? {
                return Ok(None);
            }
        }
    }

    /// Evicts until any requests that add up to `room` would fit. False if they would not.
    pub fn keep_free(&mut self, room: Bytes, need: Need, at: &mut At<'_>) -> Result<bool> {
        while room > Bytes::ZERO && !self.fast.has_room_for(room) {
            if !self.evict_one(need, at)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Drops or evicts one object. False if the policy names no victim that can leave. If the slow tier has
    /// no room for one, the policy is asked for a smaller one, or one that has a copy there.
    pub fn evict_one(&mut self, need: Need, at: &mut At<'_>) -> Result<bool> {
        let mut too_large = None;
        loop {
            if need == Need::Use && self.drop_one(too_large.is_some(), at)? {
                return Ok(true);
            }
            let can_switch = !self.objects.switchable.ids.is_empty() && at.can_switch();
            let victim = self.ask_at(need, can_switch, |policy, view| {
                let view = &View { too_large, ..*view };
                view.movable().next()?;
                policy.victim(view).filter(|&id| view.may_evict(id))
            });
            let Some(id) = victim else {
                self.crossings.was_host_full |= need != Need::Prefetch && too_large.is_some();
                return Ok(false);
            };
            if self.evict_on_demand(id, at)? {
                return Ok(true);
            }
            too_large = Some(self.objects.get(id)?.size);
        }
    }

    /// Evicts an object whose room is needed now. False if the slow tier has no room for it.
    fn evict_on_demand(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<bool> {
        let written = self.engine.outbound.bytes;
        let evicted = if self.objects.bound.ids.contains(&id) {
            self.demote(id, at)
        } else {
            self.evict(id, at)
        };
        if self.engine.outbound.bytes > written {
            self.counts.on_demand += self.engine.outbound.bytes - written;
            self.pass.last_late_write = Some(self.pass.number);
        }
        evicted
    }

    /// Gives a parked object's fast memory to the stream. False if the slow tier is full.
    pub fn evict(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<bool> {
        while !self.write_back(id)? {
            if !self.give_up_a_copy(Bytes::ZERO, at)? {
                return Ok(false);
            }
        }
        self.release_fast(id, at.stream).map(|()| true)
    }

    pub fn release_fast(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        self.wait_for(id, stream)?;
        self.observers.note(Action::Evict, Some(id), None);
        self.fast.changes.tell(|| Change::Left(id));
        let block = self.objects.get_mut(id)?.fast.take();
        self.objects.reindex(id);
        block.map_or(Ok(()), |block| self.fast.free(block, Release::To(stream), &mut self.order))
    }

    /// Gives a parked object a slow copy. False if the slow tier is full.
    pub fn write_back(&mut self, id: ObjectId) -> Result<bool> {
        let object = self.objects.get(id)?;
        if object.fast.is_none() || object.slow.is_some() {
            return Ok(true);
        }
        self.timer.pause();
        self.free_copies_for_scattered(object.size)?;
        let (object, lane) = (self.objects.get_mut(id)?, &mut self.engine.outbound);
        let from = object.fast.as_ref().expect("it had a fast block just now");
        let Some(to) = self.slow.allocate_scattered(object.size, lane.stream, &mut self.order)?
        else {
            return Ok(false);
        };
        match lane.copy(from, &to, &object.busy_until(), &mut self.order) {
            Ok(end) => (object.copy, object.slow) = (Some(end), Some(to)),
            Err(error) => {
                self.slow.free(to, Release::To(lane.stream));
                return Err(error);
            }
        }
        self.sites.moved(object.site, object.size);
        self.observers.note(Action::Copy(Tier::Slow), Some(id), None);
        Ok(true)
    }

    /// Starts to bring an idle object back. False if there is no room for it and `leave` bytes more.
    pub fn prefetch(&mut self, id: ObjectId, leave: Bytes, at: &mut At<'_>) -> Result<bool> {
        let Ok(object) = self.objects.get(id) else { return Ok(true) };
        let (size, is_bound) = (object.size, object.binding.is_some());
        if !object.is_idle()
            || object.fast.is_some()
            || object.slow.is_none()
            || object.pin.is_some()
            || (is_bound && !at.can_rebind(id))
        {
            return Ok(true);
        }
        if leave > Bytes::ZERO && !self.keep_free(leave + size, Need::Prefetch, at)? {
            return Ok(false);
        }
        match self.make_room(size, Need::Prefetch, at)? {
            Some(block) if is_bound => self.start_arrival(id, block, at)?,
            Some(block) => self.copy_in(id, block, Tier::Fast, at.stream)?,
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Copies a parked object's slow block to `to`, a block of `tier` that was allocated on `stream`.
    fn copy_in(&mut self, id: ObjectId, to: Block, tier: Tier, stream: Stream) -> Result<()> {
        let (object, lane) = (self.objects.get_mut(id)?, &mut self.engine.inbound);
        let from = object.slow.as_ref().expect("an object without a fast block has a slow one");
        let mut after = object.busy_until();
        after.push(self.order.mark(stream));
        let copied = lane.copy(from, &to, &after, &mut self.order);
        let unused = match (&copied, tier) {
            (Err(_), _) => Some(to),
            (Ok(_), Tier::Fast) => object.fast.replace(to),
            (Ok(_), Tier::Slow) => object.slow.replace(to),
        };
        if let Ok(end) = copied {
            object.copy = Some(end);
            self.sites.moved(object.site, object.size);
            self.observers.note(Action::Copy(tier), Some(id), None);
        }
        let fence = Fence::from_slice(&[self.order.mark(lane.stream), self.order.mark(stream)]);
        self.note_arrival(id)?;
        match (unused, tier) {
            (Some(block), Tier::Fast) => {
                self.fast.free(block, Release::After(fence), &mut self.order)?
            }
            (Some(block), Tier::Slow) => self.slow.free(block, Release::After(fence)),
            (None, _) => {}
        }
        self.objects.reindex(id);
        copied.map(drop)
    }

    /// Tells the observer of an object's fast block. Call it once an object may have gained one.
    pub fn note_arrival(&self, id: ObjectId) -> Result<()> {
        if let Some(place) = self.objects.get(id)?.place() {
            self.fast.changes.tell(|| Change::Arrived(id, place));
        }
        Ok(())
    }

    /// Makes `stream` follow an object's copies and, if it is parked, its last use.
    pub fn wait_for(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        self.timer.pause();
        let object = self.objects.get(id)?;
        match object.copy {
            Some(copy) => self.engine.wait(stream, copy, &mut self.order),
            None => self.order.wait(stream, &object.busy_until()),
        }
    }

    pub fn out_of_memory(&mut self, requested: Bytes) -> Error {
        self.counts.out_of_memory += 1;
        let (limit, source) = self.slow.limit();
        Error::OutOfMemory {
            requested,
            fast_name: self.backend.spec().fast_name,
            fast_used: self.fast.used(),
            fast_capacity: self.fast.capacity(),
            slow_used: self.slow.used(),
            slow_limit: format!("the {limit} that {source} allows"),
        }
    }
}
