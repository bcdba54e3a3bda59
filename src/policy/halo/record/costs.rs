//! What it takes to rebuild each saved object.

use rustc_hash::{FxHashMap, FxHashSet};

use super::pass_record::{Habit, Name, PassRecord, Slot};
use crate::Bytes;
use crate::policy::recompute::Quote;
use crate::timing::Cost;

/// How to rebuild the object in one slot.
#[derive(Clone)]
pub(crate) struct Rebuild {
    pub cost: Cost,
    /// The most that it allocates, the result included.
    pub peak: Bytes,
    /// The slots that its recipe reads, which are all earlier ones.
    pub inputs: Vec<usize>,
}

struct Entry {
    signature: u64,
    inputs: Vec<Name>,
    /// The object's size when it was quoted, to which `cost` and `peak` apply.
    size: Bytes,
    cost: Cost,
    peak: Bytes,
}

#[derive(Default)]
pub(crate) struct RebuildCosts {
    /// The latest quote for each object, or `None` if it can't be rebuilt.
    entries: FxHashMap<Name, Option<Entry>>,
    /// The objects that have been quoted twice. A first quote may be incomplete, since lineage may have begun
    /// to record only partway through that pass.
    confirmed: FxHashSet<Name>,
    /// Bumped after each pass in which a recipe changed, since that could change a plan.
    pub edition: u64,
    is_amended: bool,
}

impl RebuildCosts {
    pub fn wants(&self, name: Name) -> bool {
        !self.confirmed.contains(&name)
    }

    pub fn signature(&self, name: Name) -> Option<u64> {
        Some(self.entries.get(&name)?.as_ref()?.signature)
    }

    /// Notes the quote for a slot, whose recipe reads the slots `inputs`. True if the recipe has changed.
    pub fn record(
        &mut self,
        record: &PassRecord,
        slot: usize,
        inputs: impl Iterator<Item = usize>,
        quote: Option<&Quote>,
    ) -> bool {
        let Slot { name, size, .. } = record.slots[slot];
        let entry = quote.map(|&Quote { signature, cost, peak, .. }| {
            let inputs = inputs.map(|input| record.slots[input].name).collect();
            Entry { signature, inputs, size, cost, peak }
        });
        let is_news = self.signature(name) != entry.as_ref().map(|entry| entry.signature);
        if self.entries.insert(name, entry).is_some() {
            self.confirmed.insert(name);
        }
        self.is_amended |= is_news;
        is_news
    }

    pub fn end_pass(&mut self) {
        self.edition += u64::from(std::mem::take(&mut self.is_amended));
    }

    /// For each slot of a pass, how to rebuild it, scaled to that pass's sizes.
    pub fn rebuilds(&self, record: &PassRecord) -> Vec<Option<Rebuild>> {
        let slots: FxHashMap<Name, usize> =
            record.slots.iter().enumerate().map(|(index, slot)| (slot.name, index)).collect();
        let rebuild = |index: usize| {
            let slot = &record.slots[index];
            let entry =
                self.entries.get(&slot.name).filter(|_| slot.habit == Habit::Saved)?.as_ref()?;
            let scale = slot.size.0 as f64 / entry.size.0 as f64;
            let inputs = entry.inputs.iter().filter_map(|name| slots.get(name).copied());
            Some(Rebuild {
                cost: Cost { device: entry.cost.device * scale, ..entry.cost },
                peak: Bytes((entry.peak.0 as f64 * scale) as u64).max(slot.size),
                // Names shift when a pass skips a layer. Keeping only earlier slots rules out a cycle.
                inputs: inputs.filter(|&input| input < index).collect(),
            })
        };
        (0..record.slots.len()).map(rebuild).collect()
    }
}
