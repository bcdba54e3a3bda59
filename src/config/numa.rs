//! The settings for a CPU with several kinds of memory.

use std::str::FromStr;

use super::{Params, Size, exact, unknown};
use crate::{Bytes, Result};

/// A way to learn which memory is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SamplerKind {
    Hardware,
    Referenced,
    Faults,
}

impl SamplerKind {
    /// All samplers, the best first.
    pub const ALL: [Self; 3] = [Self::Hardware, Self::Referenced, Self::Faults];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hardware => "hardware",
            Self::Referenced => "referenced",
            Self::Faults => "faults",
        }
    }
}

/// The samplers to try, in order.
#[derive(Clone, Debug)]
pub(crate) struct Samplers(pub Vec<SamplerKind>);

impl FromStr for Samplers {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = SamplerKind::ALL;
        match (name, all.iter().position(|kind| kind.name() == name)) {
            (_, Some(index)) => Ok(Self(all[index..].into())),
            ("auto", _) => Ok(Self(all.into())),
            ("off", _) => Ok(Self(Vec::new())),
            _ => {
                let valid = [&["auto", "off"], &all.map(SamplerKind::name)[..]].concat();
                Err(unknown("sampler", name, &valid))
            }
        }
    }
}

/// The nodes that a file gives to a tier.
#[derive(Clone, Debug)]
pub(crate) struct NodeList {
    pub ids: Vec<u32>,
    /// The list's file, line and key, for the error if the machine lacks one of the nodes.
    pub origin: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Numa {
    pub hbm_nodes: Option<NodeList>,
    pub host_nodes: Option<NodeList>,
    pub samplers: Samplers,
    /// The share of one core that watching the memory may take.
    pub sampling_cost: f64,
    /// The most bytes that are moved in the background in a second.
    pub move_rate: Bytes,
}

impl Default for Numa {
    fn default() -> Self {
        Self {
            hbm_nodes: None,
            host_nodes: None,
            samplers: Samplers(SamplerKind::ALL.into()),
            sampling_cost: 0.01,
            move_rate: Bytes::gib(1),
        }
    }
}

impl Numa {
    /// Reads `[numa]`, and the nodes of the two tiers.
    pub(super) fn read(mut table: Params, hbm: &mut Params, host: &mut Params) -> Result<Self> {
        let mut numa = Self { hbm_nodes: nodes(hbm)?, host_nodes: nodes(host)?, ..Self::default() };
        if let Some(name) = table.text("sampler")? {
            numa.samplers = name.parse().map_err(|problem| table.invalid("sampler", problem))?;
        }
        match table.size("sampling_cost") {
            Ok(None) => {}
            Ok(Some(Size::Percent(percent))) if percent >= 0.01 => {
                numa.sampling_cost = percent / 100.0;
            }
            _ => {
                let expected = "expected a share of one core, from \"0.01%\" to \"100%\"";
                return Err(table.invalid("sampling_cost", expected));
            }
        }
        numa.move_rate = exact(&mut table, "move_rate")?.unwrap_or(numa.move_rate);
        if numa.move_rate < Bytes::mib(1) {
            return Err(table.invalid("move_rate", "expected at least \"1MiB\", for each second"));
        }
        table.finish()?;
        Ok(numa)
    }
}

fn nodes(tier: &mut Params) -> Result<Option<NodeList>> {
    let Some(numbers) = tier.numbers("nodes")? else { return Ok(None) };
    let ids: Vec<u32> = numbers.iter().map(|&number| number as u32).collect();
    if ids.is_empty() || ids.iter().zip(&numbers).any(|(&id, &number)| f64::from(id) != number) {
        return Err(tier.invalid("nodes", "expected the numbers of NUMA nodes, like [0, 1]"));
    }
    let mut seen = std::collections::BTreeSet::new();
    if let Some(id) = ids.iter().find(|&id| !seen.insert(id)) {
        return Err(tier.invalid("nodes", format!("node {id} is listed twice")));
    }
    Ok(Some(NodeList { ids, origin: tier.locate("nodes") }))
}
