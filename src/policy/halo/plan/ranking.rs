//! Which gaps a plan prefers to spend in the slow tier.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::Serialize;

use crate::policy::halo::record::{Gap, Habit, PassRecord};
use crate::{Bytes, Kind, SiteId};

/// An object under 1 MiB is tiny if it is also under the pass's peak divided by this.
const TINY_PER_PEAK: u64 = 16384;

#[derive(Clone)]
pub(crate) enum Ranking {
    /// The longest gaps first. A gap's length reflects hotness, next use and lifetime together.
    Halo,
    /// The objects with the fewest accesses.
    HotnessOnly,
    /// The objects that live longest.
    LifetimeOnly,
    /// By scores from outside, such as a policy in Python. Until they arrive, as `Halo`.
    Delegated(Arc<Mutex<Vec<RankingRequest>>>),
}

/// One gap, as it is shown to whoever scores it. Times are in passes.
#[derive(Serialize)]
pub(crate) struct Candidate {
    #[serde(skip)]
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    pub site: Option<SiteId>,
    kind: Kind,
    size: Bytes,
    accesses: u32,
    idle: f64,
    lifetime: f64,
}

/// A new pass's gaps, and the place for their scores.
#[cfg_attr(not(feature = "python"), expect(dead_code))]
pub(crate) struct RankingRequest {
    pub candidates: Vec<Candidate>,
    pub scores: Scores,
}

/// A score for each gap. The highest leaves first.
pub(crate) type Scores = Arc<OnceLock<Vec<f64>>>;

impl Ranking {
    /// The scores for a record, which may come later.
    pub(crate) fn ask(&self, record: &PassRecord) -> Scores {
        let (scores, length) = (Scores::default(), record.length.max(1) as f64);
        let candidate = |gap: &Gap| {
            let slot = record.slots[gap.slot];
            let lifetime = slot.lifetime.map_or(f64::INFINITY, |lifetime| lifetime as f64 / length);
            let idle = gap.idle as f64 / length;
            Candidate {
                site: slot.site,
                kind: slot.kind,
                size: slot.size,
                accesses: slot.accesses,
                idle,
                lifetime,
            }
        };
        let candidates = record.gaps.iter().map(candidate);
        match self {
            Self::Halo => {}
            Self::HotnessOnly => {
                _ = scores.set(candidates.map(|c| -f64::from(c.accesses)).collect())
            }
            Self::LifetimeOnly => _ = scores.set(candidates.map(|c| c.lifetime).collect()),
            Self::Delegated(ranking_requests) => {
                let mut ranking_requests = ranking_requests.lock();
                // Nobody may be answering, and a pass that has been forgotten needs no answer.
                ranking_requests.retain(|request| Arc::strong_count(&request.scores) > 1);
                ranking_requests.push(RankingRequest {
                    candidates: candidates.collect(),
                    scores: scores.clone(),
                });
            }
        }
        scores
    }
}

/// The indices of the gaps, the first to leave first.
pub(crate) fn order(record: &PassRecord, scores: Option<&Vec<f64>>) -> Vec<usize> {
    let usual = worth(record);
    by_score(record, |index, gap| scores.map_or_else(|| usual(gap), |scores| scores[index]))
}

/// As `order`, with weights' gaps counting double, since a weight leaves with no transfer.
pub(crate) fn with_weights_sooner(record: &PassRecord) -> Vec<usize> {
    let is_weight = |gap: &Gap| record.slots[gap.slot].habit == Habit::Read;
    let usual = worth(record);
    by_score(record, |_, gap| usual(gap) * if is_weight(gap) { 2.0 } else { 1.0 })
}

/// Scores a gap by its idle time. The score is doubled if no fetch ends the gap, which then costs one copy
/// and not two. It is also doubled for state whose update was postponed: its prefetch overlaps a forward,
/// while the job waits for other state. A tiny object scores less, since its copy costs the host as
/// much as any.
fn worth(record: &PassRecord) -> impl Fn(&Gap) -> f64 {
    let first_fetch = record.fetches.first().map_or(0, |fetch| fetch.0);
    let tiny = tiny(record).0.max(1) as f64;
    move |gap| {
        let gain = (record.slots[gap.slot].size.0 as f64 / tiny).min(1.0);
        let is_postponed = record.slots[gap.slot].habit == Habit::Updated && gap.end < first_fetch;
        gap.idle as f64 * gain * if gap.fetched && !is_postponed { 1.0 } else { 2.0 }
    }
}

/// The size under which an object is tiny.
pub(super) fn tiny(record: &PassRecord) -> Bytes {
    Bytes::mib(1).min(record.peak() / TINY_PER_PEAK)
}

fn by_score(record: &PassRecord, score: impl Fn(usize, &Gap) -> f64) -> Vec<usize> {
    let score = |&index: &usize| score(index, &record.gaps[index]);
    let mut order: Vec<usize> = (0..record.gaps.len()).collect();
    order.sort_by(|a, b| score(b).total_cmp(&score(a)));
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tiny_object_leaves_after_a_large_one_that_idles_half_as_long() {
        let mut record = PassRecord::stack(&[200 << 10, 30 << 30]);
        let gap = |slot, idle| Gap { slot, idle, ..record.gaps[0] };
        record.gaps = vec![gap(0, 100), gap(1, 50)];
        assert_eq!(order(&record, None), [1, 0]);
    }

    #[test]
    fn state_that_is_updated_in_a_forward_leaves_before_other_state() {
        let mut record = PassRecord::stack(&[10; 4]);
        let state = |slot, end, idle| Gap { slot, start: 0, end, idle, ..record.gaps[0] };
        record.gaps = vec![state(0, 7, 100), state(1, 2, 99)];
        assert_eq!(order(&record, None), [0, 1]);
        (0..2).for_each(|slot| record.slots[slot].habit = Habit::Updated);
        assert_eq!(order(&record, None), [1, 0]);
    }
}
