//! The job's streams, on their way from PyTorch to the runtime.

use super::process::Device;
use super::shim;
use super::table::JobStream;
use crate::{Addr, Result, Stream};

impl Device {
    /// This thread's current stream, ready for work.
    pub fn current_stream(&self) -> Result<Stream> {
        self.stream_for(shim::current_stream(self.index)?, self.index)
    }

    /// As [`Runtime::copy_staged`](crate::Runtime), on the current stream. False during a capture, and on
    /// another library's stream, whose handle may mean a different stream on each thread.
    pub fn copy_staged(&self, from: &[u8], to: Addr) -> Result<bool> {
        let given = shim::current_stream(self.index)?;
        if given.is_foreign || self.is_capturing() {
            return Ok(false);
        }
        self.runtime.copy_staged(from, to, self.stream_for(given, self.index)?)
    }

    /// The runtime's name for a stream of `gpu` that PyTorch has just named, ready for work.
    pub fn stream_for(&self, given: JobStream, gpu: usize) -> Result<Stream> {
        let (handle, foreign) = (given.handle, &self.runtime.foreign_streams);
        let stream = Stream(handle);
        let stream = if gpu == self.index { stream } else { stream.on_gpu(gpu as u32) };
        if given.is_foreign && !foreign.has(stream) {
            let is_current = move || shim::current_stream(gpu).is_ok_and(|it| it.handle == handle);
            foreign.add(stream, Box::new(is_current));
        }
        foreign.enter(stream).map(|()| stream)
    }

    /// Notes that an operator has queued its work on the current stream. If that is a foreign stream, another
    /// thread may have waited for it since the operator began, so it has to be marked as having work again.
    pub(super) fn note_launched(&self) {
        if self.runtime.foreign_streams.has_any()
            && let Ok(stream) = shim::current_stream(self.index)
        {
            self.runtime.foreign_streams.assume_work(Stream(stream.handle));
        }
    }
}
