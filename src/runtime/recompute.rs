//! Objects that are dropped, and rebuilt by their owner when they are fetched.
//!
//! What a rebuild allocates and reads is hidden from the policy and from traces. A pass's record is then the
//! same under every plan, so a plan can be made from any pass.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::thread::ThreadId;

use super::owner::At;
use super::{Allocation, Owner, Runtime, State};
use crate::heap::Change;
use crate::object::Role;
use crate::policy::recompute::{Answer, Quote, Recomputer};
use crate::policy::{Need, View};
use crate::{Bytes, Error, ObjectId, Result, Stream};

#[derive(Default)]
pub(super) struct Rebuilding {
    /// How many rebuilds are running.
    depth: u32,
    /// The thread of the latest rebuild.
    thread: Option<ThreadId>,
}

impl Rebuilding {
    pub fn is_running(&self) -> bool {
        self.depth > 0
    }

    pub fn is_on_this_thread(&self) -> bool {
        self.is_running() && self.thread == Some(std::thread::current().id())
    }

    /// The role of an object that this thread allocates now.
    #[inline]
    pub fn role(&self) -> Role {
        if self.is_on_this_thread() { Role::Scratch } else { Role::Job }
    }
}

impl Runtime {
    /// Whether memory has been short, under a policy that drops objects.
    pub(crate) fn may_rebuild(&self) -> bool {
        let State { policy, pass, .. } = &mut *self.state.lock();
        pass.has_overflowed && policy.recomputer().is_some()
    }

    /// Whether the policy wants to know what it takes to rebuild an object that has just been saved.
    pub(crate) fn wants_quote(&self, id: ObjectId) -> bool {
        self.state.lock().ask_recomputer(|policy, view| policy.wants_quote(id, view))
    }

    /// With a quote, says that the owner can rebuild the object, until it is fetched or the offer is
    /// withdrawn. False if the policy has no use for that.
    pub(crate) fn offer(&self, id: ObjectId, quote: Option<&Quote>) -> Result<bool> {
        let state = &mut *self.state.lock();
        let Answer { is_accepted, is_news } =
            state.ask_recomputer(|policy, view| policy.quoted(id, quote, view));
        state.forecasts.is_new_kind |= is_news;
        state.objects.get_mut(id)?.may_drop = is_accepted;
        Ok(is_accepted)
    }

    /// Withdraws an offer, so that the object can't be dropped. False if it has been dropped already.
    pub(crate) fn withdraw(&self, id: ObjectId) -> Result<bool> {
        let state = &mut *self.state.lock();
        let object = state.objects.get_mut(id)?;
        object.may_drop = false;
        Ok(object.live().is_some())
    }

    pub(crate) fn is_dropped(&self, id: ObjectId) -> bool {
        self.state.lock().objects.get(id).is_ok_and(|object| object.live().is_none())
    }

    /// The bytes that both tiers together could still take.
    pub(crate) fn unused_room(&self) -> Bytes {
        let State { fast, slow, .. } = &*self.state.lock();
        (fast.capacity() + slow.limit().0).saturating_sub(fast.used() + slow.used())
    }

    pub(crate) fn refuse_in_capture(&self, id: ObjectId) -> Result<()> {
        self.state.lock().refuse_in_capture(id)
    }

    pub(crate) fn begin_rebuild(&self) {
        let State { rebuilding, timer, .. } = &mut *self.state.lock();
        timer.pause();
        let thread = Some(std::thread::current().id());
        *rebuilding = Rebuilding { depth: rebuilding.depth + 1, thread };
    }

    pub(crate) fn end_rebuild(&self) {
        let state = &mut *self.state.lock();
        state.rebuilding.depth -= 1;
        state.resume_timing();
    }

    /// Fetches an input of a rebuild, without telling the policy.
    pub(crate) fn fetch_input(
        &self,
        id: ObjectId,
        stream: Stream,
        owner: Option<&mut dyn Owner>,
    ) -> Result<Allocation> {
        let mut state = self.state.lock();
        let at = &mut state.at(stream, owner);
        let was_parked = state.objects.get(id)?.parked.is_some();
        let allocation = state.attempt(|state| state.make_usable(id, at))?;
        let object = state.objects.get_mut(id)?;
        if was_parked {
            (object.role, object.may_drop) = (Role::Input, false);
        }
        Ok(allocation)
    }

    /// Brings in the bound inputs of a rebuild. The owner keeps them from being switched while in use.
    pub(crate) fn bring_in_bound(
        &self,
        ids: &[ObjectId],
        stream: Stream,
        owner: &mut dyn Owner,
    ) -> Result<()> {
        self.state
            .lock()
            .beside_graphs(stream, owner, |state, at| state.bring_in_unannounced(ids, at))
    }

    /// Gives a dropped object the memory of `rebuilt`, which is left with none. It stays parked. `seconds`
    /// is the device's estimated time for the rebuild.
    pub(crate) fn restore(&self, id: ObjectId, rebuilt: ObjectId, seconds: f64) -> Result<()> {
        let state = &mut *self.state.lock();
        let (dropped, source) = (state.objects.get(id)?, state.objects.get(rebuilt)?);
        if dropped.live().is_some() || source.role != Role::Scratch || source.size != dropped.size {
            return Err(Error::Object { id, problem: "does not match what was rebuilt for it" });
        }
        let source = state.objects.in_use(rebuilt)?;
        let (fast, slow, home) = (source.fast.take(), source.slow.take(), source.home);
        let object = state.objects.get_mut(id)?;
        (object.fast, object.slow, object.home) = (fast, slow, home);
        (object.may_drop, object.copy) = (false, None);
        object.parked = Some([state.order.mark(home)].into_iter().collect());
        state.counts.recomputed += object.size;
        state.counts.rebuilding += seconds;
        state.objects.reindex(id);
        state.fast.changes.tell(|| Change::Left(rebuilt));
        state.note_arrival(id)
    }
}

impl State {
    fn ask_recomputer<T: Default>(
        &mut self,
        question: impl FnOnce(&mut dyn Recomputer, &View<'_>) -> T,
    ) -> T {
        if self.graphs.is_capturing() || !self.residency.copies() {
            return T::default();
        }
        self.ask(Need::Use, |policy, view| policy.recomputer().map(|it| question(it, view)))
            .unwrap_or_default()
    }

    /// Drops an object for room that is needed now. False if the policy would rather evict one. Offers are
    /// withdrawn under the owner's lock, so only a call that was given the owner drops anything.
    pub(super) fn drop_one(&mut self, is_host_full: bool, at: &mut At<'_>) -> Result<bool> {
        let ask = |_| self.ask_recomputer(|it, view| it.victim_to_drop(is_host_full, view));
        let victim = at.owner.as_ref().and_then(ask);
        let may_drop = |id: &ObjectId| {
            self.objects.movable.ids.contains(id)
                && self.objects.get(*id).is_ok_and(|it| it.may_drop)
        };
        let Some(id) = victim.filter(may_drop) else { return Ok(false) };
        self.release_fast(id, at.stream).map(|()| true)
    }

    /// Carries out [`Move::Drop`](crate::policy::Move::Drop).
    pub(super) fn drop_or_write_back(&mut self, id: ObjectId, stream: Stream) -> Result<()> {
        let object = self.objects.get(id)?;
        if object.may_drop && object.slow.is_none() {
            self.release_fast(id, stream)
        } else {
            self.write_back(id).map(drop)
        }
    }
}
