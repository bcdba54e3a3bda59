//! Copies between the heap and the caller's memory. No page moves meanwhile.

use super::KernelHeap;
use super::region::Region;
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

impl KernelHeap {
    /// Copies from a block, in whichever tiers it lies, and waits for `stream`.
    pub fn read(&self, from: Addr, to: &mut [u8], stream: Stream) -> Result<()> {
        let _staying = self.pages_stay.read();
        self.check_mapped(from, to.len())?;
        self.runtime.backend().read(from, to, stream)
    }

    /// Copies to a block, in whichever tiers it lies, and waits for `stream`.
    pub fn write(&self, to: Addr, from: &[u8], stream: Stream) -> Result<()> {
        let _staying = self.pages_stay.read();
        self.check_mapped(to, from.len())?;
        self.runtime.backend().write(from, to, stream)
    }

    fn check_mapped(&self, start: Addr, len: usize) -> Result<()> {
        let span = Span::new(start, Bytes(len as u64));
        let holds = |region: &Region| {
            let pages = || region.around(span).pages(self.layout.page);
            region.contains(start)
                && span.len <= region.span.end() - start
                && pages().all(|at| region.pages.contains_key(&at))
        };
        if self.server().space.regions.iter().any(holds) {
            return Ok(());
        }
        Err(Error::Config(format!("the {} at {:#x} are not in this heap", span.len, start.0)))
    }
}
