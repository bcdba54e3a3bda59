//! The runtime on a chain of nodes, on any machine: one node stands for both tiers, so all of it
//! runs but no page has to go anywhere. `tests/guest` has real moves.

use std::io::{Write, stderr};
use std::time::{Duration, Instant};

use halomem::policy::Registry;
use halomem::{
    Addr, Allocation, Bytes, Config, Kind, ObjectId, Owner, Runtime, Stream, Tier, Topology,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const STREAM: Stream = Stream::DEFAULT;
const MIB: Bytes = Bytes::mib(1);

fn one_node() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"))?;
    let node = allowed.trim().split([',', '-']).next()?;
    Some(format!("runtime.backend = 'cpu'\ntiers.hbm.nodes = {node}\ntiers.host.nodes = {node}\n"))
}

/// Asks the kernel itself, so that no failure of halomem's can pass for a machine that lacks them.
fn has_numa_calls() -> bool {
    // SAFETY: both calls are for no pages at all.
    let answers = unsafe {
        [
            libc::syscall(libc::SYS_mbind, 0, 0, 0, 0, 0, 0),
            libc::syscall(libc::SYS_move_pages, 0, 0, 0, 0, 0, 0),
        ]
    };
    let has_nodes = std::path::Path::new("/sys/devices/system/node/has_memory").exists();
    answers == [0, 0] && has_nodes
}

/// `None`, having said so, if this kernel or sandbox has no NUMA calls.
fn open(toml: &str) -> Option<Runtime> {
    if !has_numa_calls() {
        // Straight to the stream, which the harness doesn't capture.
        stderr().write_all(b"skipped: this machine has no mbind and move_pages\n").unwrap();
        return None;
    }
    let config = Config::parse(&(one_node().unwrap() + toml), "test.toml").unwrap();
    let runtime = Runtime::open(&config, &Registry::default(), 0).unwrap();
    assert!(!runtime.stats().numa.unwrap().nodes.is_empty(), "{}", runtime.stats());
    Some(runtime)
}

/// Makes one system call fail on this thread, and those that it starts, as a container would.
fn refusing<T: Send>(call: libc::c_long, work: impl FnOnce() -> T + Send) -> T {
    let refuse = || {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
        // SAFETY: the program outlives the calls, which only restrict this thread.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(refuse).join().unwrap())
}

/// Eight layers, each with a temporary of 2 MiB and an output of 1 MiB that backward needs. Returns
/// the tiers of the temporaries.
fn step(runtime: &Runtime) -> Vec<Tier> {
    let mut tiers = Vec::new();
    let mut temporary = || {
        let object = runtime.allocate(MIB * 2, STREAM).unwrap();
        tiers.push(object.tier);
        object.id
    };
    let mut saved = Vec::new();
    for layer in 0..8 {
        let (output, scratch) = (runtime.allocate(MIB, STREAM).unwrap(), temporary());
        runtime.write(output.id, &[layer; 4096], STREAM).unwrap();
        runtime.free(scratch).unwrap();
        runtime.save(output.id, runtime.site("layer"), STREAM).unwrap();
        runtime.park(output.id).unwrap();
        saved.push((layer, output.id));
    }
    for (layer, id) in saved.into_iter().rev() {
        runtime.fetch(id, STREAM).unwrap();
        runtime.free(temporary()).unwrap();
        assert_eq!(runtime.read(id, STREAM).unwrap()[..4096], [layer; 4096]);
        runtime.free(id).unwrap();
    }
    runtime.step().unwrap();
    tiers
}

#[test]
fn halo_keeps_room_for_temporaries_and_moves_nothing() {
    for (policy, are_all_fast) in [("halo", true), ("prefer-fast", false)] {
        let toml = format!("policy.name = '{policy}'\ntiers.hbm.budget = '4.5MiB'");
        let Some(runtime) = open(&toml) else { return };
        assert!(step(&runtime).contains(&Tier::Slow));
        let spilled = runtime.stats().bytes_spilled;
        assert_eq!(step(&runtime) == [Tier::Fast; 16], are_all_fast);
        assert_eq!(runtime.stats().bytes_spilled == spilled, are_all_fast);
        assert_eq!(runtime.stats().bytes_moved, Bytes::ZERO);
    }
}

#[test]
fn an_idle_object_gives_way_to_the_work_of_a_pass() {
    let Some(runtime) = open("tiers.hbm.budget = '4.5MiB'") else { return };
    let (idle, began) = (runtime.allocate(MIB * 4, STREAM).unwrap(), Instant::now());
    assert_eq!(idle.tier, Tier::Fast);
    while step(&runtime) != [Tier::Fast; 16] {
        assert!(began.elapsed() < Duration::from_secs(60), "{}", runtime.stats());
    }
    let now = runtime.fetch(idle.id, STREAM).unwrap();
    assert_eq!((now.addr, now.tier), (idle.addr, Tier::Slow));
}

#[test]
fn a_job_that_fits_is_not_sampled() {
    let Some(runtime) = open("tiers.hbm.budget = '64MiB'") else { return };
    let _held = runtime.allocate(MIB * 8, STREAM).unwrap();
    (0..3).for_each(|_| assert_eq!(step(&runtime), [Tier::Fast; 16]));
    std::thread::sleep(Duration::from_millis(100));
    let stats = runtime.stats();
    assert_eq!((stats.numa.unwrap().samples, stats.slow.reserved.high_water), (0, 0));
}

#[test]
fn a_refused_call_leaves_a_working_runtime_that_says_what_is_off() {
    if open("").is_none() {
        return;
    }
    for (call, sampler, off) in [
        (libc::SYS_mbind, "auto", "both tiers are DRAM (the kernel refused mbind: "),
        (libc::SYS_move_pages, "auto", "(pages can't move: the kernel refused move_pages: "),
        (libc::SYS_perf_event_open, "faults", "(no `faults` sampler: the kernel refused perf_"),
        (libc::SYS_madvise, "auto", "(no `referenced` sampler: MADV_COLD clears no bits"),
    ] {
        let rest = format!("tiers.hbm.budget = '4MiB'\nnuma.sampler = '{sampler}'");
        let config = Config::parse(&(one_node().unwrap() + &rest), "test.toml").unwrap();
        let summary = refusing(call, || {
            let runtime = Runtime::open(&config, &Registry::default(), 0).unwrap();
            (0..2).for_each(|_| _ = step(&runtime));
            runtime.finish();
            runtime.stats().to_string()
        });
        assert!(summary.lines().next().unwrap().contains(off), "{summary}");
    }
}

#[test]
fn a_node_without_figures_is_measured() {
    if open("").is_none() {
        return;
    }
    let topology = Topology::discover();
    let node = topology.nodes.iter().find(|node| node.allowed && !node.cpus.is_empty()).unwrap();
    assert!(node.bandwidth.unwrap() > Bytes::ZERO && node.latency_ns.unwrap() > 0, "{topology}");
}

#[test]
fn wrong_settings_name_their_line_and_what_is_valid() {
    for (toml, expected) in [
        ("tiers.hbm.nodes = [4000]", "a.toml:2: tiers.hbm.nodes: there is no node 4000"),
        ("tiers.host.nodes = [1, 1]", "a.toml:2: tiers.host.nodes: node 1 is listed twice"),
        ("tiers.host.nodes = [-1]", "expected the numbers of NUMA nodes"),
        ("tiers.host.nodes = [0.5]", "expected the numbers of NUMA nodes"),
        ("tiers.host.nodes = []", "expected the numbers of NUMA nodes"),
        ("tiers.hbm.nodes = '0-1'", "expected a list of numbers, like [0, 1]"),
        ("numa.sampler = 'referened'", "the nearest is \"referenced\""),
        ("numa.sampling_cost = 0.01", "numa.sampling_cost: expected a share of one core"),
        ("numa.move_rate = 5", "numa.move_rate: expected at least \"1MiB\""),
        ("numa.rate = 5", "unknown key \"rate\""),
    ] {
        let opened = Config::parse(&format!("runtime.backend = 'cpu'\n{toml}"), "a.toml")
            .and_then(|config| Runtime::open(&config, &Registry::default(), 0));
        let error = opened.err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// Nothing may ask it anything.
struct Absent;

impl Owner for Absent {
    fn can_rebind(&mut self, _id: ObjectId) -> bool {
        unreachable!()
    }

    fn was_written(&mut self, _id: ObjectId) -> bool {
        unreachable!()
    }

    fn rebind(&mut self, _id: ObjectId, _addr: Addr) {
        unreachable!()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn addresses_bytes_and_budgets_hold_under_every_policy(
        policy in 0..7usize,
        program in prop::collection::vec((0..10, 1..700_000u64), 1..120),
    ) {
        let policy = Registry::default().names().nth(policy).unwrap().to_owned();
        let budgets = "tiers.hbm.budget = '2MiB'\ntiers.host.budget = '4MiB'";
        let Some(runtime) = open(&format!("policy.name = '{policy}'\n{budgets}")) else { return Ok(()) };
        let mut live: Vec<(Allocation, Vec<u8>)> = Vec::new();
        for (action, number) in program {
            let index = number as usize % live.len().max(1);
            match (action, live.get(index)) {
                (0..4, _) | (_, None) => {
                    let content = vec![number as u8; (number >> (action % 2 * 4)) as usize];
                    match runtime.allocate(Bytes(content.len() as u64), STREAM) {
                        Ok(object) => {
                            runtime.write(object.id, &content, STREAM)?;
                            live.push((object, content));
                        }
                        Err(error) => prop_assert!(error.to_string().starts_with("Tried to")),
                    }
                }
                (4 | 5, _) => runtime.free(live.swap_remove(index).0.id)?,
                (6, Some((object, content))) if content.len() % 2 == 0 => {
                    runtime.bind(object.id, Kind::State, runtime.site("state"))?;
                    runtime.switch(&[(object.id, true)], STREAM, &mut Absent)?;
                    runtime.settle(STREAM, &mut Absent)?;
                }
                (6, Some((object, _))) => {
                    runtime.save(object.id, runtime.site("here"), STREAM)?;
                    runtime.park(object.id)?;
                    prop_assert_eq!(runtime.fetch(object.id, STREAM)?.addr, object.addr);
                }
                (7, Some((object, _))) => runtime.pin(object.id, [Tier::Fast, Tier::Slow][index % 2])?,
                (8, _) => runtime.trim([Tier::Fast, Tier::Slow][index % 2])?,
                _ => runtime.step()?,
            }
        }
        for (object, content) in live {
            prop_assert!(runtime.read(object.id, STREAM)? == content);
            runtime.free(object.id)?;
        }
        runtime.finish();
        [Tier::Fast, Tier::Slow].into_iter().try_for_each(|tier| runtime.trim(tier))?;
        let stats = runtime.stats();
        for (tier, budget) in [(stats.fast, MIB * 2), (stats.slow, MIB * 4)] {
            prop_assert!(tier.reserved.high_water <= budget.0);
            prop_assert_eq!((tier.used.current, tier.reserved.current, tier.blocks.current), (0, 0, 0));
        }
    }
}

#[test]
fn a_permanent_object_leaves_its_room_to_a_pass_that_is_short_of_it() {
    for (budget, expected) in [("4.5MiB", Tier::Slow), ("64MiB", Tier::Fast)] {
        let Some(runtime) = open(&format!("tiers.hbm.budget = '{budget}'")) else { return };
        let outputs = [(); 8].map(|()| {
            let id = runtime.allocate(MIB, STREAM).unwrap().id;
            runtime.save(id, runtime.site("layer"), STREAM).map(|()| id).unwrap()
        });
        outputs.into_iter().for_each(|id| runtime.free(id).unwrap());
        // As an optimizer makes its state: in the first step, after backward.
        assert_eq!(runtime.allocate(MIB * 3, STREAM).unwrap().tier, expected);
    }
}
