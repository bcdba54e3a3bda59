//! Getting back the empty slabs that the device keeps for its next requests.
//!
//! Only a kernel can take them out of the device's tables. It runs on a stream of its own, and the
//! host waits for it only briefly, since the job's kernels may fill the GPU while they wait for the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::Handle;
use crate::backend::{Backend, Event, SlabKernel, SlabKernels};
use crate::{Result, Stream};

const PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Recall {
    slab_kernels: Arc<dyn SlabKernels>,
    handle: Handle,
    stream: Stream,
    /// The end of the kernel that was launched last, and the time after which nobody waits for it.
    running: Option<(Event, Instant)>,
}

impl Recall {
    pub fn new(
        slab_kernels: Arc<dyn SlabKernels>,
        handle: Handle,
        backend: &dyn Backend,
    ) -> Result<Self> {
        Ok(Self { slab_kernels, handle, stream: backend.create_stream()?, running: None })
    }

    /// Launches the kernel, unless the device has no spares or an earlier launch has yet to end.
    pub fn start(&mut self, has_spares: &AtomicU64, backend: &dyn Backend) -> Result<()> {
        self.running.take_if(|(end, _)| end.is_done().unwrap_or(true));
        if self.running.is_some() || has_spares.swap(0, Ordering::AcqRel) == 0 {
            return Ok(());
        }
        let launched =
            self.slab_kernels.launch(SlabKernel::RecallSpares, self.handle.0, self.stream);
        launched.inspect_err(|_| has_spares.store(1, Ordering::Release))?;
        self.running = Some((backend.record(self.stream)?, Instant::now() + PATIENCE));
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.running.as_ref().is_some_and(|(end, _)| !end.is_done().unwrap_or(true))
    }

    pub fn is_worth_waiting_for(&self) -> bool {
        self.running.as_ref().is_some_and(|it| Instant::now() < it.1) && self.is_running()
    }
}
