//! Chooses the objects that get fast memory, so that as much traffic as possible goes there.

use std::ops::Range;

use super::cycle::{Cycle, Item};
use crate::policy::halo::plan::MemoryProfile;
use crate::{Bytes, Tier};

/// The powers of its lifetime by which an object's accesses are divided to rank it. 0 suits memory that is
/// short only at one peak, and 1 memory that is short throughout, so each is tried.
const LIFETIME_POWERS: [f64; 4] = [0.0, 0.25, 0.5, 1.0];

pub(super) struct Choice {
    /// For each item, whether it gets fast memory.
    pub is_fast: Vec<bool>,
    /// The traffic that the fast tier gets.
    pub traffic: f64,
    /// The most that the fast tier holds of the objects that are born in the cycle.
    pub new_peak: Bytes,
}

/// Chooses the items for the fast tier, within `limit` unless those whose tier is `fixed` exceed it. With
/// `scores`, the lowest-scoring get fast memory first.
pub(super) fn choose(
    cycle: &Cycle,
    limit: Bytes,
    scores: Option<&[f64]>,
    fixed: impl Fn(&Item) -> Option<bool>,
) -> Choice {
    let items = &cycle.items;
    let peaks = peaks(cycle, limit);
    let fixed = |item: &Item| item.pin.map(|tier| tier == Tier::Fast).or_else(|| fixed(item));
    let fill = |worth: &dyn Fn(usize) -> f64| {
        // Among items of equal worth, prefer those that are in the fast tier already.
        let stays = |item: &Item| item.is_resident && item.is_fast;
        let key = |index| (fixed(&items[index]).is_some(), worth(index), stays(&items[index]));
        let mut order: Vec<_> = (0..items.len()).map(|index| (key(index), index)).collect();
        order.sort_by(|(a, _), (b, _)| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(b.2.cmp(&a.2)));
        let mut left = MemoryProfile::new(vec![limit.0 as i64; peaks.len()]);
        let mut is_fast = vec![false; items.len()];
        for (_, index) in order {
            let (item, size) = (&items[index], items[index].size.0 as i64);
            let at = |time| peaks.partition_point(|&peak| peak < time);
            let spans = lives(item).map(|life| at(life.start)..at(life.end));
            // The two spans overlap if the item is still alive when the next cycle allocates its counterpart.
            let mut add = |bytes: i64| {
                spans.iter().for_each(|span| left.add(span.clone(), bytes));
                spans.iter().map(|span| left.min(span.clone())).fold(i64::MAX, i64::min)
            };
            let fits = add(-size) >= 0;
            is_fast[index] = fixed(item).unwrap_or(fits);
            if !is_fast[index] {
                add(size);
            }
        }
        let fast = items.iter().zip(&is_fast).filter(|(_, is_fast)| **is_fast);
        (fast.map(|(item, _)| item.traffic()).sum::<f64>(), is_fast)
    };
    let by_power = |power| {
        fill(&|i| f64::from(items[i].accesses) / (items[i].lifetime.max(1) as f64).powf(power))
    };
    let (traffic, is_fast) = match scores {
        Some(scores) => fill(&|index| -scores[index]),
        None => {
            let best = LIFETIME_POWERS.map(by_power).into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
            best.unwrap_or_default()
        }
    };
    let chosen = items.iter().zip(&is_fast).filter(|(item, fast)| **fast && !item.is_resident);
    let held = demand(chosen.map(|(item, _)| item), cycle.signatures.len());
    Choice { new_peak: held.into_iter().max().unwrap_or_default(), is_fast, traffic }
}

fn lives(item: &Item) -> [Range<usize>; 2] {
    [item.alive.clone(), 0..item.lingers_until]
}

/// The bytes that are alive after each allocation.
fn demand<'a>(items: impl Iterator<Item = &'a Item>, length: usize) -> Vec<Bytes> {
    let mut changes = vec![0i64; length + 1];
    for item in items {
        for life in lives(item) {
            changes[life.start] += item.size.0 as i64;
            changes[life.end] -= item.size.0 as i64;
        }
    }
    let sums = changes[..length].iter().scan(0, |sum, change| {
        *sum += change;
        Some(Bytes(*sum as u64))
    });
    sums.collect()
}

/// The only moments at which a choice could exceed the limit: just before something dies.
fn peaks(cycle: &Cycle, limit: Bytes) -> Vec<usize> {
    let demand = demand(cycle.items.iter(), cycle.signatures.len());
    let ends = cycle.items.iter().flat_map(lives).filter_map(|life| life.end.checked_sub(1));
    let mut peaks: Vec<usize> = ends.filter(|&time| demand[time] > limit).collect();
    peaks.sort_unstable();
    peaks.dedup();
    peaks
}
