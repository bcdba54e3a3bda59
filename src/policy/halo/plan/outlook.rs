//! What known passes would take under a budget that the job does not have.

use std::sync::Arc;

use super::forecast::forecast;
use super::moves::Plan;
use super::ranking::Scores;
use super::task::{Premise, Task};
use crate::Bytes;
use crate::policy::halo::record::{PassRecord, Rebuild};
use crate::stats::curve::Point;
use crate::timing::Cost;

/// A timed pass, which starts with a demand of `base`.
pub(crate) struct Sample {
    pub(super) record: Arc<PassRecord>,
    pub(super) scores: Scores,
    pub(super) base: Bytes,
    pub(super) rebuilds: Vec<Option<Rebuild>>,
    pub(super) costs: Vec<Cost>,
}

impl Sample {
    fn plan(&self, capacity: Bytes, limit: Option<Bytes>, link: f64) -> Plan {
        // As after one spill, so that a plan that fits comes before a faster one that may not.
        let premise = Premise { base: self.base, limit, scored: false, edition: 0, spills: 1 };
        let mut task = Task {
            record: self.record.clone(),
            scores: self.scores.clone(),
            premise,
            capacity,
            rebuilds: self.rebuilds.clone(),
            costs: Some(self.costs.clone()),
            times: 0,
            link,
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
    for sample in samples {
        let peak = (sample.record.peak() + sample.base).saturating_sub(sample.record.base);
        let seconds = |plan: &Plan| forecast(plan, &sample.costs, link, 1.0).seconds;
        let free = seconds(&sample.plan(peak, None, link));
        unhindered += free;
        if peak + headroom <= budget {
            hindered += free;
            continue;
        }
        let plan = sample.plan(budget, Some(budget.saturating_sub(headroom * 2)), link);
        hindered += seconds(&plan).max(free);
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
        };
        point(&[sample], Bytes(budget), Bytes::ZERO, 10.0)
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
