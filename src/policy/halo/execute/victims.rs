//! Choosing the object to evict or drop when room is needed.

use super::pass::RunningPass;
use super::prefetches::UNPLANNED_LEAD;
use crate::policy::halo::plan::Course;
use crate::policy::{Need, Object, View};
use crate::{Bytes, Kind, ObjectId};

/// A prefetch is urgent once its object is needed within this many accesses.
const URGENT: usize = 4;

impl RunningPass {
    /// The object to drop for room that is needed now. `None` if one of the plan's own victims can be evicted
    /// instead, which is ruled out when `is_host_full`.
    pub fn victim_to_drop(&mut self, is_host_full: bool, view: &View<'_>) -> Option<ObjectId> {
        let is_ready = |&id: &ObjectId| view.may_evict(id);
        if !is_host_full && (self.written.iter().any(is_ready) || self.backlog.has(is_ready)) {
            return None;
        }
        self.recipes.cheapest(view).inspect(|_| self.recorder.record.overflowed = true)
    }

    pub fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        self.recorder.record.overflowed |= view.need() == Need::Use;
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
        if self.recorder.record.slots[slot].kind == Kind::Activation {
            self.prefetches.evicted.insert(slot);
        }
        if self.is_predicted(slot) {
            self.prefetches.by_need.insert((self.next_use(id), slot));
        } else if self.course.is_some() && planned.is_none() {
            self.prefetches.add(slot, self.next_use(id));
        }
        Some(id)
    }

    /// The victim when a plan has made too little room: the object that is needed last. The coldest object is
    /// a poor choice, since it is often needed next.
    fn needed_last(&self, view: &View<'_>) -> Option<ObjectId> {
        self.course.as_ref()?;
        if view.need() == Need::Prefetch {
            return self.spare_for_prefetch(view);
        }
        let rank = |object: Object| (!was_prefetched(object), self.next_use(object.id), object.id);
        view.movable().map(rank).max().map(|(_, _, id)| id)
    }

    /// A victim for an urgent prefetch: a bound object that has a slow copy and is not needed soon. Without
    /// this, every fetch would be on demand once fragmentation has used up the room for prefetches.
    fn spare_for_prefetch(&self, view: &View<'_>) -> Option<ObjectId> {
        let is_away = |slot| view.object(self.recorder.objects[slot]).is_some_and(|it| !it.in_fast);
        let needed = self.prefetches.due.iter().find(|it| is_away(it.slot))?.needed;
        if needed > self.recorder.position() + URGENT {
            return None;
        }
        let clean = view.movable().filter(|it| it.kind != Kind::Activation && it.in_slow);
        let (next_use, id) = clean.map(|object| (self.next_use(object.id), object.id)).max()?;
        (next_use > needed + UNPLANNED_LEAD).then_some(id)
    }

    fn note_shortfall(&mut self, victim: ObjectId, view: &View<'_>) {
        let away = |id: &ObjectId| view.object(*id).filter(|object| !object.in_fast);
        self.off_plan.retain(|id| away(id).is_some());
        let too_little = self.off_plan.iter().filter_map(away).map(|object| object.size).sum();
        self.shortfall = self.shortfall.max(Some(too_little));
        self.off_plan.push(victim);
    }

    /// The extra memory that the known pass needs until its next switch point, less that of the written-back
    /// activations, which any allocation can evict.
    pub fn room(&self, course: &Course, view: &View<'_>) -> Bytes {
        let (Course { record: known, plan, .. }, now) = (course, self.recorder.position());
        let next = known.switch_points.partition_point(|&point| point <= now);
        let until = known.switch_points.get(next).copied().unwrap_or(known.demand.len());
        let peak = known.demand[now..until].iter().copied().max().unwrap_or_default();
        let growth =
            (peak + self.recorder.record.base).saturating_sub(known.base + self.recorder.demand);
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
        let arriving = fetched.map(size).sum::<Bytes>() + plan.room_to_rebuild(now, until);
        (growth + arriving).saturating_sub(leaving.map(size).sum())
    }
}

/// Whether an activation has been prefetched. Such an object is a poor victim: it is about to be used, and
/// its memory is free only after its own copy and all those queued before it have ended.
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
