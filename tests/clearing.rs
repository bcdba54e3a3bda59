//! Clearing a range by moving idle objects, on the simulated device.

mod common;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::Job;
use common::tensors::Tensors;
use halomem::policy::{Event, Move, Policy, Registry, View};
use halomem::{Allocation, Bytes, Config, Kind, ObjectId, Stream};

const PAGE: Bytes = Bytes::kib(4);

#[test]
fn steps_that_never_repeat_stop_remapping() {
    let job = Job::new("lru", Bytes::kib(512));
    let allocate = |size| job.runtime.allocate(Bytes(size), job.stream).unwrap();
    let free = |it: Allocation| job.runtime.free(it.id).unwrap();
    let mut dice = 1;
    let remaps = [(); 16].map(|()| {
        let mut parked = Vec::new();
        let saved = [(); 120].map(|()| {
            dice = dice * 75 % 65537;
            let (size, value) = (4096 + dice % 8192, dice as u8);
            let object = allocate(size);
            job.sim.fill(object.addr, Bytes(size), value, job.stream, Duration::ZERO).unwrap();
            job.runtime.save(object.id, job.runtime.site("saved"), job.stream).unwrap();
            job.runtime.park(object.id).unwrap();
            // They leave in another order than they came, which scatters the holes.
            if dice % 3 == 0 {
                parked.push(object.id);
            }
            if let Some(&again) = parked.get(dice as usize % 16) {
                job.runtime.fetch(again, job.stream).and(job.runtime.park(again)).unwrap();
            }
            free(allocate(size * 6));
            job.sim.synchronize();
            (object.id, size, value)
        });
        for (id, size, value) in saved.into_iter().rev() {
            let object = job.runtime.fetch(id, job.stream).unwrap();
            let seen = job.sim.load(object.addr, Bytes(size), job.stream, Duration::ZERO).unwrap();
            assert_eq!(seen, vec![value; size as usize]);
            free(object);
        }
        job.runtime.step().unwrap();
        job.runtime.stats().remaps
    });
    assert!((remaps[15] - remaps[7]) * 4 < remaps[7], "{remaps:?}");
    job.assert_nothing_is_left();
}

/// Prefetches the object that the test names.
#[derive(Clone, Default)]
struct Obliging(Arc<Mutex<Option<ObjectId>>>);

impl Policy for Obliging {
    fn room(&mut self, _view: &View<'_>) -> Bytes {
        Bytes::ZERO
    }

    fn observe(&mut self, event: Event, _view: &View<'_>, moves: &mut Vec<Move>) {
        if matches!(event, Event::SwitchPoint) {
            moves.extend(self.0.lock().unwrap().take().map(Move::Prefetch));
        }
    }
}

#[test]
fn a_bound_object_makes_way_for_a_prefetch_and_any_stream_can_read_it() {
    for has_been_used in [false, true] {
        let (mut registry, policy) = (Registry::default(), Obliging::default());
        let wish = policy.0.clone();
        registry.add("obliging", move |_| Ok(policy.clone()));
        let config = Config::default().with_policy("obliging").with_budget((PAGE * 32).into());
        let (sim, runtime) = common::open(&config, &registry);
        let job = Job { sim, runtime, stream: Stream::DEFAULT };
        job.turn_to_clearing();
        let other = job.runtime.create_stream().unwrap();
        let pages = [(); 32].map(|()| job.runtime.allocate(PAGE, job.stream).unwrap().id);
        job.runtime.record_stream(pages[31], other).unwrap();
        let mut tensors = Tensors::default();
        let [small, large] = [1, 2].map(|it| tensors.add(&job, PAGE * it, Kind::State).unwrap());
        let prefetch = |tensors: &mut Tensors, id, freed: &[usize]| {
            freed.iter().for_each(|&page| job.runtime.free(pages[page]).unwrap());
            *wish.lock().unwrap() = Some(id);
            tensors.switch(&job, &[]);
        };
        tensors.write(&job, small);
        prefetch(&mut tensors, small, &[0]);
        if has_been_used {
            tensors.switch(&job, &[(small, false)]);
        }
        job.sim.synchronize();
        let (before, remaps) = (tensors.known[&small].0, job.runtime.stats().remaps);

        prefetch(&mut tensors, large, &[1, 3]);
        let after = tensors.known[&small].0;
        assert_eq!(after, if has_been_used { before + PAGE * 3 } else { before });
        assert_eq!(job.sim.load(after, PAGE, other, Duration::ZERO).unwrap()[0], 1);
        tensors.switch(&job, &[(small, false), (large, false)]);
        tensors.read(&job, small, Duration::ZERO);
        let stats = job.runtime.stats();
        assert_eq!((stats.remaps, stats.fast.used.current), (remaps, (PAGE * 32).0));
        assert_eq!(job.sim.faults(), [""; 0]);
    }
}

/// Gives up the oldest object, and says whether it had planned to.
struct Oldest(bool);

impl Policy for Oldest {
    fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        view.movable().map(|object| object.id).min()
    }

    fn plans_victims(&self) -> bool {
        self.0
    }
}

#[test]
fn only_a_planned_victim_leaves_early_where_no_object_fits_a_hole() {
    for is_planned in [false, true] {
        let mut registry = Registry::default();
        registry.add("oldest", move |_| Ok(Oldest(is_planned)));
        let config = Config::default().with_policy("oldest").with_budget((PAGE * 30).into());
        let (sim, runtime) = common::open(&config, &registry);
        let job = Job { sim, runtime, stream: Stream::DEFAULT };
        job.turn_to_clearing();
        let pairs = [(); 10].map(|()| [2, 1].map(|pages| job.filled(PAGE * pages, 7).unwrap().id));
        for [kept, hole] in pairs {
            job.runtime.park(kept).and(job.runtime.free(hole)).unwrap();
        }
        let before = job.runtime.stats().remaps;
        job.filled(PAGE * 3, 1).unwrap();
        let stats = job.runtime.stats();
        let expected = if is_planned { (0, PAGE * 2) } else { (1, Bytes::ZERO) };
        assert_eq!((stats.remaps - before, stats.bytes_written_back), expected);
        let first = job.runtime.fetch(pairs[0][0], job.stream).unwrap();
        assert_eq!(job.sim.load(first.addr, PAGE, job.stream, Duration::ZERO).unwrap()[0], 7);
        assert_eq!(job.sim.faults(), [""; 0]);
    }
}
