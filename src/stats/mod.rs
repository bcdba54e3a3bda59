//! What the runtime has done, as plain data.

pub(crate) mod curve;
mod numa;
pub(crate) mod recent;
mod summary;

use serde::Serialize;

use crate::Bytes;
pub use numa::{NodeStats, NumaStats};
pub use recent::{Crossing, Recent};

/// A snapshot of a runtime's figures. It displays as a short summary.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// `cuda`, `cpu` or `sim`.
    pub backend: &'static str,
    /// The hardware, for people.
    pub hardware: String,
    /// The policy's name.
    pub policy: String,
    /// Whether the card has room for a larger budget.
    pub budget_can_grow: bool,
    /// The budgeted tier.
    pub fast: TierStats,
    /// The host tier.
    pub slow: TierStats,
    /// The nodes, on a CPU with several kinds of memory.
    pub numa: Option<NumaStats>,
    /// Calls of [`Runtime::step`](crate::Runtime::step).
    pub steps: u64,
    /// The passes that had a backward.
    pub passes: u64,
    /// The `unified` tier and other GPUs, where they are configured.
    pub others: Vec<TierStats>,
    /// Bytes copied, in both directions.
    pub bytes_moved: Bytes,
    /// Bytes copied to the slow tier.
    pub bytes_written_back: Bytes,
    /// Bytes copied to the fast tier.
    pub bytes_fetched: Bytes,
    /// Of `bytes_moved`, those that moved only when they or their room were needed.
    pub bytes_on_demand: Bytes,
    /// Bytes served from the slow tier because no room could be made in the fast one.
    pub bytes_spilled: Bytes,
    /// Bytes that PyTorch's operators read or made in the slow tier, counted at each use.
    pub bytes_across_link: Bytes,
    /// The most that the job would have held with no budget.
    pub bytes_needed: Bytes,
    /// Bytes that were dropped and computed again.
    pub bytes_recomputed: Bytes,
    /// Bytes of results that were computed in tiles, and never existed whole.
    pub bytes_tiled: Bytes,
    /// Bytes of weights that came to the fast tier compressed, counted at their full size.
    pub bytes_compressed: Bytes,
    /// New mappings made to join scattered pages.
    pub remaps: u64,
    /// Requests refused because no tier had room.
    pub out_of_memory: u64,
    /// The job's waits for copies.
    pub stalls: Latency,
    /// The copies to the slow tier.
    pub write_backs: Latency,
    /// The copies to the fast tier.
    pub fetches: Latency,
    /// What the plans of the latest step were expected to take, if all its work had been timed.
    pub forecast: Option<Forecast>,
    /// The latest steps, once there have been two.
    pub recent: Option<Recent>,
    /// The sites of saved objects, hottest first.
    pub sites: Vec<SiteStats>,
}

/// A predicted time, in seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, derive_more::Add)]
#[non_exhaustive]
pub struct Forecast {
    /// The sum of the others.
    pub seconds: f64,
    /// The job's own work, which is what it would take with no budget.
    pub compute: f64,
    /// Computing dropped objects again.
    pub rebuilding: f64,
    /// What the copies cost the job.
    pub copying: f64,
    /// The device's waits for the host to queue work.
    pub queueing: f64,
}

impl Forecast {
    pub(crate) fn new(compute: f64, rebuilding: f64, copying: f64, queueing: f64) -> Self {
        let seconds = compute + rebuilding + copying + queueing;
        Self { seconds, compute, rebuilding, copying, queueing }
    }
}

/// One tier's figures.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TierStats {
    /// `device`, `hbm`, `host`, `unified` or `peer`.
    pub name: &'static str,
    /// The most that it may take.
    pub budget: Bytes,
    /// The budget, less what other processes hold of it.
    pub capacity: Bytes,
    /// The number of blocks.
    pub blocks: Gauge,
    /// The bytes in blocks.
    pub used: Gauge,
    /// The bytes mapped or pinned.
    pub reserved: Gauge,
}

/// A quantity that rises and falls.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Gauge {
    /// Its value now.
    pub current: u64,
    /// Its highest value ever.
    pub high_water: u64,
    /// Its highest value since the peaks were reset.
    pub peak: u64,
    /// All that was added since the totals were reset.
    pub added: u64,
    /// All that was removed since the totals were reset.
    pub removed: u64,
}

impl Gauge {
    pub(crate) fn add(&mut self, amount: u64) {
        self.current += amount;
        self.added += amount;
        self.peak = self.peak.max(self.current);
        self.high_water = self.high_water.max(self.current);
    }

    pub(crate) fn remove(&mut self, amount: u64) {
        self.current -= amount;
        self.removed += amount;
    }
}

/// How long something took, in seconds. What is still in flight is not counted yet.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// How often it happened.
    pub count: u64,
    /// The total.
    pub seconds: f64,
    /// The median.
    pub p50: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The longest.
    pub max: f64,
}

/// How one site's saved objects are used. A pass is one forward and its backward.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SiteStats {
    /// The name given to [`Runtime::site`](crate::Runtime::site).
    pub name: String,
    /// Saves and fetches.
    pub accesses: u64,
    /// The bytes saved in the latest pass.
    pub bytes_per_pass: Bytes,
    /// The bytes copied, in both directions.
    pub bytes_moved: Bytes,
    /// The mean time that an object is unused before a fetch, in passes; `None` if none was ever fetched.
    pub idle: Option<f64>,
    /// The mean lifetime, in passes; `None` if nothing has died yet.
    pub lifetime: Option<f64>,
}

/// Replaces the control characters in a name, which a terminal would obey.
fn printable(name: &str) -> String {
    name.replace(char::is_control, "\u{fffd}")
}
