//! A GPU's dealings with the other GPUs of its process, and with other processes.

use std::os::fd::OwnedFd;

use super::Cuda;
use super::driver::{Device, handle};
use super::library::cu;
use crate::backend::peering::{Exported, Imported};
use crate::backend::{Captures, Peering};
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream};

impl Peering for Cuda {
    fn ordinal(&self) -> u32 {
        self.context.device.ordinal
    }

    fn grant(&self, ordinal: u32) -> Result<bool> {
        let other = Device::get(ordinal)?;
        if !other.reaches(&self.context.device)? {
            return Ok(false);
        }
        let _relaxed = self.relax()?;
        self.pages.grant(other.handle).map(|()| true)
    }

    fn is_pinned(&self, addr: Addr) -> bool {
        self.pinned.lock().range(..=addr).next_back().is_some_and(|(_, it)| addr < it.span.end())
    }

    fn copy_between(&self, from: (Span, u32), to: (Addr, u32), stream: Stream) -> Result<()> {
        let (source, target) = (self.context.other(from.1)?, self.context.other(to.1)?);
        let (_entered, (Span { start, len }, _)) = (self.context.enter()?, from);
        // SAFETY: the caller keeps both ranges mapped until the copy is done.
        unsafe {
            cu!(cuMemcpyPeerAsync(
                to.0.0,
                target.raw,
                start.0,
                source.raw,
                len.usize(),
                handle(stream)
            ))
        }
    }

    fn copy_pinned(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let _relaxed = self.relax()?;
        self.kernels()?.copy(from, to, stream)
    }

    fn export(&self, span: Span) -> Result<Option<Exported>> {
        self.pages.export(span)
    }

    fn import(&self, pages: &[OwnedFd], page: Bytes) -> Result<Imported> {
        self.pages.import(pages, page)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::backend::Backend;

    /// Uses one card as its own peer, which exercises the same driver calls as a second GPU.
    #[test]
    #[ignore = "needs a GPU: make test-gpu"]
    fn the_calls_for_another_gpu_work_on_this_one() {
        let cuda = Cuda::open(0).unwrap();
        let page = cuda.spec().granularity;
        let span = Span::new(cuda.reserve(page * 2, page).unwrap(), page * 2);
        let (first, second) = (span.prefix(page), span.skip(page));
        assert!(cuda.commit(first, page).unwrap());
        cuda.pages.grant(cuda.context.device.handle).unwrap();
        assert!(cuda.commit(second, page).unwrap());

        let side = cuda.create_stream().unwrap();
        cuda.write(&vec![7; page.usize()], first.start, side).unwrap();
        cuda.pause(side, Duration::from_millis(50)).unwrap();
        cuda.copy_between((first, 0), (second.start, 0), side).unwrap();
        cuda.record(side.on_gpu(0)).unwrap().hold_back(Stream::DEFAULT.on_gpu(0)).unwrap();
        let mut seen = vec![0; page.usize()];
        cuda.read(second.start, &mut seen, Stream::DEFAULT).unwrap();
        assert!(seen.iter().all(|&byte| byte == 7));
    }
}
