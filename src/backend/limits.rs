//! How much host memory this process may take, by the machine's, its cpuset's and its cgroups'
//! accounts.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use super::sysfs::{cpuset_memory, field, read, root};
use crate::Bytes;

/// Host memory that can be taken now, and the limit that decides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Room {
    pub free: Bytes,
    pub total: Bytes,
    pub source: &'static str,
}

/// The file names of one cgroup version's memory controller.
struct Controller {
    mount: &'static str,
    /// The files that hold a limit, each with its name for people.
    limits: &'static [(&'static str, &'static str)],
    usage: &'static str,
    /// The lines of `memory.stat` that count page cache, which the kernel drops before it kills a process.
    droppable: [&'static str; 2],
}

const HARD_LIMIT: &str = "the cgroup's memory limit";
const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &[("memory.limit_in_bytes", HARD_LIMIT)],
    usage: "memory.usage_in_bytes",
    droppable: ["total_inactive_file", "total_active_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    // Above `memory.high` the kernel slows the job until it has reclaimed pages, and pinned
    // pages can't be reclaimed.
    limits: &[("memory.max", HARD_LIMIT), ("memory.high", "the cgroup's memory.high")],
    usage: "memory.current",
    droppable: ["inactive_file", "active_file"],
};

/// How many ranks of one job draw on this machine's memory.
pub(crate) static LOCAL_RANKS: AtomicU64 = AtomicU64::new(1);

/// The room under the tightest limit, less a margin for the rest of the process.
pub(crate) fn host_room() -> Room {
    let room = room_under(&root());
    // Ranks run in lockstep and would all claim the same free memory, so each gets an equal share.
    Room { free: room.free / LOCAL_RANKS.load(Ordering::Relaxed), ..room }
}

fn room_under(root: &Path) -> Room {
    let meminfo = read(&root.join("proc/meminfo"));
    // Without /proc there is nothing to go by, and a refused mapping is the only limit.
    let kib = |name| field(&meminfo, name).map_or(Bytes::gib(1 << 10), Bytes::kib);
    let machine = Room {
        free: kib("MemAvailable:"),
        total: kib("MemTotal:"),
        source: "the machine's memory",
    };
    let cpuset = cpuset_memory(root).map(|(total, free)| Room {
        free,
        total,
        source: "the cpuset's memory",
    });
    let tightest = cgroup_rooms(root).into_iter().chain(cpuset).fold(machine, |a, b| Room {
        total: a.total.min(b.total),
        ..if b.free < a.free { b } else { a }
    });
    let margin = (tightest.total / 16).min(Bytes::gib(4));
    Room { free: tightest.free.saturating_sub(margin), ..tightest }
}

/// The room in each cgroup that holds this process, ancestors included.
fn cgroup_rooms(root: &Path) -> Vec<Room> {
    let mut rooms = Vec::new();
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (controller, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (V2, path),
            [_, names, path] if names.split(',').any(|name| name == "memory") => (V1, path),
            _ => continue,
        };
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        let mount = root.join(controller.mount);
        rooms.extend(groups.filter_map(|group| controller.room(&mount.join(group))));
    }
    rooms
}

impl Controller {
    fn room(&self, group: &Path) -> Option<Room> {
        let number = |name| read(&group.join(name)).trim().parse().ok().map(Bytes);
        let limits = self.limits.iter().filter_map(|&(file, source)| Some((number(file)?, source)));
        let (total, source) = limits.min_by_key(|limit| limit.0)?;
        let stat = read(&group.join("memory.stat"));
        let droppable = self.droppable.iter().filter_map(|name| field(&stat, name)).sum();
        let used = number(self.usage)?.saturating_sub(Bytes(droppable));
        Some(Room { free: total.saturating_sub(used), total, source })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn room(files: &[(&str, &str)]) -> Room {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal: 67108864 kB\nMemAvailable: 33554432 kB\n");
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        room_under(root.path())
    }

    #[test]
    fn an_unlimited_cgroup_leaves_the_machines_memory() {
        let room = room(&[
            ("proc/self/cgroup", "0::/job\n"),
            ("sys/fs/cgroup/job/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.current", "5\n"),
        ]);
        assert_eq!((room.free, room.source), (Bytes::gib(28), "the machine's memory"));
    }

    #[test]
    fn a_parents_limit_counts_and_page_cache_does_not() {
        let room = room(&[
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "17179869184\n"),
            ("sys/fs/cgroup/job/memory.current", "8589934592\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 2147483648\n"),
        ]);
        assert_eq!((room.free, room.total), (Bytes::gib(9), Bytes::gib(16)));
    }

    #[test]
    fn the_limit_that_throttles_counts_where_it_is_lower() {
        let under = |max, high| {
            let room = room(&[
                ("proc/self/cgroup", "0::/job\n"),
                ("sys/fs/cgroup/job/memory.max", max),
                ("sys/fs/cgroup/job/memory.high", high),
                ("sys/fs/cgroup/job/memory.current", "1073741824\n"),
            ]);
            (room.free, room.source)
        };
        let (low, high) = ("17179869184\n", "25769803776\n");
        assert_eq!(under("max\n", low), (Bytes::gib(14), "the cgroup's memory.high"));
        assert_eq!(under(high, low), (Bytes::gib(14), "the cgroup's memory.high"));
        assert_eq!(under(low, high), (Bytes::gib(14), "the cgroup's memory limit"));
    }

    #[test]
    fn version_one_is_read_in_a_container_that_hides_the_path() {
        let room = room(&[
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "17179869184\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1073741824\n"),
        ]);
        assert_eq!((room.free, room.source), (Bytes::gib(14), "the cgroup's memory limit"));
    }
}
