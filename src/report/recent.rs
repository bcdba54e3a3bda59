//! A trace's latest steps, judged by the same rules as a running job's.

use super::Step;
use super::places::Cause::{self, *};
use super::sites::SiteRows;
use crate::stats::recent::{Figures, MOST_ROUNDS, Progress, keeps_crossing, recent_among};
use crate::trace::Trace;
use crate::{Bytes, Crossing, Recent};

pub(super) const IN_HOST: [Cause; 3] = [SpilledNew, SpilledUse, UsedInHost];

/// `steps` are the latest, in order. `None` for an imported trace, and one of fewer than two steps.
pub(super) fn of(
    trace: &Trace,
    steps: &[Step],
    last_in_host: Option<u64>,
    sites: &SiteRows,
) -> Option<Recent> {
    let count = steps.last()?.number as u64;
    let budget = trace.run.as_ref().filter(|_| recent_among(count) > 0)?.budget;
    let recent = steps.iter().rev().take(recent_among(count)).map(figures);
    let crossing = keeps_crossing(recent.clone(), budget).then(|| Crossing {
        tensors: sites.most_in_host(),
        line: None,
        cause: String::new(),
        cure: String::new(),
    });
    let progress = Progress { round: "step", last: count, count, last_in_host };
    Some(Recent::new(progress, recent, trace.peak, crossing))
}

fn figures(step: &Step) -> Figures {
    let bytes = |causes: &[Cause]| {
        let sum: u128 = causes.iter().filter_map(|it| step.moves.get(it)).map(|it| it.bytes).sum();
        // Cap the value, so that the sum over the recent steps can't overflow whatever the file says.
        Bytes(sum.min(u128::from(u64::MAX / MOST_ROUNDS as u64)) as u64)
    };
    Figures {
        seconds: step.time,
        stalled: step.stall_seconds,
        rebuilding: f64::NAN,
        moved: bytes(&[WrittenAhead, WrittenOnDemand, FetchedAhead, FetchedOnDemand]),
        recomputed: bytes(&[Rebuilt]),
        spilled: bytes(&[SpilledNew, SpilledUse]),
        across_link: bytes(&[UsedInHost]),
        ..Figures::default()
    }
}
