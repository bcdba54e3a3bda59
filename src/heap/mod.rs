//! One heap for each tier. Both are stream-ordered, and make no driver call once they are warm.

mod changes;
mod extents;
mod free_list;
mod paged;
mod pinned;
mod pools;
mod private;
mod quick;
mod remaps;
mod sorted;
mod tiers;

pub(crate) use changes::{Change, Changes, MappingCause, Observer, Placement};
pub(crate) use extents::{Extent, Extents, Tiers, Transit};
pub(crate) use free_list::FreeList;
pub(crate) use paged::PagedHeap;
pub(crate) use pinned::PinnedHeap;
pub(crate) use private::{Backing, PrivateHeap, Wait};
pub(crate) use tiers::{OtherTiers, SlowTiers};

use smallvec::smallvec;

use crate::order::Fence;
use crate::stats::Gauge;
use crate::units::{Span, Spans};
use crate::{Addr, Bytes, Stream};

/// The alignment that PyTorch's own allocator guarantees. Libraries choose kernels by alignment, so
/// anything less could change results.
pub(crate) const ALIGNMENT: Bytes = Bytes(512);

/// The id of a private pool. Graphs that are captured with the same id share memory. They must not run at
/// the same time, and one may overwrite what another has freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphPool(pub u64);

/// Memory taken from a heap.
#[derive(Debug)]
pub(crate) struct Block {
    /// The heap's ranges behind it, in order.
    spans: Spans,
    source: Source,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    /// On a GPU that ours reaches only by copies.
    Remote,
    Main,
    Small,
    Permanent,
    /// A part of the memory that a [`PrivateHeap`] holds.
    Private(GraphPool),
    /// The spans are also mapped as one range that starts here.
    Remap(Addr),
    /// An extent: pages of its own, which move between NUMA nodes.
    Extent,
}

impl Block {
    fn new(span: Span, source: Source) -> Self {
        Self { spans: Spans::from_buf([span]), source }
    }

    /// The heap's ranges behind it.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// Whether packing and clearing may move it: it is in the fast heap, and not in the pools
    /// for small blocks.
    pub fn is_packable(&self) -> bool {
        matches!(self.source, Source::Main | Source::Remap(_))
    }

    pub fn len(&self) -> Bytes {
        self.spans.iter().map(|span| span.len).sum()
    }

    pub fn pool(&self) -> Option<GraphPool> {
        if let Source::Private(pool) = self.source { Some(pool) } else { None }
    }

    /// Where it starts, unless it is scattered and so only good for copies.
    pub fn addr(&self) -> Option<Addr> {
        match (self.source, &self.spans[..]) {
            (Source::Remap(addr), _) => Some(addr),
            (Source::Remote, _) => None,
            (_, [span]) => Some(span.start),
            _ => None,
        }
    }

    /// The ranges through which its content is reached.
    pub fn ranges(&self) -> Spans {
        self.addr()
            .map_or_else(|| self.spans.clone(), |addr| smallvec![Span::new(addr, self.len())])
    }
}

/// When a freed block may be used again.
#[derive(Clone)]
pub(crate) enum Release {
    /// By later work on this stream, which follows every use of it.
    To(Stream),
    After(Fence),
}

/// The memory that a heap has handed out, and the memory that it has reserved from the backend.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub blocks: Gauge,
    pub used: Gauge,
    pub reserved: Gauge,
}

impl Usage {
    fn hand_out(&mut self, block: &Block) {
        self.blocks.add(1);
        self.used.add(block.len().0);
    }

    fn take_back(&mut self, block: &Block) {
        self.blocks.remove(1);
        self.used.remove(block.len().0);
    }

    pub fn gauges(&mut self) -> [&mut Gauge; 3] {
        [&mut self.blocks, &mut self.used, &mut self.reserved]
    }
}
