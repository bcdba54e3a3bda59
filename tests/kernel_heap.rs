//! The host's side of a kernel heap, on the simulated device. `tests/kernels` has the device's.

use std::sync::Arc;
use std::time::Duration;

use halomem::policy::Registry;
use halomem::{
    Addr, Bytes, Config, Error, KernelHeap, KernelHeapOptions, Reason, Runtime, Sim, SimSpec,
    Stream, Tier,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MAIN: Stream = Stream::DEFAULT;
const MIB: Bytes = Bytes::mib(1);
const A_WHILE: Duration = Duration::from_millis(1);

struct Machine {
    sim: Sim,
    runtime: Arc<Runtime>,
    heap: KernelHeap,
}

/// The heap's tables take 1 MiB of the budget.
fn machine(policy: &str, budget_mib: u64, host_mib: u64) -> Machine {
    let sim =
        Sim::new(SimSpec { fast: Bytes::mib(64), slow: Bytes::mib(host_mib), link: Bytes::gib(1) });
    let text = format!("[tiers.device]\nbudget = '{budget_mib}MiB'\npage_size = '512KiB'");
    let config = Config::parse(&text, "test").unwrap().with_policy(policy);
    let runtime = Arc::new(Runtime::simulated(&config, &Registry::default(), &sim).unwrap());
    let heap = KernelHeap::open(runtime.clone(), &KernelHeapOptions::default()).unwrap();
    Machine { sim, runtime, heap }
}

impl Machine {
    fn filled(&self, size: Bytes, value: u8) -> halomem::Result<Addr> {
        let block = self.heap.allocate(size)?;
        self.sim.fill(block, size, value, MAIN, A_WHILE).map(|()| block)
    }

    fn holds(&self, block: Addr, size: Bytes, value: u8) -> bool {
        self.sim.load(block, size, MAIN, A_WHILE).unwrap() == vec![value; size.0 as usize]
    }

    fn close(self) {
        self.sim.synchronize();
        drop(self.heap);
        let stats = self.runtime.stats();
        assert!(stats.fast.reserved.high_water <= stats.fast.budget.0);
        assert_eq!((stats.fast.used.current, stats.slow.used.current), (0, 0));
        self.runtime.trim(Tier::Fast).and(self.runtime.trim(Tier::Slow)).unwrap();
        assert_eq!((self.sim.held(), self.sim.faults()), ((Bytes::ZERO, Bytes::ZERO), vec![]));
    }
}

fn reason(error: Error) -> Reason {
    let Error::Heap(failure) = error else { panic!("{error}") };
    failure.reason
}

#[test]
fn one_block_goes_on_past_the_budget_until_the_host_is_full() {
    let m = machine("halo", 5, 8);
    let block = m.filled(MIB * 10, 7).unwrap();
    let stats = m.heap.stats();
    assert_eq!((stats.device_bytes, stats.host_bytes), (MIB * 5, MIB * 6));
    assert_eq!(m.runtime.stats().bytes_spilled, MIB * 6);

    let error = m.heap.allocate(MIB * 3).unwrap_err();
    assert!(error.to_string().contains("3.00 MiB: the heap is full"), "{error}");
    assert_eq!(m.heap.stats().host_bytes, MIB * 6);
    let (across, mut seen) = (block + MIB * 4, [0; 6]);
    m.heap.write(Addr(across.0 - 2), &[1, 2, 3, 4], MAIN).unwrap();
    m.heap.read(Addr(across.0 - 3), &mut seen, MAIN).unwrap();
    assert_eq!(seen, [7, 1, 2, 3, 4, 7]);
    assert!(m.heap.read(block + MIB * 10, &mut seen, MAIN).is_err());
    assert!(m.holds(block, MIB * 3, 7) && m.filled(MIB * 2, 8).is_ok());
    m.close();
}

#[test]
fn the_runtime_and_the_heap_take_turns_with_one_budget() {
    let m = machine("halo", 9, 0);
    let side = m.runtime.create_stream().unwrap();
    for _ in 0..2 {
        let object = m.runtime.allocate(MIB * 8, side).unwrap();
        m.sim.fill(object.addr, MIB * 8, 1, side, A_WHILE).unwrap();
        assert_eq!(reason(m.heap.allocate(MIB).unwrap_err()), Reason::Full);
        // The fill is still queued. The sim would report a race with it.
        m.runtime.free(object.id).unwrap();
        let block = m.filled(MIB * 8, 2).unwrap();
        assert!(m.runtime.allocate(MIB, side).is_err());
        m.heap.free(block, MAIN).unwrap();
        m.heap.stop();
        m.sim.synchronize();
    }
    m.close();
}

#[test]
fn a_freed_block_is_not_handed_out_while_its_stream_uses_it() {
    let m = machine("halo", 9, 0);
    let first = m.filled(MIB, 1).unwrap();
    m.heap.free(first, MAIN).unwrap();
    assert_eq!(reason(m.heap.free(first, MAIN).unwrap_err()), Reason::DoubleFree);
    assert_ne!(m.heap.allocate(MIB).unwrap(), first);
    m.sim.synchronize();
    assert_eq!(m.heap.allocate(MIB).unwrap(), first);
    assert_eq!(reason(m.heap.free(first + Bytes(512), MAIN).unwrap_err()), Reason::ForeignFree);
    m.close();
}

#[test]
fn the_policy_decides_whether_hot_pages_move_and_addresses_stay() {
    for (policy, on_host, moved) in
        [("halo", 2, 4), ("lru", 2, 4), ("prefer-fast", 2, 0), ("slow-only", 7, 0)]
    {
        let m = machine(policy, 5, 16);
        let [warm, cold, hot] = [1, 2, 3].map(|value| m.filled(MIB * 2, value).unwrap());
        assert_eq!(m.heap.stats().host_bytes, MIB * on_host, "{policy}");
        for expected in [moved, 0] {
            m.heap.touch(warm, MIB * 2, 900);
            m.heap.touch(hot, MIB * 2, 1000);
            assert_eq!(m.heap.rebalance(MAIN).unwrap(), MIB * expected, "{policy}");
        }
        assert!(m.holds(warm, MIB * 2, 1) && m.holds(cold, MIB * 2, 2) && m.holds(hot, MIB * 2, 3));
        assert_eq!(m.runtime.stats().bytes_moved, MIB * moved);
        m.close();
    }
}

#[test]
fn pages_move_only_once_every_stream_is_done_with_them() {
    let m = machine("halo", 5, 16);
    let side = m.runtime.create_stream().unwrap();
    m.runtime.free(m.runtime.allocate(Bytes(512), side).unwrap().id).unwrap();
    m.runtime.trim(Tier::Fast).unwrap();
    let [cold, hot] = [MIB * 4, MIB * 2].map(|size| m.heap.allocate(size).unwrap());
    m.sim.fill(cold, MIB * 4, 1, side, A_WHILE).unwrap();
    m.sim.fill(hot, MIB * 2, 2, side, A_WHILE).unwrap();
    m.heap.touch(hot, MIB * 2, 1000);
    assert_eq!(m.heap.rebalance(MAIN).unwrap(), MIB * 4);
    assert!(m.holds(cold, MIB * 4, 1) && m.holds(hot, MIB * 2, 2));
    m.close();
}

#[test]
fn no_page_moves_while_another_thread_may_launch() {
    let m = machine("halo", 5, 16);
    let [_, hot] = [MIB * 4, MIB * 2].map(|size| m.filled(size, 1).unwrap());
    m.heap.touch(hot, MIB * 2, 1000);
    m.heap.handle().unwrap();
    let elsewhere = || std::thread::scope(|it| it.spawn(|| m.heap.rebalance(MAIN)).join().unwrap());
    assert!(elsewhere().unwrap_err().to_string().contains("another thread may launch"));
    m.heap.check().unwrap();
    assert_eq!(elsewhere().unwrap(), MIB * 4);
    // Neither a thread that has ended nor the caller can be about to launch.
    std::thread::scope(|it| it.spawn(|| m.heap.handle()).join().unwrap()).unwrap();
    m.heap.handle().unwrap();
    assert_eq!(m.heap.rebalance(MAIN).unwrap(), Bytes::ZERO);
    m.close();
}

#[test]
fn pages_come_home_once_there_is_room() {
    let m = machine("halo", 5, 16);
    let object = m.runtime.allocate(MIB * 4, MAIN).unwrap();
    let block = m.filled(MIB * 3, 1).unwrap();
    m.runtime.free(object.id).unwrap();
    m.heap.touch(block, MIB * 3, 3);
    assert_eq!(m.heap.rebalance(MAIN).unwrap(), MIB * 3);
    assert!(m.heap.stats().host_bytes == Bytes::ZERO && m.holds(block, MIB * 3, 1));
    m.close();
}

#[test]
fn host_callers_grow_through_the_service_and_reuse_without_it() {
    let m = machine("halo", 5, 16);
    let mut seen = m.heap.stats().host_requests;
    let mut asked = || std::mem::replace(&mut seen, m.heap.stats().host_requests) < seen;
    for is_cold in [true, false] {
        let objects = [Tier::Fast, Tier::Slow].map(|tier| {
            let object = m.runtime.allocate(MIB * 4, MAIN).unwrap();
            assert_eq!((object.tier, asked()), (tier, is_cold));
            object
        });
        objects.iter().for_each(|object| m.runtime.free(object.id).unwrap());
    }
    m.heap.allocate(MIB * 6).unwrap();
    assert!(asked());
    m.close();
}

#[test]
fn a_full_host_tier_is_still_rearranged_beside_a_heap() {
    let m = machine("slow-only", 2, 8);
    let pieces = [0; 3].map(|_| m.runtime.allocate(MIB * 2, MAIN).unwrap());
    pieces.iter().for_each(|piece| m.runtime.free(piece.id).unwrap());
    let whole = m.runtime.allocate(MIB * 6, MAIN).unwrap();
    assert_eq!(m.runtime.stats().out_of_memory, 0);
    assert!(m.runtime.allocate(MIB * 6, MAIN).is_err());
    assert_eq!(m.runtime.stats().out_of_memory, 1);
    m.runtime.free(whole.id).unwrap();
    m.close();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn random_programs_lose_nothing(ops in prop::collection::vec((0..9, 1..3000u64), 1..60)) {
        let m = machine("halo", 8, 8);
        let (mut blocks, mut objects) = (Vec::new(), Vec::new());
        for (step, (op, n)) in ops.into_iter().enumerate() {
            let (size, value) = (Bytes(n * 1001), step as u8);
            match op {
                0..3 => match m.filled(size, value) {
                    Ok(block) => blocks.push((block, size, value)),
                    Err(error) => prop_assert_eq!(reason(error), Reason::Full),
                },
                3 | 4 if !blocks.is_empty() => {
                    let (block, size, value) = blocks.swap_remove(n as usize % blocks.len());
                    prop_assert!(m.holds(block, size, value));
                    m.heap.free(block, MAIN).unwrap();
                }
                5 if !blocks.is_empty() => {
                    let (block, size, _) = blocks[n as usize % blocks.len()];
                    m.heap.touch(block, size, n);
                    m.heap.rebalance(MAIN).unwrap();
                }
                6 => objects.extend(m.runtime.allocate(size, MAIN).inspect(|object| {
                    m.sim.fill(object.addr, size, value, MAIN, A_WHILE).unwrap();
                })),
                7 if !objects.is_empty() => m.runtime.free(objects.remove(0).id).unwrap(),
                _ if n % 2 == 0 => m.heap.trim(MAIN).unwrap(),
                _ => m.runtime.trim(Tier::Fast).unwrap(),
            }
        }
        prop_assert!(blocks.iter().all(|&(block, size, value)| m.holds(block, size, value)));
        objects.iter().for_each(|object| m.runtime.free(object.id).unwrap());
        m.close();
    }
}
