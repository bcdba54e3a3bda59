//! A slow tier that is nearly full, on the simulated device. Times here are virtual.

mod common;

use std::time::Duration;

use common::Job;
use common::model::{Model, Shape, UNIT};
use common::tensors::Tensors;
use halomem::policy::{Event, Move, Policy, Registry, View};
use halomem::{Config, Kind, ObjectId, Stats, Stream, Tier};

/// A Llama's weights, whose two sizes do not divide each other.
const LLAMA: Shape = Shape {
    weights: &[16, 16, 16, 16, 43, 43, 43],
    layers: 10,
    trains: true,
    passes: 2,
    forward: 1.4,
    logits: 400,
    clips: None,
};
const BUDGET: u64 = 2600;
const EXCESS: u64 = 10 * 193 * 4 + 400 - BUDGET;

fn job(policy: &str, fast: u64, slow: u64) -> Job {
    let config = Config::default().with_policy(policy).with_budget((UNIT * fast).into());
    Job::with(&config.with_host_budget((UNIT * slow).into()))
}

/// The time of two steps after four, and the statistics before and after them.
fn train(slow: u64) -> (f64, Stats, Stats) {
    let job = job("halo", BUDGET, slow);
    let mut model = Model::new(&job, LLAMA);
    let [before, after] = [4, 2].map(|steps| {
        for _ in 0..steps {
            (0..LLAMA.passes).for_each(|_| model.pass(&job));
            model.update(&job);
        }
        (job.sim.synchronize().as_secs_f64(), job.runtime.stats())
    });
    assert_eq!(job.sim.faults(), [""; 0]);
    (after.0 - before.0, before.1, after.1)
}

#[test]
fn a_plan_keeps_its_pace_in_little_more_than_the_excess() {
    let slow = EXCESS * 108 / 100;
    let ((roomy, _, unlimited), (tight, before, after)) = (train(8000), train(slow));
    assert!(unlimited.slow.used.high_water > (UNIT * slow).0 * 11 / 10);
    let on_demand = after.bytes_on_demand - before.bytes_on_demand;
    assert!(on_demand * 50 < after.bytes_fetched - before.bytes_fetched, "{on_demand}");
    assert!(roomy / tight > 0.97, "{roomy} against {tight}");
    assert_eq!(after.bytes_spilled, before.bytes_spilled);
    let Stats { slow: host, .. } = after;
    assert!(host.used.high_water > host.reserved.high_water * 985 / 1000, "{host:?}");
}

/// Adds an idle object in fast memory.
fn add(job: &Job, tensors: &mut Tensors, units: u64) -> ObjectId {
    let id = tensors.add(job, UNIT * units, Kind::Parameter).unwrap();
    tensors.write(job, id);
    tensors.switch(job, &[]);
    id
}

/// Leaves a bound object in fast memory, with a slow copy.
fn send_out_and_back(job: &Job, tensors: &mut Tensors, id: ObjectId) {
    for tier in [Tier::Slow, Tier::Fast] {
        job.runtime.pin(id, tier).unwrap();
        tensors.switch(job, &[]);
    }
}

#[test]
fn a_smaller_victim_leaves_where_the_first_has_no_place() {
    let (job, mut tensors) = (job("lru", 32, 12), Tensors::default());
    let ids = [24, 4, 4].map(|units| add(&job, &mut tensors, units));
    let late = add(&job, &mut tensors, 4);
    tensors.switch(&job, &[(late, false)]);
    // Only its allocation, which could not evict, has spilled.
    assert_eq!(job.runtime.stats().bytes_spilled, UNIT * 4);
    assert_eq!(job.runtime.stats().bytes_fetched, UNIT * 4);
    ids.into_iter().chain([late]).for_each(|id| tensors.read(&job, id, Duration::ZERO));
    assert_eq!(job.sim.faults(), [""; 0]);
}

/// Parks an activation of eight units.
fn park(job: &Job) -> ObjectId {
    let id = job.filled(UNIT * 8, 7).unwrap().id;
    job.runtime.save(id, job.runtime.site("saved"), job.stream).unwrap();
    job.runtime.park(id).unwrap();
    id
}

fn check(job: &Job, parked: ObjectId) {
    job.runtime.fetch(parked, job.stream).unwrap();
    assert_eq!(job.runtime.read(parked, job.stream).unwrap(), vec![7; (UNIT * 8).0 as usize]);
    assert_eq!(job.sim.faults(), [""; 0]);
}

#[test]
fn a_weight_gives_up_its_copy_so_that_an_activation_can_leave() {
    let (job, mut tensors) = (job("lru", 16, 8), Tensors::default());
    let weight = add(&job, &mut tensors, 8);
    send_out_and_back(&job, &mut tensors, weight);
    let saved = park(&job);
    let next = job.filled(UNIT * 8, 9).unwrap();
    assert_eq!(next.tier, Tier::Fast);
    job.runtime.free(next.id).unwrap();
    tensors.read(&job, weight, Duration::ZERO);
    check(&job, saved);
}

/// Writes each parked object back, and evicts none.
struct Hoarding;

impl Policy for Hoarding {
    fn observe(&mut self, event: Event, _view: &View<'_>, moves: &mut Vec<Move>) {
        if let Event::Parked(object) = event {
            moves.push(Move::WriteBack(object.id));
        }
    }
}

#[test]
fn an_activation_gives_up_its_copy_before_a_request_fails() {
    let mut registry = Registry::default();
    registry.add("hoarding", |_| Ok(Hoarding));
    let config = Config::default().with_policy("hoarding").with_budget((UNIT * 8).into());
    let (sim, runtime) = common::open(&config.with_host_budget((UNIT * 8).into()), &registry);
    let job = Job { sim, runtime, stream: Stream::DEFAULT };
    let saved = park(&job);
    assert_eq!(job.runtime.stats().slow.used.current, (UNIT * 8).0);
    assert_eq!(job.filled(UNIT * 8, 9).unwrap().tier, Tier::Slow);
    check(&job, saved);
}
