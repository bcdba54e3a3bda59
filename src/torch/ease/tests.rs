use super::*;

const FORWARD: (Phase, Saver) = (Phase::Forward, Saver::Us);
const BACKWARD: (Phase, Saver) = (Phase::Backward, Saver::Nobody);

/// A job that has room for 1000 bytes.
#[derive(Default)]
struct Job {
    ease: Ease,
    base: u64,
    peak: u64,
    is_troubled: bool,
}

impl Job {
    /// A step that keeps all its results, and parks those that are watched. Returns how many of the forward's
    /// were watched, and whether the backward's were.
    fn step(&mut self, results: u64, size: u64) -> (u64, bool) {
        let Self { ease, base, peak, is_troubled } = self;
        assert!(ease.begins_step(Phase::Forward) && !ease.begins_step(Phase::Backward));
        ease.begin_step(Demand { now: Bytes(*base), latest_peak: Bytes(*peak), room: Bytes(1000) });
        let mut watched = 0;
        for _ in 0..results {
            watched +=
                u64::from(ease.covers(FORWARD, Bytes(size), Bytes(size * watched)).is_none());
        }
        let is_watched = ease.covers(BACKWARD, Bytes(size), Bytes::ZERO).is_none();
        *peak = *base + results * size;
        ease.end_step(match *peak {
            _ if *is_troubled => StepOutcome::Troubled,
            ..=1000 => StepOutcome::Still,
            _ => StepOutcome::Short,
        });
        (watched, is_watched)
    }
}

#[test]
fn it_returns_ever_later_after_a_shortage() {
    let mut ease = Ease::default();
    let mut steps_until_on = || {
        ease.end_step(StepOutcome::Short);
        (1..100).find(|_| (ease.end_step(StepOutcome::Still), ease.watched_results()).1.is_some())
    };
    assert_eq!([(); 3].map(|()| steps_until_on()), [3, 12, 48].map(Some));
}

#[test]
fn it_covers_one_forward_for_each_backward() {
    let mut job = Job::default();
    let watched = [10, 10, 10, 10, 50, 50].map(|results| job.step(results, 1).0);
    assert_eq!(watched, [10, 10, 10, 0, 40, 40]);
}

#[test]
fn it_covers_a_larger_forward_only_once_one_like_it_has_fitted() {
    let mut job = Job::default();
    let watched = [40, 20, 30, 45, 10, 100, 100].map(|size| job.step(10, size).0);
    assert_eq!(watched, [10, 10, 10, 0, 0, 10, 0]);
    assert_eq!(job.step(10, 250).0, 10);
    assert_eq!([100; 13].map(|size| job.step(10, size).0)[12], 0);
    assert_eq!(job.step(10, 250).0, 10);
}

#[test]
fn once_the_optimizer_has_its_state_only_a_head_of_twice_the_excess_is_watched() {
    let mut job = Job::default();
    assert_eq!(job.step(100, 9), (100, true));
    job.base = 190;
    assert_eq!([(); 3].map(|()| job.step(100, 9)), [(21, false); 3]);
    assert_eq!(job.ease.watched_results(), Some(21));
    assert_eq!(job.ease.covers((Phase::Backward, Saver::Us), Bytes(9), Bytes::ZERO), None);
}

#[test]
fn a_head_stays_for_smaller_batches_and_grows_after_a_larger_one_that_is_watched_in_full() {
    let mut job = Job { base: 100, ..Job::default() };
    assert_eq!([10, 10, 5, 10].map(|size| job.step(100, size).0), [100, 21, 21, 21]);
    assert_eq!([(); 2].map(|()| job.step(100, 12)), [(100, true), (51, false)]);
}

#[test]
fn a_head_that_proves_too_short_is_doubled() {
    let mut job = Job { base: 50, ..Job::default() };
    assert_eq!([(); 2].map(|()| job.step(100, 10).0), [100, 11]);
    job.base = 300;
    assert_eq!([(); 4].map(|()| job.step(100, 10).0), [22, 44, 100, 100]);
}

#[test]
fn with_a_large_excess_only_the_backward_is_at_ease_and_after_trouble_nothing() {
    let mut job = Job::default();
    let mut step = |is_troubled| {
        job.is_troubled = is_troubled;
        job.step(100, 20)
    };
    let watched = [false, false, true, false].map(&mut step);
    assert_eq!(watched, [(100, true), (100, false), (100, false), (100, true)]);
    assert_eq!(job.ease.watched_results(), None);
}
