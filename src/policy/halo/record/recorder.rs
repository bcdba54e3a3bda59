//! Writes the record of the pass that is running.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::pass_record::{Gap, Habit, Name, PassRecord, Signature, Slot};
use crate::ids::ObjectMap;
use crate::policy::{Object, View};
use crate::{Bytes, Kind, ObjectId, SiteId};

#[derive(Default)]
pub(crate) struct PassRecorder {
    pub record: PassRecord,
    began: u64,
    /// The object in each slot.
    pub objects: Vec<ObjectId>,
    slots: ObjectMap<usize>,
    /// For each slot that is out of use, where and when that began.
    idle_since: Vec<Option<(usize, u64)>>,
    pub demand: Bytes,
    saved_at: FxHashMap<Option<SiteId>, u32>,
    /// How many slots are of objects that were bound when the pass began.
    older: usize,
    /// The slot of the pass's first access, if that is one of the `older` slots.
    opening: Option<usize>,
}

impl PassRecorder {
    pub fn new(view: &View<'_>) -> Self {
        let mut recorder = Self { began: view.now(), demand: view.used(), ..Self::default() };
        for object in view.bound().filter(|object| object.pin.is_none()) {
            let slot = recorder.enrol(object);
            recorder.idle_since[slot] = object.parked.then_some((0, view.now()));
            recorder.demand += if object.in_fast { Bytes::ZERO } else { object.size };
        }
        (recorder.record.base, recorder.older) = (recorder.demand, recorder.objects.len());
        recorder
    }

    pub fn slot(&self, id: ObjectId) -> Option<usize> {
        self.slots.get(&id).copied()
    }

    /// The objects that were bound when the pass began, except those with a gap in `gaps`.
    pub fn older_but(&self, gaps: &FxHashSet<(usize, u32)>) -> FxHashSet<ObjectId> {
        let slots: FxHashSet<usize> = gaps.iter().map(|gap| gap.0).collect();
        (0..self.older)
            .filter(|slot| !slots.contains(slot))
            .map(|slot| self.objects[slot])
            .collect()
    }

    /// The interval that the pass is in.
    pub fn position(&self) -> usize {
        self.record.accesses.len().saturating_sub(1)
    }

    pub fn allocated(&mut self, object: Object) {
        self.demand += object.size;
        if let Some(peak) = self.record.demand.last_mut() {
            *peak = (*peak).max(self.demand);
        }
    }

    #[inline]
    pub fn freed(&mut self, object: Object, now: u64) {
        let is_saved_or_bound = object.site.is_some() || object.kind != Kind::Activation;
        let slot = is_saved_or_bound.then(|| self.slot(object.id)).flatten();
        // An older object in the slow tier was never part of the base.
        if object.in_fast || object.born > self.began || slot.is_some() {
            self.demand = self.demand.saturating_sub(object.size);
        }
        if let Some(slot) = slot {
            self.record.slots[slot].lifetime = Some(now - object.born);
            self.close_gap(slot, self.position(), false, now);
        }
    }

    pub fn accessed(&mut self, object: Object, is_fetch: bool, view: &View<'_>) {
        let slot = self.enrol(object);
        // A bound object may get its site at any time.
        let site = object.site.filter(|_| object.kind == Kind::Activation);
        self.note_access((is_fetch, slot, site), object.size, view);
        self.close_gap(slot, self.position(), is_fetch, view.now());
        if self.position() == 0 && slot < self.older {
            self.opening = Some(slot);
        }
        if object.is_written {
            self.record.writes.push((self.position(), slot));
        }
        if is_fetch && object.kind == Kind::Activation {
            self.record.fetches.push((self.position(), slot));
        }
        self.record.slots[slot].accesses += 1;
        self.record.slots[slot].was_fetched |= is_fetch;
        self.record.slots[slot].was_last_written = object.is_written;
    }

    pub fn switch_point(&mut self, view: &View<'_>) {
        self.note_access("switch point", Bytes::ZERO, view);
        self.record.switch_points.push(self.position());
    }

    pub fn parked(&mut self, object: Object, now: u64) -> usize {
        let slot = self.enrol(object);
        if object.pin.is_none() {
            // An object that was busy for a rebuild is parked again with no access in between.
            self.idle_since[slot].get_or_insert((self.record.accesses.len(), now));
        }
        slot
    }

    pub fn finish(mut self, view: &View<'_>) -> PassRecord {
        let now = view.now();
        self.record.works.push(view.timer.latest);
        let (end, gaps) = (self.record.accesses.len(), self.record.gaps.iter_mut());
        for gap in gaps.filter(|gap| gap.start == 0 && gap.after_accesses == 0) {
            if let Some((start, since)) = self.idle_since[gap.slot].take() {
                gap.wraps_from = Some((start, self.record.slots[gap.slot].accesses));
                gap.idle += now - since;
            }
        }
        for slot in 0..self.objects.len() {
            // The next pass has no time to prefetch its first object, so plan that fetch at this pass's end.
            self.close_gap(slot, end, self.opening == Some(slot), now);
        }
        self.record.gaps.sort_by_key(|gap| (gap.start, gap.slot));
        self.record.length = now - self.began;
        self.note_habits();
        self.record
    }

    fn note_habits(&mut self) {
        let PassRecord { slots, gaps, writes, length, .. } = &mut self.record;
        for (index, slot) in slots.iter_mut().enumerate() {
            if slot.kind != Kind::Activation {
                slot.habit = if index < self.older { Habit::Read } else { Habit::Made };
            }
        }
        let written: FxHashSet<usize> = writes.iter().map(|write| write.1).collect();
        for gap in gaps.iter().filter(|gap| gap.wraps_from.is_some() && gap.slot < self.older) {
            if gap.idle >= *length / 8 * 7 && written.contains(&gap.slot) {
                slots[gap.slot].habit = Habit::Updated;
            }
        }
    }

    fn enrol(&mut self, object: Object) -> usize {
        let slot = *self.slots.entry(object.id).or_insert_with(|| {
            let Object { size, kind, site, .. } = object;
            let name = if kind == Kind::Activation {
                let count = self.saved_at.entry(site).or_default();
                *count += 1;
                Name::Saved(site, *count - 1)
            } else {
                Name::Bound(object.id)
            };
            self.record.slots.push(Slot {
                name,
                size,
                kind,
                habit: Habit::Saved,
                site,
                accesses: 0,
                was_fetched: false,
                was_last_written: false,
                lifetime: None,
            });
            self.objects.push(object.id);
            self.idle_since.push(None);
            self.objects.len() - 1
        });
        let known = &mut self.record.slots[slot];
        (known.kind, known.site) = (object.kind, object.site);
        slot
    }

    fn note_access(&mut self, what: impl Hash, size: Bytes, view: &View<'_>) {
        self.record.works.push(view.timer.latest);
        let before = self.record.accesses.last().copied().unwrap_or_default();
        let shape = FxBuildHasher.hash_one((before.shape, self.objects.len(), what));
        let exact = FxBuildHasher.hash_one((before.exact, shape, size));
        self.record.accesses.push(Signature { exact, shape });
        self.record.demand.push(self.demand);
        self.record.demand_at.push(self.demand);
    }

    fn close_gap(&mut self, slot: usize, end: usize, fetched: bool, now: u64) {
        if let Some((start, since)) = self.idle_since[slot].take()
            && start < end
        {
            let (after_accesses, idle) = (self.record.slots[slot].accesses, now - since);
            self.record.gaps.push(Gap {
                slot,
                after_accesses,
                start,
                end,
                fetched,
                idle,
                wraps_from: None,
            });
        }
    }
}
