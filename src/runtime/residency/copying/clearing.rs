//! Clearing a range of the fast tier for a request that no hole fits, by moving idle objects out of it.
//!
//! A remap takes the host milliseconds, but can be reused at no cost whenever the same pages are free again.
//! Clearing is far quicker, but has to be done each time. So it begins only once a job keeps
//! making new remaps.

use std::cmp::Reverse;

use crate::heap::{Block, FreeList};
use crate::policy::Need;
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::units::Span;
use crate::{Bytes, ObjectId, Result};

/// Queueing a copy takes about as long as copying this much.
const COPY_OVERHEAD: Bytes = Bytes::mib(16);
/// How many of the cheapest ranges are tried.
const TRIES: usize = 16;
/// The most objects that leave early for one request.
const MOST_EVICTIONS: usize = 16;

/// A hole, or one of an object's ranges.
#[derive(Clone, Copy)]
struct Stretch {
    span: Span,
    /// The length of the object's whole block, and its id.
    object: Option<(Bytes, ObjectId)>,
}

impl Stretch {
    fn cost(&self) -> Bytes {
        self.object.map_or(Bytes::ZERO, |(len, _)| len + COPY_OVERHEAD)
    }
}

/// A range, and where the objects in it go.
struct Clearance {
    range: Span,
    moves: Vec<(ObjectId, Span)>,
}

impl State {
    /// A fast block, if clearing is on, there is room, and no new remap is needed. If no range can be
    /// cleared, as when every object is larger than the holes, the policy's next planned victims are evicted
    /// early to open larger holes.
    pub(super) fn allocate_by_clearing(
        &mut self,
        size: Bytes,
        at: &mut At<'_>,
    ) -> Result<Option<Block>> {
        if !self.rounds.remaps_go_on || self.graphs.is_capturing() {
            return Ok(None);
        }
        for _ in 0..MOST_EVICTIONS {
            let block = self.fast.allocate_without_remap(size, at.stream, &mut self.order)?;
            if block.is_some() || !self.fast.has_room_for(size) {
                return Ok(block);
            }
            let block = self.clear_a_range(size, at)?;
            let may_evict = block.is_none() && self.policy.plans_victims();
            if !(may_evict && self.evict_one(Need::Prefetch, at)?) {
                return Ok(block);
            }
        }
        Ok(None)
    }

    fn clear_a_range(&mut self, size: Bytes, at: &mut At<'_>) -> Result<Option<Block>> {
        let Some(Clearance { range, moves }) = cheapest(self.stretches(at)?, size) else {
            return Ok(None);
        };
        self.follow_the_job(at.stream)?;
        for (id, place) in moves {
            let Some(block) = self.fast.allocate_at(place, at.stream) else { break };
            self.move_within(id, block, at)?;
        }
        self.lead_the_job(at.stream)?;
        Ok(self.fast.allocate_at(range, at.stream))
    }

    /// The holes, and the objects that can move now and are no larger than the largest hole.
    fn stretches(&mut self, at: &mut At<'_>) -> Result<Vec<Stretch>> {
        let holes = self.fast.holes(at.stream).map(|span| Stretch { span, object: None });
        let mut stretches: Vec<_> = holes.collect();
        let largest = stretches.iter().map(|it| it.span.len).max().unwrap_or_default();
        let can_switch = !self.objects.switchable.ids.is_empty() && at.can_switch();
        let bound = self.objects.switchable.ids.iter().filter(|_| can_switch);
        for &id in self.objects.movable.ids.iter().chain(bound) {
            let object = self.objects.get(id)?;
            if let Some(block) = &object.fast
                && block.is_packable()
                && block.len() <= largest
                && (object.binding.is_none() || at.can_rebind(id))
                && self.order.is_done(object.copy.as_slice())?
            {
                let object = Some((block.len(), id));
                stretches.extend(block.spans().iter().map(|&span| Stretch { span, object }));
            }
        }
        Ok(stretches)
    }
}

/// The range of `len` that takes the least copying, among those whose objects fit in the holes outside it.
fn cheapest(mut stretches: Vec<Stretch>, len: Bytes) -> Option<Clearance> {
    stretches.sort_unstable_by_key(|it| it.span.start);
    let mut choices = Vec::new();
    for run in stretches.chunk_by(|one, next| one.span.end() == next.span.start) {
        let (mut end, mut cost) = (0, Bytes::ZERO);
        for (first, stretch) in run.iter().enumerate() {
            let range = Span::new(stretch.span.start, len);
            while let Some(next) = run.get(end).filter(|it| it.span.start < range.end()) {
                (end, cost) = (end + 1, cost + next.cost());
            }
            if run[end - 1].span.end() < range.end() {
                break;
            }
            choices.push((cost, range, &run[first..end]));
            cost -= stretch.cost();
        }
    }
    choices.sort_unstable_by_key(|&(cost, range, _)| (cost, range.start));
    choices.into_iter().take(TRIES).find_map(|(_, range, inside)| {
        let mut objects: Vec<_> = inside.iter().filter_map(|it| it.object).collect();
        objects.sort_unstable_by_key(|&object| Reverse(object));
        objects.dedup();
        let mut room = FreeList::default();
        stretches.iter().filter(|it| it.object.is_none()).for_each(|hole| room.give(hole.span));
        room.remove(range);
        let moves = objects.into_iter().map(|(len, id)| Some((id, room.take_best(len)?)));
        Some(Clearance { range, moves: moves.collect::<Option<_>>()? })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Addr;

    /// In `map` a dot is free, `#` can't move, and a letter is a part of that object. Returns the map with
    /// the cleared range as `=`.
    fn cleared(map: &str, len: u64) -> Option<String> {
        let (mut cells, mut stretches, mut start) = (map.as_bytes().to_vec(), Vec::new(), 0);
        for run in map.as_bytes().chunk_by(u8::eq) {
            let whole = Bytes(map.bytes().filter(|&it| it == run[0]).count() as u64);
            let object = (run[0] != b'.').then_some((whole, ObjectId(run[0].into())));
            let span = Span::new(Addr(start), Bytes(run.len() as u64));
            stretches.extend((run[0] != b'#').then_some(Stretch { span, object }));
            start += span.len.0;
        }
        let Clearance { range, moves } = cheapest(stretches, Bytes(len))?;
        let cells_of = |span: Span| span.start.0 as usize..span.end().0 as usize;
        for (id, place) in moves {
            cells.iter_mut().filter(|it| **it == id.0 as u8).for_each(|it| *it = b'.');
            assert!(map[cells_of(place)].bytes().all(|it| it == b'.'));
            cells[cells_of(place)].fill(id.0 as u8);
        }
        assert!(cells[cells_of(range)].iter().all(|&it| it == b'.'));
        cells[cells_of(range)].fill(b'=');
        String::from_utf8(cells).ok()
    }

    #[test]
    fn it_moves_the_least() {
        assert_eq!(cleared("..aa.#..b..#..", 5).unwrap(), "..aab#=====#..");
        assert_eq!(cleared(".a.b.#.cc..#..", 5).unwrap(), ".a.b.#=====#cc");
    }

    #[test]
    fn a_remapped_object_moves_whole_and_once() {
        assert_eq!(cleared("a.a.#a#...", 4).unwrap(), "====#.#aaa");
    }

    #[test]
    fn it_gives_up_where_nothing_can_make_way() {
        assert_eq!(cleared("..#..#..", 3), None);
        assert_eq!(cleared("..aaa..#..", 5), None);
    }
}
