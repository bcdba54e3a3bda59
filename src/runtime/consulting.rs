//! Asking the policy, telling it what happened, and starting the moves that it answers with.

use super::State;
use super::owner::At;
use crate::policy::{self, Event, Move, Need, Policy, Request, View};
use crate::{Bytes, ObjectId, Result, Stream, Tier};

impl State {
    #[inline]
    pub(super) fn ask<T>(
        &mut self,
        need: Need,
        question: impl FnOnce(&mut dyn Policy, &View<'_>) -> T,
    ) -> T {
        self.ask_at(need, need == Need::Room, question)
    }

    #[inline]
    pub(super) fn ask_at<T>(
        &mut self,
        need: Need,
        at_switch_point: bool,
        question: impl FnOnce(&mut dyn Policy, &View<'_>) -> T,
    ) -> T {
        let view = View {
            objects: &self.objects,
            sites: &self.sites,
            clock: self.clock,
            pass: self.pass.number,
            capacity: self.fast.capacity(),
            used: self.fast.used(),
            cautious_room: if need == Need::Room { self.cautious_room() } else { Bytes::ZERO },
            link: self.pass.link,
            is_attended: self.switching.is_attended,
            spilled: self.counts.spilled,
            timer: &self.timer,
            need,
            at_switch_point: at_switch_point || self.in_place.is_some(),
            in_place: self.in_place.as_ref(),
        };
        question(&mut *self.policy, &view)
    }

    /// Tells the policy, and starts the copies that it asks for. Prefetches take `stream`'s memory.
    #[inline(always)]
    pub(super) fn notify(&mut self, event: Event, stream: Stream) -> Result<()> {
        if self.in_place.is_some() {
            self.notify_in_place(event);
            return Ok(());
        }
        let mut moves = std::mem::take(&mut self.moves);
        self.ask(Need::Use, |policy, view| policy.observe(event, view, &mut moves));
        if moves.is_empty() && !self.slow.has_managed() {
            self.moves = moves;
            return Ok(());
        }
        self.carry_out(event, moves, stream)
    }

    #[inline(never)]
    fn carry_out(&mut self, event: Event, mut moves: Vec<Move>, stream: Stream) -> Result<()> {
        if self.graphs.is_capturing() || self.postponed.is_some() {
            moves.clear();
        } else {
            self.advise(event, &moves, stream)?;
        }
        // With bound objects, only a switch point knows how much room a prefetch has to leave.
        let mut may_prefetch = self.objects.bound.ids.is_empty();
        for wanted in moves.drain(..) {
            match wanted {
                Move::Drop(id) if self.objects.movable.ids.contains(&id) => {
                    self.drop_or_write_back(id, stream)?
                }
                Move::WriteBack(id) if self.objects.movable.ids.contains(&id) => {
                    _ = self.write_back(id)?
                }
                Move::WriteBack(id) | Move::Release(id)
                    if self.objects.switchable.ids.contains(&id) =>
                {
                    self.switching.deferred.push(wanted);
                }
                Move::Prefetch(_) if matches!(event, Event::SwitchPoint) => {
                    self.switching.deferred.push(wanted)
                }
                Move::Prefetch(id) if may_prefetch => {
                    may_prefetch = self.prefetch(id, Bytes::ZERO, &mut At::on(stream))?;
                }
                _ => {}
            }
        }
        self.moves = moves;
        Ok(())
    }

    #[inline]
    pub(super) fn wants_fast(&mut self, size: Bytes, fetching: Option<ObjectId>) -> bool {
        let request = Request { size, fetching, permanent: self.fast.serves_permanent };
        self.ask(Need::Use, |policy, view| policy.place(request, view)) == Tier::Fast
    }

    pub(super) fn announce(
        &mut self,
        event: fn(policy::Object) -> Event,
        id: ObjectId,
        stream: Stream,
    ) -> Result<()> {
        self.notify(event(policy::Object::of(id, self.objects.get(id)?, self.pass.number)), stream)
    }
}
