//! Ranks a plan's moves, so that a pass with other sizes can make as many of them as it needs.
//!
//! A smaller pass makes only the cheapest. A larger one goes on beyond them, in the order of the gaps.

use rustc_hash::FxHashMap;

use super::drops::{EXPOSED_COPY, HIDDEN_COPY};
use super::levels::Levels;
use super::moves::{Plan, Rung};
use crate::Bytes;
use crate::policy::halo::record::{Gap, Habit, Trace};

/// `order` has the indices of the trace's gaps, the first to leave first. `link` is in bytes a second.
pub(super) fn rungs(
    trace: &Trace,
    plan: &Plan,
    order: &[usize],
    link: f64,
) -> FxHashMap<(usize, u32), Rung> {
    let depths = Levels::new(trace.demand.iter().map(|demand| -(demand.0 as i64)).collect());
    // Each forward of a pass has a peak of its own, and its activations are idle at that.
    let mut by_peak: FxHashMap<i64, Vec<&Gap>> = FxHashMap::default();
    for gap in order.iter().map(|&index| &trace.gaps[index]) {
        if trace.slots[gap.slot].habit == Habit::Saved {
            by_peak.entry(-depths.min(gap.start..gap.end)).or_default().push(gap);
        }
    }
    let rebuilding: FxHashMap<usize, f64> =
        plan.drops.iter().map(|it| (it.slot, it.cost.device * link / it.size.0 as f64)).collect();
    let has_bound = trace.slots.iter().any(|slot| slot.habit != Habit::Saved);
    let (key, size) =
        (|gap: &Gap| (gap.slot, gap.after_accesses), |gap: &Gap| trace.slots[gap.slot].size);

    let mut rungs = FxHashMap::default();
    for (peak, gaps) in by_peak {
        let mut copied = Bytes::ZERO;
        let mut cost = |gap: &Gap| match rebuilding.get(&gap.slot) {
            Some(&cost) => cost,
            None if plan.write_backs.contains(&key(gap)) => {
                copied += size(gap);
                if copied <= plan.hidden { HIDDEN_COPY } else { EXPOSED_COPY }
            }
            None => f64::INFINITY,
        };
        let mut gaps: Vec<_> = gaps.into_iter().map(|gap| (cost(gap) as f32, gap)).collect();
        gaps.sort_by(|one, other| one.0.total_cmp(&other.0));
        let planned: Bytes = gaps.iter().filter(|it| it.0.is_finite()).map(|it| size(it.1)).sum();
        let excess = if has_bound { (peak - plan.ceiling).max(0) as u64 } else { 0 };
        let (covered, mut below) = (Bytes(excess).saturating_sub(planned), Bytes::ZERO);
        for (_, gap) in gaps {
            rungs.insert(key(gap), Rung { peak: Bytes(peak as u64), covered, below });
            below += size(gap);
        }
    }
    rungs
}

#[cfg(test)]
mod tests {
    use super::super::moves::Dropped;
    use super::super::ranking::order;
    use super::*;
    use crate::timing::Cost;

    #[test]
    fn cheap_drops_come_before_hidden_copies_and_what_the_plan_keeps_comes_last() {
        let trace = Trace::stack(&[10; 7]);
        let dropped = |(slot, device)| {
            let (size, cost) = (Bytes(10), Cost { device, host: 0.0 });
            Dropped { parked: slot, needed: 13 - slot, slot, size, scratch: Bytes::ZERO, cost }
        };
        let plan = Plan {
            write_backs: [(1, 1), (2, 1)].into_iter().collect(),
            drops: [(3, 5.0), (4, 0.1)].map(dropped).into(),
            hidden: Bytes(10),
            ..Plan::default()
        };
        let rungs = rungs(&trace, &plan, &order(&trace, None), 1.0);
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|slot| rungs[&(slot, 1)].below.0),
            [40, 10, 30, 20, 0, 50]
        );
    }
}
