//! The runtime's statistics.

use super::{Runtime, State};
use crate::heap::Usage;
use crate::stats::{Gauge, Stats, TierStats};

impl Runtime {
    /// The figures so far.
    pub fn stats(&self) -> Stats {
        let (state, spec) = (self.state.lock(), self.backend.spec());
        let State { fast, slow, engine, counts, .. } = &*state;
        let tier = |name, budget, capacity, Usage { blocks, used, reserved }| TierStats {
            name,
            budget,
            capacity,
            blocks,
            used,
            reserved,
        };
        Stats {
            backend: spec.kind,
            hardware: spec.name.clone(),
            policy: state.policy_name.clone(),
            budget_can_grow: state.can_grow(),
            fast: tier(spec.fast_name, fast.budget(), fast.capacity(), fast.usage),
            slow: tier("host", slow.budget(), slow.budget(), slow.usage),
            numa: state.levels.as_ref().map(|levels| levels.stats.clone()),
            steps: counts.steps,
            passes: counts.passes,
            others: slow.others(),
            bytes_moved: engine.bytes_moved(),
            bytes_written_back: engine.outbound.bytes,
            bytes_fetched: engine.inbound.bytes,
            bytes_on_demand: counts.on_demand,
            bytes_spilled: counts.spilled,
            bytes_across_link: counts.across_link,
            bytes_needed: counts.needed,
            bytes_recomputed: counts.recomputed,
            bytes_tiled: counts.tiled,
            bytes_compressed: counts.compressed,
            remaps: fast.remaps(),
            out_of_memory: counts.out_of_memory,
            stalls: engine.stalls(),
            write_backs: engine.outbound.latency(),
            fetches: engine.inbound.latency(),
            forecast: state.forecasts.latest_step,
            recent: state.recent(),
            sites: state.sites.report(),
        }
    }

    /// Sets each [`Gauge::peak`] to its current value.
    pub fn reset_peaks(&self) {
        self.reset(|gauge| gauge.peak = gauge.current);
    }

    /// Sets each [`Gauge::added`] and [`Gauge::removed`] to zero.
    pub fn reset_totals(&self) {
        self.reset(|gauge| (gauge.added, gauge.removed) = (0, 0));
    }

    fn reset(&self, reset: impl FnMut(&mut Gauge)) {
        let State { fast, slow, .. } = &mut *self.state.lock();
        fast.usage.gauges().into_iter().chain(slow.usage.gauges()).for_each(reset);
    }
}
