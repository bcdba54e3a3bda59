//! A plan: the moves that keep one pass within the budget.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::profile::MemoryProfile;
use crate::Bytes;
use crate::policy::halo::record::{Habit, PassRecord};
use crate::timing::Cost;

#[derive(Default)]
pub(crate) struct Plan {
    /// The gaps to write back in, by slot and accesses so far.
    pub write_backs: FxHashSet<(usize, u32)>,
    /// The gaps in which an object is copied out but stays, so that it can leave later with no transfer.
    pub early_copies: FxHashSet<(usize, u32)>,
    /// For each gap that ends in a fetch, the number of that access.
    pub next_uses: FxHashMap<(usize, u32), usize>,
    /// For each interval, how many bytes of the backlog's write-backs should have started.
    pub pace: Vec<Bytes>,
    /// The prefetches, in the order in which they start.
    pub prefetches: Vec<Prefetch>,
    /// The drops in the order in which they are rebuilt,
    /// and for each dropped slot the access that needs it.
    pub drops: Vec<Dropped>,
    pub dropped_slots: FxHashMap<usize, usize>,
    /// The rebuilds' reads of lasting objects after those objects' last accesses, sorted by `Reread::last`.
    pub rereads: Vec<Reread>,
    /// Whether the pass would not fit as it is.
    pub overflows: bool,
    /// Whether these moves bring every interval within the limit.
    pub fits: bool,
    /// The record as it is with the drops applied, and the highest demand in it that fits the limit.
    pub record: PassRecord,
    pub ceiling: i64,
    /// The bytes of activations whose copies are expected to be hidden.
    pub hidden: Bytes,
    /// Each activation gap's place in the order of leaving, for a pass with other sizes.
    pub rungs: BTreeMap<(usize, u32), Rung>,
}

impl Plan {
    /// An estimate of the plan's peak use of the slow tier. An object that is written has a copy there
    /// only during its gaps, and any other bound object keeps its copy.
    pub fn host_bytes(&self) -> Bytes {
        let record = &self.record;
        let written: FxHashSet<usize> = record.writes.iter().map(|write| write.1).collect();
        let (mut away, mut kept) =
            (MemoryProfile::new(vec![0; record.demand.len()]), FxHashSet::default());
        for gap in record
            .gaps
            .iter()
            .filter(|gap| self.write_backs.contains(&(gap.slot, gap.after_accesses)))
        {
            let slot = record.slots[gap.slot];
            if slot.habit == Habit::Saved || written.contains(&gap.slot) {
                gap.intervals(away.len()).for_each(|range| away.add(range, -(slot.size.0 as i64)));
            } else {
                kept.insert(gap.slot);
            }
        }
        let kept = kept.into_iter().map(|slot| record.slots[slot].size).sum();
        Bytes(away.min(0..away.len()).min(0).unsigned_abs()) + kept
    }

    /// The drops that are needed after access `now`, and before `until`.
    fn rebuilt_between(&self, now: usize, until: usize) -> impl Iterator<Item = &Dropped> + Clone {
        let later = &self.drops[self.drops.partition_point(|dropped| dropped.needed <= now)..];
        later.iter().take_while(move |dropped| dropped.needed < until)
    }

    /// The memory for the rebuilds between two accesses. They run in turn, so they share their scratch.
    pub fn room_to_rebuild(&self, now: usize, until: usize) -> Bytes {
        let drops = self.rebuilt_between(now, until);
        let scratch = drops.clone().map(|dropped| dropped.scratch).max();
        drops.map(|dropped| dropped.size).chain(scratch).sum()
    }

    /// The slots of the activations that are fetched, and not rebuilt, between two accesses. That includes
    /// those that the plan keeps, since any may have been evicted.
    pub fn fetched_between(&self, now: usize, until: usize) -> FxHashSet<usize> {
        let fetches = &self.record.fetches;
        let later = fetches[fetches.partition_point(|fetch| fetch.0 <= now)..].iter();
        let mut slots: FxHashSet<_> =
            later.take_while(|fetch| fetch.0 < until).map(|fetch| fetch.1).collect();
        self.rebuilt_between(now, until).for_each(|dropped| _ = slots.remove(&dropped.slot));
        slots
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Prefetch {
    /// The access that needs the object, and the access after which the prefetch starts.
    pub needed: usize,
    pub at: usize,
    pub slot: usize,
}

/// A rebuild's read of a lasting object after that object's last access. In the key of the following gap, the
/// read counts as one more access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Reread {
    /// The last access that triggers a rebuild that reads the object.
    pub last: usize,
    pub slot: usize,
}

/// An object to drop when it is parked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropped {
    /// The access that triggers its rebuild.
    pub needed: usize,
    pub slot: usize,
    pub size: Bytes,
    /// The memory that the rebuild takes for a moment, beyond the object itself.
    pub scratch: Bytes,
    pub cost: Cost,
}

/// Where an activation's gap stands in the order in which activations should leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rung {
    /// The highest demand in the gap.
    pub peak: Bytes,
    /// How much of that is away because bound objects leave.
    pub covered: Bytes,
    /// How much more is away because of the activations that should leave before it.
    pub below: Bytes,
}
