//! What it takes to rebuild each saved object.

use rustc_hash::FxHashMap;

use super::drops::Rebuild;
use super::trace::{Habit, Name, Trace};
use crate::Bytes;
use crate::policy::recompute::Quote;
use crate::timing::Cost;

struct Entry {
    signature: u64,
    inputs: Vec<Name>,
    /// The object's size when it was quoted, for which the rest holds.
    size: Bytes,
    cost: Cost,
    peak: Bytes,
}

#[derive(Default)]
pub(super) struct Book {
    /// `None` for an object that can't be rebuilt.
    entries: FxHashMap<Name, Option<Entry>>,
    /// It changes when a plan might.
    pub edition: u64,
    is_amended: bool,
}

impl Book {
    pub fn lacks(&self, name: Name) -> bool {
        !self.entries.contains_key(&name)
    }

    pub fn forget(&mut self, name: Name) {
        self.is_amended |= self.entries.remove(&name).flatten().is_some();
    }

    pub fn signature(&self, name: Name) -> Option<u64> {
        Some(self.entries.get(&name)?.as_ref()?.signature)
    }

    pub fn record(&mut self, trace: &Trace, slot: usize, inputs: &[usize], quote: Option<&Quote>) {
        let slot = trace.slots[slot];
        let entry = quote.map(|&Quote { signature, cost, peak, .. }| {
            let inputs = inputs.iter().map(|&input| trace.slots[input].name).collect();
            Entry { signature, inputs, size: slot.size, cost, peak }
        });
        self.is_amended |= entry.is_some();
        self.entries.insert(slot.name, entry);
    }

    pub fn end_pass(&mut self) {
        self.edition += u64::from(std::mem::take(&mut self.is_amended));
    }

    /// For each slot of a pass, how to rebuild it, scaled to that pass's sizes.
    pub fn rebuilds(&self, trace: &Trace) -> Vec<Option<Rebuild>> {
        let slots: FxHashMap<Name, usize> =
            trace.slots.iter().enumerate().map(|(index, slot)| (slot.name, index)).collect();
        let rebuild = |index: usize| {
            let slot = &trace.slots[index];
            let entry =
                self.entries.get(&slot.name).filter(|_| slot.habit == Habit::Saved)?.as_ref()?;
            let scale = slot.size.0 as f64 / entry.size.0 as f64;
            let inputs = entry.inputs.iter().filter_map(|name| slots.get(name).copied());
            Some(Rebuild {
                cost: Cost { device: entry.cost.device * scale, ..entry.cost },
                peak: Bytes((entry.peak.0 as f64 * scale) as u64).max(slot.size),
                // Names shift when a pass skips a layer, and must not close a cycle then.
                inputs: inputs.filter(|&input| input < index).collect(),
            })
        };
        (0..trace.slots.len()).map(rebuild).collect()
    }
}
