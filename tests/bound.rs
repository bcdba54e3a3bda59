//! Bound objects on the simulated device. Times here are virtual.

mod common;

use std::time::Duration;

use common::Job;
use common::model::{Model, Shape, UNIT};
use common::tensors::Tensors;
use halomem::{Bytes, Config, Error, Kind, Stream, Tier};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The time of five steps after three, and the bytes in each.
struct Measured {
    seconds: f64,
    written: Bytes,
    written_in_update: Bytes,
    spilled: Bytes,
}

fn measure(shape: Shape, policy: &str, units: u64) -> Measured {
    let job = Job::new(policy, UNIT * units);
    let mut model = Model::new(&job, shape);
    let mut written_in_update = Bytes::ZERO;
    let [before, after] = [3, 5].map(|steps| {
        for _ in 0..steps {
            (0..shape.passes).for_each(|_| model.pass(&job));
            let written = job.runtime.stats().bytes_written_back;
            model.update(&job);
            written_in_update = job.runtime.stats().bytes_written_back - written;
        }
        job.runtime.read(model.weights[0], job.stream).unwrap();
        (job.sim.host_time().as_secs_f64(), job.runtime.stats())
    });
    assert_eq!(job.sim.faults(), [""; 0]);
    assert!(after.1.slow.reserved.high_water < after.1.slow.used.high_water * 115 / 100 + 1);
    Measured {
        seconds: after.0 - before.0,
        written: (after.1.bytes_written_back - before.1.bytes_written_back) / 5,
        written_in_update,
        spilled: (after.1.bytes_spilled - before.1.bytes_spilled) / 5,
    }
}

fn speed(shape: Shape, policy: &str, units: u64) -> f64 {
    measure(shape, "halo", 4000).seconds / measure(shape, policy, units).seconds
}

const WEIGHTS: &[u64] = &[3, 2, 8, 8, 8];
/// 812 units of weights, and three times that in gradients and state.
const TRAINED: Shape = Shape {
    weights: WEIGHTS,
    layers: 28,
    trains: true,
    passes: 4,
    forward: 0.56,
    logits: 400,
    clips: None,
};
/// 928 units of weights.
const FROZEN: Shape = Shape {
    weights: WEIGHTS,
    layers: 32,
    trains: false,
    passes: 1,
    forward: 1.0,
    logits: 350,
    clips: None,
};

#[test]
fn frozen_weights_stream_behind_compute_and_are_never_written_back() {
    let Measured { written, spilled, .. } = measure(FROZEN, "halo", 515);
    assert_eq!((written, spilled), (Bytes::ZERO, Bytes::ZERO));
    assert!(speed(FROZEN, "halo", 515) > 0.97);
    assert!(speed(FROZEN, "lru", 515) < 0.75);
}

#[test]
fn a_weight_that_only_the_first_operator_reads_returns_before_the_step_ends() {
    let job = Job::new("halo", UNIT * 560);
    let mut model = Model::new(&job, FROZEN);
    let embedding = model.tensors.add(&job, UNIT * 40, Kind::Parameter).unwrap();
    let steps = [(); 8].map(|()| {
        model.tensors.switch(&job, &[(embedding, false)]);
        model.tensors.read(&job, embedding, Duration::ZERO);
        model.pass(&job);
        model.update(&job);
        job.runtime.stats().bytes_on_demand
    });
    assert_eq!(steps[5], steps[7]);
    assert_eq!(job.sim.faults(), [""; 0]);
}

#[test]
fn only_the_excess_of_the_state_leaves_where_gradients_are_clipped() {
    let clipped = Shape { clips: Some(true), ..TRAINED };
    let Measured { written, spilled, .. } = measure(clipped, "halo", 2440);
    assert!(written < UNIT * 1400 && spilled == Bytes::ZERO, "{written}");
    assert!(speed(clipped, "halo", 2440) > 0.88);
}

#[test]
fn gradients_that_were_copied_in_backward_make_room_for_the_update() {
    let clipped = measure(Shape { clips: Some(true), ..TRAINED }, "halo", 2440);
    let Measured { written, written_in_update, spilled, .. } = measure(TRAINED, "halo", 2440);
    // The excess of the state, and each gradient at most once.
    assert!(written < UNIT * (1400 + 812), "{written}");
    assert!(written_in_update < clipped.written_in_update * 2 / 5 && spilled == Bytes::ZERO);
    assert!(speed(TRAINED, "halo", 2440) > 0.88);
}

#[test]
fn an_unnoticed_write_after_a_gradients_early_copy_is_kept() {
    // Each gradient is checked after the update.
    let measured = measure(Shape { clips: Some(false), ..TRAINED }, "halo", 2440);
    assert!(measured.written > UNIT * 1400);
}

#[test]
fn weights_and_gradients_leave_too_when_the_state_is_not_enough() {
    assert_eq!(measure(TRAINED, "halo", 1500).spilled, Bytes::ZERO);
    assert!(speed(TRAINED, "halo", 1500) > 0.75);
}

#[test]
fn each_signal_alone_is_no_better_than_both() {
    for policy in ["hotness-only", "lifetime-only"] {
        assert!(speed(TRAINED, policy, 1500) < speed(TRAINED, "halo", 1500) + 0.01);
    }
}

#[test]
fn a_batch_that_is_made_between_steps_does_not_unsettle_them() {
    for units in (440..900).step_by(50) {
        let job = Job::new("halo", UNIT * units);
        let mut model = Model::new(&job, FROZEN);
        let allocate = |size| job.runtime.allocate(size, job.stream).unwrap().id;
        let free = |id| job.runtime.free(id).unwrap();
        let mut batch = allocate(UNIT * 3 / 4);
        let remaps = [(); 10].map(|()| {
            free(std::mem::replace(&mut batch, allocate(UNIT * 3 / 4)));
            model.pass(&job);
            // Small temporaries, whose pages are then empty.
            [(); 12].map(|()| allocate(UNIT / 4)).into_iter().for_each(free);
            model.update(&job);
            job.sim.synchronize();
            job.runtime.stats().remaps
        });
        assert!(remaps[6] > 0 && remaps[6] == remaps[9], "{units}: {remaps:?}");
        assert_eq!(job.sim.faults(), [""; 0]);
    }
}

#[test]
fn a_settled_step_maps_no_memory() {
    for (shape, units) in [(FROZEN, 450), (FROZEN, 515), (FROZEN, 800), (TRAINED, 2440)] {
        let job = Job::new("halo", UNIT * units);
        let mut model = Model::new(&job, shape);
        let remaps = [(); 12].map(|()| {
            (0..shape.passes).for_each(|_| model.pass(&job));
            model.update(&job);
            job.sim.synchronize();
            job.runtime.stats().remaps
        });
        assert!(remaps[8] > 0 && remaps[8] == remaps[11], "{units}: {remaps:?}");
        assert_eq!(job.sim.faults(), [""; 0]);
    }
}

#[test]
fn packing_is_ordered_with_a_stream_that_only_reads() {
    let mut job = Job::new("halo", UNIT * 800);
    let mut model = Model::new(&job, FROZEN);
    // Taking a fingerprint would order the two streams too.
    model.tensors.knows_writes = true;
    let (main, side) = (job.stream, job.runtime.create_stream().unwrap());
    for &weight in &model.weights {
        job.runtime.record_stream(weight, side).unwrap();
    }
    job.sim.wait_stream(side, main).unwrap();
    for _ in 0..6 {
        model.pass(&job);
        model.update(&job);
    }
    // An eviction would order the two streams too, so only some weights are kept, in fast memory.
    for (_, &weight) in model.weights.iter().enumerate().filter(|it| it.0 % 4 != 0) {
        job.runtime.free(weight).unwrap();
    }
    model.weights = model.weights.iter().copied().step_by(4).collect();
    model.weights.iter().for_each(|&it| job.runtime.pin(it, Tier::Fast).unwrap());
    model.tensors.settle(&job);
    // The next pass's first switch point packs, between two rounds of reading.
    let before = model.tensors.known.clone();
    for _ in 0..2 {
        job.stream = side;
        model.weights.iter().for_each(|&it| model.tensors.read(&job, it, Duration::ZERO));
        job.stream = main;
        model.tensors.switch(&job, &[]);
    }
    assert_ne!(model.tensors.known, before);
    assert_eq!(job.sim.faults(), [""; 0]);
}

#[test]
fn an_unchanged_object_keeps_its_block_until_another_stream_has_read_it() {
    let mut job = Job::new("halo", UNIT * 8);
    let (mut tensors, main) = (Tensors::default(), job.stream);
    let (side, weight) = (
        job.runtime.create_stream().unwrap(),
        tensors.add(&job, UNIT * 8, Kind::Parameter).unwrap(),
    );
    job.runtime.record_stream(weight, side).unwrap();
    for tier in [Tier::Slow, Tier::Fast, Tier::Slow] {
        job.runtime.pin(weight, tier).unwrap();
        tensors.switch(&job, &[]);
        job.stream = side;
        tensors.read(&job, weight, Duration::from_millis(1));
        job.stream = main;
    }
    let next = job.runtime.allocate(UNIT * 8, main).unwrap();
    assert_eq!(next.tier, Tier::Fast);
    job.sim.fill(next.addr, UNIT * 8, 7, main, Duration::ZERO).unwrap();
    assert_eq!(job.sim.faults(), [""; 0]);
}

#[test]
fn a_write_back_waits_for_a_write_on_another_stream() {
    let mut job = Job::new("halo", UNIT * 8);
    let (mut tensors, main) = (Tensors { knows_writes: true, ..Tensors::default() }, job.stream);
    let weight = tensors.add(&job, UNIT * 8, Kind::Parameter).unwrap();
    job.stream = job.runtime.create_stream().unwrap();
    job.sim.wait_stream(job.stream, main).unwrap();
    tensors.switch(&job, &[(weight, true)]);
    tensors.write(&job, weight);
    job.stream = main;
    job.runtime.pin(weight, Tier::Slow).unwrap();
    tensors.switch(&job, &[]);
    tensors.read(&job, weight, Duration::ZERO);
    assert_eq!(job.runtime.stats().bytes_written_back, UNIT * 8);
    assert_eq!(job.sim.faults(), [""; 0]);
}

#[test]
fn a_forecast_expects_the_remaps_of_the_pass_before() {
    let remap_time = Duration::from_millis(3);
    let [free, slow] = [Duration::ZERO, remap_time].map(|time| {
        let job = Job::new("halo", UNIT * 1500);
        job.sim.slow_remaps(time);
        let mut model = Model::new(&job, Shape { passes: 1, ..TRAINED });
        [(); 8].map(|()| {
            model.pass(&job);
            model.update(&job);
            job.sim.synchronize();
            job.runtime.stats()
        })
    });
    assert!(slow[6].remaps > slow[2].remaps);
    for step in 4..8 {
        let remaps = slow[step - 1].remaps - slow[step - 2].remaps;
        let added = slow[step].forecast.unwrap().queueing - free[step].forecast.unwrap().queueing;
        let expected = remap_time.as_secs_f64() * remaps as f64;
        assert!((added - expected).abs() < 1e-9, "{step}: {added}, {expected}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn no_write_is_lost(
        policy in prop::sample::select(&["halo", "halo", "lru", "interleave"][..]),
        host_kib in prop::sample::select(&[160, 4096][..]),
        sizes in prop::collection::vec(1..30_000u64, 4..14),
        ops in prop::collection::vec((0..12u8, 0..1000usize), 1..80),
    ) {
        let config = Config::default().with_policy(policy).with_budget(Bytes::kib(96).into());
        let mut job = Job::with(&config.with_host_budget(Bytes::kib(host_kib).into()));
        let (mut tensors, streams) = (Tensors::default(), [Stream::DEFAULT, job.runtime.create_stream().unwrap()]);
        let mut ids: Vec<_> = sizes.iter().filter_map(|&size| tensors.add(&job, Bytes(size), Kind::State).ok()).collect();
        // Repeats let plans form.
        for &(op, number) in [&ops[..]; 4].join(&(12, 0)).iter() {
            let index = number % ids.len();
            let id = ids[index];
            match op {
                0..=3 => tensors.switch(&job, &[(id, false)]),
                4 => tensors.read(&job, id, Duration::from_millis(1)),
                5 => {
                    tensors.write(&job, id);
                    tensors.written.insert(id);
                }
                // A write that the owner doesn't notice, in the user's own loop.
                6 => {
                    tensors.settle(&job);
                    tensors.write(&job, id);
                }
                7 => _ = tensors.aliased.remove(&id) || tensors.aliased.insert(id),
                8 => {
                    job.sim.wait_stream(streams[number % 2], job.stream).unwrap();
                    job.stream = streams[number % 2];
                    ids.iter().for_each(|&id| job.runtime.record_stream(id, job.stream).unwrap());
                }
                9 => match tensors.add(&job, tensors.known[&id].1, Kind::Gradient) {
                    Ok(new) => job.runtime.free(std::mem::replace(&mut ids[index], new)).unwrap(),
                    Err(error) => prop_assert!(matches!(error, Error::OutOfMemory { .. }), "{}", error),
                },
                10 | 11 => {
                    tensors.switch(&job, &[(id, true), (ids[0], false)]);
                    tensors.write(&job, id);
                }
                _ => job.runtime.step().unwrap(),
            }
        }
        ids.iter().for_each(|&id| tensors.read(&job, id, Duration::ZERO));
        drop(job.runtime);
        prop_assert_eq!(job.sim.held(), (Bytes::ZERO, Bytes::ZERO));
        prop_assert_eq!(job.sim.faults(), [""; 0]);
    }
}

#[test]
fn any_stream_may_use_an_object_that_another_has_brought_back() {
    let mut job = Job::new("lru", UNIT * 24);
    let (streams, mut tensors) = (job.streams(2), Tensors::default());
    let mut weights = Vec::new();
    for &stream in streams.iter().cycle().take(4) {
        job.stream = stream;
        tensors.switch(&job, &[]);
        weights.push(tensors.add(&job, UNIT * 8, Kind::Parameter).unwrap());
        job.sim.synchronize();
    }
    for &weight in &weights {
        for &stream in &streams {
            job.stream = stream;
            tensors.switch(&job, &[(weight, false)]);
            tensors.read(&job, weight, Duration::ZERO);
        }
    }
    assert!(job.runtime.stats().bytes_fetched > Bytes::ZERO);
    assert_eq!(job.sim.faults(), [""; 0]);
}
