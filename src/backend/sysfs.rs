//! The kernel's files, and the NUMA nodes that they describe.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::Bytes;

/// An upper bound on the kernel's numbers for nodes and CPUs.
const LARGEST_NUMBER: u32 = 1 << 14;

/// A NUMA node that has memory.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Node {
    /// The kernel's number for it.
    pub id: u32,
    /// `hbm` or `host`, or `None` if this machine's memory is not tiered or it may not be used.
    pub tier: Option<&'static str>,
    /// Whether the process's cpuset lets it use this memory.
    pub allowed: bool,
    /// Its own CPUs. HBM and CXL memory have none.
    pub cpus: Vec<u32>,
    /// Its memory.
    pub total_bytes: Bytes,
    /// What could be taken of it now.
    pub available_bytes: Bytes,
    /// The bytes that its nearest CPUs read in a second.
    pub bandwidth: Option<Bytes>,
    /// The time of one read from its nearest CPUs.
    pub latency_ns: Option<u64>,
    /// Whether halomem measured the bandwidth and the latency. If not, they are the firmware's.
    pub measured: bool,
    /// `sysfs` or `hwloc`.
    pub found_by: &'static str,
    /// The CPUs that are nearest to it, of those that this process may run on.
    #[serde(skip)]
    pub(crate) near_cpus: Vec<u32>,
}

/// The root of the file system. Tests point it at a folder with a `proc` and a `sys` of their own.
pub(super) fn root() -> PathBuf {
    std::env::var_os("HALOMEM_FSROOT").map_or_else(|| "/".into(), PathBuf::from)
}

pub(super) fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

pub(super) fn nodes(root: &Path) -> Vec<Node> {
    let (mems, cpus) = (allowed(root, "Mems_allowed_list:"), allowed(root, "Cpus_allowed_list:"));
    let node = |id: u32| {
        let figure = |name: &str| {
            let text = read(&initiators(root, id).join(name));
            text.trim().parse::<u32>().ok().filter(|&figure| figure > 0).map(u64::from)
        };
        let mut near_cpus: Vec<_> =
            nearest(root, id).into_iter().flat_map(|id| cpus_of(root, id)).collect();
        near_cpus.retain(|cpu| cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu)));
        let (total_bytes, available_bytes) = memory(root, id);
        Node {
            id,
            allowed: mems.as_ref().is_none_or(|mems| mems.contains(&id)),
            cpus: cpus_of(root, id),
            total_bytes,
            available_bytes,
            bandwidth: figure("read_bandwidth").map(Bytes::mib),
            latency_ns: figure("read_latency"),
            found_by: "sysfs",
            near_cpus,
            ..Node::default()
        }
    };
    list(root, "has_memory").into_iter().map(node).collect()
}

/// A node's memory, and what could be taken of it before the kernel turns to another node.
pub(super) fn memory(root: &Path, id: u32) -> (Bytes, Bytes) {
    let (total, unused) = accounts(root, id);
    (total, unused.saturating_sub((total / 16).clamp(Bytes::mib(16), Bytes::gib(1))))
}

/// The memory of the cpuset's nodes and what is unused of it, if the cpuset leaves any node out.
pub(super) fn cpuset_memory(root: &Path) -> Option<(Bytes, Bytes)> {
    let all = list(root, "has_memory");
    let mems = (all.len() > 1).then(|| allowed(root, "Mems_allowed_list:"))??;
    all.iter().find(|id| !mems.contains(id))?;
    mems.iter().map(|&id| accounts(root, id)).reduce(|a, b| (a.0 + b.0, a.1 + b.1))
}

/// The distance from one node to each other, by its number.
pub(super) fn distances(root: &Path, id: u32) -> Vec<(u32, u32)> {
    let row = read(&folder(root, id).join("distance"));
    let row = row.split_whitespace().filter_map(|distance| distance.parse().ok());
    list(root, "online").into_iter().zip(row).collect()
}

/// A node's total and unused memory. Page cache counts as unused, since the kernel drops it for room.
fn accounts(root: &Path, id: u32) -> (Bytes, Bytes) {
    let text = read(&folder(root, id).join("meminfo")).replace(&format!("Node {id} "), "");
    let kib = |name| Bytes::kib(field(&text, name).unwrap_or(0));
    (kib("MemTotal:"), kib("MemFree:") + kib("Active(file):") + kib("Inactive(file):"))
}

/// The nodes whose CPUs are nearest to this one's memory.
fn nearest(root: &Path, id: u32) -> Vec<u32> {
    let with_cpus = list(root, "has_cpu");
    if with_cpus.contains(&id) {
        return vec![id];
    }
    let is_named = |other: &u32| initiators(root, id).join(format!("node{other}")).exists();
    let named: Vec<u32> = with_cpus.iter().copied().filter(is_named).collect();
    if !named.is_empty() {
        return named;
    }
    let mut distances = distances(root, id);
    distances.retain(|(other, _)| with_cpus.contains(other));
    let Some(least) = distances.iter().map(|&(_, distance)| distance).min() else {
        return with_cpus;
    };
    distances.iter().filter(|&&(_, distance)| distance == least).map(|&(id, _)| id).collect()
}

/// The sysfs folder of a node's nearest initiators: class 1 (CPUs only), or class 0 on older kernels.
fn initiators(root: &Path, id: u32) -> PathBuf {
    let of = |class: &str| folder(root, id).join(class).join("initiators");
    Some(of("access1")).filter(|path| path.exists()).unwrap_or_else(|| of("access0"))
}

fn cpus_of(root: &Path, id: u32) -> Vec<u32> {
    list(root, &format!("node{id}/cpulist"))
}

/// The main thread's cpuset or affinity.
fn allowed(root: &Path, name: &str) -> Option<Vec<u32>> {
    let status = read(&root.join("proc/self/status"));
    status.lines().find_map(|line| line.strip_prefix(name)).map(parse_list)
}

fn folder(root: &Path, id: u32) -> PathBuf {
    root.join(format!("sys/devices/system/node/node{id}"))
}

fn list(root: &Path, name: &str) -> Vec<u32> {
    parse_list(&read(&root.join("sys/devices/system/node").join(name)))
}

fn parse_list(text: &str) -> Vec<u32> {
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<u32>().ok()?..=last.parse::<u32>().ok()?.min(LARGEST_NUMBER))
    };
    text.trim().split(',').filter_map(run).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets, each with DRAM and HBM. Only node 2 has figures from the firmware.
    fn machine(status: &str) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        let node = |name: &str, text: &str| write(&format!("sys/devices/system/node/{name}"), text);
        write("proc/self/status", status);
        for (name, text) in [("online", "0-3\n"), ("has_memory", "0-3\n"), ("has_cpu", "0-1\n")] {
            node(name, text);
        }
        for (id, cpus) in ["0-1,4", "2-3", "", ""].into_iter().enumerate() {
            node(&format!("node{id}/cpulist"), cpus);
            let line = |name, gib: u64| format!("Node {id} {name}:   {} kB\n", gib << 20);
            let lines = [line("MemTotal", 64), line("MemFree", 10), line("Inactive(file)", 5)];
            node(&format!("node{id}/meminfo"), &lines.concat());
        }
        node("node2/access0/initiators/node0", "");
        node("node2/access0/initiators/read_bandwidth", "409600\n");
        node("node2/access0/initiators/read_latency", "130\n");
        node("node3/access0/initiators/read_bandwidth", "0\n");
        node("node3/distance", "23 13 23 10\n");
        root
    }

    #[test]
    fn figures_and_nearest_cpus_come_from_the_firmware_or_the_distances() {
        let root = machine("");
        let nodes = nodes(root.path());
        let near: Vec<_> = nodes.iter().map(|node| &node.near_cpus[..]).collect();
        assert_eq!(near, [&[0, 1, 4][..], &[2, 3], &[0, 1, 4], &[2, 3]]);
        assert_eq!((nodes[2].bandwidth, nodes[2].latency_ns), (Some(Bytes::gib(400)), Some(130)));
        assert_eq!((nodes[3].bandwidth, nodes[3].available_bytes), (None, Bytes::gib(14)));
        assert_eq!(cpuset_memory(root.path()), None);
    }

    #[test]
    fn a_cpuset_limits_the_nodes_and_the_cpus() {
        let root = machine("Cpus_allowed_list:\t0-1\nMems_allowed_list:\t0,2-3\n");
        let nodes = nodes(root.path());
        assert!(nodes.iter().map(|node| node.allowed).eq([true, false, true, true]));
        assert_eq!((&nodes[2].near_cpus[..], &nodes[3].near_cpus[..]), (&[0, 1][..], &[][..]));
        assert_eq!(cpuset_memory(root.path()), Some((Bytes::gib(192), Bytes::gib(45))));
    }
}
