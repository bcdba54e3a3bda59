//! How long a pass will take under a plan: the host, the job's stream and the link's two
//! directions, played through interval by interval.

use std::collections::VecDeque;

use super::drops::{Dropped, HIDDEN_COPY};
use super::planner::Plan;
use super::trace::Trace;
use crate::timing::Cost;
use crate::{Bytes, Forecast, Kind};

/// The link's speed in one direction while the other is busy too, as a share of its best.
const SHARED_LINK: f64 = 0.75;

struct Player<'a> {
    trace: &'a Trace,
    link: f64,
    /// How much of the demand the fast tier can hold.
    ceiling: i64,
    now: f64,
    /// When the host has queued the work so far, and what each copy takes it.
    host: f64,
    host_per_copy: f64,
    queueing: f64,
    /// When each direction of the link is next free.
    outbound: f64,
    inbound: f64,
    /// The slots that are written back, with the ends of their copies. Some have been recalled.
    leaving: VecDeque<(usize, f64)>,
    absent_bytes: i64,
    slots: Vec<Whereabouts>,
    copying: f64,
}

#[derive(Clone, Copy, Default)]
struct Whereabouts {
    /// While it is written back and still has its memory, the end of the copy.
    leaves: Option<f64>,
    is_absent: bool,
    /// Whether the slow tier has its content.
    is_clean: bool,
    arrives: f64,
}

impl Player<'_> {
    fn size(&self, slot: usize) -> i64 {
        self.trace.slots[slot].size.0 as i64
    }

    /// The end of a copy in a direction that is free from `ours` on.
    fn copy(&mut self, slot: usize, ours: f64, theirs: f64) -> f64 {
        let (start, seconds) = (self.now.max(ours), self.size(slot) as f64 / self.link);
        self.copying += seconds;
        self.host += self.host_per_copy;
        start + if theirs > start { seconds / SHARED_LINK } else { seconds }
    }

    fn write_back(&mut self, slot: usize) {
        if self.slots[slot].is_absent || self.slots[slot].leaves.is_some() {
            return;
        }
        if std::mem::replace(&mut self.slots[slot].is_clean, true) {
            self.slots[slot].leaves = Some(self.now);
            return self.leaving.push_front((slot, self.now));
        }
        self.outbound = self.copy(slot, self.outbound, self.inbound);
        self.slots[slot].leaves = Some(self.outbound);
        self.leaving.push_back((slot, self.outbound));
    }

    /// Waits for write-backs until `demand` fits.
    fn make_room(&mut self, demand: Bytes) {
        while demand.0 as i64 - self.absent_bytes > self.ceiling
            && let Some((slot, end)) = self.leaving.pop_front()
        {
            if self.slots[slot].leaves.take_if(|&mut leaves| leaves == end).is_some() {
                self.now = self.now.max(end);
                self.absent_bytes += self.size(slot);
                self.slots[slot].is_absent = true;
            }
        }
    }

    /// Counts an object as present again. True if it had lost its memory.
    fn recall(&mut self, slot: usize) -> bool {
        self.slots[slot].leaves = None;
        let was_absent = std::mem::take(&mut self.slots[slot].is_absent);
        self.absent_bytes -= if was_absent { self.size(slot) } else { 0 };
        was_absent
    }

    fn fetch(&mut self, slot: usize, demand: Bytes) {
        if self.recall(slot) {
            self.make_room(demand);
            self.inbound = self.copy(slot, self.inbound, self.outbound);
            self.slots[slot].arrives = self.inbound;
        }
    }

    fn play(&mut self, plan: &Plan, costs: &[Cost]) {
        self.host = self.now;
        let trace = self.trace;
        let gaps = || trace.gaps.iter().filter(|gap| gap.start < gap.end);
        let wrapped = gaps().filter_map(|gap| Some((gap.wraps_from?, gap.slot)));
        let mut starts: Vec<_> =
            gaps().map(|gap| ((gap.start, gap.after_accesses), gap.slot)).chain(wrapped).collect();
        let mut ends: Vec<_> = gaps().collect();
        starts.sort();
        ends.sort_by_key(|gap| gap.end);
        let (mut starts, mut ends) = (starts.into_iter().peekable(), ends.into_iter().peekable());
        let mut prefetches = plan.prefetches.iter().peekable();
        let mut writes = trace.writes.iter().peekable();

        for (interval, &demand) in trace.demand.iter().enumerate() {
            // An object is parked in the interval before its gap.
            while let Some(((_, accesses), slot)) = starts.next_if(|it| it.0.0 <= interval + 1) {
                if plan.write_backs.contains(&(slot, accesses)) {
                    self.write_back(slot);
                }
            }
            while let Some(prefetch) = prefetches.next_if(|prefetch| prefetch.at <= interval) {
                self.fetch(prefetch.slot, demand);
            }
            self.make_room(demand);
            self.now += costs[interval].device;
            self.host += costs[interval].host;
            self.queueing += (self.host - self.now).max(0.0);
            self.now = self.now.max(self.host);
            while let Some(gap) = ends.next_if(|gap| gap.end <= interval + 1) {
                if gap.fetched {
                    self.fetch(gap.slot, demand);
                    self.now = self.now.max(self.slots[gap.slot].arrives);
                } else {
                    self.recall(gap.slot);
                }
                self.slots[gap.slot].is_clean &=
                    gap.fetched && trace.slots[gap.slot].kind != Kind::Activation;
            }
            while let Some(&(_, slot)) = writes.next_if(|write| write.0 <= interval + 1) {
                self.slots[slot].is_clean = false;
            }
        }
    }
}

/// `costs` has the job's work in each interval, and `link` is in bytes a second. The host takes
/// `host_factor` times as long as it was timed at.
pub(super) fn forecast(plan: &Plan, costs: &[Cost], link: f64, host_factor: f64) -> Forecast {
    let (trace, ceiling) = (&plan.course, plan.ceiling);
    let mut busy = costs.to_vec();
    for &Dropped { parked, needed, cost, .. } in &plan.drops {
        // Making a recipe takes the host about as long as running it.
        busy[parked].host += cost.host / 2.0;
        busy[needed - 1].host += cost.host / 2.0;
        busy[needed - 1].device += cost.device;
    }
    busy.iter_mut().for_each(|cost| cost.host *= host_factor);
    let mut player = Player {
        trace,
        link,
        ceiling,
        now: 0.0,
        host: 0.0,
        host_per_copy: usual_host_time(costs) * host_factor,
        queueing: 0.0,
        outbound: 0.0,
        inbound: 0.0,
        leaving: VecDeque::new(),
        absent_bytes: 0,
        slots: vec![Whereabouts::default(); trace.slots.len()],
        copying: 0.0,
    };
    // What outlives a pass starts the next where the plan left it.
    player.play(plan, &busy);
    let began = (player.now, player.copying, player.queueing);
    player.play(plan, &busy);
    let [compute, busy] = [costs, &busy].map(|all| all.iter().map(|it| it.device).sum::<f64>());
    let queueing = player.queueing - began.2;
    let stalls = (player.now - began.0 - busy - queueing).max(0.0);
    let copying = stalls + (player.copying - began.1) / 2.0 * HIDDEN_COPY;
    Forecast::new(compute, busy - compute, copying, queueing)
}

/// The mean between two accesses. Queueing a copy, with its events, takes about as long.
fn usual_host_time(costs: &[Cost]) -> f64 {
    costs.iter().skip(1).map(|cost| cost.host).sum::<f64>() / costs.len().max(1) as f64
}
