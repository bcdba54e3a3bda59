//! The record of one pass: its accesses, the memory that it asked for, and each object's idle gaps.
//!
//! Time is cut into *intervals*: interval `i` runs from access `i` to the next. Objects are told
//! apart by their *slot*, which is the same in each repeat: the bound objects that exist at the
//! start come first, by age, and the others follow in the order of their first access.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::policy::{Object, View};
use crate::timing::{Cost, Timer, Work};
use crate::{Bytes, Kind, ObjectId, SiteId};

/// A time in which an object was out of use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gap {
    pub slot: usize,
    /// The object's accesses so far, which tells its gaps apart.
    pub after_accesses: u32,
    /// It may be absent in the intervals `start..end`.
    pub start: usize,
    pub end: usize,
    /// Whether access `end` fetched it. If not, it died or outlived the pass.
    pub fetched: bool,
    /// The gap's length on the runtime's clock.
    pub idle: u64,
    /// For the first gap of an object that outlives the pass: where its last one starts, and after
    /// how many accesses. From one pass into the next, they are one gap.
    pub wraps_from: Option<(usize, u32)>,
}

/// What tells an object apart in any pass that is roughly alike, whatever its slot there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Name {
    /// Its site, and how many objects the pass had saved there before.
    Saved(Option<SiteId>, u32),
    Bound(ObjectId),
}

/// How a pass treats an object, whatever that is to the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Habit {
    /// It is parked between its uses.
    Saved,
    /// It is bound, and made in the pass, as a gradient is.
    Made,
    /// It is older than the pass, and is written in one short spell, as an optimizer's state is.
    Updated,
    /// Any other that is older than the pass, such as a weight.
    Read,
}

/// What a pass showed of one object.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub name: Name,
    pub size: Bytes,
    pub kind: Kind,
    /// It is known once the pass has ended.
    pub habit: Habit,
    pub site: Option<SiteId>,
    pub accesses: u32,
    pub was_fetched: bool,
    /// Whether its latest access wrote it.
    pub was_last_written: bool,
    /// On the runtime's clock. `None` if it outlived the pass.
    pub lifetime: Option<u64>,
}

/// Hashes of an access and all before it. Equal ones mean the same pass so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Signature {
    pub exact: u64,
    /// Without the sizes.
    pub shape: u64,
}

#[derive(Clone, Default)]
pub(super) struct Trace {
    pub accesses: Vec<Signature>,
    /// For each interval, the most fast memory that the job would have held with no budget.
    pub demand: Vec<Bytes>,
    /// That figure when the pass began.
    pub base: Bytes,
    /// The accesses that are switch points.
    pub switch_points: Vec<usize>,
    pub slots: Vec<Slot>,
    pub gaps: Vec<Gap>,
    /// The accesses that write a bound object, with its slot.
    pub writes: Vec<(usize, usize)>,
    /// Likewise those that need an activation in fast memory.
    pub fetches: Vec<(usize, usize)>,
    /// The job's work before the first access, and then in each interval.
    pub works: Vec<Work>,
    pub length: u64,
    /// Whether the fast tier ran out of room.
    pub overflowed: bool,
    /// The slot of the latest access.
    pub latest: usize,
}

impl Trace {
    pub fn peak(&self) -> Bytes {
        self.demand.iter().copied().max().unwrap_or(self.base)
    }

    pub fn peak_interval(&self) -> usize {
        (0..self.demand.len()).max_by_key(|&interval| self.demand[interval]).unwrap_or(0)
    }

    /// What the job's work in each interval takes, if nearly all of it has been timed.
    pub fn costs(&self, timer: &Timer) -> Option<Vec<Cost>> {
        let times = || self.works.iter().map(|&work| timer.cost(work));
        if self.works.len() < 2 || times().flatten().count() * 20 < self.works.len() * 19 {
            return None;
        }
        let mut costs: Vec<Cost> = times().map(Option::unwrap_or_default).collect();
        // Between passes most jobs read their loss, which leaves the host no lead.
        let before = costs.remove(0).device;
        costs[0] = Cost { device: costs[0].device + before, host: costs[0].host + before };
        Some(costs)
    }
}

#[derive(Default)]
pub(super) struct Recorder {
    pub trace: Trace,
    began: u64,
    /// The object in each slot.
    pub objects: Vec<ObjectId>,
    slots: FxHashMap<ObjectId, usize>,
    /// For each slot that is out of use, where and when that began.
    idle_since: Vec<Option<(usize, u64)>>,
    pub demand: Bytes,
    saved_at: FxHashMap<Option<SiteId>, u32>,
    /// How many slots are of objects that were bound when the pass began.
    older: usize,
}

impl Recorder {
    pub fn new(view: &View<'_>) -> Self {
        let mut recorder = Self { began: view.now(), demand: view.used(), ..Self::default() };
        for object in view.bound().filter(|object| object.pin.is_none()) {
            let slot = recorder.enrol(object);
            recorder.idle_since[slot] = object.parked.then_some((0, view.now()));
            recorder.demand += if object.in_fast { Bytes::ZERO } else { object.size };
        }
        (recorder.trace.base, recorder.older) = (recorder.demand, recorder.objects.len());
        recorder
    }

    pub fn slot(&self, id: ObjectId) -> Option<usize> {
        self.slots.get(&id).copied()
    }

    /// The interval that the pass is in.
    pub fn position(&self) -> usize {
        self.trace.accesses.len().saturating_sub(1)
    }

    pub fn allocated(&mut self, object: Object) {
        self.demand += object.size;
        if let Some(peak) = self.trace.demand.last_mut() {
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
            self.trace.slots[slot].lifetime = Some(now - object.born);
            self.close_gap(slot, self.position(), false, now);
        }
    }

    pub fn accessed(&mut self, object: Object, is_fetch: bool, view: &View<'_>) {
        let slot = self.enrol(object);
        // A bound object may get its site at any time.
        let site = object.site.filter(|_| object.kind == Kind::Activation);
        self.note_access((is_fetch, slot, site), object.size, view);
        self.close_gap(slot, self.position(), is_fetch, view.now());
        if object.is_written {
            self.trace.writes.push((self.position(), slot));
        }
        if is_fetch && object.kind == Kind::Activation {
            self.trace.fetches.push((self.position(), slot));
        }
        self.trace.slots[slot].accesses += 1;
        self.trace.slots[slot].was_fetched |= is_fetch;
        self.trace.slots[slot].was_last_written = object.is_written;
        self.trace.latest = slot;
    }

    pub fn switch_point(&mut self, view: &View<'_>) {
        self.note_access("switch point", Bytes::ZERO, view);
        self.trace.switch_points.push(self.position());
    }

    pub fn parked(&mut self, object: Object, now: u64) -> usize {
        let slot = self.enrol(object);
        if object.pin.is_none() {
            self.idle_since[slot] = Some((self.trace.accesses.len(), now));
        }
        slot
    }

    pub fn finish(mut self, view: &View<'_>) -> Trace {
        let now = view.now();
        self.trace.works.push(view.timer.latest);
        let (end, gaps) = (self.trace.accesses.len(), self.trace.gaps.iter_mut());
        for gap in gaps.filter(|gap| gap.start == 0 && gap.after_accesses == 0) {
            if let Some((start, since)) = self.idle_since[gap.slot].take() {
                gap.wraps_from = Some((start, self.trace.slots[gap.slot].accesses));
                gap.idle += now - since;
            }
        }
        (0..self.objects.len()).for_each(|slot| self.close_gap(slot, end, false, now));
        self.trace.gaps.sort_by_key(|gap| (gap.start, gap.slot));
        self.trace.length = now - self.began;
        self.note_habits();
        self.trace
    }

    fn note_habits(&mut self) {
        let Trace { slots, gaps, writes, length, .. } = &mut self.trace;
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
            self.trace.slots.push(Slot {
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
        let known = &mut self.trace.slots[slot];
        (known.kind, known.site) = (object.kind, object.site);
        slot
    }

    fn note_access(&mut self, what: impl Hash, size: Bytes, view: &View<'_>) {
        self.trace.works.push(view.timer.latest);
        let before = self.trace.accesses.last().copied().unwrap_or_default();
        let shape = FxBuildHasher.hash_one((before.shape, self.objects.len(), what));
        let exact = FxBuildHasher.hash_one((before.exact, shape, size));
        self.trace.accesses.push(Signature { exact, shape });
        self.trace.demand.push(self.demand);
    }

    fn close_gap(&mut self, slot: usize, end: usize, fetched: bool, now: u64) {
        if let Some((start, since)) = self.idle_since[slot].take()
            && start < end
        {
            let (after_accesses, idle) = (self.trace.slots[slot].accesses, now - since);
            self.trace.gaps.push(Gap {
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

#[cfg(test)]
impl Trace {
    /// Saves each size in turn, then fetches them in reverse.
    pub fn stack(sizes: &[u64]) -> Trace {
        let n = sizes.len();
        let held = |i: usize| Bytes(sizes[..=i.min(2 * n - 1 - i)].iter().sum());
        let gap = |slot: usize| {
            let (start, end) = (slot + 1, 2 * n - 1 - slot);
            let idle = (end - start) as u64;
            Gap { slot, after_accesses: 1, start, end, fetched: true, idle, wraps_from: None }
        };
        let slot = |&size| Slot {
            name: Name::Saved(None, 0),
            size: Bytes(size),
            kind: Kind::Activation,
            habit: Habit::Saved,
            site: None,
            accesses: 2,
            was_fetched: true,
            was_last_written: false,
            lifetime: None,
        };
        Trace {
            demand: (0..2 * n).map(held).collect(),
            gaps: (0..n - 1).map(gap).collect(),
            fetches: (n..).zip((0..n).rev()).collect(),
            slots: sizes.iter().map(slot).collect(),
            ..Trace::default()
        }
    }
}
