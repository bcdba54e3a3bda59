//! Residency on a chain of NUMA nodes, where an object moves without changing its address.
//!
//! An object has one block at all times, which counts as fast or slow by its level, and any object
//! may move at any moment. Those smaller than a page come from the ordinary heaps, and stay where they
//! were placed.

mod moves;
mod sampling;
mod threads;

use std::sync::Arc;

use crossbeam_channel::Sender;

use super::Residency;
use crate::backend::Backend;
use crate::backend::numa::{NodeChain, Nodes};
use crate::heap::{Block, Extent, Extents, Tiers};
use crate::object::Object;
use crate::policy::{self, Event, Need, Task};
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::runtime::sizing::Sizes;
use crate::stats::{NodeStats, NumaStats};
use crate::{Bytes, Config, ObjectId, Result, Stream, Tier};
pub(in crate::runtime) use threads::NumaThreads;

const HUGE_PAGE: Bytes = Bytes::mib(2);

pub(crate) struct NumaTiers {
    chain: Arc<dyn NodeChain>,
    pub extents: Extents,
    /// The smallest object that gets an extent.
    pub least: Bytes,
    /// The clock for an object's cooldown between moves. It counts rounds of sampling, and passes.
    pub round: u64,
    /// The fast memory that is kept from one pass to the next, used or not.
    kept: Bytes,
    /// The queue to the thread that moves objects between levels, while that runs.
    queue: Option<Sender<(ObjectId, usize)>>,
    pub stats: NumaStats,
}

impl NumaTiers {
    /// Sets up the levels, or returns `None` if the backend has no chain of nodes.
    pub(in crate::runtime) fn new(
        config: &Config,
        backend: &dyn Backend,
        sizes: &Sizes,
    ) -> Result<Option<Self>> {
        let Some(chain) = backend.chain() else { return Ok(None) };
        let unit = sizes.page.min(HUGE_PAGE);
        let extents = Extents::new(chain.clone(), sizes.budget + backend.spec().slow_total, unit)?;
        let stats = chain.nodes().map(empty_stats).unwrap_or_default();
        let kept = config.pool.release_threshold.map_or(sizes.budget, |size| size.of(sizes.budget));
        let least = unit.max(config.min_object);
        Ok(Some(Self { chain, extents, least, round: 0, kept, queue: None, stats }))
    }
}

fn empty_stats(nodes: &Nodes) -> NumaStats {
    let mut stats = NumaStats { sampler: nodes.sampler_name(), ..NumaStats::default() };
    for node in nodes.levels().iter().flatten().filter(|_| nodes.why_unmoving().is_none()) {
        let (id, tier) = (node.id, nodes.tier_of(node.id).unwrap_or_default());
        if stats.nodes.iter().all(|listed| listed.id != id) {
            let (resident, high_water) = Default::default();
            stats.nodes.push(NodeStats { id, tier, resident, high_water });
        }
    }
    stats
}

pub struct InPlace;

impl Residency for InPlace {
    fn copies(&self) -> bool {
        false
    }

    fn place(&self, state: &mut State, size: Bytes, at: &mut At<'_>) -> Result<(Block, Tier)> {
        state.place_in_place(size, at.stream)
    }

    fn notify(&self, state: &mut State, event: Event, _: Stream) -> Result<()> {
        state.notify_in_place(event);
        Ok(())
    }

    fn bring_back(&self, state: &mut State, id: ObjectId, _: &mut At<'_>) -> Result<()> {
        state.use_in_place(id)
    }

    fn switch(
        &self,
        state: &mut State,
        uses: &[(ObjectId, bool)],
        at: &mut At<'_>,
    ) -> Result<Option<Task>> {
        state.note_stream(at.stream);
        state.switch_in_place(uses, at.stream).map(|()| None)
    }

    fn free(&self, state: &mut State, object: &mut Object) {
        for block in [&mut object.fast, &mut object.slow] {
            if let Some(block) = block.take_if(|block| block.is_extent()) {
                let (levels, mut tiers) = state.parts();
                levels.extents.free(block, &mut tiers);
            }
        }
    }

    fn trim(&self, state: &mut State, tier: Tier) {
        state.trim_in_place(tier);
    }
}

impl State {
    /// The fast or the slow block for a new object.
    fn place_in_place(&mut self, size: Bytes, stream: Stream) -> Result<(Block, Tier)> {
        // What is allocated before the first save, as by an optimizer, needs a plan too.
        if !self.pass.is_open {
            self.begin_pass(stream)?;
        }
        let wants_fast = self.wants_fast(size, None);
        if wants_fast && let Some(block) = self.take_fast(size, stream)? {
            return Ok((block, Tier::Fast));
        }
        if let Some(block) = self.take_slow(size, stream)? {
            if wants_fast {
                self.spill(size);
            }
            return Ok((block, Tier::Slow));
        }
        self.fast.recheck_capacity()?;
        match self.take_fast(size, stream)? {
            None => Err(self.out_of_memory(size)),
            Some(block) => Ok((block, Tier::Fast)),
        }
    }

    /// Tells the policy, and queues the moves that it asks for.
    fn notify_in_place(&mut self, event: Event) {
        match event {
            Event::Allocated(policy::Object { id, .. }) => {
                self.extent(id).into_iter().for_each(|extent| extent.owner = Some(id));
                self.objects.reindex(id);
            }
            Event::Saved(object) | Event::Fetched(object) => self.obey_pin(object.id),
            Event::PassEnded => {
                let (levels, mut tiers) = self.parts();
                let excess = Bytes(tiers.fast.usage.reserved.current).saturating_sub(levels.kept);
                levels.extents.trim(0, excess, &mut tiers);
                levels.round += 1;
                let owners = self.parts().0.extents.iter().filter_map(|extent| extent.owner);
                owners.collect::<Vec<_>>().into_iter().for_each(|id| self.obey_pin(id));
            }
            _ => {}
        }
        let mut moves = Vec::new();
        self.ask(Need::Use, |policy, view| policy.observe(event, view, &mut moves));
        self.queue_moves(moves);
    }

    /// Before a use of an object in the slow tier, brings it in if the policy wants that.
    fn use_in_place(&mut self, id: ObjectId) -> Result<()> {
        let &Object { size, pin, ref fast, .. } = self.objects.get(id)?;
        if fast.is_some() || pin.is_some() || self.extent(id).is_none_or(|extent| extent.is_moving)
        {
            return Ok(());
        }
        if self.wants_fast(size, Some(id)) {
            while !self.move_now(id, 0) {
                if self.has_room_for(size) || !self.push_one_out(size) {
                    self.spill(size);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Handles a switch point. Addresses never change here, so it only reports the uses.
    fn switch_in_place(&mut self, uses: &[(ObjectId, bool)], stream: Stream) -> Result<()> {
        if !self.pass.is_open {
            self.begin_pass(stream)?;
        }
        for &(id, _) in uses {
            self.objects.binding(id)?;
            self.use_in_place(id)?;
            self.clock += self.objects.get(id)?.size.0;
            self.note_fetch(id, stream)?;
        }
        self.notify(Event::SwitchPoint, stream)
    }

    /// Gives a tier's free extents back.
    fn trim_in_place(&mut self, tier: Tier) {
        let Some(levels) = &mut self.levels else { return };
        let (extents, all) = (&mut levels.extents, Bytes::gib(1 << 20));
        let mut tiers = Tiers { fast: &mut self.fast, slow: &mut self.slow };
        let range = if tier == Tier::Fast { 0..1 } else { 1..extents.depth() };
        range.for_each(|level| _ = extents.trim(level, all, &mut tiers));
    }

    fn take_fast(&mut self, size: Bytes, stream: Stream) -> Result<Option<Block>> {
        loop {
            if let Some(block) = self.take(size, 0, stream)? {
                return Ok(Some(block));
            }
            if !self.push_one_out(size) {
                return Ok(None);
            }
        }
    }

    fn take_slow(&mut self, size: Bytes, stream: Stream) -> Result<Option<Block>> {
        for is_last_try in [false, true] {
            if is_last_try {
                self.trim_in_place(Tier::Slow);
                self.slow.trim(stream, &mut self.order)?;
            }
            for level in 1..self.parts().0.extents.depth() {
                if let Some(block) = self.take(size, level, stream)? {
                    return Ok(Some(block));
                }
            }
        }
        Ok(None)
    }

    /// A block on a level. The fast tier's two heaps take free pages from each other.
    fn take(&mut self, size: Bytes, level: usize, stream: Stream) -> Result<Option<Block>> {
        if size >= self.parts().0.least {
            let extent = |state: &mut Self| {
                let (levels, mut tiers) = state.parts();
                levels.extents.allocate(size, level, &mut tiers)
            };
            return Ok(match extent(self) {
                None if level == 0 && self.trim_small_heap(size) => extent(self),
                block => block,
            });
        }
        if level > 0 {
            return self.slow.allocate(size, stream, &mut self.order);
        }
        loop {
            let block = self.fast.allocate(size, stream, &mut self.order)?;
            let (levels, mut tiers) = self.parts();
            if block.is_some() || !levels.extents.trim(0, size, &mut tiers) {
                return Ok(block);
            }
        }
    }

    /// Takes the free pages from the heap of small objects, if that could make room for `size`.
    fn trim_small_heap(&mut self, size: Bytes) -> bool {
        let (before, stream) = (self.fast.usage.reserved.current, self.streams[0]);
        self.has_room_for(size)
            && self.fast.trim(stream, &mut self.order).is_ok()
            && self.fast.usage.reserved.current < before
    }

    fn has_room_for(&mut self, size: Bytes) -> bool {
        self.ask(Need::Use, |_, view| view.room_on(0) >= view.footprint(size))
    }

    /// Moves the policy's victim out, if that could help to make room for `size`.
    fn push_one_out(&mut self, size: Bytes) -> bool {
        let movable = self.objects.movable.bytes + self.objects.switchable.bytes;
        if self.fast.used() - movable + size > self.fast.capacity() {
            return false;
        }
        let victim = self.ask(Need::Use, |policy, view| {
            view.movable().next()?;
            policy.victim(view).filter(|&id| view.may_evict(id))
        });
        let Some(id) = victim else { return false };
        // It may have been pinned since it was last indexed.
        self.objects.reindex(id);
        self.objects.get(id).is_ok_and(|object| object.pin == Some(Tier::Fast))
            || self.move_now(id, 1)
    }

    fn obey_pin(&mut self, id: ObjectId) {
        let Ok(object) = self.objects.get(id) else { return };
        match (object.pin, object.fast.is_some()) {
            (Some(Tier::Fast), false) => self.move_soon(id, 0),
            (Some(Tier::Slow), true) => self.move_soon(id, 1),
            _ => {}
        }
    }

    fn extent(&mut self, id: ObjectId) -> Option<&mut Extent> {
        let (block, _) = self.objects.get(id).ok()?.live()?;
        self.levels.as_mut()?.extents.at_mut(block.addr()?)
    }

    fn parts(&mut self) -> (&mut NumaTiers, Tiers<'_>) {
        let levels = self.levels.as_mut().expect("the backend has a chain of nodes");
        (levels, Tiers { fast: &mut self.fast, slow: &mut self.slow })
    }
}
