//! The task that makes one plan. It owns all of its inputs, so it can run outside the runtime's lock.

use std::sync::Arc;

use parking_lot::Mutex;

use super::compressing::CompressionForecast;
use super::ending::Ending;
use super::mixes::{CLEARLY_FASTER, Problem};
use super::moves::Plan;
use super::ranking::{Scores, order, with_weights_sooner};
use super::{copies, ladder};
use crate::policy::halo::record::{PassRecord, Rebuild};
use crate::timing::Cost;
use crate::{Bytes, Forecast};

/// What a plan was made for.
#[derive(Clone, Copy)]
pub(super) struct Premise {
    pub base: Bytes,
    /// The limit to stay within, or `None` if the pass fits as it is.
    pub limit: Option<Bytes>,
    /// How much the slow tier can hold.
    pub host: Bytes,
    pub scored: bool,
    pub edition: u64,
    pub spills: u32,
}

pub(super) struct Kept {
    pub premise: Premise,
    pub plan: Arc<Plan>,
    pub forecasts: Option<CompressionForecast>,
    /// The `Times::edition` of the times that the forecast was made from.
    pub times: u64,
}

impl Kept {
    fn forecast(&self) -> Option<Forecast> {
        self.forecasts.map(|it| it.plain)
    }
}

pub(crate) struct Task {
    pub(super) record: Arc<PassRecord>,
    pub(super) scores: Scores,
    pub(super) premise: Premise,
    pub(super) capacity: Bytes,
    /// For each slot, how to rebuild it.
    pub(super) rebuilds: Vec<Option<Rebuild>>,
    /// The job's work in each interval, and the edition of those times.
    pub(super) costs: Option<Vec<Cost>>,
    pub(super) times: u64,
    /// The speeds of the link and of the device's memory, in bytes a second.
    pub(super) link: f64,
    pub(super) memory_speed: f64,
    /// A plan that still holds, but was made from other times.
    pub(super) old: Option<Kept>,
    pub(super) result: Arc<Mutex<Option<Kept>>>,
}

impl Task {
    pub fn run(mut self) {
        let old = self.old.take();
        let best = self.best(old);
        *self.result.lock() = Some(best);
    }

    /// Chooses between the old plan and a new one, which has to be clearly faster: a change of plan shifts
    /// the heap's layout.
    fn best(&mut self, old: Option<Kept>) -> Kept {
        let before = old.as_ref().and_then(Kept::forecast);
        let mut old = old.map(|old| self.judged(old.premise, old.plan));
        // The device waits while the host plans, so skip planning if the new times barely
        // change the forecast.
        let is_no_news = |old: &mut Kept| match (before, old.forecast()) {
            (Some(before), Some(now)) => !beats(before, now) && !beats(now, before),
            (_, now) => now.is_none(),
        };
        if let Some(old) = old.take_if(is_no_news) {
            return old;
        }
        let plan = Arc::new(self.plan());
        let new = self.judged(self.premise, plan);
        let stands = |old: &Kept| {
            old.forecast().zip(new.forecast()).is_none_or(|(old, new)| !beats(new, old))
        };
        old.filter(stands).unwrap_or(new)
    }

    fn judged(&self, premise: Premise, plan: Arc<Plan>) -> Kept {
        let forecast =
            |costs: &Vec<_>| CompressionForecast::of(&plan, costs, self.link, self.memory_speed);
        let forecasts = self.costs.as_ref().map(forecast);
        Kept { premise, plan, forecasts, times: self.times }
    }

    pub(super) fn plan(&mut self) -> Plan {
        let (record, link, Premise { base, limit, host, spills, .. }) =
            (&*self.record, self.link, self.premise);
        let order = &order(record, self.scores.get());
        let (rebuilds, costs) = (std::mem::take(&mut self.rebuilds), self.costs.clone());
        let plan = match limit {
            None => copies::plan(record.clone(), &[], base, self.capacity, Ending::PLAIN),
            Some(limit) => {
                let may_vary = self.scores.get().is_none() && !record.switch_points.is_empty();
                let other_order = may_vary.then(|| with_weights_sooner(record));
                let other_order = other_order.as_deref();
                Problem {
                    record,
                    order,
                    other_order,
                    rebuilds,
                    costs,
                    base,
                    limit,
                    host,
                    link,
                    spills,
                }
                .solve()
            }
        };
        Plan { rungs: ladder::rungs(record, &plan, order, link), ..plan }
    }
}

fn beats(one: Forecast, other: Forecast) -> bool {
    one.seconds < other.seconds * CLEARLY_FASTER
}
