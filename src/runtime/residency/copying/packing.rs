//! Packing the bound objects side by side when a pass begins, by copies within the fast tier.
//!
//! Objects that leave and return land wherever there is room. Left alone they would fragment the free memory
//! differently in each pass, so that no remap of the pass before could be reused. Packing them in the same
//! order gives each pass the same starting layout, so it can reuse the remaps.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::heap::{Block, Change, FreeList, Release};
use crate::order::Fence;
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::units::Span;
use crate::{Addr, Bytes, ObjectId, Result, Tier};

#[derive(Default)]
pub struct Packing {
    /// The number of the first pass that `pack_if_due` has yet to check.
    next_pass: u64,
    /// The objects that were evicted since the last check, each with its position in the order of eviction.
    departures: FxHashMap<ObjectId, usize>,
    last_look: Totals,
    is_needed: bool,
    /// The bytes that packing may still copy. It grows with the link's traffic, which holds packing to a few
    /// percent of the link's time.
    credit: Bytes,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    clock: u64,
    remaps: u64,
    moved: Bytes,
}

impl Packing {
    pub fn note_departure(&mut self, id: ObjectId) {
        let earlier = self.departures.len();
        self.departures.entry(id).or_insert(earlier);
    }
}

/// The objects that have yet to reach their places.
#[derive(Default)]
struct Unplaced {
    places: FxHashMap<ObjectId, Span>,
    /// Their present ranges, by their starts.
    ranges: BTreeMap<Addr, (Span, ObjectId)>,
}

impl Unplaced {
    fn enter(&mut self, id: ObjectId, spans: &[Span]) {
        self.ranges.extend(spans.iter().map(|&span| (span.start, (span, id))));
    }

    fn forget(&mut self, spans: &[Span]) {
        spans.iter().for_each(|span| _ = self.ranges.remove(&span.start));
    }

    fn any_in(&self, place: Span) -> Option<ObjectId> {
        let (_, &(span, id)) = self.ranges.range(..place.end()).next_back()?;
        (span.end() > place.start).then_some(id)
    }
}

impl State {
    /// Places an object that is made between two passes, such as a batch, among the small blocks. It is not
    /// bound yet when the next pass packs the heap, so elsewhere it would change the layout in each pass.
    #[inline]
    pub(super) fn place_between_passes(&mut self, size: Bytes, at: &At<'_>) -> Option<Block> {
        (!self.pass.is_open).then(|| self.fast.allocate_among_small(size, at.stream))?
    }

    /// Packs the heap if this is a pass's first switch point, and moving bound objects has caused remaps.
    pub(super) fn pack_if_due(&mut self, at: &mut At<'_>) -> Result<()> {
        let packing = &mut self.switching.packing;
        if packing.next_pass > self.pass.number {
            return Ok(());
        }
        let moved = self.engine.bytes_moved();
        let now = Totals { clock: self.clock, remaps: self.fast.remaps(), moved };
        let before = std::mem::replace(&mut packing.last_look, now);
        let departures = std::mem::take(&mut packing.departures);
        packing.next_pass = self.pass.number + 1;
        packing.is_needed =
            !departures.is_empty() && (packing.is_needed || now.remaps > before.remaps);
        packing.credit = (packing.credit + moved - before.moved).min(self.fast.capacity() * 2);
        self.fast.keeps_small_pages = packing.is_needed;
        if !packing.is_needed || self.graphs.is_capturing() || !at.can_switch() {
            return Ok(());
        }
        // The operands are about to be waited for, and can't be packed until they have arrived.
        while let Some(&id) =
            self.switching.arriving.iter().find(|id| self.switching.busy.contains(id))
        {
            self.arrive(id, at)?;
        }
        self.fast.claim_all_but(self.fast.capacity(), at.stream, &mut self.order)?;
        let order = self.packing_order(&departures, before.clock, at)?;
        let moves = self.packed_places(&order, at)?;
        let bytes: Bytes = moves.iter().map(|it| it.1.len).sum();
        if moves.is_empty() || bytes > self.switching.packing.credit {
            return Ok(());
        }
        self.follow_the_job(at.stream)?;
        self.move_to_places(&moves, at)?;
        self.lead_the_job(at.stream)
    }

    /// The objects that can move now, from the lowest place to the highest. Those that were not evicted come
    /// first, in address order. Then come those that were, in reverse order of eviction, so that each will
    /// free memory next to the free range above. Objects born since `last_look` may soon die, and go on top.
    fn packing_order(
        &mut self,
        departures: &FxHashMap<ObjectId, usize>,
        last_look: u64,
        at: &mut At<'_>,
    ) -> Result<Vec<ObjectId>> {
        let mut order = Vec::new();
        for &id in &self.objects.bound.ids {
            let object = self.objects.get(id)?;
            let Some((block, Tier::Fast)) = object.live() else { continue };
            if block.is_packable()
                && at.can_rebind(id)
                && self.order.is_done(object.copy.as_slice())?
            {
                let youth = (object.born > last_look).then_some(id);
                // Clearing shuffles addresses, so while it is on, objects are ordered by age instead.
                let place = (!self.rounds.remaps_go_on).then(|| block.spans()[0].start);
                order.push((youth, departures.get(&id).map(Reverse), place, id));
            }
        }
        order.sort();
        Ok(order.into_iter().map(|it| it.3).collect())
    }

    /// Gives each object in turn the lowest place that holds it. Returns those that are not there already.
    fn packed_places(&mut self, order: &[ObjectId], at: &At<'_>) -> Result<Vec<(ObjectId, Span)>> {
        let mut room = FreeList::default();
        self.fast.holes(at.stream).for_each(|hole| room.give(hole));
        for &id in order {
            self.block_of(id)?.spans().iter().for_each(|&span| room.give(span));
        }
        let mut moves = Vec::new();
        for &id in order {
            let block = self.block_of(id)?;
            let Some(hole) = room.holes().find(|hole| hole.len >= block.len()) else { break };
            let place = hole.prefix(block.len());
            room.take(place);
            moves.extend((block.addr() != Some(place.start)).then_some((id, place)));
        }
        Ok(moves)
    }

    /// Moves aside whatever is in each object's way, and then the object. It stops if that finds no room.
    fn move_to_places(&mut self, moves: &[(ObjectId, Span)], at: &mut At<'_>) -> Result<()> {
        let mut unplaced = Unplaced::default();
        for &(id, place) in moves {
            unplaced.places.insert(id, place);
            unplaced.enter(id, self.block_of(id)?.spans());
        }
        for &(id, place) in moves {
            while unplaced.places.contains_key(&id) {
                let next = unplaced.any_in(place).unwrap_or(id);
                let own = unplaced.places[&next];
                let block = match self.fast.allocate_at(own, at.stream) {
                    Some(block) => unplaced.places.remove(&next).map(|_| block),
                    None if next == id && unplaced.any_in(place).is_none() => None,
                    None => {
                        self.fast.allocate_beside(own.len, place, at.stream, &mut self.order)?
                    }
                };
                let Some(block) = block else { return Ok(()) };
                unplaced.forget(self.block_of(next)?.spans());
                if unplaced.places.contains_key(&next) {
                    unplaced.enter(next, block.spans());
                }
                let credit = &mut self.switching.packing.credit;
                *credit = credit.saturating_sub(block.len());
                self.move_within(next, block, at)?;
            }
        }
        Ok(())
    }

    /// Copies an idle object to another fast block on the job's stream, and points its owner there. Its
    /// copies across the link must have ended, and the stream must follow its uses.
    pub(super) fn move_within(&mut self, id: ObjectId, to: Block, at: &mut At<'_>) -> Result<()> {
        let (from, target) = (self.block_of(id)?.ranges()[0], to.ranges()[0]);
        let copied = self.order.foreign.usable(at.stream).and_then(|stream| {
            self.backend.copy_within(from, target.start, stream)?;
            self.engine.inbound.verify(from, target, stream)
        });
        let mut unused = Some(to);
        if copied.is_ok() {
            self.fast.changes.tell(|| Change::Left(id));
            let object = self.objects.get_mut(id)?;
            std::mem::swap(&mut object.fast, &mut unused);
            if object.parked.is_some() {
                let moved = Fence::from_slice(&[self.order.mark(at.stream)]);
                (object.parked, object.copy) = (Some(moved), None);
            } else if let Some((_, Tier::Fast)) = object.live() {
                at.rebind(id, target.start);
            }
            self.note_arrival(id)?;
        }
        let free = |block| self.fast.free(block, Release::To(at.stream), &mut self.order);
        unused.map_or(Ok(()), free).and(copied)
    }

    fn block_of(&self, id: ObjectId) -> Result<&Block> {
        Ok(self.objects.get(id)?.fast.as_ref().expect("an object that is packed has a fast block"))
    }
}
