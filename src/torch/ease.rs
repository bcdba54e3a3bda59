//! Watching less of a job that fits, but is too large to rest.
//!
//! Such a job is *at ease*. Its operators are watched, but the smaller results of its forward and backward
//! are not claimed, and so never move, while all that can't move takes at most half of the budget.
//! A forward that outgrows the earlier ones is watched in full from there on. It may not fit, and its first
//! activations are the best to drop.

use super::table::Phase;
use crate::Bytes;

/// How many steps in a row must move nothing before the job is first at ease.
const STILL_STEPS: u32 = 3;
/// Each time that a period of ease ends, the steps needed for the next are multiplied by this.
const DISTRUST: u32 = 4;
/// Ease ends once the unwatched memory that outlives a step has grown by the budget divided by this.
const HOARDS_PER_BUDGET: u64 = 64;
/// A forward has outgrown the earlier ones once it has made more than this many eighths of their bytes.
const EIGHTHS_OF_USUAL: u64 = 9;
/// Results beyond this many in one forward are watched, which bounds the record of their sizes.
const MOST_RESULTS: usize = 1 << 16;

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
    results: usize,
    shortest_forward: Option<usize>,
    /// The bytes of those results, and for each number of results the most that they have added up to in a
    /// step in which nothing moved.
    made: Bytes,
    most_made: Vec<Bytes>,
}

impl Ease {
    /// Counts a result of an operator under autograd, and says whether it may go unwatched. Results beyond a
    /// usual forward's number may not, since a script that runs forwards with no backward is likely
    /// to keep them.
    pub fn covers(&mut self, phase: Phase, size: Bytes) -> bool {
        let is_usual = phase != Phase::Forward || self.count(size);
        if phase != Phase::Forward && self.results > 0 {
            self.shortest_forward =
                Some(self.shortest_forward.unwrap_or(usize::MAX).min(self.results));
            (self.results, self.made) = Default::default();
        }
        self.is_on && is_usual && self.shortest_forward.is_some_and(|usual| self.results <= usual)
    }

    /// Counts a forward's result. False if the forward has outgrown the earlier ones.
    fn count(&mut self, size: Bytes) -> bool {
        (self.results, self.made) = (self.results + 1, self.made + size);
        if self.most_made.len() < self.results.min(MOST_RESULTS) {
            self.most_made.push(Bytes::ZERO);
        }
        let Some(most) = self.most_made.get_mut(self.results - 1) else { return false };
        let usual = std::mem::replace(most, self.made.max(*most));
        self.made <= usual * EIGHTHS_OF_USUAL / 8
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
        (self.results, self.made) = Default::default();
        if !is_still {
            self.most_made.clear();
        }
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
            let covered = (0..results).filter(|_| ease.covers(Phase::Forward, Bytes(1))).count();
            ease.covers(Phase::Backward, Bytes(1));
            ease.end_step(true);
            covered
        };
        assert_eq!([10, 10, 10, 10, 50, 50].map(&mut step), [0, 0, 0, 10, 10, 10]);
    }

    #[test]
    fn it_covers_a_larger_forward_only_once_one_like_it_has_fitted() {
        let mut ease = Ease::default();
        let mut step = |size, is_still| {
            let covered = (0..10).filter(|_| ease.covers(Phase::Forward, Bytes(size))).count();
            ease.covers(Phase::Backward, Bytes(size));
            ease.end_step(is_still);
            covered
        };
        let sizes = [80, 40, 60, 90, 20, 200, 200];
        assert_eq!(sizes.map(|size| step(size, true)), [0, 0, 0, 10, 10, 0, 10]);
        assert_eq!(step(500, false), 0);
        assert_eq!([200; 13].map(|size| step(size, true))[12], 10);
        assert_eq!(step(500, false), 0);
    }
}
