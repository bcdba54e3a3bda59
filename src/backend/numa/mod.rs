//! A CPU with several kinds of memory: finding its nodes, and placing, moving and watching pages.

#[cfg(feature = "hwloc")]
mod hwloc;
mod measure;
mod nodes;
mod pages;
mod ranking;
pub(crate) mod samplers;

use super::sysfs::{self, Node};
use crate::config::numa::Numa;
use crate::units::Span;
use crate::{Bytes, Result};
pub(crate) use measure::{cpu_time, thread_time};
pub(crate) use nodes::Nodes;

/// How an attempt to move a range ended, by where its pages are now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MoveOutcome {
    Arrived,
    /// The level has no room for the rest.
    Full,
    /// Some pages can't move now, such as those that a forked child shares.
    Stuck,
}

/// Levels of memory, fastest first, between which pages move at an unchanged address.
///
/// Addresses are not checked: callers pass ranges from [`reserve`](Self::reserve).
pub(crate) trait NodeChain: Send + Sync {
    /// The real NUMA nodes behind the chain. `None` in a replay, which moves pages synchronously.
    fn nodes(&self) -> Option<&Nodes>;
    fn depth(&self) -> usize;
    /// The memory that is still available on a level.
    fn available(&self, level: usize) -> Bytes;
    /// Addresses for memory that is placed in multiples of `unit`. `None` if there are none.
    fn reserve(&self, len: Bytes, unit: Bytes) -> Result<Option<Span>>;
    fn unreserve(&self, span: Span) -> Result<()>;
    /// Has the range's future pages put on a level, if it has room for them by then.
    fn place(&self, span: Span, level: usize);
    /// Gives the range's pages back to the kernel, which discards their content.
    fn release(&self, span: Span);
    /// Moves a range's pages to a level while other threads use them. Also says how much moved.
    fn relocate(&self, span: Span, level: usize) -> (MoveOutcome, Bytes);
}

/// The machine's nodes. None if the kernel has no NUMA.
fn discover() -> Vec<Node> {
    let nodes = sysfs::nodes(&sysfs::root());
    #[cfg(feature = "hwloc")]
    let nodes = hwloc::nodes().unwrap_or(nodes);
    nodes
}

/// The nodes, with their speeds and default tiers, and the reason if tiering or moving pages doesn't work.
pub(super) fn survey() -> (Vec<Node>, Option<String>) {
    let mut nodes = discover();
    measure::fill_in(&mut nodes);
    let problem = match chain(&nodes, &Numa::default()) {
        Ok(Ok(chain)) => {
            nodes.iter_mut().for_each(|node| node.tier = chain.tier_of(node.id));
            chain.why_unmoving().map(|why| format!("pages can't move: {why}"))
        }
        Ok(Err(why)) => Some(why),
        Err(error) => Some(error.to_string()),
    };
    (nodes, problem)
}

/// This machine's nodes as a chain of levels, or why they can't be tiered.
pub(super) fn open(settings: &Numa) -> Result<Result<Nodes, String>> {
    let mut nodes = discover();
    if ranking::needs_figures(&nodes) {
        measure::fill_in(&mut nodes);
    }
    chain(&nodes, settings)
}

/// The chain, or why there is none. Only a wrong setting is an error.
fn chain(nodes: &[Node], settings: &Numa) -> Result<Result<Nodes, String>> {
    Ok(ranking::levels(nodes, settings)?.and_then(|levels| Nodes::new(levels, settings)))
}

/// Numbers as the kernel lists them: `0-3,8`.
pub(crate) fn format_list(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
