//! The passes that have been seen, each with its plan.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::compressing::CompressionForecast;
use super::mixes::HOST_SLACK;
use super::moves::Plan;
use super::outlook::Sample;
use super::ranking::{Ranking, Scores};
use super::task::{Kept, Premise, Task};
use crate::Bytes;
use crate::policy::halo::record::{Name, PassRecord, RebuildCosts};
use crate::timing::Times;

/// How many passes are kept: enough for a job that buckets its sequence lengths and also runs evaluations.
const KEPT_PASSES: usize = 32;
/// The most multiples of the headroom that are added to a plan that fragmentation has left short of room.
const MOST_WIDENINGS: u64 = 4;
/// A pass of new sizes follows the largest of this many recent passes like it, so outliers are forgotten.
const RECENT_PASSES: usize = 16;
/// A pass of new sizes keeps a plan while its base differs by at most the budget divided by this.
const BASE_SLACK: u64 = 16;
/// How many passes are used to forecast the job under other budgets.
const SAMPLES: usize = 4;

struct KnownPass {
    record: Arc<PassRecord>,
    head: Option<NonZeroUsize>,
    scores: Scores,
    /// The plan, once a `Task` has made it.
    plan: Arc<Mutex<Option<Kept>>>,
    widenings: u64,
    has_repeated: bool,
    /// The number of the latest pass that matched this record.
    number: u64,
}

/// What a plan depends on, beside its pass.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub capacity: Bytes,
    pub headroom: Bytes,
    /// How much the slow tier can hold.
    pub host: Bytes,
    pub rebuild_costs: &'a RebuildCosts,
    /// The speeds of the link and of the device's memory, in bytes a second.
    pub link: f64,
    pub memory_speed: f64,
    pub times: &'a Times,
    /// How many passes have spilled under a plan that rebuilds.
    pub spills: u32,
}

impl Terms<'_> {
    /// The limit to plan for, or `None` if a pass that starts with a demand of `base` fits as it is.
    fn limit(&self, record: &PassRecord, base: Bytes, headrooms: u64) -> Option<Bytes> {
        let peak = (record.peak() + base).saturating_sub(record.base);
        let overflows = peak > self.capacity
            || (record.overflowed && base + tolerance(self.headroom) >= record.base);
        overflows.then(|| {
            // Rebuilding makes allocations less regular and makes room cheap to free, so add a headroom.
            let headrooms = headrooms + u64::from(self.rebuild_costs.edition > 0);
            self.capacity.saturating_sub(self.headroom * headrooms)
        })
    }
}

/// A known pass that the current one has matched so far. It is valid until the next `learn`.
#[derive(Clone, Copy)]
pub(crate) struct Match {
    index: usize,
    /// Whether the sizes match too.
    pub exact: bool,
}

/// The known pass and the plan that a running pass follows.
#[derive(Clone)]
pub(crate) struct Course {
    pub known: Match,
    pub record: Arc<PassRecord>,
    pub plan: Arc<Plan>,
    /// How far the known pass's demand rose above its base.
    pub growth: Bytes,
}

impl Course {
    /// The known pass's demand at an access, as it is with the plan's drops.
    pub fn demand_at(&self, access: usize) -> Bytes {
        let Self { record, plan, .. } = self;
        let rebuilt = plan.room_to_rebuild(access, access + 2);
        let rise = record.demand[access] - record.demand_at[access] + rebuilt;
        plan.record.demand[access].saturating_sub(rise)
    }
}

pub(crate) struct PlanCache {
    ranking: Ranking,
    /// The running pass's `View::head`. A plan made for another head would expect saves that are never
    /// reported.
    pub head: Option<NonZeroUsize>,
    /// The known passes, oldest first.
    passes: Vec<KnownPass>,
    peak: Bytes,
    /// The most by which a pass's demand has risen above its base, and the sizes of that pass's objects.
    growth: Bytes,
    sizes: FxHashMap<Name, Bytes>,
}

impl PlanCache {
    pub fn new(ranking: Ranking) -> Self {
        let (head, passes, peak, growth, sizes) = Default::default();
        Self { ranking, head, passes, peak, growth, sizes }
    }

    pub fn forget(&mut self) {
        *self = Self { head: self.head, ..Self::new(self.ranking.clone()) };
    }

    fn record(&self, known: Match) -> &PassRecord {
        &self.passes[known.index].record
    }

    pub fn continues(&self, known: Match, so_far: &PassRecord) -> bool {
        let theirs = self.record(known).accesses.get(so_far.accesses.len() - 1);
        let both = theirs.zip(so_far.accesses.last());
        both.is_some_and(
            |(theirs, ours)| if known.exact { theirs == ours } else { theirs.shape == ours.shape },
        )
    }

    /// The known pass that began like this one. With gradient accumulation there are several, and
    /// the memory held at the start tells them apart.
    pub fn find(&self, so_far: &PassRecord, tolerance: Bytes) -> Option<Match> {
        let alike = |exact| {
            let all = (0..self.passes.len()).rev().map(move |index| Match { index, exact });
            all.filter(|&it| self.passes[it.index].head == self.head && self.continues(it, so_far))
        };
        let growth = |known| self.record(known).growth();
        let largest =
            || alike(false).take(RECENT_PASSES).min_by_key(|&known| Reverse(growth(known)));
        let nearest = alike(true)
            .min_by_key(|&known| self.record(known).base.abs_diff(so_far.base).max(tolerance));
        // If a pass begins with a weight, its first accesses match exactly whatever the batch's size. So
        // distrust an exact match that has never repeated, if passes of its shape have varied in size.
        let end = |known| self.record(known).accesses.last().copied().unwrap_or_default();
        let is_chance = |known: Match| {
            let varies = |it| end(it).shape == end(known).shape && end(it) != end(known);
            !self.passes[known.index].has_repeated && alike(true).any(varies)
        };
        nearest.filter(|&known| !is_chance(known)).or_else(largest)
    }

    /// Whether the latest pass did not fit as it was.
    pub fn last_overflowed(&self, capacity: Bytes) -> bool {
        self.passes
            .last()
            .is_some_and(|known| known.record.overflowed || known.record.peak() > capacity)
    }

    /// The size of the object called `name` in the largest pass so far, if that pass had such an object.
    pub fn size(&self, name: Name) -> Option<Bytes> {
        self.sizes.get(&name).copied()
    }

    /// The highest demand to expect of a pass that starts with `base`, and whose objects are `scale` times as
    /// large as in the largest pass so far.
    pub fn peak(&self, base: Bytes, scale: f64) -> Bytes {
        self.peak.max(base + Bytes((self.growth.0 as f64 * scale) as u64))
    }

    /// The task that plans a known pass for a starting demand of `base`. `None` if its plan is still good.
    pub fn task(&self, known: Match, base: Bytes, terms: Terms<'_>) -> Option<Task> {
        let KnownPass { record, scores, plan, widenings, .. } = &self.passes[known.index];
        let Terms { capacity, headroom, host, rebuild_costs, link, memory_speed, times, spills } =
            terms;
        // The host's limit varies with the machine's other work. Cap it, so that a change far above this
        // pass's needs does not force a new plan.
        let host = host.min(record.peak() * 2);
        let (limit, scored) = (terms.limit(record, base, 1 + *widenings), scores.get().is_some());
        let slack = if known.exact { tolerance(headroom) } else { capacity / BASE_SLACK };
        let holds = |old: &Premise| {
            (old.limit, old.scored, old.edition, old.spills)
                == (limit, scored, rebuild_costs.edition, spills)
                && old.base.abs_diff(base) <= slack
                && old.host.abs_diff(host) <= old.host / HOST_SLACK
        };
        let mut kept = plan.lock();
        kept.take_if(|old| !holds(&old.premise));
        kept.as_ref().is_none_or(|kept| kept.times != times.edition).then(|| Task {
            record: record.clone(),
            scores: scores.clone(),
            premise: Premise { base, limit, host, scored, edition: rebuild_costs.edition, spills },
            capacity,
            rebuilds: limit.map_or_else(Vec::new, |_| rebuild_costs.rebuilds(record)),
            costs: record.costs(times),
            times: times.edition,
            link,
            memory_speed,
            old: kept.take(),
            result: plan.clone(),
        })
    }

    /// A known pass and its plan, or `None` if the planning task has not finished.
    pub fn course(&self, known: Match) -> Option<Course> {
        let KnownPass { record, plan, .. } = &self.passes[known.index];
        let plan = plan.lock().as_ref()?.plan.clone();
        Some(Course { known, record: record.clone(), plan, growth: record.growth() })
    }

    /// The forecast times of a known pass under its plan, with and without compression.
    pub fn forecasts(&self, known: Match) -> Option<CompressionForecast> {
        self.passes[known.index].plan.lock().as_ref()?.forecasts
    }

    /// The largest and the latest of the timed passes from number `since` on. If none of those was timed, as
    /// happens where sizes vary, earlier passes are used. Passes that were watched only in their head are
    /// left out, since another budget could move objects that they did not record.
    pub fn samples(
        &self,
        since: u64,
        rebuild_costs: &RebuildCosts,
        times: &Times,
        expansion_speed: Option<f64>,
    ) -> Vec<Sample> {
        let all = || self.passes.iter().rev();
        let base = all().filter(|it| it.number >= since).map(|it| it.record.base).min();
        let mut timed: Vec<_> = all()
            .filter(|it| it.head.is_none())
            .filter_map(|it| Some((it, it.record.costs(times)?)))
            .collect();
        if timed.first().is_some_and(|(known, _)| known.number >= since) {
            timed.retain(|(known, _)| known.number >= since);
        }
        let largest = (0..timed.len()).max_by_key(|&index| timed[index].0.record.peak());
        largest.inspect(|&index| timed[..=index].rotate_right(1));
        let sample = |(KnownPass { record, scores, .. }, costs): (&KnownPass, _)| Sample {
            record: record.clone(),
            scores: scores.clone(),
            base: record.base.max(base.unwrap_or_default()),
            rebuilds: rebuild_costs.rebuilds(record),
            costs,
            setups: record.setups(times),
            host_pace: times.host_pace(),
            expansion_speed,
        };
        timed.into_iter().take(SAMPLES).map(sample).collect()
    }

    /// Stores a finished pass. `shortfall` is as in `RunningPass::shortfall`.
    pub fn learn(
        &mut self,
        record: PassRecord,
        number: u64,
        shortfall: Option<Bytes>,
        headroom: Bytes,
    ) {
        self.peak = self.peak.max(record.peak());
        if record.growth() > self.growth {
            self.growth = record.growth();
            self.sizes = record.slots.iter().map(|slot| (slot.name, slot.size)).collect();
        }
        // Add all the missing headroom at once, since each new plan shifts the heap's layout.
        let widenings = shortfall.map_or(0, |bytes| 1 + bytes.0 / headroom.0.max(1));
        let near = |a: Bytes, b: Bytes| a.abs_diff(b) <= tolerance(headroom);
        let is_repeat = |known: &KnownPass| {
            (known.head, known.record.accesses.last()) == (self.head, record.accesses.last())
                && near(known.record.base, record.base)
        };
        let is_same = |known: &KnownPass| {
            known.record.gaps.len() == record.gaps.len()
                && known.record.demand.iter().zip(&record.demand).all(|(&a, &b)| near(a, b))
        };
        let known =
            match self.passes.iter().position(is_repeat).map(|index| self.passes.remove(index)) {
                Some(mut known) if is_same(&known) => {
                    Arc::make_mut(&mut known.record).overflowed |= record.overflowed;
                    known.widenings = MOST_WIDENINGS.min(known.widenings + widenings);
                    KnownPass { has_repeated: true, number, ..known }
                }
                old => {
                    let (scores, record) = (self.ranking.ask(&record), Arc::new(record));
                    KnownPass {
                        record,
                        head: self.head,
                        scores,
                        plan: Arc::default(),
                        widenings: 0,
                        has_repeated: old.is_some(),
                        number,
                    }
                }
            };
        if self.passes.len() == KEPT_PASSES {
            // Forget a pass that has never repeated first, so that a run of those can't push out
            // one that does.
            let once = self.passes[..KEPT_PASSES / 2].iter().position(|known| !known.has_repeated);
            self.passes.remove(once.unwrap_or(0));
        }
        self.passes.push(known);
    }
}

/// The largest difference in demand that the headroom is taken to absorb.
pub(crate) fn tolerance(headroom: Bytes) -> Bytes {
    headroom / 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headroom_grows_at_once_past_what_proved_too_little() {
        let widenings = |shortfalls: &[Option<u64>]| {
            let mut plans = PlanCache::new(Ranking::Halo);
            for shortfall in [&[None], shortfalls].concat() {
                plans.learn(PassRecord::stack(&[10; 4]), 0, shortfall.map(Bytes), Bytes(8));
            }
            plans.passes[0].widenings
        };
        assert_eq!([None, Some(0), Some(7), Some(8)].map(|it| widenings(&[it])), [0, 1, 1, 2]);
        assert_eq!(widenings(&[Some(8), None, Some(0)]), 3);
        assert_eq!(widenings(&[Some(1000)]), MOST_WIDENINGS);
    }
}
