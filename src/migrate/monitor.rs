//! Threads that time copies and stalls by waiting for their events. So the events need no timestamps, and
//! the job never waits for a measurement.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::Sender;
use hdrhistogram::Histogram;
use parking_lot::Mutex;

use crate::backend::{self, Event};
use crate::stats::Latency;
use crate::{Bytes, Result};

/// A speed is measured over a *spell* of copies at least this long, so that polling delays hardly matter.
const SPELL: Duration = Duration::from_millis(5);

/// An interval's start and end, and the bytes that moved in it.
type Interval = (Event, Event, Bytes);

/// Times the intervals of one queue, which finish in the order in which they are sent.
pub(super) struct Monitor {
    worker: Option<(Sender<Interval>, JoinHandle<()>)>,
    times: Arc<Mutex<CopyTimes>>,
}

struct CopyTimes {
    micros: Histogram<u64>,
    total: Duration,
    /// A histogram of the spells' speeds in bytes a second, and the totals of the unfinished spell.
    speeds: Histogram<u64>,
    spell: (Bytes, Duration),
}

impl CopyTimes {
    fn new() -> Self {
        let digits = || Histogram::new(2).expect("two digits are a valid precision");
        let (total, spell) = Default::default();
        Self { micros: digits(), total, speeds: digits(), spell }
    }

    fn add(&mut self, time: Duration, bytes: Bytes) {
        _ = self.micros.record(time.as_micros() as u64);
        self.total += time;
        self.spell = (self.spell.0 + bytes, self.spell.1 + time);
        if let Some(speed) = self.speed_of_spell().filter(|_| self.spell.1 >= SPELL) {
            _ = self.speeds.record_n(speed as u64, (self.spell.0.0 >> 16).max(1));
            self.spell = Default::default();
        }
    }

    fn speed_of_spell(&self) -> Option<f64> {
        let (bytes, time) = self.spell;
        (!time.is_zero()).then(|| bytes.0 as f64 / time.as_secs_f64())
    }

    /// The speed in bytes a second. It is a median,
    /// since the first copies are held up while pages are mapped.
    fn speed(&self) -> Option<f64> {
        if self.speeds.is_empty() {
            return self.speed_of_spell();
        }
        Some(self.speeds.median_equivalent(self.speeds.value_at_quantile(0.5)) as f64)
    }
}

impl Monitor {
    /// Starts the worker, which leaves out intervals shorter than `least`.
    pub fn start(name: &str, least: Duration) -> Result<Self> {
        let times = Arc::new(Mutex::new(CopyTimes::new()));
        let (sender, intervals) = crossbeam_channel::unbounded::<Interval>();
        let shared = times.clone();
        let thread = backend::spawn(name, move || {
            for (from, to, bytes) in intervals {
                // Ignore errors: they are the CUDA context's, so the job gets them from its own next call.
                if let (Ok(from), Ok(to)) = (from.observe(), to.observe())
                    && let Some(time) = to.checked_sub(from).filter(|&time| time >= least)
                {
                    shared.lock().add(time, bytes);
                }
            }
        })?;
        Ok(Self { worker: Some((sender, thread)), times })
    }

    pub fn watch(&self, from: Event, to: Event, bytes: Bytes) {
        if let Some((sender, _)) = &self.worker {
            _ = sender.send((from, to, bytes));
        }
    }

    pub fn latency(&self) -> Latency {
        let CopyTimes { micros, total, .. } = &*self.times.lock();
        let at = |quantile| micros.value_at_quantile(quantile) as f64 / 1e6;
        Latency {
            count: micros.len(),
            seconds: total.as_secs_f64(),
            p50: at(0.5),
            p99: at(0.99),
            max: at(1.0),
        }
    }

    /// The speed of the copies in bytes a second, once any has been timed.
    pub fn speed(&self) -> Option<f64> {
        self.times.lock().speed()
    }

    /// Waits for the intervals sent so far, and ignores later ones.
    pub fn stop(&mut self) {
        if let Some((sender, thread)) = self.worker.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_speed_is_neither_that_of_held_up_copies_nor_of_those_seen_late() {
        let mut times = CopyTimes::new();
        assert_eq!(times.speed(), None);
        times.add(Duration::from_millis(50), Bytes(1_000_000));
        // Ten copies of 20 microseconds each finish between two polls.
        for index in 0..2000 {
            times.add(
                Duration::from_micros(if index % 10 == 0 { 191 } else { 1 }),
                Bytes(1_000_000),
            );
        }
        assert!((times.speed().unwrap() / 50e9 - 1.0).abs() < 0.04, "{:?}", times.speed());
    }
}
