//! Slabs and large blocks, and the pages behind them.

use rustc_hash::FxHashMap;

use super::frames::Frames;
use super::layout::SLAB;
use super::region::{Frame, Region};
use super::ring::Unit;
use crate::heap::ALIGNMENT;
use crate::units::{Span, Spans};
use crate::{Addr, Bytes, Reason, Result, Tier};

pub(super) struct Space {
    pub frames: Frames,
    /// The regions, indexed by [`Unit`].
    pub regions: [Region; 2],
    pub blocks: FxHashMap<Addr, Bytes>,
}

impl Space {
    pub fn new(frames: Frames, spans: [Span; 2]) -> Self {
        let regions = spans.map(|span| Region::new(span, frames.size));
        Self { frames, regions, blocks: FxHashMap::default() }
    }

    pub fn region(&self, unit: Unit) -> &Region {
        &self.regions[unit as usize]
    }

    /// Allocates slabs or a block. `None` if the tiers have no room. For slabs, `len` is a multiple of the
    /// slab size. With `only_fast`, a request that the policy wants in the fast tier fails instead of
    /// spilling.
    pub fn take(&mut self, unit: Unit, len: Bytes, only_fast: bool) -> Result<Option<Addr>> {
        if len > self.region(unit).span.len {
            return Ok(None);
        }
        let len = len.max(Bytes(1)).round_up(ALIGNMENT);
        let Some(span) = self.region(unit).place(len) else { return Ok(None) };
        let missing = self.region(unit).missing(span);
        let keep = self.region(unit).around(span);
        if !missing.is_empty() && !self.back(unit, &missing, keep, only_fast)? {
            return Ok(None);
        }
        self.regions[unit as usize].take(span);
        if unit == Unit::Block {
            self.blocks.insert(span.start, len);
        }
        Ok(Some(span.start))
    }

    /// Takes the slab at `start`, if it is free and in a fast page.
    pub fn take_fast_slab(&mut self, start: Addr) -> bool {
        let (region, slab) = (&mut self.regions[Unit::Slab as usize], Span::new(start, SLAB));
        let is_there = region.is_ready(slab) && region.tier_at(start) == Some(Tier::Fast);
        if is_there {
            region.take(slab);
        }
        is_there
    }

    /// Checks a free of the slab or block at `start`, and returns its range. That stays taken until `give`.
    pub fn forget(&mut self, unit: Unit, start: Addr) -> Result<Span, Reason> {
        let region = self.region(unit);
        if !region.contains(start) {
            return Err(Reason::ForeignFree);
        }
        if region.is_free(Span::new(start, Bytes(1))) {
            let could_be_a_block = start.0.is_multiple_of(ALIGNMENT.0);
            return Err(if could_be_a_block { Reason::DoubleFree } else { Reason::ForeignFree });
        }
        let len = match unit {
            Unit::Slab => start.0.is_multiple_of(SLAB.0).then_some(SLAB),
            Unit::Block => self.blocks.remove(&start),
        };
        len.map(|len| Span::new(start, len)).ok_or(Reason::ForeignFree)
    }

    pub fn give(&mut self, unit: Unit, span: Span) {
        self.regions[unit as usize].give(span);
    }

    /// Maps fast pages in one go, as far as there are any, until `len` free bytes are backed.
    pub fn prepare(&mut self, unit: Unit, len: Bytes, from_other_region: bool) -> Result<()> {
        let (region, page) = (self.region(unit), self.frames.size);
        let count = len.saturating_sub(region.ready()).0.div_ceil(page.0);
        if count == 0 || !self.frames.runtime.places_fast(page * count) {
            return Ok(());
        }
        let pages: Vec<Addr> = region.unbacked().take(count as usize).collect();
        if from_other_region {
            self.release(pages.len(), self.region(unit).span, Some(Tier::Fast))?;
        }
        let frames = self.frames.get(Tier::Fast, pages.len())?;
        self.map(unit, &pages, frames)
    }

    /// Gives back every empty page.
    pub fn release_all(&mut self) -> Result<()> {
        self.release(usize::MAX, NOWHERE, None)
    }

    /// Unmaps the empty fast pages, for a caller that gives them to the runtime itself.
    pub fn surrender(&mut self) -> Spans {
        let frames = self.unmap_empty(usize::MAX, NOWHERE, Some(Tier::Fast));
        self.frames.part_with(frames)
    }

    /// Backs all of `pages` or none. To make room it may release empty pages, except those in `keep`.
    fn back(&mut self, unit: Unit, pages: &[Addr], keep: Span, only_fast: bool) -> Result<bool> {
        let (count, len) = (pages.len(), self.frames.size * pages.len() as u64);
        self.release(count, keep, Some(Tier::Fast))?;
        if !self.frames.runtime.might_lend(len)? {
            self.release(usize::MAX, keep, None)?;
            if !self.frames.runtime.might_lend(len)? {
                return Ok(false);
            }
        }
        let wants_fast = self.frames.runtime.places_fast(len);
        let [first, second] =
            if wants_fast { [Tier::Fast, Tier::Slow] } else { [Tier::Slow, Tier::Fast] };
        let mut frames = self.frames.get(first, count)?;
        let rest = if only_fast && wants_fast { 0 } else { count - frames.len() };
        let more = match self.frames.get(second, rest) {
            Ok(more) if frames.len() + more.len() == count => more,
            Ok(more) => return self.frames.put(frames.into_iter().chain(more)).map(|()| false),
            Err(error) => return self.frames.put(frames).and(Err(error)),
        };
        if wants_fast && !more.is_empty() {
            let spilled = self.frames.size * more.len() as u64;
            self.frames.runtime.count_lent(spilled, Bytes::ZERO, Bytes::ZERO);
        }
        frames.extend(more);
        self.map(unit, pages, frames).map(|()| true)
    }

    /// Maps each frame at its page, with one call for each run.
    fn map(&mut self, unit: Unit, mut pages: &[Addr], mut frames: Vec<Frame>) -> Result<()> {
        let size = self.frames.size;
        while let Some(first) = frames.first() {
            let continues =
                |&i: &usize| frames[i].tier == first.tier && pages[i] == pages[0] + size * i as u64;
            let run = (0..frames.len()).take_while(continues).count();
            if let Err(error) = self.frames.map(pages[0], &frames[..run]) {
                return self.frames.put(frames).and(Err(error));
            }
            for (&page, frame) in pages.iter().zip(frames.drain(..run)) {
                self.regions[unit as usize].add_page(page, frame);
            }
            pages = &pages[run..];
        }
        Ok(())
    }

    fn release(&mut self, count: usize, keep: Span, tier: Option<Tier>) -> Result<()> {
        let frames = self.unmap_empty(count, keep, tier);
        self.frames.put(frames)
    }

    /// Unmaps up to `count` empty pages outside `keep`. A page that the driver won't unmap stays.
    fn unmap_empty(&mut self, count: usize, keep: Span, tier: Option<Tier>) -> Vec<Frame> {
        let mut frames = Vec::new();
        for region in &mut self.regions {
            let is_wanted = |page: &Addr| {
                !(keep.start..keep.end()).contains(page)
                    && tier.is_none_or(|tier| region.pages[page].frame.tier == tier)
            };
            let pages: Vec<Addr> =
                region.empty().filter(is_wanted).take(count - frames.len()).collect();
            let unmapped = pages.into_iter().filter(|&page| self.frames.unmap(page).is_ok());
            frames.extend(unmapped.map(|page| region.remove_page(page)));
        }
        frames
    }

    /// Gives all memory back, even pages that still hold blocks. No kernel may be running.
    pub fn close(&mut self) {
        let pages = self.regions.iter_mut().flat_map(|region| std::mem::take(&mut region.pages));
        let unmapped = pages.filter(|&(start, _)| self.frames.unmap(start).is_ok());
        let frames: Vec<Frame> = unmapped.map(|(_, page)| page.frame).collect();
        _ = self.frames.put(frames);
        let spans = self.regions.each_ref().map(|region| region.span);
        self.regions = spans.map(|span| Region::new(span, self.frames.size));
        _ = self
            .frames
            .backend
            .unreserve(Span::new(spans[0].start, self.frames.homes.end() - spans[0].start));
    }
}

const NOWHERE: Span = Span { start: Addr(0), len: Bytes::ZERO };
