//! *Frames*, the physical memory behind a kernel heap's pages. Fast ones are lent by the runtime's
//! heap, and host ones are created within the host budget.

use std::ops::Deref;
use std::sync::Arc;

use super::region::Frame;
use crate::backend::Backend;
use crate::heap::FreeList;
use crate::stats::Gauge;
use crate::units::{Span, Spans};
use crate::{Addr, Bytes, Result, Runtime, Tier};

pub(super) type SharedRuntime = Arc<dyn Deref<Target = Runtime> + Send + Sync>;

pub(super) struct Frames {
    pub runtime: SharedRuntime,
    pub backend: Arc<dyn Backend>,
    /// The size of a frame. It is a multiple of `piece`, the runtime's page size.
    pub size: Bytes,
    piece: Bytes,
    /// The addresses at which host frames are first mapped, so that one can be filled before it backs a
    /// page.
    pub homes: Span,
    free_homes: FreeList,
    /// Host pages that have been given back, but that the driver has not yet released.
    leaving: Vec<Span>,
    pub fast: Bytes,
    pub held: Gauge,
}

impl Frames {
    pub fn new(runtime: SharedRuntime, size: Bytes, piece: Bytes, homes: Span) -> Self {
        let (backend, mut free_homes) = (runtime.backend().clone(), FreeList::default());
        free_homes.give(homes);
        Self {
            runtime,
            backend,
            size,
            piece,
            homes,
            free_homes,
            leaving: Vec::new(),
            fast: Bytes::ZERO,
            held: Gauge::default(),
        }
    }

    /// Gets up to `count` frames of a tier.
    pub fn get(&mut self, tier: Tier, count: usize) -> Result<Vec<Frame>> {
        let len = self.size * count as u64;
        let spans = match tier {
            _ if count == 0 => return Ok(Vec::new()),
            Tier::Fast => self.runtime.lend_fast(len, self.size)?,
            Tier::Slow => self.create_host_pages(len)?,
        };
        let pieces: Vec<Span> = spans
            .iter()
            .flat_map(|span| span.pages(self.piece))
            .map(|start| Span::new(start, self.piece))
            .collect();
        let len = self.piece * pieces.len() as u64;
        self.held.add(len.0);
        if tier == Tier::Fast {
            self.fast += len;
        }
        let frames = pieces.chunks(self.size.usize() / self.piece.usize());
        Ok(frames.map(|spans| Frame { tier, spans: spans.into() }).collect())
    }

    /// Gives back frames that no page maps.
    pub fn put(&mut self, frames: impl IntoIterator<Item = Frame>) -> Result<()> {
        let (fast, slow): (Vec<_>, Vec<_>) =
            frames.into_iter().partition(|frame| frame.tier == Tier::Fast);
        if !fast.is_empty() {
            let spans = self.part_with(fast);
            self.runtime.return_fast(spans);
        }
        self.leaving.extend(slow.into_iter().flat_map(|frame| frame.spans));
        while let Some(&span) = self.leaving.last() {
            self.backend.decommit_host(span, self.piece)?;
            self.leaving.pop();
            self.free_homes.give(span);
            self.held.remove(span.len.0);
            self.runtime.return_host(span.len);
        }
        Ok(())
    }

    /// Takes fast frames off this heap's account, and returns their pages for the caller to give to the
    /// runtime.
    pub fn part_with(&mut self, frames: Vec<Frame>) -> Spans {
        let len = self.size * frames.len() as u64;
        self.fast -= len;
        self.held.remove(len.0);
        frames.into_iter().flat_map(|frame| frame.spans).collect()
    }

    /// Maps frames of one tier side by side.
    pub fn map(&self, start: Addr, frames: &[Frame]) -> Result<()> {
        let spans: Vec<Span> =
            frames.iter().flat_map(|frame| frame.spans.iter().copied()).collect();
        let at = Span::new(start, self.size * frames.len() as u64);
        self.backend.alias(at, &spans, self.piece)
    }

    pub fn unmap(&self, page: Addr) -> Result<()> {
        self.backend.unalias(Span::new(page, self.size), self.piece)
    }

    fn create_host_pages(&mut self, len: Bytes) -> Result<Spans> {
        let mut left = self.runtime.lend_host(len.min(self.free_homes.total()), self.size);
        let mut created = Spans::new();
        while left > Bytes::ZERO {
            let home = self
                .free_homes
                .holes()
                .next()
                .expect("there are homes for what was lent")
                .prefix(left);
            let piece = self.piece;
            match self.runtime.service.order(move |backend| backend.commit_host(home, piece)) {
                Ok(true) => {}
                failed => {
                    self.runtime.return_host(left);
                    return if created.is_empty() { failed.map(|_| created) } else { Ok(created) };
                }
            }
            self.free_homes.take(home);
            created.push(home);
            left -= home.len;
        }
        Ok(created)
    }
}
