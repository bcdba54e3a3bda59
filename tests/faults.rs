//! Each call to the simulated driver fails in turn, and copies go wrong silently.

mod common;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use common::program::{ALL, Op, PARKING, Program, ops};
use common::tensors::Tensors;
use common::{Job, LINK, model};
use halomem::policy::Registry;
use halomem::{
    Allocation, Bytes, Config, Error, KernelHeap, KernelHeapOptions, Kind, Reason, Result, Runtime,
    Sim, SimSpec, Stream, Tier,
};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

const SMALL: &str = "tiers.device.budget = '128KiB'\n";
const OTHER_TIERS: &str = "tiers.unified.budget = '48KiB'\ntiers.host.budget = '64KiB'\n\
                           tiers.peers.devices = 'all'\ntiers.peers.budget = '64KiB'\n";
const KERNEL_HEAP: &str = "tiers.device.budget = '3MiB'\ntiers.device.page_size = '512KiB'\n";
const VERIFY: &str = "runtime.verify = true\n";
const MAIN: Stream = Stream::DEFAULT;
const MIB: Bytes = Bytes::mib(1);

fn sim() -> Sim {
    let sim = Sim::new(SimSpec { fast: MIB * 16, slow: MIB * 32, link: LINK });
    sim.add_peer(MIB, true);
    sim.add_peer(MIB, false);
    sim
}

fn open(sim: &Sim, settings: &str) -> Result<Runtime> {
    Runtime::simulated(&Config::parse(settings, "test")?, &Registry::default(), sim)
}

fn job(settings: &str) -> Job {
    let sim = sim();
    Job { runtime: open(&sim, settings).unwrap(), sim, stream: MAIN }
}

/// Runs a scenario with each of its calls failing in turn, and with the `burst - 1` after it.
/// Returns the names of the calls.
fn in_turn(burst: u64, scenario: impl Fn(Range<u64>) -> Sim) -> BTreeSet<&'static str> {
    let failed = (0..).map(|call| scenario(call..call + burst).failed_calls());
    failed.take_while(|failed| !failed.is_empty()).flatten().collect()
}

fn tolerate<T>(outcome: Result<T>) -> Option<T> {
    let is_expected = |error: &Error| match error {
        Error::Heap(failure) => matches!(failure.reason, Reason::Driver | Reason::Full),
        Error::OutOfMemory { .. } => true,
        _ => error.to_string().ends_with("it was made to fail"),
    };
    outcome.inspect_err(|error| assert!(is_expected(error), "{error}")).ok()
}

fn seeded(kinds: u8, count: usize) -> Vec<Vec<Op>> {
    let mut runner = TestRunner::deterministic();
    (0..count).map(|_| ops(kinds, 60..80).new_tree(&mut runner).unwrap().current()).collect()
}

fn random_program(settings: &str, ops: &[Op], failing: Range<u64>) -> Sim {
    let job = job(settings);
    // About half of the programs are of an even length.
    (settings == SMALL && ops.len().is_multiple_of(2)).then(|| job.turn_to_clearing());
    let mut program = Program::new(&job, job.streams(2));
    job.sim.fail_calls(failing);
    // The second round has a plan.
    for _ in 0..2 {
        ops.iter().for_each(|&op| _ = tolerate(program.run(op)));
        program.finish();
        tolerate(job.runtime.step());
    }
    job.sim.fail_calls(0..0);
    tolerate(job.runtime.step());
    job.step(&model(8, 4));
    job.assert_nothing_is_left();
    job.sim
}

fn assert_among(failed: &BTreeSet<&str>, expected: &str) {
    let missing: Vec<_> = expected.split(' ').filter(|call| !failed.contains(call)).collect();
    assert!(missing.is_empty(), "{missing:?} never failed");
}

#[test]
fn objects_that_park() {
    let mut failed = BTreeSet::new();
    for (ops, burst) in seeded(PARKING, 3).iter().zip([1, 1, 4]) {
        failed.extend(in_turn(burst, |failing| random_program(SMALL, ops, failing)));
    }
    assert_among(&failed, "commit remap pin fast_free record hold_back is_done copy");
}

#[test]
fn objects_that_are_bound_pinned_and_captured() {
    let mut failed = BTreeSet::new();
    for (ops, burst) in seeded(ALL, 4).iter().zip([1, 1, 2, 7]) {
        failed.extend(in_turn(burst, |failing| random_program(SMALL, ops, failing)));
    }
    assert_among(&failed, "fingerprint take copy_if_changed synchronize");
}

#[test]
fn other_tiers_and_verified_moves() {
    let (mut failed, ops) = (BTreeSet::new(), &seeded(ALL, 1)[0]);
    for more in [VERIFY, "policy.name = 'interleave'"] {
        let settings = [SMALL, OTHER_TIERS, more].concat();
        failed.extend(in_turn(1, |failing| random_program(&settings, ops, failing)));
    }
    assert_among(&failed, "room get advise read");
}

#[test]
fn opening_and_trimming() {
    let failed = in_turn(1, |failing| {
        let sim = sim();
        sim.fail_calls(failing);
        let Some(runtime) = tolerate(open(&sim, &[SMALL, OTHER_TIERS].concat())) else {
            return sim;
        };
        let job = Job { sim, runtime, stream: MAIN };
        let filled = |size| tolerate(job.filled(Bytes::kib(size), 0));
        let free = |object: Allocation| job.runtime.free(object.id).unwrap();
        let mut objects = [32; 8].map(filled);
        // Two holes, which the next object joins.
        [0, 2].into_iter().filter_map(|index| objects[index].take()).for_each(free);
        objects.into_iter().chain([filled(64)]).flatten().for_each(free);
        [Tier::Fast, Tier::Slow].into_iter().for_each(|tier| _ = tolerate(job.runtime.trim(tier)));
        job.sim.fail_calls(0..0);
        job.assert_nothing_is_left();
        job.sim
    });
    assert_among(&failed, "unified peers peer reserve create_stream undo_remap decommit unpin put");
}

#[test]
fn a_kernel_heap() {
    let failed = in_turn(1, |failing| {
        let Job { sim, runtime, .. } = job(KERNEL_HEAP);
        let runtime = Arc::new(runtime);
        sim.fail_calls(failing);
        if let Some(heap) = tolerate(KernelHeap::open(runtime.clone(), &Default::default())) {
            // Its thread would make calls of its own.
            heap.stop();
            let blocks: Vec<_> = (0..4).filter_map(|_| tolerate(heap.allocate(MIB))).collect();
            for (value, &block) in (1..).zip(&blocks) {
                sim.fill(block, MIB, value, MAIN, Duration::from_millis(1)).unwrap();
                heap.touch(block, MIB, 10u64.pow(value.into()));
            }
            tolerate(heap.rebalance(MAIN));
            for (value, &block) in (1..).zip(&blocks) {
                assert!(sim.load(block, MIB, MAIN, Duration::ZERO).unwrap() == [value; 1 << 20]);
                tolerate(heap.free(block, MAIN)).or_else(|| heap.free(block, MAIN).ok()).unwrap();
            }
            tolerate(heap.trim(MAIN));
            sim.fail_calls(0..0);
            sim.synchronize();
        }
        sim.fail_calls(0..0);
        let job = Job { sim, runtime: Arc::into_inner(runtime).unwrap(), stream: MAIN };
        job.assert_nothing_is_left();
        job.sim
    });
    assert_among(&failed, "commit_host decommit_host alias unalias write read copy");
}

#[test]
fn a_copy_that_fails_on_the_side_is_reported_once_by_the_next_call() {
    let job = job(SMALL);
    let object = job.filled(Bytes(8000), 9).unwrap();
    job.runtime.pin(object.id, Tier::Slow).unwrap();
    job.sim.fail_calls(0..1);
    job.runtime.park(object.id).unwrap();
    let error = job.runtime.fetch(object.id, MAIN).unwrap_err();
    assert_eq!(error.to_string(), "pin failed: it was made to fail");
    job.runtime.fetch(object.id, MAIN).unwrap();
    assert_eq!(job.runtime.read(object.id, MAIN).unwrap(), [9; 8000]);
}

fn assert_caught<T: std::fmt::Debug>(sim: &Sim, call: impl FnOnce() -> Result<T>) {
    sim.garble_copies(true);
    let error = call().unwrap_err().to_string();
    assert!(error.starts_with("verifying a move failed"), "{error}");
    sim.garble_copies(false);
}

#[test]
fn verify_catches_a_garbled_copy_of_a_parked_object_in_each_direction() {
    let (job, size) = (job(&[SMALL, VERIFY].concat()), Bytes::kib(96));
    let object = job.filled(size, 7).unwrap();
    job.runtime.park(object.id).unwrap();
    assert_caught(&job.sim, || job.filled(size, 0));
    job.runtime.free(job.filled(size, 0).unwrap().id).unwrap();
    assert_caught(&job.sim, || job.runtime.fetch(object.id, MAIN));
    job.runtime.fetch(object.id, MAIN).unwrap();
    assert!(job.runtime.read(object.id, MAIN).unwrap() == [7; 96 << 10]);
}

#[test]
fn verify_catches_a_garbled_copy_of_a_bound_object_in_each_direction() {
    let (job, mut tensors) = (job(&[SMALL, VERIFY].concat()), Tensors::default());
    let id = tensors.add(&job, Bytes::kib(32), Kind::Parameter).unwrap();
    for tier in [Tier::Slow, Tier::Fast] {
        let uses = if tier == Tier::Fast { vec![(id, false)] } else { vec![] };
        let before = tensors.known[&id].0;
        job.runtime.pin(id, tier).unwrap();
        assert_caught(&job.sim, || job.runtime.switch(&uses, MAIN, &mut tensors));
        tensors.read(&job, id, Duration::ZERO);
        tensors.switch(&job, &[(id, false)]);
        tensors.switch(&job, &uses);
        assert_ne!(tensors.known[&id].0, before);
        tensors.read(&job, id, Duration::ZERO);
    }
}

#[test]
fn verify_catches_a_garbled_page_of_a_kernel_heap() {
    let Job { sim, runtime, .. } = job(&[KERNEL_HEAP, VERIFY].concat());
    let heap = KernelHeap::open(Arc::new(runtime), &KernelHeapOptions::default()).unwrap();
    let block = heap.allocate(MIB * 4).unwrap();
    sim.fill(block, MIB * 4, 7, MAIN, Duration::ZERO).unwrap();
    heap.touch(block + MIB * 2, MIB * 2, 1000);
    assert_caught(&sim, || heap.rebalance(MAIN));
    assert_eq!(heap.rebalance(MAIN).unwrap(), MIB * 4);
    assert!(sim.load(block, MIB * 4, MAIN, Duration::ZERO).unwrap() == vec![7; 4 << 20]);
    sim.synchronize();
}
