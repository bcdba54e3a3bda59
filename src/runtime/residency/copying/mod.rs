//! Residency by copies: an object may have a block in each tier, and its address changes with its tier.

mod advice;
mod bound;
mod clearing;
mod compression;
mod full_host;
mod packing;
mod parked;
mod spare;

use super::Residency;
use crate::heap::Block;
use crate::policy::{Event, Move, Need, Task};
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::{Bytes, ObjectId, Result, Stream, Tier};
pub use bound::Switching;

pub struct Copying;

impl Residency for Copying {
    fn copies(&self) -> bool {
        true
    }

    fn place(&self, state: &mut State, size: Bytes, at: &mut At<'_>) -> Result<(Block, Tier)> {
        let wants_fast = state.wants_fast(size, None);
        let reused =
            || state.place_between_passes(size, at).or_else(|| state.fast.reuse(size, at.stream));
        match wants_fast.then(reused).flatten() {
            Some(block) => Ok((block, Tier::Fast)),
            None => state.place_new(size, at, wants_fast),
        }
    }

    fn notify(&self, state: &mut State, event: Event, stream: Stream) -> Result<()> {
        let mut moves = std::mem::take(&mut state.moves);
        state.ask(Need::Use, |policy, view| policy.observe(event, view, &mut moves));
        if moves.is_empty() && !state.slow.has_managed() {
            state.moves = moves;
            return Ok(());
        }
        state.carry_out(event, moves, stream)
    }

    fn bring_back(&self, state: &mut State, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        state.copy_back(id, at)
    }

    fn switch(
        &self,
        state: &mut State,
        uses: &[(ObjectId, bool)],
        at: &mut At<'_>,
    ) -> Result<Option<Task>> {
        state.switch(uses, at)
    }

    fn end_uses(&self, state: &mut State, at: &mut At<'_>) -> Result<()> {
        state.end_uses(at)
    }

    fn enlist(&self, state: &mut State, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        if state.graphs.is_capturing() { Ok(()) } else { state.release(id, at) }
    }

    fn unbind(&self, state: &mut State, id: ObjectId, stream: Stream) -> Result<()> {
        state.unbind(id, stream)
    }

    fn recover(&self, state: &mut State) -> Result<()> {
        state.forget_switches()
    }
}

impl State {
    /// Finds a block for a new object, when no free block could simply be reused.
    #[cold]
    fn place_new(
        &mut self,
        size: Bytes,
        at: &mut At<'_>,
        wants_fast: bool,
    ) -> Result<(Block, Tier)> {
        let stream = at.stream;
        if wants_fast && let Some(block) = self.make_room(size, Need::Use, at)? {
            return Ok((block, Tier::Fast));
        }
        // A rebuild can't use a private pool, since the rebuilt object keeps the block and must move.
        if wants_fast
            && !self.rebuilding.is_running()
            && let Some(block) = self.last_resort(size, stream)?
        {
            return Ok((block, Tier::Fast));
        }
        self.place_slow(size, stream, wants_fast)
    }

    #[inline(never)]
    fn carry_out(&mut self, event: Event, mut moves: Vec<Move>, stream: Stream) -> Result<()> {
        if self.graphs.is_capturing() || self.unreported.is_some() {
            moves.clear();
        } else {
            self.advise(event, &moves, stream)?;
        }
        // With bound objects, only a switch point knows how much room a prefetch has to leave.
        let mut may_prefetch = self.objects.bound.ids.is_empty();
        let is_switching = matches!(event, Event::SwitchPoint)
            || (matches!(event, Event::TaskDone) && !may_prefetch);
        for wanted in moves.drain(..) {
            match wanted {
                Move::Drop(id) if self.objects.movable.ids.contains(&id) => {
                    self.drop_or_write_back(id, stream)?
                }
                Move::WriteBack(id) if self.objects.movable.ids.contains(&id) => {
                    _ = self.write_back(id)?
                }
                Move::WriteBack(id) | Move::CopyEarly(id) | Move::Release(id)
                    if self.objects.switchable.ids.contains(&id) =>
                {
                    self.switching.pending.push(wanted);
                }
                Move::Prefetch(_) if is_switching => self.switching.pending.push(wanted),
                Move::Prefetch(id) if may_prefetch => {
                    may_prefetch = self.prefetch(id, Bytes::ZERO, &mut At::on(stream))?;
                }
                _ => {}
            }
        }
        self.moves = moves;
        Ok(())
    }
}
