//! What a trace says about a job's memory, as the plain data that `halomem report` draws.
//!
//! Its size has a bound, however long the trace is.

mod lifetimes;
pub(crate) mod perfetto;
mod places;
mod recent;
mod sites;
mod window;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::stats::curve::Curve;
use crate::trace::{Action, Refusal, Trace};
use crate::{Bytes, Recent};
use lifetimes::Lifetimes;
use places::{Cause, Class, Places};
use sites::{Site, SiteRows};
use window::{Painter, Window};

const MOST_STEPS: usize = 1000;

#[derive(Serialize)]
pub(crate) struct Analysis<'a> {
    format: &'static str,
    run: Option<Run<'a>>,
    notes: &'a [String],
    objects: usize,
    events: usize,
    /// Whether the trace has times. If not, a time here is a number of events and not of seconds.
    has_times: bool,
    has_accesses: bool,
    has_lifetimes: bool,
    /// For a snapshot: the GPU, the peak of each GPU, and the request that failed on this one.
    device: Option<u32>,
    peaks: &'a [(u32, Bytes)],
    refusal: Option<&'a Refusal>,
    has_bound_state: bool,
    peak_live_bytes: Bytes,
    peak_by_kind: BTreeMap<Class, u64>,
    moves: Moves,
    step_count: usize,
    /// The latest steps, at most `MOST_STEPS`.
    steps: Vec<Step>,
    recent: Option<Recent>,
    window: Window,
    sites: Vec<Site>,
    sites_left_out: usize,
    lifetimes: Lifetimes,
    simulated: Option<&'a Curve>,
}

#[derive(Serialize)]
struct Run<'a> {
    hardware: &'a str,
    fast_name: &'a str,
    policy: &'a str,
    budget: Bytes,
}

type Moves = BTreeMap<Cause, Flow>;

#[derive(Default, Serialize)]
struct Flow {
    count: u64,
    bytes: u128,
}

impl Flow {
    fn add(&mut self, size: Bytes) {
        self.count += 1;
        self.bytes += u128::from(size.0);
    }
}

#[derive(Serialize)]
struct Step {
    /// The step's number, from 1.
    number: usize,
    time: f64,
    stalls: u64,
    stall_seconds: f64,
    moves: Moves,
}

/// When the events happened, and which of them matter.
struct Timeline<'a> {
    trace: &'a Trace,
    has_times: bool,
    /// The events that end steps.
    step_ends: Vec<usize>,
    /// The first event after which the most is alive.
    peak: usize,
}

impl<'a> Timeline<'a> {
    fn of(trace: &'a Trace) -> Self {
        let (mut step_ends, mut live, mut peak) = (Vec::new(), Bytes::ZERO, None);
        for (index, event) in trace.events.iter().enumerate() {
            match (event.action, event.object.map(|object| trace.objects[object as usize].size)) {
                (Action::Step, _) => step_ends.push(index),
                (Action::Allocate(_), Some(size)) => live += size,
                (Action::Free, Some(size)) => live -= size,
                _ => {}
            }
            peak = peak.or((live == trace.peak).then_some(index));
        }
        let has_times =
            trace.events.first().map(|it| it.nanos) < trace.events.last().map(|it| it.nanos);
        Self { trace, has_times, step_ends, peak: peak.unwrap_or(0) }
    }

    /// The time of an event, or of the last one if there are fewer.
    fn time(&self, event: usize) -> f64 {
        let event = event.min(self.trace.events.len().saturating_sub(1));
        if self.has_times { self.trace.events[event].nanos as f64 / 1e9 } else { event as f64 }
    }

    /// The event that a step begins at, which is the one that ended the step before.
    fn start(&self, step: usize) -> usize {
        step.checked_sub(1).map_or(0, |before| self.step_ends[before])
    }

    fn step(&self, index: usize, moves: Moves) -> Step {
        let totals = |step: Option<usize>| step.and_then(|step| self.trace.totals.get(step));
        let before = totals(index.checked_sub(1)).copied().unwrap_or_default();
        let after = totals(Some(index)).copied().unwrap_or(before);
        Step {
            number: index + 1,
            time: self.time(self.step_ends[index]) - self.time(self.start(index)),
            stalls: after.stalls.saturating_sub(before.stalls),
            stall_seconds: after.stalled.saturating_sub(before.stalled).as_secs_f64(),
            moves,
        }
    }
}

impl<'a> Analysis<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let (timeline, permanence) = (Timeline::of(trace), trace.permanence());
        let mut places = Places::new(trace, &permanence);
        let mut sites = SiteRows::new(&timeline, &places.classes, &permanence);
        let mut painter = Painter::new(&timeline);
        let (mut moves, mut of_step, mut peak_by_kind) = <(Moves, Moves, _)>::default();
        let (mut steps, mut step_count) = (Vec::new(), 0);
        let mut last_in_host = None;
        for (index, event) in trace.events.iter().enumerate() {
            painter.advance(index, &places);
            let moved = places.apply(index);
            painter.paint(index, &places);
            sites.count(event, moved);
            if let Some(moved) = moved {
                moves.entry(moved.cause).or_default().add(moved.size);
                of_step.entry(moved.cause).or_default().add(moved.size);
                if recent::IN_HOST.contains(&moved.cause) {
                    last_in_host = Some(step_count as u64 + 1);
                }
            }
            if index == timeline.peak {
                peak_by_kind = places.by_class();
            }
            if event.action == Action::Step {
                let step = timeline.step(step_count, std::mem::take(&mut of_step));
                step_count += 1;
                steps.extend((step_count + MOST_STEPS > timeline.step_ends.len()).then_some(step));
            }
        }

        let has = |wanted: fn(Action) -> bool| trace.events.iter().any(|it| wanted(it.action));
        let has_accesses = has(|action| matches!(action, Action::Save(_) | Action::Use { .. }));
        let has_bound_state = has(|action| matches!(action, Action::Bind(..) | Action::Enlist));
        let window = painter.finish(&places.classes, &sites);
        let recent = recent::of(trace, &steps, last_in_host, &sites);
        let (sites, sites_left_out) = sites.largest();
        Self {
            format: trace.format,
            run: trace.run.as_ref().map(|run| Run {
                hardware: &run.hardware,
                fast_name: &run.fast_name,
                policy: &run.policy,
                budget: run.budget,
            }),
            notes: &trace.notes,
            objects: trace.objects.len(),
            events: trace.events.len(),
            has_times: timeline.has_times,
            has_accesses,
            has_lifetimes: trace.has_lifetimes(),
            device: trace.device,
            peaks: &trace.peaks,
            refusal: trace.refusal.as_ref(),
            has_bound_state,
            peak_live_bytes: trace.peak,
            peak_by_kind,
            moves,
            step_count,
            steps,
            recent,
            window,
            sites,
            sites_left_out,
            lifetimes: Lifetimes::of(&timeline, &permanence),
            simulated: trace.curve.as_ref(),
        }
    }
}
