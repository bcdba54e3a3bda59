//! Watching less of a job that is too large to rest.
//!
//! A job that fits is *at ease*. Its operators are watched, but the smaller results of its forward and backward
//! are not claimed, and so never move, while all that can't move takes at most half of the budget.
//! Every result is watched while a forward is larger than the earlier ones were at the same point. Such a
//! forward may not fit, and its first activations are the best to drop.
//!
//! A job that is short only of room for its activations is at ease too, apart from the *head* of each
//! forward: its first results, whose saved tensors are enough to cover the excess. So a smaller excess means
//! less watching.

use super::table::{Phase, Saver};
use crate::Bytes;
use crate::runtime::Demand;

/// How many steps in a row must move nothing before the whole forward is first at ease.
const STILL_STEPS: u32 = 3;
/// How many steps in a row must be untroubled before only the head is watched. More would delay the final
/// plan.
const STEADY_STEPS: u32 = 1;
/// Each time that a period of ease ends, the steps needed for the next are multiplied by this.
const DISTRUST: u32 = 4;
/// Ease ends once the unwatched memory that outlives a step has grown by the budget divided by this.
const HOARDS_PER_BUDGET: u64 = 64;
/// A forward has outgrown the earlier ones once its results' bytes exceed theirs by 1/`GROWTH_WHILE_STILL`,
/// or by 1/`GROWTH_WHILE_SHORT` if memory is short.
const GROWTH_WHILE_STILL: u64 = 8;
const GROWTH_WHILE_SHORT: u64 = 32;
/// A new head is long enough to park this many halves of the excess. It is lengthened once it parks fewer
/// than `LEAST_HALVES`.
const HALVES_OF_EXCESS: u64 = 4;
const LEAST_HALVES: u64 = 3;
/// A head of more than this many quarters of the forward saves too little to be worth new plans.
const LONGEST_HEAD: usize = 3;
/// Results beyond this many in one forward are watched, which bounds the record of their sizes.
const MOST_RESULTS: usize = 1 << 16;

/// How a step went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StepOutcome {
    /// Nothing was moved, dropped or spilled.
    Still,
    /// Memory was short, but only saved tensors had to leave.
    Short,
    /// The job has to be watched in full, as when objects are bound or unwatched memory piles up.
    Troubled,
}

/// What must have held since the latest step for a result to go unwatched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UnwatchedIf {
    NothingLeaves,
    NothingSpills,
}

#[derive(Default)]
pub(crate) struct Ease {
    still: Trust,
    steady: Trust,
    /// How many of a forward's first results are watched while memory is short. `None` until it is.
    head: Option<usize>,
    /// The job's memory as the latest step's first forward began, and whether that step is still running.
    base: Bytes,
    is_in_step: bool,
    /// The memory that could not move after the first step of this period of ease.
    unmovable: Option<Bytes>,
    /// How many results forwards have made since the latest backward, and the fewest that
    /// any backward followed.
    results: usize,
    shortest_forward: Option<usize>,
    /// The bytes of this forward's results so far, and whether every earlier forward had clearly fewer by
    /// this point.
    made: Bytes,
    has_outgrown: bool,
    /// The highs of `made`: `fitted` since the latest step that was not `Still`, and `survived` over all
    /// steps.
    fitted: Highs,
    survived: Highs,
    /// The bytes that were parked at each watched result of the latest step's forwards.
    parked: Highs,
}

/// Whether enough steps in a row have gone well.
#[derive(Default)]
struct Trust {
    is_on: bool,
    steps: u32,
    /// How often a bad step has turned `is_on` off.
    setbacks: u32,
}

impl Trust {
    fn end_step(&mut self, went_well: bool, fewest_steps: u32) {
        self.setbacks += u32::from(self.is_on && !went_well);
        self.steps = if went_well { self.steps.saturating_add(1) } else { 0 };
        self.is_on = self.steps / fewest_steps >= DISTRUST.saturating_pow(self.setbacks);
    }
}

/// The highest value that some figure has had at each result of a forward.
#[derive(Default)]
struct Highs(Vec<Bytes>);

impl Highs {
    /// Notes the figure after this many results, and returns its high until now.
    fn note(&mut self, results: usize, figure: Bytes) -> Bytes {
        self.0.resize(results.clamp(self.0.len(), MOST_RESULTS), Bytes::ZERO);
        let high = self.0.get_mut(results - 1);
        high.map_or(Bytes::ZERO, |high| std::mem::replace(high, figure.max(*high)))
    }

    /// The number of results after which the high first reaches `figure`.
    fn results_until(&self, figure: Bytes) -> Option<usize> {
        self.0.iter().position(|&high| high >= figure).map(|index| index + 1)
    }
}

impl Ease {
    /// Whether a result in `phase` would be the first of a step's first forward. If so, call
    /// [`begin_step`](Self::begin_step) before counting it.
    pub(super) fn begins_step(&self, phase: Phase) -> bool {
        phase == Phase::Forward && !self.is_in_step
    }

    /// Sizes the head for a step whose memory grows by as much as in the step before. The new step may start
    /// from a higher base, as it does once the optimizer has its state.
    pub(super) fn begin_step(&mut self, Demand { now, latest_peak, room }: Demand) {
        let peak = now + latest_peak.saturating_sub(std::mem::replace(&mut self.base, now));
        if peak > room && self.shortest_forward.is_some() {
            self.fit_head_to(peak - room);
        }
        self.parked.0.clear();
        self.is_in_step = true;
    }

    /// Counts a result of an operator under autograd. Returns the condition on which it may go unwatched, or
    /// `None` if it has to be watched. Results beyond a usual forward's number are watched, since a script
    /// that runs forwards with no backward is likely to keep them.
    pub(super) fn covers(
        &mut self,
        (phase, saver): (Phase, Saver),
        size: Bytes,
        parked: Bytes,
    ) -> Option<UnwatchedIf> {
        let (fits, is_past_head) = match phase {
            Phase::Forward => self.count(size, parked),
            _ => {
                self.end_forward();
                // What a backward saves, as for a checkpoint, may have to leave.
                (true, saver == Saver::Nobody)
            }
        };
        self.shortest_forward.filter(|&usual| self.results <= usual)?;
        match self.still.is_on {
            true => fits.then_some(UnwatchedIf::NothingLeaves),
            false => (self.is_short() && is_past_head && !self.has_outgrown)
                .then_some(UnwatchedIf::NothingSpills),
        }
    }

    /// Counts a forward's result. Returns whether a forward this large has fitted before, and whether the
    /// result is past the head.
    fn count(&mut self, size: Bytes, parked: Bytes) -> (bool, bool) {
        (self.results, self.made) = (self.results + 1, self.made + size);
        let [fitted, survived] =
            [&mut self.fitted, &mut self.survived].map(|it| it.note(self.results, self.made));
        self.has_outgrown = self.made > survived + survived / GROWTH_WHILE_SHORT;
        let is_past_head = self.useful_head().is_some_and(|head| self.results > head);
        if !is_past_head || self.has_outgrown {
            self.parked.note(self.results, parked);
        }
        (self.made <= fitted + fitted / GROWTH_WHILE_STILL, is_past_head)
    }

    fn end_forward(&mut self) {
        if self.results > 0 {
            self.shortest_forward =
                Some(self.shortest_forward.unwrap_or(usize::MAX).min(self.results));
            (self.results, self.made) = Default::default();
        }
    }

    fn is_short(&self) -> bool {
        self.steady.is_on && self.head.is_some()
    }

    fn useful_head(&self) -> Option<usize> {
        let longest = self.shortest_forward? * LONGEST_HEAD / 4;
        self.head.filter(|&head| self.steady.is_on && head <= longest)
    }

    /// How many of a usual forward's results are watched, unless that is all of them.
    pub(super) fn watched_results(&self) -> Option<usize> {
        if self.still.is_on { Some(0) } else { self.useful_head() }
    }

    /// Whether unwatched memory is piling up from step to step. Call it at the end of each step.
    pub(super) fn hoards(&mut self, unmovable: Bytes, capacity: Bytes) -> bool {
        let is_on = self.still.is_on || self.is_short();
        self.unmovable = self.unmovable.or(Some(unmovable)).filter(|_| is_on);
        self.unmovable.is_some_and(|first| unmovable > first + capacity / HOARDS_PER_BUDGET)
    }

    pub(super) fn end_step(&mut self, step: StepOutcome) {
        self.still.end_step(step == StepOutcome::Still, STILL_STEPS);
        self.steady.end_step(step != StepOutcome::Troubled, STEADY_STEPS);
        (self.results, self.made, self.is_in_step) = Default::default();
        if step != StepOutcome::Still {
            self.fitted.0.clear();
        }
    }

    /// Lengthens the head if it parks too little for `excess`. A head never shrinks, and grows by more than
    /// it has to, since each length needs its own plans.
    fn fit_head_to(&mut self, excess: Bytes) {
        let until = |halves| self.parked.results_until(excess * halves / 2);
        if until(LEAST_HALVES).zip(self.head).is_none_or(|(least, head)| least > head) {
            let enough = until(HALVES_OF_EXCESS).unwrap_or(self.parked.0.len() * 2);
            self.head = self.head.max(Some(enough));
        }
    }
}

#[cfg(test)]
mod tests;
