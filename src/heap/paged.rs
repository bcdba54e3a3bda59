//! The fast tier: a window of addresses as large as the budget, backed with pages on demand.
//!
//! A request that no hole fits gets a *remap*: the free pages of several holes, mapped side by side. So
//! fragmentation costs at most the partly used pages at the edges of holes.

mod capacity;
mod lending;
mod placing;

use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::free_list::FreeList;
use super::pools::Pools;
use super::quick::{self, QuickPools};
use super::remaps::Remaps;
use super::{ALIGNMENT, Block, Change, Changes, MappingCause, Release, Source, Usage};
use crate::backend::Backend;
use crate::config::PoolSettings;
use crate::order::Order;
use crate::service::Service;
use crate::units::{Span, Spans, prefix};
use crate::{Bytes, Result, Stream};

/// A compact heap maps new pages, rather than remap, only while it exceeds its peak use by at most 1/this.
const COMPACT_SLACK: u64 = 128;
/// Small blocks keep empty pages only while their free memory is at most the capacity divided by this.
const KEPT_FOR_SMALL: u64 = 32;

pub(crate) struct PagedHeap {
    backend: Arc<dyn Backend>,
    service: Arc<Service>,
    /// The reserved address ranges. Raising the budget beyond them adds another.
    windows: Vec<Span>,
    /// The budget that was asked for.
    largest_budget: Bytes,
    page: Bytes,
    /// The budget that was asked for, or the job's share of the card if that is less.
    budget: Bytes,
    /// The budget, or less while others hold part of the memory.
    capacity: Bytes,
    margin: capacity::Margin,
    unbacked: FreeList,
    main: Pools,
    /// Small blocks get pages of their own. Scalars that outlive a step would otherwise split
    /// holes, and shift the layout of every later step.
    small: Pools,
    /// Pages of their own for the small blocks that are predicted to be permanent.
    permanent: Pools,
    /// Whether the request that is being served is predicted to be permanent.
    pub serves_permanent: bool,
    /// Whether the pools for small blocks keep their empty pages. While the heap is being packed, they would
    /// otherwise take new pages at different addresses in each pass.
    pub keeps_small_pages: bool,
    remaps: Remaps,
    is_compact: bool,
    release_threshold: Bytes,
    /// The rules that a replay has put in place of this heap's own.
    baseline: Option<Box<QuickPools>>,
    pub usage: Usage,
    pub changes: Changes,
}

impl PagedHeap {
    pub fn new(
        service: Arc<Service>,
        budget: Bytes,
        page: Bytes,
        settings: &PoolSettings,
    ) -> Result<Self> {
        let (backend, capacity) = (service.backend().clone(), budget.round_down(page));
        let window = Span::new(backend.reserve(capacity, page)?, capacity);
        let mut unbacked = FreeList::default();
        unbacked.give(window);
        let (main, small, permanent, usage) = Default::default();
        Ok(Self {
            remaps: Remaps::new(&*backend),
            backend,
            service,
            windows: vec![window],
            largest_budget: capacity,
            page,
            budget: capacity,
            capacity,
            margin: capacity::Margin::default(),
            changes: Changes::default(),
            unbacked,
            main,
            small,
            permanent,
            serves_permanent: false,
            keeps_small_pages: false,
            is_compact: settings.compact,
            release_threshold: settings
                .release_threshold
                .map_or(Bytes(u64::MAX), |size| size.of(budget)),
            baseline: None,
            usage,
        })
    }

    /// Makes an unused heap follow Umpire's QuickPool, on a backend with no memory behind its addresses.
    pub fn follow_quickpool(&mut self, first_block: Bytes) {
        self.baseline = Some(Box::new(QuickPools::new(first_block)));
    }

    /// What the sizes of blocks are multiples of.
    pub fn alignment(&self) -> Bytes {
        if self.baseline.is_some() { quick::ALIGNMENT } else { ALIGNMENT }
    }

    pub fn page(&self) -> Bytes {
        self.page
    }

    pub fn budget(&self) -> Bytes {
        self.budget
    }

    /// The most that the budget can be set to.
    pub fn largest_budget(&self) -> Bytes {
        self.largest_budget
    }

    pub fn capacity(&self) -> Bytes {
        self.capacity
    }

    pub fn used(&self) -> Bytes {
        Bytes(self.usage.used.current)
    }

    /// What can surely be allocated, in pieces of any size: the free whole pages.
    pub fn assured_room(&self) -> Bytes {
        if self.baseline.is_some() {
            // QuickPool has no pages to remap, so no room is assured. Count all of its free memory instead.
            return self.capacity - self.used();
        }
        (self.free_pages() + self.capacity).saturating_sub(self.committed())
    }

    /// Whether the [assured room](Self::assured_room) is at least `len`. It seldom has to look at every hole.
    pub fn has_room_for(&self, len: Bytes) -> bool {
        if self.baseline.is_some() || len == Bytes::ZERO {
            return len <= self.assured_room();
        }
        self.main.has_whole_pages((len + self.committed()).saturating_sub(self.capacity), self.page)
    }

    /// The bytes in mapped pages that hold nothing.
    pub fn free_pages(&self) -> Bytes {
        self.main.whole_pages(self.page)
    }

    pub fn has_hole(&mut self, len: Bytes, stream: Stream) -> bool {
        self.main.of(stream).holes_from(len).next().is_some()
    }

    pub fn remaps(&self) -> u64 {
        self.remaps.made
    }

    pub fn remapping_time(&self) -> Duration {
        self.remaps.time
    }

    /// A contiguous block that the next work on `stream` may use, if there is room.
    pub fn allocate(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        self.serve(len, stream, order, true)
    }

    /// As [`allocate`](Self::allocate), but it makes no new remap.
    pub fn allocate_without_remap(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        self.serve(len, stream, order, false)
    }

    #[inline]
    fn serve(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
        may_remap: bool,
    ) -> Result<Option<Block>> {
        let block = if let Some(baseline) = &mut self.baseline {
            baseline.allocate(len, self.serves_permanent, self.capacity, &mut self.usage)
        } else if let Some(block) = self.fit(len, stream) {
            Some(block)
        } else {
            self.search(len, stream, order, may_remap)?
        };
        Ok(block.inspect(|block| self.usage.hand_out(block)))
    }

    /// As [`allocate`](Self::allocate), if a hole in the stream's own pool fits.
    #[inline]
    pub fn reuse(&mut self, len: Bytes, stream: Stream) -> Option<Block> {
        let source = self.source_for(len);
        let span = self.pools(source)?.of(stream).take_best(len)?;
        self.usage.blocks.add(1);
        self.usage.used.add(len.0);
        Some(Block::new(span, source))
    }

    /// Frees a block that only `stream` has used. False if it needs the general [`free`](Self::free).
    #[inline]
    pub fn free_at_once(&mut self, block: &Block, stream: Stream) -> bool {
        let (Some(pools), &[span]) = (self.pools(block.source), &block.spans[..]) else {
            return false;
        };
        pools.of(stream).give(span);
        self.usage.blocks.remove(1);
        self.usage.used.remove(span.len.0);
        true
    }

    pub fn free(&mut self, block: Block, release: Release, order: &mut Order) -> Result<()> {
        self.usage.take_back(&block);
        if let Some(baseline) = &mut self.baseline {
            baseline.free(block, &mut self.usage);
            return Ok(());
        }
        let pools = match block.source {
            Source::Small => &mut self.small,
            Source::Permanent => &mut self.permanent,
            _ => &mut self.main,
        };
        let Source::Remap(addr) = block.source else {
            pools.give(block.spans, release);
            return Ok(());
        };
        self.changes.hand_over((&block.ranges(), None), (&block.spans, None));
        pools.give(block.spans, release.clone());
        let last_use = match release {
            Release::To(stream) => smallvec![order.mark(stream)],
            Release::After(fence) => fence,
        };
        self.remaps.give(addr, last_use, order, &*self.backend)
    }

    /// Gives the free pages back. It waits for `stream`.
    pub fn trim(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        self.trim_to(Bytes::ZERO, stream, order)
    }

    /// Gives back the free pages that are over the release threshold, if there are any.
    pub fn release_excess(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        if self.has_excess() { self.trim_to(self.release_threshold, stream, order) } else { Ok(()) }
    }

    pub fn has_excess(&self) -> bool {
        self.committed() > self.release_threshold.max(self.used().round_up(self.page))
    }

    /// Gives free pages back, last first, until only `keep` is mapped. It waits for `stream`.
    pub fn trim_to(&mut self, keep: Bytes, stream: Stream, order: &mut Order) -> Result<()> {
        if let Some(baseline) = &mut self.baseline {
            baseline.release(&mut self.usage);
            return Ok(());
        }
        self.claim_all(stream, order)?;
        order.drain(stream)?;
        self.remaps.clear(false, &*self.backend)?;
        let mut unused = FreeList::default();
        self.main.of(stream).page_runs(self.page).for_each(|run| unused.give(run));
        // A block may use only the start of its remap, and the rest must stay mapped.
        self.remaps.pages().for_each(|span| _ = unused.remove(span));
        let runs: Vec<Span> = unused.holes().collect();
        for run in runs.into_iter().rev() {
            let excess = self.committed().saturating_sub(keep).round_up(self.page);
            let run = run.skip(run.len.saturating_sub(excess));
            if run.len == Bytes::ZERO {
                break;
            }
            self.backend.decommit(run, self.page)?;
            self.main.of(stream).take(run);
            self.unbacked.give(run);
            self.usage.reserved.remove(run.len.0);
            self.changes.tell(|| Change::Lost(run, None, MappingCause::Driver));
        }
        Ok(())
    }

    fn is_small(&self, len: Bytes) -> bool {
        // A compact heap leaves mid-sized blocks in the main pool. There they fill the edges of holes, which
        // nothing else can use, but they shift the layout.
        len < Bytes::mib(1).min(if self.is_compact { self.page / 32 } else { self.page / 2 })
    }

    #[inline]
    fn source_for(&self, len: Bytes) -> Source {
        match (self.is_small(len), self.serves_permanent) {
            (false, _) => Source::Main,
            (true, false) => Source::Small,
            (true, true) => Source::Permanent,
        }
    }

    /// The pools that blocks from `source` go back to, if they are plain ranges.
    #[inline]
    fn pools(&mut self, source: Source) -> Option<&mut Pools> {
        match source {
            _ if self.baseline.is_some() => None,
            Source::Main => Some(&mut self.main),
            Source::Small => Some(&mut self.small),
            Source::Permanent => Some(&mut self.permanent),
            _ => None,
        }
    }

    fn fit(&mut self, len: Bytes, stream: Stream) -> Option<Block> {
        let source = self.source_for(len);
        let pool = match source {
            Source::Small => self.small.of(stream),
            Source::Permanent => self.permanent.of(stream),
            _ => return self.fit_main(len, stream),
        };
        let span = pool.take_best(len).or_else(|| {
            // Take a page that will be kept from the lowest address, so that it doesn't split the free memory
            // above the packed objects.
            let runs = self.main.of(stream).page_runs(self.page);
            let choices = runs.take(if self.keeps_small_pages { usize::MAX } else { 1 });
            let page = choices.min_by_key(|run| run.start)?.prefix(self.page);
            self.main.of(stream).take(page);
            pool.give(page);
            pool.take_best(len)
        });
        Some(Block::new(span?, source))
    }

    fn fit_main(&mut self, len: Bytes, stream: Stream) -> Option<Block> {
        Some(Block::new(self.main.of(stream).take_best(len)?, Source::Main))
    }

    /// The slow path, cheapest remedy first.
    #[cold]
    fn search(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
        may_remap: bool,
    ) -> Result<Option<Block>> {
        for pools in [&mut self.main, &mut self.small, &mut self.permanent] {
            pools.claim_finished(stream, order)?;
        }
        if let Some(block) = self.fit(len, stream) {
            return Ok(Some(block));
        }
        if !self.extend_a_hole(len, stream)? {
            if self.used() + len > self.capacity {
                return Ok(None);
            }
            let kept = self.capacity / KEPT_FOR_SMALL * u64::from(self.keeps_small_pages);
            self.claim_all_but(kept, stream, order)?;
        }
        if let Some(block) = self.fit(len, stream).or_else(|| self.fit_main(len, stream)) {
            return Ok(Some(block));
        }
        let whole = len.round_up(self.page);
        let free = prefix(self.main.of(stream).page_runs(self.page), whole).map(|run| run.len);
        let missing = whole - free.sum();
        let fresh: Spans = prefix(self.unbacked.holes(), missing).collect();
        if missing > self.unbacked.total() || !self.commit(&fresh, stream)? {
            return Ok(None);
        }
        if let Some(block) = self.fit_main(len, stream) {
            return Ok(Some(block));
        }
        let idle = self.remaps.oldest_usable(len, self.page, self.main.of(stream));
        if idle.is_none() && !may_remap {
            return Ok(None);
        }
        if !self.backend.spec().shares_pages {
            // The pages leave their old address, where queued work may still use them.
            order.drain(stream)?;
        }
        let block = self.remaps.take(idle, len, self.page, self.main.of(stream), &*self.backend)?;
        self.changes.hand_over((&block.spans, None), (&block.ranges(), None));
        Ok(Some(block))
    }

    /// Backs just enough pages to make one hole of `len`.
    fn extend_a_hole(&mut self, len: Bytes, stream: Stream) -> Result<bool> {
        let len = if self.is_small(len) { self.page } else { len };
        let pool = self.main.of(stream);
        let fresh = self.unbacked.holes().find_map(|run| {
            let before = pool.hole_ending_at(run.start).map_or(Bytes::ZERO, |hole| hole.len);
            let missing = len.saturating_sub(before).round_up(self.page);
            (missing <= run.len).then(|| run.prefix(missing))
        });
        let need = Bytes(self.usage.used.high_water).max(self.used() + len);
        let is_allowed = |fresh: &Span| {
            !self.is_compact || self.committed() + fresh.len <= need + need / COMPACT_SLACK
        };
        fresh.filter(is_allowed).map_or(Ok(false), |fresh| self.commit(&[fresh], stream))
    }

    fn commit(&mut self, runs: &[Span], stream: Stream) -> Result<bool> {
        let wanted = self.committed() + runs.iter().map(|run| run.len).sum();
        if wanted > self.committed() && wanted <= self.capacity {
            self.measure_capacity()?;
        }
        if wanted > self.capacity.max(self.committed()) {
            return Ok(false);
        }
        for &run in runs {
            let page = self.page;
            if !self.service.order(move |backend| backend.commit(run, page))? {
                self.capacity = self.committed();
                return Ok(false);
            }
            self.unbacked.take(run);
            self.main.of(stream).give(run);
            self.usage.reserved.add(run.len.0);
            self.changes.tell(|| Change::Gained(run, None, MappingCause::Driver));
        }
        Ok(true)
    }

    fn committed(&self) -> Bytes {
        Bytes(self.usage.reserved.current)
    }

    /// Gives `stream` all free memory, with the empty pages of the small pools.
    pub fn claim_all(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        self.claim_all_but(Bytes::ZERO, stream, order)
    }

    /// As [`claim_all`](Self::claim_all), but a small pool with no more than `kept` free keeps its pages.
    pub fn claim_all_but(&mut self, kept: Bytes, stream: Stream, order: &mut Order) -> Result<()> {
        self.main.claim_all(stream, order)?;
        for pools in [&mut self.small, &mut self.permanent] {
            pools.claim_all(stream, order)?;
            if pools.of(stream).total() <= kept {
                continue;
            }
            let empty: Spans = pools.of(stream).page_runs(self.page).collect();
            empty.iter().for_each(|&run| pools.of(stream).take(run));
            self.main.give(empty, Release::To(stream));
        }
        Ok(())
    }
}

impl Drop for PagedHeap {
    /// Releases all memory. The runtime has drained the streams before this.
    fn drop(&mut self) {
        _ = self.remaps.clear(true, &*self.backend);
        let mut backed = FreeList::default();
        self.usable_windows().for_each(|window| backed.give(window));
        self.unbacked.holes().for_each(|run| backed.take(run));
        backed.holes().for_each(|run| _ = self.backend.decommit(run, self.page));
        self.windows.iter().for_each(|&window| _ = self.backend.unreserve(window));
    }
}
