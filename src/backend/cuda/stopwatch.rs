//! The time between two points of a stream, by a pair of events with timing.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUresult};

use super::driver::{Context, handle};
use super::library::{CudaVersion, answer, cu};
use crate::backend::Stopwatch;
use crate::{Result, Stream};

/// The first release to have `cuEventElapsedTime_v2`.
const FIRST_DRIVER: CudaVersion = CudaVersion(12080);

pub(super) struct EventPair {
    context: Arc<Context>,
    stream: Stream,
    events: [CUevent; 2],
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for EventPair {}

impl EventPair {
    pub fn start(context: Arc<Context>, stream: Stream) -> Option<Self> {
        let version = CudaVersion::of_driver().ok()?;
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
        unsafe { answer!(cuEventQuery(self.events[0])) == CUresult::CUDA_SUCCESS }
    }

    fn seconds(&self) -> Option<f64> {
        let (_entered, [start, end]) = (self.context.enter().ok()?, self.events);
        let mut milliseconds = 0.0;
        // SAFETY: the driver refuses an event that is null or not reached yet.
        let answer = unsafe { answer!(cuEventElapsedTime_v2(&mut milliseconds, start, end)) };
        (answer == CUresult::CUDA_SUCCESS).then(|| f64::from(milliseconds) / 1e3)
    }
}

impl Drop for EventPair {
    fn drop(&mut self) {
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: each event is destroyed once.
            unsafe { answer!(cuEventDestroy_v2(event)) };
        }
    }
}
