//! Bound objects, which their owner can reach at any time. They move by copy, then switch: the old block
//! stays valid until the owner has been pointed at the new one, in a call that was given the owner.
//!
//! A write can come between the copy and the switch, so the owner is asked about writes. Where the owner may
//! miss a write, a checksum (*fingerprint*) detects it at eviction. So an unchanged object can safely leave
//! with no transfer.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::packing::Packing;
use crate::heap::Block;
use crate::order::Fence;
use crate::policy::{Event, Move, Need, Task};
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::trace::Action;
use crate::units::Span;
use crate::{Addr, Bytes, ObjectId, Result, Stream, Tier};

/// The runtime's bookkeeping for switching bound objects.
#[derive(Default)]
pub struct Switching {
    /// The objects that are in use, or new, or held by something that can't be rebound.
    pub busy: Vec<ObjectId>,
    /// The objects that were prefetched and are not switched yet.
    pub(super) arriving: Vec<ObjectId>,
    /// The objects whose slow copy is compressed.
    pub compressed: BTreeSet<ObjectId>,
    /// The policy's moves that have to wait for a switch point.
    pub pending: Vec<Move>,
    /// The most fast memory that nothing could have moved, in this pass and the one before.
    unmovable: Bytes,
    unmovable_before: Option<Bytes>,
    /// Whether the pass began with a switch point, so that `unmovable` covers all of it.
    seen_from_start: bool,
    /// Whether the owner is passed to allocations, so that they can evict bound objects.
    pub is_attended: bool,
    /// The bytes that found no room because the owner could switch nothing just then.
    pub interrupted: Bytes,
    pub(super) packing: Packing,
}

impl Switching {
    /// Forgets an object that is no longer bound.
    pub fn forget(&mut self, id: ObjectId) {
        self.busy.retain(|&other| other != id);
        self.arriving.retain(|&other| other != id);
        self.compressed.remove(&id);
    }

    pub fn end_pass(&mut self) {
        let peak = std::mem::take(&mut self.unmovable);
        if std::mem::take(&mut self.seen_from_start) {
            // A light pass, such as an evaluation, is no reason to forget a heavy one at once.
            self.unmovable_before = Some(peak.max(self.unmovable_before.unwrap_or(peak) * 31 / 32));
        }
    }
}

impl State {
    pub fn unbind(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        // A capture allows no event, so the copy stays until the object is freed.
        if self.graphs.is_capturing() {
            return self.occupy(id);
        }
        self.drop_spare_copy(id)?;
        if self.switching.arriving.contains(&id) {
            self.drop_fast(id, stream)?;
        }
        if self.objects.binding(id)?.live == Tier::Slow {
            self.expect_crossing();
        }
        self.forget_binding(id)
    }

    pub fn switch(&mut self, uses: &[(ObjectId, bool)], at: &mut At<'_>) -> Result<Option<Task>> {
        self.note_stream(at.stream);
        self.timer.pause();
        if !self.pass.is_open {
            self.switching.seen_from_start = true;
            self.begin_pass(at.stream)?;
        }
        for &(id, _) in uses {
            self.occupy(id)?;
        }
        self.release_all_but(uses, at)?;
        self.pack_if_due(at)?;
        self.carry_out_pending(None, at)?;
        for &(id, writes) in uses {
            let binding = self.objects.binding(id)?;
            (binding.changed, binding.is_written) = (binding.changed | writes, writes);
            self.bring_in(id, at)?;
            let binding = self.objects.binding(id)?;
            if binding.live == Tier::Slow {
                binding.changed = false;
                self.expect_crossing();
            } else if writes {
                self.drop_spare_copy(id)?;
            }
            self.clock += self.objects.get(id)?.size.0;
        }
        for &(id, _) in uses {
            self.note_fetch(id, at.stream)?;
        }
        self.timer.mark(None::<()>, at.stream);
        self.notify(Event::SwitchPoint, at.stream)?;
        match self.policy.task() {
            None => self.end_switch(at).map(|()| None),
            task => Ok(task),
        }
    }

    pub fn end_switch(&mut self, at: &mut At<'_>) -> Result<()> {
        self.timer.pause();
        self.repay_unless_lending(at)?;
        // An allocation that is not given the owner can't evict a bound object, so make room now.
        let room = self.ask(Need::Room, |policy, view| policy.room(view));
        self.keep_free(room, Need::Room, at)?;
        self.carry_out_pending(Some(room), at)
    }

    pub fn end_uses(&mut self, at: &mut At<'_>) -> Result<()> {
        self.note_stream(at.stream);
        self.release_all_but(&[], at)?;
        self.carry_out_pending(None, at)
    }

    pub fn settle(&mut self, at: &mut At<'_>) -> Result<()> {
        self.timer.pause();
        self.residency.end_uses(self, at)?;
        while let Some(&id) = self.switching.arriving.first() {
            self.arrive(id, at)?;
        }
        Ok(())
    }

    /// Brings objects in for a use that is no part of the pass.
    pub fn bring_in_unannounced(&mut self, ids: &[ObjectId], at: &mut At<'_>) -> Result<()> {
        let is_idle = |id: &ObjectId| self.objects.get(*id).is_ok_and(|object| object.is_idle());
        let idle: Vec<ObjectId> = ids.iter().copied().filter(is_idle).collect();
        idle.iter().try_for_each(|&id| self.occupy(id))?;
        let (used, free) = (self.fast.used(), self.fast.assured_room());
        ids.iter().try_for_each(|&id| self.bring_in(id, at))?;
        if self.fast.used() > used {
            // These objects must not use up the room that the last switch point made for allocations.
            let room = self.ask(Need::Room, |policy, view| policy.room(view));
            self.keep_free(room.min(free), Need::Room, at)?;
        }
        self.switching.busy.retain(|id| !idle.contains(id));
        for id in idle {
            self.objects.binding(id)?.idle = true;
            self.objects.reindex(id);
        }
        Ok(())
    }

    /// After a failure, treats every block but the one that the owner points at as stale.
    pub fn forget_switches(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for id in self.objects.bound.ids.clone() {
            let binding = self.objects.binding(id)?;
            binding.changed = binding.live == Tier::Fast;
            let (is_in_slow, object) = (!binding.changed, self.objects.get(id)?);
            if is_in_slow && object.fast.is_some() {
                outcome = outcome.and(self.drop_fast(id, object.home));
            }
        }
        outcome
    }

    /// Updates the pass's peak of unmovable memory, counting `spilled` bytes that found no room.
    pub fn note_unmovable(&mut self, spilled: Bytes) {
        self.switching.unmovable = self.switching.unmovable.max(self.unmovable() + spilled);
    }

    /// The free room to keep at a switch point, without a plan.
    pub fn cautious_room(&self) -> Bytes {
        if self.switching.is_attended {
            return self.switching.interrupted;
        }
        let (capacity, now) = (self.fast.capacity(), self.unmovable());
        let room = match self.switching.unmovable_before {
            _ if !self.pass.has_overflowed => Bytes::ZERO,
            Some(before) => (before.max(self.switching.unmovable) * 9 / 8).saturating_sub(now),
            None => (capacity / 2).saturating_sub(now).max(capacity / 4),
        };
        room.saturating_sub(self.objects.movable.bytes)
    }

    pub fn unmovable(&self) -> Bytes {
        self.fast.used() - self.objects.movable.bytes - self.objects.switchable.bytes
    }

    pub fn occupy(&mut self, id: ObjectId) -> Result<()> {
        let binding = self.objects.binding(id)?;
        binding.is_leaving = false;
        if std::mem::take(&mut binding.idle) {
            self.switching.busy.push(id);
            self.objects.reindex(id);
        }
        Ok(())
    }

    fn release_all_but(&mut self, uses: &[(ObjectId, bool)], at: &mut At<'_>) -> Result<()> {
        let is_unused = |id: &&ObjectId| uses.iter().all(|used| used.0 != **id);
        let unused: SmallVec<[_; 8]> =
            self.switching.busy.iter().filter(is_unused).copied().collect();
        unused.into_iter().try_for_each(|id| self.release(id, at))
    }

    /// Lets a busy object move, unless something still holds it.
    pub fn release(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let object = self.objects.get(id)?;
        let pin = object.pin;
        if object.is_idle() || object.is_pooled() || !at.can_rebind(id) {
            return Ok(());
        }
        if pin == Some(Tier::Fast) {
            self.bring_in(id, at)?;
        }
        self.switching.busy.retain(|&other| other != id);
        self.objects.binding(id)?.idle = true;
        self.objects.reindex(id);
        match pin {
            Some(Tier::Slow) if self.objects.get(id)?.fast.is_some() => {
                self.demote(id, at).map(drop)
            }
            Some(_) => Ok(()),
            None => self.announce(Event::Parked, id, at.stream),
        }
    }

    /// Starts the pending write-backs and, if the `room` that they must leave is known, prefetches.
    fn carry_out_pending(&mut self, mut room: Option<Bytes>, at: &mut At<'_>) -> Result<()> {
        for wanted in std::mem::take(&mut self.switching.pending) {
            match (wanted, room) {
                (Move::WriteBack(id) | Move::CopyEarly(id), _)
                    if self.objects.switchable.ids.contains(&id) =>
                {
                    self.objects.binding(id)?.is_leaving |= wanted == Move::WriteBack(id);
                    self.snapshot(id, at)?;
                }
                (Move::Release(id), _) if self.objects.switchable.ids.contains(&id) => {
                    self.demote_if_free(id, at)?
                }
                (Move::Prefetch(id), Some(leave)) if !self.prefetch(id, leave, at)? => room = None,
                _ => {}
            }
        }
        Ok(())
    }

    /// Points the owner at fast memory, if the policy wants that and room can be made.
    fn bring_in(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let object = self.objects.get(id)?;
        let (size, pin) = (object.size, object.pin);
        if object.fast.is_none() && pin != Some(Tier::Slow) && at.can_rebind(id) && at.can_switch()
        {
            if pin.is_none() && !self.wants_fast(size, Some(id)) {
                return self.reveal(id, at);
            }
            match self.make_room(size, Need::Use, at)? {
                Some(block) => {
                    self.counts.on_demand += size;
                    self.start_arrival(id, block, at)?;
                }
                None => self.spill(size),
            }
        }
        if self.switching.arriving.contains(&id) {
            self.arrive(id, at)?;
        }
        self.reveal(id, at)
    }

    /// Starts to copy the slow block into `block`. The owner still uses the slow one.
    pub fn start_arrival(&mut self, id: ObjectId, block: Block, at: &mut At<'_>) -> Result<()> {
        self.objects.get_mut(id)?.fast = Some(block);
        self.note_arrival(id)?;
        self.objects.reindex(id);
        self.switching.arriving.push(id);
        if !at.was_written(id) {
            self.compress_if_due(id, at)?;
        }
        self.copy_across(id, Tier::Fast, at.stream)
    }

    pub(super) fn arrive(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        if !at.can_rebind(id) || !at.can_switch() {
            self.drop_fast(id, at.stream)?;
            return self.occupy(id);
        }
        if at.was_written(id) {
            self.copy_across(id, Tier::Fast, at.stream)?;
        }
        self.wait_for(id, at.stream)?;
        self.switching.arriving.retain(|&other| other != id);
        let (fast, slow) = self.spans(id)?;
        self.expand_arrival(id, fast, at.stream)?;
        self.engine.inbound.verify(slow, fast, self.order.foreign.usable(at.stream)?)?;
        // An object that is about to be written gets its fingerprint when it is written back.
        if !self.objects.binding(id)?.changed {
            self.take_fingerprint(id, at)?;
        }
        self.finish_switch(id, Tier::Fast, fast.start, at)?;
        self.review_compression(id, at)
    }

    /// Copies an object to its slow block, if it is known to have changed. False if the slow tier is full.
    fn snapshot(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<bool> {
        if self.objects.binding(id)?.live == Tier::Slow {
            return Ok(true);
        }
        if self.objects.get(id)?.slow.is_none() {
            self.timer.pause();
            let size = self.objects.get(id)?.size;
            self.free_copies_for(size, at)?;
            let block = self.allocate_copy(size, at)?;
            if block.is_none() {
                return Ok(false);
            }
            self.objects.get_mut(id)?.slow = block;
        }
        if self.has_changed(id, at)? {
            self.timer.pause();
            self.take_fingerprint(id, at)?;
            self.note_plain_copy(id)?;
            self.copy_across(id, Tier::Slow, at.stream)?;
            self.objects.binding(id)?.changed = false;
        }
        Ok(true)
    }

    /// Whether an object in fast memory needs a new copy.
    fn has_changed(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<bool> {
        let binding = self.objects.binding(id)?;
        let is_unchecked = binding.fingerprint.is_none() && at.hides_writes(id);
        binding.changed |= at.was_written(id) | is_unchecked;
        Ok(binding.changed)
    }

    fn take_fingerprint(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        if !at.hides_writes(id) {
            return Ok(());
        }
        self.follow_the_job(at.stream)?;
        let ((fast, _), stream) = (self.spans(id)?, self.order.foreign.usable(at.stream)?);
        match &mut self.objects.binding(id)?.fingerprint {
            Some(fingerprint) => fingerprint,
            none => none.insert(self.backend.fingerprint()?),
        }
        .take(fast, stream)
    }

    fn demote_if_free(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        if self.objects.binding(id)?.live == Tier::Slow {
            return Ok(());
        }
        let changed = self.has_changed(id, at)?;
        let object = self.objects.get(id)?;
        if !changed && object.slow.is_some() && self.order.is_done(object.copy.as_slice())? {
            self.demote(id, at)?;
        }
        Ok(())
    }

    /// Evicts an idle bound object, or marks it busy if it can't be switched now. False if the slow
    /// tier is full.
    pub fn demote(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<bool> {
        if self.objects.binding(id)?.live == Tier::Fast {
            if !at.can_rebind(id) || !at.can_switch() {
                return self.occupy(id).map(|()| true);
            }
            if !self.snapshot(id, at)? {
                return Ok(false);
            }
            self.wait_for(id, at.stream)?;
            self.follow_the_job(at.stream)?;
            let ((fast, slow), stream) = (self.spans(id)?, self.order.foreign.usable(at.stream)?);
            if let Some(fingerprint) = &mut self.objects.binding(id)?.fingerprint {
                fingerprint.copy_if_changed(fast, slow.start, stream)?;
            }
            self.engine.outbound.verify(fast, slow, stream)?;
            let addr = self.slow_address(id)?;
            self.finish_switch(id, Tier::Slow, addr, at)?;
            self.switching.packing.note_departure(id);
        }
        self.drop_fast(id, at.stream).map(|()| true)
    }

    fn drop_fast(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        self.switching.arriving.retain(|&other| other != id);
        self.release_fast(id, stream)
    }

    fn finish_switch(
        &mut self,
        id: ObjectId,
        live: Tier,
        addr: Addr,
        at: &mut At<'_>,
    ) -> Result<()> {
        // Any stream may use the object next. The job knows nothing of the move, so it won't wait by itself.
        self.lead_the_job(at.stream)?;
        let binding = self.objects.binding(id)?;
        (binding.live, binding.is_leaving) = (live, false);
        at.rebind(id, addr);
        self.objects.get_mut(id)?.copy = None;
        Ok(())
    }

    /// Copies the other block into that of tier `to`, after all the job's work so far.
    fn copy_across(&mut self, id: ObjectId, to: Tier, stream: Stream) -> Result<()> {
        let (fast, slow) = self.spans(id)?;
        let form = &mut self.objects.binding(id)?.form;
        form.arriving = form.runs.clone();
        let (runs, object) = (&form.runs.clone(), self.objects.get_mut(id)?);
        let mut after = Fence::from_iter(object.copy);
        after.extend(self.streams.iter().chain([&stream]).map(|&stream| self.order.mark(stream)));
        let (lane, from, target) = match to {
            Tier::Fast => (&mut self.engine.inbound, slow, fast),
            Tier::Slow => (&mut self.engine.outbound, fast, slow),
        };
        object.copy = Some(lane.snapshot(from, runs, target.start, &after, &mut self.order)?);
        self.sites.moved(object.site, object.size);
        self.observers.note(Action::Copy(to), Some(id), None);
        Ok(())
    }

    pub fn follow_the_job(&mut self, stream: Stream) -> Result<()> {
        self.streams.iter().try_for_each(|&other| self.order.follow(stream, other))
    }

    /// Makes later work on all the job's streams follow what is now queued on `stream`.
    pub fn lead_the_job(&mut self, stream: Stream) -> Result<()> {
        self.streams.iter().try_for_each(|&other| self.order.follow(other, stream))
    }

    /// The fast and the slow range of an object that has both.
    fn spans(&self, id: ObjectId) -> Result<(Span, Span)> {
        Ok((self.span_in(id, Tier::Fast)?, self.span_in(id, Tier::Slow)?))
    }

    /// The range of an object that has a block in `tier`.
    pub(super) fn span_in(&self, id: ObjectId, tier: Tier) -> Result<Span> {
        let object = self.objects.get(id)?;
        let block = if tier == Tier::Fast { &object.fast } else { &object.slow };
        let addr = block.as_ref().and_then(Block::addr);
        Ok(Span::new(addr.expect("a bound object's blocks are contiguous"), object.size))
    }
}
