//! Predicting a pass at a new size, such as another sequence length, from those of its shape.

use super::trace::{Slot, Trace};
use crate::Bytes;

/// The pass in which `slot` has `size`. Every figure is taken to be linear in that, between the two
/// nearest of `alike`, which has at least one. One alone is taken to be proportional.
pub(super) fn scaled(mut alike: Vec<&Trace>, slot: usize, size: Bytes) -> Trace {
    let key = |trace: &Trace| trace.slots[slot].size;
    alike.sort_by_key(|trace| key(trace));
    alike.dedup_by_key(|trace| key(trace));
    let above = alike.partition_point(|trace| key(trace) < size);
    let (low, high) = match alike[..] {
        [only] => (None, only),
        _ if (1..alike.len()).contains(&above) => (Some(alike[above - 1]), alike[above]),
        _ => (Some(alike[0]), alike[alike.len() - 1]),
    };
    let number = |bytes: Bytes| bytes.0 as f64;
    let from = low.map_or(0.0, |low| number(key(low)));
    let share = (number(size) - from) / (number(key(high)) - from);
    let between = |of: &dyn Fn(&Trace) -> f64| {
        let from = low.map_or(0.0, of);
        from + share * (of(high) - from)
    };
    let demand = |at: usize| {
        let growth = between(&|trace| number(trace.demand[at]) - number(trace.base));
        Bytes((number(high.base) + growth) as u64)
    };
    let resized = |(index, slot): (usize, &Slot)| {
        let size = between(&|trace| number(trace.slots[index].size));
        Slot { size: Bytes(size.max(1.0) as u64), ..*slot }
    };
    Trace {
        demand: (0..high.demand.len()).map(demand).collect(),
        slots: high.slots.iter().enumerate().map(resized).collect(),
        gaps: high.gaps.clone(),
        fetches: high.fetches.clone(),
        base: high.base,
        length: high.length,
        ..Trace::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(length: u64) -> Trace {
        Trace::stack(&[length, 100, 3 * length])
    }

    #[test]
    fn two_passes_tell_what_grows_from_what_does_not() {
        let (short, long) = (at(10), at(20));
        for length in [5, 15, 20, 60] {
            assert_eq!(scaled(vec![&long, &short], 0, Bytes(length)).demand, at(length).demand);
        }
        assert_eq!(scaled(vec![&short, &short], 0, Bytes(20)).peak(), short.peak() * 2);
    }
}
