//! `halo` where slow memory is usable in place.
//!
//! Between a CPU's nodes, moving a byte costs many times more than using it where it is. So nothing
//! moves out and back within a step. Instead each object is allocated in the tier that suits its whole life,
//! by a plan made from the latest similar pass. Only objects that outlive a pass move, and only once: by the
//! plan if the job announces their uses, and by sampled hotness if not.

mod cycle;
mod exchange;
mod knapsack;

use std::collections::BTreeSet;

use crate::policy::halo::plan::{Ranking, Scores, tolerance};
use crate::policy::halo::record::Signature;
use crate::policy::{Event, Move, Request, View};
use crate::{Bytes, ObjectId, Size, Tier};
use cycle::{Cycle, CycleRecorder, Item};
use knapsack::Choice;

/// Smaller objects are not planned. Scalars come and go with a job's logging, and would make each
/// pass look new.
const LEAST_PLANNED: Bytes = Bytes::kib(4);
const KEPT_PLANS: usize = 16;
/// The factor by which the weight of past traffic fades with each pass.
const DECAY: f64 = 0.9;
/// Long-lived objects move only if that gains this share of a pass's traffic, and repays the move's read
/// and write within `PAYBACK` passes.
const LEAST_GAIN: f64 = 0.0025;
const PAYBACK: f64 = 16.0;

/// The tiers for one kind of pass.
struct PassTiers {
    /// For each allocation, the pass's signature up to it, and whether it goes to the fast tier.
    steps: Vec<(Signature, bool)>,
    /// The most fast memory that these allocations take at once.
    peak: Bytes,
    premise: Premise,
    scores: Scores,
    /// The recent traffic of passes like it.
    weight: f64,
}

/// What a plan was made for.
#[derive(Clone, Copy, PartialEq)]
struct Premise {
    pass: u64,
    limit: Bytes,
    /// The long-lived objects: their number, and the fast memory that they hold.
    residents: (usize, Bytes),
    is_scored: bool,
    /// Whether this plan decides where the long-lived objects go. Only one plan does, or they would move back
    /// and forth.
    leads: bool,
}

pub(super) struct Placer {
    ranking: Ranking,
    headroom: Size,
    recorder: CycleRecorder,
    /// The plans, most recently used last.
    plans: Vec<PassTiers>,
    /// The long-lived objects that have yet to leave the fast tier, and to enter it.
    leaving: BTreeSet<ObjectId>,
    entering: BTreeSet<ObjectId>,
    /// Whether an object that was saved or used has had to live in slow memory.
    is_crowded: bool,
}

impl Placer {
    pub fn new(ranking: Ranking, headroom: Size) -> Self {
        let (recorder, plans, leaving, entering, is_crowded) = Default::default();
        Self { ranking, headroom, recorder, plans, leaving, entering, is_crowded }
    }

    /// Chooses a tier by the plan for this pass, or for one that differs only in its sizes. With neither,
    /// the fast tier fills first, but a permanent object doesn't take room that every pass is short of.
    pub fn place(&mut self, Request { size, fetching, permanent }: Request) -> Tier {
        if fetching.is_some() {
            return Tier::Slow;
        }
        if size < LEAST_PLANNED {
            return Tier::Fast;
        }
        let (index, ours) = self.recorder.next(size);
        let steps = || self.plans.iter().rev().filter_map(|plan| plan.steps.get(index));
        let step = steps().find(|step| step.0 == ours);
        match step.or_else(|| steps().find(|step| step.0.shape == ours.shape)) {
            Some((_, false)) => Tier::Slow,
            None if permanent && self.is_crowded => Tier::Slow,
            _ => Tier::Fast,
        }
    }

    pub fn observe(&mut self, event: Event, view: &View<'_>, moves: &mut Vec<Move>) {
        match event {
            Event::Allocated(object)
            | Event::Saved(object)
            | Event::Fetched(object)
            | Event::Freed(object)
                if object.size < LEAST_PLANNED => {}
            Event::Allocated(object) => self.recorder.allocated(object, view),
            Event::Saved(object) | Event::Fetched(object) => {
                self.is_crowded |= !object.in_fast;
                self.recorder.accessed(object);
            }
            Event::Freed(object) => self.recorder.freed(object, view.now()),
            Event::PassEnded => {
                let cycle = self.recorder.finish(view);
                self.learn(&cycle, view);
                self.move_residents(view, moves);
            }
            _ => {}
        }
    }

    /// Swaps the objects that no plan covers between levels, by their sampled hotness.
    pub fn rebalance(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let mut rooms: Vec<Bytes> = (0..view.levels()).map(|level| view.room_on(level)).collect();
        let is_new = |id| !self.plans.is_empty() && self.recorder.is_new(id);
        if let Some(plan) = self.plans.last() {
            // The pass's own objects have taken only part of their room so far.
            let new = view.residents().filter(|object| object.level == 0 && is_new(object.id));
            let to_come = plan.peak.saturating_sub(new.map(|object| object.size).sum());
            let due = view.residents().filter(|o| o.level > 0 && self.entering.contains(&o.id));
            let spoken_for = to_come + due.map(|object| object.size).sum();
            rooms[0] = rooms[0].saturating_sub(spoken_for + self.headroom.of(view.capacity()));
        }
        let is_unplanned = |id| {
            let object = view.object(id).filter(|object| object.pin.is_none());
            object.is_some_and(|object| object.site.is_none() || self.plans.is_empty())
                && !(is_new(id) || self.leaving.contains(&id) || self.entering.contains(&id))
        };
        let residents = view.residents().filter(|object| object.is_settled).collect();
        exchange::exchange(residents, rooms, is_unplanned, moves);
    }

    fn learn(&mut self, cycle: &Cycle, view: &View<'_>) {
        let Some(&last) = cycle.signatures.last() else { return };
        self.plans.iter_mut().for_each(|plan| plan.weight *= DECAY);
        let is_like =
            |plan: &PassTiers| plan.steps.last().is_some_and(|step| step.0.shape == last.shape);
        let old = self.plans.iter().position(is_like).map(|index| self.plans.remove(index));
        let weight = old.as_ref().map_or(0.0, |plan| plan.weight) + cycle.traffic();

        let headroom = self.headroom.of(view.capacity());
        let limit = cycle.room.saturating_sub(headroom);
        // A difference that the headroom absorbs is no reason for a new plan.
        let planned = old.as_ref().map(|plan| plan.premise.limit);
        let limit =
            planned.filter(|old| old.abs_diff(limit) <= tolerance(headroom)).unwrap_or(limit);
        let repeats = |plan: &&PassTiers| {
            (plan.premise.pass, plan.premise.residents.0) == (last.exact, cycle.residents().len())
        };
        let scores = match old.as_ref().filter(repeats) {
            Some(plan) => plan.scores.clone(),
            None => self.ranking.ask(&cycle.as_trace()),
        };
        let leader = self.plans.iter_mut().find(|plan| plan.premise.leads);
        let leads = !cycle.residents().is_empty()
            && leader.as_ref().is_none_or(|leader| leader.weight * 1.25 < weight);
        leader.into_iter().for_each(|leader| leader.premise.leads = !leads);
        let premise = Premise {
            leads,
            pass: last.exact,
            limit,
            residents: (cycle.residents().len(), self.fast_residents(cycle)),
            is_scored: scores.get().is_some(),
        };
        let plan = match old.filter(|plan| plan.premise == premise) {
            Some(plan) => PassTiers { weight, ..plan },
            None => {
                let choice = self.choose(cycle, limit, scores.get().map(|s| &s[..]), leads);
                let steps = cycle.signatures.iter().copied().zip(choice.is_fast).collect();
                PassTiers { steps, peak: choice.new_peak, premise, scores, weight }
            }
        };
        if self.plans.len() == KEPT_PLANS {
            let weight = |index: &usize| self.plans[*index].weight;
            let lightest = (0..KEPT_PLANS).min_by(|a, b| weight(a).total_cmp(&weight(b)));
            self.plans.remove(lightest.unwrap_or(0));
        }
        self.plans.push(plan);
    }

    /// The best choice with the long-lived objects where they are, or where it pays to move them.
    fn choose(
        &mut self,
        cycle: &Cycle,
        limit: Bytes,
        scores: Option<&[f64]>,
        leads: bool,
    ) -> Choice {
        let staying = knapsack::choose(cycle, limit, scores, |item| self.destination(item));
        if !leads {
            return staying;
        }
        let moving = knapsack::choose(cycle, limit, scores, |_| None);
        let residents = cycle.items.iter().zip(&moving.is_fast).skip(cycle.signatures.len());
        let moved: Vec<(&Item, &bool)> =
            residents.filter(|&(item, &is_fast)| item.is_fast != is_fast).collect();
        let cost = 2.0 * moved.iter().map(|(item, _)| item.size.0 as f64).sum::<f64>();
        let gain = moving.traffic - staying.traffic;
        let is_ordered = scores.is_some() && moving.is_fast != staying.is_fast;
        if !is_ordered && gain <= (cost / PAYBACK).max(cycle.traffic() * LEAST_GAIN) {
            return staying;
        }
        let ids = |to_fast| moved.iter().filter(move |m| *m.1 == to_fast).map(|m| m.0.id).collect();
        (self.leaving, self.entering) = (ids(false), ids(true));
        moving
    }

    /// Whether a long-lived object is, or will soon be, in the fast tier.
    fn destination(&self, item: &Item) -> Option<bool> {
        let is_fast = item.is_fast && !self.leaving.contains(&item.id);
        item.is_resident.then_some(is_fast || self.entering.contains(&item.id))
    }

    fn fast_residents(&self, cycle: &Cycle) -> Bytes {
        let fast = cycle.residents().iter().filter(|item| self.destination(item) == Some(true));
        fast.map(|item| item.size).sum()
    }

    /// Asks for the moves that are still due: an object may have found no room before, or been
    /// in its cooldown.
    fn move_residents(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let is_in = |id, fast| view.object(id).is_some_and(|object| object.in_fast == fast);
        self.leaving.retain(|&id| is_in(id, true));
        self.entering.retain(|&id| is_in(id, false));
        for (ids, level) in [(&self.leaving, 1), (&self.entering, 0)] {
            let due =
                view.residents().filter(|object| object.is_settled && ids.contains(&object.id));
            moves.extend(due.map(|object| Move::Relocate(object.id, level)));
        }
    }
}
