//! One choice between rebuilding and copying: plans several mixes, and takes the fastest forecast.

use super::drops::{self, Aims, EXPOSED_COPY};
use super::ending::{Ending, spent_gradients};
use super::forecast::forecast;
use super::moves::{Dropped, Plan};
use super::streaming::with_few_weights;
use super::{backlog, copies, rereads};
use crate::policy::halo::record::{PassRecord, Rebuild};
use crate::timing::Cost;
use crate::{Bytes, Forecast};

#[derive(Clone, Copy, Debug)]
struct Mix {
    /// The excess that is left to copies, as a share of what the link can move before the pass's peak.
    copied: f64,
    /// The share of the limit that may be brought back early, as the inputs of recipes.
    early: f64,
    largest_first: bool,
    /// The weight of host time in a rebuild's cost. If the device waits for the host, a few large rebuilds
    /// are best.
    host_weight: f64,
    ending: Ending,
    /// Whether bound objects are copied out after their last write, and not only as they leave.
    copies_early: bool,
    weights_sooner: bool,
    few_weights: bool,
    /// Whether to rebuild even what is cheaper to copy, since the slow tier has no room for it.
    is_host_short: bool,
}

const USUAL: Mix = Mix {
    copied: 0.6,
    early: 0.125,
    largest_first: false,
    host_weight: 0.0,
    ending: Ending::PLAIN,
    copies_early: false,
    weights_sooner: false,
    few_weights: false,
    is_host_short: false,
};
const OTHER_COPIED: [f64; 3] = [0.0, 0.3, 1.0];
const SPENT_GRADIENTS: [f64; 3] = [0.7, 0.35, 1.0];
const LONG_EARLY: f64 = 0.25;
const OTHER_HOST_WEIGHTS: [f64; 2] = [0.5, 4.0];
/// Plans are compared with the host this many times slower, since its pace varies more than a device's.
const SLOW_HOST: f64 = 1.25;
/// A plan displaces another only if it takes at most this share of the time. The times are rough,
/// and a copy that turns out not to be hidden costs ten times what it was to save.
pub(crate) const CLEARLY_FASTER: f64 = 0.99;

/// A plan that saves much host memory is preferred if it has at least this share of the best plan's speed.
const NEARLY_AS_FAST: f64 = 0.97;

/// A plan should leave 1/`HOST_SLACK` of the slow tier free, since its limit varies and holes waste some of
/// it.
pub(super) const HOST_SLACK: u64 = 8;

/// The most spills that are counted. Further ones must have another cause, so they should not rule out the
/// small recipes that remain.
pub(crate) const MOST_SPILLS: u32 = 4;

struct Judged {
    mix: Mix,
    plan: Plan,
    forecast: Forecast,
}

/// A pass that starts with a demand of `base` and must stay within `limit`.
pub(crate) struct Problem<'a> {
    pub record: &'a PassRecord,
    /// The indices of the gaps, the first to leave first.
    pub order: &'a [usize],
    /// The same order with weights leaving sooner, or `None` if there is no such choice.
    pub other_order: Option<&'a [usize]>,
    /// For each slot, how to rebuild it.
    pub rebuilds: Vec<Option<Rebuild>>,
    /// The job's work in each interval.
    pub costs: Option<Vec<Cost>>,
    pub base: Bytes,
    pub limit: Bytes,
    /// How much the slow tier can hold.
    pub host: Bytes,
    /// The link's speed in bytes a second.
    pub link: f64,
    /// How many passes have spilled because of rebuilding. Until one has, a plan that seems not to fit is
    /// allowed, since recipes' memory is overestimated. Each further spill halves what recipes may take.
    pub spills: u32,
}

impl Problem<'_> {
    pub fn solve(mut self) -> Plan {
        if self.spills > 1 {
            let most = Bytes(self.limit.0 >> self.spills);
            for rebuild in &mut self.rebuilds {
                rebuild.take_if(|it| it.peak > most);
            }
        }
        let plan = self.fastest(USUAL);
        let only_copies = (self.may_spill(&plan) && !plan.drops.is_empty())
            .then(|| self.copies(self.record.clone(), &[], USUAL));
        let is_better = |plan: &Plan| !self.may_spill(plan) && self.fits_host(plan);
        let plan = only_copies.filter(is_better).unwrap_or(plan);
        if self.fits_host(&plan) || self.rebuilds.iter().all(Option::is_none) {
            return plan;
        }
        let lean = self.fastest(Mix { is_host_short: true, ..USUAL });
        if self.fits_host(&lean) || lean.host_bytes() < plan.host_bytes() * 7 / 8 {
            lean
        } else {
            plan
        }
    }

    fn fits_host(&self, plan: &Plan) -> bool {
        plan.host_bytes() <= self.host - self.host / HOST_SLACK
    }

    fn fastest(&self, first: Mix) -> Plan {
        // Without timings, as for new sizes, no copy can be assumed to overlap with compute.
        let Some(costs) = &self.costs else {
            let usual = self.plan(first, 0.0);
            let leaner =
                self.other_order.map(|_| self.plan(Mix { few_weights: true, ..first }, 0.0));
            return leaner.filter(|leaner| spares_host(leaner, &usual)).unwrap_or(usual);
        };
        let until_peak = costs[..self.record.peak_interval()].iter().map(|cost| cost.device).sum();
        let judged = |mix| {
            let plan = self.plan(mix, until_peak);
            Judged { forecast: forecast(&plan, costs, self.link, SLOW_HOST), mix, plan }
        };
        let best = self.search(first, judged);
        let leaner = self.other_order.map(|_| judged(Mix { few_weights: true, ..best.mix }));
        let is_better = |leaner: &Judged| {
            let is_near = leaner.forecast.seconds * NEARLY_AS_FAST < best.forecast.seconds;
            self.beats(leaner, &best) || (spares_host(&leaner.plan, &best.plan) && is_near)
        };
        leaner.filter(is_better).unwrap_or(best).plan
    }

    /// Varies one thing at a time, and keeps each change that helps.
    fn search(&self, first: Mix, judged: impl Fn(Mix) -> Judged) -> Judged {
        let mut best = judged(first);
        let Forecast { seconds, queueing, .. } = best.forecast;
        let waits_for_host = seconds - queueing < seconds * CLEARLY_FASTER;
        let mut vary = |change: &dyn Fn(Mix) -> Mix| {
            let other = judged(change(best.mix));
            if self.beats(&other, &best) {
                best = other;
            }
        };
        if !self.record.switch_points.is_empty() {
            vary(&|mix| Mix { copies_early: true, ..mix });
            if self.other_order.is_some() {
                vary(&|mix| Mix { weights_sooner: true, ..mix });
            }
            let has_spent = !spent_gradients(self.record).is_empty();
            for gradients in SPENT_GRADIENTS.into_iter().filter(|_| has_spent) {
                vary(&|mix| Mix { ending: Ending::Lazy { gradients }, ..mix });
            }
            vary(&|mix| Mix { ending: Ending::Eager, ..mix });
        }
        if self.rebuilds.iter().any(Option::is_some) {
            for host_weight in OTHER_HOST_WEIGHTS.into_iter().filter(|_| waits_for_host) {
                vary(&|mix| Mix { host_weight, ..mix });
            }
            vary(&|mix| Mix { largest_first: true, ..mix });
            vary(&|mix| Mix { early: LONG_EARLY, ..mix });
            OTHER_COPIED.into_iter().for_each(|copied| vary(&|mix| Mix { copied, ..mix }));
        }
        best
    }

    fn beats(&self, one: &Judged, other: &Judged) -> bool {
        if one.mix.is_host_short && self.fits_host(&one.plan) != self.fits_host(&other.plan) {
            return self.fits_host(&one.plan);
        }
        // No forecast can tell what a spill costs, and it may be many times the step.
        match (self.may_spill(&one.plan), self.may_spill(&other.plan)) {
            (true, false) => false,
            (false, true) => true,
            _ => one.forecast.seconds < other.forecast.seconds * CLEARLY_FASTER,
        }
    }

    fn may_spill(&self, plan: &Plan) -> bool {
        self.spills > 0 && !plan.fits
    }

    fn plan(&self, mix: Mix, until_peak: f64) -> Plan {
        let &Self { record, base, limit, link, .. } = self;
        let (most_copied, dearest) = match mix.is_host_short {
            true => (self.host.0 as f64 / 2.0, f64::INFINITY),
            false => (f64::INFINITY, EXPOSED_COPY),
        };
        let aims = Aims {
            room: limit.0 as i64 - base.0 as i64,
            early: (limit.0 as f64 * mix.early) as i64 >> self.spills.saturating_sub(1),
            copied: ((until_peak * link).min(most_copied) * mix.copied) as i64,
            dearest,
            largest_first: mix.largest_first,
            host_weight: mix.host_weight,
        };
        let (drops, rest) = drops::choose(record, &self.rebuilds, aims, link);
        let dropped_slots = drops.iter().map(|dropped| (dropped.slot, dropped.needed)).collect();
        let copies = self.copies(rest, &drops, mix);
        Plan { drops, dropped_slots, hidden: Bytes(aims.copied as u64), ..copies }
    }

    /// The copies for the pass as it is with its drops.
    fn copies(&self, mut record: PassRecord, drops: &[Dropped], mix: Mix) -> Plan {
        let order = self.other_order.filter(|_| mix.weights_sooner).unwrap_or(self.order);
        let trial =
            |order: &_| copies::plan(record.clone(), order, self.base, self.limit, Ending::Eager);
        let few = mix
            .few_weights
            .then(|| with_few_weights(self.record, order, self.costs.as_deref(), trial));
        let order = few.as_deref().unwrap_or(order);
        let (rereads, order) = rereads::split(&mut record, drops, &self.rebuilds, order);
        let mut plan = copies::plan(record, &order, self.base, self.limit, mix.ending);
        plan.rereads = rereads;
        if mix.copies_early {
            copies::copy_early(&mut plan);
        }
        let pace = self.costs.as_ref().map(|costs| backlog::pace(costs, self.link));
        Plan { pace: pace.unwrap_or_else(|| backlog::even_pace(&plan)), overflows: true, ..plan }
    }
}

fn spares_host(one: &Plan, other: &Plan) -> bool {
    one.fits && one.host_bytes() < other.host_bytes() * 7 / 8
}

#[cfg(test)]
mod tests {
    use super::super::ranking::order;
    use super::*;

    /// The drops and the write-backs for 40 objects, of which 30 fit. A copy takes a second.
    fn choice(work: f64, rebuilding: f64) -> (usize, usize) {
        choice_with_peak(work, rebuilding, Bytes(10), 0)
    }

    fn choice_with_peak(work: f64, rebuilding: f64, peak: Bytes, spills: u32) -> (usize, usize) {
        choice_in(Bytes(1000), work, rebuilding, peak, spills)
    }

    fn choice_in(
        host: Bytes,
        work: f64,
        rebuilding: f64,
        peak: Bytes,
        spills: u32,
    ) -> (usize, usize) {
        let record = &PassRecord::stack(&[10; 40]);
        let rebuild = |_| {
            Some(Rebuild { cost: Cost { device: rebuilding, host: 0.0 }, peak, inputs: vec![] })
        };
        let plan = Problem {
            record,
            order: &order(record, None),
            other_order: None,
            rebuilds: (0..40).map(rebuild).collect(),
            costs: Some(vec![Cost { device: work, host: 0.0 }; 80]),
            base: Bytes::ZERO,
            limit: Bytes(300),
            host,
            link: 10.0,
            spills,
        }
        .solve();
        assert!(plan.fits);
        (plan.drops.len(), plan.write_backs.len())
    }

    /// The sizes dropped from 20 small and 20 large objects, with no help from the link, and the
    /// seconds spent waiting for the host. The small ones are the cheaper for the device.
    fn with_host(work: f64, recipe: f64) -> (Vec<u64>, f64) {
        let sizes = [10, 40].repeat(20);
        let (record, costs) =
            (&PassRecord::stack(&sizes), vec![Cost { device: 1.0, host: work }; 80]);
        let rebuild = |&size: &u64| {
            let cost = Cost { device: if size == 10 { 0.05 } else { 0.25 }, host: recipe };
            Some(Rebuild { cost, peak: Bytes(size), inputs: vec![] })
        };
        let (order, rebuilds) = (&order(record, None), sizes.iter().map(rebuild).collect());
        let (base, limit, link) = (Bytes::ZERO, Bytes(840), 0.01);
        let plan = Problem {
            record,
            order,
            other_order: None,
            rebuilds,
            costs: Some(costs.clone()),
            base,
            limit,
            host: Bytes(2000),
            link,
            spills: 0,
        }
        .solve();
        let dropped = plan.drops.iter().map(|dropped| dropped.size.0).collect();
        (dropped, forecast(&plan, &costs, link, 1.0).queueing)
    }

    #[test]
    fn what_the_slow_tier_has_no_room_for_is_rebuilt_at_any_cost() {
        let with_room = |host| choice_in(Bytes(host), 1.0, 5.0, Bytes(10), 0);
        assert_eq!(with_room(200), (0, 10));
        for host in [0, 40, 100] {
            let (drops, copies) = with_room(host);
            assert!(
                drops + copies >= 10 && copies as u64 * 10 <= host,
                "{host}: {drops}, {copies}"
            );
        }
    }

    #[test]
    fn a_slow_host_gets_few_large_rebuilds_and_a_fast_one_the_cheapest() {
        assert_eq!(with_host(0.1, 0.2), (vec![10; 16], 0.0));
        let (dropped, queueing) = with_host(1.5, 2.0);
        assert_eq!(dropped, [40; 4]);
        // The host's 80 * 1.5 + 4 * 2 seconds, less the device's 80 + 4 * 0.25.
        assert!((queueing - 47.0).abs() < 1e-6, "{queueing}");
    }

    #[test]
    fn a_cheap_recipe_that_would_spill_loses_to_copies() {
        assert_eq!(choice_with_peak(1.0, 0.01, Bytes(400), 1), (0, 10));
    }

    #[test]
    fn spills_that_go_on_rule_out_ever_smaller_recipes() {
        let rebuilds = |peak| {
            [0, 1, 2, 3, MOST_SPILLS].map(|it| choice_with_peak(1.0, 0.01, Bytes(peak), it).0 > 0)
        };
        assert_eq!(rebuilds(80), [true, true, false, false, false]);
        assert_eq!(rebuilds(40), [true, true, true, false, false]);
        assert_eq!(rebuilds(10), [true; 5]);
    }

    #[test]
    fn copies_take_what_the_work_hides_unless_rebuilding_is_cheaper() {
        assert_eq!(choice(1.0, 0.5), (0, 10));
        assert_eq!(choice(1.0, 0.01), (10, 0));
        assert_eq!(choice(0.0, 0.5), (10, 0));
        let (drops, write_backs) = choice(0.2, 0.5);
        assert!(drops > 0 && write_backs > 0 && drops + write_backs == 10);
    }
}
