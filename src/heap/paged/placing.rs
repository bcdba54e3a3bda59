//! Blocks at places of the caller's choice, for packing.

use super::PagedHeap;
use crate::heap::{Block, Source};
use crate::order::Order;
use crate::units::Span;
use crate::{Bytes, Result, Stream};

impl PagedHeap {
    /// The free ranges that `stream` has for all but small blocks, in address order.
    pub fn holes(&mut self, stream: Stream) -> impl Iterator<Item = Span> {
        self.main.of(stream).holes()
    }

    /// The block of exactly this range, if that is free.
    pub fn allocate_at(&mut self, span: Span, stream: Stream) -> Option<Block> {
        let pool = self.main.of(stream);
        pool.contains(span).then(|| pool.take(span))?;
        Some(Block::new(span, Source::Main)).inspect(|block| self.usage.hand_out(block))
    }

    /// A block of any size among the small ones, if the heap is being packed and they leave a hole for it.
    pub fn allocate_among_small(&mut self, len: Bytes, stream: Stream) -> Option<Block> {
        let span = self.keeps_small_pages.then(|| self.small.of(stream).take_best(len))??;
        Some(Block::new(span, Source::Small)).inspect(|block| self.usage.hand_out(block))
    }

    /// A block that does not overlap `kept`, at the highest address where it fits.
    pub fn allocate_beside(
        &mut self,
        len: Bytes,
        kept: Span,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        let pool = self.main.of(stream);
        let held = pool.remove(kept);
        let block = match pool.holes_from(len).max_by_key(|hole| hole.start) {
            Some(hole) => Ok(self.allocate_at(hole.skip(hole.len - len), stream)),
            None => self.allocate(len, stream, order),
        };
        held.iter().for_each(|&span| self.main.of(stream).give(span));
        block
    }
}
