//! The nodes, as libhwloc describes them.

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::memory::attribute::MemoryAttribute;
use hwlocality::object::TopologyObject;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::BuildFlags;

use super::{Node, sysfs};
use crate::Bytes;
use crate::backend::sysfs::root;

/// The nodes. `None` if hwloc can't tell, or if the kernel has no NUMA, where hwloc invents a node.
pub(super) fn nodes() -> Option<Vec<Node>> {
    let root = root();
    let known = sysfs::nodes(&root);
    let builder = Topology::builder().with_flags(BuildFlags::INCLUDE_DISALLOWED).ok()?;
    let topology = builder.build().ok()?;
    let ours = topology.cpu_binding(CpuBindingFlags::PROCESS).ok()?;
    let node = |object: &TopologyObject| {
        let id = object.os_index()? as u32;
        // hwloc reports neither free memory nor which of the nearest CPUs are a node's own.
        let known = known.iter().find(|node| node.id == id)?;
        let figure = |attribute: MemoryAttribute<'_>| {
            attribute.best_initiator(object).ok().flatten().map(|(_, figure)| figure)
        };
        Some(Node {
            allowed: topology.allowed_nodeset().is_set(id as usize),
            total_bytes: Bytes(object.total_memory()),
            bandwidth: figure(MemoryAttribute::bandwidth(&topology)).map(Bytes::mib),
            latency_ns: figure(MemoryAttribute::latency(&topology)),
            near_cpus: numbers(&(object.cpuset()? & &ours)),
            found_by: "hwloc",
            ..known.clone()
        })
    };
    let mut nodes: Vec<Node> =
        topology.objects_with_type(ObjectType::NUMANode).filter_map(node).collect();
    nodes.sort_by_key(|node| node.id);
    (nodes.len() == known.len()).then_some(nodes)
}

fn numbers(cpus: &CpuSet) -> Vec<u32> {
    cpus.iter_set().map(|cpu| usize::from(cpu) as u32).collect()
}
