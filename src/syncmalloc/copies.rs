//! Copies between the heap and the caller's memory, a page at a time. No page moves meanwhile.

use std::ops::Range;

use super::KernelHeap;
use super::region::Region;
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

impl KernelHeap {
    /// Copies from a block, in whichever tiers it lies, and waits for `stream`.
    pub fn read(&self, from: Addr, to: &mut [u8], stream: Stream) -> Result<()> {
        let _staying = self.pages_stay.read();
        self.read_pages(from, to, stream)
    }

    pub(super) fn read_pages(&self, from: Addr, to: &mut [u8], stream: Stream) -> Result<()> {
        let (pieces, backend) = (self.pieces(from, to.len())?, self.runtime.backend());
        pieces.into_iter().try_for_each(|(at, part)| backend.read(at, &mut to[part], stream))
    }

    /// Copies to a block, in whichever tiers it lies, and waits for `stream`.
    pub fn write(&self, to: Addr, from: &[u8], stream: Stream) -> Result<()> {
        let _staying = self.pages_stay.read();
        self.write_pages(to, from, stream)
    }

    pub(super) fn write_pages(&self, to: Addr, from: &[u8], stream: Stream) -> Result<()> {
        let (pieces, backend) = (self.pieces(to, from.len())?, self.runtime.backend());
        pieces.into_iter().try_for_each(|(at, part)| backend.write(&from[part], at, stream))
    }

    /// Each page's share of a range: its address, and its place in the range.
    fn pieces(&self, start: Addr, len: usize) -> Result<Vec<(Addr, Range<usize>)>> {
        let (span, server) = (Span::new(start, Bytes(len as u64)), self.server());
        let holds = |region: &&Region| {
            region.contains(start)
                && span.len <= region.span.end() - start
                && region
                    .around(span)
                    .pages(self.layout.page)
                    .all(|at| region.pages.contains_key(&at))
        };
        let Some(region) = server.space.regions.iter().find(holds) else {
            let problem = format!("the {} at {:#x} are not in this heap", span.len, start.0);
            return Err(Error::Config(problem));
        };
        let piece = |page: Addr| {
            let (first, end) = (page.max(start), (page + self.layout.page).min(span.end()));
            (first, (first - start).usize()..(end - start).usize())
        };
        Ok(region.around(span).pages(self.layout.page).map(piece).collect())
    }
}
