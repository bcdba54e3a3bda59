//! Moving one object to another level. Its level changes only once the kernel has its pages there.
//!
//! Pages are placed with `mbind`, as a preference, and moved with `move_pages`. A move that fails is
//! undone. A regular census finds pages that the kernel has put elsewhere, and moves them back or the
//! whole object on to the next level.

use crate::backend::Event;
use crate::backend::numa::{MoveOutcome, NodeChain};
use crate::heap::{Tiers, Transit};
use crate::policy::Move;
use crate::runtime::State;
use crate::trace::Action;
use crate::units::Span;
use crate::{Bytes, ObjectId, Tier};

/// The bytes moved in one call. A thread that touches a page waits for that page's whole batch.
const BATCH: Bytes = Bytes::mib(8);
const SHORTEST_COOLDOWN: u64 = 16;
const LONGEST_COOLDOWN: u64 = 1024;

/// A move that has begun.
pub(super) struct RunningMove {
    id: ObjectId,
    transit: Transit,
    began: Option<Event>,
    outcome: MoveOutcome,
    moved: Bytes,
}

impl RunningMove {
    /// Has the kernel move the pages in batches, which needs no lock. After each batch, `goes_on` is given
    /// the bytes moved, and can stop the move.
    pub fn copy(&mut self, chain: &dyn NodeChain, mut goes_on: impl FnMut(Bytes) -> bool) {
        let Transit { span, to, .. } = self.transit;
        for start in span.pages(BATCH) {
            let batch = Span::new(start, span.end() - start).prefix(BATCH);
            let (outcome, moved) = chain.relocate(batch, to);
            (self.outcome, self.moved) = (outcome, self.moved + moved);
            if !goes_on(moved) && batch.end() < span.end() {
                self.outcome = MoveOutcome::Stuck;
            }
            if self.outcome != MoveOutcome::Arrived {
                return;
            }
        }
    }
}

impl State {
    /// Queues the moves that the policy asks for.
    pub(super) fn queue_moves(&mut self, moves: Vec<Move>) {
        for wanted in moves {
            let (id, to) = match wanted {
                Move::WriteBack(id) | Move::Drop(id) => (id, 1),
                // Objects have no second copy here, so these moves don't apply.
                Move::Release(_) | Move::CopyEarly(_) => continue,
                Move::Prefetch(id) => (id, 0),
                Move::Relocate(id, level) => (id, level),
            };
            let Some(from) = self.extent(id).map(|extent| extent.level) else { continue };
            let is_needless =
                from == to || (from > 0 && to > 0 && !matches!(wanted, Move::Relocate(..)));
            let is_pinned = self.objects.get(id).is_ok_and(|object| object.pin.is_some());
            if !is_needless && (!is_pinned || (from > 0 && to > 0)) {
                self.move_soon(id, to);
            }
        }
    }

    /// Queues a move. A move to the object's own level brings back its pages that are elsewhere.
    pub(super) fn move_soon(&mut self, id: ObjectId, level: usize) {
        let levels = self.parts().0;
        let (queue, round) = (levels.queue.clone(), levels.round);
        if level >= levels.extents.depth() {
            return;
        }
        if levels.chain.nodes().is_none() {
            self.move_now(id, level);
        } else if let Some((queue, extent)) = queue.zip(self.extent(id))
            && !extent.is_moving
            // After a failed move, even a pinned object waits for its cooldown.
            && !(extent.is_mixed && round < extent.cools_until)
        {
            extent.is_moving = queue.send((id, level)).is_ok();
        }
    }

    /// Moves an object while the job waits. False if it stays.
    pub(super) fn move_now(&mut self, id: ObjectId, level: usize) -> bool {
        let is_free = self.extent(id).is_some_and(|extent| !extent.is_moving);
        let chain = self.parts().0.chain.clone();
        let may_move = is_free && chain.nodes().is_none_or(|nodes| nodes.why_unmoving().is_none());
        let Some(mut running) = may_move.then(|| self.begin_move(id, level)).flatten() else {
            return false;
        };
        running.copy(&*chain, |_| true);
        self.counts.on_demand += running.moved;
        self.engine.note_stall(running.began.clone());
        self.end_move(running)
    }

    /// Sets room aside on `level` or, on the way down, on the first level from there that has any.
    pub(super) fn begin_move(&mut self, id: ObjectId, level: usize) -> Option<RunningMove> {
        let extent = self.extent(id)?;
        let (span, from) = (extent.span, extent.level);
        let begin = |state: &mut Self| {
            let (levels, mut tiers) = state.parts();
            let last = if level > from { levels.extents.depth() - 1 } else { level };
            (level..=last).find_map(|to| levels.extents.begin_move(span.start, to, &mut tiers))
        };
        let transit = match begin(self) {
            None if level == 0 && self.trim_small_heap(span.len) => begin(self),
            transit => transit,
        };
        self.extent(id)?.is_moving = transit.is_some();
        let (began, outcome) = (self.engine.now(), MoveOutcome::Stuck);
        Some(RunningMove { id, transit: transit?, began, outcome, moved: Bytes::ZERO })
    }

    /// Records a move's outcome, and says whether the object arrived.
    pub(super) fn end_move(&mut self, running: RunningMove) -> bool {
        let RunningMove { id, transit, began, outcome, moved } = running;
        let (Transit { from, to, .. }, has_arrived) = (transit, outcome == MoveOutcome::Arrived);
        if moved > Bytes::ZERO {
            self.engine.note_move(moved, to <= from, began);
        }
        let Self { levels: Some(levels), objects, fast, slow, sites, observers, .. } = self else {
            return false;
        };
        let block = objects.get(id).ok().and_then(|object| Some(object.live()?.0));
        levels.extents.end_move(transit, has_arrived, block, &mut Tiers { fast, slow });
        if outcome == MoveOutcome::Full {
            levels.extents.note_full(to);
        }
        if moved > Bytes::ZERO && block.is_some() && transit.changes_tier() {
            observers.note(
                Action::Copy(if to == 0 { Tier::Fast } else { Tier::Slow }),
                Some(id),
                None,
            );
        }
        let Ok(object) = objects.get_mut(id) else { return false };
        sites.moved(object.site, moved);
        if has_arrived && transit.changes_tier() {
            std::mem::swap(&mut object.fast, &mut object.slow);
            if let Some(binding) = &mut object.binding {
                binding.live = if to == 0 { Tier::Fast } else { Tier::Slow };
            }
            objects.reindex(id);
        }

        let next = match outcome {
            MoveOutcome::Arrived => None,
            // If the level is full, an object that can't stay where it is goes to the next.
            MoveOutcome::Full if to >= from && to + 1 < levels.extents.depth() => Some(to + 1),
            // Move back the pages that did move, since their new level does not count them.
            _ => (to != from && moved > Bytes::ZERO).then_some(from),
        };
        let round = levels.round;
        self.extent(id).into_iter().for_each(|extent| extent.is_moving = false);
        next.into_iter().for_each(|level| self.move_soon(id, level));
        if let Some(extent) = self.extent(id).filter(|extent| !extent.is_moving) {
            let is_restless = round < extent.cools_until + extent.last_cooldown * 4;
            let cooldown = if is_restless { extent.last_cooldown * 2 } else { 0 };
            extent.last_cooldown = cooldown.clamp(SHORTEST_COOLDOWN, LONGEST_COOLDOWN);
            extent.cools_until = round + extent.last_cooldown;
        }
        has_arrived
    }
}
