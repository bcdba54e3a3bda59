//! On three NUMA nodes: `make test-numa` runs these, one at a time, in the guest of `.ci/guest/run`.

mod memory;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use halomem::policy::{Move, Policy, Registry, View};
use halomem::{Bytes, Config, Runtime, Stream, Tier, Topology};
use memory::{Hog, Object, OneCpu, bytes_on, wait_until, while_writing};

const HBM: i32 = 1;
const DRAM: i32 = 0;
const CXL: i32 = 2;
const MIB: Bytes = Bytes::mib(1);

fn try_open(toml: &str, registry: &Registry) -> halomem::Result<Runtime> {
    assert!(std::env::var_os("HALOMEM_GUEST").is_some(), "this runs only in the guest");
    // Emulation makes a sample some fifty times as dear.
    let toml = format!("runtime.backend = 'cpu'\nnuma.sampling_cost = '50%'\n{toml}");
    Runtime::open(&Config::parse(&toml, "test.toml")?, registry, 0)
}

fn open(toml: &str) -> Runtime {
    try_open(toml, &Registry::default()).unwrap()
}

fn objects(runtime: &Runtime, count: usize, size: Bytes) -> Vec<Object> {
    (0..count).map(|_| Object::new(runtime, size)).collect()
}

fn wait_for_samples(runtime: &Runtime, count: u64) {
    let samples = || runtime.stats().numa.unwrap().samples;
    let target = samples() + count;
    wait_until(&format!("{count} more samples"), || samples() >= target);
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn topology_ranks_the_nodes_by_the_firmwares_figures() {
    let topology = Topology::discover();
    print!("{topology}");
    assert_eq!(topology.nodes[0].found_by, if cfg!(feature = "hwloc") { "hwloc" } else { "sysfs" });
    let facts =
        topology.nodes.iter().map(|n| (n.tier.unwrap(), n.bandwidth, n.latency_ns, n.measured));
    let expected = [("host", 100, 90), ("hbm", 400, 110), ("host", 30, 250)];
    assert!(facts.eq(expected.map(|(tier, gib, ns)| (
        tier,
        Some(Bytes::gib(gib)),
        Some(ns),
        false
    ))));
    assert!(topology.samplers.iter().map(|s| s.problem.is_none()).eq([false, true, true]));
    assert_eq!(open("").stats().hardware, "the CPU, with hbm on node 1 and host on 0 then 2");
    let error = try_open("tiers.hbm.nodes = [3]", &Registry::default()).err().unwrap().to_string();
    assert!(error.contains("test.toml:3") && error.contains("this machine has 0-2"), "{error}");
}

/// The emulated nodes are equally fast, so any ranking may come out.
#[test]
#[ignore = "needs three NUMA nodes and no HMAT: make test-numa"]
fn silent_firmware_has_the_nodes_measured() {
    let topology = Topology::discover();
    print!("{topology}");
    assert_eq!(topology.nodes.len(), 3);
    for node in &topology.nodes {
        assert!(node.measured && node.bandwidth > Some(MIB) && node.latency_ns > Some(0));
    }
    let runtime = open("tiers.hbm.budget = '16MiB'");
    let id = runtime.allocate(MIB, Stream::DEFAULT).unwrap().id;
    runtime.write(id, &[7; 1 << 20], Stream::DEFAULT).unwrap();
    assert_eq!(runtime.read(id, Stream::DEFAULT).unwrap(), [7; 1 << 20]);
    let chosen = open("tiers.hbm.nodes = [1]\ntiers.host.nodes = [0, 2]").stats();
    let as_one_level = chosen.hardware.replace(" then ", ",");
    assert_eq!(as_one_level, "the CPU, with hbm on node 1 and host on 0,2");
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn topology_respects_a_cpuset() {
    let write =
        |name: &str, text: &str| std::fs::write(format!("/sys/fs/cgroup/{name}"), text).unwrap();
    drop(open(""));
    write("cgroup.subtree_control", "+cpuset");
    std::fs::create_dir("/sys/fs/cgroup/job").unwrap();
    write("job/cpuset.mems", "0,2");
    write("job/cgroup.procs", "0");
    let (two, error) =
        (open("").stats(), try_open("tiers.hbm.nodes = 1", &Registry::default()).err());
    write("job/cpuset.mems", "0");
    let (one, topology) = (open("").stats(), Topology::discover());
    write("cgroup.procs", "0");
    assert_eq!(two.hardware, "the CPU, with hbm on node 0 and host on 2");
    assert!(error.unwrap().to_string().contains("the cpuset forbids node 1; it allows 0,2"));
    assert!(one.hardware.ends_with("both tiers are DRAM (the cpuset allows one NUMA node)"));
    assert_eq!(topology.host.limited_by, "the cpuset's memory");
}

/// Each object of a quarter gets 30 times the writes of the others. Then another quarter does.
fn follows_a_skewed_workload(count: usize, page: &str, size: impl Fn(usize) -> Bytes) {
    let _cpu = OneCpu::new();
    let hot = |phase: usize, index: usize| index % 4 == phase && index >= 4;
    let budget: Bytes = (0..count).filter(|&index| hot(1, index)).map(&size).sum();
    let runtime = open(&format!("[tiers.hbm]\nbudget = {}\npage_size = '{page}'", budget.0));
    let objects: Vec<_> = (0..count).map(|index| Object::new(&runtime, size(index))).collect();
    for phase in [1, 2] {
        let hottest = || objects.iter().enumerate().filter(|o| hot(phase, o.0)).map(|o| o.1);
        assert!(bytes_on(hottest(), HBM) < budget / 3);
        let weight = |index| if hot(phase, index) { 30 } else { 1 };
        while_writing(&objects, weight, || {
            wait_until("90% of the budget is hot", || bytes_on(hottest(), HBM) >= budget * 9 / 10);
            wait_for_samples(&runtime, 20);
        });
        let held = bytes_on(hottest(), HBM);
        println!("{held} of {budget} is hot, and {} has moved", runtime.stats().bytes_moved);
        assert!(held >= budget * 9 / 10);
    }
    runtime.finish();
    objects.iter().for_each(Object::check);
    let stats = runtime.stats();
    // Two full exchanges are four budgets' worth, so nothing has bounced.
    assert!(stats.bytes_moved <= budget * 9 / 2 && stats.bytes_on_demand == Bytes::ZERO);
    assert!(bytes_on(&objects, HBM) <= budget && stats.fast.reserved.high_water <= budget.0);
    assert_eq!(stats.numa.unwrap().nodes[0].resident, bytes_on(&objects, HBM));
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn the_hottest_huge_pages_end_up_in_hbm() {
    follows_a_skewed_workload(68, "2MiB", |_| MIB * 2);
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn the_hottest_small_pages_end_up_in_hbm() {
    follows_a_skewed_workload(28, "64KiB", |index| Bytes::kib(256 + 64 * (index as u64 / 4 % 3)));
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn full_nodes_degrade_to_the_next_and_hot_objects_climb_back() {
    let _cpu = OneCpu::new();
    let runtime = open("tiers.hbm.page_size = '2MiB'");
    let mut objects = Vec::new();
    while bytes_on(objects.iter().rev().take(3), CXL) < MIB * 24 {
        objects.push(Object::new(&runtime, MIB * 8));
    }
    let node_of = |object: &Object| {
        [HBM, DRAM, CXL].into_iter().find(|&n| object.bytes_on(n) == object.size())
    };
    // A node is nearly full before the next is used. It may still take an object later, since the
    // kernel's figure of free memory varies by a few MiB.
    let before = |node| objects.iter().take_while(move |object| node_of(object) != Some(node));
    let nodes: Vec<_> = objects.iter().map(node_of).collect();
    assert!(!nodes.contains(&None), "an object is split between nodes: {nodes:?}");
    assert!(bytes_on(before(DRAM), HBM) >= MIB * 64, "{nodes:?}");
    assert!(bytes_on(before(CXL), DRAM) >= MIB * 256, "{nodes:?}");

    // More is hot than HBM holds, so the rest has to take the place of what is cold in DRAM.
    let hot = objects.len() - 20;
    while_writing(
        &objects,
        |index| u64::from(index >= hot),
        || {
            wait_until("nothing hot is on CXL", || bytes_on(&objects[hot..], CXL) == Bytes::ZERO);
        },
    );
    objects.iter().for_each(Object::check);
    let error = runtime.allocate(Bytes::gib(1), Stream::DEFAULT).unwrap_err();
    assert!(matches!(error, halomem::Error::OutOfMemory { .. }), "{error}");
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn pages_that_the_kernel_put_elsewhere_are_found() {
    let runtime = open("[tiers.hbm]\nbudget = '32MiB'\npage_size = '2MiB'");
    let (object, size) = (runtime.allocate(MIB * 16, Stream::DEFAULT).unwrap(), MIB * 16);
    assert_eq!(object.tier, Tier::Fast);
    // The node fills up between the allocation and its first touch.
    let hog = Hog::new(HBM as u32);
    let content: Vec<u8> = (0..size.0).map(|index| (index / 4093) as u8).collect();
    runtime.write(object.id, &content, Stream::DEFAULT).unwrap();
    let resident =
        || runtime.stats().numa.unwrap().nodes.iter().map(|n| n.resident).collect::<Vec<_>>();
    wait_until("it counts as slow, and is in DRAM", || {
        runtime.stats().slow.used.current == size.0
            && resident() == [Bytes::ZERO, size, Bytes::ZERO]
    });
    let later = objects(&runtime, 1, size);
    assert_eq!(bytes_on(&later, DRAM), size);
    drop(hog);
    while_writing(
        &later,
        |_| 1,
        || wait_until("HBM is used again", || bytes_on(&later, HBM) == size),
    );
    assert!(runtime.read(object.id, Stream::DEFAULT).unwrap() == content);
}

/// Sends every object on to the next level, again and again.
struct Carousel;

impl Policy for Carousel {
    fn rebalance(&mut self, view: &View<'_>, moves: &mut Vec<Move>) {
        moves.extend(view.residents().map(|o| Move::Relocate(o.id, (o.level + 1) % view.levels())));
    }
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn no_write_is_lost_while_pages_move_and_the_rate_is_kept() {
    let mut registry = Registry::default();
    registry.add("carousel", |_| Ok(Carousel));
    for page in ["2MiB", "64KiB"] {
        let hbm = format!("[tiers.hbm]\nbudget = '12MiB'\npage_size = '{page}'");
        let toml = format!("policy.name = 'carousel'\nnuma.move_rate = '64MiB'\n{hbm}");
        let (began, runtime) = (std::time::Instant::now(), try_open(&toml, &registry).unwrap());
        let (objects, rounds) = (objects(&runtime, 4, MIB * 4), AtomicU64::new(0));
        while_writing(
            &objects,
            |_| 1,
            || {
                wait_until("each has moved four times", || {
                    // These die in the queue, or on their way.
                    let passing =
                        Object::new(&runtime, MIB * (2 + rounds.fetch_add(1, Relaxed) % 9));
                    std::thread::sleep(std::time::Duration::from_millis(150));
                    passing.check();
                    runtime.free(passing.id).unwrap();
                    runtime.stats().bytes_moved >= MIB * 16 * 4
                });
            },
        );
        runtime.finish();
        let (stats, seconds) = (runtime.stats(), began.elapsed().as_secs() + 1);
        assert!(stats.bytes_moved <= MIB * 64 * seconds && stats.fetches.count > 0);
        for object in objects {
            object.check();
            runtime.free(object.id).unwrap();
        }
        [Tier::Fast, Tier::Slow].into_iter().for_each(|tier| runtime.trim(tier).unwrap());
        let stats = runtime.stats();
        assert_eq!((stats.fast.reserved.current, stats.slow.reserved.current), (0, 0));
    }
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn lru_moves_on_demand_and_a_rule_in_the_background() {
    let runtime = open("policy.name = 'lru'\ntiers.hbm.budget = '4MiB'");
    let (objects, site) = (objects(&runtime, 6, MIB), runtime.site("layer"));
    assert_eq!((bytes_on(&objects[..2], DRAM), bytes_on(&objects[2..], HBM)), (MIB * 2, MIB * 4));
    runtime.save(objects[0].id, site, Stream::DEFAULT).unwrap();
    runtime.park(objects[0].id).unwrap();
    assert_eq!(runtime.fetch(objects[0].id, Stream::DEFAULT).unwrap().tier, Tier::Fast);
    assert_eq!((objects[0].bytes_on(HBM), runtime.stats().bytes_on_demand), (MIB, MIB * 4));
    runtime.pin(objects[5].id, Tier::Slow).unwrap();
    runtime.step().unwrap();
    wait_until("the rule is obeyed", || objects[5].bytes_on(DRAM) == MIB);
    objects.iter().for_each(Object::check);
}

#[test]
#[ignore = "needs three NUMA nodes: make test-numa"]
fn pages_that_a_forked_child_shares_stay_until_it_ends() {
    let runtime = open("tiers.hbm.budget = '4MiB'");
    let objects = objects(&runtime, 2, MIB);
    // SAFETY: the child only waits to be killed.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        // SAFETY: as above.
        unsafe { libc::_exit(libc::pause()) };
    }
    runtime.pin(objects[0].id, Tier::Slow).unwrap();
    runtime.step().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    let shared = (objects[0].bytes_on(HBM), runtime.stats().slow.used.current);
    // SAFETY: it is this test's child.
    unsafe { (libc::kill(child, libc::SIGKILL), libc::waitpid(child, std::ptr::null_mut(), 0)) };
    assert_eq!(shared, (MIB, 0));
    wait_until("it has moved", || {
        runtime.free(runtime.allocate(MIB, Stream::DEFAULT).unwrap().id).unwrap();
        runtime.step().unwrap();
        objects[0].bytes_on(DRAM) == MIB
    });
}
