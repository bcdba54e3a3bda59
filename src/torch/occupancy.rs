//! What lies where in one device's memory, as PyTorch's statistics, snapshots and history show it.
//!
//! All three are derived from the runtime's [`Change`]s, so they always agree. They describe the device: an
//! object that is moved away counts as freed until it comes back. A remap is shown as a segment of its own,
//! and its pages are left out of their original segment meanwhile.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::table::{Count, Event, EventKind, Piece, PoolId, Statistics};
use crate::heap::{Change, FreeList, MappingCause, Observer, Placement};
use crate::ids::ObjectMap;
use crate::units::Span;
use crate::{Addr, Bytes, GraphPool, ObjectId};

pub(crate) struct Occupancy {
    device: u32,
    record: Box<dyn Fn(&Event) + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    places: ObjectMap<Placement>,
    /// The heap's mapped ranges, by the private pool that has them. `None` is for those in no pool.
    mapped: FxHashMap<Option<GraphPool>, FreeList>,
    /// The segments from outside the heap, each with its number.
    outside: BTreeMap<Addr, (Span, Option<GraphPool>, u32)>,
    last_number: u32,
    statistics: Statistics,
    reserved_by_pool: FxHashMap<GraphPool, Count>,
}

/// A range of addresses, and the pieces that cover it.
pub(crate) struct SegmentLayout {
    pub pool: PoolId,
    pub number: u32,
    pub pieces: Vec<Piece>,
}

impl Count {
    fn change(&mut self, amount: u64, is_added: bool) {
        if is_added {
            (self.current, self.added) = (self.current + amount, self.added + amount);
            self.peak = self.peak.max(self.current);
        } else {
            (self.current, self.removed) = (self.current - amount, self.removed + amount);
        }
    }
}

fn piece(id: ObjectId, place: &Placement) -> Piece {
    let Placement { span, requested, stream, .. } = *place;
    Piece { object: id.0, requested: requested.0, stream: stream.raw(), ..free_piece(span) }
}

fn free_piece(span: Span) -> Piece {
    Piece { address: span.start.0, size: span.len.0, ..Piece::default() }
}

impl Occupancy {
    /// Creates an empty record for a device. `record` is called with each event.
    pub fn new(device: usize, record: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self { device: device as u32, record: Box::new(record), state: Mutex::default() }
    }

    pub fn statistics(&self) -> Statistics {
        self.state.lock().statistics
    }

    pub fn reserved_by_pool(&self) -> Vec<(PoolId, Count)> {
        let pools = &self.state.lock().reserved_by_pool;
        pools.iter().map(|(&pool, &count)| (PoolId::of(Some(pool)), count)).collect()
    }

    pub fn count_refusal(&self) {
        self.state.lock().statistics.refusals += 1;
    }

    /// Resets the peaks if `peaks` is set, and otherwise the totals.
    pub fn reset(&self, peaks: bool) {
        let State { statistics: all, reserved_by_pool, .. } = &mut *self.state.lock();
        let Statistics { blocks, allocated, requested, reserved, segments, .. } = all;
        let counts = [blocks, allocated, requested, reserved, segments];
        for count in counts.into_iter().chain(reserved_by_pool.values_mut()) {
            *count = match peaks {
                true => Count { peak: count.current, ..*count },
                false => Count { added: 0, removed: 0, ..*count },
            };
        }
        reserved_by_pool.retain(|_, count| *count != Count::default());
        if !peaks {
            (all.maps, all.unmaps, all.refusals) = (0, 0, 0);
        }
    }

    pub fn piece_of(&self, id: ObjectId) -> Option<Piece> {
        self.state.lock().places.get(&id).map(|place| piece(id, place))
    }

    /// The object that contains `addr`, found by a linear search.
    pub fn piece_around(&self, addr: Addr) -> Option<Piece> {
        let places = &self.state.lock().places;
        let found = places.iter().find(|(_, it)| (it.span.start..it.span.end()).contains(&addr));
        found.map(|(&id, place)| piece(id, place))
    }

    /// The segments of one pool, or all, in the order of their addresses.
    pub fn layout(&self, only: Option<GraphPool>) -> Vec<SegmentLayout> {
        let state = self.state.lock();
        let is_wanted = |pool| only.is_none() || pool == only;
        let of_heap = state
            .mapped
            .iter()
            .flat_map(|(&pool, runs)| runs.holes().map(move |run| (run, pool, 0)));
        let mut segments: Vec<_> =
            of_heap.chain(state.outside.values().copied()).filter(|it| is_wanted(it.1)).collect();
        segments.sort_by_key(|segment| segment.0.start);
        let places = state.places.iter().filter(|(_, place)| is_wanted(place.pool));
        let objects: BTreeMap<Addr, Piece> =
            places.map(|(&id, place)| (place.span.start, piece(id, place))).collect();
        let cover = |(span, pool, number): (Span, _, _)| {
            let (mut pieces, mut next) = (Vec::new(), span.start);
            for (&start, &object) in objects.range(span.start..span.end()) {
                pieces.extend([free_piece(Span::new(next, start - next)), object]);
                next = start + Bytes(object.size);
            }
            pieces.push(free_piece(Span::new(next, span.end() - next)));
            pieces.retain(|piece| piece.size > 0);
            SegmentLayout { pool: PoolId::of(pool), number, pieces }
        };
        segments.into_iter().map(cover).collect()
    }
}

impl State {
    /// Counts an object that comes to the device, or leaves it.
    fn count(
        &mut self,
        id: ObjectId,
        place: Option<Placement>,
        comes: bool,
    ) -> (Piece, Option<GraphPool>) {
        let Some(place) = place else { return (Piece { object: id.0, ..Piece::default() }, None) };
        self.statistics.blocks.change(1, comes);
        self.statistics.allocated.change(place.span.len.0, comes);
        self.statistics.requested.change(place.requested.0, comes);
        (piece(id, &place), place.pool)
    }

    fn remap(
        &mut self,
        span: Span,
        pool: Option<GraphPool>,
        cause: MappingCause,
        is_gained: bool,
    ) -> EventKind {
        let statistics = &mut self.statistics;
        if cause != MappingCause::Handover {
            statistics.reserved.change(span.len.0, is_gained);
            *(if is_gained { &mut statistics.maps } else { &mut statistics.unmaps }) += 1;
        }
        if let Some(pool) = pool {
            self.reserved_by_pool.entry(pool).or_default().change(span.len.0, is_gained);
        }
        if cause == MappingCause::Outside {
            statistics.segments.change(1, is_gained);
            if !is_gained {
                self.outside.remove(&span.start);
                return EventKind::SegmentRemoved;
            }
            self.last_number += 1;
            self.outside.insert(span.start, (span, pool, self.last_number));
            return EventKind::SegmentAdded;
        }
        let runs = self.mapped.entry(pool).or_default();
        if is_gained {
            runs.give(span);
            return EventKind::Mapped;
        }
        runs.take(span);
        if runs.total() == Bytes::ZERO {
            self.mapped.remove(&pool);
        }
        EventKind::Unmapped
    }
}

impl Observer for Occupancy {
    fn changed(&self, change: Change) {
        let state = &mut *self.state.lock();
        let (kind, (piece, pool)) = match change {
            Change::Allocated(id, place) => {
                state.places.extend(place.map(|place| (id, place)));
                (EventKind::Allocated, state.count(id, place, true))
            }
            Change::Arrived(id, place) => match state.places.insert(id, place) {
                None => (EventKind::Arrived, state.count(id, Some(place), true)),
                Some(_) => return,
            },
            Change::Left(id) => match state.places.remove(&id) {
                None => return,
                place => (EventKind::Left, state.count(id, place, false)),
            },
            Change::Freed(id) => {
                let place = state.places.remove(&id);
                (EventKind::Freed, state.count(id, place, false))
            }
            Change::Gained(span, pool, cause) => {
                (state.remap(span, pool, cause, true), (free_piece(span), pool))
            }
            Change::Lost(span, pool, cause) => {
                (state.remap(span, pool, cause, false), (free_piece(span), pool))
            }
        };
        let Statistics { allocated, reserved, .. } = state.statistics;
        let (device, pool, allocated, reserved) =
            (self.device, PoolId::of(pool), allocated.current, reserved.current);
        (self.record)(&Event { kind, device, pool, piece, allocated, reserved });
    }
}

#[cfg(test)]
mod tests;
