//! The virtual time between two points of a stream.

use std::time::Duration;

use super::Sim;
use crate::Stream;
use crate::backend::Stopwatch;

pub(super) struct VirtualTime {
    sim: Sim,
    stream: Stream,
    started: Duration,
    stopped: Option<Duration>,
}

impl VirtualTime {
    pub fn start(sim: Sim, stream: Stream) -> Option<Self> {
        let started = sim.machine.lock().tail(stream).ok()?.time;
        Some(Self { sim, stream, started, stopped: None })
    }
}

impl Stopwatch for VirtualTime {
    fn stop(&mut self) {
        self.stopped = self.sim.machine.lock().tail(self.stream).ok().map(|tail| tail.time);
    }

    fn seconds(&self) -> Option<f64> {
        let stopped = self.stopped.filter(|&time| time <= self.sim.machine.lock().host.time)?;
        Some((stopped - self.started).as_secs_f64())
    }
}
