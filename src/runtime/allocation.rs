//! Allocating and freeing. Each has a short path for the usual case, and a general one.

use super::residency::At;
use super::{Allocation, State};
use crate::heap::{Block, Release};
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
    ) -> Result<Allocation> {
        if requested > LARGEST_REQUEST {
            return Err(self.out_of_memory(requested));
        }
        self.note_stream(stream);
        let size = requested.max(Bytes(1)).round_up(self.fast.alignment());
        let birth = self.predict(origin, requested);
        let is_usual = !self.graphs.is_capturing() && self.in_place.is_none();
        let wants_fast = is_usual && self.wants_fast(size, None);
        let ready = if wants_fast { self.fast.reuse(size, stream) } else { None };
        let (block, tier) = match ready {
            Some(block) => (block, Tier::Fast),
            None => self.place_slowly(size, stream, wants_fast, birth)?,
        };
        self.fast.serves_permanent = false;
        let addr = block.addr().expect("a new block is contiguous");
        let role = self.rebuilding.allocated(size);
        self.clock += if role == Role::Job { size.0 } else { 0 };
        self.note_unmovable(Bytes::ZERO);

        let (id, object) = self.objects.create();
        (object.requested, object.size, object.home) = (requested, size, stream);
        (object.born, object.last_access) = (self.clock, self.clock);
        (object.birth, object.role) = (birth, role);
        *(if tier == Tier::Fast { &mut object.fast } else { &mut object.slow }) = Some(block);
        let allocation = Allocation { id, addr, tier };
        if role == Role::Job {
            let event = Event::Allocated(policy::Object::plain(id, object, tier));
            self.watch.allocated(allocation, requested, stream, origin, birth);
            self.afterwards(|state| state.notify(event, stream));
        }
        Ok(allocation)
    }

    #[cold]
    fn place_slowly(
        &mut self,
        size: Bytes,
        stream: Stream,
        wants_fast: bool,
        birth: Birth,
    ) -> Result<(Block, Tier)> {
        let placed = if self.graphs.is_capturing() {
            self.place_captured(size, stream).map(|block| (block, Tier::Fast))
        } else if self.in_place.is_some() {
            self.place_in_place(size, stream)
        } else {
            self.place_new(size, stream, wants_fast)
        };
        self.fast.serves_permanent = false;
        placed.inspect_err(|_| self.watch.freed(None, birth))
    }

    /// The block for a new object that no hole was ready for.
    fn place_new(
        &mut self,
        size: Bytes,
        stream: Stream,
        wants_fast: bool,
    ) -> Result<(Block, Tier)> {
        if wants_fast && let Some(block) = self.make_room(size, Need::Use, &mut At::on(stream))? {
            return Ok((block, Tier::Fast));
        }
        if self.rebuilding.is_trial() {
            return Err(self.out_of_memory(size));
        }
        if let Some(block) = self.allocate_slow(size, stream)? {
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
        self.keep_for_graphs(id)?;
        let mut object = self.objects.remove(id)?;
        self.watch.freed((object.role != Role::Scratch).then_some(id), object.birth);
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
            self.unbind(id);
        }
        self.free_in_place(&mut object);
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
            return self.rebuilding.freed(object.size);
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
