//! Objects that are dropped, and rebuilt by their owner when they are fetched.
//!
//! Neither the policy nor a trace hears of what a rebuild allocates and reads. A pass then looks
//! the same under every plan, so any pass can be planned from.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::thread::ThreadId;

use super::{Allocation, Owner, Runtime, State};
use crate::heap::Change;
use crate::object::Role;
use crate::policy::recompute::{Quote, Wish};
use crate::{Error, ObjectId, Result, Stream};

#[derive(Default)]
pub(super) struct Rebuilding {
    /// How many rebuilds are running.
    depth: u32,
    /// The thread of the latest.
    thread: Option<ThreadId>,
}

impl Rebuilding {
    pub fn is_running(&self) -> bool {
        self.depth > 0
    }

    pub fn is_on_this_thread(&self) -> bool {
        self.is_running() && self.thread == Some(std::thread::current().id())
    }

    /// That of an object that this thread allocates now.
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

    pub(crate) fn wish(&self, id: ObjectId) -> Wish {
        let State { policy, graphs, .. } = &mut *self.state.lock();
        policy
            .recomputer()
            .filter(|_| !graphs.is_capturing())
            .map_or(Wish::Nothing, |policy| policy.wish(id))
    }

    /// Says that the owner can rebuild the object, until it is fetched or the offer is withdrawn.
    /// False if the policy has no use for that.
    pub(crate) fn offer(&self, id: ObjectId, signature: u64) -> Result<bool> {
        let mut state = self.state.lock();
        let accepted =
            state.policy.recomputer().is_some_and(|policy| policy.offered(id, signature));
        state.objects.get_mut(id)?.may_drop = accepted;
        Ok(accepted)
    }

    pub(crate) fn withdraw(&self, id: ObjectId) -> Result<()> {
        self.state.lock().objects.get_mut(id).map(|object| object.may_drop = false)
    }

    pub(crate) fn quote(&self, id: ObjectId, quote: Option<Quote>) {
        let State { policy, forecasts, .. } = &mut *self.state.lock();
        forecasts.had_quotes = true;
        if let Some(policy) = policy.recomputer() {
            policy.quoted(id, quote);
        }
    }

    pub(crate) fn is_dropped(&self, id: ObjectId) -> bool {
        self.state.lock().objects.get(id).is_ok_and(|object| object.live().is_none())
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

    /// Fetches an input of a rebuild.
    pub(crate) fn borrow(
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
            (object.role, object.may_drop) = (Role::Borrowed, false);
        }
        Ok(allocation)
    }

    /// Likewise for bound inputs, which the owner keeps from being switched while it uses them.
    pub(crate) fn borrow_bound(
        &self,
        ids: &[ObjectId],
        stream: Stream,
        owner: &mut dyn Owner,
    ) -> Result<()> {
        self.state
            .lock()
            .beside_graphs(stream, owner, |state, at| state.bring_in_unannounced(ids, at))
    }

    /// Gives a dropped object the memory of `rebuilt`, which is left with none. It stays parked.
    pub(crate) fn restore(&self, id: ObjectId, rebuilt: ObjectId) -> Result<()> {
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
        state.objects.reindex(id);
        state.fast.changes.tell(|| Change::Left(rebuilt));
        state.note_arrival(id)
    }
}

impl State {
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
