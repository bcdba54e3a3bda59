//! The heap for memory that moves between NUMA nodes at an unchanged address.
//!
//! Each object has an *extent* of whole pages, so that it can move by itself. A freed extent keeps
//! its pages and serves the next object on its level, so placing a short-lived object needs no system call.
//! Extents are charged to the two tiers' heaps, and so share their budgets and their figures.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::free_list::FreeList;
use super::{Block, PagedHeap, PinnedHeap, Source, Usage};
use crate::backend::numa::NodeChain;
use crate::hotness::Score;
use crate::units::{Span, Spans, prefix};
use crate::{Addr, Bytes, Error, ObjectId, Result};

/// The heaps whose budgets the levels draw on: the first level on `fast`, the others on `slow`.
pub(crate) struct Tiers<'a> {
    pub fast: &'a mut PagedHeap,
    pub slow: &'a mut PinnedHeap,
}

impl Tiers<'_> {
    fn usage(&mut self, level: usize) -> &mut Usage {
        if level == 0 { &mut self.fast.usage } else { &mut self.slow.usage }
    }

    fn room(&mut self, level: usize) -> Bytes {
        let limit = if level == 0 { self.fast.capacity() } else { self.slow.limit().0 };
        limit.saturating_sub(Bytes(self.usage(level).reserved.current))
    }
}

pub(crate) struct Extent {
    pub span: Span,
    pub level: usize,
    pub owner: Option<ObjectId>,
    pub score: Score,
    /// Whether a move of it is queued or under way.
    pub is_moving: bool,
    /// Whether some of its pages may be on another level.
    pub is_mixed: bool,
    /// The extent should not move again before this round.
    pub cools_until: u64,
    pub last_cooldown: u64,
}

#[derive(Default)]
struct Level {
    /// Free ranges that still have their pages.
    holes: FreeList,
    /// The bytes of its extents and holes, and of the room that is set aside for moves to it.
    held: Bytes,
    most_live: Bytes,
    /// How much of this process's memory the level's nodes could hold, at the last census.
    capacity: Bytes,
}

impl Level {
    fn live(&self) -> Bytes {
        self.held - self.holes.total()
    }
}

/// A move that has room set aside for it.
#[derive(Clone, Copy)]
pub(crate) struct Transit {
    pub span: Span,
    pub from: usize,
    pub to: usize,
}

impl Transit {
    pub fn changes_tier(&self) -> bool {
        (self.from == 0) != (self.to == 0)
    }
}

pub(crate) struct Extents {
    chain: Arc<dyn NodeChain>,
    window: Span,
    unit: Bytes,
    unbacked: FreeList,
    levels: Vec<Level>,
    table: BTreeMap<Addr, Extent>,
    in_transit: Vec<Addr>,
    padding: Bytes,
}

impl Block {
    pub fn is_extent(&self) -> bool {
        matches!(self.source, Source::Extent)
    }
}

impl Extents {
    /// Reserves addresses for extents of at most `most` bytes in all, each a multiple of `unit`.
    pub fn new(chain: Arc<dyn NodeChain>, most: Bytes, unit: Bytes) -> Result<Self> {
        // Spare addresses cost nothing, and keep their fragmentation from mattering.
        let mut len = (most * 4).round_up(unit);
        let window = loop {
            match chain.reserve(len, unit)? {
                Some(window) => break window,
                None if len > unit => len = (len / 2).round_up(unit),
                None => return Err(Error::backend("mmap", "there is no address space left")),
            }
        };
        let mut unbacked = FreeList::default();
        // A sampler needs a mapping in front of each extent.
        unbacked.give(window.skip(unit));
        let level = |level| Level { capacity: chain.available(level), ..Level::default() };
        let levels = (0..chain.depth()).map(level).collect();
        let (table, in_transit, padding) = Default::default();
        Ok(Self { chain, window, unit, unbacked, levels, table, in_transit, padding })
    }

    pub fn unit(&self) -> Bytes {
        self.unit
    }

    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    /// What the extents of the fast tier take beyond the sizes of their objects.
    pub fn padding(&self) -> Bytes {
        self.padding
    }

    /// The bytes in a level's extents.
    pub fn live(&self, level: usize) -> Bytes {
        self.levels[level].live()
    }

    /// What a level's nodes could take on top of its extents.
    pub fn room(&self, level: usize) -> Bytes {
        self.levels[level].capacity.saturating_sub(self.live(level))
    }

    pub fn set_capacity(&mut self, level: usize, capacity: Bytes) {
        self.levels[level].capacity = capacity;
    }

    /// Notes that the kernel had no more room on a level.
    pub fn note_full(&mut self, level: usize) {
        self.levels[level].capacity = self.levels[level].held;
    }

    /// The extents, in address order.
    pub fn iter(&self) -> impl Iterator<Item = &Extent> {
        self.table.values()
    }

    pub fn holes(&self) -> impl Iterator<Item = Span> {
        self.levels.iter().flat_map(|level| level.holes.holes())
    }

    pub fn at_mut(&mut self, addr: Addr) -> Option<&mut Extent> {
        self.table.get_mut(&addr)
    }

    /// A block on `level`, if there is room.
    pub fn allocate(&mut self, size: Bytes, level: usize, tiers: &mut Tiers<'_>) -> Option<Block> {
        let len = size.round_up(self.unit);
        let span = match self.levels[level].holes.take_best(len) {
            Some(span) => span,
            None => self.grow(len, level, tiers)?,
        };
        let extent = Extent {
            span,
            level,
            owner: None,
            score: Score::default(),
            is_moving: false,
            is_mixed: false,
            cools_until: 0,
            last_cooldown: 0,
        };
        self.table.insert(span.start, extent);
        let block = Block::new(span.prefix(size), Source::Extent);
        self.hand_out(&block, level, tiers);
        Some(block)
    }

    pub fn free(&mut self, block: Block, tiers: &mut Tiers<'_>) {
        let Extent { span, level, is_mixed, .. } =
            block.addr().and_then(|addr| self.table.remove(&addr)).expect("it is an extent");
        self.take_back(&block, level, tiers);
        // The kernel may still be moving these pages, and would move the next object too if they were reused.
        if self.in_transit.contains(&span.start) {
            return;
        }
        if is_mixed {
            self.release(span, level, tiers);
        } else {
            self.levels[level].holes.give(span);
        }
    }

    /// Sets room aside on level `to`, if there is any. [`end_move`](Self::end_move) must follow.
    pub fn begin_move(&mut self, addr: Addr, to: usize, tiers: &mut Tiers<'_>) -> Option<Transit> {
        let &Extent { span, level: from, .. } = self.table.get(&addr)?;
        let transit = Transit { span, from, to };
        if self.in_transit.contains(&addr) {
            return None;
        }
        if to != from {
            let budget = if transit.changes_tier() { tiers.room(to) } else { span.len };
            self.make_room(span.len, to, budget, tiers)?;
            self.levels[to].held += span.len;
        }
        if transit.changes_tier() {
            tiers.usage(to).reserved.add(span.len.0);
        }
        self.chain.place(span, to);
        self.in_transit.push(addr);
        Some(transit)
    }

    /// Ends a move, and frees the room on the level that the extent is not on now. `block` is its
    /// object's, or `None` if that has been freed.
    pub fn end_move(
        &mut self,
        transit: Transit,
        has_arrived: bool,
        block: Option<&Block>,
        tiers: &mut Tiers<'_>,
    ) {
        let Transit { span, from, to } = transit;
        self.in_transit.retain(|&addr| addr != span.start);
        let (here, left) = if has_arrived { (to, from) } else { (from, to) };
        if to != from {
            self.levels[left].held -= span.len;
        }
        if transit.changes_tier() {
            tiers.usage(left).reserved.remove(span.len.0);
        }
        let (Some(block), Some(extent)) = (block, self.table.get_mut(&span.start)) else {
            return self.release(span, here, tiers);
        };
        (extent.level, extent.is_mixed) = (here, !has_arrived);
        if !has_arrived {
            self.chain.place(span, from);
        } else if transit.changes_tier() {
            self.take_back(block, from, tiers);
            self.hand_out(block, to, tiers);
        }
    }

    /// Gives back up to `len` of a level's free pages, and says whether there were any.
    pub fn trim(&mut self, level: usize, len: Bytes, tiers: &mut Tiers<'_>) -> bool {
        let smallest_first = self.levels[level].holes.holes_from(Bytes::ZERO);
        let holes: Spans = prefix(smallest_first, len.round_up(self.unit)).collect();
        for &hole in &holes {
            self.levels[level].holes.take(hole);
            self.release(hole, level, tiers);
        }
        !holes.is_empty()
    }

    fn hand_out(&mut self, block: &Block, level: usize, tiers: &mut Tiers<'_>) {
        tiers.usage(level).hand_out(block);
        if level == 0 {
            self.padding += block.len().round_up(self.unit) - block.len();
        }
    }

    fn take_back(&mut self, block: &Block, level: usize, tiers: &mut Tiers<'_>) {
        tiers.usage(level).take_back(block);
        if level == 0 {
            self.padding -= block.len().round_up(self.unit) - block.len();
        }
    }

    fn grow(&mut self, len: Bytes, level: usize, tiers: &mut Tiers<'_>) -> Option<Span> {
        self.make_room(len, level, tiers.room(level), tiers)?;
        let span = self.unbacked.take_best(len)?;
        self.chain.place(span, level);
        self.levels[level].held += len;
        tiers.usage(level).reserved.add(len.0);
        Some(span)
    }

    /// Gives holes back until the level may hold `len` more, of which its tier allows `budget`.
    fn make_room(
        &mut self,
        len: Bytes,
        index: usize,
        budget: Bytes,
        tiers: &mut Tiers<'_>,
    ) -> Option<()> {
        let level = &mut self.levels[index];
        // The node's own figure misses pages that nobody has touched yet, and ours misses what
        // other processes took since the census.
        let room = budget.min(level.capacity.saturating_sub(level.held));
        if room + level.holes.total() < len {
            return None;
        }
        let missing = len.saturating_sub(room.min(self.chain.available(index)));
        if missing > level.holes.total() {
            return None;
        }
        // Even with room to spare, trim holes beyond half of the peak use, or those that fit nothing pile up.
        level.most_live = level.most_live.max(level.live() + len);
        let surplus = (level.held + len).saturating_sub(level.most_live * 3 / 2);
        self.trim(index, missing.max(surplus), tiers);
        Some(())
    }

    fn release(&mut self, span: Span, level: usize, tiers: &mut Tiers<'_>) {
        self.chain.release(span);
        self.unbacked.give(span);
        self.levels[level].held -= span.len;
        tiers.usage(level).reserved.remove(span.len.0);
    }
}

impl Drop for Extents {
    fn drop(&mut self) {
        _ = self.chain.unreserve(self.window);
    }
}
