//! Chooses the saved objects to drop and rebuild, cheapest first, and leaves the rest to copies.

use super::moves::Dropped;
use super::profile::MemoryProfile;
use crate::Bytes;
use crate::policy::halo::record::{Gap, PassRecord, Rebuild};
use crate::timing::Cost;

/// The cost of copying a byte out and back, relative to the link's time for one byte: when compute overlaps
/// both copies (hidden), and when the job has to wait for them (exposed).
pub(crate) const HIDDEN_COPY: f64 = 0.06;
pub(crate) const EXPOSED_COPY: f64 = 1.5;
/// The most objects that one fetch may rebuild. The limit keeps planning linear in the number of objects.
pub(crate) const LONGEST_CHAIN: usize = 48;

/// The limits and preferences for choosing drops. Amounts are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Aims {
    /// How far the demand may rise above the base.
    pub room: i64,
    /// How much may be brought back ahead of its own fetch, as the input of a recipe.
    pub early: i64,
    /// The bytes of excess that are left to copies, except where rebuilding is cheaper even than
    /// a hidden copy.
    pub copied: i64,
    /// An object whose rebuild costs at least this is copied instead. The unit is that of `EXPOSED_COPY`.
    pub dearest: f64,
    /// Whether to drop the largest first. Where nearly all must go, small drops would use up `early`.
    pub largest_first: bool,
    /// The cost of a second of host time, relative to a second of device time.
    pub host_weight: f64,
}

struct Chooser<'a> {
    record: &'a PassRecord,
    rebuilds: &'a [Option<Rebuild>],
    /// The record's gaps, each cut short where a recipe first needs its object.
    gaps: Vec<Gap>,
    gaps_of_slot: Vec<Vec<usize>>,
    is_dropped: Vec<bool>,
    /// For each interval, the bytes left under the limit.
    left: MemoryProfile,
    /// For each interval, how many more bytes may be back before their own fetch.
    early_left: MemoryProfile,
}

impl Chooser<'_> {
    fn size(&self, gap: usize) -> i64 {
        self.record.slots[self.gaps[gap].slot].size.0 as i64
    }

    fn rebuild(&self, gap: usize) -> &Rebuild {
        self.rebuilds[self.gaps[gap].slot].as_ref().expect("a candidate has a recipe")
    }

    /// The gaps that rebuilding an object at access `needed` cuts short.
    fn cut_by(&self, gap: usize, needed: usize) -> Vec<usize> {
        let inputs = self.rebuild(gap).inputs.iter().flat_map(|&slot| &self.gaps_of_slot[slot]);
        let spans = |&gap: &usize| self.gaps[gap].start < needed && needed < self.gaps[gap].end;
        inputs.copied().filter(spans).collect()
    }

    /// The intervals in which a dropped object takes no memory. It is rebuilt in the last one of its gap.
    fn absence(&self, gap: usize) -> std::ops::Range<usize> {
        self.gaps[gap].start..self.gaps[gap].end - 1
    }

    /// Adds (`sign` is 1) or removes (-1) the effect of dropping an object for its gap's current length.
    fn count(&mut self, gap: usize, sign: i64) {
        let bytes = sign * self.size(gap);
        self.left.add(self.absence(gap), bytes);
        self.early_left.add(self.gaps[gap].end..self.record.gaps[gap].end, -bytes);
    }

    fn set_end(&mut self, gap: usize, end: usize) {
        let old = std::mem::replace(&mut self.gaps[gap].end, end);
        self.gaps[gap].fetched = self.record.gaps[gap].fetched || end < self.record.gaps[gap].end;
        if self.is_dropped[gap] {
            let (from, to) = (old.min(end), old.max(end));
            let freed = if end < old { -self.size(gap) } else { self.size(gap) };
            self.left.add(from - 1..to - 1, freed);
            self.early_left.add(from..to, freed);
        }
    }

    /// Drops an object, unless that would bring too much back early.
    fn try_to_drop(&mut self, gap: usize) -> bool {
        self.is_dropped[gap] = true;
        self.count(gap, 1);
        let needed = self.gaps[gap].end;
        let (mut rebuilt, mut old_ends, mut chain) = (vec![gap], Vec::new(), 0);
        while let Some(user) = rebuilt.pop_if(|_| chain < LONGEST_CHAIN) {
            chain += 1;
            for cut in self.cut_by(user, needed) {
                old_ends.push((cut, self.gaps[cut].end));
                self.set_end(cut, needed);
                rebuilt.extend((cut != user && self.is_dropped[cut]).then_some(cut));
            }
        }
        let fits = rebuilt.is_empty() && self.early_left.min(needed..self.early_left.len()) >= 0;
        if !fits {
            old_ends.into_iter().rev().for_each(|(gap, end)| self.set_end(gap, end));
            self.keep(gap);
        }
        fits
    }

    fn keep(&mut self, gap: usize) {
        self.count(gap, -1);
        self.is_dropped[gap] = false;
    }
}

/// Returns the drops in order of need, and the record as it would be with them, from which
/// copies are planned.
/// `link` is in bytes a second.
pub(crate) fn choose(
    record: &PassRecord,
    rebuilds: &[Option<Rebuild>],
    Aims { room, early, copied, dearest, largest_first, host_weight }: Aims,
    link: f64,
) -> (Vec<Dropped>, PassRecord) {
    let ceiling = record.base.0 as i64 + room;
    let mut gaps_of_slot = vec![Vec::new(); record.slots.len()];
    record.gaps.iter().enumerate().for_each(|(index, gap)| gaps_of_slot[gap.slot].push(index));
    // A recipe lasts until the first fetch.
    let first_gaps = gaps_of_slot
        .iter()
        .zip(rebuilds)
        .filter_map(|(gaps, rebuild)| rebuild.as_ref().and(gaps.first().copied()));
    let mut candidates: Vec<usize> = first_gaps.collect();
    let mut chooser = Chooser {
        record,
        rebuilds,
        gaps: record.gaps.clone(),
        gaps_of_slot,
        is_dropped: vec![false; record.gaps.len()],
        left: MemoryProfile::new(
            record.demand.iter().map(|demand| ceiling - demand.0 as i64).collect(),
        ),
        early_left: MemoryProfile::new(vec![early; record.demand.len()]),
    };

    let weighed = |chooser: &Chooser<'_>, gap, host_weight: f64| {
        let Cost { device, host } = chooser.rebuild(gap).cost;
        (device + host * host_weight) * link / chooser.size(gap) as f64
    };
    let cost = |chooser: &Chooser<'_>, gap| weighed(chooser, gap, host_weight);
    // The excess that is better left to copies than covered by dropping this object.
    let copied = |chooser: &Chooser<'_>, gap| match cost(chooser, gap) {
        ..HIDDEN_COPY => 0,
        _ => copied,
    };

    candidates.retain(|&gap| weighed(&chooser, gap, 0.0) < dearest);
    // Rounded to `f32`, so that equal objects of different layers tie and keep their order.
    let rounded = |gap| cost(&chooser, gap) as f32;
    candidates.sort_by(|&a, &b| rounded(a).total_cmp(&rounded(b)));
    if largest_first {
        candidates.sort_by_key(|&gap| -chooser.size(gap));
    }
    candidates.retain(|&gap| {
        chooser.left.min(chooser.absence(gap)) < -copied(&chooser, gap) && chooser.try_to_drop(gap)
    });
    // A large object chosen late may have made a smaller one needless.
    for &gap in candidates.iter().rev() {
        if chooser.left.min(chooser.absence(gap)) >= chooser.size(gap) - copied(&chooser, gap) {
            chooser.keep(gap);
        }
    }
    candidates.retain(|&gap| chooser.is_dropped[gap]);
    finish(chooser, &candidates, ceiling)
}

fn finish(chooser: Chooser<'_>, chosen: &[usize], ceiling: i64) -> (Vec<Dropped>, PassRecord) {
    let dropped = |&gap: &usize| {
        let Gap { end: needed, slot, .. } = chooser.gaps[gap];
        let size = chooser.record.slots[slot].size;
        let &Rebuild { cost, peak, .. } = chooser.rebuild(gap);
        let scratch = peak.saturating_sub(size);
        Dropped { needed, slot, size, scratch, cost }
    };
    let mut drops: Vec<Dropped> = chosen.iter().map(dropped).collect();
    drops.sort_by_key(|dropped| (dropped.needed, dropped.slot));

    let Chooser { record, mut gaps, left, .. } = chooser;
    let early = gaps.iter().zip(&record.gaps).filter(|(now, before)| now.end < before.end);
    let mut fetches = record.fetches.clone();
    fetches.extend(early.map(|(gap, _)| (gap.end, gap.slot)));
    fetches.sort_by_key(|fetch| fetch.0);
    chosen.iter().for_each(|&gap| gaps[gap].end = gaps[gap].start);
    let mut demand: Vec<Bytes> =
        left.into_values().iter().map(|left| Bytes((ceiling - left).max(0) as u64)).collect();
    for together in drops.chunk_by(|a, b| a.needed == b.needed) {
        demand[together[0].needed - 1] +=
            together.iter().map(|dropped| dropped.scratch).max().unwrap_or_default();
    }
    (drops, PassRecord { demand, gaps, fetches, ..record.clone() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Chooses drops for a stack of objects of 10 bytes. The link moves one byte a second.
    fn dropped(rebuilds: &[Option<Rebuild>], limit: u64) -> (Vec<(usize, usize)>, PassRecord) {
        leaving_to_copies(0, rebuilds, limit)
    }

    fn leaving_to_copies(
        copied: i64,
        rebuilds: &[Option<Rebuild>],
        limit: u64,
    ) -> (Vec<(usize, usize)>, PassRecord) {
        let record = PassRecord::stack(&vec![10; rebuilds.len()]);
        let room = limit as i64;
        let aims = Aims {
            room,
            early: room / 8,
            copied,
            dearest: EXPOSED_COPY,
            largest_first: false,
            host_weight: 0.0,
        };
        let (drops, rest) = choose(&record, rebuilds, aims, 1.0);
        (drops.iter().map(|dropped| (dropped.slot, dropped.needed)).collect(), rest)
    }

    fn rebuild(seconds: f64, inputs: &[usize]) -> Option<Rebuild> {
        Some(Rebuild {
            cost: Cost { device: seconds, host: 0.0 },
            peak: Bytes(10),
            inputs: inputs.to_vec(),
        })
    }

    #[test]
    fn the_cheapest_go_and_only_as_many_as_needed() {
        let rebuilds: Vec<_> =
            (0..12).map(|slot| rebuild([0.3, 0.1, 0.2][slot % 3], &[])).collect();
        let (drops, rest) = dropped(&rebuilds, 100);
        assert_eq!(drops, [(4, 19), (1, 22)]);
        assert_eq!(rest.peak(), Bytes(100));
    }

    #[test]
    fn copies_take_what_the_forward_hides_and_what_is_too_dear() {
        let rebuilds: Vec<_> = (0..12).map(|_| rebuild(3.0, &[])).collect();
        assert_eq!(leaving_to_copies(23, &rebuilds, 100).0, []);
        assert_eq!(leaving_to_copies(23, &rebuilds, 70).0.len(), 3);
        let rebuilds: Vec<_> =
            (0..12).map(|slot| rebuild(16.0, &[]).filter(|_| slot == 0)).collect();
        assert_eq!(dropped(&rebuilds, 20).0, []);
    }

    #[test]
    fn an_input_is_back_when_its_user_is_rebuilt() {
        let mut rebuilds: Vec<_> = (0..40).map(|_| None).collect();
        (rebuilds[2], rebuilds[4]) = (rebuild(0.1, &[0]), rebuild(0.2, &[2]));
        let (drops, rest) = dropped(&rebuilds, 300);
        assert_eq!((drops, rest.gaps[0].end), (vec![(2, 75), (4, 75)], 75));
        let needed_then = rest.fetches.iter().filter(|fetch| fetch.0 == 75).map(|fetch| fetch.1);
        assert_eq!(needed_then.collect::<Vec<_>>(), [4, 0, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        /// Each recipe reads a slot not far back.
        #[test]
        fn what_a_rebuild_reads_or_yields_is_counted_from_then(
            ways in prop::collection::vec((0..3, 1..6usize, 0.01..1.0), 10..80),
            limit in 100..700u64,
        ) {
            let recipe = |(slot, &(way, back, seconds)): (usize, &(i32, usize, f64))| match way {
                0 | 1 => rebuild(seconds, slot.checked_sub(back).as_slice()),
                _ => None,
            };
            let rebuilds: Vec<_> = ways.iter().enumerate().map(recipe).collect();
            let (drops, rest) = dropped(&rebuilds, limit);
            let of = |slot: usize| rebuilds[slot].as_ref().unwrap();
            for &(slot, needed) in &drops {
                let is_back = |input| rest.fetches.iter().any(|it| it.1 == input && it.0 <= needed);
                prop_assert!(of(slot).inputs.iter().copied().all(is_back));
            }
        }
    }

    #[test]
    fn a_chain_is_cut_at_a_length_however_much_room_there_is() {
        let rebuilds: Vec<_> =
            (0..2000usize).map(|slot| rebuild(0.1, slot.checked_sub(1).as_slice())).collect();
        let (drops, _) = dropped(&rebuilds, 10_000);
        assert_eq!(drops.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len).max(), Some(LONGEST_CHAIN));
    }

    #[test]
    fn a_chain_is_cut_before_it_fills_the_budget() {
        let rebuilds: Vec<_> =
            (0..10_000usize).map(|slot| rebuild(0.1, slot.checked_sub(1).as_slice())).collect();
        let (drops, rest) = dropped(&rebuilds, 800);
        let longest = drops.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len).max();
        assert_eq!(longest, Some(11));
        assert!(rest.peak() < Bytes(10_000));
    }
}
