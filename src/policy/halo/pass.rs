//! The pass that is running: following its plan, or doing without one.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::backlog::Backlog;
use super::library::Match;
use super::planner::{Plan, Prefetch};
use super::trace::{Habit, Recorder, Trace};
use crate::policy::{Move, Need, Object, View};
use crate::{Bytes, Kind, ObjectId};

/// Copies end in order, so only the oldest are worth asking about.
const RELEASES_AT_ONCE: usize = 2;
/// How many accesses before its use an object is asked back that the plan did not send away.
const UNPLANNED_LEAD: usize = 64;

#[derive(Default)]
pub(super) struct Pass {
    pub recorder: Recorder,
    pub following: Option<(Match, Arc<Plan>)>,
    next_prefetch: usize,
    /// What the plan counts as gone but still has fast memory, in the order in which its copies end.
    written: VecDeque<ObjectId>,
    /// State that is to follow them.
    backlog: Backlog<ObjectId>,
    /// Prefetches that are due and have not found room yet.
    due: BTreeSet<Prefetch>,
    /// Those of objects that were evicted beyond the plan, and are not due yet.
    unplanned: BTreeSet<Prefetch>,
    /// The slots of the activations that were evicted.
    evicted: BTreeSet<usize>,
    pub largest: Bytes,
    /// The slot of the activation that was fetched last.
    pub last_fetched: usize,
    /// What was evicted because the plan did not make enough room, and is still away.
    off_plan: Vec<ObjectId>,
    /// If its own plan did not make enough room, the most that proved too little to make up for it.
    pub shortfall: Option<Bytes>,
    /// Whether it is expected not to fit as it is.
    pub is_tight: bool,
    /// The bytes that had been spilled when it began.
    spilled: Bytes,
}

impl Pass {
    pub fn new(view: &View<'_>) -> Self {
        Self { recorder: Recorder::new(view), spilled: view.spilled, ..Self::default() }
    }

    /// Whether its own plan rebuilt objects, and something found no room at all.
    pub fn spilled_by_rebuilding(&self, view: &View<'_>) -> bool {
        let rebuilt = |(known, plan): &(Match, Arc<Plan>)| known.exact && !plan.drops.is_empty();
        let spilled = view.spilled > self.spilled;
        spilled && self.following.as_ref().is_some_and(rebuilt)
    }

    /// Takes up a plan, or none, and catches up with the write-backs that it would have started.
    pub fn follow(
        &mut self,
        following: Option<(Match, Arc<Plan>)>,
        view: &View<'_>,
        moves: &mut Vec<Move>,
    ) {
        (self.following, self.next_prefetch) = (following, 0);
        self.due.clear();
        self.unplanned.clear();
        let Some((_, plan)) = self.following.clone() else { return };
        self.written.clear();
        self.backlog = Backlog::new(&plan.pace, self.recorder.position());
        let objects = self.recorder.objects.iter().enumerate();
        let mut idle: Vec<_> = objects
            .filter_map(|(slot, &id)| Some((slot, view.object(id).filter(|object| object.parked)?)))
            .collect();
        idle.sort_by_key(|(_, object)| (!object.in_slow, object.last_access));
        for (slot, object) in idle {
            let is_planned =
                plan.write_backs.contains(&(slot, self.recorder.trace.slots[slot].accesses));
            if is_planned && plan.course.slots[slot].habit == Habit::Updated && !object.in_slow {
                self.backlog.push(object.id, object.size);
            } else {
                self.write_back_if_planned(slot, object, moves);
            }
        }
        self.work_off_backlog(view, moves);
    }

    pub fn work_off_backlog(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        let pace = self.following.as_ref().map_or(&[][..], |(_, plan)| &plan.pace);
        while let Some(id) = self.backlog.pop_due(pace, self.recorder.position()) {
            if view.object(id).is_some_and(|object| object.in_fast) {
                moves.push(Move::WriteBack(id));
                self.written.push_back(id);
            }
        }
    }

    pub fn write_back_if_planned(&mut self, slot: usize, object: Object, moves: &mut Vec<Move>) {
        let gap = (slot, self.recorder.trace.slots[slot].accesses);
        let Some((_, plan)) = self.following.as_ref().filter(|_| object.in_fast) else { return };
        if plan.dropped_slots.contains(&slot) && !self.recorder.trace.slots[slot].was_fetched {
            // It is written back instead if no recipe was offered for it.
            moves.push(Move::Drop(object.id));
            self.written.push_back(object.id);
        } else if plan.write_backs.contains(&gap) {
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
    pub fn keep(&mut self, id: ObjectId) {
        self.written.retain(|&written| written != id);
        self.backlog.retain(|&waiting| waiting != id);
    }

    pub fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        self.recorder.trace.overflowed |= view.need() == Need::Use;
        self.written.retain(|&id| view.object(id).is_some_and(|object| object.in_fast));
        let written = self.written.iter().position(|&id| view.may_evict(id));
        let planned = written.and_then(|index| self.written.remove(index));
        let id = match planned.or_else(|| self.backlog.pop_needed(|&id| view.may_evict(id))) {
            Some(id) => id,
            None => {
                let id = self.needed_last(view).or_else(|| coldest(view))?;
                if self.following.as_ref().is_some_and(|(known, plan)| known.exact && plan.fits) {
                    self.note_shortfall(id, view);
                }
                id
            }
        };
        let slots = &self.recorder.trace.slots;
        self.evicted
            .extend(self.recorder.slot(id).filter(|&slot| slots[slot].kind == Kind::Activation));
        Some(id)
    }

    /// The victim where a plan has made too little room. The coldest would often be needed next.
    fn needed_last(&mut self, view: &View<'_>) -> Option<ObjectId> {
        let (_, plan) = self.following.as_ref().filter(|_| view.need() != Need::Prefetch)?;
        let next_use = |object: Object| {
            let slot = self.recorder.slot(object.id);
            let gap = slot.map(|slot| (slot, self.recorder.trace.slots[slot].accesses));
            // A gap that the plan lacks is either a last one, or too short to count.
            let is_last = |(slot, accesses): (usize, u32)| {
                plan.course.slots.get(slot).is_none_or(|known| accesses >= known.accesses)
            };
            let unknown = if gap.is_none_or(is_last) { usize::MAX } else { 0 };
            (
                gap.and_then(|gap| plan.next_uses.get(&gap).copied()).unwrap_or(unknown),
                object.id,
                slot,
            )
        };
        let (needed, id, slot) = view.movable().map(next_use).max()?;
        let at = needed.saturating_sub(UNPLANNED_LEAD);
        self.unplanned.extend(slot.map(|slot| Prefetch { needed, at, slot }));
        Some(id)
    }

    fn note_shortfall(&mut self, victim: ObjectId, view: &View<'_>) {
        let away = |id: &ObjectId| view.object(*id).filter(|object| !object.in_fast);
        self.off_plan.retain(|id| away(id).is_some());
        let too_little = self.off_plan.iter().filter_map(away).map(|object| object.size).sum();
        self.shortfall = self.shortfall.max(Some(too_little));
        self.off_plan.push(victim);
    }

    /// What the plan's pass, `known`, takes until its next switch point, less what parked objects
    /// will give up by themselves.
    pub fn room(&self, known: &Trace, plan: &Plan, view: &View<'_>) -> Bytes {
        let now = self.recorder.position();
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
    pub fn prefetch(&mut self, headroom: Bytes, view: &View<'_>, moves: &mut Vec<Move>) {
        let now = self.recorder.position();
        let plan = self.following.as_ref().map(|(_, plan)| plan.clone());
        let planned = plan.as_ref().map_or(&[][..], |plan| &plan.prefetches);
        while let Some(&prefetch) =
            planned.get(self.next_prefetch).filter(|prefetch| prefetch.at <= now)
        {
            self.next_prefetch += 1;
            if let Some(&id) =
                self.recorder.objects.get(prefetch.slot).filter(|_| prefetch.needed > now)
            {
                self.keep(id);
                self.due.insert(prefetch);
            }
        }
        while self.unplanned.first().is_some_and(|prefetch| prefetch.at <= now) {
            self.due.extend(self.unplanned.pop_first());
        }
        let object = |prefetch: &Prefetch| self.recorder.objects[prefetch.slot];
        self.due.retain(|prefetch| {
            prefetch.needed > now && view.object(object(prefetch)).is_some_and(is_away)
        });
        moves.extend(self.due.iter().map(|prefetch| Move::Prefetch(object(prefetch))));
        if self.due.is_empty() && self.next_prefetch == planned.len() {
            self.prefetch_in_reverse(headroom, view, moves);
        }
    }

    /// Backward uses activations in about the reverse order of their saving. Without a plan the
    /// room that it needs is unknown, so leave enough for the largest object twice.
    fn prefetch_in_reverse(&mut self, headroom: Bytes, view: &View<'_>, moves: &mut Vec<Move>) {
        let mut room = view.capacity().saturating_sub(view.used() + headroom + self.largest * 2);
        while let Some(&slot) = self.evicted.range(..self.last_fetched).next_back() {
            let object = view.object(self.recorder.objects[slot]);
            if let Some(object) =
                object.filter(|&object| is_away(object) && view.reuse(object.site) > 0.5)
            {
                if object.size > room {
                    return;
                }
                room -= object.size;
                moves.push(Move::Prefetch(object.id));
            }
            self.evicted.remove(&slot);
        }
    }
}

fn is_away(object: Object) -> bool {
    object.parked && !object.in_fast && object.in_slow
}

/// The victim when no plan names one. A prefetch is not worth an unplanned eviction.
pub(super) fn coldest(view: &View<'_>) -> Option<ObjectId> {
    let hotness = |object: &Object| {
        let uses =
            if object.kind == Kind::Activation { view.reuse(object.site) } else { object.heat };
        uses / (view.now() - object.last_access + 1) as f64
    };
    // A prefetched activation has been idle long, but is about to be used.
    let score = |object: Object| {
        (object.kind == Kind::Activation && object.in_slow, hotness(&object), object.id)
    };
    let candidates = (view.need() != Need::Prefetch).then(|| view.movable().map(score))?;
    candidates.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(_, _, id)| id)
}
