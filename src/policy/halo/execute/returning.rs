//! Which objects come back in the running pass, and when.

use super::pass::RunningPass;
use super::prefetches::UNPLANNED_LEAD;
use crate::Bytes;
use crate::policy::halo::plan::Course;
use crate::policy::{Move, View};

impl RunningPass {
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
        match self.course.as_ref().filter(|course| !course.known.exact).cloned() {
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

    /// In a pass of other sizes, the plan's prefetches would start too early or too late. So activations are
    /// prefetched in the order of need, each once there is room for it until its use.
    fn prefetch_what_can_stay(&mut self, course: &Course, view: &View<'_>, moves: &mut Vec<Move>) {
        let Self { prefetches, recorder, written, size_estimate, recipes, .. } = self;
        let now = recorder.position();
        let Some(away) =
            prefetches.away(now, &recorder.objects, view).filter(|_| size_estimate.is_backward)
        else {
            return;
        };
        let leaving = written.iter().filter_map(|&id| view.object(id)).filter(|it| it.in_fast);
        let mut room = view.usable() + leaving.map(|object| object.size).sum();
        let (mut taken, mut seen, mut peak) = (view.used() + self.headroom, now, Bytes::ZERO);
        let (demand, level) = (&course.plan.record.demand, course.demand_at(now));
        for (object, needed) in away {
            // Skip the last interval before the object's use, since a rebuild may need it back
            // by then anyway.
            let until = (needed - 1).min(demand.len()).max(seen);
            peak = demand[seen..until].iter().fold(peak, |peak, &it| peak.max(it));
            (seen, taken) = (until, taken + object.size);
            let rise = size_estimate.scaled(peak.saturating_sub(level));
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
