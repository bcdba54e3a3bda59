//! Asking the policy, telling it what happened, and running its tasks.

use parking_lot::MutexGuard;

use super::State;
use crate::policy::{self, Event, Need, Placed, Policy, Request, Task, View};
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
    state.timer.take_back_resume();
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
            fast: &self.fast,
            cautious_room: if need == Need::Room { self.cautious_room() } else { Bytes::ZERO },
            link: self.pass.link,
            memory_speed: self.memory_speed,
            has_compressed: !self.switching.compressed.is_empty(),
            is_attended: self.switching.is_attended,
            is_survey: self.pass.is_survey,
            has_tiles: self.pass.has_tiles,
            head: self.pass.head,
            host_limit: self.pass.host_limit.unwrap_or(self.slow.budget()),
            host_used: self.slow.used(),
            spilled: self.counts.spilled,
            timer: &self.timer,
            need,
            too_large: None,
            at_switch_point: at_switch_point || self.levels.is_some(),
            levels: self.levels.as_ref().map(|it| Placed {
                extents: &it.extents,
                least: it.least,
                round: it.round,
            }),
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

#[cfg(test)]
mod tests {
    use std::sync::{Arc, OnceLock, Weak};

    use parking_lot::Mutex;

    use super::*;
    use crate::policy::Registry;
    use crate::{Config, Runtime, Sim, SimSpec};

    #[derive(Default)]
    struct Seen {
        state: OnceLock<Weak<Mutex<State>>>,
        log: Mutex<Vec<&'static str>>,
    }

    struct Busy(Arc<Seen>);

    impl Policy for Busy {
        fn task(&mut self) -> Option<Task> {
            let seen = self.0.clone();
            Some(Box::new(move || {
                let is_locked = seen.state.get().unwrap().upgrade().unwrap().is_locked();
                seen.log.lock().push(if is_locked { "locked" } else { "task" });
            }))
        }

        fn observe(&mut self, event: Event, _: &View<'_>, _: &mut Vec<policy::Move>) {
            self.0.log.lock().extend(matches!(event, Event::TaskDone).then_some("done"));
        }
    }

    struct Nobody;

    impl crate::Owner for Nobody {
        fn can_rebind(&mut self, _: ObjectId) -> bool {
            false
        }

        fn was_written(&mut self, _: ObjectId) -> bool {
            false
        }

        fn rebind(&mut self, _: ObjectId, _: crate::Addr) {}
    }

    #[test]
    fn a_task_runs_outside_the_lock_after_each_kind_of_access() {
        let (size, stream, seen) = (Bytes::mib(4), Stream::DEFAULT, Arc::<Seen>::default());
        let (mut registry, shared) = (Registry::default(), seen.clone());
        registry.add("busy", move |_| Ok(Busy(shared.clone())));
        let sim = Sim::new(SimSpec { fast: size, slow: size, link: size });
        let config = Config::default().with_policy("busy");
        let runtime = Runtime::simulated(&config, &registry, &sim).unwrap();
        seen.state.get_or_init(|| Arc::downgrade(&runtime.state));

        let id = runtime.allocate(Bytes::kib(64), stream).unwrap().id;
        runtime.save(id, runtime.site("site"), stream).unwrap();
        runtime.fetch(id, stream).unwrap();
        runtime.switch(&[], stream, &mut Nobody).unwrap();
        assert_eq!(*seen.log.lock(), ["task", "done"].repeat(3));
    }
}
