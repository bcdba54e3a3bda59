//! The memory of one private pool, which serves CUDA graphs or a `torch.cuda.MemPool`. It stays
//! with the pool when its objects are freed, since a graph goes on using their addresses.
//!
//! A freed range serves later requests of the stream that it was allocated on. The graphs of a pool
//! never run together and a capture begins on an idle device, so a capture can use all that is free.

use std::collections::BTreeMap;

use super::{Block, GraphPool, Source};
use crate::order::{Fence, Order};
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream};

/// How many times larger than a request a hole may be. A scalar that outlives its capture would
/// otherwise spoil a large hole for every later graph.
const LARGEST_SPLIT: u64 = 256;

/// Where a piece of a pool's memory comes from.
pub(crate) enum Backing {
    Fast(Block),
    Slow(Block),
    /// A segment from the allocator that the pool was made with.
    Foreign(Span),
}

impl Backing {
    pub fn span(&self) -> Span {
        match self {
            Self::Fast(block) | Self::Slow(block) => block.ranges()[0],
            Self::Foreign(span) => *span,
        }
    }

    /// Identifies the mapping that this piece lies in. Only pieces of one mapping may be merged.
    fn mapping(&self) -> Option<Addr> {
        match self {
            Self::Fast(block) if !matches!(block.source, Source::Remap(_)) => None,
            _ => Some(self.span().start),
        }
    }
}

/// What a freed range waits for before its stream may have it.
#[derive(Clone, PartialEq)]
pub(crate) enum Wait {
    Nothing,
    /// The work of the other streams that have used it.
    Streams(Fence),
    /// The end of the capture in which it was freed: other streams used it, and no event is allowed.
    EndOfCapture,
}

#[derive(Clone)]
struct Hole {
    span: Span,
    mapping: Option<Addr>,
    stream: Stream,
    wait: Wait,
}

#[derive(Default)]
pub(crate) struct PrivateHeap {
    backing: BTreeMap<Addr, Backing>,
    holes: BTreeMap<Addr, Hole>,
    /// Whether the running capture has allocated from it.
    is_captured: bool,
    /// Whether each object takes a whole piece of backing.
    pub never_splits: bool,
}

impl PrivateHeap {
    /// Gives all free memory to the first stream that allocates in a capture.
    pub fn join_capture(&mut self, stream: Stream) {
        if !std::mem::replace(&mut self.is_captured, true) {
            self.rework(|hole| {
                if hole.wait != Wait::EndOfCapture {
                    (hole.stream, hole.wait) = (stream, Wait::Nothing);
                }
            });
        }
    }

    pub fn is_captured(&self) -> bool {
        self.is_captured
    }

    pub fn end_capture(&mut self) {
        self.is_captured = false;
        self.rework(|hole| {
            if hole.wait == Wait::EndOfCapture {
                hole.wait = Wait::Nothing;
            }
        });
    }

    /// Frees the ranges that other streams have finished with.
    pub fn claim_finished(&mut self, order: &mut Order) -> Result<()> {
        let mut finished = Vec::new();
        for (&start, hole) in &self.holes {
            if matches!(&hole.wait, Wait::Streams(fence) if order.is_done(fence)?) {
                finished.push(start);
            }
        }
        for start in finished {
            let hole = self.holes.remove(&start).expect("a hole that waits is never merged");
            self.insert(Hole { wait: Wait::Nothing, ..hole });
        }
        Ok(())
    }

    /// The best fit among the holes that `stream` may use.
    pub fn allocate(&mut self, pool: GraphPool, len: Bytes, stream: Stream) -> Option<Block> {
        let is_usable = |hole: &&Hole| hole.stream == stream && hole.wait == Wait::Nothing;
        // A segment may be split whatever its size, since the pool's own allocator chose that size.
        let fits = |hole: &&Hole| {
            let is_segment = hole.mapping.is_some_and(|at| self.is_foreign(at));
            len <= hole.span.len && (is_segment || hole.span.len <= len * LARGEST_SPLIT)
        };
        let hole =
            self.holes.values().filter(is_usable).filter(fits).min_by_key(|it| it.span.len)?;
        self.take(pool, if self.never_splits { hole.span } else { hole.span.prefix(len) })
    }

    /// Takes exactly `span`, if it is free, whatever it waits for.
    pub fn take(&mut self, pool: GraphPool, span: Span) -> Option<Block> {
        let overlapping = self.holes_over(span)?;
        for hole in &overlapping {
            self.holes.remove(&hole.span.start);
        }
        let (first, last) = (&overlapping[0], &overlapping[overlapping.len() - 1]);
        let before = first.span.prefix(span.start - first.span.start);
        let after = last.span.skip(span.end() - last.span.start);
        self.insert(Hole { span: before, ..first.clone() });
        self.insert(Hole { span: after, ..last.clone() });
        Some(Block::new(span, Source::Private(pool)))
    }

    /// Adds memory that `stream` may use.
    pub fn grow(&mut self, backing: Backing, stream: Stream) {
        let span = backing.span();
        self.backing.insert(span.start, backing);
        self.give(span, stream, Wait::Nothing);
    }

    pub fn give(&mut self, span: Span, stream: Stream, wait: Wait) {
        let backing = self.backing_at(span.start).expect("the span lies in the pool");
        let mapping = if self.never_splits { Some(span.start) } else { backing.mapping() };
        self.insert(Hole { span, mapping, stream, wait });
    }

    pub fn backing_at(&self, addr: Addr) -> Option<&Backing> {
        let before = self.backing.range(..=addr).next_back();
        before.map(|(_, backing)| backing).filter(|backing| addr < backing.span().end())
    }

    /// Gives up the backing that no object lies in.
    pub fn shed(&mut self, pool: GraphPool) -> Vec<Backing> {
        let spans: Vec<Span> = self.backing.values().map(Backing::span).collect();
        let free: Vec<Span> =
            spans.into_iter().filter(|&it| self.take(pool, it).is_some()).collect();
        free.iter().filter_map(|span| self.backing.remove(&span.start)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.backing.is_empty()
    }

    fn is_foreign(&self, start: Addr) -> bool {
        matches!(self.backing.get(&start), Some(Backing::Foreign(_)))
    }

    /// The holes that cover `span` with no gap, in order.
    fn holes_over(&self, span: Span) -> Option<Vec<Hole>> {
        let (&first, _) = self.holes.range(..=span.start).next_back()?;
        let holes: Vec<Hole> = self.holes.range(first..span.end()).map(|it| it.1.clone()).collect();
        let has_no_gap = holes.windows(2).all(|pair| pair[0].span.end() == pair[1].span.start);
        (has_no_gap && holes.last()?.span.end() >= span.end()).then_some(holes)
    }

    fn insert(&mut self, mut hole: Hole) {
        if hole.span.len == Bytes::ZERO {
            return;
        }
        let Hole { span, mapping, stream, .. } = hole;
        let before = self.holes.range(..span.start).next_back().map(|(_, hole)| hole);
        let neighbours = [
            before.filter(|it| it.span.end() == span.start).cloned(),
            self.holes.get(&span.end()).cloned(),
        ];
        for other in neighbours.into_iter().flatten() {
            let are_free = hole.wait == Wait::Nothing && other.wait == Wait::Nothing;
            if are_free && (other.mapping, other.stream) == (mapping, stream) {
                self.holes.remove(&other.span.start);
                let start = hole.span.start.min(other.span.start);
                hole.span = Span::new(start, hole.span.len + other.span.len);
            }
        }
        self.holes.insert(hole.span.start, hole);
    }

    fn rework(&mut self, change: impl Fn(&mut Hole)) {
        for mut hole in std::mem::take(&mut self.holes).into_values() {
            change(&mut hole);
            self.insert(hole);
        }
    }
}
