//! What the job does to an object between allocation and free, and how those calls begin and end passes.

use super::owner::At;
use super::{Allocation, State};
use crate::object::{Object, Role};
use crate::order::Fence;
use crate::policy::Event;
use crate::trace::Action;
use crate::{Addr, Error, ObjectId, Result, SiteId, Stream, Tier};

/// A pass with no backward is cut short once it has released `UNUSED_PER_SAVED` saved objects for each that
/// it still holds, and at least `FEWEST_UNUSED` in all. An evaluation with gradients on keeps each graph
/// until the next is built, so nothing else would end its pass.
const UNUSED_PER_SAVED: usize = 64;
const FEWEST_UNUSED: usize = 1024;

impl State {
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
        let most_unused = FEWEST_UNUSED.max(self.pass.saved * UNUSED_PER_SAVED);
        if !self.pass.has_fetched && self.pass.let_go >= most_unused {
            self.end_pass();
        }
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
        self.timer.is_backward = false;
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
        let object = self.objects.in_use(id)?;
        let Object { home, pin, .. } = *object;
        if object.is_pooled() || self.graphs.holds(id) {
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
        if role == Role::Input {
            return Ok(());
        }
        self.observers.note(Action::Park, Some(id), None);
        if pin == Some(Tier::Slow) && self.residency.copies() && self.unreported.is_none() {
            self.afterwards(|state| state.evict(id, &mut At::on(home)).map(drop));
        }
        self.afterwards(|state| state.announce(Event::Parked, id, home));
        Ok(())
    }

    pub(super) fn fetch(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<Allocation> {
        let (allocation, stream) = (self.make_usable(id, at)?, at.stream);
        let object = self.objects.get_mut(id)?;
        (object.role, object.may_drop) = (Role::Job, false);
        (self.pass.has_fetched, self.timer.is_backward) = (true, true);
        self.afterwards(|state| state.note_fetch(id, stream));
        Ok(allocation)
    }

    pub(super) fn make_usable(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<Allocation> {
        let stream = at.stream;
        self.note_stream(stream);
        let object = self.objects.unbound(id)?;
        if object.live().is_none() {
            return Err(Error::Object { id, problem: "was dropped, and has not been rebuilt" });
        }
        if object.parked.is_some() {
            self.refuse_in_capture(id)?;
            self.unpark(id, at)?;
        } else {
            // A capture begins on an idle device, and may not wait for other streams.
            if !self.graphs.is_capturing() {
                if object.is_held {
                    self.streams.iter().try_for_each(|&other| self.order.follow(stream, other))?;
                    object.is_held = false;
                } else if object.was_fetched || object.role == Role::Input {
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
        let checked = checked.and(self.learn_the_link(stream));
        self.pass.host_limit = self.pass.has_overflowed.then(|| self.slow.limit().0);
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
        (self.pass.number, self.pass.saved, self.pass.let_go) = (self.pass.number + 1, 0, 0);
        self.afterwards(|state| state.notify(Event::PassEnded, state.streams[0]));
    }

    pub(super) fn let_go(&mut self, saved_in: Option<u64>) {
        if saved_in != Some(self.pass.number) {
            return;
        }
        (self.pass.saved, self.pass.let_go) = (self.pass.saved - 1, self.pass.let_go + 1);
        if self.pass.saved == 0 {
            self.pass.overlaps = 0;
        }
        // Bound objects are planned over the whole step, optimizer included. A graph that was
        // dropped unused, as in an evaluation, is no part of it.
        let goes_on = self.pass.has_fetched && !self.objects.bound.ids.is_empty();
        if self.pass.saved == 0 && !goes_on {
            let is_round = self.pass.has_fetched;
            self.end_pass();
            self.end_round_unless_stepped(is_round);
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
        let object = self.objects.get(id)?;
        let live = object.live().and_then(|(block, tier)| Some((block.addr()?, tier)));
        let (addr, tier) = live.expect("an object in use has a contiguous block");
        Ok(Allocation { id, addr, tier, is_pooled: object.is_pooled() })
    }
}
