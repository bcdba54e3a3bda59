//! Making the simulated driver fail or dawdle, to test what the runtime does then.

use std::ops::Range;
use std::time::Duration;

use super::Sim;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Sabotage {
    calls: u64,
    failing: Range<u64>,
    failed: Vec<&'static str>,
    garbles: bool,
    remap_time: Duration,
    clock: Option<Duration>,
}

#[doc(hidden)]
impl Sim {
    /// Makes the calls with these numbers fail, with no effect. The runtime's next call is number 0.
    pub fn fail_calls(&self, failing: Range<u64>) {
        let sabotage = &mut self.account.lock().sabotage;
        (sabotage.calls, sabotage.failing) = (0, failing);
    }

    /// The names of the calls that have been made to fail.
    pub fn failed_calls(&self) -> Vec<&'static str> {
        self.account.lock().sabotage.failed.clone()
    }

    /// Sets whether each copy silently flips a bit.
    pub fn garble_copies(&self, garbles: bool) {
        self.account.lock().sabotage.garbles = garbles;
    }

    /// Gives the host a clock, which each remap advances by `time`. The streams' times are
    /// unaffected.
    pub fn slow_remaps(&self, time: Duration) {
        let sabotage = &mut self.account.lock().sabotage;
        sabotage.remap_time = time;
        sabotage.clock.get_or_insert_default();
    }
}

impl Sim {
    /// Counts a call that can fail, and fails it if a test has asked for that.
    pub(super) fn enter(&self, call: &'static str) -> Result<()> {
        let sabotage = &mut self.account.lock().sabotage;
        sabotage.calls += 1;
        if !sabotage.failing.contains(&(sabotage.calls - 1)) {
            return Ok(());
        }
        sabotage.failed.push(call);
        Err(Error::backend(call, "it was made to fail"))
    }

    pub(super) fn clock(&self) -> Option<Duration> {
        self.account.lock().sabotage.clock
    }

    pub(super) fn dawdle(&self) {
        let sabotage = &mut self.account.lock().sabotage;
        sabotage.clock = sabotage.clock.map(|now| now + sabotage.remap_time);
    }

    pub(super) fn garble(&self, bytes: &mut [u8]) {
        if let Some(last) = bytes.last_mut().filter(|_| self.account.lock().sabotage.garbles) {
            *last ^= 1;
        }
    }
}
