//! What each piece of work takes, from all its measurements so far.

use std::time::Duration;

use rustc_hash::FxHashMap;

/// How long a stream that has run dry is held back.
pub(super) const HEAD_START: Duration = Duration::from_millis(3);
/// The factor by which the weight of earlier host times fades with each batch of measurements.
const HOST_DECAY: f64 = 0.25;

/// The seconds that some work takes the device to do, and the host to queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub device: f64,
    pub host: f64,
}

impl Cost {
    /// The smaller of each time.
    pub(crate) fn min(self, other: Self) -> Self {
        Self { device: self.device.min(other.device), host: self.host.min(other.host) }
    }

    /// The host's time in a measurement, capped at the device's time plus a head start. Any more was spent
    /// waiting for earlier work.
    fn host_time(self) -> f64 {
        let most = self.device + HEAD_START.as_secs_f64();
        if self.host.is_finite() { self.host.min(most) } else { 0.0 }
    }
}

/// Identifies the work between two marks. Equal values had the same marks before and after them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct WorkKey(pub(super) u64);

pub(super) struct Measurement {
    pub work: WorkKey,
    /// The number of the pass in which it was taken.
    pub pass: u64,
    /// The host's time is infinite if it may have been waiting for room in the queue.
    pub cost: Cost,
}

struct KnownCost {
    best: Cost,
    first_pass: u64,
    setup: f64,
}

#[derive(Default)]
pub(crate) struct Times {
    known: FxHashMap<WorkKey, KnownCost>,
    /// The host's seconds in the recent measurements: as measured, and with each piece of work at
    /// its best time.
    host_sums: (f64, f64),
    /// Bumped whenever measurements are added, since that could change a time.
    pub edition: u64,
}

impl Times {
    pub(super) fn add(&mut self, measurements: &[Measurement]) {
        if measurements.is_empty() {
            return;
        }
        for &Measurement { work, pass, cost } in measurements {
            let known = KnownCost { best: cost, first_pass: pass, setup: 0.0 };
            let known = self.known.entry(work).or_insert(known);
            known.best = known.best.min(cost);
        }
        let (mut all, mut least) = (self.host_sums.0 * HOST_DECAY, self.host_sums.1 * HOST_DECAY);
        for &Measurement { work, pass, cost } in measurements {
            let Some(KnownCost { best, first_pass, setup }) = self.known.get_mut(&work) else {
                continue;
            };
            let has_idled = cost.device > best.device + HEAD_START.as_secs_f64();
            if cost.host.is_finite() && has_idled {
                *setup += cost.host - best.host;
            } else if cost.host.is_finite() {
                (all, least) = (all + cost.host_time(), least + best.host_time());
            }
            if pass != *first_pass {
                *setup = 0.0;
            }
        }
        (self.host_sums, self.edition) = ((all, least), self.edition + 1);
    }

    /// The work's best times.
    pub fn cost(&self, work: WorkKey) -> Option<Cost> {
        self.known.get(&work).map(|it| Cost { host: it.best.host_time(), ..it.best })
    }

    /// The seconds for which the host kept the device idle to set this work up, as cuDNN does for each
    /// new shape. It is 0 once the work has come again in another pass.
    pub fn setup(&self, work: WorkKey) -> f64 {
        self.known.get(&work).map_or(0.0, |it| it.setup)
    }

    /// The ratio of the host's recent times to its best times for the same work.
    pub fn host_pace(&self) -> f64 {
        let (all, least) = self.host_sums;
        if least > 0.0 { (all / least).max(1.0) } else { 1.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One work's device and host times in a pass, in milliseconds.
    fn pass(times: &mut Times, pass: u64, laps: &[(f64, f64)]) -> (f64, f64) {
        let measurement = |&(device, host): &(f64, f64)| Measurement {
            work: WorkKey(1),
            pass,
            cost: Cost { device: device / 1e3, host: host / 1e3 },
        };
        times.add(&laps.iter().map(measurement).collect::<Vec<_>>());
        ((times.setup(WorkKey(1)) * 1e3).round(), (times.host_pace() * 100.0).round())
    }

    #[test]
    fn setting_up_counts_until_the_work_comes_in_another_pass() {
        let times = &mut Times::default();
        assert_eq!(pass(times, 1, &[(61.0, 61.0), (2.0, 1.0)]), (60.0, 100.0));
        assert_eq!(pass(times, 1, &[(2.0, 1.0)]), (60.0, 100.0));
        assert_eq!(pass(times, 2, &[(31.0, 31.0), (2.0, 1.0)]), (0.0, 100.0));
    }

    #[test]
    fn a_wait_for_earlier_work_is_no_setup() {
        assert_eq!(pass(&mut Times::default(), 1, &[(2.0, 61.0), (2.0, 1.0)]).0, 0.0);
    }

    #[test]
    fn the_pace_does_not_depend_on_which_measurement_came_first() {
        let mut laps = [(2.0, 2.0), (2.0, f64::INFINITY), (2.0, 1.0)];
        assert_eq!(pass(&mut Times::default(), 1, &laps).1, 150.0);
        laps.reverse();
        assert_eq!(pass(&mut Times::default(), 1, &laps).1, 150.0);
    }
}
