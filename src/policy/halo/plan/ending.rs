//! Keeps the link free for what comes in during an optimizer's step.
//!
//! The step waits only for inbound copies, which lose a third of their speed during an outbound one. So state
//! that there is room for until the pass ends is written back in the next pass. Gradients can add to that
//! room: if written back during backward, each leaves with no transfer once the optimizer has read it.

use std::cmp::Reverse;

use super::moves::Plan;
use super::profile::MemoryProfile;
use crate::Bytes;
use crate::policy::halo::record::{Gap, Habit, PassRecord};

/// How a plan ends its pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    /// State leaves as soon as the optimizer has updated it.
    Eager,
    /// State stays where there is room, and this share of the gradients leaves to make more.
    Lazy { gradients: f64 },
}

impl Ending {
    pub const PLAIN: Self = Self::Lazy { gradients: 0.0 };

    /// Amends a plan that has `left` bytes of room in each interval and sends the `chosen` gaps away. Call
    /// it before scheduling prefetches, which would take all the room.
    pub fn apply(self, plan: &mut Plan, chosen: &[Gap], left: &mut MemoryProfile, spare: Bytes) {
        let Self::Lazy { gradients } = self else { return };
        let record = &plan.record;
        let size = |gap: &Gap| record.slots[gap.slot].size.0 as i64;

        let mut spent = if gradients > 0.0 { spent_gradients(record) } else { Vec::new() };
        let mut wanted = (spent.iter().map(size).sum::<i64>() as f64 * gradients) as i64;
        spent.retain(|gap| !plan.write_backs.contains(&(gap.slot, gap.after_accesses)));
        // Prefer a gradient that was away before, which has a copy; then the one that leaves earliest.
        let before = |gap: &Gap| (gap.slot, gap.after_accesses - 1);
        spent.sort_by_key(|gap| (!plan.write_backs.contains(&before(gap)), gap.start));
        for gap in spent {
            if wanted <= 0 {
                break;
            }
            wanted -= size(&gap);
            left.add(gap.start..gap.end, size(&gap));
            plan.early_copies.insert(before(&gap));
            plan.write_backs.insert((gap.slot, gap.after_accesses));
        }

        let mut lasting: Vec<_> =
            chosen.iter().filter_map(|it| Some((it.wraps_from?, it))).collect();
        lasting.sort_by_key(|it| Reverse(it.0));
        for ((start, accesses), gap) in lasting {
            let rest = start..left.len();
            if accesses > 0
                && record.slots[gap.slot].habit == Habit::Updated
                && left.min(rest.clone()) >= size(gap) + spare.0 as i64
            {
                left.add(rest, -size(gap));
                plan.write_backs.remove(&(gap.slot, accesses));
            }
        }
    }
}

/// The last gaps of the objects that the pass made, that outlive it, and whose last access was a read.
/// Typically they are gradients that the optimizer has read.
pub(crate) fn spent_gradients(record: &PassRecord) -> Vec<Gap> {
    let is_spent = |gap: &&Gap| {
        let slot = &record.slots[gap.slot];
        let is_left_over = slot.habit == Habit::Made && slot.lifetime.is_none();
        is_left_over && !slot.was_last_written && !gap.fetched && gap.after_accesses > 0
    };
    record.gaps.iter().filter(is_spent).copied().collect()
}
