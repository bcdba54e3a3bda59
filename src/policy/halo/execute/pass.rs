//! Which objects leave in the running pass, and when.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::gauge::Gauge;
use super::prefetching::{Prefetches, UNPLANNED_LEAD};
use super::recipes::Recipes;
use crate::policy::halo::plan::{Backlog, Course, Match};
use crate::policy::halo::record::{Habit, Recorder};
use crate::policy::recompute::Quote;
use crate::policy::{Move, Need, Object, View};
use crate::{Bytes, Kind, ObjectId};

/// Copies end in order, so only the oldest are worth asking about.
const RELEASES_AT_ONCE: usize = 2;
/// The room that is left to spare in a pass whose sizes are only predicted.
const PREDICTED_HEADROOMS: u64 = 3;
/// Recipes are kept once the predicted peak is within one part in this many of the budget.
const DOUBT: u64 = 16;

#[derive(Default)]
pub(crate) struct Pass {
    pub recorder: Recorder,
    pub course: Option<Course>,
    /// The known pass that it will follow once a task has planned that.
    pub awaited: Option<Match>,
    headroom: Bytes,
    gauge: Gauge,
    recipes: Recipes,
    prefetches: Prefetches,
    /// What the plan counts as gone but still has fast memory, in the order in which its copies end.
    written: VecDeque<ObjectId>,
    /// State that is to follow them.
    backlog: Backlog<ObjectId>,
    pub largest: Bytes,
    /// What was evicted because the plan did not make enough room, and is still away.
    off_plan: Vec<ObjectId>,
    /// If its own plan did not make enough room, the most that proved too little to make up for it.
    pub shortfall: Option<Bytes>,
    /// Whether passes like it do not fit as they are.
    pub is_tight: bool,
    /// The bytes that had been spilled when it began.
    spilled: Bytes,
}

impl Pass {
    pub fn new(headroom: Bytes, view: &View<'_>) -> Self {
        Self { recorder: Recorder::new(view), headroom, spilled: view.spilled, ..Self::default() }
    }

    /// Whether it has been just like the pass that its plan was made for.
    pub fn is_exact(&self) -> bool {
        self.course.as_ref().is_some_and(|course| course.known.exact)
    }

    /// Whether a slot is an activation's, and the plan was made for other sizes.
    fn is_predicted(&self, slot: usize) -> bool {
        let is_activation = self.recorder.trace.slots[slot].kind == Kind::Activation;
        is_activation && self.course.as_ref().is_some_and(|course| !course.known.exact)
    }

    /// Whether its own plan rebuilt objects, and something found no room at all.
    pub fn spilled_by_rebuilding(&self, view: &View<'_>) -> bool {
        let rebuilt = self.course.as_ref().is_some_and(|course| !course.plan.drops.is_empty());
        view.spilled > self.spilled && self.is_exact() && rebuilt
    }

    /// Takes up a plan, or none, and catches up with the write-backs that it would have started.
    pub fn follow(&mut self, course: Option<Course>, view: &View<'_>, moves: &mut Vec<Move>) {
        self.course = course;
        self.prefetches.change_plan();
        let Some(Course { plan, .. }) = self.course.clone() else { return };
        self.is_tight |= plan.overflows;
        self.gauge = Gauge::default();
        self.recorder.objects.last().copied().inspect(|&latest| self.measure(latest));
        for slot in self.prefetches.evicted.clone() {
            let needed = self.next_use(self.recorder.objects[slot]);
            self.prefetches.by_need.insert((needed, slot));
        }
        self.written.clear();
        self.backlog = Backlog::new(&plan.pace, self.recorder.position());
        let objects = self.recorder.objects.iter().enumerate();
        let mut idle: Vec<_> = objects
            .filter_map(|(slot, &id)| Some((slot, view.object(id).filter(|object| object.parked)?)))
            .collect();
        idle.sort_by_key(|(_, object)| (!object.in_slow, object.last_access));
        for (slot, object) in idle {
            let is_planned = plan.write_backs.contains(&self.gap(slot));
            if is_planned && plan.course.slots[slot].habit == Habit::Updated && !object.in_slow {
                self.backlog.push(object.id, object.size);
            } else {
                self.send_away_if_planned(slot, object, view, moves);
            }
        }
        self.work_off_backlog(view, moves);
    }

    /// The gap that an object is in, or is about to begin.
    fn gap(&self, slot: usize) -> (usize, u32) {
        (slot, self.recorder.trace.slots[slot].accesses)
    }

    pub fn saved(&mut self, object: Object, view: &View<'_>) {
        self.recorder.accessed(object, false, view);
        self.prefetches.last_fetched = 0;
        self.measure(object.id);
    }

    /// Compares an activation's size with that in the known pass.
    fn measure(&mut self, id: ObjectId) {
        let slot = self.recorder.slot(id).zip(self.course.as_ref());
        let Some((slot, course)) = slot else { return };
        let (ours, known) = (self.recorder.trace.slots[slot], course.trace.slots.get(slot));
        if let Some(known) = known.filter(|_| ours.kind == Kind::Activation) {
            self.gauge.saved(ours.size, known.size);
        }
    }

    pub fn fetched(&mut self, object: Object, view: &View<'_>) {
        self.recorder.accessed(object, true, view);
        self.keep(object.id);
        if object.kind == Kind::Activation {
            self.prefetches.last_fetched = self.recorder.slot(object.id).unwrap_or(0);
            self.gauge.fetched();
            self.recipes.fetched(object.id);
        }
    }

    /// In a pass of new sizes: the peak to expect during the first of some gaps, and the bytes of the
    /// others that should leave first.
    fn outlook(&self, gaps: RangeInclusive<(usize, u32)>) -> Option<(Bytes, Bytes)> {
        let Course { trace, plan, .. } = self.course.as_ref()?;
        let (_, &rung) = plan.rungs.range(gaps).next()?;
        Some((self.gauge.peak(rung, &self.recorder.trace, trace), self.gauge.scaled(rung.below)))
    }

    /// Whether an object that has just been saved may have to be dropped. `known_peak` is the highest
    /// demand of any earlier pass.
    pub fn wants_recipe(&self, slot: usize, known_peak: Bytes, view: &View<'_>) -> bool {
        let is_doubtful = |(peak, _)| peak + view.capacity() / DOUBT > view.capacity();
        match &self.course {
            Some(course) if course.known.exact => course.plan.dropped_slots.contains_key(&slot),
            // It may be saved again before its first gap.
            Some(_) => self.outlook((slot, 0)..=(slot, u32::MAX)).is_some_and(is_doubtful),
            None => {
                self.is_tight || known_peak > view.capacity() || self.recorder.demand > known_peak
            }
        }
    }

    /// Keeps a recipe for the moment of need, if it is worth that. `link` is in bytes a second.
    pub fn add_recipe(&mut self, id: ObjectId, quote: &Quote, link: f64, view: &View<'_>) -> bool {
        self.recipes.add(id, quote, link, view)
    }

    pub fn work_off_backlog(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let pace = self.course.as_ref().map_or(&[][..], |course| &course.plan.pace);
        while let Some(id) = self.backlog.pop_due(pace, self.recorder.position()) {
            if view.object(id).is_some_and(|object| object.in_fast) {
                moves.push(Move::WriteBack(id));
                self.written.push_back(id);
            }
        }
    }

    pub fn send_away_if_planned(
        &mut self,
        slot: usize,
        object: Object,
        view: &View<'_>,
        moves: &mut Vec<Move>,
    ) {
        let Some(Course { plan, .. }) = self.course.as_ref().filter(|_| object.in_fast) else {
            return;
        };
        let (gap, was_fetched) = (self.gap(slot), self.recorder.trace.slots[slot].was_fetched);
        let is_predicted = self.is_predicted(slot);
        let is_too_much = |(peak, below): (Bytes, Bytes)| {
            let limit = view.capacity().saturating_sub(self.headroom * PREDICTED_HEADROOMS);
            peak + self.headroom > view.capacity() && peak > limit + below
        };
        if is_predicted && !self.outlook(gap..=gap).is_some_and(is_too_much) {
            return;
        }
        // One that has a recipe can wait until its room is needed.
        let is_beyond_plan = is_predicted && !was_fetched && !object.may_drop;
        if plan.dropped_slots.contains_key(&slot) && !was_fetched {
            // It is written back instead if no recipe was offered for it.
            moves.push(Move::Drop(object.id));
            self.written.push_back(object.id);
        } else if plan.write_backs.contains(&gap) || is_beyond_plan {
            moves.push(Move::WriteBack(object.id));
            moves.extend(object.in_slow.then_some(Move::Release(object.id)));
            self.written.push_back(object.id);
        } else if plan.early_copies.contains(&gap) {
            moves.push(Move::WriteBack(object.id));
        }
    }

    /// Lets the bound objects go whose copies have ended. Left until their room is needed, they
    /// would fill every hole, and most allocations would have to be stitched.
    pub fn release_written(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        self.written.retain(|&id| view.object(id).is_some_and(|object| object.in_fast));
        let present = self.written.iter().filter_map(|&id| view.object(id));
        let bound = present.filter(|object| object.kind != Kind::Activation);
        moves.extend(bound.take(RELEASES_AT_ONCE).map(|object| Move::Release(object.id)));
    }

    /// Notes that an object is in use or due back, so that it is no longer a free victim.
    fn keep(&mut self, id: ObjectId) {
        self.written.retain(|&written| written != id);
        self.backlog.retain(|&waiting| waiting != id);
    }

    /// What to drop for room that is needed now. What the plan counts as gone goes first.
    pub fn victim_to_drop(&mut self, view: &View<'_>) -> Option<ObjectId> {
        let is_ready = |&id: &ObjectId| view.may_evict(id);
        if self.written.iter().any(is_ready) || self.backlog.has(is_ready) {
            return None;
        }
        self.recipes.cheapest(view).inspect(|_| self.recorder.trace.overflowed = true)
    }

    pub fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        self.recorder.trace.overflowed |= view.need() == Need::Use;
        self.written.retain(|&id| view.object(id).is_some_and(|object| object.in_fast));
        let written = self.written.iter().position(|&id| view.may_evict(id));
        let planned = written.and_then(|index| self.written.remove(index));
        let planned = planned.or_else(|| self.backlog.pop_needed(|&id| view.may_evict(id)));
        let id = planned.or_else(|| self.needed_last(view)).or_else(|| coldest(view))?;
        let was_enough = |course: &Course| course.known.exact && course.plan.fits;
        if planned.is_none() && self.course.as_ref().is_some_and(was_enough) {
            self.note_shortfall(id, view);
        }
        let Some(slot) = self.recorder.slot(id) else { return Some(id) };
        if self.recorder.trace.slots[slot].kind == Kind::Activation {
            self.prefetches.evicted.insert(slot);
        }
        if self.is_predicted(slot) {
            self.prefetches.by_need.insert((self.next_use(id), slot));
        } else if self.course.is_some() && planned.is_none() {
            self.prefetches.add(slot, self.next_use(id));
        }
        Some(id)
    }

    /// The victim where a plan has made too little room. The coldest would often be needed next.
    fn needed_last(&self, view: &View<'_>) -> Option<ObjectId> {
        self.course.as_ref().filter(|_| view.need() != Need::Prefetch)?;
        let rank = |object: Object| (!was_prefetched(object), self.next_use(object.id), object.id);
        view.movable().map(rank).max().map(|(_, _, id)| id)
    }

    /// The access that is expected to need an idle object.
    fn next_use(&self, id: ObjectId) -> usize {
        let known = self.recorder.slot(id).zip(self.course.as_ref());
        let Some((slot, Course { plan, .. })) = known else { return usize::MAX };
        let (gap, was_fetched) = (self.gap(slot), self.recorder.trace.slots[slot].was_fetched);
        if let Some(&needed) = plan.dropped_slots.get(&slot).filter(|_| !was_fetched) {
            return needed;
        }
        // A gap that the plan lacks is either a last one, or too short to count.
        let is_last = plan.course.slots.get(slot).is_none_or(|known| gap.1 >= known.accesses);
        plan.next_uses.get(&gap).copied().unwrap_or(if is_last { usize::MAX } else { 0 })
    }

    fn note_shortfall(&mut self, victim: ObjectId, view: &View<'_>) {
        let away = |id: &ObjectId| view.object(*id).filter(|object| !object.in_fast);
        self.off_plan.retain(|id| away(id).is_some());
        let too_little = self.off_plan.iter().filter_map(away).map(|object| object.size).sum();
        self.shortfall = self.shortfall.max(Some(too_little));
        self.off_plan.push(victim);
    }

    /// What the known pass takes until its next switch point, less what parked objects
    /// will give up by themselves.
    pub fn room(&self, course: &Course, view: &View<'_>) -> Bytes {
        let (Course { trace: known, plan, .. }, now) = (course, self.recorder.position());
        let next = known.switch_points.partition_point(|&point| point <= now);
        let until = known.switch_points.get(next).copied().unwrap_or(known.demand.len());
        let peak = known.demand[now..until].iter().copied().max().unwrap_or_default();
        let growth =
            (peak + self.recorder.trace.base).saturating_sub(known.base + self.recorder.demand);
        let activation =
            |id: ObjectId| view.object(id).filter(|object| object.kind == Kind::Activation);
        let fetched = plan
            .fetched_between(now, until)
            .into_iter()
            .filter_map(|slot| activation(*self.recorder.objects.get(slot)?))
            .filter(|object| !object.in_fast);
        let leaving =
            self.written.iter().filter_map(|&id| activation(id)).filter(|object| object.in_fast);
        let size = |object: Object| object.size;
        let drops = plan.rebuilt_between(now, until);
        // They are rebuilt one after the other.
        let scratch = drops.clone().map(|dropped| dropped.scratch).max();
        let rebuilt = drops.map(|dropped| dropped.size).chain(scratch);
        (growth + fetched.map(size).chain(rebuilt).sum()).saturating_sub(leaving.map(size).sum())
    }

    /// Asks for what is due back, or else for what backward is likely to need next.
    pub fn prefetch(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let (now, slots) = (self.recorder.position(), self.recorder.objects.len());
        let plan = self.course.as_ref().map(|course| course.plan.clone());
        let planned = plan.as_ref().map_or(&[][..], |plan| &plan.prefetches);
        while let Some(prefetch) = self.prefetches.take_planned(planned, now, slots) {
            self.keep(self.recorder.objects[prefetch.slot]);
            if !self.is_predicted(prefetch.slot) {
                self.prefetches.due.insert(prefetch);
            }
        }
        self.prefetches.ask(now, &self.recorder.objects, view, moves);
        match self.course.clone().filter(|course| !course.known.exact) {
            Some(course) => self.prefetch_what_can_stay(&course, view, moves),
            None if self.prefetches.is_through(planned) => {
                // The room that backward needs is unknown, so leave enough for the largest object twice.
                let taken = view.used() + self.headroom + self.largest * 2;
                let room = view.capacity().saturating_sub(taken);
                self.prefetches.guess(room, &self.recorder.objects, view, moves);
            }
            None => {}
        }
    }

    /// At other sizes a plan's times are too early or too late. So activations return in the order of
    /// need, each once there is room until its use.
    fn prefetch_what_can_stay(&mut self, course: &Course, view: &View<'_>, moves: &mut Vec<Move>) {
        let Self { prefetches, recorder, written, gauge, recipes, .. } = self;
        let now = recorder.position();
        let Some(away) =
            prefetches.away(now, &recorder.objects, view).filter(|_| gauge.is_backward)
        else {
            return;
        };
        let leaving = written.iter().filter_map(|&id| view.object(id)).filter(|it| it.in_fast);
        let mut room = view.capacity() + leaving.map(|object| object.size).sum();
        let (mut taken, mut seen, mut peak) = (view.used() + self.headroom, now, Bytes::ZERO);
        let (demand, level) = (&course.plan.course.demand, course.demand_at(now));
        for (object, needed) in away {
            // In the interval before its use, a rebuild may read it.
            let until = (needed - 1).min(demand.len()).max(seen);
            peak = demand[seen..until].iter().fold(peak, |peak, &it| peak.max(it));
            (seen, taken) = (until, taken + object.size);
            let rise = gauge.scaled(peak.saturating_sub(level));
            while taken + rise > room {
                let spare = (needed <= now + UNPLANNED_LEAD).then(|| recipes.cheapest(view));
                let Some(spare) = spare.flatten().and_then(|id| view.object(id)) else { return };
                moves.push(Move::Drop(spare.id));
                room += spare.size;
            }
            moves.push(Move::Prefetch(object.id));
        }
    }
}

/// Such an activation has been idle long, but is about to be used. And its room can be had only once the
/// link has got to it, behind all that is needed sooner.
fn was_prefetched(object: Object) -> bool {
    object.kind == Kind::Activation && object.in_slow
}

/// The victim when no plan names one. A prefetch is not worth an unplanned eviction.
pub(crate) fn coldest(view: &View<'_>) -> Option<ObjectId> {
    let hotness = |object: &Object| {
        let uses =
            if object.kind == Kind::Activation { view.reuse(object.site) } else { object.heat };
        uses / (view.now() - object.last_access + 1) as f64
    };
    let score = |object: Object| (was_prefetched(object), hotness(&object), object.id);
    let candidates = (view.need() != Need::Prefetch).then(|| view.movable().map(score))?;
    candidates.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(_, _, id)| id)
}
