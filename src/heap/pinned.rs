//! The slow tier: pinned segments, added as they are needed.
//!
//! A parked object's copy may be scattered over any holes, so the heap grows only by what is
//! missing. A block that kernels use lies within one segment, which CUDA's copies require.
//! Blocks of mixed sizes waste up to a seventh of such segments. So a heap that is past half of its budget
//! puts each block in a hole that is nearly a multiple of the block's size, even if it has to grow a little.

use std::sync::Arc;

use super::pools::Pools;
use super::{Block, Release, Source, Usage};
use crate::backend::Backend;
use crate::order::Order;
use crate::service::Service;
use crate::units::Span;
use crate::{Bytes, Result, Stream};

/// The most that a segment is rounded up to.
const LARGEST_STEP: Bytes = Bytes::mib(256);
/// The staging buffers are pinned only if the room left under the limit is this many times their size.
const ROOM_FOR_BUFFERS: u64 = 64;
/// To keep sizes apart, the heap grows while less than 1/`SLACK` of it is free. A hole counts as a multiple
/// of a size if the remainder is under 1/`SLACK` of the hole.
const SLACK: u64 = 16;

pub(crate) struct PinnedHeap {
    backend: Arc<dyn Backend>,
    service: Arc<Service>,
    budget: Bytes,
    /// Whether the user set the budget. If not, it is the host memory that was free at the start.
    budget_is_set: bool,
    segments: Vec<Span>,
    pools: Pools,
    /// The staging buffers for copies from pageable memory. They count against the budget, but not in
    /// `usage`.
    staging_buffers: Option<Span>,
    /// Whether a request may trim to make room, which waits for the device.
    pub may_wait: bool,
    pub usage: Usage,
    /// The most that has been in use since this was last reset.
    pub recent_use: Bytes,
}

impl PinnedHeap {
    pub fn new(service: Arc<Service>, budget: Option<Bytes>) -> Self {
        let (segments, pools, usage) = Default::default();
        let (backend, budget_is_set) = (service.backend().clone(), budget.is_some());
        let budget = budget.unwrap_or_else(|| backend.slow_room().free);
        let (may_wait, recent_use) = (true, Bytes::ZERO);
        Self {
            backend,
            service,
            budget,
            budget_is_set,
            segments,
            pools,
            staging_buffers: None,
            may_wait,
            usage,
            recent_use,
        }
    }

    pub fn budget(&self) -> Bytes {
        self.budget
    }

    pub fn used(&self) -> Bytes {
        Bytes(self.usage.used.current)
    }

    /// How far the heap could grow now, and what sets that limit.
    pub fn limit(&self) -> (Bytes, &'static str) {
        // Asked each time, because the machine's other ranks and the job itself take memory too.
        let room = self.backend.slow_room();
        let possible = self.pinned() + room.free;
        let is_budget = self.budget_is_set && self.budget <= possible;
        let budget = self.budget - self.staging_buffers.map_or(Bytes::ZERO, |it| it.len);
        (budget.min(possible), if is_budget { "the host budget" } else { room.source })
    }

    /// A contiguous block that the next work on `stream` may use, if there is room.
    pub fn allocate(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        let span = loop {
            if let Some(span) = self.place_without_growth(len, stream, order)? {
                break span;
            }
            if self.grow(len, stream)? {
                continue;
            }
            if let Some(span) = self.any_place(len, stream, order)? {
                break span;
            }
            if !(self.may_wait && self.trim(stream, order)?) {
                return Ok(None);
            }
        };
        self.pools.of(stream).take(span);
        let block = Block::new(span, Source::Main);
        self.usage.hand_out(&block);
        Ok(Some(block))
    }

    /// Where [`allocate`](Self::allocate) would put a block, or `None` if it would rather grow.
    pub fn place_without_growth(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Span>> {
        if self.pinned() > self.budget / 2 {
            let unit = self.backend.spec().granularity;
            let is_filled =
                |hole: &Span| hole.len - hole.len.round_down(len) < unit.max(hole.len / SLACK);
            let span = self.place_in(is_filled, len, stream, order)?;
            if span.is_some() || self.pinned().saturating_sub(self.used()) < self.pinned() / SLACK {
                return Ok(span);
            }
        }
        self.any_place(len, stream, order)
    }

    fn any_place(&mut self, len: Bytes, stream: Stream, order: &mut Order) -> Result<Option<Span>> {
        self.place_in(|_| true, len, stream, order)
    }

    /// The first `len` bytes of the smallest hole that is large enough and `suits`. Other streams' free
    /// memory is handed to `stream` until such a hole turns up.
    fn place_in(
        &mut self,
        suits: impl Fn(&Span) -> bool,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Span>> {
        loop {
            let hole = self.pools.of(stream).holes_from(len).find(&suits);
            if hole.is_some() || !self.pools.claim_next(stream, order)? {
                return Ok(hole.map(|hole| hole.prefix(len)));
            }
        }
    }

    /// A block, in pieces if need be, that the next copy on `stream` may write, if there is room.
    pub fn allocate_scattered(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        self.pools.claim_finished(stream, order)?;
        while let missing @ Bytes(1..) = len.saturating_sub(self.pools.of(stream).total()) {
            if !self.pools.claim_next(stream, order)? && !self.grow(missing, stream)? {
                return Ok(None);
            }
        }
        let pool = self.pools.of(stream);
        let block = match pool.take_best(len) {
            Some(span) => Some(Block::new(span, Source::Main)),
            None => pool.take_scattered(len).map(|spans| Block { spans, source: Source::Main }),
        };
        Ok(block.inspect(|block| self.usage.hand_out(block)))
    }

    /// Gives `stream` all free memory.
    pub fn claim_all(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        self.pools.claim_all(stream, order)
    }

    /// As [`allocate`](Self::allocate), for a stream that has all free memory. It never waits.
    pub fn allocate_idle(&mut self, len: Bytes, idle: Stream) -> Result<Option<Block>> {
        if self.pools.of(idle).holes_from(len).next().is_none() && !self.grow(len, idle)? {
            return Ok(None);
        }
        let block = self.pools.of(idle).take_best(len).map(|span| Block::new(span, Source::Main));
        Ok(block.inspect(|block| self.usage.hand_out(block)))
    }

    pub fn free(&mut self, block: Block, release: Release) {
        self.recent_use = self.recent_use.max(self.used());
        self.usage.take_back(&block);
        self.pools.give(block.spans, release);
    }

    /// Gives the empty segments back, and says whether there were any. It waits for `stream`.
    pub fn trim(&mut self, stream: Stream, order: &mut Order) -> Result<bool> {
        self.trim_to(Bytes::ZERO, stream, order)
    }

    /// As `trim`, but stops once no more than `keep` is pinned.
    pub fn trim_to(&mut self, keep: Bytes, stream: Stream, order: &mut Order) -> Result<bool> {
        self.pools.claim_all(stream, order)?;
        let pool = self.pools.of(stream);
        if !self.segments.iter().any(|&segment| pool.contains(segment)) {
            return Ok(false);
        }
        order.drain(stream)?;
        while self.usage.reserved.current > keep.0
            && let Some(index) = self.segments.iter().position(|&segment| pool.contains(segment))
        {
            self.backend.unpin(self.segments[index])?;
            let segment = self.segments.swap_remove(index);
            pool.take(segment);
            self.usage.reserved.remove(segment.len.0);
        }
        Ok(true)
    }

    pub fn pinned(&self) -> Bytes {
        Bytes(self.usage.reserved.current)
    }

    /// The staging buffers, which are pinned on first use and then stay. `None` if the budget is too small or
    /// too full for them.
    pub fn staging_buffers(&mut self, len: Bytes) -> Result<Option<Span>> {
        if self.staging_buffers.is_none()
            && self.pinned() + len * ROOM_FOR_BUFFERS <= self.limit().0
        {
            let start = self.service.order(move |backend| backend.pin(len))?;
            self.staging_buffers = start.map(|start| Span::new(start, len));
        }
        Ok(self.staging_buffers)
    }

    fn grow(&mut self, len: Bytes, stream: Stream) -> Result<bool> {
        // A full heap is asked often, and `limit` reads files.
        if self.pinned() + len > self.budget {
            return Ok(false);
        }
        let unit = self.backend.spec().granularity;
        let room = self.limit().0.saturating_sub(self.pinned()).round_down(unit);
        // Growing by a share of the size keeps the segments few, and the excess small.
        // A multiple of the request leaves no tail that the next one of its size can't use.
        let step = (self.pinned() / 32).min(LARGEST_STEP).min(room);
        let len = step.round_down(len).max(len).round_up(unit);
        if len > room {
            return Ok(false);
        }
        let Some(start) = self.service.order(move |backend| backend.pin(len))? else {
            return Ok(false);
        };
        self.segments.push(Span::new(start, len));
        self.pools.of(stream).give(Span::new(start, len));
        self.usage.reserved.add(len.0);
        Ok(true)
    }
}

impl Drop for PinnedHeap {
    /// Unpins all segments. The runtime has drained the streams before this.
    fn drop(&mut self) {
        self.segments
            .iter()
            .chain(&self.staging_buffers)
            .for_each(|&it| _ = self.backend.unpin(it));
    }
}
