//! PyTorch's private pools, mapped onto the runtime's.

use super::shim::calls;
use super::table::{PoolId, Request};
use crate::lifetime::Origin;
use crate::units::Span;
use crate::{Addr, Allocation, Bytes, Error, GraphPool, Result, Runtime, Stream};

impl PoolId {
    pub fn key(self) -> Option<GraphPool> {
        let Self { of_graph, of_user } = self;
        (self != Self::default())
            .then(|| GraphPool((of_graph | of_user) << 1 | u64::from(of_user != 0)))
    }

    pub fn of(key: Option<GraphPool>) -> Self {
        match key {
            None => Self::default(),
            Some(GraphPool(key)) if key & 1 == 0 => Self { of_graph: key >> 1, of_user: 0 },
            Some(GraphPool(key)) => Self { of_graph: 0, of_user: key >> 1 },
        }
    }
}

/// The size of the segment to ask a pool's own allocator for. These are stock PyTorch's sizes, and
/// allocators such as NCCL's count on the multiple of 2 MiB.
fn segment_for(request: Bytes) -> Bytes {
    match request {
        size if size <= Bytes::mib(1) => Bytes::mib(2),
        size if size < Bytes::mib(10) => Bytes::mib(20),
        size => size.round_up(Bytes::mib(2)),
    }
}

/// Serves a request from its pool, whose own allocator is called with no lock held.
pub(crate) fn allocate(
    runtime: &Runtime,
    pool: GraphPool,
    origin: Origin,
    request: &Request,
) -> Result<Allocation> {
    let (size, stream) = (Bytes(request.size), Stream(request.stream.handle));
    let addr = (request.address != 0).then_some(Addr(request.address));
    loop {
        if let Some(allocation) = runtime.allocate_in(pool, addr, size, stream, origin)? {
            return Ok(allocation);
        }
        let (len, mut start) = (segment_for(size), 0);
        // SAFETY: the shim checks the pool.
        unsafe { (calls().get_segment)(&Request { size: len.0, ..*request }, &mut start) }
            .result()?;
        if start == 0 {
            return Err(Error::PoolIsFull { requested: len });
        }
        runtime.add_segment(pool, Span::new(Addr(start), len), stream)?;
    }
}

/// Gives the pools' own allocators the segments that are no longer needed.
pub(crate) fn return_segments(runtime: &Runtime, device: usize) -> Result<()> {
    runtime.take_spare_segments()?.into_iter().try_for_each(|(pool, span)| {
        // SAFETY: the segment came from that pool's allocator, and nothing uses it any more.
        unsafe { (calls().put_segment)(device as u32, PoolId::of(Some(pool)), span.start.0) }
            .result()
    })
}
