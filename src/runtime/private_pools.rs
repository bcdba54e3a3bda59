//! Private pools: memory that is kept apart for graphs, or for a `torch.cuda.MemPool`.
//!
//! A pool grows from the heaps, within their budgets, or from an allocator of its own. Its objects
//! never move. It gives its memory back once it has no user, as its objects are freed.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use super::owner::At;
use super::{Allocation, GraphPool, Runtime, State};
use crate::heap::{ALIGNMENT, Backing, Block, Change, MappingCause, PrivateHeap, Release, Wait};
use crate::lifetime::{Birth, Origin};
use crate::policy::Need;
use crate::units::Span;
use crate::{Addr, Bytes, Error, ObjectId, Result, Stream, Tier};

#[derive(Default)]
pub(super) struct PrivatePool {
    pub heap: PrivateHeap,
    /// The number of the pool's graphs, and of others that have retained it.
    pub users: usize,
    /// Its graphs may have the address of any object with an id up to this one.
    pub newest_held: u64,
    /// Whether a launch of one of its graphs, on any stream, may not have finished.
    pub may_be_running: bool,
    /// The fast and the slow blocks of objects outside the pool that were freed during its capture.
    held: Vec<(Option<Block>, Option<Block>)>,
    has_own_allocator: bool,
    /// Whether other requests may take its free memory rather than spill.
    is_last_resort: bool,
    /// Segments that wait to go back to its allocator.
    spare_segments: Vec<Span>,
}

#[derive(Clone, Copy)]
pub(crate) enum PoolOption {
    OwnAllocator,
    LastResort(bool),
    NeverSplit,
}

impl Runtime {
    /// Adds a user to a pool, creating it if need be. [`release_graph`](Self::release_graph) undoes this.
    pub(crate) fn retain_pool(&self, pool: GraphPool) {
        self.state.lock().graphs.pools.entry(pool).or_default().users += 1;
    }

    pub(crate) fn has_pools(&self) -> bool {
        !self.state.lock().graphs.pools.is_empty()
    }

    pub(crate) fn pool_users(&self, pool: GraphPool) -> usize {
        self.state.lock().graphs.pools.get(&pool).map_or(0, |pool| pool.users)
    }

    pub(crate) fn set_pool_option(&self, pool: GraphPool, option: PoolOption) -> Result<()> {
        let state = &mut *self.state.lock();
        let pool = state.pool(pool)?;
        match option {
            PoolOption::OwnAllocator => pool.has_own_allocator = true,
            PoolOption::LastResort(is_last_resort) => pool.is_last_resort = is_last_resort,
            PoolOption::NeverSplit => pool.heap.never_splits = true,
        }
        Ok(())
    }

    /// Allocates from a pool, at `addr` if that is given. `None` if the pool has its own allocator,
    /// and needs [a segment](Self::add_segment) first.
    pub(crate) fn allocate_in(
        &self,
        pool: GraphPool,
        addr: Option<Addr>,
        requested: Bytes,
        stream: Stream,
        origin: Origin,
    ) -> Result<Option<Allocation>> {
        self.insist(&mut self.state.lock(), |state| {
            // A rebuild's result replaces an object that is in no pool, so it must not come from
            // a pool either.
            if state.rebuilding.is_on_this_thread() && !state.graphs.is_capturing() {
                return state.allocate(requested, stream, origin, None).map(Some);
            }
            let size = state.size_for(requested)?;
            state.note_stream(stream);
            let block = match addr {
                None => state.place_in_pool(pool, size, stream)?,
                Some(addr) => Some(state.place_at(pool, Span::new(addr, size))?),
            };
            let birth = Birth::default();
            Ok(block
                .map(|block| state.admit((block, Tier::Fast), requested, stream, origin, birth)))
        })
    }

    pub(crate) fn add_segment(&self, pool: GraphPool, span: Span, stream: Stream) -> Result<()> {
        self.state.lock().grow_pool(pool, Backing::Foreign(span), stream)
    }

    /// The segments that pools have given up, once the device has finished with them.
    pub(crate) fn take_spare_segments(&self) -> Result<Vec<(GraphPool, Span)>> {
        let has_any =
            |state: &State| state.graphs.pools.values().any(|it| !it.spare_segments.is_empty());
        self.let_kernels_end(has_any)?;
        let state = &mut *self.state.lock();
        if state.graphs.is_capturing() || !has_any(state) {
            return Ok(Vec::new());
        }
        state.attempt(State::quiesce)?;
        let pools = state.graphs.pools.iter_mut();
        let spare: Vec<_> = pools
            .flat_map(|(&key, pool)| pool.spare_segments.drain(..).map(move |span| (key, span)))
            .collect();
        for &(key, span) in &spare {
            state.fast.changes.tell(|| Change::Lost(span, Some(key), MappingCause::Outside));
        }
        state.shed_pools();
        Ok(spare)
    }
}

impl State {
    fn pool(&mut self, key: GraphPool) -> Result<&mut PrivatePool> {
        self.graphs.pools.get_mut(&key).ok_or_else(|| misuse("the pool has been released"))
    }

    /// Takes a block from a pool, growing it if need be.
    /// `None` if it needs a segment from its own allocator.
    pub(super) fn place_in_pool(
        &mut self,
        key: GraphPool,
        size: Bytes,
        stream: Stream,
    ) -> Result<Option<Block>> {
        self.pool(key)?;
        if let Some(block) = self.reuse_in_pool(key, size, stream)? {
            return Ok(Some(block));
        }
        if self.pool(key)?.has_own_allocator {
            return Ok(None);
        }
        let (block, tier) = if self.graphs.is_capturing() {
            self.place_in_capture(size)?
        } else {
            match self.make_room(size, Need::Use, &mut At::on(stream))? {
                Some(block) => (block, Tier::Fast),
                None => self.place_slow(size, stream, true)?,
            }
        };
        let backing = if tier == Tier::Fast { Backing::Fast(block) } else { Backing::Slow(block) };
        let span = backing.span();
        self.grow_pool(key, backing, stream)?;
        self.place_at(key, span).map(Some)
    }

    /// A block from the free memory of a pool that allows that as a last resort.
    pub(super) fn last_resort(&mut self, size: Bytes, stream: Stream) -> Result<Option<Block>> {
        let lenders = self.graphs.pools.iter().filter(|(_, pool)| pool.is_last_resort);
        let keys: Vec<GraphPool> = lenders.map(|(&key, _)| key).collect();
        let mut blocks =
            keys.iter().filter_map(|&key| self.reuse_in_pool(key, size, stream).transpose());
        blocks.next().transpose()
    }

    fn reuse_in_pool(
        &mut self,
        key: GraphPool,
        size: Bytes,
        stream: Stream,
    ) -> Result<Option<Block>> {
        let is_capturing = self.graphs.is_capturing();
        let Some(PrivatePool { heap, .. }) = self.graphs.pools.get_mut(&key) else {
            return Ok(None);
        };
        if is_capturing {
            heap.join_capture(stream);
        } else {
            heap.claim_finished(&mut self.order)?;
        }
        Ok(heap.allocate(key, size, stream))
    }

    fn place_at(&mut self, key: GraphPool, span: Span) -> Result<Block> {
        let is_aligned = span.start.0.is_multiple_of(ALIGNMENT.0);
        let heap = &mut self.pool(key)?.heap;
        is_aligned.then(|| heap.take(key, span)).flatten().ok_or_else(|| {
            Error::Config(format!("the pool has no free {} at {:#x}", span.len, span.start.0))
        })
    }

    fn grow_pool(&mut self, key: GraphPool, backing: Backing, stream: Stream) -> Result<()> {
        let (span, is_fast) = (backing.span(), matches!(backing, Backing::Fast(_)));
        self.pool(key)?.heap.grow(backing, stream);
        if is_fast {
            self.fast.changes.hand_over((&[span], None), (&[span], Some(key)));
        } else {
            self.fast.changes.tell(|| Change::Gained(span, Some(key), MappingCause::Outside));
        }
        Ok(())
    }

    /// Takes the blocks of an object that is about to be freed, if they are a pool's, or a running
    /// capture may have used them.
    #[inline]
    pub(super) fn keep_for_pools(&mut self, id: ObjectId) -> Result<()> {
        if self.graphs.pools.is_empty() { Ok(()) } else { self.take_blocks(id) }
    }

    #[cold]
    fn take_blocks(&mut self, id: ObjectId) -> Result<()> {
        let (object, capturing) =
            (self.objects.get_mut(id)?, self.graphs.capturing.first().copied());
        let own = object.fast.as_ref().and_then(Block::pool);
        let Some(pool) = own.or(capturing).and_then(|key| self.graphs.pools.get_mut(&key)) else {
            return Ok(());
        };
        let (others, fast) = (std::mem::take(&mut object.other_streams), object.fast.take());
        object.copy = None;
        match fast.as_ref().filter(|_| own.is_some()) {
            None => pool.held.push((fast, object.slow.take())),
            Some(block) => {
                let wait = match capturing {
                    Some(_) if others.is_empty() && pool.heap.is_captured() => Wait::Nothing,
                    Some(_) => Wait::EndOfCapture,
                    None if others.is_empty() => Wait::Nothing,
                    None => Wait::Streams(
                        others.iter().map(|&it| self.order.seal_if_possible(it)).collect(),
                    ),
                };
                pool.heap.give(block.ranges()[0], object.home, wait);
            }
        }
        if pool.users == 0 {
            self.shed_pools();
        }
        Ok(())
    }

    /// Returns the free memory of the pools that have no user to the heaps.
    pub(super) fn shed_pools(&mut self) {
        if self.graphs.is_capturing() {
            return;
        }
        let (mut blocks, mut must_wait, changes) = (Vec::new(), false, &self.fast.changes);
        self.graphs.pools.retain(|&key, pool| {
            if pool.users > 0 {
                return true;
            }
            must_wait |= std::mem::take(&mut pool.may_be_running);
            (pool.newest_held, pool.is_last_resort) = (0, false);
            blocks.append(&mut pool.held);
            for backing in pool.heap.shed(key) {
                let span = backing.span();
                match backing {
                    Backing::Fast(block) => {
                        changes.hand_over((&[span], Some(key)), (&[span], None));
                        blocks.push((Some(block), None));
                    }
                    Backing::Slow(block) => {
                        changes.tell(|| Change::Lost(span, Some(key), MappingCause::Outside));
                        blocks.push((None, Some(block)));
                    }
                    Backing::Foreign(span) => pool.spare_segments.push(span),
                }
            }
            !(pool.heap.is_empty() && pool.spare_segments.is_empty())
        });
        let Some(&stream) = self.streams.first() else { return };
        if must_wait {
            self.afterwards(Self::quiesce);
        }
        for (fast, slow) in blocks {
            let after_all = self.streams.iter().map(|&stream| self.order.mark(stream));
            let release =
                if must_wait { Release::To(stream) } else { Release::After(after_all.collect()) };
            self.free_blocks(fast, slow, release);
        }
    }
}

pub(super) fn misuse(problem: &str) -> Error {
    Error::Config(format!("CUDA graphs: {problem}"))
}
