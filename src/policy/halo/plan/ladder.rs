//! Ranks a plan's moves, so that a pass with other sizes can make as many of them as it needs.
//!
//! A smaller pass makes only the cheapest moves. A larger one makes them all, and then evicts further
//! activations in the order of their gaps' ranking.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::drops::{EXPOSED_COPY, HIDDEN_COPY};
use super::moves::{Plan, Rung};
use super::profile::MemoryProfile;
use crate::Bytes;
use crate::policy::halo::record::{Gap, Habit, PassRecord};

/// Gives each activation's gap its place in the order of leaving. `order` has the indices of the record's
/// gaps, the first to leave first. `link` is in bytes a second.
pub(super) fn rungs(
    record: &PassRecord,
    plan: &Plan,
    order: &[usize],
    link: f64,
) -> BTreeMap<(usize, u32), Rung> {
    let (key, size) =
        (|gap: &Gap| (gap.slot, gap.after_accesses), |gap: &Gap| record.slots[gap.slot].size);
    let is_copied = |gap: &Gap| plan.write_backs.contains(&key(gap));
    let gaps = order.iter().map(|&index| &record.gaps[index]);
    let (saved, bound): (Vec<_>, Vec<_>) =
        gaps.partition(|gap| record.slots[gap.slot].habit == Habit::Saved);

    let rebuilding: FxHashMap<usize, f64> =
        plan.drops.iter().map(|it| (it.slot, it.cost.device * link / it.size.0 as f64)).collect();
    let mut hidden = MemoryProfile::new(vec![plan.hidden.0 as i64; record.demand.len()]);
    let mut cost = |gap: &Gap| {
        if is_copied(gap) {
            hidden.add(gap.start..gap.end, -(size(gap).0 as i64));
            return if hidden.min(gap.start..gap.end) >= 0 { HIDDEN_COPY } else { EXPOSED_COPY };
        }
        rebuilding.get(&gap.slot).copied().unwrap_or(f64::INFINITY)
    };
    let mut ranked: Vec<_> = saved.into_iter().map(|gap| (cost(gap) as f32, gap)).collect();
    ranked.sort_by(|one, other| one.0.total_cmp(&other.0));

    let whole = NegatedDemand::of(record);
    let mut without_bound = whole.clone();
    bound.into_iter().filter(|gap| is_copied(gap)).for_each(|it| without_bound.less(it, size(it)));
    let mut left = without_bound.clone();
    let rung = |(_, gap): (f32, &Gap)| {
        let [peak, own, rest] = [&whole, &without_bound, &left].map(|demand| demand.peak(gap));
        left.less(gap, size(gap));
        (key(gap), Rung { peak, covered: peak - own, below: own - rest })
    };
    ranked.into_iter().map(rung).collect()
}

/// The demand in each interval, negated.
#[derive(Clone)]
struct NegatedDemand(MemoryProfile);

impl NegatedDemand {
    fn of(record: &PassRecord) -> Self {
        Self(MemoryProfile::new(record.demand.iter().map(|demand| -(demand.0 as i64)).collect()))
    }

    fn peak(&self, gap: &Gap) -> Bytes {
        Bytes(self.0.min(gap.start..gap.end).min(0).unsigned_abs())
    }

    fn less(&mut self, gap: &Gap, bytes: Bytes) {
        for range in gap.intervals(self.0.len()) {
            self.0.add(range, bytes.0 as i64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::moves::Dropped;
    use super::super::ranking::order;
    use super::*;
    use crate::timing::Cost;

    #[test]
    fn cheap_drops_come_before_hidden_copies_and_what_the_plan_keeps_comes_last() {
        let record = PassRecord::stack(&[10; 7]);
        let dropped = |(slot, device)| {
            let (size, cost) = (Bytes(10), Cost { device, host: 0.0 });
            Dropped { needed: 13 - slot, slot, size, scratch: Bytes::ZERO, cost }
        };
        let plan = Plan {
            write_backs: [(1, 1), (2, 1)].into_iter().collect(),
            drops: [(3, 5.0), (4, 0.1)].map(dropped).into(),
            hidden: Bytes(10),
            ..Plan::default()
        };
        let rungs = rungs(&record, &plan, &order(&record, None), 1.0);
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|slot| rungs[&(slot, 1)].below.0),
            [40, 10, 30, 20, 0, 50]
        );
    }
}
