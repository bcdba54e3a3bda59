//! How long a pass will take under a plan: the host, the job's stream and the link's two
//! directions, played through interval by interval.

use std::collections::VecDeque;

use super::backlog::Backlog;
use super::drops::HIDDEN_COPY;
use super::link::{CopyEnd, Direction, Link};
use super::moves::{Dropped, Plan};
use crate::backend::codec;
use crate::policy::halo::record::{Habit, PassRecord};
use crate::timing::Cost;
use crate::{Bytes, Forecast};

struct Forecaster<'a> {
    record: &'a PassRecord,
    link: Link,
    /// The link's speed in bytes a second.
    speed: f64,
    /// If weights are compressed, the bytes that the device's memory moves in a second.
    expansion_speed: Option<f64>,
    /// How much of the demand the fast tier can hold.
    ceiling: i64,
    now: f64,
    /// The time at which the host has queued the work so far, and the host's time to queue one copy.
    host: f64,
    host_per_copy: f64,
    queueing: f64,
    /// The slots that were written back, each with the end of its copy. Entries of slots that have since been
    /// recalled are stale, and are skipped.
    leaving: VecDeque<(usize, CopyEnd)>,
    backlog: Backlog<usize>,
    absent_bytes: i64,
    slots: Vec<SlotState>,
}

#[derive(Clone, Copy, Default)]
struct SlotState {
    /// Whether it is written back and still has its memory.
    is_leaving: bool,
    is_absent: bool,
    /// Whether the slow tier has its content, once its latest copy out has ended.
    is_clean: bool,
    /// Whether it crosses the link compressed, and the seconds that its next use will take to expand it.
    is_compressed: bool,
    expansion: f64,
    copied_out: CopyEnd,
    arrives: CopyEnd,
}

impl Forecaster<'_> {
    fn size(&self, slot: usize) -> i64 {
        self.record.slots[slot].size.0 as i64
    }

    fn spend(&mut self, seconds: f64) {
        self.now += seconds;
        self.link.run_for(seconds);
    }

    fn wait_for(&mut self, direction: Direction, copy: CopyEnd) {
        self.spend(self.link.until(direction, copy));
    }

    fn copy(&mut self, slot: usize, direction: Direction) -> CopyEnd {
        self.host += self.host_per_copy;
        let (size, it) = (self.record.slots[slot].size, &mut self.slots[slot]);
        let expansion_speed =
            self.expansion_speed.filter(|_| it.is_compressed && direction == Direction::In);
        it.expansion = expansion_speed.map_or(0.0, |speed| codec::expansion_time(size, speed));
        let bytes = if expansion_speed.is_some() { codec::kept(size) } else { size };
        self.link.queue(direction, bytes.0 as f64 / self.speed)
    }

    /// Copies a slot out. Returns false, with no copy, if the slow tier has its content already.
    fn copy_out(&mut self, slot: usize) -> bool {
        let was_clean = std::mem::replace(&mut self.slots[slot].is_clean, true);
        if !was_clean {
            self.slots[slot].copied_out = self.copy(slot, Direction::Out);
        }
        !was_clean
    }

    fn write_back(&mut self, slot: usize) {
        if self.slots[slot].is_absent || self.slots[slot].is_leaving {
            return;
        }
        self.slots[slot].is_leaving = true;
        if self.copy_out(slot) {
            self.leaving.push_back((slot, self.slots[slot].copied_out));
        } else {
            self.leaving.push_front((slot, self.slots[slot].copied_out));
        }
    }

    /// Waits for write-backs until `demand` fits.
    fn make_room(&mut self, demand: Bytes) {
        while demand.0 as i64 - self.absent_bytes > self.ceiling {
            let Some((slot, end)) = self.leaving.pop_front() else {
                let Some(slot) = self.backlog.pop_needed(|_| true) else { return };
                self.write_back(slot);
                continue;
            };
            let it = &mut self.slots[slot];
            if it.is_leaving && it.copied_out == end {
                (it.is_leaving, it.is_absent) = (false, true);
                self.absent_bytes += self.size(slot);
                self.wait_for(Direction::Out, end);
            }
        }
    }

    /// Counts an object as present again. True if it had lost its memory.
    fn recall(&mut self, slot: usize) -> bool {
        self.slots[slot].is_leaving = false;
        self.backlog.retain(|&waiting| waiting != slot);
        let was_absent = std::mem::take(&mut self.slots[slot].is_absent);
        self.absent_bytes -= if was_absent { self.size(slot) } else { 0 };
        was_absent
    }

    fn fetch(&mut self, slot: usize, demand: Bytes) {
        if self.recall(slot) {
            self.make_room(demand);
            self.slots[slot].arrives = self.copy(slot, Direction::In);
        }
    }

    fn play(&mut self, plan: &Plan, costs: &[Cost]) {
        (self.host, self.backlog) = (self.now, Backlog::default());
        let record = self.record;
        let gaps = || record.gaps.iter().filter(|gap| gap.start < gap.end);
        let wrapped = gaps().filter_map(|gap| Some((gap.wraps_from?, gap.slot)));
        let mut starts: Vec<_> =
            gaps().map(|gap| ((gap.start, gap.after_accesses), gap.slot)).chain(wrapped).collect();
        let mut ends: Vec<_> = gaps().collect();
        starts.sort();
        ends.sort_by_key(|gap| gap.end);
        let (mut starts, mut ends) = (starts.into_iter().peekable(), ends.into_iter().peekable());
        let mut prefetches = plan.prefetches.iter().peekable();
        let mut writes = record.writes.iter().peekable();

        for (interval, &demand) in record.demand.iter().enumerate() {
            // An object is parked in the interval before its gap.
            while let Some(((_, accesses), slot)) = starts.next_if(|it| it.0.0 <= interval + 1) {
                let (is_planned, it) =
                    (plan.write_backs.contains(&(slot, accesses)), record.slots[slot]);
                if is_planned
                    && accesses == 0
                    && it.habit == Habit::Updated
                    && !self.slots[slot].is_clean
                {
                    self.backlog.push(slot, it.size);
                } else if is_planned {
                    self.write_back(slot);
                } else if plan.early_copies.contains(&(slot, accesses)) {
                    self.copy_out(slot);
                }
            }
            while let Some(slot) = self.backlog.pop_due(&plan.pace, interval) {
                self.write_back(slot);
            }
            while let Some(prefetch) = prefetches.next_if(|prefetch| prefetch.at <= interval) {
                self.fetch(prefetch.slot, demand);
            }
            self.make_room(demand);
            self.spend(costs[interval].device);
            self.host += costs[interval].host;
            let behind = (self.host - self.now).max(0.0);
            self.queueing += behind;
            self.spend(behind);
            while let Some(gap) = ends.next_if(|gap| gap.end <= interval + 1) {
                if gap.fetched {
                    self.fetch(gap.slot, demand);
                    self.wait_for(Direction::In, self.slots[gap.slot].arrives);
                    let expansion = std::mem::take(&mut self.slots[gap.slot].expansion);
                    self.spend(expansion);
                } else {
                    self.recall(gap.slot);
                }
                self.slots[gap.slot].is_clean &=
                    gap.fetched && record.slots[gap.slot].habit != Habit::Saved;
            }
            while let Some(&(_, slot)) = writes.next_if(|write| write.0 <= interval + 1) {
                self.slots[slot].is_clean = false;
            }
        }
    }
}

/// Forecasts a pass's time under a plan. `costs` has the job's work in each interval, and `link` is in
/// bytes a second. The host's measured times are multiplied by `host_factor`.
pub(crate) fn forecast(plan: &Plan, costs: &[Cost], link: f64, host_factor: f64) -> Forecast {
    forecast_with(plan, costs, link, host_factor, None)
}

/// As [`forecast`]. With an `expansion_speed`, the pass's read-only weights cross the link compressed. That
/// is the speed of the device's memory in bytes a second.
pub(super) fn forecast_with(
    plan: &Plan,
    costs: &[Cost],
    link: f64,
    host_factor: f64,
    expansion_speed: Option<f64>,
) -> Forecast {
    let (record, ceiling) = (&plan.record, plan.ceiling);
    let mut busy = costs.to_vec();
    for &Dropped { needed, cost, .. } in &plan.drops {
        busy[needed - 1].host += cost.host;
        busy[needed - 1].device += cost.device;
    }
    busy.iter_mut().for_each(|cost| cost.host *= host_factor);
    let mut forecaster = Forecaster {
        record,
        link: Link::default(),
        speed: link,
        expansion_speed,
        ceiling,
        now: 0.0,
        host: 0.0,
        host_per_copy: usual_host_time(costs) * host_factor,
        queueing: 0.0,
        leaving: VecDeque::new(),
        backlog: Backlog::default(),
        absent_bytes: 0,
        slots: vec![SlotState::default(); record.slots.len()],
    };
    for (whereabouts, slot) in forecaster.slots.iter_mut().zip(&record.slots) {
        whereabouts.is_compressed = slot.habit == Habit::Read;
    }
    record.writes.iter().for_each(|write| forecaster.slots[write.1].is_compressed = false);
    // Play the pass twice, so that lasting objects start the second where the plan leaves them.
    forecaster.play(plan, &busy);
    let began = (forecaster.now, forecaster.link.total(), forecaster.queueing);
    forecaster.play(plan, &busy);
    let [compute, busy] = [costs, &busy].map(|all| all.iter().map(|it| it.device).sum::<f64>());
    let queueing = forecaster.queueing - began.2;
    let stalls = (forecaster.now - began.0 - busy - queueing).max(0.0);
    let copying = stalls + (forecaster.link.total() - began.1) / 2.0 * HIDDEN_COPY;
    Forecast::new(compute, busy - compute, copying, queueing)
}

/// The host's mean time between two accesses. Queueing a copy, with its events, takes about as long.
fn usual_host_time(costs: &[Cost]) -> f64 {
    costs.iter().skip(1).map(|cost| cost.host).sum::<f64>() / costs.len().max(1) as f64
}
