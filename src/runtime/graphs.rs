//! Memory for CUDA graphs, which hold on to every address that they were captured with.
//!
//! A capture allows no event on its streams and no wait. So the device is idle when one begins, and
//! until it ends nothing is copied, and no freed block goes back to a heap.

use std::any::Any;
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::residency::At;
use super::{Owner, Runtime, State};
use crate::heap::{Block, GraphHeap, Release};
use crate::{Addr, Bytes, Error, ObjectId, Result, Stream};

/// Graphs that are captured with the same number share memory. They must not run at the same time,
/// and one may overwrite what another has freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphPool(pub u64);

#[derive(Default)]
pub(super) struct Graphs {
    pools: FxHashMap<GraphPool, Pool>,
    capturing: Option<GraphPool>,
}

#[derive(Default)]
struct Pool {
    heap: GraphHeap,
    graphs: usize,
    /// Whether a launch of one of its graphs, on any stream, may not have finished.
    may_be_running: bool,
    /// For each capture, the ids of the objects that were born in it.
    captures: Vec<RangeInclusive<u64>>,
    /// The fast and the slow blocks of other objects that were freed in a capture.
    held: Vec<(Option<Block>, Option<Block>)>,
}

impl Graphs {
    pub fn is_capturing(&self) -> bool {
        self.capturing.is_some()
    }

    /// Whether the object lies in a pool, or a graph may have its address.
    pub fn holds(&self, id: ObjectId) -> bool {
        self.held_ids().any(|ids| ids.contains(&id.0))
    }

    fn held_ids(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        self.pools.values().flat_map(|pool| {
            let has_graphs = pool.graphs > 0;
            pool.captures
                .iter()
                .map(move |ids| if has_graphs { 0..=*ids.end() } else { ids.clone() })
        })
    }
}

impl Runtime {
    /// Call it just before a stream starts to capture a graph. It waits for the device.
    ///
    /// Until [`end_capture`](Self::end_capture), the capturing streams allocate from `pool`, and
    /// nothing is evicted for them. No object that is alive before that moves again until the graph
    /// is [released](Self::release_graph).
    pub fn begin_capture(&self, pool: GraphPool) -> Result<()> {
        self.let_kernels_end(|_| true)?;
        let state = &mut *self.state.lock();
        if state.graphs.is_capturing() {
            return Err(misuse(
                "a graph is being captured already, and a device takes one at a time",
            ));
        }
        state.timer.set(false);
        let service = state.engine.inbound.stream;
        state.attempt(|state| {
            state.fast.claim_all(service, &mut state.order)?;
            state.quiesce()
        })?;
        let entry = state.graphs.pools.entry(pool).or_default();
        (entry.graphs, entry.may_be_running) = (entry.graphs + 1, true);
        entry.captures.push(state.watch.newest + 1..=u64::MAX);
        state.graphs.capturing = Some(pool);
        Ok(())
    }

    /// Call it just after the stream's capture has ended, or failed. With no capture it does nothing.
    pub fn end_capture(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        let pool = state.graphs.capturing.take().and_then(|pool| state.graphs.pools.get_mut(&pool));
        let Some(Pool { heap, captures, .. }) = pool else { return Ok(()) };
        heap.end_capture();
        if let Some(ids) = captures.last_mut() {
            *ids = *ids.start()..=state.watch.newest;
        }
        if let Some(&stream) = state.streams.first() {
            state.afterwards(|state| state.fast.claim_all(stream, &mut state.order));
        }
        state.shed_pools();
        Ok(())
    }

    /// Says that one of the pool's graphs will not be launched again. After the last, this waits
    /// for the device, and the pool's memory returns to the heap as its objects are freed.
    pub fn release_graph(&self, pool: GraphPool) -> Result<()> {
        self.let_kernels_end(|state| {
            state.graphs.pools.get(&pool).is_some_and(|it| it.graphs == 1)
        })?;
        let mut state = self.state.lock();
        let pool = state.graphs.pools.get_mut(&pool).filter(|pool| pool.graphs > 0);
        pool.ok_or_else(|| misuse("the pool has no graph to release"))?.graphs -= 1;
        state.shed_pools();
        Ok(())
    }
}

impl State {
    /// The block for an object that is allocated during a capture.
    pub(super) fn place_captured(&mut self, size: Bytes, stream: Stream) -> Result<Block> {
        let is_captured = self.backend.captures().map_or(Ok(true), |it| it.is_capturing(stream))?;
        if is_captured && let Some(block) = self.capture_heap().allocate(size, stream) {
            return Ok(block);
        }
        // All free memory is this stream's, and idle, so no event is needed.
        let (service, _relaxed) = (self.engine.inbound.stream, self.relax_capture()?);
        let Some(block) = self.fast.allocate(size, service, &mut self.order)? else {
            return Err(self.out_of_memory(size));
        };
        if !is_captured {
            return Ok(block);
        }
        Ok(self.capture_heap().grow(block, stream))
    }

    /// Takes the blocks of an object that is about to be freed, if a graph may use them.
    #[inline]
    pub(super) fn keep_for_graphs(&mut self, id: ObjectId) -> Result<()> {
        if self.graphs.pools.is_empty() { Ok(()) } else { self.take_blocks(id) }
    }

    #[cold]
    fn take_blocks(&mut self, id: ObjectId) -> Result<()> {
        let (object, Graphs { pools, capturing }) = (self.objects.get_mut(id)?, &mut self.graphs);
        let in_pool = object.fast.take_if(|block| block.is_in_graph());
        let is_mine = |(key, pool): &(&GraphPool, &mut Pool)| match in_pool {
            Some(_) => pool.captures.iter().any(|ids| ids.contains(&id.0)),
            None => Some(**key) == *capturing,
        };
        let Some((&key, pool)) = pools.iter_mut().find(is_mine) else { return Ok(()) };
        let only_on =
            (Some(key) == *capturing && object.other_streams.is_empty()).then_some(object.home);
        object.other_streams.clear();
        object.copy = None;
        match in_pool {
            Some(block) => pool.heap.free(block, only_on),
            None => pool.held.push((object.fast.take(), object.slow.take())),
        }
        if pool.graphs == 0 {
            self.shed_pools();
        }
        Ok(())
    }

    /// Runs a switch point, at which the objects that graphs hold stay where they are.
    pub(super) fn beside_graphs(
        &mut self,
        stream: Stream,
        owner: &mut dyn Owner,
        work: impl FnOnce(&mut Self, &mut At<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.graphs.is_capturing() {
            return Ok(());
        }
        let mut owner = Holding { owner, held: self.graphs.held_ids().collect() };
        self.attempt(|state| work(state, &mut At { stream, owner: Some(&mut owner) }))
    }

    pub(super) fn relax_capture(&self) -> Result<Option<Box<dyn Any>>> {
        let captures = self.backend.captures().filter(|_| self.graphs.is_capturing());
        captures.map(|captures| captures.relax()).transpose()
    }

    pub(super) fn refuse_in_capture(&self, id: ObjectId) -> Result<()> {
        let problem = "was parked before the capture began; capture the forward with its backward";
        if self.graphs.is_capturing() { Err(Error::Object { id, problem }) } else { Ok(()) }
    }

    fn capture_heap(&mut self) -> &mut GraphHeap {
        let pool = self.graphs.capturing.and_then(|pool| self.graphs.pools.get_mut(&pool));
        &mut pool.expect("a pool stays while it is captured to").heap
    }

    /// Returns what it can of the pools that have no graph.
    fn shed_pools(&mut self) {
        if self.graphs.is_capturing() {
            return;
        }
        let (mut blocks, mut must_wait) = (Vec::new(), false);
        self.graphs.pools.retain(|_, pool| {
            if pool.graphs == 0 {
                must_wait |= std::mem::take(&mut pool.may_be_running);
                blocks.extend(pool.heap.shed().into_iter().map(|block| (Some(block), None)));
                blocks.append(&mut pool.held);
            }
            pool.graphs > 0 || !pool.heap.is_empty()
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

    pub(super) fn quiesce(&mut self) -> Result<()> {
        match self.backend.captures() {
            Some(captures) => captures.synchronize(),
            None => self.order.drain_all(),
        }
    }
}

/// An owner for whom the graphs are holders that can't be given another address.
struct Holding<'a> {
    owner: &'a mut dyn Owner,
    held: Vec<RangeInclusive<u64>>,
}

impl Owner for Holding<'_> {
    fn can_rebind(&mut self, id: ObjectId) -> bool {
        !self.held.iter().any(|ids| ids.contains(&id.0)) && self.owner.can_rebind(id)
    }

    fn was_written(&mut self, id: ObjectId) -> bool {
        self.owner.was_written(id)
    }

    fn rebind(&mut self, id: ObjectId, addr: Addr) {
        self.owner.rebind(id, addr);
    }
}

fn misuse(problem: &str) -> Error {
    Error::Config(format!("CUDA graphs: {problem}"))
}
