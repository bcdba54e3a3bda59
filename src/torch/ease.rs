//! Watching less of a job that fits, but is too large to rest.
//!
//! Such a job is *at ease*. Its operators are watched, but the smaller results of its forward and backward
//! are not claimed, and so never move, while all that can't move takes at most half of the budget.

use super::table::Phase;
use crate::Bytes;

/// How many steps in a row must move nothing before the job is first at ease.
const STILL_STEPS: u32 = 3;
/// Each time that a period of ease ends, the steps needed for the next are multiplied by this.
const DISTRUST: u32 = 4;
/// Ease ends once the unwatched memory that outlives a step has grown by the budget divided by this.
const HOARDS_PER_BUDGET: u64 = 64;

#[derive(Default)]
pub(crate) struct Ease {
    is_on: bool,
    /// The steps since anything was moved, dropped or spilled.
    still_steps: u32,
    /// How many periods of ease have ended.
    setbacks: u32,
    /// The memory that could not move after the first step of this period of ease.
    unmovable: Option<Bytes>,
    /// How many results forwards have made since the latest backward, and the fewest that
    /// any backward followed.
    results: u64,
    shortest_forward: Option<u64>,
}

impl Ease {
    /// Counts a result of an operator under autograd, and says whether it may go unwatched. Results beyond a
    /// usual forward's number may not, since a script that runs forwards with no backward is likely
    /// to keep them.
    pub fn covers(&mut self, phase: Phase) -> bool {
        if phase == Phase::Forward {
            self.results += 1;
        } else if let results @ 1.. = std::mem::take(&mut self.results) {
            self.shortest_forward = Some(results.min(self.shortest_forward.unwrap_or(results)));
        }
        self.is_on && self.shortest_forward.is_some_and(|usual| self.results <= usual)
    }

    /// Whether unwatched memory is piling up from step to step. Call it at the end of each step.
    pub fn hoards(&mut self, unmovable: Bytes, capacity: Bytes) -> bool {
        self.unmovable = self.unmovable.or(Some(unmovable)).filter(|_| self.is_on);
        self.unmovable.is_some_and(|first| unmovable > first + capacity / HOARDS_PER_BUDGET)
    }

    pub fn end_step(&mut self, is_still: bool) {
        self.setbacks += u32::from(self.is_on && !is_still);
        self.still_steps = if is_still { self.still_steps.saturating_add(1) } else { 0 };
        self.is_on = self.still_steps / STILL_STEPS >= DISTRUST.saturating_pow(self.setbacks);
        self.results = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_returns_ever_later_after_a_shortage() {
        let mut ease = Ease::default();
        let mut steps_until_on = || {
            ease.end_step(false);
            (1..100).find(|_| (ease.end_step(true), ease.is_on).1)
        };
        assert_eq!([(); 3].map(|()| steps_until_on()), [3, 12, 48].map(Some));
    }

    #[test]
    fn it_covers_one_forward_for_each_backward() {
        let mut ease = Ease::default();
        let mut step = |results| {
            let covered = (0..results).filter(|_| ease.covers(Phase::Forward)).count();
            ease.covers(Phase::Backward);
            ease.end_step(true);
            covered
        };
        assert_eq!([10, 10, 10, 10, 50, 50].map(&mut step), [0, 0, 0, 10, 10, 10]);
    }
}
