//! Which weights *stream*, that is, leave between their uses, when only some have to.
//!
//! If the same few weights leave in forward and in backward, the others never get a copy in the slow tier.
//! The fast tier is then nearly full throughout, so a prefetch can't start long before its use. The link
//! keeps up only if the streamed bytes are spread evenly over the forward's time, even where some layers have
//! far more weights for their work than others. Large weights go first, since each copy costs the host the
//! same.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::moves::Plan;
use super::ranking::tiny;
use crate::policy::halo::record::{Gap, Habit, Name, PassRecord};
use crate::timing::Cost;

/// The time until the last weight's first use is cut into this many equal parts, called *spells*.
const SPELLS: usize = 16;

/// An order of gaps that sends few weights away. `costs` has the job's work in each interval, and `plan`
/// makes the plan for an order.
pub(super) fn with_few_weights(
    record: &PassRecord,
    usual: &[usize],
    costs: Option<&[Cost]>,
    plan: impl FnOnce(&[usize]) -> Plan,
) -> Vec<usize> {
    let in_turn = in_turn(record, usual, costs);
    let leaving: FxHashSet<usize> = plan(&in_turn).write_backs.iter().map(|gap| gap.0).collect();
    // Among the objects that leave anyway, the longest gaps save the most copies.
    let leaves = |index: &usize| leaving.contains(&record.gaps[*index].slot);
    usual
        .iter()
        .copied()
        .filter(leaves)
        .chain(in_turn.into_iter().filter(|it| !leaves(it)))
        .collect()
}

/// The `usual` order, with each weight's long gaps together, and the weights in the order in which they
/// should stream. Weights come before activations, whose copies out would slow the weights' copies in. Tiny
/// objects go last.
fn in_turn(record: &PassRecord, usual: &[usize], costs: Option<&[Cost]>) -> Vec<usize> {
    let tiny = tiny(record);
    let slot = |index: usize| record.slots[record.gaps[index].slot];
    let (mut order, last): (Vec<_>, Vec<_>) = usual.iter().partition(|&&it| slot(it).size >= tiny);
    let is_long = |&index: &usize| {
        let gap = &record.gaps[index];
        slot(index).habit == Habit::Read && (gap.end > gap.start + 1 || gap.wraps_from.is_some())
    };
    let is_saved = |&index: &usize| slot(index).habit == Habit::Saved;
    let mut gaps: Vec<usize> = order.iter().copied().filter(is_long).collect();
    let ranks = ranks(record, gaps.iter().map(|&index| &record.gaps[index]), costs);
    gaps.sort_by_key(|&index| (ranks[record.gaps[index].slot], record.gaps[index].slot));
    gaps.extend(order.iter().copied().filter(is_saved));
    let places = order.iter_mut().filter(|it| is_long(it) || is_saved(it));
    places.zip(gaps).for_each(|(place, gap)| *place = gap);
    order.extend(last);
    order
}

/// Each slot's rank for streaming: the bytes of the weights ahead of it in its spell, plus half of its own.
/// The weights below any given rank then take about the same bytes from every spell.
fn ranks<'a>(
    record: &PassRecord,
    gaps: impl Iterator<Item = &'a Gap>,
    costs: Option<&[Cost]>,
) -> Vec<u64> {
    let mut times = vec![0.0];
    for interval in 0..record.demand.len() {
        times.push(times[interval] + costs.map_or(1.0, |costs| costs[interval].device));
    }
    // A gap that begins with the pass ends at the first use, and any other begins at or after that.
    let first_use = |gap: &Gap| if gap.after_accesses == 0 { gap.end } else { gap.start };
    let mut weights: Vec<_> = gaps.map(|gap| (gap.slot, first_use(gap))).collect();
    weights.sort_unstable();
    weights.dedup_by_key(|it| it.0);
    let length = weights.iter().map(|it| times[it.1]).fold(f64::MIN_POSITIVE, f64::max);
    // Hashing by the golden ratio spreads weights of similar size evenly over a spell, the same in every
    // plan.
    weights.sort_by_key(|&(slot, _)| {
        let slot = record.slots[slot];
        let id = if let Name::Bound(id) = slot.name { id.0 as u32 } else { 0 };
        (Reverse(slot.size.0.checked_ilog2()), id.wrapping_mul(0x9e37_79b9))
    });
    let (mut ranks, mut streamed) = (vec![0; record.slots.len()], [0; SPELLS]);
    for (slot, first_use) in weights {
        let spell = (times[first_use] / length * SPELLS as f64) as usize;
        let (bytes, size) = (&mut streamed[spell.min(SPELLS - 1)], record.slots[slot].size.0);
        ranks[slot] = *bytes + size / 2;
        *bytes += size;
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::super::ending::Ending;
    use super::super::{copies, ranking};
    use super::*;
    use crate::{Bytes, ObjectId};

    /// A pass that reads weights of these sizes in order and then in reverse. Each adds a KiB of activations.
    fn reading(sizes: &[Bytes]) -> PassRecord {
        let mut record = PassRecord::stack(&vec![1 << 10; sizes.len()]);
        let (length, usual) = (record.demand.len(), record.gaps[0]);
        (record.base, record.fetches) = (sizes.iter().copied().sum(), Vec::new());
        record.demand.iter_mut().for_each(|demand| *demand += record.base);
        for (slot, (known, &size)) in record.slots.iter_mut().zip(sizes).enumerate() {
            (known.size, known.habit) = (size, Habit::Read);
            known.name = Name::Bound(ObjectId(slot as u64));
            let (idle, wraps_from) = (slot as u64 * 2, Some((length - slot, 2)));
            let gap =
                Gap { slot, after_accesses: 0, start: 0, end: slot, idle, wraps_from, ..usual };
            record.gaps.extend((slot > 0).then_some(gap));
        }
        record
    }

    /// The weights that leave under `limit`, if every interval takes the same time.
    fn streamed(sizes: &[Bytes], limit: Bytes) -> FxHashSet<usize> {
        let record = reading(sizes);
        let plan =
            |order: &_| copies::plan(record.clone(), order, record.base, limit, Ending::PLAIN);
        let plan = plan(&with_few_weights(&record, &ranking::order(&record, None), None, plan));
        assert!(plan.fits);
        plan.write_backs.iter().map(|gap| gap.0).collect()
    }

    #[test]
    fn the_excess_streams_evenly_where_the_first_layers_have_most_of_the_weights() {
        let sizes = [12, 4, 4, 4].map(|mib| [Bytes::mib(mib); 160]).concat();
        let mut quarters = [0; 4];
        for slot in streamed(&sizes, Bytes::mib(2240)) {
            quarters[slot / 160] += sizes[slot].0 >> 20;
        }
        assert!(quarters.iter().all(|it| (360..460).contains(it)), "{quarters:?}");
    }

    #[test]
    fn large_weights_stream_before_small_ones_and_tiny_ones_stay() {
        let sizes = [Bytes::mib(16), Bytes::mib(2), Bytes::mib(2), Bytes::kib(64)].repeat(128);
        let smallest = |limit| streamed(&sizes, limit).into_iter().map(|slot| sizes[slot]).min();
        assert_eq!(smallest(Bytes::mib(1500)), Some(Bytes::mib(16)));
        assert_eq!(smallest(Bytes::mib(300)), Some(Bytes::mib(2)));
    }
}
