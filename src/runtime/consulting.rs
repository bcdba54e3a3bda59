//! Asking the policy, telling it what happened, and running its tasks.

use parking_lot::MutexGuard;

use super::State;
use crate::policy::{self, Event, Need, Policy, Request, Task, View};
use crate::{Bytes, ObjectId, Result, Stream, Tier};

/// Runs the policy's task, if it has one, while other threads can use the runtime.
#[inline]
pub(super) fn run_task(state: &mut MutexGuard<'_, State>, stream: Stream) {
    if let Some(task) = state.policy.task() {
        run(task, state, stream);
    }
}

#[cold]
pub(super) fn run(task: Task, state: &mut MutexGuard<'_, State>, stream: Stream) {
    state.timer.pause();
    MutexGuard::unlocked(state, task);
    state.afterwards(|state| state.notify(Event::TaskDone, stream));
}

impl State {
    #[inline]
    pub(super) fn ask<T>(
        &mut self,
        need: Need,
        question: impl FnOnce(&mut dyn Policy, &View<'_>) -> T,
    ) -> T {
        self.ask_at(need, need == Need::Room, question)
    }

    #[inline]
    pub(super) fn ask_at<T>(
        &mut self,
        need: Need,
        at_switch_point: bool,
        question: impl FnOnce(&mut dyn Policy, &View<'_>) -> T,
    ) -> T {
        let view = View {
            objects: &self.objects,
            sites: &self.sites,
            clock: self.clock,
            pass: self.pass.number,
            capacity: self.fast.capacity(),
            used: self.fast.used(),
            cautious_room: if need == Need::Room { self.cautious_room() } else { Bytes::ZERO },
            link: self.pass.link,
            is_attended: self.switching.is_attended,
            spilled: self.counts.spilled,
            timer: &self.timer,
            need,
            at_switch_point: at_switch_point || self.levels.is_some(),
            levels: self.levels.as_ref(),
        };
        question(&mut *self.policy, &view)
    }

    /// Tells the policy, and starts the moves that it asks for. Prefetches take `stream`'s memory.
    #[inline(always)]
    pub(super) fn notify(&mut self, event: Event, stream: Stream) -> Result<()> {
        self.residency.notify(self, event, stream)
    }

    #[inline]
    pub(super) fn wants_fast(&mut self, size: Bytes, fetching: Option<ObjectId>) -> bool {
        let request = Request { size, fetching, permanent: self.fast.serves_permanent };
        self.ask(Need::Use, |policy, view| policy.place(request, view)) == Tier::Fast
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
