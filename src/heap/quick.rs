//! The rules of Umpire's QuickPool, as a baseline for replays. Its addresses are made up.
//!
//! It serves the best fit, and splits and merges only within the blocks that it got from upstream.

use super::free_list::FreeList;
use super::{Block, Source, Usage};
use crate::units::Span;
use crate::{Addr, Bytes};

pub(super) const ALIGNMENT: Bytes = Bytes(16);
const LATER_BLOCK: Bytes = Bytes::mib(1);

/// One pool for temporary objects, and one for those that are predicted to be permanent. A
/// temporary object takes a hole of the second rather than grow the first, since it soon leaves.
pub(super) struct QuickPools {
    pools: [Pool; 2],
    first_block: Bytes,
    next_address: Addr,
}

#[derive(Default)]
struct Pool {
    holes: FreeList,
    blocks: Vec<Span>,
    size: Bytes,
}

impl QuickPools {
    pub fn new(first_block: Bytes) -> Self {
        Self { pools: Default::default(), first_block, next_address: Addr(0) }
    }

    pub fn allocate(
        &mut self,
        len: Bytes,
        permanent: bool,
        budget: Bytes,
        usage: &mut Usage,
    ) -> Option<Block> {
        let fits = |index: usize| self.pools[index].holes.holes_from(len).next().is_some();
        let index = usize::from(permanent || (!fits(0) && fits(1)));
        if !fits(index) {
            let least =
                if self.pools[index].size == Bytes::ZERO { self.first_block } else { LATER_BLOCK };
            let wanted = len.max(least.round_up(ALIGNMENT));
            // When upstream refuses, QuickPool releases its empty blocks and asks again.
            if Bytes(usage.reserved.current) + wanted > budget {
                self.release(usage);
            }
            // QuickPool would fail if its least block is over the budget. Here it takes what is left.
            let room = budget.saturating_sub(Bytes(usage.reserved.current)).round_down(ALIGNMENT);
            self.grow(index, Some(wanted.min(room)).filter(|&block| block >= len)?, usage);
        }
        let source = if index == 1 { Source::Permanent } else { Source::Main };
        self.pools[index].holes.take_best(len).map(|span| Block::new(span, source))
    }

    pub fn free(&mut self, block: Block, usage: &mut Usage) {
        let index = usize::from(matches!(block.source, Source::Permanent));
        let pool = &mut self.pools[index];
        block.spans.into_iter().for_each(|span| pool.holes.give(span));
        // A pool that is entirely free replaces its blocks with a single one of the same total size.
        if pool.holes.total() == pool.size && pool.blocks.len() > 1 {
            let size = std::mem::take(pool).size;
            usage.reserved.remove(size.0);
            self.grow(index, size, usage);
        }
    }

    /// Gives the empty blocks back.
    pub fn release(&mut self, usage: &mut Usage) {
        for Pool { holes, blocks, size } in &mut self.pools {
            let empty: Vec<Span> = blocks.extract_if(.., |block| holes.contains(*block)).collect();
            for block in empty {
                holes.take(block);
                *size -= block.len;
                usage.reserved.remove(block.len.0);
            }
        }
    }

    fn grow(&mut self, index: usize, len: Bytes, usage: &mut Usage) {
        let (pool, block) = (&mut self.pools[index], Span::new(self.next_address, len));
        // The gap keeps two blocks from merging. A long replay may go through all addresses.
        self.next_address = Addr((block.end() + ALIGNMENT).0 % (1 << 63));
        pool.holes.give(block);
        pool.blocks.push(block);
        pool.size += len;
        usage.reserved.add(len.0);
    }
}
