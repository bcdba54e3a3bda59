//! Runs a trace through the real runtime, on a machine that has a clock but no memory.
//!
//! The smallest page is that of the machine that recorded the trace. For an imported trace it is a GPU's
//! 2 MiB, or less in proportion if the peak is under 1 GiB. With no budget the heap is compact. The capture
//! of a CUDA graph replays as ordinary allocations.

mod in_place;
mod machine;
mod outcome;
mod player;

use std::ops::ControlFlow;
use std::sync::Arc;

use machine::{ReplayMachine, UNLIMITED};
pub use outcome::{Outcome, Step};
use player::Player;

use crate::policy::Registry;
use crate::trace::Trace;
use crate::{Bytes, Config, Error, Result, Runtime, Size};

/// The events between two reports of progress.
const STRIDE: usize = 1 << 14;
/// A GPU's smallest page. An imported trace with a small peak gets smaller pages.
const GPU_PAGE: Bytes = Bytes::mib(2);
const LEAST_PAGE: Bytes = Bytes::kib(4);

/// The rules by which the fast tier's memory is handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Pool {
    /// halomem's own heap.
    #[default]
    Halomem,
    /// Umpire's QuickPool with a first block of this size: one pool for each class of lifetime.
    Quick(Size),
    /// halomem's heap on a CPU's NUMA nodes, where objects keep their addresses.
    Numa,
}

/// What says whether an allocation is permanent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetimes {
    /// The predictor that the configuration sets, as in a live run.
    #[default]
    Predicted,
    /// Nothing: all objects share one pool.
    Ignored,
    /// The true lifetimes, read ahead from the trace.
    Oracle,
}

/// The cost model, in bytes a second. The default is roughly an H200 on PCIe 5.
///
/// An object is written once when it is allocated. It is read at each save, fetch and use, or else
/// once before it is freed. A use that writes counts twice.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Speeds {
    /// The speed of an access to the fast tier.
    pub fast: Bytes,
    /// The speed of an access to the slow tier.
    pub slow: Bytes,
    /// The speed of copies, in each direction.
    pub link: Bytes,
}

impl Default for Speeds {
    fn default() -> Self {
        let gb = |count| Bytes(1_000_000_000) * count;
        Self { fast: gb(4000), slow: gb(51), link: gb(53) }
    }
}

/// How to replay. The configuration gives the policy and the budget, where 100% is the trace's peak.
/// With no budget, the heap is compact: it grows only when joining holes is not enough.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replay {
    config: Config,
    /// The pool.
    pub pool: Pool,
    /// The source of lifetimes.
    pub lifetimes: Lifetimes,
    /// The cost model.
    pub speeds: Speeds,
    /// Whether to keep the curves for [`Outcome::save_ult`].
    pub keeps_curves: bool,
}

impl Replay {
    /// A replay on halomem's own heap.
    pub fn new(config: &Config) -> Self {
        let (pool, lifetimes, speeds) = Default::default();
        Self { config: config.clone(), pool, lifetimes, speeds, keeps_curves: false }
    }

    /// Replays `trace` under a policy from `registry`.
    pub fn run(&self, trace: &Trace, registry: &Registry) -> Result<Outcome> {
        self.run_watched(trace, registry, |_| ControlFlow::Continue(()))
    }

    /// As [`run`](Self::run), telling `progress` how many events are done. If that breaks, the replay
    /// stops, and the outcome covers the events so far.
    pub fn run_watched(
        &self,
        trace: &Trace,
        registry: &Registry,
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Result<Outcome> {
        let Speeds { fast, slow, link } = self.speeds;
        if [fast, slow, link].contains(&Bytes::ZERO) {
            return Err(Error::Config("a speed must be above 0, like 50GB for 50 GB/s".into()));
        }
        let (config, machine, budget) = self.prepare(trace);
        let runtime = Runtime::new(&config, registry, machine.clone())?;
        // Stop the threads that time copies, since a replay reads its simulated clock instead.
        runtime.finish();
        *runtime.origins.stacks.lock() = trace.stacks.clone();
        if let Pool::Quick(first_block) = self.pool {
            runtime.with_fast_heap(|heap| heap.follow_quickpool(first_block.of(trace.peak)));
        }
        let (mut player, mut done) = (Player::new(self, trace, &runtime, &machine)?, 0);
        for events in trace.events.chunks(STRIDE) {
            events.iter().try_for_each(|event| player.play(event))?;
            done += events.len();
            if progress(done).is_break() {
                break;
            }
        }
        Ok(player.finish(done, budget.is_some()))
    }

    /// The settings with every size made exact, the machine, and the budget if there is one.
    fn prepare(&self, trace: &Trace) -> (Config, Arc<ReplayMachine>, Option<Bytes>) {
        let mut config = self.config.clone();
        let is_cpu = trace.run.as_ref().is_some_and(|run| run.fast_name == "hbm");
        let (mut tier, other) =
            if is_cpu { (config.hbm, config.device) } else { (config.device, config.hbm) };
        let budget = tier.budget.or(other.budget).map(|budget| budget.of(trace.peak));

        let recorded = trace.run.as_ref().map(|run| run.granularity);
        let recorded = recorded
            .filter(|page| page.0.is_power_of_two() && (LEAST_PAGE..=GPU_PAGE).contains(page));
        let scaled = Bytes(1 << (trace.peak.0 / 512).max(1).ilog2()).clamp(LEAST_PAGE, GPU_PAGE);
        let granularity = match (self.pool, tier.page_size) {
            (Pool::Quick(_), _) => *tier.page_size.insert(Bytes(16)),
            (_, Some(page)) => page.clamp(LEAST_PAGE, GPU_PAGE),
            _ => recorded.unwrap_or(scaled),
        };
        if budget.is_none() {
            config.pool.compact = true;
            tier.page_size = tier.page_size.or(Some(granularity));
        }
        tier.budget = Some(budget.unwrap_or(UNLIMITED).into());
        (config.device, config.hbm) = (tier, tier);
        let exact = |size: Size| size.of(trace.peak).into();
        config.host_budget = config.host_budget.map(exact);
        config.pool.release_threshold = config.pool.release_threshold.map(exact);
        config.pool.trace = None;
        config.pool.predict &= self.lifetimes == Lifetimes::Predicted;
        let fast_name = if is_cpu { "hbm" } else { "device" };
        let machine = ReplayMachine::new(fast_name, granularity, self.speeds);
        if self.pool == Pool::Numa {
            return (config, in_place::chained(machine, self.speeds.link), budget);
        }
        (config, Arc::new(machine), budget)
    }
}
