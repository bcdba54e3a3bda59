//! Whole pages, lent to a kernel heap.
//!
//! The holder may be serving a kernel that is already running, so it can't wait on any stream. It
//! has a stream that stays empty, whose pool holds only ranges whose last use has finished.

use smallvec::smallvec;

use super::PagedHeap;
use crate::heap::Release;
use crate::order::Order;
use crate::units::{Spans, prefix};
use crate::{Bytes, Result, Stream};

impl PagedHeap {
    /// Lends as much of `len` as there is, in multiples of `unit`, which is a multiple of the page.
    pub fn lend(
        &mut self,
        len: Bytes,
        unit: Bytes,
        idle: Stream,
        order: &mut Order,
    ) -> Result<Spans> {
        self.main.claim_finished(idle, order)?;
        let missing = len.saturating_sub(self.pages_of(idle));
        if missing > Bytes::ZERO {
            self.recheck_capacity()?;
            // A refusal by the driver lowers the capacity, so a second try asks only for what is available.
            _ = self.back(missing, idle)? || self.back(missing, idle)?;
        }
        let len = len.min(self.pages_of(idle)).round_down(unit);
        let pool = self.main.of(idle);
        let spans: Spans = prefix(pool.page_runs(self.page), len).collect();
        spans.iter().for_each(|&span| pool.take(span));
        self.usage.used.add(len.0);
        Ok(spans)
    }

    /// Takes back lent pages that nothing uses any more.
    pub fn take_back(&mut self, spans: Spans, idle: Stream) {
        self.usage.used.remove(spans.iter().map(|span| span.len.0).sum());
        self.main.give(spans, Release::To(idle));
    }

    /// Makes the free pages of `stream`'s pool lendable once the work now queued on it is done.
    pub fn offer(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        let runs: Spans = self.main.of(stream).page_runs(self.page).collect();
        if !runs.is_empty() {
            let fence = smallvec![order.seal(stream)?];
            runs.iter().for_each(|&run| self.main.of(stream).take(run));
            self.main.give(runs, Release::After(fence));
        }
        Ok(())
    }

    fn pages_of(&mut self, stream: Stream) -> Bytes {
        self.main.of(stream).page_runs(self.page).map(|run| run.len).sum()
    }

    fn back(&mut self, len: Bytes, stream: Stream) -> Result<bool> {
        let len = len.min(self.capacity.saturating_sub(self.committed()));
        let fresh: Spans = prefix(self.unbacked.holes(), len).collect();
        self.commit(&fresh, stream)
    }
}
