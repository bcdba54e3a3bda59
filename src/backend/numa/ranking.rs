//! From the nodes to a chain of levels, fastest first. The first is `hbm`, and the rest are `host`.
//!
//! Nodes with CPUs are DRAM. The others are ranked against it by bandwidth, then latency. Nodes that are
//! near none of the process's CPUs come last.

use super::{Node, format_list};
use crate::config::numa::{NodeList, Numa};
use crate::{Error, Result};

/// Nodes whose figures differ by less than these factors are one kind of memory.
const LIKE_BANDWIDTH: f64 = 1.25;
const LIKE_LATENCY: f64 = 1.5;

/// The nodes of each level.
pub(super) type Levels = Vec<Vec<Node>>;

/// Whether ranking needs bandwidths and latencies. Nodes with CPUs count as DRAM, whatever their speed.
pub(super) fn needs_figures(nodes: &[Node]) -> bool {
    let local: Vec<_> = nodes.iter().filter(|node| node.allowed && is_local(node)).collect();
    local.len() > 1 && local.iter().any(|node| node.cpus.is_empty())
}

/// At least two levels, or why there is nothing to tier.
pub(super) fn levels(nodes: &[Node], settings: &Numa) -> Result<Result<Levels, String>> {
    let listed = |list: &Option<NodeList>| list.as_ref().map(|list| find(list, nodes)).transpose();
    let (hbm, host) = (listed(&settings.hbm_nodes)?, listed(&settings.host_nodes)?);
    let usable: Vec<&Node> = nodes.iter().filter(|node| node.allowed).collect();
    let scale = Scale::of(&usable);
    let is_listed = |id| hbm.iter().chain(&host).flatten().any(|node| node.id == id);
    let mut rest: Vec<&Node> = usable.iter().copied().filter(|node| !is_listed(node.id)).collect();
    rest.sort_by(|a, b| scale.rank(a).partial_cmp(&scale.rank(b)).expect("figures are finite"));
    let rest = scale.group(&rest);

    let is_automatic = hbm.is_none() && host.is_none();
    let mut rest = rest.into_iter();
    let hbm = hbm.map(|nodes| nodes.into_iter().cloned().collect()).or_else(|| rest.next());
    let host = host.map_or_else(|| rest.collect(), |nodes| scale.group(&nodes));
    // Another socket's DRAM is a place to overflow to, but no reason to start tiering.
    if let (Some(hbm), Some(next)) = (hbm, host.first())
        && (!is_automatic || is_local(&next[0]))
    {
        return Ok(Ok([hbm].into_iter().chain(host).collect()));
    }
    Ok(Err(match (nodes.len(), usable.len()) {
        (0, _) => "this kernel shows no NUMA nodes".into(),
        (1, _) => "this machine has one NUMA node".into(),
        (_, 1) => "the cpuset allows one NUMA node".into(),
        _ if is_automatic => "the NUMA nodes near its CPUs are alike".into(),
        _ => "the configuration leaves no NUMA node for one tier".into(),
    }))
}

fn find<'a>(list: &NodeList, nodes: &'a [Node]) -> Result<Vec<&'a Node>> {
    let ids = |only_allowed: bool| {
        let listed = nodes.iter().filter(|node| node.allowed || !only_allowed);
        format_list(&listed.map(|node| node.id).collect::<Vec<_>>())
    };
    let find = |&id: &u32| {
        let problem = match nodes.iter().find(|node| node.id == id) {
            Some(node) if node.allowed => return Ok(node),
            Some(_) => format!("the cpuset forbids node {id}; it allows {}", ids(true)),
            None if nodes.is_empty() => format!("there is no node {id}: this kernel shows none"),
            None => format!("there is no node {id} with memory; this machine has {}", ids(false)),
        };
        Err(Error::Config(format!("{}: {problem} (see `halomem topology`)", list.origin)))
    };
    list.ids.iter().map(find).collect()
}

fn is_local(node: &Node) -> bool {
    !node.near_cpus.is_empty()
}

/// The figures of ordinary DRAM here.
struct Scale {
    bandwidth: Option<f64>,
    latency: Option<f64>,
}

impl Scale {
    fn of(nodes: &[&Node]) -> Self {
        let mean = |figure: fn(&Node) -> Option<u64>| {
            let dram = nodes.iter().filter(|node| !node.cpus.is_empty());
            let mut figures: Vec<u64> = dram.filter_map(|node| figure(node)).collect();
            if figures.is_empty() {
                figures.extend(nodes.iter().find_map(|node| figure(node)));
            }
            let sum = figures.iter().sum::<u64>() as f64;
            (sum > 0.0).then(|| sum / figures.len() as f64)
        };
        Self { bandwidth: mean(|node| Some(node.bandwidth?.0)), latency: mean(|n| n.latency_ns) }
    }

    /// A node's sort key: whether it is remote, then its time per byte and its latency as multiples of
    /// DRAM's.
    fn rank(&self, node: &Node) -> (bool, f64, f64) {
        let snap = |ratio: f64, like| if are_like(ratio, 1.0, like) { 1.0 } else { ratio };
        let bandwidth = node.bandwidth.zip(self.bandwidth).map(|(own, dram)| dram / own.0 as f64);
        let latency = node.latency_ns.zip(self.latency).map(|(own, dram)| own as f64 / dram);
        match bandwidth {
            _ if !node.cpus.is_empty() => (!is_local(node), 1.0, 1.0),
            Some(ratio) => {
                let latency = snap(latency.unwrap_or(1.0), LIKE_LATENCY);
                (!is_local(node), snap(ratio, LIKE_BANDWIDTH), latency)
            }
            // Memory that nothing is known of is used last.
            None => (!is_local(node), f64::MAX, 1.0),
        }
    }

    /// Groups consecutive nodes of similar speed into levels.
    fn group(&self, nodes: &[&Node]) -> Levels {
        let alike = |a: &&Node, b: &&Node| {
            let (a, b) = (self.rank(a), self.rank(b));
            a.0 == b.0 && are_like(a.1, b.1, LIKE_BANDWIDTH) && are_like(a.2, b.2, LIKE_LATENCY)
        };
        nodes.chunk_by(alike).map(|level| level.iter().copied().cloned().collect()).collect()
    }
}

fn are_like(a: f64, b: f64, factor: f64) -> bool {
    a.max(b) / factor < a.min(b)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bytes, Config};

    const DRAM: (bool, u64, u64) = (true, 250, 110);
    const HBM: (bool, u64, u64) = (false, 700, 135);
    const CXL: (bool, u64, u64) = (false, 30, 260);

    fn machine(kinds: &[(bool, u64, u64)]) -> Vec<Node> {
        let node = |(id, &(has_cpus, bandwidth, latency))| Node {
            id,
            allowed: true,
            cpus: if has_cpus { vec![id] } else { vec![] },
            bandwidth: Some(Bytes::gib(bandwidth)),
            latency_ns: Some(latency),
            near_cpus: vec![0],
            ..Node::default()
        };
        (0..).zip(kinds).map(node).collect()
    }

    fn ranked(nodes: &[Node], toml: &str) -> String {
        let ids = |level: &Vec<Node>| level.iter().map(|node| node.id).collect::<Vec<_>>();
        match levels(nodes, &Config::parse(toml, "a.toml").unwrap().numa) {
            Ok(Ok(levels)) => format!("{:?}", levels.iter().map(ids).collect::<Vec<_>>()),
            Ok(Err(why)) => why,
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn kinds_of_memory_form_levels() {
        let wide_cxl = (false, 270, 260);
        for (kinds, expected) in [
            (&[DRAM, DRAM, HBM, (false, 650, 140), CXL][..], "[[2, 3], [0, 1], [4]]"),
            (&[DRAM, CXL], "[[0], [1]]"),
            (&[wide_cxl, DRAM], "[[1], [0]]"),
            (&[DRAM, (true, 100, 200)], "the NUMA nodes near its CPUs are alike"),
            (&[DRAM, (false, 240, 120)], "the NUMA nodes near its CPUs are alike"),
            (&[DRAM], "this machine has one NUMA node"),
            (&[], "this kernel shows no NUMA nodes"),
        ] {
            assert_eq!(ranked(&machine(kinds), ""), expected);
        }
    }

    #[test]
    fn far_nodes_come_last_and_forbidden_ones_not_at_all() {
        let mut nodes = machine(&[DRAM, DRAM, HBM, HBM]);
        [1, 3].into_iter().for_each(|far| nodes[far].near_cpus.clear());
        assert_eq!(ranked(&nodes, ""), "[[2], [0], [3], [1]]");
        nodes[2].allowed = false;
        assert_eq!(ranked(&nodes, ""), "the NUMA nodes near its CPUs are alike");
        let refusal = "a.toml:1: tiers.hbm.nodes: the cpuset forbids node 2; it allows 0-1,3";
        assert!(ranked(&nodes, "tiers.hbm.nodes = [2]").starts_with(refusal));
    }

    #[test]
    fn the_configuration_overrides_the_ranking() {
        let nodes = machine(&[DRAM, HBM, CXL]);
        let no_node = "the configuration leaves no NUMA node for one tier";
        for (toml, expected) in [
            ("tiers.hbm.nodes = [0]", "[[0], [1], [2]]"),
            ("tiers.host.nodes = [2, 0]", "[[1], [2], [0]]"),
            ("tiers.host.nodes = 2", "[[1], [2]]"),
            ("tiers.hbm.nodes = [0]\ntiers.host.nodes = [0]", "[[0], [0]]"),
            ("tiers.hbm.nodes = [0, 1, 2]", no_node),
            ("tiers.host.nodes = [0, 1, 2]", no_node),
        ] {
            assert_eq!(ranked(&nodes, toml), expected, "{toml}");
        }
        let refusal = "there is no node 7 with memory; this machine has 0-2";
        assert!(ranked(&nodes, "tiers.host.nodes = [0, 7]").contains(refusal));
    }
}
