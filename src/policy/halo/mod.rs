//! The default policy. It records each pass, and follows the plan for an earlier one like it.
//!
//! `record` writes down what the job does, `plan` chooses moves for a recorded pass, and `execute`
//! makes them in the running one. On a chain of NUMA nodes, `numa` takes over.

mod execute;
mod numa;
pub(crate) mod plan;
pub(crate) mod record;

use rustc_hash::FxHashSet;

use super::recompute::{Answer, Quote, Recomputer};
use super::{Event, Move, Outlook, Params, Policy, Request, View};
use crate::{Bytes, Forecast, Kind, ObjectId, Result, Size, Tier};
use execute::{RunningPass, coldest};
use numa::Placer;
use plan::{Compressing, MOST_SPILLS, PlanCache, Ranking, Task, Terms, point, tolerance};
use record::{RebuildCosts, Slot};

/// A job that never ends a pass must not grow its record for ever.
const LONGEST_PASS: usize = 1 << 19;
/// The link's speed in bytes a second, until a copy has been timed: about PCIe 4.
const ASSUMED_LINK: f64 = 25e9;

pub(crate) struct Halo {
    headroom: Size,
    prefetch: bool,
    recompute: bool,
    /// How many passes have spilled under a plan that rebuilds, up to `MOST_SPILLS`.
    spills: u32,
    /// The link's speed in bytes a second, if the user has set it.
    link: Option<f64>,
    rebuild_costs: RebuildCosts,
    plans: PlanCache,
    compressing: Compressing,
    /// Whether any copy was compressed as the running pass began.
    has_compressed: bool,
    has_tiles: bool,
    pass: Option<RunningPass>,
    task: Option<Task>,
    /// The bound objects that the latest plan never sends away. `None` while no plan is followed.
    staying: Option<FxHashSet<ObjectId>>,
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
            rebuild_costs: RebuildCosts::default(),
            plans: PlanCache::new(ranking),
            compressing: Compressing::new(params.flag("compress")?),
            has_compressed: false,
            has_tiles: false,
            pass: None,
            task: None,
            staying: None,
        })
    }

    /// The link's speed in bytes a second.
    fn link(&self, view: &View<'_>) -> f64 {
        self.link.or(view.link).unwrap_or(ASSUMED_LINK)
    }

    /// After each access: checks that the plan still holds, and looks for another if not.
    fn advance(&mut self, may_prefetch: bool, view: &View<'_>, moves: &mut Vec<Move>) {
        let (link, capacity) = (self.link(view), view.capacity());
        let Some(pass) = &mut self.pass else { return };
        let (so_far, headroom) = (&pass.recorder.record, self.headroom.of(capacity));
        let must_look = match pass.awaited.or(pass.course.as_ref().map(|course| course.known)) {
            Some(known) => !self.plans.continues(known, so_far),
            None => so_far.accesses.len() == 1,
        };
        if std::mem::replace(&mut self.plans.head, view.head) != view.head || must_look {
            let (rebuild_costs, times) = (&self.rebuild_costs, &view.timer.times);
            let (host, memory_speed, spills) = (view.host_limit, view.memory_speed, self.spills);
            let terms = Terms {
                capacity,
                headroom,
                host,
                rebuild_costs,
                link,
                memory_speed,
                times,
                spills,
            };
            pass.awaited = self.plans.find(so_far, tolerance(headroom));
            self.task = pass.awaited.and_then(|known| self.plans.task(known, so_far.base, terms));
            pass.is_tight |= pass.awaited.is_none() && self.plans.last_overflowed(capacity);
            pass.follow(None, view, moves);
            self.staying = None;
        }
        if let Some(course) = pass.awaited.and_then(|known| self.plans.course(known)) {
            pass.awaited = None;
            self.staying = Some(pass.recorder.older_but(&course.plan.write_backs));
            pass.follow(Some(course), view, moves);
        }
        if self.prefetch && may_prefetch && pass.awaited.is_none() {
            pass.prefetch(view, moves);
        }
        if pass.recorder.position() >= LONGEST_PASS {
            self.pass = None;
        }
    }
}

impl Recomputer for Halo {
    fn wants_quote(&mut self, id: ObjectId, view: &View<'_>) -> bool {
        let Some(pass) = &mut self.pass else { return false };
        let Some(slot) = pass.recorder.slot(id) else { return false };
        let Slot { name, size, accesses, .. } = pass.recorder.record.slots[slot];
        // A larger batch may match no known pass, since more of its tensors are large enough to move.
        if pass.course.is_none()
            && let Some(known) = self.plans.size(name)
        {
            pass.compared = (pass.compared.0 + size, pass.compared.1 + known);
        }
        let is_unknown = (pass.is_tight || view.is_survey) && self.rebuild_costs.wants(name);
        let known_peak = self.plans.peak(pass.recorder.record.base, pass.scale());
        accesses == 1 && (is_unknown || pass.wants_recipe(slot, known_peak, view))
    }

    fn quoted(&mut self, id: ObjectId, quote: Option<&Quote>, view: &View<'_>) -> Answer {
        let link = self.link(view);
        let Some(pass) = &mut self.pass else { return Answer::default() };
        let Some(slot) = pass.recorder.slot(id) else { return Answer::default() };
        let RunningPass { recorder, course, .. } = &*pass;
        let name = recorder.record.slots[slot].name;
        let is_planned =
            course.as_ref().is_some_and(|it| it.plan.dropped_slots.contains_key(&slot));
        let is_as_known = self.rebuild_costs.signature(name) == quote.map(|quote| quote.signature);
        let inputs = quote.iter().flat_map(|it| &it.inputs).filter_map(|&id| recorder.slot(id));
        let is_news = (self.rebuild_costs.wants(name) || (is_planned && !is_as_known))
            && self.rebuild_costs.record(&recorder.record, slot, inputs, quote);
        // An exact plan lists all its drops. Only other passes keep spare recipes for unplanned drops.
        let is_spare =
            quote.is_some_and(|it| !pass.is_exact() && pass.add_recipe(id, it, link, view));
        Answer { is_accepted: is_spare || (is_planned && is_as_known && quote.is_some()), is_news }
    }

    fn victim_to_drop(&mut self, is_host_full: bool, view: &View<'_>) -> Option<ObjectId> {
        self.pass.as_mut()?.victim_to_drop(is_host_full, view)
    }
}

impl Policy for Halo {
    fn recomputer(&mut self) -> Option<&mut dyn Recomputer> {
        self.recompute.then_some(self as _)
    }

    fn wants_times(&self) -> bool {
        true
    }

    fn plans_victims(&self) -> bool {
        true
    }

    fn forecast(&self) -> Option<Forecast> {
        let known = self.pass.as_ref()?.course.as_ref()?.known;
        let forecasts = self.plans.forecasts(known).filter(|_| known.exact)?;
        Some(if self.has_compressed { forecasts.compressed } else { forecasts.plain })
    }

    fn compresses(&self) -> bool {
        self.compressing.is_on()
    }

    fn counts_on_copy(&self, id: ObjectId) -> bool {
        self.staying.as_ref().is_some_and(|staying| !staying.contains(&id))
    }

    fn outlook(&self, since: u64, view: &View<'_>) -> Option<Outlook> {
        let (link, headroom) = (self.link(view), self.headroom);
        let expansion_speed = view.has_compressed.then_some(view.memory_speed);
        let samples =
            self.plans.samples(since, &self.rebuild_costs, &view.timer.times, expansion_speed);
        (!samples.is_empty()).then(|| {
            let at = move |budget| point(&samples, budget, headroom.of(budget), link);
            Outlook { link, at: Box::new(at) }
        })
    }

    fn task(&mut self) -> Option<super::Task> {
        self.task.take().map(|task| Box::new(|| task.run()) as _)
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
        let Some(pass @ RunningPass { course: Some(course), .. }) = pass else {
            return view.cautious_room;
        };
        let (room, plan) = (pass.room(course, view), &course.plan);
        match (course.known.exact, plan.write_backs.is_empty() && plan.drops.is_empty()) {
            // A pass that fits needs no room made for it.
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
            self.pass = Some(RunningPass::new(self.headroom.of(view.capacity()), view));
            self.has_compressed = view.has_compressed;
        }
        let Some(pass) = &mut self.pass else { return };
        // Once there are switch points, prefetches start only there.
        let anywhere = view.objects.bound.ids.is_empty();
        match event {
            Event::PassBegan => {}
            Event::Allocated(object) => {
                pass.recorder.allocated(object);
                pass.largest = pass.largest.max(object.size);
            }
            Event::Freed(object) => pass.recorder.freed(object, view.now()),
            Event::Saved(object) => {
                pass.saved(object, view);
                self.advance(anywhere, view, moves);
            }
            // An activation of an earlier pass is no part of this one.
            Event::Fetched(object) | Event::Parked(object)
                if object.kind == Kind::Activation && pass.recorder.slot(object.id).is_none() => {}
            Event::Fetched(object) => {
                pass.fetched(object, view);
                self.advance(anywhere, view, moves);
            }
            Event::Parked(object) => {
                let slot = pass.recorder.parked(object, view.now());
                pass.send_away_if_planned(slot, object, view, moves);
            }
            Event::SwitchPoint => {
                pass.recorder.switch_point(view);
                pass.end_rereads(view, moves);
                pass.release_written(view, moves);
                pass.work_off_backlog(view, moves);
                self.advance(true, view, moves);
            }
            Event::TaskDone if pass.awaited.is_some() => self.advance(true, view, moves),
            Event::TaskDone => {}
            Event::PassEnded => {
                if let Some(pass) = self.pass.take() {
                    let headroom = self.headroom.of(view.capacity());
                    let shortfall = pass.shortfall;
                    let followed = pass.course.as_ref().map(|course| course.known);
                    if let Some(forecasts) = followed.and_then(|it| self.plans.forecasts(it)) {
                        self.compressing.learn(forecasts);
                    }
                    self.spills =
                        MOST_SPILLS.min(self.spills + u32::from(pass.spilled_by_rebuilding(view)));
                    // Tiling lowers the peak, so the passes recorded before it began would
                    // overstate the demand.
                    if !std::mem::replace(&mut self.has_tiles, view.has_tiles) && view.has_tiles {
                        self.plans.forget();
                    }
                    self.plans.learn(pass.recorder.finish(view), view.pass, shortfall, headroom);
                    self.rebuild_costs.end_pass();
                }
            }
        }
    }
}
