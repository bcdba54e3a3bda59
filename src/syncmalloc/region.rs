//! A range of addresses that is backed page by page, by either tier.

use std::collections::BTreeMap;

use crate::heap::FreeList;
use crate::units::{Span, Spans};
use crate::{Addr, Bytes, Tier};

/// The memory behind one page, by the addresses at which it was first mapped.
pub(super) struct Frame {
    pub tier: Tier,
    pub spans: Spans,
}

pub(super) struct Page {
    pub frame: Frame,
    /// Its accesses, with earlier ones fading.
    pub heat: f64,
}

pub(super) struct Region {
    pub span: Span,
    page: Bytes,
    pub pages: BTreeMap<Addr, Page>,
    holes: FreeList,
    /// The parts of the holes that are backed by memory.
    ready: FreeList,
    unbacked: FreeList,
}

impl Region {
    pub fn new(span: Span, page: Bytes) -> Self {
        let (mut holes, mut unbacked) = (FreeList::default(), FreeList::default());
        holes.give(span);
        unbacked.give(span);
        Self { span, page, pages: BTreeMap::new(), holes, ready: FreeList::default(), unbacked }
    }

    pub fn contains(&self, addr: Addr) -> bool {
        (self.span.start..self.span.end()).contains(&addr)
    }

    pub fn is_free(&self, span: Span) -> bool {
        self.holes.contains(span)
    }

    pub fn is_ready(&self, span: Span) -> bool {
        self.ready.contains(span)
    }

    /// The tier of the page behind an address, or `None` if it is not backed.
    pub fn tier_at(&self, addr: Addr) -> Option<Tier> {
        self.pages.get(&Addr(Bytes(addr.0).round_down(self.page).0)).map(|page| page.frame.tier)
    }

    pub fn used(&self) -> Bytes {
        self.span.len - self.holes.total()
    }

    /// The free bytes that are backed.
    pub fn ready(&self) -> Bytes {
        self.ready.total()
    }

    pub fn would_grow(&self, len: Bytes) -> bool {
        self.ready.holes_from(len).next().is_none()
    }

    /// The best place for `len` bytes: a backed one, if there is any.
    pub fn place(&self, len: Bytes) -> Option<Span> {
        self.ready
            .holes_from(len)
            .chain(self.holes.holes_from(len))
            .next()
            .map(|hole| hole.prefix(len))
    }

    /// Takes a free range that is backed.
    pub fn take(&mut self, span: Span) {
        self.holes.take(span);
        self.ready.take(span);
    }

    pub fn give(&mut self, span: Span) {
        self.holes.give(span);
        self.ready.give(span);
    }

    /// The pages that `span` touches.
    pub fn around(&self, span: Span) -> Span {
        let start = Addr(Bytes(span.start.0).round_down(self.page).0);
        Span::new(start, (span.end() - start).round_up(self.page))
    }

    /// The pages that a free range still lacks.
    pub fn missing(&self, span: Span) -> Vec<Addr> {
        if self.ready.contains(span) {
            return Vec::new();
        }
        self.around(span).pages(self.page).filter(|page| !self.pages.contains_key(page)).collect()
    }

    /// The pages with nothing behind them, lowest first.
    pub fn unbacked(&self) -> impl Iterator<Item = Addr> {
        self.unbacked.holes().flat_map(|run| run.pages(self.page))
    }

    /// The backed pages that hold nothing.
    pub fn empty(&self) -> impl Iterator<Item = Addr> {
        self.ready.page_runs(self.page).flat_map(|run| run.pages(self.page))
    }

    pub fn add_page(&mut self, start: Addr, frame: Frame) {
        self.unbacked.take(Span::new(start, self.page));
        self.ready.give(Span::new(start, self.page));
        self.pages.insert(start, Page { frame, heat: 0.0 });
    }

    /// Removes an empty page.
    pub fn remove_page(&mut self, start: Addr) -> Frame {
        self.ready.take(Span::new(start, self.page));
        self.unbacked.give(Span::new(start, self.page));
        self.pages.remove(&start).expect("an empty page is backed").frame
    }
}
