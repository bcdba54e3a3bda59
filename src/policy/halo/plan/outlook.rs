//! Forecasts how long the known passes would take under other budgets than the job's own.

use std::sync::Arc;

use super::forecast::forecast_with;
use super::moves::Plan;
use super::ranking::Scores;
use super::task::{Premise, Task};
use crate::Bytes;
use crate::policy::halo::record::{PassRecord, Rebuild};
use crate::stats::curve::Point;
use crate::timing::Cost;

/// The share of the host's time that watching operators takes in a job that is short of memory, as profiled.
const WATCHING: f64 = 0.25;

/// A timed pass, which starts with a demand of `base`.
pub(crate) struct Sample {
    pub(super) record: Arc<PassRecord>,
    pub(super) scores: Scores,
    pub(super) base: Bytes,
    pub(super) rebuilds: Vec<Option<Rebuild>>,
    pub(super) costs: Vec<Cost>,
    /// As in `PassRecord::setups` and `Times::host_pace`.
    pub(super) setups: Vec<f64>,
    pub(super) host_pace: f64,
    /// The speed of the device's memory, if any of the job's weights are compressed.
    pub(super) expansion_speed: Option<f64>,
}

impl Sample {
    fn setup(&self) -> f64 {
        self.setups.iter().sum()
    }

    /// The pass's time under a plan, with `setup` seconds of first-time setup on the host. The rest of the
    /// host's measured time is multiplied by `host`.
    fn seconds(&self, plan: &Plan, link: f64, setup: f64, host: f64) -> f64 {
        let share = if setup > 0.0 { setup / self.setup() } else { 0.0 };
        let paced = |(cost, setup): (&Cost, _)| Cost {
            host: cost.host * self.host_pace * host + setup * share,
            ..*cost
        };
        let costs: Vec<_> = self.costs.iter().zip(&self.setups).map(paced).collect();
        let with =
            |expansion_speed| forecast_with(plan, &costs, link, 1.0, expansion_speed).seconds;
        self.expansion_speed.map(Some).into_iter().map(with).fold(with(None), f64::min)
    }

    fn plan(&self, capacity: Bytes, limit: Option<Bytes>, link: f64) -> Plan {
        // Plan as if one pass had spilled, so that a plan that fits beats a faster one that may not.
        let (base, host) = (self.base, self.record.peak() * 2);
        let premise = Premise { base, limit, host, scored: false, edition: 0, spills: 1 };
        let mut task = Task {
            record: self.record.clone(),
            scores: self.scores.clone(),
            premise,
            capacity,
            rebuilds: self.rebuilds.clone(),
            costs: Some(self.costs.clone()),
            times: 0,
            link,
            memory_speed: f64::INFINITY,
            old: None,
            result: Arc::default(),
        };
        task.plan()
    }
}

/// Forecasts the samples under one budget. `link` is in bytes a second.
pub(crate) fn point(samples: &[Sample], budget: Bytes, headroom: Bytes, link: f64) -> Point {
    let mut point = Point { budget_bytes: budget, ..Point::default() };
    let (mut unhindered, mut hindered) = (0.0, 0.0);
    // Where shapes vary, every pass has some setup. Count the least, since any more may be a one-time cost.
    let setup = samples.iter().map(Sample::setup).reduce(f64::min).unwrap_or_default();
    for sample in samples {
        let peak = (sample.record.peak() + sample.base).saturating_sub(sample.record.base);
        let plain = sample.plan(peak, None, link);
        let [free, stock] = [1.0, 1.0 - WATCHING].map(|it| sample.seconds(&plain, link, setup, it));
        unhindered += stock;
        // A job whose peak is within half of the budget rests, so watching costs it nothing.
        if peak * 2 <= budget {
            hindered += stock;
            continue;
        }
        if peak + headroom <= budget {
            // A job at ease pays about half of the cost of watching.
            hindered += (free + stock) / 2.0;
            continue;
        }
        let plan = sample.plan(budget, Some(budget.saturating_sub(headroom * 2)), link);
        hindered += sample.seconds(&plan, link, setup, 1.0).max(free);
        point.spills |= !plan.fits;
        point.host_bytes = point.host_bytes.max(plan.host_bytes());
    }
    Point { speed: if hindered > 0.0 { unhindered / hindered } else { 1.0 }, ..point }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The forecast for 40 objects that each take a second to copy, and a hundredth of one to make.
    fn at(budget: u64, rebuilding: Option<f64>) -> Point {
        let cost = |device| Cost { device, host: 0.0 };
        let rebuild =
            rebuilding.map(|it| Rebuild { cost: cost(it), peak: Bytes(10), inputs: vec![] });
        let sample = Sample {
            record: Arc::new(PassRecord::stack(&[10; 40])),
            scores: Scores::default(),
            base: Bytes::ZERO,
            rebuilds: vec![rebuild; 40],
            costs: vec![cost(0.01); 80],
            setups: vec![0.0; 80],
            expansion_speed: None,
            host_pace: 1.0,
        };
        point(&[sample], Bytes(budget), Bytes::ZERO, 10.0)
    }

    /// The speed in percent of passes that fit, each with these seconds of setting up before its backward.
    fn speed(host_pace: f64, budget: u64, setups: &[f64]) -> f64 {
        let sample = |&setup: &f64| Sample {
            expansion_speed: None,
            record: Arc::new(PassRecord::stack(&[10; 40])),
            scores: Scores::default(),
            base: Bytes::ZERO,
            rebuilds: vec![None; 40],
            costs: vec![Cost { device: 1.0, host: 0.9 }; 80],
            setups: (0..80).map(|interval| if interval == 40 { setup } else { 0.0 }).collect(),
            host_pace,
        };
        let samples: Vec<_> = setups.iter().map(sample).collect();
        (point(&samples, Bytes(budget), Bytes::ZERO, 10.0).speed * 100.0).round()
    }

    #[test]
    fn watching_costs_speed_only_where_the_device_waits_for_the_host() {
        assert_eq!([speed(1.0, 400, &[0.0]), speed(2.0, 400, &[0.0])], [100.0, 86.0]);
        assert_eq!(speed(2.0, 800, &[0.0]), 100.0);
    }

    #[test]
    fn setting_up_counts_as_far_as_every_pass_has_it() {
        // The host's lead hides 4 seconds of it with watching, and 13 without.
        assert_eq!(speed(1.0, 400, &[20.0]), 95.0);
        assert_eq!(speed(1.0, 400, &[20.0, 500.0]), 95.0);
        assert_eq!(speed(1.0, 400, &[0.0, 500.0]), 100.0);
    }

    #[test]
    fn rebuilding_counts_and_spares_the_host() {
        let (fits, rebuilt, copied) = (at(400, None), at(200, Some(0.01)), at(200, None));
        assert_eq!((fits.speed, fits.host_bytes), (1.0, Bytes::ZERO));
        assert!((rebuilt.speed - 0.8).abs() < 1e-9 && rebuilt.host_bytes == Bytes::ZERO);
        assert!(copied.speed < 0.05 && copied.host_bytes == Bytes(200) && !copied.spills);
        assert!(at(5, None).spills);
    }
}
