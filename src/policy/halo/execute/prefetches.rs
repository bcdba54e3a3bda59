//! The prefetches that have yet to start.

use std::collections::BTreeSet;

use crate::policy::halo::plan::Prefetch;
use crate::policy::{Move, Object, View};
use crate::{Bytes, ObjectId};

/// An object that was evicted outside the plan is prefetched this many accesses before its use.
pub(super) const UNPLANNED_LEAD: usize = 64;

#[derive(Default)]
pub(super) struct Prefetches {
    /// The index of the next of the plan's prefetches.
    next: usize,
    /// The prefetches that are due and have not found room yet.
    pub due: BTreeSet<Prefetch>,
    /// The prefetches, not due yet, of objects that were evicted outside the plan.
    unplanned: BTreeSet<Prefetch>,
    /// The slots of the activations that were evicted.
    pub evicted: BTreeSet<usize>,
    /// In a pass of new sizes, the evicted activations, as pairs of the next access and the slot.
    pub by_need: BTreeSet<(usize, usize)>,
    /// The slot of the activation that was fetched last.
    pub last_fetched: usize,
}

impl Prefetches {
    pub fn change_plan(&mut self) {
        self.next = 0;
        self.due.clear();
        self.unplanned.clear();
        self.by_need.clear();
    }

    /// Schedules a prefetch for an object that was evicted outside the plan,
    /// and is `needed` at that access.
    pub fn add(&mut self, slot: usize, needed: usize) {
        self.unplanned.insert(Prefetch { needed, at: needed.saturating_sub(UNPLANNED_LEAD), slot });
    }

    /// Takes the next of `planned` that is due by interval `now`, among those for the first `slots` slots.
    pub fn take_planned(
        &mut self,
        planned: &[Prefetch],
        now: usize,
        slots: usize,
    ) -> Option<Prefetch> {
        while let Some(&prefetch) = planned.get(self.next).filter(|prefetch| prefetch.at <= now) {
            self.next += 1;
            if prefetch.needed > now && prefetch.slot < slots {
                return Some(prefetch);
            }
        }
        None
    }

    /// Whether nothing of `planned` is left to ask for.
    pub fn is_through(&self, planned: &[Prefetch]) -> bool {
        self.due.is_empty() && self.next == planned.len()
    }

    /// Asks for the prefetches that are due. `objects` maps each slot to its object.
    pub fn ask(
        &mut self,
        now: usize,
        objects: &[ObjectId],
        view: &View<'_>,
        moves: &mut Vec<Move>,
    ) {
        while self.unplanned.first().is_some_and(|prefetch| prefetch.at <= now) {
            self.due.extend(self.unplanned.pop_first());
        }
        self.due.retain(|it| it.needed > now && view.object(objects[it.slot]).is_some_and(is_away));
        moves.extend(self.due.iter().map(|prefetch| Move::Prefetch(objects[prefetch.slot])));
    }

    /// The objects of `by_need` that are still away, each with the access that needs it.
    /// `None` if none is.
    pub fn away(
        &mut self,
        now: usize,
        objects: &[ObjectId],
        view: &View<'_>,
    ) -> Option<impl Iterator<Item = (Object, usize)>> {
        let away = move |&(needed, slot): &(usize, usize)| {
            let is_expected = (now + 1..usize::MAX).contains(&needed);
            Some((view.object(objects[slot]).filter(|&it| is_expected && is_away(it))?, needed))
        };
        while away(self.by_need.first()?).is_none() {
            self.by_need.pop_first();
        }
        Some(self.by_need.iter().filter_map(away))
    }

    /// Backward uses activations in about the reverse order of their saving. Asks for as many as fit
    /// in `room`.
    pub fn guess(
        &mut self,
        mut room: Bytes,
        objects: &[ObjectId],
        view: &View<'_>,
        moves: &mut Vec<Move>,
    ) {
        while let Some(&slot) = self.evicted.range(..self.last_fetched).next_back() {
            let is_wanted = |&object: &Object| is_away(object) && view.reuse(object.site) > 0.5;
            if let Some(object) = view.object(objects[slot]).filter(is_wanted) {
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
