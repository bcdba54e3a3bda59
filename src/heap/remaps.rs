//! Remaps: second mappings that join scattered pages into one range.
//!
//! The pages stay mapped at their first address too, so nothing has to wait for running kernels.
//! Remaps are kept and tried oldest first, so a step that repeats reuses the ones that it made before.
//!
//! Where bound objects move, a step's layout repeats only because the runtime packs them. Giving each request
//! the address that it had in the step before does not help: it leads to more remaps, not fewer.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::free_list::FreeList;
use super::{Block, Source};
use crate::backend::Backend;
use crate::order::{Fence, Order};
use crate::units::{Span, Spans, prefix};
use crate::{Addr, Bytes, Result};

struct Remap {
    len: Bytes,
    pages: Spans,
    /// How many remaps were made before this one.
    number: u64,
    /// While it is not in use, the number of the free that ended its use.
    idle_since: Option<u64>,
}

/// A summary of an idle remap, enough to rule most remaps out without a lookup in `all`.
struct Candidate {
    addr: Addr,
    len: Bytes,
    first_len: Bytes,
}

pub(super) struct Remaps {
    all: FxHashMap<Addr, Remap>,
    /// The remaps that are not in use, longest idle first, each with the end of its last use.
    idle: BTreeMap<u64, (Addr, Fence)>,
    /// The idle remaps again, by their first page, which has to be free for reuse, and their number.
    candidates: BTreeMap<(Addr, u64), Candidate>,
    frees: u64,
    idle_limit: usize,
    pub made: u64,
    /// The host's time spent making remaps, if the backend has a clock for that.
    pub time: Duration,
}

impl Remaps {
    pub fn new(backend: &dyn Backend) -> Self {
        let idle_limit = if backend.spec().shares_pages { 2048 } else { 0 };
        let (all, idle, candidates) = Default::default();
        Self { all, idle, candidates, frees: 0, idle_limit, made: 0, time: Duration::ZERO }
    }

    /// Remaps `len` bytes out of `pool`, which has that many in whole pages. Reuses `idle`, if given.
    pub fn take(
        &mut self,
        idle: Option<Addr>,
        len: Bytes,
        page: Bytes,
        pool: &mut FreeList,
        backend: &dyn Backend,
    ) -> Result<Block> {
        let addr = match idle {
            Some(addr) => addr,
            None => {
                let whole = len.round_up(page);
                let pages: Spans = prefix(pool.page_runs(page), whole).collect();
                let now = || backend.host_clock().unwrap_or_default();
                let (began, addr) = (now(), backend.remap(&pages, page)?);
                self.time += now() - began;
                let remap = Remap { len: whole, pages, number: self.made, idle_since: None };
                self.all.insert(addr, remap);
                self.made += 1;
                addr
            }
        };
        let spans: Spans = prefix(self.all[&addr].pages.iter().copied(), len).collect();
        spans.iter().for_each(|&span| pool.take(span));
        self.wake(addr);
        Ok(Block { spans, source: Source::Remap(addr) })
    }

    /// Notes the end of a use, and unmaps the longest-idle remaps if there are too many.
    pub fn give(
        &mut self,
        addr: Addr,
        last_use: Fence,
        order: &mut Order,
        backend: &dyn Backend,
    ) -> Result<()> {
        self.frees += 1;
        let remap = self.all.get_mut(&addr).expect("a remap that is in use stays");
        let (first, len) = (remap.pages[0], remap.len);
        remap.idle_since = Some(self.frees);
        self.idle.insert(self.frees, (addr, last_use));
        let candidate = Candidate { addr, len, first_len: first.len };
        self.candidates.insert((first.start, remap.number), candidate);
        while self.idle.len() > self.idle_limit
            && let Some(&(addr, ref last_use)) = self.idle.values().next()
            && order.is_done(last_use)?
        {
            self.unmap(addr, backend)?;
        }
        Ok(())
    }

    /// Unmaps the idle remaps, or all with `in_use_too`. Their last uses must have finished.
    pub fn clear(&mut self, in_use_too: bool, backend: &dyn Backend) -> Result<()> {
        let chosen = self.all.iter().filter(|(_, it)| in_use_too || it.idle_since.is_some());
        let chosen: Vec<Addr> = chosen.map(|(&addr, _)| addr).collect();
        chosen.into_iter().try_for_each(|addr| self.unmap(addr, backend))
    }

    /// The pages that the remaps map.
    pub fn pages(&self) -> impl Iterator<Item = Span> {
        self.all.values().flat_map(|remap| remap.pages.iter().copied())
    }

    /// An idle remap whose first `len` bytes are free in `pool`.
    pub fn oldest_usable(&self, len: Bytes, page: Bytes, pool: &FreeList) -> Option<Addr> {
        let mut oldest: Option<(u64, Addr)> = None;
        // No single hole holds `len`, so a usable remap's whole first run of pages must lie in one hole.
        for hole in pool.holes_from(page) {
            for (&(start, number), it) in self.candidates.range((hole.start, 0)..(hole.end(), 0)) {
                let pages = || prefix(self.all[&it.addr].pages.iter().copied(), len);
                if it.len >= len
                    && start + it.first_len <= hole.end()
                    && oldest.is_none_or(|(other, _)| number < other)
                    && pages().skip(1).all(|span| pool.contains(span))
                {
                    oldest = Some((number, it.addr));
                }
            }
        }
        oldest.map(|(_, addr)| addr)
    }

    fn wake(&mut self, addr: Addr) {
        if let Some(remap) = self.all.get_mut(&addr)
            && let Some(since) = remap.idle_since.take()
        {
            self.idle.remove(&since);
            self.candidates.remove(&(remap.pages[0].start, remap.number));
        }
    }

    fn unmap(&mut self, addr: Addr, backend: &dyn Backend) -> Result<()> {
        backend.undo_remap(Span::new(addr, self.all[&addr].len))?;
        self.wake(addr);
        self.all.remove(&addr);
        Ok(())
    }
}
