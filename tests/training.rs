//! The runtime under a training job, on the simulated device. Times here are virtual.

mod common;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::{Job, model, total};
use halomem::policy::{Event, Move, Policy, Registry, View};
use halomem::{Bytes, Config, Error, ObjectId, Stream, Tier};

fn share(sizes: &[Bytes], percent: u64) -> Bytes {
    total(sizes) * percent / 100
}

#[test]
fn every_policy_keeps_the_bytes_and_the_budget_under_delays() {
    let sizes = model(8, 16);
    for policy in Registry::default().names() {
        for (write_back, fetch) in [(0, 0), (50, 0), (0, 50)] {
            let mut job = Job::new(policy, share(&sizes, 50));
            job.stream = job.runtime.create_stream().unwrap();
            job.runtime
                .delay_copies(Duration::from_millis(write_back), Duration::from_millis(fetch));
            job.warm_step(&sizes);
            let stats = job.runtime.stats();
            assert!(stats.fast.reserved.high_water <= share(&sizes, 50).0, "{policy}");
            assert_eq!((stats.fast.used.current, stats.slow.used.current), (0, 0), "{policy}");
            assert_eq!(
                stats.bytes_moved > Bytes::ZERO,
                !["prefer-fast", "slow-only", "interleave"].contains(&policy),
                "{policy}"
            );
            drop(job.runtime);
            assert_eq!(job.sim.held(), (Bytes::ZERO, Bytes::ZERO));
            assert_eq!(job.sim.faults(), [""; 0]);
        }
    }
}

#[test]
fn a_job_that_fits_moves_and_pins_nothing_however_tightly() {
    let sizes = model(16, 16);
    let roomy = Job::new("halo", Bytes::mib(16));
    roomy.step(&sizes);
    let job = Job::new("halo", Bytes(roomy.runtime.stats().fast.reserved.peak));
    job.warm_step(&sizes);
    let stats = job.runtime.stats();
    assert_eq!((stats.bytes_moved, stats.slow.reserved.high_water), (Bytes::ZERO, 0));
}

#[test]
fn a_plan_hides_the_copies_that_lru_waits_for() {
    let sizes = model(32, 16);
    let speed = |policy| {
        Job::new(policy, Bytes::mib(16)).warm_step(&sizes)
            / Job::new(policy, share(&sizes, 85)).warm_step(&sizes)
    };
    assert!(speed("halo") > 0.99, "{}", speed("halo"));
    assert!(speed("lru") < 0.9, "{}", speed("lru"));
}

#[test]
fn a_steady_step_moves_only_the_excess_and_never_waits_or_calls_the_driver() {
    let sizes = model(32, 16);
    for percent in [30, 50, 70, 90] {
        let job = Job::new("halo", share(&sizes, percent));
        job.warm_step(&sizes);
        job.warm_step(&sizes);
        let (before, calls, time) =
            (job.runtime.stats(), job.sim.memory_calls(), job.sim.host_time());
        job.backward(job.forward(&sizes).unwrap()).unwrap();
        let after = job.runtime.stats();
        assert_eq!((job.sim.memory_calls(), job.sim.host_time()), (calls, time), "{percent}%");
        let written = after.bytes_written_back - before.bytes_written_back;
        assert!(written < share(&sizes, 100 - percent + 12), "{percent}%: {written}");
        assert!(after.bytes_on_demand - before.bytes_on_demand < written / 5, "{percent}%");
        assert!(after.slow.reserved.high_water < after.slow.used.high_water * 11 / 10);
        assert_eq!(after.bytes_spilled, Bytes::ZERO);
    }
}

#[test]
fn the_plan_survives_evaluation_and_many_other_lengths() {
    let sizes = model(32, 16);
    let job = Job::new("halo", share(&sizes, 85));
    let planned = job.warm_step(&sizes);
    for (object, _) in job.forward(&sizes).unwrap() {
        job.runtime.free(object.id).unwrap();
    }
    (0..40).for_each(|layers| _ = job.step(&model(layers + 1, 17)));
    assert!(job.step(&sizes) < planned * 1.01);
}

#[test]
fn steps_that_fit_again_after_an_outlier_move_nothing() {
    let job = Job::new("halo", share(&model(16, 20), 120));
    job.step(&model(16, 18));
    job.step(&model(16, 50));
    let moved = job.runtime.stats().bytes_moved;
    (10..=20).for_each(|scale| _ = job.step(&model(16, scale)));
    assert!(moved > Bytes::ZERO);
    assert_eq!(job.runtime.stats().bytes_moved, moved);
}

#[test]
fn a_shorter_batch_that_fits_skips_the_moves_of_the_plan() {
    let job = Job::new("halo", share(&model(32, 16), 85));
    job.warm_step(&model(32, 16));
    let moved = job.runtime.stats().bytes_moved;
    job.step(&model(32, 8));
    assert!(moved > Bytes::ZERO);
    assert_eq!(job.runtime.stats().bytes_moved, moved);
}

#[test]
fn what_is_evicted_beyond_the_plan_comes_back_ahead_of_need() {
    let sizes = model(32, 16);
    let job = Job::new("halo", share(&sizes, 85));
    job.warm_step(&sizes);
    let saved = job.forward(&sizes).unwrap();
    let planned = job.runtime.stats();
    job.runtime.free(job.filled(share(&sizes, 30), 0).unwrap().id).unwrap();
    let before = job.runtime.stats();
    job.backward(saved).unwrap();
    assert!(before.bytes_written_back > planned.bytes_written_back + share(&sizes, 20));
    assert_eq!(job.runtime.stats().bytes_on_demand, before.bytes_on_demand);
}

#[test]
fn a_second_step_is_planned_although_the_optimizer_took_memory() {
    let sizes = model(32, 16);
    let job = Job::new("halo", share(&sizes, 115));
    let unlimited = job.step(&sizes);
    job.filled(share(&sizes, 30), 0).unwrap();
    let planned = job.step(&sizes);
    assert!(planned < unlimited * 1.02, "{planned} {unlimited} {}", job.runtime.stats());
    assert!(job.runtime.stats().bytes_moved > Bytes::ZERO);
}

#[test]
fn holes_are_remapped_so_that_fragmentation_takes_none_of_the_budget() {
    let job = Job::new("lru", Bytes::kib(256));
    let blocks: Vec<_> = (0..32).map(|i| job.filled(Bytes::kib(8), i).unwrap()).collect();
    blocks.iter().step_by(2).for_each(|block| job.runtime.free(block.id).unwrap());
    for _ in 0..3 {
        let large = job.filled(Bytes::kib(128), 99).unwrap();
        assert_eq!(large.tier, Tier::Fast);
        job.runtime.free(large.id).unwrap();
    }
    for (i, block) in blocks.iter().enumerate().skip(1).step_by(2) {
        assert_eq!(job.runtime.read(block.id, job.stream).unwrap(), [i as u8; 8192]);
    }
    assert_eq!(job.runtime.stats().remaps, 1);
}

#[test]
fn full_tiers_give_an_error_with_the_sizes_and_lose_nothing() {
    let config = Config::default().with_budget(Bytes::kib(256).into());
    let job = Job::with(&config.with_host_budget(Bytes::kib(512).into()));
    let saved = job.forward(&model(4, 16)).unwrap();
    let error = job.runtime.allocate(Bytes::kib(600), job.stream).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { .. }));
    for part in ["600.00 KiB", "256.00 KiB", "512.00 KiB", "the host budget", "--budget"] {
        assert!(error.to_string().contains(part), "{error}");
    }
    assert!(job.runtime.allocate(Bytes(u64::MAX), job.stream).is_err());
    job.backward(saved).unwrap();
}

#[test]
fn what_nothing_can_make_room_for_spills_and_is_counted() {
    let job = Job::new("halo", Bytes::kib(256));
    job.forward(&model(1, 8)).unwrap();
    assert_eq!(job.filled(Bytes::kib(300), 1).unwrap().tier, Tier::Slow);
    let stats = job.runtime.stats();
    assert_eq!((stats.bytes_spilled, stats.bytes_moved), (Bytes::kib(300), Bytes::ZERO));
}

#[test]
fn it_carries_on_within_what_another_process_leaves_and_takes_it_back() {
    let sizes = model(32, 16);
    let job = Job::new("halo", Bytes::mib(8));
    job.sim.set_taken_by_others(Bytes::mib(15));
    job.warm_step(&sizes);
    let stats = job.runtime.stats();
    assert_eq!((stats.fast.capacity, stats.bytes_spilled), (Bytes::mib(1), Bytes::ZERO));
    job.sim.set_taken_by_others(Bytes::ZERO);
    job.step(&sizes);
    assert_eq!(job.runtime.stats().bytes_moved, stats.bytes_moved);
}

#[test]
fn the_summary_ranks_sites_and_counts_stalls() {
    let job = Job::new("lru", Bytes::kib(256));
    let save = |name: &str| {
        let id = job.filled(Bytes::kib(96), 1).unwrap().id;
        job.runtime.save(id, job.runtime.site(name), job.stream).unwrap();
        job.runtime.park(id).unwrap();
        id
    };
    for id in ["first\x1b[2J", "middle", "last"].map(save).into_iter().rev() {
        job.runtime.fetch(id, job.stream).unwrap();
        job.runtime.free(id).unwrap();
    }
    job.runtime.finish();
    let stats = job.runtime.stats();
    assert_eq!(stats.stalls.count, 2);
    assert!((stats.fetches.seconds - 96.0 / 1024.0).abs() < 1e-6);
    let summary = stats.to_string();
    assert!(summary.contains("hottest  last: 96.00 KiB, idle for 0%"), "{summary}");
    assert!(summary.contains("coldest  first\u{fffd}[2J: 96.00 KiB, idle for 100%"), "{summary}");
}

#[test]
fn misuse_is_an_error() {
    let job = Job::new("halo", Bytes::mib(1));
    let id = job.filled(Bytes(10), 1).unwrap().id;
    assert!(
        job.runtime.write(id, &[0; 11], job.stream).unwrap_err().to_string().contains("smaller")
    );
    job.runtime.park(id).unwrap();
    assert!(job.runtime.read(id, job.stream).unwrap_err().to_string().contains("is parked"));
    job.runtime.free(id).unwrap();
    assert!(job.runtime.free(id).unwrap_err().to_string().contains("has been freed"));
}

/// Asks for every move on every object that it has ever seen.
#[derive(Default)]
struct Reckless(Vec<ObjectId>);

impl Policy for Reckless {
    fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        self.0.get(view.now() as usize % (self.0.len() + 1)).copied()
    }

    fn observe(&mut self, event: Event, _view: &View<'_>, moves: &mut Vec<Move>) {
        if let Event::Allocated(object) = event {
            self.0.push(object.id);
        }
        moves.extend(self.0.iter().flat_map(|&id| [Move::WriteBack(id), Move::Prefetch(id)]));
    }
}

#[test]
fn a_bad_policy_costs_no_data() {
    let mut registry = Registry::default();
    registry.add("reckless", |_| Ok(Reckless::default()));
    let config = Config::default().with_policy("reckless").with_budget(Bytes::kib(256).into());
    let (sim, runtime) = common::open(&config, &registry);
    let job = Job { sim, runtime, stream: Stream::DEFAULT };
    job.warm_step(&model(6, 16));
    assert!(job.runtime.stats().bytes_moved > Bytes::ZERO);
}

#[test]
fn the_first_steps_tell_the_time_of_later_ones_and_of_one_with_no_budget() {
    let sizes = model(32, 16);
    let unlimited = Job::new("halo", Bytes::mib(16)).warm_step(&sizes);
    for percent in [30, 50, 70, 90, 200] {
        let job = Job::new("halo", share(&sizes, percent));
        job.step(&sizes);
        assert!(job.runtime.stats().forecast.is_none());
        (0..2).for_each(|_| _ = job.step(&sizes));
        let forecast = job.runtime.stats().forecast.unwrap();
        let measured = job.warm_step(&sizes);
        assert!((forecast.seconds / measured - 1.0).abs() < 0.1, "{forecast:?}, {measured}");
        assert!((forecast.compute / unlimited - 1.0).abs() < 0.01, "{forecast:?}, {unlimited}");
    }
}

#[test]
fn a_forecast_leaves_out_the_remaps_that_later_steps_reuse() {
    let sizes = model(32, 16);
    let [free, slow] = [0, 3].map(|milliseconds| {
        let job = Job::new("halo", share(&sizes, 50));
        job.sim.slow_remaps(Duration::from_millis(milliseconds));
        [(); 3].map(|()| (job.step(&sizes), job.runtime.stats()).1)
    });
    assert!(slow[1].remaps > slow[0].remaps);
    assert_eq!(slow[2].forecast.unwrap().queueing, free[2].forecast.unwrap().queueing);
}

/// Counts the saves in each pass.
struct Counting(Arc<Mutex<Vec<usize>>>);

impl Policy for Counting {
    fn observe(&mut self, event: Event, _view: &View<'_>, _moves: &mut Vec<Move>) {
        let saves = &mut *self.0.lock().unwrap();
        match event {
            Event::PassBegan => saves.push(0),
            Event::Saved(_) => *saves.last_mut().unwrap() += 1,
            _ => {}
        }
    }
}

/// The saves in each pass of a job that builds each graph before it drops the one before, unused.
fn passes_of_unused_graphs(graphs: usize, length: usize) -> Vec<usize> {
    let (saves, mut registry) = (Arc::new(Mutex::new(Vec::new())), Registry::default());
    let shared = saves.clone();
    registry.add("counting", move |_| Ok(Counting(shared.clone())));
    let (_sim, runtime) = common::open(&Config::default().with_policy("counting"), &registry);
    let save = |_| {
        let id = runtime.allocate(Bytes(512), Stream::DEFAULT).unwrap().id;
        runtime.save(id, runtime.site("layer"), Stream::DEFAULT).unwrap();
        id
    };
    let mut graph = Vec::new();
    for _ in 0..graphs {
        let older = std::mem::replace(&mut graph, (0..length).map(save).collect());
        older.into_iter().for_each(|id| runtime.free(id).unwrap());
    }
    saves.lock().unwrap().clone()
}

#[test]
fn a_pass_of_unused_graphs_that_overlap_does_not_grow_for_ever() {
    let passes = passes_of_unused_graphs(1000, 5);
    assert_eq!(passes.iter().sum::<usize>(), 5000);
    assert!(passes.iter().all(|&saves| saves < 1100), "{passes:?}");
    assert_eq!(passes_of_unused_graphs(3, 1500), [4500]);
}
