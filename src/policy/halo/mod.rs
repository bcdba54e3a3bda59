//! The default policy. It records each pass, and follows a plan once a pass repeats.
//!
//! Off the plan it goes by hotness: it evicts what has been idle longest for its uses, and
//! prefetches activations in the reverse order of their saving.

mod backlog;
mod book;
mod drops;
mod ending;
mod forecast;
mod levels;
mod library;
mod link;
mod pass;
mod placement;
mod planner;
pub(crate) mod ranking;
mod scaling;
mod tactics;
mod trace;

use super::recompute::{Quote, Recomputer, Wish};
use super::{Event, Move, Params, Policy, Request, View};
use crate::{Bytes, Forecast, Kind, ObjectId, Result, Size, Tier};
use book::Book;
use library::{Library, Terms, tolerance};
use pass::{Pass, coldest};
use placement::Placer;
use ranking::Ranking;
use tactics::MOST_SPILLS;
use trace::Slot;

/// A job that never ends a pass must not grow its record for ever.
const LONGEST_PASS: usize = 1 << 19;
/// Bytes a second, until a copy has been timed: about PCIe 4.
const ASSUMED_LINK: f64 = 25e9;

pub(crate) struct Halo {
    headroom: Size,
    prefetch: bool,
    recompute: bool,
    /// How many passes rebuilding has made spill, up to `MOST_SPILLS`.
    spills: u32,
    /// Bytes a second, if the user has said.
    link: Option<f64>,
    book: Book,
    library: Library,
    pass: Option<Pass>,
    /// Takes over where slow memory is usable in place.
    placer: Placer,
}

impl Halo {
    pub fn new(params: &mut Params, ranking: Ranking) -> Result<Self> {
        let headroom = params.size("headroom")?.unwrap_or(Size::Percent(1.0));
        let link = match params.size("link")? {
            Some(size) if size.of(Bytes::ZERO) == Bytes::ZERO => {
                return Err(
                    params.invalid("link", "expected the bytes of one second, like \"50GB\"")
                );
            }
            size => size.map(|size| size.of(Bytes::ZERO).0 as f64),
        };
        Ok(Self {
            headroom,
            placer: Placer::new(ranking.clone(), headroom),
            prefetch: params.flag("prefetch")?.unwrap_or(true),
            recompute: params.flag("recompute")?.unwrap_or(matches!(ranking, Ranking::Halo)),
            spills: 0,
            link,
            book: Book::default(),
            library: Library::new(ranking),
            pass: None,
        })
    }

    /// After each access: checks that the plan still holds, and looks for another if not.
    fn advance(&mut self, may_prefetch: bool, view: &View<'_>, moves: &mut Vec<Move>) {
        let Some(pass) = &mut self.pass else { return };
        let (so_far, headroom) = (&pass.recorder.trace, self.headroom.of(view.capacity()));
        let must_look = match pass.following {
            Some((known, _)) => !self.library.continues(known, so_far),
            None => so_far.accesses.len() == 1,
        };
        if must_look {
            let known = self.library.find(so_far, tolerance(headroom));
            let link = self.link.or(view.link).unwrap_or(ASSUMED_LINK);
            let (capacity, book, timer) = (view.capacity(), &self.book, view.timer);
            let terms = Terms { capacity, headroom, book, link, timer, spills: self.spills };
            let following = known.map(|known| (known, self.library.plan(known, so_far, terms)));
            pass.is_tight |= following.as_ref().map_or_else(
                || self.library.last_overflowed(view.capacity()),
                |(_, plan)| plan.overflows,
            );
            pass.follow(following, view, moves);
        }
        if self.prefetch && may_prefetch {
            pass.prefetch(headroom, view, moves);
        }
        if pass.recorder.position() >= LONGEST_PASS {
            self.pass = None;
        }
    }
}

impl Recomputer for Halo {
    fn wish(&mut self, id: ObjectId) -> Wish {
        let Some(pass) = self.pass.as_mut().filter(|pass| pass.is_tight) else {
            return Wish::Nothing;
        };
        let Some(slot) = pass.recorder.slot(id) else { return Wish::Nothing };
        let Slot { name, accesses, .. } = pass.recorder.trace.slots[slot];
        let plan = pass.following.as_ref().map(|(_, plan)| plan);
        match accesses {
            1 if self.book.lacks(name) => Wish::Quote,
            1 if plan.is_some_and(|plan| plan.dropped_slots.contains(&slot)) => Wish::Recipe,
            _ => Wish::Nothing,
        }
    }

    fn offered(&mut self, id: ObjectId, signature: u64) -> bool {
        let Some(pass) = &self.pass else { return false };
        let Some(slot) = pass.recorder.slot(id) else { return false };
        let name = pass.recorder.trace.slots[slot].name;
        let is_as_quoted = self.book.signature(name) == Some(signature);
        if !is_as_quoted {
            self.book.forget(name);
        }
        is_as_quoted
    }

    fn quoted(&mut self, id: ObjectId, quote: Option<Quote>) {
        let Some(Pass { recorder, .. }) = &self.pass else { return };
        let Some(slot) = recorder.slot(id) else { return };
        let inputs =
            quote.iter().flat_map(|quote| &quote.inputs).filter_map(|&id| recorder.slot(id));
        self.book.record(&recorder.trace, slot, &inputs.collect::<Vec<_>>(), quote.as_ref());
    }
}

impl Policy for Halo {
    fn recomputer(&mut self) -> Option<&mut dyn Recomputer> {
        self.recompute.then_some(self as _)
    }

    fn wants_times(&self) -> bool {
        true
    }

    fn forecast(&self) -> Option<Forecast> {
        self.library.forecast(self.pass.as_ref()?.following.as_ref()?.0)
    }

    fn place(&mut self, request: Request, view: &View<'_>) -> Tier {
        if view.levels() > 0 { self.placer.place(request) } else { Tier::Fast }
    }

    fn rebalance(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        self.placer.rebalance(view, moves);
    }

    fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        if view.levels() > 0 {
            return None;
        }
        self.pass.as_mut().map_or_else(|| coldest(view), |pass| pass.victim(view))
    }

    fn room(&mut self, view: &View<'_>) -> Bytes {
        let pass = self.pass.as_ref().filter(|_| !view.is_attended);
        let Some(pass @ Pass { following: Some((known, plan)), .. }) = pass else {
            return view.cautious_room;
        };
        let room = pass.room(self.library.trace(*known), plan, view);
        match (known.exact, plan.write_backs.is_empty() && plan.drops.is_empty()) {
            // A pass that fits is never pushed.
            (true, true) => Bytes::ZERO,
            (true, false) => room + tolerance(self.headroom.of(view.capacity())),
            // This pass may be the largest yet.
            (false, _) => room.max(view.cautious_room.min(pass.largest * 4)),
        }
    }

    fn observe(&mut self, event: Event, view: &View<'_>, moves: &mut Vec<Move>) {
        if view.levels() > 0 {
            return self.placer.observe(event, view, moves);
        }
        if matches!(event, Event::PassBegan) {
            self.pass = Some(Pass::new(view));
        }
        let Some(pass) = &mut self.pass else { return };
        // Once there are switch points, prefetches start only there.
        let anywhere = view.bound().next().is_none();
        match event {
            Event::PassBegan => {}
            Event::Allocated(object) => {
                pass.recorder.allocated(object);
                pass.largest = pass.largest.max(object.size);
            }
            Event::Freed(object) => pass.recorder.freed(object, view.now()),
            Event::Saved(object) => {
                pass.recorder.accessed(object, false, view);
                pass.last_fetched = 0;
                self.advance(anywhere, view, moves);
            }
            // An activation of an earlier pass is no part of this one.
            Event::Fetched(object) | Event::Parked(object)
                if object.kind == Kind::Activation && pass.recorder.slot(object.id).is_none() => {}
            Event::Fetched(object) => {
                pass.recorder.accessed(object, true, view);
                pass.keep(object.id);
                if object.kind == Kind::Activation {
                    pass.last_fetched = pass.recorder.slot(object.id).unwrap_or(0);
                }
                self.advance(anywhere, view, moves);
            }
            Event::Parked(object) => {
                let slot = pass.recorder.parked(object, view.now());
                pass.write_back_if_planned(slot, object, moves);
            }
            Event::SwitchPoint => {
                pass.recorder.switch_point(view);
                pass.release_written(view, moves);
                pass.work_off_backlog(view, moves);
                self.advance(true, view, moves);
            }
            Event::PassEnded => {
                if let Some(pass) = self.pass.take() {
                    let headroom = self.headroom.of(view.capacity());
                    let shortfall = pass.shortfall;
                    self.spills =
                        MOST_SPILLS.min(self.spills + u32::from(pass.spilled_by_rebuilding(view)));
                    self.library.learn(pass.recorder.finish(view), shortfall, headroom);
                    self.book.end_pass();
                }
            }
        }
    }
}
