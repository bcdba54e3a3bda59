//! The running pass, and the moves that it makes ahead of need.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use super::prefetches::Prefetches;
use super::recipes::Recipes;
use super::size_estimate::SizeEstimate;
use crate::policy::halo::plan::{Backlog, Course, Match};
use crate::policy::halo::record::{Habit, PassRecorder};
use crate::policy::recompute::Quote;
use crate::policy::{Move, Object, View};
use crate::{Bytes, Kind, ObjectId};

/// The most releases that one switch point asks for. Copies end in order, so only the oldest can be done.
const RELEASES_AT_ONCE: usize = 2;
/// A pass whose sizes are only predicted leaves this multiple of the headroom free.
const PREDICTED_HEADROOMS: u64 = 3;
/// Recipes are kept once the predicted peak leaves less free than the budget divided by this.
const DOUBT: u64 = 16;

#[derive(Default)]
pub(crate) struct RunningPass {
    pub recorder: PassRecorder,
    pub course: Option<Course>,
    /// The matching known pass, while a task is still making its plan.
    pub awaited: Option<Match>,
    pub(super) headroom: Bytes,
    pub(super) size_estimate: SizeEstimate,
    /// The bytes saved while this pass had no plan, and the same objects' bytes in the largest pass so far.
    pub compared: (Bytes, Bytes),
    pub(super) recipes: Recipes,
    pub(super) prefetches: Prefetches,
    /// The objects that the plan counts as gone but still have fast memory, in the order of their copies.
    pub(super) written: VecDeque<ObjectId>,
    /// The optimizer state and frozen weights whose write-backs have yet to start.
    pub(super) backlog: Backlog<ObjectId>,
    /// The bound objects that an earlier plan left in the slow tier, and the current plan expects
    /// in fast memory.
    left_out: Vec<ObjectId>,
    /// The slots of the plan's rereads that have ended.
    reread: FxHashSet<usize>,
    pub largest: Bytes,
    /// What was evicted because the plan did not make enough room, and is still away.
    pub(super) off_plan: Vec<ObjectId>,
    /// If this pass's own plan made too little room: the most bytes evicted beyond the plan that were still
    /// not enough.
    pub shortfall: Option<Bytes>,
    /// Whether passes like this one exceed the budget unless something moves.
    pub is_tight: bool,
    /// The runtime's total of spilled bytes when the pass began.
    spilled: Bytes,
}

impl RunningPass {
    pub fn new(headroom: Bytes, view: &View<'_>) -> Self {
        Self {
            recorder: PassRecorder::new(view),
            headroom,
            spilled: view.spilled,
            ..Self::default()
        }
    }

    /// Whether the pass so far matches the one that its plan was made for, sizes included.
    pub fn is_exact(&self) -> bool {
        self.course.as_ref().is_some_and(|course| course.known.exact)
    }

    /// The estimated size of this pass, relative to the largest pass so far. At least 1.
    pub fn scale(&self) -> f64 {
        let (ours, known) = self.compared;
        (ours.0 as f64 / known.0.max(1) as f64).max(1.0)
    }

    /// Whether a slot is an activation's, and the plan was made for other sizes.
    pub(super) fn is_predicted(&self, slot: usize) -> bool {
        let is_activation = self.recorder.record.slots[slot].kind == Kind::Activation;
        is_activation && self.course.as_ref().is_some_and(|course| !course.known.exact)
    }

    /// Whether the pass spilled while following its own plan, and that plan drops objects.
    pub fn spilled_by_rebuilding(&self, view: &View<'_>) -> bool {
        let rebuilt = self.course.as_ref().is_some_and(|course| !course.plan.drops.is_empty());
        view.spilled > self.spilled && self.is_exact() && rebuilt
    }

    /// Takes up a plan, or none, and catches up with the write-backs that it would have started.
    pub fn follow(&mut self, course: Option<Course>, view: &View<'_>, moves: &mut Vec<Move>) {
        self.course = course;
        self.prefetches.change_plan();
        self.reread.clear();
        let Some(Course { plan, record, .. }) = self.course.clone() else { return };
        self.is_tight |= plan.overflows;
        self.size_estimate.start_over(&self.recorder.record, &record);
        for slot in self.prefetches.evicted.clone() {
            let needed = self.next_use(self.recorder.objects[slot]);
            self.prefetches.by_need.insert((needed, slot));
        }
        self.written.clear();
        self.left_out.clear();
        self.backlog = Backlog::new(&plan.pace, self.recorder.position());
        let objects = self.recorder.objects.iter().enumerate();
        let mut idle: Vec<_> = objects
            .filter_map(|(slot, &id)| Some((slot, view.object(id).filter(|object| object.parked)?)))
            .collect();
        idle.sort_by_key(|(_, object)| (!object.in_slow, object.last_access));
        let written: FxHashSet<usize> = record.writes.iter().map(|write| write.1).collect();
        for (slot, object) in idle {
            let is_planned = plan.write_backs.contains(&self.gap(slot));
            let may_wait = || match plan.record.slots[slot].habit {
                Habit::Read => !written.contains(&slot),
                habit => habit == Habit::Updated,
            };
            if is_planned && !object.in_slow && may_wait() {
                self.backlog.push(object.id, object.size);
            } else if !is_planned && !object.in_fast && object.kind != Kind::Activation {
                self.left_out.push(object.id);
            } else {
                self.send_away_if_planned(slot, object, view, moves);
            }
        }
        self.work_off_backlog(view, moves);
    }

    /// The gap that a slot's object is in or is about to begin, as the slot and its accesses so far.
    pub(super) fn gap(&self, slot: usize) -> (usize, u32) {
        (slot, self.recorder.record.slots[slot].accesses + u32::from(self.reread.contains(&slot)))
    }

    /// Begins the gaps of the objects that the plan's rebuilds have finished reading.
    pub fn end_rereads(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let now = self.recorder.position();
        let next = |pass: &Self| pass.course.as_ref()?.plan.rereads.get(pass.reread.len()).copied();
        while let Some(ended) = next(self).filter(|it| it.last < now) {
            self.reread.insert(ended.slot);
            let object = self.recorder.objects.get(ended.slot).and_then(|&id| view.object(id));
            if let Some(object) = object.filter(|it| it.parked) {
                self.keep(object.id);
                self.send_away_if_planned(ended.slot, object, view, moves);
            }
        }
    }

    /// The number of the access that is expected to need an idle object, or `usize::MAX` if none is.
    pub(super) fn next_use(&self, id: ObjectId) -> usize {
        let known = self.recorder.slot(id).zip(self.course.as_ref());
        let Some((slot, Course { plan, .. })) = known else { return usize::MAX };
        let (gap, was_fetched) = (self.gap(slot), self.recorder.record.slots[slot].was_fetched);
        if let Some(&needed) = plan.dropped_slots.get(&slot).filter(|_| !was_fetched) {
            return needed;
        }
        // A gap that the plan does not list is either the object's last, or too short to have been recorded.
        let is_last = plan.record.slots.get(slot).is_none_or(|known| gap.1 >= known.accesses);
        plan.next_uses.get(&gap).copied().unwrap_or(if is_last { usize::MAX } else { 0 })
    }

    pub fn saved(&mut self, object: Object, view: &View<'_>) {
        self.recorder.accessed(object, false, view);
        self.prefetches.last_fetched = 0;
        if let Some(slot) = self.recorder.slot(object.id) {
            let known = self.course.as_ref().map(|course| &*course.record);
            self.size_estimate.saved(slot, &self.recorder.record, known);
        }
    }

    pub fn fetched(&mut self, object: Object, view: &View<'_>) {
        self.recorder.accessed(object, true, view);
        self.keep(object.id);
        if object.kind == Kind::Activation {
            self.prefetches.last_fetched = self.recorder.slot(object.id).unwrap_or(0);
            self.size_estimate.fetched();
            self.recipes.fetched(object.id);
        }
    }

    /// For a pass of new sizes, the peak to expect during the first planned gap among `gaps`, and the
    /// bytes of the cheaper moves that come before it.
    fn outlook(&self, gaps: RangeInclusive<(usize, u32)>) -> Option<(Bytes, Bytes)> {
        let Course { record, plan, .. } = self.course.as_ref()?;
        let (_, &rung) = plan.rungs.range(gaps).next()?;
        Some((
            self.size_estimate.peak(rung, &self.recorder.record, record),
            self.size_estimate.scaled(rung.below),
        ))
    }

    /// Whether an object that has just been saved may have to be dropped. `known_peak` is the highest
    /// demand that earlier passes point to.
    pub fn wants_recipe(&self, slot: usize, known_peak: Bytes, view: &View<'_>) -> bool {
        let is_doubtful = |peak| !view.holds(peak + view.capacity() / DOUBT);
        match &self.course {
            Some(course) if course.known.exact => course.plan.dropped_slots.contains_key(&slot),
            // It may be saved again before its first gap.
            Some(course) if course.plan.overflows => {
                self.outlook((slot, 0)..=(slot, u32::MAX)).is_some_and(|it| is_doubtful(it.0))
            }
            // A known pass that fitted may have been only partly watched, so trust just its total growth.
            Some(course) => {
                is_doubtful(self.recorder.record.base + self.size_estimate.scaled(course.growth))
            }
            None => {
                self.is_tight || known_peak > view.capacity() || self.recorder.demand > known_peak
            }
        }
    }

    /// Makes an object a candidate for an unplanned drop, unless a copy is cheaper. `link` is in
    /// bytes a second.
    pub fn add_recipe(&mut self, id: ObjectId, quote: &Quote, link: f64, view: &View<'_>) -> bool {
        self.recipes.add(id, quote, link, view)
    }

    /// Starts the write-backs that are due, but holds back as many bytes as `left_out` has yet to bring in.
    /// Otherwise a change of plan would pin host memory for what both plans evict.
    pub fn work_off_backlog(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let pace = self.course.as_ref().map_or(&[][..], |course| &course.plan.pace);
        let away = |id: &ObjectId| view.object(*id).filter(|object| !object.in_fast);
        let mut waiting = self.backlog.bytes();
        self.left_out.retain(|id| waiting > Bytes::ZERO && away(id).is_some());
        let held: Bytes = self.left_out.iter().filter_map(away).map(|object| object.size).sum();
        while waiting > held
            && let Some(id) = self.backlog.pop_due(pace, self.recorder.position())
        {
            if let Some(object) = view.object(id).filter(|object| object.in_fast) {
                waiting = waiting.saturating_sub(object.size);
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
        let (gap, was_fetched) = (self.gap(slot), self.recorder.record.slots[slot].was_fetched);
        let is_predicted = self.is_predicted(slot);
        let is_too_much = |(peak, below): (Bytes, Bytes)| {
            let left = peak.saturating_sub(below);
            left > Bytes::ZERO
                && !view.holds(peak + self.headroom)
                && !view.holds(left + self.headroom * PREDICTED_HEADROOMS)
        };
        if is_predicted && !self.outlook(gap..=gap).is_some_and(is_too_much) {
            return;
        }
        // An object that has a recipe can wait until its room is needed.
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
            moves.push(Move::CopyEarly(object.id));
        }
    }

    /// Releases the fast memory of bound objects whose copies have ended. Left until their room is needed,
    /// they would fill every hole, and most allocations would need a remap.
    pub fn release_written(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        self.written.retain(|&id| view.object(id).is_some_and(|object| object.in_fast));
        let present = self.written.iter().filter_map(|&id| view.object(id));
        let bound = present.filter(|object| object.kind != Kind::Activation);
        moves.extend(bound.take(RELEASES_AT_ONCE).map(|object| Move::Release(object.id)));
    }

    /// Takes an object that is in use or due back off the lists of planned victims.
    pub(super) fn keep(&mut self, id: ObjectId) {
        self.written.retain(|&written| written != id);
        self.backlog.retain(|&waiting| waiting != id);
    }
}
