//! Seeded random programs on several streams and threads.

mod common;

use std::sync::Mutex;

use common::Job;
use common::program::{ALL, PARKING, Program, ops};
use halomem::{Bytes, Config, Error, Result};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const BUDGET: Bytes = Bytes::kib(128);
const POLICIES: &[&str] =
    &["halo", "halo", "halo", "lru", "prefer-fast", "slow-only", "interleave"];

fn job(policy: &str, host: Bytes) -> Job {
    let config = Config::default().with_policy(policy).with_budget(BUDGET.into());
    Job::with(&config.with_host_budget(host.into()))
}

fn check(job: &Job, host: Bytes, outcome: Result<()>) {
    assert!(matches!(outcome, Ok(()) | Err(Error::OutOfMemory { .. })), "{outcome:?}");
    let (fast, slow) = job.sim.held();
    assert!(fast <= BUDGET && slow <= host);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

    #[test]
    fn nothing_races_leaks_or_is_lost(
        policy in prop::sample::select(POLICIES),
        stream_count in 1..4usize,
        host in prop::sample::select(vec![Bytes::kib(96), Bytes::mib(4)]),
        ops in prop_oneof![ops(PARKING, 1..120), ops(ALL, 1..160)],
        clears: bool,
    ) {
        let job = job(policy, host);
        (clears && ["halo", "lru"].contains(&policy)).then(|| job.turn_to_clearing());
        let mut program = Program::new(&job, job.streams(stream_count));
        // Repeats let plans form.
        for _ in 0..3 {
            ops.iter().for_each(|&op| check(&job, host, program.run(op)));
            program.finish();
        }
        job.assert_nothing_is_left();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 30, max_shrink_iters: 0, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    /// The programs are seeded, and their interleaving is the scheduler's.
    #[test]
    fn threads_share_a_runtime_and_hand_each_other_parked_objects(
        policy in prop::sample::select(POLICIES),
        host in prop::sample::select(vec![Bytes::kib(512), Bytes::mib(16)]),
        programs in prop::collection::vec(ops(PARKING, 100..200), 8),
    ) {
        let (job, shelf) = (job(policy, host), Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            for ops in &programs {
                let (job, shelf) = (&job, &shelf);
                scope.spawn(move || {
                    let mut program = Program::new(job, job.streams(3));
                    for &op in ops {
                        check(job, host, program.run(op));
                        let shelf = &mut *shelf.lock().unwrap();
                        match op.1 % 8 {
                            0 => shelf.extend(program.objects.pop_if(|object| object.parked)),
                            1 => program.objects.extend(shelf.pop()),
                            _ => std::thread::yield_now(),
                        }
                    }
                    program.objects.append(&mut shelf.lock().unwrap());
                    program.finish();
                });
            }
        });
        job.assert_nothing_is_left();
    }
}
