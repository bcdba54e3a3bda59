//! Stream-ordered reuse: what is in a stream's pool is safe for the next work on that stream.

use std::collections::VecDeque;

use super::Release;
use super::free_list::FreeList;
use crate::order::{Fence, Order};
use crate::units::Spans;
use crate::{Bytes, Result, Stream};

#[derive(Default)]
pub(super) struct Pools {
    pools: Vec<(Stream, FreeList)>,
    /// Freed ranges that belong to no stream until their fence is passed, oldest first.
    waiting: VecDeque<(Spans, Fence)>,
}

impl Pools {
    #[inline]
    pub fn of(&mut self, stream: Stream) -> &mut FreeList {
        let index = self.pools.iter().position(|pool| pool.0 == stream);
        let index = index.unwrap_or_else(|| self.add(stream));
        &mut self.pools[index].1
    }

    #[cold]
    fn add(&mut self, stream: Stream) -> usize {
        self.pools.push((stream, FreeList::default()));
        self.pools.len() - 1
    }

    /// The bytes in whole pages, whichever stream has them.
    pub fn whole_pages(&self, page: Bytes) -> Bytes {
        self.runs(page).sum()
    }

    /// Whether the whole free pages add up to at least `len`.
    pub fn has_whole_pages(&self, len: Bytes, page: Bytes) -> bool {
        let free = self.pools.iter().map(|pool| pool.1.total()).sum::<Bytes>();
        let mut found = Bytes::ZERO;
        let is_enough = |run| {
            found += run;
            found >= len
        };
        len == Bytes::ZERO
            || ((free >= len || !self.waiting.is_empty()) && self.runs(page).any(is_enough))
    }

    /// The lengths of the runs of whole pages. Each pool's longest come first.
    fn runs(&self, page: Bytes) -> impl Iterator<Item = Bytes> {
        let holes = self.pools.iter().flat_map(move |pool| pool.1.holes_from(page).rev());
        let waiting = self.waiting.iter().flat_map(|(spans, _)| spans).copied();
        holes.chain(waiting).map(move |span| span.whole_pages(page).len)
    }

    pub fn give(&mut self, spans: Spans, release: Release) {
        match release {
            Release::To(stream) => {
                let pool = self.of(stream);
                spans.iter().for_each(|&span| pool.give(span));
            }
            Release::After(fence) => self.waiting.push_back((spans, fence)),
        }
    }

    /// Gives `stream` the waiting ranges whose fences have been passed.
    pub fn claim_finished(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        while let Some((_, fence)) = self.waiting.front()
            && order.is_done(fence)?
        {
            self.claim_front(stream);
        }
        Ok(())
    }

    /// Gives `stream` the oldest waiting range or, with none left, another stream's pool, and makes
    /// it wait as needed. False once it has everything.
    pub fn claim_next(&mut self, stream: Stream, order: &mut Order) -> Result<bool> {
        if let Some((_, fence)) = self.waiting.front() {
            order.wait(stream, fence)?;
            self.claim_front(stream);
            return Ok(true);
        }
        let mut others = self.pools.iter_mut().filter(|pool| pool.0 != stream);
        let Some((owner, pool)) = others.find(|pool| pool.1.holes().next().is_some()) else {
            return Ok(false);
        };
        order.follow(stream, *owner)?;
        let holes = std::mem::take(pool).holes().collect();
        self.give(holes, Release::To(stream));
        Ok(true)
    }

    pub fn claim_all(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        while self.claim_next(stream, order)? {}
        Ok(())
    }

    fn claim_front(&mut self, stream: Stream) {
        if let Some((spans, _)) = self.waiting.pop_front() {
            self.give(spans, Release::To(stream));
        }
    }
}
