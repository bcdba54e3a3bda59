//! Lasting objects that a rebuild reads after the pass's last use of them.
//!
//! An example is a frozen weight that is cast or dequantized: backward uses only the result. A record lists
//! no access for such a *reread*, since the record would then depend on its plan. So the plan splits the gap.

use std::collections::BTreeMap;

use super::moves::{Dropped, Reread};
use crate::policy::halo::record::{Gap, PassRecord, Rebuild};

/// Splits the gaps of `record` that `drops` interrupt. Returns the rereads, earliest first, and `order`
/// with each new gap behind the one that it was part of.
pub(super) fn split(
    record: &mut PassRecord,
    drops: &[Dropped],
    rebuilds: &[Option<Rebuild>],
    order: &[usize],
) -> (Vec<Reread>, Vec<usize>) {
    let mut reads = BTreeMap::<usize, Vec<usize>>::new();
    for dropped in drops {
        for &input in rebuilds[dropped.slot].iter().flat_map(|it| &it.inputs) {
            reads.entry(input).or_default().push(dropped.needed);
        }
    }
    let (mut rereads, mut longer) = (Vec::new(), Vec::with_capacity(order.len()));
    for &index in order {
        longer.push(index);
        let gap @ Gap { slot, .. } = record.gaps[index];
        let Some(((start, accesses), reads)) = gap.wraps_from.zip(reads.get(&slot)) else {
            continue;
        };
        let late = &reads[reads.partition_point(|&it| it <= start)..];
        let (Some(&first), Some(&last)) = (late.first(), late.last()) else { continue };
        record.gaps[index].wraps_from = Some((last + 1, accesses + 1));
        longer.push(record.gaps.len());
        let (end, after_accesses) = (first, accesses);
        record.gaps.push(Gap {
            start,
            end,
            after_accesses,
            fetched: true,
            wraps_from: None,
            ..gap
        });
        rereads.push(Reread { last, slot });
    }
    rereads.sort();
    (rereads, longer)
}
