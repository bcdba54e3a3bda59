//! Turns a record into a plan: which gaps are spent in the slow tier, and when each object returns.
//!
//! It needs no timings. Each write-back starts as soon as its object is parked, and each prefetch
//! as soon as there is room until its use, so no schedule of the same copies could start earlier.
//! Only the write-backs of optimizer state and frozen weights may be held back, by `ending` and `backlog`.

use super::ending::Ending;
use super::moves::{Plan, Prefetch};
use super::profile::MemoryProfile;
use crate::Bytes;
use crate::policy::halo::record::{Gap, Habit, PassRecord};

/// How many of its largest pieces a stream of bound objects needs room for, to keep both
/// directions of the link busy while one piece is in use.
const PIECES_IN_FLIGHT: u64 = 3;

/// Weights are prefetched ahead by at most the limit divided by this. They are used at an even pace, so
/// that hides their copies. A longer lead would only take the free room that keeps the heap's holes large.
const WEIGHT_LEAD: u64 = 8;

/// For each interval, the bytes left under the limit.
struct RoomLeft<'a> {
    record: &'a PassRecord,
    left: MemoryProfile,
}

impl RoomLeft<'_> {
    fn size(&self, gap: &Gap) -> i64 {
        self.record.slots[gap.slot].size.0 as i64
    }

    fn is_under(&self, gap: &Gap, bytes: i64) -> bool {
        gap.intervals(self.left.len()).any(|range| self.left.min(range) < bytes)
    }

    fn add(&mut self, gap: &Gap, bytes: i64) {
        for range in gap.intervals(self.left.len()) {
            self.left.add(range, bytes);
        }
    }

    /// Takes, in `order`, each gap that covers an excess, until there is none.
    fn choose(&mut self, order: &[usize]) -> Vec<Gap> {
        let mut chosen = Vec::new();
        for gap in order.iter().map(|&index| self.record.gaps[index]) {
            if self.is_under(&gap, 0) {
                self.add(&gap, self.size(&gap));
                chosen.push(gap);
            }
        }
        // A large object chosen late may have made a smaller one needless.
        chosen.reverse();
        chosen.retain(|gap| {
            let needed = self.is_under(gap, self.size(gap));
            if !needed {
                self.add(gap, -self.size(gap));
            }
            needed
        });
        chosen
    }
}

/// Plans for a pass that starts with a demand of `base` and must stay within `limit`. `order` has
/// the indices of the gaps, the first to leave first.
pub(crate) fn plan(
    with_drops: PassRecord,
    order: &[usize],
    base: Bytes,
    limit: Bytes,
    ending: Ending,
) -> Plan {
    let (record, ceiling) = (&with_drops, (limit + with_drops.base).0 as i64 - base.0 as i64);
    let choose = |spare: Bytes| {
        let offset = ceiling - spare.0 as i64;
        let left = record.demand.iter().map(|demand| offset - demand.0 as i64).collect();
        let mut room = RoomLeft { record, left: MemoryProfile::new(left) };
        let chosen = room.choose(order);
        room.left.add(0..record.demand.len(), spare.0 as i64);
        (room.left, chosen)
    };
    let (mut left, mut chosen) = choose(Bytes::ZERO);
    // Backward frees room for the activations that it needs next, but nothing frees room for prefetching
    // bound objects. So set some aside.
    let slots = chosen.iter().map(|gap| record.slots[gap.slot]);
    let piece = slots.filter(|slot| slot.habit != Habit::Saved).map(|slot| slot.size).max();
    let spare = (piece.unwrap_or_default() * PIECES_IN_FLIGHT).min(limit / 8);
    if spare > Bytes::ZERO {
        (left, chosen) = choose(spare);
    }
    let fits = left.min(0..left.len()) >= 0;

    let keys = |gap: &Gap| {
        let (slot, wrapped) = (gap.slot, gap.wraps_from.map(|(_, accesses)| accesses));
        std::iter::once(gap.after_accesses).chain(wrapped).map(move |accesses| (slot, accesses))
    };
    let write_backs = chosen.iter().flat_map(keys).collect();
    let fetched = record.gaps.iter().filter(|gap| gap.fetched);
    let later =
        |gap: &Gap| gap.wraps_from.map(|it| ((gap.slot, it.1), record.demand.len() + gap.end));
    let ends = fetched.clone().map(|gap| ((gap.slot, gap.after_accesses), gap.end));
    let next_uses = fetched.filter_map(later).chain(ends).collect();
    let mut plan =
        Plan { write_backs, next_uses, fits, record: with_drops, ceiling, ..Plan::default() };
    ending.apply(&mut plan, &chosen, &mut left, spare);
    plan.prefetches = prefetches(&plan, chosen, left.into_values(), limit);
    plan
}

/// For each bound object that will be evicted, plans a copy right after its last write, even if it is read
/// later. An object that many short operators have just read, such as a DDP bucket, can then leave at once.
pub(super) fn copy_early(plan: &mut Plan) {
    let Plan { record, write_backs, early_copies, .. } = plan;
    let writes = record.writes.iter().map(|&(access, slot)| (access, slot, None));
    let last =
        |gap: &Gap| gap.wraps_from.map(|(start, accesses)| (start, gap.slot, Some(accesses)));
    let starts = record.gaps.iter().map(|gap| (gap.start, gap.slot, Some(gap.after_accesses)));
    let mut events: Vec<_> =
        writes.chain(starts).chain(record.gaps.iter().filter_map(last)).collect();
    // A gap with start `n` begins between accesses `n - 1` and `n`, so it sorts before a write at `n`.
    events.sort_by_key(|&(access, _, gap)| (access, gap.is_none()));
    let mut first_since_write = vec![None; record.slots.len()];
    for (_, slot, gap) in events.into_iter().filter(|it| record.slots[it.1].habit != Habit::Saved) {
        let Some(gap) = gap.filter(|&accesses| accesses > 0) else {
            first_since_write[slot] = None;
            continue;
        };
        let first = *first_since_write[slot].get_or_insert(gap);
        if write_backs.contains(&(slot, gap)) && !write_backs.contains(&(slot, first)) {
            early_copies.insert((slot, first));
        }
    }
}

/// Schedules the prefetch that ends each `chosen` gap,
/// as early as the room `left` in each interval allows.
fn prefetches(
    plan: &Plan,
    mut chosen: Vec<Gap>,
    mut left: Vec<i64>,
    limit: Bytes,
) -> Vec<Prefetch> {
    let Plan { record, write_backs, .. } = plan;
    // An earlier pass may have evicted an object that this plan expects in fast memory at the start.
    let assumed =
        record.gaps.iter().filter(|gap| gap.start == 0 && !write_backs.contains(&(gap.slot, 0)));
    let prefetch = |gap: &Gap, at| Prefetch { needed: gap.end, at, slot: gap.slot };
    let mut prefetches: Vec<_> =
        assumed.filter(|gap| gap.fetched).map(|gap| prefetch(gap, 0)).collect();

    chosen.sort_by_key(|gap| gap.end);
    let (mut at, mut lead_left) = (0, vec![(limit / WEIGHT_LEAD).0 as i64; left.len()]);
    for gap in chosen.iter().filter(|gap| gap.fetched) {
        // The link is first in, first out, so nothing may overtake what is needed sooner.
        let (earliest, size) = (at.max(gap.start), record.slots[gap.slot].size.0 as i64);
        let is_weight = record.slots[gap.slot].habit == Habit::Read;
        at = gap.end;
        while at > earliest && left[at - 1] >= size && (!is_weight || lead_left[at - 1] > 0) {
            at -= 1;
            left[at] -= size;
            lead_left[at] -= if is_weight { size } else { 0 };
        }
        prefetches.push(prefetch(gap, at));
    }
    prefetches
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::moves::Dropped;
    use super::super::ranking::order;
    use super::*;

    fn plan(record: &PassRecord, base: Bytes, limit: Bytes) -> Plan {
        super::plan(record.clone(), &order(record, None), base, limit, Ending::PLAIN)
    }

    #[test]
    fn the_earliest_layers_leave_and_return_as_soon_as_there_is_room() {
        let plan = plan(&PassRecord::stack(&[10; 8]), Bytes(100), Bytes(160));
        assert_eq!(plan.write_backs, [(0, 1), (1, 1)].into_iter().collect());
        assert!(plan.prefetches.iter().map(|p| (p.at, p.slot)).eq([(9, 1), (10, 0)]));
    }

    #[test]
    fn a_copy_starts_in_the_first_gap_after_the_last_write() {
        let mut record = PassRecord::stack(&[10; 8]);
        let first = record.gaps[0];
        record.slots[0].habit = Habit::Made;
        // Accesses 0 and 4 write it, and 2, 6 and 8 read it.
        record.writes = vec![(0, 0), (4, 0)];
        let gap = |nth: usize| Gap {
            after_accesses: nth as u32,
            start: nth * 2 - 1,
            end: nth * 2,
            ..first
        };
        record.gaps = (1..=5).map(gap).collect();
        let early = |leaves: &[u32]| {
            let write_backs = leaves.iter().map(|&gap| (0, gap)).collect();
            let mut plan = Plan { record: record.clone(), write_backs, ..Plan::default() };
            copy_early(&mut plan);
            plan.early_copies.into_iter().map(|(_, gap)| gap).collect::<Vec<_>>()
        };
        assert_eq!([early(&[5]), early(&[2]), early(&[3, 5])], [vec![3], vec![1], vec![]]);
    }

    #[test]
    fn a_large_object_makes_a_small_one_needless() {
        let plan = plan(&PassRecord::stack(&[1, 50, 10, 10]), Bytes::ZERO, Bytes(60));
        assert_eq!(plan.write_backs.len(), 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn following_a_plan_keeps_the_limit(sizes in prop::collection::vec(1..50u64, 2..40), limit in 50..900u64) {
            let record = PassRecord::stack(&sizes);
            let plan = plan(&record, Bytes::ZERO, Bytes(limit));
            prop_assert!(plan.fits);
            for (interval, demand) in record.demand.iter().enumerate() {
                let absent = plan.prefetches.iter().filter(|p| (p.slot + 1..p.at).contains(&interval));
                prop_assert!(demand.0 - absent.map(|p| sizes[p.slot]).sum::<u64>() <= limit);
            }
            let moved: u64 = plan.write_backs.iter().map(|&(slot, _)| sizes[slot]).sum();
            prop_assert!(moved < sizes.iter().sum::<u64>().saturating_sub(limit) + 50);
        }
    }

    #[test]
    fn room_is_due_even_for_an_activation_that_the_plan_keeps() {
        let mut plan = plan(&PassRecord::stack(&[10; 5]), Bytes::ZERO, Bytes(50));
        assert!(plan.prefetches.is_empty());
        assert_eq!(plan.fetched_between(5, 8), [3, 2].into_iter().collect());
        let (size, scratch, cost) = (Bytes(10), Bytes::ZERO, Default::default());
        plan.drops.push(Dropped { needed: 7, slot: 2, size, scratch, cost });
        assert_eq!(plan.fetched_between(5, 8), [3].into_iter().collect());
    }
}
