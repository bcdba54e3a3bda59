//! Watching the memory: how it is used, and where the kernel has really put it. The lock is not
//! held meanwhile, so an object may be gone by the time that its result is in.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::backend::numa::NodeChain;
use crate::backend::numa::samplers::Sampler;
use crate::policy::Need;
use crate::runtime::State;
use crate::units::Span;
use crate::{Bytes, ObjectId};

/// One round of sampling, after which the policy may ask for moves.
pub(super) fn sample(state: &Mutex<State>, sampler: &mut dyn Sampler) {
    let (ids, spans, fast): (Vec<ObjectId>, Vec<Span>, Bytes) = {
        let mut state = state.lock();
        let capacity = state.fast.capacity();
        let extents = &state.parts().0.extents;
        if extents.iter().all(|extent| extent.level == 0) {
            return;
        }
        let (ids, spans) = extents.iter().filter_map(|e| Some((e.owner?, e.span))).unzip();
        (ids, spans, capacity.min(extents.live(0) + extents.room(0)))
    };
    let fast_share = fast.0 as f64 / spans.iter().map(|span| span.len.0 as f64).sum::<f64>();
    let readings = sampler.sample(&spans, fast_share);
    let state = &mut *state.lock();
    state.parts().0.stats.samples += 1;
    // Ignore a round with no use at all: the job may only be waiting for its data.
    if !readings.iter().flatten().any(|&reading| reading > 0.0) {
        return;
    }
    for (id, reading) in ids.into_iter().zip(readings) {
        let Some((reading, extent)) = reading.zip(state.extent(id)) else { continue };
        extent.score.add(reading);
        // For an object without hints, samples are the only sign of use that policies like `lru` get.
        if let Ok(object) = state.objects.get_mut(id)
            && (object.site.is_none() && reading > 0.0)
        {
            object.last_access = state.clock;
        }
    }
    // The policy counts on the room that it sees, which the queued moves will change.
    if !state.parts().0.extents.iter().any(|extent| extent.is_moving) {
        let mut moves = Vec::new();
        state.ask(Need::Use, |policy, view| policy.rebalance(view, &mut moves));
        state.queue_moves(moves);
    }
}

/// Asks the kernel where the pages are. That gives the figures and each level's capacity, and finds
/// the pages that it put elsewhere, as it does when a node is full.
pub(super) fn take_census(state: &Mutex<State>) {
    let shared = state.lock().parts().0.chain.clone();
    let Some(chain) = shared.nodes() else { return };
    let free_before: Vec<Bytes> = (0..chain.depth()).map(|level| chain.available(level)).collect();
    let (unit, ranges) = {
        let mut state = state.lock();
        let extents = &state.parts().0.extents;
        let owned = extents.iter().map(|extent| {
            (extent.span, extent.owner.filter(|_| !extent.is_moving).map(|id| (id, extent.level)))
        });
        let ranges: Vec<(Span, Option<(ObjectId, usize)>)> =
            owned.chain(extents.holes().map(|hole| (hole, None))).collect();
        (extents.unit(), ranges)
    };
    let (mut on_nodes, mut astray) = (BTreeMap::<u32, Bytes>::new(), Vec::new());
    for (span, owner) in ranges {
        for (node, bytes) in chain.census(span, unit) {
            *on_nodes.entry(node).or_default() += bytes;
            astray.extend(owner.filter(|&(_, level)| !chain.has(level, node)));
        }
    }
    // The job runs during the census, which may miss pages that it takes or frees meanwhile. Taken pages
    // still count as free before the census, and freed ones count as free after it. So use the larger figure.
    let capacity = |level: usize| {
        let ours = on_nodes.iter().filter(|&(&node, _)| chain.has(level, node));
        ours.map(|(_, &bytes)| bytes).sum::<Bytes>()
            + free_before[level].max(chain.available(level))
    };
    let capacities: Vec<Bytes> = (0..chain.depth()).map(capacity).collect();
    for (node, bytes) in chain.fixed().into_iter().flat_map(|span| chain.census(span, unit)) {
        *on_nodes.entry(node).or_default() += bytes;
    }

    let state = &mut *state.lock();
    let levels = state.parts().0;
    for (level, capacity) in capacities.into_iter().enumerate() {
        levels.extents.set_capacity(level, capacity);
    }
    for node in &mut levels.stats.nodes {
        node.resident = on_nodes.get(&node.id).copied().unwrap_or_default();
        node.high_water = node.high_water.max(node.resident);
    }
    _ = state.fast.recheck_capacity();
    for (id, level) in astray {
        if state.extent(id).is_some_and(|extent| extent.level == level) {
            state.move_soon(id, level);
            state.extent(id).into_iter().for_each(|extent| extent.is_mixed = true);
        }
    }
}
