//! When the job's work is timed, and what the policy's forecasts for a step add up to.

use std::time::Duration;

use super::State;
use crate::heap::Release;
use crate::{Bytes, Forecast, Result, Stream};

/// How many of the first steps are timed. By the last, any bound objects have had a whole pass.
const TIMED_STEPS: u64 = 3;
/// How many of the first passes are timed, in a job that marks no steps.
const MOST_TIMED_PASSES: u64 = 64;
/// The link is timed with so many copies of this size.
const PROBES: usize = 3;
const PROBE: Bytes = Bytes::mib(64);

#[derive(Default)]
pub(super) struct Forecasts {
    /// Whether the next pass is of a new kind, and so is timed. New recipes or a new head make it so.
    pub is_new_kind: bool,
    has_probed: bool,
    /// The sum of the forecasts of this step's passes so far, or `None` if one of them had none.
    passes: Option<Forecast>,
    pub latest_step: Option<Forecast>,
    /// The host's time for remaps before this pass began, and the time that this pass is expected to add.
    remapped: Duration,
    remapping: Duration,
}

impl State {
    /// Decides whether to time the pass that is beginning.
    pub(super) fn time_pass(&mut self) {
        if self.graphs.is_capturing() {
            return;
        }
        let is_early = self.counts.steps < TIMED_STEPS && self.pass.number < MOST_TIMED_PASSES;
        let is_new =
            std::mem::take(&mut self.forecasts.is_new_kind) || is_early || self.pass.is_survey;
        self.timer.set(is_new && self.residency.copies() && self.policy.wants_times());
        self.timer.read();
        // A pass reuses the remaps of the one before, unless bound objects have shifted the layout.
        let so_far = self.fast.remapping_time();
        let latest = so_far - std::mem::replace(&mut self.forecasts.remapped, so_far);
        self.forecasts.remapping =
            if self.objects.bound.ids.is_empty() { Duration::ZERO } else { latest };
    }

    /// Times the link before a GPU's first plan, if no copy has been timed yet. Otherwise the first plan
    /// would use an assumed speed, and the second would differ from it.
    pub(super) fn learn_the_link(&mut self, stream: Stream) -> Result<()> {
        let is_due = self.pass.has_overflowed
            && self.engine.outbound.bytes == Bytes::ZERO
            && self.backend.spec().kind == "cuda"
            && self.policy.wants_times()
            && self.fast.capacity() > PROBE * 16
            && !self.graphs.is_capturing();
        if is_due && !std::mem::replace(&mut self.forecasts.has_probed, true) {
            self.timer.pause();
            self.time_the_link(stream)?;
        }
        self.pass.link = self.engine.outbound.speed();
        Ok(())
    }

    /// Measures the link's speed by copying some of `stream`'s free memory out, and waits for the copies.
    pub(super) fn time_the_link(&mut self, stream: Stream) -> Result<()> {
        let (size, lane) = (PROBE.min(self.fast.capacity() / 2), self.engine.outbound.stream);
        let Some(to) = self.slow.allocate(size, lane, &mut self.order)? else { return Ok(()) };
        let (from, found) = match self.fast.allocate(size, stream, &mut self.order) {
            Ok(from) => (from, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let (after, before) = ([self.order.mark(stream)], self.engine.outbound.bytes);
        let copy = |from| self.engine.outbound.copy(from, &to, &after, &mut self.order).map(drop);
        let copied = from.iter().cycle().take(PROBES).try_for_each(copy);
        self.engine.outbound.bytes = before;
        let drained = self.order.drain(lane);
        self.free_blocks(from, Some(to), Release::To(stream));
        found.and(copied).and(drained)
    }

    #[inline]
    pub(super) fn resume_timing(&mut self) {
        if !self.rebuilding.is_running() {
            self.timer.resume();
        }
    }

    /// Adds the forecast of the pass that is ending to the step's.
    pub(super) fn forecast_pass(&mut self) {
        self.timer.mark(Some("pass"), self.streams[0]);
        let remapping = Forecast::new(0.0, 0.0, 0.0, self.forecasts.remapping.as_secs_f64());
        let pass = self.policy.forecast().map(|pass| pass + remapping);
        self.forecasts.passes = self.forecasts.passes.zip(pass).map(|(sum, pass)| sum + pass);
    }

    /// Completes the forecast of the step that is ending. The optimizer may have run after its last pass.
    pub(super) fn forecast_step(&mut self) {
        let Some(&stream) = self.streams.first() else { return };
        self.timer.mark(Some("step"), stream);
        // Timing slows the stream, so stop it here: there may be no further pass to stop it.
        if self.counts.steps >= TIMED_STEPS && !self.forecasts.is_new_kind && !self.pass.is_survey {
            self.timer.set(false);
        }
        let rest = self.timer.times.cost(self.timer.latest).unwrap_or_default();
        let rest = Forecast::new(rest.device, 0.0, 0.0, 0.0);
        let passes = self.forecasts.passes.replace(Forecast::default());
        self.forecasts.latest_step =
            passes.filter(|passes| passes.seconds > 0.0).map(|passes| passes + rest);
    }
}

#[cfg(test)]
mod tests {
    use crate::policy::Registry;
    use crate::{Bytes, Config, Runtime, Sim, SimSpec, Stream};

    #[test]
    fn timing_ends_after_the_first_steps_though_no_further_pass_begins() {
        let size = Bytes::mib(4);
        let sim = Sim::new(SimSpec { fast: size, slow: size, link: size });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        let is_timed = [true, true, true, false, false].map(|saves| {
            let object = runtime.allocate(Bytes::kib(64), Stream::DEFAULT).unwrap().id;
            if saves {
                runtime.save(object, runtime.site("site"), Stream::DEFAULT).unwrap();
            }
            let is_timed = runtime.state.lock().timer.is_running();
            runtime.free(object).and_then(|()| runtime.step()).unwrap();
            is_timed
        });
        assert_eq!(is_timed, [true, true, true, false, false]);
    }

    #[test]
    fn work_that_goes_unwatched_is_not_timed_as_the_short_work_between_the_same_saves() {
        let size = Bytes::mib(4);
        let sim = Sim::new(SimSpec { fast: size, slow: size, link: size });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        runtime.set_watched_results(Some(5));
        let [.., short, same, long] = [0, 0, 0, 0, 0, 9].map(|unwatched| {
            assert!((0..unwatched).all(|_| runtime.try_to_leave_unwatched(
                Bytes(1),
                Bytes::ZERO,
                |_| true
            )));
            let object = runtime.allocate(Bytes::kib(64), Stream::DEFAULT).unwrap().id;
            runtime.save(object, runtime.site("site"), Stream::DEFAULT).unwrap();
            runtime.state.lock().timer.latest
        });
        assert!(short == same && same != long);
    }
}
