//! What the job does to an object, from allocation to free, and how the policy hears of it.

use super::{Allocation, State};
use crate::heap::{Block, Release};
use crate::lifetime::{Birth, Origin};
use crate::object::{Object, Role};
use crate::order::Fence;
use crate::policy::{self, Event};
use crate::trace::Action;
use crate::{Addr, Bytes, Error, ObjectId, Result, SiteId, Stream, Tier};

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
        let wants_fast = self.is_plain_placement() && self.wants_fast(size, None);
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

    fn is_plain_placement(&self) -> bool {
        !self.graphs.is_capturing() && self.in_place.is_none()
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

    pub(super) fn record_stream(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        self.note_stream(stream);
        let object = self.objects.in_use(id)?;
        if stream != object.home && !object.other_streams.contains(&stream) {
            object.other_streams.push(stream);
        }
        Ok(())
    }

    pub(super) fn save(&mut self, id: ObjectId, site: SiteId, stream: Stream) -> Result<()> {
        self.objects.unbound(id)?;
        self.record_stream(id, stream)?;
        if !self.pass.is_open {
            self.afterwards(|state| state.begin_pass(stream));
        }
        let object = self.objects.get_mut(id)?;
        object.site = object.site.or(Some(site));
        if object.saved_in.replace(self.pass.number) != Some(self.pass.number) {
            self.pass.saved += 1;
            self.sites.saved(object.site, object.size);
        }
        self.sites.accessed(object.site, object.size, None);
        object.last_access = self.clock;
        object.heat.add(self.pass.number);
        self.timer.mark(Some((false, object.site, object.size)), stream);
        self.afterwards(|state| state.announce(Event::Saved, id, stream));
        Ok(())
    }

    pub(super) fn unsave(&mut self, id: ObjectId) -> Result<()> {
        let saved_in = self.objects.get_mut(id)?.saved_in.take();
        self.let_go(saved_in);
        Ok(())
    }

    pub(super) fn park(&mut self, id: ObjectId) -> Result<()> {
        self.objects.unbound(id)?;
        let &mut Object { home, pin, .. } = self.objects.in_use(id)?;
        if self.graphs.holds(id) {
            self.objects.get_mut(id)?.is_held = true;
            return Ok(());
        }
        // An event now lets a copy that is decided later overlap the work queued in between. It
        // slows the stream, so it is recorded only while copies are being decided late.
        let seal = self.pass.last_late_write.is_some_and(|pass| self.pass.number <= pass + 1);
        // Code may rely on a saved object staying alive instead of recording its streams.
        let mut fence = Fence::new();
        for &stream in &self.streams {
            let order = &mut self.order;
            fence.push(if seal { order.seal_if_possible(stream) } else { order.mark(stream) });
        }
        let object = self.objects.get_mut(id)?;
        object.parked = Some(fence);
        let role = std::mem::replace(&mut object.role, Role::Job);
        self.objects.reindex(id);
        if role == Role::Borrowed {
            return Ok(());
        }
        self.watch.note(Action::Park, Some(id), None);
        if pin == Some(Tier::Slow) && self.in_place.is_none() && self.postponed.is_none() {
            self.afterwards(|state| state.evict(id, home).map(drop));
        }
        self.afterwards(|state| state.announce(Event::Parked, id, home));
        Ok(())
    }

    pub(super) fn fetch(&mut self, id: ObjectId, stream: Stream) -> Result<Allocation> {
        let allocation = self.make_usable(id, stream)?;
        let object = self.objects.get_mut(id)?;
        (object.role, object.may_drop) = (Role::Job, false);
        self.pass.has_fetched = true;
        self.afterwards(|state| state.note_fetch(id, stream));
        Ok(allocation)
    }

    pub(super) fn make_usable(&mut self, id: ObjectId, stream: Stream) -> Result<Allocation> {
        self.note_stream(stream);
        let object = self.objects.unbound(id)?;
        if object.live().is_none() {
            return Err(Error::Object { id, problem: "was dropped, and has not been rebuilt" });
        }
        if object.parked.is_some() {
            self.refuse_in_capture(id)?;
            self.unpark(id, stream)?;
        } else {
            // A capture begins on an idle device, and may not wait for other streams.
            if !self.graphs.is_capturing() {
                if object.is_held {
                    self.streams.iter().try_for_each(|&other| self.order.follow(stream, other))?;
                    object.is_held = false;
                } else if object.was_fetched || object.role == Role::Borrowed {
                    // Only the stream that fetched it has waited for its content.
                    self.order.follow(stream, object.home)?;
                }
            }
            self.record_stream(id, stream)?;
        }
        self.allocation(id)
    }

    pub(super) fn note_fetch(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        let object = self.objects.get_mut(id)?;
        if object.binding.is_some() && object.heat.is_older_than(self.pass.number) {
            self.sites.saved(object.site, object.size);
        }
        self.sites.accessed(object.site, object.size, Some(self.clock - object.last_access));
        (object.last_access, object.was_fetched) = (self.clock, true);
        object.heat.add(self.pass.number);
        self.timer.mark(Some((true, object.site, object.size)), stream);
        self.announce(Event::Fetched, id, stream)
    }

    /// The address of an object in use, once `stream` has been made to follow its home stream.
    pub(super) fn join(&mut self, id: ObjectId, stream: Stream) -> Result<Addr> {
        self.order.follow(stream, self.objects.in_use(id)?.home)?;
        Ok(self.allocation(id)?.addr)
    }

    pub(super) fn begin_pass(&mut self, stream: Stream) -> Result<()> {
        (self.pass.is_open, self.pass.began) = (true, self.clock);
        let checked = self.relax_capture().and_then(|_relaxed| self.fast.recheck_capacity());
        self.pass.link = self.engine.outbound.speed();
        self.time_pass();
        self.notify(Event::PassBegan, stream).and(checked)
    }

    pub(super) fn end_pass(&mut self) {
        if !std::mem::take(&mut self.pass.is_open) {
            return;
        }
        self.forecast_pass();
        self.sites.end_pass(self.clock - self.pass.began);
        self.switching.end_pass();
        self.counts.passes += u64::from(std::mem::take(&mut self.pass.has_fetched));
        (self.pass.number, self.pass.saved) = (self.pass.number + 1, 0);
        self.afterwards(|state| state.notify(Event::PassEnded, state.streams[0]));
    }

    fn let_go(&mut self, saved_in: Option<u64>) {
        if saved_in != Some(self.pass.number) {
            return;
        }
        self.pass.saved -= 1;
        // Bound objects are planned over the whole step, optimizer included. A graph that was
        // dropped unused, as in an evaluation, is no part of it.
        let goes_on = self.pass.has_fetched && !self.objects.bound.ids.is_empty();
        if self.pass.saved == 0 && !goes_on {
            self.end_pass();
        }
    }

    #[inline]
    pub(super) fn note_stream(&mut self, stream: Stream) {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
            // Lets the runtime drain it before it releases memory.
            self.order.mark(stream);
        }
    }

    fn allocation(&self, id: ObjectId) -> Result<Allocation> {
        let live =
            self.objects.get(id)?.live().and_then(|(block, tier)| Some((block.addr()?, tier)));
        let (addr, tier) = live.expect("an object in use has a contiguous block");
        Ok(Allocation { id, addr, tier })
    }

    pub(super) fn announce(
        &mut self,
        event: fn(policy::Object) -> Event,
        id: ObjectId,
        stream: Stream,
    ) -> Result<()> {
        self.notify(event(policy::Object::of(id, self.objects.get(id)?, self.pass.number)), stream)
    }
}
