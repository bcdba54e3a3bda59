//! What it takes to rebuild each saved object.

use rustc_hash::FxHashMap;

use super::pass_record::{Habit, Name, PassRecord, Slot};
use crate::Bytes;
use crate::policy::recompute::Quote;
use crate::timing::Cost;

/// An object with no recipe is asked about again after this many passes, in case only a few were unusual.
/// The wait doubles each time, since every new answer costs a new plan.
const FIRST_WAIT: u64 = 4;
const LONGEST_WAIT: u64 = 256;
/// The wait starts over once a recipe has held for this many passes.
const STEADY: u64 = 16;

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

/// The latest quote for an object.
struct LatestQuote {
    /// `None` if it can't be rebuilt.
    entry: Option<Entry>,
    /// The pass of this quote, and how many passes later to ask again if the object has no recipe.
    pass: u64,
    wait: u64,
    /// Whether the object has been quoted more than once. A first quote may be incomplete, since lineage may
    /// have begun to record only partway through that pass.
    is_confirmed: bool,
}

#[derive(Default)]
pub(crate) struct RebuildCosts {
    known: FxHashMap<Name, LatestQuote>,
    pass: u64,
    /// Bumped after each pass in which a recipe changed, since that could change a plan.
    pub edition: u64,
    is_amended: bool,
}

impl RebuildCosts {
    pub fn wants(&self, name: Name) -> bool {
        let is_due = |it: &LatestQuote| it.entry.is_none() && self.pass >= it.pass + it.wait;
        self.known.get(&name).is_none_or(|it| !it.is_confirmed || is_due(it))
    }

    fn entry(&self, name: Name) -> Option<&Entry> {
        self.known.get(&name)?.entry.as_ref()
    }

    pub fn signature(&self, name: Name) -> Option<u64> {
        Some(self.entry(name)?.signature)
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
        self.keep(name, entry);
        self.is_amended |= is_news;
        is_news
    }

    fn keep(&mut self, name: Name, entry: Option<Entry>) {
        let (old, pass) = (self.known.get(&name), self.pass);
        let wait = match old.filter(|old| old.is_confirmed) {
            Some(old) if old.entry.is_none() => LONGEST_WAIT.min(old.wait * 2),
            Some(old) if pass < old.pass + STEADY => old.wait,
            _ => FIRST_WAIT,
        };
        self.known.insert(name, LatestQuote { entry, pass, wait, is_confirmed: old.is_some() });
    }

    pub fn end_pass(&mut self) {
        self.pass += 1;
        self.edition += u64::from(std::mem::take(&mut self.is_amended));
    }

    /// For each slot of a pass, how to rebuild it, scaled to that pass's sizes.
    pub fn rebuilds(&self, record: &PassRecord) -> Vec<Option<Rebuild>> {
        let slots: FxHashMap<Name, usize> =
            record.slots.iter().enumerate().map(|(index, slot)| (slot.name, index)).collect();
        let rebuild = |index: usize| {
            let slot = &record.slots[index];
            let entry = self.entry(slot.name).filter(|_| slot.habit == Habit::Saved)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The passes, of a thousand, in which `RebuildCosts` learns that an object has gained or lost its
    /// recipe.
    fn changes(has_recipe: impl Fn(u64) -> bool) -> Vec<u64> {
        let (mut costs, name) = (RebuildCosts::default(), Name::Saved(None, 0));
        let entry = || {
            let (inputs, size, cost, peak) = Default::default();
            Entry { signature: 1, inputs, size, cost, peak }
        };
        let is_a_change = |&pass: &u64| {
            let before = costs.signature(name);
            // A plan that drops the object finds at once that the recipe is gone.
            if costs.wants(name) || (before.is_some() && !has_recipe(pass)) {
                costs.keep(name, has_recipe(pass).then(entry));
            }
            costs.end_pass();
            costs.signature(name) != before
        };
        (0..1000).filter(is_a_change).collect()
    }

    #[test]
    fn a_recipe_that_comes_late_is_found() {
        assert_eq!(changes(|pass| pass >= 3), [5]);
        assert_eq!(changes(|pass| pass >= 600), [765]);
    }

    #[test]
    fn each_rare_pass_with_no_recipe_costs_the_same_few_passes() {
        assert_eq!(changes(|pass| pass % 300 != 200), [0, 200, 204, 500, 504, 800, 804]);
    }

    #[test]
    fn a_recipe_that_comes_and_goes_seldom_costs_a_new_plan() {
        for period in 2..=STEADY {
            let changes = changes(|pass| pass % period != 1);
            assert!(changes.len() <= 20, "{period}: {changes:?}");
        }
    }
}
