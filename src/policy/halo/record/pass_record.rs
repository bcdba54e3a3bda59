//! The record of one pass: its accesses, the memory that it asked for, and each object's idle gaps.
//!
//! Time is cut into *intervals*: interval `i` runs from access `i` to the next. Objects are told
//! apart by their *slot*, which is the same in each repeat: the bound objects that exist at the
//! start come first, by age, and the others follow in the order of their first access.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::timing::{Cost, Times, WorkKey};
use crate::{Bytes, Kind, ObjectId, SiteId};

/// A time in which an object was out of use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap {
    pub slot: usize,
    /// The object's accesses so far, which tells its gaps apart.
    pub after_accesses: u32,
    /// The object may be absent in the intervals `start..end`.
    pub start: usize,
    pub end: usize,
    /// Whether the gap ends in a fetch: at access `end`, or at the next pass's first access. If not, the
    /// object died or outlived the pass.
    pub fetched: bool,
    /// The gap's length on the runtime's clock.
    pub idle: u64,
    /// For the first gap of an object that outlives the pass: the start of its last gap, and its accesses
    /// before that. The last gap of one pass and the first of the next are treated as one.
    pub wraps_from: Option<(usize, u32)>,
}

impl Gap {
    /// Where the object may be absent, in a pass of `len` intervals.
    pub fn intervals(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let wrapped = self.wraps_from.map(|(start, _)| start..len);
        std::iter::once(self.start..self.end).chain(wrapped)
    }
}

/// Identifies an object across roughly similar passes, in which its slot may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    /// Its site, and how many objects the pass had saved there before.
    Saved(Option<SiteId>, u32),
    Bound(ObjectId),
}

/// How a pass uses an object, as observed, regardless of the object's `Kind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Habit {
    /// A saved tensor, parked between its uses.
    Saved,
    /// A bound object that is made in the pass, as a gradient is.
    Made,
    /// An object older than the pass that is written in one short spell, as an optimizer's state is.
    Updated,
    /// Any other object older than the pass, such as a weight.
    Read,
}

/// What a pass showed of one object.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub name: Name,
    pub size: Bytes,
    pub kind: Kind,
    /// How the pass treats the object, which is known only once it has ended.
    pub habit: Habit,
    pub site: Option<SiteId>,
    pub accesses: u32,
    pub was_fetched: bool,
    /// Whether its latest access wrote it.
    pub was_last_written: bool,
    /// How long it lived, on the runtime's clock. `None` if it outlived the pass.
    pub lifetime: Option<u64>,
}

/// Hashes of an access and all before it. Equal ones mean the same pass so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    pub exact: u64,
    /// The same hash without the sizes.
    pub shape: u64,
}

#[derive(Clone, Default)]
pub(crate) struct PassRecord {
    pub accesses: Vec<Signature>,
    /// For each interval, the most fast memory that the job would have held with no budget.
    pub demand: Vec<Bytes>,
    /// The demand at each access, and when the pass began.
    pub demand_at: Vec<Bytes>,
    pub base: Bytes,
    /// The accesses that are switch points.
    pub switch_points: Vec<usize>,
    pub slots: Vec<Slot>,
    pub gaps: Vec<Gap>,
    /// The accesses that write a bound object, with its slot.
    pub writes: Vec<(usize, usize)>,
    /// The accesses that fetch an activation, with its slot.
    pub fetches: Vec<(usize, usize)>,
    /// The job's work before the first access, and then in each interval.
    pub works: Vec<WorkKey>,
    pub length: u64,
    /// Whether the fast tier ran out of room.
    pub overflowed: bool,
}

impl PassRecord {
    pub fn peak(&self) -> Bytes {
        self.demand.iter().copied().max().unwrap_or(self.base)
    }

    /// How far the demand rises above the base.
    pub fn growth(&self) -> Bytes {
        self.peak().saturating_sub(self.base)
    }

    pub fn peak_interval(&self) -> usize {
        (0..self.demand.len()).max_by_key(|&interval| self.demand[interval]).unwrap_or(0)
    }

    /// What the job's work in each interval takes, if nearly all of it has been timed.
    pub fn costs(&self, times: &Times) -> Option<Vec<Cost>> {
        let times = || self.works.iter().map(|&work| times.cost(work));
        if self.works.len() < 2 || times().flatten().count() * 20 < self.works.len() * 19 {
            return None;
        }
        let mut costs: Vec<Cost> = times().map(Option::unwrap_or_default).collect();
        // Between passes most jobs wait to read their loss, so the host is held up by that device work too.
        let before = costs.remove(0).device;
        costs[0] = Cost { device: costs[0].device + before, host: costs[0].host + before };
        Some(costs)
    }

    /// The host's seconds in each interval for setting up work that was new to the job.
    pub fn setups(&self, times: &Times) -> Vec<f64> {
        let mut seen = FxHashSet::default();
        let setup = |&work: &WorkKey| if seen.insert(work) { times.setup(work) } else { 0.0 };
        self.works.iter().skip(1).map(setup).collect()
    }
}

#[cfg(test)]
impl PassRecord {
    /// Saves each size in turn, then fetches them in reverse.
    pub fn stack(sizes: &[u64]) -> PassRecord {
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
        PassRecord {
            demand: (0..2 * n).map(held).collect(),
            gaps: (0..n - 1).map(gap).collect(),
            fetches: (n..).zip((0..n).rev()).collect(),
            slots: sizes.iter().map(slot).collect(),
            ..PassRecord::default()
        }
    }
}
