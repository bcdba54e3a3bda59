//! The time between two points of a stream, by a pair of events with timing.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent};

use super::driver::{Context, cu, handle};
use crate::Result;
use crate::backend::{Stopwatch, Stream};

/// The first to have `cuEventElapsedTime_v2`.
const FIRST_DRIVER: i32 = 12080;

pub(super) struct EventPair {
    context: Arc<Context>,
    stream: Stream,
    events: [CUevent; 2],
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for EventPair {}

impl EventPair {
    pub fn start(context: Arc<Context>, stream: Stream) -> Option<Self> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuDriverGetVersion(&mut version) };
        let mut pair = Self { context, stream, events: [null_mut(); 2] };
        (version >= FIRST_DRIVER && pair.record(0).is_ok()).then_some(pair)
    }

    fn record(&mut self, index: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the context is current, and the stream belongs to it.
        unsafe {
            cu!(cuEventCreate(&mut self.events[index], 0))?;
            cu!(cuEventRecord(self.events[index], handle(self.stream)))
        }
    }
}

impl Stopwatch for EventPair {
    fn stop(&mut self) {
        _ = self.record(1);
    }

    fn has_begun(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.events[0]) }.result().is_ok()
    }

    fn seconds(&self) -> Option<f64> {
        let (_entered, [start, end]) = (self.context.enter().ok()?, self.events);
        let mut milliseconds = 0.0;
        // SAFETY: the driver refuses an event that is null or not reached yet.
        let answer = unsafe { sys::cuEventElapsedTime_v2(&mut milliseconds, start, end) };
        answer.result().ok().map(|()| f64::from(milliseconds) / 1e3)
    }
}

impl Drop for EventPair {
    fn drop(&mut self) {
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: each event is destroyed once.
            unsafe { sys::cuEventDestroy_v2(event) };
        }
    }
}
