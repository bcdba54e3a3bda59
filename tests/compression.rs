//! Compressed copies of bound objects, on the simulated device.

mod common;

use std::time::Duration;

use common::model::{Model, Shape};
use common::tensors::Tensors;
use common::{Job, LINK};
use halomem::{Bytes, Config, GraphPool, Kind, ObjectId, Result, Tier};
use proptest::prelude::*;

const ALWAYS: &str = "policy.halo.compress = true\n";
const SIZE: Bytes = Bytes(128 * 1024 + 1024);
const COUNT: usize = 8;

fn job(settings: &str, budget: Bytes) -> Job {
    Job::with(&Config::parse(settings, "test").unwrap().with_budget(budget.into()))
}

/// Weights of which three fit.
struct Weights {
    job: Job,
    tensors: Tensors,
    ids: Vec<ObjectId>,
}

impl Weights {
    fn new(settings: &str) -> Self {
        let job = job(settings, SIZE * 7 / 2);
        let mut tensors = Tensors { knows_writes: true, reveals: true, ..Tensors::default() };
        let mut add = |index| {
            let id = tensors.add(&job, SIZE, Kind::Parameter).unwrap();
            (0..=index).for_each(|_| tensors.write(&job, id));
            tensors.switch(&job, &[]);
            id
        };
        let ids = (0..COUNT).map(&mut add).collect();
        Self { job, tensors, ids }
    }

    fn compressed() -> Self {
        let mut weights = Self::new(ALWAYS);
        assert!(weights.compressed_in(6) > 0);
        weights
    }

    fn read(&mut self, index: usize) -> Result<()> {
        let Self { job, tensors, ids } = self;
        job.runtime.switch(&[(ids[index], false)], job.stream, tensors)?;
        tensors.read(job, ids[index], Duration::ZERO);
        Ok(())
    }

    /// How many weights come in compressed in the last of so many steps.
    fn compressed_in(&mut self, steps: usize) -> u64 {
        let mut step = |_| {
            let before = self.job.runtime.stats().bytes_compressed;
            (0..COUNT).try_for_each(|index| self.read(index)).unwrap();
            self.job.runtime.step().unwrap();
            (self.job.runtime.stats().bytes_compressed - before).0 / Bytes::kib(128).0
        };
        (0..steps).map(&mut step).fold(0, |_, last| last)
    }

    fn end_all(&mut self) {
        self.job.runtime.end_all_compression(&mut self.tensors).unwrap();
    }

    fn check_in_place(&self) {
        self.ids.iter().for_each(|&id| self.tensors.read(&self.job, id, Duration::ZERO));
    }

    fn finish(self) {
        self.ids.iter().for_each(|&id| self.job.runtime.free(id).unwrap());
        self.job.assert_nothing_is_left();
    }

    /// One operation of a random program. After an error the model is still right.
    fn run(&mut self, op: u8, index: usize) -> Result<()> {
        let (id, Self { job, tensors, .. }) = (self.ids[index], &mut *self);
        match op {
            0 => {
                job.runtime.switch(&[(id, true)], job.stream, tensors)?;
                tensors.write(job, id);
            }
            1 | 2 => {
                job.runtime.reveal(id, tensors)?;
                tensors.read(job, id, Duration::ZERO);
                if op == 1 {
                    tensors.write(job, id);
                    tensors.written.insert(id);
                }
            }
            3 => {
                job.runtime.end_all_compression(tensors)?;
                self.check_in_place();
            }
            4 => tensors.reveals = index > 0,
            5 => job.runtime.settle(job.stream, tensors)?,
            // Weights then spill.
            6 => {
                let ballast = job.runtime.allocate(SIZE * 3, job.stream)?.id;
                let read = self.read(index);
                self.job.runtime.free(ballast).and(read)?;
            }
            7 if index == 0 => job.runtime.pin(id, Tier::Slow)?,
            _ => {
                (0..COUNT).try_for_each(|index| self.read(index))?;
                self.job.runtime.step()?;
            }
        }
        Ok(())
    }
}

#[derive(Debug, PartialEq)]
struct Step {
    seconds: f64,
    forecast: f64,
    compressed: Bytes,
}

/// A settled step through frozen weights, half of which fit.
fn frozen_step(settings: &str, forward: f64) -> Step {
    let job = job(settings, Bytes::mib(2));
    let shape = Shape {
        weights: &[32, 32],
        layers: 16,
        trains: false,
        passes: 1,
        forward,
        logits: 8,
        clips: None,
    };
    let mut model = Model::new(&job, shape);
    (model.tensors.knows_writes, model.tensors.reveals) = (true, true);
    let mut step = |_| {
        let began = job.sim.synchronize();
        model.pass(&job);
        model.update(&job);
        (job.sim.synchronize() - began).as_secs_f64()
    };
    let seconds = (0..8).map(&mut step).fold(0.0, |_, last| last);
    let stats = job.runtime.stats();
    assert_eq!(job.sim.faults(), [""; 0]);
    Step { seconds, forecast: stats.forecast.unwrap().seconds, compressed: stats.bytes_compressed }
}

#[test]
fn the_planner_compresses_only_where_the_job_waits_for_the_link() {
    let never = "policy.halo.compress = false";
    let (plain, chosen) = (frozen_step(never, 0.05), frozen_step("", 0.05));
    assert!(plain.compressed == Bytes::ZERO && chosen.compressed > LINK);
    let (measured, forecast) = (chosen.seconds / plain.seconds, chosen.forecast / plain.forecast);
    assert!(measured < 0.85 && (measured - forecast).abs() < 0.03, "{measured} {forecast}");
    assert_eq!(frozen_step("", 2.0), frozen_step(never, 2.0));
}

#[test]
fn compression_takes_no_more_host_memory_and_less_of_the_link() {
    let [plain, compressed] = ["policy.halo.compress = false", ALWAYS].map(|settings| {
        let mut weights = Weights::new(settings);
        weights.compressed_in(30);
        let stats = weights.job.runtime.stats();
        weights.finish();
        stats
    });
    assert_eq!(plain.slow.reserved.high_water, compressed.slow.reserved.high_water);
    assert!(compressed.bytes_fetched < plain.bytes_fetched * 81 / 100);
}

#[test]
fn a_read_that_is_not_announced_fails_and_gets_no_other_bits() {
    let Weights { job, tensors, .. } = Weights::compressed();
    let read = |&(addr, size, value): &_| {
        let bytes = job.sim.load(addr, size, job.stream, Duration::ZERO).ok()?;
        Some(bytes.iter().all(|&byte| byte == value))
    };
    let outcomes: Vec<_> = tensors.known.values().map(read).collect();
    assert!(outcomes.contains(&None) && !outcomes.contains(&Some(false)));
}

#[test]
fn nothing_is_compressed_for_an_owner_that_may_miss_a_use_nor_under_verify() {
    let changes: [fn(&mut Tensors); 2] = [|it| it.reveals = false, |it| it.knows_writes = false];
    for change in changes {
        let mut weights = Weights::compressed();
        change(&mut weights.tensors);
        assert_eq!(weights.compressed_in(3), 0);
        weights.check_in_place();
        assert_eq!(weights.compressed_in(12), 0);
        weights.finish();
    }
    assert_eq!(Weights::new(&format!("{ALWAYS}runtime.verify = true")).compressed_in(6), 0);
}

#[test]
fn a_write_that_only_the_fingerprint_sees_is_kept() {
    let mut weights = Weights::compressed();
    weights.tensors.knows_writes = false;
    for index in 0..COUNT {
        weights.read(index).unwrap();
        weights.tensors.write(&weights.job, weights.ids[index]);
    }
    weights.compressed_in(2);
    weights.finish();
}

#[test]
fn a_copy_that_keeps_being_expanded_waits_ever_longer() {
    let mut weights = Weights::compressed();
    let mut wait = || {
        weights.end_all();
        (1..).find(|_| weights.compressed_in(1) > 0).unwrap()
    };
    let waits = [(); 2].map(|()| wait());
    assert!((8..12).contains(&waits[0]) && waits[1] > 8, "{waits:?}");
    weights.compressed_in(80);
    weights.end_all();
    assert!(weights.compressed_in(4) > 0);
}

#[test]
fn a_weight_can_be_revealed_in_a_capture() {
    let mut weights = Weights::compressed();
    weights.job.runtime.begin_capture(GraphPool(1)).unwrap();
    weights
        .ids
        .iter()
        .for_each(|&id| weights.job.runtime.reveal(id, &mut weights.tensors).unwrap());
    weights.job.runtime.end_capture().unwrap();
    weights.check_in_place();
    weights.job.runtime.release_graph(GraphPool(1)).unwrap();
    weights.compressed_in(2);
    weights.finish();
}

#[test]
fn no_failed_call_loses_a_weight() {
    let mut failed = Vec::new();
    for call in (0..).step_by(3) {
        let mut weights = Weights::new(ALWAYS);
        weights.compressed_in(2);
        weights.job.sim.fail_calls(call..call + 1);
        [9, 9, 6, 2, 9, 3].into_iter().for_each(|op| _ = weights.run(op, 4));
        weights.job.sim.fail_calls(0..0);
        _ = weights.job.runtime.step();
        let [call] = weights.job.sim.failed_calls()[..] else { break };
        failed.push(call);
        weights.compressed_in(1);
        weights.end_all();
        weights.check_in_place();
        weights.finish();
    }
    assert!(["expand", "copy", "synchronize"].iter().all(|call| failed.contains(call)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn any_program_gets_its_bytes_back(ops in prop::collection::vec((0..16u8, 0..COUNT), 10..40)) {
        let mut weights = Weights::compressed();
        ops.into_iter().try_for_each(|(op, index)| weights.run(op, index)).unwrap();
        weights.end_all();
        weights.check_in_place();
        weights.finish();
    }
}
