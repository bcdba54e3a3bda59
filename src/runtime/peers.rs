//! Several GPUs in one process, each with a runtime of its own, and memory shared with other processes.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::os::fd::OwnedFd;

use super::Runtime;
use crate::backend::Peering;
use crate::backend::peering::{Exported, Imported};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

/// One end of a copy: an address, and the runtime of the GPU whose tensor it is.
pub(crate) type End<'a> = (Addr, &'a Runtime);

impl Runtime {
    fn peering(&self) -> Result<&dyn Peering> {
        self.backend.peering().ok_or_else(|| Error::NoGpu("this backend is the CPU's".into()))
    }

    /// Lets the kernels and copies of GPU `ordinal` use this runtime's fast memory, now and later.
    /// False if that GPU can't reach this one.
    pub fn grant_access(&self, ordinal: u32) -> Result<bool> {
        self.peering()?.grant(ordinal)
    }

    /// Queues a copy on one of this GPU's streams, or returns false if a plain copy would do.
    ///
    /// A plain copy fails on the mapped memory of a GPU that has not granted access, and it blocks the
    /// host when both ends have moved to pinned memory.
    pub(crate) fn copy_specially(
        &self,
        (from, to): (End<'_>, End<'_>),
        len: Bytes,
        stream: Stream,
        is_granted: bool,
    ) -> Result<bool> {
        let (here, source) = (self.peering()?, Span::new(from.0, len));
        let gpu_of = |(addr, runtime): End<'_>| {
            runtime.peering().map(|it| (!it.is_pinned(addr)).then(|| it.ordinal()))
        };
        let is_reached = |gpu: Option<u32>| is_granted || gpu.is_none_or(|it| it == here.ordinal());
        match (gpu_of(from)?, gpu_of(to)?) {
            (None, None) => here.copy_pinned(source, to.0, stream)?,
            (a, b) if is_reached(a) && is_reached(b) => return Ok(false),
            (Some(a), Some(b)) => here.copy_between((source, a), (to.0, b), stream)?,
            // One end is pinned, so the other end's own GPU can make the copy.
            (a, _) => {
                let there = if a.is_some() { from.1 } else { to.1 };
                let own = there.state.lock().engine.inbound.stream;
                let ours = stream.on_gpu(here.ordinal());
                there.backend.record(ours)?.hold_back(own)?;
                there.backend.copy(source, to.0, own)?;
                there.backend.record(own)?.hold_back(ours)?;
            }
        }
        Ok(true)
    }

    /// The pages under a range, for another process to map. `None` unless it is in fast memory.
    pub(crate) fn export(&self, span: Span) -> Result<Option<Exported>> {
        self.peering()?.export(span)
    }

    pub(crate) fn import(&self, pages: &[OwnedFd], page: Bytes) -> Result<Imported> {
        self.peering()?.import(pages, page)
    }
}
