//! The figures of a CPU with several kinds of memory.

use std::fmt::{Display, Formatter, Result};

use serde::Serialize;

use crate::Bytes;

/// Where the kernel says that the pages are, and what watching them has cost.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct NumaStats {
    /// The nodes of both tiers, fastest first. Empty if the kernel refuses to say where pages are.
    pub nodes: Vec<NodeStats>,
    /// The sampler's name, if there is one.
    pub sampler: Option<&'static str>,
    /// How often it has sampled. It rests while everything is in the fast tier.
    pub samples: u64,
    /// The CPU time spent on sampling, on finding pages and on deciding what should move.
    pub sampling_seconds: f64,
}

/// One NUMA node's figures, as of the last census, which asks the kernel where the pages are.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NodeStats {
    /// The kernel's number for it.
    pub id: u32,
    /// `hbm` or `host`.
    pub tier: &'static str,
    /// The runtime's bytes on it.
    pub resident: Bytes,
    /// The most that any census found.
    pub high_water: Bytes,
}

impl Display for NumaStats {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for NodeStats { id, tier, resident, high_water } in &self.nodes {
            writeln!(f, "  node {id:<3} peak {high_water} of {tier}, {resident} at last")?;
        }
        match self.sampler.filter(|_| self.samples > 0) {
            Some(name) => {
                let Self { samples, sampling_seconds: seconds, .. } = self;
                writeln!(f, "  sampled  {samples} times by `{name}`, {seconds:.3} s in all")
            }
            None => Ok(()),
        }
    }
}
