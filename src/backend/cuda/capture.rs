//! CUDA's stream capture.

use std::any::Any;

use cudarc::driver::sys::{CUstreamCaptureMode, CUstreamCaptureStatus};

use super::Cuda;
use super::driver::handle;
use super::library::{answer, cu};
use crate::backend::Captures;
use crate::{Result, Stream};

/// Restores the thread's earlier capture mode when dropped.
struct Relaxed(CUstreamCaptureMode);

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        unsafe { answer!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}

impl Captures for Cuda {
    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        // The legacy stream can't be captured, and asking about it can be an error.
        if stream == Stream::DEFAULT {
            return Ok(false);
        }
        let (_entered, none) =
            (self.context.enter()?, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        let mut status = none;
        // SAFETY: the stream belongs to the current context, and the pointer is to a local.
        unsafe { cu!(cuStreamIsCapturing(handle(stream), &mut status))? };
        Ok(status != none)
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn relax(&self) -> Result<Box<dyn Any>> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        Ok(Box::new(Relaxed(mode)))
    }
}
