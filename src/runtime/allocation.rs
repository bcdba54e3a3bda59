//! Allocating and freeing. Each has a short path for the usual case, and a general one.

use super::owner::At;
use super::{Allocation, Owner, State};
use crate::heap::{Block, Change, Release};
use crate::lifetime::{Birth, Origin};
use crate::object::{Object, Role};
use crate::policy::{self, Event, Need};
use crate::{Bytes, ObjectId, Result, Stream, Tier};

/// Larger than any tier, and small enough that sums of sizes can't overflow.
const LARGEST_REQUEST: Bytes = Bytes(1 << 56);

impl State {
    #[inline]
    pub(super) fn allocate(
        &mut self,
        requested: Bytes,
        stream: Stream,
        origin: Origin,
        owner: Option<&mut (dyn Owner + '_)>,
    ) -> Result<Allocation> {
        let size = self.size_for(requested)?;
        self.note_stream(stream);
        if self.fast.is_cramped() {
            self.mind_the_card(stream)?;
        }
        let birth = self.predict(origin, requested);
        let placed = match self.graphs.is_capturing() {
            true => self.place_captured(size, stream),
            false => self.residency.place(self, size, &mut self.at(stream, owner)),
        };
        self.fast.serves_permanent = false;
        let placed = placed.inspect_err(|_| self.observers.freed(None, birth))?;
        Ok(self.admit(placed, requested, stream, origin, birth))
    }

    /// The size of the block for a request.
    #[inline]
    pub(super) fn size_for(&mut self, requested: Bytes) -> Result<Bytes> {
        if requested > LARGEST_REQUEST {
            return Err(self.out_of_memory(requested));
        }
        Ok(requested.max(Bytes(1)).round_up(self.fast.alignment()))
    }

    /// Makes the object for a new block.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        (block, tier): (Block, Tier),
        requested: Bytes,
        stream: Stream,
        origin: Origin,
        birth: Birth,
    ) -> Allocation {
        let size = requested.max(Bytes(1)).round_up(self.fast.alignment());
        let (addr, is_pooled) =
            (block.addr().expect("a new block is contiguous"), block.pool().is_some());
        let role = self.rebuilding.role();
        self.clock += if role == Role::Job { size.0 } else { 0 };
        self.note_unmovable(Bytes::ZERO);

        let (id, object) = self.objects.create();
        (object.requested, object.size, object.home) = (requested, size, stream);
        (object.born, object.last_access) = (self.clock, self.clock);
        (object.birth, object.role, object.origin) = (birth, role, None);
        *(if tier == Tier::Fast { &mut object.fast } else { &mut object.slow }) = Some(block);
        let allocation = Allocation { id, addr, tier, is_pooled };
        self.fast.changes.tell(|| Change::Allocated(id, object.place()));
        if role == Role::Job {
            let event = Event::Allocated(policy::Object::plain(id, object, tier));
            self.counts.add_live(size);
            self.observers.allocated(allocation, requested, stream, origin, birth);
            self.afterwards(|state| state.notify(event, stream));
        }
        allocation
    }

    #[cold]
    fn place_captured(&mut self, size: Bytes, stream: Stream) -> Result<(Block, Tier)> {
        let Some(pool) = self.implied_pool(stream)? else { return self.place_in_capture(size) };
        let block = self.place_in_pool(pool, size, stream)?;
        block.map(|block| (block, Tier::Fast)).ok_or_else(|| self.out_of_memory(size))
    }

    /// Takes a block from the fast or else the slow heap during a capture, when nothing can be evicted.
    pub(super) fn place_in_capture(&mut self, size: Bytes) -> Result<(Block, Tier)> {
        let (idle, _relaxed) = (self.idle_stream_of_capture(), self.relax_capture()?);
        if let Some(block) = self.fast.allocate(size, idle, &mut self.order)? {
            return Ok((block, Tier::Fast));
        }
        let block = self.slow.allocate_idle(size, idle)?.ok_or_else(|| self.out_of_memory(size))?;
        self.spill(size);
        Ok((block, Tier::Slow))
    }

    /// A block in the slow tier or, if that is full, in fast memory after all.
    pub(super) fn place_slow(
        &mut self,
        size: Bytes,
        stream: Stream,
        wants_fast: bool,
    ) -> Result<(Block, Tier)> {
        if let Some(block) = self.allocate_slow(size, stream)? {
            self.expect_crossing();
            if wants_fast {
                self.spill(size);
            }
            return Ok((block, Tier::Slow));
        }
        self.fast.recheck_capacity()?;
        match self.make_room(size, Need::Use, &mut At::on(stream))? {
            None => Err(self.out_of_memory(size)),
            Some(block) => Ok((block, Tier::Fast)),
        }
    }

    #[inline]
    pub(super) fn free(&mut self, id: ObjectId) -> Result<()> {
        self.fast.changes.tell(|| Change::Freed(id));
        if self.order.foreign.has_any() {
            let Object { home, other_streams, .. } = self.objects.get(id)?;
            other_streams.iter().chain([home]).for_each(|&it| self.order.foreign.assume_work(it));
        }
        self.keep_for_pools(id)?;
        let mut object = self.objects.remove(id)?;
        self.observers.freed((object.role != Role::Scratch).then_some(id), object.birth);
        if object.role != Role::Scratch {
            self.counts.live = self.counts.live.saturating_sub(object.size);
        }
        let home = object.home;
        if object.is_plain()
            && object.fast.as_ref().is_some_and(|it| self.fast.free_at_once(it, home))
        {
            let event = Event::Freed(policy::Object::plain(id, &object, Tier::Fast));
            object.fast = None;
            self.objects.recycle(object);
            self.afterwards(|state| state.notify(event, home));
        } else {
            self.free_slowly(id, *object);
        }
        Ok(())
    }

    #[inline(never)]
    fn free_slowly(&mut self, id: ObjectId, mut object: Object) {
        let (last_seen, home) = (policy::Object::of(id, &object, self.pass.number), object.home);
        self.sites.freed(object.site, object.size, self.clock - object.born, object.was_fetched);
        if object.binding.is_some() {
            self.switching.forget(id);
        }
        self.residency.free(self, &mut object);
        let mut fence = object.busy_until();
        if object.parked.is_none() && !(fence.is_empty() && object.other_streams.is_empty()) {
            for &stream in object.other_streams.iter().chain([&home]) {
                fence.push(self.order.seal_if_possible(stream));
            }
        }
        let only_home = fence.iter().all(|mark| mark.stream == home);
        let release = if only_home { Release::To(home) } else { Release::After(fence) };
        self.free_blocks(object.fast, object.slow, release);
        if object.role == Role::Scratch {
            return;
        }
        self.afterwards(|state| state.notify(Event::Freed(last_seen), home));
        self.let_go(object.saved_in);
    }

    #[inline]
    pub(super) fn free_blocks(
        &mut self,
        fast: Option<Block>,
        slow: Option<Block>,
        release: Release,
    ) {
        if let Some(block) = slow {
            self.slow.free(block, release.clone());
        }
        if let Some(block) = fast {
            self.afterwards(|state| state.fast.free(block, release, &mut state.order));
        }
    }
}
