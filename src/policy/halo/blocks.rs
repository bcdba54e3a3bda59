//! Rebuilding by whole blocks: when to try it, and how it looks to the chooser of drops.

use rustc_hash::{FxHashMap, FxHashSet};

use super::book::Book;
use super::drops::Rebuild;
use super::trace::Trace;
use crate::timing::Cost;
use crate::{Bytes, Forecast, Kind};

/// Blocks run the job's own code twice, so they are tried only if operators can't rebuild one part
/// in this many of the activations, and the budget costs this share of the time.
const STUCK_PART: u64 = 4;
const NOTICEABLE: f64 = 0.02;

/// For a pass that does not fit as it is.
pub(super) fn are_worth_trying(trace: &Trace, book: &Book, forecast: Option<Forecast>) -> bool {
    if forecast.is_some_and(|it| it.seconds - it.compute < it.compute * NOTICEABLE) {
        return false;
    }
    let saved = || trace.slots.iter().filter(|it| it.kind == Kind::Activation && it.was_fetched);
    let stuck: Bytes = saved().filter(|it| book.lacks_operators(it.name)).map(|it| it.size).sum();
    stuck * STUCK_PART > saved().map(|it| it.size).sum()
}

/// For each slot, its block's rebuild or else its operators'. With `keeps_cheap`, operators also
/// keep those for which they take less time, byte for byte.
///
/// A run stops at the last object that is wanted of it, so a block's objects share its cost by size.
pub(super) fn mixed_in(
    trace: &Trace,
    by_operators: &[Option<Rebuild>],
    by_block: &[Option<Rebuild>],
    keeps_cheap: bool,
) -> Vec<Option<Rebuild>> {
    let mut blocks: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for (slot, rebuild) in by_block.iter().enumerate() {
        rebuild.iter().for_each(|it| blocks.entry(it.block).or_default().push((slot, it)));
    }
    let mut mixed = by_operators.to_vec();
    let size = |slot: usize| trace.slots[slot].size;
    for mut members in blocks.into_values() {
        let device: f64 = members.iter().map(|(_, it)| it.cost.device).sum();
        let host: f64 = members.iter().map(|(_, it)| it.cost.host).sum();
        let all: Bytes = members.iter().map(|&(slot, _)| size(slot)).sum();
        let peak = members.iter().map(|(_, it)| it.peak).max().unwrap_or_default();
        members.retain(|&(slot, _)| {
            let in_block = device * size(slot).0 as f64 / all.0 as f64;
            !(keeps_cheap && mixed[slot].as_ref().is_some_and(|it| it.cost.device < in_block))
        });
        let left: Bytes = members.iter().map(|it| size(it.0)).sum();
        for (slot, rebuild) in members {
            let share = size(slot).0 as f64 / left.0 as f64;
            let cost = Cost { device: device * share, host: host * share };
            mixed[slot] = Some(Rebuild { cost, peak, ..rebuild.clone() });
        }
    }
    keep_apart(&mut mixed, by_block);
    mixed
}

/// A block whose input came from the block before would bring that one back with it, and so on.
/// Such an input is left to copies.
fn keep_apart(rebuilds: &mut [Option<Rebuild>], by_block: &[Option<Rebuild>]) {
    let starts_a_block: FxHashSet<usize> =
        by_block.iter().flatten().flat_map(|it| it.inputs.iter().copied()).collect();
    let mut runs_a_block = vec![false; rebuilds.len()];
    for (slot, rebuild) in rebuilds.iter_mut().enumerate() {
        let Some(Rebuild { block, inputs, .. }) = rebuild else { continue };
        let needs_one = inputs.iter().any(|&input| runs_a_block[input]);
        if needs_one && block.is_none() && starts_a_block.contains(&slot) {
            *rebuild = None;
        } else {
            runs_a_block[slot] = needs_one || block.is_some();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rebuild(block: Option<u64>, device: f64, peak: u64) -> Option<Rebuild> {
        Some(Rebuild {
            block,
            cost: Cost { device, host: 0.0 },
            peak: Bytes(peak),
            inputs: vec![0],
        })
    }

    /// Slot 0 is the block's input. The last slot was fetched first, so its trial ran the block.
    fn mixed(keeps_cheap: bool) -> Vec<(Option<u64>, f64, u64, Vec<usize>)> {
        let trace = Trace::stack(&[10, 10, 40, 30]);
        let by_operators = [None, rebuild(None, 5.0, 10), rebuild(None, 1.0, 40), None];
        let by_block =
            [None, rebuild(Some(7), 0.0, 10), rebuild(Some(7), 0.0, 40), rebuild(Some(7), 8.0, 85)];
        let mixed = mixed_in(&trace, &by_operators, &by_block, keeps_cheap).into_iter().flatten();
        mixed.map(|it| (it.block, it.cost.device, it.peak.0, it.inputs)).collect()
    }

    #[test]
    fn a_blocks_objects_share_its_cost() {
        let block = Some(7);
        assert_eq!(
            mixed(false),
            [(block, 1.0, 85, vec![0]), (block, 4.0, 85, vec![0]), (block, 3.0, 85, vec![0])]
        );
        assert_eq!(
            mixed(true),
            [(block, 2.0, 85, vec![0]), (None, 1.0, 40, vec![0]), (block, 6.0, 85, vec![0])]
        );
    }

    #[test]
    fn no_block_brings_back_the_one_before() {
        // Two blocks, each of an input and two objects, and then their result.
        let trace = Trace::stack(&[10; 7]);
        let from = |block, input| {
            rebuild(block, if block.is_some() { 9.0 } else { 1.0 }, 10)
                .map(|it| Rebuild { inputs: vec![input], ..it })
        };
        let by_operators = [0, 1, 2, 3, 4, 5, 6]
            .map(|slot: usize| from(None, slot.checked_sub(1)?).filter(|_| slot % 3 != 1));
        let by_block = [0, 1, 2, 3, 4, 5, 6]
            .map(|slot| from(Some(slot as u64 / 3), slot / 3 * 3).filter(|_| slot % 3 != 0));
        for keeps_cheap in [false, true] {
            let mixed = mixed_in(&trace, &by_operators, &by_block, keeps_cheap);
            let kept: Vec<_> = (0..7).filter(|&slot| mixed[slot].is_none()).collect();
            assert_eq!(kept, [0, 3]);
        }
    }
}
