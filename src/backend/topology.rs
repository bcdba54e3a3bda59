//! What memory this machine has.

use std::fmt;

use serde::Serialize;

use super::cuda::driver::{Device, device_count};
use super::limits::host_room;
use super::numa::{self, format_list, samplers};
use super::sysfs::Node;
use crate::config::numa::SamplerKind;
use crate::{Bytes, Result};

/// The memory that halomem can use here.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Topology {
    /// The GPUs that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub gpus: Vec<Gpu>,
    /// Why there are none, if so.
    pub gpu_problem: Option<String>,
    /// The host's memory.
    pub host: Host,
    /// Its NUMA nodes, with the tiers that a job on the CPU gives them by default.
    pub nodes: Vec<Node>,
    /// Why the nodes are not tiered, or why pages can't move, if so.
    pub numa_problem: Option<String>,
    /// The ways to see which memory a job on the CPU uses, the best first.
    pub samplers: Vec<SamplerStatus>,
}

/// Whether a sampler works here.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SamplerStatus {
    /// Its name in the configuration.
    pub name: &'static str,
    /// Why it doesn't work, if so.
    pub problem: Option<String>,
}

/// One GPU.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gpu {
    /// Its CUDA ordinal.
    pub index: u32,
    /// Its product name.
    pub name: String,
    /// Its memory.
    pub total_bytes: Bytes,
    /// The NUMA node that its pinned memory is placed on, if the firmware names one.
    pub numa_node: Option<u32>,
    /// The other GPUs that it reaches without going through the host.
    pub peers: Vec<u32>,
}

/// The host's memory, as far as this process may use it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Host {
    /// The machine's memory, or the cgroup's limit if that is less.
    pub total_bytes: Bytes,
    /// What the host tier could take now.
    pub available_bytes: Bytes,
    /// The limit that decides `available_bytes`.
    pub limited_by: &'static str,
}

impl Topology {
    /// Looks at the machine. It starts the CUDA driver but creates no context. Measuring a node
    /// that the firmware has no figures for takes a moment.
    pub fn discover() -> Self {
        let gpu = |index| {
            let device = Device::get(index)?;
            let (peers, Device { name, total, numa_node, .. }) = (device.peers()?, device);
            Ok(Gpu { index, name, total_bytes: total, numa_node, peers })
        };
        let gpus: Result<Vec<Gpu>> = device_count().and_then(|count| (0..count).map(gpu).collect());
        let (room, (nodes, numa_problem)) = (host_room(), numa::survey());
        let status = |kind: SamplerKind| SamplerStatus {
            name: kind.name(),
            problem: samplers::open(kind).err(),
        };
        Self {
            nodes,
            numa_problem,
            samplers: SamplerKind::ALL.map(status).into(),
            gpu_problem: gpus.as_ref().err().map(ToString::to_string),
            gpus: gpus.unwrap_or_default(),
            host: Host {
                total_bytes: room.total,
                available_bytes: room.free,
                limited_by: room.source,
            },
        }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for gpu in &self.gpus {
            let node = gpu.numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default();
            writeln!(f, "device {}  {:>10}  {}{node}", gpu.index, gpu.total_bytes, gpu.name)?;
            if self.gpus.len() > 1 {
                writeln!(
                    f,
                    "          reaches {:?} directly, any others through the host",
                    gpu.peers
                )?;
            }
        }
        let Host { total_bytes, available_bytes, limited_by } = self.host;
        writeln!(
            f,
            "host      {total_bytes:>10}  {available_bytes} available within {limited_by}"
        )?;
        self.nodes.iter().try_for_each(|node| node_line(f, node))?;
        for SamplerStatus { name, problem } in &self.samplers {
            let status = problem.as_ref().map_or("works".into(), |why| format!("off: {why}"));
            writeln!(f, "sampler   {name:<10}  {status}")?;
        }
        let is_tiered = self.nodes.iter().any(|node| node.tier.is_some());
        let tiers = if is_tiered { "across these nodes" } else { "where both tiers are DRAM" };
        let off = self.numa_problem.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        match &self.gpu_problem {
            Some(problem) => writeln!(f, "{problem}\nJobs run on the CPU, {tiers}{off}."),
            None if is_tiered => writeln!(f, "Jobs on the CPU run {tiers}{off}."),
            None => writeln!(f, "Jobs on the CPU are not tiered{off}."),
        }
    }
}

fn node_line(f: &mut fmt::Formatter<'_>, node: &Node) -> fmt::Result {
    let Node { id, total_bytes, available_bytes, .. } = node;
    write!(f, "node {id:<3}  {total_bytes:>10}  ")?;
    if !node.allowed {
        return writeln!(f, "outside the cpuset");
    }
    if let Some(tier) = node.tier {
        write!(f, "{tier}, ")?;
    }
    write!(f, "{available_bytes} available")?;
    if let (Some(bandwidth), Some(latency)) = (node.bandwidth, node.latency_ns) {
        let source = if node.measured { "measured" } else { "by the firmware" };
        write!(f, ", {:.0} GB/s and {latency} ns {source}", bandwidth.0 as f64 / 1e9)?;
    }
    match &node.cpus[..] {
        [] => writeln!(f, ", no CPUs"),
        cpus => writeln!(f, ", CPUs {}", format_list(cpus)),
    }
}
