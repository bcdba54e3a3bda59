//! The saved objects that have recipes, for choosing what to drop at the moment of need.
//!
//! A drop needs no lead time, unlike a copy. So a pass with no exact plan can wait until room is needed, and
//! then drop the object with the lowest rebuild cost per byte.

use std::collections::BTreeSet;

use crate::ids::ObjectMap;
use crate::policy::View;
use crate::policy::halo::plan::{EXPOSED_COPY, LONGEST_CHAIN};
use crate::policy::recompute::Quote;
use crate::{Bytes, ObjectId};

/// The budget divided by this limits both what a rebuild brings back and its scratch memory.
const CHAINS_PER_BUDGET: u64 = 8;
/// An object is about to be needed if its height is within the budget divided by this of `top`.
const NEARNESS: u64 = 16;

struct Saved {
    /// The object's place on the stack of saves: the bytes with recipes that were saved before it.
    height: Bytes,
    /// The objects that its recipe reads, and the objects whose recipes read it.
    neighbours: Vec<ObjectId>,
}

#[derive(Default)]
pub(super) struct Recipes {
    saved: ObjectMap<Saved>,
    /// The objects that could be dropped, cheapest first and then oldest first.
    candidates: BTreeSet<(u32, ObjectId)>,
    total: Bytes,
    /// The `height` of the object that was saved or fetched last.
    top: Bytes,
}

impl Recipes {
    /// Accepts a recipe, unless it needs too much memory or a copy would be cheaper. A copy counts only while
    /// the slow tier has a whole budget free: with less, it may be full when the object has to leave. `link`
    /// is in bytes a second.
    pub fn add(&mut self, id: ObjectId, quote: &Quote, link: f64, view: &View<'_>) -> bool {
        let Some(size) = view.object(id).map(|object| object.size) else { return false };
        let cost = quote.cost.device * link / size.0 as f64;
        let may_copy = view.host_used + view.capacity() <= view.host_limit;
        if (may_copy && cost >= EXPOSED_COPY)
            || quote.peak.saturating_sub(size) > view.capacity() / CHAINS_PER_BUDGET
        {
            return false;
        }
        self.candidates.insert(((cost as f32).to_bits(), id));
        (self.top, self.total) = (self.total, self.total + size);
        self.saved.insert(id, Saved { height: self.top, neighbours: quote.inputs.clone() });
        for &input in &quote.inputs {
            self.saved.entry(input).and_modify(|input| input.neighbours.push(id));
        }
        true
    }

    pub fn fetched(&mut self, id: ObjectId) {
        self.top = self.saved.get(&id).map_or(self.top, |saved| saved.height);
    }

    pub fn cheapest(&mut self, view: &View<'_>) -> Option<ObjectId> {
        let (mut spent, mut chosen) = (Vec::new(), None);
        for &(cost, id) in &self.candidates {
            let is_near = self.saved[&id].height.abs_diff(self.top) < view.capacity() / NEARNESS;
            let may_drop = view.object(id).is_some_and(|object| object.may_drop && object.in_fast);
            if may_drop && (is_near || !view.may_evict(id)) {
                continue;
            }
            spent.push((cost, id));
            if may_drop && self.is_short_chain(id, view) {
                chosen = Some(id);
                break;
            }
        }
        spent.iter().for_each(|candidate| _ = self.candidates.remove(candidate));
        chosen
    }

    /// Whether the dropped objects that recipes link to `id` are few and small enough to rebuild at once.
    fn is_short_chain(&self, id: ObjectId, view: &View<'_>) -> bool {
        let (mut chain, mut bytes, mut next) = (vec![id], Bytes::ZERO, 0);
        while let Some(member) = chain.get(next).filter(|_| chain.len() <= LONGEST_CHAIN) {
            let neighbours = self.saved.get(member).map_or(&[][..], |saved| &saved.neighbours);
            for object in neighbours.iter().filter_map(|&id| view.object(id)) {
                if !object.in_fast && !object.in_slow && !chain.contains(&object.id) {
                    chain.push(object.id);
                    bytes += object.size;
                }
            }
            next += 1;
        }
        chain.len() <= LONGEST_CHAIN && bytes <= view.capacity() / CHAINS_PER_BUDGET
    }
}
