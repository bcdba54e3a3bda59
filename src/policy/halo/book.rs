//! What trials have shown about rebuilding each saved object.

use rustc_hash::FxHashMap;

use super::drops::Rebuild;
use super::trace::{Name, Trace};
use crate::policy::recompute::{Proof, Way};
use crate::timing::Cost;
use crate::{Bytes, SiteId};

/// Recipes that do the same work, such as one line's in each layer.
type Work = (Option<SiteId>, u64, Bytes);

struct Entry {
    work: Work,
    block: Option<u64>,
    inputs: Vec<Name>,
    /// The most that the recipe allocates, in sizes of its result.
    peak: f64,
}

#[derive(Default)]
pub(super) struct Book {
    /// `None` for an object that can't be rebuilt.
    entries: FxHashMap<(Name, Way), Option<Entry>>,
    /// The best time for each work, since a trial may have waited for a copy.
    costs: FxHashMap<Work, Cost>,
    /// It changes when a plan might.
    pub edition: u64,
    is_amended: bool,
    /// Whether this pass, and the one before, met an object that was due for a trial.
    met_new: [bool; 2],
}

impl Book {
    /// Whether the object is due for a trial. It counts as having failed one until it is forgotten.
    pub fn enter(&mut self, name: Name, way: Way) -> bool {
        let is_new = !self.entries.contains_key(&(name, way));
        self.entries.entry((name, way)).or_default();
        self.met_new[0] |= is_new;
        is_new
    }

    /// Whether trials are likely, whose recipes may start from any saved object.
    pub fn is_open(&self) -> bool {
        self.met_new.contains(&true)
    }

    pub fn forget(&mut self, name: Name, way: Way) {
        self.met_new[0] = true;
        self.is_amended |= self.entries.remove(&(name, way)).flatten().is_some();
    }

    pub fn forget_failures(&mut self, way: Way) {
        self.entries.retain(|key, entry| key.1 != way || entry.is_some());
    }

    pub fn signature(&self, name: Name, way: Way) -> Option<u64> {
        Some(self.entries.get(&(name, way))?.as_ref()?.work.1)
    }

    pub fn record(
        &mut self,
        trace: &Trace,
        (slot, way): (usize, Way),
        inputs: &[usize],
        proof: Option<&Proof>,
    ) {
        let slot = trace.slots[slot];
        let entry = proof.map(|proof| {
            let work = (slot.site, proof.signature, slot.size);
            let best = self.costs.entry(work).or_insert(proof.cost);
            *best = best.min(proof.cost);
            let inputs = inputs.iter().map(|&input| trace.slots[input].name).collect();
            Entry {
                work,
                block: proof.block,
                inputs,
                peak: proof.peak.0 as f64 / slot.size.0 as f64,
            }
        });
        self.is_amended |= entry.is_some();
        self.is_amended |= self.entries.insert((slot.name, way), entry).flatten().is_some();
    }

    pub fn end_pass(&mut self) {
        self.met_new = [false, self.met_new[0]];
        self.edition += u64::from(std::mem::take(&mut self.is_amended));
    }

    /// Whether the object was due for a trial of operators, and has not passed one.
    pub fn lacks_operators(&self, name: Name) -> bool {
        matches!(self.entries.get(&(name, Way::Operators)), Some(None))
    }

    /// For each slot of a pass, how operators rebuild it and how its block does. Costs are scaled
    /// to that pass's sizes.
    pub fn rebuilds(&self, trace: &Trace) -> [Vec<Option<Rebuild>>; 2] {
        let slots: FxHashMap<Name, usize> =
            trace.slots.iter().enumerate().map(|(index, slot)| (slot.name, index)).collect();
        let rebuild = |way, index: usize| {
            let slot = &trace.slots[index];
            let entry = self.entries.get(&(slot.name, way))?.as_ref()?;
            let size = slot.size.0 as f64;
            let inputs = entry.inputs.iter().filter_map(|name| slots.get(name).copied());
            let cost = self.costs[&entry.work];
            Some(Rebuild {
                block: entry.block,
                cost: Cost { device: cost.device * size / entry.work.2.0 as f64, ..cost },
                peak: Bytes((entry.peak * size) as u64).max(slot.size),
                // Names shift when a pass skips a layer, and must not close a cycle then.
                inputs: inputs.filter(|&input| input < index).collect(),
            })
        };
        [Way::Operators, Way::Block]
            .map(|way| (0..trace.slots.len()).map(|index| rebuild(way, index)).collect())
    }
}
